"""One worker's iterations, with the gaps, stalls and graphs of each."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from stepscope.derive.graphs import replayed_work
from stepscope.derive.idle_server import idle_time
from stepscope.derive.iterations import Iterations, iterations_of
from stepscope.derive.requests import ran_side_by_side
from stepscope.derive.unrecorded import unrecorded_time
from stepscope.model.answer import Row, grouped
from stepscope.model.arrays import UNKNOWN, Ids, Times, max_by, sum_by
from stepscope.model.identity import Identity
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace

_NEAR_PEAK, _NEAR_SMALL_PEAK = 0.9, 0.75
_PEAK_PERCENTILE = 90  # a moment's burst is not the steady state
_SHORTEST_PAUSE_NS = 10_000_000


@dataclass(frozen=True)
class Worker:
    identity: Identity
    rows: list[Row]  # of `iterations`, each also with `waiting_ns`, `kernel_ns` and `is_stalled`
    notes: list[str]
    is_alone: bool = False  # it shares its batches with no other worker
    side_by_side_ns: int | None = None  # the time that its iterations cover, if they overlap


def worker_of(subject: Subject) -> Worker:
    trace, found = subject.trace, iterations_of(subject.trace)
    if not len(found):
        return Worker(subject.identity, [], [])
    rows = _counted(subject, found)
    chosen = np.flatnonzero(subject.chosen_steps[found.step])
    covered = None
    if ran_side_by_side(trace):
        covered = Intervals.union_of(found.start[chosen], found.end[chosen]).length
    else:
        _add_gaps(trace, found, rows)
        _add_graphs(trace, found, rows)
    _add_stages(rows)
    _add_token_times(rows, may_stall=covered is None)
    rows = [rows[index] for index in chosen.tolist()]
    return Worker(subject.identity, rows, [*_notes(subject, found, rows)], _is_alone(trace, found), covered)


def _counted(subject: Subject, found: Iterations) -> list[Row]:
    numbers, lengths = subject.trace.steps.number[found.step].tolist(), (found.end - found.start).tolist()
    return [
        {
            "trace_id": subject.trace_id,
            "rank": subject.identity.rank,
            "iteration": index,
            "step": numbers[index],
            "mode": batch.mode,
            "requests": batch.requests,
            "tokens": batch.tokens,
            "decode_requests": batch.generation.requests,
            "decode_tokens": batch.generation.sq,
            "kv_length": batch.kv_length,
            "duration_ns": lengths[index],
            "set_aside": subject.set_aside.get(step),
            "waiting_ns": 0,
        }
        for index, (batch, step) in enumerate(zip(found.batches, found.step.tolist(), strict=True))
    ]


def _add_gaps(trace: Trace, found: Iterations, rows: list[Row]) -> None:
    """Work is the device's, or on a CPU the operators'. A long gap that ends in a prefill is a wait for requests."""
    events = trace.events
    work = events.timed(events.work)
    owner = found.of_work(trace, work)
    if not len(work) and not trace.capture.missing_device_time:
        work = events.timed(events.of_kind(Kind.OP))
        owner = found.at(events.start[work])
    work, owner = work[owner >= 0], owner[owner >= 0]
    last, first = (max_by(owner, times, len(found)) for times in (events.end(work), -events.start[work]))
    is_known = (last[:-1] != UNKNOWN) & (first[1:] != UNKNOWN)
    low = np.where(is_known, np.maximum.accumulate(last)[:-1], events.end(found.event)[:-1])
    high = np.maximum(np.where(is_known, -first[1:], events.start[found.event][1:]), low)
    busy = events.covered(events.work)
    for unrecorded in unrecorded_time(trace).values():
        busy |= unrecorded
    gaps = high - low - busy.within(low, high)
    may_wait = ~(found.of_mode("decode") | found.of_mode("mixed"))[1:]
    shortest_pause = max(_SHORTEST_PAUSE_NS, np.median(found.end - found.start))
    is_pause = found.of_mode("prefill")[1:] & (gaps > shortest_pause)
    waits = idle_time(trace) & Intervals.union_of(low[may_wait], high[may_wait])
    waits |= Intervals.union_of(low[is_pause], high[is_pause]) - busy
    waited: Times = np.append([0], waits.within(low, high))
    if last[-1] != UNKNOWN and found.end[-1] - last.max() > shortest_pause:  # the recording went on
        waits |= Intervals(last.max(keepdims=True), found.end[-1:]) - busy
    for row, inside, before in zip(rows, waits.within(found.start, found.end).tolist(), waited.tolist(), strict=True):
        row |= {"duration_ns": row["duration_ns"] - inside, "waiting_ns": before}
    for index in np.flatnonzero(is_known & (waited[1:] == 0)).tolist():
        if "partial" not in (rows[index]["set_aside"], rows[index + 1]["set_aside"]):
            rows[index + 1]["gap_ns"] = int(gaps[index])


def _add_graphs(trace: Trace, found: Iterations, rows: list[Row]) -> None:
    def times(work: Ids) -> list[int]:
        owner = found.of_work(trace, work)
        return [*map(int, sum_by(owner[owner >= 0], trace.events.duration[work[owner >= 0]], len(found)))]

    if trace.capture.launch_evidence != "id":
        return
    kernels = trace.events.timed(trace.events.of_kind(Kind.KERNEL))
    for row, whole, replayed in zip(rows, times(kernels), times(replayed_work(trace, kernels)), strict=True):
        if whole and row["set_aside"] != "partial":
            row |= {"kernel_ns": whole, "graph_share": replayed / whole}
    launches = found.at(trace.events.start[trace.events.with_role(Role.GRAPH_LAUNCH)])
    launched = set(launches.tolist())
    for same in grouped((row for row in rows if "graph_share" in row), "mode"):
        best = max(row["graph_share"] for row in same)
        for row in same:
            if row["graph_share"] == 0 and row["iteration"] in launched:  # the graph's kernels were not recorded
                del row["graph_share"]
            else:
                row["missed_graph"] = row["mode"] is not None and row["graph_share"] < best / 4 and best > 0.25


def _add_stages(rows: list[Row]) -> None:
    sizes = np.array([row["decode_requests"] or 0 for row in rows])
    if sizes.any():
        peak = np.percentile(sizes[sizes > 0], _PEAK_PERCENTILE)
        # Under a steady load, a small batch is one short whenever a request is being replaced.
        near = np.flatnonzero(sizes >= min(_NEAR_PEAK * peak, max(peak - 1, _NEAR_SMALL_PEAK * peak)))
        for index, row in enumerate(rows):
            row["stage"] = "ramp-up" if index < near[0] else "steady" if index <= near[-1] else "ramp-down"


def _add_token_times(rows: list[Row], *, may_stall: bool) -> None:
    decodes: dict[int, list[int]] = defaultdict(list)
    for row in rows:
        if row["mode"] == "decode" and not row["set_aside"]:
            decodes[row["requests"] or 0].append(row["duration_ns"])
    usual = {size: round(median(times)) for size, times in decodes.items()}
    before: Row | None = None
    between: list[Row] = []
    for row in rows:
        if row["mode"] not in ("decode", "mixed"):
            between.append(row)
            continue
        held_up_by = between if may_stall and before and _were_running(before, between, row) else []
        before, between = row, []
        if any(each["set_aside"] == "partial" for each in (row, *held_up_by)):
            continue
        stall = sum(each["duration_ns"] for each in held_up_by if each["mode"] == "prefill")
        row["between_tokens_ns"] = sum(each["duration_ns"] for each in (row, *held_up_by))
        row["is_stalled"] = stall > 0 or row["mode"] == "mixed"
        if row["mode"] == "decode":
            row["stall_ns"] = stall
        elif usual:
            size = row["decode_requests"] or row["requests"] or 0
            row["stall_ns"] = stall + max(row["duration_ns"] - usual[min(usual, key=lambda n: abs(n - size))], 0)


def _were_running(before: Row, prefills: list[Row], row: Row) -> bool:
    """Whether some of `row`'s requests were decoding before those prefills. Marks count requests but name none."""
    if not prefills or any(each["waiting_ns"] for each in (*prefills, row)):
        return False
    earlier, now, added = before["decode_requests"], row["decode_requests"], [each["requests"] for each in prefills]
    if earlier is None or now is None or None in added:
        return False
    return bool(now > sum(added) or now == earlier + added[-1])  # one prompt may come in several chunks


