"""Memory-bound kernels that follow each other, each reading what the one before wrote."""

from typing import NamedTuple

import numpy as np

from stepscope.findings import preconditions
from stepscope.findings.advice import advice_for, settings_of
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.kernel_work import KernelWork
from stepscope.findings.unfused_attention import unfused_attention
from stepscope.knowledge.fusions import ALL_REDUCE, STEP_SIGNS, STEPS, Form, form_of, step_of
from stepscope.knowledge.job_settings import Optimizer
from stepscope.model.arrays import Codes, Floats, Ids, Mask, group_numbers, is_any, max_by, sequence_keys, sum_by
from stepscope.model.finding import FindingRule
from stepscope.model.kinds import Family, Role
from stepscope.model.message import joined, listed, say, sentences
from stepscope.model.units import duration, size

_LEAST_LEFT = 0.2  # of a chain's time: a long one has several inputs and results
_LONGEST_CHAIN = 48  # a longer run of kernels is a loop over tensors
_OPTIMIZER_LEFT = 0.5
_AFTER_ALL_REDUCE = 0.5
_MOST_KINDS, _MOST_FORMS, _MOST_SHOWN = 30, 3, 12
_MATRIX_OPERATORS = ("conv", "attention", "attn", "mm")


class _Chains(NamedTuple):
    rows: Ids  # end to end
    chain: Ids  # of each
    firsts: Ids  # in `rows`
    steps: Codes  # per row of the work


class _Kind(NamedTuple):
    """Chains of the same kernels."""

    gain: float
    form: Form | None
    example: Ids
    rows: Ids


def propose(case: Case) -> Candidate | None:
    work = case.kernels
    is_light = work.is_kernel & ~work.is_matrix_work
    if not case.matters(work.per_step(work.duration, is_light & ~work.of(Family.COMMUNICATION))):
        return None
    steps = work.named(step_of, is_light, STEP_SIGNS)
    in_optimizer = _in_optimizer(case) & is_light
    is_unfused = in_optimizer & ((steps > 0) | work.of(Family.OPTIMIZER))
    is_unfused &= settings_of(case.trace).optimizer is Optimizer.FUSABLE
    # What a product's or a convolution's operator launches beside it is the library's business.
    steps[in_optimizer | unfused_attention(work) | work.launched_by(_is_matrix_operator)] = 0
    chains = _chains(work, steps)
    target = np.where(is_unfused, work.duration * _OPTIMIZER_LEFT, _fused_times(work, chains))
    gain = work.saving(target)
    if not case.matters(amount := work.per_step(gain, work.is_kernel)):
        return None

    in_chains, of_optimizer = (gain > 0) & ~is_unfused, work.per_step(gain, is_unfused)
    parts = []  # gain, evidence, advice and a row of each
    if amount - of_optimizer > amount / 10:
        kinds = _kinds(work, chains, gain)
        evidence = _described(case, kinds, gain, in_chains)
        parts.append((amount - of_optimizer, evidence, _advice(case, kinds), kinds[0].example))
    if of_optimizer > amount / 10:
        evidence = say(
            "The optimizer makes several passes over its tensors, for {portion}; a fused one is taken to need half.",
            portion=case.portion(work.per_step(work.duration, is_unfused)),
        )
        advice = advice_for(case.trace, "optimizer", say("Use a fused optimizer."))
        parts.append((of_optimizer, evidence, advice, work.heaviest(gain * is_unfused)))
    _, evidences, advices, examples = zip(*sorted(parts, key=lambda part: -part[0]), strict=True)
    rows = examples[0]
    return case.candidate(
        sentences(*evidences),
        work.change(target),
        amount,
        work.event[rows],
        where=work.caller(_longest(work, rows)),
        title=say("The optimizer is not fused") if of_optimizer > amount / 2 else "",
        advice=sentences(*advices),
    )


def _longest(work: KernelWork, rows: Ids) -> int:
    return int(rows[work.duration[rows].argmax()])


def _is_matrix_operator(name: str) -> bool:
    return any(word in name for word in _MATRIX_OPERATORS)


def _in_optimizer(case: Case) -> Mask:
    events = case.trace.events
    launch = events.launch[case.kernels.event]
    return (launch >= 0) & events.covered(case.host.events_with(Role.OPTIMIZER)).contains(events.start[launch])


def _chains(work: KernelWork, steps: Codes) -> _Chains:
    """Runs of fusable kernels on one queue. An all-reduce belongs only to a norm that follows it."""
    kernels = np.flatnonzero(work.is_kernel)
    step, in_step = steps[kernels], work.trace.events.step[work.event[kernels]]
    is_all_reduce = step == STEPS.index(ALL_REDUCE)
    is_member = (step > 0) & (~is_all_reduce | is_any(np.roll(step, -1), STEPS.index("norm"), STEPS.index("addnorm")))
    follows = np.append(False, is_member[:-1] & (np.diff(work.queue[kernels]) == 0) & (np.diff(in_step) == 0))
    is_first = (~follows | is_all_reduce)[is_member]
    return _Chains(kernels[is_member], np.cumsum(is_first) - 1, np.flatnonzero(is_first), steps)


