"""Gives kernels replayed from a graph the operators that were running when that graph was captured."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from stepscope.model.arrays import UNKNOWN, Ids, is_any, sequence_keys
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace


@dataclass(frozen=True)
class Replays:
    """Launches of one graph, and the calls that built it."""

    capture: Trace
    calls: Ids  # in `capture`
    work: Ids  # in the replaying trace: a row per launch, a column per call
    shapes_are_known: bool  # false if captures with other shapes fit as well


@dataclass(frozen=True)
class _Graph:
    trace: Trace
    calls: Ids
    kernels: list[str] | None  # the runtime does not always record which kernel a call launched

    def values(self, meaning: str, rows: Ids) -> list[object]:
        return [self.trace.arguments.value(cell) for cell in self.trace.cells(rows, meaning).tolist()]

    @property
    def operators(self) -> Ids:
        found: Ids = self.trace.events.operator[self.calls]
        return found[found >= 0]


def replayed_work(trace: Trace, rows: Ids) -> Ids:
    events = trace.events
    launch = events.launch[rows]
    return events.timed(rows[(launch >= 0) & (events.role[launch] == int(Role.GRAPH_LAUNCH))])


def match_replays(trace: Trace, work: Ids, captures: Iterable[Trace]) -> Iterator[Replays]:
    events = trace.events
    graphs = [graph for capture in captures for graph in _graphs(capture)]
    if not graphs:
        return
    work = work[np.lexsort((events.start[work], events.launch[work]))]
    firsts = np.flatnonzero(np.diff(events.launch[work], prepend=-1))
    sizes, keys = np.diff(firsts, append=len(work)), sequence_keys(events.name[work], firsts)
    for key in np.unique(keys):
        launches = work[firsts[keys == key, None] + np.arange(sizes[keys == key][0])]
        fitting = [(graph, order) for graph in graphs if (order := _order(trace, launches[0], graph)) is not None]
        if not fitting:
            continue
        # Graphs for several batch sizes can hold the same kernels. Their grids differ.
        grids = [trace.arguments.value(cell) for cell in trace.cells(launches[0], "grid").tolist()]
        agreement = [
            sum(a == b is not None for a, b in zip(grids, graph.values("grid", graph.calls[order]), strict=True))
            for graph, order in fitting
        ]
        (graph, order), *others = (
            each for each, score in zip(fitting, agreement, strict=True) if score == max(agreement)
        )
        names = [each.trace.names.take(each.trace.events.name[each.operators]) for each, _ in [(graph, order), *others]]
        if all(each == names[0] for each in names):
            shapes = graph.values("shapes", graph.operators)
            yield Replays(
                graph.trace,
                graph.calls[order],
                launches,
                all(each.values("shapes", each.operators) == shapes for each, _ in others),
            )


def _graphs(trace: Trace) -> Iterator[_Graph]:
    events = trace.events
    calls = np.flatnonzero(is_any(events.role, int(Role.LAUNCH), int(Role.COPY_CALL)))
    calls = events.placed(calls[~np.isin(events.parent[calls], calls)])
    calls = calls[np.argsort(events.start[calls], kind="stable")]
    begins, ends = (np.sort(events.start[events.with_role(role)]) for role in (Role.CAPTURE_BEGIN, Role.CAPTURE_END))
    for begin, following in zip(begins.tolist(), np.searchsorted(ends, begins).tolist(), strict=True):
        if following < len(ends):
            inside = calls[slice(*np.searchsorted(events.start[calls], [begin, ends[following]]))]
            cells = trace.cells(inside[events.role[inside] == int(Role.LAUNCH)], "kernel")
            yield _Graph(
                trace,
                inside,
                None if (cells == UNKNOWN).any() else [str(trace.arguments.value(cell)) for cell in cells.tolist()],
            )


def _order(trace: Trace, work: Ids, graph: _Graph) -> Ids | None:
    """For each of one launch's work, its call in the graph; None if the graph is not the one that was launched."""
    events = trace.events
    is_kernel, is_launch = (
        events.kind[work] == int(Kind.KERNEL),
        graph.trace.events.role[graph.calls] == int(Role.LAUNCH),
    )
    if len(work) != len(graph.calls) or is_kernel.sum() != is_launch.sum():
        return None
    order = np.arange(len(work))
    names = trace.names.take(events.name[work[is_kernel]])
    if graph.kernels is not None and sorted(graph.kernels) == sorted(names):
        by_name = np.flatnonzero(is_launch)[np.argsort(graph.kernels, kind="stable")]
        order[np.flatnonzero(is_kernel)[np.argsort(names, kind="stable")]] = by_name
        order[~is_kernel] = np.flatnonzero(~is_launch)
        return order
    # Position alone is evidence only on one stream, and only if names do not speak against it.
    same = len(names) if graph.kernels is None else sum(a == b for a, b in zip(names, graph.kernels, strict=True))
    is_serial = len(np.unique(events.track[work])) == 1
    return order if is_serial and (is_kernel == is_launch).all() and same >= len(names) / 2 else None