def _is_generate(trace: Trace, found: Iterations) -> bool:
    return trace.names[trace.events.name[found.event[0]]].startswith(("generate[", "aten::"))


def _is_alone(trace: Trace, found: Iterations) -> bool:
    """An engine's ranks share batches. Several processes that call `generate()` do so only if they communicate."""
    events = trace.events
    if trace.capture.world_size == 1:
        return True
    if not _is_generate(trace, found):
        return False
    talks = (events.role == int(Role.COMMUNICATION)) | (events.family == int(Family.COMMUNICATION))
    return len(np.unique(found.at(events.start[talks]))) <= len(found) / 2


def _notes(subject: Subject, found: Iterations, rows: list[Row]) -> Iterator[str]:
    trace = subject.trace
    first = int(found.event[0])
    name = trace.names[trace.events.name[first]]
    is_marked = trace.events.role[first] == int(Role.ITERATION)
    if _is_generate(trace, found) and not is_marked:
        yield say("Nothing marks the iterations, so they are found from the operators of `generate()`.")
        if any(row["tokens"] is None for row in rows):
            yield subject.advised(say("Tokens are unknown without shapes"), "shapes")
    elif not is_marked:
        yield say("This server does not mark its batches, so their sizes are unknown. Newer versions do.")
    elif any(row["tokens"] is None and row["mode"] for row in rows):
        yield say("Some marks give no count of tokens, so the totals and rates that need it are unknown.")
    if _is_generate(trace, found):
        yield say("Tokens include padding, beams and rows that have finished.")
    elif name.startswith("execute_new_"):
        yield say("These marks do not tell a prompt's later chunks from decodes, so each counts as one decoded token.")
    elif "ctx reqs" in name and "gen tokens" not in name:
        yield say("These marks do not count draft tokens, so each decoding request counts as one token.")
    if name.startswith(("execute_context", "step[")) and not any(row["kv_length"] for row in rows):
        yield say(
            "KV length is not in these marks. vLLM's `detailed_trace_annotation` and SGLang's `detailed_annotations` "
            "add it."
        )
    if any((row["decode_tokens"] or 0) > (row["decode_requests"] or np.inf) for row in rows):
        yield say(
            "Some decodes fed several tokens per request, as with speculation or without a KV cache. A trace does "
            "not show how many drafts were accepted."
        )
    if why := trace.capture.missing_device_time:
        yield say("Device time is unknown, as {why}. Times are the host's, which may run ahead.", why=why)
    if ran_side_by_side(trace):
        yield say("Requests ran side by side, so each mode's time is that of its iterations on the host.")
