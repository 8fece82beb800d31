"""The simulation of a dependency graph: each node happens as soon as all that it waits for has."""

import numpy as np

from stepscope import _native
from stepscope.model.arrays import Ids, Times


def longest_paths(source: Ids, target: Ids, weight: Times, recorded: Times, time: Times) -> Ids:
    """Raises each node's `time` to the longest path into it. Returns that path's last edge, or -1."""
    last_edge, *room = (np.empty(count, np.int32) for count in (len(time), len(time), len(time), len(source)))
    _native.longest_paths(source, target, weight, recorded, time, last_edge, *room)
    return last_edge
