"""An emulated accelerator: ground truth for predictions that shares no code with stepscope.

Threads, processes, queues and timestamps are real; kernels and host work are timed waits.

    recording = record_pair("item-matmul-halved", folder)
    stepscope.load(recording.before).whatif(**recording.whatif)  # should predict recording.truth_ns
"""

from .pairs import PAIRS
from .recording import Recording, record_pair

__all__ = ["PAIRS", "Recording", "record_pair"]
