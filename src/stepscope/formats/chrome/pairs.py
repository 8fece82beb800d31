"""Joins begin and end marks into slices."""

from dataclasses import replace

import numpy as np

from stepscope import _native
from stepscope.model.arguments import Arguments, Scope
from stepscope.model.arrays import Array, group_numbers, ranges
from stepscope.model.trace import Marks


def pair(start: Array, opens: Array, keys: list[Array], *, first_in_first_out: bool = False) -> Array:
    """Each mark's partner among those with equal keys, or -1. Equal times keep the order of the file."""
    group, _ = group_numbers(*keys)
    order = np.lexsort((start, group))
    in_order = np.empty(len(order), np.int64)
    _native.pair_up(group[order], opens[order], first_in_first_out, in_order)
    partner = np.empty(len(order), np.int64)
    partner[order] = np.where(in_order < 0, -1, order[in_order])
    return partner


def merge_arguments(arguments: Arguments, marks: Marks, begins: Array, ends: Array) -> tuple[Arguments, Array, Array]:
    """A shape and first cell for each begin that hold its end's arguments too. The end wins a shared key."""
    shape, first_cell = marks.shape[begins], marks.first_cell[begins]
    sizes = np.diff(arguments.shape_start)
    merged = np.flatnonzero((ends >= 0) & (sizes[marks.shape[ends]] > 0))
    if not len(merged):
        return arguments, shape, first_cell
    halves = np.stack([begins[merged], ends[merged]], axis=1)
    combination, examples = group_numbers(marks.shape[halves[:, 0]], marks.shape[halves[:, 1]])

    half_shapes = marks.shape[halves[examples]].ravel()
    members = ranges(arguments.shape_start[half_shapes], sizes[half_shapes])
    new_sizes = sizes[half_shapes].reshape(-1, 2).sum(axis=1)
    keys, scopes = arguments.member_key[members], arguments.member_scope[members]
    _, last = group_numbers(np.repeat(np.arange(len(examples)), new_sizes)[::-1], keys[::-1], scopes[::-1])
    kept_scopes = np.full(len(members), Scope.REPLACED, np.uint8)
    kept_scopes[len(members) - 1 - last] = scopes[len(members) - 1 - last]

    cells = arguments.cells[ranges(marks.first_cell[halves.ravel()], sizes[marks.shape[halves.ravel()]])]
    shape[merged] = len(sizes) + combination
    first_cell[merged] = len(arguments.cells) + np.cumsum(new_sizes[combination]) - new_sizes[combination]
    extended = replace(
        arguments,
        cells=np.concatenate([arguments.cells, cells]),
        shape_start=np.concatenate([arguments.shape_start, arguments.shape_start[-1] + np.cumsum(new_sizes)]),
        member_key=np.concatenate([arguments.member_key, keys]),
        member_scope=np.concatenate([arguments.member_scope, kept_scopes]),
    )
    return extended, shape, first_cell
