"""The layout of `memory`: for each device its peak, a sparkline, what was alive, and the steps."""

from stepscope.model.answer import Answer, Row, grouped
from stepscope.model.message import joined, say, term
from stepscope.model.units import counted, duration, percent, size
from stepscope.render.cells import short_path
from stepscope.render.screen import Screen

_LABEL, _CELLS = 11, 72


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    peaks = answer["peaks"].rows()
    has_many = len({peak["trace_id"] for peak in peaks}) > 1
    on_device = {peak["trace_id"] for peak in peaks if peak["device_id"] is not None}
    for peak in peaks:
        place = {key: peak[key] for key in ("trace_id", "device_id")}
        title = say("Host") if peak["device_id"] is None else say("Device {device}", device=peak["device_id"])
        screen.line(
            (say("{place} of trace {trace}", place=title, trace=peak["trace_id"]) if has_many else title, "bold cyan")
        )
        _draw_peak(screen, peak)
        _draw_curve(screen, answer["curve"].where(**place))
        # Beside a device, the host's memory is seldom the question.
        if peak["device_id"] is not None or peak["trace_id"] not in on_device:
            _draw_alive(screen, answer["at_peak"].where(**place), top)
            for name, heading in (("growth", say("Per step")), ("operators", say("Allocations by operator"))):
                if rows := answer[name].where(**place):
                    screen.line()
                    screen.line((heading, "bold"))
                    screen.table(answer[name].schema.table(rows, device_id=None), top)
        screen.line()
    if len(stalls := answer["stalls"]):
        screen.line((say("Calls to the driver's allocator"), "bold cyan"))
        screen.table(stalls, top)
        screen.line()
    more = say("Single allocations and the whole curve: --table lifetimes, --table curve")
    screen.line((more, "dim") if peaks else say("No memory to show."))
    screen.notes(answer.notes)


def _draw_peak(screen: Screen, peak: Row) -> None:
    allocated = peak["allocated_bytes"]
    amount = say("{size} allocated", size=size(allocated))
    if allocated is None:
        amount = say("{size} above the start", size=size(peak["change_bytes"]))
    reserved = "" if peak["reserved_bytes"] is None else say(", {size} reserved", size=size(peak["reserved_bytes"]))
    capacity = say(", on a device of {size}", size=size(peak["capacity_bytes"])) if peak["capacity_bytes"] else ""
    screen.paragraph(screen.padded(say("Peak"), _LABEL), (amount, "bold"), reserved, capacity)
    where = [
        None if peak["step"] is None else say("step {step}", step=peak["step"]),
        say("phase {phase}", phase=term(peak["phase"])),
        peak["module"] and short_path(peak["module"], 50),
        peak["operator"],
    ]
    screen.paragraph(screen.padded(say("Reached in"), _LABEL), joined(", ", filter(None, where)))


def _draw_curve(screen: Screen, points: list[Row]) -> None:
    key = "allocated_bytes" if any(point["allocated_bytes"] is not None for point in points) else "change_bytes"
    known = [(point["time_ns"], point[key]) for point in points if point[key] is not None]
    if len(known) < 2 or not (span := known[-1][0] - known[0][0]):
        return
    low, high = min(value for _, value in known), max(value for _, value in known)
    cells: list[list[int]] = [[] for _ in range(max(min(_CELLS, screen.width - _LABEL - 36), 10))]
    for time, value in known:
        cells[(time - known[0][0]) * (len(cells) - 1) // span].append(value)
    marks, line, level = "▁▂▃▄▅▆▇█" if screen.is_unicode else "_.-=+*%#", "", low
    for values in cells:
        line += marks[(max([level, *values]) - low) * (len(marks) - 1) // max(high - low, 1)]
        level = values[-1] if values else level
    screen.line(
        screen.padded(say("Over time"), _LABEL),
        line,
        (say("  {low} to {high} in {time}", low=size(low), high=size(high), time=duration(span)), "dim"),
    )


def _draw_alive(screen: Screen, rows: list[Row], top: int | None) -> None:
    body = []
    for split in grouped(rows, "by"):
        by = split[0]["by"]
        # What is unknown sorts last, and must not be cut.
        shown = [row for index, row in enumerate(split) if not top or index < top or row["size_bytes"] is None]
        for row in shown:
            heading = say("by {key}", key=term(by)) if row is split[0] else ""
            name = short_path(row["name"], screen.width - 50) if by == "module" else row["name"]
            count = "-" if row["allocations"] is None else f"{row['allocations']:,}"
            body.append(
                [heading, name, size(row["size_bytes"]), "-" if row["share"] is None else percent(row["share"]), count]
            )
        if rest := split[top : top + len(split) - len(shown)] if top else []:
            share = percent(sum(row["share"] or 0 for row in rest))
            body.append(["", counted(len(rest), "other"), size(sum(row["size_bytes"] or 0 for row in rest)), share, ""])
    if body:
        screen.line()
        headings = [say("Alive at peak"), "", say("size"), say("share"), say("allocations")]
        screen.grid([headings, *body], [False, False, True, True, True])
