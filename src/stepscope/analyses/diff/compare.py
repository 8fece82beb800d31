"""Compares the profiles of two sides, and returns the tables of `diff`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepscope.analyses.diff import noise, tables
from stepscope.analyses.diff.comparability import MUST_AGREE, aspects
from stepscope.analyses.diff.pairing import Pairing
from stepscope.analyses.diff.parts import rounded, split_change
from stepscope.analyses.diff.profile import StepView
from stepscope.analyses.diff.side import DiffSide, shared_texts
from stepscope.analyses.diff.stalls import Stall
from stepscope.analyses.diff.tally import Tally
from stepscope.knowledge.kernel_names import short_name
from stepscope.model.answer import Answer, Row
from stepscope.model.arrays import Floats, Ids
from stepscope.model.columns import computed
from stepscope.model.message import listed, say, term
from stepscope.model.texts import Texts
from stepscope.model.units import counted, duration, share_of

_LONGEST_NS = 9e18  # that int64 holds
_UNEQUAL_LOAD = 0.1  # of the step
_PEAK_COLUMNS = {"allocated": "allocated_bytes", "reserved": "max_reserved_bytes", "change": "change_bytes"}


@dataclass(frozen=True)
class Gate:
    threshold: float  # a share of the step
    allows_inconclusive: bool = False
    fails_if_unsure: bool = False


def compare(
    before: DiffSide,
    after: DiffSide,
    gate: Gate | None,
    pairing: Pairing | None,
    unread: Sequence[Sequence[str]],
    unprofiled: tuple[DiffSide, DiffSide] | None = None,
) -> Answer:
    """With a `pairing`, the sides hold only its steps. `unread` has each side's files that could not be read.

    With `unprofiled`, the change and its interval are those sides', and the profiled steps only explain it.
    """
    sides, timed = (before, after), unprofiled or (before, after)
    on_device = before.has_devices and after.has_devices
    texts, ids = shared_texts(before, after)
    hosts = before.view(ids[0], on_device=False), after.view(ids[1], on_device=False)
    views = (before.view(ids[0], on_device=True), after.view(ids[1], on_device=True)) if on_device else hosts
    change, profiled_change = (round(new.mean_ns) - round(old.mean_ns) for old, new in (timed, sides))
    direction = -1 if change < 0 else 1

    by_shapes = before.records("shapes") and after.records("shapes")
    by_operator = before.fact("format") == after.fact("format") and all(map(_has_operators, views))
    slower = "slower-kernels" if on_device else "slower-operators"
    parts = rounded(
        split_change(views, hosts, by_operator=by_operator, by_shapes=by_shapes, slower=slower), profiled_change
    )
    parts |= {"unattributed": change - profiled_change} if unprofiled else {}
    idle = _moved(views[0].idle, views[1].idle, texts, direction)
    causes = [*map(term, idle["name"])]
    main = max(parts, key=lambda part: direction * parts[part])
    # Device time cannot explain a device's idleness, so the lists then turn to the host.
    measured_on, shown = ("device", views) if on_device and main != "idle" else ("host", hosts)

    doubt = _why_inconclusive(*timed)
    margin = (
        None if doubt else noise.margin(timed[0].step_times, timed[1].step_times, pairing.margin if pairing else None)
    )
    if unprofiled and margin is not None and len(before.recordings) == len(after.recordings) == 1:
        count, step = min(len(side.step_times[0]) for side in timed), min(side.mean_ns for side in timed)
        margin = math.hypot(margin, noise.drift(margin, count, step, on_device=on_device))
    critical_t = None if margin is None else noise.critical_t(sum(len(s) - 1 for e in sides for s in e.step_times) or 1)
    checked = aspects(before, after, hosts, texts, unread)
    row: Row = _change(*timed, change, margin) | {
        "unprofiled": unprofiled is not None,
        "main_cause": (causes[0] if main == "idle" and causes else term(main)) if change else None,
        "comparable": not any(each.get("same") is False for each in checked if each["aspect"] in MUST_AGREE)
        and _share_a_mode(before, after),
        "paired": margin is not None and pairing is not None,
    }
    row |= _gated(row, margin, gate) if gate else {}
    if not unprofiled and (stall := _lone_stall(before, after, change)):
        row |= _with_stall(row, stall, gate)
    # A name's own variance includes the pattern, and would hide the very name that moved.
    widest = pairing.margin if pairing and margin is not None and not unprofiled else math.inf
    calls = hosts[0].operators, hosts[1].operators
    operators = _moved(shown[0].operators, shown[1].operators, texts, direction, critical_t, widest, calls)
    kernels = (
        _moved(before.kernels(ids[0]), after.kernels(ids[1]), texts, direction, critical_t, widest) if on_device else {}
    )
    modules = _moved(shown[0].modules, shown[1].modules, texts, direction) if all(v.modules for v in shown) else {}
    blocks = (
        _moved(views[0].blocks, views[1].blocks, texts, direction, critical_t) if all(v.blocks for v in views) else {}
    )
    knows_shapes = by_shapes and by_operator
    return Answer(
        [
            tables.CHANGE.table([row]),
            tables.COMPARABILITY.table(each | {"aspect": term(each["aspect"])} for each in checked),
            tables.PARTS.table(
                {"part": term(part), "change_ns": time}
                for part, time in sorted(parts.items(), key=lambda pair: -direction * pair[1])
                if knows_shapes or time or part != "changed-shapes"
            ),
            tables.IDLE.filled(idle | {"cause": causes}),
            tables.OPERATORS.filled(operators, measured_on=term(measured_on)),
            tables.KERNELS.filled(kernels | {"short_name": computed(short_name, kernels.get("name", []))}),
            tables.MODULES.filled(modules, measured_on=term(measured_on)),
            tables.BLOCKS.filled(
                blocks | {"block": [*map(term, blocks.get("name", []))]},
                measured_on=term("device" if on_device else "host"),
            ),
            tables.MEMORY.table(_memory(before, after)),
            tables.MODES.table([]),
        ],
        [*filter(None, [doubt]), *_notes(before, after, row, pairing, knows_shapes, on_device)],
        passed=row.get("passed"),
    )


def _has_operators(view: StepView) -> bool:
    """Whether at least half of the work's time is attributed to an operator."""
    return bool(view.work.time[view.work.keys[1] != 0].sum() >= view.work.time.sum() / 2)


