"""Python's garbage collector, which stops every thread."""

from dataclasses import replace
from functools import partial

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.pauses import pause, unmarked
from stepscope.knowledge.python_frames import BUILT_IN_PREFIX
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Role
from stepscope.model.message import say


def propose(case: Case) -> Candidate | None:
    found, events = pause(case, Role.GARBAGE_COLLECTION, say("Python's collector runs")), case.trace.events
    calls = case.host.events_with(Role.GARBAGE_COLLECTION)
    calls = calls[case.trace.names.classify(events.name[calls], lambda name: name.startswith(BUILT_IN_PREFIX), bool)]
    if found and case.per_step(events.covered(calls)) > found.amount_ns / 2:
        return replace(found, advice=say("Remove gc.collect() from the step, or call it every few hundred steps."))
    return found


RULE = FindingRule(
    code="garbage-collection",
    title=say("Garbage collection stops the host"),
    advice=say(
        "Call gc.freeze() after set-up, or gc.disable() and collect every few hundred steps, on all ranks at once."
    ),
    propose=propose,
    preconditions=(partial(unmarked, Role.GARBAGE_COLLECTION), preconditions.why_no_host_calls),
    is_sporadic=True,
    straggler_reason="garbage-collection",
)
