"""The charts of `overview`."""

from dataclasses import replace

from stepscope.model import units
from stepscope.model.answer import Answer
from stepscope.render.page import charts
from stepscope.render.page.charts import Bar
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    words = {"utilisation": context.t("Utilisation"), "sm_efficiency": context.t("Estimated SM efficiency")}
    words |= {"occupancy": context.t("Estimated occupancy"), "tensor_core_share": context.t("Time on matrix units")}
    for row in answer["utilisation"].rows(4):
        bars = [
            Bar(word, {"compute": row[key], "idle": max(1 - row[key], 0)}, remark=units.percent(row[key]))
            for key, word in words.items()
            if row[key] is not None
        ]
        labels = {"compute": context.t("used"), "idle": context.t("not used")}
        chart = charts.bars(context.owner(row), bars, labels.__getitem__, units.percent)
        yield chart and replace(chart, remark=row["name"] or "", legend={})
