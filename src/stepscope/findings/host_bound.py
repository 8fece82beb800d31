"""Host work in every step that is neither the model nor a loader."""

import numpy as np

from stepscope.derive.idle_server import trains
from stepscope.findings import preconditions
from stepscope.findings.advice import advice_for
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.side_work import advice_on
from stepscope.knowledge.host_activity import is_logging
from stepscope.knowledge.python_frames import is_blocking_frame, is_sleep
from stepscope.model.finding import FindingRule
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say, sentences
from stepscope.replay.graph import Change

_TOPICS = {Role.CHECKPOINT: "checkpoint", Role.EVALUATION: "evaluation", Role.OPTIMIZER: "optimizer"}
_MANY_OPERATORS = 200  # a step
_LONGEST_SCHEDULING_NS = 20_000_000
_TINY_NS = 50_000


def propose(case: Case) -> Candidate | None:
    trace, holders, time = case.trace, case.holders, case.host_work.blamed
    # With no operators at all, as in a server's front end, there is no other work to compare it with.
    if not case.matters(amount := case.per_step(time)) or not np.isin(trace.events.kind, (Kind.OP, Kind.RUNTIME)).any():
        return None
    holding = holders.holding_most(time)
    if trace.devices:
        spent = say("The host spends {portion} in long stretches launching nothing", portion=case.portion(amount))
    else:
        spent = say("The host spends {portion} on work beside the model", portion=case.portion(amount))
    title, evidence = RULE.title, say("{phrase}.", phrase=spent)
    blamed, sampled = holders.blamed(holding), case.sampled_in(time)
    names = [holders.name(row) for row in blamed]
    is_users = any(holders.is_users[np.searchsorted(holders.rows, blamed)])
    if sampled and not is_users and (sampled.is_users or not blamed):
        evidence = say("{spent}, most of it in {frames}.", spent=spent, frames=sampled.described)
        title = say("{title}: {name}", title=title, name=sampled.frame.function)
        names, is_users = sampled.names, sampled.is_users
    elif blamed:
        culprit = holders.culprit(blamed)
        evidence = say("{spent}, most of it in {frames}.", spent=spent, frames=holders.described(blamed, culprit))
        title = say("{title}: {name}", title=title, name=holders.function(culprit))
    where, advice = next(iter(holding), None), _advice(case, time, names, is_users)
    change = Change(host=((time, 0),))
    return case.candidate(
        evidence, change, amount, np.array(holding, int), where=where, title=title, advice=advice, sampled=sampled
    )


def _advice(case: Case, time: Intervals, names: list[str], is_users: bool) -> str:
    """Empty if the rule's own fits."""
    trace, events = case.trace, case.trace.events
    for role, topic in _TOPICS.items():
        # The optimizer may be running the user's closure.
        is_inside = (time & events.covered(case.host.events_with(role))).length > time.length / 2
        if is_inside and not (role == Role.OPTIMIZER and is_users):
            return advice_on(trace, topic)
    operators = case.own(case.host.rows[events.kind[case.host.rows] == int(Kind.OP)])
    count = np.count_nonzero(time.contains(events.start[operators]))
    if count > max(_MANY_OPERATORS * len(case.steps), time.length / _TINY_NS):
        return say("It calls many tiny operators. Work on whole tensors in place of a loop, or do it less often.")
    if any(map(is_logging, names)):
        return advice_on(trace, "logging")
    if names and (is_sleep(names[0]) or is_blocking_frame(names[0])):
        return say("The thread sleeps or waits here. Remove the wait, or speed up what it waits for.")
    if case.rank.serves and (names or time.length < _LONGEST_SCHEDULING_NS * len(case.steps)):
        return advice_on(trace, "scheduling")
    if not names and not case.has_stacks:
        unknown = say("Nothing was recorded in that time, so first find what runs then.")
        may_be_idle = not trains(trace) and not len(case.rank.graph.collectives)
        return sentences(unknown, say("A wait for requests needs no fix.") if may_be_idle else "")
    ahead = say("Vectorise or cache this work, or do it for the next input in a thread while the model runs.")
    return "" if trains(trace) else advice_for(trace, RULE.code, ahead)


RULE = FindingRule(
    code="host-bound",
    title=say("Host work holds up the step"),
    advice=say(
        "Vectorise or cache this work, or do it only every few steps. If it prepares inputs, move it into the "
        "dataset, for the loader's workers to do."
    ),
    propose=propose,
    preconditions=(preconditions.why_no_host_calls,),
    straggler_reason="host-work",
)
