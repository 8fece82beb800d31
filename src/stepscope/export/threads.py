"""The processes and threads of a Chrome export: numbered afresh, so that no two ranks or lanes share an id."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np

from stepscope.model.arrays import Ids
from stepscope.model.trace import Trace, Track


class Threads:
    """One for each lane of each track. Viewers want integers, and take equal ids for one thread."""

    def __init__(self, trace: Trace, track: Ids, lane: Ids, ids: Iterator[int], label: str | None) -> None:
        self._keys = np.unique(_key(track, lane))
        self.pid, self.tid, self.track = [0] * len(self._keys), [0] * len(self._keys), (self._keys >> 32).tolist()
        self.metadata: list[dict[str, Any]] = []
        tracks = [trace.tracks[number] for number in self.track]
        places = sorted(
            range(len(tracks)), key=lambda place: (_process_order(tracks[place]), _natural(tracks[place].thread))
        )
        for _, group in groupby(places, lambda place: _process_order(tracks[place])):
            pid, members = next(ids), list(group)
            name = _process_name(trace, tracks[members[0]])
            self._describe("process", f"{label}: {name}" if label else name, pid, pid)
            for _, lanes in groupby(members, self.track.__getitem__):
                for number, place in enumerate(lanes):
                    self.pid[place], self.tid[place] = pid, next(ids)
                    name = _thread_name(tracks[place]) + (f" (lane {number + 1})" if number else "")
                    self._describe("thread", name, pid, self.tid[place])

    def place(self, track: Ids, lane: Ids | int = 0) -> Ids:
        """Indices into `pid` and `tid`."""
        return np.searchsorted(self._keys, _key(track, lane))

    def _describe(self, what: str, name: str, pid: int, tid: int) -> None:
        for key, arguments in (("name", {"name": name}), ("sort_index", {"sort_index": tid})):
            self.metadata.append(
                {"ph": "M", "name": f"{what}_{key}", "pid": pid, "tid": tid, "ts": 0, "args": arguments}
            )


def _key(track: Ids, lane: Ids | int) -> Ids:
    return track.astype(np.int64) << 32 | lane


def _natural(text: str) -> tuple[bool, int, str]:
    return not text.isdecimal(), len(text) if text.isdecimal() else 0, text


def _process_order(track: Track) -> tuple[int, tuple[bool, int, str], str]:
    return -1 if track.device is None else track.device, _natural(track.process), track.engine or ""


def _process_name(trace: Trace, track: Track) -> str:
    if track.device is None:
        if not track.process.lstrip("-").isdecimal():
            return track.process_name or track.process or "host"
        return f"{track.process_name or 'host'} (process {track.process})"
    model = device.name if (device := trace.device_by_id.get(track.device)) else None
    return ", ".join(filter(None, (f"device {track.device}", model, track.engine)))


def _thread_name(track: Track) -> str:
    if track.name or not track.thread.isdecimal():
        return track.name or track.thread or "events"
    return f"{'thread' if track.device is None else track.engine or 'stream'} {track.thread}"
