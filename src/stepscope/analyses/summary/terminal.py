"""The layout of `summary`: one screen, however many workers there are."""

import math
import os
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import islice

from stepscope.analyses.inference.sentences import mode_phrases, serving_remarks
from stepscope.analyses.set_aside import REASONS, count_column, set_aside_phrase
from stepscope.analyses.summary.serving import modes_of, serving_sentences
from stepscope.analyses.summary.wording import are_iterations, checks_by_name, slowest_step, verdict_of, whose_checks
from stepscope.knowledge.kernel_names import short_name
from stepscope.model.answer import Answer, Row, grouped
from stepscope.model.inputs import INPUT_OF_FINDING
from stepscope.model.message import joined, listed, say, sentences, term
from stepscope.model.units import counted, duration, percent
from stepscope.render.cells import TIMES
from stepscope.render.findings_screen import draw_findings
from stepscope.render.screen import LEVEL_STYLES, Cell, Screen

_MOST_CHECKS = 4
_BAR_CELLS = 20
_USUAL_TOP, _TOP_BELOW_FINDINGS = 5, 3
_MOST_WORKERS, _MOST_NAMED = 8, 4
_PART_STYLES = {"compute": "green", "operators": "green", "communication": "blue", "copy": "magenta"}
_PART_STYLES |= {"idle": "red", "data loading": "yellow", "waiting for the device": "cyan"}


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    answer = _draw_other_inputs(screen, answer)
    if not (traces := answer["traces"].rows()):
        screen.notes(answer.notes)
        return
    _draw_inference(screen, answer)
    if len({(trace["run"], trace["span"]) for trace in traces}) > 1:
        _draw_shared_findings(screen, answer, traces)
        _draw_conclusions(screen, answer, traces)
        _draw_workers(screen, answer, traces, with_runs=True)
    else:
        draw_findings(screen, answer.findings)
        top = top if top != _USUAL_TOP or not answer.findings else _TOP_BELOW_FINDINGS
        _draw_subject(screen, answer, traces)
        _draw_trust(screen, answer, len(traces))
        _draw_step(screen, answer)
        if len(traces) > 1:
            screen.line()
            _draw_workers(screen, answer, traces, with_runs=False)
        else:
            _draw_breakdown(screen, answer)
        _draw_kernels(screen, answer, top)
        _draw_operators(screen, answer, top)
    screen.notes(answer.notes)


def _draw_other_inputs(screen: Screen, answer: Answer) -> Answer:
    """Returns the answer without the findings that it has drawn."""
    leading, rows = [each for each in answer.findings if each.code in INPUT_OF_FINDING], answer["inputs"].rows()
    is_lone = len(grouped(rows, "run", "span")) < 2
    places = [say("In {recordings}.", recordings=_named(each.run, each.span)) for each in leading]
    draw_findings(screen, leading, () if is_lone else places)
    for row in rows[:_MOST_WORKERS]:
        where = "" if is_lone else say("In {recordings}: ", recordings=_named(row["run"], row["span"]))
        details = say(" `stepscope {command}` has the details.", command=row["command"])
        screen.paragraph((where, "bold"), sentences(row["message"] or "", row["doubt"] or ""), (details, "dim"))
    if len(rows) > _MOST_WORKERS:
        screen.line((say("{count:,} more", count=len(rows) - _MOST_WORKERS), "dim"))
    if rows and len(answer["traces"]):
        screen.line()
    return replace(answer, findings=[each for each in answer.findings if each.code not in INPUT_OF_FINDING])


def _named(run: str, span: int) -> str:
    return say("{run}, span {span}", run=run, span=span)


def _recordings_named(some: list[tuple[str, int]], traces: list[Row]) -> str:
    if len(some) == len(grouped(traces, "run", "span")):
        return say("every recording")
    return listed((_named(run, span) for run, span in some), "; ")


