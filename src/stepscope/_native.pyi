"""Every index is checked: a bad one raises IndexError, and columns that differ in length raise ValueError."""

from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]

FRAME_LEVEL: int
FLAT_LEVEL: int

class LimitError(Exception): ...

class Scanner:
    def __init__(
        self,
        rewrite: bool,
        timed_names: bool = False,
        literal_names: bool = False,
        known_seams: list[int] = ...,
        threads: int = 1,
        piece_bytes: int = ...,
    ) -> None: ...
    def feed(self, text: bytes, /) -> None:
        """With several threads, the last few pieces of the text are scanned only during a later call."""

    def feed_file(self, descriptor: int, offset: int, size: int, /) -> None: ...
    def finish(self) -> dict[str, memoryview]:
        """Ends the scan and gives the tables that batches refer to. Only `take_*` may follow."""

    def take_batch(self) -> dict[str, memoryview]: ...
    def take_rewritten(self) -> memoryview: ...
    @property
    def batch_bytes(self) -> int: ...
    @property
    def event_count(self) -> int: ...
    @property
    def lost_bytes(self) -> int: ...
    @property
    def seams(self) -> list[int]: ...
    @property
    def has_event_list(self) -> bool: ...
    @property
    def is_event_list_closed(self) -> bool: ...
    @property
    def is_bare_array(self) -> bool: ...
    @property
    def header(self) -> list[str]: ...

class PickleReader:
    def __init__(self, expansion: int, /) -> None: ...
    def feed(self, piece: bytes, /) -> bool:
        """True once the pickle has ended. A LimitError says what is wrong with it."""

    def finish(self) -> tuple[int, memoryview, memoryview, memoryview]:
        """The root, the cells, and the texts' offsets and bytes. Call it once, after the end."""

def run_allocator(
    step: _Array,
    address: _Array,
    size: _Array,
    pool: _Array,
    limit: int,
    max_split: int,
    expands: bool,
    block_address: _Array,
    block_size: _Array,
    block_pool: _Array,
    reserved: _Array,
    /,
) -> int:
    """Fills the last four columns, and returns the first row that passes the limit, or -1."""

def nest(
    track: _Array,
    start: _Array,
    duration: _Array,
    level: _Array,
    track_count: int,
    children_first: bool,
    order: _Array,
    parent: _Array,
    depth: _Array,
    frame: _Array,
    self_time: _Array,
    threads: int,
    /,
) -> int:
    """Fills the last five columns, and returns the number of slices that cross another."""

def take(values: _Array, rows: _Array, taken: _Array, /) -> None: ...
def mark(rows: _Array, marked: _Array, /) -> None: ...
def search_sorted(ordered: _Array, wanted: _Array, right: bool, places: _Array, /) -> None: ...
def find_timed(start: _Array, duration: _Array, rows: _Array, is_timed: _Array, /) -> None: ...
def cover(start: _Array, duration: _Array, rows: _Array, /) -> tuple[memoryview, memoryview]: ...
def keep_freed_memory() -> None:
    """For the whole process and for good, so only for a command that ends soon."""

def inherit(order: _Array, parent: _Array, values: _Array, /) -> None:
    """Replaces each negative value by that of the nearest ancestor that has one."""

def add_to_ancestors(order: _Array, parent: _Array, values: _Array, /) -> None:
    """Turns each value into the sum over its subtree."""

def pair_up(group: _Array, opens: _Array, first_in_first_out: bool, partner: _Array, /) -> None:
    """Matches openers with closers within each run of equal `group`; -1 where there is none."""

def longest_paths(
    source: _Array, target: _Array, weight: _Array, recorded: _Array, time: _Array, last_edge: _Array, /, *room: _Array
) -> None:
    """Raises each node's `time` to the longest path into it, and notes that path's last edge, or -1.

    `room` is three int32 columns to work in: two by node, and one by edge.
    """

def trace_back(source: _Array, last_edge: _Array, time: _Array, node: int, until: int, /) -> memoryview:
    """The edges of the longest path into `node`, last first, as far back as the time `until`."""

