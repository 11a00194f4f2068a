"""A runner for one step of a decoder, which keeps the states on their ranks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, Final, TypeVar, cast

import numpy as np

from ...base.dtypes import Array
from ...base.errors import Diagnostic
from ...base.load import DEFAULT_CHUNK, chunk_for_scores, chunk_for_stages
from ...base.plan import Role, StatePair
from ...base.port_names import DecoderPorts, recognise_decoder
from ...base.wording import some
from ..interface import Port, Span, round_up
from ..model import all_nodes
from ..plan import Plan
from ..runner import Held, Runner
from ..steps import Values
from .budget import check_budget, planned_sizes
from .feeds import check_roles, feeds_by_role, input_with

T = TypeVar("T")

_LEAST_ROOM: Final = 1024
_LEAST_CHUNK: Final = 128


class Decoder(Runner):
    """It is run as the plan says, or else as its ports' names suggest."""

    def __init__(self, plan: Plan, **options: Any) -> None:
        super().__init__(plan, **options)
        try:
            self.roles, self.generation = self._describe()
            self._carry = {state.output: state.input for state in self.generation.states}
            self._check_carry()
            self._check_description()
        except BaseException:
            self.close()
            raise
        self._tokens = self.inputs[input_with("tokens", self.roles) or ""]
        nodes = (node for rank in self.ranks.values() for node in all_nodes(rank.graph))
        found = any(node.op_type == "GroupQueryAttention" for node in nodes)
        self._has_group_query_attention = any(self.of_all(found)) if plan.stages[1:] else found
        growing = {s.output: s.input for s in self.generation.states if s.grows == 2}
        for rank in self.ranks.values():
            rank.keep_in_place(growing)

    def _step(self, feeds: Mapping[str, Any]) -> dict[int, Values]:
        for rank in self.ranks.values():
            rank.caches.coming = (0, *np.shape(feeds.get(self._tokens.name, ())))[-1]
        return super()._step(feeds)

    def _advance(self, arrays: Mapping[Role, Array]) -> dict[int, Values]:
        if self.is_merged:
            is_later = arrays["mask"].shape[1] > arrays["tokens"].shape[1]
            arrays = {**arrays, "cached": np.array([is_later])}
            states = self.generation.states
            self._carry = {s.output: s.input for s in states if not (s.once and is_later)}
        return self._step(feeds_by_role(self, self.roles, arrays))

    def _describe(self) -> DecoderPorts:
        if self.plan.generation is not None:
            return DecoderPorts(dict(self.plan.roles), self.plan.generation)
        if self.plan.roles:
            raise self.plan.error("this model is no decoder, so it cannot generate; use --inputs")
        inputs = {name: port.shape for name, port in self.inputs.items() if not port.optional}
        outputs = {name: port.shape for name, port in self.outputs.items()}
        if (ports := recognise_decoder(inputs, outputs)) is None:
            raise self.plan.error(
                f"cannot tell how to generate with the inputs {some(list(inputs))}; a decoder "
                "takes input_ids, and perhaps attention_mask, position_ids and a cache such as "
                "past_key_values.0.key, and returns logits and present.0.key"
            )
        return ports

    def _check_description(self) -> None:
        check_roles(self, self.roles)
        generation = self.generation
        if input_with("tokens", self.roles) is None:
            raise self.plan.error('"roles" gives the tokens to no input')
        if generation.logits not in self.outputs:
            raise self.plan.error(f'"generation" names {generation.logits}, which is no output')
        if generation.step is not None and (generation.step > 1 or not generation.states):
            raise self.plan.error(
                f"the model's length is fixed at {generation.step}, so it cannot take a token "
                "at a time; export it with a dynamic length"
            )

    @property
    def vocabulary_size(self) -> int | None:
        shape = self.outputs[self.generation.logits].shape
        return shape[-1] if shape and isinstance(shape[-1], int) else None

    @property
    def fixed_batch(self) -> int | None:
        shape = self._tokens.shape
        return shape[0] if shape and isinstance(shape[0], int) else None

    @property
    def is_merged(self) -> bool:
        """Whether it has one branch for a whole prompt, and another for each later token."""
        return "cached" in self.roles.values()

    @property
    def takes_padding(self) -> bool:
        """Whether the mask can hide earlier tokens, which it cannot within a recurrent state."""
        states = self.generation.states
        return (
            self.generation.padding == "left"
            and "mask" in self.roles.values()
            and bool(states)
            and all(state.grows is not None for state in states)
        )

    def reads_once(self, rows: int) -> bool:
        """Whether only the first run of a batch of `rows` may take more than one token.

        onnxruntime's GroupQueryAttention appends several tokens to the cache of one row only.
        """
        return self.is_merged or (rows > 1 and self._has_group_query_attention)

    def chunk_size(self, asked: int | None, rows: int) -> int:
        """The most tokens of a row in one run."""
        if self.generation.step is not None:
            return self.generation.step
        if self.reads_once(rows):
            return sys.maxsize
        length = self._tokens.shape[-1] if self._tokens.shape else None
        return asked or planned_sizes(self).get(str(length)) or DEFAULT_CHUNK

    def micro_batches(self, rows: int, fixed: Values, asked: int | None) -> int:
        """Into how many batches `rows` are divided: by default, one for each stage at work."""
        batch = self._tokens.shape[:1] if self._tokens.shape else None
        if self.fixed_batch is not None or any(
            (self.inputs[name].shape or ())[:1] != batch or len(value) != rows
            for name, value in fixed.items()
        ):
            return 1
        return min(asked or self._stages_at_once, rows)

    def smaller_chunk(self, chunk: int, longest: int, rows: int) -> int:
        """A chunk that suits this request better, where the caller has asked for none."""
        if self.generation.step is not None or self.reads_once(rows):
            return chunk
        if self.plan.interleaved:
            ranks = min(turns.step for turns in self.plan.interleaved.values())
            chunk = chunk_for_scores(chunk, -(-longest // ranks), rows)
        return chunk if self._stages_at_once == 1 else chunk_for_stages(chunk, longest, rows)

    @property
    def _stages_at_once(self) -> int:
        return len(self.plan.stages) if len(self.ranks) < len(self.plan.ranks) else 1

    def check_sizes(self, batch: int, chunk: int, total: int, fixed: Values) -> list[Diagnostic]:
        """Compare with the memory budget a request that feeds `total` tokens in each row."""
        new = (batch, chunk if self.generation.states else total)
        by_role = {"tokens": new, "positions": new, "mask": (batch, total)}
        shapes = {name: by_role[role] for name, role in self.roles.items() if role in by_role}
        states = {
            s.input: self._state_shape(s, batch, total - 1, fixed) for s in self.generation.states
        }
        return check_budget(self, shapes | states | {n: np.shape(v) for n, v in fixed.items()})

    def expect(self, batch: int, chunk: int, total: int) -> None:
        """Tell the ranks the sizes of a request, rounded up so that later ones fit too."""
        rows, room = Span(1, batch, round_up(batch)), round_up(max(total, _LEAST_ROOM))
        past = Span(0, room // 2, room)
        new = Span(1, 1, round_up(max(chunk, _LEAST_CHUNK)))
        if not any(state.grows is not None for state in self.generation.states):
            past, new = Span(0, 0, 0), new if self.generation.states else Span(1, room // 2, room)
        if (step := self.generation.step) is not None:
            new = Span(step, step, step)
        seen = Span(*map(sum, zip(past, new, strict=True)))
        by_role = {"tokens": (rows, new), "positions": (rows, new), "mask": (rows, seen)}
        axes = {n: dict(enumerate(by_role[r])) for n, r in self.roles.items() if r in by_role}
        axes |= {
            s.input: {0: rows} | ({s.grows: past} if s.grows else {})
            for s in self.generation.states
        }
        spans = {
            dim: axes[name][axis]
            for name in axes
            for axis, dim in enumerate(self.inputs[name].shape or ())
            if isinstance(dim, str) and axis in axes[name]
        }
        for index, rank in self.ranks.items():
            own = dict(spans)
            for port in map(Port.of, rank.graph.input):
                if (turns := self.plan.interleaved.get(port.name)) and port.shape:
                    part = Span(*(len(turns.positions(index, length)) for length in past))
                    own[str(port.shape[turns.axis])] = part
            rank.expect(own)

    def start(self, batch: int, fixed: Values) -> Held:
        """Begin new sequences, with `fixed` for the inputs that are the same at every step."""
        self.reset()
        states = {
            state.input: np.zeros(self._state_shape(state, batch, 0, fixed), dtype.numpy)
            for state in self.generation.states
            if (dtype := self.inputs[state.input].dtype) is not None
        }
        self.hold(states | fixed)
        return self._held

    def read(self, states: Held, arrays: Mapping[Role, Array]) -> None:
        """Run once, only to advance the states."""
        self._held = states
        self._advance(arrays)

    def scores(self, states: Held, arrays: Mapping[Role, Array]) -> Array | None:
        """As `logits`, with each row's scores for its next token only, in f32."""
        logits = self.logits(states, arrays)
        return None if logits is None else logits[:, -1].astype(np.float32)

    def logits(self, states: Held, arrays: Mapping[Role, Array]) -> Array | None:
        """Run once, and return the scores after each token, or after the last.

        Only the processes of the stage that computes them get them, so that the others need not
        wait.
        """
        self._held, name = states, self.generation.logits
        results, stage = self._advance(arrays), self._last_stage
        if not (own := {i: results[i] for i in self.plan.stages[stage] if i in results}):
            return None
        logits = self._assemble(own, [name], stage)[name]
        if logits.ndim != 3:
            raise self.plan.error(f"{name} must have the shape [batch, length, vocabulary]")
        return logits

    def announce(self, choice: T) -> Callable[[], T]:
        """Send all processes the small `choice` of the first rank with scores. The result waits.

        Processes that went on with their own could drift apart unnoticed.
        """
        return self._transport.post(choice, self.plan.stages[self._last_stage][0])

    def of_all(self, value: T) -> list[T]:
        """The `value` of each rank's process."""
        return self._transport.share(dict.fromkeys(self.ranks, value))

    def of_scoring_stage(self, value: T) -> T:
        """The `value` of the first rank with scores, of any size."""
        first = self.plan.stages[self._last_stage][0]
        return cast("T", self.of_all(value if first in self.ranks else None)[first])

    @property
    def _last_stage(self) -> int:
        return self.routes.giver[self.generation.logits]

    def _state_shape(self, state: StatePair, batch: int, past: int, fixed: Values) -> list[int]:
        port = self.inputs[state.input]
        given = {0: batch, state.grows: past}
        dims = [given.get(axis, dim) for axis, dim in enumerate(port.shape or [None, None])]
        if state.once:  # The first run does not read it, but its sizes must fit the other inputs.
            shapes = ((self.inputs[name].shape or (), np.shape(x)) for name, x in fixed.items())
            named = {dim: n for pair in shapes for dim, n in zip(*pair, strict=False)}
            dims = [dim if isinstance(dim, int) else named.get(dim, 1) for dim in dims]
        sizes = [dim for dim in dims if isinstance(dim, int)]
        if len(sizes) != len(dims):
            raise self.plan.error(f"cannot tell the first shape of the state {port}")
        return sizes
