"""Kernels and operators by name: the short lists in `summary`."""

from collections.abc import Sequence

import numpy as np

from stepscope.analyses.merging import ranked, stacked, summed
from stepscope.analyses.subject import Subject
from stepscope.derive.nesting import subtree_sums
from stepscope.model.answer import Schema, Table
from stepscope.model.arrays import Array, max_by, sum_by
from stepscope.model.kinds import Family, Kind
from stepscope.model.trace import Events

KERNELS = Schema.of(
    "kernels",
    "Kernels by name, largest total first.",
    name=("text", "The kernel's full name."),
    family=("text", "What the kernel does, judged from its name and its operator."),
    calls=("count", "How many times it ran."),
    total_ns=("ns", "The sum of its durations."),
    share=("share", "Its part of all kernel time."),
)
OPERATORS = Schema.of(
    "ops",
    "Operators by name, largest self time first: on the device if any has device time, else on the host.",
    name=("text", "The operator's name; in a trace of unknown origin, any slice's."),
    calls=("count", "How many times it ran. An only child of the same name is part of its parent's call."),
    host_self_ns=("ns", "Host time outside its children, runtime calls among them."),
    host_total_ns=("ns", "The sum of its calls' durations on the host."),
    device_self_ns=("ns", "The summed duration of the device work that it launched itself."),
    device_total_ns=("ns", "The same, with the work of the operators inside it."),
)


def kernel_table(subject: Subject) -> Table:
    events, names = subject.trace.events, subject.trace.names
    rows = subject.chosen(events.of_kind(Kind.KERNEL))
    name = events.name[rows]
    calls = np.bincount(name, minlength=len(names))
    used = np.flatnonzero(calls)
    totals = sum_by(name, events.known_duration(rows), len(names))[used].tolist()
    is_known = (max_by(name, events.duration[rows], len(names))[used] >= 0).tolist()
    columns = {
        "name": names.take(used),
        "family": [Family(family).label for family in max_by(name, events.family[rows], len(names))[used].tolist()],
        "calls": calls[used].tolist(),
        "total_ns": [total if known else None for total, known in zip(totals, is_known, strict=True)],
        "share": [None] * len(used),
    }
    return Table(KERNELS, columns)


def merge_kernels(tables: Sequence[Table]) -> Table:
    return KERNELS.table(ranked(summed(stacked(tables), ["name"]), "total_ns", "share"))


def operator_rows(subject: Subject) -> Array:
    events = subject.trace.events
    return subject.chosen(events.of_kind(Kind.OTHER if subject.trace.capture.format == "chrome" else Kind.OP))


def is_own_call(events: Events, rows: Array) -> Array:
    """False for an only child with its parent's name: one overload of an operator calling another."""
    parent = events.parent[rows]
    children = np.bincount(events.parent + 1, minlength=len(events) + 1)[parent + 1]
    own: Array = (parent < 0) | (children > 1) | (events.name[parent] != events.name[rows])
    return own


def device_self_times(events: Events) -> Array:
    """Per event, the summed duration of the device work that it is the operator of."""
    work = events.work[events.operator[events.work] >= 0]
    return sum_by(events.operator[work], events.known_duration(work), len(events))


def operator_table(subject: Subject) -> Table:
    trace = subject.trace
    events, size = trace.events, len(trace.names)
    rows = operator_rows(subject)
    calls = rows[is_own_call(events, rows)]
    counts = np.bincount(events.name[calls], minlength=size)
    used = np.flatnonzero(counts)
    is_known = (max_by(events.name[rows], events.duration[rows], size)[used] >= 0).tolist()

    def per_name(chosen: Array, values: Array) -> list[int | None]:
        totals = sum_by(events.name[chosen], np.maximum(values[chosen], 0), size)[used].tolist()
        return [total if known else None for total, known in zip(totals, is_known, strict=True)]

    is_attributed = trace.work_by_device and trace.capture.launch_evidence == "id"
    on_device = device_self_times(events) if is_attributed else None
    unknown = [None] * len(used)
    columns = {
        "name": trace.names.take(used),
        "calls": counts[used].tolist(),
        "host_self_ns": per_name(rows, events.self_time),
        "host_total_ns": per_name(calls, events.duration),
        "device_self_ns": unknown if on_device is None else per_name(rows, on_device),
        "device_total_ns": unknown if on_device is None else per_name(calls, subtree_sums(events, on_device)),
    }
    return Table(OPERATORS, columns)


def merge_operators(tables: Sequence[Table]) -> Table:
    return OPERATORS.table(ranked(ranked(summed(stacked(tables), ["name"]), "host_self_ns"), "device_self_ns"))
