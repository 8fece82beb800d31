"""Says which recordings, workers and steps a set of traces holds, and which files beside them it skipped."""

from collections.abc import Iterable
from os.path import basename

from stepscope.engine.selection import Ranges
from stepscope.engine.trace_set import TraceSet
from stepscope.model.message import joined, listed, say
from stepscope.model.units import counted

_MOST_NAMED = 8


def holdings(traces: TraceSet) -> list[str]:
    """A phrase for each recording."""
    return [_phrase(run, span, own) for (run, span), own in traces.recordings().items()]


def chosen_steps(traces: TraceSet) -> Ranges:
    """The numbers of the chosen steps that at least one of the traces has."""
    there = {each for member in traces.members.values() for each in member.step_numbers}
    common = ((max(first, low), min(last, high)) for first, last in there for low, high in traces.steps or there)
    return _merged(there if traces.steps is None else (pair for pair in common if pair[0] <= pair[1]))


def _merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(last, merged[-1][1])
        else:
            merged.append((first, last))
    return tuple(merged)


def _phrase(run: str, span: int, traces: TraceSet) -> str:
    workers = list(dict.fromkeys(member.worker for member in traces.members.values()))
    parts = [
        say("{run}, span {span}", run=run, span=span),
        say("{what} ({remark})", what=counted(len(workers), "worker"), remark=listed(workers, most=_MOST_NAMED)),
    ]
    if ranges := chosen_steps(traces):
        steps = listed((f"{first}-{last}" if last > first else str(first) for first, last in ranges), most=_MOST_NAMED)
        parts.append(
            say("only steps {steps}", steps=steps) if traces.steps else say("all steps ({steps})", steps=steps)
        )
    runs = {run, *(member.file.own_run for member in traces.members.values())}
    if skipped := [basename(file.source.path) for file in traces.skipped if file.run in runs]:
        parts.append(say("skipped {files}", files=listed(skipped, most=_MOST_NAMED)))
    return joined("; ", parts)
