"""Suggests the valid word that is closest to a misspelt one."""

from collections.abc import Iterable
from difflib import get_close_matches


def nearest(word: str, valid: Iterable[str], least: float = 0.6) -> str | None:
    """The most similar in any case, if its similarity, from 0 to 1, is at least `least`."""
    spellings = {each.lower()[:200]: each for each in valid}
    return next((spellings[each] for each in get_close_matches(word.lower()[:200], spellings, 1, least)), None)
