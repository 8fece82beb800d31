"""The charts of `stragglers`."""

from dataclasses import replace

from stepscope.model.answer import Answer
from stepscope.render.page.charts import Bar
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, per_owner


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    rows = answer["ranks"].rows()
    for column, title in (
        ("caused_ns", context.t("How long each worker kept a peer waiting")),
        ("waited_ns", context.t("How long each worker waited")),
    ):
        bars = [Bar(context.owner(row, with_device=False), {"wait": row[column] or 0}) for row in rows]
        chart = per_owner(title, bars, context.with_words({"wait": context.t("waiting")}))
        yield chart and replace(chart, legend={})
