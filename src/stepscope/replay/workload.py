"""What each step of a rank spent its own time on, for comparing it with its peers."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, Mask, Times, sum_by
from stepscope.model.kinds import MATRIX_FAMILIES, Family, Kind, Role
from stepscope.model.trace import Trace
from stepscope.replay.graph import Change, Graph
from stepscope.replay.host_time import HostTime
from stepscope.replay.passes import Passes, passes_of


@dataclass(frozen=True)
class Workload:
    """Times, calls and elements have a value per step of the graph."""

    times: dict[str, Times]
    calls: Integers
    elements: Integers | None  # in the inputs of its operators, if shapes were recorded
    is_matrix_work: Mask  # a mask over the graph's queues
    removals: dict[str, Change]  # the change that removes all of each of `times`
    busy_share: float  # of its steps, for the device that computes least; 0 without one
    passes: Passes | None  # None if it has no peers to be compared with

    @cached_property
    def stages(self) -> tuple[int, ...]:
        """Those of a pipeline that it is known to run."""
        return self.passes.stages if self.passes else ()


def workload_of(trace: Trace, graph: Graph, host: HostTime) -> Workload:
    events, count = trace.events, len(graph.steps)
    start, end = trace.steps.start[graph.steps], trace.steps.end[graph.steps]
    operators = host.rows[
        (events.kind[host.rows] == int(Kind.OP)) & (events.role[host.rows] != int(Role.COMMUNICATION))
    ]
    work = graph.queues.event[~graph.queues.on_host]
    computing = work[events.family[work] != int(Family.COMMUNICATION)] if len(work) else operators
    loading = host.of_role(Role.DATA_LOADING)
    layers = {
        "data-loading": loading,
        "garbage-collection": host.of_role(Role.GARBAGE_COLLECTION),
        "compilation": host.of_role(Role.COMPILATION),
        "host-work": host.long_work,
        "compute": events.covered(computing) if len(work) else events.covered(computing) - (loading | graph.blocked),
    }

    def per_step(rows: Ids, values: Array) -> Integers:
        place = events.step[rows] - graph.steps[0]
        inside = (place >= 0) & (place < count)
        return sum_by(place[inside], values[inside], count)

    elements = None
    if trace.capture.has_shapes and len(graph.collectives):
        cells, inverse = np.unique(trace.cells(operators, "shapes"), return_inverse=True)
        sizes = [0 if cell == UNKNOWN else _elements(trace.arguments.value(cell)) for cell in cells.tolist()]
        elements = per_step(operators, np.array(sizes, np.int64)[inverse])
    removals = {name: Change(host=((layer, 0),)) for name, layer in layers.items()}
    if len(work):
        removals["compute"] = Change(work=((np.isin(graph.queues.event, computing), 0),))
    return Workload(
        {name: layer.within(start, end) for name, layer in layers.items()},
        per_step(computing, np.ones(len(computing))),
        elements,
        np.isin(events.family[graph.queues.event], MATRIX_FAMILIES),
        removals,
        _busy_share(trace, work, start, end),
        passes_of(trace, graph, host) if len(graph.collectives) else None,
    )


def _busy_share(trace: Trace, work: Ids, start: Times, end: Times) -> float:
    events = trace.events
    work = work[events.family[work] != int(Family.COMMUNICATION)]
    device = trace.track_device[events.track[work]]
    busy = (int(events.covered(work[device == each]).within(start, end).sum()) for each in np.unique(device))
    return min(busy, default=0) / max(int((end - start).sum()), 1)


def _elements(shapes: object, depth: int = 0) -> int:
    if not isinstance(shapes, dict | list) or depth >= 4:
        return 0
    items = list(shapes.values()) if isinstance(shapes, dict) else shapes
    if items and all(type(item) is int for item in items):
        return int(min(abs(math.prod(items[:16])), 2**40))
    return sum(_elements(item, depth + 1) for item in items)
