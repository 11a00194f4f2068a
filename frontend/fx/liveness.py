"""Which nodes need converting, and the one error for all that cannot be."""

from __future__ import annotations

from typing import Final

from ...base.errors import MeshwrightError
from ...base.wording import counted
from .program import Graph, Node, Program, Ref
from .registry import find_converter, pure_twin

_PURE_NAMESPACES: Final = ("aten", "operator", "math", "torch", "builtins", "profiler")
_UPDATES_STATISTICS: Final = ("batch_norm", "instance_norm")


def _may_write(node: Node) -> bool:
    namespace, op, *_ = [*node.target.split("."), ""]
    if namespace not in _PURE_NAMESPACES or "out" in node.kwargs:
        return True
    return namespace == "aten" and (
        pure_twin(op) is not None or any(word in op for word in _UPDATES_STATISTICS)
    )


def live_nodes(graph: Graph) -> list[Node]:
    """The nodes that outputs or writes need. Assertions are left out, having no form in ONNX."""
    needed = {value.name for value in graph.outputs if isinstance(value, Ref)}
    live: list[Node] = []
    for node in reversed(graph.nodes):
        if _may_write(node) or not needed.isdisjoint(node.results):
            live.append(node)
            needed.update(node.references())
    return live[::-1]


def _unsupported(graph: Graph, missing: dict[str, list[Node]]) -> None:
    for node in live_nodes(graph):
        if find_converter(target := graph.target_of(node)) is None:
            name = node.target if target == node.target else f"{node.target} on complex numbers"
            missing.setdefault(name, []).append(node)
        for argument in node.args:
            if isinstance(argument, Graph):
                _unsupported(argument, missing)


def check_supported(program: Program) -> None:
    for name in (*program.inputs, *(value.name for _, value in program.outputs)):
        if program.graph.is_complex(name):
            raise MeshwrightError(f"{name} is complex; pass it in or out through view_as_real")
    missing: dict[str, list[Node]] = {}
    _unsupported(program.graph, missing)
    if not missing:
        return
    lines = [f"no converter for {counted(len(missing), 'torch op')}:"]
    for target, (first, *others) in missing.items():
        source = f" at {first.file}:{first.line}" if first.file else ""
        more = f", and {len(others)} more" if others else ""
        lines.append(f"  {target} in {first.label}{source}{more}")
    lines.append("decompose them before saving, or add them with register_converter")
    raise MeshwrightError("\n".join(lines))
