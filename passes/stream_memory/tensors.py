"""The tensors that can be moved: weights, variables and activations, each with its location."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import cast

from xdsl.ir import SSAValue, Use

from ...base.dtypes import DType
from ...dialects.memory import tensor_name
from ...ir.core_ops import ConstantOp
from ...ir.graph import GraphOp, ReturnOp
from ...ir.names import name_of
from ...ir.op import Op
from ...ir.query import SMALL_CONSTANT_BYTES, producer, users
from ...ir.types import dtype_of, shape_of, type_of
from ...rewrite.passes import Session
from ..analysis.footprint import Sizes
from .locations import Candidate, Location, Placement


@dataclass(eq=False)
class Tensor:
    name: str
    role: str
    versions: list[SSAValue]
    """The value, followed by the result of each update."""
    location: Location = field(default_factory=Location)
    reason: str = ""

    @property
    def value(self) -> SSAValue:
        return self.versions[0]

    @property
    def op(self) -> Op:
        return cast("Op", self.value.owner)

    @property
    def is_persistent(self) -> bool:
        return self.role != "activation"

    @property
    def updates(self) -> list[Op]:
        return [cast("Op", version.owner) for version in self.versions[1:]]

    def uses(self) -> Iterator[Use]:
        for version in self.versions:
            yield from version.uses


def top_level(use: Use) -> Op:
    """The op of the graph that makes the use, itself or within its regions."""
    op = use.operation
    while (parent := op.parent_op()) is not None and not isinstance(parent, GraphOp):
        op = parent
    return cast("Op", op)


def is_weight(op: Op) -> bool:
    """Whether an op is a constant other than a scalar or the sizes and axes of another op."""
    if not isinstance(op, ConstantOp) or op.weight.dtype is DType.STRING or not op.weight.shape:
        return False
    is_list = op.weight.dtype in (DType.I64, DType.I32, DType.BOOL)
    return not is_list or op.weight.nbytes > SMALL_CONSTANT_BYTES


def versions_of(variable: SSAValue) -> list[SSAValue]:
    found = [variable]
    for version in found:
        updates = (op for op in users(version) if op.name == "memory.update")
        found += [op.results[0] for op in updates if op.operands[0] is version]
    return found


def persistent_tensors(graph: GraphOp) -> list[Tensor]:
    found: list[Tensor] = []
    for op in graph.ops:
        if is_weight(op):
            found.append(Tensor(name_of(op.results[0]) or "weight", "weight", [op.results[0]]))
        elif op.name == "memory.variable":
            found.append(Tensor(tensor_name(op), op.attr("role"), versions_of(op.results[0])))
    return found


def activations(graph: GraphOp) -> list[Tensor]:
    """Results that another op reads. Outputs stay on the device until the step returns them."""
    found: list[Tensor] = []
    for op in graph.ops:
        if op.kind in ("Constant", "dims", "memory.variable", "memory.update", "memory.gather"):
            continue
        if op.name == "memory.copy" and producer(op.operands[0], "Constant"):
            continue
        for value in op.results:
            is_plain = dtype_of(value) not in (DType.UNKNOWN, DType.STRING)
            is_returned = any(isinstance(user, ReturnOp) for user in users(value))
            if is_plain and shape_of(value) is not None and value.first_use and not is_returned:
                found.append(Tensor(name_of(value) or op.label, "activation", [value]))
    return found


def locate(
    tensor: Tensor,
    placement: Placement,
    annotations: Mapping[SSAValue, str],
    sizes: Sizes,
    replicas: int,
    session: Session,
) -> None:
    """Decide the tensor's location, and with it whether the tensor is sharded."""
    is_own = tensor.op.name == "memory.variable" and tensor.op.attr("shared") == "none"
    elements = sizes.dim(type_of(tensor.value).size)
    facts = Candidate(tensor.name, tensor.role, elements, annotations.get(tensor.value), is_own)
    tensor.location, tensor.reason = placement.resolve(facts)
    if tensor.location.sharded is None:
        return
    if not tensor.is_persistent or is_own:
        raise tensor.op.error(f"{tensor.name} differs between replicas, so it cannot be sharded")
    if replicas == 1:
        obstacle = "there is one replica"
    elif tensor.op.attr("sharded") is not None:
        return
    elif dtype_of(tensor.value).bits < 8 or _is_quantized(tensor.value):
        obstacle = "targets need quantized weights as constants"
    else:
        return
    message = f"weights and state stay whole where {obstacle}"
    if not any(diagnostic.message == message for diagnostic in session.diagnostics[-8:]):
        session.warn(None, message)
    tensor.location = replace(tensor.location, sharded=None)
    tensor.reason += f"; not sharded, as {obstacle}"


def _is_quantized(value: SSAValue) -> bool:
    kinds = {user.kind for user in users(value)}
    return producer(value, "Constant") is not None and "quant.dequantize" in kinds
