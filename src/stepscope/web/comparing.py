"""The page that compares recordings."""

from dataclasses import replace

from markupsafe import Markup

from stepscope.api.diffing import diff
from stepscope.engine.trace_set import TraceSet
from stepscope.model.answer import Answer
from stepscope.model.errors import StepscopeError, UsageError
from stepscope.render import messages
from stepscope.render.page.comparison import draw_comparison
from stepscope.render.page.setting import Setting
from stepscope.web.query import Query
from stepscope.web.workspace import Workspace, version_of


def draw_page(workspace: Workspace, query: Query, setting: Setting) -> Markup:
    chosen = {side: query.every(side) for side in ("before", "after")}
    names = {
        _key(run, span): setting.t("{run}, span {span}", run=run, span=span)
        for run, span in workspace.catalog.ready().recordings()
    }
    ticked = chosen | {"after": chosen["after"] or [_key(*next(iter(workspace.recording(query).recordings())))]}
    form = setting.render("forms.html", name="diff", recordings=names, chosen=ticked)
    error = None
    if any(chosen.values()):
        try:
            return draw_comparison(answer_of(workspace, query), setting, form)
        except StepscopeError as refusal:
            error = str(refusal)
    about = setting.t("How the step changed between recordings, how surely, and why.")
    return setting.render(
        "question.html", title=setting.t("Compare"), about=about, form=form, error=error, notes=[], table=""
    )


def answer_of(workspace: Workspace, query: Query) -> Answer:
    before, after = (_side(workspace, query, side) for side in ("before", "after"))
    answer = workspace.remember(before, ("diff", version_of(after)), lambda: diff(before, after, None))
    return messages.localised(answer, query.language)


def _key(run: str, span: int) -> str:
    return f"{span}:{run}"


def _side(workspace: Workspace, query: Query, side: str) -> TraceSet:
    ready, keys = workspace.catalog.ready(), query.every(side)
    members = [member for member in ready.members.values() if _key(member.file.run, member.file.span) in keys]
    if not members:
        raise UsageError(f"choose at least one recording as {side}")
    return workspace.narrowed(replace(ready, members=dict(enumerate(members))), query)
