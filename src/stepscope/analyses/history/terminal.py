"""The layout of `history`, and its sentences."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, median

from stepscope.analyses.history import totals
from stepscope.analyses.history.log import FEWEST_STEPS
from stepscope.model.answer import Answer, Row, Table, grouped
from stepscope.model.message import Message, joined, listed, say, sentences, term
from stepscope.model.units import counted, duration, percent, size
from stepscope.render.findings_screen import draw_findings
from stepscope.render.screen import Screen

_BARS, _PLAIN_BARS = " ▁▂▃▄▅▆▇█", " ..--==##"
_WIDTH = 60
_NOTABLE, _COSTLY_STALL = 0.0005, 0.02  # of the run


def gist(answer: Answer) -> str:
    outcome = "" if answer.findings or doubt(answer) else _no_finding(answer)
    return sentences(run_sentence(answer), outcome, "" if doubt(answer) else _longest_stall(answer), *_remarks(answer))


def doubt(answer: Answer) -> str | None:
    if max(answer["ranks"].columns["steps"]) <= FEWEST_STEPS:
        return say("Too few steps are logged to tell whether they change.")
    return None


def run_sentence(answer: Answer) -> str:
    ranks = answer["ranks"].rows()
    steps = counted(max(row["steps"] for row in ranks), "step")
    text = say(
        "The watch log has {steps} of {ranks}, with a median of {time}.",
        steps=steps,
        ranks=counted(len(ranks), "rank"),
        time=duration(max((row["median_ns"] for row in ranks if row["median_ns"]), default=None)),
    )
    states = {row["state"] for row in ranks}
    if "restarted" in states:
        return sentences(text, say("This attempt was cut short, and a later one follows."))
    return sentences(text, say("The job is still running, or was killed.") if "open" in states else "")


def _no_finding(answer: Answer) -> str:
    slower = [row for row in answer["changes"].rows() if row["change_share"] > 0 and row["lasts"]]
    if not slower:
        return say("No lasting slowdown.")
    worst = max(slower, key=lambda row: row["change_share"])
    return say(
        "No slowdown is reported: the largest lasting change, {share:+.0%} from step {step:,} ({cause}), is too small "
        "or too brief to tell from the machine's noise.",
        share=worst["change_share"],
        step=worst["step"],
        cause=term(worst["cause"]),
    )


def _longest_stall(answer: Answer) -> str:
    stall = max(answer["stalls"].rows(), key=lambda row: row["duration_ns"], default=None)
    whole = sum(answer["time"].columns["time_ns"]) / len(answer["ranks"])
    if not stall or stall["duration_ns"] < _COSTLY_STALL * whole:
        return ""
    step, time = stall["stalled_step"], duration(stall["duration_ns"])
    # Of several ranks, the one that stalls longest may only be waiting.
    if stall["line"] and len(answer["ranks"]) == 1:
        return say("Step {step:,} stalled for {time}, in {line}.", step=step, time=time, line=stall["line"])
    return say("Step {step:,} stalled for {time}.", step=step, time=time)


def lost_shares(answer: Answer) -> dict[str, float]:
    """Each part of the time but the steps' own, as the mean of the ranks."""
    shares = {same[0]["part"]: fmean(row["share"] for row in same) for same in grouped(answer["time"].rows(), "part")}
    return {part: share for part, share in shares.items() if part != totals.WORK}


def _remarks(answer: Answer) -> Iterator[str]:
    """On memory that creeps, and ranks that drift or lag."""
    ranks = answer["ranks"].rows()
    for same in grouped(answer["memory"].where(creeps=True), "measured_on"):
        worst = max(same, key=lambda row: row["per_step_bytes"])
        yield say(
            "Memory creeps on the {side} of {ranks}: {rate} a step, from {first} to {last}.",
            side=term(worst["measured_on"]),
            ranks=_named(same),
            rate=size(worst["per_step_bytes"]),
            first=size(worst["first_bytes"]),
            last=size(worst["last_bytes"]),
        )
    if drifting := [row for row in ranks if row["drifts"]]:
        yield say(
            "Drifting behind its peers, by {time} a step: {ranks}.",
            time=duration(max(row["late_lead_ns"] for row in drifting)),
            ranks=_named(drifting),
        )


