"""One trace's sends and receives. One kernel can carry several, if they were batched."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from stepscope.derive.call_places import places_among
from stepscope.derive.nesting import nearest
from stepscope.knowledge import collectives as producers
from stepscope.knowledge.collectives import Group
from stepscope.model.arguments import as_integer
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Mask, follow, group_numbers, is_any
from stepscope.model.kinds import Kind, Operation, Role
from stepscope.model.trace import Trace


@dataclass(frozen=True)
class Messages:
    """One row per send or receive, in the order of the collectives that carry them."""

    row: Ids  # of the trace's collectives
    is_send: Mask
    is_assumed: Mask  # its batch does not list its members, and is taken for one send and one receive with one peer
    size: Integers  # -1 if unknown
    place: Integers  # of the host's call; see `call_places`
    is_backward: Mask  # it seems to carry gradients, if it is a pipeline's
    stage: Integers  # that sends or receives it, where the schedule tells; else -1
    choice: Integers  # an index into `peers`
    # The ranks that it may be to or from; none if it may be any. Libraries record a peer's place in its group, and not
    # always the group.
    peers: list[tuple[int, ...]]

    def __len__(self) -> int:
        return len(self.row)


def messages_of(
    trace: Trace, rank: int | None, event: Ids, caller: Ids, operation: Integers, size: Integers, place: Integers
) -> Messages:
    """The arrays are columns of the trace's collectives. `caller` is the host event that may name the peer, or -1."""
    single = np.flatnonzero(is_any(operation, Operation.SEND, Operation.RECEIVE))
    batches = np.flatnonzero(operation == Operation.SEND_RECEIVE)
    member, member_operation, batch, member_place = _members_of_batches(
        trace, event[batches], caller[batches], event[single]
    )
    unlisted = np.delete(batches, batch)
    row = np.concatenate([single, batches[batch], unlisted, unlisted])
    described_by = np.concatenate([event[single], member, event[unlisted], event[unlisted]])
    named_by = np.append(np.where(caller[single] >= 0, caller[single], event[single]), described_by[len(single) :])
    assumed = np.repeat([Operation.SEND, Operation.RECEIVE], len(unlisted))
    is_send = np.concatenate([operation[single], member_operation, assumed]) == Operation.SEND
    sizes, choice, peers = _describe(trace, rank, described_by, named_by, is_send)
    sizes[: len(single)] = size[single]
    order = np.argsort(row, kind="stable")
    is_backward, stage = np.zeros(len(row), bool), np.full(len(row), -1)
    if len(single) and () in peers:
        own = slice(len(single))
        is_backward[own], stage[own] = _place_in_pipeline(trace, event[single], named_by[own], is_send[own])
    places = np.concatenate([place[single], member_place, np.full(len(assumed), -1)])
    return Messages(
        row=row[order],
        is_send=is_send[order],
        is_assumed=order >= len(row) - len(assumed),
        size=sizes[order],
        place=places[order],
        is_backward=is_backward[order],
        stage=stage[order],
        choice=choice[order],
        peers=peers,
    )


def _place_in_pipeline(trace: Trace, event: Ids, call: Ids, is_send: Mask) -> tuple[Mask, Integers]:
    """Gradients are sent after a backward pass, and received for one."""
    events = trace.events
    posted, backward = events.start[call], np.sort(events.start[events.timed(events.with_role(Role.BACKWARD))])
    done = np.where(trace.track_device[events.track[event]] < 0, events.end(event), events.end(call))
    sent, received = np.sort(posted[is_send]), np.sort(done[~is_send])
    since = np.where(is_send, follow(received, np.searchsorted(received, posted) - 1, UNKNOWN), done)
    until = np.where(is_send, posted, np.append(sent, [np.iinfo(np.int64).max])[np.searchsorted(sent, done)])
    is_backward = np.searchsorted(backward, until) > np.searchsorted(backward, since)

    def code(name: str) -> int:
        found = producers.scheduled_message(name)
        return 2 * found[0] + found[1] if found else -1

    marks = events.timed(events.of_kind(Kind.ANNOTATION))
    marks = marks[trace.names.classify(events.name[marks], code, np.int64) >= 0]
    mark = nearest(events, marks)[call] if len(marks) else np.full(len(call), -1)
    codes = np.full(len(call), -1)
    codes[mark >= 0] = trace.names.classify(events.name[mark[mark >= 0]], code, np.int64)
    return np.where(codes >= 0, codes & 1 == 1, is_backward), codes >> 1


