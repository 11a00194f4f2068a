"""Finds a call that a component accepts, by mending a guess where it fails.

A width that nobody has stated starts as a large number of its own. The op that trips over it then
shows both what has become of that number and what was expected in its place.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, permutations
from typing import Any, Final

import torch

from ....base.errors import MeshwrightError, UsageError
from ....base.wording import did_you_mean
from .call import Argument, Call, Input, names_in
from .conventions import UNKNOWN, Parameter, examples, parameters
from .trial import Outcome, attempt

Stated = Mapping[str, Sequence[str]]
"""The shapes that the user has given, by the inputs' names."""

_METHODS: Final = ("decode", "encode", "forward")
"""An autoencoder's `forward` only gives its input back."""
_MOST_TRIALS: Final = 250
_PROBES: Final = range(100_003, 1 << 21, 20_018)
_FREE_WIDTH: Final = 8


@dataclass(frozen=True)
class _Guess:
    forms: tuple[Argument | None, ...]
    """One for each parameter; None leaves it out."""
    sizes: Mapping[str, int] = field(default_factory=dict[str, int])
    """The sizes that differ from their first example."""

    def with_form(self, index: int, form: Argument | None) -> _Guess:
        return replace(self, forms=(*self.forms[:index], form, *self.forms[index + 1 :]))

    def with_sizes(self, sizes: Mapping[str, int]) -> _Guess:
        return replace(self, sizes={**self.sizes, **sizes})


def find_call(model: Any, data: torch.dtype, stated: Stated) -> Call:
    """A call that reads as many of the model's weights as any, with no input that goes unread."""
    search = _Search(model, data, stated)
    first = _Guess(tuple(each.forms[0] if each.expected else None for each in search.parameters))
    guess = search.mend(first, range(len(first.forms)))
    if search.outcome(guess).error is not None:
        raise MeshwrightError(
            f"cannot find the inputs of {type(model).__name__}; state them with --input-shapes. "
            f"The best guess was {search.describe(guess)}, on which it raises "
            f"{search.outcome(guess).error}"
        )
    return search.settled(search.without_unread(search.completed(guess)))


class _Search:
    def __init__(self, model: Any, data: torch.dtype, stated: Stated) -> None:
        self.model, self.data, self.stated = model, data, stated
        self.method, found = _method(model, stated)
        self.parameters = [_as_stated(each, stated) for each in found]
        self.probes: dict[str, int] = {}
        self.outcomes: dict[str, Outcome] = {}

    def call(self, guess: _Guess) -> Call:
        """A stated dim replaces the conventional name in its place, in the other inputs too."""
        pairs = zip(self.parameters, guess.forms, strict=True)
        given = [form or Argument(p.name, "none", ()) for p, form in pairs if form or p.required]
        call, renamed = Call(self.method, tuple(given), {}), dict[str, str]()
        sizes = {name: self.example(name) for each in call.inputs for name in names_in(each)}
        for each in (each for each in call.inputs if each.name in self.stated):
            for name, dim in zip(each.shape, self.stated[each.name], strict=True):
                if name in sizes:
                    renamed.setdefault(name, dim)
                if not dim.isdecimal():
                    sizes.setdefault(dim, sizes.get(name) or self.example(dim))
        arguments = (replace(a, inputs=tuple(map(self.restated, a.inputs))) for a in given)
        kept = {dim for shape in self.stated.values() for dim in shape}
        call = Call(self.method, tuple(arguments), sizes | dict(guess.sizes))
        return call.rewritten({name: dim for name, dim in renamed.items() if name not in kept})

    def restated(self, each: Input) -> Input:
        return replace(each, shape=tuple(self.stated.get(each.name, each.shape)))

    def example(self, name: str) -> int:
        if name.startswith(UNKNOWN):
            return self.probes.setdefault(name, _PROBES[len(self.probes)])
        return examples(name, self.model.config)[0]

    def outcome(self, guess: _Guess) -> Outcome:
        call = self.call(guess)
        if (key := repr(call)) not in self.outcomes:
            self.outcomes[key] = attempt(self.model, call, self.data)
        return self.outcomes[key]

    def open_sizes(self, call: Call) -> list[str]:
        return [name for name, size in call.sizes.items() if size in self.probes.values()]

    def describe(self, guess: _Guess) -> str:
        call = self.call(guess)
        unknown = call.rewritten(dict.fromkeys(self.open_sizes(call), UNKNOWN))
        return str(unknown.fixed(*unknown.sizes))

    def mend(self, start: _Guess, free: Sequence[int]) -> _Guess:
        """A guess that runs, or else the one that got furthest. Only `free` forms are changed."""
        order, failures = count(), dict[tuple[int, str], _Guess]()
        waiting, limit = [(0, 1, 0, next(order), start)], len(self.outcomes) + _MOST_TRIALS
        while waiting and len(self.outcomes) < limit:
            idle, lacking, _, _, guess = heapq.heappop(waiting)
            outcome = self.outcome(guess)
            if outcome.error is None:
                return guess
            if failures.setdefault((outcome.weights, outcome.error), guess) is not guess:
                continue
            # Changes to a guess that got no further than the last one wait for all others.
            idle = 0 if outcome.weights > -lacking else idle
            for doubt, other in self.changes(guess, outcome, free):
                waits = idle + (doubt > 0 and outcome.weights <= -lacking)
                best = min(-outcome.weights, lacking)
                heapq.heappush(waiting, (waits, best, doubt, next(order), other))
        return failures[max(failures, key=lambda failure: failure[0])]

    def changes(
        self, guess: _Guess, outcome: Outcome, free: Sequence[int]
    ) -> Iterator[tuple[int, _Guess]]:
        """Guesses that differ in one thing, each with how likely it is to run by mere accident."""
        call = self.call(guess)
        widths = self.open_sizes(call)
        probes = {name: call.sizes[name] for name in widths}
        for found, wanted in permutations(outcome.failed_on, 2):
            # Most ops line up their operands from the last dim.
            if sizes := _solved(probes, zip(found[::-1], wanted[::-1], strict=False)):
                yield 0, guess.with_sizes(sizes)
        for pair in permutations(dict.fromkeys(chain(*outcome.failed_on)), 2):
            if sizes := _solved(probes, [pair]):
                yield 1, guess.with_sizes(sizes)
        for index in sorted(free, key=lambda index: guess.forms[index] is not None):
            each = self.parameters[index]
            yield from ((2, guess.with_form(index, form)) for form in each.forms)
            if not _is_stated(each.forms[0], self.stated):
                yield 4, guess.with_form(index, None)
        for name in (name for name in call.sizes if name in widths or name[0] != UNKNOWN):
            for size in examples(name, self.model.config):
                yield 3, guess.with_sizes({name: size})

    def completed(self, guess: _Guess) -> _Guess:
        """With the optional arguments that further weights are there for."""
        total = len([*self.model.parameters()])
        for index, each in enumerate(self.parameters):
            if guess.forms[index] is None and (so_far := self.outcome(guess).weights) < total:
                fuller = self.mend(guess.with_form(index, each.forms[0]), [index])
                if self.outcome(fuller).error is None and self.outcome(fuller).weights > so_far:
                    guess = fuller
        return guess

    def without_unread(self, guess: _Guess) -> _Guess:
        for index, form in enumerate(guess.forms):
            ports = {each.name for each in form.ports} if form else set[str]()
            if ports and ports.isdisjoint([*self.outcome(guess).read, *self.stated]):
                fewer = guess.with_form(index, None)
                guess = fewer if self.outcome(fewer).ops == self.outcome(guess).ops else guess
        return guess

    def settled(self, guess: _Guess) -> Call:
        """A width that no layer has objected to can be anything."""
        call = self.call(guess)
        return call.resized(dict.fromkeys(self.open_sizes(call), _FREE_WIDTH))


