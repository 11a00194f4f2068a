"""Reads live torch objects: an ExportedProgram, an fx.GraphModule or an nn.Module."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ...base.dtypes import Array, DType
from ...base.errors import MeshwrightError
from ...base.weights import Box, Dense, Weight
from ...ir.query import SMALL_CONSTANT_BYTES
from .program import (
    TORCH_DTYPES,
    Graph,
    Node,
    NumberMeta,
    Option,
    Program,
    Ref,
    TensorMeta,
    range_guards,
    source_line,
)

_WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


@dataclass(frozen=True, eq=False)
class Borrowed(Dense):
    """A live tensor's own memory. It compares by identity, so that nothing scans the bytes."""

    is_unchanged: Callable[[], bool] = lambda: True

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.element, self.dims, self.data

    def read(self, box: Box) -> Array:
        if not self.is_unchanged():
            raise MeshwrightError(
                "a tensor of the module has changed since it was loaded; load it again"
            )
        return super().read(box)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)


def capture(model: object, example_inputs: Any = None, dynamic_shapes: Any = None) -> Program:
    if isinstance(model, ExportedProgram):
        return Capture().exported(model)
    if not isinstance(model, torch.nn.Module):
        raise MeshwrightError(f"cannot import a {type(model).__name__}")
    if isinstance(model, fx.GraphModule) and dynamic_shapes is None and _is_aten(model):
        return Capture().graph_module(model)
    if example_inputs is None:
        raise MeshwrightError(f"a {type(model).__name__} must be traced; give example_inputs")
    return Capture().exported(export(model, example_inputs, dynamic_shapes))


def export(model: torch.nn.Module, inputs: Any, dynamic_shapes: Any = None) -> ExportedProgram:
    args, kwargs = split_arguments(inputs)
    try:
        return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    except MeshwrightError:
        raise
    except Exception as error:  # Tracing runs the user's code, which can raise anything.
        raise MeshwrightError(f"torch.export cannot trace the module: {error}") from error


def split_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tensor, a sequence or a mapping as the positional and keyword arguments of a call."""
    if isinstance(inputs, Mapping):
        return (), dict(cast("Mapping[str, Any]", inputs))
    return (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs), {}


def _is_aten(module: fx.GraphModule) -> bool:
    """Whether the graph has types and dispatcher ops, as one from make_fx or export does."""
    return all(
        "val" in node.meta
        if node.op == "placeholder"
        else node.op not in ("call_module", "call_method") or node.target == "_guards_fn"
        for node in module.graph.nodes
    )


def dtype_from_torch(dtype: torch.dtype) -> DType:
    element = TORCH_DTYPES.get(str(dtype).removeprefix("torch."))
    if element is None:
        raise MeshwrightError(f"{dtype} has no form in ONNX")
    return element


def borrow(value: torch.Tensor) -> Weight:
    """A weight that shares the memory of a contiguous tensor on the CPU, and copies any other."""
    dtype, shape = dtype_from_torch(value.dtype), tuple(value.shape)
    if not value.numel():
        return Dense(dtype, shape, b"")
    flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
    data = flat.view(torch.uint8).numpy().data.toreadonly()
    if len(data) <= SMALL_CONSTANT_BYTES:
        return Dense(dtype, shape, bytes(data))
    version = _version(value)
    return Borrowed(dtype, shape, cast("bytes", data), lambda: _version(value) == version)


def _version(value: torch.Tensor) -> int:
    """torch's count of the in-place writes to a tensor."""
    return 0 if value.is_inference() else value._version  # pyright: ignore[reportPrivateUsage]


