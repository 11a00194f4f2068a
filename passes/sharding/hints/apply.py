"""Checks hints against a model, and turns them into annotations.

A hint that would give a wrong model is refused: groups that do not name `nb_rank` different ranks,
an axis or rank that is not the tensor's, a `reduce_op` other than max or min under context
parallelism, `gather_kv` off without `replace`, and a `replace` whose `is_causal` or shuffles would
change the result.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from xdsl.ir import SSAValue

from ....base.errors import MeshwrightError, Place
from ....ir.gaps import infer_gaps, missing_shapes
from ....ir.graph import MAX_RANKS, GraphOp
from ....ir.names import name_of
from ....ir.op import Op
from ....ir.types import shape_of, stated_dims
from ....rewrite.passes import Session
from ...analysis.cuts import Cuts
from ...analysis.division import Division
from ..annotations import annotate, annotate_result
from ..axis_facts import AxisFacts
from ..sequence import even_cuts, find_sequence, held_cuts
from .attention import Core, find_core
from .file import AttentionLayerHint, ShardTensor, read_hints


class Hints:
    """A hints file, about to steer one sharding pass."""

    def __init__(self, path: Path, pass_name: str) -> None:
        self.path, self.data = path, read_hints(path)
        if self.data.pass_name != pass_name:
            raise self.error(f"these hints are for {self.data.pass_name}, not {pass_name}")
        layers = self.data.attention_layers if self.data.parallelism == "CP" else ()
        self.wants_fusion = any(layer.replace for layer in layers)

    def error(self, message: str) -> MeshwrightError:
        return MeshwrightError(message, Place(str(self.path)))

    def ranks(self, requested: int | None) -> int | None:
        """The number of ranks. 1 is the default that Polygraphy writes, so --ranks overrides it."""
        given = self.data.dist_collectives.nb_rank
        if not 1 <= given <= MAX_RANKS:
            raise self.error(f"nb_rank must be from 1 to {MAX_RANKS}, not {given}")
        if given == 1:
            return requested or 1
        if requested not in (None, given):
            raise self.error(f"nb_rank is {given}, but {requested} ranks were asked for")
        return given

    def set_group(self, graph: GraphOp, ranks: int) -> None:
        how = self.data.dist_collectives
        if how.groups and (len(set(how.groups)) != ranks or len(how.groups) != ranks):
            raise self.error(f"groups is {list(how.groups)}, but must name {ranks} different ranks")
        if min(how.groups, default=0) < 0 or not -1 <= how.root <= max(ranks - 1, *how.groups, 0):
            raise self.error("groups and root must be ranks of the communicator (root may be -1)")
        if how.group_size not in (0, ranks):
            raise self.error(f"group_size is {how.group_size}, but the group has {ranks} ranks")
        if self.data.parallelism == "CP" and how.reduce_op not in ("max", "min"):
            raise self.error(
                f"reduce_op {how.reduce_op} would combine the ranks' equal copies of each input "
                "while scattering it, and change its values; use max or min"
            )
        if how.groups:
            if graph.mesh.ranks != ranks:
                raise self.error("groups names one group, but the mesh has several axes")
            graph.devices = tuple(how.groups)

    def annotate(self, graph: GraphOp, mesh_axis: str, session: Session) -> None:
        """Apply context-parallel hints. Tensor-parallel ones say nothing about tensors."""
        if self.data.parallelism != "CP":
            return
        infer_gaps(graph)
        ranks, returned = graph.axes[mesh_axis], graph.terminator
        inputs = {name_of(value): value for value in graph.block.args}
        values = {name_of(v): v for op in graph.ops for v in op.results} | inputs
        facts = AxisFacts(graph, mesh_axis)
        cores = [(layer, self._core(facts, values, layer)) for layer in self.data.attention_layers]
        for hint in dict.fromkeys(self.data.inputs):
            if hint.name not in inputs:
                raise self.error(f"the model has no input {hint.name}")
            value = inputs[hint.name]
            if shape_of(value) is None:
                raise self.error(f"cannot divide {hint.name}: {missing_shapes(graph)}")
            annotate_result(value, mesh_axis, self._cuts(hint, value, ranks))
        divisions = find_sequence(AxisFacts(graph, mesh_axis))
        for layer, core in cores:
            self._check_layer(layer, core, ranks)
            self._steer(layer, core, divisions, mesh_axis)
        for hint in dict.fromkeys(self.data.outputs):
            if hint.name not in returned.names:
                raise self.error(f"the model has no output {hint.name}")
            index = returned.names.index(hint.name)
            cuts = self._cuts(hint, returned.operands[index], ranks)
            held = _held_axes(returned.operands[index], divisions)
            if held and held != [cuts[0][0]]:
                message = f"{hint.name} is computed in parts along axis {held[0]}"
                session.warn(
                    None, f"{message}; gathering it on axis {cuts[0][0]} costs an exchange"
                )
            annotate(returned, index, mesh_axis, cuts)

    def _core(
        self, facts: AxisFacts, values: Mapping[str | None, SSAValue], layer: AttentionLayerHint
    ) -> Core:
        if layer.q not in values:
            raise self.error(f"the model has no tensor {layer.q}")
        core = find_core(facts, values[layer.q])
        if core is None and (missing := missing_shapes(facts.graph)):
            raise self.error(f"cannot find the attention of {layer.q}: {missing}")
        if core is None:
            raise self.error(f"{layer.q} is not the query of an attention")
        return core

    def _cuts(self, hint: ShardTensor, value: SSAValue, ranks: int) -> Cuts:
        shape, axis = stated_dims(value), hint.seq_len_idx
        if shape_of(value) is None:
            raise self.error(f"the rank of {hint.name} is unknown; state the shapes of the inputs")
        if hint.rank not in (None, len(shape)):
            raise self.error(f"the rank of {hint.name} is {len(shape)}, not {hint.rank}")
        if not -len(shape) <= axis < len(shape):
            raise self.error(f"seq_len_idx is {axis}, but {hint.name} is {value.type}")
        if not (cuts := even_cuts(value, axis, ranks)):
            raise self.error(f"axis {axis} of {hint.name}, {value.type}, is too short to divide")
        return cuts

    def _check_layer(self, layer: AttentionLayerHint, core: Core, ranks: int) -> None:
        rank, fused = core.key_rank, layer.replace
        if self.data.kv_rank not in (None, rank):
            raise self.error(f"kv_rank is {self.data.kv_rank}, but K of {layer.q} has rank {rank}")
        if fused is None:
            return
        if fused.nb_rank not in (1, ranks):
            raise self.error(f"replace.nb_rank of {layer.q} is {fused.nb_rank}, not {ranks}")
        if fused.is_causal != core.is_causal:
            raise self.error(f"is_causal would change which keys {layer.q} attends to")
        plain = tuple(range(rank))
        keys = plain if core.is_fused else (*plain[:-2], *plain[:-3:-1])
        shuffles = (fused.q_shuffle, fused.k_shuffle, fused.v_shuffle)
        for letter, given, right in zip("qkv", shuffles, (plain, keys, plain), strict=True):
            if given and given != right:
                raise self.error(
                    f"{letter}_shuffle {list(given)} of {layer.q} would mix up the axes; "
                    f"{list(right)} gives [batch, heads, sequence, head size]"
                )

    def _steer(
        self, layer: AttentionLayerHint, core: Core, divisions: dict[Op, Division], mesh_axis: str
    ) -> None:
        rank = core.key_rank
        sides = (
            ("k", core.key, self.data.k_seq_len_idx, core.key_axis),
            ("v", core.value, self.data.v_seq_len_idx, rank - 2),
        )
        for letter, (op, index), given, sequence in sides:
            along_sequence = sequence in _held_axes(op.operands[index], divisions)
            if along_sequence and not layer.gather_kv and layer.replace is None:
                raise self.error(
                    f"without gather_kv or replace, {layer.q} would see only its own rank's keys"
                )
            fits = given in (None, sequence, sequence - rank)
            if along_sequence and layer.gather_kv and not fits:
                raise self.error(
                    f"{letter}_seq_len_idx is {given}, but the sequence of {letter.upper()} in "
                    f"{layer.q} is axis {sequence}; gathering another axis would misplace the keys"
                )
        if layer.gather_q:
            for op, index in dict.fromkeys(
                [(core.scores, 0), (core.softmax, 0), core.key, core.value]
            ):
                annotate(op, index, mesh_axis, ())
            annotate_result(core.context.results[0], mesh_axis, ())


def _held_axes(value: SSAValue, divisions: dict[Op, Division]) -> list[int]:
    return [axis for axis, _ in held_cuts(value, divisions)]
