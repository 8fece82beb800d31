"""Waits that leave no event, such as an array's own `block_until_ready`, or a lock while another thread reads it.

Unnoticed, they would pass for Python that is slow, and no faster kernel would seem to gain anything.
"""

import numpy as np

from stepscope.formats.editing import Editor
from stepscope.model.arrays import UNKNOWN, Ids, Times, distinct, follow
from stepscope.model.kinds import Kind, Role

_SHORTEST_NS = 1_000_000
# A thread resumes within a tenth of its wait, since the result has yet to be copied; and within these bounds.
_RESUME_NS = (200_000, 5_000_000)
_CLOCK_SLACK_NS = 50_000


def add_unrecorded(editor: Editor, work: Ids, launch: Ids) -> int:
    """Adds a wait wherever a thread recorded nothing until just after its work, or a wait, ended. Returns how many."""
    events = editor.events
    issued = follow(events.start, launch, UNKNOWN)
    order = np.argsort(issued, kind="stable")
    issued, drained = issued[order], np.maximum.accumulate(events.end(work[order]))
    recorded = events.timed(events.with_role(Role.WAIT))
    recorded = recorded[np.argsort(events.end(recorded), kind="stable")]
    parts = []
    for track in editor.tracks_of(events.with_role(Role.PROGRAM)) if (launch >= 0).any() else ():
        rows = events.timed(np.flatnonzero(events.track == track))
        start, end = _silences(editor, rows)
        soonest = end - ((end - start) // 10).clip(*_RESUME_NS)
        done = follow(drained, np.searchsorted(issued, start, "right") - 1, UNKNOWN)
        other = follow(recorded, np.searchsorted(events.end(recorded), end, "right") - 1)
        is_relayed = (other >= 0) & (events.end(other) >= soonest) & (events.start[other] < (start + end) // 2)
        is_drained = (done >= soonest) & (done <= end + _CLOCK_SLACK_NS)
        waited = is_drained | is_relayed
        end = np.where(is_drained, np.minimum(done, end), events.end(other))
        parts.append({"track": track, "start": start[waited], "duration": (end - start)[waited]})
    if count := sum(np.size(part["start"]) for part in parts):
        shared = {"name": editor.name("(inferred wait)"), "kind": int(Kind.RUNTIME), "role": int(Role.WAIT)}
        editor.add_events([part | shared for part in parts])
    return count


def _silences(editor: Editor, rows: Ids) -> tuple[Times, Times]:
    """Long stretches of a thread in which nothing starts or ends, outside the framework's calls and any sleep."""
    events = editor.events
    edges = distinct(np.append(events.start[rows], events.end(rows)))
    long = np.flatnonzero(np.diff(edges) >= _SHORTEST_NS)
    known = rows[(events.kind[rows] >= int(Kind.OP)) | (events.role[rows] == int(Role.COMPILATION))]
    known = np.append(known, editor.named(rows, lambda name: name == "<built-in function sleep>"))
    long = long[~events.covered(known).contains((edges[long] + edges[long + 1]) // 2)]
    return edges[long], edges[long + 1]
