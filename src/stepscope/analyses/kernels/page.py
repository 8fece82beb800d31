"""The charts of `kernels`."""

from stepscope.model.answer import Answer
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, ranking, totals


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    kernels, title = answer["kernels"], context.t("Top kernels, in total")
    yield ranking(title, kernels, "total_ns", lambda row: row["family"] or "compute", context)
    yield totals(context.t("Kernel time by family"), kernels, "family", "total_ns", context)
