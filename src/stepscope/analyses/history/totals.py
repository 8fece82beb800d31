"""What one rank's log comes to, changes apart: its time in parts, its stalls, its memory and its curve."""

from collections.abc import Iterator

import numpy as np

from stepscope.analyses.history.causes import BUSY_MACHINE
from stepscope.analyses.history.log import Log, quantiles
from stepscope.analyses.history.stacks import Stacks
from stepscope.model.answer import Row
from stepscope.model.arrays import UNKNOWN, Array, Mask, listed
from stepscope.model.message import term

Columns = dict[str, Array]

WORK, STALLS, EVALUATION, CHECKPOINT = term("steps"), term("stalls"), term("evaluation"), term("checkpoint")
PROFILING, FIRST_STEP = term("profiling"), term("first step")
_MOST_STALLS, _CURVE_POINTS = 20, 600
_CURVE_MAXIMA = ("evaluation_ns", "checkpoint_ns", "host_bytes", "device_bytes")
_MEMORY_STRETCHES, _LEAST_CREEP_BYTES, _LEAST_CREEP = 8, 4 << 20, 0.002


def time_rows(steps: Columns, log: Log, is_stall: Mask) -> Iterator[Row]:
    whole = steps["duration_ns"]
    evaluation = steps["evaluation_ns"].clip(0, whole)
    checkpoint = steps["checkpoint_ns"].clip(0, whole - evaluation)
    rest, usual = whole - evaluation - checkpoint, float(np.median(log.net + log.queued)) if len(log) else 0
    parts = {
        STALLS: (log.net - log.level)[is_stall] if len(log) else log.net,
        EVALUATION: evaluation,
        CHECKPOINT: checkpoint,
        BUSY_MACHINE: log.queued[:0] if log.is_on_device else log.queued,
        PROFILING: (rest[steps["profiled"] & ~steps["is_first"]] - usual).clip(0),
        FIRST_STEP: (rest[steps["is_first"]] - usual).clip(0),
    }
    total = int(whole.sum(dtype=float))
    totals = {part: (int(np.count_nonzero(times)), int(times.sum(dtype=float))) for part, times in parts.items()}
    totals = {WORK: (len(whole), total - sum(time for _, time in totals.values()))} | totals
    for part, (count, time) in totals.items() if total else ():
        yield {"part": part, "steps": count, "time_ns": time, "share": time / total}


def stall_rows(log: Log, is_stall: Mask, stacks: Stacks) -> Iterator[Row]:
    rows = np.flatnonzero(is_stall)
    for row in rows[np.argsort(-log.net[rows], kind="stable")[:_MOST_STALLS]].tolist():
        line = stacks.busiest(step := int(log.step[row]))
        times = {"duration_ns": int(log.net[row] + log.queued[row]), "usual_ns": int(log.level[row])}
        yield {"stalled_step": step, "line": line and line.text} | times


def memory_rows(steps: Columns) -> Iterator[Row]:
    """A cache that fills, or a capture, raises memory once. A creep raises its low point in nearly every stretch."""
    for side in ("device", "host"):
        rows = np.flatnonzero(steps[f"{side}_bytes"] != UNKNOWN)
        if len(rows := rows[len(rows) // 4 :]) < 3 * _MEMORY_STRETCHES:
            continue
        edges = np.linspace(0, len(rows), _MEMORY_STRETCHES + 1).astype(np.int64)[:-1]
        lows = np.minimum.reduceat(steps[f"{side}_bytes"][rows], edges)
        rises = np.diff(lows)
        least = max(_LEAST_CREEP_BYTES, _LEAST_CREEP * lows[0]) / len(rises)
        yield {
            "measured_on": term(side),
            "first_bytes": int(lows[0]),
            "last_bytes": int(steps[f"{side}_bytes"][rows[-1]]),
            "per_step_bytes": round(float(np.median(rises / np.diff(steps["step"][rows[edges]])))),
            "creeps": bool(np.count_nonzero(rises > 0) >= len(rises) - 1 and np.median(rises) > least),
        }


def curve_columns(steps: Columns) -> dict[str, list[int | None]]:
    if not (count := len(steps["step"])):
        return {}
    edges = np.linspace(0, count, min(count, _CURVE_POINTS) + 1).astype(np.int64)
    firsts, is_own = edges[:-1], ~steps["profiled"] & ~steps["is_first"]
    own_edges = np.append([0], np.cumsum(is_own))[edges]
    has_own, own = np.diff(own_edges) > 0, steps["duration_ns"][is_own]
    times = {name: np.full(len(firsts), UNKNOWN) for name in ("median_ns", "max_ns")}
    if len(own):
        times["median_ns"][has_own] = quantiles(own, np.unique(own_edges), 0.5)
        times["max_ns"][has_own] = np.maximum.reduceat(own, own_edges[:-1][has_own])
    maxima = {name: np.maximum.reduceat(steps[name], firsts) for name in _CURVE_MAXIMA}
    columns = {"first_step": steps["step"][firsts], "last_step": steps["step"][edges[1:] - 1]} | times | maxima
    return {name: listed(values, values != UNKNOWN) for name, values in columns.items()}
