"""A trace while its reader is filling it in, and the last steps that every reader shares."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from stepscope.model.arguments import Arguments, as_integer
from stepscope.model.arrays import UNKNOWN, Array, Ids, Mask, Times, group_numbers, is_any, pieces, present, take
from stepscope.model.cores import on_spare_cores
from stepscope.model.damage import Damage, Faults
from stepscope.model.kinds import FIRST_WORK_KIND, Kind
from stepscope.model.texts import Texts
from stepscope.model.trace import Capture, Device, Events, Marks, Memory, Trace, Track
from stepscope.sources.scratch import Scratch

LATEST_NS = 4 * 10**18  # later times are garbage, and the sum of two would overflow
_SHARED_TYPES: dict[str, type] = dict.fromkeys(("track", "name", "category", "shape"), np.int32)
MARK_TYPES = _SHARED_TYPES | {"start": np.int64, "first_cell": np.int64, "phase": np.uint8}
EVENT_TYPES = _SHARED_TYPES | dict.fromkeys(("start", "first_cell", "duration", "offset"), np.int64)
EVENT_TYPES |= dict.fromkeys(("kind", "role", "family"), np.uint8)

_EPOCH_TIMES_FROM = 10**18  # September 2001. No machine has been up that long, so such a time is a date.
_LONGER_THAN_ANY_TRACE_NS = 10**15  # 11 days
_LARGER_THAN_ANY_MEMORY = 2**50
_LEAST_GAP_NS = 10**8
_CERTAIN_GAP_NS = 10**12


@dataclass(eq=False)
class Draft:
    UNPAIRED_DURATION = UNKNOWN + 1  # unknown, and already counted as damage

    arguments: Arguments
    events: Events
    marks: Marks
    tracks: list[Track]
    scratch: Scratch
    memory: Memory = field(default_factory=Memory)
    faults: Faults = field(default_factory=Faults.none)
    header: Texts = field(default_factory=lambda: Texts.of([]))
    is_cut: bool = False
    lost_bytes: int = 0

    @property
    def names(self) -> Texts:
        return self.arguments.keys

    def in_category(self, *categories: str) -> Array:
        """A mask of the events that have one of these categories."""
        return is_any(self.events.category, *map(self.names.find, categories))

    def on_tracks(self, is_wanted: Callable[[Track], object]) -> Array:
        """A mask of the events whose track passes the test."""
        return take(np.array([bool(is_wanted(track)) for track in self.tracks], bool), self.events.track)

    def has_argument(self, *keys: str) -> bool:
        """Whether any event or mark has one of these arguments."""
        return bool(is_any(self.arguments.member_key, *map(self.names.find, keys)).any())

    def correlations(self, key: str) -> Array:
        """The integer argument `key` of each runtime call and device event, and UNKNOWN for all other events."""
        rows = np.flatnonzero(self.events.kind >= int(Kind.RUNTIME))
        correlation = self.scratch.full(len(self.events), UNKNOWN, np.int64)
        correlation[rows] = self.arguments.integers(self.events, rows, key)
        return correlation

    def step_numbers(self, pattern: str) -> dict[int, int]:
        """By name id, the number that the pattern's first group finds in the name of each step marker."""
        names = present(self.events.name[self.events.of_kind(Kind.STEP)], len(self.names)).tolist()
        return {name: int(found[1]) for name in names if (found := re.search(pattern, self.names[name]))}

    def add_faults(self, kind: Damage, offsets: Array | list[int] | int) -> None:
        """Takes the faults' offsets in the file, or only their count."""
        self.faults = self.faults.plus(kind, np.full(offsets, -1) if isinstance(offsets, int) else offsets)

    def append_events(self, parts: Sequence[Mapping[str, Array | int]]) -> None:
        """Each part has columns of Events, `start` among them. Others are 0, except that `offset` is -1."""
        joined = {}
        for name, dtype in EVENT_TYPES.items():
            default = -1 if name == "offset" else 0
            values = (np.broadcast_to(part.get(name, default), np.shape(part["start"])) for part in parts)
            joined[name] = np.concatenate([getattr(self.events, name), *values], dtype=dtype, casting="unsafe")
        self.events = Events(**joined)

    def put_on_devices(self, rows: Ids, device: Ids) -> None:
        """Gives events their device. A track that they share with others, by a clash of ids, is split."""
        events = self.events
        old = events.track[rows]
        stays, is_whole = np.ones(len(events), bool), np.ones(len(self.tracks), bool)
        stays[rows] = False
        is_whole[present(events.track[stays], len(self.tracks))] = False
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
        """Builds the trace. `base_ns` is the wall clock at the file's time 0, and `devices` are those it describes."""
        self._forget_impossible_times()
        self._forget_impossible_sizes()
        self._forget_work_on_the_host()
        first = _earliest(self.events.start, self.events.start != UNKNOWN)
        if first is not None and (first >= _EPOCH_TIMES_FROM or base_ns is not None):
            capture.origin_ns = first if first >= _EPOCH_TIMES_FROM else first + (base_ns or 0)
            parts = [
                table.start[piece]
                for table in (self.events, self.marks, self.memory)
                for piece in pieces(len(table.start))
            ]
            on_spare_cores(
                lambda part: np.subtract(part, first, out=part, where=part != UNKNOWN), parts, len(self.events)
            )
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
            unidentified = Device(None, names.pop() if len(names) == 1 else None)
            devices = [*described.values()] if len(described) == 1 else [unidentified]
        tables = (self.events, self.marks, self.memory, self.tracks, devices, self.faults, self.header)
        return Trace(capture, self.names, self.arguments, *tables)

    def _forget_impossible_times(self) -> None:
        """Marks impossible starts and durations as unknown, and counts them as faults."""
        events = self.events
        bad_start = events.start == UNKNOWN
        typical = int(np.median(events.start[:: len(events) // 1000 + 1])) if len(events) else 0
        near_zero = typical // 1000 if typical > _LONGER_THAN_ANY_TRACE_NS else 0
        early = np.flatnonzero((events.start <= near_zero) & ~bad_start)
        later = events.start > near_zero
        first = _earliest(events.start, later) or 0
        # Events near zero are invalid if a long gap parts them from the rest, or if no event has a time at all.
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
        self.add_faults(Damage.IMPOSSIBLE_START, events.offset[bad_start])
        self.add_faults(Damage.IMPOSSIBLE_DURATION, events.offset[bad_duration])
        events.duration[events.duration < -1] = -1

    def _forget_work_on_the_host(self) -> None:
        """Analyses take all kernels and copies to be on a device. One on a host's thread is only a slice."""
        events = self.events
        on_host = self.on_tracks(lambda track: track.device is None) & (events.kind >= int(FIRST_WORK_KIND))
        if on_host.any():
            events.kind[on_host] = Kind.OTHER
            vars(events).pop("work", None)  # which a reader may have cached

    def _forget_impossible_sizes(self) -> None:
        for name in ("size", "allocated", "reserved"):
            sizes = getattr(self.memory, name)
            if (is_absurd := np.abs(sizes) > _LARGER_THAN_ANY_MEMORY).any():
                self.memory = replace(self.memory, **{name: np.where(is_absurd, UNKNOWN, sizes)})


def as_epoch_ns(value: object) -> int | None:
    """The value as nanoseconds since 1970, or None if it cannot be that."""
    number = as_integer(value)
    return number if number is not None and 0 < number < LATEST_NS else None


def _earliest(start: Times, chosen: Mask) -> int | None:
    return int(np.min(start, where=chosen, initial=np.iinfo(np.int64).max)) if chosen.any() else None
