"""Call stacks: from Python frames, or from the text that older profilers attach to operators."""

import re
from collections.abc import Iterator
from hashlib import blake2b
from itertools import pairwise

import numpy as np

from stepscope.derive.memo import once_per_trace
from stepscope.model.arrays import UNKNOWN, Ids, Mask, follow, group_numbers, split_by
from stepscope.model.kinds import Kind
from stepscope.model.trace import Events, Trace

_MOST_FRAMES = 1000  # as Python allows by default
# The texts of ever longer stacks would grow with the square of the depth.
_LONGEST_WHOLE, _KEPT_OF_LONGER = 256, 128


def frame_paths(events: Events) -> Ids:
    """Per frame, a number that it shares with the frames that have the same names all the way up."""
    frames = events.of_kind(Kind.PYTHON)
    frames = frames[np.argsort(events.depth[frames], kind="stable")]
    path, count = np.full(len(events), -1, np.int64), 0
    for level in split_by(frames, events.depth[frames]):
        number, examples = group_numbers(follow(path, events.parent[level]), events.name[level])
        path[level], count = count + number, count + len(examples)
    return path


def open_at_start(trace: Trace, rows: Ids) -> Mask:
    """Which of `rows` are frames that were already running when the profiler started.

    Their line is the one that ran then. The profiler lists them first, before any frame has returned.
    """
    chosen: Mask = (trace.events.kind[rows] == int(Kind.PYTHON)) & (trace.events.start[rows] <= _profiler_start(trace))
    return chosen


@once_per_trace
def _profiler_start(trace: Trace) -> int:
    events, steps = trace.events, trace.steps
    frames = events.timed(events.of_kind(Kind.PYTHON))
    start = int(events.end(frames).min(initial=(steps.host_start[0] if len(steps) else UNKNOWN) + 1) - 1)
    names = trace.names.take(events.name[frames[events.start[frames] <= start][:_MOST_FRAMES]])
    return start if steps.method == "markers" or any("profiler" in name for name in names) else UNKNOWN


def frames_around(trace: Trace, event: int) -> list[str]:
    """The names of an event's frames, innermost first."""
    events, frames = trace.events, list[int]()
    frame = events.frame[event]
    while frame >= 0 and len(frames) < _MOST_FRAMES:
        frames.append(frame)
        frame = events.parent[frame]
    names = trace.names.take(events.name[np.array(frames, int)])
    if not names and isinstance(text := trace.arguments.value(trace.cells(np.array([event]), "stack")[0]), str):
        return [line.strip() for line in re.split(r"[;\n]", text) if line.strip()]
    return names


def stack_texts(trace: Trace, rows: Ids) -> Iterator[str | None]:
    """Each event's frames, innermost first. The outer ones of a long stack are counted, and told apart by a digest."""
    events = trace.events
    # Per frame: its name, its parent, how many frames end with it, and their digest.
    seen: dict[int, tuple[str, int, int, bytes]] = {-1: ("", -1, 0, b"")}
    for event, frame in zip(rows.tolist(), events.frame[rows].tolist(), strict=True):
        if frame < 0:
            yield without_address("; ".join(frames_around(trace, event))) or None
            continue
        unseen = [frame]
        while unseen[-1] not in seen:
            unseen.append(int(events.parent[unseen[-1]]))
        for parent, child in pairwise(reversed(unseen)):
            name, (_, _, count, digest) = without_address(trace.names[events.name[child]]), seen[parent]
            seen[child] = name, parent, count + 1, blake2b(digest + name.encode(), digest_size=8).digest()
        names, depth = [], seen[frame][2]
        for _ in range(depth if depth <= _LONGEST_WHOLE else _KEPT_OF_LONGER):
            name, frame, _, _ = seen[frame]
            names.append(name)
        if frame >= 0:
            names.append(f"... {seen[frame][2]} more ({seen[frame][3].hex()})")
        yield "; ".join(names) or None


def without_address(name: str) -> str:
    """An object's address differs between processes, and would keep equal calls apart."""
    return re.sub(r" at 0x[0-9a-f]+", "", name) if " at 0x" in name else name
