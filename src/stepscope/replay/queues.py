"""The work that runs beside the host, in queues: what each piece waits for, and the latencies of this trace.

Recorded times are evidence here, for which dependencies exist and for a few averages. No single one becomes a weight.
"""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.host_collectives import host_collectives
from stepscope.derive.launches import passed_on
from stepscope.derive.threads import driving_tracks
from stepscope.derive.waits.calls import blocking_copies
from stepscope.derive.waits.table import Certainty, Waits, Why
from stepscope.model.arrays import UNKNOWN, Ids, Integers, Mask, Times, follow, latest_match, split_by
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.trace import Trace

SLACK_NS = 5_000  # host and device clocks disagree by about this
_PROMPT_NS = 100_000  # no latency is longer; a longer delay has a cause
_DEFAULT_LATENCY_NS = 5_000
_DEFAULT_GAP_NS = 1_000
_LEAST_SAMPLES = 3
_MOST_STREAMS = 24


@dataclass(frozen=True)
class Queues:
    """One row per piece of work, by queue and then in order."""

    event: Ids
    queue: Ids
    start: Times
    end: Times
    on_host: Mask  # a collective, send or receive that a host thread performs
    call: Ids  # the host event that launched it; -1 if it keeps its recorded start
    issued: Times  # the start of that call, else its own
    blocks: Mask  # its call returns only when it is done

    def __len__(self) -> int:
        return len(self.event)

    @property
    def follows(self) -> Ids:
        """The rows that wait for the row before them."""
        return np.flatnonzero((np.diff(self.queue) == 0) & (self.call[1:] >= 0)) + 1

    @property
    def first_launched(self) -> Ids:
        """The first row of each device's queue that has a launch."""
        rows = np.flatnonzero((self.call >= 0) & ~self.on_host)
        return rows[np.unique(self.queue[rows], return_index=True)[1]]

    def rows_of(self, events: Ids) -> Ids:
        """The row of each event, or -1."""
        order = np.argsort(self.event)
        rows = follow(order, np.searchsorted(self.event[order], events, "right") - 1)
        return np.where(follow(self.event, rows) == events, rows, -1)

    def issued_by(self, rows: Ids) -> Times:
        """For the rows of one queue, in order. Work with no launch was issued no later than what follows it."""
        return np.minimum.accumulate(self.issued[rows][::-1])[::-1]

    def by_queue(self) -> list[Ids]:
        """The rows of each of the busiest device queues."""
        rows = np.flatnonzero(~self.on_host)
        queues = split_by(rows, self.queue[rows]) if len(rows) else []
        return sorted(queues, key=len)[-_MOST_STREAMS:]


def queues_of(trace: Trace, waits: Waits, begin: int, end: int, last: int) -> Queues:
    """The work that is unfinished at `begin` and was launched by `end` or, with no launch, started by `last`."""
    events, hosted = trace.events, host_collectives(trace)
    work = events.timed(events.work)
    work = work[events.end(work) >= begin]
    event = np.concatenate([work, hosted.event])
    call = np.concatenate([_launches(trace, work), np.where(hosted.is_inline, hosted.event, hosted.call)])
    start = np.append(events.start[work], hosted.posted)
    # What a driving thread posts goes on side by side, so each has a queue of its own.
    own_queue = len(trace.tracks) + np.arange(len(hosted.event))
    queue = np.append(events.track[work], np.where(hosted.is_inline, own_queue, events.track[hosted.event]))
    issued = np.where(call == event, start, follow(events.start, call, UNKNOWN))
    order = np.flatnonzero((events.end(event) >= begin) & np.where(issued == UNKNOWN, start <= last, issued <= end))
    order = order[np.lexsort((issued[order], start[order], queue[order]))]
    event, start, issued = event[order], start[order], issued[order]
    call = np.where(issued >= begin, call[order], -1)
    blocks = np.isin(event, blocking_copies(trace), kind="table") & (call >= 0)
    issued = np.where(issued == UNKNOWN, start, issued)
    queues = Queues(event, queue[order], start, events.end(event), order >= len(work), call, issued, blocks)
    # A collective is done once the host has stopped waiting for it, however late its own thread says so.
    waits = waits.take((waits.why == Why.COLLECTIVE) & (waits.certainty >= Certainty.LIKELY))
    rows = queues.rows_of(waits.work)
    np.minimum.at(queues.end, rows[rows >= 0], np.maximum(waits.end, follow(start, rows))[rows >= 0])
    return queues


