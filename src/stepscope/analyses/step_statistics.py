"""Step times, as a whole and by the mode of a serving loop."""

import math

import numpy as np

from stepscope.analyses.serving import overlapping_iterations
from stepscope.knowledge.serving_marks import Batch
from stepscope.model.answer import TRACE_AND_RANK, Row, Schema, Table
from stepscope.model.subject import Subject

LEAST_FOR_PERCENTILE = {"p90": 10, "p99": 100}
STATISTICS = Schema.of(
    "statistics",
    "Step times, without the steps set aside unless there are no others.",
    **TRACE_AND_RANK,
    mode=("text", "`all`, or one mode of a serving loop."),
    steps=("count", "How many steps these figures rest on."),
    median_ns=("ns", "The median step."),
    mean_ns=("ns", "The mean step."),
    min_ns=("ns", "The shortest step."),
    p90_ns=("ns", "The 90th percentile, by nearest rank; unknown under 10 steps."),
    p99_ns=("ns", "The 99th percentile, by nearest rank; unknown under 100 steps."),
    max_ns=("ns", "The longest step."),
).shown_as("Step statistics")


def statistics_table(subject: Subject, batches: dict[int, Batch]) -> Table:
    steps = subject.trace.steps
    groups = {"all": subject.typical_steps.tolist()} if len(subject.typical_steps) else {}
    for step in np.flatnonzero(subject.chosen_steps & (steps.partial == 0) & (steps.edge == 0)).tolist():
        if mode := batches.get(step, Batch()).mode:
            groups.setdefault(mode, []).append(step)
    rows = []
    lengths = {mode: (steps.end - steps.start)[members] for mode, members in groups.items()}
    if overlapping := overlapping_iterations(subject):
        lengths = {mode: each for mode, each in lengths.items() if mode == "all"} | overlapping
    for mode, length in zip(lengths, map(np.sort, lengths.values()), strict=True):
        row = {"mode": mode, "steps": len(length), "min_ns": int(length[0]), "max_ns": int(length[-1])}
        row |= {"median_ns": round(float(np.median(length))), "mean_ns": round(float(length.mean()))}
        rows.append(row | tails(length.tolist()))
    return STATISTICS.table(rows, trace_id=subject.trace_id, rank=subject.identity.rank)


def tails(ordered: list[int]) -> Row:
    """`p90_ns` and `p99_ns` by nearest rank, each unknown where the values are too few."""
    return {
        f"{name}_ns": ordered[math.ceil(len(ordered) * int(name[1:]) / 100) - 1] if len(ordered) >= least else None
        for name, least in LEAST_FOR_PERCENTILE.items()
    }
