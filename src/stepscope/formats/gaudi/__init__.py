"""Intel Gaudi (HPU): torch.profiler traces, and the Synapse profiler's timelines and tables."""

from stepscope.formats import pytorch
from stepscope.model.format import Format, Layout, Producer
from stepscope.model.message import say

_BRIDGE_CALLS = say("add DebugActivity.BRIDGE_FUNCTION_CALLS to the profiler's debug_activities")
_TORCH_OPTIONS = {
    "device": say(
        "add ProfilerActivity.HPU to activities, set HABANA_PROFILE=1 before importing habana_frameworks, and "
        "unset a stale HABANA_PLUGINS_LIB_PATH"
    ),
    "graph-cut": _BRIDGE_CALLS,
    "cpu-fallback": _BRIDGE_CALLS,
}
_SYNAPSE_OPTIONS = {
    "device": say(
        "leave hardware tracing on (`hl-prof-config --hw-trace on`), and set HABANA_PROFILE=1 before the job"
    ),
}
_ADVICE = {
    "input-pipeline": say("Give the DataLoader more num_workers, or use Habana's own loader."),
    "host-sync": say("Read and log tensor values less often: each .item() ends the graph and waits for it."),
    "launch-bound": say(
        "Raise the batch size, use HPU Graphs, and split large graphs with mark_step so that the device starts sooner."
    ),
    "recompilation": say(
        "Remove dynamic shapes by padding or bucketing, and count compilations with PT_HPU_METRICS_FILE."
    ),
    "cpu-fallback": say(
        "Replace the operator, or change its data type. PT_HPU_PLACE_ON_CPU=none makes a fallback an error that "
        "names it."
    ),
    "low-precision": say("Use torch.autocast(device_type='hpu', dtype=torch.bfloat16)."),
}

TORCH = Producer(
    "PyTorch on Intel Gaudi",
    "pytorch",
    {**pytorch.PYTORCH.options, **_TORCH_OPTIONS},
    _ADVICE,
    already_on=pytorch.ALREADY_ON,
)
SYNAPSE = Producer("Intel Gaudi's Synapse profiler", None, _SYNAPSE_OPTIONS, _ADVICE)
FORMAT = Format(
    "gaudi",
    file_readers=(f"{__name__}.hltv", f"{__name__}.event_table", f"{__name__}.node_table"),
    json_readers=(f"{__name__}.timeline", f"{__name__}.torch_trace"),
    producers=(TORCH, SYNAPSE),
    layout=Layout(extensions=("hltv", "csv", "xlsx"), data_extensions=("raw",), trace_names=(r".*\.hltv",)),
)
