"""Device work to its launch and operator; backward operators to forward ones."""

import numpy as np

from stepscope.derive.nesting import nearest
from stepscope.model.arrays import UNKNOWN, Ids, distinct, follow, latest_match, present, take
from stepscope.model.cores import side_by_side
from stepscope.model.kinds import FIRST_WORK_KIND, Kind
from stepscope.model.trace import Links, Trace
from stepscope.sources.scratch import Scratch

_MOST_MERGED = 256


def link(trace: Trace, links: Links, scratch: Scratch) -> None:
    events = trace.events
    calls, work = events.of_kind(Kind.RUNTIME), events.work
    rows, named = (column[links.operators[1] >= 0] for column in links.operators)

    def link_work_to_calls() -> None:
        events.launch = scratch.full(len(events), -1, np.int32)
        events.launch[work] = _launches(trace, links, calls[links.correlation[calls] != UNKNOWN], work)

    def link_calls_to_operators() -> None:
        """Nesting is the better evidence. The producer's word serves where a launch is on another thread."""
        events.operator = scratch.full(len(events), -1, np.int32)
        events.operator[calls] = nearest(events, events.of_kind(Kind.OP))[calls]
        alone = np.flatnonzero((events.kind[rows] == int(Kind.RUNTIME)) & (events.operator[rows] < 0))
        adopted = alone[events.start[rows[alone]] <= events.end(named[alone])]
        events.operator[rows[adopted]] = named[adopted]

    def link_backward_to_forward() -> None:
        backward, forward = links.forward
        events.forward = scratch.full(len(events), -1, np.int32)
        events.forward[backward[forward >= 0]] = forward[forward >= 0]

    side_by_side(link_calls_to_operators, link_work_to_calls, link_backward_to_forward, rows=len(events))
    events.operator[work] = follow(events.operator, events.launch[work])
    # It also serves where the launch is missing, and for operators that run on the device.
    is_work = events.kind[rows] >= int(FIRST_WORK_KIND)
    adopted = is_work & ((events.launch[rows] < 0) | take(trace.track_device >= 0, events.track[named]))
    events.operator[rows[adopted]] = named[adopted]
    events.launch[links.launches[0]] = links.launches[1]


def _launches(trace: Trace, links: Links, calls: Ids, work: Ids) -> Ids:
    events = trace.events

    def match(among: Ids) -> Ids:
        """Of calls that share an id, such as a driver call inside a runtime call, the latest wins."""
        found = latest_match(
            links.correlation[among], events.start[among], links.correlation[work], events.start[work], or_next=True
        )
        return follow(among, found)

    numbers: dict[str, int] = {}
    process = np.array([numbers.setdefault(track.process, len(numbers)) for track in trace.tracks], np.int64)
    caller, device = take(process, events.track[calls]), take(process, events.track[work])
    hosts = present(caller, len(numbers))
    if not 1 < len(hosts) <= _MOST_MERGED or len(distinct(links.correlation[calls])) == len(calls):
        return match(calls)
    # Merged ranks reuse ids. A device goes with the process that explains most of its work, else with the nearest.
    launches, best = np.full(len(work), -1), np.full(len(numbers), -np.inf)
    for host in hosts:
        found = match(calls[caller == host])
        fits = (found >= 0) & (events.start[found] <= events.start[work])
        distance = np.abs(found - work) / len(events)
        score = np.bincount(device, fits * (1 - distance / len(work)), len(numbers))
        launches, best = np.where((score > best)[device], found, launches), np.maximum(best, score)
    return launches
