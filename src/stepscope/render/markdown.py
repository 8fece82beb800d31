"""Any answer as GitHub's Markdown. It follows the terminal's layout, so an analysis needs no second one."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.text import Text

from stepscope.model.answer import Column, Schema, Table
from stepscope.model.highlight import underlined
from stepscope.model.message import Message, joined, say, term
from stepscope.render import cells
from stepscope.render.markdown_text import fenced, in_cell, inline
from stepscope.render.messages import ENUMERATED, heading, table_title, translate
from stepscope.render.screen import Cell, Screen

_LONGEST_CELL, _LONGEST_NAME = 100, 600
_MOST_IN_FULL = 8
_HEADING_STYLE = "bold cyan"


class _Label(Message):
    """What `padded` returns: it starts an item of a list, or if blank continues one."""


class MarkdownScreen(Screen):
    """Labelled lines become a list, indented ones continue their item, and grids become tables."""

    findings_in_full = _MOST_IN_FULL

    def __init__(self, language: str = "en", reword: Callable[[str], str] = str) -> None:
        super().__init__(None, language)
        self.width, self.is_terminal, self.is_unicode = 200, False, True
        self.blocks: list[str] = []
        self.note_items: list[str] = []
        self._reword = reword
        self._indent = ""  # of the open item's text

    def heading(self, *parts: Cell, level: int = 4) -> None:
        self._indent = ""
        self.blocks.append(f"{'#' * level} {self._inline([_split(part)[0] for part in parts])}")

    def title(self, schema: Schema) -> None:
        self.heading(_ours(table_title(schema, self.language)), say(" ({remark})", remark=schema.name))
        self.line(_ours(schema.description))

    def line(self, *parts: Cell) -> None:
        if not (parts := tuple(part for part in parts if _split(part)[0])):
            self._indent = ""
        elif len(parts) == 1 and _split(parts[0])[1] == _HEADING_STYLE:
            self.heading(*parts)
        elif isinstance(first := _split(parts[0])[0], _Label) or not first.strip():
            self.paragraph(*parts)
        else:
            self._add(self._inline(parts), continues=first.startswith(" "))

    def paragraph(self, label: Cell, *parts: Cell) -> None:
        name = _split(label)[0]
        if re.fullmatch(r"\d+\. ", name):
            self._item(name, self._inline(parts))
        elif name.strip() in ("-", "!"):
            lead: list[Cell] = [(term("warning"), "bold"), " "] if name.strip() == "!" else []
            self._add("- " + _not_a_block(self._inline([*lead, *parts])), continues=True, is_text=False)
        elif not name.strip():
            self._add(self._inline(parts), continues=bool(name))
        elif name.startswith(" ") and self._indent:
            self._add(self._inline([(name, "bold"), *parts]), continues=True)
        else:
            colon = "" if name.rstrip().endswith((":", "\uff1a")) else ":"
            self._item("- ", f"**{self._inline([name])}{colon}** {self._inline(parts)}")

    def excerpt(self, indent: int, before: str, span: str, after: str) -> None:
        self._add("\n".join(fenced(underlined(before, span, after, _LONGEST_CELL))), continues=True, is_text=False)

    def grid(
        self, rows: Sequence[Sequence[Cell]], right: Sequence[bool], *, headed: bool = True, cut: bool = True
    ) -> None:
        def line(texts: Iterable[str]) -> str:
            return f"| {' | '.join(texts)} |"

        def cell(part: Cell) -> str:
            text = _split(part)[0]
            most = None if not cut else _LONGEST_NAME if isinstance(text, Message) else _LONGEST_CELL
            depth = min(len(text) - len(text.lstrip(" ")), 40) // 2 if text.strip() else 0
            return "&emsp;" * depth + in_cell(self._inline([part], most))

        # A terminal's bars say nothing that the figures beside them do not.
        kept = [at for at in range(len(right)) if headed or any(_split(row[at])[0].strip(" \u2588") for row in rows)]
        lines, right = [line(cell(row[at]) for at in kept) for row in rows], [right[at] for at in kept]
        head = lines.pop(0) if headed else line([""] * len(right))
        self._indent = ""
        self.blocks.append("\n".join([head, "|" + "".join("--:|" if each else "---|" for each in right), *lines]))

    def whole_table(self, table: Table, columns: list[Column], top: int | None) -> None:
        self.fitted_table(table, columns, top, cut=False)

    def column_heading(self, column: Column) -> str:
        text = heading(column, self.language)
        return _ours(text) if column.description else text

    def cell(self, value: Any, column: Column) -> str:
        if isinstance(value, Message):
            return value
        if isinstance(value, str) and column.description and column.name in ENUMERATED:
            return term(value)
        return cells.cell(value, column)

    def notes(self, notes: Iterable[str]) -> None:
        self.note_items += (f"- {_not_a_block(self._inline([note]))}" for note in notes)

    def padded(self, text: str, width: int) -> str:
        label = joined("", (text, " "))
        return _Label.of(label, label.template, label.values)

    def text(self, most: int | None = None, *, most_in_notes: int | None = None) -> str:
        """All that was drawn, or as much as fits. The notes qualify the figures, so they keep a share of the room."""
        title = f"#### {translate(say('Notes'), self.language)}"
        notes = [title, "\n".join(dict.fromkeys(self.note_items))] if self.note_items else []
        cut = self._inline([(say("The rest is cut for length: choose fewer runs or ranks, or one --table."), "bold")])
        notes = notes if most_in_notes is None else _first(notes, most_in_notes, cut)
        whole = "\n\n".join([*self.blocks, *notes]) + "\n"
        if most is None or len(whole) <= most:
            return whole
        room = most - 2 * (len(cut) + 2)
        kept = _first(notes, max(room // 3, room - sum(len(block) + 2 for block in self.blocks)), cut)
        return "\n\n".join([*_first(self.blocks, room - sum(len(each) + 2 for each in kept), cut), *kept]) + "\n"

    def _item(self, marker: str, text: str) -> None:
        self.blocks.append(marker + _not_a_block(text))
        self._indent = " " * len(marker)

    def _add(self, text: str, *, continues: bool, is_text: bool = True) -> None:
        self._indent = self._indent if continues else ""
        if text:
            lines = (_not_a_block(text) if is_text else text).split("\n")
            self.blocks.append("\n".join(self._indent + line for line in lines))

    def _inline(self, parts: Sequence[Cell], most: int | None = _LONGEST_NAME) -> str:
        """Only a bold start stays bold, since Markdown's emphasis fails beside punctuation."""
        texts = [_split(part)[0] for part in parts]
        count = next((index for index, part in enumerate(parts) if "bold" not in _split(part)[1]), len(parts))
        lead, rest = (inline(each, self.language, most, self._reword) for each in (texts[:count], texts[count:]))
        gap = "" if rest.startswith((":", ",", ".")) else " "
        text = f"**{lead.strip()}**{gap}{rest.lstrip()}" if lead.strip() else rest
        return text.strip() if most is None else re.sub(" {2,}", " ", text.strip())


def _ours(text: str) -> Message:
    """Marks a spec's text, which is no `Message`, as not from a trace."""
    return Message.of(text, text, {})


def _split(part: Cell) -> tuple[str, str]:
    """Its text and its style."""
    return (part.plain, "") if isinstance(part, Text) else (part, "") if isinstance(part, str) else part


def _not_a_block(text: str) -> str:
    """Keeps a line from starting a list, a quotation or a rule."""
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+](?: |$)|--|>))", r"\1\\", text)


def _first(blocks: Sequence[str], room: int, cut: str) -> list[str]:
    """The blocks that fit, and then `cut`. A table or a list may end early; a code block may not."""
    kept: list[str] = []
    for block in blocks:
        if len(block) + 2 > room:
            part = block[: max(room - 2, 0)].rpartition("\n")[0]
            is_whole = block.startswith("- ") or (block.startswith("|") and part.count("\n") > 1)
            return [*kept, part, cut] if part and is_whole else [*kept, cut]
        kept.append(block)
        room -= len(block) + 2
    return kept
