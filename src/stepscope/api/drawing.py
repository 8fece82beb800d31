"""Which layout each command's answer has in a terminal."""

from importlib import import_module
from typing import IO

from stepscope.engine.registry import ANALYSES
from stepscope.model.answer import Answer, Table
from stepscope.render.screen import Screen, draw_tables

_QUERY_ROWS = 40


def layout_of(command: str) -> str | None:
    """The module of `render` that draws it as more than its tables."""
    return ANALYSES[command].layout if command in ANALYSES else "diff_screen" if command == "diff" else None


def draw(file: IO[str], command: str, answer: Answer, language: str, only: Table | None, top: int | None) -> None:
    screen = Screen(file, language)
    rows = top or (ANALYSES[command].top if command in ANALYSES else None)
    if only is not None or command == "sql":
        table = answer.tables[0] if only is None else only
        screen.table(table, top or (_QUERY_ROWS if screen.is_terminal else None), cut=screen.is_terminal)
    elif command == "check":
        from stepscope.budget import terminal as check_screen

        check_screen.draw(screen, answer)
    elif command in ("ls", "find"):
        from stepscope.api.files_terminal import draw_listing, draw_matches

        (draw_listing if command == "ls" else draw_matches)(screen, answer, top)
    elif layout := layout_of(command):
        import_module(f"stepscope.render.{layout}").draw(screen, answer, rows)
    else:
        draw_tables(screen, answer, rows, is_asked=bool(top))
