"""FLOPs and bytes of the calls in a trace, and which call accounts for each piece of device work."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from stepscope.derive.checkpointing import abandoned
from stepscope.derive.graphs import match_replays, replayed_work
from stepscope.derive.iterations import iterations_of
from stepscope.derive.nesting import nearest, subtree_sums
from stepscope.derive.recorded_calls import RecordedCalls
from stepscope.knowledge.device_peaks import peaks_of
from stepscope.knowledge.operator_costs import RULES, rule_number, work_of
from stepscope.knowledge.operator_costs.calls import Call, NeedsValuesError, Rule
from stepscope.model.arrays import (
    Codes,
    Floats,
    Ids,
    Integers,
    Mask,
    Times,
    follow,
    group_numbers,
    hashed_group_numbers,
    ids,
    is_any,
    sum_by,
)
from stepscope.model.kinds import MATRIX_FAMILIES, Family, Kind, Labelled
from stepscope.model.subject import Subject
from stepscope.model.trace import Events, Trace

_SHORTEST_WINDOW = 128  # tokens
_WINDOWED_TIME = 0.6  # of the slow layers' time
_CACHE_SPEED_UP, _FASTEST_GBPS = 4, 8000
_BEYOND_CACHES, _FASTEST_HOST_GBPS = 64 << 20, 1500
_WRAPS, _NEEDS_SURROUNDINGS, _ATTENDS, _SIZED_INSIDE = (
    np.array(column)
    for column in zip(
        *((rule.is_wrapper, rule.needs_surroundings, rule.kind == "attention", rule.is_sized_inside) for rule in RULES),
        strict=True,
    )
)


class Uncosted(Labelled):
    """Why device work has neither FLOPs nor bytes."""

    NONE = 0  # it has them
    COMMUNICATION = 1
    NO_OPERATOR = 2
    NO_CAPTURE = 3  # replayed from a graph whose capture is not at hand
    NO_SHAPES = 4
    NO_RULE = 5
    UNFIT_SHAPES = 6
    NEEDS_VALUES = 7  # the work depends on what tensors hold, such as sequence lengths
    SLIDING_WINDOW = 8  # attention that is far quicker than other layers' with the same recorded sizes
    TRANSFER = 9  # to or from the host, so that the device's memory is not its limit
    NO_DEVICE_TIME = 10  # the operator only launched its work, on a device that was not recorded
    NOT_RUN = 11  # recorded, but a checkpoint stopped before its work


@dataclass(frozen=True)
class Cost:
    """One call of an operator with given inputs. At least one of `flops` and `moved_bytes` is known."""

    name: str
    # gemm, attention, moe, conv, norm, softmax, elementwise, reduction, copy, indexing, optimizer or fused
    kind: str
    shapes: str  # of its input tensors, as JSON
    flops: int | None  # only of gemm, attention, moe and conv, as MFU counts them
    moved_bytes: int | None
    dtype: str | None  # that the arithmetic is done in, as `width_of` reads it
    sizes: Mapping[str, int] = field(default_factory=dict)  # of a gemm: batch, M, N and K
    kernel: str = ""  # its longest matrix kernel, whose name may tell the precision that `dtype` does not
    is_estimate: bool = False  # it rests on an assumption, such as that tokens choose experts evenly
    vector_flops: int | None = None  # of a norm


@dataclass(frozen=True)
class Costs:
    """A row per costed call, in no order. No call is inside another, so any column may be summed."""

    distinct: list[Cost]
    cost: Ids  # in `distinct`
    event: Ids  # its operator; without one in this trace, as in a graph, its first device work
    time: Times  # the summed duration of its device work; in a trace without devices, its own
    # These two have a value for each of `events.work`.
    work_row: Ids  # the call that accounts for it, or -1
    work_reason: Codes  # an Uncosted
    # In a trace without devices: the operators that have a rule but no cost, and an Uncosted for each.
    refused: tuple[Ids, Codes] = field(default_factory=lambda: (ids(0), np.zeros(0, np.uint8)))

    def __len__(self) -> int:
        return len(self.cost)

    @property
    def flops(self) -> Floats:
        """0 where there is no count."""
        return np.array([each.flops or 0 for each in self.distinct], float)[self.cost]

    @property
    def moved_bytes(self) -> Floats:
        """0 where there is no count."""
        return np.array([each.moved_bytes or 0 for each in self.distinct], float)[self.cost]

    def of_kind(self, *kinds: str) -> Mask:
        return np.array([each.kind in kinds for each in self.distinct], bool)[self.cost]


def costs_of(subject: Subject) -> Costs:
    """For the whole trace, whatever steps are chosen. Worked out once; callers must not change it."""
    kept = vars(subject.trace)
    if __name__ not in kept:
        kept[__name__] = (
            costs_of_work(subject, subject.trace.events.work) if subject.trace.devices else _on_host(subject.trace)
        )
    costs: Costs = kept[__name__]
    return costs


class _Distinct:
    """Numbers the different costs. What has none gets the negative of its Uncosted."""

    def __init__(self) -> None:
        self.costs: list[Cost] = []
        self.may_have_window: list[int] = []
        self._numbers: dict[tuple[object, ...], int] = {}

    def number(self, call: Call, rule: Rule) -> int:
        if call.recorded_shapes is None:
            return -Uncosted.NO_SHAPES
        try:
            work = work_of(call, rule)
        except ValueError as error:
            return -(Uncosted.NEEDS_VALUES if isinstance(error, NeedsValuesError) else Uncosted.UNFIT_SHAPES)
        shapes = shapes_text(call.recorded_shapes)
        key = (call.name, shapes, work.flops, work.moved_bytes, work.dtype)
        if key not in self._numbers:
            self._numbers[key] = len(self.costs)
            if work.may_have_window and work.sizes["keys"] > _SHORTEST_WINDOW:
                self.may_have_window.append(len(self.costs))
            counts = (work.flops, int(work.moved_bytes or 0) or None, work.dtype, work.sizes)
            self.costs.append(Cost(call.name, rule.kind, shapes, *counts, "", work.is_estimate, work.vector_flops))
        return self._numbers[key]


def shapes_text(shapes: object) -> str:
    return json.dumps([each for each in shapes if each] if isinstance(shapes, list) else shapes, separators=(",", ":"))


def _rules(trace: Trace, rows: Ids) -> Integers:
    return trace.names.classify_by_words(trace.events.name[rows], rule_number, np.int16)


def _outer(events: Events, rows: Ids) -> tuple[Mask, Ids]:
    """Which of `rows` no other of them contains, and for every event the one of those that it is or is inside."""
    is_outer = follow(nearest(events, rows), events.parent[rows]) < 0
    return is_outer, nearest(events, rows[is_outer])


def _on_host(trace: Trace) -> Costs:
    """Where one costed operator calls another, as a slow convolution calls products, the outer one is the work."""
    events, distinct, recorded = trace.events, _Distinct(), RecordedCalls(trace)
    rows = events.timed(events.of_kind(Kind.OP)) if trace.capture.has_shapes else ids(0)
    rows = rows[_rules(trace, rows) >= 0]
    calls, costs = [ids(0)], [ids(0)]
    while len(rows):
        is_outer, around = _outer(events, rows)
        outer, rows = rows[is_outer], rows[~is_outer]
        group, examples = hashed_group_numbers(*recorded.cells(outer))
        numbers, chosen = [], outer[examples]
        for plain, row, number in zip(recorded.plain(chosen), chosen.tolist(), _rules(trace, chosen), strict=True):
            rule = RULES[number]
            given = recorded.surrounded(plain, row, [], None) if rule.needs_surroundings else plain
            numbers.append(distinct.number(given, rule))
        calls.append(outer)
        costs.append(np.array(numbers, np.int32)[group])
        rows = rows[np.isin(around[rows], outer[costs[-1] < 0])]
    call, cost = np.concatenate(calls), np.concatenate(costs)
    if _only_launch(distinct, cost, events.duration[call]):
        cost[:] = -Uncosted.NO_DEVICE_TIME
    is_product = np.array([each.kind in ("gemm", "conv", "moe") for each in distinct.costs], bool)
    cost[follow(is_product, np.maximum(cost, -1), False) & abandoned(trace, call)] = -Uncosted.NOT_RUN
    kept = cost >= 0
    is_refused = ~kept & (subtree_sums(events, np.bincount(call[kept], minlength=len(events)))[call] == 0)
    refused = (call[is_refused], (-cost[is_refused]).astype(np.uint8))
    return Costs(distinct.costs, cost[kept], call[kept], events.duration[call[kept]], ids(0), refused[1][:0], refused)


def _only_launch(distinct: _Distinct, cost: Integers, time: Times) -> bool:
    """Whether large operators return sooner than any host's memory allows."""
    moved = follow(np.array([each.moved_bytes or 0 for each in distinct.costs], np.int64), np.maximum(cost, -1), 0)
    is_large = moved > _BEYOND_CACHES
    return bool(4 * np.count_nonzero(moved[is_large] > _FASTEST_HOST_GBPS * time[is_large]) > is_large.sum())