def _draw_shared_findings(screen: Screen, answer: Answer, traces: list[Row]) -> None:
    """Each finding of several recordings once, with the figures of the first that has it."""
    alike = defaultdict(list)
    for each in answer.findings:
        alike[each.code, each.title, each.source and (each.source.file, each.source.line)].append(each)
    groups, places = list(alike.values())[:_MOST_WORKERS], []
    for same in groups:
        holding = list(dict.fromkeys((each.run, each.span) for each in same))
        figures = say("The figures are those of {run}, span {span}.", run=same[0].run, span=same[0].span)
        where = say("In {recordings}.", recordings=_recordings_named(sorted(holding), traces))
        places.append(sentences(where, figures if len(holding) > 1 else ""))
    draw_findings(screen, [same[0] for same in groups], places)


def _draw_conclusions(screen: Screen, answer: Answer, traces: list[Row]) -> None:
    """What limits each recording, and what it means if it has no finding. Those that agree share a line."""
    recording_of = {trace["trace_id"]: (trace["run"], trace["span"]) for trace in traces}
    breakdowns, alike = defaultdict(list), defaultdict(list)
    for row in answer["breakdown"].rows():
        breakdowns[recording_of[row["trace_id"]]].append(row)
    for row in answer["conclusion"].rows():
        recording = row["run"], row["span"]
        if text := sentences(verdict_of(breakdowns[recording]), row["message"]):
            alike[text].append(recording)
    for text, recordings in list(alike.items())[:_MOST_WORKERS]:
        screen.paragraph((say("In {recordings}: ", recordings=_recordings_named(recordings, traces)), "bold"), text)
    if len(alike) > _MOST_WORKERS:
        screen.line((say("{count:,} more", count=sum(map(len, list(alike.values())[_MOST_WORKERS:]))), "dim"))
    if alike:
        screen.line()


def _draw_inference(screen: Screen, answer: Answer) -> None:
    if not len(answer["modes"]):
        return
    for index, phrase in enumerate(islice(mode_phrases(answer), _MOST_WORKERS)):
        screen.entry("" if index else say("Speed"), (phrase, "bold"))
    for sentence in islice(serving_remarks(answer), _MOST_CHECKS):
        screen.entry("", sentence)
    screen.entry("", (say("`stepscope inference` has the details."), "dim"))
    screen.line()


def _draw_subject(screen: Screen, answer: Answer, traces: list[Row]) -> None:
    first = traces[0]
    facts: list[str] = [
        say("{formats} format", formats=joined(" and ", dict.fromkeys(trace["format"] for trace in traces)))
    ]
    world = first["world_size"]
    if len(traces) == 1 and (rank := first["rank"]) is not None:
        facts.append(say("rank {rank} of {world}", rank=rank, world=world) if world else f"rank {rank}")
    elif len(traces) > 1:
        workers = counted(len(traces), "worker")
        facts.append(say("{workers} of {world}", workers=workers, world=world) if world else workers)
    devices = Counter(device["name"] or say("unnamed device") for device in answer["devices"].rows())
    facts += [name if count == 1 else f"{count} x {name}" for name, count in devices.items()]
    if len(answer["checks"].where(check="no-device")) == len(traces):
        facts.append(say("CPU only"))
    longest = max((trace["duration_ns"] for trace in traces if trace["duration_ns"] is not None), default=None)
    events = counted(sum(trace["events"] for trace in traces), "event")
    facts.append(say("{events} over {time}", events=events, time=duration(longest)) if longest else events)
    screen.entry(say("Trace"), (os.path.basename(first["path"]) if len(traces) == 1 else first["run"], "bold"))
    screen.entry("", joined(", ", facts))


def _draw_trust(screen: Screen, answer: Answer, trace_count: int) -> None:
    checks = checks_by_name(answer)
    warned = answer["checks"].where(level="warning")
    verdict = (say("Read with care."), "bold yellow") if warned else (say("Good: no check failed."), "green")
    screen.entry(say("Trust"), verdict, (say(" `stepscope health` has the details.") if checks else "", "dim"))
    for same in checks[:_MOST_CHECKS]:
        first, where = same[0], say(" ({remark})", remark=whose_checks(answer, same))
        mark = "! " if first["level"] == "warning" else "- "
        screen.paragraph(
            (" " * 7 + mark, LEVEL_STYLES[first["level"]]), first["message"], (where if trace_count > 1 else "", "dim")
        )


