"""The host calls that block until the device has caught up."""

import numpy as np

from stepscope.model.arrays import UNKNOWN, Array, distinct, follow, latest_match
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Trace
from stepscope.readers.pytorch_names import is_synchronous_call, touches_pageable_memory


def blocking_copies(trace: Trace) -> Array:
    """The copies that can hold their caller, and whose call had not returned when they began."""
    events, names = trace.events, trace.names
    copies = events.timed(events.of_kind(Kind.COPY))
    copies = copies[events.launch[copies] >= 0]
    launch = events.launch[copies]
    can_block = names.classify(events.name[copies], touches_pageable_memory, bool)
    can_block |= names.classify(events.name[launch], is_synchronous_call, bool)
    blocking: Array = copies[
        can_block & (events.role[launch] == int(Role.COPY_CALL)) & (events.end(launch) > events.start[copies])
    ]
    return blocking


def passed_on(trace: Trace, calls: Array) -> Array:
    """When a runtime's own thread had passed each launch on to the device; UNKNOWN where none had to."""
    events = trace.events
    relays = events.timed(events.with_role(Role.RELAY))
    if not len(relays):
        return np.full(len(calls), UNKNOWN)
    ticket = np.where(calls >= 0, trace.cells(calls, "ticket"), UNKNOWN)
    found = latest_match(trace.cells(relays, "ticket"), -events.end(relays), ticket, -events.start[calls])
    return follow(events.end(relays), np.where(ticket == UNKNOWN, -1, found), UNKNOWN)


def blocking_calls(trace: Trace) -> Array:
    events = trace.events
    return events.timed(distinct(np.append(events.with_role(Role.WAIT), events.launch[blocking_copies(trace)])))
