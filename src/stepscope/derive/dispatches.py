"""What a rank sends and receives in its all-to-alls, and which of them carry tokens to experts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stepscope.derive.collectives import Collectives
from stepscope.derive.messages import argument_cells
from stepscope.derive.nesting import nearest
from stepscope.derive.traffic import issuers_of
from stepscope.knowledge.collectives import ARGUMENT_KEYS, ROWS_KEYS
from stepscope.model.arguments import as_integer, parse_json
from stepscope.model.arrays import Ids, Integers, Mask, follow, group_numbers
from stepscope.model.kinds import Operation
from stepscope.model.trace import Trace

_OPERATOR = "c10d::alltoall_base_"  # its inputs are output, input, group, output splits and input splits
_LARGEST = 1 << 40


@dataclass(frozen=True)
class Exchanges:
    """The all-to-alls whose amounts were recorded, in the order of issue."""

    row: Ids  # of the trace's collectives
    sent: Integers
    received: Integers
    are_rows: bool  # else the amounts are elements
    combine: Ids  # for a dispatch, the row of the collective that returns its tokens; else -1

    @property
    def is_dispatch(self) -> Mask:
        return self.combine >= 0


def exchanges_of(trace: Trace, calls: Collectives) -> Exchanges:
    row = np.flatnonzero(calls.operation == Operation.ALL_TO_ALL)
    if not len(row):
        return Exchanges(row, row, row, False, row)
    events, event = trace.events, calls.event[row]
    operator = nearest(events, np.flatnonzero(events.name == trace.names.find(_OPERATOR)))
    operator = operator[issuers_of(trace, calls)[row]]
    keys = "In split size", "Out split size", ARGUMENT_KEYS["inputs"], ARGUMENT_KEYS["outputs"], *ROWS_KEYS
    cells = [trace.cells(np.where(operator >= 0, operator, event), "shapes")]
    cells += [argument_cells(trace, event, key) for key in keys]
    number, firsts = group_numbers(operator >= 0, *cells)
    amounts = np.array(
        [_amounts(operator[first] >= 0, *(trace.arguments.value(each[first]) for each in cells)) for first in firsts]
    )[number]
    are_rows = bool((amounts[:, :2] >= 0).all(axis=1).any())
    sent, received = amounts[:, :2].T if are_rows else amounts[:, 2:].T
    known = (sent >= 0) & (received >= 0)
    row, sent, received = row[known], sent[known], received[known]
    return Exchanges(row, sent, received, are_rows, follow(row, _combines(sent, received, calls.step[row])))


def _amounts(
    has_operator: bool, shapes: Any, sent: Any, received: Any, inputs: Any, outputs: Any, *rows: Any
) -> list[int]:
    """Rows sent and received, then elements sent and received; -1 for unknown."""
    amounts = [_total(sent), _total(received), as_integer(inputs), as_integer(outputs)]
    if None not in rows:
        amounts[:2] = map(as_integer, rows)
    if (
        has_operator
        and isinstance(shapes, list)
        and len(shapes) > 1
        and all(isinstance(s, list) and s for s in shapes[:2])
    ):
        amounts[:2] = as_integer(shapes[1][0]), as_integer(shapes[0][0])
    return [each if each is not None and 0 <= each < _LARGEST else -1 for each in amounts]


def _total(splits: Any) -> int | None:
    """None for even splits, which are not listed, and for a list that was cut short."""
    splits = parse_json(splits) if isinstance(splits, str) else splits
    return sum(splits) if isinstance(splits, list) and splits and all(type(n) is int for n in splits) else None


def _combines(sent: Integers, received: Integers, step: Ids) -> Ids:
    """A dispatch is the first of two all-to-alls that mirror each other, in the backward pass too.

    Several in a row with one ratio, such as tokens and their weights, count as the first of them.
    """
    combine = np.full(len(sent), -1)
    uneven = np.flatnonzero(sent != received)
    ratio = np.log(received[uneven].clip(1e-9)) - np.log(sent[uneven].clip(1e-9))
    opens = ~np.isclose(ratio, np.append([np.nan], ratio[:-1]), atol=1e-9) | (np.diff(step[uneven], prepend=-2) != 0)
    first, ratio = uneven[opens], ratio[opens]
    is_mirrored = np.isclose(ratio[:-1], -ratio[1:], atol=1e-9) & (np.diff(step[first]) == 0)
    place = np.arange(len(is_mirrored))
    streak = place - np.maximum.accumulate(np.where(is_mirrored, -1, place))
    dispatch = np.flatnonzero(is_mirrored & (streak % 2 == 1))
    combine[first[dispatch]] = first[dispatch + 1]
    return combine
