"""Makes a training step from a torch module, a loss and an optimizer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, cast

import torch
from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...base.errors import Diagnostic, MeshwrightError
from ...base.plan import Split
from ...ir.builder import Builder
from ...ir.edit import erase, merge_duplicates, remove_dead
from ...ir.graph import MAX_RANKS, GraphOp, ReturnOp
from ...ir.names import name_of, set_name
from ...ir.op import Op
from ...ir.query import known_shape
from ...ir.types import dtype_of, tensor, type_of
from .batch_totals import cannot_divide
from .call import shape, widened
from .capture import borrow, split_arguments
from .gradients import Traced, trace_gradients
from .importer import UPDATED, Importer
from .optimizers import RULES, Trained, UpdateRule, Updates
from .program import Node

OVER: Final = "dp"
LR_SCALE: Final = "lr_scale"
_TOTAL: Final = "step.total"
_NOTHING_TRAINED: Final = "the optimizer holds none of the parameters that the loss depends on"
_CLIP_EPSILON: Final = 1e-6  # As in torch.nn.utils.clip_grad_norm_.


@dataclass(frozen=True)
class StepOptions:
    replicas: int = 1
    accumulation: int = 1
    max_grad_norm: float | None = None
    defer_reduction: bool = False
    average_parts: bool = False

    @property
    def parts(self) -> int:
        return self.replicas * self.accumulation

    def __post_init__(self) -> None:
        if not 1 <= self.replicas <= MAX_RANKS or self.accumulation < 1:
            raise MeshwrightError(f"replicas must be 1 to {MAX_RANKS}, and accumulation 1 or more")
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise MeshwrightError(f"max_grad_norm must be positive, not {self.max_grad_norm}")


def build_step(
    module: torch.nn.Module,
    loss: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
    inputs: Any,
    targets: Any,
    options: StepOptions,
    warnings: list[Diagnostic],
) -> GraphOp:
    kind = type(optimizer).__name__
    if kind not in RULES or type(optimizer) is not getattr(torch.optim, kind):
        raise MeshwrightError(f"{kind} is not supported; use torch.optim's {', '.join(RULES)}")
    _check_parameters(module, loss, optimizer)
    args, kwargs = split_arguments(inputs)
    targets = split_arguments(targets)[0]
    names = [*_argument_names(module, len(args)), *kwargs]
    names += ["target" if len(targets) == 1 else f"target_{i}" for i in range(len(targets))]
    batch, keys = [*args, *kwargs.values(), *targets], [*[None] * len(args), *kwargs]
    local = [_first_part(name, value, options) for name, value in zip(names, batch, strict=True)]
    is_own = options.parts == 1 or options.average_parts
    whole = None if is_own else [value.detach().contiguous() for value in batch]
    traced = trace_gradients(module, loss, keys, local, whole, options.accumulation > 1)
    if not is_own and (norm := next(filter(_is_batch_norm, traced.program.graph.nodes), None)):
        message = "batch norm uses each part's own rows, so the step is not the whole batch's"
        warnings.append(Diagnostic("warning", message, norm.place))
    return _Step(traced, names, options).finish(_trained(traced, optimizer), RULES[kind])


def _is_batch_norm(node: Node) -> bool:
    arguments = dict(zip(node.parameters, node.args, strict=False))
    return "batch_norm" in node.target and arguments.get("training") is True


def _check_parameters(
    module: torch.nn.Module, loss: object, optimizer: torch.optim.Optimizer
) -> None:
    """Refuses what torch would train and the traced step would not."""
    owners = [module, loss] if isinstance(loss, torch.nn.Module) else [module]
    names = {id(p): name for owner in owners for name, p in owner.named_parameters()}
    groups = optimizer.param_groups
    held = [p for group in groups for p in group["params"] if p.requires_grad]
    if names.keys().isdisjoint(map(id, held)):
        raise MeshwrightError(_NOTHING_TRAINED)
    for parameter in held:
        if (name := names.get(id(parameter))) is None:
            raise MeshwrightError(
                f"the optimizer holds a tensor of shape {list(parameter.shape)} that is not among "
                "the parameters of the module or of the loss; make it one, or leave it out"
            )
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise MeshwrightError(f"{name} has a gradient hook, which cannot be traced; remove it")
    if any(not group["lr"] and group.get("initial_lr") for group in groups):
        raise MeshwrightError(
            "a scheduler has set the learning rate to 0, where it would stay; make the step "
            "before the scheduler, and give each step its lr_scale"
        )


def _argument_names(module: torch.nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"input_{index}" for index in range(len(names), count))][:count]


def _first_part(name: str, value: object, options: StepOptions) -> torch.Tensor:
    """What one replica sees in one micro-batch."""
    parts = options.parts
    if not isinstance(value, torch.Tensor) or not value.dim():
        raise MeshwrightError(f"{name} must be a tensor whose first axis is the batch")
    if len(value) % parts or not len(value):
        raise MeshwrightError(
            f"{name} has {len(value)} rows, which {options.replicas} replicas and "
            f"{options.accumulation} micro-batches do not divide; use a multiple of {parts}"
        )
    return value[: len(value) // parts].detach().clone()


def _trained(traced: Traced, optimizer: torch.optim.Optimizer) -> dict[str, Trained]:
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    trained: dict[str, Trained] = {}
    for path in traced.differentiated:
        if (settings := groups.get(id(parameter := traced.stored[path]))) is not None:
            state = {k: v for k, v in optimizer.state.get(parameter, {}).items() if v is not None}
            steps = int(state.pop("step", bool(state)))
            trained[path] = Trained(path, settings, {k: borrow(v) for k, v in state.items()}, steps)
    if not trained:
        raise MeshwrightError(_NOTHING_TRAINED)
    return trained


class _Results(NamedTuple):
    loss: SSAValue
    gradients: dict[str, SSAValue]
    scale: SSAValue | None
    parts: dict[SSAValue, SSAValue]
    """This part's value of each total that is yet to be combined."""


