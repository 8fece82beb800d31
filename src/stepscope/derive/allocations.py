"""Memory records in order of time: each allocation with its free, and what each was for."""

from dataclasses import dataclass

import numpy as np

from stepscope import _native
from stepscope.derive.modules import Modules
from stepscope.derive.nesting import enclosing, nearest, outermost
from stepscope.derive.phases import Phases, host_windows
from stepscope.model.arrays import UNKNOWN, Array, Codes, Ids, Integers, Mask, Times, follow, group_numbers, window_at
from stepscope.model.kinds import Kind, Phase, Role
from stepscope.model.trace import Trace


@dataclass(frozen=True)
class Ledger:
    """The records of one device. A column that names a record holds its row here, and -1 for none."""

    device: int | None  # None for the host
    time: Times
    address: Integers
    size: Integers  # negative for a free
    is_reservation: Mask
    allocated: Integers  # the producer's counters after the record, or UNKNOWN
    reserved: Integers
    change: Integers  # the sum of allocations and frees so far
    partner: Ids  # an allocation's free, and a free's allocation
    gone_by: Integers  # the first record at which an allocation is known to be gone; past the end if there is none
    operator: Ids  # a name id, or -1
    frame: Ids  # the name id of the innermost Python frame, or -1
    module: Ids  # a node, or -1
    phase: Codes
    step: Ids  # a row of Steps, or -1


def find_ledgers(trace: Trace, phases: Phases, modules: Modules) -> list[Ledger]:
    """The memory records of each device that has any, and then those of the host."""
    events, memory = trace.events, trace.memory
    rows = np.flatnonzero((memory.start != UNKNOWN) & (memory.size != UNKNOWN))
    rows = rows[np.argsort(memory.start[rows], kind="stable")]
    time, owner, device = memory.start[rows], memory.owner[rows], np.maximum(memory.device[rows], -1)

    # That `empty` took the memory says nothing. The operator that called it does.
    operators = events.of_kind(Kind.OP)
    operator = follow(nearest(events, operators[events.role[operators] != int(Role.SETUP)]), owner)
    operator = np.where(operator >= 0, operator, follow(nearest(events, outermost(events, operators)), owner))
    frame = np.full(len(rows), -1)
    if (events.kind == int(Kind.PYTHON)).any():
        frame = enclosing(events, memory.track[rows], time, frames=True)
    module = follow(modules.of_event, np.where((operator < 0) & (frame >= 0), frame, owner))
    phase = follow(phases.phase, window_at(phases.start, phases.end, time), Phase.OTHER)
    phase = np.where(operator >= 0, follow(phases.of_event, operator, 0), phase)
    step = np.zeros(len(rows), np.int64) if trace.steps.method == "window" else window_at(*host_windows(trace), time)
    step = step if len(trace.steps) else step - 1

    ledgers = []
    for number in sorted(np.unique(device).tolist(), key=lambda number: (number < 0, number)):
        own = np.flatnonzero(device == number)
        columns = memory.address, memory.size, memory.allocated, memory.reserved
        address, size, allocated, reserved = (column[rows[own]] for column in columns)
        is_reservation = memory.is_reservation[rows[own]]
        partner, gone_by = _pair(address, size, is_reservation)
        if number < 0 and (is_apart := (size > 0) & (allocated == 0) & (reserved == size) & ~is_reservation).any():
            allocated, reserved = _with_uncounted(allocated, size, partner, is_apart), np.zeros_like(reserved)
        ledgers.append(
            Ledger(
                None if number < 0 else number,
                time[own],
                address,
                size,
                is_reservation,
                np.where(allocated < 0, UNKNOWN, allocated),
                # An allocator with no pool of its own reports that it has reserved nothing.
                np.where((reserved < 0) | (reserved.max() <= 0), UNKNOWN, reserved),
                np.cumsum(np.where(is_reservation, 0, size)),
                partner,
                gone_by,
                follow(events.name, operator[own]),
                follow(events.name, frame[own]),
                module[own],
                phase[own],
                step[own],
            )
        )
    return ledgers


def _with_uncounted(allocated: Array, size: Array, partner: Array, is_apart: Array) -> Array:
    """Shared memory, in which a loader's workers hand over batches, keeps no total: its records all say 0."""
    is_apart = is_apart | follow(is_apart, partner, False)
    is_counted = ~is_apart & ((size > 0) | (partner >= 0) | (allocated != 0))
    latest = np.maximum.accumulate(np.where(is_counted, np.arange(len(size)), -1))
    counted = follow(allocated, latest, max(int((allocated - size)[is_counted][:1].sum()), 0))
    return np.where(counted < 0, UNKNOWN, counted + np.cumsum(size * is_apart))


def _pair(address: Integers, size: Integers, is_reservation: Mask) -> tuple[Ids, Ids]:
    rows = np.flatnonzero((address != UNKNOWN) & (size != 0))
    place = group_numbers(is_reservation[rows], address[rows])[0]
    order = np.argsort(place, kind="stable")
    rows, place = rows[order], place[order]
    found = np.empty(len(rows), np.int64)
    _native.pair_up(place, size[rows] > 0, False, found)
    partner, gone_by = np.full(len(size), -1), np.full(len(size), len(size))
    partner[rows] = follow(rows, found)
    # Where the record of a free was lost, the address being given out again shows that it happened.
    is_reused = np.flatnonzero(place[1:] == place[:-1])
    gone_by[rows[is_reused]] = rows[is_reused + 1]
    return partner, np.where(partner >= 0, partner, gone_by)