class Capture:
    def __init__(self) -> None:
        self.hints: dict[str, int] = {}
        self.texts: dict[object, str] = {}
        self.shape_envs: dict[Any, None] = {}
        """Where torch keeps the guards on the symbols that were met."""
        self.tied: dict[object, Weight] = {}
        self.attributes: dict[str, tuple[str, Weight]] = {}

    def exported(self, exported: ExportedProgram) -> Program:
        program = self.program(exported.graph_module)
        stored: dict[str, Any] = {**exported.state_dict, **exported.constants}
        for spec in exported.graph_signature.input_specs:
            name, path = spec.arg.name, spec.target or ""
            if spec.kind in _WEIGHT_KINDS:
                program.weights[name] = (path, self.weight(path, stored[path]))
            elif spec.kind != InputKind.USER_INPUT:
                raise MeshwrightError(f"{name}: an input of kind {spec.kind.name} has no ONNX form")
        program.inputs = [name for name in program.inputs if name not in program.weights]
        targets = [
            (spec.target, spec.kind == OutputKind.USER_INPUT_MUTATION)
            if spec.kind in _MUTATIONS and spec.target
            else None
            for spec in exported.graph_signature.output_specs
        ]
        program.sort_outputs(targets)
        program.guards = list(getattr(exported, "_guards_code", ()))
        for symbol, bounds in cast("Any", exported).range_constraints.items():
            low, high = (
                int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper)
            )
            program.guards += range_guards(str(symbol), low, high)
        return program

    def graph_module(self, module: fx.GraphModule) -> Program:
        program = self.program(module)
        program.sort_outputs([None] * len(program.graph.outputs))
        program.guards = [str(guard.expr) for facts in self.shape_envs for guard in facts.guards]
        return program

    def program(self, module: fx.GraphModule) -> Program:
        graph = self.graph(module)
        return Program(graph, list(graph.inputs), self.attributes, hints=self.hints)

    def weight(self, path: str, value: torch.Tensor) -> Weight:
        if value.is_meta or type(value.data) is not torch.Tensor or value.layout != torch.strided:
            raise MeshwrightError(f"{path} is not a plain dense tensor with data")
        key = (value.device, value.data_ptr(), value.dtype, value.shape, value.stride())
        if key not in self.tied:
            self.tied[key] = borrow(value)
        return self.tied[key]

    def size(self, size: int | torch.SymInt) -> int | str:
        if isinstance(size, int):
            return size
        node = cast("Any", size).node
        if (expression := node.expr) not in self.texts:
            self.texts[expression] = str(expression)
            self.shape_envs[node.shape_env] = None
            if expression.is_Symbol and node.hint is not None:
                self.hints[str(expression)] = int(node.hint)
        return self.texts[expression]

    def meta(self, value: object) -> TensorMeta | NumberMeta | None:
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided:
                raise MeshwrightError(
                    "sparse tensors are not supported; convert them with to_dense"
                )
            sizes, strides = (tuple(map(self.size, d)) for d in (value.shape, value.stride()))
            return TensorMeta(dtype_from_torch(value.dtype), sizes, strides)
        if isinstance(value, torch.SymBool | bool):
            return NumberMeta(DType.BOOL)
        if isinstance(value, torch.SymInt | int):
            return NumberMeta(DType.I64, self.size(value))
        return NumberMeta(DType.F64) if isinstance(value, torch.SymFloat | float) else None

    def graph(self, module: fx.GraphModule) -> Graph:
        graph = Graph([], [], [], {})
        values: dict[fx.Node, Any] = {}
        for node in module.graph.nodes:
            recorded = node.meta.get("val")
            if node.op == "output":
                graph.outputs = _flatten(_argument(node.args[0], values))
            elif node.op == "get_attr":
                values[node] = self.attribute(graph, module, node)
            elif node.op == "placeholder" and not _is_symbolic(recorded):
                values[node] = recorded
            elif node.op == "placeholder":
                values[node] = self.define(graph, node.name, recorded)
                graph.inputs.append(node.name)
            elif node.target is operator.getitem:
                several, index = _argument(node.args, values)
                values[node] = several[index]
            elif node.op == "call_function":
                values[node] = self.define(graph, node.name, recorded)
                graph.nodes.append(_call(node, values))
            elif node.users:
                raise MeshwrightError(f"{node.name} calls {node.target}, which was not traced")
        return graph

    def attribute(self, graph: Graph, module: fx.GraphModule, node: fx.Node) -> Any:
        path = str(node.target)
        value = operator.attrgetter(path)(module)
        if isinstance(value, fx.GraphModule):
            return self.graph(value)
        if not isinstance(value, torch.Tensor):
            return value
        name = f"attribute {len(self.attributes)}"
        self.attributes[name] = (path, self.weight(path, value))
        return self.define(graph, name, value)

    def define(self, graph: Graph, name: str, recorded: object) -> Any:
        if isinstance(recorded, list | tuple):
            items = enumerate(cast("Sequence[object]", recorded))
            return [self.define(graph, f"{name}.{index}", item) for index, item in items]
        if (meta := self.meta(recorded)) is None:
            return None
        graph.meta[name] = meta
        return Ref(name)


def _is_symbolic(value: object) -> bool:
    return isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


def _call(node: fx.Node, values: Mapping[fx.Node, Any]) -> Node:
    results = [None if value is None else value.name for value in _flatten(values[node])]
    kwargs = {key: _argument(value, values) for key, value in node.kwargs.items()}
    call = Node(node.name, _target(node.target), _argument(node.args, values), kwargs, results)
    if hasattr(node.target, "_schema"):
        call.parameters = parameter_names(node.target)[: len(call.args)]
    call.file, call.line = source_line(node.meta.get("stack_trace"))
    stack: dict[str, tuple[str, Any]] = node.meta.get("nn_module_stack") or {"": ("", None)}
    call.module = list(stack.values())[-1][0]
    return call


@cache
def parameter_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def _target(target: Any) -> str:
    if hasattr(target, "_schema"):
        return str(target)
    if hasattr(target, "namespace"):
        return f"{target.namespace}.{target.name()}"
    return f"{str(target.__module__).lstrip('_')}.{target.__name__}"


def _argument(value: Any, values: Mapping[fx.Node, Any]) -> Any:
    if isinstance(value, fx.Node):
        return values[value]
    if isinstance(value, list | tuple):
        return [_argument(item, values) for item in cast("Sequence[Any]", value)]
    if isinstance(value, dict):
        return {k: _argument(v, values) for k, v in cast("Mapping[str, Any]", value).items()}
    return plain_argument(value)


def plain_argument(value: Any) -> Any:
    """An argument that is no tensor, without torch's own types."""
    if isinstance(value, torch.dtype):
        return dtype_from_torch(value)
    if isinstance(value, torch.layout | torch.memory_format):
        return Option(str(value).removeprefix("torch."))
    return Option("cpu") if isinstance(value, torch.device) else value


def _flatten(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(cast("Mapping[str, Any]", value).values())
    if type(value) is not list:
        return [value]
    return [leaf for item in cast("list[Any]", value) for leaf in _flatten(item)]
