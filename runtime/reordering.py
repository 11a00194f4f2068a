"""Arranges a graph's nodes for running one at a time."""

from __future__ import annotations

from collections.abc import Mapping, Set

import onnx
from onnx.helper import make_node

from .model import attributes, reads, set_nodes, subgraphs
from .steps import is_stored


def with_branches_taken(model: onnx.ModelProto, conditions: Mapping[str, bool]) -> onnx.ModelProto:
    """A copy in which each If on one of these inputs has given way to the branch that it takes.

    A merged decoder is a single If, which would otherwise be a single step.
    """
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph, nodes = copy.graph, list[onnx.NodeProto]()
    names = _names_in(graph)
    for node in graph.node:
        if node.op_type == "If" and not node.domain and node.input[0] in conditions:
            which = "then_branch" if conditions[node.input[0]] else "else_branch"
            branch: onnx.GraphProto = attributes(node)[which]
            ports = zip(branch.output, node.output, strict=False)
            renamed = [(port.name, name) for port, name in ports if name and port.name != name]
            own = _names_in(branch)
            clashes = (own & names) - ({*node.output} - {name for _, name in renamed})
            if not clashes and not branch.sparse_initializer:
                names |= own
                graph.initializer.extend(branch.initializer)
                graph.value_info.extend((*branch.value_info, *branch.output))
                nodes += (*branch.node, *(make_node("Identity", [a], [b]) for a, b in renamed))
                continue
        nodes.append(node)
    set_nodes(graph, nodes)
    return copy


def _names_in(graph: onnx.GraphProto) -> set[str]:
    results = {name for node in graph.node for name in node.output if name}
    return results | {value.name for value in (*graph.input, *graph.initializer)}


def with_weights_deferred(graph: onnx.GraphProto, stored: Set[str]) -> tuple[set[str], list[int]]:
    """Repeat the nodes that only convert weights just before each of their readers.

    Exporters may convert all weights first, and the results would be held until their use.
    Returns those nodes' results, and where each other node starts with what it needs of them.
    """
    recipes: dict[str, dict[str, onnx.NodeProto]] = {}
    nodes = [node for node in graph.node if is_stored(node)]
    returned, starts = {port.name for port in graph.output}, list[int]()
    for node in (node for node in graph.node if not is_stored(node)):
        needed = {k: each for name in reads(node) for k, each in recipes.get(name, {}).items()}
        is_fixed = all(name in stored or name in recipes for name in filter(None, node.input))
        is_plain = len(node.output) == 1 and node.op_type != "DistCollective"
        is_kept = any(subgraphs(node)) or not returned.isdisjoint(node.output)
        if node.input and is_fixed and is_plain and not is_kept:
            recipes[node.output[0]] = needed | {node.output[0]: node}
        else:
            starts.append(len(nodes))
            nodes += (*needed.values(), node)
    set_nodes(graph, nodes)
    return set(recipes), starts
