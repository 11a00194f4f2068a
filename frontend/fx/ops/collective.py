"""torch's functional collectives. Each process group becomes an axis of the mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

from ....base.dims import Dim
from ..call import Call, Value
from ..importer import ImporterCall
from ..registry import register_converter
from .creation import unchanged

_PREFIX: Final = "_c10d_functional."


def _over(c: ImporterCall, group: str, size: int | None = None) -> str:
    """Put a group on the mesh, and return the name of its axis."""
    importer, graph = c.importer, c.importer.graph
    mesh = importer.mesh or _mesh_of_one_group(c, group)
    if group not in mesh or size not in (None, mesh[group]):
        wanted = f"{group!r}: {size or 'its size'}"
        raise c.refuse(f"the mesh {mesh} does not match its process group; it needs {wanted}")
    graph.axes = {f"group_{name}": count for name, count in mesh.items()}
    return f"group_{group}"


def _mesh_of_one_group(c: ImporterCall, group: str) -> dict[str, int]:
    """Only some collectives state the size of their group, and none says who is in it."""
    nodes = [node for _, node in c.importer.program.graph.walk() if node.target.startswith(_PREFIX)]
    groups = {node.args[-1] for node in nodes if isinstance(node.args[-1], str)}
    sizes = [n.args[-2] for n in nodes if "_tensor." in n.target and isinstance(n.args[-1], str)]
    if len(groups) > 1 or not sizes:
        example = ", ".join(f"{name!r}: 2" for name in sorted(groups))
        raise c.refuse(
            "the program does not say how its process groups lie; "
            f"load it with mesh={{{example}}}, naming the group of consecutive ranks first"
        )
    c.importer.mesh = {group: sizes[0]}
    return c.importer.mesh


def _reduction(c: Call, name: str) -> str:
    if name not in ("sum", "avg", "max", "min", "product"):
        raise c.refuse(f"the reduction {name} is not supported")
    return name.removesuffix("uct")


register_converter(_PREFIX + "wait_tensor", _PREFIX + "_wrap_tensor_autograd")(unchanged)


@register_converter(_PREFIX + "all_reduce")
def all_reduce(c: ImporterCall, x: Value, reduce_op: str, group: str) -> Value:
    return c.op("collective.all_reduce", x, over=_over(c, group), reduce=_reduction(c, reduce_op))


@register_converter(_PREFIX + "all_gather_into_tensor")
def all_gather(c: ImporterCall, x: Value, size: int, group: str) -> Value:
    return c.op("collective.all_gather", x, over=_over(c, group, size), axis=0)


@register_converter(_PREFIX + "reduce_scatter_tensor")
def reduce_scatter(c: ImporterCall, x: Value, reduce_op: str, size: int, group: str) -> Value:
    options: dict[str, Any] = {"over": _over(c, group, size), "reduce": _reduction(c, reduce_op)}
    return c.op("collective.reduce_scatter", x, axis=0, **options)


@register_converter(_PREFIX + "all_to_all_single")
def all_to_all(
    c: ImporterCall, x: Value, received: Sequence[Dim], sent: Sequence[Dim], group: str
) -> Value:
    if len({*received, *sent}) > 1:
        raise c.refuse("pieces of unequal size are not supported")
    over = _over(c, group, len(sent) or None)
    return c.op("collective.all_to_all", x, over=over, split_axis=0, concat_axis=0)


@register_converter(_PREFIX + "broadcast")
def broadcast(c: ImporterCall, x: Value, source: int, group: str) -> Value:
    return c.op("collective.broadcast", x, over=_over(c, group), root=source)
