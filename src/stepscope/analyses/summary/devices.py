"""Each device's busy and idle time, from its first event to its last."""

import numpy as np

from stepscope.analyses.activity import DEVICE_PARTS, device_layers
from stepscope.model.answer import TRACE_ID, Schema, Table
from stepscope.model.intervals import partition
from stepscope.model.subject import Subject

DEVICES = Schema.of(
    "devices",
    "Each device's time, from its first event to its last. Times are unknown where its work was not recorded.",
    trace_id=TRACE_ID,
    device_id=("id", "The device's number in its process."),
    name=("text", "The device's model."),
    span_ns=("ns", "From the start of its first work to the end of its last: busy, unrecorded and idle."),
    busy_ns=("ns", "Time with any kernel, copy or memset running; overlap counts once."),
    idle_ns=("ns", "Time with nothing running."),
    compute_ns=("ns", "Time with a memset, or a kernel other than a collective, running."),
    communication_ns=("ns", "Time with a collective running and no compute."),
    copy_ns=("ns", "Time with only copies running."),
    unrecorded_ns=("ns", "Time in which launched work was pending, behind work that is not in the file."),
).shown_as(of_devices=True)


def device_table(subject: Subject) -> Table:
    trace, rows = subject.trace, []
    for device in trace.devices:
        row: dict[str, object] = {"trace_id": subject.trace_id, "device_id": device.id, "name": device.name}
        rows.append(row)
        work = subject.chosen(trace.work_by_device.get(-1 if device.id is None else device.id, np.zeros(0, int)))
        if len(work):
            start, end = trace.events.start[work].min(keepdims=True), trace.events.end(work).max(keepdims=True)
            parts = [int(part[0]) for part in partition(device_layers(trace, work), start, end)]
            row |= {f"{name}_ns": part for name, part in zip(DEVICE_PARTS, parts, strict=True)}
            row |= {"span_ns": sum(parts), "busy_ns": sum(parts[:3])}
    return DEVICES.table(rows)