def _share_a_mode(before: DiffSide, after: DiffSide) -> bool:
    old, new = ({mode for each in side.profiles for mode in each.modes.values()} for side in (before, after))
    return not (old and new and old.isdisjoint(new))


def _lone_stall(before: DiffSide, after: DiffSide, change: int) -> Stall | None:
    """A stall of the slower side alone that makes most of the change, from a worker that shows its cause."""
    slower, faster = (after, before) if change > 0 else (before, after)
    if not change or faster.stall_ns or slower.stall_ns < abs(change) / 2:
        return None
    return max((each.stall for each in slower.profiles if each.stall), key=lambda s: (s.is_own_work, s.cost_ns))


def _with_stall(row: Row, stall: Stall, gate: Gate | None) -> Row:
    """These steps do not tell how often it comes. Only the job's own work fails a gate: a busy machine stalls too."""
    columns: Row = {"stall": stall.described(is_after=row["change_ns"] > 0)}
    if row["outcome"] == "within-noise":
        columns["outcome"] = term("inconclusive")
        if gate and stall.is_own_work and row["change_share"] > gate.threshold:
            columns["passed"] = gate.allows_inconclusive
    return columns


def _why_inconclusive(before: DiffSide, after: DiffSide) -> str | None:
    if before.has_steps != after.has_steps:
        return say("Steps were found on one side only, so a step is being held against a whole trace.")
    if not all(profile.is_complete for side in (before, after) for profile in side.profiles):
        return say("A side has only partial steps, whose real length is unknown.")
    counts = [sum(map(len, side.step_times)) for side in (before, after)]
    if min(counts) >= noise.LEAST_STEPS:
        return None
    if not before.has_steps:
        return say("No steps were found, so whole traces are compared: too few to tell a change from noise.")
    return say(
        "Too few steps to tell a change from noise: {before} before and {after} after. Record {least} or more.",
        before=counts[0],
        after=counts[1],
        least=noise.LEAST_STEPS,
    )


def _change(before: DiffSide, after: DiffSide, change: int, margin: float | None) -> Row:
    whole = round(before.mean_ns)
    row: Row = {"before_ns": whole, "after_ns": whole + change, "change_ns": change}
    row["change_share"] = share_of(change, whole)
    for name, side in (("before", before), ("after", after)):
        row |= {name: side.name, f"steps_{name}": sum(map(len, side.step_times)), f"runs_{name}": len(side.recordings)}
    if margin is None or not whole:
        return row | {"outcome": term("inconclusive")}
    outcome = "slower" if change > margin else "faster" if -change > margin else "within-noise"
    return row | {
        "outcome": term(outcome),
        "low_share": max((change - margin) / whole, -1.0),
        "high_share": (change + margin) / whole,
    }


def _gated(row: Row, margin: float | None, gate: Gate) -> Row:
    """The gate's columns of the `change` row."""
    if margin is None or row["outcome"] == "inconclusive":
        return {"threshold_share": gate.threshold, "passed": gate.allows_inconclusive}
    is_slower = row["outcome"] == "slower" and row["change_share"] > gate.threshold
    is_ruled_out = row["high_share"] <= gate.threshold
    passed = is_ruled_out and row["comparable"] if gate.fails_if_unsure else not is_slower
    columns: Row = {"threshold_share": gate.threshold, "passed": passed, "ruled_out": is_ruled_out}
    # More steps do nothing about the noise between runs, and one run a side cannot tell how many runs would.
    unit = "steps" if row["runs_before"] == row["runs_after"] == 1 else "runs"
    if not (is_slower or is_ruled_out or (row["unprofiled"] and unit == "steps")):
        counts = row[f"{unit}_before"], row[f"{unit}_after"]
        threshold = gate.threshold * row["before_ns"]
        columns[f"more_{unit}"] = noise.more_to_settle(row["change_ns"], margin, threshold, counts)
    return columns


