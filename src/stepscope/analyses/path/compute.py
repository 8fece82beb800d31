"""The critical path of a step: the chain of work, on any rank, that decided its length."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from stepscope.analyses.merging import stacked, taken
from stepscope.analyses.replay_report import REPLAY, replay_table, warnings
from stepscope.analyses.subject import Subject
from stepscope.derive.modules import find_modules
from stepscope.derive.nesting import outermost
from stepscope.derive.unrecorded import unrecorded_time
from stepscope.model.answer import TRACE_ID, Answer, Schema, Table
from stepscope.model.arrays import Array, distinct, follow, listed
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import Term, say, sentences, term
from stepscope.model.units import duration
from stepscope.replay.graph import Link
from stepscope.replay.ranks import LIMITS, Rank, Ranks, rank_of
from stepscope.replay.remedies import HostTime

_SHARE: dict[str, Any] = {"time_ns": ("ns", "Its time on the path."), "share": ("share", "Its part of the path.")}
_ELSE = term("(none)")
CAUSES = Schema.of(
    "causes",
    "The path by what was going on. It adds up to the measured step.",
    cause=(
        "text",
        "`compute`, `communication`, `copy` or `launch-latency` for the device; `data-loading`, `garbage-collection`, "
        "`compilation`, `cpu-fallback`, `operators` or `python` for the host; `unrecorded` "
        "for device work that is not in the file; or `unexplained`.",
    ),
    **_SHARE,
).shown_as("Critical path by cause")
OPERATORS = Schema.of(
    "operators",
    "The path by operator.",
    name=("text", "The outermost on the host or the launching one on the device; else the cause, in brackets."),
    **_SHARE,
).shown_as("By operator", names_events=True)
MODULES = Schema.of(
    "modules",
    "The path by module, where the trace has them.",
    name=("text", f"The module's path, or `{_ELSE}`."),
    **_SHARE,
).shown_as(names_events=True)
RANKS = Schema.of(
    "ranks",
    "The path by the worker that it ran on.",
    worker=("text", "The process."),
    rank=("id", "Its rank."),
    **_SHARE,
).shown_as("By rank")
SEGMENTS = Schema.of(
    "segments",
    "The path itself, in order.",
    trace_id=TRACE_ID,
    step=("id", "The step whose path this is."),
    start_ns=("ns", "Its start, from its own trace's origin."),
    duration_ns=("ns", "Its length."),
    cause=("text", "As in `causes`."),
    event_id=("id", "The device work or the operator."),
    name=("text", "That event's name."),
).shown_as("The path, in order")
TABLES = (CAUSES, OPERATORS, MODULES, RANKS, SEGMENTS, REPLAY)

_HOST_ROLES = (Role.GARBAGE_COLLECTION, Role.COMPILATION, Role.CPU_FALLBACK, Role.DATA_LOADING)
_UNEXPLAINED_FROM_NS = 100_000  # beyond the latency estimated; anything less is that latency's own spread


@dataclass(frozen=True)
class _Part:
    subject: Subject
    rank: Rank
    host: HostTime


def per_trace(subject: Subject) -> _Part | None:
    if not len(subject.typical_steps):
        return None
    return _Part(subject, *rank_of(subject.trace, subject.identity, subject.typical_steps))


def merge(given: Sequence[_Part | None]) -> Answer:
    parts = [part for part in given if part]
    if not parts:
        return Answer([schema.table([]) for schema in TABLES], [say("Nothing in the trace has a place in time.")])
    ranks = Ranks([part.rank for part in parts])
    job, lengths = ranks.job, ranks.job.as_recorded.steps
    leader = max(range(len(parts)), key=lambda index: np.median(lengths[index][parts[index].rank.typical]))
    subject, typical = parts[leader].subject, parts[leader].rank.typical
    median = typical[np.argsort(lengths[leader][typical], kind="stable")[(len(typical) - 1) // 2]]
    steps = [int(median)] if subject.step_ranges is None else np.flatnonzero(subject.chosen_steps).tolist()

    nodes, numbers = job.step_nodes(leader), parts[leader].rank.numbers
    paths = [job.critical_path(job.as_recorded, nodes[step], nodes[step + 1]) for step in steps]
    edges, start, end = (np.concatenate(column) for column in zip(*paths, strict=True))
    on_rank = np.searchsorted(job.first_node, job.target[edges], "right") - 1
    on_rank[(edges < 0) | (on_rank >= len(parts))] = leader
    pieces = []
    for index in np.unique(on_rank).tolist():
        own, offset = on_rank == index, job.clocks[index].offset_ns
        found = _segments(ranks, index, parts[index], edges[own], start[own] - offset, end[own] - offset)
        at = np.array(found["start_ns"], np.int64) + offset
        step = numbers[np.searchsorted(job.recorded[nodes], at, "right") - 1]
        pieces.append(Table(SEGMENTS, found | {"step": step.tolist(), "at": at.tolist(), "part": [index] * len(at)}))
    segments = defaultdict[str, Sequence[Any]](list)
    if pieces:
        joined = stacked(pieces)
        segments.update(taken(joined, np.argsort(joined.columns["at"], kind="stable").tolist()).columns)

    whole = int((end - start).sum())

    def grouped(key: str) -> dict[str, list[Any]]:
        totals = Counter[Any]()
        for label, length in zip(segments[key], segments["duration_ns"], strict=True):
            totals[_ELSE if label is None else label] += length
        names = sorted(totals, key=totals.__getitem__, reverse=True)
        times = [totals[name] for name in names]
        return {key: names, "name": names, "time_ns": times, "share": [time / whole for time in times]}

    by_part = grouped("part")
    identities = [parts[index].rank.identity for index in by_part["part"]]
    tables = [
        CAUSES.filled(grouped("cause")),
        OPERATORS.filled(grouped("operator")),
        MODULES.filled(grouped("module")) if any(segments["module"]) else MODULES.table([]),
        RANKS.filled(by_part | {key: [getattr(each, key) for each in identities] for key in ("worker", "rank")}),
        SEGMENTS.filled(segments),
        replay := replay_table(ranks),
    ]
    which = (
        say("step {step}, the median one; --steps chooses others", step=numbers[median])
        if subject.step_ranges is None
        else say("the chosen steps")
    )
    whose = say("It ends on {rank}.", rank=subject.identity.label) if len(parts) > 1 else ""
    notes = [sentences(say("This is the {time} of {which}.", time=duration(whole), which=which), whose)]
    if len(parts) > 1 and (unseen := int((end - start)[edges < 0].sum())):
        notes.append(
            say(
                "Of the unexplained time, {time} is a wait for a rank whose trace had not yet begun.",
                time=duration(unseen),
            )
        )
    return Answer(tables, [*notes, *warnings(replay)], needs_all_workers=True)


def _segments(ranks: Ranks, index: int, part: _Part, edges: Array, start: Array, end: Array) -> dict[str, list[Any]]:
    job, trace, graph = ranks.job, part.subject.trace, part.rank.graph
    events, link = trace.events, np.where(edges < 0, Link.ORDER, ranks.job.link[edges])
    is_host = np.isin(link, (Link.HOST, Link.DATA_LOADING))
    expected = job.unchanged.weight[edges].clip(0)
    is_unexplained = (link == Link.ORDER) | (end - start > expected + _UNEXPLAINED_FROM_NS)
    words = np.array([LIMITS.get(each, "unexplained") for each in Link], object)
    causes = words[np.where(is_unexplained, Link.ORDER, link)]
    is_unrecorded = sum(time.within(start, end) for time in unrecorded_time(trace).values()) > (end - start) // 2
    causes[is_unexplained & is_unrecorded] = "unrecorded"
    is_work = np.isin(link, (Link.COMPUTE, Link.COMMUNICATION, Link.COPY))
    row = job.target[edges] - job.first_node[index] - len(graph.moments) - len(graph.queues)
    event = follow(graph.queues.event, np.where(is_work, row, -1))
    pieces = (
        [column[~is_host] for column in (start, end, causes, event)],
        _host_pieces(part, start[is_host], end[is_host]),
    )
    first, last, labels, rows = (np.concatenate(column) for column in zip(*pieces, strict=True))
    operators = np.where(follow(events.kind, rows, 0) == int(Kind.OP), rows, follow(events.operator, rows))
    modules = find_modules(trace)

    def names(rows: Array) -> list[str | None]:
        used, place = np.unique(follow(events.name, rows), return_inverse=True)
        return [*np.array([None] * int((used < 0).any()) + trace.names.take(used[used >= 0]), object)[place]]

    return {
        "trace_id": [part.subject.trace_id] * len(rows),
        "start_ns": first.tolist(),
        "duration_ns": (last - first).tolist(),
        "cause": labels.tolist(),
        "event_id": listed(rows, rows >= 0),
        "name": names(rows),
        "operator": [
            _bracketed(cause) if name is None else name for name, cause in zip(names(operators), labels, strict=True)
        ],
        "module": [modules.paths[node] if node >= 0 else None for node in follow(modules.of_event, rows).tolist()],
    }


@cache
def _bracketed(cause: str) -> Term:
    return Term.of(f"({cause})", "({cause})", {"cause": term(cause)})


def _host_pieces(part: _Part, start: Array, end: Array) -> tuple[Array, Array, Array, Array]:
    """The host's stretches of the path, cut wherever the operator or the cause changes."""
    events, host = part.subject.trace.events, part.host
    on_path = Intervals.union_of(start, end)
    operators = outermost(events, host.rows[events.kind[host.rows] == int(Kind.OP)])
    layers = {"unexplained": part.rank.graph.blocked} | {str(role.label): host.of_role(role) for role in _HOST_ROLES}
    layers["operators"] = events.covered(np.append(operators, host.rows[events.kind[host.rows] == int(Kind.RUNTIME)]))
    cuts = [on_path.start, on_path.end, part.subject.trace.steps.end, events.start[operators], events.end(operators)]
    edges = distinct(np.concatenate([*cuts, *(side for layer in layers.values() for side in (layer.start, layer.end))]))
    first, last = edges[:-1][on_path.contains(edges[:-1])], edges[1:][on_path.contains(edges[:-1])]
    labels = np.select([layer.contains(first) for layer in layers.values()], [*range(len(layers))], len(layers))
    labels = np.array([*layers, "python"], object)[labels]
    operator = follow(operators, np.searchsorted(events.start[operators], first, "right") - 1)
    return first, last, labels, np.where((operator >= 0) & (events.end(operator) >= last), operator, -1)
