"""What was profiled, whether to trust it, how long a step takes, and where that time goes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from stepscope.analyses.activity import DEVICE_PARTS, HOST_PARTS, device_layers, host_layers
from stepscope.analyses.checks import CHECKS, check_table
from stepscope.analyses.inference import tables as inference_tables
from stepscope.analyses.inventory import DAMAGE, TRACES, damage_table, trace_table
from stepscope.analyses.kernels import compute as kernels
from stepscope.analyses.merging import stacked, summed
from stepscope.analyses.operator_totals import calls_of
from stepscope.analyses.ops import compute as ops
from stepscope.analyses.replay_report import (
    REPLAY,
    replay_table,
    sampled_rank,
    trust_warnings,
    uncertainty_notes,
    unprofiled_notes,
    with_replay_checks,
)
from stepscope.analyses.serving import REQUESTS, requests_table
from stepscope.analyses.set_aside import REASONS, count_column
from stepscope.analyses.step_statistics import STATISTICS, statistics_table
from stepscope.analyses.summary.conclusion import CONCLUSION, conclusion_table, idle_notes, idle_share_of
from stepscope.analyses.summary.other_inputs import INPUTS
from stepscope.analyses.summary.strangers import stranger_checks
from stepscope.derive.iterations import batches_of, iterations_of
from stepscope.derive.requests import between_steps, ran_side_by_side
from stepscope.derive.timed_steps import timed_steps, unprofiled_steps_of
from stepscope.findings.candidate import Case
from stepscope.findings.exception import Raised, first_raised, raised_in
from stepscope.findings.proposing import Proposals, proposals
from stepscope.findings.ranking import Search, findings
from stepscope.model.answer import TRACE_ID, Answer, Row, Schema, Table
from stepscope.model.cores import on_spare_cores, side_by_side
from stepscope.model.finding import Finding
from stepscope.model.intervals import partition
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.replay.rank import Rank
from stepscope.replay.ranks import Ranks
from stepscope.replay.representatives import Representatives

if TYPE_CHECKING:
    from stepscope.analyses.inference.worker import Worker

DEVICES = Schema.of(
    "devices",
    "Each device's time, from its first event to its last. Times are unknown where its work was not recorded.",
    trace_id=TRACE_ID,
    device_id=("id", "The device's number in its process."),
    name=("text", "The device's model."),
    span_ns=("ns", "From the start of its first work to the end of its last: busy, unrecorded and idle."),
    busy_ns=("ns", "Time with any kernel, copy or memset running; overlap counts once."),
    idle_ns=("ns", "Time with nothing running."),
    compute_ns=("ns", "Time with a memset, or a kernel other than a collective, running."),
    communication_ns=("ns", "Time with a collective running and no compute."),
    copy_ns=("ns", "Time with only copies running."),
    unrecorded_ns=("ns", "Time in which launched work was pending, behind work that is not in the file."),
).shown_as(of_devices=True)
STEP_TIME = Schema.of(
    "step_time",
    "How long a step takes, without the steps set aside unless there are no others.",
    trace_id=TRACE_ID,
    method=("text", "`markers`; `repetition` if steps were inferred; `window` if the whole trace is taken as one."),
    anchor=("text", "The event whose repetition gave inferred steps."),
    steps=("count", "The number of steps that these figures rest on."),
    partial_steps=("count", "The number of steps that were recorded only in part."),
    warm_up_steps=("count", "The number of first steps set aside as far slower than all later ones."),
    complete=("flag", "False if only partial steps were left to measure."),
    median_ns=("ns", "The median step."),
    mean_ns=("ns", "The mean step."),
    min_ns=("ns", "The shortest step."),
    max_ns=("ns", "The longest step."),
    stdev_ns=("ns", "The standard deviation; unknown for one step."),
    start_up_steps=("count", "1 if the first step is set aside for start-up that the others lack."),
    empty_tail_steps=("count", "1 if the last step is set aside for time at its end with nothing recorded."),
    shutdown_steps=("count", "1 if the last step is set aside because the program ended in it."),
    shared=("flag", "True if requests ran side by side, so that a step may hold several."),
    idle_ns=("ns", "For a server that `record` watched, all its idle time between requests. That is in no step."),
    idle_share=("share", "That time's part of the whole, from the first step to the last."),
    unprofiled_steps=("count", "How many steps were timed with the profiler off; unknown if too few were."),
    unprofiled_median_ns=("ns", "Their median."),
    unprofiled_mean_ns=("ns", "Their mean, without a lone stall."),
    unprofiled_min_ns=("ns", "The shortest of them."),
    unprofiled_max_ns=("ns", "The longest."),
    first_job_step=("id", "The job's own number, from 0, for the first profiled step that the figures rest on."),
)
BREAKDOWN = Schema.of(
    "breakdown",
    "The mean step, split once as each device saw it and once as the host did.",
    trace_id=TRACE_ID,
    device_id=("id", "The device; unknown for the host."),
    part=("text", "What was going on. An instant that fits several parts goes to the first."),
    mean_ns=("ns", "Its time in the mean step."),
    share=("share", "Its part of the step."),
).shown_as("Step breakdown")
MODES = STATISTICS.shown_as("Steps by mode")
TABLES = (
    DEVICES,
    STEP_TIME,
    BREAKDOWN,
    kernels.KERNELS,
    ops.OPS,
    CHECKS,
    DAMAGE,
    TRACES,
    REPLAY,
    CONCLUSION,
    MODES,
    REQUESTS,
    inference_tables.MODES,
    inference_tables.SERVING,
    INPUTS,
)


@dataclass(frozen=True)
class _SummaryPart:
    """Of one trace or several."""

    answer: Answer
    kernels: Table
    replayed: list[tuple[Rank, Proposals, list[str]]]
    idle_share: float
    raised: list[Raised | None]  # for each trace
    iterations: "list[Worker]"


def per_trace(subject: Subject, *, source_root: str | None = None) -> _SummaryPart:
    def diagnose() -> list[tuple[Rank, Proposals, list[str]]]:
        sample = sampled_rank(subject)
        return [(sample[0], *proposals(Case(subject, *sample, source_root, subject.typical_steps)))] if sample else []

    rows = len(subject.trace.events)
    makers: list[Callable[[Subject], Table]]
    makers = [_devices, _operators, partial(kernels.kernel_sums, with_details=False), _breakdown, _step_time]
    makers += [check_table, damage_table, trace_table, _modes, requests_table]
    replayed, tables = side_by_side(
        diagnose, lambda: on_spare_cores(lambda make: make(subject), makers, rows), rows=rows
    )
    devices, operators, kernel_sums, *others = tables
    return _SummaryPart(
        Answer([devices, operators, *others]),
        kernel_sums,
        replayed,
        idle_share_of(subject),
        [raised_in(subject, source_root)],
        _iterations(subject),
    )


def split_replay(part: _SummaryPart) -> tuple[_SummaryPart, Rank | None, dict[str, float]]:
    if not part.replayed:
        return part, None, {}
    [(rank, proposed, _)] = part.replayed
    return replace(part, replayed=[]), rank, {code: each.amount_ns for code, each in proposed.items()}


def combine(parts: Sequence[_SummaryPart], **_: Any) -> _SummaryPart:
    return _SummaryPart(
        summed([part.answer for part in parts], ops=ops.KEYS),
        kernels.combine_kernels([part.kernels for part in parts]),
        [each for part in parts for each in part.replayed],
        min(part.idle_share for part in parts),
        [each for part in parts for each in part.raised],
        [each for part in parts for each in part.iterations],
    )


def merge(parts: Sequence[_SummaryPart], representatives: Representatives | None = None, **_: Any) -> Answer:
    job = combine(parts)
    whole = job.answer
    pooled = {
        "kernels": kernels.merge_kernels(job.kernels),
        "ops": ops.merge_operators(whole["ops"]),
        "replay": REPLAY.table([]),
        "inputs": INPUTS.table([]),
    }
    served = _inference(job.iterations)
    pooled |= {name: served[name] for name in ("modes", "serving")}
    found, notes, search = list[Finding](), list[str](), None
    if replayed := job.replayed:
        ranks = Ranks([rank for rank, _, _ in replayed], representatives)
        pooled["replay"], search = replay_table(ranks), findings(ranks, [each for _, each, _ in replayed])
        found = search.findings
        checks = stacked([stranger_checks(whole["traces"], ranks), whole["checks"]])
        pooled["checks"] = with_replay_checks(checks, pooled["replay"])
        notes = [*uncertainty_notes(ranks)] if any(each.saving_ns for each in found) else []
        if any(each.saving_ns for each in found) or not ranks.is_like_unprofiled:
            notes += unprofiled_notes(ranks)
        notes += dict.fromkeys(failure for _, _, failures in replayed for failure in failures)
    if raised := first_raised(job.raised, len(job.raised)):
        found = raised + found
        search = (search or Search([], [], False, False))._replace(findings=found)
    idle = job.idle_share
    left_out = representatives.given - len(representatives.chosen) if representatives else 0
    pooled["conclusion"] = conclusion_table(
        search, whole["step_time"], whole["breakdown"], pooled["replay"], idle, left_out
    )
    notes += idle_notes(idle, found)
    tables = [pooled[schema.name] if schema.name in pooled else whole[schema.name] for schema in TABLES]
    return Answer(tables, [*trust_warnings(pooled["replay"]), *notes], found)


def _iterations(subject: Subject) -> "list[Worker]":
    if not len(iterations_of(subject.trace)):
        return []
    from stepscope.analyses.inference.compute import per_trace  # only a server pays for this import

    return [per_trace(subject)]


def _inference(workers: "list[Worker]") -> Answer:
    if not workers:
        return Answer.empty(inference_tables.TABLES)
    from stepscope.analyses.inference.compute import merge

    return merge(workers)


def _devices(subject: Subject) -> Table:
    trace, rows = subject.trace, []
    for device in trace.devices:
        row: Row = {"device_id": device.id, "name": device.name}
        work = subject.chosen(trace.work_by_device.get(-1 if device.id is None else device.id, np.zeros(0, int)))
        if len(work):
            start, end = trace.events.start[work].min(keepdims=True), trace.events.end(work).max(keepdims=True)
            parts = [int(part[0]) for part in partition(device_layers(trace, work), start, end)]
            row |= {f"{name}_ns": part for name, part in zip(DEVICE_PARTS, parts, strict=True)}
            row |= {"span_ns": sum(parts), "busy_ns": sum(parts[:3])}
        rows.append(row)
    return DEVICES.table(rows, trace_id=subject.trace_id)


def _operators(subject: Subject) -> Table:
    """Its title says whether the trace tells operators from other slices."""
    title = say("Top operators, in total") if subject.trace.capture.classifies_events else say("Top slices, in total")
    table = ops.operator_table(subject, list(calls_of(subject)))
    return Table(table.schema.shown_as(title), table.columns)


def _step_time(subject: Subject) -> Table:
    steps, typical = subject.trace.steps, subject.typical_steps
    if not len(typical):
        return STEP_TIME.table([])
    length = (steps.end - steps.start)[typical]
    reasons = Counter(why for row, why in subject.set_aside.items() if why == "partial" or row not in typical)
    row: Row = {
        "method": steps.method,
        "anchor": steps.anchor,
        "shared": ran_side_by_side(subject.trace),
        "steps": len(typical),
        **{count_column(reason): reasons[reason] for reason in REASONS},
        "complete": not steps.partial[typical].any(),
        "median_ns": round(float(np.median(length))),
        "mean_ns": round(float(length.mean())),
        "min_ns": int(length.min()),
        "max_ns": int(length.max()),
        "stdev_ns": round(float(length.std(ddof=1))) if len(length) > 1 else None,
    }
    if idle := between_steps(subject.trace).length:
        row |= {"idle_ns": idle, "idle_share": idle / int(steps.end[-1] - steps.start[0])}
    if unprofiled := unprofiled_steps_of(subject):
        times = unprofiled.length
        figures = {"median": np.median(times), "min": times.min(), "max": times.max()}
        figures["mean"] = unprofiled.without_lone_stall.length.mean()
        row |= {f"unprofiled_{name}_ns": round(float(time)) for name, time in figures.items()}
        row["unprofiled_steps"] = len(times)
    if (first := timed_steps(subject.trace).first_job_step) is not None:
        row["first_job_step"] = first + int(steps.number[typical[0]])
    return STEP_TIME.table([row], trace_id=subject.trace_id)


def _modes(subject: Subject) -> Table:
    batches = batches_of(subject.trace)
    rows = statistics_table(subject, batches).rows() if batches else []
    return MODES.table([row for row in rows if row["mode"] != "all"])


def _breakdown(subject: Subject) -> Table:
    trace, typical = subject.trace, subject.typical_steps
    start, end = trace.steps.start[typical], trace.steps.end[typical]
    whole = int((end - start).sum())
    # In a partial step missing work would read as idle time, and an overlong kernel hides it.
    is_partial = trace.steps.partial[typical].any() or trace.trust.overlong_excess_ns > whole / 10
    sides: list[tuple[int | None, Sequence[str], Any]] = [
        (device, DEVICE_PARTS, device_layers(trace, work)) for device, work in trace.work_by_device.items()
    ]
    layers = host_layers(trace)
    if any(layer.length for layer in layers):
        sides.append((None, HOST_PARTS, layers))
    rows = (
        {"device_id": device, "part": name, "mean_ns": round(time / len(typical)), "share": time / whole}
        for device, names, layers in (sides if whole and not is_partial else ())
        for name, time in zip(names, (int(part.sum()) for part in partition(layers, start, end)), strict=True)
        if (name != "communication" or not trace.capture.lacks_collectives) and (name != "unrecorded" or time)
    )
    return BREAKDOWN.table(rows, trace_id=subject.trace_id)
