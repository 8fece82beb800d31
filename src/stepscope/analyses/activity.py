"""When devices and the host were doing what, as layers of intervals in order of precedence."""

import numpy as np

from stepscope.derive.phases import driving_tracks
from stepscope.model.arrays import Array, is_any
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.message import say
from stepscope.model.trace import Trace

DEVICE_PARTS = ("compute", "communication", "copy", "idle")
HOST_PARTS = ("data loading", "waiting for the device", "operators", "communication", "outside operators")
UNRECORDED_COLLECTIVES = say("Communication is unknown: this job has peers, but its profiler records no collectives.")
UNSIZED_GROUP = say("The size of a group was not recorded. Any rank of it that was not given may be later than these.")


def device_layers(trace: Trace, work: Array) -> list[Intervals]:
    """Compute, communication and copies, for the work of one device."""
    events = trace.events
    is_copy = events.kind[work] == int(Kind.COPY)
    is_communication = events.family[work] == int(Family.COMMUNICATION)
    return [events.covered(work[chosen]) for chosen in (~is_copy & ~is_communication, is_communication, is_copy)]


def host_layers(trace: Trace) -> list[Intervals]:
    """One layer for each of HOST_PARTS but the last."""
    events = trace.events
    driving = driving_tracks(trace)[events.track]
    communicates = events.role == int(Role.COMMUNICATION)
    # A collective on a thread of its own is the transfer itself. On a GPU job the host only enqueues it.
    transfers = communicates & (not trace.devices)
    calls = is_any(events.kind, int(Kind.OP), int(Kind.RUNTIME)) & driving & ~transfers
    rows = np.flatnonzero(calls)
    parent = events.parent[rows]
    return [
        events.covered(np.flatnonzero(driving & (events.role == int(Role.DATA_LOADING)))),
        events.covered(np.flatnonzero(driving & (events.role == int(Role.WAIT)))),
        events.covered(rows[(parent < 0) | ~(calls[parent] | transfers[parent])]),
        events.covered(np.flatnonzero(transfers)),
    ]


def host_work_layers(trace: Trace) -> list[Intervals]:
    """Compute, communication and copies on a host without devices, whose copies are operators like any other."""
    *_, operators, communication = host_layers(trace)
    if trace.capture.format == "chrome":
        operators = trace.events.covered(np.flatnonzero(trace.events.parent < 0))
    return [operators, communication, trace.events.covered(np.zeros(0, int))]
