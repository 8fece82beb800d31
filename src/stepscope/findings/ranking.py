"""Tries every proposed fix in the replay, and keeps those that buy something."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stepscope.findings import exposed_communication, straggler
from stepscope.findings.advice import advice_for
from stepscope.findings.candidate import LEAST_SAVING, Candidate, Case
from stepscope.findings.registry import rules
from stepscope.model.arrays import Floats
from stepscope.model.finding import Finding
from stepscope.model.message import say
from stepscope.replay.graph import Change
from stepscope.replay.predictions import Estimate, estimate, savings
from stepscope.replay.ranks import Fix, Rank, Ranks
from stepscope.replay.stragglers import find_stragglers, lateness
from stepscope.sources import plugins

_MOST_TITLES = 8

Proposals = dict[str, Candidate]


def proposals(case: Case) -> tuple[Proposals, list[str]]:
    """Candidates by code, and a note for each plug-in's rule that failed. Figures known to be wrong give none."""
    found, failures = {}, list[str]()
    for code, rule in rules().items() if case.step_ns and not case.rank.lacking else ():
        try:
            if each := rule.propose(case):
                advice = each.advice or advice_for(case.trace, code, rule.advice)
                found[code] = replace(each, title=each.title or rule.title, advice=advice)
        except Exception as error:
            if not any(rule in plugin.specs for plugin in plugins.installed()):
                raise
            failures.append(_failure(code, plugins.describe(error)))
    return found, failures


def _failure(code: str, why: str) -> str:
    return say("Warning: a plug-in's rule for {code} failed, and was left out: {why}", code=code, why=why)


def failure_of(code: str, notes: Sequence[str]) -> str | None:
    """The note of a summary which says that this rule failed, if there is one."""
    return next((note for note in notes if _failure(code, "") in note), None)


def findings(ranks: Ranks, proposed: Sequence[Proposals]) -> list[Finding]:
    late = lateness(ranks)
    step = float(ranks.typical(ranks.job.as_recorded.steps).mean())
    stragglers = [
        each
        for each in find_stragglers(ranks, late)
        if each.cost.value > LEAST_SAVING * step and not ranks.ranks[each.index].lacking
    ]
    weighed, reasons = [], {code: rule.straggler_reason for code, rule in rules().items()}
    for each in (each for each in stragglers if each.leads):
        rank = ranks.ranks[each.index]
        causes = {reason: cause for code, cause in proposed[each.index].items() if (reason := reasons[code])}
        candidate = straggler.described(rank, late, each, causes)
        weighed.append((each.cost.value, _finding(rank, straggler.RULE.code, candidate, each.cost, True)))
    # What slows only a straggler is that straggler's cause, and no second finding.
    weighed += _others(ranks, proposed, [each.fix for each in stragglers], step)
    found = [finding for _, finding in sorted(weighed, key=lambda pair: -pair[0])]
    if ranks.are_trusted:
        return found
    return [replace(each, saving_ns=None, saving_low_ns=None, saving_high_ns=None) for each in found]


def _others(
    ranks: Ranks, proposed: Sequence[Proposals], fixes: list[Fix], step: float
) -> Iterator[tuple[int, Finding]]:
    """Each finding with the time at stake, by which it is ranked even where no saving can be given."""
    before, fixed = ranks.typical(ranks.baseline(fixes)), {fix.index for fix in fixes}
    host_fixes: list[Change] = []
    for code in sorted(
        {code for each in proposed for code in each}, key=lambda code: (rules()[code].is_residual, code)
    ):
        trials = [_trial(ranks, proposed, code, having, fixes) for having in _alike(proposed, code, fixed)]
        having, changes, saved = max(trials, key=lambda trial: trial.saved[0].mean() if trial.saved else 0)
        candidate, saving, at_stake = proposed[having[0]][code], None, 0
        if change := candidate.change:
            if rules()[code].is_residual and host_fixes:
                others, both = (savings(ranks, each, fixes) for each in (host_fixes, _added(host_fixes, changes)))
                saved = [np.minimum(alone, two - one) for alone, one, two in zip(saved, others, both, strict=True)]
            most = max(saved, key=np.mean)
            is_for_absent_peers = change.transfer != 1 and ranks.share_lacking_peers * step > most.mean() / 2
            judged = most if is_for_absent_peers else saved[0]
            if not _is_worth_saying(judged, before - judged, step, rules()[code].is_sporadic):
                continue
            at_stake = round(float(judged.mean()))
            if is_for_absent_peers:
                candidate = exposed_communication.with_absent_peers(candidate, ranks.has_every_rank)
            else:
                saving = estimate(ranks, saved)
            if change.host or change.without_waits:
                host_fixes = _added(host_fixes, changes)
        yield at_stake, _finding(ranks.ranks[having[0]], code, candidate, saving, len(having) == 1)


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
    saved: list[Floats]  # empty if the fix would not save time


def _trial(ranks: Ranks, proposed: Sequence[Proposals], code: str, having: list[int], fixes: list[Fix]) -> _Trial:
    changes = [Change()] * len(proposed)
    for index in having:
        changes[index] = proposed[index][code].change or Change()
    return _Trial(having, changes, savings(ranks, changes, fixes) if proposed[having[0]][code].change else [])


def _added(first: list[Change], second: list[Change]) -> list[Change]:
    return [one + other for one, other in zip(first, second, strict=True)] if first else second


def _is_worth_saying(saving: Floats, after: Floats, step: float, is_sporadic: bool) -> bool:
    """The noise is what still varies from step to step once the fix is made."""
    noise = 2 * float(after.std(ddof=1)) / np.sqrt(len(after)) if len(after) > 2 else 0
    usual = saving.mean() if is_sporadic else min(saving.mean(), np.median(saving))
    return bool(usual > LEAST_SAVING * step and saving.mean() > noise)


def _finding(rank: Rank, code: str, candidate: Candidate, saving: Estimate | None, is_one_rank: bool) -> Finding:
    identity, (value, low, high) = rank.identity, saving or (None, None, None)
    return Finding(
        code=code,
        title=candidate.title,
        evidence=candidate.evidence,
        advice=candidate.advice,
        saving_ns=value,
        rank=identity.rank if is_one_rank else None,
        source=candidate.source,
        trace_id=identity.trace_id,
        event_ids=candidate.event_ids,
        run=identity.run,
        span=identity.span,
        saving_low_ns=low,
        saving_high_ns=high,
    )
