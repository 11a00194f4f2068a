"""Walks the source model's nodes and makes ops of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final

from xdsl.ir import Region, SSAValue

from ...base.dtypes import DType
from ...base.errors import MeshwrightError
from ...base.weights import Dense, Weight
from ...dialects.tensor.factors.control import either
from ...ir.core_ops import CustomOp
from ...ir.factors import HasFactors
from ...ir.graph import GraphOp, ReturnOp, named_block
from ...ir.locations import Origin
from ...ir.lookup import op_class
from ...ir.names import set_name
from ...ir.op import Op
from ...ir.query import array_of, producer
from ...ir.types import UNKNOWN, TensorType, ValueType, container, map_dims, tensor, value_type
from ..quant_spellings import recognise
from .declared import Hints
from .devices import DeviceRequests
from .emitter import Emitter, Typing
from .experimental import find_expansion
from .limits import MAX_NESTING, TOO_DEEP
from .source import Body, Functions, Reference, SourceFunction, SourceNode, at
from .upgrade import PendingOp, batched_scan, is_standard, tidy_custom, upgrade

_CONSTANT_DTYPES: Final = {"float": DType.F32, "int": DType.I64, "string": DType.STRING}


@dataclass
class NameScope:
    """The names of one graph, or of one call of a function."""

    body: Body
    out: Emitter
    opsets: Mapping[str, int]
    parent: NameScope | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict[str, Any])
    """The attributes of the enclosing function's call."""
    prefix: str = ""
    depth: int = 0
    values: dict[str, SSAValue | None] = field(default_factory=dict[str, SSAValue | None])

    def find(self, name: str) -> SSAValue | None:
        if name in self.values or not name:
            return self.values.get(name)
        if (weight := self.body.initializers.get(name)) is not None:
            # Made on first use, so that each weight stands next to its reader.
            builder = self.out.builder
            location, builder.location = builder.location, Origin(output=name).location()
            value = self.values[name] = builder.constant(weight, name=name)
            builder.location = location
            return value
        if self.parent is None:
            raise MeshwrightError(f'"{name}" is used, but nothing defines it')
        return self.parent.find(name)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A graph attribute, with the scope in which it was written."""

    body: Body
    scope: NameScope

    def enter(self, out: Emitter, depth: int) -> NameScope:
        return replace(
            self.scope, body=self.body, out=out, parent=self.scope, depth=depth, values={}
        )


class GraphImporter:
    def __init__(self, functions: Functions, hints: Hints, devices: DeviceRequests) -> None:
        self.devices = devices
        self.functions, self.hints, self.typing = functions, hints, Typing()
        self.domains: dict[str, int] = {}
        """The version of each other domain that an op belongs to."""
        self._loose: dict[tuple[Body, str], list[ValueType]] = {}

    def graph(self, name: str, body: Body, opsets: Mapping[str, int]) -> GraphOp:
        inputs = [
            (word, self.typing.complete(kind or UNKNOWN))
            for word, kind in body.inputs.items()
            if word not in body.initializers
        ]
        graph = GraphOp.empty(name, inputs)
        scope = NameScope(body, Emitter(graph.block, self.typing), opsets)
        scope.values.update(zip(dict(inputs), graph.block.args, strict=True))
        values = self._outputs(scope)
        types = [_output_type(v, kind) for v, (_, kind) in zip(values, body.outputs, strict=True)]
        graph.block.add_op(ReturnOp.of(values, [word for word, _ in body.outputs], types))
        return graph

    def _run(self, scope: NameScope) -> list[SSAValue | None]:
        if scope.depth > MAX_NESTING:
            raise MeshwrightError(TOO_DEEP)
        for node in scope.body.nodes:
            try:
                results = self._node(node, scope)
                if node.devices:
                    tensors = {name: scope.find(name) for name in node.inputs}
                    tensors.update(zip(node.outputs, results, strict=False))
                    self.devices.note(node, scope.prefix + node.name, tensors)
            except MeshwrightError as error:
                raise at(error, scope.prefix + node.label) from None
            for name, value in zip(node.outputs, results, strict=False):
                scope.values[name] = value if name else None
                if name and value is not None and value.name_hint is None:
                    set_name(value, scope.prefix + name)
        return [scope.find(name) for name, _ in scope.body.outputs]

    def _outputs(self, scope: NameScope) -> list[SSAValue]:
        values = [value for value in self._run(scope) if value is not None]
        if len(values) != len(scope.body.outputs):
            raise MeshwrightError("an output of a graph has no name")
        return values

    def _node(self, node: SourceNode, scope: NameScope) -> Sequence[SSAValue | None]:
        domain, kind, _ = node.key
        inputs, attributes = [*map(scope.find, node.inputs)], _bind(node, scope)
        out = scope.out
        label = scope.prefix + node.label
        origin = Origin(node=label) if node.name else Origin(output=label)
        location = out.builder.location = origin.location()
        if not domain and "" not in scope.opsets:
            raise MeshwrightError("the model declares no opset for the standard ops")
        function = self.functions.get(node.key)
        if function and not (domain and op_class(f"{domain}::{kind}").has_trait(HasFactors)):
            return self._inline(function, node, inputs, attributes, scope)
        wanted = [bool(name) for name in node.outputs]
        call = PendingOp(kind, inputs, attributes, wanted)
        if not domain and (expand := find_expansion(kind, scope.opsets[""])):
            return [expand(call, out)]
        if not domain and (kind, scope.opsets[""]) == ("Scan", 8):
            return self._inline(batched_scan(call), node, inputs, attributes, scope)
        if domain or not is_standard(kind, scope.opsets[""]):
            call.kind = f"{domain}::{kind}"
            tidy_custom(call)
            if domain:
                self.domains.setdefault(domain, scope.opsets.get(domain, 1))
        elif kind == "Constant":
            return [out.constant(_constant(attributes))]
        elif kind == "If" and (branch := _taken_branch(call)) is not None:
            return self._outputs(branch.enter(out, scope.depth + 1))
        else:
            upgrade(call, scope.opsets[""], out)
        while call.wanted and not call.wanted[-1] and call.kind not in ("If", "Loop", "Scan"):
            call.wanted.pop()
        regions = {
            name: self._region(call, call.attributes.pop(name), scope)
            for name, value in sorted(attributes.items(), reverse=True)
            if isinstance(value, Subgraph)
        }
        out.builder.location = location
        if call.finish is not None:
            return [call.finish(out.op(call.kind, *call.inputs, **call.attributes)), *call.further]

        def refine(op: Op, index: int, inferred: ValueType) -> ValueType:
            hint = scope.body.hints.get(node.outputs[index])
            if hint is None:
                return inferred
            opaque = isinstance(op, CustomOp) or _reads_unknown_rank(op)
            return self.hints.refine(inferred, self.hints.read(hint), opaque=opaque)

        results = out.emit(call.kind, call.inputs, call.attributes, call.wanted, refine, regions)
        op = producer(results[0], call.kind) if results else None
        return (op and recognise(op)) or results

    def _inline(
        self,
        function: SourceFunction,
        node: SourceNode,
        inputs: Sequence[SSAValue | None],
        attributes: Mapping[str, Any],
        caller: NameScope,
    ) -> list[SSAValue | None]:
        body = function.body
        if len(inputs) > len(body.inputs) or len(node.outputs) > len(body.outputs):
            raise MeshwrightError(f"{node.key[1]}: more operands or results than its function has")
        opsets, prefix = {**caller.opsets, **function.opsets}, f"{caller.prefix}{node.label}/"
        scope = NameScope(body, caller.out, opsets, None, {}, prefix, caller.depth + 1)
        defaults = {k: _close(value, scope) for k, value in function.defaults.items()}
        scope.arguments = {**defaults, **attributes}
        scope.values = dict.fromkeys(body.inputs) | dict(zip(body.inputs, inputs, strict=False))
        return self._run(scope)

    def _region(self, call: PendingOp, graph: Subgraph, scope: NameScope) -> Region:
        """A loop's body is imported again with looser types, until they hold in each iteration."""
        body, key = graph.body, (graph.body, scope.prefix)
        types = _argument_types(call, body)
        # Starting from what an earlier attempt learnt keeps nested loops from retrying afresh.
        types = list(map(_loosen, types, self._loose.get(key, types)))
        while True:
            block = named_block(
                list(zip(body.inputs, map(self.typing.complete, types), strict=True))
            )
            inner = graph.enter(Emitter(block, self.typing), scope.depth + 1)
            inner.values.update(zip(body.inputs, block.args, strict=True))
            values = self._outputs(inner)
            returned = [value_type(value) for value in values]
            block.add_op(ReturnOp.of(values, [name for name, _ in body.outputs], returned))
            looser = _widened(call, types, returned)
            if looser == types:
                return Region(block)
            types = self._loose[key] = looser
            block.drop_all_references()