def costs_of_work(subject: Subject, work: Ids) -> Costs:
    """For some whole steps' device work, in ascending order, which stands in for `events.work`. Not kept."""
    trace, events = subject.trace, subject.trace.events
    distinct, operator, replayed = _Distinct(), events.operator[work], replayed_work(trace, work)
    cost = np.full(len(work), -(Uncosted.NO_RULE if trace.capture.has_shapes else Uncosted.NO_SHAPES), np.int32)
    cost[operator < 0] = -Uncosted.NO_OPERATOR
    at = np.searchsorted(work, replayed)
    cost[at], operator[at] = -Uncosted.NO_CAPTURE, -1
    call = np.full(len(work), -1, np.int64)  # shared by the work of one call, and by no other
    sources = [(trace, np.flatnonzero(operator >= 0), operator[operator >= 0])]
    for replays in match_replays(trace, replayed, subject.graph_captures()) if len(replayed) else ():
        at = np.searchsorted(work, replays.work.ravel())
        captured = np.tile(replays.capture.events.operator[replays.calls], len(replays.work))
        has_shapes = replays.shapes_are_known and replays.capture.capture.has_shapes
        cost[at] = np.where(
            captured < 0, -Uncosted.NO_OPERATOR, -(Uncosted.NO_RULE if has_shapes else Uncosted.NO_SHAPES)
        )
        if has_shapes:
            sources.append((replays.capture, at[captured >= 0], captured[captured >= 0]))
    for source, at, operators in sources:
        if source.capture.has_shapes and len(at):
            launch = np.where(operator[at] >= 0, 0, events.launch[work[at]] + 1).astype(np.int64)
            for items, calls, numbers in _account(trace, work[at], source, operators, launch << 32, distinct):
                is_news = (numbers >= 0) | (cost[at[items]] == -Uncosted.NO_RULE)
                call[at[items[is_news]]], cost[at[items[is_news]]] = calls[is_news], numbers[is_news]
    cost[events.family[work] == int(Family.COMMUNICATION)] = -Uncosted.COMMUNICATION
    copies = np.flatnonzero(events.kind[work] == int(Kind.COPY))
    cost[copies[trace.names.classify(events.name[work[copies]], _leaves_device, bool)]] = -Uncosted.TRANSFER
    return _table(trace, work, distinct, call, cost)


