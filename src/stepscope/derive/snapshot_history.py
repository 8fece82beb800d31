"""Every block and segment of one device over a memory snapshot's history.

A history keeps only its newest events, and does not say so. What was there before it is found by undoing each event,
from the final state. A *position* is a number of events: 0 is the start, and the count of events is the dump.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stepscope import _native
from stepscope.derive.snapshot_stacks import EMPTY, IN_BACKWARD, UNRECORDED
from stepscope.model.arrays import UNKNOWN, Array, Ids, Integers, Mask, follow, group_numbers, is_any, sum_by
from stepscope.model.snapshot import Action
from stepscope.model.trace import Trace

MIB = 1 << 20
UNLIMITED = 1 << 60
_ADDRESS_BITS = (1 << 57) - 1  # some devices set the rest
_SMALL_SEGMENT = 2 * MIB
_MOST_MISSING = 0.25  # of allocations and frees, past which a history says nothing


class Step(IntEnum):
    """As `AllocatorStep` in native/allocator.hpp."""

    ADD_SEGMENT, MAP_PAGES, REMOVE_SEGMENT, PLACE, PLACE_EXACTLY, ALLOCATE, FREE, RELEASE_CACHE, SET_BASE = range(9)
    NOTHING = 255


class Script(NamedTuple):
    """Rows for the model of the allocator."""

    step: Array
    address: Integers
    size: Integers
    pool: Integers

    @classmethod
    def of(cls, step: Step | Array, address: Integers, size: Integers, pool: Integers) -> "Script":
        return cls(np.full(len(address), step, np.uint8), address, size, pool)


class Outcome(NamedTuple):
    """After each row of a script."""

    address: Integers
    size: Integers  # 0 for a block that has no place
    pool: Integers
    reserved: Integers
    first_failure: int  # or -1


def run_scripts(*scripts: Script, limit: int = UNLIMITED, max_split: int = 0, expands: bool = False) -> Outcome | None:
    """Runs them one after another. None if they ask for more than any device has."""
    step, address, size, pool = (np.concatenate(parts) for parts in zip(*scripts, strict=True))
    results: list[Array] = [np.empty(len(step), kind) for kind in (np.int64, np.int64, np.int32, np.int64)]
    given = step, address, size, pool.astype(np.int32), limit, max_split or UNLIMITED, expands
    try:
        failure = _native.run_allocator(*given, results[0], results[1], results[2], results[3])
    except ValueError:
        return None
    return Outcome(results[0], results[1], results[2], results[3], failure)


@dataclass
class Spans:
    """Blocks or segments, each there at the positions after `made`, up to and including `freed`."""

    address: Integers
    size: Integers
    pool: Integers  # one for each stream, private pool and size of block; odd for small blocks
    made: Ids  # its event, or -1
    freed: Ids  # its event, or the number of events

    def alive_at(self, position: int) -> Ids:
        return np.flatnonzero((self.made < position) & (position <= self.freed))


@dataclass
class Blocks(Spans):
    requested: Integers  # rounded up, as the allocator does first
    stack: Ids
    category: Ids  # texts' ids, where the file has them
    variable: Ids
    is_placed: Mask  # it lies in a free part of a known segment


class _Pairs(NamedTuple):
    made: Ids
    freed: Ids
    final: Ids  # its row in the final state, or -1
    missing: int  # events that must have been, between two at one address
    unaccounted: int  # made and never freed, yet not in the final state


def _paired(address: Integers, opens: Mask, closes: Mask, final_address: Integers) -> _Pairs:
    """Follows each address through the events to the final state. What was there first comes first, highest first."""
    count = len(address)
    entry = np.append(np.flatnonzero(opens | closes), count + np.arange(len(final_address)))
    place = np.append(address, final_address)[entry]
    order = np.argsort(place, kind="stable")
    entry, place = entry[order], place[order]
    is_opening = np.append(opens, np.zeros(len(final_address), bool))[entry]
    has_next = np.append(place[1:] == place[:-1], False)[: len(place)]
    has_previous, follows_opening = np.roll(has_next, 1), np.roll(has_next & is_opening, 1)
    is_closed = np.roll(follows_opening & ~is_opening, -1)
    rows = np.flatnonzero(is_opening | ~follows_opening)
    made = np.where(is_opening, entry, np.where(has_previous, np.roll(entry, 1), -1))[rows]
    last = np.where(is_opening, np.where(has_next, np.roll(entry, -1), count), entry)[rows]
    final = np.where((last >= count) & (is_closed | ~is_opening)[rows], last - count, -1)
    missing = np.where(is_opening, has_next & ~is_closed, has_previous)[rows].sum()
    order = np.argsort(np.where(made < 0, -1 - np.arange(len(rows)), made), kind="stable")
    order = order[made[order] < count]  # the final state may list an address twice
    return _Pairs(
        made[order], last[order].clip(max=count), final[order], int(missing), int((is_opening & ~has_next).sum())
    )


def histories_of(trace: Trace) -> Iterator["History"]:
    devices = [trace.records[name]["device_id"] for name in ("snapshot_events", "snapshot_segments")]
    return (History(trace, device) for device in np.union1d(*map(np.unique, devices)).tolist())


class History:
    def __init__(self, trace: Trace, device: int) -> None:
        def own(name: str) -> dict[str, Array]:
            table = trace.records[name]
            is_own = table["device_id"] == device
            table = dict(table) if is_own.all() else {key: column[is_own] for key, column in table.items()}
            return table | {"address": table["address"] & _ADDRESS_BITS}

        self.facts, self.device = trace.records.facts, None if device == UNKNOWN else device
        self.events, self._segments, self._blocks = map(
            own, ("snapshot_events", "snapshot_segments", "snapshot_blocks")
        )
        self._pairs = self._block_pairs()
        self.is_discarded = self._pairs.missing > _MOST_MISSING * len(self._pairs.made)
        self.hides_failure = False
        if self.is_discarded:
            self.hides_failure = Action.OOM in self.events["action"]
            self.events = {key: column[:0] for key, column in self.events.items()}
            self._pairs = self._block_pairs()
        self.count, self.action = len(self.events["action"]), self.events["action"]
        self.mismatches = self._pairs.missing + self._pairs.unaccounted
        self._is_mapping = is_any(self.action, Action.SEGMENT_MAP, Action.SEGMENT_UNMAP)
        self.has_pages = bool(self._is_mapping.any() or self._segments["is_expandable"].any())
        self.expands = bool(self.facts["expands"] or self.has_pages)
        self._number_pools()

    def _block_pairs(self) -> _Pairs:
        action = self.events["action"]
        # A block is of no use to another until its free completes. That kind of event can be left out, though.
        frees = action == (Action.FREE_COMPLETED if Action.FREE_COMPLETED in action else Action.FREE_REQUESTED)
        return _paired(self.events["address"], action == Action.ALLOC, frees, self._blocks["address"])

    def _number_pools(self) -> None:
        events, segments, tables = self.events, self._segments, (self.events, self._segments, self._blocks)
        # Older releases name the pool only in the final state.
        order = np.argsort(segments["address"])
        holder = follow(order, np.searchsorted(segments["address"][order], events["address"], "right") - 1)
        is_inside = events["address"] < follow(segments["address"] + segments["size_bytes"], holder, 0)
        private = np.where(events["pool"] < 0, follow(segments["pool"], holder, 0) * is_inside, events["pool"])
        private = np.concatenate([private, segments["pool"], self._blocks["pool"]])
        streams = np.concatenate([table["stream"] for table in tables])
        number, _ = group_numbers(streams, private)
        is_segment = is_any(self.action, Action.SEGMENT_ALLOC, Action.SEGMENT_FREE)
        is_small = np.where(is_segment, events["size_bytes"] == _SMALL_SEGMENT, events["size_bytes"] <= MIB)
        is_small = np.concatenate([is_small, segments["is_small"], self._blocks["size_bytes"] <= MIB])
        bounds = [self.count, self.count + len(order)]
        self.event_pool, self._segment_pool, self._block_pool = np.split(
            (number * 2 + is_small).astype(np.int32), bounds
        )
        if len(rows := np.flatnonzero(self._is_mapping)):
            # Pages belong to the pool of the blocks that lie in them, or else just below.
            is_block = is_any(self.action, Action.ALLOC, Action.FREE_COMPLETED)
            known = np.append(events["address"][is_block], segments["address"])
            order, pools = np.argsort(known), np.append(self.event_pool[is_block], self._segment_pool)
            below = np.searchsorted(known[order], (events["address"] + events["size_bytes"])[rows]) - 1
            self.event_pool[rows] = self.event_pool[rows] & ~1 | follow(pools[order], below, 0) & 1

    def rounded(self, size: Integers) -> Integers:
        unit = np.full(len(size), 512)
        if max(self.facts["divisions"]) > 1:
            power = np.frexp(size.clip(1))[1].astype(np.int64) - 1
            parts = np.array(self.facts["divisions"])[(power - 20).clip(0, 15)].clip(1)
            unit = np.where((parts > 1) & (size > 512 * parts), ((1 << power) // parts).clip(1), unit)
        rounded: Integers = -(-size.clip(1) // unit) * unit
        return rounded

    def _of(self, pairs: _Pairs, of_events: Array, of_final: Array) -> Array:
        """A column of paired things, from the final state, or else from the event that made or freed each."""
        event = np.where(pairs.made >= 0, pairs.made, pairs.freed)
        return np.append(of_events, of_final)[np.where(pairs.final >= 0, self.count + pairs.final, event)]

    @cached_property
    def segments(self) -> Spans:
        """Those that are not expandable."""
        events, is_fixed = self.events, ~self._segments["is_expandable"]
        address, size = self._segments["address"][is_fixed], self._segments["size_bytes"][is_fixed]
        pairs = _paired(
            events["address"], self.action == Action.SEGMENT_ALLOC, self.action == Action.SEGMENT_FREE, address
        )
        columns = (
            (events["address"], address),
            (events["size_bytes"], size),
            (self.event_pool, self._segment_pool[is_fixed]),
        )
        address, size, pool = (self._of(pairs, *column) for column in columns)
        return Spans(address, size, pool, pairs.made, pairs.freed)

    def pages_at(self, position: int) -> Script:
        """The mapped runs of expandable segments."""
        rows, final = position + np.flatnonzero(self._is_mapping[position:]), self._segments["is_expandable"]
        first, size = (
            np.append(self.events[key][rows], self._segments[key][final]) for key in ("address", "size_bytes")
        )
        sign = np.append(np.where(self.action[rows] == Action.SEGMENT_MAP, -1, 1), np.ones(final.sum(), int))
        pool, edge = (
            np.tile(np.append(self.event_pool[rows], self._segment_pool[final]), 2),
            np.append(first, first + size),
        )
        number, examples = group_numbers(pool, edge)
        is_mapped = np.cumsum(sum_by(number, np.append(sign, -sign), len(examples))) > 0
        opens, closes = examples[np.flatnonzero(np.diff(is_mapped, prepend=False))].reshape(-1, 2).T
        return Script.of(Step.MAP_PAGES, edge[opens], edge[closes] - edge[opens], pool[opens])

    def held_at(self, position: int) -> Script:
        """All that was reserved then."""
        segments, rows = self.segments, self.segments.alive_at(position)
        fixed = Script.of(Step.ADD_SEGMENT, segments.address[rows], segments.size[rows], segments.pool[rows])
        return Script(*map(np.append, fixed, self.pages_at(position)))

    def bases(self) -> Script:
        """Where each pool's expandable segment begins, as far as can be told."""
        final = self._segments["is_expandable"]
        address = np.append(self.events["address"][self._is_mapping], self._segments["address"][final])
        pool, order = np.append(self.event_pool[self._is_mapping], self._segment_pool[final]), np.argsort(address)
        lowest = order[np.unique(pool[order], return_index=True)[1]]
        return Script.of(Step.SET_BASE, address[lowest], address[lowest] * 0, pool[lowest])

    def script(self, blocks: Spans, making: Script, rows: Ids, first_row: int) -> tuple[Script, Script, Ids]:
        """Scripts for the blocks that were there at the start and for the events, and the row that makes each block.

        `making` has a row for each block, of which only `rows` are taken. The scripts begin at `first_row`.
        """
        earlier, later = rows[blocks.made[rows] < 0], rows[blocks.made[rows] >= 0]
        row_of = np.full(len(blocks.made), -1)
        row_of[earlier], row_of[later] = (
            first_row + np.arange(len(earlier)),
            first_row + len(earlier) + blocks.made[later],
        )
        events = Script.of(
            Step.NOTHING, np.zeros(self.count, np.int64), np.zeros(self.count, np.int64), self.event_pool.copy()
        )
        freed = rows[blocks.freed[rows] < self.count]
        events.step[blocks.freed[freed]] = Step.FREE
        events.address[blocks.freed[freed]] = row_of[freed]
        for column, values in zip(events, making, strict=True):
            column[blocks.made[later]] = values[later]
        return Script(*(column[earlier] for column in making)), events, row_of

    @cached_property
    def blocks(self) -> Blocks:
        """An event has the size that was asked for. The block's own follows from the gap that it was put in."""
        events, final, pairs = self.events, self._blocks, self._pairs
        address = self._of(pairs, events["address"], final["address"])
        requested = self.rounded(self._of(pairs, events["size_bytes"], final["requested_bytes"]))
        size = np.where(pairs.final >= 0, follow(final["size_bytes"], pairs.final, 0), requested)
        pool = self._of(pairs, self.event_pool, self._block_pool)
        spans, held = Spans(address, size, pool, pairs.made, pairs.freed), self.held_at(0)
        making = Script.of(np.where(pairs.final >= 0, Step.PLACE_EXACTLY, Step.PLACE), address, size, pool)
        start, script, row_of = self.script(spans, making, np.arange(len(size)), len(held.step))
        for action, step in ((Action.SEGMENT_ALLOC, Step.ADD_SEGMENT), (Action.SEGMENT_FREE, Step.REMOVE_SEGMENT)):
            rows = np.flatnonzero(self.action == action)
            script.step[rows], script.address[rows], script.size[rows] = (
                step,
                events["address"][rows],
                events["size_bytes"][rows],
            )
        is_placed = np.zeros(len(size), bool)
        if outcome := run_scripts(held, start, script, max_split=self.facts["max_split_bytes"]):
            is_placed = outcome.size[row_of] > 0
            size, pool = (
                np.where(is_placed, outcome.size[row_of], size),
                np.where(is_placed, outcome.pool[row_of], pool),
            )
        category = self._of(pairs, events["category"], final["category"])
        category = np.where(category, category, follow(events["category"], pairs.made, 0))
        variable = follow(final["variable"], pairs.final, 0)
        return Blocks(
            address, size, pool, pairs.made, pairs.freed, requested, self._stacks(), category, variable, is_placed
        )

    def _stacks(self) -> Ids:
        pairs = self._pairs
        own, final = (
            follow(self.events["stack_id"], pairs.made, EMPTY),
            follow(self._blocks["stack_id"], pairs.final, EMPTY),
        )
        # The stack of a free is where it was freed, which says nothing of who made the block.
        without = np.where(pairs.made >= 0, IN_BACKWARD if own.any() else EMPTY, UNRECORDED if self.count else EMPTY)
        return np.where(own, own, np.where(final, final, without))

    def levels(self, rows: Ids | slice = slice(None)) -> Integers:
        """The size of these blocks at each position."""
        blocks, size = self.blocks, self.blocks.size[rows]
        change = sum_by(blocks.made[rows] + 1, size, self.count + 2) - sum_by(
            blocks.freed[rows] + 1, size, self.count + 2
        )
        return np.cumsum(change[:-1])

    @cached_property
    def allocated(self) -> Integers:
        return self.levels()

    @cached_property
    def reserved(self) -> Integers | None:
        """At each position. None if the history lacks its segments' events, or does not lie in its segments."""
        grows = is_any(self.action, Action.SEGMENT_ALLOC, Action.SEGMENT_MAP)
        shrinks = is_any(self.action, Action.SEGMENT_FREE, Action.SEGMENT_UNMAP)
        change = np.append([0], np.cumsum(self.events["size_bytes"] * (grows.astype(np.int8) - shrinks)))
        reserved: Integers = change - change[-1] + self._segments["size_bytes"].sum()
        is_sound = (reserved >= self.allocated).all() and (
            self.has_pages or self.blocks.is_placed.sum() >= 0.99 * len(self.blocks.size)
        )
        return reserved if is_sound and self.device is not None else None

    @cached_property
    def times(self) -> Integers:
        """At each position; UNKNOWN if the events have none. They never go back."""
        time = np.maximum.accumulate(self.events["time_ns"])
        return np.append(time[:1] if self.count else [UNKNOWN], time)

    @property
    def has_history(self) -> bool:
        """By default PyTorch keeps one event."""
        return self.count > 1