def _moved(
    old: Tally,
    new: Tally,
    texts: Texts,
    direction: int,
    critical_t: float | None = None,
    widest_margin: float = math.inf,
    calls: tuple[Tally, Tally] | None = None,
) -> dict[str, Sequence[Any]]:
    """The columns of each name's change, largest in `direction` first.

    `critical_t` scales its margin of error. `calls` are other tallies to take the calls from.
    """
    names = np.concatenate([old.name, new.name[~np.isin(new.name, old.name)]])
    before, after = old.at(names), new.at(names)
    times = np.rint([before.time, after.time])
    rows = np.flatnonzero(times.any(0) | (before.calls != after.calls))
    rows = rows[np.argsort(-direction * (times[1] - times[0])[rows], kind="stable")]
    columns: dict[str, Sequence[Any]] = {"name": computed(texts.__getitem__, names[rows].tolist(), texts.take)}
    for side, tally, time in zip(("before", "after"), calls or (old, new), times, strict=True):
        columns |= {f"calls_{side}": _calls(tally, names[rows]), f"{side}_ns": _whole(time[rows])}
    columns["change_ns"] = _whole((times[1] - times[0])[rows])
    if critical_t:
        margins = critical_t * np.sqrt(before.variance + after.variance)[rows]
        columns["margin_ns"] = _whole(np.minimum(margins, widest_margin))
    return columns


def _whole(times: Floats) -> list[int]:
    whole: list[int] = np.rint(times.clip(-_LONGEST_NS, _LONGEST_NS)).astype(np.int64).tolist()
    return whole


def _calls(tally: Tally, names: Ids) -> list[float]:
    """In thousandths. Python rounds them exactly but slowly, and most counts repeat."""
    counts, place = np.unique(tally.at(names).calls, return_inverse=True)
    choices = [*(round(count, 3) for count in counts.tolist()), 0]
    return [*map(choices.__getitem__, np.where(np.isin(names, tally.name), place, len(counts)).tolist())]


def _memory(before: DiffSide, after: DiffSide) -> list[Row]:
    rows: list[Row] = []
    for place in ("device", "host"):
        for measure, column in _PEAK_COLUMNS.items():
            old, new = (side.peak(column, on_host=place == "host") for side in (before, after))
            has_totals = any(row["measured_on"] == place and row["change_bytes"] is not None for row in rows)
            if (old or new) and not (measure == "change" and has_totals):
                row = {"measured_on": term(place), "measure": term(measure), "before_bytes": old, "after_bytes": new}
                rows.append(row | {"change_bytes": None if old is None or new is None else new - old})
    return rows


def _set_aside(side: DiffSide) -> str:
    """The steps that the side's mean leaves out, longest first, each at its longest among the workers and runs."""
    longest: dict[tuple[int, str], int] = {}
    for number, why, length in sorted((each for p in side.profiles for each in p.set_aside), key=lambda s: -s[2]):
        longest.setdefault((number, why), length)
    return listed(
        say("step {number} ({why}, {time})", number=number, why=term(why), time=duration(length))
        for (number, why), length in longest.items()
    )


def _notes(
    before: DiffSide, after: DiffSide, row: Row, pairing: Pairing | None, knows_shapes: bool, on_device: bool
) -> Iterator[str]:
    if row["unprofiled"]:
        yield say(
            "The parts and the lists are from the profiled steps, which went from {before} to {after}.",
            before=duration(before.mean_ns),
            after=duration(after.mean_ns),
        )
    elif any(profile.unprofiled for side in (before, after) for profile in side.profiles):
        yield say(
            "Not every trace has enough unprofiled steps, so profiled ones are compared, the profiler's cost included."
        )
    if abs(before.queued_share - after.queued_share) > _UNEQUAL_LOAD:
        yield say(
            "The host waited for a core {before:.0%} of the time before and {after:.0%} after. Unless the change did "
            "that, the machine's load differed, and so did the step.",
            before=before.queued_share,
            after=after.queued_share,
        )
    if steps := _set_aside(before):
        yield say("Set aside before: {steps}.", steps=steps)
    if steps := _set_aside(after):
        yield say("Set aside after: {steps}.", steps=steps)
    if pairing and any(pairing.left_out):
        old, new = (counted(count, "step") for count in pairing.left_out)
        yield say("Left out for lack of a partner: {before} before and {after} after.", before=old, after=new)
    if row["runs_before"] == row["runs_after"] == 1:
        yield say("One run per side cannot measure run-to-run noise, which is often the larger. Give several of each.")
    if not knows_shapes:
        yield say("Shapes cannot be matched here, so work whose shapes changed counts as slower or faster.")
    if not on_device and (before.has_devices or after.has_devices):
        yield say("Only one side has device time, so the parts are the host's.")
    if len(before.profiles) > len(before.recordings):
        yield say("Figures are means over the workers. If one is slow, the others show it as communication.")
    if warnings := sorted({*before.fact("warnings"), *after.fact("warnings")}):
        yield say("Trust checks failed: {checks}. `stepscope health` has the details.", checks=", ".join(warnings))
