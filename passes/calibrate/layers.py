"""Runs a graph a few layers at a time, on all samples, with what lies between kept on disk."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final, NamedTuple, TypeAlias

from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...base.errors import MeshwrightError, Place
from ...base.plan import StatePair
from ...base.weights import Weight
from ...ir.builder import Builder
from ...ir.edit import erase, remove_dead
from ...ir.graph import GraphOp, ReturnOp
from ...ir.names import name_of
from ...rewrite.host import Host
from ..pp_shard.backbone import Backbone
from ..pp_shard.cutting import cut_into_stages
from .samples import Sample

PIECE_BYTES: Final = 48 << 20
"""A piece ends at the first matmul after this many bytes of weights."""

Results: TypeAlias = Mapping[int, Mapping[str, Any]]
"""The outputs of one run, for each rank."""


class Wanted(NamedTuple):
    """A value to observe. A `label` for each of its rows comes with it, as a last column."""

    value: SSAValue
    label: SSAValue | None


def run_in_pieces(
    graph: GraphOp,
    wanted: Mapping[str, Wanted],
    samples: Iterable[Sample],
    states: Sequence[StatePair],
    host: Host,
    observe: Callable[[Results], None],
) -> Iterator[list[str]]:
    """Show `observe` the values in `wanted`, and yield their names once it has seen all of them.

    The graph may be edited meanwhile. Nothing is yielded if there are no samples.
    """
    with TemporaryDirectory(prefix="meshwright-") as folder:
        files: list[tuple[Path, Path]] = []
        is_stepped = False
        for index, sample in enumerate(samples):
            files.append((sample.path, Path(folder, str(index))))
            files[-1][1].write_bytes(pickle.dumps(sample.steps))
            is_stepped |= len(sample.steps) > 1
        carried = {state.output: state.input for state in states if is_stepped}
        pieces = _pieces(_probe(graph, wanted, carried), carried) if files else []
        takes = [{name_of(value) for value in piece.block.args} for piece in pieces]
        for index, piece in enumerate(pieces):
            later, gives = set[str | None]().union(*takes[index + 1 :]), piece.terminator.names
            carry = {name: carried[name] for name in gives if name in carried}
            with host.open(piece, carry) as running:
                for source, file in files:
                    steps: list[dict[str, Any]] = pickle.loads(file.read_bytes())
                    for number, known in enumerate(steps):
                        feeds = {name: known[name] for name in known if name in takes[index]}
                        try:
                            observe(results := running.run_ranks(feeds))
                        except MeshwrightError as error:
                            raise MeshwrightError(error.message, Place(str(source))) from None
                        steps[number] = {
                            n: v for n, v in (known | results[0]).items() if n in later
                        }
                    file.write_bytes(pickle.dumps(steps))
            yield [name for name in gives if name in wanted]


def _probe(graph: GraphOp, wanted: Mapping[str, Wanted], carried: Mapping[str, str]) -> GraphOp:
    """A copy of the graph that returns the wanted values and the carried states."""
    twins: dict[SSAValue, SSAValue] = {}
    probe = graph.clone(twins)
    end = probe.terminator
    outputs = {name: v for name, v in zip(end.names, end.operands, strict=True) if name in carried}
    erase(end)
    b = Builder(probe.block)
    for name, (value, label) in wanted.items():
        outputs[name] = x = twins[value]
        if label is not None:
            column = b.op("Unsqueeze", b.cast(twins[label], DType.F32), [1])
            outputs[name] = b.concat([b.cast(x, DType.F32), column], 1)
    probe.block.add_op(ReturnOp.of(list(outputs.values()), list(outputs)))
    ports = {*outputs, *map(name_of, probe.block.args)}
    probe.split = {name: split for name, split in probe.split.items() if name in ports}
    probe.interleaved = {name: how for name, how in probe.interleaved.items() if name in ports}
    probe.unfused = 0
    remove_dead(probe)
    return probe


def _pieces(probe: GraphOp, carried: Mapping[str, str]) -> list[GraphOp]:
    """The probe stays whole if it is divided over ranks, or if a cut would part a state's ports."""
    pieces = [probe]
    if probe.mesh.ranks == 1 and len(edges := _edges(backbone := Backbone(probe))) > 2:
        stages = cut_into_stages(backbone, edges, "pieces")
        if all(_keeps_its_states(stage, carried) for stage in stages):
            pieces = stages
    for piece in pieces:
        piece.stage = piece.roles = piece.generation = None
        piece.conditions = probe.conditions if piece is probe else ()
    return pieces


def _edges(backbone: Backbone) -> list[int]:
    edges, held = [0], set[Weight]()
    for index, op in enumerate(backbone.ops):
        if op in backbone.facts.weight_index and sum(each.nbytes for each in held) >= PIECE_BYTES:
            edges.append(index)
            held.clear()
        held.update(each for each in backbone.sources[op] if isinstance(each, Weight))
    return [*edges, len(backbone.ops)]


def _keeps_its_states(stage: GraphOp, carried: Mapping[str, str]) -> bool:
    read = {name_of(value) for value in stage.block.args} & {*carried.values()}
    return read == {carried[name] for name in stage.terminator.names if name in carried}
