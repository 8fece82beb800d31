"""What each operation waits for, which the file leaves to be known from how such jobs run.

Computations, collectives and each kind of message have a stream. A computation waits for its input and, the first time,
for its parameters; a send for its computation; and the step's last collectives and the optimizer for each other.
"""

from dataclasses import dataclass

import numpy as np

from stepscope.formats.bytedance.timeline import Op, Timeline
from stepscope.model.arrays import (
    Ids,
    Integers,
    Mask,
    Times,
    earlier_equals,
    follow,
    group_numbers,
    is_any,
    latest_match,
    max_by,
)

_SLACK_NS = 50_000


@dataclass(frozen=True)
class Order:
    """Per operation of the timeline. -1 stands for none."""

    after: Ids  # two rows: operations on the worker's other streams that it waits for
    peer: Ids  # the worker at the other end of a message
    sequence: Integers  # equal for the members of a collective, or the two ends of a message
    arrival: Times  # when it began to wait for its peers
    microbatch: Integers  # of a pass; counted, since an interleaved schedule's own numbers may run through its chunks


def order_of(timeline: Timeline) -> Order:
    after, peer = np.full((2, len(timeline)), -1), np.full(len(timeline), -1)
    meeting = np.full(len(timeline), -1)
    _order_steps(timeline, after)
    _order_collectives(timeline, after)
    for direction in (Op.FORWARD, Op.BACKWARD):
        sends, receives, receiver = _order_messages(timeline, direction, after)
        peer[sends], peer[receives] = receiver, timeline.worker[sends]
        meeting[sends] = meeting[receives] = sends
    _order_first_gradients(timeline, after)
    rows = timeline.rows_of(Op.GATHER, Op.SCATTER, Op.SEPARATE, Op.EMBEDDING, Op.CLIP)
    op, step = timeline.op[rows], timeline.step[rows]
    place = earlier_equals(timeline.turn[rows] * len(Op) + op)
    number, _ = group_numbers(step, op, place, group_of(timeline)[rows])
    meeting[rows] = len(timeline) + number
    # A wrong guess must not make a circle, so nothing waits for what began after it.
    after[follow(timeline.start, after.ravel()).reshape(2, -1) > timeline.end + _SLACK_NS] = -1
    microbatch = earlier_equals(group_numbers(timeline.turn, timeline.op, timeline.chunk)[0])
    return Order(after, peer, meeting, _arrivals(timeline, after, meeting), microbatch)


def group_of(timeline: Timeline) -> Ids:
    """Per operation, a number that the members of its process group share, among operations of its kind."""
    workers, op = timeline.workers, timeline.op
    replicas, pipeline = (group_numbers(each, workers.shard)[0] for each in (workers.stage, workers.replica))
    kinds = [is_any(op, Op.GATHER, Op.SCATTER, Op.SEPARATE), op <= Op.EMBEDDING, op == Op.CLIP]
    return np.select(kinds, [replicas[timeline.worker], pipeline[timeline.worker], 0], timeline.worker)


def _last(among: Ids, keys: Ids) -> Ids:
    """For each operation, the last of `among` with its key."""
    last: Ids = max_by(keys[among], among, int(keys.max()) + 1).clip(-1)[keys]
    return last


def _order_steps(timeline: Timeline, after: Ids) -> None:
    """Each stream's first operation waits for the end of the worker's step before."""
    computing = np.flatnonzero(timeline.computes)
    last = max_by(timeline.turn[computing], computing, int(timeline.turn.max()) + 1).clip(-1)
    firsts = np.flatnonzero((earlier_equals(timeline.turn * len(Op) + timeline.stream) == 0) & (timeline.step > 0))
    firsts = firsts[~timeline.computes[firsts]]
    after[1, firsts] = last[timeline.turn[firsts] - 1]


def _order_collectives(timeline: Timeline, after: Ids) -> None:
    of_chunk = group_numbers(timeline.turn, timeline.chunk.clip(0))[0]
    forward, backward, gathers = (timeline.rows_of(op) for op in (Op.FORWARD, Op.BACKWARD, Op.GATHER))
    firsts = forward[earlier_equals(of_chunk[forward]) == 0]
    after[1, firsts] = _last(gathers, of_chunk)[firsts]
    collectives = np.flatnonzero(timeline.stream == Op.GATHER)
    reducing = collectives[timeline.op[collectives] != Op.GATHER]
    after[0, reducing] = _last(np.flatnonzero(timeline.computes & (timeline.op != Op.OPTIMIZER)), timeline.turn)[
        reducing
    ]
    scatters = timeline.rows_of(Op.SCATTER)  # they can overlap the backward passes of other chunks
    after[0, scatters] = _last(backward, of_chunk)[scatters]
    optimizers = timeline.rows_of(Op.OPTIMIZER)
    after[1, optimizers] = _last(reducing, timeline.turn)[optimizers]


