"""The charts of `functions`."""

from stepscope.model.answer import Answer
from stepscope.render.page import charts
from stepscope.render.page.charts import Bar
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, largest


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    table = answer["lines"]
    for process, title in (
        ("main", context.t("Lines by self time")),
        ("loader", context.t("Lines by self time, in loader workers")),
    ):
        times = [row["self_ns"] * (row["process"] == process) for row in table.rows()]
        bars = []
        for row in largest(table, times):
            if row["process"] == process and row["self_ns"]:
                name = f"{row['file']}({row['line']}): {row['function']}"
                bars.append(Bar(name.rpartition("/")[2], {"host": row["self_ns"]}, context.timeline(find=name), name))
        yield charts.bars(title, bars, context.label)