def add_by(group: _Array, values: _Array, results: _Array, /) -> None: ...
def raise_by(group: _Array, values: _Array, results: _Array, /) -> None: ...
def texts_as_floats(offsets: _Array, data: _Array, indices: _Array, unit: str, numbers: _Array, /) -> None: ...
def objects_as_text(
    shape: _Array,
    first_cell: _Array,
    scope: int,
    cells: _Array,
    shape_start: _Array,
    member_key: _Array,
    member_scope: _Array,
    key_offsets: _Array,
    key_bytes: _Array,
    value_offsets: _Array,
    value_bytes: _Array,
    /,
) -> tuple[memoryview, memoryview]:
    """The offsets and bytes of one JSON object per event."""

def lay_out(
    order: _Array,
    track: _Array,
    aside: _Array,
    start: _Array,
    duration: _Array,
    parent: _Array,
    slack: _Array,
    lane: _Array,
    /,
) -> tuple[memoryview, memoryview, memoryview]:
    """Gives each slice the first free `lane` below its parent's, within the band `2 * track + aside`.

    Two slices share a lane if they overlap by no more than their track's `slack`.
    Returns the ids by band, lane and start; where each such row begins among them; and each row's band.
    """

def total_by_name(
    ids: _Array,
    track: _Array,
    name: _Array,
    start: _Array,
    duration: _Array,
    parent: _Array,
    depth: _Array,
    nests: _Array,
    begin: int,
    end: int,
    calls: _Array,
    total: _Array,
    self_time: _Array,
    longest: _Array,
    /,
) -> None:
    """Fills the last four columns, by name, from what `ids` (whole trees, in their order) hold of that time."""

def count_before(values: _Array, edges: _Array, counts: _Array, /) -> None:
    """How many of the values are below each edge. Both are in order."""

def protobuf_fields(
    data: _Array, starts: _Array, ends: _Array, stopped: _Array, /
) -> tuple[memoryview, memoryview, memoryview, memoryview]:
    """Each field of each message in `data`: its message, tag, value or length, and end.

    `stopped` is where each message's last good field ends.
    """

def first_equal_bytes(data: _Array, starts: _Array, ends: _Array, firsts: _Array, /) -> None:
    """For each stretch of `data`, the first with the same bytes."""

class Pyramid:
    """Over float32 values, none of them negative."""

    def __init__(self, values: _Array, /) -> None: ...
    def over(self, firsts: _Array, ends: _Array, places: _Array, totals: _Array, /) -> None:
        """For each range, the place of its highest value, or -1 if it is empty, and its sum."""

def exit_on_signals() -> None:
    """From now on SIGINT, SIGTERM and SIGHUP end the process at once, whatever it is doing."""

def hold_signals() -> None:
    """Puts that end off until `release_signals`. A thread must not hold them twice."""

def release_signals() -> None: ...

class LockTimer:
    """A thread that writes a file, without the interpreter lock, if it is not armed again in time."""

    def __init__(self, signal_number: int, stacks_file: int, /) -> None:
        """faulthandler must already be registered for that signal and that file descriptor."""

    def arm(
        self, seconds: float, folders: list[str], path: str, header: str, at_sigterm: str, recorders: list[int], /
    ) -> None:
        """The file gets the header, the stacks, and what each `std::string (*)(bool, bool)` in `recorders` returns.

        Unless `at_sigterm` is empty, it is the header of a file without stacks, written if SIGTERM ends the process.
        """

    def close(self) -> None: ...

def spilling_allocator(
    numpy_api: object, folder: bytes, most_bytes: int, least_array_bytes: int, spared_disk_bytes: int, /
) -> object:
    """One for NumPy. Once large arrays hold `most_bytes`, it maps new ones from unnamed files, if it can."""

def use_allocator(numpy_api: object, allocator: object, /) -> object:
    """For the arrays that this thread makes from now on. Returns the one that it had."""

def release_spilled_pages() -> None: ...
def return_freed_memory() -> None:
    """Gives the gaps in the heap back to the system."""
