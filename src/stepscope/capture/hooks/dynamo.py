"""What torch.compile has compiled, why it compiled it again, and where it broke its graphs.

Dynamo keeps all three from the start of the process, so they are read when a trace is saved, and nothing is hooked.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from stepscope.capture.collectors import Collector
from stepscope.capture.hooks.patching import imported

_UTILS = "torch._dynamo.utils"
_MOST_LISTED = 500
_MOST_FRAMES = 16
_LONGEST_TEXT = 300
_CHANGED = (AttributeError, LookupError, TypeError, ValueError, RuntimeError)  # these private names, in another release


class Compilations(Collector):
    def fields(self) -> dict[str, Any]:
        functions: dict[int, dict[str, Any]] = {}
        # The metrics cover only the last compilations, and the cache only what has not been dropped from it.
        for source in (_from_metrics, _from_cache):
            with suppress(*_CHANGED):
                for function in source():
                    functions.setdefault(function["frame"], {}).update(function)
        breaks: dict[str, dict[str, Any]] = {}
        with suppress(*_CHANGED):
            for each in _graph_breaks():
                breaks[str(each["stack"])] = each
        found = {"compiled_functions": [*functions.values()], "graph_breaks": [*breaks.values()]}
        return {key: listed[-_MOST_LISTED:] for key, listed in found.items() if listed}


def _from_metrics() -> Iterator[dict[str, Any]]:
    for each in imported(_UTILS, "get_compilation_metrics")():
        if each.co_name and (number := re.match(r"(\d+)/", str(each.compile_id))):
            yield _function(int(number[1]), each.co_filename, each.co_firstlineno, each.co_name)
            if reason := getattr(each, "recompile_reason", None):
                yield {"frame": int(number[1]), "failed_guard": _guard(reason)}


def _from_cache() -> Iterator[dict[str, Any]]:
    failures = imported(_UTILS, "guard_failures") or {}
    entries_of = imported("torch._dynamo.eval_frame", "_debug_get_cache_entry_list")
    for reference in list(imported("torch._dynamo.convert_frame", "input_codes").seen):
        for entry in entries_of(code) if (code := reference()) else ():
            function = _function(entry.compile_id.frame_id, code.co_filename, code.co_firstlineno, code.co_name)
            function["qualified_name"] = code.co_qualname
            # Each earlier version fails for a reason of its own. That of the newest says what has just changed.
            if reasons := failures.get(code):
                function["failed_guard"] = _guard(max(reversed(reasons), key=_version))
            yield function


def _function(frame: int, file: str, line: int, name: str) -> dict[str, Any]:
    return {"frame": frame, "file": file, "line": line, "name": name}


def _version(reason: object) -> int:
    match = re.match(r"\d+/(\d+)", str(reason))
    return int(match[1]) if match else -1


def _guard(reason: object) -> str:
    return re.sub(r"^[\d/_]+: |\s+# .*", "", _first_line(reason))[:_LONGEST_TEXT]


def _graph_breaks() -> Iterator[dict[str, Any]]:
    for each in list(imported(_UTILS, "graph_break_reasons")):
        stack = [[frame.filename, frame.lineno, frame.name] for frame in each.user_stack or ()]
        if stack and not str(each.reason).startswith("DDPOptimizer"):
            yield {"reason": _first_line(each.reason)[:_LONGEST_TEXT], "stack": stack[-_MOST_FRAMES:]}


def _first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0]
