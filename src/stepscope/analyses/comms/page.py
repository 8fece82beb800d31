"""The charts of `comms`."""

from dataclasses import replace
from statistics import fmean

from stepscope.model.answer import Answer, Row, grouped
from stepscope.render.page import charts
from stepscope.render.page.charts import Bar
from stepscope.render.page.context import PageContext
from stepscope.render.page.figures import Figures, parts_of, per_owner


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    owners = grouped(answer["overlap"].rows(), "trace_id", "device_id")
    has_several_devices = len(owners) > len({owned[0]["trace_id"] for owned in owners})

    def name(row: Row) -> str:
        if row["rank"] is None or has_several_devices:
            return context.owner(row, with_device=has_several_devices)
        return context.t("rank {rank}", rank=row["rank"])

    heat = charts.heat_map(
        context.t("Exposed communication, by rank and step"),
        [(name(owned[0]), {row["step"]: row["exposed_ns"] for row in owned}) for owned in owners],
        "communication",
        lambda row, step: context.timeline(trace=owners[row][0]["trace_id"], step=step),
    )
    remark = context.t(
        "Stronger is longer. A rank that is faint while its peers are not is the one that they wait for."
    )
    yield heat and replace(heat, x_title=context.t("step"), remark=remark)
    parts = {"compute_ns": "compute", "overlap_ns": "overlap", "exposed_ns": "communication", "other_ns": "idle"}
    words = {"compute": context.t("compute alone"), "overlap": context.t("both at once")}
    words |= {"communication": context.t("communication alone"), "idle": context.t("neither")}
    means = [{part: fmean(row[column] for row in owned) for column, part in parts.items()} for owned in owners]
    bars = [
        Bar(name(owned[0]), mean | {"compute": mean["compute"] - mean["overlap"]})
        for owned, mean in zip(owners, means, strict=True)
    ]
    yield per_owner(context.t("Overlap in the mean step"), bars, context.with_words(words), "communication")
    parts = {"transfer_ns": "communication", "wait_ns": "wait", "unmatched_ns": "other"}
    words = {"communication": context.t("transfer"), "wait": context.t("waiting"), "other": context.t("not matched")}
    if any(answer["collectives"].columns["missing_ranks"]):
        words["communication"] = context.t("transfer or waiting")
    bars = [Bar(name(row), parts_of(row, parts)) for row in answer["workers"].rows()]
    yield per_owner(context.t("Transfer against waiting, in total"), bars, context.with_words(words), "wait")
