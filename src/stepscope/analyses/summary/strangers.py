"""Warnings for a rank that may not have been recorded with the others, which shows only once all are read."""

from collections.abc import Iterator

import numpy as np

from stepscope.analyses.checks import CHECKS
from stepscope.derive.collectives import Collectives
from stepscope.model.answer import Row, Table, grouped
from stepscope.model.kinds import Operation
from stepscope.model.message import say
from stepscope.model.units import duration
from stepscope.replay.ranks import Ranks

_LEAST_GAP_NS = 2_000_000_000  # a trace's origin is that of its profiler, which starts before its first event


def stranger_checks(traces: Table, ranks: Ranks) -> Table:
    advice = say("If its file is left from another run, leave it out with --rank or --worker.")
    rows = [*_recorded_apart(traces), *_unmatched(ranks)]
    return CHECKS.table(rows, level="warning", advice=advice)


def _recorded_apart(traces: Table) -> Iterator[Row]:
    """Ranks that share no instant with the middle one of their host."""
    known = ("host", "rank", "origin_ns", "duration_ns")
    for rows in grouped((row for row in traces.rows() if all(row[key] is not None for key in known)), "host"):
        usual = sorted(rows, key=lambda row: row["origin_ns"])[len(rows) // 2]
        for row in rows:
            first, second = sorted((row, usual), key=lambda each: each["origin_ns"])
            if (gap := second["origin_ns"] - first["origin_ns"] - first["duration_ns"]) > _LEAST_GAP_NS:
                message = say(
                    "It was recorded {time} apart from rank {rank} on the same host, so they are not one recording.",
                    time=duration(gap),
                    rank=usual["rank"],
                )
                yield {"trace_id": row["trace_id"], "check": "recorded-apart", "message": message}


def _unmatched(ranks: Ranks) -> Iterator[Row]:
    given = {rank.identity.rank for rank in ranks.ranks}
    for rank, matches in zip(ranks.ranks, ranks.job.arrivals.matched.ids, strict=True):
        if not (matches >= 0).any() and _has_peers(rank.graph.collectives, given, ranks.has_every_rank):
            message = say("None of its collectives matches one of its peers', so it may be from another run.")
            found = {"check": "unmatched-rank", "count": len(matches), "message": message}
            yield found | {"trace_id": rank.identity.trace_id}


def _has_peers(calls: Collectives, given: set[int | None], has_every_rank: bool) -> bool:
    """Whether it has collectives in a known group, of which another rank is among those given."""
    used = np.unique(calls.group[(calls.operation != Operation.NONE) & (calls.operation < Operation.SEND)])
    return calls.rank is not None and any(
        has_every_rank or (given - {calls.rank}).intersection(group.ranks or ())
        for group in map(calls.groups.__getitem__, used.tolist())
        if group.evidence != "ambiguous" and group.size != 1
    )
