"""Converts a `Program` into a graph, node by node."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any, Final, cast

from xdsl.ir import Block, OpResult, SSAValue

from ...base import dims
from ...base.dims import Dim
from ...base.dtypes import DType
from ...base.errors import BAD_DATA, MeshwrightError
from ...base.weights import File, Leaf, Weight
from ...ir.builder import Builder
from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, ReturnOp
from ...ir.locations import Origin, without_position
from ...ir.names import name_of, set_name
from ...ir.types import TensorType, shape_of, tensor, type_of
from ...ir.validation import conflict
from ...ir.xdsl_internals import set_type
from .aliases import Cell, TensorView, is_viewable
from .arguments import bind, names_axis_of_scalar, with_positive_axes
from .call import Call
from .liveness import check_supported, live_nodes
from .program import (
    COMPLEX_PARTS,
    Graph,
    Node,
    NumberMeta,
    Option,
    Program,
    Ref,
    TensorMeta,
    map_references,
)
from .registry import Alias, Converter, find_converter
from .sizes import Sizes

UPDATED: Final = ".updated"
"""The ending of the output that holds the new value of a buffer or input."""

_PLACEMENT: Final = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking"})


class ImporterCall(Call):
    """The `Call` that converters get. A few need the importer's scope, strides or mesh too."""

    def __init__(self, importer: Importer, node: Node, types: Sequence[TensorType | None]) -> None:
        file, line = node.caller or (node.file or "", node.line or 0)
        location = Origin(node.label, file=file, line=line).location()
        if node.caller is not None:
            location = without_position(location)
        super().__init__(importer.block, location, node, types, importer.sizes, importer.numbers)
        self.importer = importer


