"""When a device must have been busy with work that is not in the file."""

import numpy as np

from stepscope.derive.launches import Stream, passed_on, streams_of
from stepscope.derive.memo import once_per_trace
from stepscope.derive.steps import launches_that_run, without_work
from stepscope.model.arrays import UNKNOWN, Integers, follow
from stepscope.model.intervals import Intervals
from stepscope.model.trace import Trace

_PROMPT_NS = 100_000  # launched work starts within this, unless it waits for something
_SHORTEST_NS = 1_000_000  # an idle device can take nearly this long to wake


@once_per_trace
def unrecorded_time(trace: Trace) -> dict[int, Intervals]:
    """Per device, the intervals in which launched work was pending behind work that the file lacks.

    That is work from before the recording, until a stream has once started something promptly; and the work of launches
    that have no kernel. Any other delay could as well be the driver's, and stays idle.
    """
    events = trace.events
    if trace.capture.launch_evidence != "id":
        return {}
    lost = np.zeros(0, np.int64)
    if trace.trust.launches_without_work:
        lost = np.sort(events.start[events.placed(without_work(events, launches_that_run(events), events.work))])
    pending: dict[int, Intervals] = {}
    for stream in streams_of(trace):
        device = int(trace.track_device[events.track[stream.event[0]]])
        if (behind := _behind_missing_work(trace, stream, lost)).length:
            pending[device] = pending.get(device, behind) | behind
    found = {}
    for device, time in pending.items():
        gaps = time - events.covered(trace.work_by_device[device])
        if (long := gaps.at_least(_PROMPT_NS)).length >= _SHORTEST_NS:
            found[device] = long
    return found


def unrecorded_on(trace: Trace, device: int) -> Intervals:
    return unrecorded_time(trace).get(device, Intervals.none())


def _behind_missing_work(trace: Trace, stream: Stream, lost: Integers) -> Intervals:
    events, launch = trace.events, trace.events.launch[stream.event]
    start = events.start[stream.event]
    launched = np.where(follow(events.start, launch, UNKNOWN) == UNKNOWN, UNKNOWN, events.end(launch))
    launched = np.maximum(launched, passed_on(trace, launch))
    is_known = launched != UNKNOWN
    is_early = ~np.logical_or.accumulate(is_known & (start < launched + _PROMPT_NS))
    # Work without a launch was queued no later than the first work after it that has one.
    ready = np.maximum(np.where(is_known, launched, stream.issued), np.append([UNKNOWN], stream.done[:-1]))
    follows_loss = np.diff(np.searchsorted(lost, stream.issued), prepend=0) > 0
    # A device clock that runs ahead delays every start alike.
    least_delay = max(int((start - launched)[is_known].min(initial=_SHORTEST_NS)), 0)
    is_skewed = least_delay >= _PROMPT_NS and np.count_nonzero(start > ready + _PROMPT_NS) > 2
    held = (start >= ready + np.where(follows_loss, _PROMPT_NS, _SHORTEST_NS)) & (
        follows_loss | (is_early & (not is_skewed))
    )
    return Intervals.union_of(ready[held], start[held])
