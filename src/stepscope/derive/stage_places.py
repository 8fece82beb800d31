"""Which ranks form a trace's pipeline, and the stages and microbatches that its marks leave unnumbered."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from stepscope.derive.pipeline_tilings import Tiling, tilings_of
from stepscope.derive.stage_marks import StageMarks
from stepscope.derive.stage_traffic import Traffic, traffic_of
from stepscope.knowledge.collectives import Group, declared_groups
from stepscope.knowledge.stage_names import PIPELINE_GROUP, Pass
from stepscope.model.arrays import Ids, Integers, earlier_equals, group_numbers
from stepscope.model.trace import Trace


@dataclass(frozen=True)
class Place:
    position: int  # among the ranks of its pipeline, from the first stage
    size: int | None  # the number of those ranks
    chunks: int  # stages on each rank
    members: tuple[int, ...] | None = None
    is_guess: bool = False  # neither marks nor a group's description tell it, so other ranks' traces may refute it
    tiling: Tiling | None = None  # its pipeline is one of several in a group; only all their traces can show that


def possible_places(trace: Trace, marks: StageMarks) -> tuple[Place, ...]:
    """Of the groups that could carry its messages, only those count in which its place fits what it computes."""
    rank, traffic = trace.capture.rank, traffic_of(trace)
    chains = _chains(trace, rank, traffic) if rank is not None else []
    if (marks.stage >= 0).all():
        stages = np.unique(marks.stage).tolist()
        fitting = [each for each in chains if each.index(rank) == stages[0] and stages[-1] < len(each) * len(stages)]
        places = tuple(Place(stages[0], len(each), len(stages), each) for each in fitting)
        return places or (Place(stages[0], None, len(stages)),)
    if not traffic:
        return ()
    step = trace.events.step[marks.event]
    own = np.flatnonzero(step == step[len(step) // 2])
    is_forward = marks.direction[own] == Pass.FORWARD
    count, ahead = int(is_forward.sum()), int(np.append(is_forward, False).argmin())
    began = trace.steps.host_start[step[own[0]]] if step[own[0]] >= 0 else traffic.posted[0]
    is_first = np.searchsorted(traffic.posted, began) == np.searchsorted(traffic.posted, marks.start[own[0]], "right")
    is_guess = not _described(trace)
    parts = _parts(trace, rank, traffic) if is_guess and rank is not None else []
    return tuple(
        Place(position, len(chain), chunks, chain, is_guess, tiling)
        for chain, tiling in [*((chain, None) for chain in chains), *parts]
        if ((position := chain.index(rank)) == 0) == is_first
        if (chunks := _chunks(position, len(chain), count, ahead))
    )


def common_place(places: Sequence[Place]) -> Place | None:
    """What they agree on, if that includes the stages."""
    places = [each for each in places if not each.tiling]
    if len({(each.position, each.chunks) for each in places}) != 1:
        return None
    first = places[0]
    if len(places) == 1:
        return first
    return Place(first.position, first.size if all(each.size == first.size for each in places) else None, first.chunks)


def numbered(marks: StageMarks, step: Ids, place: Place | None) -> StageMarks:
    """Microbatches go in order. An interleaved rank takes as many as there are ranks through each chunk in turn."""
    if (marks.stage >= 0).all() and (marks.microbatch >= 0).all():
        return marks
    turn = _counted(step, marks.direction, marks.stage)
    stage, microbatch = marks.stage, turn
    if place and place.chunks == 1 and (stage < 0).any():
        stage = np.full(len(stage), place.position)
        microbatch = _counted(step, marks.direction, stage)
    elif place and place.size and (stage < 0).any():
        chunk = turn // place.size % place.chunks
        stage = place.position + place.size * np.where(marks.direction == Pass.FORWARD, chunk, place.chunks - 1 - chunk)
        microbatch = _counted(step, marks.direction, stage)
    return replace(marks, stage=stage, microbatch=np.where(marks.microbatch >= 0, marks.microbatch, microbatch))


def _counted(*keys: Integers) -> Integers:
    """How many equal rows come before each."""
    return earlier_equals(group_numbers(*keys)[0])


def _chunks(position: int, size: int, count: int, ahead: int) -> int | None:
    """From the forward passes before the first backward one, of `count` in all. None if no schedule has so many."""
    if ahead in (count, size - position):
        return 1
    more, rest = divmod(ahead - 1 - 2 * (size - 1 - position), size)
    return more + 1 if more > 0 and not rest and count % (size * (more + 1)) == 0 else None


def _described(trace: Trace) -> list[Group]:
    return [group for group in declared_groups(trace) if PIPELINE_GROUP.fullmatch(group.description or "")]


def _chains(trace: Trace, rank: int, traffic: Traffic | None) -> list[tuple[int, ...]]:
    """The lists of ranks that may be its pipeline."""
    used, peers = (traffic.groups, traffic.peers) if traffic else ((), frozenset[int]())
    if described := _described(trace):
        return sorted({group.ranks for group in described if group.ranks and len(group.ranks) > 1})
    groups = [group for group in used if group.ranks] or declared_groups(trace)
    return sorted({chain for group in groups if (chain := _chain_in(group, rank, peers))})


def _parts(trace: Trace, rank: int, traffic: Traffic) -> list[tuple[tuple[int, ...], Tiling | None]]:
    """Its pipeline under each tiling of the largest group that it may send in."""
    groups = [group.ranks for group in traffic.groups if group.ranks]
    largest = max(groups or [group.ranks or () for group in declared_groups(trace)], key=len, default=())
    if rank not in largest:
        return []
    parts = ((tiling.chain_at(largest.index(rank)), tiling) for tiling in tilings_of(largest))
    return [(chain, tiling) for chain, tiling in parts if _chain_in(Group(ranks=chain), rank, traffic.peers) == chain]


def _chain_in(group: Group, rank: int, peers: frozenset[int]) -> tuple[int, ...] | None:
    """A group may hold several pipelines side by side, as DeepSpeed's does. Then neighbours are a stride apart."""
    ranks = group.ranks or ()
    if len(ranks) < 2 or not {rank, *peers} <= set(ranks):
        return None
    own = ranks.index(rank)
    stride = min((abs(ranks.index(peer) - own) for peer in peers - {rank}), default=1)
    chain, position = ranks[own % stride :: stride], own // stride
    return chain if peers <= {chain[position - 1], chain[(position + 1) % len(chain)]} else None
