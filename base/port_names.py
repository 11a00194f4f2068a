"""Recognises an exported decoder by the names that exporters give its ports."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Final, NamedTuple, TypeAlias

from .plan import Generation, Role, StatePair

Shapes: TypeAlias = Mapping[str, Sequence[object] | None]
"""The whole shape of each port, if it is known. Any dim that is not an integer may vary."""

ROLES: Final[Mapping[str, Role]] = {
    "input_ids": "tokens",
    "attention_mask": "mask",
    "position_ids": "positions",
    "encoder_attention_mask": "source_mask",
    "use_cache_branch": "cached",
}
ENCODED: Final = "encoder_hidden_states"
"""The input of a decoder that takes its encoder's result."""
_LOGITS: Final = "logits"
_BEFORE: Final = frozenset({"past", "in", "input"})
_AFTER: Final = frozenset({"present", "new", "next", "out", "output"})


class DecoderPorts(NamedTuple):
    roles: dict[str, Role]
    generation: Generation


def recognise_decoder(inputs: Shapes, outputs: Shapes) -> DecoderPorts | None:
    """How to generate with a model that has these ports, if every input can be accounted for.

    Padding is never allowed: ports do not show whether a model honours a mask on the left.
    """
    roles: dict[str, Role] = {name: ROLES[name] for name in inputs if name in ROLES}
    tokens, logits = inputs.get("input_ids"), outputs.get(_LOGITS, ())
    if tokens is None or (logits is not None and len(logits) != 3):
        return None
    if any(len(inputs[name] or ()) != (1 if roles[name] == "cached" else 2) for name in roles):
        return None
    is_merged = "cached" in roles.values()
    updates = {_subject(name): name for name in outputs if _AFTER.intersection(_words(name))}
    states: list[StatePair] = []
    for name, shape in inputs.items():
        if name in roles or name == ENCODED:
            continue
        output = updates.pop(_subject(name), None)
        if output is None or not shape or not _is_batch(shape[0], tokens[0]):
            return None
        varying = [axis for axis in range(1, len(shape)) if not isinstance(shape[axis], int)]
        if ENCODED in inputs and "encoder" in _words(name):
            if not is_merged or len(varying) > 1:
                return None  # Another model must have computed it.
            states.append(StatePair(name, output, once=True))
            continue
        if len(varying) > 1 or not (varying or _keeps_size(shape, outputs[output])):
            return None
        states.append(StatePair(name, output, varying[0] if varying else None))
    if is_merged and not any(state.grows for state in states):
        return None
    if (mask := inputs.get("attention_mask")) and isinstance(mask[1], int):
        return None  # A cache of fixed length, whose layout only its exporter knows.
    step = tokens[1] if isinstance(tokens[1], int) else None
    return DecoderPorts(roles, Generation(_LOGITS, tuple(states), step)) if step != 0 else None


def encoder_roles(inputs: Iterable[str]) -> dict[str, Role]:
    """What the inputs of an exported encoder hold."""
    return {name: ROLES.get(name, "data") for name in inputs}


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|[0-9]+", name.lower().replace("key_values", ""))


def _subject(name: str) -> tuple[str, ...]:
    """What `past_key_values.0.key`, `past_key_0` and `present.0.key` have in common."""
    return tuple(word for word in _words(name) if word not in _BEFORE | _AFTER)


def _is_batch(dim: object, batch: object) -> bool:
    return dim == batch or not isinstance(dim, int)


def _keeps_size(before: Sequence[object], after: Sequence[object] | None) -> bool:
    return after is not None and list(before[1:]) == list(after[1:])
