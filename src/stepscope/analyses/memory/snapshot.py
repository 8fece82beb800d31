"""`memory` on a snapshot."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stepscope.analyses.memory import PAGE_LIMIT, tables
from stepscope.analyses.memory.columns import known, thinned
from stepscope.analyses.merging import concatenated, shares, stacked
from stepscope.derive.snapshot_history import History, histories_of
from stepscope.derive.snapshot_holders import Holders
from stepscope.derive.snapshot_stacks import EMPTY, UNRECORDED, Stacks
from stepscope.findings.failed_allocation import Failure
from stepscope.knowledge.allocation_stacks import CATEGORIES
from stepscope.model.answer import Answer, Row, Schema, Table
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Mask, follow, is_any, max_by, sum_by
from stepscope.model.errors import UsageError
from stepscope.model.message import say
from stepscope.model.snapshot import Action
from stepscope.model.subject import Subject
from stepscope.replay.allocator import EXPANDABLE, Simulated, simulate, starts_afresh

_MOST_PINS = 1000
_MOST_ROWS = 250_000  # of a long table, whose rows as Python objects would take several times the file
_TRUSTED = 0.9  # the share of addresses that the model must reproduce


def answer_of(subject: Subject, limit: int, without: Sequence[str], source_root: str | None) -> Answer:
    limit = limit or _MOST_ROWS
    stacks, left_out = Stacks(subject.trace), [*map(_parsed, without)]
    answers = [
        _Device(subject, each, stacks).answer(limit, left_out, source_root) for each in histories_of(subject.trace)
    ]
    return (
        concatenated(answers)
        if answers
        else Answer.empty(tables.ALL, say("The snapshot is empty: nothing was allocated."))
    )


def _parsed(text: str) -> str | tuple[str, int]:
    """A category, or a file and a line."""
    if place := re.fullmatch(r"(.+?):(\d{1,9})(?: \(.*\))?", text.strip()):
        return place[1], int(place[2])
    if text not in CATEGORIES:
        raise UsageError(
            say(
                "without takes FILE:LINE, such as train.py:12, or one of {choices}; not {text!r}",
                choices=", ".join(CATEGORIES),
                text=text,
            )
        )
    return text


class _Device:
    def __init__(self, subject: Subject, history: History, stacks: Stacks) -> None:
        self._subject, self._history, self._stacks, self._blocks = subject, history, stacks, history.blocks
        self._holders = Holders(history.blocks, stacks, subject.trace.names)
        self._failure = Failure(history, stacks, self._holders) if Action.OOM in history.action else None
        self._reserved = np.full(history.count + 1, UNKNOWN) if history.reserved is None else history.reserved
        marks = subject.trace.records["steps"]
        self._step = follow(marks["step"], np.searchsorted(marks["from_ns"], history.times, "right") - 1)

    def answer(self, limit: int, without: Sequence[str | tuple[str, int]], source_root: str | None) -> Answer:
        history, failure, peak = self._history, self._failure, int(self._history.allocated.argmax())
        can_simulate = history.reserved is not None and (history.has_history or failure)
        recorded = simulate(history, failure.request if failure else None) if can_simulate else None
        found = [self._peak(peak), self._alive(tables.AT_PEAK, peak), self._growth(), self._lifetimes(limit)]
        found += [self._curve(limit), self._rows(tables.SIMULATION, self._simulations(recorded))]
        found += [self._without(without)] if without else []
        found += self._of_failure(failure) if failure else []
        by_name = {table.schema.name: table for table in found}
        return Answer(
            [by_name.get(schema.name, schema.table([])) for schema in tables.ALL],
            [*self._notes(recorded, limit)],
            [failure.finding(self._subject.identity, source_root)] if failure else [],
        )

    def _notes(self, recorded: Simulated | None, limit: int) -> Iterator[str]:
        history, blocks = self._history, self._blocks
        if history.device is None:
            yield say("On the host, only what Python could reach is known, and not which line made it.")
            return
        if history.is_discarded:
            yield say(
                "The history lacks many allocations or frees, as with skip_actions, so only the final state is used."
            )
            if history.hides_failure:
                yield say("An allocation failed, but without those events the cause is unknown.")
        elif not history.has_history and "version" in history.facts:
            yield say(
                "This is the state at the failure. With --memory, `watch` and `record` keep each block's line too."
            )
        elif not history.has_history:
            yield say(
                "The snapshot has no history, so this is the state when it was taken: an earlier peak or failure "
                "would not show. Call torch.cuda.memory._record_memory_history() before the work."
            )
        elif (blocks.made < 0).any():
            yield say(
                "What was in use before the history is worked out from the final state. An earlier peak would not show."
            )
        if history.has_history and len(blocks.stack) and not (blocks.stack > 0).any():
            yield say('The snapshot has no stacks: record it with context="all".')
        if PAGE_LIMIT <= limit < 2 * len(blocks.size):
            yield say(
                "Lifetimes and the curve are cut to {count} rows, keeping the largest blocks and the peaks. "
                "`stepscope sql` has every event, in `snapshot_events`.",
                count=f"{limit:,}",
            )
        if history.mismatches:
            yield say(
                "The history and the final state disagree about {count} blocks, so totals may be off.",
                count=f"{history.mismatches:,}",
            )
        if history.reserved is None:
            yield say("The history does not fit the snapshot's segments, so what was reserved is unknown.")
        if recorded and recorded.reproduced < _TRUSTED * recorded.allocations:
            yield say("The model of the allocator misplaces many of this job's blocks, so its predictions are rough.")

    def _table(self, schema: Schema, **columns: Any) -> Table:
        return schema.filled(columns, trace_id=self._subject.trace_id, device_id=self._history.device)

    def _rows(self, schema: Schema, rows: Iterator[Row] | list[Row]) -> Table:
        return schema.table(rows, trace_id=self._subject.trace_id, device_id=self._history.device)

    def _peak(self, peak: int) -> Table:
        history, blocks, at = self._history, self._blocks, np.array([peak])
        alive = blocks.alive_at(peak)
        earlier = int(blocks.size[alive[blocks.made[alive] < 0]].sum())
        stack = int(blocks.stack[alive[-1]]) if peak and len(alive) and blocks.made[alive[-1]] == peak - 1 else EMPTY
        return self._table(
            tables.PEAKS,
            allocated_bytes=history.allocated[at],
            reserved_bytes=known(self._reserved[at]),
            max_reserved_bytes=known(self._reserved.max(keepdims=True)),
            captured_bytes=history.allocated[at] - earlier,
            before_capture_bytes=[earlier],
            change_bytes=history.allocated[at] - history.allocated[0],
            time_ns=known(history.times[at]),
            step=[None if self._step[peak] < 0 else int(self._step[peak])],
            operator=[self._stacks.operator(stack)],
            line=[None if stack == EMPTY else self._stacks.line(stack)],
        )

    def _alive(self, schema: Schema, position: int) -> Table:
        parts = [schema.table([])]
        for by, split in self._holders.splits(self._blocks.alive_at(position)).items():
            names, counts, sizes = map(list, zip(*split, strict=True))
            columns = {"name": names, "allocations": counts, "size_bytes": sizes, "share": shares(sizes)}
            parts.append(self._table(schema, by=[by] * len(names), **columns))
        return stacked(parts)

    def _growth(self) -> Table:
        history, positions = self._history, np.flatnonzero(self._step >= 0)
        positions = positions[positions > 0]
        steps, group = np.unique(self._step[positions], return_inverse=True)
        last = max_by(group, positions, len(steps))
        return self._table(
            tables.GROWTH,
            step=steps,
            allocations=sum_by(group, history.action[positions - 1] == Action.ALLOC, len(steps)),
            growth_bytes=sum_by(group, history.allocated[positions] - history.allocated[positions - 1], len(steps)),
            peak_bytes=max_by(group, history.allocated[positions], len(steps)),
            allocated_bytes=history.allocated[last],
            reserved_bytes=known(self._reserved[last]),
        )

    def _times(self, events: Ids) -> Integers:
        is_inside = (events >= 0) & (events < self._history.count)
        return follow(self._history.times, np.where(is_inside, events + 1, -1), UNKNOWN)

    def _lifetimes(self, limit: int) -> Table:
        blocks = self._blocks
        rows = np.argsort(-blocks.size, kind="stable")[:limit]
        start, end = self._times(blocks.made[rows]), self._times(blocks.freed[rows])
        operators = self._holders.each("operator", rows)
        return self._table(
            tables.LIFETIMES,
            size_bytes=blocks.size[rows],
            start_ns=known(start),
            end_ns=known(end),
            lifetime_ns=known(np.where((start == UNKNOWN) | (end == UNKNOWN), UNKNOWN, end.clip(0) - start.clip(0))),
            operator=[None if name == tables.NO_OPERATOR else name for name in operators],
            frame=self._holders.each(self._holders.best_split(rows), rows),
            address=[*map(hex, blocks.address[rows].tolist())],
            is_reservation=[False] * len(rows),
        )

    def _curve(self, limit: int) -> Table:
        history = self._history
        changes = np.append(True, (np.diff(history.allocated) != 0) | (np.diff(self._reserved) != 0))
        rows = np.flatnonzero(changes)
        rows = rows[thinned(history.allocated[rows], limit)]
        return self._table(
            tables.CURVE,
            time_ns=known(history.times[rows]),
            allocated_bytes=history.allocated[rows],
            reserved_bytes=known(self._reserved[rows]),
            change_bytes=history.allocated[rows] - history.allocated[0],
        )

    def _simulations(self, recorded: Simulated | None) -> Iterator[Row]:
        if not recorded:
            return
        history, count = self._history, {"allocations": recorded.allocations}
        yield count | {
            "max_reserved_bytes": recorded.max_reserved,
            "reproduced": recorded.reproduced,
            "fits": recorded.fits,
        }
        if self._failure:
            for each in self._failure.remedies:
                recovered = {"recovered_low_bytes": each.recovered_low, "recovered_high_bytes": each.recovered_high}
                yield (
                    count
                    | recovered
                    | {"setting": each.setting.text, "fits": each.fits, "max_reserved_bytes": each.max_reserved}
                )
        elif (
            not history.expands
            and starts_afresh(history)
            and (other := simulate(history, setting=EXPANDABLE, repacked=True))
        ):
            yield count | {"setting": EXPANDABLE.text, "max_reserved_bytes": other.max_reserved}

    def _made_by(self, what: str | tuple[str, int]) -> Mask:
        if isinstance(what, tuple):
            return self._stacks.pass_through(self._blocks.stack, *what)
        names, number = self._holders.names("category", np.arange(len(self._blocks.size)))
        return np.array([name == what for name in names], bool)[number]

    def _without(self, without: Sequence[str | tuple[str, int]]) -> Table:
        history, gone = self._history, np.any([*map(self._made_by, without)], axis=0)
        row: Row = {"allocations": int(gone.sum()), "peak_bytes": int(self._history.allocated.max())}
        if gone.any():
            is_unknown = is_any(self._blocks.stack, UNRECORDED, EMPTY) & (self._blocks.category == 0)
            for key, left_out in (("predicted_peak_bytes", gone), ("predicted_low_bytes", gone | is_unknown)):
                row[key] = int(history.levels(np.flatnonzero(~left_out)).max())
            if self._failure:
                # If the failed request is one of those left out, what would have come after it is unknown.
                remedy = None if self._is_failure_among(self._failure, without) else self._failure.remedy(None, gone)
                row["fits"] = remedy and remedy.fits
            elif starts_afresh(history):
                simulated = simulate(history, without=gone, repacked=bool(gone[self._blocks.made < 0].any()))
                row["predicted_reserved_bytes"] = simulated and simulated.max_reserved
        return self._rows(tables.WITHOUT, [row])

    def _is_failure_among(self, failure: Failure, without: Sequence[str | tuple[str, int]]) -> bool:
        stacks, stack = self._stacks, np.array([failure.stack])
        return any(
            stacks.pass_through(stack, *each)[0] if isinstance(each, tuple) else stacks.category(failure.stack) == each
            for each in without
        )

    def _of_failure(self, failure: Failure) -> list[Table]:
        blocks, has_layout = self._blocks, failure.reserved is not None
        row = {
            "cause": failure.code,
            "requested_bytes": failure.requested,
            "allocated_bytes": failure.allocated,
            "reserved_bytes": failure.reserved,
            "device_free_bytes": failure.device_free,
            "largest_gap_bytes": failure.largest_gap if has_layout else None,
            "out_of_reach_bytes": failure.out_of_reach if has_layout else None,
            "time_ns": known(self._times(np.array([failure.event])))[0],
            "line": failure.line,
            "failures": len(failure.events),
        }
        rows, pinned, segment_size = (column[: _MOST_PINS if has_layout else 0] for column in failure.pins)
        pins = self._table(
            tables.PINNING,
            line=self._holders.each(self._holders.best_split(rows), rows),
            size_bytes=blocks.size[rows],
            pinned_bytes=pinned,
            segment_bytes=segment_size,
            address=[*map(hex, blocks.address[rows].tolist())],
        )
        return [self._rows(tables.FAILURE, [row]), self._alive(tables.AT_FAILURE, failure.event), pins]