def _launches(trace: Trace, work: Ids) -> Ids:
    """Each piece's launch. What a runtime starts by itself has no correlation id, and goes with the latest operator."""
    events = trace.events
    launch = events.launch[work]
    keys, own = trace.capture.argument_keys.get("correlation"), np.flatnonzero(launch < 0)
    if not keys or trace.capture.launch_evidence != "id" or len(own) == len(work):
        return launch
    if len(own := own[trace.arguments.integers(events, work[own], *keys) <= 0]):
        calls = events.timed(events.of_kind(Kind.OP))
        calls = calls[driving_tracks(trace)[events.track[calls]]]
        calls = calls[np.argsort(events.start[calls], kind="stable")]
        launch[own] = follow(calls, np.searchsorted(events.start[calls], events.start[work[own]], "right") - 1)
    return launch


@dataclass(frozen=True)
class Latencies:
    handed_over: Times  # per row: the moment of its call, on the host, from which it may start
    launch: Times  # per row: from then to its start, on an idle queue
    gap: Times  # per row: from the end of the work before it to its start, when it was already waiting
    relayed: Times  # per row: the part of `launch` that a runtime's own thread took to pass it on


def latencies_of(trace: Trace, queues: Queues) -> Latencies:
    """One rule: a latency is the typical delay of the work for which nothing else stood in the way.

    Launch latency is the median by kind of call, counted from the call's end, or from its start if it blocks. Gaps add
    up over thousands of kernels, so they take the mean, apart for kernels of one graph. The time that a runtime's own
    thread took to pass a launch on, or a collective's thread to wake, is the host's, and is kept as recorded.
    """
    events, follows = trace.events, queues.follows
    previous_end = np.full(len(queues), UNKNOWN)
    previous_end[follows] = queues.end[follows - 1]
    is_launched = queues.call >= 0
    call_end = np.where(is_launched, events.end(queues.call), queues.start)
    relayed = np.minimum(passed_on(trace, queues.call), queues.start).clip(call_end) - call_end
    call_end = call_end + relayed
    reference = np.where(queues.blocks, queues.issued, call_end)
    same_call = np.zeros(len(queues), bool)
    same_call[follows] = queues.call[follows] == queues.call[follows - 1]
    delay = queues.start - reference
    is_sample = is_launched & ~same_call & ~queues.on_host & (delay < _PROMPT_NS)
    is_sample &= previous_end < np.minimum(reference, queues.start - SLACK_NS)

    name = follow(events.name, queues.call) * 2 + queues.blocks
    plain = is_sample & ~queues.blocks
    latency = np.full(
        len(queues), int(np.median(delay[plain])) if plain.sum() >= _LEAST_SAMPLES else _DEFAULT_LATENCY_NS
    )
    names, medians = _medians(name[is_sample], delay[is_sample])
    own = np.isin(name, names)
    latency[own] = medians[np.searchsorted(names, name[own])]
    # With too few such calls for a median, as for one graph launch, work that began during its call still does.
    is_early = ~own & is_launched & ~queues.on_host & (delay < 0) & (queues.start >= queues.issued)
    latency[is_early] = delay[is_early]

    gap = np.full(len(queues), _DEFAULT_GAP_NS)
    recorded_gap = queues.start - np.maximum(previous_end, queues.start - _PROMPT_NS)
    was_waiting = (previous_end >= call_end + latency) & (np.abs(recorded_gap) < _PROMPT_NS) & ~queues.on_host
    for chosen in (same_call, ~same_call & ~queues.on_host):
        if (was_waiting & chosen).any():
            gap[chosen] = round(float(recorded_gap[was_waiting & chosen].mean()))
    # Work can start before its call returns. Then it is handed over that much earlier.
    latency = latency + relayed
    handed_over = np.maximum(reference - relayed + latency.clip(max=0), queues.issued)
    hosted = np.flatnonzero(queues.on_host)
    handed_over[hosted] = queues.issued[hosted]
    woken = (
        np.minimum(events.start[queues.event], queues.start)[hosted] - np.maximum(queues.issued, previous_end)[hosted]
    )
    latency[hosted] = gap[hosted] = woken.clip(0)
    return Latencies(handed_over, latency.clip(0), gap, np.minimum(relayed, latency.clip(0)))


