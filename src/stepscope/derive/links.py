"""Device work to its launch and operator; backward operators to forward ones."""

import numpy as np

from stepscope.derive.nesting import nearest
from stepscope.model.arrays import UNKNOWN, Ids, distinct, follow, latest_match, present
from stepscope.model.kinds import Kind
from stepscope.model.trace import Links, Trace
from stepscope.sources.scratch import Scratch

_MOST_MERGED = 256


def link(trace: Trace, links: Links, scratch: Scratch) -> None:
    events = trace.events
    events.launch, events.operator, events.forward = (scratch.full(len(events), -1, np.int32) for _ in range(3))

    calls, work = events.of_kind(Kind.RUNTIME), events.work
    known_calls = calls[links.correlation[calls] != UNKNOWN]
    events.launch[work] = _launches(trace, links, known_calls, work)

    # Nesting is the better evidence. The producer's word serves where a launch is missing, or on another thread.
    events.operator[calls] = nearest(events, events.of_kind(Kind.OP))[calls]
    rows, named = (column[links.operators[1] >= 0] for column in links.operators)
    is_call = events.kind[rows] == int(Kind.RUNTIME)
    is_work = np.isin(rows, work, kind="table")
    adopted = (events.operator[rows] < 0) & is_call & (events.start[rows] <= events.end(named))
    events.operator[rows[adopted]] = named[adopted]
    events.operator[work] = follow(events.operator, events.launch[work])
    adopted = is_work & ((events.launch[rows] < 0) | (trace.track_device[events.track[named]] >= 0))
    events.operator[rows[adopted]] = named[adopted]

    events.launch[links.launches[0]] = links.launches[1]

    backward, forward = links.forward
    events.forward[backward[forward >= 0]] = forward[forward >= 0]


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
    caller, device = process[events.track[calls]], process[events.track[work]]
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
