"""What to do about each finding, in the terms of the framework and the chip."""

from stepscope.model.message import say
from stepscope.model.trace import Trace

_PYTORCH = {
    "input-pipeline": say(
        "Give the DataLoader more num_workers, with persistent_workers and pin_memory, or do the costly part of "
        "each sample once, ahead of time."
    ),
    "host-bound": say(
        "Move this work out of the step: into the loader's workers, onto the device, or into a thread; or do it "
        "less often."
    ),
    "host-sync": say(
        "Keep values on the device, and read them every few steps. Look for .item(), .cpu(), print and `if` on "
        "tensors, boolean masks and synchronize()."
    ),
    "launch-bound": say(
        "Launch fewer, larger kernels: raise the batch size, use torch.compile(mode='reduce-overhead') or CUDA "
        "graphs, and a fused optimizer."
    ),
    "exposed-communication": say(
        "Overlap collectives with compute (async_op=True, smaller DDP buckets, FSDP prefetch), send less (16-bit "
        "gradients), or accumulate gradients under no_sync()."
    ),
    "blocking-copy": say(
        "Use pin_memory=True and .to(device, non_blocking=True), on a second stream to overlap the step."
    ),
    "recompilation": say(
        "Find the failing guard with TORCH_LOGS=recompiles. Pad inputs to a few shapes or mark them dynamic, and "
        "pass changing numbers as tensors."
    ),
    "cpu-fallback": say("Replace the operator with one that the device has, or change its data type."),
    "garbage-collection": say(
        "Call gc.freeze() after set-up, or gc.disable() and collect every few hundred steps, on all ranks at once."
    ),
    "low-precision": say(
        "Use torch.autocast with bfloat16 or float16, or allow TF32 with torch.set_float32_matmul_precision('high')."
    ),
    "memory-growth": say("Look for tensors kept across steps, such as losses appended without .detach() or .item()."),
}
STRAGGLER_ADVICE = {
    "more-work": say("Balance the ranks: batch samples by length, and share out any work that only this rank does."),
    "slower": say(
        "Check this rank's device and host for throttling, errors or another tenant, or replace the machine."
    ),
    "compute": say("Compare this rank's `ops` with a peer's, and check its device for throttling."),
}


def advice_for(code: str, trace: Trace) -> str:
    return trace.capture.advice.get(code) or _PYTORCH[code]