def _medians(keys: Ids, values: Times) -> tuple[Ids, Times]:
    """The keys that have enough samples, in order, and the median of each."""
    values = values[np.lexsort((values, keys))]
    keys, counts = np.unique(keys, return_counts=True)
    first, is_enough = np.cumsum(counts) - counts, counts >= _LEAST_SAMPLES
    medians = (values[first + (counts - 1) // 2] / 2 + values[first + counts // 2] / 2).astype(np.int64)
    return keys[is_enough], medians[is_enough]


def waits_between_queues(trace: Trace, queues: Queues, latencies: Latencies) -> tuple[Ids, Ids]:
    """Pairs of rows on different queues, of which the second waits for the first."""
    if trace.states_order:
        return _stated_waits(trace, queues)
    events, follows = trace.events, queues.follows
    ready = latencies.handed_over + latencies.launch
    ready[follows] = np.maximum(ready[follows], queues.end[follows - 1] + latencies.gap[follows])
    is_launched = queues.call >= 0
    is_late = is_launched & (queues.start > ready + SLACK_NS)

    pairs = [recorded := _recorded_waits(trace, queues)]
    # These wait for what was launched before them, even where it had ended in time and so left no trace of that.
    is_collective = (events.family[queues.event] == int(Family.COMMUNICATION)) | queues.on_host
    is_collective &= queues.call != queues.event
    is_told_to_wait = np.zeros(len(queues), bool)
    if not len(recorded[0]):
        calls = events.placed(events.with_role(Role.STREAM_WAIT))
        launched = np.flatnonzero(is_launched)
        after = latest_match(
            events.track[queues.call[launched]], -queues.issued[launched], events.track[calls], -events.start[calls]
        )
        is_told_to_wait[launched[after[after >= 0]]] = True

    for rows in queues.by_queue():
        is_elsewhere = is_launched & (queues.queue != queues.queue[rows[0]])
        waiting = np.flatnonzero(is_late & is_elsewhere)
        ends, issues = np.maximum.accumulate(queues.end[rows]), queues.issued_by(rows)
        done = np.searchsorted(ends, queues.start[waiting] + SLACK_NS, "right")
        ended = follow(rows, np.minimum(done, np.searchsorted(issues, queues.issued[waiting], "right")) - 1)
        explains = (ended >= 0) & (queues.end[ended] > np.maximum(ready[waiting], queues.start[waiting] - _PROMPT_NS))
        explains &= queues.start[ended] < queues.start[waiting]
        pairs.append((ended[explains], waiting[explains]))

        waiting = np.flatnonzero((is_told_to_wait | (is_collective & ~is_collective[rows].all())) & is_elsewhere)
        earlier = follow(rows, np.searchsorted(issues, queues.issued[waiting]) - 1)
        fits = (earlier >= 0) & (queues.end[earlier] <= queues.start[waiting] + SLACK_NS)
        pairs.append((earlier[fits], waiting[fits]))
    first, second = (np.concatenate(column) for column in zip(*pairs, strict=True))
    return first, second


def _stated_waits(trace: Trace, queues: Queues) -> tuple[Ids, Ids]:
    """Work without a launch is in no queue's `follows`, so those pairs are among these."""
    keys, follows = trace.capture.argument_keys, np.flatnonzero(np.diff(queues.queue) == 0)
    place = trace.arguments.integers(trace.events, queues.event, *keys.get("place", ()))
    first, second = [follows], [follows + 1]
    for key in keys["after"]:
        after = trace.arguments.integers(trace.events, queues.event, key)
        awaited = latest_match(place, place, after, after)
        second.append(np.flatnonzero((awaited >= 0) & (after != UNKNOWN)))
        first.append(awaited[second[-1]])
    return np.concatenate(first), np.concatenate(second)


def _recorded_waits(trace: Trace, queues: Queues) -> tuple[Ids, Ids]:
    """A record says: from this call on, this stream waits for what that stream had been given by that call."""
    events = trace.events

    def numbers(rows: Ids, meaning: str) -> Integers:
        return trace.arguments.integers(events, rows, *trace.capture.argument_keys.get(meaning, ()))

    records = events.of_kind(Kind.SYNC)
    records = records[numbers(records, "awaited_call") > 0]
    if not len(records):
        return np.zeros(0, int), np.zeros(0, int)
    device = trace.track_device[queues.queue] << 32
    stream, order = device + numbers(queues.event, "stream"), numbers(queues.event, "correlation").clip(0)
    own_device = trace.track_device[events.track[records]] << 32
    first = latest_match(
        stream, order, own_device + numbers(records, "awaited_stream"), numbers(records, "awaited_call")
    )
    second = latest_match(
        stream, -order, own_device + numbers(records, "stream"), -numbers(records, "correlation").clip(0)
    )
    found = (first >= 0) & (second >= 0) & (first != second) & (follow(queues.call, second) >= 0)
    return first[found], second[found]
