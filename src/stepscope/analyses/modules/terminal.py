"""The layout of `modules`: an indented tree."""

from stepscope.model.answer import Answer, Row, grouped
from stepscope.model.message import say
from stepscope.model.units import duration
from stepscope.render.cells import TIMES, short_path
from stepscope.render.screen import Screen


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    recordings = grouped(answer["modules"].rows(), "run", "span")
    for rows in recordings:
        if len(recordings) > 1:
            screen.recording_title(rows[0]["run"], rows[0]["span"])
        _draw_tree(screen, rows, top or len(rows))
        screen.line()
    if len(outside := answer["outside"]):
        screen.line((say("Outside any module"), "bold cyan"))
        screen.table(outside, None)
    if not recordings:
        screen.line(say("No modules to show."))
    screen.notes(answer.notes)


def _draw_tree(screen: Screen, rows: list[Row], top: int) -> None:
    is_tree = _is_tree(rows)
    shown = _heaviest(rows, top) if is_tree else rows[:top]
    times = [key for key in TIMES if any(row[key] is not None for row in shown)]
    grid: list[list[str]] = [[say("module"), say("calls"), *(TIMES[key] for key in times)]]
    path_width = screen.width - 14 * len(times) - 8
    for row in shown:
        name = "  " * row["depth"] + row["name"] if is_tree else short_path(row["path"], path_width)
        grid.append([name, f"{row['calls']:,}", *("-" if row[key] is None else duration(row[key]) for key in times)])
    screen.grid(grid, [False] + [True] * (len(times) + 1))
    if hidden := len(rows) - len(shown):
        lighter, later = say("{count:,} lighter modules", count=hidden), say("{count:,} more modules", count=hidden)
        screen.line((say("{modules}: use --top, --depth or --search", modules=lighter if is_tree else later), "dim"))


def _is_tree(rows: list[Row]) -> bool:
    """Whether each row still follows its parent, which sorting and searching can undo."""
    above = [""]
    for row in rows:
        if row["depth"] >= len(above) or row["path"] != above[row["depth"]] + row["name"]:
            return False
        above[row["depth"] + 1 :] = [row["path"] + "/"]
    return True


def _heaviest(rows: list[Row], top: int) -> list[Row]:
    """The `top` slowest modules, in order. They form a tree, since a module's time includes its children's."""

    def weight(index: int) -> list[int]:
        row = rows[index]
        return [(row[f"{side}_total_ns"] or 0) + (row[f"backward_{side}_total_ns"] or 0) for side in ("device", "host")]

    return [rows[index] for index in sorted(sorted(range(len(rows)), key=weight, reverse=True)[:top])]
