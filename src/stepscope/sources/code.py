"""Reads the user's Python files. A trace names the paths, so nothing outside one folder is ever opened."""

import ast
import os
import threading
import warnings
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import decode_source
from itertools import islice

_MOST_BYTES = 1 << 20
_MOST_ENTRIES = 5_000  # the root may be a home folder, or hold a data set
_MOST_PER_FOLDER = 500
_MOST_CANDIDATES = 20
_NOT_SEARCHED = ("site-packages", "dist-packages", "node_modules", "__pycache__", "build")
# Some Pythons' `ast.parse` fails if two threads are in it, and the filters of warnings are shared too.
_PARSING = threading.Lock()


@dataclass(frozen=True)
class PythonFile:
    path: str  # relative to the root
    lines: list[str]
    tree: ast.Module | None  # None if the file cannot be read as Python


class SourceRoot:
    def __init__(self, folder: str | None) -> None:
        try:
            self._root: str | None = os.path.realpath(folder or ".")
        except (OSError, ValueError):
            self._root = None

    def read(self, path: str) -> PythonFile | None:
        """The file at this path, if it is a regular `.py` file under the root."""
        if self._root is None or path.startswith(("//", "\\\\")):  # Windows would contact the host that these name
            return None
        with suppress(OSError, ValueError):
            real = os.path.realpath(os.path.join(self._root, path))
            if real.endswith(".py") and os.path.commonpath([self._root, real]) == self._root and os.path.isfile(real):
                relative = os.path.relpath(real, self._root).replace(os.sep, "/")
                return _parsed(real, relative) or PythonFile(relative, [], None)
        return None

    def candidates_for(self, path: str) -> list[PythonFile]:
        """Files that `path` could mean: it may have lost its first folders, or have those of another machine."""
        parts = path.split("/")
        shorter = ["/".join(parts[first:]) for first in range(max(1, len(parts) - _MOST_CANDIDATES), len(parts))]
        longer = [file for file in self._files if file.endswith("/" + path)][:_MOST_CANDIDATES]
        return list({code.path: code for each in shorter + longer if (code := self.read(each))}.values())

    @cached_property
    def _files(self) -> list[str]:
        """The Python files nearest the root. Links to folders are not followed."""
        files: list[str] = []
        folders, seen = deque([""]), 0
        while self._root and folders and seen < _MOST_ENTRIES:
            folder = folders.popleft()
            with suppress(OSError), os.scandir(os.path.join(self._root, folder)) as entries:
                for entry in islice(entries, _MOST_PER_FOLDER):
                    seen += 1
                    is_searched = not entry.name.startswith(".") and entry.name not in _NOT_SEARCHED
                    if entry.name.endswith(".py"):
                        files.append(folder + entry.name)
                    elif is_searched and entry.is_dir(follow_symlinks=False):
                        folders.append(f"{folder}{entry.name}/")
        return files


def _parsed(real: str, relative: str) -> PythonFile | None:
    if os.path.getsize(real) > _MOST_BYTES:
        return None
    try:
        with open(real, "rb") as file, _PARSING, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user's invalid escapes are not ours to report
            text = decode_source(file.read(_MOST_BYTES))
            return PythonFile(relative, text.split("\n"), ast.parse(text))
    except (OSError, SyntaxError, ValueError, LookupError, RecursionError, MemoryError):
        return None
