"""What our recorder noted of torch.compile: its functions, their failed guards, and its graph breaks."""

import re
from dataclasses import dataclass
from typing import Any

from stepscope.knowledge.python_frames import Frame
from stepscope.knowledge.recorded import recorded_fields
from stepscope.model.trace import Trace

_LONGEST_TEXT = 300


@dataclass(frozen=True)
class CompiledFunction:
    frame: Frame
    qualified_name: str | None
    failed_guard: str | None  # the last


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    stack: list[Frame]  # outermost first


def compiled_function(trace: Trace, number: int) -> CompiledFunction | None:
    """By the number of its frame, as its regions give it."""
    for each in _objects(trace, "compiled_functions"):
        if each.get("frame") == number and (frame := _frame([each.get(key) for key in ("file", "line", "name")])):
            return CompiledFunction(frame, _text(each.get("qualified_name")), _text(each.get("failed_guard")))
    return None


def has_failed_guards(trace: Trace) -> bool:
    return any(_text(each.get("failed_guard")) for each in _objects(trace, "compiled_functions"))


def graph_break_at(trace: Trace, place: Frame) -> GraphBreak | None:
    """The break that happened on that line, or in what it calls."""
    for each in reversed(_objects(trace, "graph_breaks")):
        listed, reason = each.get("stack"), _text(each.get("reason"))
        stack = [frame for frame in map(_frame, listed if isinstance(listed, list) else ()) if frame]
        # The profiler shortens the names of files.
        if reason and any(
            frame.line == place.line and f"/{frame.file}".endswith(f"/{place.file.lstrip('/')}") for frame in stack
        ):
            return GraphBreak(reason, stack)
    return None


def _objects(trace: Trace, key: str) -> list[dict[str, Any]]:
    listed = recorded_fields(trace).get(key)
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _frame(value: Any) -> Frame | None:
    match value:
        case [str(file), int(line), str(function)] if 0 < line < 10**9 and len(file) + len(function) <= 2000:
            return Frame(file.replace("\\", "/"), line, function)
    return None


def _text(value: Any) -> str | None:
    return re.sub(r"\s+", " ", value[:_LONGEST_TEXT]).strip() or None if isinstance(value, str) else None
