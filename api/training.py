"""Makes a training step from torch objects."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from xdsl.dialects.builtin import ModuleOp

from ..base.errors import Diagnostic
from ..frontend.sources import Source
from .model import Model

if TYPE_CHECKING:
    import torch


def training_step(
    module: torch.nn.Module,
    loss: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
    inputs: Any,
    targets: Any = (),
    *,
    replicas: int = 1,
    accumulation: int = 1,
    max_grad_norm: float | None = None,
    defer_reduction: bool = False,
    average_parts: bool = False,
) -> Model:
    """One update that lowers `loss(module(*inputs), *targets)`, as a model with variables.

    `inputs` (a tensor, a tuple or a mapping) and `targets` are an example of one step's batch.
    Their first axis is divided into `accumulation` micro-batches and then over the `replicas`.
    The step has the loss and gradients of the whole batch, or is refused; with `average_parts` it
    has the mean of the parts' own, as DistributedDataParallel does. `optimizer` is an SGD, Adam or
    AdamW; its groups' settings and its state are taken over. `max_grad_norm` clips the gradients'
    global norm, which becomes the output `grad_norm`.

    With `defer_reduction`, replicas combine gradients once a step and not once a micro-batch. That
    sends less, but the accumulators then differ between replicas and cannot be sharded.
    """
    from ..frontend.fx.training import StepOptions, build_step

    options = StepOptions(replicas, accumulation, max_grad_norm, defer_reduction, average_parts)
    warnings: list[Diagnostic] = []
    graph = build_step(module, loss, optimizer, inputs, targets, options, warnings)
    step = Model(Source(f"<{type(module).__name__}>", built=ModuleOp([graph])))
    step.warnings += warnings
    return step