def argument_cells(trace: Trace, rows: Ids, key: str) -> Integers:
    """An argument's value, from the kernel or else from its operator."""
    cells = trace.arguments.cells_of(trace.events, rows, key)
    operator = trace.events.operator[rows]
    lacking = np.flatnonzero((cells == UNKNOWN) & (operator >= 0))
    cells[lacking] = trace.arguments.cells_of(trace.events, operator[lacking], key)
    return cells


def _members_of_batches(trace: Trace, batches: Ids, callers: Ids, singles: Ids) -> tuple[Ids, Ids, Ids, Integers]:
    """The operators that describe a send or a receive and launch nothing; which of the two; its batch; its place."""
    events, none = trace.events, np.zeros(0, int)
    launched = follow(events.start, events.launch[batches], UNKNOWN)
    if (launched == UNKNOWN).all():
        return none, none, none, none
    calls = events.timed(events.with_role(Role.COMMUNICATION))
    flushes = calls[(events.kind[calls] != Kind.OP) & np.isin(events.name[calls], events.name[callers[callers >= 0]])]
    calls = calls[(events.kind[calls] == Kind.OP) & ~np.isin(calls, events.operator[singles])]
    calls = calls[np.argsort(events.start[calls], kind="stable")]
    cells, inverse = np.unique(argument_cells(trace, calls, producers.ARGUMENT_KEYS["operation"]), return_inverse=True)
    named = [producers.operation_of(str(trace.arguments.value(cell))) for cell in cells.tolist()]
    operation, by_launch = np.array(named, int)[inverse], np.argsort(launched, kind="stable")
    following = np.searchsorted(launched[by_launch], events.start[calls])
    kept = is_any(operation, Operation.SEND, Operation.RECEIVE) & (following < len(batches))
    # A range such as `nccl:coalesced` that came and went before that launch held the true one, whose kernel is lost.
    flushed = np.sort(events.end(flushes))
    kept &= np.searchsorted(flushed, events.start[calls]) >= np.searchsorted(
        flushed, follow(launched[by_launch], following.clip(max=len(batches) - 1))
    )
    group, *peers = (
        argument_cells(trace, calls, producers.ARGUMENT_KEYS[key]) for key in ("group", "destination", "source")
    )
    place = np.where(np.maximum(*peers) != UNKNOWN, places_among(trace, calls, operation, group, *peers), -1)
    return calls[kept], operation[kept], by_launch[following[kept]], place[kept]


def _describe(
    trace: Trace, rank: int | None, described_by: Ids, named_by: Ids, is_send: Mask
) -> tuple[Integers, Integers, list[tuple[int, ...]]]:
    """Sizes and possible peers. Messages repeat, so each distinct description is read once."""
    events, value = trace.events, cache(trace.arguments.value)
    recorded = {meaning: argument_cells(trace, described_by, key) for meaning, key in producers.ARGUMENT_KEYS.items()}
    recorded["values"] = trace.cells(named_by, "values")
    number, firsts = group_numbers(events.name[named_by], is_send, *recorded.values())
    declared = producers.declared_groups(trace) if len(firsts) else []
    peers: dict[tuple[int, ...], int] = {}
    sizes, choice = np.empty((2, len(firsts)), np.int64)
    for index, first in enumerate(firsts.tolist()):
        arguments = {meaning: value(cells[first]) for meaning, cells in recorded.items()}
        group = producers.group_of(arguments, declared, trace.capture.world_size)
        place = producers.peer_in_group(trace.names[events.name[named_by[first]]], arguments["values"])
        stated = as_integer(arguments["destination" if is_send[first] else "source"])
        possible = _possible_peers(rank, stated, place, declared if group.evidence == "ambiguous" else [group])
        size = producers.size_from_arguments(Operation.SEND, arguments)
        sizes[index], choice[index] = -1 if size is None else size, peers.setdefault(possible, len(peers))
    return sizes[number], choice[number], list(peers)


def _possible_peers(rank: int | None, stated: int | None, place: int | None, groups: list[Group]) -> tuple[int, ...]:
    """`stated` is a rank of the job, and `place` one of the group, which is among `groups`."""
    members = [group.ranks for group in groups if group.ranks]
    only = members[0] if len(members) == 1 else ()
    if len(only) == 2 and rank in only:
        return (only[only[0] == rank],)
    if place is not None and place < len(only):
        return (only[place],)
    if stated is not None and stated >= 0:
        return (only[stated] if stated not in only and stated < len(only) else stated,)
    if place is not None:
        return tuple(sorted({ranks[place] for ranks in members if place < len(ranks) and ranks[place] != rank})) or (
            place,
        )
    return ()
