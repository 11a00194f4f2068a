"""What `--machine` and `--load` add to a compilation."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from ..base.errors import UsageError
from ..base.load import Load
from ..base.machine import Machine
from ..ir.graph import graphs, sharded_axes
from ..rewrite.passes import Session


def read_setting(machine: str | None, load: str | None) -> tuple[Machine | None, Load | None]:
    """From the values of the two flags."""
    if machine is None:
        if load is not None:
            raise UsageError("--load has no effect without --machine")
        return None, None
    from ..base.machine.reading import read_machine

    return read_machine(machine), None if load is None else Load.parse(load)


def add_estimate(module: ModuleOp, session: Session) -> None:
    """After the passes: price the model, say what came out, and note it for the plan."""
    if session.machine is None or not (every := graphs(module)):
        return
    if any(map(sharded_axes, every)):
        session.warn(None, "there is no estimate: the model is half divided")
        return
    from ..passes.estimate import estimate_module
    from ..passes.estimate.points import default_load
    from ..passes.estimate.serving import Forecast
    from ..passes.estimate.wording import for_plan, summary, warnings

    machine, load = session.machine, session.load or default_load(every[0].generation)
    # `auto-shard` leaves the estimate for one replica of its choice, on the devices that it chose.
    found = next(reversed(session.results_of(Forecast)), None)
    if found is not None:
        machine, load = found.machine, found.load
    if found is None or session.pipeline[-1].name != "auto-shard":
        found = estimate_module(module, machine, load, session.sizes)
    every[0].estimate = for_plan(found)
    session.results.append(found)
    session.summaries.append(summary(found))
    for warning in warnings(found, every[0].generation):
        session.warn(None, warning)
