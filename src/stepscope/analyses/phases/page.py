"""The charts of `phases`."""

from stepscope.model.answer import Answer
from stepscope.model.kinds import Phase
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, per_step, totals

_PHASE_PARTS = {phase.label: f"{phase.name.lower()}_ns" for phase in Phase}


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    found = answer["phases"].columns["phase"]
    parts = {_PHASE_PARTS[phase]: phase for phase in found}
    yield totals(context.t("On the host, per step"), answer["phases"], "phase", "host_per_step_ns", context)
    yield totals(context.t("On the device, per step"), answer["phases"], "phase", "device_per_step_ns", context)
    yield per_step(context.t("Each step on the host"), answer["host_steps"], parts, context)
    yield per_step(context.t("Each step on the device"), answer["device_steps"], parts, context)
