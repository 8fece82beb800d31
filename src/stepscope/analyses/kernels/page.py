"""The charts of `kernels`."""

from stepscope.model.answer import Answer
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, family_of, ranking, totals


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    yield ranking(context.t("Top kernels, in total"), answer["kernels"], "total_ns", family_of, context)
    yield totals(context.t("Kernel time by family"), answer["kernels"], "family", "total_ns", context)
