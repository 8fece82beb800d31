"""The machine and the software, and how hard each device worked."""

import numpy as np

from stepscope.knowledge.tensor_cores import has_matrix_units, tensor_core_verdicts
from stepscope.model.answer import TRACE_ID, Answer, Row, Schema
from stepscope.model.arrays import Ids
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import MATRIX_FAMILIES, Kind
from stepscope.model.message import say
from stepscope.model.subject import Subject
from stepscope.model.trace import Trace
from stepscope.model.units import percent

UTILISATION = Schema.of(
    "utilisation",
    "Each device, over the chosen steps.",
    trace_id=TRACE_ID,
    device_id=("id", "The device's number in its process."),
    name=("text", "Its model."),
    memory_bytes=("bytes", "Its total memory."),
    capability=("text", "Its compute capability."),
    processors=("count", "Its streaming multiprocessors, or compute units."),
    utilisation=("share", "The part of the steps with a kernel running, collectives included and copies not."),
    sm_efficiency=(
        "share",
        "Estimated from launches: running blocks per multiprocessor, capped at 1, over the steps.",
    ),
    occupancy=("share", "The profiler's estimate from launch shapes, averaged over kernel time."),
    tensor_core_share=("share", "The part of kernel time in kernels whose names show matrix units at work."),
).shown_as("Device utilisation", of_devices=True, hidden=("processors",))
ENVIRONMENT = Schema.of(
    "environment",
    "What each trace says about where it was recorded.",
    trace_id=TRACE_ID,
    worker=("text", "The process."),
    rank=("id", "Its rank."),
    world_size=("count", "The number of ranks in its job."),
    host=("text", "The machine's name."),
    producer=("text", "The profiler."),
    versions=("text", "The versions of its libraries and drivers, and its collectives' backend."),
    process_cpu_share=("share", "The process's use of the CPU, as its profiler measured it; 1 is one core."),
    system_cpu_share=("share", "The whole machine's."),
    mean_step_ns=("ns", "The mean of the chosen steps, warm-up and partial ones included."),
)
TABLES = (UTILISATION, ENVIRONMENT)


def per_trace(subject: Subject) -> Answer:
    trace, capture, chosen = subject.trace, subject.trace.capture, subject.chosen_steps
    windows = Intervals.union_of(trace.steps.start[chosen], trace.steps.end[chosen])
    rows, notes = [], list[str]()
    for device in trace.devices:
        row = {"trace_id": subject.trace_id, "device_id": device.id, **vars(device)}
        work = trace.work_by_device.get(-1 if device.id is None else device.id)
        if work is not None and windows.length:
            row |= _figures(trace, work[trace.events.kind[work] == int(Kind.KERNEL)], windows, notes)
        rows.append(row)
    if not trace.work_by_device:
        notes.append(subject.lacks(say("No device work was recorded"), "device"))
    environment = vars(capture) | vars(subject.identity)
    environment["versions"] = ", ".join(f"{name} {version}" for name, version in capture.versions.items()) or None
    if chosen.any() and trace.steps.method != "window":
        environment["mean_step_ns"] = round(windows.length / int(chosen.sum()))
    return Answer([UTILISATION.table(rows), ENVIRONMENT.table([environment])], notes)


def _figures(trace: Trace, kernels: Ids, windows: Intervals, notes: list[str]) -> Row:
    events = trace.events
    start, end = events.start[kernels], events.end(kernels)
    inside = windows.within(start, end)
    figures = {"utilisation": int(events.covered(kernels).within(windows.start, windows.end).sum()) / windows.length}
    if not inside.any():
        return figures

    blocks, occupancy = (trace.launch_figures(kernels, key) for key in ("blocks_per_sm", "occupancy_percent"))
    # Graph replays and some runtimes record no launch shape. An estimate from a minority of kernels would mislead.
    if inside[known := np.isfinite(blocks)].sum() >= 0.9 * inside.sum():
        times = np.concatenate([start[known], end[known]])
        order = np.argsort(times, kind="stable")
        running = np.cumsum(np.concatenate([blocks[known], -blocks[known]]).clip(-1, 1)[order])[:-1].clip(0, 1)
        figures["sm_efficiency"] = float(running @ windows.within(times[order][:-1], times[order][1:])) / windows.length
    if inside[known := np.isfinite(occupancy)].sum() >= 0.9 * inside.sum():
        figures["occupancy"] = float(np.average(occupancy[known], weights=inside[known])) / 100

    verdict = tensor_core_verdicts(trace.names, events.name[kernels])
    # A TPU or an NPU states no capability, and its kernels' names never show tensor cores.
    if not (has_matrix_units(trace) or (verdict > 0).any()):
        return figures
    doubtful = int(inside[(verdict < 0) & np.isin(events.family[kernels], MATRIX_FAMILIES)].sum()) / int(inside.sum())
    if (verdict >= 0).any() or not doubtful:
        figures["tensor_core_share"] = int(inside[verdict > 0].sum()) / int(inside.sum())
    if doubtful >= 0.01:
        notes.append(
            say(
                "{share} of kernel time is matrix work whose names do not tell whether it uses tensor cores.",
                share=percent(doubtful),
            )
        )
    return figures
