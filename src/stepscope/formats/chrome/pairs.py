"""Joins begin and end marks into slices."""

import numpy as np

from stepscope import _native
from stepscope.formats.cells import SCOPE_BITS, CellEncoder, Coded
from stepscope.model.arguments import Arguments
from stepscope.model.arrays import Ids, Integers, Mask, Times, group_numbers, ranges
from stepscope.model.trace import Marks


def pair(start: Times, opens: Mask, keys: list[Ids], *, first_in_first_out: bool = False) -> Integers:
    """Each mark's partner among those with equal keys, or -1. Equal times keep the order of the file."""
    group, _ = group_numbers(*keys)
    order = np.lexsort((start, group))
    in_order = np.empty(len(order), np.int64)
    _native.pair_up(group[order], opens[order], first_in_first_out, in_order)
    partner = np.empty(len(order), np.int64)
    partner[order] = np.where(in_order < 0, -1, order[in_order])
    return partner


def merge_arguments(
    arguments: Arguments, marks: Marks, begins: Integers, ends: Integers
) -> tuple[Arguments, Ids, Integers]:
    """Gives each begin its end's arguments too; the end wins a shared key. Returns the pool, shapes and first cells."""
    shape, first_cell = marks.shape[begins], marks.first_cell[begins]
    sizes = np.diff(arguments.shape_start)
    merged = np.flatnonzero((ends >= 0) & (sizes[marks.shape[ends]] > 0))
    if not len(merged):
        return arguments, shape, first_cell
    halves = np.stack([begins[merged], ends[merged]], axis=1)
    begin_shape, end_shape = marks.shape[halves].T

    # One new shape for each distinct pair of shapes.
    encoder = CellEncoder(arguments)
    encoded = arguments.member_key.astype(np.int64) << SCOPE_BITS | arguments.member_scope
    members = np.split(encoded, arguments.shape_start[1:-1])
    joined = Coded.of_rows(lambda begin, end: encoder.shape([*members[begin], *members[end]]), begin_shape, end_shape)
    shape[merged] = np.array(joined.values)[joined.codes]

    # Each pair's cells are copied side by side, after all existing ones.
    new_sizes = sizes[begin_shape] + sizes[end_shape]
    first_cell[merged] = len(arguments.cells) + np.cumsum(new_sizes) - new_sizes
    cells = arguments.cells[ranges(marks.first_cell[halves].ravel(), sizes[marks.shape[halves]].ravel())]
    return encoder.arguments(np.concatenate([arguments.cells, cells])), shape, first_cell
