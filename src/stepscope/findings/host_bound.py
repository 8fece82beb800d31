"""Long host work that is not a loader."""

import numpy as np

from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.knowledge.python_frames import BUILT_IN_PREFIX, called_name
from stepscope.knowledge.pytorch_names import is_anonymous_frame
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Kind
from stepscope.model.message import joined, say
from stepscope.replay.graph import Change


def propose(case: Case) -> Candidate | None:
    trace, time = case.trace, case.host.long_work
    # With no operators at all, as in a server's front end, there is no other work to compare it with.
    if not case.matters(amount := case.per_step(time)) or not np.isin(trace.events.kind, (Kind.OP, Kind.RUNTIME)).any():
        return None
    holders = case.host.frames_holding(time)
    names = [name for row in holders if not is_anonymous_frame(name := trace.names[trace.events.name[row]])]
    if trace.devices:
        spent = say("The host spends {portion} in long stretches launching nothing", portion=case.portion(amount))
    else:
        spent = say("The host spends {portion} in long stretches outside operators", portion=case.portion(amount))
    title = RULE.title
    if names:
        frames = joined(", under ", map(_shortened, names[:3]))
        evidence = say("{spent}, most of it in {frames}.", spent=spent, frames=frames)
        title = say("{title}: {name}", title=title, name=called_name(names[0]) or names[0])
    elif not holders and (option := trace.capture.options.get("stacks")):
        evidence = say("{spent}. To see where, {option}.", spent=spent, option=option)
    else:
        evidence = say("{phrase}.", phrase=spent)
    return case.candidate(
        evidence,
        Change(host=((time, 0),)),
        amount,
        np.array(holders, int),
        where=next(iter(holders), None),
        title=title,
    )


def _shortened(name: str) -> str:
    """A frame without its folders, or a built-in without its address. The user's own labels stay whole."""
    if not (called := called_name(name)):
        return name
    return called if name.startswith(BUILT_IN_PREFIX) else name.rpartition("/")[2]


RULE = FindingRule(
    code="host-bound",
    title=say("Host work holds up the step"),
    advice=say(
        "Move this work out of the step: into the loader's workers, onto the device, or into a thread; or do it "
        "less often."
    ),
    propose=propose,
    preconditions=(preconditions.why_no_host_calls,),
    straggler_reason="host-work",
)
