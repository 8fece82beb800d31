"""Starts a changed replay as it would find itself after many steps, and not as the recording began.

A change alters how far the host runs ahead of its device, and one rank ahead of another. Over a few steps, getting
there would pass for the effect of the change.
"""

from collections.abc import Collection

import numpy as np

from stepscope.model.arrays import Times
from stepscope.replay.job import Job, Outcome, Start

_NEGLIGIBLE = 0.002  # of the replayed time


def settled(job: Job, outcome: Outcome, late_steps: list[int], absent: Collection[int]) -> Outcome:
    """`late_steps` has, for each rank, a step by whose start the replay has settled."""
    if not all(late_steps):
        return outcome
    firsts = [0] * len(late_steps)
    (lead, start), (old_lead, old_start), (new_lead, new_start) = (
        _state(job, time, steps)
        for time, steps in ((job.unchanged.time, firsts), (job.unchanged.time, late_steps), (outcome.time, late_steps))
    )
    lead = _moved(lead, old_lead, new_lead) - lead
    delay = np.zeros(len(lead), np.int64)
    # Ranks can only be compared at the same step.
    numbers = {(graph.numbers[0], graph.numbers[step]) for graph, step in zip(job.graphs, late_steps, strict=True)}
    if len(numbers) == 1 and job.is_joined.any():
        peer = next(rank for rank in range(len(lead)) if rank not in absent)
        start, old_start, new_start = (each - each[peer] for each in (start, old_start, new_start))
        delay = _moved(start, old_start, new_start) - start
        delay[list(absent)] = 0
    if max(np.abs(lead).max(), np.abs(delay).max()) <= _NEGLIGIBLE * max(int(each.sum()) for each in outcome.steps):
        return outcome
    return job.simulate(outcome.weight, Start(delay, lead))


def _state(job: Job, time: Times, steps: list[int]) -> tuple[Times, Times]:
    """How far each host is ahead of its device when a step starts, and when that is."""
    starts = time[[job.step_nodes(rank)[step] for rank, step in enumerate(steps)]]
    hosts = time[[job.first_node[rank] + job.graphs[rank].host_step_nodes[step] for rank, step in enumerate(steps)]]
    return starts - hosts, starts


def _moved(first: Times, old: Times, new: Times) -> Times:
    """The first state, moved as the change moved the late one, but never past it."""
    return np.clip(first + new - old, np.minimum(first, new), np.maximum(first, new))
