"""What to do about a finding, in the terms of the job's framework and of the settings that its trace shows."""

from stepscope.derive.memo import once_per_trace
from stepscope.knowledge import serving_advice, training_advice
from stepscope.knowledge.job_settings import JobSettings, Loop
from stepscope.model.trace import Trace

# The frameworks' wordings of these assume CUDA or ROCm, so a producer for other hardware knows better.
_ABOUT_HARDWARE = ("launch-bound", "low-precision", "recompilation", "allocator-churn")


def advice_for(trace: Trace, topic: str, default: str) -> str:
    """The framework's wording, else the producer's, else `default`.

    A topic is a finding's code, or "checkpoint", "evaluation", "logging", "optimizer" or "scheduling".
    """
    producers = trace.capture.advice.get(topic)
    if trace.capture.advice and topic in _ABOUT_HARDWARE:
        return producers or default
    job = settings_of(trace)
    # Reinforcement learning runs a server inside a training job.
    if job.server and (topic == "scheduling" or not job.trains) and topic in serving_advice.BY_TOPIC:
        return serving_advice.BY_TOPIC[topic](job)
    if trace.capture.framework not in ("pytorch", None) or (producers and job.loop is Loop.TORCH):
        return producers or default
    wording = training_advice.BY_TOPIC.get(topic)
    return (wording and wording(job)) or producers or default


@once_per_trace
def settings_of(trace: Trace) -> JobSettings:
    return JobSettings(trace)
