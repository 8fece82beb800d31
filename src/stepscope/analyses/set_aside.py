"""How the steps that averages leave out are named and explained."""

from collections.abc import Iterator, Mapping

from stepscope.model.answer import Row
from stepscope.model.message import joined, say
from stepscope.model.subject import Subject
from stepscope.model.units import counted, duration

REASONS = ("warm-up", "start-up", "empty-tail", "shutdown", "partial")


def count_column(reason: str) -> str:
    return f"{reason.replace('-', '_')}_steps"


def counted_by_reason(counts: Mapping[str, int]) -> str:
    """Such as "1 start-up step and 2 partial steps"; empty if there are none."""
    phrases = {
        "warm-up": counted(counts.get("warm-up", 0), "warm-up step"),
        "start-up": counted(counts.get("start-up", 0), "start-up step"),
        "empty-tail": say("1 step with an empty tail"),
        "shutdown": say("1 step in which the program ended"),
        "partial": counted(counts.get("partial", 0), "partial step"),
    }
    return joined(" and ", (phrases[reason] for reason in REASONS if counts.get(reason)))


def set_aside_phrase(step_time: Row) -> str:
    """What a row of the summary's `step_time` leaves out; empty if nothing."""
    steps = counted_by_reason({reason: step_time[count_column(reason)] for reason in REASONS})
    return say("{steps} set aside", steps=steps) if steps and step_time["complete"] else ""


def edge_notes(subject: Subject) -> Iterator[str]:
    steps, typical = subject.trace.steps, subject.typical_steps
    why = {
        "start-up": say("it holds start-up that the others lack, such as a first copy or filling the device's queue"),
        "empty-tail": say("it goes on after its last operator and kernel, with nothing recorded"),
        "shutdown": say("the program ended in it. The interpreter's shutdown belongs to no step"),
    }
    for row, reason in subject.set_aside.items():
        if reason in why and row not in typical:
            yield say("Step {number} is set aside: {why}.", number=int(steps.number[row]), why=why[reason])
    if len(steps) and steps.method != "window" and subject.chosen_steps[0]:
        waited = int(steps.start[0] - steps.host_start[0])
        if waited > (steps.end[0] - steps.start[0]) / 10:
            yield say(
                "The first step starts with its own device work. The {time} before that went to earlier work.",
                time=duration(waited),
            )
