"""Traces a module's loss and its gradients into one program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export.graph_signature import InputKind
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from ...dialects.errors import MeshwrightError
from .capture import capture, export
from .program import Program

_PREFIX = "module."


class _WithLoss(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, loss: Callable[..., Any], keys: list[str | None]):
        super().__init__()
        self.module, self.loss, self.keys = module, loss, keys

    def forward(self, *batch: torch.Tensor) -> torch.Tensor:
        given = list(zip(self.keys, batch, strict=False))
        args, kwargs = [x for key, x in given if key is None], {k: x for k, x in given if k}
        return self.loss(self.module(*args, **kwargs), *batch[len(given) :])


@dataclass(frozen=True)
class Traced:
    """The program takes the stored tensors and then the batch, and gives loss and gradients."""

    program: Program
    stored: Mapping[str, torch.Tensor]
    """Parameters, buffers and constants by path, tied ones once."""
    differentiated: list[str]
    """The paths of the gradients, in order. A parameter that the loss does not use has none."""


def trace_gradients(
    module: torch.nn.Module,
    loss: Callable[..., Any],
    keys: list[str | None],
    batch: Sequence[torch.Tensor],
) -> Traced:
    """`keys` has the keyword, or None, of each tensor that the module takes; targets follow."""
    # Exporting first lets libraries take the paths that they keep for tracing.
    exported = export(_WithLoss(module, loss, keys), tuple(batch))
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
        arguments = [named[paths[id(value)]] for _, value in lifted]
        results: Any = fx.Interpreter(exported.graph_module).run(*arguments, *batch)
        if len(results) != 1 or results[0].numel() != 1 or not results[0].requires_grad:
            raise MeshwrightError("the loss must be one number that depends on a trained parameter")
        trained = {path: value for path, value in named.items() if value.requires_grad}
        found: Any = torch.autograd.grad(results[0], list(trained.values()), allow_unused=True)
        gradients = {path: g for path, g in zip(trained, found, strict=True) if g is not None}
        differentiated.extend(gradients)
        return [results[0], *gradients.values()]

    try:
        with preserve_node_meta(), torch.enable_grad():
            graph = make_fx(step, tracing_mode="fake")(list(stored.values()), list(batch))
    except (RuntimeError, AssertionError) as error:
        raise MeshwrightError(f"torch cannot trace the backward pass: {error}") from error
    return Traced(capture(graph), stored, differentiated)
