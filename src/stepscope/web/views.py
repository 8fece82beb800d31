"""The pages that show an answer, their single tables and charts, and their downloads."""

import io
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

from markupsafe import Markup
from starlette.responses import HTMLResponse, Response

from stepscope.api.reporting import write_report
from stepscope.api.result import Result
from stepscope.engine.registry import ANALYSES, Option
from stepscope.engine.trace_set import TraceSet
from stepscope.model.answer import Answer
from stepscope.model.errors import UsageError
from stepscope.render import data, messages
from stepscope.render.page.section import draw_part, draw_section, title_of
from stepscope.render.page.setting import Setting
from stepscope.render.page.tables import chosen_rows, draw_table
from stepscope.web import comparing, runs
from stepscope.web.endpoints import route
from stepscope.web.query import Query
from stepscope.web.workspace import Workspace, trace_key

_SELECTION = ("run", "span", "worker", "steps", "lang")
_FIRST_QUERY = """select kind, name, count(*) as calls, sum(duration_ns) as total_ns
from events
group by all
order by total_ns desc"""


def _view(workspace: Workspace, query: Query) -> Response:
    page = query.text("page", "")
    if page in ("runs", "waiting"):
        return HTMLResponse(runs.draw_runs(workspace, query, is_waiting=page == "waiting"))
    if page not in ("sql", "diff", *ANALYSES):
        raise UsageError(f"there is no page {page[:40]!r}")
    traces = workspace.traces(query)
    setting = setting_of(traces, query)
    if part := query.text("part"):
        return HTMLResponse(draw_part(page, part, _answer(workspace, traces, query), setting))
    if page == "diff":
        return HTMLResponse(comparing.draw_page(workspace, query, setting))
    form = _form(page, query, setting)
    is_asked = page != "sql" or query.text("query")
    try:
        answer, error = _answer(workspace, traces, query) if is_asked else Answer([]), None
    except UsageError as refusal:  # the form must stay, so that it can be corrected
        answer, error = Answer([]), str(refusal)
    answer = replace(answer, notes=[*runs.absent_workers(workspace, traces, query, setting), *answer.notes])
    if page != "sql" and not error:
        return HTMLResponse(draw_section(page, ANALYSES[page].help, answer, setting, form))
    return HTMLResponse(
        setting.render(
            "question.html",
            title="SQL" if page == "sql" else title_of(page, setting),
            about=setting.t("Read-only DuckDB queries over the chosen traces.") if page == "sql" else "",
            form=form,
            error=error,
            notes=answer.notes,
            table=Markup().join(draw_table(table, setting) for table in answer.tables),
        )
    )


def setting_of(traces: TraceSet, query: Query) -> Setting:
    selection = [(name, value) for name in _SELECTION if (value := query.text(name))]
    keys = {number: trace_key(member) for number, member in traces.members.items()}

    def address(page: str, /, **params: Any) -> str:
        if "trace" in params:
            params["trace"] = keys.get(params["trace"])
        # A download is of the page as it stands.
        kept = [pair for pair in query.pairs() if pair[0] not in params] if page.startswith("api/") else selection
        given = [(name, value) for name, value in params.items() if value is not None]
        return f"{page}?{urlencode(kept + given, errors='replace')}"

    return Setting(query.language, traces.worker_names(), address=address, state=query.text)


def _answer(workspace: Workspace, traces: TraceSet, query: Query) -> Answer:
    page = query.text("page", "")
    if page == "diff":
        return comparing.answer_of(workspace, query)
    options = {"query": query.text("query", "")} if page == "sql" else _options(page, query)

    def compute() -> Answer:
        if page == "sql":
            from stepscope.sql.confined import confined_query

            return confined_query(traces.subjects(), options["query"])
        fixed: dict[str, Any] = {"source_root": workspace.source_root} if page == "summary" else {}
        fixed |= {"limit": ANALYSES[page].module.PAGE_LIMIT} if page == "memory" else {}
        return traces.analyse(ANALYSES[page], options | fixed)

    key = page, repr(options)
    answer = workspace.remember(traces, key, compute)
    return workspace.remember(traces, (key, query.language), lambda: messages.localised(answer, query.language))


def _askable(page: str) -> list[Option]:
    """Which files may be read is the server's to say, never a page's."""
    if page not in ANALYSES:
        raise UsageError(f"there is no page {page[:40]!r}")
    return [option for option in ANALYSES[page].options if option.name != "source_root"]


def _options(page: str, query: Query) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for option in _askable(page):
        readers: dict[type, Callable[[str], Any]] = {int: query.integer, float: query.number}
        read = readers.get(option.type, query.text)
        value = query.every(option.name) or None if option.repeats else read(option.name)
        if option.choices and value not in (None, *option.choices):
            raise UsageError(f"{option.name} must be one of {', '.join(option.choices)}")
        options[option.name] = option.default if value is None else value
    return options


def _form(page: str, query: Query, setting: Setting) -> Markup:
    if page == "sql":
        from stepscope.sql.tables import BUILDERS

        text = query.text("query", _FIRST_QUERY)
        return setting.render("forms.html", name=page, query=query, text=text, schemas=list(BUILDERS))
    t = setting.t
    labels = {"by": t("Group by"), "depth": t("Depth"), "peak_tflops": t("Peak TFLOP/s"), "peak_gbps": t("Peak GB/s")}
    labels |= {"name": t("name"), "shapes": t("shapes"), "stack": t("stack"), "family": t("family")}
    labels |= {"operator": t("operator"), "launch": t("launch shape")}
    return setting.render("forms.html", name=page, query=query, options=_askable(page), labels=labels)


def _csv(workspace: Workspace, query: Query) -> Response:
    traces, page = workspace.traces(query), query.text("page", "")
    table = Result(_answer(workspace, traces, query), page)._table(query.text("part"))
    text = data.as_csv(chosen_rows(table, setting_of(traces, query)))
    # Without the mark, Excel reads UTF-8 as the local code page.
    content = text.encode("utf-8" if text.isascii() else "utf-8-sig")
    return _download(content, f"{page}-{table.schema.name}.csv", "text/csv")


def _report(workspace: Workspace, query: Query) -> Response:
    traces, file = workspace.traces(query), io.BytesIO()
    write_report(file, traces, "html", query.language, workspace.source_root)
    return _download(file.getvalue(), f"{next(iter(traces.members.values())).file.run}.html", "text/html")


def _download(content: bytes, name: str, media_type: str) -> Response:
    name = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[-100:].lstrip(".")
    return Response(content, media_type=media_type, headers={"Content-Disposition": f'attachment; filename="{name}"'})


ROUTES = [route("api/view", _view), route("api/csv", _csv), route("api/report", _report)]
