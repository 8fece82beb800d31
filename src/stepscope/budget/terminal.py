"""A budget's verdicts: a line for each limit, with the reason under those that fail."""

from itertools import groupby
from typing import Any

from rich.cells import cell_len

from stepscope.model.answer import Answer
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
    recordings = [(key, list(group)) for key, group in groupby(rows, lambda row: (row["run"], row["span"]))]
    for (run, span), group in recordings:
        if len(recordings) > 1:
            screen.line((say("{run}, span {span}", run=run, span=span), "bold cyan"))
        _draw_limits(screen, group)
        screen.line()
    counts = {status: sum(row["status"] == status for row in rows) for status in _STATUSES}
    if answer.passed:
        screen.line((say("Within budget: {limits} passed.", limits=counted(len(rows), "limit")), "bold green"))
    else:
        parts = (say("{count} {status}", count=n, status=_STATUSES[status][0]) for status, n in counts.items() if n)
        screen.line((say("The check failed: {counts}.", counts=joined(", ", parts)), "bold red"))
    if warned := sum(bool(row["warning"]) for row in rows):
        screen.line((say("See the warning under {limits}.", limits=counted(warned, "limit")), "bold yellow"))
    screen.notes(answer.notes)


def _draw_limits(screen: Screen, rows: list[dict[str, Any]]) -> None:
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
