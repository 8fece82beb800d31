"""Steps for a framework that runs whole compiled programs: each call of the program that does most of the work."""

import numpy as np

from stepscope.derive.nesting import outermost
from stepscope.model.arrays import UNKNOWN, Ids, Times, follow, ids, sum_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Steps, Trace

_LEAST_SHARE = 0.5


def program_steps(trace: Trace) -> Steps | None:
    """Finds steps from the host's calls of the program, or else from the runs that a device recorded."""
    events = trace.events
    programs = events.timed(outermost(events, events.with_role(Role.PROGRAM)))
    on_device = trace.track_device[events.track[programs]] >= 0
    return _steps(trace, programs[~on_device]) or _steps(trace, programs[on_device])


def _steps(trace: Trace, programs: Ids) -> Steps | None:
    events = trace.events
    if len(programs) < 2:
        return None
    is_host = trace.track_device[events.track[programs[0]]] < 0
    weight = _launched_time(trace, programs) if is_host and len(events.work) else events.duration[programs]
    totals = sum_by(events.name[programs], weight, len(trace.names))
    if totals.max() <= _LEAST_SHARE * totals.sum():
        return None
    calls = programs[events.name[programs] == totals.argmax()]
    calls = calls[events.track[calls] == np.bincount(events.track[calls]).argmax()]
    start = events.start[calls]
    if len(calls) < 2 or not (np.diff(start) > 0).all():
        return None
    # The last step takes what follows its call, for as long as a step usually lasts.
    after = events.placed(np.flatnonzero((events.track == events.track[calls[0]]) & (events.kind > int(Kind.PYTHON))))
    after = after[(events.start[after] >= start[-1]) & (events.start[after] < start[-1] + np.median(np.diff(start)))]
    edges, count = np.append(start, events.end(after).max()), len(calls)
    return Steps(
        np.arange(count),
        host_start=edges[:-1],
        host_end=edges[1:],
        marker=ids(count),
        method="repetition",
        anchor=trace.names[events.name[calls[0]]],
        are_on_device=bool(not is_host),
    )


def _launched_time(trace: Trace, programs: Ids) -> Times:
    """A program's launches may come from other threads than its caller's."""
    events = trace.events
    launched = follow(events.start, events.launch[events.work], UNKNOWN)
    during = np.searchsorted(events.start[programs], launched, "right") - 1
    return sum_by(during[during >= 0], events.known_duration(events.work[during >= 0]), len(programs))
