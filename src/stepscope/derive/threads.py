"""Which host threads the step waits for, and which of their calls only ask whether the device is done."""

import numpy as np

from stepscope.derive.memo import once_per_trace
from stepscope.knowledge.pytorch_names import is_poll
from stepscope.model.arrays import Ids, Mask, is_any, sum_by
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace

_PYTHON_BETWEEN_CALLS_NS = 200_000


@once_per_trace
def polls_of(trace: Trace) -> Ids:
    events = trace.events
    calls = np.flatnonzero((events.kind == int(Kind.RUNTIME)) & (events.role == int(Role.NONE)))
    return events.timed(calls[trace.names.classify_by_words(events.name[calls], is_poll, bool)])


@once_per_trace
def driving_tracks(trace: Trace) -> Mask:
    """A mask of the host threads that the step waits for: those that mark it, and the backward pass's."""
    events, steps, count = trace.events, trace.steps, len(trace.tracks)
    if (stated := np.array([track.drives for track in trace.tracks], bool)).any():
        return stated
    leading = is_any(events.role, *map(int, (Role.BACKWARD, Role.OPTIMIZER, Role.ITERATION, Role.FORWARD, Role.MODULE)))
    driving = np.zeros(count, bool)
    driving[events.track[leading]] = True
    driving[events.track[steps.marker[steps.marker >= 0]]] = True
    # Under some sandboxes a thread's runtime calls get another thread id than its operators.
    linked = events.of_kind(Kind.RUNTIME)
    linked = linked[(events.operator[linked] >= 0) & (events.parent[linked] < 0)]
    driving[events.track[linked[driving[events.track[events.operator[linked]]]]]] = True
    is_launch = is_any(events.role, int(Role.LAUNCH), int(Role.GRAPH_LAUNCH))
    is_operator = events.kind == int(Kind.OP)
    if not is_operator.any():  # then only its launches give the backward pass's thread away
        driving[events.track[is_launch]] = True
    calls = is_operator | (events.kind == int(Kind.RUNTIME))
    calls[polls_of(trace)] = False
    per_track = sum_by(events.track, calls, count)
    is_programs = trace.track_device < 0
    is_programs[events.track[events.with_role(Role.RELAY)]] = False
    if per_track.any():  # then a thread with nothing that is understood, such as one asleep in the system, is no part
        is_programs &= sum_by(events.track, events.kind != int(Kind.OTHER), count) > 0
    if per_track[driving].sum() > per_track[is_programs].sum() / 2:
        return driving
    # Those threads make few of the calls, as in a server with a pool of workers. So every thread counts, except those
    # that only watch the device or run collectives for the others.
    works = sum_by(events.track, is_operator | is_launch | (events.role == int(Role.COPY_CALL)), count) > 0
    helps = sum_by(events.track, is_any(events.role, int(Role.WAIT), int(Role.COMMUNICATION)), count) > 0
    helps[events.track[polls_of(trace)]] = True
    return is_programs & (driving | works | ~helps | ~works.any())


def python_time(trace: Trace, calls: Intervals) -> Intervals:
    """When the host is known to have run Python: in recorded frames, and in the brief gaps between `calls`."""
    events = trace.events
    frames = driving_tracks(trace)[events.track] & (events.kind == int(Kind.PYTHON)) & (events.parent < 0)
    gaps = Intervals(calls.end[:-1], calls.start[1:])
    return events.covered(np.flatnonzero(frames)) | gaps.where(gaps.end - gaps.start < _PYTHON_BETWEEN_CALLS_NS)
