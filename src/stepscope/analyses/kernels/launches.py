"""How long work waited between its launch and its start, and how much of it was waiting."""

import numpy as np

from stepscope.model.answer import TRACE_AND_DEVICE, Row, Schema, Table
from stepscope.model.arrays import UNKNOWN, Array, Ids, follow, split_by
from stepscope.model.subject import Subject

LAUNCHES = Schema.of(
    "launches",
    "The queue of each stream. A long delay and a deep queue are healthy: the host is ahead of the device.",
    **TRACE_AND_DEVICE,
    stream=("text", "The stream."),
    launched=("count", "Kernels, copies and memsets whose launch is in the trace."),
    short_kernels=("count", "Those that took less time than the call that launched only them."),
    median_call_ns=("ns", "The median length of the launching call."),
    median_delay_ns=("ns", "The median time from that call's end to the work's start, and 0 where it started sooner."),
    max_delay_ns=("ns", "The longest such delay."),
    mean_depth=("number", "Work launched and not yet started, averaged over time from first launch to last start."),
    max_depth=("count", "The most that was waiting at once."),
).shown_as("Launch queues")


def per_trace(subject: Subject) -> Table:
    events = subject.trace.events
    work = events.timed(subject.chosen(events.work))
    work = work[follow(events.start, events.launch[work], UNKNOWN) != UNKNOWN]
    work = work[np.argsort(events.track[work], kind="stable")]
    work_per_launch = np.bincount(events.launch[work], minlength=len(events))
    queues = split_by(work, events.track[work]) if len(work) else []
    return LAUNCHES.table((_queue_row(subject, queue, work_per_launch) for queue in queues), trace_id=subject.trace_id)


def _queue_row(subject: Subject, queue: Ids, work_per_launch: Array) -> Row:
    events = subject.trace.events
    track, launch = subject.trace.tracks[events.track[queue[0]]], events.launch[queue]
    entered = np.sort(events.start[launch])
    left = np.sort(np.maximum(events.start[queue], events.start[launch]))
    delay = (events.start[queue] - events.end(launch)).clip(0)
    length = int(left[-1] - entered[0])
    is_short = (events.duration[queue] < events.duration[launch]) & (work_per_launch[launch] == 1)
    return {
        "device_id": track.device,
        "stream": track.name or track.thread,
        "launched": len(queue),
        "short_kernels": int(is_short.sum()),
        "median_call_ns": round(float(np.median(events.known_duration(launch)))),
        "median_delay_ns": round(float(np.median(delay))),
        "max_delay_ns": int(delay.max()),
        "mean_depth": float((left - entered).sum(dtype=float)) / length if length else None,
        "max_depth": int((np.arange(1, len(queue) + 1) - np.searchsorted(left, entered, "right")).max()),
    }