def _reads_unknown_rank(op: Op) -> bool:
    kinds = map(value_type, op.operands)
    return any(isinstance(kind, TensorType) and kind.shape is None for kind in kinds)


def _close(value: Any, scope: NameScope) -> Any:
    if isinstance(value, Reference):
        return scope.arguments.get(value.name)
    return Subgraph(value, scope) if isinstance(value, Body) else value


def _bind(node: SourceNode, scope: NameScope) -> dict[str, Any]:
    closed = ((name, _close(value, scope)) for name, value in node.attributes.items())
    return {name: value for name, value in closed if value is not None}


def _taken_branch(call: PendingOp) -> Subgraph | None:
    condition = array_of(call.operand(0))
    if condition is None or condition.size != 1:
        return None
    branch = call.attributes.get("then_branch" if condition.item() else "else_branch")
    fits = isinstance(branch, Subgraph) and len(branch.body.outputs) == len(call.wanted)
    return branch if fits else None


def _constant(attributes: Mapping[str, Any]) -> Weight:
    if len(attributes) == 1:
        [(name, value)] = attributes.items()
        if isinstance(value, Weight):
            return value
        dtype = _CONSTANT_DTYPES.get(name.removeprefix("value_").removesuffix("s"))
        try:
            if dtype is not None:
                return Dense.of(value, dtype)
        except (TypeError, ValueError, AttributeError, OverflowError):
            pass
    raise MeshwrightError("Constant: needs exactly one attribute that gives its value")


