"""Device work to its launch and operator; backward operators to forward ones."""

import numpy as np

from stepscope.derive.nesting import nearest
from stepscope.model.arrays import UNKNOWN, follow, latest_match
from stepscope.model.kinds import Kind
from stepscope.model.trace import Links, Trace
from stepscope.sources.scratch import Scratch


def link(trace: Trace, links: Links, scratch: Scratch) -> None:
    events = trace.events
    events.launch, events.operator, events.forward = (scratch.full(len(events), -1, np.int32) for _ in range(3))

    calls, work = events.of_kind(Kind.RUNTIME), events.work
    known_calls = calls[links.correlation[calls] != UNKNOWN]
    # Where several calls share an id (a driver call inside a runtime call, or merged processes), the latest wins.
    match = latest_match(
        links.correlation[known_calls],
        events.start[known_calls],
        links.correlation[work],
        events.start[work],
        or_next=True,
    )
    events.launch[work] = follow(known_calls, match)

    # Nesting is the better evidence. The producer's word serves where a launch is missing, or on another thread.
    events.operator[calls] = nearest(events, events.of_kind(Kind.OP))[calls]
    rows, named = (column[links.operators[1] >= 0] for column in links.operators)
    is_call = events.kind[rows] == int(Kind.RUNTIME)
    is_work = np.isin(rows, work, kind="table")
    adopted = (events.operator[rows] < 0) & is_call & (events.start[rows] <= events.end(named))
    events.operator[rows[adopted]] = named[adopted]
    events.operator[work] = follow(events.operator, events.launch[work])
    adopted = is_work & (events.launch[rows] < 0)
    events.operator[rows[adopted]] = named[adopted]

    backward, forward = links.forward
    events.forward[backward[forward >= 0]] = forward[forward >= 0]
