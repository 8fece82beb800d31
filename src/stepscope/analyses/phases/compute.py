"""The phases of a step: in total, per step and by type of event."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from stepscope.analyses.merging import concatenated, largest_first, stacked, totalled
from stepscope.analyses.phases.annotations import ANNOTATIONS, annotation_table, merge_annotations
from stepscope.analyses.set_aside import counted_by_reason
from stepscope.derive.phases import Phases, find_phases, host_windows
from stepscope.derive.samples import is_sample
from stepscope.derive.side_work import side_work_of
from stepscope.model.answer import (
    TRACE_AND_DEVICE,
    TRACE_ID,
    Answer,
    ColumnSpecs,
    Schema,
    Table,
    Unit,
    grouped,
)
from stepscope.model.arrays import Ids, Times, follow, is_any, present
from stepscope.model.intervals import Intervals, covered_by
from stepscope.model.kinds import FIRST_WORK_KIND, Kind, Phase, Role
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.model.units import counted, duration, share_of

_PARTS = [f"{phase.name.lower()}_ns" for phase in Phase]
_OCCASIONAL = (Phase.EVALUATION, Phase.CHECKPOINT)  # only shown where they occur
_PHASE: tuple[Unit, str] = (
    "text",
    "`data-loading`, `forward`, `backward`, `optimizer`, `evaluation`, `checkpoint` or `other`.",
)
_STEP: tuple[Unit, str] = ("id", "The step's number.")
_CATEGORY: tuple[Unit, str] = ("text", "The type of event, in the producer's own word.")
_KIND: tuple[Unit, str] = ("text", "Its kind, as in the `events` table.")


def _part_columns(description: str) -> ColumnSpecs:
    words = ["in data loading", "in the forward pass", "in the backward pass", "in the optimizer", "in no phase"]
    words += ["in evaluation", "in saving a checkpoint"]
    return {name: ("ns", description.format(word)) for name, word in zip(_PARTS, words, strict=True)}


PHASES = Schema.of(
    "phases",
    "Each phase over all chosen steps, also those that averages leave out.",
    phase=_PHASE,
    calls=("count", "How many stretches of it began in a step; unknown for `other`, which is the rest."),
    steps=("count", "The number of steps, counted once for each worker."),
    host_ns=("ns", "Its time on the host."),
    host_per_step_ns=("ns", "The same, in the mean step."),
    host_share=("share", "Its part of the steps' host time."),
    device_ns=("ns", "How long devices were busy with the work that it launched."),
    device_per_step_ns=("ns", "The same, in the mean step."),
    device_share=("share", "Its part of the phases' device time."),
)
HOST_STEPS = Schema.of(
    "host_steps",
    "Each step on the host, split exactly.",
    trace_id=TRACE_ID,
    step=_STEP,
    host_duration_ns=("ns", "The step's length on the host, which is the sum of the parts."),
    **_part_columns("Host time {}."),
).shown_as("Host time by step")
DEVICE_STEPS = Schema.of(
    "device_steps",
    "Each step's work on each device, by the phase that launched it.",
    **TRACE_AND_DEVICE,
    step=_STEP,
    total_ns=("ns", "The sum of the parts, which counts twice where two phases' work overlaps."),
    **_part_columns("How long the device was busy with work launched {}."),
).shown_as("Device time by step")
EVENT_TYPES = Schema.of(
    "event_types",
    "Each type of event against phase. Nested and concurrent events count once.",
    category=_CATEGORY,
    kind=_KIND,
    calls=("count", "How many such events the steps hold."),
    total_ns=("ns", "The sum of the parts."),
    **_part_columns("The time that they cover {}."),
)
EVENT_PHASES = Schema.of(
    "event_phases",
    "The cells of `event_types`, with their counts.",
    category=_CATEGORY,
    kind=_KIND,
    phase=_PHASE,
    calls=("count", "How many such events began in the phase, or were launched in it."),
    total_ns=("ns", "The time that such events cover in the phase."),
    share=("share", "Its part of the type's time."),
).shown_as("Event types by phase")
TABLES = (PHASES, HOST_STEPS, DEVICE_STEPS, EVENT_TYPES, EVENT_PHASES, ANNOTATIONS)


def per_trace(subject: Subject) -> Answer:
    trace = subject.trace
    phases = find_phases(trace)
    stretches = [Intervals(phases.start[phases.phase == each], phases.end[phases.phase == each]) for each in Phase]
    host, device = _host_steps(subject, stretches), _device_steps(subject, phases)
    calls = np.bincount(phases.phase[follow(subject.chosen_steps, phases.step, False)], minlength=len(Phase))
    totals = PHASES.table(
        {
            "phase": phase.label,
            "calls": None if phase == Phase.OTHER else int(calls[phase]),
            "steps": int(subject.chosen_steps.sum()),
            "host_ns": sum(host.columns[part]) if len(host) else None,
            "device_ns": sum(device.columns[part]) if len(device) else None,
        }
        for phase, part in zip(Phase, _PARTS, strict=True)
        if len(host) or len(device)
    )
    cells = _event_phases(subject, phases, stretches)
    return Answer([totals, host, device, cells, annotation_table(subject)], [*_notes(subject, phases)])


def merge(answers: Sequence[Answer]) -> Answer:
    whole = concatenated(answers)
    totals = totalled(whole["phases"], ["phase"]).rows()
    found = {row["phase"] for row in totals if row["host_ns"] or row["device_ns"]}
    absent = [str(phase.label) for phase in _OCCASIONAL if phase.label not in found]
    totals = sorted((row for row in totals if row["phase"] not in absent), key=lambda row: row["phase"] == "other")
    for side in ("host", "device"):
        everything = sum(row[f"{side}_ns"] or 0 for row in totals)
        # A worker that recorded nothing on this side must not lower the mean.
        steps = sum(row["steps"] for row in whole["phases"].where(phase="other") if row[f"{side}_ns"] is not None)
        for row in totals:
            row[f"{side}_share"] = share_of(time := row[f"{side}_ns"], everything)
            row[f"{side}_per_step_ns"] = None if time is None else round(time / steps)

    cells = totalled(whole["event_phases"], ["category", "kind", "phase"]).rows()
    part_of = {phase.label: part for phase, part in zip(Phase, _PARTS, strict=True)}
    types = []
    for same in grouped(cells, "category", "kind"):
        parts = dict.fromkeys(_PARTS, 0) | {part_of[cell["phase"]]: cell["total_ns"] for cell in same}
        types.append(same[0] | parts | {key: sum(cell[key] for cell in same) for key in ("calls", "total_ns")})
        for cell in same:
            cell["share"] = share_of(cell["total_ns"], types[-1]["total_ns"])
    split = [whole["host_steps"], whole["device_steps"], largest_first(EVENT_TYPES.table(types), "total_ns")]
    split = [Table(each.schema.hiding(*(part_of[phase] for phase in absent)), each.columns) for each in split]
    tables = [PHASES.table(totals), *split, EVENT_PHASES.table(cells)]
    return Answer([*tables, merge_annotations(whole["annotations"])], whole.notes)


def _split(stretches: list[Intervals], start: Times, end: Times) -> list[Times]:
    """The time of each window in each phase. The stretches do not overlap, and `other` has none."""
    parts = [each.within(start, end) for each in stretches]
    parts[Phase.OTHER] = end - start - np.delete(parts, Phase.OTHER, axis=0).sum(axis=0)
    return parts


def _in_steps(subject: Subject, rows: Ids) -> Ids:
    return rows[follow(subject.chosen_steps, subject.trace.events.step[rows], False)]


def _host_steps(subject: Subject, stretches: list[Intervals]) -> Table:
    trace, chosen = subject.trace, subject.chosen_steps
    events = trace.events
    if not ((trace.track_device < 0)[events.track] & (events.role != int(Role.PROFILER))).any():
        return HOST_STEPS.table([])
    start, end = (column[chosen] for column in host_windows(trace))
    parts = dict(zip(_PARTS, _split(stretches, start, end), strict=True))
    columns = {"step": trace.steps.number[chosen], "host_duration_ns": end - start, **parts}
    return HOST_STEPS.filled(columns, trace_id=subject.trace_id)


def _device_steps(subject: Subject, phases: Phases) -> Table:
    trace, events, chosen = subject.trace, subject.trace.events, subject.chosen_steps
    tables = [DEVICE_STEPS.table([])]
    for device, work in trace.work_by_device.items() if trace.capture.launch_evidence == "id" else ():
        work = _in_steps(subject, work)
        cell = events.step[work].astype(np.int64) * len(Phase) + phases.of_event[work]
        busy = covered_by(cell, events.start[work], events.end(work), len(chosen) * len(Phase))
        parts = dict(zip(_PARTS, busy.reshape(-1, len(Phase))[chosen].T, strict=True))
        columns = {"step": trace.steps.number[chosen], "total_ns": sum(parts.values()), **parts}
        tables.append(DEVICE_STEPS.filled(columns, trace_id=subject.trace_id, device_id=device))
    return stacked(tables)


def _event_phases(subject: Subject, phases: Phases, stretches: list[Intervals]) -> Table:
    trace = subject.trace
    events = trace.events
    # Steps, phases, modules and frames are the structure that the other events are sorted into.
    counts = (events.kind > int(Kind.PHASE)) & ~is_any(events.role, int(Role.MODULE), int(Role.PROFILER))
    counts &= ~is_sample(events)
    counts &= (trace.track_device < 0)[events.track] | (events.kind >= int(FIRST_WORK_KIND))
    if trace.capture.launch_evidence != "id":
        counts[events.work] = False
    rows = events.placed(_in_steps(subject, np.flatnonzero(counts)))
    key = events.category[rows].astype(np.int64) * len(Kind) + events.kind[rows]
    types = present(key, int(key.max(initial=0)) + 1)
    number = np.searchsorted(types, key)
    cell, size = number * len(Phase) + phases.of_event[rows], len(types) * len(Phase)
    calls = np.bincount(cell, minlength=size).reshape(-1, len(Phase))
    times = covered_by(cell, events.start[rows], events.end(rows), size).reshape(-1, len(Phase))
    # An annotation can span several phases, so it is cut at their edges.
    for index in np.flatnonzero(types % len(Kind) == Kind.ANNOTATION).tolist():
        covered = events.covered(rows[number == index])
        times[index] = [part.sum() for part in _split(stretches, covered.start, covered.end)]
    return EVENT_PHASES.table(
        {
            "category": trace.names[types[index] // len(Kind)] or None,
            "kind": Kind(types[index] % len(Kind)).label,
            "phase": Phase(phase).label,
            "calls": int(calls[index, phase]),
            "total_ns": int(times[index, phase]),
        }
        for index, phase in np.argwhere(calls + times).tolist()
    )


def _notes(subject: Subject, phases: Phases) -> Iterator[str]:
    trace = subject.trace
    events, capture = trace.events, trace.capture
    if (phases.of_event[events.work] != Phase.OTHER).any() and len(trace.device_operators):
        yield say("Device work takes its phase from its operator's scopes, and a fusion has those of one part.")
    elif not len(phases.start):
        yield say("This trace has no operators or marks that tell phases apart, so all of its time is `other`.")
    elif not phases.are_marked:
        yield say("The trace does not mark the forward pass, so it was worked out from operators.")
    if side_work_of(trace).is_evaluation_inferred:
        yield say("Forward passes that no backward pass follows were taken for evaluation.")
    if side_work_of(trace).is_checkpoint_inferred:
        yield say("A pause that begins by taking the model's state_dict() was taken for a checkpoint.")
    if trace.steps.method == "window" and "steps" in capture.options:
        yield say("No steps were found, so the whole trace is taken as one: {option}.", option=capture.options["steps"])
    if capture.missing_device_time:
        yield say("Device time is unknown: {why}.", why=capture.missing_device_time)
    elif len(events.work) and capture.launch_evidence != "id":
        yield say("Device time by phase is unknown: nothing ties this device's work to single operators.")
    elif subject.step_ranges is None and len(stray := events.work[events.step[events.work] < 0]):
        count, time = counted(len(stray), "device event"), duration(int(events.known_duration(stray).sum()))
        yield say("Left out, as launched in no step: {events} lasting {time}.", events=count, time=time)
    if steps := counted_by_reason(Counter(subject.set_aside.values())):
        yield say("These figures include {steps}. Choose others with --steps.", steps=steps)