class Importer:
    def __init__(self, program: Program, mesh: dict[str, int] | None = None) -> None:
        check_supported(program)
        self.program, self.mesh, self.sizes = program, mesh or {}, Sizes(program)
        inputs = [(name, self.type(program.graph.meta[name])) for name in program.inputs]
        self.graph = GraphOp.empty("main", inputs)
        self.block = self.graph.block
        self.numbers: set[SSAValue] = set()
        """The values that stand for Python numbers."""
        self.unplaced: dict[str, SSAValue] = {}
        """The numbers of the symbols that no tensor has as a dim yet."""
        self.missing: dict[str, Call] = {}
        """The results that converters did not give, which is an error only if they are used."""
        self.scope: dict[str, Cell | Dim] = {}
        self.meta = program.graph.meta
        self.state: dict[str, Cell] = {}

    def run(self) -> GraphOp:
        program = self.program
        for name, value in zip(program.inputs, self.block.args, strict=True):
            self.scope[name] = self.state[name] = self.cell(value, self.meta[name])
        self.add_weights()
        self.convert_nodes(program.graph)
        self.check_not_bytes(reference.name for _, reference in program.outputs)
        outputs = {name: self.output(reference) for name, reference in program.outputs}
        for name, cell in self.state.items():
            if cell.version:
                outputs[name + UPDATED] = cell.value
        for name, reference in program.updates.items():
            path = program.weights[name][0] if name in program.weights else name
            outputs[path + UPDATED] = self.output(reference)
        self.block.add_op(ReturnOp.of(list(outputs.values()), list(outputs)))
        merge_duplicates(self.block)
        remove_dead(self.graph)
        return self.graph

    def add_weights(self) -> None:
        tied: dict[object, Cell] = {}
        for name, (path, weight) in self.program.weights.items():
            key: Weight | int = weight if isinstance(weight, File) else id(weight)
            if weight.dtype in COMPLEX_PARTS:
                weight = _as_pairs(path, weight)
            stored = tensor(weight.dtype, weight.shape)
            if name in self.meta and conflict(stored, expected := self.type(self.meta[name])):
                raise MeshwrightError(f"{path} is stored as {stored}, but used as {expected}")
            if key not in tied:
                value = Builder(self.block).constant(weight, name=path)
                tied[key] = self.state[path] = Cell(value)
            self.scope[name] = tied[key]

    def type(self, meta: TensorMeta | NumberMeta) -> TensorType:
        shape = self.sizes.shape(meta) if isinstance(meta, TensorMeta) else ()
        if meta.dtype in COMPLEX_PARTS:
            return tensor(COMPLEX_PARTS[meta.dtype], (*shape, 2))
        return tensor(meta.dtype, shape)

    def cell(self, value: SSAValue, meta: TensorMeta | NumberMeta) -> Cell:
        if isinstance(meta, NumberMeta):
            self.numbers.add(value)
            symbol = None if meta.size is None else dims.as_symbol(self.sizes.dim(meta.size))
            if symbol is not None:
                self.unplaced.setdefault(symbol, value)
        return Cell(value)

    def read(self, reference: Ref) -> SSAValue | Dim:
        if reference.name not in self.scope:
            if reference.name in self.missing:
                raise self.missing[reference.name].refuse("only its first result is supported")
            raise MeshwrightError(f"{reference.name} is used before its definition")
        held = self.scope[reference.name]
        return held.read() if isinstance(held, Cell) else held

    def output(self, reference: Ref) -> SSAValue:
        value = self.read(reference)
        return value if isinstance(value, SSAValue) else Builder(self.block).dims(value)

    def convert_nodes(self, graph: Graph) -> None:
        for node in live_nodes(graph):
            converter = find_converter(graph.target_of(node))
            try:
                if not self.bind_size(node) and converter is not None:
                    self.convert(node, converter)
            except BAD_DATA as error:
                reason = f"its arguments are not supported ({type(error).__name__}: {error})"
                raise ImporterCall(self, node, ()).refuse(reason) from error

    def inline(self, graph: Graph, arguments: Sequence[Any], block: Block) -> list[Cell | Dim]:
        """Convert a graph that a node takes, at the end of `block`. `arguments` are unconverted."""
        outer = (self.scope, self.meta)
        values = [self.scope[value.name] for value in arguments if isinstance(value, Ref)]
        inner = dict(zip(graph.inputs, values, strict=True))
        self.scope, self.meta = inner, graph.meta
        with self.inside(block):
            self.convert_nodes(graph)
        self.scope, self.meta = outer
        return [inner[value.name] if isinstance(value, Ref) else 0 for value in graph.outputs]

    @contextmanager
    def inside(self, block: Block) -> Generator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer

    def bind_size(self, node: Node) -> bool:
        """If the node only computes a size that tensors determine, take torch's expression."""
        name = node.results[0] if len(node.results) == 1 else None
        meta = None if name is None else self.meta[name]
        if name is None or not isinstance(meta, NumberMeta) or meta.size is None:
            return False
        size = self.sizes.dim(meta.size)
        if any(symbol[0] == "?" or symbol in self.unplaced for symbol in dims.symbols(size)):
            return False
        self.scope[name] = size
        return True

    def convert(self, node: Node, converter: Converter) -> None:
        metas = [None if name is None else self.meta[name] for name in node.results]
        call = ImporterCall(self, node, [meta and self.type(meta) for meta in metas])
        args = map_references(node.args, self.read)
        kwargs = map_references(node.kwargs, self.read)
        kwargs = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        touched = [*metas, *map(self.meta.get, node.references())]
        if converter.is_own:
            is_complex = any(meta and meta.dtype in COMPLEX_PARTS for meta in touched)
            args, kwargs = with_positive_axes(call, converter.function, args, kwargs, is_complex)
        self.place_symbols(call)
        moves_bytes = converter.alias is not Alias.NEVER and call.dtype is DType.U8
        if not moves_bytes and not node.target.startswith("tex."):
            self.check_not_bytes(node.references(), node)
        results = _invoke(call, converter, args, kwargs)
        for index, (name, meta) in enumerate(zip(node.results, metas, strict=True)):
            result = results[index] if index < len(results) else None
            if name is None or meta is None or result is None:
                self.missing.update({name: call} if name and name not in self.scope else {})
                continue
            if not isinstance(result, SSAValue):
                self.scope[name] = result
                continue
            value = _conform(call, converter, cast("SSAValue", result), index, name)
            if converter.in_place:
                self.scope[name] = self.write(call, 0, value)
            elif self.shares_memory(node, converter.alias, meta):
                view = self.view(call, converter, index, args[1:], kwargs)
                self.scope[name] = Cell(value, view, view.base.root.version)
            else:
                self.scope[name] = self.cell(value, meta)
        # With one operand, einsum returns a view unless it sums.
        if node.target.startswith("aten.einsum") and len(operands := [*node.references()]) == 1:
            for name in (*operands, *filter(None, node.results)):
                cast("Cell", self.scope[name]).root.shared_by = "einsum"

    def write(self, call: Call, argument: int, value: SSAValue) -> Cell:
        """Give one of the node's arguments a new value."""
        cell = cast("Cell", self.scope[call.node.args[argument].name])
        cell.write(call, call.cast(value, type_of(cell.value).dtype))
        return cell

    def check_not_bytes(self, names: Iterable[str], node: Node | None = None) -> None:
        """Transformer Engine's uint8 tensors are FP8 here, so they cannot be used as integers."""
        for name in names:
            cell = self.scope.get(name)
            if isinstance(cell, Cell) and self.meta[name].dtype is DType.U8 and _is_fp8(cell.value):
                message = f"{name} is FP8 data labelled uint8; dequantize it before any other use"
                raise MeshwrightError(message, node.place if node else None)

    def memory_order(self, reference: Ref) -> list[int] | None:
        """A tensor's axes from the slowest to the fastest, if it fills its memory without gaps."""
        meta = cast("TensorMeta", self.meta[reference.name])
        sizes, strides = ([*map(self.sizes.example, d)] for d in (meta.sizes, meta.strides))
        order = sorted(range(len(sizes)), key=lambda axis: -strides[axis])
        spans = [math.prod(sizes[axis] for axis in order[i + 1 :]) for i in range(len(order))]
        dense = all(sizes[a] == 1 or strides[a] == n for a, n in zip(order, spans, strict=True))
        root = cast("Cell", self.scope[reference.name]).root
        return order if dense and type_of(root.value).size == self.type(meta).size else None

    def place_symbols(self, call: Call) -> None:
        """Give a source to each size in the results that so far is only a number."""
        for kind in call.types if self.unplaced else ():
            for dim in (kind and kind.shape) or ():
                for symbol in sorted(dims.symbols(dim) & self.unplaced.keys()):
                    call.as_size(self.unplaced.pop(symbol), dims.symbol(symbol))

    def view(
        self, call: Call, converter: Converter, index: int, args: Any, kwargs: Any
    ) -> TensorView:
        def here() -> Call:
            again = ImporterCall(self, call.node, call.types)
            again.location = call.location  # `_conform` knows a node's ops by this object.
            return again

        def select(base: SSAValue) -> SSAValue:
            if converter.alias is Alias.IF_UNCHANGED:
                return base
            value = _invoke(here(), converter, [base, *args], kwargs)[index]
            if shape_of(value) != call.shape_at(index) and value is not base:
                set_type(value, tensor(type_of(value).dtype, call.shape_at(index)))
            return value

        def write_back(base: SSAValue, value: SSAValue) -> SSAValue:
            assert converter.write_back is not None
            return converter.write_back(here(), base, value, *args, **kwargs)

        base = cast("Cell", self.scope[call.node.args[0].name])
        return TensorView(base, select, write_back if converter.write_back else None)

    def shares_memory(self, node: Node, alias: Alias, result: TensorMeta | NumberMeta) -> bool:
        if alias in (Alias.NEVER, Alias.ALWAYS):
            return alias is Alias.ALWAYS
        source = self.meta[node.args[0].name]
        assert isinstance(source, TensorMeta)
        assert isinstance(result, TensorMeta)
        if alias is Alias.IF_UNCHANGED:
            options = zip(source.sizes, source.strides, result.strides, strict=True)
            moved = any(size != 1 and old != new for size, old, new in options)
            return source.dtype == result.dtype and not moved and not _asks_for_copy(node)
        lists = (source.sizes, source.strides, result.sizes)
        return is_viewable(*([self.sizes.example(size) for size in sizes] for sizes in lists))


