"""Makes a graph of each stage, with inputs and outputs for what passes between them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from ...base.dims import symbol, symbols
from ...base.dtypes import DType
from ...base.strings import writable
from ...ir.builder import Builder
from ...ir.graph import GraphOp, ReturnOp, Stage
from ...ir.names import Namer, name_of
from ...ir.op import Op
from ...ir.types import TensorType, stated_dims, tensor, value_type
from .backbone import Backbone
from .known_sizes import KnownSizes


@dataclass
class _Draft:
    """What one stage has, in the values and ops of the whole graph."""

    ops: set[Op] = field(default_factory=set[Op])
    takes: set[SSAValue] = field(default_factory=set[SSAValue])
    """Inputs of the model, and values of earlier stages."""
    outputs: list[int] = field(default_factory=list[int])
    """Those of the model that it returns, by index."""
    taken_sizes: list[str] = field(default_factory=list[str])
    given_sizes: set[str] = field(default_factory=set[str])
    knows: set[str] = field(default_factory=set[str])


def cut_into_stages(backbone: Backbone, edges: Sequence[int], over: str) -> list[GraphOp]:
    """Stage `i` runs the backbone from `edges[i]` up to `edges[i + 1]`. The graph is unchanged."""
    cutter = _Cutter(backbone, edges)
    return [cutter.graph_of(index, over) for index in range(len(edges) - 1)]


class _Cutter:
    def __init__(self, backbone: Backbone, edges: Sequence[int]) -> None:
        self.backbone, self.whole = backbone, backbone.graph
        self.drafts = [_Draft() for _ in edges[1:]]
        self.stage_of = {op: bisect_right(edges, i) - 1 for op, i in backbone.position.items()}
        inputs = self.whole.block.args
        namer = Namer()
        self.names: dict[SSAValue | str, str] = {
            value: namer.fresh(name_of(value) or f"input_{value.index}") for value in inputs
        }
        """The name of the port for each value, and for each symbol whose size is passed."""
        self._namer = Namer([*self.names.values(), *self.whole.terminator.names])
        for op, index in self.stage_of.items():
            self._add(index, op)
        self._place_outputs()
        for index in range(len(self.drafts)):
            self._supply_sizes(index)
        taken = {value for draft in self.drafts for value in draft.takes}
        for value in (value for value in inputs if value not in taken):
            self.drafts[self._home_of_unread(value)].takes.add(value)
        self.passed = [value for op in backbone.ops for value in op.results if value in taken]
        for value in self.passed:
            self.names[value] = self._namer.fresh(name_of(value) or backbone.maker[value].label)

    def _add(self, index: int, op: Op) -> None:
        self.drafts[index].ops.add(op)
        self._provide(index, self.backbone.reads[op])

    def _provide(self, index: int, values: Iterable[SSAValue]) -> None:
        draft, todo = self.drafts[index], list(values)
        while todo:
            op = self.backbone.maker.get(value := todo.pop())
            if op is None or self.stage_of.get(op, index) != index:
                draft.takes.add(value)
            elif op not in draft.ops:
                draft.ops.add(op)
                todo += self.backbone.reads[op]

    def _place_outputs(self) -> None:
        """An output outside the backbone is the last stage's, unless it is a state of another."""
        end, last = self.whole.terminator, len(self.drafts) - 1
        readers = {name_of(v): i for i, draft in enumerate(self.drafts) for v in draft.takes}
        homes = {state.output: readers.get(state.input, last) for state in self.backbone.states}
        for number, (value, name) in enumerate(zip(end.operands, end.names, strict=True)):
            op = self.backbone.maker.get(value)
            if op is not None and op in self.stage_of:
                index = self.stage_of[op]
            else:  # It may need a size that only an op of the backbone tells.
                needs = (s for s in self.backbone.sources[op] if isinstance(s, Op)) if op else ()
                index = max([homes.get(name, last), *map(self.stage_of.__getitem__, needs)])
            self.drafts[index].outputs.append(number)
            self._provide(index, [value])

    def _home_of_unread(self, value: SSAValue) -> int:
        """The model keeps an input that nothing reads: where its state is written, or first."""
        paired = {s.output for s in self.backbone.states if s.input == self.names[value]}
        names = self.whole.terminator.names
        homes = (i for i, d in enumerate(self.drafts) if paired & {names[n] for n in d.outputs})
        return next(homes, 0)

    def _supply_sizes(self, index: int) -> None:
        """Let a stage know each symbol that it uses, such as the length of a cache that it lacks.

        The first stage that knows it passes it on, as the shape of an empty tensor. Where none
        does, the stage gets the op or the input that tells it.
        """
        draft, sources = self.drafts[index], self.backbone.sizes
        tried: set[str] = set()
        while True:
            known = KnownSizes(draft.takes, draft.taken_sizes).names
            draft.knows = known | {name for name, op in sources.maker.items() if op in draft.ops}
            used = {name for op in draft.ops for name in sources.used[op]}
            used |= _symbols_of(draft.takes) & sources.of_inputs
            if not (missing := used - draft.knows - tried):
                return
            name = min(missing)
            if giver := next((d for d in self.drafts[:index] if name in d.knows), None):
                giver.given_sizes.add(name)
                draft.taken_sizes.append(name)
                if name not in self.names:
                    self.names[name] = self._namer.fresh(f"size_of_{writable(name).lstrip('?')}")
            elif name in sources.maker:
                self._provide(index, sources.maker[name].results)
                tried.add(name)
            elif telling := self._inputs_with(name, draft):
                draft.takes.add(telling[0])
            else:
                tried.add(name)

    def _inputs_with(self, name: str, draft: _Draft) -> list[SSAValue]:
        """The further inputs with a symbol in their shapes: the smallest first, states last."""
        states, sizes = {state.input for state in self.backbone.states}, self.backbone.costs.sizes
        others = (value for value in self.whole.block.args if value not in draft.takes)
        found = (value for value in others if name in _symbols_of([value]))
        return sorted(found, key=lambda value: (self.names[value] in states, sizes(value)))

    def graph_of(self, index: int, over: str) -> GraphOp:
        draft, whole, end, names = self.drafts[index], self.whole, self.whole.terminator, self.names
        takes = [value for value in (*whole.block.args, *self.passed) if value in draft.takes]
        inputs = [(names[value], value_type(value)) for value in takes]
        inputs += [(names[name], _size_type(name)) for name in draft.taken_sizes]
        graph = GraphOp.empty(f"{whole.sym_name}_stage{index}", inputs)
        twins: dict[SSAValue, SSAValue] = dict(zip(takes, graph.block.args, strict=False))
        for op in sorted(draft.ops, key=self.backbone.facts.order.__getitem__):
            graph.block.add_op(op.clone(twins))

        outputs = [(twins[end.operands[n]], end.names[n], end.types[n]) for n in draft.outputs]
        own = (value for value in self.passed if self.stage_of[self.backbone.maker[value]] == index)
        outputs += [(twins[value], names[value], value_type(value)) for value in own]
        for name in sorted(draft.given_sizes):
            empty = Builder(graph.block).create("ConstantOfShape", [], results=[_size_type(name)])
            outputs.append((empty.results[0], names[name], _size_type(name)))
        values, labels, types = zip(*outputs, strict=True) if outputs else ((), (), ())
        graph.block.add_op(ReturnOp.of(values, labels, types))

        graph.location, graph.attributes = whole.location, whole.attributes | graph.attributes
        graph.axes = {axis: size for axis, size in whole.axes.items() if axis != over}
        ports = {*labels, *(name for name, _ in inputs)}
        graph.split = {name: split for name, split in whole.split.items() if name in ports}
        graph.interleaved = {n: how for n, how in whole.interleaved.items() if n in ports}
        place = (whole.sym_name, over, index, len(self.drafts))
        if index == 0:
            graph.stage = Stage(*place, tuple(names[v] for v in whole.block.args), end.names)
        else:
            graph.stage, graph.roles, graph.generation = Stage(*place), None, None
            graph.conditions = ()
        return graph


def _size_type(name: str) -> TensorType:
    return tensor(DType.F32, [0, symbol(name)])


def _symbols_of(values: Iterable[SSAValue]) -> set[str]:
    return {name for value in values for dim in stated_dims(value) for name in symbols(dim)}
