"""`check`: measures each recording against the limits of a budget."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from stepscope.api.result import Result
from stepscope.budget import efficiency, events, evidence, junit, serving, times
from stepscope.budget.evidence import Reading
from stepscope.budget.findings import forbidden_findings
from stepscope.budget.format import SECTIONS, Budget, Limit, read_budget
from stepscope.budget.verdict import LIMITS, verdict
from stepscope.engine.registry import ANALYSES
from stepscope.engine.trace_set import TraceSet
from stepscope.model.answer import Answer
from stepscope.model.errors import FileError, StepscopeError, UsageError, file_errors
from stepscope.model.inputs import INPUTS
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.render.messages import in_language, localised
from stepscope.sources.atomic import replacing_output

_MEASURES: dict[str, Callable[[Subject, Limit], Iterator[Reading]]] = {
    "step_time": times.step_time,
    "idle": times.idle,
    "exposed_communication": times.exposed_communication,
    "peak_memory": times.peak_memory,
    "calls": events.calls,
    "forbidden_events": events.forbidden_events,
}
# Limits on a figure of the whole recording: the analysis that gives it, and what reads it from the answer.
_FROM_ANSWERS: dict[str, tuple[str, Callable[[list[Subject], Limit, Answer], Iterator[Reading]]]] = {
    "tokens_per_second": ("inference", serving.tokens_per_second),
    "mfu": ("efficiency", efficiency.mfu),
}


def check(load: Callable[[], TraceSet], budget_path: str, junit_path: str | None, language: str = "en") -> Result:
    """Checks the traces that `load` returns. The budget is read first, so that a mistake in it is found at once."""
    if junit_path is not None and not junit_path.lower().endswith(".xml") and os.path.lexists(junit_path):
        raise UsageError(
            say(
                "{junit_path} exists and is not named .xml, so the JUnit report will not replace it",
                junit_path=junit_path,
            )
        )
    try:
        budget = read_budget(budget_path)
        with (traces := load()).within_memory():
            answer = _checked(traces, budget)
    except StepscopeError as error:
        # An earlier run's green report must not be left to speak for this one.
        with suppress(FileError):
            _write(junit_path, junit.of_error(in_language(error.message, language), budget_path))
        raise
    _write(junit_path, junit.of_limits(localised(answer, language), budget_path))
    return Result(answer, "check")


def _write(path: str | None, report: bytes) -> None:
    if path is None:
        return
    with file_errors(path, writing=True):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with replacing_output(path) as file:
            file.write(report)


def _checked(traces: TraceSet, budget: Budget) -> Answer:
    # Nothing says which recording an unread file belongs to, so none can pass.
    unread = say("A worker may be missing, as {error}", error=traces.errors[0].message) if traces.errors else None
    rows, notes, kinds = list[dict[str, Any]](), list[str](), traces.inputs
    for (run, span), recording in traces.recordings().items():
        for limit, found in zip(budget.limits, _readings_by_input(recording, budget), strict=True):
            # A limit that this recording's kind of input cannot measure is left to those that can.
            if found or not any(map(limit.is_about, kinds)):
                rows.append(verdict(limit, found or [(None, _lacking(limit))], unread) | {"run": run, "span": span})
        count = max(len(recording.only(kind).members) for kind in recording.inputs)
        if count < (world := recording.subject(next(iter(recording.members))).trace.capture.world_size or 0):
            note = say("Only {count} of the {world} ranks of {run} were checked.", count=count, world=world, run=run)
            notes.append(note)
    passed = all(row["status"] == "passed" for row in rows)
    return traces.with_file_notes(Answer([LIMITS.table(rows)], list(dict.fromkeys(notes)), passed=passed))


def _lacking(limit: Limit) -> Reading:
    needed = next(filter(limit.is_about, INPUTS.values()))
    return Reading(doubt=say("This needs {input}, and none was given.", input=needed.noun))


def _readings_by_input(recording: TraceSet, budget: Budget) -> list[list[tuple[str | None, Reading]]]:
    found: list[list[tuple[str | None, Reading]]] = [[] for _ in budget.limits]
    for kind in recording.inputs:
        if own := {index: limit for index, limit in enumerate(budget.limits) if limit.is_about(kind)}:
            readings = _readings(recording.only(kind), replace(budget, limits=[*own.values()]))
            for index, each in zip(own, readings, strict=True):
                found[index] += each
    return found


def _readings(recording: TraceSet, budget: Budget) -> list[list[tuple[str | None, Reading]]]:
    """For each limit, its readings, each with its worker's name, or None if it is of the whole recording."""
    has_findings = any(limit.section == "forbidden_findings" for limit in budget.limits)
    summary = recording.analyse(ANALYSES["summary"], {}) if has_findings else Answer([])
    analysed = cache(lambda name, options: recording.analyse(ANALYSES[name], dict(options)))

    def answer_for(limit: Limit) -> Answer:
        if limit.section not in _FROM_ANSWERS:
            return summary
        options = tuple((key, limit.settings.get(key)) for key in SECTIONS[limit.section].options)
        return analysed(_FROM_ANSWERS[limit.section][0], options)

    names = recording.worker_names()
    of_worker = partial(_worker_readings, budget, summary)
    # Queries take turns, and each may take a minute, so they do not queue behind one another.
    if any(limit.section == "sql" for limit in budget.limits):
        workers = [of_worker(recording.subject(trace_id)) for trace_id in names]
    else:
        workers = [readings for _, readings in recording.map(of_worker)]
    return [
        [(None, each) for each in _measure(budget, answer_for(limit), recording.subjects(), limit)]
        if _is_shared(limit)
        else [(name, each) for name, found in zip(names.values(), workers, strict=True) for each in found[index]]
        for index, limit in enumerate(budget.limits)
    ]


def _worker_readings(budget: Budget, summary: Answer, subject: Subject) -> list[list[Reading]]:
    return [[] if _is_shared(limit) else _measure(budget, summary, [subject], limit) for limit in budget.limits]


def _measure(budget: Budget, answer: Answer, subjects: list[Subject], limit: Limit) -> list[Reading]:
    if limit.section == "sql":
        from stepscope.budget.queries import scalar

        found = [scalar(subjects, limit, budget.file)]
    elif limit.section == "forbidden_findings":
        found = list(forbidden_findings(subjects[0], limit, answer))
    elif limit.section in _FROM_ANSWERS:
        found = list(_FROM_ANSWERS[limit.section][1](subjects, limit, answer))
    else:
        found = list(_MEASURES[limit.section](subjects[0], limit))
    loss = next(filter(None, map(evidence.why_file_incomplete, subjects)), None)
    found = found or [Reading(doubt=say("The trace holds nothing to measure this by."))]
    # A loss comes first, since it is the likely cause of whatever else is missing.
    return [replace(each, doubt=loss or each.doubt) for each in found]


def _is_shared(limit: Limit) -> bool:
    return limit.settings.get("per") == "recording" or limit.section in _FROM_ANSWERS
