"""The charts of `steps`."""

from stepscope.model.answer import Answer
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, per_step

_STEP_PARTS = {f"{part}_ns": part for part in ("compute", "communication", "copy", "unrecorded", "idle")}


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    has_unrecorded = any(answer["steps"].columns["unrecorded_ns"])
    parts = {column: part for column, part in _STEP_PARTS.items() if part != "unrecorded" or has_unrecorded}
    yield per_step(context.t("Each step"), answer["steps"], parts, context)
