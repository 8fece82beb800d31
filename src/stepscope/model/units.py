"""Numbers as people read them."""

from collections.abc import Iterable
from itertools import groupby

from stepscope.model.message import Message, say, term

UNKNOWN_TEXT = term("unknown")


def _scaled(value: float, units: tuple[str, ...], base: int) -> str:
    for unit in units:
        if abs(value) < 999.5 or unit == units[-1]:
            break
        value /= base
    decimals = 0 if unit == units[0] or abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:,.{decimals}f} {unit}"


def duration(ns: float | None) -> str:
    if ns is None:
        return UNKNOWN_TEXT
    return _scaled(ns, ("ns", "us", "ms", "s"), 1000) if ns else "0"


def size(count: float | None) -> str:
    return UNKNOWN_TEXT if count is None else _scaled(count, ("B", "KiB", "MiB", "GiB", "TiB"), 1024)


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN_TEXT
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def counted(count: int, noun: str, plural: str | None = None) -> Message:
    """Such as "1 step" or "2,000 steps". The plural is the key in the translation catalogues."""
    plural = plural or noun + "s"
    return Message.of(f"{count:,} {noun if count == 1 else plural}", "{count:,} " + plural, {"count": count})


def share_of(part: int | None, whole: int | None) -> float | None:
    return None if part is None or not whole else part / whole


def ranged(value: float, low: float, high: float) -> Message:
    """A modelled duration, with its range."""
    return say("{time} ({low} to {high})", time=duration(value), low=duration(low), high=duration(high))


def number_ranges(numbers: Iterable[int]) -> list[str]:
    """Each run of consecutive numbers, such as "0-3" and "8"."""
    runs = ([each for _, each in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda at: at[1] - at[0]))
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
