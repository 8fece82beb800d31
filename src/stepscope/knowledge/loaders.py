"""A DataLoader's settings, which our recorder puts on the event of each batch."""

from dataclasses import dataclass
from typing import Any

from stepscope.model.arguments import as_count
from stepscope.model.arrays import group_numbers, sum_by
from stepscope.model.kinds import Role
from stepscope.model.trace import Trace

_KEYS = ("num_workers", "prefetch_factor", "batch_size", "pin_memory", "persistent_workers")


@dataclass(frozen=True)
class Loader:
    """None stands for unknown."""

    workers: int
    prefetch: int | None
    batch_size: int | None
    pins: bool | None
    is_persistent: bool | None
    starts_over: bool  # it began an epoch during the recording


def slowest_loader(trace: Trace) -> Loader | None:
    """The loader that takes the most time, if its settings were recorded."""
    events, arguments = trace.events, trace.arguments
    rows = events.with_role(Role.DATA_LOADING)
    # Lightning's own annotation lies around the loader's.
    rows = rows[trace.names.classify(events.name[rows], lambda name: name.startswith("enumerate("), bool)]
    if not len(rows):
        return None
    cells = [arguments.cells_of(events, rows, key) for key in _KEYS]
    number, firsts = group_numbers(*cells)
    slowest = sum_by(number, events.known_duration(rows), len(firsts)).argmax()
    workers, prefetch, batch_size, pins, persists = (arguments.value(each[firsts[slowest]]) for each in cells)
    if _count(workers) is None:
        return None
    are_first = arguments.described(arguments.cells_of(events, rows[number == slowest], "first_batch"), _flag)
    return Loader(workers, _count(prefetch), _count(batch_size), _flag(pins), _flag(persists), any(are_first))


def _count(value: Any) -> int | None:
    return as_count(value, 10**9)


def _flag(value: Any) -> bool | None:
    return value if isinstance(value, bool) else None
