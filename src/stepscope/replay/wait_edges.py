"""The host's waits as dependencies: which queued work each must see the end of."""

from dataclasses import dataclass, replace

import numpy as np

from stepscope.derive.launches import streams_of
from stepscope.derive.waits.account import HostWaits, waits_of
from stepscope.derive.waits.table import Certainty, Waits, Why
from stepscope.knowledge.pytorch_names import waits_for_an_event
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Times, max_by
from stepscope.model.trace import Trace
from stepscope.replay.queues import SLACK_NS, Queues

_CALL_NS = 10_000  # what a synchronising call costs when there is nothing to wait for, at most
_RETURN_NS = 500_000  # a waiting call returns within this of the work's end


@dataclass(frozen=True)
class WaitEdges:
    waiter: Ids  # a row of the waits
    awaited: Ids  # a row of Queues
    latency: Times  # from the end of the work to the end of the wait
    certainty: Integers


def waits_between(trace: Trace, begin: int, end: int) -> HostWaits:
    """The waits of these steps, less what their calls cost in any case."""
    whole = waits_of(trace)
    waits = whole.rows.take((whole.rows.end >= begin) & (whole.rows.begin <= end))
    # Where device work was not recorded, a wait for it can only be taken as it is.
    waits = waits.take((waits.why >= Why.COLLECTIVE) | bool(trace.work_by_device))
    cost = np.where(waits.why <= Why.FULL_QUEUE, (waits.end - waits.begin).clip(max=_CALL_NS), 0)
    working = whole.others_working
    near = (working.end >= begin) & (working.start <= waits.end.max(initial=end))
    waits = replace(waits, begin=waits.begin + cost)
    return HostWaits(waits, working.where(near))


def wait_edges(trace: Trace, waits: Waits, queues: Queues) -> WaitEdges:
    events, unnamed = trace.events, np.flatnonzero(waits.work < 0)
    waiter, work = [np.flatnonzero(waits.work >= 0)], [waits.work[waits.work >= 0]]
    for stream in streams_of(trace):
        # Which stream a call waits for is seldom recorded. It cannot be work that came later, or that ended after it.
        place = stream.last_done(waits.issued_by[unnamed], waits.done_by[unnamed])
        waiter.append(unnamed[place >= 0])
        work.append(stream.event[place[place >= 0]])
    awaited = queues.rows_of(np.concatenate(work))
    rows, awaited = np.concatenate(waiter)[awaited >= 0], awaited[awaited >= 0]

    finished = max_by(rows, queues.end[awaited], len(waits))
    is_call, was_held = waits.why < Why.FULL_QUEUE, finished > waits.begin
    lag = waits.end - np.where(finished == UNKNOWN, waits.end, finished)
    returns = lag[is_call & was_held & (np.abs(lag) < _RETURN_NS)]
    usual = max(int(np.median(returns)), 0) if len(returns) >= 3 else SLACK_NS
    latency = np.select([is_call, waits.why == Why.THREAD], [usual, lag.clip(0, _RETURN_NS)], 0)

    # An event may have been recorded after older work than the last to end, unless that work's end released the call.
    names = events.name[waits.event]
    is_for_event = (waits.why == Why.SYNC) & (waits.work < 0) & trace.names.classify(names, waits_for_an_event, bool)
    is_guess = is_for_event[rows] & (queues.end[awaited] < waits.end[rows] - _RETURN_NS)
    is_guess |= (is_for_event & ~was_held)[rows]
    certainty = np.minimum(waits.certainty[rows], np.where(is_guess, Certainty.LIKELY, Certainty.CERTAIN))
    return WaitEdges(rows, awaited, latency[rows], certainty)
