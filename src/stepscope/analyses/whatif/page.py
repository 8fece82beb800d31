"""The charts of `whatif`."""

from dataclasses import replace

from stepscope.model import units
from stepscope.model.answer import Answer
from stepscope.render.page import charts
from stepscope.render.page.charts import Bar
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    words = {"other": context.t("measured"), "step": context.t("replayed"), "compute": context.t("predicted")}
    for row in answer["verdict"].rows(1):
        times = zip(words, (row["measured_ns"], row["replayed_ns"], row["predicted_ns"]), strict=True)
        bars = [Bar(words[colour], {colour: time}) for colour, time in times if time is not None]
        if row["trusted"]:
            low, high = units.duration(row["predicted_low_ns"]), units.duration(row["predicted_high_ns"])
            spread = context.t("{time} ({low} to {high})", time=units.duration(row["predicted_ns"]), low=low, high=high)
            bars[-1] = replace(bars[-1], remark=spread)
        else:
            del bars[-1]
        chart = charts.bars(context.t("The step, before and after"), bars, words.__getitem__)
        if chart and row["speedup"]:
            speedup, error = f"{row['speedup']:.2f}", units.percent(row["replay_error"])
            chart.remark = context.t("{speedup} times as fast. Replay error: {error}.", speedup=speedup, error=error)
        elif chart and not row["trusted"]:
            chart.remark = context.t("No prediction is drawn, since the replay is not trusted.")
        yield chart
