"""What an op says about itself. Passes ask for these, and for xDSL's `Pure`, and not for names."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from xdsl.ir import Operation
from xdsl.traits import EffectInstance, MemoryEffect, MemoryEffectKind, NoMemoryEffect, OpTrait

from ..base.errors import MeshwrightError
from .lookup import op_class
from .op import Op

F = TypeVar("F", bound=Callable[..., Any])


class Ordered(OpTrait):
    """The op's place in the graph is part of its meaning: it is never moved, merged or removed."""


class Stochastic(MemoryEffect):
    """Each run may give new values: the op may be removed if unused, but not merged or repeated."""

    @classmethod
    def get_effects(cls, op: Operation) -> Set[EffectInstance]:
        return {EffectInstance(MemoryEffectKind.ALLOC, result) for result in op.results}


@dataclass(frozen=True)
class MovesData(OpTrait):
    """The results hold only elements of the first `operands` operands, or with None of any."""

    operands: int | None = 1


class Elementwise(OpTrait):
    """Each element of the result comes from the same position in the broadcast operands."""


class Unary(Elementwise):
    """Elementwise, with one operand."""


class Commutative(OpTrait):
    """The order of the operands does not matter, so rules match two of them either way round."""


@dataclass(frozen=True)
class OperandInTypes(OpTrait):
    """The operand at `index`, a list of sizes, is left out if the result types say the same."""

    index: int


class ShapeInType(OperandInTypes):
    """As `OperandInTypes`, where that operand is the shape of the one result."""


@dataclass(frozen=True)
class Hook(OpTrait, Generic[F]):
    """A trait that is a function of the op, so that it can be written far from the op's class."""

    function: F

    @classmethod
    def on(cls, *kinds: str) -> Callable[[F], F]:
        """A decorator that gives these kinds of op the trait."""

        def register(function: F) -> F:
            attach(cls(function), *kinds)
            return function

        return register


def attach(trait: OpTrait, *kinds: str) -> None:
    """Give a trait to ops that are already defined. None may have one of that class."""
    for cls in map(op_class, kinds):
        if cls.has_trait(type(trait)):
            raise MeshwrightError(f"{cls.kind} already has the trait {type(trait).__name__}")
        cls.traits.add_trait(trait)


def is_repeatable(op: Op) -> bool:
    """Whether running the op again on the same operands is known to give the same results."""
    return not op.regions and op.has_trait(NoMemoryEffect) and not op.has_trait(Ordered)
