"""The charts of `ops`."""

from stepscope.model.answer import Answer
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, ranking


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    ops = answer["ops"]
    yield ranking(context.t("Operators by device self time"), ops, "device_self_ns", "operators", context)
    yield ranking(context.t("Operators by host self time"), ops, "host_self_ns", "operators", context)
