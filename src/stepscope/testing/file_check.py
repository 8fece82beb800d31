"""Ordered expectations on a text, or on a trace's events."""

import os
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

from stepscope.model.errors import UsageError
from stepscope.testing.explaining import explained
from stepscope.testing.matching import Expectation, Mismatch, Verb, match
from stepscope.testing.unrun import expect_run

if TYPE_CHECKING:
    from stepscope.testing.listing import EventListing


class FileCheck:
    """A chain of checks, each searching on from the last match, as in `torch.testing.FileCheck`.

    FileCheck().check("aten::linear").check_not("aten::copy_").check("aten::relu").run(run)
    """

    def __init__(self) -> None:
        self._expectations: list[Expectation] = []
        caller = sys._getframe(1)
        self._mark_used = expect_run(self, caller.f_code.co_filename, caller.f_lineno)

    def __repr__(self) -> str:
        return ".".join(["FileCheck()", *map(str, self._expectations)])

    def check(self, text: str) -> Self:
        """`text` occurs after the last match."""
        return self._add("check", text)

    def check_next(self, text: str) -> Self:
        """`text` occurs on the line after the last match."""
        return self._add("check_next", text)

    def check_same(self, text: str) -> Self:
        """`text` occurs later on the line of the last match."""
        return self._add("check_same", text)

    def check_not(self, text: str) -> Self:
        """`text` does not occur between the last match and the next, or the end."""
        return self._add("check_not", text)

    def check_count(self, text: str, count: int, exactly: bool = False) -> Self:
        """`text` occurs `count` times after the last match; if `exactly`, not again before the next, or the end."""
        if isinstance(count, bool) or not hasattr(count, "__index__") or count < 0:
            self._refuse(f"count must be a whole number from 0, not {count!r}")
        if count == 0 and not exactly:
            self._refuse("at least 0 occurrences cannot fail: pass exactly=True, or use check_not")
        return self._add("check_count", text, int(count), bool(exactly))

    def check_dag(self, text: str) -> Self:
        """`text` occurs after the last match, in any order among the `check_dag`s beside it."""
        return self._add("check_dag", text)

    def check_regex(self, pattern: str) -> Self:
        """Python's regular expression matches after the last match. `^` and `$` match at each line."""
        return self._add("check_regex", pattern)

    def run(
        self,
        subject: Any,
        *,
        kind: str | list[str] | None = None,
        track: str | None = None,
        outermost: bool = False,
        order: Literal["time", "launch"] = "time",
    ) -> None:
        """Raises AssertionError unless `subject` meets the checks.

        It is text, a torch graph, a `Run`, or a `pathlib.Path` to traces. Each trace must meet them, as one line per
        event: "KIND NAME [SHAPES] on TRACK". `kind` and `track` (a glob) choose events, `outermost` drops those inside
        other chosen ones, and `order="launch"` puts device work where it was launched rather than where it ran.
        """
        __tracebackhide__ = True
        self._mark_used()
        if not self._expectations:
            raise UsageError("this FileCheck has no checks, so it cannot fail")
        if not isinstance(subject, str) and not _is_graph(subject):
            from stepscope.testing.listing import listings

            for listing in listings(subject, kind, track, outermost, order):
                self._run_on_trace(listing)
        elif (kind, track, outermost, order) != (None, None, False, "time"):
            raise UsageError("kind, track, outermost and order are for a Run or a pathlib.Path; a str is read as text")
        elif isinstance(subject, str) and _names_a_file(subject):
            raise UsageError(
                f"a str is read as text, but {subject!r} is also a path: "
                "pass pathlib.Path(...) to check the traces there, or end it with a newline to check the text"
            )
        else:
            self._run_on_text(str(subject))

    def _run_on_text(self, text: str, distinct_lines: Iterable[str] = (), footer: str = "") -> None:
        __tracebackhide__ = True
        try:
            match(self._expectations, text)
        except Mismatch as mismatch:
            raise AssertionError(explained(mismatch, text, len(self._expectations), distinct_lines) + footer) from None

    def _run_on_trace(self, listing: "EventListing") -> None:
        __tracebackhide__ = True
        for expectation in self._expectations:
            if untimed := next(filter(expectation.pattern.search, listing.untimed_lines), None):
                raise AssertionError(f"{expectation} cannot be settled: {untimed!r} has no time in {listing.source}")
        self._run_on_text(listing.text, listing.distinct_lines, f"\nThe lines are the events of {listing.source}")
        if listing.is_cut and (absence := next((each for each in self._expectations if each.forbids), None)):
            raise AssertionError(f"{absence} cannot be settled: events were lost from the end of {listing.source}")

    def _add(self, verb: Verb, text: str, count: int = 1, exactly: bool = False) -> Self:
        if not isinstance(text, str) or not text:
            self._refuse(f"{verb} takes some text, not {text!r}")
        expectation = Expectation(verb, text, len(self._expectations) + 1, count, exactly)
        try:
            _ = expectation.pattern
        except re.error as error:
            self._refuse(f"{expectation} is not a regular expression: {error}")
        self._expectations.append(expectation)
        return self

    def _refuse(self, reason: str) -> NoReturn:
        self._mark_used()
        raise UsageError(reason) from None


def _is_graph(subject: object) -> bool:
    """Whether it is a TorchScript or FX graph, without importing torch."""
    return type(subject).__name__ == "Graph" and type(subject).__module__.partition(".")[0] == "torch"


def _names_a_file(text: str) -> bool:
    """Whether the text is a file's path, which as text would pass every `check_not`."""
    return "\n" not in text and text.strip("./") != "" and os.path.exists(text)
