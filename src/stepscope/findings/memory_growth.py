"""Memory that each step leaves behind."""

from functools import partial

import numpy as np

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.model.arrays import UNKNOWN
from stepscope.model.finding import FindingRule
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.model.units import size

_LEAST_BYTES = 32 << 10
_LEAST_STEPS = 2  # beside the first, whose frees of earlier blocks may not have been recorded


def propose(case: Case) -> Candidate | None:
    memory, steps = case.trace.memory, case.trace.steps
    whole = np.flatnonzero(steps.partial == 0)[1:]
    known = (memory.start != UNKNOWN) & (memory.size != UNKNOWN) & (memory.is_reservation == 0)
    if len(whole) < _LEAST_STEPS or not steps.are_sure:
        return None
    for device in np.unique(memory.device[known])[::-1].tolist():
        rows = np.flatnonzero(known & (memory.device == device))
        rows = rows[np.argsort(memory.start[rows], kind="stable")]
        level = np.append([0], np.cumsum(memory.size[rows]))
        first, last = (np.searchsorted(memory.start[rows], edge[whole]) for edge in (steps.host_start, steps.host_end))
        growth = level[last] - level[first]
        # Gradients that accumulate, or a cache that fills, stop growing; a leak is there in every step.
        if growth.min() >= _LEAST_BYTES:
            own = rows[first[0] : last[0]]
            freed = memory.address[rows[first[0] :]][memory.size[rows[first[0] :]] < 0]
            kept = own[(memory.size[own] > 0) & (memory.owner[own] >= 0) & ~np.isin(memory.address[own], freed)]
            owners = memory.owner[kept[np.argsort(-memory.size[kept], kind="stable")]]
            where = say("the host") if device < 0 else say("device {device}", device=device)
            evidence = say(
                "Memory on {where} grows in each of {steps} steps, by {size} a step.",
                where=where,
                steps=len(whole),
                size=size(float(np.median(growth))),
            )
            return case.candidate(
                evidence, None, float(growth.sum()), owners, where=int(owners[0]) if len(owners) else -1
            )
    return None


def _why_steps_are_unsure(subject: Subject) -> str | None:
    if subject.trace.steps.are_sure:
        return None
    return subject.advised(say("The inferred steps may be parts of one pass, in which memory grows anyway"), "steps")


RULE = FindingRule(
    code="memory-growth",
    title=say("Memory grows with every step"),
    advice=say("Look for tensors kept across steps, such as losses appended without .detach() or .item()."),
    propose=propose,
    preconditions=(
        preconditions.why_no_allocations,
        partial(preconditions.why_too_few_steps, "memory-growth", _LEAST_STEPS + 1),
        _why_steps_are_unsure,
        preconditions.why_no_host_calls,
    ),
)
