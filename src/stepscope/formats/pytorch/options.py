"""Which of the profiler's options were on, so that none of them is advised."""

from stepscope.formats.chrome.json_draft import JsonDraft
from stepscope.model.kinds import Kind
from stepscope.model.trace import Capture


def note_enabled(draft: JsonDraft, capture: Capture) -> None:
    """Older versions write no options in the header, so what was recorded counts too."""

    def stated(*keys: str) -> bool:
        return any(draft.field(key, object) in (1, "1", "true", "True") for key in keys)

    enabled = {
        "shapes": stated("record_shapes", "with_flops") or capture.has_shapes,
        "stacks": stated("with_stack") or capture.has_stacks or len(draft.events.of_kind(Kind.PYTHON)),
        "memory": stated("profile_memory") or len(draft.memory.start),
    }
    capture.enabled_options = [feature for feature, is_on in enabled.items() if is_on]


def note_device_activity(draft: JsonDraft, capture: Capture) -> None:
    """The runtime's calls are recorded only with it. Ports of the profiler have advice of their own."""
    if len(draft.events.work) or len(draft.events.of_kind(Kind.RUNTIME)):
        capture.enabled_options.append("device")
