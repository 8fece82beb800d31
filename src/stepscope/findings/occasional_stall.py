"""A few steps that are far slower than the rest. All steps are searched, and the cost is measured, not replayed."""

from dataclasses import replace
from functools import partial

import numpy as np

from stepscope.derive.timed_steps import unprofiled_steps
from stepscope.findings import preconditions
from stepscope.findings.advice import advice_for
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.holders import Holders
from stepscope.findings.sampled import SampledLine, line_that_holds
from stepscope.findings.side_work import advice_on
from stepscope.findings.slow_steps import ROLES, SlowSteps, slow_steps
from stepscope.findings.thresholds import LEAST_SAVING
from stepscope.knowledge.host_activity import is_logging
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Role
from stepscope.model.message import joined, say, sentences
from stepscope.model.units import duration, percent
from stepscope.replay.predictions import Estimate

_LEAST_STEPS = 2
_MOST_CAUSES, _LEAST_SHARE = 3, 0.1  # of the lost time
_UNNAMED = ("function", "host")
_DOING = {
    "checkpoint": say("saving a checkpoint"),
    "evaluation": say("evaluating"),
    "garbage-collection": say("in garbage collection"),
    "recompilation": say("compiling"),
    "allocator-churn": say("allocating or freeing memory"),
    "input-pipeline": say("waiting for the loader"),
    "function": say("in host code"),
    "host": say("in host code"),
    "peers": say("waiting for other ranks"),
    "device": say("in kernels"),
    "operators": say("in operators"),
}
# The step's own work was slow. What the host did meanwhile is beside the point.
_OWN_WORK = {
    "peers": say("Another rank stalled. Give the traces of all ranks together to see which, and in what."),
    "device": say("Compare `kernels --steps N` for a slow step and a usual one: is it more work, or throttling?"),
    "operators": say("Compare `ops --steps N` for a slow step and a usual one: is it more work, or a busy host?"),
}


def propose(case: Case) -> Candidate | None:
    if not (slow := slow_steps(case.trace, case.typical, LEAST_SAVING)):
        return None
    holders, totals = slow.holders, {cause: float(each.sum()) for cause, each in slow.lost.items()}
    lost, whole = sum(totals.values()), int((case.trace.steps.end - case.trace.steps.start)[case.typical].sum())
    causes = sorted(totals, key=totals.__getitem__, reverse=True)[:_MOST_CAUSES]
    causes = [cause for cause in causes if cause == causes[0] or totals[cause] > _LEAST_SHARE * lost]
    holding = {cause: [] if cause in _OWN_WORK else holders.holding_most(slow.time[cause]) for cause in causes}
    # Where the cause has a name of its own, an operator's adds nothing to it.
    blamed = {cause: holders.blamed(rows) * (case.has_stacks or cause in _UNNAMED) for cause, rows in holding.items()}
    sampled = {
        cause: line_that_holds(case.trace, slow.time[cause])
        for cause in causes
        if cause not in _OWN_WORK and not case.has_stacks
    }
    # A library's inner function says less than "a checkpoint" does.
    shown = {cause: line for cause, line in sampled.items() if line and (line.is_users or cause in _UNNAMED)}
    main, (cost, stalls, averaged) = causes[0], _cost(case, slow, lost, whole)
    evidence = sentences(
        _how_often(case, slow),
        *(_described(slow, cause, blamed[cause], shown.get(cause)) for cause in causes),
        averaged,
    )
    title = RULE.title
    if line := shown.get(main):
        title = say("{title}: {name}", title=title, name=line.frame.function)
    elif blamed[main]:
        title = say("{title}: {name}", title=title, name=holders.function(_culprit(holders, blamed[main])))
    elif main not in (*_UNNAMED, *_OWN_WORK):
        title = say("{title}: {name}", title=title, name=_DOING[main])
    if (case.trace.capture.world_size or 1) > 1 and main != "peers":
        title = say("{title}, on {rank}", title=title, rank=case.rank.identity.label)
    advice = sentences(*dict.fromkeys(_advice(holders, cause, blamed[cause]) for cause in causes))
    rows, where = np.array(holding[main], int), -1 if main in _OWN_WORK else next(iter(holding[main]), None)
    # A run of this length could as well have held one stall fewer, or one more.
    most = max(whole / len(case.typical), cost)
    saving = (min(cost * (1 + more / stalls), most) for more in (0, -1, 1))
    return replace(
        case.candidate(evidence, None, cost, rows, where=where, title=title, advice=advice, sampled=sampled.get(main)),
        amount_ns=0 if main == "peers" else cost,  # a rank that stalled by itself is quoted first
        at_stake_ns=cost,
        measured_saving=Estimate(*map(round, saving)),
        unless=main if main in ROLES else None,
    )


