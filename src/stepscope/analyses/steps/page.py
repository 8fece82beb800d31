"""The charts of `steps`."""

from stepscope.model.answer import Answer
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, per_step

_MOST_NAMED = 6
_STEP_PARTS = {f"{part}_ns": part for part in ("compute", "communication", "copy", "unrecorded", "idle")}


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    has_unrecorded = any(answer["steps"].columns["unrecorded_ns"])
    parts = {column: part for column, part in _STEP_PARTS.items() if part != "unrecorded" or has_unrecorded}
    chart = per_step(context.t("Each step"), answer["steps"], parts, context)
    columns = answer["steps"].columns
    aside = {step: why for step, why in zip(columns["step"], columns["set_aside"], strict=True) if why}
    if chart and 0 < len(aside) <= _MOST_NAMED:
        named = ", ".join(f"{step} ({context.label(why)})" for step, why in sorted(aside.items()))
        chart.remark = f"{chart.remark or ''} {context.t('Set aside: {steps}.', steps=named)}".strip()
    yield chart
