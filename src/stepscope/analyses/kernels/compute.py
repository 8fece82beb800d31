"""Kernels by name, family, operator or launch shape; how they were queued; what could be fused; copies."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import add
from typing import Any

import numpy as np

from stepscope.analyses.kernels import copies, launches, sequences
from stepscope.analyses.merging import largest_first, means, ratios, shares, stacked, summed, totalled
from stepscope.analyses.operator_totals import UNATTRIBUTED, calls_of
from stepscope.derive.modules import find_modules
from stepscope.knowledge.kernel_names import short_name
from stepscope.knowledge.tensor_cores import each_uses_tensor_cores, uses_tensor_cores
from stepscope.model.answer import Answer, Schema, Table
from stepscope.model.arguments import as_integer
from stepscope.model.arrays import Ids, group_numbers, listed, max_by, sum_by
from stepscope.model.columns import computed
from stepscope.model.kinds import Family, Kind
from stepscope.model.message import say, term
from stepscope.model.subject import Subject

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
    main_operator=("text", "The operator that launched most of its time."),
    operator_share=("share", "The part of its time which that operator launched."),
    main_module=("text", "The module that launched most of its time, counting numbered instances as one."),
    module_share=("share", "The part of its time which that module launched."),
)
_DETAILS = ("name", "min_ns", "max_ns", "tensor_cores", "registers", "shared_memory_bytes")
KERNELS = KERNELS.shown_as(
    names_events=True,
    hidden=(*_DETAILS, "main_operator", "operator_share", "main_module", "module_share"),
    hidden_on_pages=(*_DETAILS, "blocks_per_sm", "occupancy", "operator_share", "module_share"),
)
# A launch's columns would leave no room for names.
_BY_LAUNCH = replace(KERNELS, hidden=(*KERNELS.hidden, "family", "share", "blocks_per_sm"), hidden_on_pages=())
TABLES = (KERNELS, launches.LAUNCHES, sequences.SEQUENCES, copies.COPIES)

_GEOMETRY = {"grid": "grid", "block": "block", "registers": "registers", "shared_memory_bytes": "shared_memory"}
_AVERAGES = {"blocks_per_sm": ("blocks_per_sm", 1), "occupancy": ("occupancy_percent", 100)}


def per_trace(subject: Subject, *, by: str = "name") -> tuple[Table, Answer]:
    tables = [launches.per_trace(subject), sequences.per_trace(subject), copies.per_trace(subject)]
    notes = [] if len(subject.trace.events.work) else [subject.lacks(say("No device work was recorded"), "device")]
    return kernel_sums(subject, by), Answer(tables, notes)


def combine(parts: Sequence[tuple[Table, Answer]], **_: Any) -> tuple[Table, Answer]:
    others = summed([answer for _, answer in parts], sequences=["operators", "kernels", "length"], copies=["name"])
    return combine_kernels([sums for sums, _ in parts]), others


def merge(parts: Sequence[tuple[Table, Answer]], *, by: str = "name") -> Answer:
    sums, whole = combine(parts)
    kernels = merge_kernels(sums, by)
    return Answer(
        [kernels, whole["launches"], sequences.merge(whole["sequences"]), copies.merge(whole["copies"])], whole.notes
    )


def kernel_sums(subject: Subject, by: str = "name", *, with_details: bool = True) -> Table:
    """One trace's kernel table for `merge_kernels`, with each average kept as a sum and a weight.

    Without `with_details`, it leaves out the averages, and which operators and modules launched each.
    """
    trace, events = subject.trace, subject.trace.events
    kernels = subject.chosen(events.of_kind(Kind.KERNEL))
    operator_names, operator = _operators(subject, kernels) if by in ("operator", "launch") else ([], None)
    geometry = {column: trace.cells(kernels, meaning) for column, meaning in _GEOMETRY.items() if by == "launch"}
    own = {"family": [events.family[kernels]], "operator": []}.get(by, [events.name[kernels]])
    group, examples = group_numbers(*own, *([] if operator is None else [operator]), *geometry.values())
    count, duration = len(examples), events.duration[kernels]
    timed = duration >= 0
    timed_calls = sum_by(group, timed, count)
    family, first = [each.label and term(each.label) for each in Family], kernels[examples]
    columns: dict[str, Sequence[Any]] = {
        "name": trace.names.take(events.name[first]),
        "calls": np.bincount(group, minlength=count).tolist(),
        "total_ns": listed(sum_by(group[timed], duration[timed], count), timed_calls > 0),
        "min_ns": listed(-max_by(group[timed], -duration[timed], count), timed_calls > 0),
        "max_ns": listed(max_by(group[timed], duration[timed], count), timed_calls > 0),
    }
    if by != "operator":
        columns["family"] = [family[each] for each in events.family[first].tolist()]
    if operator is not None:
        columns["operator"] = [operator_names[each] for each in operator[examples].tolist()]
    if by in ("family", "operator"):
        columns["name"] = [label or name for label, name in zip(columns[by], columns["name"], strict=True)]
    for column, cells in geometry.items():
        columns[column] = trace.arguments.described(
            cells[examples], json.dumps if column in ("grid", "block") else as_integer
        )
    terms = {"timed": timed_calls.tolist()}
    for column, (meaning, scale) in _AVERAGES.items() if with_details else ():
        values = trace.launch_figures(kernels, meaning)
        weight = np.where(np.isfinite(values), duration.clip(0), 0)
        terms[f"{column}_sum"] = np.bincount(group, np.where(weight > 0, values, 0) * weight / scale, count).tolist()
        terms[f"{column}_weight"] = sum_by(group, weight, count).tolist()
    if with_details:
        terms |= _launchers(subject, kernels, group, count, with_operators=operator is None)
    return Table(KERNELS, {**KERNELS.filled(columns).columns, **terms})


def _launchers(subject: Subject, kernels: Ids, group: Ids, count: int, *, with_operators: bool) -> dict[str, list[Any]]:
    """For each group, its time by the name of the module, and of the operator, that launched it."""
    modules, duration = find_modules(subject.trace), subject.trace.events.known_duration(kernels)
    paths = [term("(no module)"), *(re.sub(r"_[0-9]+(?=/|$)", "", path) for path in modules.paths)]
    splits = {"module": (paths, modules.of_event[kernels] + 1)} if modules.paths else {}
    splits |= {"operator": _operators(subject, kernels)} if with_operators else {}
    times = {f"{key}_times": [Counter[str]() for _ in range(count)] for key in ("module", "operator")}
    for key, (names, owner) in splits.items():
        pair, firsts = group_numbers(group, owner)
        sums = sum_by(pair, duration, len(firsts)).tolist()
        for row, index, time in zip(group[firsts].tolist(), owner[firsts].tolist(), sums, strict=True):
            times[f"{key}_times"][row][names[index]] += time
    return times


def _operators(subject: Subject, kernels: Ids) -> tuple[list[str], Ids]:
    """Operator names, and each kernel's index into them."""
    numbers: dict[str, int] = {UNATTRIBUTED: 0}
    operator = np.zeros(len(subject.trace.events), np.int32)
    for calls in calls_of(subject):
        names = calls.trace.events.name[calls.work_operator]
        operator[calls.work] = calls.trace.names.classify(
            names, lambda name: numbers.setdefault(name, len(numbers)), np.int32
        )
    return list(numbers), operator[kernels]


