"""Compilation after the first step."""

from dataclasses import replace
from functools import partial

import numpy as np

from stepscope.derive.nesting import outermost
from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.compiled_code import frame_of, function_of, regions_of, source_of
from stepscope.findings.pauses import pause
from stepscope.knowledge import dynamo_names
from stepscope.knowledge.name_search import NameSearch
from stepscope.knowledge.python_frames import is_installed
from stepscope.model.arrays import Ids
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say, sentences
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace


def propose(case: Case) -> Candidate | None:
    # To compile once, in the first step recorded, is what a healthy job does.
    if (case.trace.events.step[case.own(case.host.events_with(Role.COMPILATION))] == 0).all():
        return None
    candidate = pause(case, Role.COMPILATION, say("The compiler runs"))
    return candidate and _at_compiled_function(case, candidate)


def _at_compiled_function(case: Case, candidate: Candidate) -> Candidate:
    """Dynamo compiles before the function's frame begins, so the stack then holds only its caller."""
    trace, events = case.trace, case.trace.events
    if not len(regions := regions_of(trace)):
        return candidate
    compilations = case.own(outermost(events, case.host.events_with(Role.COMPILATION)))
    if (region := _costliest(trace, compilations, regions)) is None:
        return candidate
    frame, version = frame_of(trace, region), dynamo_names.version_of(trace.names[events.name[region]])
    function, more = function_of(trace, region), list[str]()
    if version and version[1]:
        count = version[1] + 1
        if frame:
            name = (dynamo_names.resumed(frame) or frame).function
            if function and function.qualified_name and not dynamo_names.resumed(frame):
                name = function.qualified_name
            more.append(say("{name} has been compiled {count} times.", name=name, count=count))
        else:
            more.append(say("Frame {frame} has been compiled {count} times.", frame=version[0], count=count))
        if function and function.failed_guard:
            more.append(say("The guard that failed last: {guard}.", guard=function.failed_guard.rstrip(".")))
        else:
            more.append(_changed_shape(trace, regions, version[0]))
    candidate = replace(candidate, evidence=sentences(candidate.evidence, *more))
    # A library's own forward says less than the line that called it.
    if not frame or (function and is_installed(frame.file) and candidate.source):
        return candidate
    return replace(candidate, source=source_of(frame, case.source_root), lacks_stacks=False)


def _costliest(trace: Trace, compilations: Ids, regions: Ids) -> int | None:
    """The last new region of the function that took longest to compile. A region runs right after it is compiled."""
    events = trace.events
    if not len(compilations):
        return None
    track = events.track[compilations[events.duration[compilations].argmax()]]
    compilations, regions = compilations[events.track[compilations] == track], regions[events.track[regions] == track]
    following = np.searchsorted(events.start[regions], events.end(compilations))
    compilations, following = compilations[following < len(regions)], following[following < len(regions)]
    # A backward graph is compiled when it first runs, and the region after that is one that ran before.
    firsts = np.unique(events.name[regions], return_index=True)[1]
    has_versions = dynamo_names.REGION not in trace.names.take(events.name[regions[firsts]])
    is_new = np.isin(following, firsts) | (not has_versions)
    is_new &= events.step[regions[following]] == events.step[compilations]
    if not is_new.any():
        return None
    made, time = regions[following[is_new]], events.known_duration(compilations[is_new])
    function = trace.names.classify(events.name[made], dynamo_names.frame_number, np.int64)
    group = np.unique(function, return_inverse=True)[1]
    return int(made[group == np.bincount(group, time).argmax()][-1])


def _changed_shape(trace: Trace, regions: Ids, frame: int) -> str:
    """An input whose shape differs between the function's last two versions, if shapes were recorded."""
    events = trace.events
    regions = regions[trace.names.classify(events.name[regions], dynamo_names.frame_number, np.int64) == frame]
    regions = regions[np.sort(np.unique(events.name[regions], return_index=True)[1])[-2:]]
    graphs = NameSearch(trace).rows(f"\n{dynamo_names.FORWARD_GRAPH}\n")
    graphs = np.concatenate([graphs[events.parent[graphs] == region][:1] for region in regions.tolist()])
    shapes = trace.arguments.described(trace.cells(graphs, "shapes"), lambda value: value)
    if len(shapes) == 2 and all(isinstance(each, list) for each in shapes) and len(shapes[0]) == len(shapes[1]):
        for before, after in zip(*shapes, strict=True):
            if before != after:
                return say(
                    "An input's shape went from {before} to {after}.", before=str(before)[:80], after=str(after)[:80]
                )
    return ""


def _unrecorded(subject: Subject) -> str | None:
    trace = subject.trace
    if preconditions.marks(trace, Role.COMPILATION) or (
        trace.capture.annotates_compilation and preconditions.has(trace, Kind.OP)
    ):
        return None
    return say("This trace does not record compilation.")


RULE = FindingRule(
    code="recompilation",
    title=say("Compilation goes on after warm-up"),
    advice=say(
        "Find the failing guard with TORCH_LOGS=recompiles. Pad inputs to a few shapes or mark them dynamic, and "
        "pass changing numbers as tensors."
    ),
    propose=propose,
    preconditions=(
        _unrecorded,
        partial(preconditions.why_too_few_steps, "recompilation", 2),
        preconditions.why_no_host_calls,
    ),
    is_sporadic=True,
    straggler_reason="compilation",
)