def _named(rows: list[Row]) -> str:
    return listed(f"rank {row['rank']}" for row in rows)


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    recordings = grouped(answer["traces"].rows(), "run", "span")
    for index, traces in enumerate(recordings):
        if len(recordings) > 1:
            if index:
                screen.line()
            screen.recording_title(traces[0]["run"], traces[0]["span"])
        _draw_recording(screen, _of_recording(answer, traces), top)
    screen.notes(answer.notes)


def _of_recording(answer: Answer, traces: list[Row]) -> Answer:
    place = traces[0]["run"], traces[0]["span"]

    def own(table: Table) -> Table:
        if "trace_id" in table.columns:
            by_trace = table.rows_by("trace_id")
            return table.take(sorted(row for trace in traces for row in by_trace.get((trace["trace_id"],), ())))
        return table.take(table.rows_by("run", "span").get(place, ()))

    findings = [each for each in answer.findings if (each.run, each.span) == place]
    return replace(
        answer, tables=[own(each) for each in answer.tables if each.schema.name != "steps"], findings=findings
    )


def _draw_recording(screen: Screen, answer: Answer, top: int | None) -> None:
    draw_findings(screen, answer.findings)
    screen.entry(say("Run"), sentences(gist(answer), doubt(answer) or ""))
    _draw_curve(screen, answer)
    shares = sorted(lost_shares(answer).items(), key=lambda pair: -pair[1])
    if lost := [
        say("{part} {share}", part=term(part), share=percent(share)) for part, share in shares if share > _NOTABLE
    ]:
        screen.entry(say("Lost"), joined(", ", lost))
    changes, stalls = answer["changes"], answer["stalls"]
    order = sorted(
        range(len(changes)),
        key=lambda row: (not changes.columns["is_finding"][row], -abs(changes.columns["change_share"][row])),
    )
    longest = sorted(range(len(stalls)), key=lambda row: -stalls.columns["duration_ns"][row])
    hidden = ("is_finding", "lasts", "last_step", "name", "trace_id") + ("ranks_at_fault", "rank") * (
        len(answer["ranks"]) == 1
    )
    for table in (
        changes.take(sorted(order[:top]) + order[len(order) if top is None else top :]),
        stalls.take(longest[: top and max(top - 5, 1)]),
        answer["ranks"].take(range(len(answer["ranks"]) * (len(answer["ranks"]) > 1))),
    ):
        if len(table):
            screen.line()
            screen.line((Message.of(table.schema.title, table.schema.title, {}), "bold cyan"))
            screen.table(Table(table.schema.hiding(*hidden), table.columns), top)
    _draw_captures(screen, answer)


def _draw_curve(screen: Screen, answer: Answer) -> None:
    rows = [row for row in answer["curve"].rows() if row["median_ns"]]
    if len(rows) < 2:
        return
    first, last = min(row["first_step"] for row in rows), max(row["last_step"] for row in rows)
    cells: list[list[int]] = [[] for _ in range(min(_WIDTH, last - first + 1))]
    for row in rows:
        cells[(row["first_step"] - first) * len(cells) // (last - first + 1)].append(row["median_ns"])
    times = [median(cell) if cell else 0 for cell in cells]
    bars, highest = _BARS if screen.is_unicode else _PLAIN_BARS, max(times)
    drawn = "".join(bars[max(round(time / highest * (len(bars) - 1)), time > 0)] for time in times)
    scale = say("steps {first:,} to {last:,}, up to {time}", first=first, last=last, time=duration(highest))
    screen.line(" " * 7, (drawn, "cyan"), "  ", (scale, "dim"))


def _draw_captures(screen: Screen, answer: Answer) -> None:
    captures = [same[0] for same in grouped(answer["captures"].rows(), "first_step")]
    if captures:
        screen.line()
        screen.line((say("Captures"), "bold cyan"))
        rows = [
            [say("step {step:,}", step=row["first_step"]), term(row["reason"]), (row["path"] or "-").rpartition("/")[0]]
            for row in captures
        ]
        screen.grid(rows, [False] * 3, headed=False, cut=False)
    if sum(row["path"] is not None for row in captures) > 1:
        screen.line((say("`stepscope diff` compares two of these folders."), "dim"))
