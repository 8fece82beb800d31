"""Splits the change in step time into parts that add up to it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stepscope.analyses.activity import DEVICE_PARTS
from stepscope.analyses.diff.profile import StepView
from stepscope.analyses.diff.tally import Tally
from stepscope.model.arrays import Floats, Ids, Mask, group_numbers


def split_change(
    views: tuple[StepView, StepView],
    hosts: tuple[StepView, StepView],
    *,
    by_operator: bool,
    by_shapes: bool,
    slower: str,
) -> dict[str, float]:
    """The change in step time, by part. `slower` is the name of the part for the same work taking longer."""
    before, after = views
    work = [view.work for view in (*views, *hosts)]
    *works, old_host, new_host = _numbered(work, by_operator, by_shapes)
    size = sum(map(len, work))

    # An operator that is called as often as before does the same job, however many kernels it now takes.
    steady = []
    for depth in (0, 1):
        (had, old, _), (has, new, _) = (_totals(each, depth, size) for each in (old_host, new_host))
        steady.append(had & has & _are_close(old, new))
    steady.append(np.zeros(size, bool))

    parts = dict.fromkeys(("added-work", "removed-work", "changed-shapes", slower, "slower-communication"), 0.0)
    parts |= {"lost-overlap": 0.0, "idle": after.parts["idle"] - before.parts["idle"]}
    if unrecorded := after.parts["unrecorded"] - before.parts["unrecorded"]:
        parts["unrecorded"] = unrecorded
    for kind in ("compute", "communication", "copy"):
        sides = [
            each.take(view.work.keys[0] == DEVICE_PARTS.index(kind)) for each, view in zip(works, views, strict=True)
        ]
        changes = _changes(sides, steady, "slower-communication" if kind == "communication" else slower)
        for part, change in _as_exposed(changes, after.parts[kind] - before.parts[kind]).items():
            parts[part] += change
    return parts


def _numbered(work: Sequence[Tally], by_operator: bool, by_shapes: bool) -> list[Tally]:
    """With three numbers as keys: of the operator; of that and its shapes; and of those and the kernel.

    Work that has no operator stands for its own.
    """
    _, operator, shapes, name = Tally.stacked(work).keys
    is_owned = (operator != 0) & by_operator
    columns, numbers = (np.where(is_owned, operator, name), shapes * (is_owned & by_shapes), name), list[Ids]()
    for column in columns:
        numbers.append(group_numbers(numbers[-1] << 32 | column if numbers else column)[0])
    keys = zip(*(np.split(each, np.cumsum([*map(len, work[:-1])])) for each in numbers), strict=True)
    return [replace(tally, keys=own) for tally, own in zip(work, keys, strict=True)]


def _totals(tally: Tally, depth: int, size: int) -> tuple[Mask, Floats, Floats]:
    """For each number of one column of keys: whether the tally has it, its calls, and its time."""
    count, calls, time = (np.bincount(tally.keys[depth], each, size) for each in (None, tally.calls, tally.time))
    return count > 0, calls.astype(float), time.astype(float)


def _are_close(old: Floats, new: Floats | float) -> Mask:
    is_close: Mask = np.abs(old - new) <= 1e-9 * np.maximum(old, new)
    return is_close


def _changes(sides: list[Tally], steady: list[Mask], slower: str) -> dict[str, float]:
    """Calls pair up by operator, shapes and kernel; those left by operator and shapes; and then by operator."""
    changes = {slower: 0.0, "changed-shapes": 0.0}
    for depth, part in ((2, slower), (1, slower), (0, "changed-shapes")):
        if not all(sides):
            break
        totals = (had, old_calls, _), (has, new_calls, _) = [_totals(each, depth, len(steady[0])) for each in sides]
        paired, left, moved = np.minimum(old_calls, new_calls), [], []
        for tally, (_, calls, time) in zip(sides, totals, strict=True):
            share = np.divide(paired, calls, out=np.ones(len(calls)), where=(calls != 0) & ~steady[depth]) * (had & has)
            moved.append(share * time)
            rest = tally.take(~_are_close(share, 1)[tally.keys[depth]])
            kept = 1 - share[rest.keys[depth]]
            left.append(Tally.of(rest.keys, rest.calls * kept, rest.time * kept))
        changes[part] += float((moved[1] - moved[0]).sum())
        sides = left
    return changes | {"added-work": float(sides[1].time.sum()), "removed-work": -float(sides[0].time.sum())}


def _as_exposed(changes: dict[str, float], exposed: float) -> dict[str, float]:
    """Scales the changes in work to the change in exposed time; what is left of that is `lost-overlap`."""
    total = sum(changes.values())
    visible = min(max(exposed, min(total, 0)), max(total, 0))
    hidden = total - visible
    # Hidden growth comes out of the parts that grew, and hidden savings out of those that shrank.
    alike = sum(change for change in changes.values() if change * hidden > 0)
    kept = {part: change * (1 - hidden / alike if change * hidden > 0 else 1) for part, change in changes.items()}
    return kept | {"lost-overlap": exposed - visible}


def rounded(parts: dict[str, float], total: int) -> dict[str, int]:
    """Whole nanoseconds that add up to `total` exactly."""
    whole = {part: round(change) for part, change in parts.items()}
    whole[max(whole, key=lambda part: abs(whole[part]))] += total - sum(whole.values())
    return whole
