"""One node with its feeds, drawn by a seed."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..node_tests import Case

CONTRIB, STANDARD = {}, {}
"""By op: a function that fills in a `Draw`."""


class Draw:
    """One node and its feeds. A shape is text, such as `"B S 32"`, whose names are in `sizes`."""

    def __init__(self, kind, seed, domain):
        self.kind, self.name, self.domain = kind, f"{kind} {seed}", domain
        self._choices, self.numbers = random.Random(self.name), np.random.default_rng(seed)
        self.float = self.pick(np.float32, np.float32, np.float16)
        self.is_dynamic = self.pick(False, True)
        self.sizes = {"B": self.pick(1, 2), "S": self.pick(1, 3, 5)}
        self.tolerance, self.is_padded = 1e-5, False
        self.inputs, self.weights, self.feeds = [], [], {}

    def pick(self, *options):
        return self._choices.choice(options)

    def maybe(self, value):
        return self.pick(None, value)

    def shape(self, text):
        return [self.sizes[word] if word in self.sizes else int(word) for word in text.split()]

    def _array(self, shape, values):
        if values is None:
            return self.numbers.standard_normal(self.shape(shape)).astype(self.float)
        return np.reshape(values, self.shape(shape))

    def fed(self, shape, values=None):
        """A new input, of noise unless `values` are given. None for a shape of None."""
        if shape is None:
            return None
        name = f"x{len(self.inputs)}"
        array = self.feeds[name] = self._array(shape, values)
        named = zip(shape.split(), array.shape, strict=True)
        dims = [word if self.is_dynamic and word in self.sizes else n for word, n in named]
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, dims))
        return name

    def stored(self, shape, values=None):
        if shape is None:
            return None
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(self._array(shape, values), name))
        return name

    def integers(self, shape, low, high, dtype=np.int32):
        """The arguments of `fed` and `stored` for integers from `low` up to `high`."""
        values = shape is not None and self.numbers.integers(low, high, self.shape(shape))
        return shape, np.asarray(values).astype(dtype)

    def scales(self, shape):
        return shape, self.numbers.uniform(0.01, 0.1, self.shape(shape)).astype(self.float)

    def node(self, *operands, results="y", **attributes):
        """`results` has `_` for one that is left out."""
        inputs, outputs = [name or "" for name in operands], results.replace("_", "").split(" ")
        while not inputs[-1]:
            inputs.pop()
        node = helper.make_node(self.kind, inputs, outputs, domain=self.domain, **attributes)
        ports = [onnx.ValueInfoProto(name=name) for name in outputs if name]
        graph = helper.make_graph([node], "main", self.inputs, ports, self.weights)
        opsets = [helper.make_opsetid("", 24), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return Case(self.name, model, self.feeds, [], self.tolerance)


def draws(table, kinds):
    return lambda function: table.update(dict.fromkeys(kinds.split(), function))
