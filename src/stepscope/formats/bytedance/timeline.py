"""The operations of every worker in a timeline, as columns."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.model.arguments import as_integer
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Mask, Times, group_numbers, is_any, max_by
from stepscope.model.errors import FileError
from stepscope.model.message import say

THREAD_NAME = re.compile(r"PP rank (\d{1,6}), TP rank (\d{1,6}), (compute|pp-comm|tp-comm|dp-comm|misc)")
_THREADS_OF_A_WORKER = 5
_MOST_WORKERS = 16_384
_LARGEST_NUMBER = 10**9
_LONGEST_NS = 10**14


class Op(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    FORWARD_SEND = 2
    BACKWARD_SEND = 3
    FORWARD_RECEIVE = 4
    BACKWARD_RECEIVE = 5
    GATHER = 6  # from here to OTHER_COLLECTIVE, they share a stream
    SCATTER = 7
    SEPARATE = 8
    EMBEDDING = 9
    CLIP = 10
    OTHER_COLLECTIVE = 11  # with workers that the file lacks
    OPTIMIZER = 12
    OTHER_COMPUTE = 13
    RANGE = 14  # not understood, or around other operations


_OPS = {
    "forward-compute": Op.FORWARD,
    "backward-compute": Op.BACKWARD,
    "forward-send": Op.FORWARD_SEND,
    "backward-send": Op.BACKWARD_SEND,
    "forward-recv": Op.FORWARD_RECEIVE,
    "backward-recv": Op.BACKWARD_RECEIVE,
    "params-all-gather": Op.GATHER,
    "grads-reduce-scatter": Op.SCATTER,
    "separate-grads-all-reduce": Op.SEPARATE,
    "embedding-grads-all-reduce": Op.EMBEDDING,
    "optimizer-clip-main-grad": Op.CLIP,
    "layernorm-grads-all-reduce": Op.OTHER_COLLECTIVE,
    "optimizer": Op.OPTIMIZER,
    "backward-wgrad-compute": Op.OTHER_COMPUTE,
    "gc": Op.OTHER_COMPUTE,
}


@dataclass(frozen=True)
class Workers:
    rank: Ids
    replica: Ids  # its data-parallel rank
    stage: Ids
    shard: Ids  # its tensor-parallel rank


@dataclass(frozen=True)
class Timeline:
    """By worker and start. Communication starts when its last member arrives, as the file has it."""

    event: Ids  # of the draft
    worker: Ids
    op: Integers
    step: Ids  # an index into `numbers`
    chunk: Integers  # the worker's own number for the part of the model, or -1
    start: Times
    end: Times
    workers: Workers
    numbers: Integers
    step_edges: Times

    def __len__(self) -> int:
        return len(self.event)

    @cached_property
    def stages(self) -> int:
        return int(self.workers.stage.max()) + 1

    @cached_property
    def model_stage(self) -> Integers:
        """Of a computation, counted over the whole model."""
        stage: Integers = self.chunk.clip(0) * self.stages + self.workers.stage[self.worker]
        return stage

    @cached_property
    def turn(self) -> Ids:
        """One number for each worker's part in each step."""
        turn: Ids = self.worker * len(self.numbers) + self.step
        return turn

    @cached_property
    def computes(self) -> Mask:
        return is_any(self.op, Op.FORWARD, Op.BACKWARD, Op.OPTIMIZER, Op.OTHER_COMPUTE)

    @cached_property
    def stream(self) -> Integers:
        """The first kind of operation on its stream."""
        return np.select([self.computes, self.op == Op.RANGE], [Op.FORWARD, Op.RANGE], self.op.clip(max=Op.GATHER))

    def rows_of(self, *ops: Op) -> Ids:
        return np.flatnonzero(is_any(self.op, *ops))


def timeline_of(draft: JsonDraft) -> Timeline | None:
    """None if no operation has a worker, a step and a time."""
    events = draft.events
    places = np.array([_place(track.process, track.thread, track.name) for track in draft.tracks], np.int64)
    rows = np.flatnonzero((places[events.track, 0] >= 0) & (events.start != UNKNOWN) & (events.duration != UNKNOWN))
    step = draft.arguments.integers(events, rows, "step")
    is_possible = (np.abs(events.start[rows]) < 10_000 * _LONGEST_NS) & (np.abs(events.duration[rows]) < _LONGEST_NS)
    rows, step = (each[(step >= 0) & (step < _LARGEST_NUMBER) & is_possible] for each in (rows, step))
    if not len(rows):
        return None
    worker, firsts = group_numbers(places[events.track[rows], 0])
    if len(firsts) > _MOST_WORKERS:
        raise FileError(draft.content.path, say("past a limit: it holds over {most:,} processes", most=_MOST_WORKERS))
    workers = Workers(*places[events.track[rows[firsts]]].T)
    numbers, step = np.unique(step, return_inverse=True)
    # Where clocks disagree, a transfer seems to end before its last member arrives.
    end = events.start[rows] + events.duration[rows]
    start = np.minimum(events.start[rows], end)
    # The steps are samples from a long run, which the file spaces out for the eye.
    first, last = -max_by(step, -start, len(numbers)), max_by(step, end, len(numbers))
    edges = np.append([0], np.cumsum(last - first))
    start, end = (each + (edges[:-1] - first)[step] for each in (start, end))
    op = draft.names.classify(events.name[rows], lambda name: _OPS.get(name, Op.RANGE), np.int64)
    chunk, sequence = (
        draft.arguments.integers(events, rows, key).clip(-1, _LARGEST_NUMBER) for key in ("model_chunk", "seq_id")
    )
    order = np.lexsort((sequence, end, start, step, worker))
    columns = rows[order], worker[order], op[order], step[order], chunk[order], start[order], end[order]
    return Timeline(*columns, workers, numbers, edges)


def _place(process: str, thread: str, name: str | None) -> tuple[int, int, int, int]:
    """The columns of `Workers`, or -1 for a thread of no worker."""
    named, replica, number = THREAD_NAME.fullmatch(name or ""), as_integer(process), as_integer(thread)
    if not named or replica is None or number is None or not 0 <= min(replica, number) <= number < _LARGEST_NUMBER:
        return -1, -1, -1, -1
    return number // _THREADS_OF_A_WORKER, min(replica, _LARGEST_NUMBER), int(named[1]), int(named[2])
