"""The host's waits for the device, in a recording that has no CANN calls to show them."""

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.formats.editing import Editor
from stepscope.model.arrays import UNKNOWN, Ids, Times, follow, present
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Events

NAME = "(inferred wait)"
_LEAST_WAIT_NS = 100_000
_RETURN_NS = 400_000  # the wake-up, then a copy of the value and the way back to the next operator


def infer(draft: JsonDraft, work: Ids, launch: Ids) -> int:
    """Adds a wait wherever the host recorded nothing until just after a stream finished its work. Returns how many."""
    events = draft.events
    relays = present(events.track[events.with_role(Role.RELAY)], len(draft.tracks))
    is_call = (events.kind <= int(Kind.RUNTIME)) & (events.kind != int(Kind.PYTHON)) & (events.kind != int(Kind.OTHER))
    rows = events.timed(np.flatnonzero(is_call & ~np.isin(events.track, relays)))
    edges = np.concatenate([events.start[rows], events.end(rows)])
    order = np.argsort(edges, kind="stable")
    edges, track = edges[order], np.tile(events.track[rows], 2)[order]
    quiet = np.flatnonzero(np.diff(edges) >= _LEAST_WAIT_NS)
    start, end = edges[quiet], edges[quiet + 1]

    drained = _last_drain_times(events, work, launch, start, end)
    # A pause that the device fills only a small part of is the host's own.
    is_wait = drained >= np.maximum(start + np.maximum(_LEAST_WAIT_NS, (end - start) // 2), end - _RETURN_NS)
    is_wait &= ~events.covered(events.with_role(Role.DATA_LOADING)).contains(start)
    start, end = start[is_wait], end[is_wait]
    # The wait ends with the work, and what follows is the host's time again.
    length = np.minimum(drained[is_wait] + 10_000, end) - start
    if len(start):
        editor = Editor(draft)
        times = {"track": track[quiet[is_wait] + 1], "start": start + 1, "duration": length - 2}
        editor.add_events([times | {"name": editor.name(NAME), "kind": Kind.RUNTIME, "role": Role.WAIT}])
    return len(start)


def _last_drain_times(events: Events, work: Ids, launch: Ids, start: Times, end: Times) -> Times:
    """For each pause, the last time within it at which a stream finished all earlier launches, or UNKNOWN."""
    drained = np.full(len(start), UNKNOWN)
    for track in np.unique(events.track[work]).tolist():
        own = np.flatnonzero(events.track[work] == track)
        own = own[np.argsort(events.start[launch[own]], kind="stable")]
        given = np.searchsorted(events.start[launch[own]], start, "right") - 1
        done = follow(np.maximum.accumulate(events.end(work[own])), given, UNKNOWN)
        drained = np.maximum(drained, np.where(done <= end, done, UNKNOWN))
    return drained
