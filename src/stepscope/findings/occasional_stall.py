"""A few steps that are far slower than the rest. All steps are searched, and the cost is measured, not replayed."""

from dataclasses import replace
from functools import partial

import numpy as np

from stepscope.derive.side_work import side_work_of
from stepscope.derive.startup import startup_of
from stepscope.derive.threads import driving_tracks
from stepscope.derive.timed_steps import timed_steps
from stepscope.derive.waits.account import waits_of
from stepscope.findings import preconditions
from stepscope.findings.advice import advice_for
from stepscope.findings.candidate import LEAST_SAVING, Candidate, Case, are_slow
from stepscope.findings.holders import Holders
from stepscope.findings.host_work import idle_server, trains
from stepscope.findings.side_work import advice_on
from stepscope.knowledge.host_activity import is_logging
from stepscope.model.arrays import Ids, is_any
from stepscope.model.finding import FindingRule
from stepscope.model.intervals import Intervals, partition
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import joined, say, sentences
from stepscope.model.trace import Trace
from stepscope.model.units import duration, percent
from stepscope.replay.predictions import Estimate

_LEAST_STEPS = 2
_SHORTEST_NS = 20_000_000  # a busy machine stops a thread for up to about this long
_SHORTEST_HOLDER_NS = 100_000
_FAR_SLOWER = 5  # times the usual step, for a stall in the step's own work
_SEEN_FROM = 0.2  # of the lost time, for a cause to be named
# Causes that have a finding of their own, if the replayed steps hold them.
_ROLES = {
    "garbage-collection": Role.GARBAGE_COLLECTION,
    "recompilation": Role.COMPILATION,
    "allocator-churn": Role.ALLOCATION,
    "input-pipeline": Role.DATA_LOADING,
}
_DOING = {
    "checkpoint": say("saving a checkpoint"),
    "evaluation": say("evaluating"),
    "garbage-collection": say("in garbage collection"),
    "recompilation": say("compiling"),
    "allocator-churn": say("allocating or freeing memory"),
    "input-pipeline": say("waiting for the loader"),
    "peers": say("waiting for other ranks"),
    "device": say("waiting for the device"),
    "host": say("in host code"),
    "operators": say("in operators"),
}
_ADVICE = {
    "input-pipeline": say(
        "If an epoch or a shard begins there, keep the loader's workers alive (persistent_workers=True), and fetch "
        "the next shard ahead of time."
    ),
    "peers": say("Another rank stalled. Give the traces of all ranks together to see which, and in what."),
    "device": say("Compare `kernels --steps N` for a slow step and a usual one: is it more work, or throttling?"),
    "operators": say("Compare `ops --steps N` for a slow step and a usual one: is it more work, or a busy host?"),
}


def propose(case: Case) -> Candidate | None:
    trace, typical = case.trace, case.typical
    length = (trace.steps.end - trace.steps.start)[typical]
    # A step that is slow only for lack of a core has no stall.
    is_slow = are_slow(length) & are_slow(length - np.nan_to_num(timed_steps(trace).profiled.queued[typical]))
    usual = float(np.median(length[~is_slow]))
    slow, lost = typical[is_slow], float((length[is_slow] - usual).sum())
    if lost <= LEAST_SAVING * length.sum() or lost < _SHORTEST_NS * len(slow):
        return None
    start, end = np.minimum(trace.steps.start, trace.steps.host_start), trace.steps.end
    windows = Intervals.union_of(start[slow], end[slow])
    holders = _long_events(trace)
    layers = _layers(holders, windows, lost / len(slow))
    parts = partition(list(layers.values()), trace.steps.start[typical], end[typical])
    extra = {
        cause: float((part[is_slow] - np.median(part[~is_slow])).sum())
        for cause, part in zip(layers, parts, strict=False)
    }
    causes = [cause for cause in sorted(extra, key=extra.__getitem__, reverse=True) if extra[cause] > _SEEN_FROM * lost]
    if not causes or not _is_a_stall(case, causes[0], slow, length.max() / max(usual, 1)):
        return None
    causes = [cause for cause in causes[:2] if cause in _DOING]
    if sum(extra[cause] for cause in causes) < lost / 2:
        return None

    time = windows & layers[causes[0]]
    holding = holders.holding_most(time)
    blamed = holders.blamed(holding)
    culprit = _culprit(holders, blamed) if blamed else -1
    doing = (say("{time} {doing}", time=duration(extra[each] / len(slow)), doing=_DOING[each]) for each in causes)
    cost = lost / len(typical)
    evidence = sentences(
        _how_often(trace, slow, len(typical), float(length[is_slow].mean()), usual),
        say("The difference is {doing}.", doing=joined(" and ", doing)),
        say("Most of it is in {frames}.", frames=holders.described(blamed, culprit)) if blamed else "",
        say(
            "Averaged over these steps it costs {time} a step ({share}), and less if the whole run has it more rarely.",
            time=duration(cost),
            share=percent(lost / length.sum()),
        ),
    )
    title = say("{title}: {name}", title=RULE.title, name=holders.function(culprit)) if blamed else ""
    where, advice = (
        next(iter(holding), None),
        sentences(*dict.fromkeys(_advice(holders, each, blamed) for each in causes)),
    )
    found = case.candidate(evidence, None, 0, np.array(holding, int), where=where, title=title, advice=advice)
    # A run of this length could as well have held one stall fewer, or one more.
    saving = Estimate(*(round(min(cost * (1 + more / len(slow)), length.mean())) for more in (0, -1, 1)))
    is_victim = causes[0] in ("peers", "device")  # a rank that stalled by itself is quoted first
    return replace(found, amount_ns=cost / 10 if is_victim else cost, at_stake_ns=cost, measured_saving=saving)


