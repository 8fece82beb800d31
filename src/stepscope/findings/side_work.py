"""Advice on work beside the model, which `host-bound` finds in every step and `occasional-stall` in a few."""

from stepscope.findings.advice import advice_for
from stepscope.model.message import say
from stepscope.model.trace import Trace

_ADVICE = {
    "checkpoint": say("Save less often, or copy the state to the host and write it in the background."),
    "evaluation": say("Evaluate less often or on fewer batches, or on saved checkpoints in a job of its own."),
    "logging": say("Log every few dozen steps, and keep running sums as tensors until then."),
    "optimizer": say("The optimizer works on the host. Use a fused one, and keep its state on the device if it fits."),
    "scheduling": say("This is the server's own work between iterations. Let it overlap the device's, or batch more."),
}


def advice_on(trace: Trace, topic: str) -> str:
    return advice_for(trace, topic, _ADVICE[topic])
