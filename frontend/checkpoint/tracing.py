"""Traces a function of a model into a graph whose ports and sizes have the names that we choose."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic

from ...base.errors import MeshwrightError
from ...base.weights.named import Named
from ...ir.graph import GraphOp
from ...ir.names import set_name
from ..fx.capture import dtype_from_torch
from ..fx.importer import Importer
from ..fx.program import Program
from ..fx.recorder import OpRecorder
from .conditions import BATCH, Conditions

Size: TypeAlias = int | torch.SymInt


@dataclass
class Ports:
    """Gives a traced function its sizes, and makes its inputs."""

    recorder: OpRecorder
    sizes: Mapping[str, Size]
    names: list[str] = field(default_factory=list[str])

    def add(self, name: str, dtype: torch.dtype, *shape: Size) -> torch.Tensor:
        self.recorder.input(tensor := torch.empty(shape, dtype=dtype))
        self.names.append(name)
        return tensor


Body: TypeAlias = Callable[[Ports], Mapping[str, torch.Tensor]]
"""Calls the model on inputs that it makes, and returns the graph's outputs by name."""


@dataclass(frozen=True)
class Trace:
    program: Program
    input_names: list[str]
    conditions: Conditions
    """What the traced code assumed of the sizes."""

    def graph(self, name: str) -> GraphOp:
        self.conditions.check()
        graph = Importer(self.program).run()
        graph.sym_name = name
        for value, port in zip(graph.block.args, self.input_names, strict=True):
            set_name(value, port)
        return graph


@contextmanager
def fake_run(model: Any) -> Generator[OpRecorder]:
    """Run a model that has fake parameters. What its modules then set on themselves is undone."""
    stored = model.state_dict().keys()

    def stand_in(path: str, tensor: torch.Tensor) -> Named:
        if path not in stored:
            raise MeshwrightError("the model reads a tensor that an earlier step left in it")
        return Named(dtype_from_torch(tensor.dtype), tuple(tensor.shape), path)

    recorder = OpRecorder(model, next(model.parameters()).fake_mode, stand_in)
    attributes: list[Any] = [module.__dict__ for module in model.modules()]
    holders: list[Any] = [
        v for each in attributes for v in (each, *each.values()) if isinstance(v, dict)
    ]
    saved = [(holder, dict(holder)) for holder in holders]
    try:
        with recorder.recording():
            yield recorder
    finally:
        for holder, content in saved:
            # A configuration is a dict too, and may refuse any change.
            if [*map(id, holder.values())] != [*map(id, content.values())]:
                holder.clear()
                holder.update(content)


def trace(model: Any, body: Body, symbols: Mapping[str, int], fixed: Mapping[str, int]) -> Trace:
    """`symbols` has an example of each size that may vary, and `fixed` has the other sizes.

    If the code depends on the size of the batch, it is traced for a batch of one.
    """
    traced = trace_once(model, body, symbols, fixed)
    if BATCH in symbols and traced.conditions.largest(BATCH) is not None:
        others = {name: size for name, size in symbols.items() if name != BATCH}
        return trace_once(model, body, others, {**fixed, BATCH: 1})
    return traced


def trace_once(
    model: Any, body: Body, symbols: Mapping[str, int], fixed: Mapping[str, int]
) -> Trace:
    facts = next(model.parameters()).fake_mode.shape_env
    sizes: dict[str, torch.SymInt] = {}
    made: dict[str, Any] = {}
    for name, example in symbols.items():
        source = ConstantSource(f"{name}_{len(facts.var_to_range)}")
        made[name] = facts.create_symbol(example, source, DimDynamic.DYNAMIC)
        sizes[name] = facts.create_symintnode(made[name], hint=example, source=source)
    with fake_run(model) as recorder:
        outputs = body(ports := Ports(recorder, {**sizes, **fixed}))
    conditions = Conditions.of(made, facts)
    program = recorder.program(outputs)
    program.symbols = {str(symbol): name for name, symbol in made.items()}
    program.hints = {str(symbol): symbols[name] for name, symbol in made.items()}
    return Trace(program, ports.names, conditions)
