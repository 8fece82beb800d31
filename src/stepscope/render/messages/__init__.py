"""Puts answers and labels in a language. English text is the key, and English loads no catalogue."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from stepscope.model.answer import Answer, Column, Schema, Table
from stepscope.model.errors import UsageError
from stepscope.model.message import Message, Term
from stepscope.render import cells

LANGUAGES = {"en": "English", "zh": "中文"}


def language_of(spelling: str) -> str:
    """Takes the spellings of browsers and locales too: zh-CN, zh_CN.UTF-8."""
    language = re.split(r"[-_.@]", spelling.strip().lower())[0]
    if language not in LANGUAGES:
        raise UsageError(f"there is no language {spelling!r}; choose {' or '.join(LANGUAGES)}")
    return language


@cache
def catalogue(language: str) -> Mapping[str, str]:
    entries: dict[str, str] = {}
    if language != "en":
        folder = os.path.join(os.path.dirname(__file__), language_of(language))
        for name in sorted(os.listdir(folder)):
            if name.endswith(".json"):
                with open(os.path.join(folder, name), encoding="utf-8") as file:
                    entries |= json.load(file)
    return entries


def translate(text: str, language: str) -> str:
    """For our own words only: a plain string is looked up whole, so a name from a trace must not come here."""
    if language == "en":
        return text
    if not isinstance(text, Message):
        return catalogue(language).get(text, text)
    template = catalogue(language).get(text.template, text.template)
    if "" in text.values:
        return template.join(_value(part, language) for part in text.values[""])
    if not text.values:
        return template
    return template.format_map({name: _value(value, language) for name, value in text.values.items()})


def _value(value: Any, language: str) -> Any:
    return translate(value, language) if isinstance(value, Message) else value


def label(text: str, language: str) -> str:
    """One enumerated value, such as a phase or a cause of idle time."""
    return translate(text, language)


def heading(column: Column, language: str) -> str:
    return translate(cells.heading(column), language) if column.description else cells.heading(column)


def table_title(schema: Schema, language: str) -> str:
    return translate(schema.name.replace("_", " ").capitalize(), language)


def shown(value: Any, column: Column, language: str) -> str:
    """A cell as people read it."""
    return cells.cell(_value(value, language), column)


def localised(answer: Answer, language: str) -> Answer:
    """With its prose translated. Keys, codes, names and enumerated values stay as they are."""
    if language == "en":
        return answer
    findings = [
        replace(each, **{name: _value(getattr(each, name), language) for name in ("title", "evidence", "advice")})
        for each in answer.findings
    ]
    tables = [_localised_table(table, language) for table in answer.tables]
    return replace(answer, tables=tables, notes=[_value(note, language) for note in answer.notes], findings=findings)


def _localised_table(table: Table, language: str) -> Table:
    columns = tuple(replace(each, description=translate(each.description, language)) for each in table.schema.columns)
    schema = replace(table.schema, description=translate(table.schema.description, language), columns=columns)
    values = {
        name: [value if isinstance(value, Term) else _value(value, language) for value in column]
        for name, column in table.columns.items()
    }
    return Table(schema, values, table.arrow)
