"""The first page: a few figures, what to fix, whether to trust them, and charts."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from markupsafe import Markup

from stepscope.analyses.inference.sentences import batch_phrase, rate, serving_remarks
from stepscope.analyses.kernels import page as kernels_page
from stepscope.analyses.ops import page as ops_page
from stepscope.analyses.set_aside import REASONS, count_column, set_aside_phrase
from stepscope.analyses.summary.serving import modes_of, serving_sentences
from stepscope.analyses.summary.wording import are_iterations, checks_by_name, slowest_step, verdict_of, whose_checks
from stepscope.findings import occasional_stall
from stepscope.model import units
from stepscope.model.answer import Answer, Row, grouped
from stepscope.render import messages
from stepscope.render.page import charts
from stepscope.render.page.charts import Bar
from stepscope.render.page.context import Head, PageContext
from stepscope.render.page.figures import Figures, per_owner


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    remark: str = ""
    tone: str = ""


def draw_head(answer: Answer, context: PageContext) -> Head:
    elsewhere = ("kernels", "ops", "checks", "damage", "traces", "inputs")  # on the pages that are about them
    subtitle = _what_was_recorded(answer, context) if len(answer["traces"]) else None
    return Head(subtitle, _verdict(answer, context), omitted_tables=elsewhere)


def _verdict(answer: Answer, context: PageContext) -> Markup:
    checks = checks_by_name(answer)
    warnings = [same for same in checks if same[0]["level"] == "warning"]
    steps = answer["step_time"].rows()
    lead = [
        *serving_remarks(answer),
        *(serving_sentences(answer, slowest_step(steps)) if steps else ()),
        verdict_of(answer["breakdown"].rows()),
    ]
    tiles = [*_tokens(answer, context), *_steps(answer, context), *_busy(answer, context)]
    return context.render(
        os.path.join(os.path.dirname(__file__), "head.html"),
        tiles=[*tiles, _saving(answer, context), _trust(warnings, context)] if len(answer["traces"]) else [],
        inputs=answer["inputs"].rows(),
        lead=" ".join(messages.translate(sentence, context.language) for sentence in lead if sentence),
        findings=answer.findings,
        conclusions=[*filter(None, answer["conclusion"].columns["message"])],
        warnings=warnings,
        whose=partial(whose_checks, answer),
        remarks=[same for same in checks if same[0]["level"] != "warning"],
    )


def _what_was_recorded(answer: Answer, context: PageContext) -> str:
    traces = answer["traces"].rows()
    facts = list(dict.fromkeys(trace["format"] for trace in traces))
    facts += [context.t("{count} workers", count=len(traces))] * (len(traces) > 1)
    devices = Counter(name for name in answer["devices"].columns["name"] if name)
    facts += [name if count == 1 else f"{count} x {name}" for name, count in devices.items()]
    return " · ".join([*facts, context.t("{count} events", count=f"{sum(trace['events'] for trace in traces):,}")])


def _tokens(answer: Answer, context: PageContext) -> list[Tile]:
    """The rate of decodes or, without any, of the first mode that has one."""
    modes = [row for row in answer["modes"].rows() if row["tokens_per_second"] is not None and row["mode"]]
    return [
        Tile(
            context.t("Tokens a second, {mode}", mode=context.label(row["mode"])),
            rate(row["tokens_per_second"]),
            messages.translate(batch_phrase(row), context.language),
        )
        for row in sorted(modes, key=lambda row: row["mode"] != "decode")[:1]
    ]


def _steps(answer: Answer, context: PageContext) -> list[Tile]:
    rows = answer["step_time"].rows()
    if not rows or not (modes := modes_of(answer, step := slowest_step(rows))):
        return [_step(rows, context)]
    step = step | {count_column(reason): 0 for reason in REASONS} | {"unprofiled_steps": None}
    return [
        replace(_step([step | mode] * len(rows), context), label=context.t("Median {mode} step", mode=name))
        for mode in modes
        for name in [context.label(mode["mode"])]
    ]


def _step(rows: list[Row], context: PageContext) -> Tile:
    t = context.t
    if not rows:
        return Tile(t("Step time"), t("unknown"), t("Nothing here has a place in time."))
    step = slowest_step(rows)
    length = units.duration(step["median_ns"])
    if step["method"] == "window":
        return Tile(t("Step time"), t("unknown"), t("No steps were found in {length} of trace.", length=length))
    low, high = units.duration(step["min_ns"]), units.duration(step["max_ns"])
    spread = t("{low} to {high} over {count} steps", low=low, high=high, count=f"{step['steps']:,}")
    remarks = [spread if step["steps"] > 1 else t("one step, so no spread")]
    remarks += [messages.translate(aside, context.language)] if (aside := set_aside_phrase(step)) else []
    if step["method"] == "repetition":
        remarks.append(t("iterations that the server marked") if are_iterations(step) else t("inferred"))
    remarks += [t("slowest worker")] * (len(rows) > 1)
    remarks += [t("partial, so the real one may be longer")] * (not step["complete"])
    if count := step["unprofiled_steps"]:
        both = t("over {count} steps; {time} profiled", count=f"{count:,}", time=length)
        return Tile(
            t("Median step, unprofiled"), units.duration(step["unprofiled_median_ns"]), " · ".join([both, *remarks])
        )
    return Tile(t("Median step"), length, " · ".join(remarks), "" if step["complete"] else "warning")


def _busy(answer: Answer, context: PageContext) -> list[Tile]:
    for part, label in (("compute", context.t("Device computing")), ("operators", context.t("Host in operators"))):
        if shares := [row["share"] for row in answer["breakdown"].where(part=part)]:
            remark = context.t("of the step") if len(shares) == 1 else context.t("of the step, at the median worker")
            return [Tile(label, units.percent(median(shares)), remark)]
    return []


def _saving(answer: Answer, context: PageContext) -> Tile:
    t = context.t
    if answer.findings and (best := answer.findings[0]).saving_ns:
        low, high = units.duration(best.saving_low_ns), units.duration(best.saving_high_ns)
        remark = t("a step ({low} to {high}), as predicted by replay", low=low, high=high)
        if best.code == occasional_stall.RULE.code:
            remark = t("a step ({low} to {high}), as measured and averaged over the steps", low=low, high=high)
        return Tile(t("The best fix saves"), units.duration(best.saving_ns), remark, "good")
    return Tile(t("Findings"), str(len(answer.findings)))


def _trust(warnings: list[list[Row]], context: PageContext) -> Tile:
    t = context.t
    if warnings:
        return Tile(t("Trust"), t("Read with care"), t("Failed checks: {count}", count=len(warnings)), "warning")
    return Tile(t("Trust"), t("Good"), t("No check failed."), "good")


def draw_charts(answer: Answer, context: PageContext) -> Figures:
    rows = answer["breakdown"].rows()
    is_lone = len(context.workers) < 2
    on_devices = [row for row in rows if row["device_id"] is not None]
    on_hosts = [row for row in rows if row["device_id"] is None]
    titled = {
        context.t("The mean step, on each device"): on_devices,
        context.t("The mean step, on each host"): on_hosts,
    }
    for title, own in ({context.t("Where the mean step goes"): rows} if is_lone else titled).items():
        bars = [
            Bar(context.owner(owned[0]), {row["part"]: row["mean_ns"] for row in owned})
            for owned in grouped(own, "trace_id", "device_id")
        ]
        if isinstance(chart := per_owner(title, bars, context), charts.Bars):
            yield replace(chart, is_wide=is_lone, height=30 if len(bars) <= 4 else 18)
    yield next(kernels_page.draw_charts(answer, context))
    on_device, on_host = ops_page.draw_charts(answer, context)
    yield on_device or on_host
