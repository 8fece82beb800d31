"""Every index that crosses into native code is checked."""

import re

import numpy as np
import pytest
from support import ROOT

from stepscope import _native

_TYPES = {"i": np.int32, "l": np.int64, "B": np.uint8, "b": bool, "d": np.float64}


def over(*columns):
    _native.Pyramid(np.ones(2, np.float32)).over(*columns)


# Valid calls. A column is its type and its values; one that holds indices is marked with `*`.
CALLS = {
    "nest": ["*i 0 0", "l 0 1", "l 5 1", "B 1 1", 1, False, "i 0 0", "i 0 0", "i 0 0", "i 0 0", "l 0 0", 2],
    "inherit": ["*i 0 1", "*i -1 0", "i 7 -1"],
    "add_to_ancestors": ["*i 0 1", "*i -1 0", "l 1 1"],
    "pair_up": ["l 0 0", "b 1 0", True, "l 0 0"],
    "longest_paths": ["*i 0", "*i 1", "l 3", "l 0 1", "l 0 0", "i 0 0", "i 0 0", "i 0 0", "i 0"],
    "trace_back": ["*i 0", "*i -1 0", "l 0 3", 1, 0],
    "add_by": ["*l 0", "l 1", "l 0"],
    "raise_by": ["*l 0", "l 1", "l 0"],
    "take": ["l 5 6", "*i 1", "l 0"],
    "mark": ["*i 1", "b 0 0"],
    "search_sorted": ["l 1 2", "l 2", False, "l 0"],
    "find_timed": ["l 0 1", "l 5 1", "*l 1", "b 0"],
    "cover": ["l 0 1", "l 5 1", "*l 1"],
    "texts_as_floats": ["*l 0 1", "B 49", "*l 0", " us", "d 0"],
    "objects_as_text": ["*i 0", "*l 0", 0, "*l 1", "*l 0 1", "*i 0", "B 0", "*l 0 1", "B 97", "*l 0 1", "B 49"],
    "protobuf_fields": ["B 8 1", "*l 0", "*l 2", "l 0"],
    "first_equal_bytes": ["B 8 1", "*l 0", "*l 2", "l 0"],
    "lay_out": ["*i 0 1", "*i 0 0", "b 0 0", "l 0 1", "l 5 1", "*i -1 0", "l 0", "i 0 0"],
    "count_before": ["l 1 2", "l 2", "l 0"],
    "total_by_name": [
        *("*i 0 1", "*i 0 0", "*i 0 0", "l 0 1", "l 5 1", "*i -1 0", "*i 0 1", "b 1", 0, 9),
        *("l 0", "l 0", "l 0", "i 0"),
    ],
    "run_allocator": ["B 5", "l 0", "l 512", "i 1", 2**30, 2**30, False, "l 0", "l 0", "i 0", "l 0"],
    "over": ["*l 0", "*l 2", "l 0", "d 0"],
}
OF_ANY_LENGTH = {("count_before", 0), ("total_by_name", 0), ("mark", 0), ("search_sorted", 0), ("cover", 2)}


def prepared(name):
    def argument(each):
        if not isinstance(each, str) or not (column := re.fullmatch(r"\*?(\w) (.*)", each)):
            return each
        return np.array([*map(int, column[2].split())], _TYPES[column[1]])

    return over if name == "over" else getattr(_native, name), [*map(argument, CALLS[name])]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("bad", [9, 2**31 - 1, -9, 1 - 2**31])
def test_a_bad_index_raises(name, bad):
    for place in (place for place, each in enumerate(CALLS[name]) if str(each).startswith("*")):
        loop, arguments = prepared(name)
        if bad < 0 and arguments[place][0] < 0:
            continue  # here any negative number means "none"
        arguments[place][-1] = bad
        with pytest.raises(IndexError, match="out of range"):
            loop(*arguments)


@pytest.mark.parametrize("name", CALLS)
def test_an_empty_column_raises(name):
    loop, valid = prepared(name)
    loop(*valid)
    for place in (place for place, each in enumerate(valid) if isinstance(each, np.ndarray)):
        if (name, place) not in OF_ANY_LENGTH:
            arguments = prepared(name)[1]
            arguments[place] = arguments[place][:0]
            with pytest.raises((IndexError, ValueError)):
                loop(*arguments)


def test_every_loop_is_tested_here_and_under_the_sanitizers():
    bound = set(re.findall(r'\.def\("(\w+)"', (ROOT / "native/bind_loops.cpp").read_text()))
    assert bound == set(CALLS)
    assert bound <= set(re.findall(r"\w+", (ROOT / "fuzz/loops.cpp").read_text()))


@pytest.mark.parametrize("node", [-1, 2])
def test_a_path_must_end_at_a_node(node):
    with pytest.raises(IndexError):
        _native.trace_back(*prepared("trace_back")[1][:3], node, 0)


def test_a_child_before_its_parent_cannot_ask_for_a_wild_lane():
    loop, arguments = prepared("lay_out")
    arguments[0][:], arguments[-1][:] = (1, 0), -2
    with pytest.raises(IndexError):
        loop(*arguments)


def test_an_output_of_the_wrong_type_is_refused_rather_than_copied():
    with pytest.raises(TypeError):
        _native.add_by(np.zeros(1, np.int64), np.ones(1, np.int64), np.zeros(1, np.int32))


def test_a_finished_scanner_takes_no_more_text():
    scanner = _native.Scanner(False)
    scanner.finish()
    for call in (scanner.finish, lambda: scanner.feed(b'[{"ph": "X", "name": "a"}]')):
        with pytest.raises(ValueError, match="finished"):
            call()
