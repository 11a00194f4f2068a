"""Parses a file, and computes the network's tensors on demand, through loops and conditionals."""

import itertools
import multiprocessing
import re
from collections import defaultdict
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from functools import cache
from importlib import import_module

import numpy as np
from meshwright.runtime.tensorrt_builder import PACKAGE, build
from meshwright.verify.tensorrt import request_for

from .layers import DTYPES, LAYERS, Undefined, Unjudged, setting

_CONTROL = {
    "CONDITION": "IConditionLayer",
    "CONDITIONAL_OUTPUT": "IIfConditionalOutputLayer",
    "ITERATOR": "IIteratorLayer",
    "LOOP_OUTPUT": "ILoopOutputLayer",
    "RECURRENCE": "IRecurrenceLayer",
    "TRIP_LIMIT": "ITripLimitLayer",
}

_LACKS_PLUGIN = re.compile(r"(DeformConv|NonZero|RoiAlign): .*plugin", re.IGNORECASE)
"""TensorRT has these ops as plugins, which TensorRT-RTX does not ship."""


class Refusal(Exception):
    """TensorRT's parser or builder does not take the file."""


def built_results(path, feeds):
    """The network's outputs by name, after a check that the builder takes it."""
    results = Network(path).run(feeds)
    if any(x.dtype.kind == "i" and not x.size for x in feeds.values()):
        raise Unjudged("the bindings cannot give a profile to an empty shape tensor")
    try:
        faults = _builder_process().submit(build, request_for(path, [feeds])).result()
    except BrokenProcessPool:
        _builder_process.cache_clear()
        faults = ["the builder crashed"]
    if faults:
        raise Refusal("; ".join(faults))
    return results


@cache
def _builder_process():
    """One process for all builds, since starting it takes longer than most of them."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@cache
def _tensorrt():
    trt = import_module(PACKAGE)
    logger = type("Silent", (trt.ILogger,), {"log": lambda *_: None})()
    return trt, logger, trt.Builder(logger)


def _inputs(layer):
    return [layer.get_input(index) for index in range(layer.num_inputs)]


def _outputs(layer):
    return [layer.get_output(index) for index in range(layer.num_outputs)]


class Network:
    def __init__(self, path):
        trt, logger, builder = _tensorrt()
        self._network = builder.create_network(0)
        self._parser = trt.OnnxParser(self._network, logger)  # It owns the weights.
        if not self._parser.parse_from_file(str(path)):
            errors = map(self._parser.get_error, range(self._parser.num_errors))
            reason = "; ".join(f"{e.node_operator()}: {e.desc()}" for e in errors)
            raise (Unjudged if _LACKS_PLUGIN.search(reason) else Refusal)(reason)
        self._kinds, self._makers = {}, {}
        self._boundaries = defaultdict(list)
        """By loop or conditional, and kind."""
        for layer in self._network:
            kind = self._kinds[layer] = layer.type.name  # Some classes hide `type` with their own.
            if name := _CONTROL.get(kind) or LAYERS.get(kind, [None])[0]:
                layer.__class__ = getattr(trt, name)
            if kind in _CONTROL:
                owner = layer.conditional if kind.startswith("CONDITION") else layer.loop
                self._boundaries[owner, kind].append(layer)
            self._makers.update(dict.fromkeys(_outputs(layer), layer))

    def run(self, feeds):
        """The outputs by name. Inputs of f64 are narrowed, as TensorRT's ports are."""
        known = {}
        for tensor in map(self._network.get_input, range(self._network.num_inputs)):
            if tensor.name not in feeds:
                raise Undefined(f"the network has an input {tensor.name}, which the model has not")
            _store(known, tensor, feeds[tensor.name])
        outputs = map(self._network.get_output, range(self._network.num_outputs))
        with np.errstate(all="ignore"):
            results = {tensor.name: self._value(tensor, known) for tensor in outputs}
            for layer in (layer for layer, kind in self._kinds.items() if kind == "ASSERTION"):
                if not self._value(layer.get_input(0), known).all():
                    raise Undefined(f"the assertion {layer.name} fails")
        return results

    def _value(self, tensor, known):
        if tensor is not None and tensor not in known:
            layer = self._makers[tensor]
            results = self._evaluate(layer, known)
            results = results if isinstance(results, list) else [results]
            for output, result in zip(_outputs(layer), results, strict=False):
                _store(known, output, result)
        return known.get(tensor)

    def _evaluate(self, layer, known):
        kind = self._kinds[layer]
        if kind == "CONDITIONAL_OUTPUT":
            [test] = self._boundaries[layer.conditional, "CONDITION"]
            taken = 0 if self._value(test.get_input(0), known) else 1
            return self._value(layer.get_input(taken), known)
        if kind == "LOOP_OUTPUT":
            return self._loop_output(layer, known)
        if kind not in LAYERS:
            raise Unjudged(f"a layer of type {kind}")
        return LAYERS[kind][1](layer, *(self._value(x, known) for x in _inputs(layer)))

    def _loop_output(self, layer, known):
        if layer.loop not in known:
            known[layer.loop] = self._iterate(layer.loop, known)
        *steps, end = known[layer.loop]
        source = layer.get_input(0)
        if layer.kind.name == "LAST_VALUE":
            return end[source]
        items = [self._value(source, step) for step in steps]
        if (length := int(self._value(layer.get_input(1), known))) != len(items):
            raise Undefined(f"{len(items)} iterations fill an output of length {length}")
        if not items:
            return np.zeros([max(size, 0) for size in layer.get_output(0).shape])
        return np.stack(items[:: -1 if layer.kind.name == "REVERSE" else 1], layer.axis)

    def _iterate(self, loop, known):
        """The tensors that are known in each iteration, and after the last."""
        limits = {x.kind.name: x.get_input(0) for x in self._boundaries[loop, "TRIP_LIMIT"]}
        count, recurrences = self._value(limits.get("COUNT"), known), {}
        for layer in self._boundaries[loop, "RECURRENCE"]:
            recurrences[layer] = self._value(layer.get_input(0), known)
        iterators = {
            x: np.moveaxis(self._value(x.get_input(0), known), x.axis, 0)[:: -1 if x.reverse else 1]
            for x in self._boundaries[loop, "ITERATOR"]
        }
        steps = []
        for index in itertools.count():
            steps.append(step := dict(known))
            for layer, value in recurrences.items():
                _store(step, layer.get_output(0), value)
            if count is not None and index >= count:
                return steps
            if "WHILE" in limits and not self._value(limits["WHILE"], step):
                return steps
            for layer, items in iterators.items():
                _store(step, layer.get_output(0), items[index])
            for layer, before in recurrences.items():
                recurrences[layer] = self._value(layer.get_input(1), step)
                if recurrences[layer].shape != before.shape:
                    raise Undefined("a value that a loop carries changes its shape")


def _store(known, tensor, value):
    """Round a result to its tensor's type, and hold it to the shape that TensorRT inferred."""
    if isinstance(value, tuple):  # The operands of an attention, between its two layers.
        known[tensor] = value
        return
    value = known[tensor] = np.asarray(value).astype(DTYPES[tensor.dtype.name].numpy)
    if (shape := setting(tensor.shape)) is not None:
        fits = all(size in (-1, found) for size, found in zip(shape, value.shape, strict=False))
        assert fits and len(shape) == value.ndim, f"{tensor.name}: {value.shape} is not {shape}"
