"""Kernels by name, family, operator or launch shape; how they were queued; what could be fused; copies."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from stepscope.analyses import copies, launches, sequences
from stepscope.analyses.merging import concatenated, ranked
from stepscope.analyses.operator_totals import UNATTRIBUTED, calls_of
from stepscope.analyses.subject import Subject
from stepscope.model.answer import Answer, Schema, Table
from stepscope.model.arguments import as_integer
from stepscope.model.arrays import UNKNOWN, Array, group_numbers, max_by, sum_by
from stepscope.model.kinds import Family, Kind
from stepscope.model.message import say, term
from stepscope.readers.kernel_names import short_name
from stepscope.readers.tensor_cores import uses_tensor_cores

KERNELS = Schema.of(
    "kernels",
    "Kernels, largest total first.",
    name=("text", "The kernel's full name; with `--by family` or `--by operator`, that family's or operator's."),
    short_name=("text", "The name without namespaces and template arguments."),
    family=("text", "What the kernel does, judged from its name and its operator."),
    operator=("text", "With `--by operator` or `--by launch`, the operator that launched it."),
    calls=("count", "How many times it ran."),
    total_ns=("ns", "The sum of its durations."),
    share=("share", "Its part of all kernel time."),
    mean_ns=("ns", "Its mean duration."),
    min_ns=("ns", "Its shortest duration."),
    max_ns=("ns", "Its longest duration."),
    tensor_cores=("flag", "Whether its name shows matrix units at work."),
    blocks_per_sm=("number", "Blocks per multiprocessor, averaged over its time. Under 1, some had nothing to do."),
    occupancy=("share", "The profiler's estimate of its occupancy, averaged over its time."),
    grid=("json", "With `--by launch`, its grid."),
    block=("json", "With `--by launch`, its block."),
    registers=("count", "With `--by launch`, its registers per thread."),
    shared_memory_bytes=("bytes", "With `--by launch`, its shared memory per block."),
).hiding("name", "min_ns", "max_ns", "tensor_cores", "registers", "shared_memory_bytes")
TABLES = (KERNELS, launches.LAUNCHES, sequences.SEQUENCES, copies.COPIES)

_GEOMETRY = {"grid": "grid", "block": "block", "registers": "registers", "shared_memory_bytes": "shared_memory"}
_AVERAGES = {"blocks_per_sm": ("blocks_per_sm", 1), "occupancy": ("occupancy_percent", 100)}

Rows = list[dict[str, Any]]


def per_trace(subject: Subject, *, by: str = "name") -> tuple[Rows, Answer]:
    tables = [launches.per_trace(subject), sequences.per_trace(subject), copies.per_trace(subject)]
    notes = [] if len(subject.trace.events.work) else [subject.lacks(say("No device work was recorded"), "device")]
    return kernel_rows(subject, by), Answer(tables, notes)


def merge(parts: Sequence[tuple[Rows, Answer]], **_: Any) -> Answer:
    whole = concatenated([answer for _, answer in parts])
    kernels = merge_kernels([row for rows, _ in parts for row in rows])
    return Answer(
        [kernels, whole["launches"], sequences.merge(whole["sequences"]), copies.merge(whole["copies"])], whole.notes
    )


def kernel_rows(subject: Subject, by: str = "name", *, with_averages: bool = True) -> Rows:
    """Rows that `merge_kernels` can add up: each average is still a sum and its weight."""
    trace, events = subject.trace, subject.trace.events
    kernels = subject.chosen(events.of_kind(Kind.KERNEL))
    operator_names, operator = _operators(subject, kernels) if by in ("operator", "launch") else ([], None)
    geometry = {column: trace.cells(kernels, meaning) for column, meaning in _GEOMETRY.items() if by == "launch"}
    own = {"family": [events.family[kernels]], "operator": []}.get(by, [events.name[kernels]])
    group, examples = group_numbers(*own, *([] if operator is None else [operator]), *geometry.values())
    count, duration = len(examples), events.duration[kernels]
    timed = duration >= 0
    columns = {
        "calls": np.bincount(group, minlength=count),
        "timed": sum_by(group, timed, count),
        "total_ns": sum_by(group[timed], duration[timed], count),
        "min_ns": -max_by(group[timed], -duration[timed], count),
        "max_ns": max_by(group[timed], duration[timed], count),
    }
    for column, (meaning, scale) in _AVERAGES.items() if with_averages else ():
        values = trace.arguments.as_floats(trace.cells(kernels, meaning))
        weight = np.where(np.isfinite(values), duration.clip(0), 0)
        columns[f"{column}_sum"] = np.bincount(group, np.where(weight > 0, values, 0) * weight / scale, count)
        columns[f"{column}_weight"] = sum_by(group, weight, count)

    rows = [
        dict(zip(columns, row, strict=True)) for row in zip(*(each.tolist() for each in columns.values()), strict=True)
    ]
    for row, example in zip(rows, examples.tolist(), strict=True):
        family = Family(events.family[kernels[example]]).label
        row["family"] = None if by == "operator" else family and term(family)
        row["operator"] = None if operator is None else operator_names[operator[example]]
        row["name"] = row["short_name"] = row.get(by) or trace.names[events.name[kernels[example]]]
        if by not in ("family", "operator"):
            row["short_name"] = short_name(row["name"])
            row["tensor_cores"] = uses_tensor_cores(row["name"]) if with_averages else None
        for column, cells in geometry.items():
            value = trace.arguments.value(cells[example])
            row[column] = (
                None
                if cells[example] == UNKNOWN
                else json.dumps(value)
                if column in ("grid", "block")
                else as_integer(value)
            )
    return rows


def _operators(subject: Subject, kernels: Array) -> tuple[list[str], Array]:
    numbers: dict[str, int] = {UNATTRIBUTED: 0}
    operator = np.zeros(len(subject.trace.events), np.int32)
    for calls in calls_of(subject):
        names = calls.trace.events.name[calls.work_operator]
        operator[calls.work] = calls.trace.names.classify(
            names, lambda name: numbers.setdefault(name, len(numbers)), np.int32
        )
    return list(numbers), operator[kernels]


def merge_kernels(rows: Rows) -> Table:
    merged: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        total = merged.setdefault(tuple(row.get(key) for key in ("name", "operator", *_GEOMETRY)), row)
        if total is not row and row["timed"]:
            total["min_ns"] = min(total["min_ns"], row["min_ns"]) if total["timed"] else row["min_ns"]
            total["max_ns"] = max(total["max_ns"], row["max_ns"])
        for key in row if total is not row else ():
            if key in ("calls", "timed", "total_ns") or key.endswith(("_sum", "_weight")):
                total[key] += row[key]
    for row in merged.values():
        row |= (
            {"mean_ns": round(row["total_ns"] / row["timed"])}
            if row["timed"]
            else dict.fromkeys(("total_ns", "min_ns", "max_ns"))
        )
        row |= {key: row[f"{key}_sum"] / row[f"{key}_weight"] for key in _AVERAGES if row.get(f"{key}_weight")}
    # A launch's columns would leave a terminal no room for names.
    is_by_launch = any(row.get("grid") for row in merged.values())
    schema = KERNELS.hiding(*KERNELS.hidden, "family", "share", "blocks_per_sm") if is_by_launch else KERNELS
    return schema.table(ranked(list(merged.values()), "total_ns", "share"))
