"""An analysis as a page of the app, or a section of a report."""

from markupsafe import Markup

from stepscope.model.answer import Answer
from stepscope.model.errors import UsageError
from stepscope.model.message import say
from stepscope.render import messages
from stepscope.render.page.charts import Plot
from stepscope.render.page.figures import figures
from stepscope.render.page.context import Setting
from stepscope.render.page.tables import draw_table
from stepscope.analyses.summary.page import draw_verdict, subject_line

TITLES = {
    "summary": say("Verdict"),
    "health": say("Health"),
    "overview": say("Devices"),
    "steps": say("Steps"),
    "phases": say("Phases"),
    "ops": say("Operators"),
    "kernels": say("Kernels"),
    "modules": say("Modules"),
    "memory": say("Memory"),
    "idle": say("Idle time"),
    "comms": say("Communication"),
    "stragglers": say("Stragglers"),
    "engines": say("Engines"),
    "path": say("Critical path"),
    "whatif": say("What if"),
}
# Left to the pages that are about them.
_ELSEWHERE = {"summary": {"kernels", "ops", "checks", "damage", "traces"}}


def title_of(name: str, setting: Setting) -> str:
    return messages.translate(TITLES.get(name, name), setting.language)


def draw_section(name: str, about: str, answer: Answer, setting: Setting, form: Markup | None = None) -> Markup:
    """`answer` is in the setting's language."""
    tables = [table for table in answer.tables if len(table) and table.schema.name not in _ELSEWHERE.get(name, ())]
    about = messages.translate(about, setting.language)
    is_summary = name == "summary"
    return setting.render(
        "section.html",
        name=name,
        title=title_of(name, setting),
        about=subject_line(answer, setting) if is_summary else about[:1].upper() + about[1:],
        form=form,
        head=draw_verdict(answer, setting) if is_summary else None,
        notes=answer.notes,
        charts=figures(name, answer, setting),
        tables=[draw_table(table, setting) for table in tables],
        is_folded=is_summary,
    )


def draw_part(name: str, part: str, answer: Answer, setting: Setting) -> Markup:
    """One table or zoomable chart of a section."""
    for table in answer.tables:
        if table.schema.name == part:
            return draw_table(table, setting)
    for chart in figures(name, answer, setting):
        if isinstance(chart, Plot) and chart.zoom and chart.zoom[0] == part:
            return setting.render("chart.html", chart=chart)
    raise UsageError(f"{name} has no table or chart {part!r}")
