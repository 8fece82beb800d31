"""When a job that does not train was waiting for requests."""

import numpy as np

from stepscope.derive.memo import once_per_trace
from stepscope.derive.requests import between_steps
from stepscope.derive.threads import driving_tracks
from stepscope.knowledge.host_activity import waits_for_requests
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace

_SHORTEST_GAP_NS = 10_000_000  # a scheduler takes less between two iterations


def trains(trace: Trace) -> bool:
    return any((trace.events.role == int(role)).any() for role in (Role.BACKWARD, Role.OPTIMIZER))


@once_per_trace
def idle_time(trace: Trace) -> Intervals:
    """By its frames. Without any, gaps between a server's iterations that are longer than those, and hold nothing."""
    events = trace.events
    if len(events.with_role(Role.IDLE)) or len(events.with_role(Role.REQUEST)):  # our own recording says
        return between_steps(trace)
    frames, iterations = events.of_kind(Kind.PYTHON), events.with_role(Role.ITERATION)
    if not (len(frames) or len(iterations)) or trains(trace):
        return Intervals.none()
    if len(frames):
        frames = frames[driving_tracks(trace)[events.track[frames]]]
        waiting = events.covered(frames[trace.names.classify(events.name[frames], waits_for_requests, bool)])
        return waiting - events.covered(events.work) if waiting.length else waiting
    running = events.covered(iterations)
    gaps = Intervals(running.end[:-1], running.start[1:]).at_least(_SHORTEST_GAP_NS)
    if not gaps.length:
        return gaps
    is_work = (events.kind > int(Kind.OTHER)) | (events.kind == int(Kind.ANNOTATION))
    usual = max(int(np.median(running.end - running.start)), events.covered(events.work).length // len(running.start))
    return (gaps - events.covered(np.flatnonzero(is_work))).at_least(max(usual, _SHORTEST_GAP_NS))
