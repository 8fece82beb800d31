"""What to do about a finding, in the terms of the job's framework and of the settings that its trace shows."""

from stepscope.model.trace import Trace


def advice_for(trace: Trace, topic: str, default: str) -> str:
    """The framework's wording, else the producer's, else `default`.

    A topic is a finding's code, or "checkpoint", "evaluation", "logging", "optimizer" or "scheduling".
    """
    return trace.capture.advice.get(topic) or default