def _long_events(trace: Trace) -> Holders:
    events = trace.events
    rows = events.timed(np.flatnonzero((events.duration >= _SHORTEST_HOLDER_NS) | (events.role == int(Role.MODULE))))
    return Holders(trace, rows[driving_tracks(trace)[events.track[rows]]])


def _layers(holders: Holders, windows: Intervals, lost_ns: float) -> dict[str, Intervals]:
    """When the host was in each cause. Where they overlap, the first counts."""
    trace, events, side_work = holders.trace, holders.trace.events, side_work_of(holders.trace)
    is_call = is_any(events.kind, int(Kind.OP), int(Kind.RUNTIME))
    calls = events.covered(np.flatnonzero(is_call & driving_tracks(trace)[events.track]))
    functions = holders.rows[holders.is_users & ~holders.is_loop & (events.duration[holders.rows] > lost_ns / 4)]
    return {
        "checkpoint": side_work.checkpoint,
        "evaluation": side_work.evaluation,
        "start-up": startup_of(trace)[0],
        "idle": idle_server(holders),
        **{code: events.covered(events.with_role(role)) for code, role in _ROLES.items()},
        "peers": waits_of(trace).for_peers,
        "device": waits_of(trace).for_device,
        "host": (windows - calls).at_least(_SHORTEST_NS) - events.covered(events.work) | events.covered(functions),
        "operators": calls,
    }


def _is_a_stall(case: Case, cause: str, slow: Ids, times_slower: float) -> bool:
    trace = case.trace
    if cause in _ROLES:
        is_replayed = np.isin(slow, case.rank.graph.steps).all()
        return not is_replayed or (cause == "input-pipeline" and len(slow) == 1)
    if cause in ("peers", "device", "operators"):
        # A prefill is slower than a decode, and a step that updates than one that accumulates.
        updates = np.unique(trace.events.step[trace.events.with_role(Role.OPTIMIZER)])
        return (
            times_slower >= _FAR_SLOWER
            and trains(trace)
            and not np.isin(np.intersect1d(updates, case.typical), slow).all()
        )
    # With nothing recorded in it, a server's pause is likelier a lack of requests.
    return cause in _DOING and (case.has_stacks or not case.rank.serves)


def _how_often(trace: Trace, slow: Ids, count: int, slow_ns: float, usual_ns: float) -> str:
    times = {"time": duration(slow_ns), "usual": duration(usual_ns), "count": count}
    numbers = trace.steps.number[slow]
    if len(slow) == 1:
        return say(
            "Once in {count:,} steps, step {step} takes {time}, against a usual {usual}.", step=numbers[0], **times
        )
    listed = joined(", ", [*map(str, numbers[:4]), "…" * (len(slow) > 4)])
    return say(
        "{slow:,} of {count:,} steps ({steps}) take {time} each, against a usual {usual}.",
        slow=len(slow),
        steps=listed,
        **times,
    )


def _culprit(holders: Holders, blamed: list[int]) -> int:
    """The outermost function that says it saves or evaluates, unless the user's own is inside that."""
    culprit, role = holders.culprit(blamed), holders.trace.events.role
    named = [row for row in blamed if role[row] in (Role.CHECKPOINT, Role.EVALUATION)]
    return named[-1] if named and not holders.is_beside_the_model(culprit) else culprit


def _advice(holders: Holders, cause: str, blamed: list[int]) -> str:
    from stepscope.findings.registry import rules

    trace = holders.trace
    if cause in ("checkpoint", "evaluation"):
        return advice_on(trace, cause)
    if cause in _ADVICE:
        return _ADVICE[cause]
    if cause in _ROLES:
        return advice_for(trace, cause, rules()[cause].advice)
    return advice_on(trace, "logging") if any(is_logging(holders.name(row)) for row in blamed) else RULE.advice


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
)
