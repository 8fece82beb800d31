"""Expectations, and the cursor that they move through a text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Literal

from stepscope.model.highlight import Span

Verb = Literal["check", "check_next", "check_same", "check_not", "check_count", "check_dag", "check_regex"]


@dataclass(frozen=True)
class Expectation:
    verb: Verb
    text: str
    number: int  # its place in the chain, from 1
    count: int = 1
    exactly: bool = False

    def __str__(self) -> str:
        count = f", {self.count}{', exactly=True' * self.exactly}" if self.verb == "check_count" else ""
        return f"{self.verb}({self.text!r}{count})"

    @property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(self.text if self.verb == "check_regex" else re.escape(self.text), re.MULTILINE)

    @property
    def forbids(self) -> bool:
        return self.verb == "check_not" or self.exactly


@dataclass
class Mismatch(Exception):
    expectation: Expectation
    reason: str
    previous: Span  # the last match; matching stopped at its end
    culprit: Span | None = None  # an occurrence in the wrong place
    counted: int = 0  # how many `check_count` found, if too few


def match(expectations: Sequence[Expectation], text: str) -> None:
    """Raises a Mismatch for the first expectation that `text` does not meet."""
    previous, forbidden = (0, 0), list[Expectation]()
    for group in _groups(expectations):
        first = group[0]
        if first.verb != "check_not" and first.count:
            spans = [span for expectation in group for span in _find(expectation, text, previous)]
            _forbid(forbidden, text, previous, min(spans)[0])
            previous, forbidden = max(spans, key=lambda span: span[1]), []
        if first.forbids:
            forbidden.append(first)
    _forbid(forbidden, text, previous, len(text))


def _groups(expectations: Sequence[Expectation]) -> Iterator[list[Expectation]]:
    """Consecutive `check_dag`s share a starting point; any other expectation stands alone."""
    for is_unordered, run in groupby(expectations, lambda expectation: expectation.verb == "check_dag"):
        members = list(run)
        yield from [members] if is_unordered else ([expectation] for expectation in members)


def _find(expectation: Expectation, text: str, previous: Span) -> tuple[Span, Span]:
    """The first and the last span that meet the expectation after `previous`. Raises a Mismatch if there are none."""
    start = previous[1]
    if expectation.verb == "check_next" and not (start := text.find("\n", start) + 1):
        raise Mismatch(expectation, "there is no next line", previous)
    spans = (found.span() for found in expectation.pattern.finditer(text, start))
    if (first := next(spans, None)) is None:
        raise Mismatch(expectation, "it is not found" + " after the last match" * (previous[1] > 0), previous)
    if expectation.verb in ("check_next", "check_same") and text.find("\n", start, first[0]) >= 0:
        line = expectation.verb.removeprefix("check_")
        raise Mismatch(expectation, f"it is not on the {line} line", previous, first)
    last, seen = first, 1
    for last in islice(spans, expectation.count - 1):  # noqa: B007
        seen += 1
    if seen < expectation.count:
        raise Mismatch(expectation, f"only {seen} of {expectation.count} are found", last, counted=seen)
    return first, last


def _forbid(forbidden: list[Expectation], text: str, previous: Span, end: int) -> None:
    for expectation in forbidden:
        if extra := text.count(expectation.text, previous[1], end):
            start = text.find(expectation.text, previous[1], end)
            reason = f"there are {expectation.count + extra}" if expectation.exactly and expectation.count else None
            raise Mismatch(expectation, reason or "it is found", previous, (start, start + len(expectation.text)))
