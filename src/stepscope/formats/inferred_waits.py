"""Waits for the device that left no event, inferred from a silence of the host that ends just after the work does.

Unnoticed, they would pass for Python that is slow, and no faster kernel would seem to gain anything.
"""

import numpy as np

from stepscope.formats.editing import Editor
from stepscope.knowledge.python_frames import is_sleep
from stepscope.model.arrays import UNKNOWN, Ids, Times, distinct, follow
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Events

_LEAST_PROCESS_WAIT_NS, _LEAST_THREAD_WAIT_NS = 100_000, 1_000_000
_RETURN_NS = 400_000  # the wake-up, then a copy of the value and the way back to the next operator
# A thread resumes within a tenth of its wait, since the result has yet to be copied; and within these bounds.
_RESUME_NS = (200_000, 5_000_000)
_CLOCK_SLACK_NS = 50_000


def add_process_waits(editor: Editor, work: Ids, launch: Ids) -> int:
    """Adds a wait wherever no thread recorded a call until just after a stream finished its work. Returns how many."""
    events = editor.events
    relays = editor.tracks_of(events.with_role(Role.RELAY))
    is_call = (events.kind <= int(Kind.RUNTIME)) & (events.kind != int(Kind.PYTHON)) & (events.kind != int(Kind.OTHER))
    rows = events.timed(np.flatnonzero(is_call & ~np.isin(events.track, relays)))
    edges = np.concatenate([events.start[rows], events.end(rows)])
    order = np.argsort(edges, kind="stable")
    edges, track = edges[order], np.tile(events.track[rows], 2)[order]
    quiet = np.flatnonzero(np.diff(edges) >= _LEAST_PROCESS_WAIT_NS)
    start, end = edges[quiet], edges[quiet + 1]

    drained = np.full(len(start), UNKNOWN)  # the last time within each pause at which a stream ran dry
    for stream in editor.tracks_of(work):
        own = events.track[work] == stream
        done = _drain_times(events, work[own], launch[own], start)
        drained = np.maximum(drained, np.where(done <= end, done, UNKNOWN))
    # A pause that the device fills only a small part of is the host's own.
    is_wait = drained >= np.maximum(start + np.maximum(_LEAST_PROCESS_WAIT_NS, (end - start) // 2), end - _RETURN_NS)
    is_wait &= ~events.covered(events.with_role(Role.DATA_LOADING)).contains(start)
    # The wait ends with the work, and what follows is the host's time again.
    end = np.minimum(drained + 10_000, end)
    return _add(editor, track[quiet[is_wait] + 1], start[is_wait] + 1, end[is_wait] - 1)


def add_thread_waits(editor: Editor, work: Ids, launch: Ids) -> int:
    """Adds a wait wherever a thread recorded nothing until just after its work, or a wait, ended. Returns how many."""
    events = editor.events
    if not (threads := editor.tracks_of(events.with_role(Role.PROGRAM))) or not (launch >= 0).any():
        return 0
    track, start, end = map(np.concatenate, zip(*(_silences(editor, thread) for thread in threads), strict=True))
    soonest = end - ((end - start) // 10).clip(*_RESUME_NS)
    done = _drain_times(events, work, launch, start)
    is_drained = (done >= soonest) & (done <= end + _CLOCK_SLACK_NS)

    # A thread may also wait for a lock, while another waits to read the same array.
    recorded = events.timed(events.with_role(Role.WAIT))
    recorded = recorded[np.argsort(events.end(recorded), kind="stable")]
    other = follow(recorded, np.searchsorted(events.end(recorded), end, "right") - 1)
    is_relayed = (other >= 0) & (events.end(other) >= soonest) & (events.start[other] < (start + end) // 2)
    end, is_wait = np.where(is_drained, np.minimum(done, end), events.end(other)), is_drained | is_relayed
    return _add(editor, track[is_wait], start[is_wait], end[is_wait])


def _silences(editor: Editor, track: int) -> tuple[Ids, Times, Times]:
    """The track, start and end of each long stretch in which nothing starts or ends, outside calls and any sleep."""
    events = editor.events
    rows = events.timed(np.flatnonzero(events.track == track))
    edges = distinct(np.append(events.start[rows], events.end(rows)))
    long = np.flatnonzero(np.diff(edges) >= _LEAST_THREAD_WAIT_NS)
    known = rows[(events.kind[rows] >= int(Kind.OP)) | (events.role[rows] == int(Role.COMPILATION))]
    known = np.append(known, editor.named(rows, is_sleep))
    long = long[~events.covered(known).contains((edges[long] + edges[long + 1]) // 2)]
    return np.full(len(long), track), edges[long], edges[long + 1]


def _drain_times(events: Events, work: Ids, launch: Ids, times: Times) -> Times:
    """For each time, when all the work launched by then had finished; UNKNOWN if there was none."""
    issued = follow(events.start, launch, UNKNOWN)
    order = np.argsort(issued, kind="stable")
    last = np.searchsorted(issued[order], times, "right") - 1
    return follow(np.maximum.accumulate(events.end(work[order])), last, UNKNOWN)


def _add(editor: Editor, track: Ids, start: Times, end: Times) -> int:
    if len(start):
        meaning = {"name": editor.name("(inferred wait)"), "kind": int(Kind.RUNTIME), "role": int(Role.WAIT)}
        editor.add_events([{"track": track, "start": start, "duration": end - start, **meaning}])
    return len(start)
