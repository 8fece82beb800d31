"""Host time that a process spends only once: contexts, library loads, first launches, autotuning and compilation."""

import numpy as np

from stepscope.derive.memo import once_per_trace
from stepscope.derive.phases import host_windows
from stepscope.derive.threads import driving_tracks
from stepscope.derive.waits.account import waits_of
from stepscope.knowledge import host_activity
from stepscope.model.arrays import Ids, max_by, sum_by
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace

_SLOW_CALL_NS = 1_000_000
_SLOW_OPERATOR_NS = 20_000_000  # longer than a busy machine keeps a thread from running
_TIMES_SLOWER = 10


@once_per_trace
def startup_of(trace: Trace) -> tuple[Intervals, Ids]:
    """That time, without waits for the device or for peers, and the events that show it."""
    events = trace.events
    slow = events.timed(np.flatnonzero(events.duration >= _SLOW_CALL_NS))
    slow = slow[driving_tracks(trace)[events.track[slow]]]
    if not len(trace.steps):
        return Intervals.none(), slow[:0]
    first_end = host_windows(trace)[1][0]
    early = _only_at_first(trace, slow, first_end)
    is_named = trace.names.classify(events.name[early], host_activity.is_startup, bool)
    is_named |= events.role[early] == int(Role.COMPILATION)
    if len(trace.steps) > 1:  # an allocator fills its pool
        is_named |= events.role[early] == int(Role.ALLOCATION)
    found = np.concatenate([early[is_named], _first_launches(trace, slow), _first_operators(trace, early)])
    time = events.covered(found) | _around_loads(trace, first_end)
    if time.length:
        time -= waits_of(trace).for_device | waits_of(trace).for_peers
    return time, found[time.within(events.start[found], events.end(found)) > 0]


def _only_at_first(trace: Trace, slow: Ids, first_end: int) -> Ids:
    """Those of the slow events that begin by the end of the first step, and whose name is seldom slow after it."""
    events = trace.events
    name, is_early = events.name[slow], events.start[slow] < first_end
    early, later = (sum_by(name, events.duration[slow] * each, len(trace.names)) for each in (is_early, ~is_early))
    found: Ids = slow[is_early & (early > _TIMES_SLOWER * later / max(len(trace.steps) - 1, 1))[name]]
    return found


def _first_launches(trace: Trace, slow: Ids) -> Ids:
    """The slow launches that were the first of their kernel, and so loaded it."""
    events = trace.events
    launches = slow[events.role[slow] == int(Role.LAUNCH)]
    if not len(launches):
        return np.zeros(0, int)
    kernels = events.work[events.launch[events.work] >= 0]
    name, launched = events.name[kernels], events.start[events.launch[kernels]]
    firsts = kernels[-launched == max_by(name, -launched, len(trace.names))[name]]
    return np.intersect1d(launches, events.launch[firsts])


def _first_operators(trace: Trace, early: Ids) -> Ids:
    """Operators whose first call was far slower than all later ones, as when it tunes or builds its kernel."""
    events, steps = trace.events, trace.steps
    early = early[(events.kind[early] == int(Kind.OP)) & (events.duration[early] >= _SLOW_OPERATOR_NS)]
    early = early[np.isin(events.role[early], (Role.NONE, Role.SETUP))]
    if not len(early) or (steps.method == "markers" and steps.number[0] > 0):  # it was warmed up
        return np.zeros(0, int)
    if len(steps) == 1:
        # On the CPU, a call with larger inputs is slower too. On a device only its kernels are.
        early = early[np.isin(early, events.operator[events.of_kind(Kind.KERNEL)])]
    calls = events.timed(events.of_kind(Kind.OP))
    name, start = events.name[calls], events.start[calls]
    is_first = -start == max_by(name, -start, len(trace.names))[name]
    longest = max_by(name[~is_first], events.duration[calls[~is_first]], len(trace.names))[events.name[early]]
    found: Ids = early[(longest >= 0) & (events.duration[early] // _TIMES_SLOWER >= longest)]
    return found


def _around_loads(trace: Trace, first_end: int) -> Intervals:
    """A library reads and unpacks its kernels before it asks the runtime to load them, and between such calls."""
    events = trace.events
    calls = events.timed(np.flatnonzero((events.kind == int(Kind.RUNTIME)) & (events.start < first_end)))
    calls = calls[driving_tracks(trace)[events.track[calls]]]
    calls = calls[np.argsort(events.start[calls], kind="stable")]
    loads, sets_up = (
        trace.names.classify(events.name[calls], test, bool)
        for test in (host_activity.loads_kernels, host_activity.is_startup)
    )
    is_loading = loads[1:] | (loads[:-1] & sets_up[1:])
    end = np.maximum.accumulate(events.end(calls))
    return Intervals.union_of(end[:-1][is_loading], end[1:][is_loading])


def capture_time(trace: Trace) -> Intervals:
    """When launches were being recorded into a graph, and not run."""
    events = trace.events
    begins, ends = (
        np.sort(events.start[events.placed(events.with_role(role))]) for role in (Role.CAPTURE_BEGIN, Role.CAPTURE_END)
    )
    following = np.searchsorted(ends, begins)
    return Intervals.union_of(begins[following < len(ends)], ends[following[following < len(ends)]])
