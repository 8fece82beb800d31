"""What is large enough to mention. `diff` shares these, and must not pay for importing the replay."""

import numpy as np

from stepscope.model.arrays import Floats, Mask, Times

LEAST_SAVING = 0.1  # of the step; every job has something smaller
_SLOW_FACTOR = 2.0  # not an integer, which could overflow


def are_slow(steps: Times | Floats) -> Mask:
    """Which steps are far slower than the rest. They are never more than half."""
    chosen: Mask = steps > _SLOW_FACTOR * np.sort(steps)[(len(steps) - 1) // 2]
    return chosen
