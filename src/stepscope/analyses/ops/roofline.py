"""Achieved arithmetic and memory rates of operators, against the device's peaks."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stepscope.analyses.merging import largest_first
from stepscope.analyses.operator_totals import UNATTRIBUTED, OperatorCalls
from stepscope.derive.costs import Uncosted, costs_of
from stepscope.knowledge.device_peaks import Peaks, peak_for, peaks_note, peaks_of
from stepscope.knowledge.operator_costs import family_of_kind
from stepscope.model.answer import Row, Schema, Table
from stepscope.model.arrays import Codes, Ids, Times, group_numbers, ids, sum_by
from stepscope.model.kinds import FIRST_WORK_KIND, MATRIX_FAMILIES, Family
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace

ROOFLINE = Schema.of(
    "roofline",
    "Operators by shape, with the rates that their shapes settle, or why they have none.",
    name=("text", "The operator; with `--model-config`, a block of the model where shapes are lacking."),
    family=("text", "The kind of work, such as `matmul`, `attention`, `moe` or `normalisation`."),
    shapes=("json", "Its inputs' shapes; for a block, its pass's tokens."),
    dtype=("text", "The type of its operands."),
    calls=("count", "How many times it ran; on a device, only the calls whose work was recorded."),
    time_ns=("ns", "The summed duration of its device work; on a CPU-only trace, of its calls."),
    flops=("count", "Floating-point operations in one call; a multiply-add is two."),
    moved_bytes=("bytes", "The least memory traffic of one call: each input read, and each output written, once."),
    tflops=("number", "The achieved rate, in 10^12 operations a second."),
    compute_share=("share", "That rate as a part of the peak."),
    gbps=("number", "The achieved memory rate, in 10^9 bytes a second."),
    bandwidth_share=("share", "That rate as a part of the peak. Caches can take it past 1."),
    peak_tflops=("number", "The arithmetic peak assumed."),
    peak_gbps=("number", "The memory peak assumed."),
    is_estimate=("flag", "True if its counts rest on an assumption about what was not recorded."),
    why_no_rate=("text", "Why it has no FLOPs or bytes, such as `no-rule` or `needs-values`."),
).shown_as(
    "Achieved rates", names_events=True, hidden=("family", "dtype", "flops", "moved_bytes", "peak_tflops", "peak_gbps")
)

KEYS = ("name", "shapes", "dtype", "flops", "moved_bytes", "peak_tflops", "peak_gbps", "why_no_rate")


def per_trace(
    subject: Subject,
    operator_calls: Sequence[OperatorCalls],
    tflops: float | None,
    gbps: float | None,
    sizes: Mapping[str, Any],
) -> tuple[Table, list[str]]:
    blocks, taken, notes = list[Row](), ids(0), list[str]()
    if any(each is not None for each in sizes.values()):
        from stepscope.analyses.ops.blocks import block_rows

        blocks, taken, notes = block_rows(subject, tflops, gbps, sizes)
    if not blocks and (recorded := _recorded_rows(subject)):
        device = subject.trace.devices[0]
        stated = {"peak_tflops": tflops or device.peak_tflops, "peak_gbps": gbps or device.peak_gbps}
        note = say("FLOPs and bytes are the compiler's estimates, and bytes include traffic that stays on the chip.")
        return ROOFLINE.table([*(row | stated for row in recorded), *_unrecorded_rows(subject)]), [*notes, note]
    models = {device.name for device in subject.trace.devices}
    peaks = peaks_of(*models) if len(models) == 1 else None
    rows = list(_costed_rows(subject, peaks, taken))
    for row in rows:
        row["peak_tflops"] = row["flops"] and (tflops or row["peak_tflops"])
        row["peak_gbps"] = gbps or (peaks and peaks.gb_per_s)
    assumed = peaks_note(peaks, tflops, gbps)
    notes += [assumed] if (rows or blocks) and assumed else []
    if any(row["is_estimate"] for row in rows):
        notes.append(say("An estimate assumes what was not recorded, such as that tokens choose experts evenly."))
    if rows or blocks or subject.trace.capture.has_shapes:
        rows += [*blocks, *_uncosted_rows(subject, operator_calls, taken)]
    if not sizes.get("model_config") and any(row.get("why_no_rate") == Uncosted.NO_CAPTURE.label for row in rows):
        notes.append(say("Replayed graphs record no shapes. --model-config rates a language model's blocks."))
    return ROOFLINE.table(rows), notes


def _costed_rows(subject: Subject, peaks: Peaks | None, taken: Ids) -> Iterator[Row]:
    costs = costs_of(subject)
    kept = np.isin(costs.event, subject.chosen(costs.event)) & (costs.time > 0) & ~np.isin(costs.event, taken)
    if len(costs.work_row):
        kept[costs.work_row[np.isin(subject.trace.events.work, taken) & (costs.work_row >= 0)]] = False
    counts = np.bincount(costs.cost[kept], minlength=len(costs.distinct)).tolist()
    times = sum_by(costs.cost[kept], costs.time[kept], len(costs.distinct)).tolist()
    for cost, count, time in zip(costs.distinct, counts, times, strict=True):
        if count:
            dtype = cost.dtype if cost.flops else "float"  # norms add up in 32 bits
            yield {
                "name": cost.name,
                "family": family_of_kind(cost.kind),
                "shapes": cost.shapes,
                "dtype": cost.dtype,
                "calls": count,
                "time_ns": time,
                "flops": cost.flops or cost.vector_flops,
                "moved_bytes": cost.moved_bytes,
                "is_estimate": cost.is_estimate,
                "peak_tflops": peak_for(peaks, dtype, cost.kernel),
            }


def _uncosted_rows(subject: Subject, operator_calls: Sequence[OperatorCalls], taken: Ids) -> Iterator[Row]:
    events, costs = subject.trace.events, costs_of(subject)
    reason = np.zeros(len(events), np.uint8)
    reason[costs.refused[0]] = costs.refused[1]
    if len(costs.work_reason):
        reason[events.work] = costs.work_reason
    reason[taken] = 0
    rest = subject.chosen(np.flatnonzero((reason > 0) & (events.duration > 0)))
    for calls in operator_calls:
        is_uncosted = np.isin(calls.work, rest)
        work, operator = calls.work[is_uncosted], calls.work_operator[is_uncosted]
        call, firsts = group_numbers(operator, events.launch[work] * bool(calls.replays), reason[work])
        time = sum_by(call, events.duration[work], len(firsts))
        yield from _by_name(calls.trace, operator[firsts], reason[work[firsts]], time)
        rest = np.setdiff1d(rest, work, assume_unique=True)
    on_device = events.kind[rest] >= int(FIRST_WORK_KIND)
    yield from _by_name(subject.trace, rest[~on_device], reason[rest[~on_device]], events.duration[rest[~on_device]])
    for each in np.unique(reason[rest[on_device]]).tolist():
        work = rest[on_device & (reason[rest] == each)]
        time_ns = int(events.duration[work].sum())
        yield {"name": UNATTRIBUTED, "calls": len(work), "time_ns": time_ns, "why_no_rate": Uncosted(each).label}


def _by_name(trace: Trace, rows: Ids, reason: Codes, time: Times) -> Iterator[Row]:
    group, examples = group_numbers(trace.events.name[rows], reason)
    names, times = trace.names.take(trace.events.name[rows[examples]]), sum_by(group, time, len(examples)).tolist()
    for name, why, count, total in zip(
        names, reason[examples].tolist(), np.bincount(group).tolist(), times, strict=True
    ):
        yield {"name": name, "calls": count, "time_ns": total, "why_no_rate": Uncosted(why).label}


def _matrix_kernels(subject: Subject) -> Ids:
    events = subject.trace.events
    rows = events.timed(subject.chosen(events.work))
    kept: Ids = rows[np.isin(events.family[rows], MATRIX_FAMILIES)]
    return kept


def _unrecorded_rows(subject: Subject) -> Iterator[Row]:
    """The compiler counts nothing for a kernel that it did not write, such as one in Pallas."""
    trace, events, rows = subject.trace, subject.trace.events, _matrix_kernels(subject)
    flops = trace.arguments.integers(events, rows, *trace.capture.argument_keys["flops"])
    rows = rows[(flops <= 0) & (events.duration[rows] > 0)]
    named = np.where(events.operator[rows] >= 0, events.operator[rows], rows)
    return _by_name(trace, named, np.full(len(rows), Uncosted.NO_RULE, np.uint8), events.duration[rows])


def _recorded_rows(subject: Subject) -> list[Row]:
    """Rows from the FLOPs and bytes that a profiler recorded per kernel. Its shapes are those of results."""
    trace, events, arguments = subject.trace, subject.trace.events, subject.trace.arguments
    if "flops" not in trace.capture.argument_keys:
        return []
    rows = _matrix_kernels(subject)
    flops, moved = (
        arguments.integers(events, rows, *trace.capture.argument_keys.get(key, ())) for key in ("flops", "moved_bytes")
    )
    rows, flops, moved = (column[(flops > 0) & (events.duration[rows] > 0)] for column in (rows, flops, moved))
    name = events.name[np.where(events.operator[rows] >= 0, events.operator[rows], rows)]
    result = trace.cells(rows, "result")
    group, examples = group_numbers(name, result, flops, moved)
    counts, times = np.bincount(group).tolist(), sum_by(group, events.duration[rows], len(examples)).tolist()
    return [
        {
            "name": trace.names[name[example]],
            "family": Family(events.family[rows[example]]).label,
            "shapes": json.dumps(re.findall(r"\b[a-z]\w{0,20}\[[\d,]*\]", str(arguments.value(result[example])))),
            "calls": counts[index],
            "time_ns": times[index],
            "flops": int(flops[example]),
            "moved_bytes": int(moved[example]) if moved[example] > 0 else None,
        }
        for index, example in enumerate(examples.tolist())
    ]


def merge(table: Table) -> Table:
    rows = table.rows()
    for row in rows:
        for amount, scale, rate, share in (
            ("flops", 1000, "tflops", "compute_share"),
            ("moved_bytes", 1, "gbps", "bandwidth_share"),
        ):
            row[rate] = row[amount] and row[amount] * row["calls"] / row["time_ns"] / scale
            row[share] = row[rate] and row[f"peak_{rate}"] and row[rate] / row[f"peak_{rate}"]
    return largest_first(ROOFLINE.table(rows), "time_ns")
