"""Records the ops that a function runs on fake tensors, as a `Program`.

It gives what `torch.export` does, many times faster for a deep model: finding the symbolic
shape of a result takes torch milliseconds, and here that is done once for all layers.
"""

# pyright: reportPrivateUsage=false, reportUnknownMemberType=false

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, cast

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler, _override_builtin_ops
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode

from ...base.weights import Weight
from .capture import Capture, parameter_names, plain_argument
from .program import Graph, Node, NumberMeta, Program, Ref, TensorMeta
from .symbolic_numbers import SymbolicNumbers

_SYMBOLIC: Final = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TRACING_FOLDERS: Final = tuple(os.path.dirname(f) + os.sep for f in (torch.__file__, __file__))
_DEVICE: Final = cast("Any", torch.ops.prim).device.default


def fake_mode() -> FakeTensorMode:
    """The mode in which to make a model's parameters, so that it can be recorded."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)
    mode.cache_enabled = False  # It would only repeat the recorder's, and is slow to fill.
    return mode


@dataclass
class _Known:
    """What has been recorded of a tensor."""

    tensor: torch.Tensor
    """It is kept alive, so that no other gets its id."""
    name: str
    form: Hashable
    """All that decides the types of the results of an op on it."""
    memory: int
    """The id of the tensor that it may be a view of, or else its own."""


class OpRecorder(TorchDispatchMode):
    """Ops are recorded while `recording` lasts. `stand_in` gives the weight of a fake parameter."""

    def __init__(
        self, model: Any, mode: FakeTensorMode, stand_in: Callable[[str, Any], Weight]
    ) -> None:
        super().__init__()
        self._model, self._mode, self._stand_in = model, mode, stand_in
        self._capture, self._graph = Capture(), Graph([], [], [], {})
        self._known: dict[int, _Known] = {}
        self._results: dict[Hashable, Any] = {}
        """For each form of call, its result or the index of the argument that it returns."""
        self._described: dict[int, tuple[TensorMeta, Hashable]] = {}
        self._numbers = SymbolicNumbers(self._graph, partial(self._node, "size"))
        self._weights: dict[str, torch.Tensor] = {}
        self._counts: Counter[str] = Counter()
        self._writes: Counter[int] = Counter()
        self._modules = [""]

    @contextmanager
    def recording(self) -> Generator[None]:
        """In inference mode, ops such as `linear` arrive whole and not taken apart."""
        with ExitStack() as stack:
            for path, module in self._model.named_modules():
                enter = module.register_forward_pre_hook(partial(self._enter_module, path))
                leave = module.register_forward_hook(self._leave_module, always_call=True)
                stack.enter_context(enter)
                stack.enter_context(leave)
            # These are torch.export's own: with them, code takes the forms that can be traced.
            as_export = (
                _compiling_state_context(),
                _override_builtin_ops(),
                _ignore_backend_decomps(),
            )
            modes = (torch.inference_mode(), self._mode, self, _NonStrictTorchFunctionHandler())
            for context in (*as_export, *modes):
                stack.enter_context(cast("Any", context))
            yield

    def writes_to(self, tensor: torch.Tensor) -> int:
        """How many ops may have written to the tensor's memory."""
        known = self._known.get(id(tensor))
        return self._writes[known.memory] if known else 0

    def input(self, tensor: torch.Tensor) -> None:
        """Make an input of a tensor that was just created."""
        self._graph.nodes.pop()
        self._graph.inputs.append(self._known[id(tensor)].name)

    def program(self, outputs: Mapping[str, torch.Tensor]) -> Program:
        """The program so far. Call it after `recording` has ended."""
        graph, program = self._graph, Program(self._graph, list(self._graph.inputs))
        program.outputs = [(name, self._reference(value)) for name, value in outputs.items()]
        graph.outputs = [reference for _, reference in program.outputs]
        owned = {**dict(self._model.named_buffers()), **dict(self._model.named_parameters())}
        paths = {id(tensor): path for path, tensor in owned.items()}
        for name, tensor in self._weights.items():
            path = paths.get(id(tensor), name)
            make = self._stand_in if isinstance(tensor, FakeTensor) else self._capture.weight
            program.weights[name] = (path, make(path, tensor))
        return program

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is _DEVICE:
            return args[0].fake_device
        result = self._result(func, args, kwargs)
        results = _listed(result)
        if not any(isinstance(each, (torch.Tensor, *_SYMBOLIC)) for each in results):
            return result
        target, plain = str(func), self._arguments(args)
        named = {key: self._arguments(value) for key, value in kwargs.items()}
        node = self._node(func._opname, target, plain, named)
        node.parameters = parameter_names(func)[: len(args)]
        node.caller = _caller()
        aliases = bool(args) and any(each.alias_info for each in func._schema.returns)
        memory = self._known[id(args[0])].memory if aliases else None
        if memory is not None and func._schema.is_mutable:
            self._writes[memory] += 1
        for index, value in enumerate(results):
            name = f"{node.name}.{index}" if results is result else node.name
            node.results.append(name if self._define(name, value, memory) else None)
        return result

    def _result(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the op on the fake tensors, unless one of the same form has been run."""
        key = (func, self._form(args), self._form([*kwargs.items()]))
        if (earlier := self._results.get(key)) is not None:
            return args[earlier] if isinstance(earlier, int) else self._copy(earlier)
        with enable_python_dispatcher():  # Some kernels in C++ would fix the symbolic sizes.
            result = func(*args, **kwargs)
        results = _listed(result)
        is_plain = all(isinstance(each, FakeTensor) and each.constant is None for each in results)
        if is_plain and not func._schema.is_mutable and not free_unbacked_symbols(result):
            same = (index for index, argument in enumerate(args) if argument is result)
            self._results[key] = next(same, result)
            if not isinstance(self._results[key], int):
                return self._copy(result)  # An op in place must not change the one that is kept.
        return result

    def _copy(self, result: Any) -> Any:
        if not isinstance(result, FakeTensor):
            return type(result)(map(self._copy, result))
        with in_kernel_invocation_manager(self._mode):  # There, it passes for a meta tensor.
            copy = FakeTensor(self._mode, result, result.fake_device)
        if id(result) not in self._described:
            self._described[id(result)] = self._describe(result)
        cast("Any", copy).description = self._described[id(result)]
        return copy

    def _describe(self, tensor: torch.Tensor) -> tuple[TensorMeta, Hashable]:
        meta = cast("TensorMeta", self._capture.meta(tensor))
        # torch follows the values of small constants, and of real tensors.
        has_values = getattr(tensor, "constant", tensor) is not None
        offset = self._capture.size(tensor.storage_offset())
        return meta, (meta, offset, object() if has_values else None)

    def _form(self, value: Any) -> Hashable:
        if isinstance(value, torch.Tensor):
            self._reference(value)
            return self._known[id(value)].form
        if isinstance(value, list | tuple):
            return tuple([self._form(item) for item in cast("Sequence[Any]", value)])
        return value.__class__, _expression(value) if isinstance(value, _SYMBOLIC) else value

    def _arguments(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._reference(value)
        if isinstance(value, list | tuple):
            return [self._arguments(item) for item in cast("Sequence[Any]", value)]
        if isinstance(value, _SYMBOLIC):
            return self._numbers.argument(_expression(value))
        return plain_argument(value)

    def _reference(self, tensor: torch.Tensor) -> Ref:
        """A tensor that no op has made is a weight."""
        if id(tensor) not in self._known:
            self._weights[name := self._fresh("constant")] = tensor
            self._define(name, tensor, None)
        return Ref(self._known[id(tensor)].name)

    def _define(self, name: str, value: Any, memory: int | None) -> bool:
        if isinstance(value, torch.Tensor):
            meta, form = vars(value).pop("description", None) or self._describe(value)
            self._known[id(value)] = _Known(value, name, form, memory or id(value))
            self._graph.meta[name] = meta
            self._numbers.note_tensor(name, meta)
        elif isinstance(value, _SYMBOLIC):
            self._numbers.note_number(name, _expression(value))
            self._graph.meta[name] = cast("NumberMeta", self._capture.meta(value))
        return name in self._graph.meta

    def _node(self, stem: str, target: str, args: list[Any], kwargs: dict[str, Any]) -> Node:
        node = Node(self._fresh(stem), target, args, kwargs, [], self._modules[-1])
        self._graph.nodes.append(node)
        return node

    def _fresh(self, stem: str) -> str:
        count, self._counts[stem] = self._counts[stem], self._counts[stem] + 1
        return f"{stem}_{count}" if count else stem

    def _enter_module(self, path: str, *_: object) -> None:
        self._modules.append(path)

    def _leave_module(self, *_: object) -> None:
        self._modules.pop()


def _caller() -> tuple[str, int] | None:
    """The innermost line being run that is neither torch's nor the recorder's."""
    frame = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(_TRACING_FOLDERS):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None


def _expression(number: Any) -> Any:
    return number.node.expr


def _listed(result: Any) -> Sequence[Any]:
    return cast("Sequence[Any]", result if isinstance(result, list | tuple) else [result])
