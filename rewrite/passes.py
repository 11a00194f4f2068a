"""What passes are, and what they share while a pipeline runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..base.errors import Diagnostic, Place
from ..base.load import Load
from ..base.machine import Machine
from ..base.registry import registry
from ..ir.graph import GraphOp, graphs, sharded_axes
from ..ir.op import Op
from .host import Host
from .rules import RuleLog

T = TypeVar("T")


@dataclass
class Session(Context):
    """The settings of one run, and what its passes have to say."""

    ranks: int | None = None
    """The size of a sharding pass's mesh axis, unless the pass has its own."""
    diagnostics: list[Diagnostic] = field(default_factory=list[Diagnostic])
    summaries: list[str] = field(default_factory=list[str])
    """What the passes did, as text for standard error."""
    results: list[object] = field(default_factory=list[object])
    """The same as data, for reports and later passes. A pass has a class for what it adds."""
    rules: RuleLog = field(default_factory=RuleLog)
    """Which rules are disabled or explained, and how often each has fired."""
    emitted_hints: list[str] | None = None
    """If it is a list, each sharding pass adds what it chose, as Polygraphy's hints."""
    sizes: dict[str, int] = field(default_factory=dict[str, int])
    """The sizes that sample inputs give to the symbols."""
    machine: Machine | None = None
    load: Load | None = None
    """What to estimate for."""
    pipeline: Sequence[ModulePass] = ()
    """All the passes of the run."""
    is_reference: bool = False
    """Whether the model is being lowered for others to be compared with."""
    on_stage: Callable[[str, GraphOp], None] | None = None
    """Called after each stage of a pass that has several, with the stage's name."""
    progress: Callable[[int, int], None] | None = None
    """Is told by a slow pass how many bytes of weights it has done, and their total."""
    host: Host | None = None

    def run_stage(self, stage: Pass, graph: GraphOp) -> None:
        """Run a pass as one stage of another."""
        stage.run(graph, self)
        self.end_stage(stage.name, graph)

    def end_stage(self, name: str, graph: GraphOp) -> None:
        if self.on_stage is not None:
            self.on_stage(name, graph)

    def results_of(self, cls: type[T]) -> list[T]:
        return [result for result in self.results if isinstance(result, cls)]

    def settings(self) -> Session:
        """A new session with the same settings, for running a pass again."""
        rules, machine = RuleLog(self.rules.disabled, counter=self.rules.counter), self.machine
        return Session(
            ranks=self.ranks, sizes=self.sizes, rules=rules, machine=machine, load=self.load
        )

    def remark(self, op: Op | None, message: str) -> None:
        self.diagnostics.append(Diagnostic("remark", message, op.place if op else Place()))

    def warn(self, op: Op | None, message: str) -> None:
        self.diagnostics.append(Diagnostic("warning", message, op.place if op else Place()))


@dataclass(frozen=True)
class Pass(ModulePass):
    """A pass over each graph. Its fields are its options, and its docstring its manual."""

    lossy: ClassVar[bool] = False
    """Whether the pass is meant to change results, which verification then allows for."""
    runs_last: ClassVar[bool] = False
    """Whether a pipeline holds the pass back until the others have run."""
    makes_stages: ClassVar[bool] = False
    """Whether the pass cuts a model into stages, which waits for all passes but the last ones."""
    divides: ClassVar[bool] = False
    """Whether the pass shards a model, which waits for the passes that want it undivided."""
    is_local: ClassVar[bool] = False
    """Whether the pass only makes small rewrites, which a memory schedule survives."""
    lowers: ClassVar[bool] = False
    """Whether the pass is a step of lowering, which follows a memory schedule and is not moved."""
    reads_shardings: ClassVar[bool] = False
    """Whether the pass knows types with a sharding. Others would take global shapes for local."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        session = ctx if isinstance(ctx, Session) else Session()
        for graph in graphs(op):
            self.run_if_able(graph, session)

    def run_if_able(self, graph: GraphOp, session: Session) -> None:
        if graph.memory is not None and not (self.is_local or self.lowers):
            raise graph.error(
                f"{self.name} cannot change a graph that has a memory schedule; "
                "start from the model without one, and end with stream-memory"
            )
        if graph.stage is not None and self.needs_whole_model:
            raise graph.error(f"{self.name} needs the whole model; run it before pp-shard")
        if self.lowers or self.reads_shardings or not sharded_axes(graph):
            self.run(graph, session)
        else:
            advice = "finish the sharding first"
            session.warn(None, f"{self.name} did nothing: the model is half divided; {advice}")

    @property
    def wants_undivided(self) -> bool:
        """Whether the pass measures the model, so that even rounding after sharding would show."""
        return False

    @property
    def needs_whole_model(self) -> bool:
        """Whether the stages of a pipeline must be joined for this pass."""
        return not (self.is_local or self.lowers or self.runs_last or self.makes_stages)

    def run(self, graph: GraphOp, session: Session) -> None:
        raise NotImplementedError


def find_pass(name: str) -> type[Pass]:
    found: object = registry().passes[name]
    if not (isinstance(found, type) and issubclass(found, Pass)):
        raise registry().passes.error(name, "is not a subclass of Pass")
    return found
