"""An analysis as a page of the app, or a section of a report."""

from collections.abc import Callable, Iterable

from markupsafe import Markup

from stepscope.model.analysis import Analysis
from stepscope.model.answer import Answer
from stepscope.render.page.charts import Chart, Plot
from stepscope.render.page.context import Head, PageContext
from stepscope.render.page.tables import draw_table

DrawCharts = Callable[[Answer, PageContext], Iterable[Chart | None]]


def draw_section(analysis: Analysis, answer: Answer, context: PageContext, form: Markup | None = None) -> Markup:
    """The analysis's heading, charts and tables. `answer` is already in the context's language."""
    head = analysis.head(answer, context) if analysis.head else Head()
    tables = [table for table in answer.tables if len(table) and table.schema.name not in head.omitted_tables]
    about = context.t(analysis.help)
    return context.render(
        "section.html",
        title=context.t(analysis.page_title),
        about=head.subtitle or about[:1].upper() + about[1:],
        form=form,
        head=head,
        notes=answer.notes,
        charts=_paired(analysis.charts, answer, context),
        tables=[draw_table(table, context) for table in tables],
    )


def draw_part(part: str, answer: Answer, charts: DrawCharts | None, context: PageContext) -> Markup | None:
    """The table or zoomable chart of that name, if there is one."""
    for table in answer.tables:
        if table.schema.name == part:
            return draw_table(table, context)
    for chart in _paired(charts, answer, context):
        if isinstance(chart, Plot) and chart.zoom and chart.zoom[0] == part:
            return context.render("chart.html", chart=chart)
    return None


def _paired(charts: DrawCharts | None, answer: Answer, context: PageContext) -> list[Chart]:
    """Narrow charts stand two to a row, so an odd one out is made wide."""
    drawn = [chart for chart in charts(answer, context) if chart] if charts else []
    narrow = [chart for chart in drawn if not chart.is_wide]
    if len(narrow) % 2:
        narrow[-1].is_wide = True
    return drawn
