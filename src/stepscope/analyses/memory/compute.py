"""How much memory was in use, what filled it at the peak, and whether it grows."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from stepscope.analyses.memory import PAGE_LIMIT, tables
from stepscope.analyses.memory.columns import addresses, known, labelled, picked, repeated, thinned
from stepscope.analyses.merging import concatenated, largest_first, means, shares, stacked
from stepscope.derive.allocations import Ledger, find_ledgers
from stepscope.derive.modules import find_modules
from stepscope.derive.phases import find_phases
from stepscope.model import units
from stepscope.model.answer import Answer, Row, Schema, Table
from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, follow, max_by, sum_by
from stepscope.model.columns import decoded
from stepscope.model.inputs import MEMORY_SNAPSHOT
from stepscope.model.kinds import Phase, Role
from stepscope.model.message import say, term
from stepscope.model.subject import Subject
from stepscope.sources.memory_bound import streaming

TABLES = tables.ALL

_PHASE_LABELS = [phase.label for phase in Phase]


def per_trace(
    subject: Subject, limit: int = 0, without: Sequence[str] | str | None = None, source_root: str | None = None
) -> Answer:
    """With `limit`, the long tables keep that many rows per device, which is all that a drawing needs."""
    trace = subject.trace
    if trace.input == MEMORY_SNAPSHOT.name:
        from stepscope.analyses.memory.snapshot import answer_of

        return answer_of(subject, limit, [without] if isinstance(without, str) else without or (), source_root)
    answers = []
    if len(trace.memory.start):
        with nullcontext() if limit else streaming():
            answers = [view.answer(limit) for view in _devices(subject) if len(view.rows)]
    whole = concatenated(answers) if answers else Answer.empty(tables.OF_TRACES[:-1], *_why_empty(subject))
    unused = [say("--without needs a memory snapshot; a trace does not say which line allocated.")] if without else []
    return Answer([*whole.tables, _stalls(subject), *Answer.empty(tables.OF_SNAPSHOTS).tables], whole.notes + unused)


def _devices(subject: Subject) -> "list[_DeviceMemory]":
    modules = find_modules(subject.trace)
    ledgers = find_ledgers(subject.trace, find_phases(subject.trace), modules)
    return [_DeviceMemory(subject, ledger, modules.paths) for ledger in ledgers]


def _why_empty(subject: Subject) -> Iterator[str]:
    if len(subject.trace.memory.start):
        yield say("Nothing was allocated or freed at a known time in the chosen steps.")
        return
    yield subject.lacks(say("No allocations were recorded"), "memory")
    for device in subject.trace.devices:
        if device.sampled_bytes:
            yield say(
                "The process held at most {size} on device {device}, by the profiler's samples, which can miss a peak.",
                size=units.size(device.sampled_bytes),
                device=device.id,
            )


def _stalls(subject: Subject) -> Table:
    events = subject.trace.events
    rows = events.timed(subject.chosen(events.with_role(Role.ALLOCATION)))
    names, group, calls = np.unique(events.name[rows], return_inverse=True, return_counts=True)
    total, longest = (join(group, events.duration[rows], len(names)) for join in (sum_by, max_by))
    columns = {"name": subject.trace.names.take(names), "calls": calls, "total_ns": total, "max_ns": longest}
    return largest_first(tables.STALLS.filled(columns, trace_id=subject.trace_id), "total_ns")


@dataclass
class _DeviceMemory:
    """One device's memory in the chosen steps."""

    subject: Subject
    ledger: Ledger
    paths: list[str]

    @cached_property
    def rows(self) -> Ids:
        if self.subject.step_ranges is None:
            return np.arange(len(self.ledger.time))
        return np.flatnonzero(follow(self.subject.chosen_steps, self.ledger.step, False))

    @cached_property
    def level(self) -> Integers:
        """Bytes in use at each record, or the change since the start where totals were not recorded."""
        return self.ledger.allocated if (self.ledger.allocated[self.rows] != UNKNOWN).any() else self.ledger.change

    @cached_property
    def has_addresses(self) -> bool:
        return bool((self.ledger.address != UNKNOWN).any())

    @property
    def counts_everything(self) -> bool:
        return self.ledger.device is not None or self.subject.trace.capture.counts_earlier_host_memory

    def answer(self, limit: int) -> Answer:
        peaks, at_peak = self._peak()
        lifetimes = self._lifetimes(self._blocks()[: limit or None])
        lists = [self._growth(), self._operators(), lifetimes, self._curve(limit)]
        return Answer([peaks, at_peak, *lists], [*self._notes(peaks.rows()[0], limit)])

    def _notes(self, peak: Row, limit: int) -> Iterator[str]:
        if self.level is self.ledger.change:
            yield say("This trace has no totals of memory, so only the change since the capture began is known.")
        elif not self.counts_everything:
            yield say("Host memory is counted only since profiling began: what was allocated before is unknown.")
        if not self.has_addresses:
            yield say("This trace has no addresses, so lifetimes and what is alive at the peak are unknown.")
        if PAGE_LIMIT <= limit < len(self.rows):
            yield say(
                "Lifetimes and the curve are cut to {count} rows, keeping the largest blocks and the peaks. "
                "`stepscope memory --format json` gives them all.",
                count=f"{limit:,}",
            )
        if peak["allocated_bytes"] is not None and peak["allocated_bytes"] < (peak["captured_bytes"] or 0):
            yield say("The allocator counted less at the peak than the trace shows alive, so its totals are suspect.")

    def _table(self, schema: Schema, **columns: Any) -> Table:
        return schema.filled(columns, trace_id=self.subject.trace_id, device_id=self.ledger.device)

    def _long_table(self, schema: Schema, **columns: Sequence[Any]) -> Table:
        """For one with a row for each record."""
        rows = range(len(next(iter(columns.values()))))
        shared = {"trace_id": self.subject.trace_id, "device_id": self.ledger.device}
        return schema.filled(columns | {key: decoded(partial(repeated, each), rows) for key, each in shared.items()})

    def _names(self, ids: Ids, missing: str | None = None) -> list[str | None]:
        used, group = np.unique(ids, return_inverse=True)
        names = [missing if each < 0 else self.subject.trace.names[each] for each in used.tolist()]
        return [names[each] for each in group.tolist()]

    def _modules(self, nodes: Ids, missing: str | None = None) -> list[str | None]:
        return [missing if node < 0 else self.paths[node] for node in nodes.tolist()]

    def _peak(self) -> tuple[Table, Table]:
        ledger, trace = self.ledger, self.subject.trace
        peak = self.rows[[np.argmax(self.level[self.rows])]]
        alive = np.flatnonzero(((ledger.size > 0) & ~ledger.is_reservation & (ledger.gone_by > peak))[: peak[0] + 1])
        [allocated] = known(ledger.allocated[peak])
        captured = int(ledger.size[alive].sum()) if self.has_addresses else None
        earlier = None
        if allocated is not None and captured is not None and self.counts_everything and allocated >= captured:
            earlier = allocated - captured
        device = None if ledger.device is None else trace.device_by_id.get(ledger.device)
        summary = self._table(
            tables.PEAKS,
            allocated_bytes=[allocated],
            reserved_bytes=known(ledger.reserved[peak]),
            max_reserved_bytes=known(ledger.reserved[self.rows].max(keepdims=True)),
            capacity_bytes=[device and device.memory_bytes],
            captured_bytes=[captured],
            before_capture_bytes=[earlier],
            change_bytes=ledger.change[peak],
            time_ns=ledger.time[peak],
            step=known(follow(trace.steps.number.astype(np.int64), ledger.step[peak], UNKNOWN)),
            phase=[_PHASE_LABELS[ledger.phase[peak[0]]]],
            module=self._modules(ledger.module[peak]),
            operator=self._names(ledger.operator[peak]),
        )
        return summary, tables.AT_PEAK.table([]) if captured is None else stacked([*self._alive(alive, earlier)])

    def _alive(self, alive: Ids, earlier: int | None) -> Iterator[Table]:
        ledger = self.ledger
        splits: dict[str, tuple[Array, Any]] = {
            "phase": (ledger.phase, lambda keys: [term(str(_PHASE_LABELS[key])) for key in keys]),
            "module": (ledger.module, lambda keys: self._modules(keys, tables.NO_MODULE)),
            "operator": (ledger.operator, lambda keys: self._names(keys, tables.NO_OPERATOR)),
        }
        for by, (column, names_of) in splits.items():
            if by == "module" and not self.paths:
                continue
            keys, group, counts = np.unique(column[alive], return_inverse=True, return_counts=True)
            names, calls, sizes = names_of(keys), counts.tolist(), sum_by(group, ledger.size[alive], len(keys)).tolist()
            if earlier != 0:
                names, calls, sizes = [*names, tables.BEFORE_CAPTURE], [*calls, None], [*sizes, earlier]
            split = {"name": names, "allocations": calls, "size_bytes": sizes, "share": shares(sizes)}
            yield largest_first(self._table(tables.AT_PEAK, by=[by] * len(names), **split), "size_bytes")

    def _growth(self) -> Table:
        ledger, steps, chosen = self.ledger, self.subject.trace.steps, self.subject.chosen_steps
        rows = np.flatnonzero(ledger.step >= 0)
        step, size = ledger.step[rows], np.where(ledger.is_reservation, 0, ledger.size)[rows]
        # A step with no records leaves memory as the one before it did.
        last = np.maximum(np.maximum.accumulate(max_by(step, rows, len(steps))), -1)[chosen]
        allocated = follow(ledger.allocated, last, UNKNOWN)
        return self._table(
            tables.GROWTH,
            step=steps.number[chosen],
            allocations=np.bincount(step[size > 0], minlength=len(steps))[chosen],
            growth_bytes=sum_by(step, size, len(steps))[chosen],
            peak_bytes=known(np.maximum(max_by(step, ledger.allocated[rows], len(steps))[chosen], allocated)),
            allocated_bytes=known(allocated),
            reserved_bytes=known(follow(ledger.reserved, last, UNKNOWN)),
        )

    def _operators(self) -> Table:
        ledger, rows = self.ledger, self.rows
        names, group = np.unique(ledger.operator[rows], return_inverse=True)
        reserves, partner = ledger.is_reservation[rows], ledger.partner[rows]
        size = np.where(reserves, 0, ledger.size[rows])
        order = np.argsort(-sum_by(group, np.maximum(size, 0), len(names)), kind="stable")

        def total(values: Array) -> Integers:
            return sum_by(group, values, len(names)).take(order)

        is_freed = (size > 0) & (partner >= 0)
        lived = total((ledger.time[partner] - ledger.time[rows]) * is_freed)
        return self._table(
            tables.OPERATORS,
            name=self._names(names[order], tables.NO_OPERATOR),
            allocations=total(size > 0),
            allocated_bytes=total(np.maximum(size, 0)),
            frees=total(size < 0),
            freed_bytes=total(np.maximum(-size, 0)),
            net_bytes=total(size),
            reserved_bytes=total(ledger.size[rows] * reserves) if ledger.is_reservation.any() else [None] * len(names),
            mean_lifetime_ns=means(lived.tolist(), total(is_freed).tolist()),
            max_held_bytes=self._most_held(group, size).take(order) if self.has_addresses else [None] * len(names),
        )

    def _most_held(self, group: Ids, size: Integers) -> Integers:
        """For each group of the chosen records, the most that its allocations held at one time."""
        made, size = self.rows, np.maximum(size, 0)
        groups, changes = np.tile(group, 2), np.append(size, -size)
        order = np.lexsort((changes, np.append(made, np.maximum(self.ledger.gone_by[made], made + 1)), groups))
        # Each group's changes add up to zero, so one running sum serves them all.
        return max_by(groups[order], np.cumsum(changes[order]), int(group.max()) + 1)

    def _blocks(self) -> Ids:
        """Allocations, and the frees of those that came before the capture, largest first."""
        ledger, rows = self.ledger, self.rows
        size = ledger.size[rows]
        rows = rows[(ledger.address[rows] != UNKNOWN) & ((size > 0) | ((size < 0) & (ledger.partner[rows] < 0)))]
        ordered: Ids = rows[np.argsort(-np.abs(ledger.size[rows]), kind="stable")]
        return ordered

    def _lifetimes(self, rows: Ids) -> Table:
        ledger = self.ledger
        made, freed = np.where(ledger.size[rows] > 0, [rows, ledger.partner[rows]], [ledger.partner[rows], rows])
        life = np.where(ledger.partner[rows] >= 0, ledger.time[freed] - ledger.time[made], UNKNOWN)
        labels = [*_PHASE_LABELS, None]
        return self._long_table(
            tables.LIFETIMES,
            size_bytes=decoded(np.ndarray.tolist, np.abs(ledger.size[rows])),
            start_ns=decoded(known, follow(ledger.time, made, UNKNOWN)),
            end_ns=decoded(known, follow(ledger.time, freed, UNKNOWN)),
            lifetime_ns=decoded(known, life),
            phase=decoded(partial(picked, labels), follow(ledger.phase, made, len(Phase))),
            module=labelled(follow(ledger.module, made), self._modules),
            operator=labelled(follow(ledger.operator, made), self._names),
            frame=labelled(follow(ledger.frame, made), self._names),
            freed_by=labelled(follow(ledger.operator, freed), self._names),
            address=decoded(addresses, ledger.address[rows]),
            is_reservation=decoded(np.ndarray.tolist, ledger.is_reservation[rows]),
        )

    def _curve(self, limit: int) -> Table:
        ledger, rows = self.ledger, self.rows
        rows = rows[thinned(self.level[rows], limit)]
        return self._long_table(
            tables.CURVE,
            time_ns=decoded(np.ndarray.tolist, ledger.time[rows]),
            allocated_bytes=decoded(known, ledger.allocated[rows]),
            reserved_bytes=decoded(known, ledger.reserved[rows]),
            change_bytes=decoded(np.ndarray.tolist, ledger.change[rows]),
        )
