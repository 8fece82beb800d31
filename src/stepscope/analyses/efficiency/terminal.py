"""The layout of `efficiency`: the mean device's figures and waterfall, then what is furthest from the floor."""

from stepscope.analyses.efficiency.words import PART_NAMES, decode_sentence, figures
from stepscope.model.answer import Answer, Table
from stepscope.model.message import say
from stepscope.model.units import duration, percent
from stepscope.render.screen import Cell, Screen

_BAR = 40


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    if not len(answer["job"]):
        screen.line(say("Nothing to show."))
    for job in answer["job"].rows():
        if len(answer["job"]) > 1:
            screen.line()
            screen.recording_title(job["run"], job["span"])
        if job["devices"] > 1:
            screen.line(say("The mean of {count} workers or devices.", count=job["devices"]))
        rows: list[list[Cell]] = [[(label, "bold"), value, (remark, "dim")] for label, value, remark in figures(job)]
        screen.grid(rows, [False, True, False], headed=False)
        screen.line()
        _draw_waterfall(screen, answer, job["step_ns"], job["run"], job["span"])
    if len(set(answer["modes"].columns["mode"])) > 1:
        _draw_table(screen, say("By mode"), answer["modes"], top)
    if len(answer["decode"]) == 1:
        screen.line()
        screen.paragraph("", decode_sentence(answer["decode"].rows()[0]))
    else:
        _draw_table(screen, say("Decode against its bound"), answer["decode"], top)
    if len(answer["efficiency"]) > 1:
        _draw_table(screen, say("Each device"), answer["efficiency"], top)
    _draw_table(screen, say("Distance from the floor"), answer["calls"], top)
    screen.notes(answer.notes)


def _draw_waterfall(screen: Screen, answer: Answer, step: int, run: str, span: int) -> None:
    block = "█" if screen.is_unicode else "#"
    rows: list[list[Cell]] = [[(say("Measured step"), "bold"), duration(step), percent(1), block * _BAR]]
    for row in answer["waterfall"].where(run=run, span=span):
        left = round(_BAR * row["remaining_ns"] / max(step, 1))
        bar = " " * left + block * (round(_BAR * (row["remaining_ns"] + row["time_ns"]) / max(step, 1)) - left)
        rows.append([PART_NAMES[row["part"]], duration(row["time_ns"]), percent(row["share"]), bar])
    screen.grid(rows, [False, True, True, False], headed=False)


def _draw_table(screen: Screen, title: str, table: Table, top: int | None) -> None:
    if len(table):
        screen.line()
        screen.line((title, "bold cyan"))
        screen.table(table, top)
