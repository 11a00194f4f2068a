"""The update rules of torch's optimizers, as ops on variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from xdsl.ir import SSAValue

from ...base.dtypes import DType
from ...base.weights import Dense, Weight, views
from ...ir.builder import Builder
from ...ir.names import set_name
from ...ir.types import dtype_of, tensor, type_of
from .call import widened


@dataclass
class Trained:
    """A parameter, with its group's settings and the state that the optimizer has for it."""

    name: str
    settings: Mapping[str, Any]
    state: Mapping[str, Weight]
    steps: int
    """How often it has been updated so far."""


@dataclass
class Updates:
    """Builds a step's updates. Variables are declared at `top`. Narrow floats update in f32."""

    top: Builder
    builder: Builder
    lr_scale: SSAValue
    counters: dict[int, SSAValue] = field(default_factory=dict[int, SSAValue])

    def variable(self, name: str, like: SSAValue, role: str, **attributes: Any) -> SSAValue:
        kind = tensor(widened(dtype_of(like)), type_of(like).shape)
        attributes |= {"name": name, "role": role}
        [value] = self.top.create("memory.variable", [], attributes, [kind]).results
        set_name(value, name)
        return value

    def state(self, parameter: Trained, key: str, like: SSAValue) -> SSAValue:
        value, dtype = parameter.state.get(key), dtype_of(like)
        value = value if value is None or value.dtype == dtype else views.Cast(value, dtype)
        return self.variable(f"{parameter.name}.{key}", like, "optimizer", value=value)

    def write(self, variable: SSAValue, value: SSAValue) -> SSAValue:
        return self.builder.op(
            "memory.update", variable, self.builder.cast(value, dtype_of(variable))
        )

    def count(self, parameter: Trained) -> SSAValue:
        """The number of this update, from 1. It is f64 because `1 - beta ** count` cancels."""
        if (start := parameter.steps) not in self.counters:
            name = f"{parameter.name}.step" if self.counters else "step"
            one, value = self.builder.constant(1, DType.F64), Dense.of(start, DType.F64)
            counter = self.variable(name, one, "optimizer", value=value)
            self.counters[start] = self.write(counter, self.builder.op("Add", counter, one))
        return self.counters[start]

    def rate(self, parameter: Trained) -> SSAValue:
        scale = self.builder.cast(self.lr_scale, DType.F64)
        return self.apply("Mul", scale, float(parameter.settings["lr"]))

    def apply(self, kind: str, x: SSAValue, y: SSAValue | float) -> SSAValue:
        """An op in the type of `x`."""
        if isinstance(y, SSAValue):
            return self.builder.op(kind, x, self.builder.cast(y, dtype_of(x)))
        return x if kind == "Mul" and y == 1 else self.builder.op(kind, x, self.builder.like(y, x))

    def blend(self, x: SSAValue, a: float, y: SSAValue, b: SSAValue | float) -> SSAValue:
        """`a * x + b * y`."""
        return self.apply("Add", self.apply("Mul", x, a), self.apply("Mul", y, b))

    def complement(self, x: SSAValue) -> SSAValue:
        return self.builder.op("Sub", self.builder.like(1, x), x)


def sgd(u: Updates, parameter: Trained, weight: SSAValue, gradient: SSAValue) -> SSAValue:
    settings = parameter.settings
    if settings["weight_decay"]:
        gradient = u.blend(gradient, 1, weight, settings["weight_decay"])
    if momentum := settings["momentum"]:
        share: SSAValue | float = 1
        if settings["dampening"]:  # The first gradient is taken undamped.
            is_later = u.builder.cast(u.apply("Greater", u.count(parameter), 1), DType.F64)
            share = u.complement(u.apply("Mul", is_later, settings["dampening"]))
        velocity = u.state(parameter, "momentum_buffer", gradient)
        velocity = u.write(velocity, u.blend(velocity, momentum, gradient, share))
        gradient = u.blend(gradient, 1, velocity, momentum) if settings["nesterov"] else velocity
    return u.apply("Sub", weight, u.apply("Mul", gradient, u.rate(parameter)))


def adam(u: Updates, parameter: Trained, weight: SSAValue, gradient: SSAValue) -> SSAValue:
    settings, builder, rate = parameter.settings, u.builder, u.rate(parameter)
    if (decay := settings["weight_decay"]) and settings["decoupled_weight_decay"]:
        weight = u.apply("Mul", weight, u.complement(u.apply("Mul", rate, decay)))
    elif decay:
        gradient = u.blend(gradient, 1, weight, decay)
    count, moments, corrections = u.count(parameter), list[SSAValue](), list[SSAValue]()
    samples = {"exp_avg": gradient, "exp_avg_sq": u.apply("Mul", gradient, gradient)}
    for (key, sample), beta in zip(samples.items(), map(float, settings["betas"]), strict=True):
        moment = u.state(parameter, key, gradient)
        moments.append(u.write(moment, u.blend(moment, beta, sample, 1 - beta)))
        corrections.append(u.complement(builder.op("Pow", builder.like(beta, count), count)))
    mean, square = moments
    if settings["amsgrad"]:
        largest = u.state(parameter, "max_exp_avg_sq", gradient)
        square = u.write(largest, u.apply("Max", largest, square))
    size = u.apply("Div", builder.op("Sqrt", square), builder.op("Sqrt", corrections[1]))
    direction = u.apply("Div", mean, u.apply("Add", size, settings["eps"]))
    return u.apply("Sub", weight, u.apply("Mul", direction, u.apply("Div", rate, corrections[0])))


UpdateRule = Callable[[Updates, Trained, SSAValue, SSAValue], SSAValue]
"""Gives a weight's new value, from its old one and its gradient."""

RULES: Final[Mapping[str, UpdateRule]] = {"SGD": sgd, "Adam": adam, "AdamW": adam}
