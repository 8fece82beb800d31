"""Which of the profiler's options were on, and what to advise when one was on and still gave nothing."""

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.model.kinds import Kind
from stepscope.model.message import say
from stepscope.model.trace import Capture

# By the feature that was on: the advice that replaces "turn it on", for each feature that depends on it.
_ADVICE = {
    "shapes": {
        "shapes": say("record operators on the host, outside any graph replay (record_shapes was already on)"),
        "messages": say("record with a PyTorch and a backend that write them (record_shapes was already on)"),
    },
    "stacks": {
        "stacks": say("start the profiler on the Python thread that does the work (with_stack was already on)"),
        "modules": say("call the model as an nn.Module, outside compiled code and graphs (with_stack was already on)"),
    },
    "memory": {
        "memory": say("start the profiler on the thread that allocates, before it does (profile_memory was already on)")
    },
    "device": {
        "device": say(
            "synchronise before stopping, and check that no other profiler or missing permission blocks the device's "
            "tracer (device activity was already on)"
        )
    },
}


def note_enabled(draft: JsonDraft, capture: Capture) -> None:
    """Older versions write no options in the header, so what was recorded counts too."""

    def stated(*keys: str) -> bool:
        return any(draft.field(key, object) in (1, "1", "true", "True") for key in keys)

    enabled = {
        "shapes": stated("record_shapes", "with_flops") or capture.has_shapes,
        "stacks": stated("with_stack") or capture.has_stacks or len(draft.events.of_kind(Kind.PYTHON)),
        "memory": stated("profile_memory") or len(draft.memory.start),
    }
    for feature in (feature for feature, is_on in enabled.items() if is_on):
        _enable(capture, feature)


def note_device_activity(draft: JsonDraft, capture: Capture) -> None:
    """The runtime's calls are recorded only with it. Ports of the profiler have advice of their own."""
    if len(draft.events.work) or len(draft.events.of_kind(Kind.RUNTIME)):
        _enable(capture, "device")


def _enable(capture: Capture, feature: str) -> None:
    capture.enabled_options.append(feature)
    capture.options = _ADVICE[feature] | capture.options
