"""Scores `whatif` on pairs of recordings: a job, and the same job with the change really made."""

import json
import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import stepscope

CLOSE, FAR, NARROW = 0.10, 0.15, 0.15


class Case(NamedTuple):
    """Each folder holds traces, and a timing.txt: JSON whose `step_ns` is the mean step by the job's own clock."""

    name: str
    kind: str
    before: Path
    after: Path
    whatif: dict


class Score(NamedTuple):
    """Times are in nanoseconds. A prediction that stepscope refused is NaN, and counts as wrong."""

    name: str
    kind: str
    before: float
    predicted: float
    low: float
    high: float
    truth: float
    trusted: bool
    noise: float | None  # the share of a run lost to the machine, where the job measured it

    @property
    def error(self) -> float:
        return math.inf if math.isnan(self.predicted) else self.predicted / self.truth - 1

    @property
    def width(self) -> float:
        return math.inf if math.isnan(self.predicted) else (self.high - self.low) / max(self.predicted, 1)

    @property
    def in_range(self) -> bool:
        return self.low <= self.truth <= self.high

    @property
    def misleads(self) -> bool:
        return self.trusted and self.width < NARROW and abs(self.error) > FAR


def recorded_cases(folder: Path) -> list[Case]:
    """The pairs that cuda_pairs.py has left in a folder."""
    facts = {path.parent: json.loads(path.read_text()) for path in sorted(folder.glob("*/round*/pair.json"))}
    return [
        Case(f"cuda-{at.parent.name}-{at.name}", f"cuda-{each['kind']}", at / "before", at / "after", each["whatif"])
        for at, each in facts.items()
    ]


def score(case: tuple) -> Score:
    """Take the fields of a `Case`, and compare the prediction from `before` with the timing of `after`."""
    name, kind, before, after, whatif = case
    timings = [json.loads((Path(folder) / "timing.txt").read_text()) for folder in (before, after)]
    try:
        result = stepscope.load(before).whatif(**whatif)
        verdict, trusted = result.rows("verdict")[0], all(row["trusted"] for row in result.rows("replay"))
    except Exception as error:  # one failure must not hide the other scores
        print(f"{name}: {type(error).__name__}: {error}")
        verdict, trusted = {}, False
    predicted = verdict.get("predicted_ns")
    figures = predicted, verdict.get("predicted_low_ns", predicted), verdict.get("predicted_high_ns", predicted)
    figures = [math.nan if figure is None else figure for figure in figures]
    noise = max((timing["noise"] for timing in timings if "noise" in timing), default=None)
    return Score(name, kind, timings[0]["step_ns"], *figures, timings[1]["step_ns"], trusted, noise)


def report(cases: Iterable[tuple], groups: dict[str, set[str]] | None = None) -> list[Score]:
    """Print a row for each case, then totals for each kind, for each group of names, and for all."""
    titles = "".join(f"{title:>10}" for title in ("before", "predicted", "low", "high", "truth", "error", "noise"))
    print(f"{'mean step, ms':42}{titles}  trusted")
    scores = []
    for case in cases:
        scores.append(score(case))
        _print_row(scores[-1])
    titles = "pairs", "median error", "within 10%", "in range", "range width", "misleading", "trusted"
    print(f"\n{'':107}{'nothing changes':>26}")
    print(f"{'':16}" + "".join(f"{title:>13}" for title in (*titles, "median error", "within 10%")))
    for kind in dict.fromkeys(each.kind for each in scores):
        _print_totals(kind, [each for each in scores if each.kind == kind])
    for label, names in (groups or {}).items():
        if members := [each for each in scores if each.name in names]:
            _print_totals(label, members)
    _print_totals("all", scores)
    print(f"\nMisleading: off by over {FAR:.0%}, trusted, and with a range under {NARROW:.0%} of the prediction.")
    return scores


def _print_totals(label: str, scores: list[Score]) -> None:
    cells = [
        len(scores),
        *_error_cells([each.error for each in scores]),
        f"{statistics.mean(each.in_range for each in scores):.0%}",
        f"{statistics.median(each.width for each in scores):.1%}",
        sum(each.misleads for each in scores),
        sum(each.trusted for each in scores),
        *_error_cells([each.before / each.truth - 1 for each in scores]),
    ]
    print(f"{label:16}" + "".join(f"{cell:>13}" for cell in cells))


def _error_cells(errors: list[float]) -> tuple[str, str]:
    sizes = [abs(error) for error in errors]
    return f"{statistics.median(sizes):.1%}", f"{statistics.mean(size <= CLOSE for size in sizes):.0%}"


def _print_row(row: Score) -> None:
    times = "".join(f"{ns / 1e6:10.1f}" for ns in (row.before, row.predicted, row.low, row.high, row.truth))
    noise = "" if row.noise is None else f"{row.noise:.1%}"
    remark = "misleading" if row.misleads else "" if row.in_range else "outside the range"
    print(f"{row.name:42}{times}{row.error:+10.1%}{noise:>10}  {'yes' if row.trusted else 'no':9}{remark}".rstrip())
