"""A step that waits for its loader."""

from functools import partial

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.pauses import pause, unmarked
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Role
from stepscope.model.message import say


def propose(case: Case) -> Candidate | None:
    return pause(case, Role.DATA_LOADING, say("The loader is called"), names_inner_frame=True)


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
)
