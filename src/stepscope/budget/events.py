"""Limits on events by name: how often they happen in a step, or that they never do."""

import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import translate

import numpy as np

from stepscope.analyses.operator_totals import is_own_call
from stepscope.budget import evidence
from stepscope.budget.evidence import Reading
from stepscope.budget.format import INSTANT, Limit
from stepscope.budget.near_misses import near_miss
from stepscope.budget.times import over_steps
from stepscope.findings import preconditions
from stepscope.knowledge.kernel_names import short_name
from stepscope.knowledge.name_kinds import likely_kind
from stepscope.model.arrays import UNKNOWN, Array, Ids, Mask, is_any, present
from stepscope.model.kinds import Kind
from stepscope.model.message import joined, say, sentences
from stepscope.model.spelling import nearest
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace
from stepscope.model.units import counted

_MOST_COMPARED = 5000  # names, in the search for the nearest
_ON_DEVICE = (Kind.KERNEL, Kind.COPY, Kind.MEMSET, Kind.SYNC)


class Unmatched(Reading):
    """A reading for a name that this worker never has. It counts as 0 only if another worker has the name."""


def _names_match(trace: Trace, names: Ids, pattern: str, *, shortened: bool = False) -> Mask:
    glob = re.compile(translate(pattern))
    return trace.names.classify(
        names, lambda name: any(each == pattern or glob.match(each) for each in _spellings(name, shortened)), bool
    )


def _spellings(name: str, shortened: bool) -> tuple[str, ...]:
    return (name, short_name(name)) if shortened else (name,)


def _matching(trace: Trace, rows: Ids, pattern: str) -> Ids:
    """Those of `rows` whose name fits the glob `pattern`. A kernel's short name is tried too."""
    names, is_kernel = trace.events.name[rows], trace.events.kind[rows] == int(Kind.KERNEL)
    fits = _names_match(trace, names, pattern)
    fits[is_kernel] = _names_match(trace, names[is_kernel], pattern, shortened=True)
    return rows[fits]


def _nearest(trace: Trace, rows: Ids, pattern: str, least: float, *, shortened: bool = False) -> str:
    names = trace.names.take(present(trace.events.name[rows], len(trace.names))[:_MOST_COMPARED])
    word = pattern.strip("*")
    spellings = [each for name in names for each in _spellings(name, shortened)]
    containing = [each for each in spellings if word.lower() in each.lower()]
    meant = nearest(word, containing, 0) or nearest(word, spellings, least)
    return say("The nearest name is `{name}`.", name=meant[:200]) if meant else ""


def calls(subject: Subject, limit: Limit) -> Iterator[Reading]:
    trace, events, typical = subject.trace, subject.trace.events, subject.typical_steps
    of_kernels, is_generic = "kernel" in limit.settings, not trace.capture.classifies_events
    if of_kernels:
        lack = evidence.why_not_recorded(subject, "device")
    else:
        lack = None if is_generic else preconditions.why_no_operators(subject)
    if doubt := lack or evidence.why_steps_incomplete(subject):
        yield Reading(doubt=doubt)
        return
    rows = events.of_kind(Kind.KERNEL if of_kernels else Kind.OTHER if is_generic else Kind.OP)
    found = _matching(trace, rows, limit.target)
    if not len(found):
        hint = _nearest(trace, rows, limit.target, 0, shortened=of_kernels)
        advice = say("To demand that something never runs, use [forbidden_events].")
        yield Unmatched(0, sentences(say("Nothing here is named `{name}`.", name=limit.target), hint, advice))
        return
    found = found if of_kernels else found[is_own_call(events, found)]

    def per_step(rows: Ids) -> Array:
        step = events.step[rows]
        return np.bincount(step[step >= 0], minlength=len(trace.steps))[typical]

    counts, stray = per_step(found), found[events.step[found] < 0]
    # Work from before the first step is nobody's. Whatever else has no step could have been in any.
    start = events.start[stray]
    during = (start >= trace.steps.start[typical[0]]) & (start < trace.steps.end[typical[-1]])
    unowned = int(((start == UNKNOWN) | (during & of_kernels & (events.launch[stray] < 0))).sum())
    lost = per_step(evidence.lost_launches(trace) if of_kernels else rows[:0])
    unnamed = per_step(evidence.unnamed_events(trace, rows))
    doubt = evidence.lost_kernels(int(lost.sum())) or evidence.lost_names(subject, int(unnamed.sum()))
    if unowned:
        doubt = say("No step is known for {events} of that name.", events=counted(unowned, "event"))
    statistic = limit.settings["statistic"]
    for each in ("max", "min") if statistic == "each" else (statistic,):
        reading, most = (over_steps(subject, values, each) for values in (counts, counts + lost + unnamed + unowned))
        # What is missing matters only if it could carry the count across a bound.
        is_open = _bounds_crossed(reading, limit) != _bounds_crossed(most, limit)
        yield replace(reading, doubt=doubt, is_lower_bound=True) if is_open else reading