def _fused_times(work: KernelWork, chains: _Chains) -> Floats:
    """Each kernel's part of its chain's time once fused; NaN outside chains.

    A trace does not say which tensors a kernel reads. But the fused kernel moves at least what the largest one did.
    """
    rows, chain, firsts, steps = chains
    target, count = np.full(len(work.event), np.nan), len(firsts)
    is_all_reduce = steps[rows] == STEPS.index(ALL_REDUCE)
    time = np.where(is_all_reduce, 0, work.duration[rows]).astype(np.int64)
    total, longest = sum_by(chain, time, count), max_by(chain, time, count)
    alike, examples = group_numbers(chain, work.name[rows])
    heaviest = max_by(chain[examples], sum_by(alike, time, len(examples)), count)
    # One kernel over and over works on different tensors.
    is_loop = (np.bincount(chain, minlength=count) > _LONGEST_CHAIN) | (heaviest == total)
    left = np.maximum(np.where(is_loop, heaviest, longest) / np.maximum(total, 1), _LEAST_LEFT)
    left[is_all_reduce[firsts]] = np.minimum(left[is_all_reduce[firsts]], _AFTER_ALL_REDUCE)
    target[rows[~is_all_reduce]] = (time * left[chain])[~is_all_reduce]
    return target


def _kinds(work: KernelWork, chains: _Chains, gain: Floats) -> list[_Kind]:
    """The largest gain first."""
    rows, chain, firsts, steps = chains
    kind = np.unique(sequence_keys(work.name[rows], firsts), return_inverse=True)[1][chain]
    gains, found = np.bincount(kind, gain[rows] * work.is_judged[rows]), []
    for index in np.argsort(-gains, kind="stable")[: min(_MOST_KINDS, np.count_nonzero(gains))].tolist():
        alike = (kind == index) & work.is_judged[rows]
        example = rows[chain == np.bincount(chain[alike], gain[rows[alike]]).argmax()]
        form = form_of(steps[example].tolist()) if len(example) <= _LONGEST_CHAIN else None
        found.append(_Kind(float(gains[index]), form, example, rows[alike]))
    # A backward pass has the longer chains, but its forward pass is what the reader wrote.
    lead = next((each for each in found if each.form and each.gain > found[0].gain / 4), found[0])
    return [lead, *(each for each in found if each is not lead)]


def _described(case: Case, kinds: list[_Kind], gain: Floats, in_chains: Mask) -> str:
    work, lead = case.kernels, kinds[0]
    labels = [work.label(row).removeprefix("aten::") for row in lead.example.tolist()]
    example = say(
        "One is {chain}, around {place}: {times}, for {time}.",
        chain=listed(labels, ", ", _MOST_SHOWN),
        place=work.place(_longest(work, lead.example)),
        times=case.times(lead.rows[:: len(lead.example)]),
        time=duration(work.duration[lead.rows].sum() / len(case.steps)),
    )
    moved, saved = work.amounts.moved_bytes, ""
    is_known = in_chains & ~np.isnan(moved)
    if work.per_step(work.duration, is_known) > 0.9 * work.per_step(work.duration, in_chains):
        saved = say(
            "They move {moved} a step, of which fusing would save about {saved}.",
            moved=size(work.per_step(moved, is_known)),
            saved=size(work.per_step(moved * gain / np.maximum(work.duration, 1), is_known)),
        )
    return sentences(
        say(
            "Chains of memory-bound kernels take {portion}.",
            portion=case.portion(work.per_step(work.duration, in_chains)),
        ),
        saved,
        example,
        say("The saving assumes that a fused chain is as fast as its longest kernel, up to five times as fast."),
    )


def _advice(case: Case, kinds: list[_Kind]) -> str:
    least = sum(each.gain for each in kinds) / 30
    forms = [*dict.fromkeys(each.form for each in kinds if each.form and each.gain > least)][:_MOST_FORMS]
    pairs = joined("; ", (say("for {chain}, {fused}", chain=form.name, fused=form.fused) for form in forms))
    known = say("Fused forms exist: {forms}.", forms=pairs) if forms else ""
    return sentences(advice_for(case.trace, RULE.code, RULE.advice), known)


RULE = FindingRule(
    code="fusion",
    title=say("Memory-bound kernels could be fused"),
    advice=say("Let a compiler fuse them, or write each chain as one kernel."),
    propose=propose,
    preconditions=(preconditions.why_no_device_work,),
)
