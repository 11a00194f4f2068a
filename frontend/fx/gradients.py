"""Traces a module's loss and its gradients into one program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Final, cast

import torch
from torch import _decomp, fx  # pyright: ignore[reportPrivateUsage]
from torch.autograd.function import BackwardCFunction
from torch.export.graph_signature import InputKind
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...base.errors import MeshwrightError
from .capture import capture, export
from .program import Program
from .registry import find_converter

_PREFIX = "module."
_NOT_A_LOSS = "the loss must be one number that depends on a trained parameter"
_SKIP_TARGETS: Final = (functional.cross_entropy, functional.nll_loss)
_CASTS: Final = ("to", "float", "double", "squeeze", "reshape", "view", "clone")
_SCALINGS: Final = ("mul", "div", "__mul__", "__rmul__", "__truediv__")


class _WithLoss(torch.nn.Module):
    def __init__(
        self, module: torch.nn.Module, loss: Callable[..., Any], keys: list[str | None], parts: int
    ) -> None:
        super().__init__()
        self.module, self.loss, self.keys, self.parts = module, loss, keys, parts
        self.on_loss: Callable[[torch.Tensor], None] = lambda _: None

    def forward(self, *batch: torch.Tensor) -> Any:
        given = list(zip(self.keys, batch, strict=False))
        args, kwargs = [x for key, x in given if key is None], {k: x for k, x in given if k}
        reductions = Reductions()
        with reductions if self.parts > 1 else nullcontext():
            loss = self.loss(self.module(*args, **kwargs), *batch[len(given) :])
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise MeshwrightError(_NOT_A_LOSS)
        self.on_loss(loss)
        return reductions.weighted(loss, self.parts)


def _has_own_backward(loss: torch.Tensor) -> bool:
    """Whether a `torch.autograd.Function`, or a module's backward hook, takes part in it."""
    pending: list[Any] = [loss.grad_fn]
    seen: set[object] = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return any(isinstance(node, BackwardCFunction) for node in seen)


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's own spelling in simpler ops, for the ops that have no converter."""
    table = cast("Any", _decomp).decomposition_table
    return {op: spelling for op, spelling in table.items() if find_converter(str(op)) is None}


@dataclass(frozen=True)
class Traced:
    """The program takes the stored tensors and then the batch, and gives loss and gradients."""

    program: Program
    stored: Mapping[str, torch.Tensor]
    """Parameters, buffers and constants by path, tied ones once."""
    differentiated: list[str]
    """The paths of the gradients, in order. A parameter that the loss does not use has none."""
    has_share: bool
    """Whether the gradients are followed by this part's share, as `Reductions` gives it."""


def trace_gradients(
    module: torch.nn.Module,
    loss: Callable[..., Any],
    keys: list[str | None],
    batch: Sequence[torch.Tensor],
    parts: int,
) -> Traced:
    """`batch` is one of the `parts` of a step's batch.

    `keys` has the keyword, or None, of each tensor that the module takes; targets follow.
    """
    whole, own_backward = _WithLoss(module, loss, keys, parts), list[bool]()
    whole.on_loss = lambda value: own_backward.append(_has_own_backward(value))
    # Exporting first lets libraries take the paths that they keep for tracing.
    with torch.enable_grad():
        exported = export(whole, tuple(batch))
    values: dict[str, Any] = {**exported.state_dict, **exported.constants}
    specs = [s for s in exported.graph_signature.input_specs if s.kind != InputKind.USER_INPUT]
    lifted = [(spec.target or "", values[spec.target or ""]) for spec in specs]
    paths: dict[int, str] = {}
    for path, value in lifted:
        paths.setdefault(id(value), path.removeprefix(_PREFIX))
    stored = {paths[id(value)]: value for _, value in lifted}
    differentiated: list[str] = []

    def step(tensors: list[torch.Tensor], batch: list[torch.Tensor]) -> list[torch.Tensor]:
        named = dict(zip(stored, tensors, strict=True))
        arguments = {path: named[paths[id(value)]] for path, value in lifted}
        results: Any
        if any(own_backward):  # The exported graph keeps only the forward of such a function.
            results = functional_call(whole, arguments, tuple(batch))
        else:
            results = fx.Interpreter(exported.graph_module).run(*arguments.values(), *batch)
        if not results[0].requires_grad:
            raise MeshwrightError(_NOT_A_LOSS)
        trained = {path: value for path, value in named.items() if value.requires_grad}
        grads: Any = torch.autograd.grad(results[0], list(trained.values()), allow_unused=True)
        gradients = {path: g for path, g in zip(trained, grads, strict=True) if g is not None}
        differentiated.extend(gradients)
        return [results[0], *gradients.values(), *results[1:]]

    try:
        with preserve_node_meta(), torch.enable_grad():
            trace = make_fx(step, _decompositions(), tracing_mode="fake")
            graph = trace(list(stored.values()), list(batch))
    except (RuntimeError, AssertionError) as error:
        raise MeshwrightError(f"torch cannot trace the backward pass: {error}") from error
    has_share = len(exported.graph_signature.user_outputs) > 1
    return Traced(capture(graph), stored, differentiated, has_share)


class Reductions(TorchFunctionMode):
    """Combines the losses of a batch's parts into the loss of the whole batch.

    It watches a forward pass for the losses that are not a plain mean over the batch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sums: set[torch.Tensor] = set()
        self.shares: dict[torch.Tensor, torch.Tensor] = {}
        """For a mean over the targets that count, their weight relative to all targets."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if not isinstance(result, torch.Tensor) or not args:
            return result
        source = args[0] if isinstance(args[0], torch.Tensor) else None
        is_scaling = name in _SCALINGS and isinstance(args[-1], int | float)
        if kwargs.get("reduction") == "sum" or (name in _CASTS and source in self.sums):
            self.sums.add(result)  # A scaled sum is left out: it may be divided by the row count.
        elif func in _SKIP_TARGETS and kwargs["reduction"] == "mean":
            if not args[1].is_floating_point():
                self.shares[result] = _share(args[1], kwargs["weight"], kwargs["ignore_index"])
        elif source is not None and source in self.shares and (name in _CASTS or is_scaling):
            self.shares[result] = self.shares[source]
        elif result is source:  # After `loss += other`, the tensor is no longer what was noted.
            self.sums.discard(result)
            self.shares.pop(result, None)
        return result

    def weighted(self, loss: torch.Tensor, parts: int) -> tuple[torch.Tensor, ...]:
        """A loss whose mean over the parts is the whole loss, or a loss and a share.

        With a share, the whole loss is the mean of the losses over the mean of the shares.
        """
        if loss in self.sums:
            return (loss * parts,)
        if (share := self.shares.get(loss)) is None:
            return (loss,)
        wide = loss.to(torch.promote_types(loss.dtype, share.dtype))
        return torch.where(share > 0, wide, 0) * share, share  # A mean of no targets is NaN.


def _share(target: torch.Tensor, weight: torch.Tensor | None, ignored: int) -> torch.Tensor:
    counts = target != ignored
    if weight is None:
        return counts.float().mean()
    return (weight.detach()[target.long() * counts] * counts).float().mean()
