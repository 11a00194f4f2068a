"""Keeps KV caches in place, so that a step writes only its new tokens.

The written `Attention` takes a past and returns a longer copy. Here it is changed to scatter the
new keys and values into a buffer with room to spare, and to attend over all of that buffer, with
the spare places masked.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final, TypeAlias

import numpy as np
import onnx
from onnx.helper import make_node

from ..base.dtypes import Array, DType
from .backend import Backend, Buffer, Tensor, on_host
from .model import attributes, reads, set_nodes
from .replay import Replay

_SCATTER_OPSET: Final = 24
_SMALLEST_BLOCK: Final = 64
_PLAIN: Final = frozenset({"scale", "softcap", "softmax_precision"})
"""The attributes that mean the same over a longer buffer."""
_START, _PADS, _LAST_AXIS = "in_place/start", "in_place/pads", "in_place/last_axis"

Replays: TypeAlias = dict[int, Replay | None]
"""By the number of a rank's step. None is for a step that cannot be replayed."""


def capacity(length: int) -> int:
    """The places of a buffer for `length` tokens.

    Kernels read the spare places too, so one buffer for the longest sequence would make every
    token as slow as the last. Blocks of at most a sixteenth keep both that and the moves cheap.
    """
    block = max(_SMALLEST_BLOCK, 1 << max(length.bit_length() - 5, 0))
    return -(-length // block) * block


class Cache(Buffer):
    """The first `length` places of a buffer. Later steps write only beyond them."""

    def __init__(self, buffer: Tensor, length: int, replays: Replays) -> None:
        batch, heads, _, width = buffer.shape
        self.replays = replays
        """Those that are bound to the buffers of this sequence. They are freed with it."""
        self.buffer, self.shape, self.dtype = buffer, (batch, heads, length, width), buffer.dtype

    def array(self) -> Array:
        return on_host(self.buffer)[:, :, : self.shape[2]].copy()


@dataclass
class Caches:
    """The states of one rank that stay in place."""

    inputs: dict[str, str] = field(default_factory=dict[str, str])
    """The input whose buffer each output is written to."""
    shapes: dict[str, tuple[str, slice]] = field(default_factory=dict[str, tuple[str, slice]])
    """The results of Shape ops on caches, which are fed: the cache, and which of its dims."""
    fills: dict[str, Array] = field(default_factory=dict[str, Array])
    """What hides a place in each mask."""
    coming: int = 0
    """The number of tokens in the next run."""

    def replays(self, values: Mapping[str, Any]) -> Replays:
        """Those of the last run, if the next adds one token to the same buffers."""
        cache = values[next(iter(self.inputs.values()))]
        if not isinstance(cache, Cache):
            return {}
        if self.coming != 1 or cache.buffer.shape[2] != capacity(cache.shape[2] + 1):
            cache.replays.clear()
        return cache.replays

    def unwrap(self, values: dict[str, Any], backend: Backend) -> int:
        """Turn the caches among `values` into what the changed graph takes. Return their length."""
        shapes = {name: values[name].shape for name in self.inputs.values()}
        batch, _, past, _ = next(iter(shapes.values()))
        room = capacity(length := past + self.coming)
        for name in shapes:
            if not isinstance(cache := values[name], Cache):
                values[name] = backend.lengthen(cache, past, room)
                continue
            if cache.buffer.shape[2] != room:  # The old buffer goes before the next one grows.
                cache.buffer = backend.lengthen(cache.buffer, past, room)
            values[name] = cache.buffer
        shapes |= {out: (*shapes[n][:2], length, shapes[n][3]) for out, n in self.inputs.items()}
        for name, (cache, dims) in self.shapes.items():
            values[name] = np.array(shapes[cache][dims], np.int64)
        values[_START] = np.full(batch, past, np.int64)
        # Attention refuses a mask that this does not fit to the buffer, which checks `coming`.
        values[_PADS] = np.array([0, room - length], np.int64)
        values[_LAST_AXIS] = np.array([-1], np.int64)
        values.update(self.fills)
        return length


def keep_in_place(model: onnx.ModelProto, states: Mapping[str, str]) -> Caches:
    """Change the model for those of `states` that allow it, and leave the others as they are.

    `states` has the input of each output that gains a place on axis 2 for every token.
    """
    graph, caches = model.graph, Caches()
    if not any(map(_is_plain_attention, graph.node)) or _has_containers(graph):
        return caches
    typed = (*graph.input, *onnx.shape_inference.infer_shapes(model).graph.value_info)
    dtypes = {v.name: DType(number) for v in typed if (number := v.type.tensor_type.elem_type)}
    readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
    for node in graph.node:
        for name in reads(node) if node.op_type != "Shape" else ():
            readers[name].append(node)
    outputs = {value.name for value in graph.output}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        pairs = dict(zip(node.output[1:], node.input[4:], strict=False))
        if (
            _is_plain_attention(node)
            and node.input[3] in dtypes
            and all(states.get(new) == old and old not in outputs for new, old in pairs.items())
            and all(len(readers[old]) == 1 and not readers[new] for new, old in pairs.items())
        ):
            nodes += _in_place(node, dtypes[node.input[3]], caches)
            caches.inputs |= pairs
        else:
            nodes.append(node)
    if caches.inputs:
        set_nodes(graph, [node for node in nodes if not _take_shape(node, caches)])
        fed = (_START, _PADS, _LAST_AXIS, *caches.shapes, *caches.fills)
        graph.input.extend(onnx.ValueInfoProto(name=name) for name in fed)
        for opset in (each for each in model.opset_import if not each.domain):
            opset.version = max(opset.version, _SCATTER_OPSET)
    return caches


def _has_containers(graph: onnx.GraphProto) -> bool:
    """onnxruntime writes into given buffers only where all ports are tensors of numbers."""
    ports = (port.type.tensor_type.elem_type for port in (*graph.input, *graph.output))
    kinds = {node.op_type for node in graph.node}
    return not {0, onnx.TensorProto.STRING}.isdisjoint(ports) or any(
        "Sequence" in kind or "Optional" in kind for kind in kinds
    )


def _is_plain_attention(node: onnx.NodeProto) -> bool:
    return (
        (node.domain, node.op_type, len(node.input), len(node.output)) == ("", "Attention", 6, 3)
        and all((*node.input, *node.output))
        and _PLAIN.issuperset(name for name, value in attributes(node).items() if value)
    )


def _in_place(node: onnx.NodeProto, mask_type: DType, caches: Caches) -> list[onnx.NodeProto]:
    query, key, value, mask, past_keys, past_values = node.input
    result, keys, values = node.output
    fill, padded = f"{mask}/in_place/fill", f"{mask}/in_place"
    nodes = [
        make_node("TensorScatter", [past_keys, key, _START], [keys]),
        make_node("TensorScatter", [past_values, value, _START], [values]),
        make_node("Attention", [query, keys, values, padded], [result], node.name),
    ]
    nodes[-1].attribute.extend(node.attribute)
    if fill not in caches.fills:
        caches.fills[fill] = np.array(-np.inf if mask_type.is_float else 0, mask_type.numpy)
        nodes.insert(0, make_node("Pad", [mask, _PADS, fill, _LAST_AXIS], [padded]))
    return nodes


def _take_shape(node: onnx.NodeProto, caches: Caches) -> bool:
    """Have the result of a Shape op fed, if it would tell the buffer's size for the cache's."""
    if node.op_type != "Shape":
        return False
    [cache], attrs = node.input, attributes(node)
    if cache in caches.inputs or cache in caches.inputs.values():
        caches.shapes[node.output[0]] = cache, slice(attrs.get("start"), attrs.get("end"))
    return node.output[0] in caches.shapes
