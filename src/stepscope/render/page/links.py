"""From a table's row to its events in the timeline."""

from stepscope.render.page.context import Row, Setting

# Tables whose `name` is that of events.
_NAMED = {"kernels", "ops", "roofline", "stages", "copies", "annotations", "modules", "operators", "stalls", "nodes"}
_AROUND_NS = 500_000


def link_of(table: str, row: Row, setting: Setting) -> tuple[str | None, str | None]:
    """The column that carries the link, and its address."""
    trace, name = row.get("trace_id"), row.get("name")
    if setting.address is None:
        return None, None
    if table == "result":
        event = row.get("id")
        is_event = type(trace) is int and type(event) is int and "track_id" in row and trace in setting.workers
        return ("id", setting.timeline(trace=trace, events=event)) if is_event else (None, None)
    if row.get("event_id") is not None:
        return "name", setting.timeline(trace=trace, events=row["event_id"], critical=1)
    if (start := row.get("start_ns")) is not None and trace is not None:
        end = row.get("end_ns") or start + (row.get("duration_ns") or _AROUND_NS)
        return "start_ns", setting.timeline(trace=trace, **{"from": start, "to": end})
    if table == "peaks" and (time := row["time_ns"]) is not None:
        return "time_ns", setting.timeline(trace=trace, **{"from": time - _AROUND_NS, "to": time + _AROUND_NS})
    if table in _NAMED and name and name != row.get("family") and not name.startswith("("):
        return "short_name" if "short_name" in row else "name", setting.timeline(trace=trace, find=name[:1500])
    if row.get("step") is not None:
        return "step", setting.timeline(trace=trace, step=row["step"])
    return None, None