def _output_type(value: SSAValue, declared: ValueType | None) -> ValueType:
    """The declared type. What it leaves out is taken from inference."""
    inferred = value_type(value)
    if declared is None or declared == UNKNOWN:
        return inferred
    if isinstance(declared, TensorType) and isinstance(inferred, TensorType):
        return tensor(declared.dtype or inferred.dtype, declared.shape)
    return declared


def _without_sizes(kind: ValueType | None) -> ValueType:
    """A region's declared sizes are often those of one traced iteration."""
    if kind is None:
        return UNKNOWN
    if not isinstance(kind, TensorType):
        return container(kind.data.kind, *map(_without_sizes, kind.data.elements))
    return map_dims(kind, lambda _: None)


def _argument_types(call: PendingOp, body: Body) -> list[ValueType]:
    """The types of the arguments the first time that the region runs."""
    declared = list(body.inputs.values())
    given = [UNKNOWN if value is None else value_type(value) for value in call.inputs]
    if call.kind == "Loop":
        # The counter and the condition are scalars, or vectors of one element where so declared.
        ranks = [len(t.shape) if isinstance(t, TensorType) and t.shape else 0 for t in declared[:2]]
        pairs = zip((DType.I64, DType.BOOL), ranks, strict=False)
        given = [*(tensor(dtype, [1] * rank) for dtype, rank in pairs), *given[2:]]
    elif call.kind == "Scan":
        count = _scanned(call)
        axes = call.listed("scan_input_axes", int) or [0] * count
        given[-count:] = map(_one_step, given[-count:], axes)
    else:
        return [_without_sizes(kind) for kind in declared]
    if len(given) != len(declared):
        raise MeshwrightError(f"{call.kind}: its body has {len(declared)} inputs, not {len(given)}")
    return [_without_sizes(d) if g == UNKNOWN else g for g, d in zip(given, declared, strict=True)]


def _scanned(call: PendingOp) -> int:
    count = call.attributes.get("num_scan_inputs")
    if not isinstance(count, int) or not 0 < count <= len(call.inputs):
        raise MeshwrightError("Scan: num_scan_inputs does not fit the operands")
    return count


def _one_step(kind: ValueType, axis: int) -> ValueType:
    if not isinstance(kind, TensorType) or kind.shape is None:
        return kind
    if not -len(kind.shape) <= axis < len(kind.shape):
        raise MeshwrightError(f"Scan: axis {axis} is out of range for {kind}")
    shape = list(kind.shape)
    del shape[axis]
    return tensor(kind.dtype, shape)


def _widened(
    call: PendingOp, arguments: Sequence[ValueType], returned: Sequence[ValueType]
) -> list[ValueType]:
    """Argument types that also hold for the values that one iteration hands to the next."""
    if call.kind == "Loop":
        first, carried = 2, returned[1 : len(arguments) - 1]
    else:
        states = len(arguments) - _scanned(call) if call.kind == "Scan" else 0
        first, carried = 0, returned[:states]
    types = list(arguments)
    for index, kind in enumerate(carried, first):
        types[index] = _loosen(types[index], kind)
    return types


def _loosen(argument: ValueType, other: ValueType) -> ValueType:
    """An optional argument may be handed a plain value, and stays optional."""
    if isinstance(argument, TensorType):
        return either(argument, other) if isinstance(other, TensorType) else argument
    if isinstance(other, TensorType) or argument.data.kind != other.data.kind:
        return _without_sizes(argument)
    return either(argument, other)
