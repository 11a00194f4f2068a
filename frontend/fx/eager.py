"""Runs a program with torch's own kernels, as the reference for verification.

`torch.export.load` would unpickle and evaluate parts of an archive. This calls only the ops that
the importer knows, on plain data.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, cast

import numpy as np
import torch

from ...base.dtypes import Array, DType
from ...base.errors import MeshwrightError
from ...base.weights import Weight
from .capture import dtype_from_torch
from .importer import UPDATED
from .liveness import check_supported, live_nodes
from .program import TORCH_DTYPES, Graph, Node, NumberMeta, Option, Program, Ref

_DTYPES: Final[dict[DType, torch.dtype]] = {
    dtype: getattr(torch, name) for name, dtype in TORCH_DTYPES.items()
}
_MODULES: Final = {"operator": operator, "math": math, "torch": torch, "builtins": builtins}


def to_torch(array: Array) -> torch.Tensor:
    """A copy of an array, also of a type that numpy lacks."""
    dtype = _DTYPES[DType.of(array.dtype)]
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    data = np.array(array, order="C").reshape(-1).view(np.uint8)
    return torch.as_tensor(data).view(dtype).reshape(array.shape)


def to_numpy(value: torch.Tensor | float) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    dtype, shape = dtype_from_torch(value.dtype).numpy, tuple(value.shape)
    if not value.numel():
        return np.empty(shape, dtype)
    flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
    return flat.view(torch.uint8).numpy().view(dtype).reshape(shape)


def eager_reference(
    program: Program, outputs: Sequence[str]
) -> Callable[[Sequence[Array]], list[Array]]:
    """A function from the program's inputs, in order, to the named outputs."""

    def run(arrays: Sequence[Array]) -> list[Array]:
        return _run_program(program, dict(zip(program.inputs, arrays, strict=True)), outputs)

    return run


def _run_program(
    program: Program, feeds: Mapping[str, Array], outputs: Sequence[str]
) -> list[Array]:
    """The final value of an input or weight is the output `name.updated`.

    Only weights that are updated stay in memory. The others are read for each use.
    """
    check_supported(program)
    updated = {weight for path, weight in program.weights.values() if path + UPDATED in outputs}
    held = {weight: to_torch(weight.array()) for weight in updated}
    scope: dict[str, Any] = {name: held.get(w, w) for name, (_, w) in program.weights.items()}
    for name in program.inputs:
        is_number = isinstance(program.graph.meta[name], NumberMeta)
        scope[name] = feeds[name].item() if is_number else to_torch(feeds[name])
    paths = {name: name for name in program.inputs}
    paths.update((name, path) for name, (path, _) in program.weights.items())
    results = {path + UPDATED: Ref(name) for name, path in paths.items()}
    results.update((paths[name] + UPDATED, new) for name, new in program.updates.items())
    results.update(program.outputs)
    with torch.no_grad():
        return [*map(to_numpy, _run(program.graph, scope, [results[name] for name in outputs]))]


def _run(graph: Graph, scope: dict[str, Any], outputs: Sequence[Any]) -> list[Any]:
    nodes = live_nodes(graph)
    last_reader = {name: node for node in nodes for name in node.references()}
    kept = {value.name for value in outputs if isinstance(value, Ref)}
    for node in nodes:
        args = [_argument(value, scope) for value in node.args]
        kwargs = {key: _argument(value, scope) for key, value in node.kwargs.items()}
        try:
            result = _function(node)(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise MeshwrightError(f"torch cannot run {node.target}: {reason}", node.place) from None
        several = cast("Sequence[Any]", result) if isinstance(result, list | tuple) else [result]
        scope.update((name, v) for name, v in zip(node.results, several, strict=False) if name)
        for name in set(node.references()) - kept:
            if last_reader[name] is node:
                del scope[name]
    return [_argument(value, scope) for value in outputs]


def _argument(value: Any, scope: dict[str, Any]) -> Any:
    if isinstance(value, Ref):
        found = scope[value.name]
        return to_torch(found.array()) if isinstance(found, Weight) else found
    if isinstance(value, Option):
        return torch.device("cpu") if value.name == "cpu" else getattr(torch, value.name)
    if isinstance(value, list):
        return [_argument(item, scope) for item in cast("list[Any]", value)]
    if isinstance(value, Graph):
        return _body(value)
    return _DTYPES[value] if isinstance(value, DType) else value


def _body(graph: Graph) -> Callable[..., list[Any]]:
    return lambda *values: _run(graph, dict(zip(graph.inputs, values, strict=True)), graph.outputs)


def _autocast(device: str, dtype: torch.dtype, enabled: bool, _: Any, body: Any, *args: Any) -> Any:
    with torch.autocast("cpu", dtype, enabled):
        return body(*args)


def _without_grad(enabled: bool, body: Any, *args: Any) -> Any:
    return body(*args)


def _cond(predicate: Any, if_true: Any, if_false: Any, args: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*args)


_HIGHER_ORDER: Final[dict[str, Callable[..., Any]]] = {
    "wrap_with_autocast": _autocast,
    "wrap_with_set_grad_enabled": _without_grad,
    "cond": _cond,
}


def _function(node: Node) -> Any:
    """None for an op that no library in this process defines."""
    namespace, _, name = node.target.partition(".")
    if namespace == "higher_order":
        return _HIGHER_ORDER.get(name)
    if namespace in _MODULES:
        return getattr(_MODULES[namespace], name.split(".")[0], None)
    try:
        return operator.attrgetter(node.target)(torch.ops)
    except AttributeError:
        return None


def undefined_op(program: Program) -> str | None:
    """An op that keeps torch from running the program here."""
    return next((node.target for _, node in program.graph.walk() if not _function(node)), None)
