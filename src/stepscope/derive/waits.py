"""The host calls that block until the device has caught up."""

import numpy as np

from stepscope.model.arrays import Array
from stepscope.model.kinds import Kind, Role
from stepscope.model.trace import Events


def blocking_copies(events: Events) -> Array:
    """The copies whose call returned only after they had ended, as a copy from or to pageable memory does."""
    copies = events.timed(events.of_kind(Kind.COPY))
    copies = copies[events.launch[copies] >= 0]
    launch = events.launch[copies]
    blocking: Array = copies[(events.role[launch] == int(Role.COPY_CALL)) & (events.end(launch) >= events.end(copies))]
    return blocking


def blocking_calls(events: Events) -> Array:
    return events.timed(np.union1d(events.with_role(Role.WAIT), events.launch[blocking_copies(events)]))
