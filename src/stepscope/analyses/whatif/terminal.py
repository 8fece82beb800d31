"""The layout of `whatif`: the verdict first."""

from stepscope.model.answer import Answer, Row
from stepscope.model.message import say, term
from stepscope.model.units import duration, percent
from stepscope.render.screen import Screen

_LABEL = 11


def _prediction(row: Row) -> list[str | tuple[str, str]]:
    if not row["trusted"]:
        return [
            (say("unknown: the replay of this trace is not trusted, so neither are the figures below"), "bold yellow")
        ]
    low, high = duration(row["predicted_low_ns"]), duration(row["predicted_high_ns"])
    if row["speedup"] is None and row["predicted_ns"]:
        return [
            say("{low} to {high} a step: without all ranks, transfer cannot be told from waiting", low=low, high=high)
        ]
    gain = row["replayed_ns"] - row["predicted_ns"]
    figures = {"time": duration(abs(gain)), "speedup": row["speedup"] or 0}
    change = say("{time} less, {speedup:.2f}x", **figures) if gain > 0 else say("no change")
    if gain < 0:
        change = say("{time} more, {speedup:.2f}x", **figures)
    rest = say(" a step, within {low} to {high} ({change})", low=low, high=high, change=change)
    return [(duration(row["predicted_ns"]), "bold"), rest]


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    for row in answer["verdict"].rows():
        if len(answer["verdict"]) > 1:
            screen.recording_title(row["run"], row["span"])
        if row["predicted_unprofiled_ns"] is not None:
            rest = say(
                " a step, from {before}. The figures below include the profiler's cost.",
                before=duration(row["unprofiled_ns"]),
            )
            screen.paragraph(
                screen.padded(say("Unprofiled"), _LABEL), (duration(row["predicted_unprofiled_ns"]), "bold"), rest
            )
        screen.paragraph(screen.padded(say("Predicted"), _LABEL), *_prediction(row))
        replay = say(
            "{measured} measured, {replayed} replayed: replay error {error}",
            measured=duration(row["measured_ns"]),
            replayed=duration(row["replayed_ns"]),
            error=percent(row["replay_error"]),
        )
        unchanged = duration(row["measured_ns"]) if row["replay_error"] is None else replay
        screen.line(screen.padded(say("Unchanged"), _LABEL), unchanged)
        if row["next_limit"] and row["trusted"]:
            limit = say(
                "{cause} then has {share:.0%} of the critical path",
                cause=term(row["next_limit"]),
                share=row["next_limit_share"],
            )
            screen.line(screen.padded(say("Limit"), _LABEL), limit)
        screen.line()
    screen.table(answer["prediction"], top)
    if any(error is not None for error in answer["replay"].columns["error"]):
        screen.line()
        screen.table(answer["replay"], top)
    screen.notes(answer.notes)
