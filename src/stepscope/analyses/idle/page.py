"""The charts of `idle`."""

from stepscope.model.answer import Answer, grouped
from stepscope.render.page.charts import Bar
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, per_owner, totals


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    rows = answer["idle"].rows()
    yield totals(context.t("Idle time by cause, in total"), answer["idle"], "cause", "idle_ns", context)
    if len(owners := grouped(rows, "trace_id", "device_id")) > 1:
        bars = [Bar(context.owner(owned[0]), {row["cause"]: row["idle_ns"] for row in owned}) for owned in owners]
        yield per_owner(context.t("Idle time of each device"), bars, context)
