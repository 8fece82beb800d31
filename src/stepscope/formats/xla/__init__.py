"""JAX, TensorFlow and anything else that XLA's profiler records."""

from stepscope.model.format import Format, Layout, Producer
from stepscope.model.message import say

ROUNDING_NS = 2  # times are in picoseconds, and the JSON's starts and durations are rounded apart
_OPTIONS = {
    "device": say("check that the profiler can load CUPTI or its like, and wait for the last result before it stops"),
    "stacks": say("record with python_tracer_level=1 in the profiler's options"),
    "memory": say("open the .xplane.pb, recorded with host_tracer_level=2; not every allocator reports to it"),
    "messages": say("only a TPU's profile has them, for collectives that are not asynchronous"),
    "shapes": say("only a TPU's profile has the FLOPs of each operation"),
    "modules": say("XLA records scopes and not calls of layers, and `ops` lists those scopes"),
}
_JAX_STEPS = say("wrap each step in jax.profiler.StepTraceAnnotation('train', step_num=step)")
_TENSORFLOW_STEPS = say("wrap each step in tf.profiler.experimental.Trace('train', step_num=step, _r=1)")
_JAX_ADVICE = {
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
_TENSORFLOW_ADVICE = {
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
_FOLDER = r"(train/)?plugins/profile/(?P<stamp>[^/]+)/"

JAX = Producer("JAX", "jax", _OPTIONS | {"steps": _JAX_STEPS}, _JAX_ADVICE)
TENSORFLOW = Producer("TensorFlow", "tensorflow", _OPTIONS | {"steps": _TENSORFLOW_STEPS}, _TENSORFLOW_ADVICE)
XLA = Producer("XLA", None, JAX.options, JAX.advice)  # nothing in the profile tells the framework
FORMAT = Format(
    "xla",
    file_readers=(f"{__name__}.xplane",),
    json_readers=(f"{__name__}.chrome",),
    producers=(JAX, TENSORFLOW, XLA),
    layout=Layout(
        extensions=("xplane", "pb"),
        data_extensions=("pb",),
        trace_names=(r".*\.xplane\.pb",),
        worker_paths=(_FOLDER + r"(?P<worker>[^/]+)\.(xplane\.pb|(?<!\.pt\.)trace\.json)",),
        companions=(_FOLDER + r"([^/]+(?<!\.xplane)\.pb|[^/]*(memory_profile|perfetto_trace)\.json)",),
    ),
)
