"""Each step's time, split so that the parts add up to it."""

import math
from collections.abc import Iterator

import numpy as np

from stepscope.analyses.activity import DEVICE_PARTS, UNRECORDED_COLLECTIVES, device_layers, host_work_layers
from stepscope.analyses.merging import stacked
from stepscope.analyses.set_aside import edge_notes
from stepscope.derive.nesting import outermost
from stepscope.derive.timed_steps import timed_steps
from stepscope.knowledge.pytorch_names import serving_batch
from stepscope.model.answer import TRACE_AND_RANK, Answer, Schema, Table
from stepscope.model.arrays import UNKNOWN, listed
from stepscope.model.intervals import partition
from stepscope.model.kinds import Role
from stepscope.model.message import say, sentences
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace

STEPS = Schema.of(
    "steps",
    "Each step, as each device saw it; as the host did where no device time was recorded.",
    **TRACE_AND_RANK,
    step=("id", "The marker's number, or else an ordinal from 0."),
    device_id=("id", "The device; unknown where the parts are the host's."),
    duration_ns=("ns", "The step's length: the sum of compute, communication, copy, unrecorded and idle."),
    compute_ns=("ns", "Time with a memset or a kernel other than a collective running; on the host, an operator."),
    communication_ns=("ns", "Time with a collective running and no compute; on the host, waiting for one."),
    copy_ns=("ns", "Time with only copies running; on the host they count as compute."),
    idle_ns=("ns", "The rest; on the host that is Python, and waiting."),
    unrecorded_ns=("ns", "Time in which launched work was pending, behind work that is not in the file."),
    host_duration_ns=("ns", "The marker's own length."),
    mode=("text", "For a serving loop: `prefill`, `decode` or `mixed`."),
    requests=("count", "For a serving loop, the requests in its batch."),
    set_aside=("text", "Why statistics leave it out: `warm-up`, `start-up`, `empty-tail`, `shutdown` or `partial`."),
    warm_up=("flag", "True for a slow first step."),
    partial=("flag", "True if it was recorded only in part, so that lost work reads as idle."),
    inferred=("flag", "True if the trace has no markers."),
    job_step=("id", "How many steps the process had taken before it; known under `stepscope record`."),
    cpu_ns=("ns", "The CPU time of the thread that takes the steps, where stepscope recorded it."),
    queued_ns=("ns", "How long that thread was ready to run but had no core."),
).hiding("warm_up", "partial", "inferred")
STATISTICS = Schema.of(
    "statistics",
    "Step times, without the steps set aside unless there are no others.",
    **TRACE_AND_RANK,
    mode=("text", "`all`, or one mode of a serving loop."),
    steps=("count", "How many steps these figures rest on."),
    median_ns=("ns", "The median step."),
    mean_ns=("ns", "The mean step."),
    min_ns=("ns", "The shortest step."),
    p90_ns=("ns", "The 90th percentile, by nearest rank; unknown under 10 steps."),
    p99_ns=("ns", "The 99th percentile, by nearest rank; unknown under 100 steps."),
    max_ns=("ns", "The longest step."),
).shown_as("Step statistics")
TABLES = (STEPS, STATISTICS)


def per_trace(subject: Subject) -> Answer:
    trace, steps = subject.trace, subject.trace.steps
    batches = batches_of(trace)
    chosen = np.flatnonzero(subject.chosen_steps)
    start, end, host_end = steps.start[chosen], steps.end[chosen], steps.host_end[chosen]
    partial, warm_up = steps.partial[chosen].astype(bool), subject.warm_up[chosen]
    columns = {
        "step": steps.number[chosen],
        "duration_ns": end - start,
        "host_duration_ns": listed(host_end - steps.host_start[chosen], host_end != UNKNOWN),
        "mode": [batches.get(row, (None, None))[0] for row in chosen.tolist()],
        "requests": [batches.get(row, (None, None))[1] for row in chosen.tolist()],
        "set_aside": [subject.set_aside.get(row) for row in chosen.tolist()],
        "warm_up": warm_up,
        "partial": partial,
    }
    timed = timed_steps(trace)
    for name, times in (("cpu_ns", timed.profiled.cpu[chosen]), ("queued_ns", timed.profiled.queued[chosen])):
        columns[name] = listed(np.nan_to_num(times).round().astype(np.int64), np.isfinite(times))
    if timed.first_job_step is not None:
        columns["job_step"] = steps.number[chosen] + timed.first_job_step
    shared = {"trace_id": subject.trace_id, "rank": subject.identity.rank, "inferred": steps.method != "markers"}
    sides = {device: device_layers(trace, work) for device, work in trace.work_by_device.items()}
    tables = []
    for device, layers in sides.items() or [(None, host_work_layers(trace))]:
        parts = {f"{name}_ns": part for name, part in zip(DEVICE_PARTS, partition(layers, start, end), strict=True)}
        tables.append(STEPS.filled(columns | parts, device_id=device, **shared))
    return Answer([stacked(tables), _statistics(subject, batches)], [*_notes(subject)])


def batches_of(trace: Trace) -> dict[int, tuple[str | None, int | None]]:
    events = trace.events
    rows = outermost(events, events.with_role(Role.ITERATION))
    rows = rows[events.step[rows] >= 0]
    named = zip(events.step[rows].tolist(), trace.names.take(events.name[rows]), strict=True)
    batches: dict[int, tuple[str | None, int | None]] = {}
    for step, name in named:
        batch = serving_batch(name)
        if (earlier := batches.setdefault(step, batch)) != batch:
            batches[step] = (batch[0] if earlier[0] == batch[0] else "mixed", None)
    return batches


def _statistics(subject: Subject, batches: dict[int, tuple[str | None, int | None]]) -> Table:
    steps = subject.trace.steps
    groups = {"all": subject.typical_steps.tolist()} if len(subject.typical_steps) else {}
    for step in np.flatnonzero(subject.chosen_steps & (steps.partial == 0) & (steps.edge == 0)).tolist():
        if mode := batches.get(step, (None,))[0]:
            groups.setdefault(mode, []).append(step)
    rows = []
    for mode, members in groups.items():
        length = np.sort((steps.end - steps.start)[members])
        row = {"mode": mode, "steps": len(length), "min_ns": int(length[0]), "max_ns": int(length[-1])}
        row |= {"median_ns": round(float(np.median(length))), "mean_ns": round(float(length.mean()))}
        for percentile, least_steps in ((90, 10), (99, 100)):
            if len(length) >= least_steps:
                row[f"p{percentile}_ns"] = int(length[math.ceil(len(length) * percentile / 100) - 1])
        rows.append(row)
    return STATISTICS.table(rows, trace_id=subject.trace_id, rank=subject.identity.rank)


def _notes(subject: Subject) -> Iterator[str]:
    trace = subject.trace
    if trace.steps.method == "window":
        yield subject.lacks(say("No steps were marked or found, so the whole trace is one window"), "steps")
    elif trace.steps.method == "repetition" and len(trace.steps) == 1:
        yield say("The step is the one iteration that the server marked.")
    elif trace.steps.method == "repetition":
        yield say("Steps are inferred from repetition, since the trace has no markers.")
    yield from edge_notes(subject)
    if trace.capture.missing_device_time:
        yield say("Device time is unknown, as {why}; the parts are the host's.", why=trace.capture.missing_device_time)
    if len(trace.events.with_role(Role.ITERATION)):
        yield say("Time that requests spend queued is not in a trace; a pause between batches counts as idle.")
    if trace.capture.lacks_collectives:
        yield sentences(UNRECORDED_COLLECTIVES, say("It reads as 0 here, and its time is in compute and idle."))
