"""Tries every proposed fix in the replay, and keeps those that buy something."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stepscope.findings import (
    blocking,
    exposed_communication,
    host_bound,
    host_pauses,
    launch_bound,
    low_precision,
    memory_growth,
)
from stepscope.findings.candidate import LEAST_SAVING, Candidate, Case
from stepscope.knowledge.advice_texts import STRAGGLER_ADVICE
from stepscope.model.arrays import Array
from stepscope.model.finding import Finding
from stepscope.model.message import say, sentences
from stepscope.model.units import duration
from stepscope.replay.graph import Change
from stepscope.replay.predictions import Estimate, estimate, savings
from stepscope.replay.ranks import Fix, Rank, Ranks
from stepscope.replay.stragglers import Lateness, Straggler, find_stragglers, lateness

# Each has `propose(case)`, which yields candidates.
_MODULES = (host_pauses, host_bound, blocking, launch_bound, exposed_communication, low_precision, memory_growth)
_CODE_OF_REASON = {
    "data-loading": "input-pipeline",
    "garbage-collection": "garbage-collection",
    "compilation": "recompilation",
    "host-work": "host-bound",
}
CODES = (
    *("input-pipeline", "host-bound", "host-sync", "launch-bound", "blocking-copy", "exposed-communication"),
    *("straggler", "recompilation", "cpu-fallback", "garbage-collection", "low-precision", "memory-growth"),
)

_MOST_TITLES = 8

Proposals = dict[str, Candidate]


def proposals(case: Case) -> Proposals:
    """Nothing is proposed from figures that are known to be wrong."""
    if case.rank.lacking or not case.step_ns:
        return {}
    return {each.code: each for module in _MODULES for each in module.propose(case)}


def findings(ranks: Ranks, proposed: Sequence[Proposals]) -> list[Finding]:
    late = lateness(ranks)
    step = float(ranks.typical(ranks.job.as_recorded.steps).mean())
    stragglers = [
        each
        for each in find_stragglers(ranks, late)
        if each.cost.value > LEAST_SAVING * step and not ranks.ranks[each.index].lacking
    ]
    weighed = [
        (each.cost.value, _straggler(ranks, late, each, proposed[each.index])) for each in stragglers if each.leads
    ]
    # What slows only a straggler is that straggler's cause, and no second finding.
    weighed += _others(ranks, proposed, [each.fix for each in stragglers], step)
    found = [finding for _, finding in sorted(weighed, key=lambda pair: -pair[0])]
    if ranks.are_trusted:
        return found
    return [replace(each, saving_ns=None, saving_low_ns=None, saving_high_ns=None) for each in found]


def _others(
    ranks: Ranks, proposed: Sequence[Proposals], fixes: list[Fix], step: float
) -> Iterator[tuple[int, Finding]]:
    """Each with the time at stake, by which it is ranked even where no saving can be given."""
    before, fixed = ranks.typical(ranks.baseline(fixes)), {fix.index for fix in fixes}
    host_fixes: list[Change] = []
    for code in sorted({code for each in proposed for code in each}, key=lambda code: (code == "launch-bound", code)):
        trials = [_trial(ranks, proposed, code, having, fixes) for having in _alike(proposed, code, fixed)]
        having, changes, saved = max(trials, key=lambda trial: trial.saved[0].mean() if trial.saved else 0)
        candidate, saving, at_stake = proposed[having[0]][code], None, 0
        if change := candidate.change:
            if code == "launch-bound" and host_fixes:
                # Free launches would make up for any other delay on the host. They get only what is left without those.
                others, both = (savings(ranks, each, fixes) for each in (host_fixes, _added(host_fixes, changes)))
                saved = [np.minimum(alone, two - one) for alone, one, two in zip(saved, others, both, strict=True)]
            most = max(saved, key=np.mean)
            is_for_absent_peers = change.transfer != 1 and ranks.share_lacking_peers * step > most.mean() / 2
            judged = most if is_for_absent_peers else saved[0]
            if not _is_worth_saying(judged, before - judged, step, candidate.is_sporadic):
                continue
            at_stake = round(float(judged.mean()))
            if is_for_absent_peers:
                candidate = exposed_communication.with_absent_peers(candidate, ranks.has_every_rank)
            else:
                saving = estimate(ranks, saved)
            if change.host or change.without_waits:
                host_fixes = _added(host_fixes, changes)
        texts = (candidate.code, candidate.title, candidate.evidence, candidate.advice)
        yield at_stake, _finding(ranks.ranks[having[0]], *texts, saving, len(having) == 1, candidate)


def _alike(proposed: Sequence[Proposals], code: str, fixed: set[int]) -> list[list[int]]:
    """The ranks with this code, grouped by title, since a saving is that of the code which the title names.

    The rank to quote comes first in each group.
    """
    having = [index for index, each in enumerate(proposed) if code in each]
    groups: dict[str, list[int]] = {}
    for index in sorted(having, key=lambda index: (index in fixed, -proposed[index][code].amount_ns)):
        groups.setdefault(proposed[index][code].title, []).append(index)
    return list(groups.values())[:_MOST_TITLES]


class _Trial(NamedTuple):
    having: list[int]
    changes: list[Change]
    saved: list[Array]  # empty if the fix would not save time


def _trial(ranks: Ranks, proposed: Sequence[Proposals], code: str, having: list[int], fixes: list[Fix]) -> _Trial:
    changes = [Change()] * len(proposed)
    for index in having:
        changes[index] = proposed[index][code].change or Change()
    return _Trial(having, changes, savings(ranks, changes, fixes) if proposed[having[0]][code].change else [])


def _added(first: list[Change], second: list[Change]) -> list[Change]:
    return [one + other for one, other in zip(first, second, strict=True)] if first else second


def _is_worth_saying(saving: Array, after: Array, step: float, is_sporadic: bool) -> bool:
    """The noise is what still varies from step to step once the fix is made."""
    noise = 2 * float(after.std(ddof=1)) / np.sqrt(len(after)) if len(after) > 2 else 0
    usual = saving.mean() if is_sporadic else min(saving.mean(), np.median(saving))
    return bool(usual > LEAST_SAVING * step and saving.mean() > noise)


def _straggler(ranks: Ranks, late: Lateness, straggler: Straggler, proposed: Proposals) -> Finding:
    index = straggler.index
    rank, cause = ranks.ranks[index], proposed.get(_CODE_OF_REASON.get(straggler.reason or "", ""))
    evidence = say(
        "It enters {last:,} of {meetings:,} collectives last, and a peer's waits in them, which may overlap, "
        "add up to {time} a step. {why}",
        last=late.times_last[index],
        meetings=late.meetings[index],
        time=duration(int(late.caused_ns[index])),
        why=straggler.explanation,
    )
    advice = cause.advice if cause else STRAGGLER_ADVICE.get(straggler.reason or "", STRAGGLER_ADVICE["compute"])
    return _finding(
        rank,
        "straggler",
        say("The others wait for {rank}", rank=rank.identity.label),
        sentences(evidence, cause.evidence if cause else ""),
        advice,
        straggler.cost,
        True,
        cause,
    )


def _finding(
    rank: Rank,
    code: str,
    title: str,
    evidence: str,
    advice: str,
    saving: Estimate | None,
    is_one_rank: bool,
    behind: Candidate | None,
) -> Finding:
    identity, (value, low, high) = rank.identity, saving or (None, None, None)
    return Finding(
        code,
        title,
        evidence,
        advice,
        value,
        identity.rank if is_one_rank else None,
        behind.source if behind else None,
        identity.trace_id,
        behind.event_ids if behind else rank.graph.collectives.event[:20].tolist(),
        identity.run,
        identity.span,
        low,
        high,
    )
