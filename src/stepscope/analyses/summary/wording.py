"""What the terminal and the page both say of a summary."""

from statistics import median

from stepscope.knowledge.serving_marks import is_engine_iteration
from stepscope.model.answer import Answer, Row, grouped
from stepscope.model.message import capitalised, joined, listed, say, term

_HOST_PHRASES = {
    "data loading": say("loading data"),
    "waiting for the device": say("waiting for the device"),
    "operators": say("in operators"),
    "communication": say("communicating"),
    "outside operators": say("outside operators (Python, or code that was not recorded)"),
}


def checks_by_name(answer: Answer) -> list[list[Row]]:
    """The rows of each check that failed or left a note, warnings first."""
    checks = (check for check in answer["checks"].rows() if check["level"] != "missing")
    return grouped(sorted(checks, key=lambda check: check["level"] != "warning"), "check")


def whose_checks(answer: Answer, same: list[Row]) -> str:
    """The workers that a check concerns, starting with the one whose message is shown."""
    labels = {
        row["trace_id"]: row["worker"] if row["rank"] is None else f"rank {row['rank']}"
        for row in answer["traces"].rows()
    }
    first, *others = dict.fromkeys(row["trace_id"] for row in same)
    everyone = len(others) + 1 == len(labels)
    if len({row["message"] for row in same}) == 1 or not others:
        return say("all workers") if everyone else listed(labels[each] for each in (first, *others))
    rest = say("all workers") if everyone else listed(labels[each] for each in others)
    return say("{worker}; likewise {others}", worker=labels[first], others=rest)


def slowest_step(rows: list[Row]) -> Row:
    """A worker with no steps, such as a coordinator, does not set the step of those that have them."""
    return max(rows, key=lambda row: (row["method"] != "window", row["median_ns"]))


def are_iterations(step: Row) -> bool:
    """Whether a server marked these steps. Each mark is named after its batch, so no one name repeats."""
    return bool(step["anchor"]) and is_engine_iteration(step["anchor"])


def verdict_of(breakdown: list[Row]) -> str:
    """One sentence on what limits the step, from the rows of `breakdown`."""

    def typical(on_device: bool) -> dict[str, float]:
        rows = (row for row in breakdown if (row["device_id"] is not None) == on_device)
        return {same[0]["part"]: median(row["share"] for row in same) for same in grouped(rows, "part")}

    device, host = typical(True), typical(False)
    busiest = max(host, key=host.__getitem__, default=None)
    if host.get("data loading", 0) > max(device.get("idle", 1) / 2, 0.05):
        busiest = "data loading"
    on_host = None
    if busiest:
        on_host = say(
            "the host spends {share:.0%} of the time {doing}", share=host[busiest], doing=_HOST_PHRASES[busiest]
        )
    if not device:
        return capitalised(say("{phrase}.", phrase=on_host)) if on_host else ""
    if (unrecorded := device.get("unrecorded", 0)) >= 0.1:
        return say(
            "For {share:.0%} of the time the device's activity was not recorded, so what limits it is unknown.",
            share=unrecorded,
        )
    worst = max(("idle", "communication", "copy"), key=lambda part: device.get(part, 0))
    if device[worst] < 0.1:
        return say(
            "The device computes {share:.0%} of the time, so its kernels set the step: `stepscope efficiency` shows "
            "how far they are from its peaks, and `stepscope layers` which blocks of the model take the time.",
            share=device["compute"],
        )
    if worst == "idle":
        idle = say("The device is idle {share:.0%} of the time", share=device["idle"])
        return say("{phrase}.", phrase=joined("; ", (idle, on_host or "")))
    work = say("copies") if worst == "copy" else term(worst)
    return say(
        "The device spends {share:.0%} of the time on {work} that no compute hides.", share=device[worst], work=work
    )
