"""Runs a plan: whole arrays go in and come out, and each rank works on its part."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from ..base.errors import MeshwrightError
from ..base.wording import counted, some
from . import mpi
from .collectives import InProcess, Transport
from .interface import Interface
from .plan import Plan
from .rank import Rank
from .session import SessionSettings, find_provider
from .steps import Values
from .streaming import StreamedRank, Usage


class Runner:
    """A plan, or a single model, that is ready to run on onnxruntime.

    All ranks run in this process, unless `mpiexec` started it: then each process runs one rank,
    and all must make the same calls with the same feeds. `use_mpi` overrides that choice.

    `carry` maps outputs to the inputs that they become in the next run, as a KV cache or trained
    weights do. They stay on their ranks: only the first run needs them fed.
    """

    def __init__(
        self,
        plan: str | os.PathLike[str] | Plan,
        *,
        carry: Mapping[str, str] | None = None,
        provider: str = "cpu",
        threads: int = 0,
        optimize: bool = False,
        prepack: bool = True,
        use_mpi: bool | None = None,
    ) -> None:
        self.plan = plan = plan if isinstance(plan, Plan) else Plan.read(Path(plan))
        self._transport = _transport(
            plan, mpi.launched(len(plan.ranks)) if use_mpi is None else use_mpi
        )
        settings = SessionSettings(find_provider(provider), optimize, threads, prepack)
        self.ranks = {index: _open_rank(plan, index, settings) for index in self._transport.local}
        """The ranks that this process runs."""
        self.interface = Interface.of(plan, {i: rank.graph for i, rank in self.ranks.items()})
        self.inputs, self.outputs = self.interface.inputs, self.interface.outputs
        self._carry = dict(carry or {})
        self._check_carry()
        self._closed = False
        self._held: dict[int, Values] = {index: {} for index in self.ranks}
        for rank in self.ranks.values():
            rank.prepare()

    @property
    def memory_usage(self) -> Usage | None:
        """Under a memory schedule, what the local rank that held most has held and moved."""
        usages = (rank.usage for rank in self.ranks.values() if isinstance(rank, StreamedRank))
        return max(usages, key=lambda usage: usage.peak, default=None)

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> Values:
        """Run one step, and return `outputs`: by default, all that are not carried."""
        if outputs is None:
            outputs = [name for name in self.outputs if name not in self._carry]
        if unknown := [name for name in outputs if name not in self.outputs]:
            raise MeshwrightError(
                f"the model has no output {some(unknown)}; it has {some(list(self.outputs))}"
            )
        return self._assemble(self.run_ranks(feeds), outputs)

    def run_ranks(self, feeds: Mapping[str, Any]) -> dict[int, Values]:
        """Run one step, and return each local rank's own copy or part of every output."""
        if self._closed:
            raise MeshwrightError("this runner has been closed")
        whole = self.interface.check(feeds, self._held_shapes())
        executions = {
            index: rank.execute(
                self._held[index] | {n: self.plan.part(n, v, index) for n, v in whole.items()}
            )
            for index, rank in self.ranks.items()
        }
        try:
            results = self._transport.drive(executions)
        finally:
            for execution in executions.values():
                execution.close()
        for index, values in results.items():
            self._held[index] |= {target: values[name] for name, target in self._carry.items()}
        return results

    def hold(self, feeds: Mapping[str, Any]) -> None:
        """Give each rank its part of some inputs once, for all runs until `reset`."""
        for name, whole in self.interface.check(feeds, partial=True).items():
            for index, held in self._held.items():
                held[name] = self.plan.part(name, whole, index)

    def state(self) -> Values:
        """The carried and held values as whole arrays, by the input that each will feed."""
        return self._assemble(self._held, list(next(iter(self._held.values()))))

    def reset(self) -> None:
        """Forget the carried and held values."""
        self._held = {index: {} for index in self.ranks}

    def close(self) -> None:
        """Free the sessions. The runner cannot be used afterwards."""
        self._closed = True
        self.reset()
        for rank in self.ranks.values():
            rank.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _held_shapes(self) -> dict[str, list[int]]:
        held = next(iter(self._held.values()))
        shapes = {name: list(a.shape) for name, a in held.items() if self.inputs[name].dtype}
        for name in shapes.keys() & self.plan.split.keys():
            shapes[name][self.plan.split[name].axis] = self.plan.split[name].size
        return shapes

    def _assemble(self, results: Mapping[int, Values], names: Sequence[str]) -> Values:
        local = next(iter(results.values()))
        divided = [name for name in names if name in self.plan.split]
        parts = self._transport.share({i: {n: v[n] for n in divided} for i, v in results.items()})
        joined = {name: self.plan.join(name, [part[name] for part in parts]) for name in divided}
        return {name: local[name] for name in names} | joined

    def _check_carry(self) -> None:
        for name, target in self._carry.items():
            if name not in self.outputs:
                fault = f"the outputs are {some(list(self.outputs))}"
            elif target not in self.inputs:
                fault = f"the inputs are {some(list(self.inputs))}"
            elif list(self._carry.values()).count(target) > 1:
                fault = "another output is carried to it too"
            elif self.outputs[name].dtype != self.inputs[target].dtype:
                fault = "their element types differ"
            elif not self.plan.divides_alike(name, target):
                fault = "the plan divides them differently"
            else:
                continue
            raise MeshwrightError(f"cannot carry {name} to {target}: {fault}")


def _open_rank(plan: Plan, index: int, settings: SessionSettings) -> Rank:
    if plan.memory is not None:
        return StreamedRank(plan, plan.memory, index, settings)
    return Rank(plan, index, settings)


def _transport(plan: Plan, use_mpi: bool) -> Transport:
    ranks = len(plan.ranks)
    if not use_mpi:
        return InProcess(range(ranks))
    transport = mpi.OverMpi()
    if transport.ranks != ranks:
        raise plan.error(
            f"the plan has {counted(ranks, 'rank')}, but MPI started "
            f"{counted(transport.ranks, 'process')}; use mpiexec -n {ranks}"
        )
    return transport
