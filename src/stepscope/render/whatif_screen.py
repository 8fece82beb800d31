"""The layout of `whatif`: the verdict first."""

from stepscope.model.answer import Answer
from stepscope.model.units import duration, percent
from stepscope.render.screen import Screen


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    for row in answer["verdict"].rows():
        if len(answer["verdict"]) > 1:
            screen.line((f"{row['run']}, span {row['span']}", "bold cyan"))
        gain = row["replayed_ns"] - row["predicted_ns"]
        change = (
            f"{duration(abs(gain))} {'less' if gain > 0 else 'more'}, {row['speedup'] or 0:.2f}x"
            if gain
            else "no change"
        )
        screen.line("Predicted  ", (duration(row["predicted_ns"]), "bold"), f" a step ({change})")
        screen.line(
            f"Unchanged  {duration(row['measured_ns'])} measured, {duration(row['replayed_ns'])} replayed: "
            f"replay error {percent(row['replay_error'])}"
        )
        if row["next_limit"]:
            screen.line(f"Limit      {row['next_limit']} then has {row['next_limit_share']:.0%} of the critical path")
        screen.line()
    screen.table(answer["prediction"], top)
    screen.line()
    screen.table(answer["replay"], top)
    screen.notes(answer.notes)
