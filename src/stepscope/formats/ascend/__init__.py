"""Huawei Ascend: the timeline that torch_npu's profiler, or msprof alone, writes."""

import os

from stepscope.formats import pytorch
from stepscope.model.format import Format, Layout, Producer, bare_name
from stepscope.model.message import say
from stepscope.sources.source import Source

TRACE_NAME = "trace_view.json"
_SIDECARS = r"profiler_(info(_\d+)?|metadata)\.json"
_OPTIONS = {key: pytorch.PYTORCH.options[key] for key in ("shapes", "stacks")} | {
    "steps": say("pass schedule=torch_npu.profiler.schedule(...) and call profiler.step() after each step"),
    "device": say("add torch_npu.profiler.ProfilerActivity.NPU to activities, at a level other than Level_none"),
    "memory": say("see operator_memory.csv, where torch_npu writes them with profile_memory=True"),
}
_ADVICE = {
    "launch-bound": say(
        "Launch fewer, larger kernels: raise the batch size, and use torch_npu's fused operators and optimizers, or "
        "graph mode. TASK_QUEUE_ENABLE=2 and CPU_AFFINITY_CONF=1 make each launch cheaper."
    ),
    "recompilation": say(
        "Use the precompiled operators, with torch_npu.npu.set_compile_mode(jit_compile=False), or pad inputs to a "
        "few shapes."
    ),
    "low-precision": say("Use torch.autocast(device_type='npu') with bfloat16 or float16."),
}


def sidecars_of(source: Source) -> list[Source]:
    """The JSON files beside a trace that hold its rank, process groups and versions."""
    if bare_name(source.path.rpartition("/")[2]) != TRACE_NAME:
        return []
    path = source.path if source.is_remote else os.path.abspath(source.path)
    is_in_place = path.rpartition("/")[0].endswith("/ASCEND_PROFILER_OUTPUT")
    return source.neighbours(_SIDECARS, int(is_in_place))


TORCH = Producer("PyTorch on Ascend", "pytorch", _OPTIONS, _ADVICE, already_on=pytorch.ALREADY_ON)
MSPROF = Producer("msprof on Ascend", None, _OPTIONS, _ADVICE)
FORMAT = Format(
    "ascend",
    json_readers=(f"{__name__}.timeline",),
    producers=(TORCH, MSPROF),
    layout=Layout(
        data_extensions=("db",),
        trace_names=(r"trace_view\.json",),
        worker_paths=(
            r"(?P<worker>[^/]+?)(_(?P<stamp>\d{14,20}))?(_ascend_(pt|ms))?/ASCEND_PROFILER_OUTPUT/trace_view\.json",
        ),
        companions=(
            r"ASCEND_PROFILER_OUTPUT/(communication\w*\.json|[^/]+\.(csv|db|done))",
            r"[^/]+_ascend_(pt|ms)/(PROF_[^/]+|FRAMEWORK|logs)/.+",
            _SIDECARS,
        ),
        sidecars=sidecars_of,
    ),
)
