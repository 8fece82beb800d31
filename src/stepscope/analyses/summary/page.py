"""The head of the first page: a few figures, what to fix, and whether to trust them."""

from collections import Counter
from dataclasses import dataclass
from statistics import median

from markupsafe import Markup

from stepscope.model import units
from stepscope.model.answer import Answer
from stepscope.render import messages
from stepscope.analyses.summary import terminal as summary_screen
from stepscope.render.page.context import Row, Setting


@dataclass(frozen=True)
class Tile:
    label: str
    value: str
    remark: str = ""
    tone: str = ""


def draw_verdict(answer: Answer, setting: Setting) -> Markup:
    checks: dict[str, list[Row]] = {}
    for check in sorted(answer["checks"].rows(), key=lambda check: check["level"] != "warning"):
        if check["level"] != "missing":
            checks.setdefault(check["check"], []).append(check)
    warnings = [same for same in checks.values() if same[0]["level"] == "warning"]
    replay = answer["replay"]
    return setting.render(
        "verdict.html",
        tiles=[_step(answer, setting), *_busy(answer, setting), _saving(answer, setting), _trust(warnings, setting)],
        lead=messages.translate(summary_screen.verdict_of(answer["breakdown"].rows()), setting.language),
        findings=answer.findings,
        was_searched=len(replay) > 0 and all(replay.columns["trusted"]),
        warnings=warnings,
        remarks=[same for same in checks.values() if same[0]["level"] != "warning"],
    )


def subject_line(answer: Answer, setting: Setting) -> str:
    """What was recorded, in a few words."""
    traces = answer["traces"].rows()
    facts = list(dict.fromkeys(trace["format"] for trace in traces))
    facts += [setting.t("{count} workers", count=len(traces))] * (len(traces) > 1)
    devices = Counter(name for name in answer["devices"].columns["name"] if name)
    facts += [name if count == 1 else f"{count} x {name}" for name, count in devices.items()]
    return " · ".join([*facts, setting.t("{count} events", count=f"{sum(trace['events'] for trace in traces):,}")])


def _step(answer: Answer, setting: Setting) -> Tile:
    t, rows = setting.t, answer["step_time"].rows()
    if not rows:
        return Tile(t("Step time"), t("unknown"), t("Nothing here has a place in time."))
    step = max(rows, key=lambda row: row["median_ns"])
    length = units.duration(step["median_ns"])
    if step["method"] == "window":
        return Tile(t("Step time"), t("unknown"), t("No steps were found in {length} of trace.", length=length))
    low, high = units.duration(step["min_ns"]), units.duration(step["max_ns"])
    spread = t("{low} to {high} over {count} steps", low=low, high=high, count=f"{step['steps']:,}")
    remarks = [spread if step["steps"] > 1 else t("one step, so no spread")]
    remarks += [t("inferred")] * (step["method"] == "repetition") + [t("slowest worker")] * (len(rows) > 1)
    remarks += [t("partial, so the real one may be longer")] * (not step["complete"])
    return Tile(t("Median step"), length, " · ".join(remarks), "" if step["complete"] else "warning")


def _busy(answer: Answer, setting: Setting) -> list[Tile]:
    for part, label in (("compute", setting.t("Device computing")), ("operators", setting.t("Host in operators"))):
        if shares := [row["share"] for row in answer["breakdown"].where(part=part)]:
            remark = setting.t("of the step") if len(shares) == 1 else setting.t("of the step, at the median worker")
            return [Tile(label, units.percent(median(shares)), remark)]
    return []


def _saving(answer: Answer, setting: Setting) -> Tile:
    t = setting.t
    if answer.findings and (best := answer.findings[0]).saving_ns:
        low, high = units.duration(best.saving_low_ns), units.duration(best.saving_high_ns)
        remark = t("a step ({low} to {high}), as predicted by replay", low=low, high=high)
        return Tile(t("The best fix saves"), units.duration(best.saving_ns), remark, "good")
    return Tile(t("Findings"), str(len(answer.findings)))


def _trust(warnings: list[list[Row]], setting: Setting) -> Tile:
    t = setting.t
    if warnings:
        return Tile(t("Trust"), t("Read with care"), t("Failed checks: {count}", count=len(warnings)), "warning")
    return Tile(t("Trust"), t("Good"), t("No check failed."), "good")