def _draw_step(screen: Screen, answer: Answer) -> None:
    rows = answer["step_time"].rows()
    step = slowest_step(rows) if rows else None
    if step and (modes := modes_of(answer, step)):
        for index, mode in enumerate(modes):
            unsaid = {count_column(reason): 0 for reason in REASONS} | {"anchor": None, "first_job_step": None}
            phrases = _step_phrases([step | mode | (unsaid if index + 1 < len(modes) else {})] * len(rows))
            screen.entry("" if index else say("Step"), term(mode["mode"]), " ", *phrases)
        if step["unprofiled_steps"]:
            screen.entry("", say("All modes: "), duration(step["unprofiled_median_ns"]), _unprofiled_spread(step))
    elif step and step["unprofiled_steps"]:
        screen.entry(say("Step"), (duration(step["unprofiled_median_ns"]), "bold"), _unprofiled_spread(step))
        screen.entry("", say("Profiled, as in the figures below: "), *_step_phrases(rows))
    else:
        screen.entry(say("Step"), *_step_phrases(rows))
    for sentence in serving_sentences(answer, step) if step else ():
        screen.entry("", sentence)
    if sentence := verdict_of(answer["breakdown"].rows()):
        screen.entry("", sentence)
    for message in filter(None, answer["conclusion"].columns["message"]):
        screen.entry("", (message, "dim"))


def _unprofiled_spread(step: Row) -> str:
    return say(
        " median unprofiled, {low} to {high} over {steps:,} steps",
        low=duration(step["unprofiled_min_ns"]),
        high=duration(step["unprofiled_max_ns"]),
        steps=step["unprofiled_steps"],
    )


def _step_phrases(rows: list[Row]) -> list[Cell]:
    if not rows:
        return [say("unknown: nothing in the trace has a place in time")]
    step = slowest_step(rows)
    length = (duration(step["median_ns"]), "bold")
    if step["method"] == "window":
        unknown = say("unknown. With no markers and nothing that repeats, the whole trace is one window of ")
        return [unknown, length, say(".")]
    low, high = duration(step["min_ns"]), duration(step["max_ns"])
    spread = say(" median, {low} to {high} over {steps:,} steps", low=low, high=high, steps=step["steps"])
    remarks = [aside] if (aside := set_aside_phrase(step)) else []
    remarks += [] if step["complete"] else [say("every step is partial, so the real one may be longer")]
    if are_iterations(step):
        several = say("iterations that the server marked")
        remarks.append(several if step["steps"] > 1 else say("an iteration that the server marked"))
    elif step["anchor"]:
        remarks.append(say("inferred from the repetition of {name}", name=short_name(step["anchor"])[:60]))
    if step["first_job_step"] is not None:
        remarks.append(say("from the job's step {number:,}", number=step["first_job_step"]))
    remarks += [say("the slowest worker")] if len(rows) > 1 else []
    remark = say(" ({remark})", remark=joined("; ", remarks)) if remarks else ""
    return [length, spread if step["steps"] > 1 else say(" (one step, so no spread)"), (remark, "dim")]


def _draw_breakdown(screen: Screen, answer: Answer) -> None:
    sides = {rows[0]["device_id"]: rows for rows in grouped(answer["breakdown"].rows(), "device_id")}
    if len(sides) > 3:
        screen.line()
        _draw_workers(screen, answer, answer["traces"].rows(), with_runs=False)
        sides = {None: sides[None]} if None in sides else {}
    grid, block = list[list[Cell]](), "█" if screen.is_unicode else "#"
    for device, rows in sides.items():
        for index, row in enumerate(row for row in rows if row["mean_ns"]):
            side = "" if index else say("Host") if device is None else say("Device {device}", device=device)
            bar = (block * round(row["share"] * _BAR_CELLS), _PART_STYLES.get(row["part"], "bright_black"))
            grid.append([(side, "bold"), term(row["part"]), duration(row["mean_ns"]), percent(row["share"]), bar])
    if grid:
        screen.line()
        screen.grid(grid, [False, False, True, True, False], headed=False)


