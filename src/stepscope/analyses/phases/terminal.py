"""The layout of `phases`."""

from dataclasses import replace

from stepscope.model.answer import Answer
from stepscope.render.screen import Screen, draw_tables


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    """`event_phases` repeats `event_types` cell by cell, and so is only shown when asked for."""
    tables = [table for table in answer.tables if table.schema.name != "event_phases"]
    draw_tables(screen, replace(answer, tables=tables), top)
