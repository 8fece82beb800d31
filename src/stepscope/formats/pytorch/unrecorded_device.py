"""Recognises a job that ran on a GPU of which the trace holds nothing, so that it does not pass for a CPU job."""

import re

import numpy as np

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.model.arrays import is_any, present
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say
from stepscope.model.trace import Capture, Device

_MPS_OPERATOR = r"aten::(\w*_)?mps(_\w+)?|Mps\w+Backward\d*"
_MPS_SYNC = "<built-in function _mps_deviceSynchronize>"
_MPS_DEVICE_TYPE = 13
_GPU_OPERATOR = (
    r"aten::_?(cudnn|miopen)_(convolution|batch_norm|rnn)\w*|aten::_(flash|efficient)_attention_(forward|backward)"
)
_LEAST_WAIT_NS = 50_000  # reading a scalar that is on the host takes a few microseconds


def find(draft: JsonDraft, capture: Capture, described: list[Device]) -> list[Device]:
    """Returns the devices to describe. If one went unrecorded, `capture` says so, and reads of its values are waits."""
    events, names = draft.events, draft.names
    if len(events.work) or capture.missing_device_time:
        return described
    operators = names.take(present(events.name[events.of_kind(Kind.OP)], len(names)))
    if _used_mps(draft, operators):
        capture.missing_device_time = say("the job ran on an Apple GPU (MPS), which PyTorch's profiler does not record")
        capture.options["device"] = say("record the GPU with torch.mps.profiler and Xcode's Instruments")
        described = [Device(0, "Apple GPU (MPS)")]
    elif any(re.fullmatch(_GPU_OPERATOR, name[:200]) for name in operators):
        capture.missing_device_time = say("operators ran on a GPU, but only the host was recorded")
    else:
        return described
    reads = is_any(events.name, names.find("aten::_local_scalar_dense"), names.find(_MPS_SYNC))
    events.role[reads & (events.duration >= _LEAST_WAIT_NS)] = Role.WAIT
    return described


def _used_mps(draft: JsonDraft, operators: list[str]) -> bool:
    if draft.names.find(_MPS_SYNC) >= 0 or any(re.fullmatch(_MPS_OPERATOR, name[:200]) for name in operators):
        return True
    # Elsewhere only nested tensors have this operator: a linear layer is differentiated as its matrix product.
    if "aten::linear_backward" in operators and not any("nested" in name.lower() for name in operators):
        return not draft.field("deviceProperties", list)
    allocations = np.flatnonzero(draft.marks.name == draft.names.find("[memory]"))
    return bool((draft.arguments.integers(draft.marks, allocations, "Device Type") == _MPS_DEVICE_TYPE).any())