def combine_kernels(parts: Sequence[Table]) -> Table:
    terms = dict.fromkeys(parts[0].columns.keys() - {column.name for column in KERNELS.columns}, add)
    return totalled(stacked(parts), ["name", "operator", *_GEOMETRY], min_ns=min, max_ns=max, **terms)


def merge_kernels(sums: Table, by: str = "name") -> Table:
    columns = dict(sums.columns)
    averages = [key for key in _AVERAGES if f"{key}_sum" in columns]
    columns |= {key: ratios(columns[f"{key}_sum"], columns[f"{key}_weight"]) for key in averages}
    columns |= {"mean_ns": means(columns["total_ns"], columns["timed"]), "share": shares(columns["total_ns"])}
    for key in (key for key in ("operator", "module") if f"{key}_times" in columns):
        # Ties go by name, so that the order of merging does not decide them.
        mains = [max(sorted(each), key=each.get, default=None) for each in columns[f"{key}_times"]]
        times = [each.get(main) for each, main in zip(columns[f"{key}_times"], mains, strict=True)]
        columns |= {f"main_{key}": mains, f"{key}_share": ratios(times, columns["total_ns"])}
    columns = dict(largest_first(KERNELS.filled(columns), "total_ns").columns)
    columns["short_name"] = columns["name"]
    if by not in ("family", "operator"):
        columns["short_name"] = computed(short_name, columns["name"])
        if averages:
            columns["tensor_cores"] = computed(uses_tensor_cores, columns["name"], each_uses_tensor_cores)
    return Table(_BY_LAUNCH if any(columns["grid"]) else KERNELS, columns)