def _order_messages(timeline: Timeline, direction: Op, after: Ids) -> tuple[Ids, Ids, Ids]:
    """Returns the sends that have a receive, those receives, and their workers."""
    workers, computations = timeline.workers, timeline.rows_of(direction)
    onward = 1 if direction == Op.FORWARD else -1
    stage, depth = timeline.model_stage, int(timeline.model_stage[computations].max(initial=0)) + 1
    found = []
    for op, towards in ((Op(Op.FORWARD_SEND + direction), onward), (Op(Op.FORWARD_RECEIVE + direction), -onward)):
        has_peer = (stage[computations] + towards >= 0) & (stage[computations] + towards < depth)
        messages, own = _served(timeline, op, computations, has_peer)
        if op < Op.FORWARD_RECEIVE:
            after[0, messages] = computations[own]
        else:
            after[0, computations[own]] = messages
            has_earlier = earlier_equals(timeline.turn[computations])[own] > 0
            after[0, messages[has_earlier]] = computations[own[has_earlier] - 1]
        found.append(messages[has_peer[own]])
    sends, receives = found
    pipeline = group_numbers(workers.replica, workers.shard)[0]
    both = np.append(sends, receives)
    to = np.append(workers.stage[timeline.worker[sends]] + onward, workers.stage[timeline.worker[receives]])
    place = np.append(earlier_equals(timeline.turn[sends]), earlier_equals(timeline.turn[receives]))
    key = group_numbers(pipeline[timeline.worker[both]], to % timeline.stages, timeline.step[both], place)[0]
    sent, received = key[: len(sends)], key[len(sends) :]
    other = latest_match(received, received, sent, sent)
    return sends[other >= 0], receives[other[other >= 0]], timeline.worker[receives[other[other >= 0]]]


def _order_first_gradients(timeline: Timeline, after: Ids) -> None:
    """A step's first receive of gradients is posted as the forward pass before their backward pass begins."""
    passes, turn = timeline.rows_of(Op.FORWARD, Op.BACKWARD), timeline.turn
    place = np.flatnonzero(timeline.op[passes] == Op.BACKWARD)
    place = place[(earlier_equals(turn[passes[place]]) == 0) & (earlier_equals(turn[passes])[place] >= 2)]
    receives = after[0, passes[place]]
    after[0, receives[receives >= 0]] = passes[place - 2][receives >= 0]


def _served(timeline: Timeline, op: Op, computations: Ids, has_peer: Mask) -> tuple[Ids, Ids]:
    """The messages of one kind that go with a computation, and the index of each one's.

    An interleaved schedule also records calls that move nothing: before the first computation or after the last, and
    for the two ends of the model.
    """
    turn, count, messages = timeline.turn, int(timeline.turn.max()) + 1, timeline.rows_of(op)
    middle = (timeline.start + timeline.end)[computations] // 2  # edges can be off by the timers' error
    if op < Op.FORWARD_RECEIVE:
        first = -max_by(turn[computations], -middle, count).clip(-(2**62))
        messages = messages[timeline.end[messages] >= first[turn[messages]]]
    else:
        messages = messages[timeline.start[messages] <= max_by(turn[computations], middle, count)[turn[messages]]]
    recorded, needed = (np.bincount(turn[each], minlength=count) for each in (messages, computations[has_peer]))
    served = np.flatnonzero(has_peer | (recorded > needed)[turn[computations]])
    totals = np.bincount(turn[computations[served]], minlength=count)
    place = earlier_equals(turn[messages])
    if op >= Op.FORWARD_RECEIVE:  # the first stage's first can be missing
        place += (totals - recorded).clip(0)[turn[messages]]
    fits = place < totals[turn[messages]]
    return messages[fits], served[((np.cumsum(totals) - totals)[turn[messages]] + place)[fits]]


def _arrivals(timeline: Timeline, after: Ids, meeting: Ids) -> Times:
    """The file leaves waiting out. Each member waited for as long as it was free before the last one was."""
    rows, start, end = np.flatnonzero(meeting >= 0), timeline.start, timeline.end
    streams = timeline.turn * len(Op) + timeline.stream
    before = latest_match(streams, np.arange(len(timeline)), streams[rows], rows - 1)
    computing = np.flatnonzero(timeline.computes)
    computed = latest_match(timeline.turn[computing], end[computing], timeline.turn[rows], start[rows] + _SLACK_NS)
    awaited = before, follow(computing, computed), *after[:, rows]
    free = np.max([timeline.step_edges[timeline.step[rows]], *(follow(end, each, 0) for each in awaited)], axis=0)
    free = np.minimum(free, start[rows])
    arrival = start.copy()
    arrival[rows] -= max_by(meeting[rows], free, int(meeting.max()) + 1)[meeting[rows]] - free
    arrival[rows] = np.maximum(arrival[rows], free)
    # Where clocks disagree, a message can seem to be received before it is sent.
    sends = rows[is_any(timeline.op[rows], Op.FORWARD_SEND, Op.BACKWARD_SEND)]
    first_end = -max_by(meeting[rows], -end[rows], int(meeting.max()) + 1).clip(-(2**62))
    arrival[sends] = np.minimum(arrival[sends], first_end[meeting[sends]])
    return arrival
