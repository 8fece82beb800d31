"""When devices and the host were doing what, as layers of intervals in order of precedence."""

import numpy as np

from stepscope.derive.host_collectives import host_collectives
from stepscope.derive.silences import silences_of
from stepscope.derive.threads import driving_tracks
from stepscope.derive.unrecorded import unrecorded_on
from stepscope.derive.waits.account import waits_of
from stepscope.model.arrays import Ids, is_any, take
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.message import say
from stepscope.model.trace import Trace

DEVICE_PARTS = ("compute", "communication", "copy", "unrecorded", "idle")
HOST_PARTS = ("data loading", "waiting for the device", "operators", "communication", "outside operators")
UNRECORDED_COLLECTIVES = say("Communication is unknown: this job has peers, but its profiler records no collectives.")
UNSIZED_GROUP = say("The size of a group was not recorded. Any rank of it that was not given may be later than these.")


def device_layers(trace: Trace, work: Ids) -> list[Intervals]:
    """When `work`, all of one device, was computing, communicating, copying or unrecorded; the rest is idle."""
    events = trace.events
    is_copy = events.kind[work] == int(Kind.COPY)
    is_communication = events.family[work] == int(Family.COMMUNICATION)
    layers = [events.covered(work[chosen]) for chosen in (~is_copy & ~is_communication, is_communication, is_copy)]
    return [*layers, unrecorded_on(trace, int(trace.track_device[events.track[work[0]]]))]


def host_layers(trace: Trace) -> list[Intervals]:
    """When the host was in each of HOST_PARTS, except the last, which is whatever remains."""
    events, waits, hosted = trace.events, waits_of(trace), host_collectives(trace)
    driving = take(driving_tracks(trace), events.track)
    # On a GPU job the host's calls only enqueue a collective, as any other operator does its kernel.
    transfers = (events.role == int(Role.COMMUNICATION)) & driving & (not trace.devices)
    transfers[hosted.event[hosted.is_message]] = False
    calls = is_any(events.kind, int(Kind.OP), int(Kind.RUNTIME)) & driving & ~transfers
    rows = np.flatnonzero(calls)
    parent = events.parent[rows]
    operators = events.covered(rows[(parent < 0) | ~take(calls | transfers, parent)])
    communication = events.covered(np.flatnonzero(transfers)) | waits.for_peers
    if not trace.devices and len(running := hosted.event[~hosted.is_inline]):
        # Gaps too short to be judged go to the collective that runs in them.
        communication |= events.covered(running) - Intervals(silences_of(trace).begin, silences_of(trace).end)
    return [
        events.covered(np.flatnonzero(driving & (events.role == int(Role.DATA_LOADING)))),
        waits.for_device,
        operators - waits.for_peers if waits.for_peers.length else operators,
        communication,
    ]


def host_work_layers(trace: Trace) -> list[Intervals]:
    """The layers of `device_layers` for a trace without devices, where a copy is an operator like any other."""
    *_, operators, communication = host_layers(trace)
    if not trace.capture.classifies_events:
        operators = trace.events.covered(np.flatnonzero(trace.events.parent < 0))
    return [operators, communication, Intervals.none(), Intervals.none()]
