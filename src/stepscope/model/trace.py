"""One process's recording: what a reader fills in, and what is derived from that once."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from stepscope import _native
from stepscope.model.arguments import Arguments
from stepscope.model.arrays import (
    UNKNOWN,
    Array,
    Codes,
    Floats,
    Ids,
    Integers,
    Mask,
    Times,
    by_pieces,
    is_any,
    present,
    take,
)
from stepscope.model.damage import Faults
from stepscope.model.inputs import TIMELINE
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import FIRST_WORK_KIND, Kind
from stepscope.model.texts import Texts


def _no_rows() -> Array:
    return np.zeros(0, np.int32)


@dataclass
class Events:
    """Everything with a duration, as columns. An event's id is its row. Times are nanoseconds."""

    track: Ids
    name: Ids
    category: Ids
    start: Times  # UNKNOWN if missing or impossible
    duration: Times  # negative if unknown
    shape: Ids
    first_cell: Integers
    offset: Integers  # in the file's text, or -1
    kind: Codes
    role: Codes
    family: Codes

    # Filled by `derive`. Each that names an event is -1 for none.
    order: Ids = field(default_factory=_no_rows)  # ids by track and start, parents first
    parent: Ids = field(default_factory=_no_rows)
    depth: Integers = field(default_factory=_no_rows)
    frame: Ids = field(default_factory=_no_rows)
    self_time: Times = field(default_factory=_no_rows)
    launch: Ids = field(default_factory=_no_rows)
    operator: Ids = field(default_factory=_no_rows)  # of a runtime call or work; see `Trace.device_operators`
    forward: Ids = field(default_factory=_no_rows)
    step: Ids = field(default_factory=_no_rows)  # a row of Steps

    def __len__(self) -> int:
        return len(self.track)

    def of_kind(self, kind: Kind) -> Ids:
        return np.flatnonzero(self.kind == int(kind))

    def with_role(self, role: int) -> Ids:
        return np.flatnonzero(self.role == int(role))

    @cached_property
    def work(self) -> Ids:
        """The ids of kernels, copies and memsets."""
        return np.flatnonzero(self.kind >= int(FIRST_WORK_KIND))

    def in_order(self, chosen: Mask) -> Ids:
        """The chosen events by track and start, parents first."""
        rows: Ids = self.order[take(chosen, self.order)]
        return rows

    def placed(self, rows: Ids) -> Ids:
        """Those of `rows` whose start is known."""
        kept: Ids = rows[self.start[rows] != UNKNOWN]
        return kept

    def timed(self, rows: Ids) -> Ids:
        """Those of `rows` whose start and end are both known."""
        _native.find_timed(self.start, self.duration, rows, is_timed := np.empty(len(rows), bool))
        kept: Ids = rows.copy() if is_timed.all() else rows[is_timed]
        return kept

    def origin(self, work: Ids) -> Ids:
        """The host event that device work takes its step, phase and module from: its launch, else its operator."""
        return np.where(self.launch[work] >= 0, self.launch[work], self.operator[work])

    def known_duration(self, rows: Ids) -> Times:
        return np.maximum(take(self.duration, rows), 0)

    def end(self, rows: Ids) -> Times:
        """The end of each row, or its start where the duration is unknown."""
        return take(self.start, rows) + self.known_duration(rows)

    def touching(self, begin: int, end: int) -> Mask:
        """A mask of the events that have an instant from `begin` to `end`, both included."""

        def touches(piece: slice) -> Mask:
            start = self.start[piece]
            return (start <= end) & (start + np.maximum(self.duration[piece], 0) >= begin)

        return by_pieces(len(self), bool, touches)

    def covered(self, rows: Ids) -> Intervals:
        start, end = _native.cover(self.start, self.duration, rows)
        return Intervals(np.frombuffer(start, np.int64), np.frombuffer(end, np.int64))


@dataclass
class Marks:
    """Everything without a duration: flow points, counter samples, instants. `phase` is the Chrome format's letter."""

    phase: Codes
    track: Ids
    name: Ids
    category: Ids
    start: Times
    shape: Ids
    first_cell: Integers

    def is_instant(self, rows: int | slice = slice(None)) -> Mask:
        """Whether each is neither a flow point, a counter sample nor metadata."""
        return ~is_any(self.phase[rows], *b"stfCM")


