"""The layouts of `ls` and `find`."""

from itertools import groupby

from rich.text import Text

from stepscope.model.answer import Answer
from stepscope.model.display import printable
from stepscope.model.units import size
from stepscope.render.screen import Cell, Screen


def draw_matches(screen: Screen, answer: Answer, top: int | None) -> None:
    """Paths are never shortened, so that they can be copied."""
    for row in answer["matches"].rows(top):
        screen.line(row["path"], (f"  {row['matches']:,} x {row['example'][:80]}" if row["matches"] else "", "dim"))
    screen.notes(answer.notes)


def draw_listing(screen: Screen, answer: Answer, top: int | None) -> None:
    for index, (run, files) in enumerate(groupby(answer["files"].rows(top), lambda row: row["run"])):
        rows = list(files)
        if index:
            screen.line()
        screen.line((run, "bold cyan"))
        grid: list[list[Cell]] = [["  span", "worker", "rank", "format", "size", "file"]]
        for row in (row for row in rows if row["format"]):
            rank = "-" if row["rank"] is None else f"{row['rank']} ({row['rank_source']})"
            file = Text(
                printable(row["path"].rpartition("/")[2]) + " (twin)" * (row["status"] == "twin"),
                "dim" * (row["status"] == "twin"),
            )
            grid.append([str(row["span"]), row["worker"], rank, row["format"], size(row["size_bytes"]), file])
        if len(grid) > 1:
            screen.grid(grid, [True, False, False, False, True, False], cut=screen.is_terminal)
        for row in (row for row in rows if not row["format"]):
            label = (f"  {row['status']}: ", "bold red" if row["status"] == "error" else "dim")
            screen.paragraph(label, row["path"].rpartition("/")[2], (f": {row['reason']}", "dim"))
    screen.notes(answer.notes)
