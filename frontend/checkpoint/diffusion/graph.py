"""Traces a component into a graph, with as many sizes free as its code allows."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
import torch
from xdsl.dialects.builtin import ModuleOp

from ....base.dtypes import DType
from ....base.errors import MeshwrightError
from ....base.plan import Role
from ....ir.graph import GraphOp
from ....ir.names import set_name
from ...fx.call import shape
from ...fx.guards import find_guards
from ...fx.importer import Importer
from ..cache import UnboundIR, cached_json
from ..empty_model import explained, quiet, torch_dtype
from ..folder import Checkpoint
from ..tracing import Ports, Trace, trace_once
from .call import Call, Input, dtype_of, names_in, shape_of
from .extents import fix, never_one, with_free_sizes
from .model import forget_results, library, traceable_model
from .search import find_call


def call_of(checkpoint: Checkpoint, dtype: DType, model: Any = None) -> Call:
    """How the compiled graph calls the model. It is kept for verification to use."""

    def find() -> object:
        subject = traceable_model(checkpoint, dtype) if model is None else model
        return msgspec.to_builtins(find_call(subject, torch_dtype(dtype), checkpoint.shapes))

    key = ["call", checkpoint.config, str(dtype), checkpoint.shapes]
    found = cached_json(key, find)
    return msgspec.convert(found, Call)


def trace_graphs(checkpoint: Checkpoint, dtype: DType) -> UnboundIR:
    with quiet():
        model, data = traceable_model(checkpoint, dtype), torch_dtype(dtype)
        with explained(checkpoint, f"trace {type(model).__name__}"):
            call = with_free_sizes(model, call_of(checkpoint, dtype, model), data)
            graph, call = _most_general(model, call, data)
    roles: dict[str, Role] = {each.name: "data" for each in call.ports}
    graph.roles = roles
    _check_stated_names(checkpoint, call)
    remarks = [f"{type(model).__name__}.{call.method} takes {call}; --input-shapes changes that"]
    return UnboundIR(ModuleOp([graph]), remarks)


def _most_general(model: Any, call: Call, data: torch.dtype) -> tuple[GraphOp, Call]:
    """Code that cannot be traced with symbols is traced with fewer: the image's size goes first."""
    first = call.ports[0]
    of_image = {*names_in(first)} - {first.shape[0]} if first.shape else set[str]()
    for names in (set[str](), of_image):
        try:
            return _traced(model, fix(call, names), data)
        except Exception:  # If that was not for the symbols, the last trace raises it again.
            continue
    return _traced(model, fix(call, call.sizes), data)


def _traced(model: Any, call: Call, data: torch.dtype) -> tuple[GraphOp, Call]:
    def body(ports: Ports) -> dict[str, torch.Tensor]:
        def port(each: Input) -> torch.Tensor:
            return ports.add(each.name, dtype_of(each, data), *shape_of(each, ports.sizes))

        return call.run(model, port)

    forget_results(model)
    trace = trace_once(model, body, call.sizes, {})
    if constants := trace.conditions.constants:
        return _traced(model, fix(call, constants), data)
    trace.program.guards = [*map(str, _binding_guards(model, trace))]
    importer = Importer(trace.program)
    graph = importer.run()
    inputs = dict(zip(trace.input_names, graph.block.args, strict=True))
    for name, value in inputs.items():
        set_name(value, name)
    guards = find_guards(importer.sizes, {name: shape(value) for name, value in inputs.items()})
    if guards.unchecked:
        raise MeshwrightError(f"the trace holds only for {guards.unchecked[0]}")
    graph.conditions = (*guards.conditions, *_lower_bounds(call, never_one(model, call, data)))
    return graph, call


def _binding_guards(model: Any, trace: Trace) -> list[Any]:
    """Without those that say only that a view skips some memory, which the graph knows nothing of.

    They are the inequalities that torch's own ops have noted, and would exclude the largest image.
    """
    folder = str(Path(library.__file__).parent)
    noted = next(model.parameters()).fake_mode.shape_env.guards
    own = {
        g.expr
        for g in noted
        if getattr(g.sloc.framework_loc, "filename", folder).startswith(folder)
    }
    return [
        guard
        for guard in trace.conditions.guards
        if guard in own or getattr(guard, "rel_op", None) != "!=" or 1 in guard.args
    ]


def _lower_bounds(call: Call, names: list[str]) -> list[str]:
    ones = dict.fromkeys(call.sizes, 1)
    bounds = {
        name: f"{each.name}.shape[{axis}] > {shape_of(each, ones)[axis]}"
        for each in reversed(call.ports)
        for axis, dim in enumerate(each.shape)
        if (name := dim.rpartition("*")[2]) in names
    }
    return [*bounds.values()]


def _check_stated_names(checkpoint: Checkpoint, call: Call) -> None:
    for name, dims in checkpoint.shapes.items():
        for dim in (dim for dim in dims if not dim.isdecimal() and dim not in call.sizes):
            message = f"the model's code does not let {dim} of {name} vary; give a number for it"
            raise MeshwrightError(message)
