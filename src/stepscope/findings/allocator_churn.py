"""Memory that is taken from the driver, or given back to it, again and again."""

import numpy as np

from stepscope.derive.nesting import outermost
from stepscope.derive.stacks import frames_around
from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.knowledge.host_activity import allocates_host_memory, empties_the_cache, is_free
from stepscope.model.arrays import Ids
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Role
from stepscope.model.message import say, sentences
from stepscope.replay.graph import Change


def propose(case: Case) -> Candidate | None:
    events, names, time = case.trace.events, case.trace.names, case.allocation
    if not case.matters(amount := case.per_step(time)):
        return None
    calls = case.own(outermost(events, case.host.events_with(Role.ALLOCATION)))
    frees = names.classify(events.name[calls], is_free, bool)
    # A pool that only grows, and in one step, is being filled.
    if len(np.unique(events.step[calls])) < 2 and min(frees.sum(), (~frees).sum()) < 1 + (len(case.steps) == 1):
        return None
    evidence = say(
        "In {steps:,} steps the driver is asked for memory {mallocs:,} times and given it back {frees:,} times, which "
        "takes {portion}.",
        steps=len(case.steps),
        mallocs=int((~frees).sum()),
        frees=int(frees.sum()),
        portion=case.portion(amount),
    )
    why, advice, shown = _cause(case, calls[~frees], calls[frees])
    change = Change(host=((time, 0),), without_waits=(np.isin(case.rank.graph.waits.rows.event, calls),))
    return case.candidate(
        sentences(evidence, why), change, amount, shown, advice=advice, sampled=case.sampled_in(events.covered(shown))
    )


def _cause(case: Case, mallocs: Ids, frees: Ids) -> tuple[str, str, Ids]:
    """A sentence on why, the advice if the rule's does not fit, and the calls whose line to show."""
    trace, events, calls = case.trace, case.trace.events, np.append(mallocs, frees)
    longest = calls[events.duration[calls].argmax()]
    if allocates_host_memory(trace.names[events.name[longest]]):
        reuse = say("Allocate pinned buffers once, at the largest size, and reuse them.")
        return say("The longest are for pinned host memory."), reuse, calls
    if not len(frees):
        return say("The pool keeps growing, as when every step has new sizes."), "", mallocs
    operators = events.operator[frees]
    if retries := len(np.intersect1d(operators[operators >= 0], events.operator[mallocs])):
        why = say("{count:,} times an operator frees memory to allocate again, as when it runs out.", count=retries)
        return why, "", calls
    frames = frames_around(trace, int(frees[events.duration[frees].argmax()]))
    if any(map(empties_the_cache, frames)):
        return say("The program empties the cache."), say("Remove empty_cache() from the step."), frees
    if trace.capture.framework == "pytorch" and (operators < 0).all() and (events.operator[mallocs] >= 0).any():
        return (
            say("The frees are outside any operator."),
            say("Look for empty_cache(), and remove it from the step."),
            frees,
        )
    return "", "", calls


RULE = FindingRule(
    code="allocator-churn",
    title=say("Memory is allocated and freed again and again"),
    advice=say("Keep buffers across steps, pad inputs to a few sizes, or lower the peak with a smaller batch."),
    propose=propose,
    preconditions=(preconditions.why_no_device_work, preconditions.why_no_host_calls),
    is_sporadic=True,
)
