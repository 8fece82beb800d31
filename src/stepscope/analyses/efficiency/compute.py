"""Each device's FLOPs and bytes against its peaks, and its step split from the measured time down to the floor."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stepscope.analyses.efficiency.calls import Limits
from stepscope.analyses.efficiency.device import ENOUGH, DeviceWork
from stepscope.analyses.efficiency.passes import Sizes
from stepscope.analyses.efficiency.pooling import Part, merge
from stepscope.analyses.efficiency.serving import decode_rows, mode_rows
from stepscope.analyses.efficiency.tables import DECODE, EFFICIENCY, MODES, TABLES
from stepscope.derive.graphs import replayed_work
from stepscope.knowledge.device_peaks import peaks_note
from stepscope.model.analysis import check_range
from stepscope.model.answer import Answer, Row
from stepscope.model.message import say
from stepscope.model.subject import Subject

__all__ = ["TABLES", "merge", "per_trace"]


def per_trace(subject: Subject, peak_tflops: float | None = None, peak_gbps: float | None = None, **given: Any) -> Part:
    check_range(peak_tflops=peak_tflops, peak_gbps=peak_gbps)
    trace, sizes = subject.trace, Sizes(**given).checked()
    if not len(subject.typical_steps) or (trace.devices and not trace.work_by_device):
        return Part(
            Answer.empty((EFFICIENCY, MODES, DECODE), subject.lacks(say("No device work was recorded"), "device")), []
        )
    is_typical = np.zeros(len(trace.steps), bool)
    is_typical[subject.typical_steps] = True
    rows, modes, decodes, calls, notes = [], [], [], [], list[str | None]()
    for device in trace.work_by_device or [None]:
        limits = Limits.of(trace, device, peak_tflops, peak_gbps)
        own = DeviceWork(subject, device, is_typical, limits, sizes)
        if device is None or len(own.spenders):
            rows.append({"device_id": device, **own.figures(), **own.parts()})
            decodes += [{"device_id": device, **row} for row in decode_rows(own)]
            modes += [{"device_id": device, **row} for row in mode_rows(own)]
            calls += own.furthest()
            notes += _notes(own, rows[-1])
            if len(own.calls.label):
                is_stated = limits.tflops and not (peak_tflops or peak_gbps)
                notes.append(
                    say("Peaks are those that the trace states; --peak-tflops and --peak-gbps set your own.")
                    if is_stated
                    else peaks_note(limits.known, peak_tflops, peak_gbps)
                )
    owner = {"trace_id": subject.trace_id, "rank": subject.identity.rank}
    tables = [EFFICIENCY.table(rows, **owner), MODES.table(modes, **owner), DECODE.table(decodes, **owner)]
    return Part(Answer(tables, [*dict.fromkeys(filter(None, notes))]), calls)


def _notes(work: DeviceWork, row: Row) -> Iterator[str]:
    subject, trace = work.subject, work.subject.trace
    is_compiled = "flops" in trace.capture.argument_keys
    yield from work.configured.notes
    if trace.steps.method == "window":
        yield subject.lacks(say("No steps were marked or found, so the whole trace is one window"), "steps")
    replayed = trace.events.duration[replayed_work(trace, work.spenders)].sum() if trace.devices else 0
    if not len(work.calls.label) and replayed > work.busy / 2:
        yield say(
            "Replayed graphs record no shapes, so FLOPs and bytes need a trace of their capture, or a model config."
        )
    elif not len(work.calls.label) and not trace.capture.has_shapes:
        yield subject.advised(say("No shapes were recorded, so FLOPs and bytes are unknown"), "shapes")
    elif "tflops" not in row and row["matrix_share"] is not None:
        yield say("Too few of the matrix kernels have FLOPs to give MFU; `ops --table roofline` says why.")
    elif row["modelled_share"] is not None and row["modelled_share"] < ENOUGH:
        yield say("Much of the work has neither FLOPs nor bytes; `ops --table roofline` says why.")
    if "tflops" in row and row["matrix_share"] < 0.97:
        yield say("Some matrix kernels have no FLOPs, so the true FLOPs, MFU and HFU are higher than these.")
    if (
        "tflops" not in row
        and row["matrix_share"] is not None
        and trace.devices
        and not is_compiled
        and not work.sizes.model_config
    ):
        yield say("For a language model, --model-config config.json supplies the sizes that a trace lacks.")
    if "tflops" in row and "mfu" not in row and work.limits.known:
        yield say("The device's peak at this precision is not known; --peak-tflops sets it.")
    if (row.get("hfu") or row.get("mfu", 0)) > 1:
        yield say("The FLOPs exceed the peak, so the peak is too low or the sizes are wrong.")
    if row.get("estimated_share") and not work.configured.calls:
        yield say("Some costs assume what was not recorded; `ops --table roofline` marks these estimates.")
    if "mfu" in row:
        yield say(
            "MFU is the FLOPs of products, convolutions and attention over the whole step's time, each at the "
            "dense peak of its own precision. Fused causal attention counts only what its mask keeps. HFU adds what "
            "activation checkpointing recomputes."
        )
        if is_compiled:
            yield say("FLOPs are the compiler's estimates, and MFU includes whatever it chose to recompute.")
