"""Finds the name that a glob which fits nothing was probably meant to fit."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

_SHORTEST_WORD = 4  # `mm` and `bmm` are one slip apart, and both are real
_LONGEST_PATTERN = 120
_MOST_CANDIDATES = 200


def near_miss(pattern: str, names: Sequence[str]) -> str | None:
    """The shortest name that fits but for case, the pattern's syntax, a missing star or namespace, or one slip."""
    glob = _as_glob(pattern)
    word = max(re.split(r"[*?]", glob.rpartition("::")[2]), key=len)
    if not word or len(glob) > _LONGEST_PATTERN:
        return None
    # One slip leaves an end of the word whole.
    half = max((len(word) - 1) // 2, 1)
    head, tail = word[:half].lower(), word[-half:].lower()
    candidates = sorted((name for name in names if head in name.lower() or tail in name.lower()), key=len)
    whole_words = re.compile(rf"(?<![A-Za-z0-9]){re.escape(glob.strip('*'))}(?![a-z0-9])")
    for name in candidates:
        if fnmatchcase(name.lower(), glob.lower()) or whole_words.search(name):
            return name
    slips = list(_slips(glob)) if len(word) >= _SHORTEST_WORD else []
    return next((name for name in candidates[:_MOST_CANDIDATES] if any(fnmatchcase(name, s) for s in slips)), None)


def _as_glob(pattern: str) -> str:
    """The glob that a regular expression or an SQL `like` pattern stands for."""
    return re.sub(r"\.[*+]|%", "*", pattern).removeprefix("^").removesuffix("$").replace("\\", "")


def _slips(glob: str) -> Iterator[str]:
    """The globs one slip away. Another digit or capital makes another name, as in `conv3d` and `DtoD`."""
    for at, character in enumerate(glob):
        before, after = glob[:at], glob[at + 1 :]
        if character in "*?[]":
            continue
        yield f"{before}[!0-9]{character}{after}"
        if after[:1].isalpha():
            yield before + after[0] + character + after[1:]
        if not (character.isdigit() or character.isupper()):
            yield before + after
            yield f"{before}[!0-9]{after}"
    yield glob + "[!0-9]"
