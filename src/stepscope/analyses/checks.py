"""The trust checks: what may make a trace's figures wrong, and what was not recorded."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepscope.derive.samples import is_sample
from stepscope.derive.unrecorded import unrecorded_time
from stepscope.model.answer import TRACE_ID, Schema, Table
from stepscope.model.damage import Damage
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind
from stepscope.model.message import capitalised, say
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace
from stepscope.model.units import counted, duration, percent

CHECKS = Schema.of(
    "checks",
    "What may make this trace's figures wrong, and what it was not asked to record. A check that passes has no row.",
    trace_id=TRACE_ID,
    check=("text", "The check's fixed name."),
    level=("text", "`warning` if figures may be wrong, `note` if worth knowing, `missing` for an option left off."),
    count=("count", "How many events or places it concerns."),
    message=("text", "What was found, and what follows from it."),
    advice=("text", "What to do, or which capture option supplies what is missing."),
).shown_as("Trust checks")

_LEVELS = ("warning", "note", "missing")
_NOTABLE_SHARE = 0.01


class Check(NamedTuple):
    check: str
    level: str
    count: int | None  # type: ignore[assignment]
    message: str
    advice: str | None = None


def check_table(subject: Subject) -> Table:
    trace = subject.trace
    counts = {kind: count for kind, count, _ in trace.faults.tally()}
    checks = [*_of_the_file(trace, counts), *_of_times(trace, counts), *_of_device_work(trace), *_of_the_capture(trace)]
    checks.sort(key=lambda check: _LEVELS.index(check.level))
    return CHECKS.table({"trace_id": subject.trace_id, **check._asdict()} for check in checks)


def _of_the_file(trace: Trace, counts: dict[Damage, int]) -> Iterator[Check]:
    capture = trace.capture
    if Damage.CORRUPT_COMPRESSION in counts:
        message = say(
            "The compressed data is corrupt, so no checksum vouches for what was read, least of all its last events."
        )
        advice = say("Most often several ranks wrote to one path: give each its own file name.")
        yield Check("corrupt-compression", "warning", 1, message, advice)
    if capture.is_cut:
        placed = trace.events.placed(np.arange(len(trace.events)))
        kept = say("It holds no complete event.")
        if capture.last_good_ns is not None and len(placed):
            into = duration(capture.last_good_ns - int(trace.events.start[placed].min()))
            kept = say(
                "Its last good event is {into} into the trace, and steps that may lack events are marked partial.",
                into=into,
            )
        message = say("The file is cut short. {kept}", kept=kept)
        advice = say("Let the export finish, or copy it again.")
        yield Check("cut-file", "warning", 1, message, advice)
    elif Damage.TRUNCATED in counts or Damage.CUT_COMPRESSION in counts:
        yield Check("cut-file", "note", 1, say("The file is cut after its last event; closing fields may be lost."))
    lost = sum(counts.get(kind, 0) for kind in (Damage.UNREADABLE_TEXT, Damage.NOT_AN_EVENT, Damage.TRAILING_DATA))
    if capture.lost_bytes:
        message = say(
            "Events are missing: {bytes} of the file could not be read, so counts and totals are too low.",
            bytes=counted(capture.lost_bytes, "byte"),
        )
        advice = say("A crash or a faulty copy leaves such holes. Copy the file again, or record again.")
        yield Check("lost-bytes", "warning", counts.get(Damage.UNREADABLE_TEXT), message, advice)
    if lost and not (capture.lost_bytes and lost == counts.get(Damage.UNREADABLE_TEXT)):
        message = say("Text was skipped in {places}; events may be missing.", places=counted(lost, "place"))
        yield Check("skipped-text", "warning", lost, message)
    if rows := counts.get(Damage.SKIPPED_ROW):
        message = say("Skipped {rows}; events may be missing.", rows=counted(rows, "row"))
        yield Check("skipped-rows", "warning", rows, message)
    yield from (Check(each.check, each.level, None, each.message, each.advice) for each in capture.caveats)
    if repaired := sum(count for kind, count in counts.items() if kind.severity == "repaired"):
        places = counted(repaired, "place")
        message = say("Invalid JSON was repaired in {places}, at no loss of events.", places=places)
        if lost or capture.lost_bytes:
            message = say("Invalid JSON was also repaired in {places}.", places=places)
        yield Check("repaired", "note", repaired, message)
    if not len(trace.events) and not capture.is_cut:
        message = say("The trace holds no event with a duration.")
        advice = say("Check that the profiler was active while the work ran.")
        yield Check("empty", "warning", 0, message, advice)


def _of_times(trace: Trace, counts: dict[Damage, int]) -> Iterator[Check]:
    trust = trace.trust
    if count := counts.get(Damage.IMPOSSIBLE_START):
        message = say(
            "No valid start on {events}: counted, but in no span, so that time looks idle.",
            events=counted(count, "event"),
        )
        yield Check("impossible-start", "warning", count, message)
    if count := counts.get(Damage.IMPOSSIBLE_DURATION, 0) + counts.get(Damage.UNPAIRED, 0):
        message = say("No valid end on {events}: counted, but in no total of time.", events=counted(count, "event"))
        yield Check("unknown-end", "warning", count, message)
    if count := counts.get(Damage.OVERLONG_KERNEL):
        message = say(
            "{kernels} ran far past later work on the same stream. Device work totals {recorded} as recorded, "
            "which other figures use, and {clipped} clipped at the next start.",
            kernels=counted(count, "kernel"),
            recorded=duration(trust.work_ns),
            clipped=duration(trust.work_ns - trust.overlong_excess_ns),
        )
        advice = say("The driver stamped their ends late. Record again.")
        yield Check("overlong-kernels", "warning", count, message, advice)
    if count := trust.work_before_launch:
        message = say(
            "Device work starts before its own launch {times}: the host and device clocks disagree.",
            times=counted(count, "time"),
        )
        level = "warning" if count > _NOTABLE_SHARE * len(trace.events.work) else "note"
        yield Check("work-before-launch", level, count, message)
    if count := trust.crossing_slices:
        message = say(
            "{slices} overlapping another without nesting in it; all are kept.", slices=counted(count, "slice")
        )
        yield Check("crossing-slices", "note", count, message)


def _of_device_work(trace: Trace) -> Iterator[Check]:
    capture, trust = trace.capture, trace.trust
    if capture.missing_device_time:
        message = say("Device time is unknown: {why}.", why=capture.missing_device_time)
        option = None if capture.is_cut else _how_to(trace, "device")
        yield Check("no-device-time", "warning", trust.launches or None, message, option)
        return
    if capture.launch_evidence != "id":
        return
    if unrecorded := max((time.length for time in unrecorded_time(trace).values()), default=0):
        steps = Intervals.union_of(trace.steps.start, trace.steps.end)
        inside = max(int(time.within(steps.start, steps.end).sum()) for time in unrecorded_time(trace).values())
        level = "warning" if inside > 5 * _NOTABLE_SHARE * steps.length else "note"
        message = say(
            "For {time}, launched work was pending while the device shows nothing, as when earlier work is cut "
            "or lost from the file. That time is unrecorded, not idle.",
            time=duration(unrecorded),
        )
        advice = say("Synchronise before the profiler starts, and keep earlier steps when you cut a trace.")
        yield Check("unrecorded-work", level, None, message, advice)
    if count := trust.launches_without_work:
        share = count / trust.launches
        level = "warning" if share >= _NOTABLE_SHARE else "note"
        message = say(
            "No kernel for {count:,} of {launches} ({share}), so the device was busier than it looks.",
            count=count,
            launches=counted(trust.launches, "launch", "launches"),
            share=percent(share),
        )
        advice = say("Synchronise before the profiler stops, and record fewer steps so that its buffers do not fill.")
        yield Check("launches-without-kernels", level, count, message, advice)
    if (count := trust.work_without_launch) and not trace.steps.are_on_device:
        message = say(
            "No launch in the file for {events} ({time}): counted as busy time, but owned by no step.",
            events=counted(count, "device event"),
            time=duration(trust.work_without_launch_ns),
        )
        advice = say("Work queued before recording began is the usual cause: synchronise before the profiler starts.")
        yield Check("kernels-without-launches", "note", count, message, advice)
    launched = trust.work_ns - trust.work_without_launch_ns
    if launched and "operators" in trace.capture.options and not len(trace.events.of_kind(Kind.OP)):
        yield Check("no-operators", "missing", None, say("No operators."), _how_to(trace, "operators"))
    elif trust.attributed_work_ns < 0.9 * launched:
        message = say(
            "Only {share} of device time can be traced to an operator.",
            share=percent(trust.attributed_work_ns / trust.work_ns),
        )
        advice = say(
            "Kernels replayed from a graph have none. Record an eager run, with host activity, to see operators."
        )
        yield Check("unattributed-work", "note", None, message, advice)


def _of_the_capture(trace: Trace) -> Iterator[Check]:
    capture, events = trace.capture, trace.events
    if count := capture.lost_names:
        message = say("The writer replaced {names} with `unknown`.", names=counted(count, "name"))
        yield Check("lost-names", "note", count, message, _how_to(trace, "names"))
    frames = len(events.of_kind(Kind.PYTHON))
    if frames or capture.has_stacks:
        message = say("Stack recording was on, which inflates host time and can add idle time on the device.")
        advice = say("Take step times from a recording without stacks.")
        yield Check("stack-overhead", "note", frames or None, message, advice)
    lacks = {
        "steps": (trace.steps.method != "markers", say("No step markers.")),
        "device": (not trace.devices, say("No device activity: this is a CPU-only trace.")),
        "shapes": (not capture.has_shapes, say("No input shapes.")),
        "stacks": (
            not (frames or capture.has_stacks or is_sample(events).any()),
            say("No call stacks, so no source lines."),
        ),
        "memory": (not len(trace.memory.start), say("No memory events.")),
    }
    for feature, (is_missing, message) in lacks.items():
        if is_missing and feature in capture.options and not capture.is_cut:
            yield Check(f"no-{feature}", "missing", None, message, _how_to(trace, feature))


def _how_to(trace: Trace, feature: str) -> str | None:
    """The capture option that records `feature`, as a sentence."""
    option = trace.capture.options.get(feature)
    return capitalised(say("{phrase}.", phrase=option)) if option else None
