"""The graph that runs once before the decoder: on the prompt, on audio or on images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ...base.dtypes import Array, DType
from ...base.errors import Diagnostic, MeshwrightError
from ...base.plan import Role
from ...base.port_names import ENCODED, encoder_roles
from ...base.wording import some
from ..model import read_rank
from ..plan import Plan
from ..runner import Runner
from ..steps import Values
from .budget import check_budget
from .feeds import check_roles, feeds_by_role, input_with


class Encoded(NamedTuple):
    outputs: Values
    mask: Array | None
    warnings: list[Diagnostic]


class Encoder:
    """It is opened on first use, since a prompt without images needs no vision graph."""

    def __init__(self, plan: Plan, options: Mapping[str, Any], *, is_export: bool = False) -> None:
        self._plan, self._options, self._is_export = plan, dict(options), is_export
        if len(self._plan.ranks) == 1:
            self._options["use_mpi"] = False  # Every process runs the whole of it.
        self._runner: Runner | None = None

    @classmethod
    def of(cls, decoder: Plan, export: Path | None, options: Mapping[str, Any]) -> Self | None:
        """The encoder that a plan links to, or else an exported one, which has no such link."""
        name = decoder.generation.encoder if decoder.generation else None
        if name is not None and export is not None:
            raise decoder.error("it has an encoder of its own, so it takes no other")
        if name is not None:
            if name not in decoder.graphs:
                raise decoder.error(f'"graphs" has no plan for the encoder, "{name}"')
            return cls(decoder.linked(name), options)
        if export is None:
            return None
        plan = Plan.read(export)
        graph = read_rank(plan, 0).graph
        stored = {tensor.name for tensor in graph.initializer}
        inputs = plan.inputs or [port.name for port in graph.input if port.name not in stored]
        return cls(
            replace(plan, roles=plan.roles or encoder_roles(inputs)), options, is_export=True
        )

    @property
    def takes_tokens(self) -> bool:
        return "tokens" in self._plan.roles.values()

    def run(self, prompts: Sequence[Sequence[int]], filler: int, data: Values) -> Encoded:
        """Encode `data`, and the `prompts` if it takes tokens."""
        roles = self._plan.roles
        if missing := [name for name, role in roles.items() if role == "data" and name not in data]:
            raise MeshwrightError(f"the encoder needs {some(missing)}; give that with --inputs")
        runner = self._runner = self._runner or Runner(self._plan, **self._options)
        check_roles(runner, roles)
        feeds = {name: _in_type_of(runner, name, value) for name, value in data.items()}
        if self.takes_tokens:
            if "mask" not in roles.values() and len({*map(len, prompts)}) > 1:
                raise self._plan.error("it takes no mask, so the prompts must have one length")
            feeds |= feeds_by_role(runner, roles, _padded_on_the_right(prompts, filler))
        outputs = _run_batch(runner, feeds)
        if self._is_export:
            outputs = {ENCODED: next(iter(outputs.values()))}
        warnings = check_budget(runner, {name: np.shape(value) for name, value in feeds.items()})
        if self._plan.memory is not None:
            self.close()  # Its resident weights would count against the decoder's budget.
        return Encoded(outputs, feeds.get(input_with("mask", roles) or ""), warnings)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = None


def _in_type_of(runner: Runner, name: str, value: Any) -> Any:
    """Processors give sound and pixels in f32, whatever the model's type."""
    dtype = port.dtype if (port := runner.inputs.get(name)) else None
    if (
        dtype is not None
        and dtype.is_float
        and np.asarray(value).dtype in (DType.F32.numpy, DType.F64.numpy)
    ):
        return np.asarray(value).astype(dtype.numpy)
    return value


def _run_batch(runner: Runner, feeds: Values) -> Values:
    """An encoder that was traced for one image at a time is run on each in turn."""
    ports = (runner.inputs.get(name) for name in feeds)
    batches = {np.shape(value)[:1] for value in feeds.values()}
    takes_one = all(port and port.shape and port.shape[0] == 1 for port in ports)
    if not takes_one or len(batches) != 1 or batches & {(), (0,)}:
        return runner.run(feeds)
    rows = range(batches.pop()[0])
    results = [runner.run({name: value[i : i + 1] for name, value in feeds.items()}) for i in rows]
    return {name: np.concatenate([each[name] for each in results]) for name in results[0]}


def _padded_on_the_right(prompts: Sequence[Sequence[int]], filler: int) -> dict[Role, Array]:
    lengths = np.array([len(prompt) for prompt in prompts])
    positions = np.tile(np.arange(max(map(len, prompts))), (len(prompts), 1))
    mask, tokens = positions < lengths[:, None], np.full(positions.shape, filler)
    tokens[mask] = np.concatenate(prompts)
    return {"tokens": tokens, "mask": mask, "positions": positions}
