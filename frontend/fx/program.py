"""A torch program as plain data, whether it came from an archive or from live objects."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, cast

from ...base.dtypes import DType
from ...base.errors import Place
from ...base.weights import Weight

SCALAR_TYPES: Final = {
    1: DType.U8,
    2: DType.I8,
    3: DType.I16,
    4: DType.I32,
    5: DType.I64,
    6: DType.F16,
    7: DType.F32,
    8: DType.F64,
    10: DType.C64,
    11: DType.C128,
    12: DType.BOOL,
    13: DType.BF16,
    28: DType.U16,
    29: DType.F8E4M3FN,
    30: DType.F8E5M2,
    31: DType.F8E4M3FNUZ,
    32: DType.F8E5M2FNUZ,
    33: DType.F8E8M0,
    34: DType.U32,
    35: DType.U64,
}
"""The element types, by the numbers that archives give them."""
TORCH_DTYPES: Final = {dtype.numpy.name: dtype for dtype in SCALAR_TYPES.values()}
"""The same by torch's names, which are numpy's."""
COMPLEX_PARTS: Final = {DType.C64: DType.F32, DType.C128: DType.F64}


class Ref(NamedTuple):
    """An argument that is an input, a weight or the result of an earlier node."""

    name: str


class Option(NamedTuple):
    """A device, layout or memory format, by its name in torch. None of them changes a value."""

    name: str


@dataclass(frozen=True)
class TensorMeta:
    """What torch recorded of a tensor. A symbolic size is the text of its expression."""

    dtype: DType
    sizes: tuple[int | str, ...]
    strides: tuple[int | str, ...]


@dataclass(frozen=True)
class NumberMeta:
    """A Python number that is computed at run time; `size` is its expression if it is an int."""

    dtype: DType
    size: int | str | None = None


@dataclass
class Node:
    """One call. `target` is `aten.add.Tensor`, `operator.mul` or `higher_order.cond`."""

    name: str
    target: str
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[str | None]
    """The names of its results; None for one that is not a tensor or a number."""
    module: str = ""
    file: str | None = None
    line: int | None = None
    parameters: list[str] = field(default_factory=list[str])
    """What the overload's schema calls `args`; empty if the target has no schema."""
    caller: tuple[str, int] | None = None
    """A library's file and line. Locations have it; messages name the model and the node."""

    @property
    def label(self) -> str:
        return f"{self.module}/{self.name}" if self.module else self.name

    @property
    def place(self) -> Place:
        return Place(self.file, self.line, None, self.label)

    def references(self) -> Iterator[str]:
        references: list[Ref] = []
        map_references([self.args, self.kwargs], references.append)
        return (reference.name for reference in references)


@dataclass
class Graph:
    inputs: list[str]
    nodes: list[Node]
    outputs: list[Any]
    meta: dict[str, TensorMeta | NumberMeta]

    def is_complex(self, name: str | None) -> bool:
        return name in self.meta and self.meta[name].dtype in COMPLEX_PARTS

    def target_of(self, node: Node) -> str:
        """The key of a node's converter."""
        touched = (*node.results, *node.references())
        is_data = any(isinstance(self.meta.get(name or ""), TensorMeta) for name in node.results)
        if node.target.startswith("aten.") and is_data and any(map(self.is_complex, touched)):
            return node.target.replace("aten.", "complex.")
        return node.target

    def walk(self) -> Iterator[tuple[Graph, Node]]:
        """Every node, also of the graphs that nodes take as arguments."""
        for node in self.nodes:
            yield self, node
            for argument in node.args:
                if isinstance(argument, Graph):
                    yield from argument.walk()


@dataclass
class Program:
    graph: Graph
    inputs: list[str] = field(default_factory=list[str])
    """The graph's inputs that the caller feeds."""
    weights: dict[str, tuple[str, Weight]] = field(default_factory=dict[str, tuple[str, Weight]])
    """Its other inputs, each with its module path."""
    outputs: list[tuple[str, Ref]] = field(default_factory=list[tuple[str, Ref]])
    updates: dict[str, Ref] = field(default_factory=dict[str, Ref])
    """The new values of inputs, in a program that torch has already functionalised."""
    guards: list[str] = field(default_factory=list[str])
    """Python conditions on the inputs' sizes, under which the program is valid."""
    hints: dict[str, int] = field(default_factory=dict[str, int])
    """The value of each symbol in the example that was traced."""
    symbols: dict[str, str] = field(default_factory=dict[str, str])
    """Names to use in place of torch's own for its symbols."""

    def sort_outputs(self, targets: Sequence[tuple[str, bool] | None]) -> None:
        """Divide the graph's outputs into `updates` and `outputs`, which are given names.

        The target of an update is `(name, True)` for an input, and `(path, False)` for a weight.
        """
        placeholders = {path: name for name, (path, _) in self.weights.items()}
        for target, value in zip(targets, self.graph.outputs, strict=True):
            if target is not None:
                name, is_input = target
                self.updates[name if is_input else placeholders[name]] = value
            elif isinstance(value, Ref):
                self.outputs.append((f"output_{len(self.outputs)}", value))

    @property
    def communicates(self) -> bool:
        return any(node.target.startswith("_c10d_functional.") for _, node in self.graph.walk())


def map_references(argument: Any, function: Callable[[Ref], Any]) -> Any:
    """`argument` with `function` applied to each `Ref` in it."""
    if isinstance(argument, Ref):
        return function(argument)
    if isinstance(argument, list):
        return [map_references(item, function) for item in cast("list[Any]", argument)]
    if isinstance(argument, dict):
        items = cast("Mapping[str, Any]", argument).items()
        return {key: map_references(item, function) for key, item in items}
    return argument


def range_guards(size: str, low: int | None, high: int | None) -> list[str]:
    bounds = ((">=", low), ("<=", high))
    return [f"{size} {relation} {bound}" for relation, bound in bounds if bound is not None]


_TORCH_FILE: Final = re.compile(r"-packages[/\\]torch[/\\]|/torch/(nn|fx)/")
"""An installed torch, or one that is built in place. A user's folder may be called torch too."""


def source_line(stack_trace: str | None) -> tuple[str | None, int | None]:
    """The innermost frame of a stack trace that is not part of torch's own layers."""
    frames = [
        line for line in (stack_trace or "").split("\n") if line.lstrip().startswith('File "')
    ]
    own = [frame for frame in frames if not _TORCH_FILE.search(frame)] or frames
    if not own:
        return None, None
    file, _, rest = own[-1].partition('"')[2].partition('", line ')
    number = rest.partition(",")[0]
    return file, int(number) if number.isdecimal() else None
