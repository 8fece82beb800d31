"""Turns sampled stacks into the nested events of a Chrome trace."""

import os
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from stepscope.capture.sampling import Frame
from stepscope.knowledge.python_frames import INSTALLED_KEY, SAMPLE_CATEGORY, is_installed

Change = tuple[int, Sequence[Frame]]  # from this time on, this was the stack

_FIRST_THREAD_ID = 1_000_000_000  # above any real one


class EventWriter:
    """Events for what happened between two times on the wall clock."""

    def __init__(self, base_ns: int, since_ns: int, until_ns: int) -> None:
        self.events: list[dict[str, Any]] = []
        self._base_ns, self._since_ns, self._until_ns = base_ns, since_ns, until_ns
        self._folders = _import_folders()
        self._names: dict[Frame, str] = {}
        self._tracks = 0

    def add_track(
        self, changes: Iterable[Change], pid: int, name: str, arguments: dict[str, Any], process_name: str | None = None
    ) -> None:
        track = {"pid": pid, "tid": _FIRST_THREAD_ID + self._tracks}
        slices = sorted(self._slices(changes))
        if not slices:
            return
        self._tracks += 1
        for kind, text in (("thread_name", name), ("process_name", process_name)):
            if text:
                stamp = (slices[0][0] - self._base_ns) / 1000
                self.events.append({"ph": "M", "name": kind, "ts": stamp, **track, "args": {"name": text}})
        files = {frame[0] for *_, frame in slices}
        marked = arguments | {INSTALLED_KEY: True}
        of_file = {file: marked if is_installed(file.replace(os.sep, "/")) else arguments for file in files}
        self.events += (
            {"ph": "X", "cat": SAMPLE_CATEGORY, "name": self._name_of(frame), **track}
            | {"ts": (start - self._base_ns) // 1000, "dur": (end - start) // 1000, "args": of_file[frame[0]]}
            for start, _, end, frame in slices
        )

    def _slices(self, changes: Iterable[Change]) -> Iterator[tuple[int, int, int, Frame]]:
        """Start, depth, end and frame. Times are whole microseconds, so that rounding cannot break the nesting."""
        running: list[tuple[int, Frame]] = []
        for time, frames in chain(changes, [(self._until_ns, ())]):
            now = min(max(time, self._since_ns + 999), self._until_ns) // 1000 * 1000
            same = 0
            while same < min(len(running), len(frames)) and running[same][1] == frames[same]:
                same += 1
            while len(running) > same:
                start, frame = running.pop()
                if now > start:
                    yield start, len(running), now, frame
            running += ((now, frame) for frame in frames[same:])

    def _name_of(self, frame: Frame) -> str:
        if frame not in self._names:
            file, line, function = frame
            folder = next((each for each in self._folders if file.startswith(each)), "")
            name = f"{file.removeprefix(folder)}({line}): {function}"
            self._names[frame] = name.encode(errors="replace").decode()  # a file's name need not be UTF-8
        return self._names[frame]


def _import_folders() -> list[str]:
    """What torch's profiler strips from the names of files, the longest first."""
    folders = [*sys.path, *getattr(site, "getsitepackages", list)(), site.USER_BASE, site.USER_SITE]
    if torch_file := getattr(sys.modules.get("torch"), "__file__", None):
        folders.append(os.path.dirname(os.path.dirname(torch_file)))
    return sorted({os.path.abspath(each) + os.sep for each in folders if isinstance(each, str)}, reverse=True)
