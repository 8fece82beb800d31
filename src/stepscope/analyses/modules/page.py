"""The charts of `modules`."""

from stepscope.model.answer import Answer
from stepscope.render.page import charts
from stepscope.render.page.charts import Bar
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, largest, parts_of


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    table = answer["modules"]
    for side, title in (
        ("device", context.t("Modules by device self time")),
        ("host", context.t("Modules by host self time")),
    ):
        parts = {f"{side}_self_ns": "forward", f"backward_{side}_self_ns": "backward"}
        times = zip(*(table.columns[column] for column in parts), strict=True)
        rows = largest(table, [(forward or 0) + (backward or 0) for forward, backward in times])
        bars = [Bar(row["name"], parts_of(row, parts), context.timeline(find=row["name"]), row["path"]) for row in rows]
        yield charts.bars(title, bars, context.label)
