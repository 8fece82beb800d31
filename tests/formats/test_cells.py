"""Argument values are encoded in one way, whether a draft is being built or edited."""

import json

import numpy as np
import pytest
from support import strict_json

from stepscope.formats.builder import Builder
from stepscope.formats.cells import Coded
from stepscope.formats.editing import Editor
from stepscope.model.arguments import Scope
from stepscope.model.arrays import UNKNOWN
from stepscope.sources.scratch import Scratch

NAN, INFINITY = float("nan"), float("inf")


def built(count, **arguments):
    builder = Builder(Scratch())
    builder.add_events(np.arange(count), arguments, track=0, name=builder.name("a"), duration=1, kind=0)
    return builder.draft()


def arguments_of(draft, scope=Scope.ARGUMENT):
    rows = np.arange(len(draft.events))
    return [*map(strict_json, draft.arguments.as_json(draft.events, rows, scope).take(rows))]


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        *((value, {}) for value in (None, NAN, INFINITY, -INFINITY)),
        *((value, {"k": value}) for value in (0, -3, 10**18, -(2**63), 1.5, True, "", "NaN", "中", [1, {"a": None}])),
        ([1, NAN, {"a": -INFINITY}], {"k": [1, None, {"a": None}]}),
    ],
)
def test_a_value_is_stored_as_valid_json(value, stored):
    Editor(edited := built(1)).add_arguments(np.array([0]), np.array([0]), [{"k": value}])
    assert json.dumps(arguments_of(built(1, k=[value]))) == json.dumps(arguments_of(edited)) == json.dumps([stored])


@pytest.mark.parametrize(
    ("column", "values"),
    [
        (np.array([1, UNKNOWN, 2**62]), [1, None, 2**62]),
        (np.array([1, 2**64 - 1], np.uint64), [1, 2**64 - 1]),
        (np.array([-1, 2**31 - 1], np.int32), [-1, 2**31 - 1]),
        (np.array([0.5, NAN, INFINITY]), [0.5, None, None]),
        (np.array([[1, 2], [1, 2]]), [[1, 2], [1, 2]]),
        (Coded(np.array([1, 0]), ["a", None]), [None, "a"]),
    ],
)
def test_every_kind_of_column(column, values):
    assert [each.get("k") for each in arguments_of(built(len(values), k=column))] == values


def test_an_added_argument_replaces_its_namesake_and_spares_outer_fields():
    draft = built(2, k=[1, 2], outer=[3, 4])
    draft.arguments.member_scope[-1] = Scope.OUTER
    Editor(draft).add_arguments(np.array([1]), np.array([0]), [{"k": "new"}])
    assert draft.arguments.as_json(draft.events, np.arange(2)).take(np.arange(2)) == ['{"k":1}', '{"k":"new"}']
    assert arguments_of(draft, Scope.OUTER) == [{"outer": 3}, {"outer": 4}]
