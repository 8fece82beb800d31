"""What a serving loop's marks say of its steps and its requests."""

from typing import NamedTuple

import numpy as np

from stepscope.derive.nesting import outermost
from stepscope.derive.requests import ran_side_by_side
from stepscope.knowledge.pytorch_names import serving_batch
from stepscope.knowledge.serving_marks import iteration_counts, request_counts
from stepscope.model.answer import TRACE_AND_RANK, Row, Schema, Table
from stepscope.model.arrays import Times
from stepscope.model.kinds import Role
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace

REQUESTS = Schema.of(
    "requests",
    "Each call of `generate()` or a served model that was recorded whole. Tokens are each row's, padding included.",
    **TRACE_AND_RANK,
    step=("id", "The step that it began in."),
    batch=("count", "The prompts in the call."),
    prompt_tokens=("count", "The prompt's length."),
    new_tokens=("count", "The tokens added to the longest row; unknown if the call failed."),
    prefill_ns=("ns", "The host's time from the call to the end of its prefill, which gives the first token."),
    duration_ns=("ns", "The whole call, on the host."),
).shown_as("Requests")


class Batch(NamedTuple):
    mode: str | None = None
    requests: int | None = None
    tokens: int | None = None
    kv_length: int | None = None


def batches_of(trace: Trace) -> dict[int, Batch]:
    """By the row of each step that has an iteration."""
    events = trace.events
    rows = outermost(events, events.with_role(Role.ITERATION))
    rows = rows[events.step[rows] >= 0]
    batches: dict[int, Batch] = {}
    are_one = not ran_side_by_side(trace)  # two engines may each mark the one iteration
    for step, name in zip(events.step[rows].tolist(), trace.names.take(events.name[rows]), strict=True):
        batch = Batch(*serving_batch(name), *iteration_counts(name)[1:])
        if (earlier := batches.setdefault(step, batch)) is not batch:
            mode = batch.mode if earlier.mode == batch.mode else "mixed"
            batches[step] = Batch(*batch[:2]) if are_one and earlier[:2] == batch[:2] else Batch(mode)
    return batches


def requests_table(subject: Subject) -> Table:
    trace, events = subject.trace, subject.trace.events
    rows = subject.chosen(events.timed(events.with_role(Role.REQUEST)))
    rows = rows[np.argsort(events.start[rows], kind="stable")]
    prefills = events.timed(events.with_role(Role.ITERATION)) if len(rows) else rows
    prefills = prefills[np.isin(events.parent[prefills], rows)]
    prefills = prefills[trace.names.classify(events.name[prefills], lambda name: "[prefill" in name, bool)]
    prefills = prefills[np.argsort(events.start[prefills], kind="stable")]
    last_prefill = dict(zip(events.parent[prefills].tolist(), prefills.tolist(), strict=True))
    found: list[Row] = []
    for row, name in zip(rows.tolist(), trace.names.take(events.name[rows]), strict=True):
        start, prefill = int(events.start[row]), last_prefill.get(row)
        step = int(np.searchsorted(trace.steps.host_start, start + 2000, "right")) - 1  # its mark begins just before
        found.append(
            request_counts(name)._asdict()
            | {
                "step": int(trace.steps.number[step]) if step >= 0 else None,
                "prefill_ns": prefill and int(events.start[prefill] + events.duration[prefill]) - start,
                "duration_ns": int(events.duration[row]),
            }
        )
    return REQUESTS.table(found, trace_id=subject.trace_id, rank=subject.identity.rank)


def overlapping_iterations(subject: Subject) -> dict[str, Times]:
    """Their lengths by mode, if requests ran side by side. Then they share steps, whose times are no mode's."""
    trace, events = subject.trace, subject.trace.events
    if not ran_side_by_side(trace):
        return {}
    rows = subject.chosen(events.timed(events.with_role(Role.ITERATION)))
    codes = {"prefill": 1, "decode": 2}
    mode = trace.names.classify(events.name[rows], lambda name: codes.get(serving_batch(name)[0] or "", 0))
    return {name: events.duration[rows[mode == code]] for name, code in codes.items() if (mode == code).any()}
