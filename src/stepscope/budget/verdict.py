"""Combines every worker's readings of a limit into one row of the result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stepscope.budget.events import Unmatched
from stepscope.budget.evidence import Reading
from stepscope.budget.format import Limit
from stepscope.model import units
from stepscope.model.answer import Schema
from stepscope.model.message import joined, say, sentences

LIMITS = Schema.of(
    "limits",
    "Each limit of the budget, for each recording. The worst worker decides.",
    limit=("text", "The limit's `name`, or else its kind and what it is about."),
    status=("text", "`passed`, `breached`, or `unmeasured`, which fails too."),
    measured=("text", "The worst worker's figure, for people."),
    allowed=("text", "The bounds, for people."),
    worker=("text", "The worker that decided."),
    detail=("text", "What the figure rests on, or why there is none and how to record it."),
    value=("number", "The worst worker's figure; unknown unless it can be relied on."),
    unit=("text", "That of the value and the bounds: `ns`, `bytes`, `share`, `count` or `number`."),
    min=("number", "The least that is allowed."),
    max=("number", "The most that is allowed."),
    section=("text", "The kind of limit, as the file spells it."),
    line=("id", "The line of the budget on which the limit starts."),
    run=("text", "The recording's run."),
    span=("id", "The recording's span."),
    warning=("text", "Why a limit that passed may not check what was meant, such as a misspelt pattern."),
)
TABLES = (LIMITS,)
_SEVERITY = ("passed", "unmeasured", "breached")


def verdict(limit: Limit, readings: Sequence[tuple[str | None, Reading]], unread: str | None) -> dict[str, Any]:
    """`readings` are by worker; `unread` says that some worker may be missing from them."""
    if all(isinstance(reading, Unmatched) or reading.value is None for _, reading in readings):
        readings = [(name, replace(each, doubt=each.doubt or each.basis)) for name, each in readings]
    least, most = (limit.bounds.get(key, limit.bounds.get("equals")) for key in ("min", "max"))
    judged = [(*_judged(limit, reading, least, most), name, reading) for name, reading in readings]
    status, excess, worker, reading = max(judged, key=lambda each: (_SEVERITY.index(each[0]), each[1]))
    detail = reading.basis
    if status == "unmeasured":
        detail = reading.doubt or ""
    elif status == "passed" and unread:
        status, worker, detail = "unmeasured", None, unread
    elif status == "breached":
        detail = _breach(limit, reading, excess, most)
    alike, everyone = ({name for each, _, name, _ in judged if each in wanted} for wanted in ((status,), _SEVERITY))
    if status != "passed" and len(alike) > 1:
        detail = sentences(detail, say("({count} of {workers} workers)", count=len(alike), workers=len(everyone)))
    value = None if status == "unmeasured" else reading.value
    return {
        "limit": limit.name,
        "status": status,
        "measured": None if value is None else _shown(value, limit),
        "allowed": _allowed(limit),
        "worker": worker,
        "detail": detail or None,
        "value": None if value is None or isinstance(value, str) else float(value),
        "unit": limit.dimension,
        "min": None if least is None else float(least),
        "max": None if most is None else float(most),
        "section": limit.section,
        "line": limit.line,
        "warning": next((each.warning for _, each in readings if each.warning and status == "passed"), None),
    }


def _judged(limit: Limit, reading: Reading, least: float | None, most: float | None) -> tuple[str, float]:
    """The status, and how far outside its bounds the value is: negative if inside."""
    value = reading.value
    if value is None:
        return "unmeasured", 0
    if isinstance(value, str):
        return "unmeasured" if reading.doubt else "passed" if value == limit.equal_text else "breached", 0
    over = [] if most is None else [value - most]
    excess = max(over + ([] if least is None else [least - value]))
    if reading.doubt and not (reading.is_lower_bound and over and over[0] > 0):
        return "unmeasured", 0
    return "breached" if excess > 0 else "passed", excess


def _breach(limit: Limit, reading: Reading, excess: float, most: float | None) -> str:
    if isinstance(reading.value, str | None) or limit.section.startswith("forbidden"):
        return reading.basis
    amount = _shown(excess, limit)
    is_over = most is not None and reading.value > most
    by = say("over by {amount}", amount=amount) if is_over else say("under by {amount}", amount=amount)
    return joined("; ", [by, reading.basis, reading.doubt or ""])


def _shown(value: float | str, limit: Limit) -> str:
    if isinstance(value, str):
        return value[:200]
    if show := {"ns": units.duration, "bytes": units.size, "share": units.percent}.get(limit.dimension):
        return show(value)
    return f"{value:,.0f}" if abs(value) < 1e15 and value == int(value) else f"{value:,.10g}"


def _allowed(limit: Limit) -> str:
    if limit.equal_text is not None:
        return limit.equal_text
    shown = {key: _shown(value, limit) for key, value in limit.bounds.items()}
    if limit.section.startswith("forbidden") or "equals" in shown:
        return next(iter(shown.values()))
    if len(shown) == 2:
        return say("{least} to {most}", least=shown["min"], most=shown["max"])
    return say("at most {most}", most=shown["max"]) if "max" in shown else say("at least {least}", least=shown["min"])
