"""Steps: their windows, the events that they own, and which are incomplete."""

import numpy as np

from stepscope.derive.iteration_marks import modes_of_steps
from stepscope.derive.programs import program_steps
from stepscope.derive.repetition import infer_steps
from stepscope.derive.requests import fit_steps_to_operators, start_after_idle_time
from stepscope.knowledge.python_frames import is_shutdown
from stepscope.knowledge.recorded import recorded_fields
from stepscope.model.arrays import (
    UNKNOWN,
    Ids,
    Integers,
    Mask,
    Times,
    follow,
    ids,
    is_any,
    max_by,
    pieces,
    search,
    sum_by,
    take,
)
from stepscope.model.cores import on_spare_cores
from stepscope.model.kinds import Edge, Kind, Role
from stepscope.model.trace import Events, Links, Steps, Trace
from stepscope.sources.scratch import Scratch

# By how a recording was cut short. Making an exception's text, or shutting down, can take long too.
_LEAST_STALL_NS = {"interruption": 100_000_000, "exception": 1_000_000_000, "exit": 1_000_000_000}


def find_steps(trace: Trace, links: Links, scratch: Scratch) -> None:
    events = trace.events
    events.step = scratch.full(len(events), -1, np.int32)
    steps = _marked_steps(trace, links) or program_steps(trace) or infer_steps(trace) or _one_window(events)
    if steps is None:
        return
    trace.steps = steps
    steps.edge = np.zeros(len(steps), np.uint8)
    if steps.method == "window":
        events.step[:] = 0
        steps.partial = np.array([trace.capture.is_cut or trace.capture.last_good_ns is not None])
        return
    _end_at_shutdown(trace)
    fit_steps_to_operators(trace)
    _assign_events(trace)
    work = events.timed(events.work)
    owned = work[events.step[work] >= 0]
    first = max(int(steps.host_start[0]), _end_of_earlier_work(trace, links, work))
    last_work = max_by(events.step[owned], events.end(owned), len(steps))
    steps.end = np.maximum.accumulate(np.maximum(np.maximum(_host_limit(trace), last_work), first))
    steps.start = np.concatenate([[first], steps.end[:-1]])
    start_after_idle_time(trace)
    steps.partial = lacks_records(trace) | _caught_in_part(trace)
    steps.partial[-1] |= _is_unfinished(trace)


def _marked_steps(trace: Trace, links: Links) -> Steps | None:
    events = trace.events
    markers = events.placed(events.of_kind(Kind.STEP))
    if not len(markers):
        return None
    markers = markers[np.lexsort((-events.duration[markers], events.start[markers]))]
    start, end = events.start[markers], events.end(markers)
    # Several threads or processes can each mark the same step.
    opens = np.ones(len(markers), bool)
    opens[1:] = (np.diff(events.name[markers]) != 0) | (start[1:] >= np.maximum.accumulate(end)[:-1])
    end = np.maximum.reduceat(end, np.flatnonzero(opens))
    markers, start = markers[opens], start[opens]
    if _is_after_the_loop(trace, start[-1]):
        markers, start, end = markers[:-1], start[:-1], end[:-1]
        if not len(markers):
            return None
    number = np.array([links.step_numbers.get(name, -1) for name in events.name[markers].tolist()], np.int64)
    if number.min() < 0 or len(np.unique(number)) < len(number):
        number = np.arange(len(markers))
    host_end = np.where(events.duration[markers] < 0, UNKNOWN, end)
    steps = Steps(number, host_start=start, host_end=host_end, marker=markers.astype(np.int32), method="markers")
    steps.are_on_device = bool((trace.track_device[events.track[markers]] >= 0).all())
    return steps


def _is_after_the_loop(trace: Trace, start: int) -> bool:
    """Whether our recorder's last marker holds only what the program did after its last step, and its shutdown."""
    if recorded_fields(trace).get("cut_short_by") != "exit":
        return False
    return not (trace.events.start[trace.events.with_role(Role.BACKWARD)] >= start).any()


def _is_unfinished(trace: Trace) -> bool:
    """Whether the program was stopped in its last step. If it had stalled there, that step still counts."""
    cause, length = recorded_fields(trace).get("cut_short_by"), trace.steps.end - trace.steps.start
    if cause not in tuple(_LEAST_STALL_NS) or trace.steps.method != "markers":
        return False
    if cause == "exit" and trace.steps.marker[-1] != _last_marker(trace.events):
        return False
    least_stall = max(2 * length[:-1].max(initial=0), _LEAST_STALL_NS[cause])
    return bool(length[-1] <= least_stall)


