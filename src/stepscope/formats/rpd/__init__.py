"""ROCm's rocmProfileData: its `.rpd` databases, and the Chrome traces that its converter makes of them."""

import os

from stepscope.model.format import Format, Layout, Producer, bare_name
from stepscope.model.message import say

_OPTIONS = {
    "steps": say('put each step in a ROCTx range such as "step 3", with torch.cuda.nvtx.range'),
    "device": say("record with runTracer.sh, and let the program exit normally"),
    "operators": say("run under torch.autograd.profiler.emit_nvtx()"),
    "shapes": say("run under torch.autograd.profiler.emit_nvtx(record_shapes=True)"),
    "messages": say("record with PyTorch's profiler and record_shapes=True"),
    "stacks": say("record with PyTorch's profiler and with_stack=True"),
}

RPD = Producer("rocmProfileData", None, _OPTIONS)
FORMAT = Format(
    "rpd",
    file_readers=(f"{__name__}.database",),
    json_readers=(f"{__name__}.chrome",),
    producers=(RPD,),
    layout=Layout(extensions=("rpd",), data_extensions=("rpd",)),
)


def twin_key(path: str) -> str:
    """Equal for `trace.rpd` and the `trace.json` converted from it."""
    return "rpd " + os.path.splitext(bare_name(os.path.basename(path)))[0]
