"""Sampled Python stacks. They are on tracks of their own, beside the threads that they were taken from."""

import numpy as np

from stepscope.derive.memo import once_per_trace
from stepscope.knowledge.python_frames import SAMPLED_THREAD_KEY
from stepscope.model.arrays import UNKNOWN, Ids, Mask, is_any
from stepscope.model.kinds import Role
from stepscope.model.trace import Events, Trace


def is_sample(events: Events) -> Mask:
    """A mask of the sampled frames, of this process and of its loader's workers."""
    return is_any(events.role, int(Role.SAMPLE), int(Role.WORKER_SAMPLE))


@once_per_trace
def sampled_track(trace: Trace) -> Ids:
    """Per track, the track of the thread that it samples. -1 if it has no samples, or that thread has no track."""
    events, found = trace.events, np.full(len(trace.tracks), -1)
    rows = events.with_role(Role.SAMPLE)
    tracks, firsts = np.unique(events.track[rows], return_index=True)
    threads = trace.arguments.integers(events, rows[firsts], SAMPLED_THREAD_KEY)
    real = {(each.process, each.thread): number for number, each in enumerate(trace.tracks) if each.device is None}
    for track, thread in zip(tracks.tolist(), threads.tolist(), strict=True):
        if thread != UNKNOWN:
            found[track] = real.get((trace.tracks[track].process, str(thread)), -1)
    found[np.isin(found, tracks)] = -1
    return found
