"""Everything about one slice: its times, arguments and callers, and both ends of its launches."""

from typing import Any

import numpy as np

from stepscope.derive.stacks import frames_around
from stepscope.model.arguments import HasArguments, parse_json
from stepscope.model.arrays import Ids
from stepscope.model.kinds import FIRST_WORK_KIND, Family, Kind, Role
from stepscope.model.trace import Trace
from stepscope.timeline.index import SliceIndex
from stepscope.timeline.slices import places

MOST_LISTED = 200
_LONGEST_VALUE = 20_000


def details(index: SliceIndex, number: int) -> dict[str, Any]:
    trace, events, own = index.trace, index.trace.events, np.array([number])

    def place(other: int) -> dict[str, Any] | None:
        return places(index, [other])[0] if other >= 0 and index.is_drawn(other) else None

    before, after = index.neighbours(number)
    is_event = number < len(events)
    common = {
        "slice": place(number),
        "category": trace.names[index.column("category", own)[0]],
        "arguments": _arguments(trace, *((events, own) if is_event else (trace.marks, own - len(events)))),
        "previous": place(before),
        "next": place(after),
    }
    if not is_event:
        return common

    is_work, launch = events.kind[number] >= FIRST_WORK_KIND, int(events.launch[number])
    work = (
        np.array([number][: launch >= 0 and index.is_drawn(launch)], np.int64) if is_work else _launched(index, number)
    )
    # Device work has no callers of its own: it has those of its launch.
    caller = max(launch, int(events.operator[number]) if launch < 0 else -1) if is_work else number
    callers, frames = _chain(events.parent, caller), _chain(events.parent, events.frame[caller] if caller >= 0 else -1)
    if events.kind[number] == Kind.PYTHON:
        callers = []
    step = events.step[number]
    listed, inside = work[:MOST_LISTED], events.placed(np.flatnonzero(events.parent == number))
    return common | {
        "kind": Kind(events.kind[number]).label,
        "self": None if is_work or events.self_time[number] < 0 else int(events.self_time[number]),
        "step": int(trace.steps.number[step]) if step >= 0 and trace.steps.method != "window" else None,
        "communicates": _communicates(trace, standing_for(index, number)),
        "launch": place(launch),
        "operator": place(int(events.operator[number])) if is_work or events.kind[number] == Kind.RUNTIME else None,
        "parent": place(int(events.parent[number])),
        "child": place(int(inside[events.start[inside].argmin()])) if len(inside) else None,
        "forward": place(_forward(trace, callers)),
        "backward": place(int(next(iter(np.flatnonzero(events.forward == number)), -1))),
        "arrows": list(zip(places(index, events.launch[listed]), places(index, listed), strict=True)),
        "launched": None if is_work else {"count": len(work), "time": int(events.known_duration(work).sum())},
        "callers": places(index, [each for each in callers if each != number and index.is_drawn(each)]),
        "frames": places(index, frames),
        "stack": frames_around(trace, _with_stack(trace, callers)) if callers and not frames else [],
    }


def standing_for(index: SliceIndex, number: int) -> Ids:
    """The events among which to look for a slice's collective: itself, and the work of a call that communicates."""
    events = index.trace.events
    is_call = number < len(events) and (
        events.role[number] == Role.COMMUNICATION or events.kind[number] == Kind.RUNTIME
    )
    return np.append(_launched(index, number), [number]) if is_call else np.array([number])


def _communicates(trace: Trace, rows: Ids) -> bool:
    events = trace.events
    return bool(((events.family[rows] == Family.COMMUNICATION) | (events.role[rows] == Role.COMMUNICATION)).any())


def _chain(parent: Ids, first: int) -> list[int]:
    """The event `first` and its ancestors, innermost first."""
    chain: list[int] = []
    while first >= 0 and len(chain) < MOST_LISTED:
        chain.append(int(first))
        first = parent[first]
    return chain


def _forward(trace: Trace, callers: list[int]) -> int:
    return next((int(each) for each in trace.events.forward[callers] if each >= 0), -1)


def _with_stack(trace: Trace, callers: list[int]) -> int:
    """Older profilers write the stack as an argument of operators, and not of the calls inside them."""
    return callers[int(np.argmax(trace.cells(np.array(callers), "stack") >= 0))]


def _launched(index: SliceIndex, number: int) -> Ids:
    """The device work whose launch is this event or lies within it, in order of time."""
    events = index.trace.events
    work = events.work[events.launch[events.work] >= 0]
    call = events.launch[work]
    begin, end = events.start[number], events.end(np.array([number]))[0]
    inside = (events.track[call] == events.track[number]) & (events.start[call] >= begin) & (events.end(call) <= end)
    if events.kind[number] != Kind.PYTHON:
        inside &= events.depth[call] > events.depth[number]
    work = events.placed(work[inside | (call == number)])
    return work[np.argsort(events.start[work], kind="stable")]


def _arguments(trace: Trace, table: HasArguments, row: Ids) -> list[tuple[str, str]]:
    """Values go as text: a browser would round a 64-bit integer."""
    _, keys, cells = trace.arguments.members(table, row)

    def text(cell: int) -> str:
        written = trace.arguments.values[cell >> 1] if cell & 1 else str(cell >> 1)
        shown = str(parse_json(written)) if written.startswith('"') else written
        return shown.encode(errors="replace").decode()[:_LONGEST_VALUE] + "…" * (len(shown) > _LONGEST_VALUE)

    return list(zip(trace.arguments.keys.take(keys), map(text, cells.tolist()), strict=True))
