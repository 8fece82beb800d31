"""The charts of `memory`."""

from stepscope.model import units
from stepscope.model.answer import Answer, Row, Table
from stepscope.render.page import charts
from stepscope.render.page.charts import Chart
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, ranking

_MOST_CURVES = 8


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    peaks = sorted(answer["peaks"].rows(), key=lambda row: (row["device_id"] is None, -(row["allocated_bytes"] or 0)))
    for index, peak in enumerate(peaks[:_MOST_CURVES]):
        chart = _memory_curve(answer["curve"], peak, f"curve{index}", context)
        if chart and len(peaks) > _MOST_CURVES:
            chart.remark = context.t("The largest {shown} of {count}.", shown=_MOST_CURVES, count=len(peaks))
        yield chart
    for peak in peaks[:1]:
        alive = answer["at_peak"].where(trace_id=peak["trace_id"], device_id=peak["device_id"])
        for by, title in (
            ("operator", context.t("Alive at the peak, by operator")),
            ("module", context.t("Alive at the peak, by module")),
        ):
            rows = [row for row in alive if row["by"] == by]
            title = f"{title} ({context.owner(peak)})"
            if by == "operator" or len(rows) > 1:
                yield ranking(title, answer["at_peak"], "size_bytes", "memory", context, show=units.size, rows=rows)


def _memory_curve(table: Table, peak: Row, name: str, context: PageContext) -> Chart | None:
    owners = zip(table.columns["trace_id"], table.columns["device_id"], table.columns["time_ns"], strict=True)
    wanted = peak["trace_id"], peak["device_id"]
    rows = [index for index, owner in enumerate(owners) if owner[:2] == wanted and owner[2] is not None]
    if not rows:
        return None
    points = table.take(rows).columns
    times, allocated, reserved = points["time_ns"], points["allocated_bytes"], points["reserved_bytes"]
    series = {"other": (context.t("reserved"), reserved), "memory": (context.t("allocated"), allocated)}
    if not any(reserved):
        del series["other"]
    if not any(allocated):
        series["memory"] = (context.t("change since the start"), points["change_bytes"])
    asked = [context.state(f"{name}.{edge}") or "" for edge in ("from", "to")]
    is_zoomed = all(edge.removeprefix("-").isdecimal() and len(edge) < 20 for edge in asked)
    first, last = (min(max(int(edge), times[0]), times[-1]) for edge in asked) if is_zoomed else (times[0], times[-1])
    title = context.t("Memory over time ({side})", side=context.owner(peak))
    chart = charts.curve(title, times, series, (first, last))
    if chart:
        chart.x_title = context.t("time from {start} after the first record", start=units.duration(first - times[0]))
        chart.x_title = chart.x_title if first > times[0] else context.t("time from the first record")
        chart.zoom = (name, first, last - first, is_zoomed) if context.address else None
    return chart
