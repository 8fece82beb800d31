"""Measures the ways in which a valid file can still mislead."""

import numpy as np

from stepscope.derive.steps import launches_that_run, without_work
from stepscope.model.arrays import UNKNOWN, Ids, Times
from stepscope.model.damage import Damage
from stepscope.model.trace import Events, Links, Trace

_OVERLONG_FROM_NS = 500_000  # dependent launches overlap by microseconds
_CLOCK_SLACK_NS = 1000  # old traces round every time to this


def measure_trust(trace: Trace, links: Links) -> None:
    events, trust = trace.events, trace.trust
    work = events.work
    launches = launches_that_run(events)
    trust.launches = len(launches)
    trust.launches_without_work = len(without_work(events, launches, work))
    unlaunched = work[events.launch[work] < 0]
    trust.work_without_launch = len(unlaunched)
    trust.work_without_launch_ns = int(events.known_duration(unlaunched).sum())
    trust.work_ns = int(events.known_duration(work).sum())
    trust.attributed_work_ns = int(events.known_duration(work[events.operator[work] >= 0]).sum())
    linked = events.placed(work[events.launch[work] >= 0])
    launched_at = events.start[events.launch[linked]]
    trust.work_before_launch = int(np.count_nonzero(events.start[linked] + _CLOCK_SLACK_NS < launched_at))

    # Without a correlation, a track may be a pool of engines and not a queue.
    rows, excess = overlong_work(events)
    queued = links.correlation[rows] != UNKNOWN
    trust.overlong_excess_ns = int(excess[queued].sum())
    trace.faults = trace.faults.plus(Damage.OVERLONG_KERNEL, events.offset[rows[queued]])


def overlong_work(events: Events) -> tuple[Ids, Times]:
    """Device work that lasts until the next on its stream has ended, and by how much it passes that one's start."""
    is_work = np.zeros(len(events), bool)
    is_work[events.timed(events.work)] = True
    rows = events.in_order(is_work)
    track, start, end, launch = events.track[rows], events.start[rows], events.end(rows), events.launch[rows]
    excess = end[:-1] - start[1:]
    outlasts = (track[:-1] == track[1:]) & (end[:-1] >= end[1:]) & (excess >= _OVERLONG_FROM_NS)
    # The branches of one graph may run side by side and still be shown on one stream.
    outlasts &= (launch[:-1] < 0) | (launch[:-1] != launch[1:]) | (excess >= 100 * _OVERLONG_FROM_NS)
    return rows[:-1][outlasts], excess[outlasts]