def _leaves_device(name: str) -> bool:
    return not re.search(r"DtoD|D2D|Device ?(->|To) ?Device", name)


def _account(
    trace: Trace, work: Ids, source: Trace, operators: Ids, launch: Integers, distinct: _Distinct
) -> Iterator[tuple[Ids, Integers, Integers]]:
    """Places in `work`, with the call and the cost of each. `operators` are in `source`, which may be a capture.

    The outermost operator with a rule accounts for all inside it. If it has no cost, those inside it are tried.
    """
    events, recorded, ran = source.events, RecordedCalls(source, is_capture=bool(launch.any())), RecordedCalls(trace)
    holds_work = subtree_sums(events, np.bincount(operators, minlength=len(events))) > 0
    known = np.flatnonzero(holds_work & (events.kind == int(Kind.OP)))
    known = known[_rules(source, known) >= 0]
    wraps, is_left = _WRAPS[_rules(source, known)], np.ones(len(work), bool)
    for candidates in (known[~wraps], known[wraps]):
        rows = candidates
        while len(rows):
            is_outer, around = _outer(events, rows)
            items = np.flatnonzero(is_left & (around[operators] >= 0))
            calls = launch[items] | around[operators[items]]
            call, firsts = group_numbers(calls)
            outer = around[operators[items[firsts]]]
            numbers = _numbers(recorded, outer, ran, work[items], call, distinct)
            yield items, calls, numbers[call]
            is_left[items[numbers[call] >= 0]] = False
            rows = rows[~is_outer]
            rows = rows[np.isin(around[rows], outer[numbers < 0])]


