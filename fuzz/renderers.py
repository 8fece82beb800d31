"""Every way to show a result. Each raises if text from a trace could act as anything but text."""

import csv
import io
import json
import re
from functools import cache

from stepscope.engine.registry import ANALYSES
from stepscope.mcp.replies import reply
from stepscope.mcp.tools import all_tools
from stepscope.render import messages
from stepscope.render.page.context import PageContext
from stepscope.render.page.section import draw_section

HOSTILE = "[/]\x1b[2J\x9b\u202e\"'><xss>{0}%s`|"
_ACTS_IN_A_TERMINAL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202e]")
_CODE = re.compile(r"^ *(`{3,})\w*\n.*?^ *\1$|`[^`\n]*`", re.DOTALL | re.MULTILINE)
_tools = cache(all_tools)


def _plain(text):
    text.encode()
    assert not (found := _ACTS_IN_A_TERMINAL.search(text)), repr(text[max(found.start() - 80, 0) : found.end()])
    return text


def inert_page(text):
    text.encode()
    assert (at := text.find("<xss")) < 0, repr(text[max(at - 200, 0) : at + 9])
    return text


def _inert_markdown(text):
    inert_page(_CODE.sub("", _plain(text)))
    return text


def _page(result, run):
    if not (analysis := ANALYSES.get(result._command)):
        return inert_page(result._repr_html_())
    context = PageContext(result._language, run._traces.only(*analysis.reads).worker_names())
    return inert_page(draw_section(analysis, messages.localised(result._answer, result._language), context))


def _csv(result, _):
    text = _plain("".join(result.to_csv(table.schema.name) for table in result._answer.tables))
    csv.field_size_limit(len(text) + 10**6)
    assert not [cell for row in csv.reader(io.StringIO(text)) for cell in row if cell.startswith(("=", "@"))]
    return text


def _agent(result, _):
    if result._command not in _tools():
        return ""
    return _inert_markdown(reply(_tools(), result._command, {}, result._answer, 20_000))


# Each takes the result and its run, and gives text.
RENDERERS = {
    "terminal": lambda result, _: _plain(repr(result)),
    "json": lambda result, _: json.dumps(result.to_dict(), allow_nan=False),
    "arrow": lambda result, _: " ".join(result.tables),
    "markdown": lambda result, _: _inert_markdown(result.to_markdown()),
    "page": _page,
    "csv": _csv,
    "agent": _agent,
}
