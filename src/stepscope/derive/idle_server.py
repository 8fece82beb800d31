"""When a job that does not train was waiting for requests."""

import numpy as np

from stepscope.derive.memo import once_per_trace
from stepscope.derive.requests import between_steps
from stepscope.derive.threads import driving_tracks
from stepscope.knowledge.host_activity import is_thread_support, is_web_server, waits_for_requests
from stepscope.model.arrays import follow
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


def web_server_time(trace: Trace) -> Intervals:
    """When samples show a web server carrying requests, and no thread running anything else."""
    events = trace.events
    if not len(events.with_role(Role.REQUEST)):
        return Intervals.none()
    frames = events.timed(events.with_role(Role.SAMPLE))
    is_web = trace.names.classify(events.name[frames], is_web_server, bool)
    carries = np.zeros(len(events), bool)
    carries[frames] = is_web | trace.names.classify(events.name[frames], is_thread_support, bool)
    web, others = frames[is_web], frames[~carries[frames]]
    starts_server = np.zeros(len(events) + 1, bool)  # such as a thread's function that calls `uvicorn.run`
    starts_server[events.parent[web[events.duration[web] > 0.9 * events.covered(frames).length]]] = True
    work = events.covered(others[follow(carries, events.parent[others], False) & ~starts_server[others]])
    for track in np.unique(events.track[others]).tolist():
        work |= events.covered(others[events.track[others] == track]) - events.covered(web[events.track[web] == track])
    return events.covered(web) - work