def _bounds_crossed(reading: Reading, limit: Limit) -> list[bool]:
    """Whether it is below each lower bound, and above each upper one."""
    if not isinstance(value := reading.value, int | float):
        return []
    below = [value < bound for key, bound in limit.bounds.items() if key != "max"]
    return below + [value > bound for key, bound in limit.bounds.items() if key != "min"]


def forbidden_events(subject: Subject, limit: Limit) -> Iterator[Reading]:
    trace, events, pattern = subject.trace, subject.trace.events, limit.target
    labels = limit.settings.get("kinds")
    kinds = [kind for kind in Kind if not labels or kind.label in labels]
    rows = np.flatnonzero(is_any(events.kind, *map(int, kinds)))
    rows = np.union1d(subject.chosen(rows), rows[events.start[rows] == UNKNOWN]) if subject.step_ranges else rows
    instants = _instants(subject) if not labels or INSTANT in labels else rows[:0]
    found = _matching(trace, rows, pattern)
    names = np.concatenate([events.name[found], instants[_names_match(trace, instants, pattern)]])
    if len(names):
        basis = [trace.names[names[0]][:200]]
        if len(steps := events.step[found][events.step[found] >= 0]):
            basis.append(say("first in step {step}", step=int(trace.steps.number[steps.min()])))
        yield Reading(len(names), joined(", ", basis), is_lower_bound=True)
        return
    likely = likely_kind(pattern)
    needed = kinds if labels else [] if likely is None else [likely]
    doubts = [_unrecorded(subject, kind) for kind in needed]
    if not labels and likely is None and (doubt := evidence.why_work_incomplete(subject)):
        doubts.append(sentences(doubt, say("If only the host's events are meant, say which in `kinds`.")))
    doubts.append(evidence.lost_names(subject, len(evidence.unnamed_events(trace, rows))))
    doubts.append(_other_case_or_kind(subject, pattern))
    searched = say("None among {events}.", events=counted(len(rows) + len(instants), "event"))
    warning = _misspelling(trace, rows, instants, pattern)
    hint = "" if warning else _nearest(trace, subject.chosen(np.arange(len(events))), pattern, 0.85)
    yield Reading(0, sentences(searched, hint), next(filter(None, doubts), None), warning=warning)


def _misspelling(trace: Trace, rows: Ids, instants: Array, pattern: str) -> str | None:
    """A warning if `pattern` nearly fits one of the names that it was tried on."""
    names, is_kernel = trace.events.name[rows], trace.events.kind[rows] == int(Kind.KERNEL)
    kernels, others = (
        trace.names.take(present(each, len(trace.names))[:_MOST_COMPARED])
        for each in (names[is_kernel], np.concatenate([names[~is_kernel], instants]))
    )
    if meant := near_miss(pattern, [*others, *map(short_name, kernels), *kernels]):
        return say(
            "`{pattern}` fits nothing, but nearly fits `{name}`. Is it misspelt?", pattern=pattern, name=meant[:200]
        )
    return None


def _other_case_or_kind(subject: Subject, pattern: str) -> str | None:
    """A hint if some event differs from `pattern` only by its case or its kind, else None."""
    trace = subject.trace
    rows = subject.chosen(np.arange(len(trace.events)))
    rows = rows[trace.names.classify(trace.events.name[rows], lambda name: name.lower() == pattern.lower(), bool)]
    if not len(rows):
        return None
    name, kind = trace.names[trace.events.name[rows[0]]], Kind(int(trace.events.kind[rows[0]])).label
    return say("Nothing fits exactly, but there is `{name}`, of the kind `{kind}`.", name=name, kind=kind)


def _instants(subject: Subject) -> Array:
    """The name ids of the instants in the chosen steps."""
    marks, steps = subject.trace.marks, subject.trace.steps
    kept = marks.is_instant()
    if subject.step_ranges is not None and len(steps):
        step = np.searchsorted(steps.end, marks.start, "right").clip(max=len(steps) - 1)
        kept &= subject.chosen_steps[step] & (marks.start >= steps.start[0]) & (marks.start < steps.end[-1])
    return marks.name[kept]


def _unrecorded(subject: Subject, kind: Kind) -> str | None:
    trace = subject.trace
    if kind in _ON_DEVICE:
        return evidence.why_not_recorded(subject, "device") or evidence.why_work_incomplete(subject)
    if preconditions.has(trace, kind):
        return None
    if kind == Kind.RUNTIME:
        return subject.advised(say("No calls to a device's runtime were recorded"), "device")
    if kind == Kind.PYTHON:
        return subject.advised(say("No call stacks were recorded"), "stacks")
    return preconditions.why_no_operators(subject)
