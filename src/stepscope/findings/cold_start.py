"""A recording that began before the job had warmed up."""

import numpy as np

from stepscope.derive.startup import startup_of
from stepscope.findings import preconditions
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.thresholds import LEAST_SAVING
from stepscope.knowledge.python_frames import called_name
from stepscope.model.finding import FindingRule
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Role
from stepscope.model.message import say, sentences
from stepscope.model.units import counted, duration, percent

_ENOUGH_STEPS = 3
_SHORTEST_NS = 5_000_000  # the profiler's own start makes the first launch take a millisecond or two


def propose(case: Case) -> Candidate | None:
    """Start-up that was set aside needs no finding, unless it leaves too little to judge."""
    trace, steps, (time, rows) = case.trace, case.trace.steps, startup_of(case.trace)
    if time.length < _SHORTEST_NS:
        return None
    judged = Intervals.union_of(steps.start[case.typical], steps.end[case.typical])
    whole = (time | Intervals(steps.start[:1], steps.end[-1:])).length
    inside = (time & judged).length
    if inside <= LEAST_SAVING * judged.length and (len(case.typical) >= _ENOUGH_STEPS or time.length < whole / 4):
        return None
    evidence = say(
        "Work that a process does only once takes {time}, {share} of the recording.",
        time=duration(time.length),
        share=percent(time.length / whole),
    )
    rows = rows[np.argsort(-trace.events.duration[rows], kind="stable")]
    if trace.events.covered(rows).length < time.length / 2:
        most = say("Most of it is a library that loads its kernels.")
    else:
        most = say("The longest is {what}, at {time}.", what=_described(case, rows[0]), time=_length(case, rows[0]))
    left = say("That leaves {steps} to judge.", steps=counted(len(case.typical), "step")) if not inside else ""
    amount = time.length / len(case.typical)
    return Candidate(sentences(evidence, most, left), None, amount, rows[:20].tolist(), None, at_stake_ns=amount)


def _length(case: Case, row: int) -> str:
    return duration(int(case.trace.events.duration[row]))


def _described(case: Case, row: int) -> str:
    events, names = case.trace.events, case.trace.names
    if events.role[row] == Role.COMPILATION:
        return say("the first compilation")
    if events.role[row] == Role.LAUNCH:
        return say("the first launch of a kernel")
    name = names[events.name[row]]
    return say("an early call of {name}", name=called_name(name) or name)


RULE = FindingRule(
    code="cold-start",
    title=say("The recording holds start-up, not the steady state"),
    advice=say("Warm up and record again: run a few steps before the profiler starts, as `stepscope record` does."),
    propose=propose,
    preconditions=(preconditions.why_no_host_calls,),
    is_sporadic=True,
    hides_the_rest=True,
)
