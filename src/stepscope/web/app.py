"""The routes, and the frame that every page has."""

import mimetypes
import os
from functools import partial

from starlette.applications import Starlette
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from stepscope.engine.registry import ANALYSES
from stepscope.render import messages
from stepscope.render.page.section import title_of
from stepscope.render.page.setting import ASSETS, Setting
from stepscope.web import flame_routes, perfetto_routes, runs, timeline_routes, views
from stepscope.web.endpoints import route
from stepscope.web.guard import Access, Guard
from stepscope.web.query import Query
from stepscope.web.workspace import Workspace

_CANVASES = ("timeline", "flame")


def create_app(workspace: Workspace, access: Access, language: str) -> ASGIApp:
    mimetypes.add_type("text/javascript", ".js")  # some systems' tables say otherwise, and modules would not load
    pages = [name for _, group in _navigation(Setting()) for name, _ in group]
    app = Starlette(
        routes=[
            route("", partial(_frame, "summary")),
            *(route(page, partial(_frame, page)) for page in pages),
            route("api/messages", lambda _, query: dict(messages.catalogue(query.language))),
            *(
                each
                for module in (runs, views, timeline_routes, flame_routes, perfetto_routes)
                for each in module.ROUTES
            ),
            Mount("/static", StaticFiles(directory=os.path.join(os.path.dirname(__file__), "static"))),
            Mount("/assets", StaticFiles(directory=ASSETS)),
        ]
    )
    app.router.redirect_slashes = False  # its redirects are absolute, and would lose a proxy's prefix
    app.state.workspace, app.state.language = workspace, language
    return Guard(app, access)


def _navigation(setting: Setting) -> list[tuple[str, list[tuple[str, str]]]]:
    t = setting.t
    groups = {
        "": ["summary", "timeline", "flame"],
        t("Where time goes"): ["steps", "phases", "ops", "kernels", "modules", "idle", "path"],
        t("Resources"): ["memory", "comms", "stragglers", "engines", "overview"],
        t("Ask"): ["whatif", "diff", "sql"],
        t("Files"): ["runs", "health"],
    }
    groups[t("Resources")] += [name for name in ANALYSES if not any(name in group for group in groups.values())]
    titles = {"timeline": t("Timeline"), "flame": t("Flame graph"), "sql": "SQL", "runs": t("Runs")}
    titles |= {"diff": t("Compare")}
    return [
        (group, [(name, titles.get(name) or title_of(name, setting)) for name in names])
        for group, names in groups.items()
    ]


def _frame(page: str, _: Workspace, query: Query) -> Response:
    setting = Setting(query.language)
    groups = _navigation(setting)
    return HTMLResponse(
        setting.render(
            "app.html",
            page=page,
            title=next(title for _, group in groups for name, title in group if name == page),
            groups=groups,
            is_canvas=page in _CANVASES,
            other_language=next(pair for pair in messages.LANGUAGES.items() if pair[0] != query.language),
        ).lstrip()
    )
