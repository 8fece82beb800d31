"""Tries every proposed fix in the replay, and keeps those that buy something."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from stepscope.findings import (
    expert_imbalance,
    exposed_communication,
    pipeline_bubble,
    sequence_imbalance,
    stage_imbalance,
    straggler,
)
from stepscope.findings.candidate import Candidate
from stepscope.findings.proposing import Proposals
from stepscope.findings.registry import rules
from stepscope.findings.thresholds import LEAST_SAVING, are_slow
from stepscope.model.arrays import Floats, Mask
from stepscope.model.finding import Finding, FindingRule
from stepscope.model.message import say, sentences
from stepscope.model.units import duration
from stepscope.replay.balance import Balance
from stepscope.replay.graph import Change
from stepscope.replay.overhead import UNCERTAINTY
from stepscope.replay.predictions import Estimate, estimate, savings
from stepscope.replay.ranks import Fix, Ranks
from stepscope.replay.stragglers import find_stragglers, lateness, victims_of

_MOST_TITLES = 8
_LEAST_WORK = 10  # kernels and copies, in a lone step or in inferred ones


class Search(NamedTuple):
    findings: list[Finding]
    undecided: list[str]  # the codes that these steps neither show nor rule out
    is_fragment: bool  # too little was recorded to tell anything
    serves: bool


def findings(ranks: Ranks, proposed: Sequence[Proposals]) -> Search:
    late = lateness(ranks)
    step = float(ranks.typical(ranks.job.as_recorded.steps).mean())
    origins = find_stragglers(ranks, late)
    stragglers = [
        each
        for each in origins
        if each.cost.value > LEAST_SAVING * step and not ranks.ranks[each.index].lacking and each.reason != "long-stage"
    ]
    stragglers = [each for each in stragglers if not _has_busy_experts(proposed[each.index], each.cost.value)]
    weighed: list[tuple[float, Finding]] = []
    reasons = {code: rule.straggler_reason for code, rule in rules().items()}
    for each in (each for each in stragglers if each.leads):
        rank = ranks.ranks[each.index]
        causes = {reason: cause for code, cause in proposed[each.index].items() if (reason := reasons[code])}
        candidate = straggler.described(rank, late, each, victims_of(ranks, late, origins, each), causes)
        weighed.append((each.cost.value, _finding(ranks, each.index, straggler.RULE.code, candidate, each.cost, True)))
    # What slows only a straggler is that straggler's cause, and no second finding.
    fixes = [each.fix for each in stragglers]
    weighed += _imbalances(ranks, fixes, [each.cost.value for each in origins if each.reason == "long-stage"])
    judge = _Judge(ranks, proposed, fixes)
    proposing = [rules()[code] for code in sorted({code for each in proposed for code in each})]
    faults = [rule for rule in proposing if not rule.is_of_the_machine]
    for rule in sorted(faults, key=lambda rule: (rule.is_last_resort, rule.is_residual, rule.is_recording_cost)):
        weighed += judge.weighed(rule, {finding.code for _, finding in weighed})
    pair = judge.together()
    weighed += [(finding.saving_ns or 0, finding) for finding in pair if weighed]
    weighed = pipeline_bubble.with_bubble(
        weighed, [rank.stage_times for rank in ranks.ranks], is_trusted=ranks.are_trusted
    )
    found = [finding for _, finding in sorted(weighed, key=lambda pair: -pair[0])] or pair
    if found and rules()[found[0].code].hides_the_rest:
        found = [replace(each, saving_ns=None, saving_low_ns=None, saving_high_ns=None) for each in found]
    for rule in proposing:
        if rule.is_of_the_machine:  # last, since the others are faults on any machine
            found += [finding for _, finding in judge.weighed(rule, set())]
    return Search(found, judge.undecided, judge.is_fragment, ranks.ranks[0].serves)


def _has_busy_experts(proposed: Proposals, cost_ns: float) -> bool:
    """Such a rank is late through no fault of its own, and `expert-imbalance` says why."""
    candidate = proposed.get(expert_imbalance.RULE.code)
    return candidate is not None and candidate.amount_ns > cost_ns / 2


def _imbalances(ranks: Ranks, fixes: list[Fix], long_stage_costs: list[float]) -> list[tuple[float, Finding]]:
    """The findings about how the whole job shares out its work, once its stragglers are fixed."""
    if not ranks.job.is_joined.any() or ranks.ranks[0].serves or any(rank.lacking for rank in ranks.ranks):
        return []
    balance, found = Balance(ranks, [fix.index for fix in fixes]), []
    for module in (stage_imbalance, sequence_imbalance):
        if not (proposal := module.of_job(balance)):
            continue
        index, candidate, changes = proposal
        saved, step = savings(ranks, changes, fixes), ranks.typical(ranks.baseline(fixes)).mean()
        cost = max(long_stage_costs, default=0) if module is stage_imbalance else 0
        # A replay that cannot be trusted cannot rule out what was measured.
        is_measured = cost and not ranks.are_trusted
        # A stage that costs as much as a straggler is named too, though moving its work saves only part of that.
        least = LEAST_SAVING * step / (2 if cost > LEAST_SAVING * step else 1)
        if is_measured or min(saved[0].mean(), 2 * np.median(saved[0])) > least:
            is_one_rank = module is stage_imbalance and stage_imbalance.is_one_rank(balance)
            finding = _finding(ranks, index, module.RULE.code, candidate, estimate(ranks, saved), is_one_rank)
            found.append((float(saved[0].mean()), finding))
    return found


class _Judge:
    """Weighs one rule after another, for the job without its stragglers, the profiler's overhead and starvation."""

    def __init__(self, ranks: Ranks, proposed: Sequence[Proposals], fixes: list[Fix]) -> None:
        self.ranks, self.proposed, self.fixes = ranks, proposed, fixes
        self.undecided: list[str] = []
        self._measured = ranks.typical(ranks.job.as_recorded.steps)
        work = max(int((~rank.graph.queues.on_host).sum()) for rank in ranks.ranks)
        self.is_fragment = 0 < work < _LEAST_WORK and (len(self._measured) == 1 or not ranks.ranks[0].has_markers)
        self._too_small: list[tuple[float, str, _Trial]] = []
        self._host_fixes: list[Change] = []

    def weighed(self, rule: FindingRule, found: set[str]) -> list[tuple[float, Finding]]:
        """The finding, if any, with the time at stake, by which it is ranked even where no saving can be given."""
        ranks, code = self.ranks, rule.code
        done = self.fixes if rule.is_recording_cost else [*self.fixes, *ranks.unstarved]
        groups = _alike(self.proposed, code, {fix.index for fix in self.fixes})
        trials = [_trial(ranks, self.proposed, code, having, done) for having in groups]
        having, changes, saved = max(trials, key=lambda trial: trial.saved[0].mean() if trial.saved else 0)
        index, candidate = having[0], self.proposed[having[0]][code]
        if not (change := candidate.change):
            finding = _finding(ranks, index, code, candidate, candidate.measured_saving, len(having) == 1)
            return [] if candidate.unless in found else [(candidate.at_stake_ns, finding)]
        if self.is_fragment:
            return []

        counts = np.ones(len(self._measured), bool) if rule.is_sporadic else ~are_slow(self._measured)
        steps = ranks.typical(ranks.baseline(done))[counts]
        saved = [each[counts] for each in self._after_host_fixes(rule, changes, done, saved)]
        most = max(saved, key=np.mean)
        is_for_absent_peers = change.transfer != 1 and ranks.share_lacking_peers * steps.mean() > most.mean() / 2
        is_for_absent_peers |= (
            change.transfer != 1 and not ranks.are_trusted and ranks.share_lacking_peers > LEAST_SAVING
        )
        judged = most if is_for_absent_peers else saved[0]
        least = (rule.least_share or LEAST_SAVING) * float(steps.mean())
        if judged.mean() <= least or not self._leaves_room(change, having):
            if not rule.is_sporadic and not is_for_absent_peers and not rule.is_recording_cost:
                self._too_small.append((float(judged.mean()), code, _Trial(having, changes, saved)))
            return []
        if not _is_usual(judged, least, rule):
            self.undecided.append(code)
            return []
        saving = None
        if is_for_absent_peers:
            candidate = exposed_communication.with_absent_peers(candidate, ranks.has_every_rank)
        else:
            candidate = exposed_communication.with_matched_calls(candidate, ranks.job, index)
            others = [
                *self._if_overhead_differs(rule, changes, saved[0], counts),
                *self._if_starved(rule, changes, counts),
            ]
            saving = estimate(ranks, [*saved, *others])
        if (change.host or change.without_waits) and not rule.is_recording_cost:
            self._host_fixes = _added(self._host_fixes, changes)
        return [(float(judged.mean()), _finding(ranks, index, code, candidate, saving, len(having) == 1))]

    def together(self) -> list[Finding]:
        """Where host and device take about as long, a fix on either gains little alone. These gain much together.

        The device's comes first, since it is busy for most of the step.
        """
        ranks, counts = self.ranks, ~are_slow(self._measured)
        done = [*self.fixes, *ranks.unstarved]
        sides = [[each for each in self._too_small if bool(each[2].change.work) == side] for side in (True, False)]
        pairs = [
            (savings(ranks, _added(one[2].changes, two[2].changes), done), one, two) for one, two in product(*sides)
        ]
        if not pairs or not ranks.are_trusted:
            return []
        saved, on_device, on_host = max(pairs, key=lambda pair: pair[0][0][counts].mean())
        if np.median(saved[0][counts]) <= 2 * LEAST_SAVING * ranks.typical(ranks.baseline(done))[counts].mean():
            return []
        found, time = [], duration(float(saved[0][counts].mean()))
        for (at_stake, code, trial), (_, other, _) in ((on_device, on_host), (on_host, on_device)):
            candidate = self.proposed[trial.having[0]][code]
            both = say(
                "Alone this gains little. With the fix for {other}, the two save {time} a step.", other=other, time=time
            )
            candidate = replace(candidate, evidence=sentences(candidate.evidence, both))
            alone = estimate(ranks, trial.saved) if at_stake >= 1 else None
            found.append(_finding(ranks, trial.having[0], code, candidate, alone, len(trial.having) == 1))
        return found

    def _leaves_room(self, change: Change, having: list[int]) -> bool:
        """No fix on the host gains more than the time in which the device does not compute, whatever a replay says."""
        if change.work or change.transfer != 1:
            return True
        return any(self.ranks.ranks[index].workload.busy_share < 1 - LEAST_SAVING for index in having)

    def _after_host_fixes(
        self, rule: FindingRule, changes: list[Change], done: list[Fix], saved: list[Floats]
    ) -> list[Floats]:
        """Launches, and the cost of recording the code that is to go, get only what the other fixes leave."""
        if not self._host_fixes or not (rule.is_residual or rule.is_recording_cost):
            return saved
        others, both = (
            savings(self.ranks, each, done) for each in (self._host_fixes, _added(self._host_fixes, changes))
        )
        return [np.minimum(alone, two - one) for alone, one, two in zip(saved, others, both, strict=True)]

    def _if_overhead_differs(
        self, rule: FindingRule, changes: list[Change], saved: Floats, counts: Mask
    ) -> list[Floats]:
        """The savings if recording cost less than is estimated, and if it cost more."""
        if not self.ranks.without_overhead or (rule.is_residual and self._host_fixes):
            return []
        overhead = saved
        if not rule.is_recording_cost:
            [unprofiled] = self._if_starved(rule, changes, counts) or [saved]
            overhead = savings(self.ranks, changes, self.fixes)[0][counts] - unprofiled
        return [saved + overhead * UNCERTAINTY, saved - overhead * UNCERTAINTY]

    def _if_starved(self, rule: FindingRule, changes: list[Change], counts: Mask) -> list[Floats]:
        """The saving on a host that stays starved."""
        ranks = self.ranks
        if (
            ranks.unstarved is ranks.without_overhead
            or rule.is_recording_cost
            or (rule.is_residual and self._host_fixes)
        ):
            return []
        return [savings(ranks, changes, [*self.fixes, *ranks.without_overhead])[0][counts]]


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

    @property
    def change(self) -> Change:
        return self.changes[self.having[0]]


def _trial(ranks: Ranks, proposed: Sequence[Proposals], code: str, having: list[int], fixes: list[Fix]) -> _Trial:
    changes = [Change()] * len(proposed)
    for index in having:
        changes[index] = proposed[index][code].change or Change()
    return _Trial(having, changes, savings(ranks, changes, fixes) if proposed[having[0]][code].change else [])


def _added(first: list[Change], second: list[Change]) -> list[Change]:
    return [one + other for one, other in zip(first, second, strict=True)] if first else second


def _is_usual(saving: Floats, least: float, rule: FindingRule) -> bool:
    """Whether the saving is more than one unlucky step. Noise among the steps only widens its range."""
    if np.median(saving) > least:
        return True
    return rule.is_sporadic and int(np.count_nonzero(saving > least)) >= rule.least_steps


def _finding(
    ranks: Ranks, index: int, code: str, candidate: Candidate, saving: Estimate | None, is_one_rank: bool
) -> Finding:
    saving = saving if ranks.are_trusted else candidate.measured_saving
    identity, (value, low, high) = ranks.ranks[index].identity, saving or (None, None, None)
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
        source_event_id=candidate.source_event if candidate.source else None,
    )
