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
from .batch_calls import Rehearsal
from .batch_totals import Totals, cannot_divide
from .capture import capture, export
from .program import Program
from .registry import find_converter

_PREFIX = "module."
_NOT_A_LOSS = "the loss must be one number that depends on a trained parameter"


class _WithLoss(torch.nn.Module):
    """Returns the loss, and then the totals that its `watcher` has found."""

    def __init__(
        self, module: torch.nn.Module, loss: Callable[..., Any], keys: list[str | None]
    ) -> None:
        super().__init__()
        self.module, self.loss, self.keys = module, loss, keys
        self.watcher: Callable[[Sequence[torch.Tensor]], Any] = lambda _: nullcontext()
        self.on_loss: Callable[[torch.Tensor], None] = lambda _: None

    def forward(self, *batch: torch.Tensor) -> Any:
        given = list(zip(self.keys, batch, strict=False))
        args, kwargs = [x for key, x in given if key is None], {k: x for k, x in given if k}
        with self.watcher(batch) as watcher:
            loss = self.loss(self.module(*args, **kwargs), *batch[len(given) :])
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise MeshwrightError(_NOT_A_LOSS)
        self.on_loss(loss)
        if not isinstance(watcher, Totals):
            return (loss,)
        watcher.check(loss)
        return (loss, *watcher.totals)


def _backward_nodes(value: torch.Tensor, ends: Sequence[torch.Tensor] = ()) -> set[Any]:
    """The nodes of autograd's graph from a value back to the parameters, or to any of `ends`."""
    pending: list[Any] = [value.grad_fn]
    seen: set[Any] = {None}
    last = {end.grad_fn for end in ends if end is not value}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [] if node in last else [earlier for earlier, _ in node.next_functions]
    return seen - {None}


def _has_own_backward(nodes: set[Any]) -> bool:
    """Whether a `torch.autograd.Function`, or a module's backward hook, is among them."""
    return any(isinstance(node, BackwardCFunction) for node in nodes)


def _scaled_total(loss: torch.Tensor, totals: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The one number through which all gradients flow, if there is one.

    Its gradients can be accumulated before the loss's derivative by it is known.
    """
    head = _backward_nodes(loss, totals)
    used = [total for total in totals if total.grad_fn in head]
    if totals and _has_own_backward(head):
        raise cannot_divide("an autograd.Function reduces the rows, or follows their reduction")
    others = {total.grad_fn for total in totals}
    if any(len(others & _backward_nodes(total, totals)) > 1 for total in used):
        raise cannot_divide("the rows are computed from a sum or mean that has gradients")
    reads_parameters = any(not node.next_functions for node in head)
    return used[0] if len(used) == 1 and used[0].numel() == 1 and not reads_parameters else None


def _cut_at_totals(graph: fx.Graph, count: int) -> None:
    """Make inputs of the last `count` outputs, and return the values that they are clones of."""
    output = graph.output_node()
    results = list(cast("Sequence[fx.Node]", output.args[0]))
    for index in range(len(results) - count, len(results)):
        clone = results[index]
        with graph.inserting_before(clone):
            total = graph.placeholder(f"total_{index}")
        clone.replace_all_uses_with(total, propagate_meta=True)
        results[index] = clone.all_input_nodes[0]
    output.args = (results,)


def _decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's own spelling in simpler ops, for the ops that have no converter."""
    table = cast("Any", _decomp).decomposition_table
    return {op: spelling for op, spelling in table.items() if find_converter(str(op)) is None}


@dataclass(frozen=True)
class Traced:
    """The program takes the stored tensors, the batch and the totals of the whole batch.

    It gives the loss, the gradients, their scale if they have one, and this part's totals.
    """

    program: Program
    stored: Mapping[str, torch.Tensor]
    """Parameters, buffers and constants by path, tied ones once."""
    differentiated: list[str]
    """The paths of the gradients, in order. A parameter that the loss does not use has none."""
    totals: int
    has_scale: bool
    """Whether the gradients are yet to be multiplied by a number that depends on the totals."""


def trace_gradients(
    module: torch.nn.Module,
    loss: Callable[..., Any],
    keys: list[str | None],
    batch: Sequence[torch.Tensor],
    whole_batch: Sequence[torch.Tensor] | None,
    accumulates: bool,
) -> Traced:
    """`batch` is one part of `whole_batch`, without which the loss is the part's own.

    `keys` has the keyword, or None, of each tensor that the module takes; targets follow.
    """
    whole, own_backward = _WithLoss(module, loss, keys), list[bool]()
    whole.on_loss = lambda value: own_backward.append(_has_own_backward(_backward_nodes(value)))
    # Exporting first lets libraries take the paths that they keep for tracing.
    with torch.enable_grad():
        if whole_batch is not None:
            rehearsal, parts = Rehearsal(), len(whole_batch[0]) // len(batch[0])
            whole.watcher = lambda _: rehearsal
            export(whole, tuple(whole_batch))
            whole.watcher = lambda part: Totals(rehearsal.calls, part, parts)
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
        value, *totals = results
        if not value.requires_grad:
            raise MeshwrightError(_NOT_A_LOSS)
        scaled = _scaled_total(value, totals)
        source = scaled if accumulates and scaled is not None else value
        scale: Any = (
            [] if source is value else torch.autograd.grad(value, source, retain_graph=True)
        )
        trained = {path: value for path, value in named.items() if value.requires_grad}
        grads: Any = torch.autograd.grad(source, list(trained.values()), allow_unused=True)
        gradients = {path: g for path, g in zip(trained, grads, strict=True) if g is not None}
        differentiated.extend(gradients)
        return [value, *gradients.values(), *scale, *totals]

    try:
        with preserve_node_meta(), torch.enable_grad():
            trace = make_fx(step, _decompositions(), tracing_mode="fake")
            graph = trace(list(stored.values()), list(batch))
    except (RuntimeError, AssertionError) as error:
        raise MeshwrightError(f"torch cannot trace the backward pass: {error}") from error
    totals = len(exported.graph_signature.user_outputs) - 1
    _cut_at_totals(graph.graph, totals)
    program = capture(graph)
    has_scale = len(program.outputs) > 1 + len(differentiated) + totals
    return Traced(program, stored, differentiated, totals, has_scale)
