"""Traces a module's loss and its gradients into one program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import _decomp, fx  # pyright: ignore[reportPrivateUsage]
from torch.autograd.function import BackwardCFunction
from torch.export.graph_signature import InputKind
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from ...base.errors import MeshwrightError
from .capture import capture, export
from .program import Program
from .reductions import Reductions
from .registry import find_converter

_PREFIX = "module."
_NOT_A_LOSS = "the loss must be one number that depends on a trained parameter"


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
