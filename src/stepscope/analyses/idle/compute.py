"""The gaps in which a whole device did nothing, and what the host was doing in them."""

from collections.abc import Iterator
from itertools import accumulate
from operator import or_

import numpy as np

from stepscope.derive.nesting import outermost, subtree_sums
from stepscope.derive.threads import driving_tracks, python_time
from stepscope.derive.unrecorded import unrecorded_on
from stepscope.derive.waits.account import waits_of
from stepscope.knowledge.kernel_names import short_name
from stepscope.model.answer import TRACE_AND_DEVICE, Answer, Row, Schema
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Mask, Times, follow, is_any, sum_by
from stepscope.model.intervals import Intervals, partition, partition_nested
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace
from stepscope.model.units import duration

CAUSES = (
    "queued",
    "garbage-collection",
    "compilation",
    "data-loading",
    "allocation",
    "blocking-sync",
    "communication",
    "host-operators",
    "launch-overhead",
    "python",
    "unexplained",
)
IDLE = Schema.of(
    "idle",
    "Each device's idle time in whole steps, by what the host was doing then. The causes add up to it.",
    **TRACE_AND_DEVICE,
    cause=("text", "One of " + ", ".join(f"`{cause}`" for cause in CAUSES) + "."),
    idle_ns=("ns", "The idle time with this cause."),
    per_step_ns=("ns", "The same, in the mean step."),
    share=("share", "Its part of the device's idle time."),
    step_share=("share", "Its part of the steps' time."),
    after_sync_ns=(
        "ns",
        "How much of it lay in gaps that began during a blocking sync, which kept the host from running ahead.",
    ),
).shown_as("Idle time by cause")
GAPS = Schema.of(
    "gaps",
    "Each device's 100 longest gaps.",
    **TRACE_AND_DEVICE,
    step=("id", "The step that the gap starts in."),
    start_ns=("ns", "Its start, from the trace's origin."),
    duration_ns=("ns", "Its length."),
    cause=("text", "The cause with most of it."),
    after_sync=("flag", "Whether it began during a blocking sync."),
    host=("text", "The innermost annotation, operator or Python frame that lasted for the middle half of it."),
    next_work=("text", "The device work that ended it."),
).shown_as("Longest gaps", hidden=("start_ns",))
TABLES = (IDLE, GAPS)

_MOST_GAPS = 100
_DEVICE_LATENCY_NS = 50_000  # launched work starts within this, unless it waits for something
_LONG_OPERATOR_NS = 200_000  # dispatching takes less; an operator this long that launches nothing computes on the host


def per_trace(subject: Subject) -> Answer:
    trace, steps = subject.trace, subject.trace.steps
    whole = subject.chosen_steps & (steps.partial == 0)
    windows = Intervals.union_of(steps.start[whole], steps.end[whole])
    if not trace.work_by_device:
        return Answer.empty(TABLES, subject.lacks(say("No device work was recorded"), "device"))
    if not windows.length:
        return Answer.empty(TABLES, say("Every step is partial, so lost work would read as idle time."))

    driving = driving_tracks(trace)
    host, has_frames = [*accumulate(_host_layers(trace, driving), or_)], len(trace.events.of_kind(Kind.PYTHON)) > 0
    causes, gaps, notes = [], list[Row](), list[str]()
    for device, work in trace.work_by_device.items():
        unrecorded = unrecorded_on(trace, device)
        idle = windows - (trace.events.covered(work) | unrecorded)
        if hidden := int(unrecorded.within(windows.start, windows.end).sum()):
            notes.append(
                say(
                    "For {time}, the activity of device {device} was not recorded. That is not counted as idle.",
                    time=duration(hidden),
                    device=device,
                )
            )
        parts, before_start, outside = _split_by_cause(trace, work, idle, host)
        after_sync = waits_of(trace).for_device.contains(idle.start - 1)
        key = {"trace_id": subject.trace_id, "device_id": device}
        for cause, part in sorted(zip(CAUSES, parts, strict=True), key=lambda pair: -pair[1].sum()):
            if total := int(part.sum()):
                row = {
                    "cause": cause,
                    "idle_ns": total,
                    "per_step_ns": round(total / int(whole.sum())),
                    "after_sync_ns": int(part[after_sync].sum()),
                }
                causes.append(key | row | {"share": total / idle.length, "step_share": total / windows.length})
        gaps += (key | row for row in _longest(trace, work, idle, np.argmax(parts, axis=0), after_sync))
        if outside > idle.length / 10 and not has_frames:
            notes.append(
                subject.lacks(say("Long stretches outside operators are unexplained without Python frames"), "stacks")
            )
        if before_start > idle.length / 10:
            notes.append(say("Some unexplained time is launched work that waited for something that was not recorded."))
    _name_host_work(trace, gaps, driving)
    return Answer([IDLE.table(causes), GAPS.table(gaps)], notes)


