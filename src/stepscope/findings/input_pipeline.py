"""A step that waits for its loader."""

from dataclasses import replace
from functools import partial

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.pauses import pause, unmarked
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Role
from stepscope.model.message import say, sentences
from stepscope.model.units import duration


def propose(case: Case) -> Candidate | None:
    more = max(case.rank.calibration.more_loading_ns, 0)
    found = pause(case, Role.DATA_LOADING, say("The loader is called"), names_inner_frame=True, unseen_ns=more)
    if not found or not more:
        return found
    unseen = say("Unprofiled steps wait {time} longer, most likely there too.", time=duration(more))
    return replace(found, evidence=sentences(found.evidence, unseen), amount_ns=found.amount_ns + more)


RULE = FindingRule(
    code="input-pipeline",
    title=say("The step waits for its data"),
    advice=say(
        "Give the DataLoader more num_workers, with persistent_workers and pin_memory, or do the costly part of "
        "each sample once, ahead of time."
    ),
    propose=propose,
    preconditions=(partial(unmarked, Role.DATA_LOADING), preconditions.why_no_host_calls),
    is_sporadic=True,
    straggler_reason="data-loading",
    least_steps=2,  # one slow batch is a stall, or a busy machine
)