def _draw_workers(screen: Screen, answer: Answer, traces: list[Row], *, with_runs: bool) -> None:
    steps = {row["trace_id"]: row for row in answer["step_time"].rows()}
    warned = {row["trace_id"] for row in answer["checks"].where(level="warning")}
    shares: dict[int, dict[int | None, dict[str, float]]] = defaultdict(dict)  # by trace, device and part
    on_devices = any(device is not None for device in answer["breakdown"].columns["device_id"])
    for row in answer["breakdown"].rows():
        if (row["device_id"] is not None) == on_devices:
            shares[row["trace_id"]].setdefault(row["device_id"], {})[row["part"]] = row["share"]
    parts: tuple[str, ...] = (
        ("compute", "communication", "copy", "idle") if on_devices else ("operators", "communication", "data loading")
    )
    if "unrecorded" in answer["breakdown"].columns["part"]:
        parts += ("unrecorded",)
    rows, named = [], {each.trace_id for each in answer.findings[:_MOST_NAMED] if each.rank is not None}
    for trace in traces:
        step, sides = steps.get(trace["trace_id"]), shares[trace["trace_id"]]
        length = step["median_ns"] if step else None
        for device, side in (sides or {None: {}}).items():
            names = [trace["run"], str(trace["span"])] if with_runs else []
            worker = say("{worker} device {device}", worker=trace["worker"], device=device)
            names += [
                worker if len(sides) > 1 else trace["worker"],
                "-" if trace["rank"] is None else str(trace["rank"]),
            ]
            shown = duration(length) if step and step["method"] != "window" else "-"
            figures = [percent(side[part]) if part in side else "-" for part in parts]
            trust = term("warning") if trace["trace_id"] in warned else say("ok")
            # In a job whose ranks keep step, the one that a finding names need not be among the slowest.
            rows.append((math.inf if trace["trace_id"] in named else length or 0, [*names, shown, *figures, trust]))
    most = _MOST_WORKERS * (4 if with_runs else 1)
    kept = rows if len(rows) <= most else rows[:most] if with_runs else sorted(rows, key=lambda row: -row[0])[:most]
    headings = [say("run"), say("span")] if with_runs else []
    headings += [say("worker"), say("rank"), say("step"), *map(term, parts), say("trust")]
    screen.grid([headings, *(row for _, row in kept)], [name not in ("run", "worker", "trust") for name in headings])
    if len(rows) > most:
        more = say("{count:,} more", count=len(rows) - most)
        screen.line((joined(", ", (more, "" if with_runs else say("none slower"), say("in --format json"))), "dim"))


def _draw_kernels(screen: Screen, answer: Answer, top: int | None) -> None:
    if rows := answer["kernels"].rows(top):
        grid: list[list[str]] = [[say("Top kernels, in total"), say("family"), say("calls"), say("time"), say("share")]]
        for row in rows:
            figures = [f"{row['calls']:,}", duration(row["total_ns"]), percent(row["share"])]
            grid.append([row["short_name"], term(row["family"]) if row["family"] else "", *figures])
        screen.line()
        screen.grid(grid, [False, False, True, True, True])


def _draw_operators(screen: Screen, answer: Answer, top: int | None) -> None:
    if rows := answer["ops"].rows(top):
        keys = ["device_self_ns", "host_self_ns"] if rows[0]["device_self_ns"] else ["host_self_ns", "host_total_ns"]
        headings = [answer["ops"].schema.title, say("calls"), *(TIMES[key] for key in keys)]
        body = ([row["name"], f"{row['calls']:,}", *(duration(row[key]) for key in keys)] for row in rows)
        screen.line()
        screen.grid([headings, *body], [False, True, True, True])
