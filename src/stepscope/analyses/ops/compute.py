"""Operators: calls, self and total time on the host and the device, and how close the big ones come to the peak."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stepscope.analyses.merging import largest_first, stacked, summed
from stepscope.analyses.operator_totals import UNATTRIBUTED, OperatorCalls, calls_of, operator_totals, unattributed
from stepscope.analyses.ops import roofline
from stepscope.derive.nesting import subtree_sums
from stepscope.derive.stacks import frame_paths, stack_texts
from stepscope.model.analysis import check_range
from stepscope.model.answer import Answer, Schema, Table
from stepscope.model.arrays import follow, group_numbers, sum_by
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say
from stepscope.model.subject import Subject

OPS = Schema.of(
    "ops",
    "Operators, largest self time first: on the device if any has device time, else on the host.",
    name=(
        "text",
        f"The operator, or in a trace of unknown origin any slice; `{UNATTRIBUTED}` for device work with none.",
    ),
    calls=("count", "How many times it ran. An only child of the same name is part of its parent's call."),
    host_self_ns=("ns", "Host time outside its children, runtime calls among them."),
    host_total_ns=("ns", "The sum of its calls' durations on the host."),
    device_self_ns=("ns", "The summed duration of the device work that it launched itself."),
    device_total_ns=("ns", "The same, with the work of the operators inside it."),
    shapes=("json", "With `--by shapes`, its inputs' shapes."),
    stack=("text", "With `--by stack`, the frames that called it, innermost first, between semicolons."),
).shown_as("Operators", names_events=True)
STAGES = Schema.of(
    "stages",
    "The inner stages of operators, where the profiler records them.",
    name=("text", "The operator."),
    stage=("text", "A stage directly inside it."),
    calls=("count", "How many times that ran."),
    host_total_ns=("ns", "The sum of its durations on the host."),
    device_total_ns=("ns", "The summed duration of the device work launched within it."),
).shown_as("Operator stages", names_events=True)
TABLES = (OPS, roofline.ROOFLINE, STAGES)
KEYS = ("name", "shapes", "stack")


def per_trace(
    subject: Subject,
    *,
    by: str = "name",
    peak_tflops: float | None = None,
    peak_gbps: float | None = None,
    **sizes: Any,
) -> Answer:
    check_range(peak_tflops=peak_tflops, peak_gbps=peak_gbps)
    operator_calls = list(calls_of(subject))
    rates, notes = roofline.per_trace(subject, operator_calls, peak_tflops, peak_gbps, sizes)
    table = operator_table(subject, operator_calls, by)
    notes += _notes(subject, operator_calls, table, by, has_rates=len(rates) > 0)
    return Answer([table, rates, _stages(subject)], notes)


def _notes(subject: Subject, calls: list[OperatorCalls], table: Table, by: str, *, has_rates: bool) -> Iterator[str]:
    capture, has_replays = subject.trace.capture, any(each.replays for each in calls)
    if by == "stack" and not any(table.columns["stack"]):
        yield subject.lacks(say("No call stacks were recorded"), "stacks")
    if "operators" in capture.options and not any(set(table.columns["name"]) - {UNATTRIBUTED}):
        yield subject.lacks(say("No operators were recorded"), "operators")
    elif not capture.has_shapes and not has_rates and not has_replays:
        yield subject.lacks(say("No shapes were recorded, so there are no FLOPs"), "shapes")
    if has_replays:
        yield say("Kernels replayed from a graph take operators and shapes from its capture, and have no host time.")
    elif UNATTRIBUTED in table.columns["name"] and len(subject.trace.events.with_role(Role.GRAPH_LAUNCH)):
        yield say(
            "Kernels replayed from a graph have no operator, unless the directory also holds a trace of its capture."
        )


def combine(answers: Sequence[Answer], **_: Any) -> Answer:
    return summed(answers, ops=KEYS, roofline=roofline.KEYS, stages=["name", "stage"])


def merge(answers: Sequence[Answer], **_: Any) -> Answer:
    whole = combine(answers)
    stages = largest_first(whole["stages"], "host_total_ns")
    return Answer([merge_operators(whole["ops"]), roofline.merge(whole["roofline"]), stages], whole.notes)


def merge_operators(table: Table) -> Table:
    return largest_first(table, "device_self_ns", "host_self_ns")


def operator_table(subject: Subject, operator_calls: Sequence[OperatorCalls], by: str = "name") -> Table:
    group = {"name": lambda calls: operator_totals(calls)[0], "shapes": _by_shapes, "stack": _by_stack}[by]
    return stacked(
        [*(OPS.filled(group(calls)) for calls in operator_calls), OPS.table(unattributed(subject, operator_calls))]
    )


def _by_shapes(calls: OperatorCalls) -> dict[str, Sequence[Any]]:
    trace = calls.trace
    columns, examples = operator_totals(calls, [trace.cells(calls.rows, "shapes")])
    if calls.shapes_are_known:
        columns["shapes"] = trace.arguments.described(trace.cells(calls.rows[examples], "shapes"), json.dumps)
    return columns


def _by_stack(calls: OperatorCalls) -> dict[str, Sequence[Any]]:
    trace, events = calls.trace, calls.trace.events
    keys = [follow(frame_paths(events), events.frame[calls.rows]), trace.cells(calls.rows, "stack")]
    columns, examples = operator_totals(calls, keys)
    stack, firsts = group_numbers(*(key[examples] for key in keys))
    texts = [*stack_texts(trace, calls.rows[examples[firsts]])]
    return columns | {"stack": [texts[each] for each in stack.tolist()]}


def _stages(subject: Subject) -> Table:
    trace, events = subject.trace, subject.trace.events
    rows = subject.chosen(events.with_role(Role.STAGE))
    rows = rows[follow(events.kind, events.parent[rows], Kind.OTHER) == int(Kind.OP)]
    if not len(rows):
        return STAGES.table([])
    group, examples = group_numbers(events.name[events.parent[rows]], events.name[rows])
    linked = events.work[events.launch[events.work] >= 0]
    beneath = subtree_sums(events, sum_by(events.launch[linked], events.known_duration(linked), len(events)))
    columns = {
        "name": trace.names.take(events.name[events.parent[rows[examples]]]),
        "stage": trace.names.take(events.name[rows[examples]]),
        "calls": np.bincount(group),
        "host_total_ns": sum_by(group, events.known_duration(rows), len(examples)),
    }
    if len(linked):
        columns["device_total_ns"] = sum_by(group, beneath[rows], len(examples))
    return STAGES.filled(columns)
