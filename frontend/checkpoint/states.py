"""Finds what a decoder keeps from step to step, by watching it over two fake steps.

Nothing here knows the kinds of cache: any tensor that a step changes is a state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, Final, TypeAlias, cast

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ...base.errors import MeshwrightError
from ..fx.recorder import OpRecorder
from .empty_model import accepts

SlotPath: TypeAlias = tuple[str | int, ...]
Holder: TypeAlias = MutableMapping[Any, Any] | list[Any]

PROBE_BATCH: Final = 2

_PORT_WORDS: Final = {
    "layers": None,
    "keys": "key",
    "values": "value",
    "self_attention_cache": "decoder",
    "cross_attention_cache": "encoder",
}
"""Optimum's words for the attributes of a cache."""


@dataclass(frozen=True)
class CacheSlot:
    """A place that holds a tensor or a number."""

    holder: Holder
    path: SlotPath
    in_cache: bool = True

    def get(self) -> Any:
        return self.holder[cast("Any", self.path[-1])]

    def put(self, value: object) -> None:
        self.holder[cast("Any", self.path[-1])] = value

    @property
    def name(self) -> str:
        """The layer's number and then the other words: `3.key`, `0.decoder.value`."""
        layer = [step for step in self.path if isinstance(step, int)][:1]
        words = [_PORT_WORDS.get(str(step), step) for step in self.path]
        for number in layer:
            words.remove(number)
        return ".".join(str(word) for word in (*layer, *words) if word is not None)


@dataclass(frozen=True)
class State:
    """A tensor in a slot, whose first axis is the batch."""

    slot: CacheSlot
    dtype: torch.dtype
    shape: tuple[int, ...]
    grows: int | None = None
    """The axis that has a place for each token."""


@dataclass(frozen=True)
class CacheLayout:
    argument: dict[str, Any]
    """A cache that has seen some steps, under the name by which the model takes it."""
    states: list[State] = field(default_factory=list[State])
    unchanged: list[State] = field(default_factory=list[State])
    """What the first step computed and later ones only read, such as an encoder's keys."""
    counters: list[CacheSlot] = field(default_factory=list[CacheSlot])
    """The places that hold the number of tokens seen."""
    tallies: list[CacheSlot] = field(default_factory=list[CacheSlot])
    """Integer scalars that change in some other way, and so must not be read."""


class UnknownStateError(MeshwrightError):
    """The model remembers something in a way that ports cannot express."""


def watch_cache(
    model: Any, step: Callable[[dict[str, Any], int], Any], recorder: OpRecorder
) -> CacheLayout:
    """`step(argument, past)` runs the model on one new token, and returns its outputs."""
    argument = _returned_cache(model, step({}, 0))
    if not argument and accepts(model.forward, "cache"):  # It fills one that it does not return.
        step(argument := {"cache": DynamicCache(config=model.config)}, 0)
    if not argument:
        raise UnknownStateError("it keeps no cache")
    _keep_whole_history(*argument.values())
    before = {slot.path: _snapshot(slot, recorder) for slot in _all_slots(model, argument)}
    layout = CacheLayout(_returned_cache(model, step(argument, 1)) or argument)
    for slot in _all_slots(model, layout.argument):
        _classify(layout, slot, before.get(slot.path), _snapshot(slot, recorder))
    return layout


def cache_slots(cache: Any) -> list[CacheSlot]:
    return [slot for slot in _walk(cache) if isinstance(slot.get(), torch.Tensor | int)]


def _returned_cache(model: Any, outputs: Any) -> dict[str, Any]:
    """The output that is also an argument."""
    names = (name for name, value in outputs.items() if _parts(value) is not None)
    return {name: outputs[name] for name in names if accepts(model.forward, name)}


def _all_slots(model: Any, argument: dict[str, Any]) -> Iterator[CacheSlot]:
    """Those of the cache, and the tensors that modules hold as attributes."""
    yield from cache_slots(*argument.values())
    for path, module in model.named_modules():
        for holder in (module.__dict__, module._buffers):
            held = (name for name, value in holder.items() if isinstance(value, torch.Tensor))
            yield from (CacheSlot(holder, (path, name), in_cache=False) for name in held)


@dataclass(frozen=True)
class _Snapshot:
    value: Any
    """The tensor, or the number that an integer scalar holds."""
    shape: tuple[int, ...] = ()
    writes: int = 0

    def is_same(self, other: _Snapshot) -> bool:
        if isinstance(self.value, torch.Tensor):
            return self.value is other.value and self.writes == other.writes
        return self.value == other.value


def _snapshot(slot: CacheSlot, recorder: OpRecorder) -> _Snapshot:
    value = slot.get()
    if not isinstance(value, torch.Tensor):
        return _Snapshot(value)
    if slot.in_cache and not value.ndim and not value.is_floating_point():
        return _Snapshot(int(value))
    return _Snapshot(value, tuple(value.shape), recorder.writes_to(value))


def _classify(layout: CacheLayout, slot: CacheSlot, old: _Snapshot | None, new: _Snapshot) -> None:
    has_batch = new.shape[:1] == (PROBE_BATCH,)
    if old is not None and old.is_same(new):
        if has_batch and slot.in_cache:
            layout.unchanged.append(State(slot, new.value.dtype, new.shape))
    elif old is not None and not new.shape and isinstance(new.value, int):
        if (old.value, new.value) == (1, 2):
            layout.counters.append(slot)
        elif isinstance(slot.get(), torch.Tensor):
            layout.tallies.append(slot)
        else:
            raise UnknownStateError(f"its {slot.name} does not count tokens")
    elif old is None or not has_batch or len(old.shape) != len(new.shape):
        raise UnknownStateError(f"its {slot.name} has no steady shape")
    else:
        axes = [axis for axis, size in enumerate(new.shape) if size != old.shape[axis]]
        if [(old.shape[axis], new.shape[axis]) for axis in axes] not in ([], [(1, 2)]):
            raise UnknownStateError(f"its {slot.name} does not grow by a place for each token")
        layout.states.append(State(slot, new.value.dtype, new.shape, next(iter(axes), None)))


def _parts(value: Any) -> Holder | None:
    if isinstance(value, dict | list):
        return cast("Holder", value)
    is_cache_or_layer = hasattr(value, "get_max_length")
    return value.__dict__ if is_cache_or_layer else None


def _walk(value: Any, path: SlotPath = ()) -> Iterator[CacheSlot]:
    holder = _parts(value)
    if holder is not None:
        for key in range(len(holder)) if isinstance(holder, list) else list(holder):
            yield (slot := CacheSlot(holder, (*path, key)))
            yield from _walk(slot.get(), slot.path)


def _keep_whole_history(cache: Any) -> None:
    """A sliding layer branches on how full it is. Keep every key, and let the mask hide the old."""
    for slot in _walk(cache):
        if isinstance(layer := slot.get(), DynamicSlidingWindowLayer):
            for name in ("update", "get_mask_sizes", "get_seq_length"):
                setattr(layer, name, MethodType(getattr(DynamicLayer, name), layer))
