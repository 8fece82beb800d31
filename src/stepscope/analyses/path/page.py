"""The charts of `path`."""

from stepscope.model.answer import Answer
from stepscope.render.page.context import Head, PageContext
from stepscope.render.page.figures import Figures, ranking, totals


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    yield totals(context.t("The path by cause"), answer["causes"], "cause", "time_ns", context)
    yield ranking(context.t("The path by operator"), answer["operators"], "time_ns", "operators", context)


def draw_head(answer: Answer, context: PageContext) -> Head:
    return Head(button=(context.t("Show in the timeline"), context.timeline(critical=1)))