@dataclass
class Memory:
    """Allocations and frees. Any number but `track` may be UNKNOWN."""

    track: Ids = field(default_factory=_no_rows)
    start: Times = field(default_factory=_no_rows)
    device: Ids = field(default_factory=_no_rows)  # -1 for host memory
    address: Integers = field(default_factory=_no_rows)
    size: Integers = field(default_factory=_no_rows)  # negative for a free
    allocated: Integers = field(default_factory=_no_rows)
    reserved: Integers = field(default_factory=_no_rows)
    is_reservation: Mask = field(default_factory=_no_rows)  # the allocator's own dealings with the system
    owner: Ids = field(default_factory=_no_rows)  # the innermost event around it; left empty, `derive` finds it


@dataclass
class Steps:
    number: Integers = field(default_factory=_no_rows)
    start: Times = field(default_factory=_no_rows)
    end: Times = field(default_factory=_no_rows)
    host_start: Times = field(default_factory=_no_rows)
    host_end: Times = field(default_factory=_no_rows)  # UNKNOWN if the marker has no end
    marker: Ids = field(default_factory=_no_rows)  # an event, or -1 if the step is inferred
    partial: Mask = field(default_factory=_no_rows)
    edge: Codes = field(default_factory=_no_rows)  # an Edge
    method: str = "window"  # or "markers" or "repetition"
    anchor: str | None = None  # the event whose repetition gave inferred steps
    are_sure: bool = True  # false where inferred steps could as well be the parts of one pass
    are_on_device: bool = False  # their "host" times are a device's, so work belongs to the step that it ran in

    def __len__(self) -> int:
        return len(self.number)


@dataclass
class Track:
    process: str
    thread: str
    name: str | None = None
    process_name: str | None = None
    device: int | None = None
    engine: str | None = None  # the family of hardware unit, on a device that has several
    nests: bool = True  # false where overlap is concurrency: device streams, async slices
    drives: bool = False  # the step waits for this thread; where no track says so, `derive` works it out


@dataclass
class Device:
    id: int | None  # None if something was launched, but nothing says where
    name: str | None = None
    memory_bytes: int | None = None
    properties: dict[str, Any] = field(default_factory=dict)
    capability: str | None = None
    processors: int | None = None
    # By engine family, "busy_ns" and "exposed_ns", from a file that holds totals rather than each engine's events.
    engine_totals: dict[str, dict[str, int | None]] = field(default_factory=dict)
    peak_tflops: float | None = None  # of its matrix units, where the file states its peaks
    peak_gbps: float | None = None
    sampled_bytes: int | None = None  # the most memory that the process held, from a file that only samples it

    def __post_init__(self) -> None:
        peaks = (peak if peak and 1e-9 <= peak <= 1e9 else None for peak in (self.peak_tflops, self.peak_gbps))
        self.peak_tflops, self.peak_gbps = peaks


@dataclass
class Caveat:
    """A warning or a note about the trace that only its reader can give. `health` lists it among the checks."""

    check: str
    level: str  # "warning" or "note"
    message: str
    advice: str | None = None


@dataclass
class Capture:
    """Who recorded the trace, and how."""

    format: str
    producer: str  # the name of a `Producer`
    origin_ns: int | None = None
    rank: int | None = None
    rank_source: str | None = None
    world_size: int | None = None
    host: str | None = None
    process: str | None = None  # tells it from the other processes of its file
    versions: dict[str, str] = field(default_factory=dict)
    has_shapes: bool = False
    has_stacks: bool = False  # as arguments of operators; Python frames show themselves
    counts_earlier_host_memory: bool = True  # the host's totals include what was allocated before the capture
    lost_names: int = 0
    missing_device_time: str | None = None  # why a device was used, yet its work is not in the file
    lacks_collectives: bool = False  # it has peers, but its profiler records no collectives
    # These five are copied from the `Producer`. A reader sets only the options that differ for its file.
    framework: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    advice: dict[str, str] = field(default_factory=dict)
    classifies_events: bool = True
    annotates_compilation: bool = False
    # The producer's keys for what analyses read from arguments: "shapes", "dtypes", "grid", "bytes" and so on.
    argument_keys: dict[str, list[str]] = field(default_factory=dict)
    process_cpu_share: float | None = None  # of one core
    system_cpu_share: float | None = None
    is_cut: bool = False  # events were lost from the end of the file
    lost_bytes: int = 0  # among the events, overwritten or past repair: if any, events are missing from any step
    last_good_ns: int | None = None  # of a cut file, or of one that its writer ended early
    is_in_time_order: bool = True  # if not, a cut takes events from every step
    is_aligned: bool = False  # its times are on one clock with those of its peers
    # What ties device work to a launch: its own "id"; only its compiled "graph", which says nothing of operators or of
    # launches that did not run; or None, if the file has no host calls.
    launch_evidence: str | None = "id"
    recorded_roles: list[int] = field(default_factory=list)  # those whose absence means that none happened
    caveats: list[Caveat] = field(default_factory=list)
    enabled_options: list[str] = field(default_factory=list)  # the keys of `options` that are known to have been on


