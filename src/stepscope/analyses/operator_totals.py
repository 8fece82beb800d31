"""Operators' calls and times, grouped by name and by anything else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stepscope.derive.graphs import match_replays, replayed_work
from stepscope.derive.nesting import subtree_sums
from stepscope.model.answer import Row
from stepscope.model.arrays import Array, Ids, Mask, Times, by_pieces, group_numbers, listed, max_by, present, sum_by
from stepscope.model.kinds import Kind
from stepscope.model.message import term
from stepscope.model.subject import Subject
from stepscope.model.trace import Events, Trace

UNATTRIBUTED = term("(unattributed)")


@dataclass(frozen=True)
class OperatorCalls:
    """Operator events of one trace: the subject's own, or those of a capture whose graph the subject replayed."""

    trace: Trace
    rows: Ids
    device_self: Times | None  # per event of `trace`; None if no device time is known
    work: Ids  # the subject's device work that these account for
    work_operator: Ids  # the operator in `trace` of each
    replays: int | None = None
    shapes_are_known: bool = True

    @cached_property
    def device_total(self) -> Times | None:
        return None if self.device_self is None else subtree_sums(self.trace.events, self.device_self)


def calls_of(subject: Subject) -> Iterator[OperatorCalls]:
    """The operator calls of each captured graph that the subject replayed, and then the subject's own."""
    trace, events = subject.trace, subject.trace.events
    work = subject.chosen(events.work)
    replayed = replayed_work(trace, work)
    for replays in match_replays(trace, replayed, subject.graph_captures()) if len(replayed) else ():
        captured = replays.capture.events
        operator = np.tile(captured.operator[replays.calls], len(replays.work))
        claimed, operator = replays.work.ravel()[operator >= 0], operator[operator >= 0]
        holds_work = subtree_sums(captured, np.bincount(operator, minlength=len(captured))) > 0
        rows = np.flatnonzero(holds_work & (captured.kind == int(Kind.OP)))
        device_self = sum_by(operator, events.known_duration(claimed), len(captured))
        yield OperatorCalls(
            replays.capture, rows, device_self, claimed, operator, len(replays.work), replays.shapes_are_known
        )
        work = np.setdiff1d(work, claimed, assume_unique=True)
    work = work[events.operator[work] >= 0]
    # Work that is joined to the host by anything less than an id belongs to no operator, which is not the same as none.
    is_known = trace.work_by_device and trace.capture.launch_evidence == "id"
    own = sum_by(events.operator[work], events.known_duration(work), len(events)) if is_known else None
    rows = subject.chosen(events.of_kind(Kind.OP if trace.capture.classifies_events else Kind.OTHER))
    rows = np.append(rows, subject.chosen(trace.device_operators))
    yield OperatorCalls(trace, rows, own, work, events.operator[work])


def is_own_call(events: Events, rows: Ids) -> Mask:
    """False for an only child with its parent's name: one overload of an operator calling another."""
    parent = events.parent[rows]
    own: Mask = (parent < 0) | (events.name[parent] != events.name[rows])
    if not own.all():
        own |= _has_several_children(events, parent[~own])[parent]
    return own


def _has_several_children(events: Events, parents: Ids) -> Mask:
    """A mask over events, true for those of `parents` with two children or more. Index -1 is false."""
    mask = np.zeros(len(events) + 1, bool)
    mask[parents] = True
    parent_of_each_child = np.sort(events.parent[mask[events.parent]], kind="stable")
    mask[parents] = False
    is_repeat = parent_of_each_child[1:] == parent_of_each_child[:-1]
    mask[parent_of_each_child[1:][is_repeat]] = True
    return mask


def operator_totals(calls: OperatorCalls, keys: Sequence[Array] = ()) -> tuple[dict[str, Sequence[Any]], Array]:
    """Columns of calls and times, with a row per operator name and combination of `keys`.

    Each key has a value per `calls.rows`. Also returns, for each row, the index of one example in `calls.rows`.
    """
    trace, events, rows = calls.trace, calls.trace.events, calls.rows
    if keys:
        group, examples = group_numbers(events.name[rows], *keys)
    else:
        names = present(events.name[rows], len(trace.names))
        number = np.zeros(len(trace.names), np.int32)
        number[names] = np.arange(len(names))
        group = number[events.name[rows]]
        examples = max_by(group, np.arange(len(rows), dtype=np.int32), len(names))
    count, is_call = len(examples), is_own_call(events, rows)
    is_timed = max_by(group, events.duration[rows], count) >= 0

    on_host = (trace.track_device < 0)[events.track[rows]]

    def summed(values: Array | None, counted: Array) -> list[int | None]:
        if values is None:
            return [None] * count
        each = by_pieces(len(rows), np.int64, lambda piece: np.maximum(values.take(rows[piece]), 0) * counted[piece])
        return listed(sum_by(group, each, count), is_timed)

    columns: dict[str, Sequence[Any]] = {
        "name": trace.names.take(events.name[rows[examples]]),
        "calls": (sum_by(group, is_call, count) * (calls.replays or 1)).tolist(),
        "host_self_ns": [0] * count if calls.replays else summed(events.self_time, on_host),
        "host_total_ns": [0] * count if calls.replays else summed(events.duration, is_call & on_host),
        "device_self_ns": summed(calls.device_self, np.ones(len(rows), bool)),
        "device_total_ns": summed(calls.device_total, is_call),
    }
    return columns, examples


def unattributed(subject: Subject, operator_calls: Sequence[OperatorCalls]) -> list[Row]:
    """One row for the device work that no operator accounts for, so that self times add up to all of it."""
    events = subject.trace.events
    work = subject.chosen(events.work)
    count = len(work) - sum(len(calls.work) for calls in operator_calls)
    attributed = sum(int(events.known_duration(calls.work).sum()) for calls in operator_calls)
    rest = int(events.known_duration(work).sum()) - attributed
    row = {"name": UNATTRIBUTED, "calls": count, "host_self_ns": 0, "host_total_ns": 0}
    return [row | {"device_self_ns": rest, "device_total_ns": rest}] if rest else []
