"""Takes the statistics of each site by running the float model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence, Set

import numpy as np

from ...base.dtypes import Array
from ...base.errors import MeshwrightError
from ...base.weights import Dense
from ...base.weights.views import Take
from ...ir.graph import GraphOp, Mesh
from ...ir.per_rank import first_per_rank, for_rank
from ...rewrite.passes import Session
from .layers import Results, Wanted, run_in_pieces
from .observers import Extra, Observer, Statistics
from .samples import Data, Feeder
from .sites import Input, Site, observed_value


def measure(
    graph: GraphOp, sites: Sequence[Site], data: Data, extras: Set[Extra], session: Session
) -> Iterator[tuple[Site, Statistics]]:
    """Each site as soon as it is complete. The graph may be edited meanwhile."""
    if (host := session.host) is None:
        raise MeshwrightError("calibration runs the model, so it needs meshwright.api")
    places = {
        f"calibration/{number}": place
        for number, place in enumerate((s, i) for s in sites for i in range(len(s.inputs)))
    }
    routings = {site: site.routing for site in sites if "products" in extras}
    wanted = {
        name: Wanted(observed_value(graph, site.inputs[index]), routings.get(site))
        for name, (site, index) in places.items()
    }
    experts = {site: site.weights[0].whole.static_shape[0] for site, r in routings.items() if r}
    teams = {name: _teams(graph.mesh, site, site.inputs[i]) for name, (site, i) in places.items()}
    observers: dict[Site, Observer] = {}

    def observe(results: Results) -> None:
        for name in (name for name in results[0] if name in places):
            site, index = places[name]
            if site not in observers:
                sizes = (site.channels, len(site.inputs), experts.get(site, 1))
                observers[site] = Observer(*sizes, extras)
            for rows in _rows(results, name, site, site.inputs[index].axis, teams[name]):
                if site in experts:
                    observers[site].add(index, np.ascontiguousarray(rows[:, :-1]), rows[:, -1])
                else:
                    observers[site].add(index, rows)

    feeder, left = Feeder(graph, host), {site: len(site.inputs) for site in sites}
    for names in run_in_pieces(graph, wanted, feeder.samples(data), feeder.states, host, observe):
        for site, _ in map(places.__getitem__, names):
            left[site] -= 1
            if not left[site] and site in observers:
                yield site, _checked(site, observers.pop(site).statistics)
    if any(left.values()):
        session.warn(None, f"{graph.sym_name} is not calibrated: no file has feeds for it")


def _teams(mesh: Mesh, site: Site, given: Input) -> list[dict[int, Array | None]]:
    """The ranks that hold parts of the same rows, each with its channels, or None for all."""
    numbers = part = given.own(Dense.of(np.arange(site.channels)))
    if not isinstance(part, Take):
        return [{rank: None} for rank in range(mesh.ranks)]
    axes = set[str]()
    while isinstance(part, Take):
        axes.update([dim.axis] if (dim := first_per_rank(part.ranges)) else [])
        part = part.source
    teams: dict[tuple[int, ...], dict[int, Array | None]] = {}
    for rank in range(mesh.ranks):
        position = mesh.position(rank)
        key = tuple(place for axis, place in position.items() if axis not in axes)
        teams.setdefault(key, {})[rank] = for_rank(numbers, position).array()
    return list(teams.values())


def _rows(
    results: Results, name: str, site: Site, axis: int, teams: Sequence[Mapping[int, Array | None]]
) -> Iterator[Array]:
    """The rows of each team, unless they only repeat another's."""
    seen: list[Array] = []
    for team in teams:
        rows = None
        for rank, channels in team.items():
            part = np.moveaxis(results[rank][name], axis, -1)
            part = np.ascontiguousarray(part, np.float32).reshape(-1, part.shape[-1])
            if channels is None:
                rows = part
                continue
            rows = np.zeros((len(part), site.channels), np.float32) if rows is None else rows
            rows[:, channels] = part
        if rows is not None and not any(np.array_equal(rows, other) for other in seen):
            seen.append(rows)
            yield rows


def _checked(site: Site, found: Statistics) -> Statistics:
    is_finite = found.products is None or np.isfinite(found.products.diagonal(0, 1, 2)).all()
    if not (is_finite and np.isfinite(found.peaks).all()):
        matmul = site.inputs[0].uses[0].matmul
        raise matmul.error(
            "its input is NaN, infinite or too large on the calibration feeds; use other feeds, "
            "or exclude it"
        )
    return found
