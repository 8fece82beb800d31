"""A trace while its reader is filling it in, and the last steps that every reader shares."""

from dataclasses import replace

import numpy as np

from stepscope.model.arguments import Arguments
from stepscope.model.arrays import UNKNOWN, Array, group_numbers, present
from stepscope.model.damage import Damage, Faults
from stepscope.model.texts import Texts
from stepscope.model.trace import Capture, Device, Events, Marks, Memory, Trace, Track
from stepscope.sources.scratch import Scratch

_EPOCH_TIMES_FROM = 10**18  # September 2001. No machine has been up that long, so such a time is a date.
_LONGER_THAN_ANY_TRACE_NS = 10**15  # 11 days
_LARGER_THAN_ANY_MEMORY = 2**50
_LEAST_GAP_NS = 10**8
_CERTAIN_GAP_NS = 10**12


class Draft:
    UNPAIRED_DURATION = UNKNOWN + 1  # unknown, and already counted as damage

    def __init__(
        self, names: Texts, arguments: Arguments, events: Events, marks: Marks, tracks: list[Track], scratch: Scratch
    ) -> None:
        self.names = names
        self.arguments = arguments
        self.events = events
        self.marks = marks
        self.tracks = tracks
        self.scratch = scratch
        self.memory = Memory()
        self.faults = Faults.none()
        self.header = Texts.of([])
        self.is_cut = False
        self.lost_bytes = 0

    def put_on_devices(self, rows: Array, device: Array) -> None:
        """Gives events their device. A track that they share with others, by a clash of ids, is split."""
        events = self.events
        old = events.track[rows]
        stays, is_whole = np.ones(len(events), bool), np.ones(len(self.tracks), bool)
        stays[rows] = False
        is_whole[events.track[stays]] = False
        group, examples = group_numbers(old, device)
        targets = old[examples]
        for index, (track, number) in enumerate(zip(targets.tolist(), device[examples].tolist(), strict=True)):
            moved = replace(self.tracks[track], device=number, nests=False)
            if is_whole[track]:
                self.tracks[track], is_whole[track] = moved, False
            else:
                targets[index] = len(self.tracks)
                self.tracks.append(moved)
        events.track[rows] = targets[group]

    def finish(self, capture: Capture, devices: list[Device], base_ns: int | None = None) -> Trace:
        """`base_ns` is the wall clock at the file's time 0, if the file says so. `devices` are those it describes."""
        self._forget_impossible_times()
        self._forget_impossible_sizes()
        starts = [table.start for table in (self.events, self.marks, self.memory) if len(table.start)]
        first = _earliest(self.events.start)
        if first is not None and (first >= _EPOCH_TIMES_FROM or base_ns is not None):
            capture.origin_ns = first + (0 if first >= _EPOCH_TIMES_FROM or base_ns is None else base_ns)
            for start in starts:
                np.subtract(start, first, out=start, where=start != UNKNOWN)
        capture.lost_bytes += self.lost_bytes
        if self.is_cut:
            capture.is_cut = True
            by_position = self.events.placed(np.argsort(self.events.offset, kind="stable")[-1000:])
            capture.last_good_ns = int(self.events.start[by_position[-1]]) if len(by_position) else None

        described = {device.id: device for device in devices}
        used = {self.tracks[track].device for track in present(self.events.track, len(self.tracks)).tolist()}
        devices = [described.get(number) or Device(number) for number in sorted(n for n in used if n is not None)]
        if capture.missing_device_time and not devices:
            names = {device.name for device in described.values()}
            devices = (
                [*described.values()] if len(described) == 1 else [Device(None, *names if len(names) == 1 else ())]
            )
        tables = (self.events, self.marks, self.memory, self.tracks, devices, self.faults, self.header)
        return Trace(capture, self.names, self.arguments, *tables)

    def _forget_impossible_times(self) -> None:
        """A time of zero is a writer's way to say "invalid" when everything else is far from it."""
        events = self.events
        bad_start = events.start == UNKNOWN
        typical = int(np.median(events.start[:: len(events) // 1000 + 1])) if len(events) else 0
        near_zero = typical // 1000 if typical > _LONGER_THAN_ANY_TRACE_NS else 0
        early = np.flatnonzero((events.start <= near_zero) & ~bad_start)
        later = events.start > near_zero
        first = int(np.min(events.start, where=later, initial=np.iinfo(np.int64).max)) if later.any() else 0
        is_far = first >= _CERTAIN_GAP_NS
        if len(early) and first >= _LEAST_GAP_NS and not is_far:
            is_far = first > 10 * (int(events.start.max()) - first) and int(events.end(early).max()) < first // 2
        if is_far or (len(early) > 1 and not later.any() and not events.duration.any()):
            bad_start[early] = True
            # A zero start with a real end makes the duration as meaningless as the start.
            events.duration[early[(events.duration[early] == 0) | (events.duration[early] > first // 2)]] = -1
            events.start[early] = UNKNOWN
            for table in (self.marks, self.memory):
                table.start[table.start <= 0] = UNKNOWN if len(table.start) else 0
        events.duration[events.duration > _LONGER_THAN_ANY_TRACE_NS] = -1
        bad_duration = (events.duration < 0) & ~bad_start & (events.duration != self.UNPAIRED_DURATION)
        self.faults = self.faults.plus(Damage.IMPOSSIBLE_START, events.offset[bad_start])
        self.faults = self.faults.plus(Damage.IMPOSSIBLE_DURATION, events.offset[bad_duration])
        np.maximum(events.duration, -1, out=events.duration)

    def _forget_impossible_sizes(self) -> None:
        for name in ("size", "allocated", "reserved"):
            sizes = getattr(self.memory, name)
            if (is_absurd := np.abs(sizes) > _LARGER_THAN_ANY_MEMORY).any():
                self.memory = replace(self.memory, **{name: np.where(is_absurd, UNKNOWN, sizes)})


def _earliest(start: Array) -> int | None:
    known = start != UNKNOWN
    return int(np.min(start, where=known, initial=np.iinfo(np.int64).max)) if known.any() else None
