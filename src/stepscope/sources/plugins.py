"""The formats, analyses and finding rules that other packages add through entry points."""

import glob
import os
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import NamedTuple, TypeVar

from stepscope.model.analysis import Analysis
from stepscope.model.display import printable
from stepscope.model.finding import FindingRule
from stepscope.model.format import Format

GROUP = "stepscope.plugins"
_WARNED: dict[str, object] = {}
_Spec = TypeVar("_Spec", Analysis, FindingRule, Format)


class Plugin(NamedTuple):
    name: str  # of the entry point, then its package and version
    specs: list[Analysis | FindingRule | Format]


@cache
def installed() -> list[Plugin]:
    """Each entry point names a spec, or a list of them. One that fails is left out, with a warning."""
    if not any_is_declared():
        return []
    from importlib.metadata import entry_points

    plugins = []
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        name = f"{entry.name} ({entry.dist.name} {entry.dist.version})" if entry.dist else entry.name
        try:
            value = entry.load()
            specs = list(value) if type(value) in (list, tuple) else [value]
            if not all(isinstance(spec, Analysis | FindingRule | Format) for spec in specs):
                raise TypeError(f"{entry.value} is not an Analysis, a FindingRule or a Format, nor a list of them")
            for spec in specs:
                if not isinstance(spec, FindingRule):
                    spec.check()
            plugins.append(Plugin(name, specs))
        except (Exception, SystemExit) as error:
            warn(f"the plug-in {name} was not loaded: {describe(error)}")
    return plugins


def added(kind: type[_Spec], key: Callable[[_Spec], str], taken: Collection[str]) -> dict[str, _Spec]:
    """The plug-ins' specs of one kind, by name. None replaces one of ours, or an earlier plug-in's."""
    found: dict[str, _Spec] = {}
    for plugin in installed():
        for spec in (spec for spec in plugin.specs if isinstance(spec, kind)):
            if key(spec) in taken or key(spec) in found:
                warn(f"the plug-in {plugin.name} adds {key(spec)!r}, which is taken; that part was left out")
            else:
                found[key(spec)] = spec
    return found


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def warn(message: str) -> None:
    """Once, and not again from each worker process."""
    import logging
    import multiprocessing

    # `setdefault` is atomic, and several threads can meet the same fault.
    if _WARNED.setdefault(message, first := object()) is first and multiprocessing.parent_process() is None:
        logging.getLogger("stepscope").warning("stepscope: warning: %s", printable(message))


def any_is_declared() -> bool:
    """Importing `importlib.metadata` would add a tenth to every command."""
    for folder in sys.path:
        for path in glob.glob(os.path.join(glob.escape(folder), "*-info", "entry_points.txt")):
            with suppress(OSError), open(path, "rb") as file:
                if GROUP.encode() in file.read():
                    return True
    return False
