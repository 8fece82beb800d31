"""What the summary says of a server, in the terminal and on the page."""

from statistics import median

from stepscope.model.answer import Answer, Row
from stepscope.model.message import say
from stepscope.model.units import counted, duration


def modes_of(answer: Answer, step: Row) -> list[Row]:
    """The statistics of each mode of the worker that `step` is of, where one figure would pool several."""
    rows = answer["statistics"].where(trace_id=step["trace_id"])
    return rows if len(rows) > 1 else []


def serving_sentences(answer: Answer, step: Row) -> list[str]:
    found = []
    requests = answer["requests"].where(trace_id=step["trace_id"])
    if any(row["prompt_tokens"] or row["new_tokens"] for row in requests):
        found.append(
            say(
                "{requests} of {prompt} prompt tokens and {new} new ones; the median took {time}.",
                requests=counted(len(requests), "request"),
                prompt=_range(requests, "prompt_tokens"),
                new=_range(requests, "new_tokens"),
                time=_usual(requests),
            )
        )
    if step["shared"] and requests:
        found.append(
            say(
                "Requests ran side by side, and those share a step. The median call of the model took {time}.",
                time=_usual(requests),
            )
            if not found
            else say("Requests ran side by side, so each mode's time is that of its iterations on the host.")
        )
    if step["idle_ns"]:
        found.append(
            say(
                "Idle between requests for {share:.0%} of the time ({time}), which is in no step.",
                share=step["idle_share"],
                time=duration(step["idle_ns"]),
            )
        )
    return found


def _usual(requests: list[Row]) -> str:
    return duration(round(median(row["duration_ns"] for row in requests)))


def _range(rows: list[Row], column: str) -> str:
    counts = [row[column] for row in rows if row[column] is not None]
    if not counts:
        return "?"
    low, high = f"{min(counts):,}", f"{max(counts):,}"
    return low if low == high else say("{low} to {high}", low=low, high=high)
