"""Lays a legal graph out as files: a model and a side file for each rank."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx import GraphProto, ModelProto

from ..base.marks import MARK_KEY, mark_of
from ..base.part_records import PART_KEY
from ..base.staging import StagingFolder
from ..base.weights import Weight
from ..dialects.tensor.protos import external_tensor, inline_tensor
from ..ir.graph import GraphOp, Mesh, walk
from ..ir.per_rank import depends_on_rank, for_rank
from ..ir.stages import whole_mesh
from ..ir.types import dtype_of
from .header import model_header
from .legalize import Target
from .opset import OLD_OPSET, needed_opset, opset_of_types
from .program import OnnxProgram
from .side_file import SideFileLayout, stays_inline
from .weight_parts import WeightParts


@dataclass(frozen=True)
class RankLayout:
    """What one rank's files are called, and which weights they hold."""

    name: str
    position: Mapping[str, int]
    constants: Mapping[str, Weight]
    side_file: SideFileLayout


class OnnxWriter:
    """Nothing is read or written until `write`."""

    def __init__(
        self,
        graph: GraphOp,
        output: Path,
        target: Target,
        side_name: Callable[[str, Collection[str]], str],
    ) -> None:
        """`side_name` gives the name of a model's side file, from those of all ranks' models."""
        self.graph, self.output, self._side_name = graph, output, side_name
        self.target = target
        self.program = OnnxProgram(graph, _choose_opset(graph, target), target.writes_defaults)
        self._inline = {name for name, w in self.program.constants.items() if stays_inline(w)}
        self._varying = {name for name, w in self.program.constants.items() if depends_on_rank(w)}
        self._side_files: dict[tuple[Weight, ...], SideFileLayout] = {}

    def layouts(self) -> Iterator[RankLayout]:
        """Ranks that hold the same weights share a side file."""
        mesh, stem, axes = self.graph.mesh, self.output.stem, whole_mesh(self.graph)
        tag = "".join(f"_{_plain(axis)}{size}" for axis, size in axes.items() if size > 1)
        side_files = self._side_files
        names = [f"{stem}{tag}_rank{rank}.onnx" for rank in range(Mesh(axes).ranks)]
        names = names if tag else [self.output.name]
        first = self.graph.stage.index * mesh.ranks if self.graph.stage else 0
        for rank, name in enumerate(names[first : first + mesh.ranks]):
            position = mesh.position(rank)
            constants = {
                key: for_rank(weight, position) if key in self._varying else weight
                for key, weight in self.program.constants.items()
            }
            large = tuple(weight for key, weight in constants.items() if key not in self._inline)
            if (side_file := side_files.get(large)) is None:
                side_file = side_files[large] = SideFileLayout.of(
                    self._side_name(name, names), large
                )
            yield RankLayout(name, position, constants, side_file)

    def write_models(
        self, stage: StagingFolder, side_marks: Mapping[Path, str], *, marked: bool
    ) -> list[tuple[str, str]]:
        """Return each rank's file and mark. Only `marked` models, those of a plan, hold theirs."""
        shared = model_header(self.graph, self.program)
        for name, weight in self.program.constants.items():
            if name in self._inline and name not in self._varying:
                shared.graph.initializer.append(inline_tensor(weight, name))
        models: dict[str, str] = {}
        ranks: list[tuple[str, str]] = []
        mesh, constants = self.graph.mesh, self.program.constants
        parts = WeightParts([*map(mesh.position, range(mesh.ranks))])
        records = {name: parts.records(w) for name, w in constants.items() if name in self._varying}
        for rank, layout in enumerate(self.layouts()):
            model = self._model(
                shared, layout, side_marks.get(stage.folder / layout.side_file.name)
            )
            for tensor in model.graph.initializer:
                if tensor.name in records:
                    tensor.metadata_props.add(key=PART_KEY, value=records[tensor.name][rank])
            mark = mark_of(data := model.SerializeToString(deterministic=True))
            if models.setdefault(mark, layout.name) == layout.name:
                addition = ModelProto()  # Protobuf merges messages that follow each other.
                if marked:
                    addition.metadata_props.add(key=MARK_KEY, value=mark)
                stage.add(layout.name).write_bytes(data + addition.SerializeToString())
            ranks.append((models[mark], mark))
        return ranks

    def _model(self, shared: ModelProto, layout: RankLayout, side_mark: str | None) -> ModelProto:
        model, side_file = ModelProto(), layout.side_file
        model.CopyFrom(shared)
        self.program.write(model.graph, layout.position)
        # A rank with fewer experts than others names its last one several times. A memory
        # schedule, which is the same for all ranks, loads it by each of those names.
        firsts, inputs = dict[Weight, str](), {value.name for value in model.graph.input}
        aliases = {
            name: first
            for name, weight in layout.constants.items()
            if name in self._varying and name not in inputs and self.graph.memory is None
            if (first := firsts.setdefault(weight, name)) != name
        }
        if aliases:
            _rename_operands(model.graph, aliases)
        for name, weight in layout.constants.items():
            if name in aliases:
                continue
            if name not in self._inline:
                tensor = external_tensor(weight, name, side_file.name, side_file.offsets[weight])
                if side_mark:  # One tensor speaks for the file.
                    tensor.metadata_props.add(key=MARK_KEY, value=side_mark)
                    side_mark = None
                model.graph.initializer.append(tensor)
            elif name in self._varying:
                model.graph.initializer.append(inline_tensor(weight, name))
        return model


def _rename_operands(graph: GraphProto, names: Mapping[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for attribute in node.attribute:
            _rename_operands(attribute.g, names)


def _plain(axis: str) -> str:
    """A mesh axis as part of a file name."""
    return "".join(letter for letter in axis if letter.isalnum())


def _choose_opset(graph: GraphOp, target: Target) -> int:
    if any(op.kind in target.stops_at_opset_21 for op in walk(graph.block)):
        needs = [needed_opset(op, OLD_OPSET) for op in walk(graph.block)]
        if max(*needs, opset_of_types(map(dtype_of, graph.block.args), OLD_OPSET)) == OLD_OPSET:
            return OLD_OPSET
    opset = opset_of_types(map(dtype_of, graph.block.args))
    for op in walk(graph.block):
        needed = needed_opset(op)
        if (limit := target.highest_opset) is not None and needed > limit:
            raise op.error(
                f"needs opset {needed}, and {target.reader} reads up to {limit}; use --target onnx"
            )
        opset = max(opset, needed)
    return opset
