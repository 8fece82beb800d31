"""Runs every rule on one rank."""

from collections.abc import Sequence
from dataclasses import replace

from stepscope.findings.advice import advice_for
from stepscope.findings.candidate import Candidate, Case
from stepscope.findings.registry import rules
from stepscope.model.message import say, sentences
from stepscope.sources import plugins

_HOW_TO_GET_A_LINE = say("For the line, record with `stepscope record --stacks`, or with_stack=True.")

Proposals = dict[str, Candidate]


def proposals(case: Case) -> tuple[Proposals, list[str]]:
    """Candidates by code, and a note for each plug-in's rule that failed. Figures known to be wrong give none."""
    found, failures, capture = {}, list[str](), case.trace.capture
    cases = {False: case, True: replace(case, with_slow_steps=True)}
    cases[True] = case if len(cases[True].steps) == len(case.steps) else cases[True]  # to share what is derived
    for code, rule in rules().items() if case.step_ns and not case.rank.lacking else ():
        try:
            if each := rule.propose(cases[rule.is_sporadic]):
                advice = each.advice or advice_for(case.trace, code, rule.advice)
                if each.lacks_stacks and capture.framework == "pytorch" and "stacks" not in capture.enabled_options:
                    advice = sentences(advice, _HOW_TO_GET_A_LINE)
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
