"""The fields that `export` adds to Chrome trace JSON, shared by its writer and its reader."""

from dataclasses import replace

import numpy as np

from stepscope.model.arguments import Arguments, Scope
from stepscope.model.arrays import is_any

VERSION = 1
MARK, TRACES = "stepscope_export", "stepscope_traces"  # the first and the last top-level field
LAUNCH, MEMORY = "stepscope_launch", "stepscope_memory"  # the categories of the arrows and counters that are added
ID, CLASS = "ss_id", "ss_class"
LINKS = ("ss_launch", "ss_op", "ss_forward")
FIELDS = (ID, CLASS, *LINKS)
MEMORY_FIELDS = {"device": "ss_device", "address": "ss_address", "size": "ss_size", "is_reservation": "ss_reserves"}


def without_fields(arguments: Arguments, *keys: str) -> Arguments:
    """The same arguments, with these fields of events hidden."""
    hidden = is_any(arguments.member_key, *map(arguments.keys.find, keys)) & (arguments.member_scope == Scope.OUTER)
    return replace(arguments, member_scope=np.where(hidden, np.uint8(Scope.REPLACED), arguments.member_scope))
