"""Reading the traces that a command's flags name."""

import os
import re
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass
from glob import glob
from importlib import import_module
from typing import Any

from stepscope.cli.progress import ReadProgress
from stepscope.engine.executor import Executor
from stepscope.engine.selection import Choices, Selection
from stepscope.engine.trace_set import TraceSet
from stepscope.model.cores import start_thread
from stepscope.sources.cache import Cache

_LONG_READ_BYTES = 1 << 20


def roots_of(arguments: Iterable[str]) -> list[tuple[str | None, str]]:
    return [_root(argument) for argument in arguments]


def _root(argument: str) -> tuple[str | None, str]:
    """`NAME=PATH`, unless that is itself a path, as `lr=0.1/` and `lr=*` are."""
    named = re.fullmatch(r"([^/=]+)=(.+)", argument)
    if not named or os.path.lexists(argument) or glob(argument):
        return None, argument
    return named[1], named[2]


@dataclass(frozen=True)
class Reader:
    options: Namespace
    cache: Cache | None
    progress: ReadProgress
    executor: Executor | None

    @property
    def selection(self) -> Selection:
        choices: Any = {key: getattr(self.options, key, None) for key in Choices.__annotations__}
        return Selection.of(choices)

    def load(self, paths: Iterable[str] = (), *, precompute: Any = None, needs: Iterable[str] = ()) -> TraceSet:
        """Reads the traces. The modules in `needs` are imported meanwhile, since a long scan releases the GIL."""

        def start_progress(total_bytes: int) -> ReadProgress:
            if needs and total_bytes > _LONG_READ_BYTES:
                start_thread(lambda: [import_module(name) for name in needs], "stepscope-import")
            return self.progress.start(total_bytes)

        roots = roots_of(paths or self.options.paths)
        return TraceSet.load(
            roots, self.selection, self.cache, start_progress, precompute=precompute, executor=self.executor
        )
