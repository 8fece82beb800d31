"""The calls of compiled functions in a trace, and their place in the user's source."""

import numpy as np

from stepscope.knowledge import dynamo_names, python_frames
from stepscope.knowledge.compilations import CompiledFunction, compiled_function
from stepscope.knowledge.name_search import NameSearch
from stepscope.knowledge.python_frames import Frame
from stepscope.model.arrays import Ids
from stepscope.model.kinds import Kind
from stepscope.model.source_line import SourceLine
from stepscope.model.trace import Trace

LONGEST_SWITCH_NS = 2_000_000  # into or out of a graph; a longer stretch is work of its own


def regions_of(trace: Trace) -> Ids:
    """By thread, and then by start."""
    events = trace.events
    if dynamo_names.REGION.encode() not in trace.names.data.tobytes():
        return np.zeros(0, np.int64)
    rows = events.timed(NameSearch(trace).rows("\n" + dynamo_names.REGION))
    rows = rows[trace.track_device[events.track[rows]] < 0]
    return rows[np.lexsort((events.depth[rows], events.start[rows], events.track[rows]))]


def function_of(trace: Trace, region: int) -> CompiledFunction | None:
    number = dynamo_names.frame_number(trace.names[trace.events.name[region]])
    return compiled_function(trace, number) if number >= 0 else None


def frame_of(trace: Trace, region: int) -> Frame | None:
    """The function that a region runs, under Dynamo's name for it. None without stacks or our recorder's notes."""
    events = trace.events
    if function := function_of(trace, region):
        return function.frame
    frames = events.of_kind(Kind.PYTHON)
    offset = events.start[frames] - events.start[region]
    frames = frames[(events.track[frames] == events.track[region]) & (offset >= 0) & (offset < events.duration[region])]
    if not len(frames):
        return None
    return python_frames.parse(trace.names[events.name[frames[events.duration[frames].argmax()]]])


def source_of(frame: Frame, source_root: str | None, *, is_break: bool = False) -> SourceLine:
    """The line of a break, as also for the rest of a function after one; else the function's name."""
    from stepscope.findings import syntax
    from stepscope.sources.code import SourceRoot

    at_break = dynamo_names.resumed(frame) or (frame if is_break else None)
    frame, root = at_break or frame, SourceRoot(source_root)
    named = root.read(frame.file)
    files = [named] if named else [] if python_frames.has_library_name(frame.file) else root.candidates_for(frame.file)
    matches = [(code, scope) for code in files if code.tree and (scope := syntax.scope_of(code.tree, frame))]
    if len(matches) != 1:
        return SourceLine(*frame)
    [(code, scope)] = matches
    span = syntax.line_span(frame.line, code.lines) if at_break else syntax.name_span(scope, code.lines)
    if span is None:
        return SourceLine(code.path, frame.line, frame.function)
    line, column, end_column = span
    return SourceLine(code.path, line, frame.function, code.lines[line - 1].rstrip(), column, end_column)
