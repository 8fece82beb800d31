"""`diff`: its threshold, its two sides, and its report."""

import math
import re
from dataclasses import replace

from stepscope.analyses.diff.compare import Gate, compare
from stepscope.analyses.diff.profile import Profile, profile_of
from stepscope.engine.trace_set import TraceSet
from stepscope.model.answer import Answer
from stepscope.model.errors import FileError, UsageError


def gate_of(fail_above: str | float | None, allow_inconclusive: bool) -> Gate | None:
    """Parses a threshold such as "5%" or 0.05. Text without the percent sign is ambiguous, and is refused."""
    if fail_above is None:
        return None
    if isinstance(fail_above, str):
        if not (typed := re.fullmatch(r"\s*\+?([0-9]{1,6}(?:\.[0-9]*)?|\.[0-9]+)\s*%\s*", fail_above)):
            raise UsageError(f"the threshold is a percentage with its sign, such as 5%; not {fail_above!r}")
        return Gate(float(typed[1]) / 100, allow_inconclusive)
    if not math.isfinite(fail_above) or not 0 <= fail_above < 1:
        raise UsageError(f'the threshold is a share below 1, such as 0.05, or text such as "5%"; not {fail_above}')
    return Gate(fail_above, allow_inconclusive)


def diff(before: TraceSet, after: TraceSet, gate: Gate | None) -> Answer:
    answer = compare(_profiles(before), _profiles(after), gate)
    notes = after.with_read_errors(before.with_read_errors(Answer([]))).notes
    return replace(answer, notes=[*answer.notes, *dict.fromkeys(notes)])


def _profiles(traces: TraceSet) -> list[Profile]:
    if profiles := [profile for _, profile in traces.map(profile_of) if profile]:
        return profiles
    path = next(iter(traces.members.values())).file.source.path
    raise FileError(path, "nothing in it has a place in time, so there is nothing to compare")
