"""One way to call a component: its arguments, the inputs that they are made of, and their sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final, Literal, TypeAlias, cast

import torch

Element: TypeAlias = Literal["data", "float32", "int64", "bool"]
"""`data` is the type that the model is compiled in."""
Packing: TypeAlias = Literal["tensor", "dict", "tuple", "grid", "number", "none"]
"""A grid and a number are Python values, which are their input's dims and no port of the graph."""

_RENAMED_OUTPUT: Final = "out_"


@dataclass(frozen=True)
class Input:
    name: str
    element: Element
    shape: tuple[str, ...]
    """Each dim is a product of numbers and names, such as `2*rows`."""


@dataclass(frozen=True)
class Argument:
    name: str
    packing: Packing
    inputs: tuple[Input, ...]

    @property
    def ports(self) -> tuple[Input, ...]:
        return () if self.packing in ("grid", "number") else self.inputs


@dataclass(frozen=True)
class Call:
    method: str
    arguments: tuple[Argument, ...]
    sizes: dict[str, int]
    """An example of each size that the inputs name."""

    @property
    def inputs(self) -> list[Input]:
        return [each for argument in self.arguments for each in argument.inputs]

    @property
    def ports(self) -> list[Input]:
        return [each for argument in self.arguments for each in argument.ports]

    def resized(self, sizes: Mapping[str, int]) -> Call:
        return replace(self, sizes={**self.sizes, **sizes})

    def rewritten(self, products: Mapping[str, str]) -> Call:
        """With these in place of some names."""

        def dim(text: str) -> str:
            terms = "*".join(products.get(term, term) for term in text.split("*")).split("*")
            number = math.prod(int(term) for term in terms if term.isdecimal())
            names = [term for term in terms if not term.isdecimal()]
            return "*".join([str(number)] * (number != 1 or not names) + names)

        def argument(old: Argument) -> Argument:
            inputs = (replace(each, shape=tuple(map(dim, each.shape))) for each in old.inputs)
            return replace(old, inputs=tuple(inputs))

        call = replace(self, arguments=tuple(map(argument, self.arguments)))
        used = {name for each in call.inputs for name in names_in(each)}
        return replace(call, sizes={name: n for name, n in self.sizes.items() if name in used})

    def fixed(self, *names: str) -> Call:
        return self.rewritten({name: str(self.sizes[name]) for name in names})

    def run(self, model: Any, tensor: Callable[[Input], torch.Tensor]) -> dict[str, torch.Tensor]:
        """The model's results by name. `tensor` makes each port."""
        arguments = {each.name: self._packed(each, tensor) for each in self.arguments}
        result = (model if self.method == "forward" else getattr(model, self.method))(**arguments)
        taken = {each.name for each in self.ports}
        return {_RENAMED_OUTPUT * (name in taken) + name: t for name, t in _tensors(result)}

    def _packed(self, argument: Argument, tensor: Callable[[Input], torch.Tensor]) -> Any:
        tensors = {each.name: tensor(each) for each in argument.ports}
        match argument.packing:
            case "dict":
                return tensors
            case "tuple":
                return tuple(tensors.values())
            case "grid":
                return [[tuple(shape_of(argument.inputs[0], self.sizes))]]
            case "number":
                return math.prod(shape_of(argument.inputs[0], self.sizes))
            case "tensor" | "none":
                return tensors.get(argument.name)

    def __str__(self) -> str:
        shapes = (f"{each.name}:[{','.join(each.shape)}]" for each in self.inputs)
        return ", ".join(shapes)


def names_in(each: Input) -> list[str]:
    return [term for dim in each.shape for term in dim.split("*") if not term.isdecimal()]


def shape_of(each: Input, sizes: Mapping[str, Any]) -> list[Any]:
    """The dims, for sizes that are numbers or torch's symbols."""
    return [
        math.prod(int(term) if term.isdecimal() else sizes[term] for term in dim.split("*"))
        for dim in each.shape
    ]


def dtype_of(each: Input, data: torch.dtype) -> torch.dtype:
    return data if each.element == "data" else getattr(torch, each.element)


def _tensors(result: Any, name: str = "sample") -> Iterator[tuple[str, torch.Tensor]]:
    """An encoder's distribution is given by its parameters: means, then log-variances."""
    if isinstance(result, torch.Tensor):
        yield name, result
    elif isinstance(result, Mapping):
        for key, value in cast("Mapping[str, Any]", result).items():
            yield from _tensors(value, key)
    elif isinstance(result, list | tuple):
        items = cast("list[Any]", result)
        for index, item in enumerate(items):
            yield from _tensors(item, f"{name}_{index}" if len(items) > 1 else name)
    elif hasattr(result, "parameters"):
        yield from _tensors(result.parameters, name)