def _solved(probes: Mapping[str, int], pairs: Iterable[tuple[int, int]]) -> dict[str, int]:
    """The widths that make each first dim, a multiple of a probe plus some, equal the second."""
    sizes: dict[str, int] = {}
    for found, wanted in pairs:
        fits = [
            (found % size, found // size, name) for name, size in probes.items() if size <= found
        ]
        if fits and wanted < _PROBES[0]:
            extra, times, name = min(fits)
            if extra < wanted and (wanted - extra) % times == 0:
                sizes[name] = (wanted - extra) // times
    return sizes


def _method(model: Any, stated: Stated) -> tuple[str, list[Parameter]]:
    """The first method that takes all the stated inputs."""
    is_autoencoder = hasattr(model, "encode") and hasattr(model, "decode")
    known: dict[str, None] = {}
    for method in _METHODS[:2] if is_autoencoder else _METHODS[2:]:
        found = parameters(model, method)
        names = [each.name for one in found for form in one.forms for each in form.inputs]
        if stated.keys() <= {*names}:
            return method, found
        known |= dict.fromkeys(names)
    name = next((name for name in stated if name not in known), next(iter(stated)))
    way_out = did_you_mean(name, known, f"; it has {', '.join(known)}")
    raise UsageError(f'{type(model).__name__} has no input "{name}" to give a shape{way_out}')


def _is_stated(form: Argument, stated: Stated) -> bool:
    return any(each.name in stated for each in form.inputs)


def _as_stated(parameter: Parameter, stated: Stated) -> Parameter:
    """Only the forms that have the stated inputs and ranks, made to have them if none does."""

    def fitted(each: Input) -> Input:
        shape = tuple(stated.get(each.name, each.shape))
        return each if len(shape) == len(each.shape) else replace(each, shape=shape)

    forms = [form for form in parameter.forms if _is_stated(form, stated)]
    if not forms:
        return parameter
    made = [replace(form, inputs=tuple(map(fitted, form.inputs))) for form in forms]
    fitting = [form for form in forms if form in made] or made[:1]
    return replace(parameter, forms=tuple(fitting), expected=True)