def _cost(case: Case, slow: SlowSteps, lost: float, whole: int) -> tuple[float, int, str]:
    """The time lost in the mean step, the number of stalls behind that figure, and a sentence on it."""
    count, stalls = len(case.typical), len(slow.steps)
    if not (timed := unprofiled_steps(case.trace, count)):
        text = say(
            "Averaged over these steps it costs {time} a step ({share}), and less if the whole run has it more rarely.",
            time=duration(lost / count),
            share=percent(lost / whole),
        )
        return lost / count, stalls, text
    length = timed.length - np.nan_to_num(timed.queued) * (not case.trace.devices)
    excess = length - min(float(np.median(length)), slow.usual_ns)
    # Their causes are unknown, so none counts for more than the longest that was seen.
    alike = np.minimum(excess[excess > lost / stalls / 2], slow.lengths.max() - slow.usual_ns)
    lost, count = lost + float(alike.sum()), count + len(timed)
    text = say(
        "Of {timed:,} unprofiled steps, {alike:,} stall too. Averaged over all, it costs {time} a step ({share}).",
        timed=len(timed),
        alike=len(alike),
        time=duration(lost / count),
        share=percent(lost / (whole + float(timed.length.sum()))),
    )
    return lost / count, stalls + len(alike), text


def _how_often(case: Case, slow: SlowSteps) -> str:
    figures = {
        "time": duration(float(slow.lengths.mean())),
        "usual": duration(slow.usual_ns),
        "count": len(case.typical),
    }
    numbers = case.trace.steps.number[slow.steps]
    if len(numbers) == 1:
        return say(
            "Once in {count:,} steps, step {step} takes {time}, against a usual {usual}.", step=numbers[0], **figures
        )
    return say(
        "{slow:,} of {count:,} steps ({steps}) take {time} on average, against a usual {usual}.",
        slow=len(numbers),
        steps=joined(", ", [*map(str, numbers[:4]), "…" * (len(numbers) > 4)]),
        **figures,
    )


def _described(slow: SlowSteps, cause: str, blamed: list[int], sampled: SampledLine | None) -> str:
    lost = slow.lost[cause][slow.lost[cause] > 0]
    spent = say("{time} is spent {doing}", time=duration(float(lost.mean())), doing=_DOING[cause])
    if len(lost) < len(slow.steps):
        spent = say("In {count:,} of them, {spent}", count=len(lost), spent=spent)
    if not blamed and not sampled:
        return say("{phrase}.", phrase=spent)
    frames = sampled.described if sampled else slow.holders.described(blamed, _culprit(slow.holders, blamed))
    return say("{spent}, most of it in {frames}.", spent=spent, frames=frames)


def _culprit(holders: Holders, blamed: list[int]) -> int:
    """The outermost function that says it saves or evaluates, unless the user's own is inside that."""
    culprit, role = holders.culprit(blamed), holders.trace.events.role
    named = [row for row in blamed if role[row] in (Role.CHECKPOINT, Role.EVALUATION)]
    return named[-1] if named and not holders.is_beside_the_model(culprit) else culprit


def _advice(holders: Holders, cause: str, blamed: list[int]) -> str:
    from stepscope.findings.registry import rules

    if cause in ("checkpoint", "evaluation"):
        return advice_on(holders.trace, cause)
    if cause in ROLES:
        advice = advice_for(holders.trace, cause, rules()[cause].advice)
        shard = say("If a new shard begins there, fetch it ahead of time.")
        return sentences(advice, shard if cause == "input-pipeline" else "")
    if any(is_logging(holders.name(row)) for row in blamed):
        return say("Hand this logging to another thread, or log less.")
    return _OWN_WORK.get(cause, RULE.advice)


RULE = FindingRule(
    code="occasional-stall",
    title=say("A few steps stall"),
    advice=say("Find what this code does or waits for in those steps only. Do it ahead of time, or in the background."),
    propose=propose,
    preconditions=(
        partial(preconditions.why_too_few_steps, "occasional-stall", _LEAST_STEPS),
        preconditions.why_no_host_calls,
    ),
    is_sporadic=True,
    is_last_resort=True,
)
