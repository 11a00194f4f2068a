"""Puts the stages of a pipeline together again, for a pass that must see the whole model."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from ...ir.edit import merge_duplicates, remove_dead
from ...ir.graph import GraphOp, ReturnOp, Stage, graphs
from ...ir.names import name_of
from ...ir.stages import input_types, models, output_types, splits_of
from ...rewrite.passes import Pass, Session
from . import PpShard


def apply_to_whole(instance: Pass, module: ModuleOp, session: Session) -> None:
    """Join the stages, run the pass, and cut as many stages by what they cost afterwards."""
    cuts: dict[str, PpShard] = {}
    for stages in models(module):
        if (stage := stages[0].stage) is not None:
            cuts[stage.model] = PpShard(stage.over, stage.count, stage.shares)
            module.body.block.insert_op_before(_joined(stages, stage), stages[0])
            for graph in stages:
                module.body.block.erase_op(graph)
    instance.apply(session, module)
    for graph in graphs(module):
        if graph.sym_name in cuts:
            cuts[graph.sym_name].run_if_able(graph, session)


def _joined(stages: Sequence[GraphOp], model: Stage) -> GraphOp:
    inputs = {name: kind for graph in stages for name, kind in input_types(graph).items()}
    outputs = {name: kind for graph in stages for name, kind in output_types(graph).items()}
    whole = GraphOp.empty(model.model, [(name, inputs[name]) for name in model.inputs])
    ports: dict[str | None, SSAValue] = dict(zip(model.inputs, whole.block.args, strict=True))
    for graph in stages:
        twins: dict[SSAValue, SSAValue] = {v: ports[name_of(v)] for v in graph.block.args}
        whole.block.add_ops([op.clone(twins) for op in graph.ops[:-1]])
        end = graph.terminator
        ports.update(zip(end.names, map(twins.__getitem__, end.operands), strict=True))
    returned, types = [ports[n] for n in model.outputs], [outputs[n] for n in model.outputs]
    whole.block.add_op(ReturnOp.of(returned, model.outputs, types))
    whole.location, whole.attributes = stages[0].location, stages[0].attributes | whole.attributes
    whole.stage = None
    whole.split = splits_of(stages)
    whole.interleaved = {name: how for each in stages for name, how in each.interleaved.items()}
    merge_duplicates(whole.block)
    remove_dead(whole)
    return whole
