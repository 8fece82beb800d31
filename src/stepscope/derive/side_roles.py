"""Withdraws the role of an evaluation or a checkpoint from events whose content contradicts their name."""

import numpy as np

from stepscope.derive.nesting import nearest
from stepscope.model.arrays import Ids, Mask, Times, follow, is_any
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Events, Trace


def confirm_side_work(trace: Trace) -> None:
    events = trace.events
    rows = np.flatnonzero(is_any(events.role, int(Role.CHECKPOINT), int(Role.EVALUATION)))
    if not len(rows):
        return
    is_checkpoint = events.role[rows] == int(Role.CHECKPOINT)
    # Such as a `test()` that trains, or a range named "checkpoint" around a block that is recomputed.
    training = np.flatnonzero(is_any(events.role, int(Role.BACKWARD), int(Role.OPTIMIZER)))
    is_wrong = _holds(events, rows, np.append(training, events.forward[events.forward >= 0]))
    is_wrong |= follow(nearest(events, np.flatnonzero(events.role == int(Role.BACKWARD))), rows) >= 0
    is_wrong |= follow(nearest(events, events.with_role(Role.MODULE)), rows) >= 0
    # Such as a `validate()` that checks arguments.
    calls = np.flatnonzero(is_any(events.kind, int(Kind.OP), int(Kind.RUNTIME)))
    is_wrong |= ~is_checkpoint & ~_holds(events, rows, calls)
    # Pickling a tensor, as to send it to another rank, calls torch.save.
    called = np.flatnonzero(events.parent[rows] >= 0)
    callers = events.name[events.parent[rows[called]]]
    is_wrong[called] |= trace.names.classify(callers, lambda name: name.endswith(": __reduce__"), bool)
    events.role[rows[is_wrong]] = Role.NONE


def _holds(events: Events, rows: Ids, others: Ids) -> Mask:
    """Which of `rows` one of `others` starts in, on the same thread."""
    others, holds = events.placed(others), np.zeros(len(rows), bool)
    for track in np.unique(events.track[rows]).tolist():
        here = events.track[rows] == track
        starts: Times = np.sort(events.start[others[events.track[others] == track]])
        holds[here] = np.searchsorted(starts, events.end(rows[here])) > np.searchsorted(
            starts, events.start[rows[here]]
        )
    return holds
