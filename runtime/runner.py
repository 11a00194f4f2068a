"""Runs a plan: whole arrays go in and come out, and each rank works on its part."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..base.errors import Diagnostic, MeshwrightError
from ..base.wording import some
from .backend import on_host
from .interface import Interface
from .interleaving import check_length, stated_length
from .on_demand import OnDemand
from .opening import open_ranks
from .plan import Plan
from .session import SessionSettings
from .stages import Routes
from .steps import Values
from .streaming import StreamedRank, Usage


@dataclass
class Held:
    """The inputs that stay on the ranks from run to run, for one batch."""

    parts: dict[int, Values]
    """What each local rank has."""
    names: dict[str, None] = field(default_factory=dict[str, None])
    """What any rank has, in other processes too."""


class Runner:
    """A plan, or a single model, that is ready to run on onnxruntime or on TensorRT.

    All ranks run in this process, unless `mpiexec` started it: then each process runs one rank,
    and all must make the same calls with the same feeds. `use_mpi` overrides that choice.

    `carry` maps outputs to the inputs that they become in the next run, as a KV cache or trained
    weights do. They stay on their ranks: only the first run needs them fed.

    `backend`, `provider`, `threads` and `optimize` are meshwright-run's flags. Without `prepack`,
    weights stay in their mapped files, which is slower and takes less memory.

    `inputs` and `outputs` give each port's `dtype` and whole `shape` by its name. `ranks` has the
    ranks of this process, and `diagnostics` the warnings about how it runs.
    """

    def __init__(
        self,
        plan: str | os.PathLike[str] | Plan,
        *,
        carry: Mapping[str, str] | None = None,
        provider: str = "cpu",
        threads: int = 0,
        optimize: bool | None = None,
        prepack: bool = True,
        use_mpi: bool | None = None,
        backend: str = "onnxruntime",
        on_demand: OnDemand | None = None,
    ) -> None:
        self.plan = plan = plan if isinstance(plan, Plan) else Plan.read(Path(plan))
        settings = SessionSettings(provider, optimize, threads, prepack)
        self.diagnostics: list[Diagnostic] = []
        """Warnings about how it runs."""
        self._transport, ranks = open_ranks(
            plan, settings, backend, use_mpi, self.diagnostics, on_demand
        )
        self.ranks = ranks
        """The ranks that this process runs."""
        self.routes = self._find_routes()
        self.interface = self.routes.interface
        self.inputs, self.outputs = self.interface.inputs, self.interface.outputs
        self._carry = dict(carry or {})
        self._check_carry()
        self._closed = False
        self.reset()
        for rank in self.ranks.values():
            rank.prepare()

    @property
    def memory_usage(self) -> Usage | None:
        """Under a memory schedule, what the local rank that held most has held and moved.

        That is the `peak` bytes, the bytes `moved` in the last run, and the `budget`.
        """
        usages = (rank.usage for rank in self.ranks.values() if isinstance(rank, StreamedRank))
        return max(usages, key=lambda usage: usage.peak, default=None)

    def run(self, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None) -> Values:
        """Run one step, and return `outputs`: by default, all that are not carried."""
        return self.run_many([feeds], outputs)[0]

    def run_many(
        self, batches: Iterable[Mapping[str, Any]], outputs: Sequence[str] | None = None
    ) -> list[Values]:
        """Run a step on each of the feeds. Under MPI, each stage works on another at one time."""
        if outputs is None:
            outputs = [name for name in self.outputs if name not in self._carry]
        if unknown := [name for name in outputs if name not in self.outputs]:
            raise MeshwrightError(
                f"the model has no output {some(unknown)}; it has {some(list(self.outputs))}"
            )
        results = [_only(outputs, self._step(feeds)) for feeds in batches]
        return [self._assemble(each, outputs) for each in results]

    def run_ranks(self, feeds: Mapping[str, Any]) -> dict[int, Values]:
        """Run one step, and return each local rank's own copy or part of all that it returns.

        A process does not wait for the stages after its own.
        """
        return _on_host(self._step(feeds))

    def _step(self, feeds: Mapping[str, Any]) -> dict[int, Values]:
        """As `run_ranks`, with the results left where they are."""
        if self._closed:
            raise MeshwrightError("this runner has been closed")
        whole = self.interface.check(feeds, self._held_shapes(feeds))
        results: dict[int, Values] = {}
        for stage in sorted({self.plan.stage_of[index] for index in self.ranks}):
            results |= self._run_stage(stage, whole)
        self._carry_over(results)
        return results

    def hold(self, feeds: Mapping[str, Any]) -> None:
        """Give each rank its part of some inputs once, for all runs until `reset`."""
        whole = self.interface.check(feeds, partial=True)
        self._held.names |= dict.fromkeys(whole)
        for index, held in self._held.parts.items():
            place = self.ranks[index].file.backend.place
            held |= {name: place(part) for name, part in self._parts(whole, index).items()}

    def state(self) -> Values:
        """The carried and held values as whole arrays, by the input that each will feed."""
        return self._assemble(self._held.parts, list(self._held.names))

    def reset(self) -> None:
        """Forget the carried and held values."""
        self._held = Held({index: {} for index in self.ranks})

    def close(self) -> None:
        """Free the sessions. The runner cannot be used afterwards."""
        self._closed = True
        self.reset()
        for rank in self.ranks.values():
            rank.close()
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find_routes(self) -> Routes:
        plan = self.plan
        ports = {i: Interface.of_rank(plan, i, rank.graph) for i, rank in self.ranks.items()}
        if len(plan.stages) > 1:
            ports = dict(enumerate(self._transport.share(ports)))
        stages = ({i: ports[i] for i in stage if i in ports} for stage in plan.stages)
        return Routes.of(plan, [Interface.agreed(plan, stage) for stage in stages])

    def _run_stage(self, stage: int, whole: Values) -> dict[int, Values]:
        """Tensors that skip a stage pass through it, so that a stage waits for neighbours only."""
        stages, transport = self.plan.stages, self._transport
        local = {rank: place for place, rank in enumerate(stages[stage]) if rank in self.ranks}
        arrived = {
            rank: transport.receive(stages[stage - 1][place], rank) if stage else {}
            for rank, place in local.items()
        }
        executions = {
            rank: self.ranks[rank].execute(
                self._held.parts[rank] | self._parts(whole, rank) | arrived[rank]
            )
            for rank in local
        }
        try:
            results = transport.drive(executions)
        finally:
            for execution in executions.values():
                execution.close()
        for rank, place in local.items() if stage + 1 < len(stages) else ():
            known = arrived[rank] | results[rank]
            sent = {name: on_host(known[name]) for name in self.routes.passed[stage]}
            transport.send(sent, stages[stage + 1][place])
        return results

    def _parts(self, whole: Values, rank: int) -> Values:
        stage, takers = self.plan.stage_of[rank], self.routes.takers
        return {n: self.plan.part(n, v, rank) for n, v in whole.items() if stage in takers[n]}

    def _carry_over(self, results: Mapping[int, Values]) -> None:
        """An output that another stage takes is joined first, for which all stages wait."""
        far = [name for name, target in self._carry.items() if not self.routes.stays(name, target)]
        self._held.names |= dict.fromkeys(self._carry.values())
        for index, values in results.items():
            near = (name for name in self._carry if name in values and name not in far)
            self._held.parts[index] |= {self._carry[name]: values[name] for name in near}
        if far:
            self.hold({self._carry[n]: v for n, v in self._assemble(results, far).items()})

    def _held_shapes(self, feeds: Mapping[str, Any]) -> dict[str, list[int] | None]:
        held = {name: a for part in self._held.parts.values() for name, a in part.items()}
        shapes = {name: list(a.shape) for name, a in held.items() if self.inputs[name].dtype}
        for name in shapes.keys() & self.plan.split.keys():
            shapes[name][self.plan.split[name].axis] = self.plan.split[name].size
        if self.plan.interleaved:
            shapes |= self._interleaved_shapes(feeds, shapes)
        return {name: shapes.get(name) for name in self._held.names}

    def _interleaved_shapes(
        self, feeds: Mapping[str, Any], held: Mapping[str, list[int]]
    ) -> dict[str, list[int]]:
        """The whole shapes of held caches. The ranks take their lengths from other inputs."""
        fed = self.interface.check(feeds, partial=True)
        shapes = {**held, **{n: a.shape for n, a in fed.items() if self.inputs[n].dtype}}
        whole: dict[str, list[int]] = {}
        for name, turns in self.plan.interleaved.items():
            if name not in shapes or (length := stated_length(turns, shapes)) is None:
                continue
            if name in fed:
                check_length(name, turns, length, shapes[name][turns.axis], length)
                continue
            for rank, parts in self._held.parts.items():
                if name in parts:
                    own = len(turns.positions(rank, length))
                    check_length(name, turns, length, parts[name].shape[turns.axis], own)
            whole[name] = list(held[name])
            whole[name][turns.axis] = length
        return whole

    def _assemble(
        self, results: Mapping[int, Values], names: Sequence[str], stage: int | None = None
    ) -> Values:
        """Whole arrays for every process, or for those of one stage."""
        plan, local = self.plan, _on_host(_only(names, results))
        group = range(len(plan.ranks)) if stage is None else plan.stages[stage]
        everywhere = stage is not None or len(plan.stages) == 1
        copied = set[str]() if everywhere else set(names)
        # Of a tensor that all ranks of a stage have whole, only the first sends its copy.
        firsts = {ranks[0] for ranks in plan.stages}
        offered = {
            rank: {
                name: value
                for name, value in values.items()
                if name in plan.divided or (name in copied and rank in firsts)
            }
            for rank, values in local.items()
        }
        if copied or not plan.divided.isdisjoint(names):
            for rank, values in zip(group, self._transport.share(offered, group), strict=True):
                local[rank] = values | local.get(rank, {})
        return {
            name: plan.join(name, {rank: v[name] for rank, v in local.items() if name in v})
            for name in names
        }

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
            elif self.routes.stays(name, target) and not self.plan.divides_alike(name, target):
                fault = "the plan divides them differently"
            else:
                continue
            raise MeshwrightError(f"cannot carry {name} to {target}: {fault}")


def _only(names: Sequence[str], results: Mapping[int, Values]) -> dict[int, Values]:
    return {rank: {n: v[n] for n in names if n in v} for rank, v in results.items()}


def _on_host(results: Mapping[int, Values]) -> dict[int, Values]:
    return {rank: {n: on_host(value) for n, value in v.items()} for rank, v in results.items()}
