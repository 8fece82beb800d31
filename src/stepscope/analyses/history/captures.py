"""The traces that were taken during the run, and what grew between two of them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from stepscope.analyses.history.change import Change
from stepscope.model.answer import Row
from stepscope.model.errors import FileError
from stepscope.model.subject import Subject

_MOST_READ = 8


class Work(NamedTuple):
    """Of a capture, per step."""

    first_step: int
    times: dict[str, float]  # by kernel; by operator where there is no device
    calls: dict[tuple[str | None, ...], tuple[float, float]]  # their number and time, by name and shapes
    communication_ns: float


class Growth(NamedTuple):
    steps: tuple[int, int]  # the first of each capture
    name: str | None  # of what grew most, if that is much of the slowdown
    before_ns: float
    after_ns: float
    total_ns: float  # of all but communication
    added_ns: float  # in calls, or shapes, that were not there before
    is_called_more: bool  # whether that is why `name` grew
    communication_ns: float


def captures_of(subject: Subject) -> Iterator[tuple[Row, Callable[[], Subject] | None]]:
    """Each one's row, and how to read it. A path in the log only picks among the files that were found."""
    files = {tuple(identity.path.split("/")[-2:]): (identity, read) for identity, read in subject.beside()}
    for note in subject.trace.records.facts["captures"]:
        identity, read = files.get(tuple(note["path"].split("/")[-2:]), (None, None))
        place = {"path": identity.path, "capture_run": identity.run, "capture_span": identity.span} if identity else {}
        yield note | {"path": None} | place, read


def work_in(captures: list[tuple[Row, Callable[[], Subject] | None]]) -> list[Work]:
    # A run that never slowed does not pay for these imports.
    from stepscope.analyses.activity import DEVICE_PARTS
    from stepscope.analyses.diff.profile import profile_of

    found = []
    for row, read in captures[:1] + captures[1:][1 - _MOST_READ :]:
        with suppress(FileError):
            if read and (profile := profile_of(read())):
                view = profile.device or profile.host
                is_own = view.work.keys[0] != DEVICE_PARTS.index("communication")
                work, texts = view.work.take(is_own), profile.texts
                named = profile.kernels if profile.device else view.operators
                named = named.take(np.isin(named.name, work.name))
                times = dict(zip(texts.take(named.name), named.time.tolist(), strict=True))
                parts = [DEVICE_PARTS[part] for part in work.keys[0].tolist()]
                keys = zip(parts, *map(texts.take, work.keys[1:]), strict=True)
                calls = dict(zip(keys, zip(work.calls.tolist(), work.time.tolist(), strict=True), strict=True))
                found.append(Work(row["first_step"], times, calls, float(view.work.time[~is_own].sum())))
    return found


def growth_across(captures: list[Work], change: Change, slower_ns: float) -> Growth | None:
    """From the last capture before it, to the first that has all of it, or else the last that has some."""
    first, last = change.step, change.step if change.recurs else change.last_step
    earlier = [each for each in captures if each.first_step < first + (last - first) // 4]
    later = [each for each in captures if first + (last - first) // 4 <= each.first_step <= change.within[-1]]
    if not earlier or not later:
        return None
    old, new = earlier[-1], next((each for each in later if each.first_step >= last), later[-1])
    name = max(new.times, key=lambda name: new.times[name] - old.times.get(name, 0), default="")
    before, after = old.times.get(name, 0), new.times.get(name, 0)
    total, old_total = sum(new.times.values()), sum(old.times.values())
    # Where everything is slower, the largest grows most, and is not to blame.
    beyond_the_rest = after - before * max((total - after) / max(old_total - before, 1), 1)
    added = {
        key: time * max(1 - old.calls.get(key, (0, 0))[0] / calls, 0)
        for key, (calls, time) in new.calls.items()
        if calls
    }
    return Growth(
        (old.first_step, new.first_step),
        name if beyond_the_rest > slower_ns / 3 else None,
        before,
        after,
        total - old_total,
        sum(added.values()),
        sum(time for key, time in added.items() if key[3] == name) > (after - before) / 2,
        new.communication_ns - old.communication_ns,
    )