def _last_marker(events: Events) -> int:
    markers = events.of_kind(Kind.STEP)
    return int(markers[events.start[markers].argmax()])


def _one_window(events: Events) -> Steps | None:
    recorded = events.role != int(Role.PROFILER)
    # Python frames start before the profiler does and end after it, so they only count where nothing else exists.
    for candidates in (recorded & ~is_any(events.kind, int(Kind.PYTHON), int(Kind.OTHER)), recorded):
        if len(rows := events.placed(np.flatnonzero(candidates))):
            start, end = events.start[rows].min(keepdims=True), events.end(rows).max(keepdims=True)
            return Steps(np.zeros(1, np.int64), start, end, start, np.full(1, UNKNOWN), ids(1))
    return None


def _end_at_shutdown(trace: Trace) -> None:
    """A profiler that is stopped at exit leaves its last marker open while the interpreter shuts down."""
    events, steps = trace.events, trace.steps
    if steps.marker[-1] < 0 or steps.host_end[-1] == UNKNOWN:
        return
    frames = events.of_kind(Kind.PYTHON)
    frames = frames[(events.start[frames] > steps.host_start[-1]) & (events.start[frames] < steps.host_end[-1])]
    frames = frames[events.track[frames] == events.track[steps.marker[-1]]]
    if len(frames := frames[trace.names.classify(events.name[frames], is_shutdown, bool)]):
        steps.host_end[-1], steps.edge[-1] = events.start[frames].min(), Edge.SHUTDOWN


def _host_limit(trace: Trace) -> Times:
    """Where each step ends on the host. A marker with no end lasts until the next, or the last host event."""
    events, steps = trace.events, trace.steps
    if (steps.host_end != UNKNOWN).all():
        return steps.host_end
    last = events.end(events.placed(np.flatnonzero(events.kind <= int(Kind.RUNTIME)))).max()
    return np.where(steps.host_end == UNKNOWN, np.append(steps.host_start[1:], last), steps.host_end)


def _assign_events(trace: Trace) -> None:
    """Host events belong to the step that they start in; device work to the step of its launch."""
    events, steps = trace.events, trace.steps
    limit, is_host = _host_limit(trace), trace.track_device < 0

    def assign(piece: slice) -> None:
        latest = search(steps.host_start, events.start[piece], "right") - 1
        inside = (latest >= 0) & (events.start[piece] < limit[latest])
        inside &= take(is_host, events.track[piece]) & (events.role[piece] != int(Role.PROFILER))
        np.copyto(events.step[piece], latest, where=inside, casting="unsafe")

    on_spare_cores(assign, [*pieces(len(events))], len(events))
    marked = np.flatnonzero(steps.marker >= 0)
    events.step[steps.marker[marked]] = marked
    work = events.work
    events.step[work] = follow(events.step, events.origin(work))
    if steps.are_on_device:
        middle = events.start[work] + events.known_duration(work) // 2
        ran_in = np.searchsorted(steps.host_start, middle, "right") - 1
        events.step[work] = np.where(events.start[work] <= limit[-1], ran_in, -1)
    if len(trace.device_operators):
        named = work[np.isin(events.operator[work], trace.device_operators, kind="table")]
        events.step[events.operator[named]] = events.step[named]


def _end_of_earlier_work(trace: Trace, links: Links, work: Ids) -> int:
    """When the device finished what it had been given before the first step."""
    events, steps = trace.events, trace.steps
    own = work[events.step[work] == 0]
    if not len(own):
        return UNKNOWN
    unowned = work[(events.step[work] < 0) & (events.end(work) <= events.start[own].min())]
    launch, correlation = events.launch[unowned], links.correlation[unowned]
    calls = events.of_kind(Kind.RUNTIME)
    in_step = links.correlation[calls[events.step[calls] == 0]]
    first_in_step = np.min(in_step, where=in_step != UNKNOWN, initial=np.iinfo(np.int64).max)
    is_earlier = np.where(
        launch >= 0,
        follow(events.start, launch) < steps.host_start[0],
        (correlation != UNKNOWN) & (correlation < first_in_step),
    )
    return int(events.end(unowned[is_earlier]).max(initial=UNKNOWN))


def _per_step(trace: Trace, rows: Ids) -> Integers:
    step = trace.events.step[rows]
    return sum_by(np.maximum(step, 0), step >= 0, len(trace.steps))


