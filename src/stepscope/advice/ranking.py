"""Tries every proposed fix in the replay, and keeps those that buy something."""

from collections.abc import Iterator, Sequence

import numpy as np

from stepscope.advice import (
    blocking,
    exposed_communication,
    host_bound,
    host_pauses,
    launch_bound,
    low_precision,
    memory_growth,
)
from stepscope.advice.candidate import LEAST_SAVING, Candidate, Case
from stepscope.model.arrays import Array
from stepscope.model.finding import Finding
from stepscope.model.message import say
from stepscope.model.units import duration
from stepscope.readers.advice_texts import STRAGGLER_ADVICE
from stepscope.replay.graph import Change
from stepscope.replay.ranks import Rank, Ranks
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

Proposals = dict[str, Candidate]


def proposals(case: Case) -> Proposals:
    """Nothing is proposed from figures that are known to be wrong."""
    if case.rank.doubt or not case.step_ns:
        return {}
    return {each.code: each for module in _MODULES for each in module.propose(case)}


def findings(ranks: Ranks, proposed: Sequence[Proposals]) -> list[Finding]:
    late = lateness(ranks)
    step = float(ranks.typical(ranks.job.as_recorded.steps).mean())
    stragglers = [
        each
        for each in find_stragglers(ranks, late)
        if each.cost_ns > LEAST_SAVING * step and not ranks.ranks[each.index].doubt
    ]
    found = [_straggler(ranks, late, each, proposed[each.index]) for each in stragglers]
    # What slows only a straggler is that straggler's cause, and no second finding.
    found += _others(ranks, proposed, [each.index for each in stragglers], step)
    return sorted(found, key=lambda finding: -(finding.saving_ns or 0))


def _others(ranks: Ranks, proposed: Sequence[Proposals], absent: list[int], step: float) -> Iterator[Finding]:
    def predicted(codes: Sequence[str]) -> Array:
        changes = [
            sum((each[code].change or Change() for code in codes if code in each), Change()) for each in proposed
        ]
        return ranks.typical(ranks.predict(changes, absent)[1])

    before, host_fixes = predicted(()), list[str]()
    for code in sorted({code for each in proposed for code in each}, key=lambda code: (code == "launch-bound", code)):
        having = [index for index, each in enumerate(proposed) if code in each]
        index = max(having, key=lambda index: (index not in absent, proposed[index][code].amount_ns))
        candidate, mean_saving = proposed[index][code], None
        if change := candidate.change:
            saving = before - predicted([code])
            if code == "launch-bound" and host_fixes:
                # Free launches would make up for any other delay on the host. They get only what is left without those.
                saving = np.minimum(saving, predicted(host_fixes) - predicted([*host_fixes, code]))
            if not _is_worth_saying(saving, before - saving, step, candidate.is_sporadic):
                continue
            mean_saving = round(float(saving.mean()))
            host_fixes += [code] if change.host or change.without_waits else []
        texts = (candidate.code, candidate.title, candidate.evidence, candidate.advice)
        yield _finding(ranks.ranks[index], *texts, mean_saving, len(having) == 1, candidate)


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
        evidence,
        advice,
        straggler.cost_ns,
        True,
        cause,
    )


def _finding(
    rank: Rank,
    code: str,
    title: str,
    evidence: str,
    advice: str,
    saving: int | None,
    is_one_rank: bool,
    behind: Candidate | None,
) -> Finding:
    identity = rank.identity
    return Finding(
        code,
        title,
        evidence,
        advice,
        saving,
        identity.rank if is_one_rank else None,
        behind.source if behind else None,
        identity.trace_id,
        behind.event_ids if behind else rank.graph.collectives.event[:20].tolist(),
        identity.run,
        identity.span,
    )
