"""Traces one step of a decoder, with its cache as pairs of ports."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar, Final

import torch

from ...base.errors import MeshwrightError
from ...base.plan import Generation, Role, StatePair
from ...ir.graph import GraphOp
from . import dataflow
from .conditions import BATCH, LENGTH, PAST
from .empty_model import accepts
from .folder import Logits
from .rotary import freeze_frequencies
from .states import PROBE_BATCH, CacheLayout, State, UnknownStateError, watch_cache
from .tracing import Ports, Size, Trace, fake_run, trace

PAST_PREFIX: Final = "past_key_values."
PRESENT_PREFIX: Final = "present."

_HISTORY: Final = StatePair("past_input_ids", "present_input_ids", grows=1)
_ROLES: Final[Mapping[str, Role]] = {
    "input_ids": "tokens",
    "attention_mask": "mask",
    "position_ids": "positions",
    "encoder_attention_mask": "source_mask",
    "image_features": "features",
}


class DecoderTracer:
    """Traces a model that scores the next token. Subclasses add what it reads beside tokens."""

    ARGUMENT_PREFIX: ClassVar[str] = ""
    """What the model puts before `input_ids` in the names of the decoder's arguments."""

    def __init__(self, model: Any, logits: Logits) -> None:
        self.model, self.logits = model, logits
        self.remarks: list[str] = []
        self.symbols = {BATCH: 3, LENGTH: 5, PAST: 11}
        """An example of each size that may vary."""
        self.layout: CacheLayout | None = None

    def graphs(self) -> Iterator[GraphOp]:
        """The decoder's graph, and then any that it needs."""
        rotary_limit = freeze_frequencies(self.model)
        if rotary_limit is not None:
            self.remarks.append(
                f"sequences are limited to {rotary_limit} tokens: beyond that the model changes "
                "its rotary frequencies, and with them all that it has cached"
            )
        self._watch()
        traced, graph = self._trace_any_length() or self._trace_one_token()
        if BATCH not in traced.conditions.symbols:
            self.remarks.append("the batch is fixed at 1, since the model's code depends on it")
        if longest := traced.conditions.longest_sequence():
            self.remarks.append(f"the trace holds for sequences of up to {longest} tokens")
        states = dataflow.drop_unused_states(graph, self._pairs(), keep=_ROLES.keys())
        for slot in self.layout.tallies if self.layout else ():
            if slot.name in dataflow.inputs_of(graph):
                raise MeshwrightError(f"the model reads {slot.name}, which does not count tokens")
        roles: dict[str, Role] = {n: _ROLES[n] for n in traced.input_names if n in _ROLES}
        graph.roles = roles
        limits = (rotary_limit, longest, dataflow.position_limit(graph))
        graph.generation = Generation(
            "logits",
            states,
            step=None if LENGTH in traced.conditions.symbols else 1,
            max_length=min(filter(None, limits), default=None),
            padding="left" if dataflow.allows_left_padding(graph, states) else None,
        )
        yield graph

    def other_arguments(self, ports: Ports) -> dict[str, Any]:
        """What the model reads beside tokens and its cache."""
        return {}

    def _watch(self) -> None:
        def step(cache: dict[str, Any], past: int) -> Any:
            ports = Ports(recorder, {**self.symbols, BATCH: PROBE_BATCH, LENGTH: 1, PAST: past})
            arguments = self._token_arguments(ports, True) | self.other_arguments(ports)
            return self.model(**arguments, **cache, use_cache=True, return_dict=True)

        try:
            with fake_run(self.model) as recorder:
                self.layout = watch_cache(self.model, step, recorder)
        except UnknownStateError as error:
            self.remarks.append(f"every step reads the whole sequence again, since {error.message}")

    def _trace_any_length(self) -> tuple[Trace, GraphOp] | None:
        """None if the model's code does not allow that."""
        # Recurrent layers loop over the positions, or pad one token to a whole chunk of them.
        states = self.layout.states if self.layout else []
        if any("recurrent_states" in state.slot.path for state in states):
            return None
        with suppress(Exception):  # If the length is not the cause, one token fails as well.
            traced = trace(self.model, self._step, self.symbols, {})
            if traced.conditions.largest(LENGTH) == traced.conditions.largest(PAST):
                graph = traced.graph("main")
                # Some code takes several tokens for a first step, and does not read its states.
                inputs = dataflow.inputs_of(graph)
                if all(inputs[each.input].first_use or each.grows for each in self._pairs()):
                    return traced, graph
        return None

    def _trace_one_token(self) -> tuple[Trace, GraphOp]:
        self.remarks.append("each run takes one token, since the model's code depends on the count")
        others = {name: size for name, size in self.symbols.items() if name != LENGTH}
        traced = trace(self.model, self._step, others, {LENGTH: 1})
        return traced, traced.graph("main")

    def _token_arguments(self, ports: Ports, masked: bool) -> dict[str, torch.Tensor]:
        batch, length, past = (ports.sizes[name] for name in (BATCH, LENGTH, PAST))
        lengths = {"input_ids": length, "attention_mask": past + length, "position_ids": length}
        if not masked:
            del lengths["attention_mask"]
        return {
            self.ARGUMENT_PREFIX + name: ports.add(name, torch.int64, batch, size)
            for name, size in lengths.items()
            if accepts(self.model.forward, self.ARGUMENT_PREFIX + name)
        }

    def _step(self, ports: Ports) -> dict[str, torch.Tensor]:
        if (layout := self.layout) is None:
            return self._step_without_cache(ports)
        attends = any(state.grows is not None for state in layout.states)
        arguments = self._token_arguments(ports, attends) | self.other_arguments(ports)
        past: Any = ports.sizes[PAST]
        for slot in layout.counters:
            is_tensor = isinstance(slot.get(), torch.Tensor)
            slot.put(torch.scalar_tensor(past, dtype=torch.int64) if is_tensor else past)
        # These and the states of a fixed size are written in place, and inputs must not be.
        for slot in layout.tallies:
            slot.put(ports.add(slot.name, torch.int64).clone())
        for state in layout.states:
            state.slot.put(self.state_port(ports, state, state.grows, past).clone())
        logits = self._logits(**arguments, **layout.argument, use_cache=True)
        presents = {PRESENT_PREFIX + each.slot.name: each.slot.get() for each in layout.states}
        return {"logits": logits} | presents

    def _step_without_cache(self, ports: Ports) -> dict[str, torch.Tensor]:
        """The state is then the tokens so far."""
        new = ports.add("input_ids", torch.int64, ports.sizes[BATCH], ports.sizes[LENGTH])
        old = ports.add(_HISTORY.input, torch.int64, ports.sizes[BATCH], ports.sizes[PAST])
        tokens = torch.cat([old, new], 1)
        arguments = {f"{self.ARGUMENT_PREFIX}input_ids": tokens} | self.other_arguments(ports)
        logits = self._logits(**arguments, use_cache=False)
        if self.logits == "all":
            logits = logits[:, ports.sizes[PAST] :]
        return {"logits": logits, _HISTORY.output: tokens}

    def _logits(self, **arguments: Any) -> torch.Tensor:
        if self.logits == "all":
            return self.model(**arguments, return_dict=True).logits
        if accepts(self.model.forward, "logits_to_keep"):
            return self.model(**arguments, logits_to_keep=1, return_dict=True).logits
        return self.model(**arguments, return_dict=True).logits[:, -1:]

    def state_port(self, ports: Ports, state: State, axis: int | None, size: Size) -> torch.Tensor:
        """An input for a part of the cache, which has `size` along `axis`."""
        shape = [size if index == axis else n for index, n in enumerate(state.shape)]
        name = PAST_PREFIX + state.slot.name
        return ports.add(name, state.dtype, ports.sizes[BATCH], *shape[1:])

    def _pairs(self) -> list[StatePair]:
        if self.layout is None:
            return [_HISTORY]
        return [
            StatePair(PAST_PREFIX + each.slot.name, PRESENT_PREFIX + each.slot.name, each.grows)
            for each in self.layout.states
        ]
