"""A budget's verdicts: a line for each limit, with the reason under those that fail."""

from typing import Any

from rich.cells import cell_len

from stepscope.model.answer import Answer, grouped
from stepscope.model.display import printable
from stepscope.model.message import joined, say, term
from stepscope.model.units import counted
from stepscope.render.messages import in_language
from stepscope.render.screen import Screen

_STATUSES = {
    "passed": (term("passed"), "green"),
    "breached": (term("breached"), "bold red"),
    "unmeasured": (term("unmeasured"), "bold yellow"),
}
_WIDEST_NAME = 44


def draw(screen: Screen, answer: Answer, _top: int | None) -> None:
    rows = answer["limits"].rows()
    draw_limits(screen, rows)
    screen.line((verdict_of(answer), "bold green" if answer.passed else "bold red"))
    if warned := sum(bool(row["warning"]) for row in rows):
        screen.line((say("See the warning under {limits}.", limits=counted(warned, "limit")), "bold yellow"))
    screen.notes(answer.notes)


def verdict_of(answer: Answer) -> str:
    statuses = answer["limits"].columns["status"]
    if answer.passed:
        return say("Within budget: {limits} passed.", limits=counted(len(statuses), "limit"))
    counts = [(word, statuses.count(status)) for status, (word, _) in _STATUSES.items()]
    parts = (say("{count} {status}", count=count, status=word) for word, count in counts if count)
    return say("The check failed: {counts}.", counts=joined(", ", parts))


def draw_limits(screen: Screen, rows: list[dict[str, Any]]) -> None:
    recordings = grouped(rows, "run", "span")
    for group in recordings:
        if len(recordings) > 1:
            screen.recording_title(group[0]["run"], group[0]["span"])
        _draw_recording(screen, group)
        screen.line()


def _draw_recording(screen: Screen, rows: list[dict[str, Any]]) -> None:
    status_width = max(cell_len(in_language(_STATUSES[row["status"]][0], screen.language)) for row in rows) + 2
    names = [printable(row["limit"]) for row in rows]
    name_width = min(max(map(cell_len, names)), _WIDEST_NAME)
    for row, name in zip(rows, names, strict=True):
        word, style = _STATUSES[row["status"]]
        figures = say(
            "{measured}, allowed {allowed}", measured=row["measured"] or term("unknown"), allowed=row["allowed"]
        )
        worker = row["worker"] and (f"  [{row['worker']}]", "dim")
        label = (screen.padded(word, status_width), style)
        screen.paragraph(label, (screen.padded(name, name_width) + "  ", "bold"), figures, worker or "")
        if row["detail"]:
            screen.paragraph(" " * (status_width + 2), (row["detail"], "dim" if row["status"] == "passed" else ""))
        if row["warning"]:
            screen.paragraph(" " * (status_width + 2), (say("Warning: {text}", text=row["warning"]), "bold yellow"))
