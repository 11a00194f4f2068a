"""Steps a plan that has variables, and reads them back whole."""

from __future__ import annotations

import math
import os
from typing import Any, Final

import ml_dtypes
import numpy as np
from msgspec import convert

from ..base.dtypes import Array
from ..base.errors import MeshwrightError
from ..base.groups import Groups
from ..base.plan import StateEntry
from ..base.typed_json import typed
from .plan import Plan
from .runner import Runner
from .steps import Values
from .streaming import StreamedRank

LR_SCALE: Final = "lr_scale"


class Trainer(Runner):
    """A training step that is ready to run. It takes a `Runner`'s options.

    Under `mpiexec` each process runs one replica, and all must make the same calls.
    """

    def __init__(self, plan: str | os.PathLike[str] | Plan, **options: Any) -> None:
        super().__init__(plan, **options)
        self._replicas = {i: r for i, r in self.ranks.items() if isinstance(r, StreamedRank)}
        memory = self.plan.memory
        if memory is None or not memory.state:
            self.close()
            raise self.plan.error("it updates no variables, so it cannot train; use a Runner")
        self.accumulation, self._variables = memory.accumulation or 1, memory.state
        self._is_within_step = False

    def step(self, /, *arrays: Any, **named: Any) -> Values:
        """One update on a whole batch, given in the order of the inputs or by name.

        The first axis is cut into the micro-batches. Each output is its mean over those that gave
        it. `lr_scale` multiplies the learning rates in this step.
        """
        if self._is_within_step:
            raise MeshwrightError(
                "an earlier step failed with some of its gradients accumulated; weights() and "
                "state() still work, but training needs a new Trainer"
            )
        in_order = dict(zip(self.inputs, arrays, strict=False))
        if len(in_order) < len(arrays) or in_order.keys() & named.keys():
            raise MeshwrightError(f"give each of {', '.join(self.inputs)} once")
        feeds = in_order | named
        if LR_SCALE in self.inputs:
            feeds[LR_SCALE] = np.float32(feeds.get(LR_SCALE, 1))
        parts = {name: self._micro_batches(name, _as_array(x)) for name, x in feeds.items()}
        batches = [
            {name: part[i] for name, part in parts.items()} for i in range(self.accumulation)
        ]
        self.interface.check(batches[0])
        self._is_within_step = self.accumulation > 1
        results = [self.run(batch) for batch in batches]
        self._is_within_step = False
        given = {name: [r[name] for r in results if r[name] is not None] for name in self.outputs}
        return {name: _mean(values) for name, values in given.items() if values}

    def _micro_batches(self, name: str, whole: Array) -> list[Array]:
        if not whole.ndim:
            return [whole] * self.accumulation
        shape = self.inputs[name].shape if name in self.inputs else None
        if shape and isinstance(shape[0], int) and len(whole) != shape[0] * self.accumulation:
            rows = shape[0] * self.accumulation
            raise MeshwrightError(f"{name} has {len(whole)} rows, but a step takes {rows}")
        if len(whole) % self.accumulation:
            raise MeshwrightError(
                f"{name} has {len(whole)} rows, which is not a multiple of the "
                f"{self.accumulation} micro-batches"
            )
        return np.split(whole, self.accumulation)

    def weights(self) -> Values:
        """The trained weights and updated buffers, whole, by module path."""
        return self._download([n for n, each in self._variables.items() if each.role == "weight"])

    def state(self) -> Values:
        """Every variable, whole: weights, optimizer state and accumulators."""
        return self._download(list(self._variables))

    def state_bytes(self) -> dict[int, dict[str, int]]:
        """For each replica in this process, the bytes of the variables that it keeps, by role."""
        totals: dict[int, dict[str, int]] = {index: {} for index in self._replicas}
        for index, replica in self._replicas.items():
            for name, variable in self._variables.items():
                role = variable.role or "weight"
                totals[index][role] = totals[index].get(role, 0) + replica.variable(name).nbytes
        return totals

    def _download(self, names: list[str]) -> Values:
        """Where replicas differ, as in running statistics, the first one's value is taken."""
        part: dict[str, Any] = {"mesh": self.plan.document.get("mesh") or {}}
        mesh = typed(part, dict[str, dict[str, int]], self.plan.path)["mesh"]
        if sum(size > 1 for size in mesh.values()) > 1:
            raise self.plan.error("variables cannot be joined over a mesh of several axes")
        self._transport.drive({index: rank.download() for index, rank in self._replicas.items()})
        wholes: Values = {}
        for name in names:
            local = {index: {name: rank.variable(name)} for index, rank in self._replicas.items()}
            copies = [values[name] for values in self._transport.share(local)]
            wholes[name] = self._join(name, copies, self._variables[name])
        return wholes

    def _join(self, name: str, copies: list[Array], variable: StateEntry) -> Array:
        if variable.sharded is None:
            return copies[0]
        try:
            members = Groups.parse(variable.sharded, len(copies)).members(0)
            flat = np.concatenate([copies[member] for member in members])
            shape = convert(variable.shape, list[int])
            return flat[: math.prod(shape)].reshape(shape)
        except (TypeError, ValueError):
            raise self.plan.error(f'the "shape" of {name} does not fit its shards') from None


def _as_array(value: Any) -> Array:
    if not hasattr(value, "detach"):
        return np.asarray(value)
    value = value.detach().cpu()
    if str(value.dtype) == "torch.bfloat16":  # torch does not know numpy's extension type.
        return value.float().numpy().astype(ml_dtypes.bfloat16)
    return value.numpy()


def _mean(values: list[Array]) -> Array:
    return values[0] if len(values) == 1 else np.asarray(np.mean(values, axis=0))
