"""What torch.compile leaves in a trace."""

import re

from stepscope.knowledge.python_frames import Frame

# One call of a compiled frame. The rest of a function after a graph break is another, inside it.
REGION = "Torch-Compiled Region"
BACKWARD_GRAPH = "CompiledFunctionBackward"
FORWARD_GRAPH = "CompiledFunction"
# Events that lead into a graph, and do none of its work.
WRAPPERS = (REGION, FORWARD_GRAPH, "TorchDynamo Cache Lookup", "Pregraph bytecode", "AOTDispatcher Runtime Wrapper")


def resumed(frame: Frame) -> Frame | None:
    """For the rest of a function after a graph break: that function, at the break's line."""
    match = re.fullmatch(r"(?:torch_dynamo_)?resume_in_(.+?)(?:_at_(\d{1,9}))?", frame.function)
    return Frame(frame.file, int(match[2] or frame.line), match[1]) if match else None


def plain_reason(reason: str) -> str:
    """Dynamo's own heading for a break that it files under the name of its handler."""
    return "Data-dependent branching" if reason.startswith("generic_jump") else reason


def version_of(region: str) -> tuple[int, int] | None:
    """Which frame a region runs, and how often that had been compiled before."""
    match = re.fullmatch(rf"{REGION}: (\d{{1,9}})/(\d{{1,9}})", region)
    return (int(match[1]), int(match[2])) if match else None


def frame_number(region: str) -> int:
    """-1 for old versions, which number none."""
    return version[0] if (version := version_of(region)) else -1