class _Step:
    """Turns the imported loss and gradients into a step on variables."""

    def __init__(self, traced: Traced, batch: Sequence[str], options: StepOptions) -> None:
        self.traced, self.options = traced, options
        self.graph = graph = Importer(traced.program).run()
        graph.sym_name = "step"
        self.outputs = dict(zip(graph.terminator.names, graph.terminator.operands, strict=True))
        inputs = graph.block.args[len(traced.stored) :]
        self.name_batch(inputs[: len(batch)], batch)
        self.totals = inputs[len(batch) :]
        lr_scale = graph.block.insert_arg(tensor(DType.F32, []), len(graph.block.args))
        set_name(lr_scale, LR_SCALE)
        self.builder = Builder(graph.terminator)
        self.updates = Updates(Builder(graph.ops[0]), self.builder, lr_scale)

    def name_batch(self, values: Sequence[SSAValue], names: Sequence[str]) -> None:
        replicas, split = self.options.replicas, dict[str, Split]()
        if len({*names, LR_SCALE}) <= len(names):
            raise MeshwrightError(f"the inputs {[*names, LR_SCALE]} need different names")
        for value, name in zip(values, names, strict=True):
            set_name(value, name)
            rows = shape(value)[0]
            ranges = tuple(((rows * index, rows * (index + 1)),) for index in range(replicas))
            split[name] = Split(0, OVER, cast("Any", ranges))
        if replicas > 1:
            self.graph.add_mesh_axis(OVER, replicas)
            self.graph.split = split

    def finish(self, trained: Mapping[str, Trained], rule: UpdateRule) -> GraphOp:
        graph, builder, updates = self.graph, self.builder, self.updates
        weights = self.declare(trained)
        is_whole = any(total.uses for total in self.totals)
        if self.options.accumulation == 1:
            self.average_totals()
        loss, gradients, scale, parts = self.traced_results()
        # A loss of accumulated totals is computed after the last backward pass.
        ending = [loss, *parts.values()][-1]
        Builder.after(ending).create("memory.loss", [ending], results=[])
        waiting = self.waiting_for_totals([*gradients.values(), *parts.values()])
        own_loss = None if is_whole else self.averaged(builder.reshape(self.wide(loss), []))
        terms = {f"{path}.grad": self.wide(gradients[path]) for path in trained}
        terms |= {f"{_TOTAL}{index}": value for index, value in enumerate(parts.values())}
        means, sums = self.combine(terms)
        for index, total in enumerate(parts):
            total.replace_all_uses_with(means[f"{_TOTAL}{index}"])
        for op in waiting:
            op.detach()
            builder.insert(op)
        for total in reversed(self.totals):
            graph.block.erase_arg(total)
        loss, _, scale, _ = self.traced_results()  # Either may have been a total itself.
        results = {"loss": own_loss or builder.reshape(self.wide(loss), [])}
        gradients = {path: means[f"{path}.grad"] for path in trained}
        if scale is not None:
            scale = builder.reshape(scale, [])
            gradients = {path: updates.apply("Mul", g, scale) for path, g in gradients.items()}
        if self.options.max_grad_norm is not None:
            results["grad_norm"], gradients = self.clip(gradients, self.options.max_grad_norm)
        for path, gradient in gradients.items():
            if trained[path].settings.get("maximize"):
                gradient = builder.op("Neg", gradient)
            new = rule(updates, trained[path], self.wide(weights[path]), gradient)
            updates.write(weights[path], new)
            self.clear(sums.pop(f"{path}.grad", None))
        for total in sums.values():
            self.clear(total)
        old = graph.terminator
        builder.insert(ReturnOp.of(list(results.values()), list(results)))
        erase(old)
        merge_duplicates(graph.block)
        remove_dead(graph)
        return graph

    def traced_results(self) -> _Results:
        results = iter(self.graph.terminator.operands)
        loss = next(results)
        gradients = {path: next(results) for path in self.traced.differentiated}
        scale = next(results) if self.traced.has_scale else None
        parts = zip(self.totals, results, strict=False)
        return _Results(loss, gradients, scale, {t: part for t, part in parts if t.uses})

    def average_totals(self) -> None:
        """Without micro-batches, the replicas agree on each total as soon as they have it."""
        for total, part in self.traced_results().parts.items():
            mean = Builder.after(part).op("collective.all_reduce", part, over=OVER, reduce="avg")
            total.replace_all_uses_with(mean)

    def waiting_for_totals(self, accumulated: Sequence[SSAValue]) -> list[Op]:
        """The ops that must wait for the last micro-batch."""
        late, ops = set[SSAValue](self.totals), list[Op]()
        for op in self.graph.ops[:-1]:
            if not late.isdisjoint(op.operands):
                late.update(op.results)
                ops.append(op)
        if not late.isdisjoint(accumulated):
            raise cannot_divide(
                "the gradients of one micro-batch depend on sums or means over the others",
                "use replicas in place of accumulation",
            )
        return ops

    def declare(self, trained: Mapping[str, Trained]) -> dict[str, SSAValue]:
        """Trained parameters and updated buffers become variables, and the rest constants."""
        arguments = dict(zip(self.traced.stored, self.graph.block.args, strict=False))
        values: dict[str, SSAValue] = {}
        for path, argument in arguments.items():
            value, top = borrow(self.traced.stored[path]), self.updates.top
            attributes = {"name": path, "role": "weight", "value": value}
            if (new := self.outputs.get(f"{name_of(argument)}{UPDATED}")) is not None:
                attributes["shared"] = "none"  # Each replica keeps its own batch's statistics.
            if new is None and path not in trained:
                values[path] = top.constant(value)
            else:
                variable = top.create("memory.variable", [], attributes, [type_of(argument)])
                [values[path]] = variable.results
            argument.replace_all_uses_with(values[path])
            set_name(values[path], path)
            if new is not None:
                self.builder.op("memory.update", values[path], new)
        for argument in reversed(arguments.values()):
            self.graph.block.erase_arg(argument)
        return values

    def clear(self, total: SSAValue | None) -> None:
        if total is not None:
            zero = self.builder.like(0, total)
            self.updates.write(total, self.builder.expand(zero, known_shape(total)))

    def wide(self, value: SSAValue) -> SSAValue:
        return self.builder.cast(value, widened(dtype_of(value)))

    def averaged(self, value: SSAValue) -> SSAValue:
        if self.options.replicas == 1:
            return value
        return self.builder.op("collective.all_reduce", value, over=OVER, reduce="avg")

    def combine(
        self, terms: Mapping[str, SSAValue]
    ) -> tuple[dict[str, SSAValue], dict[str, SSAValue]]:
        """The means over replicas and micro-batches, and the accumulators to clear."""
        count, deferred = self.options.accumulation, self.options.defer_reduction
        updates = self.updates
        if count == 1:
            return {name: self.averaged(value) for name, value in terms.items()}, {}
        sums: dict[str, SSAValue] = {}
        for name, value in terms.items():
            shared = "none" if deferred else None
            total = updates.variable(name, value, "accumulator", shared=shared)
            value = value if deferred else self.averaged(value)
            sums[name] = updates.write(total, updates.apply("Add", total, value))
        self.graph.accumulation = count
        self.builder.create("memory.context", [], {"name": "accumulate"}, [])
        totals = {name: self.averaged(v) if deferred else v for name, v in sums.items()}
        return {name: updates.apply("Div", value, count) for name, value in totals.items()}, sums

    def clip(
        self, gradients: Mapping[str, SSAValue], limit: float
    ) -> tuple[SSAValue, dict[str, SSAValue]]:
        """The global norm, and the gradients scaled to have at most `limit`."""
        builder, apply = self.builder, self.updates.apply
        squares = [builder.op("ReduceSumSquare", g, keepdims=0) for g in gradients.values()]
        norm = builder.op("Sqrt", builder.op("Sum", *(builder.cast(s, DType.F32) for s in squares)))
        ratio = apply("Div", builder.like(limit, norm), apply("Add", norm, _CLIP_EPSILON))
        factor = apply("Min", ratio, 1)
        return norm, {path: apply("Mul", value, factor) for path, value in gradients.items()}
