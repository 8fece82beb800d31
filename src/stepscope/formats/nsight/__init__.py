"""Nsight Systems: its SQLite exports."""

from stepscope.formats.nsight import signs
from stepscope.model.format import Format, Layout, Producer
from stepscope.model.message import say

_OPTIONS = {
    "steps": say('put each step in an NVTX range such as "step 3", with torch.cuda.nvtx.range'),
    "device": say("record with nsys profile --trace=cuda,nvtx"),
    "operators": say("run under torch.autograd.profiler.emit_nvtx()"),
    "shapes": say("run under torch.autograd.profiler.emit_nvtx(record_shapes=True)"),
    "messages": say("record with PyTorch's profiler and record_shapes=True"),
    "stacks": say("record with PyTorch's profiler and with_stack=True"),
    "memory": say("record with nsys profile --cuda-memory-usage=true"),
}

NSIGHT = Producer("Nsight Systems", None, _OPTIONS)
FORMAT = Format(
    "nsight",
    file_readers=(f"{__name__}.reader",),
    producers=(NSIGHT,),
    layout=Layout(
        extensions=("sqlite",),
        data_extensions=("sqlite", "nsys-rep", "qdrep"),
        converted_path=lambda path: signs.export_of(path) if signs.is_report(path) else None,
    ),
    # It records the environment of the profiled program, in exports of every type.
    may_hold_secrets=signs.may_hold_environment,
    secret_markers=("DeviceEnvironment", ":ENVIRONMENT_VARIABLE", '"table":"StringIds"'),
)