def _split_by_cause(trace: Trace, work: Ids, idle: Intervals, host: list[Intervals]) -> tuple[list[Times], int, int]:
    """Each gap's time for each of CAUSES; then the unexplained time after a launch, and that outside `host`."""
    relaying, compiling = (
        trace.events.covered(trace.events.with_role(role)) for role in (Role.RELAY, Role.COMPILATION)
    )
    brief, stalled = _queued(trace, work, idle)
    # Once work has been launched, nothing that the host does explains why it has not started,
    # unless a runtime's own thread has yet to pass it on.
    layers = [stalled - relaying, stalled & compiling, stalled, brief]
    launched, compiled, relayed, queued, _ = partition(layers, idle.start, idle.end)
    left = idle - (stalled | brief)
    gap = np.searchsorted(idle.start, left.start, "right") - 1
    *parts, outside = (sum_by(gap, part, len(queued)) for part in partition_nested(host, left.start, left.end))
    parts = [queued, *parts, outside + launched]
    parts[CAUSES.index("compilation")] += compiled
    parts[CAUSES.index("launch-overhead")] += relayed
    return parts, int(launched.sum()), int(outside.sum())


def _host_layers(trace: Trace, driving: Mask) -> list[Intervals]:
    """When the host was in each of CAUSES[1:-1]."""
    events = trace.events
    drives = driving[events.track]

    def covered(*roles: Role) -> Intervals:
        return events.covered(np.flatnonzero(drives & is_any(events.role, *map(int, roles))))

    calls = np.flatnonzero(drives & is_any(events.kind, int(Kind.OP), int(Kind.RUNTIME)))
    busy = events.covered(outermost(events, calls))
    long = calls[(events.duration[calls] > _LONG_OPERATOR_NS) & (events.kind[calls] == int(Kind.OP))]
    long = long[subtree_sums(events, events.kind == int(Kind.RUNTIME))[long] == 0]
    return [
        events.covered(events.with_role(Role.GARBAGE_COLLECTION)),  # on any thread, it holds the interpreter
        covered(Role.COMPILATION),
        covered(Role.DATA_LOADING),
        covered(Role.ALLOCATION),
        waits_of(trace).for_device,
        waits_of(trace).for_peers,
        events.covered(long) | covered(Role.CPU_FALLBACK),
        busy,
        python_time(trace, busy),
    ]


def _queued(trace: Trace, work: Ids, idle: Intervals) -> tuple[Intervals, Intervals]:
    """Idle time with work launched but not started: the stretches within the device's latency, and longer ones."""
    events = trace.events
    work = work[follow(events.start, events.launch[work], UNKNOWN) != UNKNOWN]
    launched, started = events.end(events.launch[work]), events.start[work]
    waiting = Intervals.union_of(launched[launched < started], started[launched < started])
    queued = idle & waiting
    is_brief = queued.end - queued.start <= _DEVICE_LATENCY_NS
    return queued.where(is_brief), queued.where(~is_brief)


def _longest(trace: Trace, work: Ids, idle: Intervals, cause: Integers, after_sync: Mask) -> Iterator[Row]:
    events, steps = trace.events, trace.steps
    chosen = np.argsort(idle.start - idle.end, kind="stable")[:_MOST_GAPS]
    start, end = idle.start[chosen], idle.end[chosen]
    work = work[np.argsort(events.start[work], kind="stable")]
    following = np.searchsorted(events.start[work], end)
    for gap, first, last, place in zip(*(each.tolist() for each in (chosen, start, end, following)), strict=True):
        yield {
            "step": int(steps.number[np.searchsorted(steps.start, first, "right") - 1]),
            "start_ns": first,
            "duration_ns": last - first,
            "cause": CAUSES[cause[gap]],
            "after_sync": bool(after_sync[gap]),
            "next_work": short_name(trace.names[events.name[work[place]]]) if place < len(work) else None,
        }


def _name_host_work(trace: Trace, gaps: list[Row], driving: Mask) -> None:
    """Sets each gap's `host` to the shortest host event that covers its middle half."""
    events, shortest = trace.events, min((gap["duration_ns"] for gap in gaps), default=2**62)
    lasting = np.flatnonzero(driving[events.track] & (events.duration >= shortest // 2))
    lasting = events.placed(
        lasting[(events.kind[lasting] != int(Kind.STEP)) & (events.role[lasting] != int(Role.PROFILER))]
    )
    lasting = lasting[np.argsort(events.duration[lasting], kind="stable")]
    first, last, length = events.start[lasting], events.end(lasting), events.duration[lasting]
    for gap in gaps:
        quarter = gap["duration_ns"] // 4
        begin, end = gap["start_ns"] + quarter, gap["start_ns"] + gap["duration_ns"] - quarter
        long = slice(length.searchsorted(end - begin), None)
        around = lasting[long][(first[long] <= begin) & (last[long] >= end)]
        gap["host"] = trace.names[events.name[around[0]]] if len(around) else None
