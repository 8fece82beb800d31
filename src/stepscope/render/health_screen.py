"""The layout of `health`."""

from typing import Any

from stepscope.model.answer import Answer
from stepscope.model.units import counted
from stepscope.render.highlight import underlined
from stepscope.render.screen import Screen

LEVEL_STYLES = {"warning": "bold yellow", "note": "cyan", "missing": "dim"}
_SEVERITY_STYLES = {"repaired": "bold green", "lost": "bold red", "suspect": "bold yellow"}


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    for index, trace in enumerate(answer["traces"].rows()):
        damage, repairs, checks = (
            answer[name].where(trace_id=trace["trace_id"]) for name in ("damage", "repairs", "checks")
        )
        if index:
            screen.line()
        verdict = f"damaged in {counted(sum(row['count'] for row in damage), 'place')}" if damage else "no damage"
        screen.line((trace["path"], "bold"), f": {counted(trace['events'], 'event')}, {verdict}")
        for row in damage:
            _draw_damage(screen, row, [each for each in repairs if each["kind"] == row["kind"]][:top])
        screen.line()
        if not any(check["level"] == "warning" for check in checks):
            screen.line(("ok       ", "green"), "No trust check failed.")
        for check in checks:
            label = (f"{check['level']:9}", LEVEL_STYLES[check["level"]])
            screen.paragraph(label, check["message"], (f" {check['advice']}" if check["advice"] else "", "dim"))
    screen.notes(answer.notes)


def _draw_damage(screen: Screen, damage: dict[str, Any], repairs: list[dict[str, Any]]) -> None:
    screen.line()
    severity = (damage["severity"], _SEVERITY_STYLES[damage["severity"]])
    screen.paragraph("", (damage["kind"], "bold"), f" ({damage['count']:,}, ", severity, f"). {damage['remedy']}")
    for repair in repairs:
        screen.line((f"  line {repair['line']}, column {repair['column']} (byte {repair['offset']})", "dim"))
        line, underline = underlined(repair["before"].lstrip(), repair["text"], repair["after"], screen.width - 4)
        screen.line("    ", line)
        screen.line("    ", (underline, "red"))
    if repairs and damage["count"] > len(repairs):
        screen.line((f"  {damage['count'] - len(repairs):,} more: use --top, or --format csv --table repairs", "dim"))
