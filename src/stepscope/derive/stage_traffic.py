"""The messages between a pipeline's stages, and the work that the host issues between them."""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.collectives import collectives_of
from stepscope.derive.memo import once_per_trace
from stepscope.derive.nesting import outermost
from stepscope.derive.threads import driving_tracks
from stepscope.derive.waits.account import waits_of
from stepscope.knowledge.collectives import Group, operation_of
from stepscope.model.arrays import UNKNOWN, Ids, Times, distinct, follow
from stepscope.model.kinds import Family, Kind, Operation, Role
from stepscope.model.trace import Trace


@dataclass(frozen=True)
class Traffic:
    """Times are the host's, and sorted."""

    posted: Times
    edges: Times  # those, and when the host began and ceased to wait for a message
    tracks: Ids  # the threads that post them
    peers: frozenset[int]  # those that are known for sure
    groups: tuple[Group, ...]

    def last_edge(self, times: Times) -> Times:
        return follow(self.edges, np.searchsorted(self.edges, times, "right") - 1, UNKNOWN)

    def next_edge(self, times: Times) -> Times:
        following: Times = np.append(self.edges, [np.iinfo(np.int64).max])[np.searchsorted(self.edges, times)]
        return following


@dataclass(frozen=True)
class Issued:
    """With a device, each launch of work other than communication; else each outermost operator, or annotation."""

    event: Ids
    start: Times  # sorted
    end: Times
    length: Times  # of the work


@once_per_trace
def traffic_of(trace: Trace) -> Traffic | None:
    """A message from inside an operator, as in ring attention, is not between stages."""
    events = trace.events
    rows = np.flatnonzero((events.role == int(Role.COMMUNICATION)) | (events.family == int(Family.COMMUNICATION)))
    if not (trace.names.classify(events.name[rows], operation_of) >= Operation.SEND).any():
        return None
    found = collectives_of(trace)
    call = np.where(found.device < 0, found.event, events.origin(found.event))
    posted = np.where(found.device < 0, found.posted, follow(events.start, call, UNKNOWN))
    kept = (found.operation >= Operation.SEND) & (posted != UNKNOWN)
    if not kept.any() or not (kept := kept & ~events.covered(_host_events(trace, Kind.OP)).contains(posted)).any():
        return None
    on_host = kept & (found.device < 0)
    edges = [posted[kept], found.start[on_host], found.end[on_host]]
    if (events.family[events.work] == int(Family.COMMUNICATION)).all():  # then a wait for the device is for a message
        edges += [waits_of(trace).for_device.start, waits_of(trace).for_device.end]
    messages = found.messages
    choices = (messages.peers[choice] for choice in np.unique(messages.choice[kept[messages.row]]).tolist())
    peers = frozenset(choice[0] for choice in choices if len(choice) == 1)
    groups = tuple(found.groups[index] for index in np.unique(found.group[kept]).tolist())
    tracks = np.unique(events.track[call[kept]])
    return Traffic(np.sort(posted[kept]), distinct(np.concatenate(edges)), tracks, peers, groups)


@once_per_trace
def issued_work(trace: Trace) -> Issued:
    events = trace.events
    work = events.timed(events.work[events.family[events.work] != int(Family.COMMUNICATION)])
    call = events.origin(work)
    work, call = work[call >= 0], call[call >= 0]
    if not len(work):
        work = call = outermost(events, _host_events(trace, Kind.OP))
    if not len(work):
        work = call = outermost(events, _host_events(trace, Kind.ANNOTATION))
    order = np.argsort(events.start[call], kind="stable")
    order = order[events.start[call[order]] != UNKNOWN]
    return Issued(call[order], events.start[call[order]], events.end(call[order]), events.duration[work[order]])


def _host_events(trace: Trace, kind: Kind) -> Ids:
    events = trace.events
    rows = events.timed(events.of_kind(kind))
    kept: Ids = rows[driving_tracks(trace)[events.track[rows]] & (events.role[rows] != int(Role.COMMUNICATION))]
    return kept
