"""A failed expectation in words: where matching stopped, and the nearest candidate."""

import heapq
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher

from stepscope.model.display import printable
from stepscope.model.highlight import Span, underlined
from stepscope.testing.matching import Mismatch

_WIDTH = 108
_LINES_AFTER = 3
_REACH = 1 << 20  # characters each side of the cursor that are searched for something similar
_COMPARED = 2000  # characters of a line, or of an expectation
_SHORTLIST = 20
_LEAST_LIKENESS = 0.6


def explained(mismatch: Mismatch, text: str, total: int, distinct_lines: Iterable[str] = ()) -> str:
    """The text of a failure. With `distinct_lines`, the whole text is searched for a similar line, however long."""
    expectation, previous = mismatch.expectation, mismatch.previous
    parts = [f"{expectation} failed (check {expectation.number} of {total}): {mismatch.reason}"]
    if previous == (0, 0):
        parts += ["Matching stopped at the start:", *_lines_from(text, 0)]
    else:
        parts += _shown("Matching stopped after this match", text, previous)
        parts += _lines_from(text, _end_of_line(text, previous[1] - 1) + 1)
    if mismatch.culprit:
        parts += _shown(
            "It is here" if expectation.forbids else "The nearest candidate is later", text, mismatch.culprit
        )
    elif candidate := _candidate(mismatch, text, distinct_lines):
        parts += _shown(candidate[0], text, candidate[1])
    else:
        parts.append("Nothing else resembles it.")
    return "\n".join(parts)


def _candidate(mismatch: Mismatch, text: str, distinct_lines: Iterable[str]) -> tuple[str, Span] | None:
    expectation, (_, cursor) = mismatch.expectation, mismatch.previous
    wanted = expectation.text
    if expectation.verb == "check_regex":
        if earlier := expectation.pattern.search(text):
            return "The nearest candidate comes too early", earlier.span()
    elif not mismatch.counted and (start := text.rfind(wanted)) >= 0:
        return "The nearest candidate comes too early", (start, start + len(wanted))
    lines = distinct_lines or [
        *text[cursor : cursor + _REACH].split("\n"),
        *text[max(cursor - _REACH, 0) : cursor].split("\n"),
    ]
    # What `check_count` has already counted is no candidate for the one that it lacks.
    if not (similar := _most_similar(wanted, (line for line in dict.fromkeys(lines) if wanted not in line))):
        return None
    line, (first, end) = similar
    start = later if (later := text.find(line, cursor)) >= 0 else text.rfind(line)
    return "The nearest candidate is similar", (start + first, start + end)


def _most_similar(wanted: str, lines: Iterable[str]) -> tuple[str, Span] | None:
    wanted = wanted[:_COMPARED].lower()
    pairs = {wanted[index : index + 2] for index in range(max(len(wanted) - 1, 1))}

    def shared(line: str) -> int:
        return sum(map(line[:_COMPARED].lower().__contains__, pairs))

    best, found = _LEAST_LIKENESS, None
    for line in heapq.nlargest(_SHORTLIST, lines, key=shared):
        lowered = line[:_COMPARED].lower()
        anchor = SequenceMatcher(None, wanted, lowered, autojunk=False).find_longest_match()
        start = max(anchor.b - anchor.a, 0)
        end = min(start + len(wanted), len(line))
        if (likeness := SequenceMatcher(None, wanted, lowered[start:end]).ratio()) > best:
            best, found = likeness, (line, (start, end))
    return found


def _shown(title: str, text: str, span: Span) -> list[str]:
    """The title, and the span's last line with its underline."""
    start, end = span
    line_start = text.rfind("\n", 0, max(end - 1, start)) + 1
    start = max(start, line_start)
    line_end = _end_of_line(text, start)
    before, after = text[max(line_start, start - 4 * _WIDTH) : start], text[end : min(line_end, end + 4 * _WIDTH)]
    line, underline = underlined(_plain(before), _plain(text[start : min(end, line_end)]), _plain(after), _WIDTH)
    number = text.count("\n", 0, start) + 1
    return [f"{title}, on line {number}:", _numbered(number, line), _numbered("", underline, " ")]


def _lines_from(text: str, start: int) -> Iterator[str]:
    first = text.count("\n", 0, start) + 1
    for number in range(first, first + _LINES_AFTER):
        if start >= len(text):
            yield _numbered("", "(the end)", " ")
            return
        end = _end_of_line(text, start)
        yield _numbered(number, _plain(text[start : min(end, start + _WIDTH)]) + "…" * (end - start > _WIDTH))
        start = end + 1


def _end_of_line(text: str, position: int) -> int:
    return end if (end := text.find("\n", position)) >= 0 else len(text)


def _plain(text: str) -> str:
    return printable(text.removesuffix("\r").replace("\t", " "))


def _numbered(number: int | str, line: str, rule: str = "|") -> str:
    return f"{number:>9} {rule} {line}"