def lacks_records(trace: Trace) -> Mask:
    """Steps that lost their kernels or their end."""
    events, steps = trace.events, trace.steps
    partial = np.zeros(len(steps), bool)
    if trace.work_by_device and trace.capture.launch_evidence == "id":
        launches = launches_that_run(events)
        lost = _per_step(trace, without_work(events, launches, events.timed(events.work)))
        partial = lost > (0 if trace.capture.is_cut else 0.2) * _per_step(trace, launches)
    # Work whose launch has no time either could have been in any step.
    untimed = np.setdiff1d(events.work, events.timed(events.work), assume_unique=True)
    if np.count_nonzero(events.step[untimed] < 0) > max(0.05 * len(events.work), 2):
        partial[:] = True
    partial |= _cut_off(trace) | (steps.host_end == UNKNOWN)
    return partial


def _caught_in_part(trace: Trace) -> Mask:
    """Steps at the edges that have far fewer calls than the others."""
    events, steps = trace.events, trace.steps
    partial = np.zeros(len(steps), bool)
    size = _per_step(
        trace, events.work if steps.are_on_device else is_any(events.kind, int(Kind.OP), int(Kind.RUNTIME))
    )
    edges = [len(steps) - 1] if steps.method == "markers" and not steps.are_on_device else [0, len(steps) - 1]
    mode, _ = modes_of_steps(trace)  # a decode from a graph has far fewer calls than a prefill
    for edge in edges if len(steps) > 1 else ():
        is_other = mode == mode[edge]
        is_other[edges if len(steps) > 2 else edge] = False
        if not len(others := size[is_other]):
            continue
        # One other step could be a warm-up many times the usual size, so it is weak evidence.
        partial[edge] |= size[edge] < others.min() * (0.8 if len(others) > 1 else 0.05)
    return partial


def _cut_off(trace: Trace) -> Mask:
    """In a cut file, a step is whole only if the last records that survive come after it."""
    capture, events, steps = trace.capture, trace.events, trace.steps
    if not capture.is_cut and capture.last_good_ns is not None:
        # Every event up to that time was kept. The step that had work last may have had more.
        last = events.step[events.work].max(initial=-1) if len(events.work) else len(steps)
        return (steps.end > capture.last_good_ns) | (np.arange(len(steps)) >= last)
    if not capture.is_cut:
        return np.zeros(len(steps), bool)
    if capture.missing_device_time or capture.last_good_ns is None or not capture.is_in_time_order:
        return np.ones(len(steps), bool)
    horizon = capture.last_good_ns
    if len(events.work):
        horizon = min(horizon, int(follow(events.start, events.launch[events.work], UNKNOWN).max()))
    # Records come in buffers that overlap in time, and in edited files in any order. The last tenth shows how far.
    run = events.placed(np.flatnonzero(events.kind >= int(Kind.RUNTIME if len(events.work) else Kind.STEP)))
    horizon = min(horizon, int(events.start[run[-(len(run) // 10 + 1) :]].min(initial=horizon)))
    # A whole buffer can also come last. Its loss shows in operators that launch work elsewhere, but not here.
    operators, has_work = events.of_kind(Kind.OP), np.zeros(len(events) + 1, bool)
    has_work[events.operator[events.work]] = True
    usual = operators[np.isin(events.name[operators], events.name[operators[has_work[operators]]])]
    bare = _per_step(trace, usual[~has_work[usual]]) > 0.1 * _per_step(trace, usual)
    return (_host_limit(trace) > horizon) | bare


def launches_that_run(events: Events) -> Ids:
    """Kernel and graph launches, but for those that were only being captured into a graph."""
    launches = np.flatnonzero(is_any(events.role, int(Role.LAUNCH), int(Role.GRAPH_LAUNCH)))
    begins, ends = (np.sort(events.start[events.with_role(role)]) for role in (Role.CAPTURE_BEGIN, Role.CAPTURE_END))
    start = events.start[launches]
    return launches[np.searchsorted(begins, start) <= np.searchsorted(ends, start)]


def without_work(events: Events, launches: Ids, work: Ids) -> Ids:
    """Those of `launches` that none of `work` came from, directly or through a driver call inside or around."""
    used = events.launch[work]
    used = used[used >= 0]
    has_work = np.zeros(len(events) + 1, bool)
    has_work[used] = True
    inside_used = has_work[events.parent[launches]]
    has_work[events.parent[used]] = True
    return launches[~has_work[launches] & ~inside_used]
