"""Limits on a step's time and its parts, and on memory."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from stepscope.analyses.activity import device_layers, host_work_layers
from stepscope.analyses.comms import compute as comms
from stepscope.analyses.memory import compute as memory
from stepscope.analyses.step_statistics import LEAST_FOR_PERCENTILE
from stepscope.analyses.steps import compute as steps
from stepscope.budget import evidence
from stepscope.budget.evidence import Reading
from stepscope.budget.format import Limit
from stepscope.derive.steps import launches_that_run
from stepscope.derive.timed_steps import unprofiled_steps_of
from stepscope.findings import preconditions
from stepscope.model.arrays import Array
from stepscope.model.intervals import partition
from stepscope.model.kinds import Family
from stepscope.model.message import joined, say, sentences, term
from stepscope.model.subject import Subject
from stepscope.model.units import counted

_WORDS = {"median": term("median"), "mean": term("mean"), "min": term("minimum"), "max": term("maximum")}


def over_steps(subject: Subject, values: Array, statistic: str, whole: Array | None = None) -> Reading:
    """A statistic of one value for each step; with `whole`, of their shares of it."""
    if len(values) < (least := LEAST_FOR_PERCENTILE.get(statistic, 1)):
        return Reading(doubt=preconditions.too_few_steps(statistic, least, len(values)))
    if whole is not None and not whole.all():
        return Reading(doubt=say("A step has no length, so it has no shares."))
    if statistic == "mean" and whole is not None:
        value = float(values.sum() / whole.sum())
    else:
        value = _statistic(np.sort(values if whole is None else values / whole), statistic)
    basis = [
        say("{statistic} of {steps}", statistic=_WORDS.get(statistic, statistic), steps=counted(len(values), "step"))
    ]
    aside = int(subject.chosen_steps.sum()) - len(values)
    if aside and len(values) == len(subject.typical_steps):
        basis.append(say("{count} set aside", count=aside))
    if subject.trace.steps.method == "repetition":
        basis.append(say("inferred from repetition"))
    return Reading(int(value) if value.is_integer() else value, joined(", ", basis))


def _statistic(ordered: Array, statistic: str) -> float:
    if statistic in ("mean", "median"):
        return float(ordered.mean() if statistic == "mean" else np.median(ordered))
    percent = {"min": 0, "p90": 90, "p99": 99, "max": 100}[statistic]
    return float(ordered[max(-(-len(ordered) * percent // 100) - 1, 0)])


def _on(device: int | None, reading: Reading) -> Reading:
    side = say("the host") if device is None else say("device {device}", device=device)
    return replace(reading, basis=joined(", ", [side, reading.basis]))


def step_time(subject: Subject, limit: Limit) -> Iterator[Reading]:
    if doubt := evidence.why_steps_incomplete(subject) or evidence.why_durations_wrong(subject):
        yield Reading(doubt=doubt)
        return
    found, rows, mode = subject.trace.steps, subject.typical_steps, limit.settings["mode"]
    if mode == "all" and (unprofiled := _unprofiled_step_time(subject, limit.settings["statistic"])):
        yield unprofiled
        return
    if mode != "all":
        numbers = [row["step"] for row in steps.per_trace(subject)["steps"].where(mode=mode, partial=False)]
        rows = np.flatnonzero(np.isin(found.number, numbers))
    if not len(rows):
        yield Reading(doubt=say("No whole step is a serving loop's `{mode}`.", mode=mode))
        return
    reading = over_steps(subject, (found.end - found.start)[rows], limit.settings["statistic"])
    # A step lasts until its device work is done, which may be long after its marker.
    yield replace(reading, doubt=reading.doubt or preconditions.why_no_device_time(subject), is_lower_bound=True)


def _unprofiled_step_time(subject: Subject, statistic: str) -> Reading | None:
    timed = unprofiled_steps_of(subject)
    if not timed or len(timed) < LEAST_FOR_PERCENTILE.get(statistic, 1):
        return None
    value = _statistic(np.sort(timed.length), statistic)
    if statistic == "max":  # a stall among the profiled steps counts too
        profiled = (subject.trace.steps.end - subject.trace.steps.start)[subject.typical_steps]
        value = max(value, float(profiled.max() - max(np.median(profiled) - np.median(timed.length), 0)))
    word = _WORDS.get(statistic, statistic)
    return Reading(round(value), say("{statistic} of {count:,} unprofiled steps", statistic=word, count=len(timed)))


def _part(subject: Subject, limit: Limit, device: int | None, part: Array) -> Reading:
    found = subject.trace.steps
    whole = (found.end - found.start)[subject.typical_steps] if limit.dimension == "share" else None
    return _on(device, over_steps(subject, part, limit.settings["statistic"], whole))


def idle(subject: Subject, limit: Limit) -> Iterator[Reading]:
    trace, on_host = subject.trace, limit.settings["on"] == "host"
    if on_host:
        doubt = preconditions.why_no_operators(subject) if trace.capture.classifies_events else None
    elif doubt := evidence.why_not_recorded(subject, "device"):
        doubt = sentences(doubt, "" if trace.devices else say('For the host\'s figure, add `on = "host"`.'))
    if doubt := doubt or evidence.why_steps_incomplete(subject) or evidence.why_durations_wrong(subject):
        yield Reading(doubt=doubt)
        return
    start, end = (edge[subject.typical_steps] for edge in (trace.steps.start, trace.steps.end))
    for device, work in [(None, None)] if on_host else trace.work_by_device.items():
        layers = host_work_layers(trace) if work is None else device_layers(trace, work)
        *_, unrecorded, part = partition(layers, start, end)
        if unrecorded.sum() > (end - start).sum() / 100:
            doubt = say("Some of the device's activity was not recorded, so its idle time is unknown.")
            yield _on(device, Reading(doubt=doubt))
        else:
            yield _part(subject, limit, device, part)


def exposed_communication(subject: Subject, limit: Limit) -> Iterator[Reading]:
    trace, events, typical = subject.trace, subject.trace.events, subject.typical_steps
    doubt = evidence.why_not_recorded(subject, "collectives")
    if doubt := doubt or evidence.why_steps_incomplete(subject) or evidence.why_durations_wrong(subject):
        yield Reading(doubt=doubt)
        return
    _, answer = comms.per_trace(subject)
    numbers = set(trace.steps.number[typical].tolist())
    rows = [row for row in answer["overlap"].rows() if row["step"] in numbers]
    if not any(row["communication_total_ns"] for row in rows):
        lack = say("No collective was recorded in these steps")
        yield Reading(doubt=subject.advised(lack, "" if trace.work_by_device else "device"))
        return
    lost, launches = (
        int(np.isin(events.step[each], typical).sum())
        for each in (evidence.lost_launches(trace), launches_that_run(events))
    )
    collectives = np.flatnonzero(events.family == int(Family.COMMUNICATION))
    collectives = collectives[np.isin(events.step[collectives], [-1, *typical])]
    if len(events.timed(collectives)) < len(collectives):
        doubt = say("Some collectives have no valid start or end: record again.")
    elif lost > evidence.NOTABLE_SHARE * launches:
        doubt = evidence.lost_kernels(lost)
    for device in dict.fromkeys(row["device_id"] for row in rows):
        reading = _part(subject, limit, device, np.array([r["exposed_ns"] for r in rows if r["device_id"] == device]))
        yield replace(reading, doubt=reading.doubt or doubt)


def peak_memory(subject: Subject, limit: Limit) -> Iterator[Reading]:
    if doubt := evidence.why_not_recorded(subject, "memory"):
        yield Reading(doubt=doubt)
        return
    answer, of, on_host = memory.per_trace(subject, limit=2), limit.settings["of"], limit.settings["on"] == "host"
    peaks = [row for row in answer["peaks"].rows() if (row["device_id"] is None) == on_host]
    if not peaks and on_host:
        yield Reading(doubt=say("No allocation on the host was recorded in these steps."))
    elif not peaks:
        lack = say("No allocation on a device was recorded in these steps.")
        yield Reading(doubt=sentences(lack, say('For the host\'s figure, add `on = "host"`.')))
    for peak in peaks:
        value = peak[{"allocated": "allocated_bytes", "reserved": "max_reserved_bytes", "increase": "change_bytes"}[of]]
        doubt, instead = None, say('To limit that, add `of = "increase"`.')
        if of == "increase":
            value = max(value, 0)
        elif peak["allocated_bytes"] is None:
            lack = say("This trace has no totals of memory, so only the change since the capture began is known.")
            value, doubt = max(peak["change_bytes"], 0), sentences(lack, instead)
        elif on_host and not subject.trace.capture.counts_earlier_host_memory:
            lack = say("Only the increase in host memory since profiling began is recorded.")
            value, doubt = peak["allocated_bytes"], sentences(lack, instead)
        elif value is None or (of == "reserved" and value < peak["allocated_bytes"]):
            value, doubt = peak["allocated_bytes"], say("This trace does not say how much memory was reserved.")
        elif peak["allocated_bytes"] < (peak["captured_bytes"] or 0):
            doubt = say("The allocator counted less at the peak than the trace shows alive, so its totals are suspect.")
        yield _on(peak["device_id"], Reading(value, peak["operator"] or "", doubt, is_lower_bound=True))
