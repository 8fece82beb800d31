"""PaddlePaddle's profiler, 2.3 to 3.3, in both of its formats."""

from stepscope.model.format import Format, Layout, Producer
from stepscope.model.message import say

_OPTIONS = {
    "steps": say("call profiler.step() after each step"),
    "device": say("add ProfilerTarget.GPU to targets"),
    "shapes": say("record with record_shapes=True, and export with export_protobuf"),
    "stacks": say("only the static executor records them, with record_shapes=True and export_protobuf"),
    "modules": say("only a paddle.nn.Layer called in dynamic mode is recorded"),
    "memory": say("record with profile_memory=True"),
}
_ADVICE = {
    "input-pipeline": say(
        "Give the DataLoader more num_workers, with use_shared_memory, or do the costly part of each sample once, "
        "ahead of time."
    ),
    "host-sync": say("Keep values on the device, and read them every few steps. Look for .numpy(), .item() and print."),
    "launch-bound": say("Launch fewer, larger kernels: raise the batch size, or use paddle.jit.to_static."),
    "exposed-communication": say("Overlap collectives with compute (sync_op=False), or accumulate under no_sync()."),
    "blocking-copy": say("Let the DataLoader copy ahead, with use_buffer_reader=True and places set to the device."),
    "low-precision": say("Use paddle.amp.auto_cast."),
}

PADDLE = Producer("PaddlePaddle", "paddle", _OPTIONS, _ADVICE)
FORMAT = Format(
    "paddle",
    file_readers=(f"{__name__}.protobuf",),
    json_readers=(f"{__name__}.chrome",),
    producers=(PADDLE,),
    layout=Layout(
        extensions=("paddle_trace", "pb"),
        data_extensions=("pb",),
        trace_names=(r".*\.paddle_trace\.(json|pb)",),
        worker_names=(r"(?P<worker>.+)_time_(?P<stamp>.+)\.paddle_trace\.(json|pb)",),
    ),
)