def _as_pairs(path: str, weight: Weight) -> Weight:
    if not isinstance(weight, Leaf):
        raise MeshwrightError(f"{path} is complex and not contiguous; call contiguous() on it")
    return replace(weight, element=COMPLEX_PARTS[weight.dtype], dims=(*weight.dims, 2))


def _is_fp8(value: SSAValue) -> bool:
    return type_of(value).dtype in (DType.F8E4M3FN, DType.F8E8M0)


def _asks_for_copy(node: Node) -> bool:
    flags = [value for value in node.args if isinstance(value, bool)]
    return bool(node.kwargs.get("copy")) or flags[1:] == [True]  # After `non_blocking`.


def _invoke(call: Call, converter: Converter, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    if converter.is_own and names_axis_of_scalar(call, args, kwargs):
        return _invoke_on_vectors(call, converter, args, kwargs)
    args = [None if isinstance(value, Option) else value for value in args]
    ordered, named = bind(
        converter.function, call.node.parameters if converter.is_own else (), args
    )
    results = converter.function(call, *ordered, **named, **kwargs)
    return list(cast("Sequence[Any]", results)) if isinstance(results, list | tuple) else [results]


def _invoke_on_vectors(
    call: Call, converter: Converter, args: list[Any], kwargs: dict[str, Any]
) -> list[Any]:
    def vector(x: Any) -> Any:
        value = cast("SSAValue", x)
        is_tensor = isinstance(x, SSAValue) and value not in call.numbers
        return call.reshape(value, [1]) if is_tensor and not shape_of(value) else value

    lifted = copy(call)
    lifted.types = [kind and tensor(kind.dtype, kind.shape or [1]) for kind in call.types]
    results = _invoke(lifted, converter, [*map(vector, args)], kwargs)
    pairs = zip(results, call.types, strict=False)
    return [kind and call.reshape(result, kind.shape or ()) for result, kind in pairs]


def _conform(call: Call, converter: Converter, value: SSAValue, index: int, name: str) -> SSAValue:
    """Give a converter's result the type that torch recorded, which is the simplest there is."""
    recorded = cast("TensorType", call.types[index])
    if converter.alias is not Alias.NEVER and recorded.dtype is DType.U8 and _is_fp8(value):
        recorded = tensor(type_of(value).dtype, recorded.shape)
    value = call.cast(value, recorded.dtype)
    if conflict(type_of(value), recorded):
        raise call.refuse(f"the converter gives {value.type}, but torch recorded {recorded}")
    if isinstance(value, OpResult) and value.op.location is call.location:
        set_type(value, recorded)
        set_name(value, name_of(value) or name)
    return value