def _numbers(
    recorded: RecordedCalls, rows: Ids, ran: RecordedCalls, work: Ids, call: Ids, distinct: _Distinct
) -> Integers:
    """The cost of each of `rows`, worked out once for those that are alike. `call` is each work's place in `rows`."""
    source, trace = recorded.trace, ran.trace
    rule, cells = _rules(source, rows), recorded.cells(rows)
    # Without recorded types, every rule needs the names of the kernels.
    looks_around = _NEEDS_SURROUNDINGS[rule] | ~np.array(source.arguments.described(cells[2], bool), bool)
    seen = np.flatnonzero(looks_around[call])
    seen = seen[np.argsort(call[seen], kind="stable")]
    bounds = np.searchsorted(call[seen], np.arange(len(rows) + 1))
    grids = trace.cells(work[seen], "grid")
    marks = (trace.events.name[work[seen]] + np.int64(1)) * 1_000_003 ^ grids % 999_983
    kernels = sum_by(call[seen], marks % 2**31, len(rows))
    forward = source.events.forward[rows]
    forward = np.where(looks_around & (forward >= 0), source.cells(np.maximum(forward, 0), "shapes"), 0)
    iteration, batches = ids(len(rows)), []
    if len(attends := np.flatnonzero(looks_around & _ATTENDS[rule])):
        batches = iterations_of(trace).batches
        first_alike = {batch: index for index, batch in enumerate(batches)}
        of_work = iterations_of(trace).of_work(trace, work[seen[bounds[attends]]])
        iteration[attends] = follow(np.array([first_alike[batch] for batch in batches], np.int32), of_work)
    inside = np.zeros(len(rows), np.int64)
    if _SIZED_INSIDE[rule].any():
        inside[_SIZED_INSIDE[rule]] = recorded.inner_shapes(rows[_SIZED_INSIDE[rule]])
    group, examples = hashed_group_numbers(*cells, kernels, forward, iteration, inside)
    numbers = []
    for plain, at in zip(recorded.plain(rows[examples]), examples.tolist(), strict=True):
        given = plain
        if looks_around[at]:
            own = slice(bounds[at], bounds[at + 1])
            launched = ran.kernels(work[seen[own]], grids[own])
            given = recorded.surrounded(
                plain, rows[at], launched, batches[iteration[at]] if iteration[at] >= 0 else None
            )
        numbers.append(distinct.number(given, RULES[rule[at]]))
    return np.array(numbers, np.int32)[group]


def _table(trace: Trace, work: Ids, distinct: _Distinct, call: Integers, cost: Integers) -> Costs:
    events, covered = trace.events, np.flatnonzero(cost >= 0)
    row, firsts = group_numbers(call[covered])
    firsts, time = covered[firsts], sum_by(row, events.known_duration(work[covered]), len(firsts))
    doubt = _doubts(trace, distinct, cost[firsts], time)
    work_row, reason = ids(len(work)), np.maximum(-cost, 0).astype(np.uint8)
    work_row[covered], reason[covered] = np.where(doubt == 0, np.cumsum(doubt == 0) - 1, -1)[row], doubt[row]
    firsts, time = firsts[doubt == 0], time[doubt == 0]
    multiplies = covered[np.array([bool(each.flops) for each in distinct.costs], bool)[cost[covered]]]
    is_matrix = is_any(events.family[work[multiplies]], *MATRIX_FAMILIES)
    multiplies = multiplies[np.lexsort((-events.duration[work[multiplies]], ~is_matrix))]
    costs, (numbers, longest) = list(distinct.costs), np.unique(cost[multiplies], return_index=True)
    for number, name in zip(numbers.tolist(), trace.names.take(events.name[work[multiplies[longest]]]), strict=True):
        costs[number] = replace(costs[number], kernel=name)
    event = np.where(call[firsts] >> 32 == 0, call[firsts], work[firsts])
    return Costs(costs, cost[firsts], event, time, work_row, reason)


def _doubts(trace: Trace, distinct: _Distinct, cost: Ids, time: Times) -> Codes:
    """An Uncosted for each call whose time shows its count to be wrong."""
    doubt = np.zeros(len(cost), np.uint8)
    peaks = peaks_of(trace.devices[0].name)
    limit = _CACHE_SPEED_UP * ((peaks and peaks.gb_per_s) or _FASTEST_GBPS)
    estimated = np.array([each.is_estimate * (each.moved_bytes or 0) for each in distinct.costs], float)
    doubt[estimated[cost] > limit * time] = Uncosted.NEEDS_VALUES
    rows = np.flatnonzero(np.isin(cost, distinct.may_have_window))
    rows = rows[np.lexsort((time[rows], cost[rows]))]
    first, end = (np.searchsorted(cost[rows], cost[rows], side) for side in ("left", "right"))
    slow = time[rows[first + (end - 1 - first) * 9 // 10]]  # the 90th percentile of its like
    doubt[rows[time[rows] < _WINDOWED_TIME * slow]] = Uncosted.SLIDING_WINDOW
    return doubt
