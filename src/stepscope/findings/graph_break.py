"""A function that torch.compile could not capture in one graph.

No saving is given: it depends on what the compiler would fuse, and on the code that replaces the break.
"""

from dataclasses import replace

import numpy as np

from stepscope.derive.nesting import nearest
from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.compiled_code import LONGEST_SWITCH_NS, frame_of, regions_of, source_of
from stepscope.knowledge import dynamo_names
from stepscope.knowledge.compilations import graph_break_at
from stepscope.knowledge.name_search import NameSearch
from stepscope.knowledge.python_frames import Frame, is_installed
from stepscope.model.arrays import Ids, is_any
from stepscope.model.finding import FindingRule
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind
from stepscope.model.message import joined, say, sentences
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace
from stepscope.model.units import duration

# Of the step. It is below the usual tenth, since the cost that shows leaves out what was not fused.
_LEAST_COST = 0.05
_MOST_LOOKED_UP = 20
_MOST_NAMED = 3
_FIX = say(
    "Replace an `if` on a tensor with torch.where or torch.cond, and move .item() and print out of the compiled "
    "function. fullgraph=True keeps breaks out."
)


def propose(case: Case) -> Candidate | None:
    trace, events = case.trace, case.trace.events
    if not len(regions := case.own(regions_of(trace))):
        return None
    # Functions compiled apart follow one another, and one that an operator calls is no break either.
    parent = events.parent[regions]
    around = np.where(parent >= 0, nearest(events, np.union1d(events.of_kind(Kind.OP), regions))[parent], -1)
    if not (is_extra := np.isin(around, regions)).any():
        return None
    start, end = trace.steps.start[case.steps], trace.steps.end[case.steps]
    costs = _switching(trace, regions).within(start, end) * is_extra.mean()
    # Other tenants and compilation only ever lengthen a step, so the quicker steps are the measure.
    is_quick = end - start <= np.median(end - start)
    if (cost := float(costs[is_quick].mean())) < _LEAST_COST * float((end - start)[is_quick].mean()):
        return None
    idle = say("Passing between the graphs costs about {time} a step, with the device idle.", time=duration(cost))
    evidence = sentences(
        say("Compiled code stops and starts again {times}.", times=case.times(regions[is_extra])),
        idle if len(events.work) else say("Passing between the graphs costs about {time} a step.", time=duration(cost)),
        say("Stack recording adds to that.") if case.has_stacks else "",
        say("What one graph would save is not known, since the compiler may then fuse more."),
    )
    # A region that follows a sibling only continues a caller, after a break in the function that it called.
    reasons = dict(_explained(trace, each) for each in _breaks(trace, regions[1:][around[1:] == regions[:-1]]))
    breaks = list(reasons)
    if reason := breaks and reasons[breaks[0]]:
        evidence = sentences(evidence, say("Dynamo's reason: {reason}.", reason=reason.rstrip(".")))
    if len(breaks) > 1:
        others = (f"{each.file.rpartition('/')[2]}:{each.line}" for each in breaks[1 : _MOST_NAMED + 1])
        evidence = sentences(evidence, say("It also breaks at {places}.", places=joined(", ", others)))
    candidate = replace(case.candidate(evidence, None, cost, regions[is_extra], where=-1), at_stake_ns=cost)
    candidate = replace(candidate, advice=_FIX) if reason else candidate
    return replace(candidate, source=source_of(breaks[0], case.source_root, is_break=True)) if breaks else candidate


def _explained(trace: Trace, frame: Frame) -> tuple[Frame, str | None]:
    """The user's innermost line in the break after which `frame` goes on, and its reason, if they were recorded."""
    if not (found := graph_break_at(trace, dynamo_names.resumed(frame) or frame)):
        return frame, None
    if own := [each for each in found.stack if not is_installed(each.file)]:
        frame = own[-1]._replace(function=(dynamo_names.resumed(own[-1]) or own[-1]).function)
    return frame, dynamo_names.plain_reason(found.reason)


def _switching(trace: Trace, regions: Ids) -> Intervals:
    """The time in compiled calls that leads into or out of a graph, while no operator or kernel runs."""
    events, names = trace.events, NameSearch(trace)
    wrappers = events.timed(names.rows(*("\n" + name for name in dynamo_names.WRAPPERS)))
    calls = np.union1d(regions, events.timed(names.rows(f"\n{dynamo_names.BACKWARD_GRAPH}\n")))
    is_working = is_any(events.kind, Kind.OP, Kind.RUNTIME) & (nearest(events, calls) >= 0)
    is_working[names.rows("Call CompiledFxGraph")] = True
    is_working[wrappers] = False
    # Old versions record nothing inside a graph.
    graphs = names.rows(f"\n{dynamo_names.FORWARD_GRAPH}")
    is_working[graphs[~np.isin(graphs, events.parent)]] = True
    gaps = events.covered(calls) - events.covered(np.flatnonzero(is_working))
    edges = np.sort(np.append(events.start[wrappers], events.end(wrappers)))
    has_edge = np.searchsorted(edges, gaps.end, "right") > np.searchsorted(edges, gaps.start)
    return gaps.where(has_edge & (gaps.end - gaps.start < LONGEST_SWITCH_NS)) - events.covered(events.work)


def _breaks(trace: Trace, regions: Ids) -> list[Frame]:
    """The frames that go on after a break, the commonest first."""
    _, firsts, counts = np.unique(trace.events.name[regions], return_index=True, return_counts=True)
    examples = regions[firsts[np.lexsort((firsts, -counts))[:_MOST_LOOKED_UP]]]
    frames = (frame_of(trace, region) for region in examples.tolist())
    return list(dict.fromkeys(frame for frame in frames if frame and dynamo_names.resumed(frame)))


def _unrecorded(subject: Subject) -> str | None:
    if subject.trace.capture.annotates_compilation:
        return preconditions.why_no_operators(subject)
    return None if len(regions_of(subject.trace)) else say("This trace does not record compilation.")


RULE = FindingRule(
    code="graph-break",
    title=say("A graph break splits the compiled code"),
    advice=sentences(say("TORCH_LOGS=graph_breaks gives each break's line and reason."), _FIX),
    propose=propose,
    preconditions=(_unrecorded,),
)
