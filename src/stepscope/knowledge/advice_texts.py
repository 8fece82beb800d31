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
_PADDLE = _PYTORCH | {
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
_GAUDI = _PYTORCH | {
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
_ASCEND = _PYTORCH | {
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
_JAX = _PYTORCH | {
    "input-pipeline": say("Prepare batches ahead in other threads or processes, and jax.device_put each a step early."),
    "host-sync": say(
        "Keep values on the device, and read them every few steps. Look for block_until_ready, jax.device_get, "
        "np.asarray, float() and print on arrays."
    ),
    "launch-bound": say(
        "Make fewer, larger calls: put the whole step under one jax.jit, pass it fewer arrays that are already on "
        "the device, or run several steps in a jax.lax.scan."
    ),
    "exposed-communication": say(
        "Shard so that less is sent, send 16-bit values, or raise the batch size per device. On GPUs, try "
        "--xla_gpu_enable_latency_hiding_scheduler=true in XLA_FLAGS."
    ),
    "blocking-copy": say("Call jax.device_put on each batch a step before it is needed."),
    "recompilation": say(
        "Find the cause with JAX_EXPLAIN_CACHE_MISSES=1. Pad inputs to a few shapes, keep static arguments fixed, and "
        "make each jitted function once."
    ),
    "low-precision": say("Compute in bfloat16, or lower jax.default_matmul_precision."),
    "memory-growth": say("Look for arrays kept across steps, with jax.live_arrays(), and use donate_argnums."),
}
_TENSORFLOW = _PYTORCH | {
    "input-pipeline": say(
        "End the tf.data pipeline with prefetch, give map and interleave num_parallel_calls=tf.data.AUTOTUNE, and "
        "cache what is the same in every epoch."
    ),
    "host-sync": say("Keep values on the device, and read them every few steps. Look for .numpy() and callbacks."),
    "launch-bound": say(
        "Launch fewer, larger kernels: raise the batch size, use tf.function(jit_compile=True), or steps_per_execution."
    ),
    "exposed-communication": say(
        "Raise the batch size per replica, send 16-bit gradients, or set bytes_per_pack in CommunicationOptions."
    ),
    "blocking-copy": say("End the pipeline with tf.data.experimental.prefetch_to_device."),
    "recompilation": say(
        "Pad inputs to a few shapes, give tf.function an input_signature, and pass numbers as tensors."
    ),
    "low-precision": say("Use keras.mixed_precision.set_global_policy('mixed_bfloat16') or 'mixed_float16'."),
    "memory-growth": say("Look for tensors kept across steps, such as losses appended without .numpy()."),
}
_BY_PRODUCER = {"JAX": _JAX, "XLA": _JAX, "TensorFlow": _TENSORFLOW}
STRAGGLER_ADVICE = {
    "more-work": say("Balance the ranks: batch samples by length, and share out any work that only this rank does."),
    "slower": say(
        "Check this rank's device and host for throttling, errors or another tenant, or replace the machine."
    ),
    "compute": say("Compare this rank's `ops` with a peer's, and check its device for throttling."),
}


def advice_for(code: str, trace: Trace) -> str:
    if trace.capture.producer in _BY_PRODUCER:
        return _BY_PRODUCER[trace.capture.producer][code]
    if trace.capture.producer.endswith("Ascend"):
        return _ASCEND[code]
    if any(track.engine for track in trace.tracks):
        return _GAUDI[code]
    return (_PADDLE if trace.capture.format == "paddle" else _PYTORCH)[code]