@dataclass
class Trust:
    """The measurements behind the trust checks."""

    launches: int = 0
    launches_without_work: int = 0
    work_without_launch: int = 0
    work_without_launch_ns: int = 0
    work_before_launch: int = 0
    work_ns: int = 0
    attributed_work_ns: int = 0
    overlong_excess_ns: int = 0
    crossing_slices: int = 0


@dataclass
class Records:
    """The content of an input that is not a timeline. A column of text holds ids into the trace's names."""

    input: str = TIMELINE.name  # the name of an `Input`
    tables: dict[str, dict[str, Array]] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, table: str) -> dict[str, Array]:
        return self.tables[table]


@dataclass
class Trace:
    capture: Capture
    names: Texts
    arguments: Arguments
    events: Events
    marks: Marks
    memory: Memory
    tracks: list[Track]
    devices: list[Device]
    faults: Faults
    header: Texts  # the file's own top-level fields, each as `"key": value`
    steps: Steps = field(default_factory=Steps)
    trust: Trust = field(default_factory=Trust)
    records: Records = field(default_factory=Records)

    @property
    def input(self) -> str:
        return self.records.input

    def cells(self, rows: Ids, meaning: str) -> Integers:
        """The argument that has this meaning for the trace's producer; see `Arguments.cells_of`."""
        return self.arguments.cells_of(self.events, rows, *self.capture.argument_keys.get(meaning, ()))

    @property
    def states_order(self) -> bool:
        """Whether it has no host, and its work says what it waits for: the arguments "after" name another's "place"."""
        return "after" in self.capture.argument_keys

    def launch_figures(self, kernels: Ids, meaning: str) -> Floats:
        """`blocks_per_sm` or `occupancy_percent`. NaN where it is absent, or no launch could have it."""
        values = self.arguments.as_floats(self.cells(kernels, meaning))
        return np.where((values >= 0) & (values <= (100 if meaning == "occupancy_percent" else 2**63)), values, np.nan)

    @cached_property
    def track_device(self) -> Ids:
        """Each track's device, or -1 for the host."""
        return np.array([-1 if track.device is None else track.device for track in self.tracks], np.int64)

    @cached_property
    def device_by_id(self) -> dict[int, Device]:
        return {device.id: device for device in self.devices if device.id is not None}

    @cached_property
    def device_operators(self) -> Ids:
        """The operators of compiled programs. They never run on the host, so each is a range over its work, on a track
        of the device. Its category is the label of its phase, if that is known."""
        named = self.events.operator[self.events.work]
        operators = present(named[named >= 0], len(self.events))
        return operators[self.track_device[self.events.track[operators]] >= 0]

    @cached_property
    def work_by_device(self) -> dict[int, Ids]:
        """The ids of each device's work that has a place in time."""
        work = self.events.timed(self.events.work)
        device = self.track_device[self.events.track[work]]
        order = np.argsort(device, kind="stable")
        numbers, firsts = np.unique(device[order], return_index=True)
        return dict(zip(numbers.tolist(), np.split(work[order], firsts[1:]), strict=False))


@dataclass
class Links:
    """A producer's own evidence of what belongs together. `derive` turns it into columns, and it is not stored."""

    correlation: Ids  # per event: shared by a launch and its device work, and growing with time; UNKNOWN if none
    # Each a pair of columns: events, and the operators that the producer names for them.
    operators: tuple[Ids, Ids] = field(default_factory=lambda: (_no_rows(), _no_rows()))
    forward: tuple[Ids, Ids] = field(default_factory=lambda: (_no_rows(), _no_rows()))
    # Device work and its launch, where no correlation ties them. Such work gets no operator.
    launches: tuple[Ids, Ids] = field(default_factory=lambda: (_no_rows(), _no_rows()))
    # Kernels and their family, where the producer knows better than their names.
    families: tuple[Ids, Codes] = field(default_factory=lambda: (_no_rows(), _no_rows()))
    step_numbers: dict[int, int] = field(default_factory=dict)  # by the marker's name id
    # Starts and durations to nest by, where rounding has made the events' own inconsistent with each other.
    nesting_times: tuple[Times, Times] | None = None
