"""Which collectives of different ranks are the same one. What is in doubt stays unmatched."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stepscope.derive.collectives import Collectives
from stepscope.derive.pairing import Side, pair
from stepscope.model.arrays import Array, group_numbers, is_any
from stepscope.model.kinds import Operation

_MOST_REFERENCES = 8  # bounds the work where hundreds of ranks match nothing


@dataclass(frozen=True)
class Meetings:
    """A meeting is one collective as two or more traces saw it."""

    ids: list[Array]  # per trace, each collective's meeting, or -1
    evidence: Array  # per meeting, the least sure `pairing.Evidence` that it rests on

    def __len__(self) -> int:
        return len(self.evidence)


def match(traces: Sequence[Collectives]) -> Meetings:
    """`traces` are those of one run and span."""
    ids = [np.full(len(each), -1, np.int64) for each in traces]
    lanes: dict[Hashable, list[Side]] = defaultdict(list)
    ranks = [each.rank for each in traces]
    for index, each in enumerate(traces):
        # Two traces of one rank are not peers, and nothing says which of them ran with the others.
        if len(traces) > 1 and (each.rank is None or ranks.count(each.rank) == 1):
            for key, side in _sides(index, each):
                lanes[key].append(side)
    evidence, count = [np.zeros(0, np.uint8)], 0
    for sides in lanes.values():
        sides.sort(key=lambda side: -len(side.rows))
        # Whatever the first trace lacks, the others may still share.
        for place, reference in enumerate(sides[:-1][:_MOST_REFERENCES]):
            if (ids[reference.trace][reference.rows] >= 0).all():
                continue
            found = [(other, *pair(reference, other)) for other in sides[place + 1 :]]
            least_sure = np.zeros(len(reference.rows), np.uint8)
            joined = []
            for other, ours, theirs, how in found:
                free = (ids[reference.trace][reference.rows[ours]] < 0) & (ids[other.trace][other.rows[theirs]] < 0)
                least_sure[ours[free]] = np.maximum(least_sure[ours[free]], how[free])
                joined.append((other.trace, other.rows[theirs[free]], ours[free]))
            met = np.flatnonzero(least_sure)
            number = np.cumsum(least_sure > 0) - 1 + count
            for trace, rows, ours in (*joined, (reference.trace, reference.rows[met], met)):
                ids[trace][rows] = number[ours]
            evidence.append(least_sure[met])
            count += len(met)
    return Meetings(ids, np.concatenate(evidence))


def _sides(index: int, each: Collectives) -> Iterator[tuple[Hashable, Side]]:
    is_direct = is_any(each.operation, Operation.SEND, Operation.RECEIVE)
    usable = (each.operation != Operation.NONE) & (each.operation != Operation.SEND_RECEIVE)
    usable &= ~is_direct | ((each.peer >= 0) & (each.rank is not None))
    same_size = is_direct | is_any(each.operation, Operation.ALL_REDUCE, Operation.BROADCAST, Operation.REDUCE)
    whole = Side(
        index,
        np.arange(len(each)),
        each.start,
        each.end,
        each.step,
        np.where(is_direct, int(Operation.SEND), each.operation),
        np.where(same_size, each.size, -1),
        each.sequence,
        each.origin_ns,
        each.has_step_numbers,
    ).take(usable)
    rank = -1 if each.rank is None else each.rank
    sender = np.where(each.operation == Operation.SEND, rank, each.peer)[usable]
    receiver = np.where(each.operation == Operation.RECEIVE, rank, each.peer)[usable]
    group, device = each.group[usable], each.device[usable]
    number, firsts = group_numbers(group, device >= 0, sender, receiver)
    for lane, first in enumerate(firsts.tolist()):
        members, inside = each.groups[group[first]], number == lane
        # A process that drives several devices of a group is several ranks in one.
        if members.evidence != "ambiguous" and members.size != 1 and np.ptp(device[inside]) == 0:
            key = members.name, members.ranks, device[first] >= 0, sender[first], receiver[first]
            yield key, whole.take(inside)
