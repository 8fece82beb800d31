"""The scanner against the standard parser, at every buffer edge."""

import json
import random
from decimal import ROUND_HALF_UP, Decimal
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import kineto, op, strict_json, training

from stepscope import _native
from stepscope.model.arguments import Arguments, Scope
from stepscope.model.arrays import UNKNOWN
from stepscope.model.damage import Damage
from stepscope.model.texts import Texts


def scan(text, chunk_size=1 << 20):
    """Events as dictionaries in the order of the file, the faults, and the rewritten text."""
    scanner = _native.Scanner(rewrite=True)
    for start in range(0, len(text), chunk_size):
        scanner.feed(text[start : start + chunk_size])
    columns = {name: np.asarray(part) for name, part in (scanner.finish() | scanner.take_batch()).items()}
    names, values = (Texts(columns[f"{pool}.offsets"], columns[f"{pool}.bytes"]) for pool in ("names", "values"))
    arguments = Arguments(
        *(columns[name] for name in ("cells", "shape.start", "member.key", "member.scope")), names, values
    )
    events = {}
    for group in ("slices", "marks"):
        table = SimpleNamespace(
            **{key.partition(".")[2]: part for key, part in columns.items() if key.startswith(group)}
        )
        args, fields = (arguments.as_json(table, slice(None), scope) for scope in (Scope.ARGUMENT, Scope.OUTER))
        for row, offset in enumerate(table.offset.tolist()):
            lane = (int(columns[f"lane.{part}"][table.lane[row]]) for part in ("process", "thread"))
            events[offset] = {
                "ph": "X" if group == "slices" else chr(table.phase[row]),
                "name": names[table.name[row]],
                "cat": names[table.category[row]],
                "lane": [names[cell >> 1] if cell & 1 else str(cell >> 1) for cell in lane],
                "ts": int(table.start[row]),
                "dur": int(table.duration[row]) if group == "slices" else None,
                "args": strict_json(args[row]),
                "fields": strict_json(fields[row]),
            }
    faults = list(zip(*(columns[f"fault.{part}"].tolist() for part in ("kind", "offset", "length")), strict=True))
    return SimpleNamespace(
        events=[events[offset] for offset in sorted(events)],
        faults=faults,
        kinds={Damage(kind).label for kind, *_ in faults},
        rewritten=bytes(scanner.take_rewritten()),
        has_list=scanner.has_event_list,
    )


def nanoseconds(value):
    return UNKNOWN if value is None else int((Decimal(str(value)) * 1000).to_integral_value(ROUND_HALF_UP))


def expected(event):
    known = {"ph", "name", "cat", "pid", "tid", "ts", "dur"} | (
        {"args"} if isinstance(event.get("args"), dict) else set()
    )
    return {
        "ph": event["ph"],
        "name": event.get("name", ""),
        "cat": event.get("cat", ""),
        "lane": [str(event.get(key, "")) for key in ("pid", "tid")],
        "ts": nanoseconds(event.get("ts")),
        "dur": nanoseconds(event.get("dur")) if event["ph"] == "X" else None,
        "args": event["args"] if "args" in known else {},
        "fields": {key: value for key, value in event.items() if key not in known},
    }


TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from('"\\/{}[],: \n'), max_size=24)
NUMBERS = st.integers(-(10**25), 10**25) | st.integers(-20, 20) | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(TEXT | st.sampled_from(["ph", "ts", "name"]), inner, max_size=3)
    ),
    max_leaves=6,
)
TIMES = st.integers(-(10**6), 2 * 10**15) | st.floats(-1e6, 2e15)
EVENTS = st.fixed_dictionaries(
    {"ph": st.sampled_from("XXXXBEiICMstfbe")},
    optional={
        "name": TEXT,
        "cat": TEXT,
        "pid": st.integers(-5, 2**70) | TEXT,
        "tid": st.integers(0, 3) | st.sampled_from(["3", "stream 7", "007"]),
        "ts": TIMES | TIMES.map(repr),
        "dur": TIMES,
        "args": st.dictionaries(TEXT | st.sampled_from(["a", "args"]), VALUES, max_size=4) | VALUES,
        "id": VALUES,
    },
).flatmap(lambda event: st.permutations(list(event.items())).map(dict))
LAYOUTS = st.fixed_dictionaries(
    {
        "indent": st.sampled_from([None, 0, 2, "\t", 40]),
        "separators": st.sampled_from([(",", ":"), (", ", ": "), (" ,\r\n", " : ")]),
        "ensure_ascii": st.booleans(),
    }
)
HEADERS = st.dictionaries(TEXT, VALUES, max_size=2)
CHUNK_SIZES = st.sampled_from([1, 2, 3, 7, 16, 17, 64, 1 << 20])


@given(st.lists(EVENTS, max_size=6), HEADERS, HEADERS, st.booleans(), LAYOUTS, CHUNK_SIZES)
def test_valid_json_reads_as_the_standard_parser_reads_it(events, before, after, bare, layout, chunk_size):
    document = events if bare else {**before, "traceEvents": events, **after}
    result = scan(json.dumps(document, **layout).encode(), chunk_size)
    assert result.events == [expected(event) for event in events]
    assert result.faults == []
    assert strict_json(result.rewritten) == document


@given(st.from_regex(r"-?(0|[1-9][0-9]{0,11})(\.[0-9]{1,12})?([eE][+-]?[0-3])?", fullmatch=True), st.booleans())
@example("1715000000000000.123", True)
@example("1715000000000000.123", False)
@example("0.0005", False)
def test_times_are_exact(number, quoted):
    written = f'"{number}"' if quoted else number
    [event] = scan(f'[{{"ph": "X", "ts": {written}, "dur": {written}}}]'.encode()).events
    assert event["ts"] == event["dur"] == nanoseconds(number)


@pytest.mark.parametrize("number", ["1e400", "18446744073709551615", "-9999999999999999999", "null", '"soon"', "[1]"])
def test_a_time_out_of_range_is_unknown(number):
    [event] = scan(f'[{{"ph": "X", "ts": {number}, "dur": 1}}]'.encode()).events
    assert event["ts"] == UNKNOWN


@pytest.mark.parametrize(
    "text",
    [
        '{"ph": "B", "name": "a", "ts": 1, "name": "b", "ph": "X", "ts": 2}',
        '{"ph": "X", "args": {"a": 1, "b": 2, "a": 3}}',
        '{"ph": "X", "args": {"a": 1}, "args": {"b": 2}}',
        '{"ph": "X", "args": {"a": 1}, "args": null}',
        '{"ph": "X", "args": 4, "args": {}}',
        r'{"\u0070h": "\u0058", "n\u0061me": "\ud83d\ude00", "args": {"\n": -0, "z": 1E2}}',
        r'{"ph": "X", "name": "lib\torch\nn", "args": {"k": ["]", "[["]}}',
    ],
)
def test_rare_but_valid_spellings(text):
    assert scan(f"[{text}, {text}]".encode()).events == [expected(json.loads(text))] * 2


@given(st.lists(EVENTS, min_size=1, max_size=3), st.booleans(), LAYOUTS, CHUNK_SIZES)
@example(training(1), False, {"indent": None}, 5)
def test_a_cut_at_any_byte_keeps_exactly_the_complete_events(events, bare, layout, chunk_size):
    text, ends = b"[" if bare else b'{"a": [1], "traceEvents": [', []
    list_opens = len(text)
    for event in events:
        text += b", " * bool(ends) + json.dumps(event, **layout).encode()
        ends.append(len(text))
    text += b"]" if bare else b'], "base": 1234}'
    for cut in range(list_opens, len(text)):
        result = scan(text[:cut], max(chunk_size, cut // 8))
        complete = events[: sum(end <= cut for end in ends)]
        assert result.events == [expected(event) for event in complete]
        assert result.kinds == {"truncated"}
        assert strict_json(result.rewritten) in (
            complete,
            *({"a": [1], "traceEvents": complete} | t for t in ({}, {"base": 1234}, {"stepscope_was_cut": True})),
        )


NAMES = [
    (b"cfg.py(0): \x9d\xf8", "cfg.py(0): \ufffd\ufffd", "invalid-utf8"),
    (b"ends in \xe4\xb8", "ends in \ufffd", "invalid-utf8"),
    (b"\xed\xa0\x80 \xc0\xaf \xe4\xb8\xad", "\ufffd\ufffd\ufffd \ufffd\ufffd 中", "invalid-utf8"),
    (rb"lone \ud800 surrogate", "lone \ufffd surrogate", "invalid-utf8"),
    (b"ab\x01c(1): <module>", "ab\x01c(1): <module>", "control-character"),
    (b"two\nlines\tand\0", "two\nlines\tand\0", "control-character"),
    (rb"torch\cuda\x.py(9): f", r"torch\cuda\x.py(9): f", "backslash"),
    (rb"C:\users\lib\torch\nn", r"C:\users\lib\torch\nn", "backslash"),
    (b"C:\\temp\\", "C:\\temp\\", "backslash"),
    (b'a /"b/"', 'a "b"', "unescaped-quote"),
    *(
        (name.encode(), name, "unescaped-quote")
        for name in (
            'load "x.bin"',
            '5" disk',
            '"',
            '""',
            '"a", "b"',
            'f("a", "b")',
            'a", "b',
            'x"}',
            'x"]',
            'open "dir/"',
            '{"k": "v"}(3): f',
            '{"k": "v", "z": "w"}(3): f',
            '{"name": "x", "pid": 3}(1): f',
            '{"a": "b", "pid": "z", "tid": 4}',
            '[{"name": "a"}, {"name": "b"}]',
            'say "pid": 4, "tid": 5',
            '{"ph": "X"} is a phase',
        )
    ),
]


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(("raw", "name", "kind"), NAMES)
def test_a_damaged_name_is_recovered_whole(raw, name, kind, position):
    events = [op("NAME" if index == position else "fine", index, 1, k="v") for index in range(3)]
    text = kineto(events).replace(b"NAME", raw)
    events[position]["name"] = name
    for chunk_size in (1, 2, 3, 5, 13, 1 << 20):
        result = scan(text, chunk_size)
        assert result.events == [expected(event) for event in events]
        assert result.kinds == {kind}
        assert strict_json(result.rewritten)["traceEvents"] == events


@given(st.text('"\\{}[],: \n\tabé', min_size=1, max_size=14), st.booleans())
def test_any_pasted_name_keeps_its_event_and_its_neighbours(name, compact):
    events = [op("before", 0, 1), op("NAME", 1, 2, k="v"), op("after", 3, 4)]
    clean = json.dumps(events, separators=(",", ":")).encode() if compact else kineto(events)
    result = scan(clean.replace(b"NAME", name.encode()))
    assert [event | {"name": ""} for event in result.events] == [expected(event) | {"name": ""} for event in events]
    if "\\" not in name:
        assert result.events[1]["name"] == name


@pytest.mark.parametrize(
    ("raw", "args", "kind"),
    [
        (b'{"d": , "r": "[0, 1]"}', {"d": None, "r": "[0, 1]"}, "bad-value"),
        (b'{"r": 1, "d": }', {"r": 1, "d": None}, "bad-value"),
        (b'{"d":\n , "r": 1}', {"d": None, "r": 1}, "bad-value"),
        (b'{"t": "x", "d": undefined:split:0, "r": "y"}', {"t": "x", "d": "undefined:split:0", "r": "y"}, "bad-value"),
        (b'{"d": default_pg, "r": 1}', {"d": "default_pg", "r": 1}, "bad-value"),
        (
            b'{"a": inf, "b": -nan, "c": N/A, "d": [-inf, NaN], "e": Infinity}',
            dict.fromkeys("abce") | {"d": [None, None]},
            "bad-value",
        ),
        (b'{"Trace iteration": 0, }', {"Trace iteration": 0}, "punctuation"),
        (b'{ , "Device": 0}', {"Device": 0}, "punctuation"),
        (b'{"a": "x, inf, ,}",, "b": [1,]}', {"a": "x, inf, ,}", "b": [1]}, "punctuation"),
        (b'{"a": "x" "b": 1}', {"a": "x", "b": 1}, "punctuation"),
        (b'{"a": "x", tid": 0, "b": "y"}', {"a": "x", "tid": 0, "b": "y"}, "punctuation"),
        (rb'{"stack": "C:\x\a.py(1): f", "ok": "a\nb"}', {"stack": r"C:\x\a.py(1): f", "ok": "a\nb"}, "backslash"),
        (b'{"k": "{"a": "b", "c": "d"}", "n": 1}', {"k": '{"a": "b", "c": "d"}', "n": 1}, "unescaped-quote"),
        (b'{"k": "f("a", "b")", "n": "m"}', {"k": 'f("a", "b")', "n": "m"}, "unescaped-quote"),
        (b'{"k": ["say "hi"", "x"], "n": 1}', {"k": ['say "hi"', "x"], "n": 1}, "unescaped-quote"),
        (b'{"a": "v", "k "q" z": "w"}', {"a": "v", 'k "q" z': "w"}, "unescaped-quote"),
    ],
)
def test_damaged_arguments(raw, args, kind):
    events = [op("a", 0, 1), op("b", 1, 1) | {"args": "ARGS"}, op("c", 2, 1)]
    text = kineto(events).replace(b'"ARGS"', raw)
    events[1]["args"] = args
    for chunk_size in (1, 3, 1 << 20):
        result = scan(text, chunk_size)
        assert result.events == [expected(event) for event in events]
        assert result.kinds == {kind}


@pytest.mark.parametrize("where", [b'"schemaVersion": 1', b'"traceName": "t[0].json"'])
@pytest.mark.parametrize(
    ("raw", "fields"),
    [
        (b'"INFO": ["saw "id": 4", "next"]', {"INFO": ['saw "id": 4', "next"]}),
        (b'"INFO": ["got {"a": "b"} and ["c"] here"]', {"INFO": ['got {"a": "b"} and ["c"] here']}),
        (b'"k": "a /"b/""', {"k": 'a "b"'}),
        (b'"k": {"a": "x /"y/", /"z/"", "b": 2}', {"k": {"a": 'x "y", "z"', "b": 2}}),
        (b'"j": "a /"b/"",\n  "k"ey": "v"', {"j": 'a "b"', 'k"ey': "v"}),
        (b'"k": ', {"k": None}),
        (b'"a "b" c": "v"', {'a "b" c': "v"}),
        (rb'"k": "C:\x"', {"k": r"C:\x"}),
        (b'"k": "x"}y"', {"k": 'x"}y'}),
        (b'"INFO": ["never closed', None),
        (b'"k": {"a": [1, 2', None),
        (b"\x00\xff garbage } ] ", None),
    ],
)
def test_damage_in_the_header_costs_no_event(raw, fields, where):
    events = training(1)
    text = kineto(events).replace(where, raw + b',\n  "base": 17')
    for chunk_size in (1, 4, 1 << 20):
        result = scan(text, chunk_size)
        assert result.events == [expected(event) for event in events]
        assert result.faults
        document = strict_json(result.rewritten)
        assert document["traceEvents"] == events
        if fields:
            assert document.items() >= (fields | {"base": 17}).items()


@pytest.mark.parametrize("layout", ["kineto", "compact", "sorted"])
def test_one_injected_fault_costs_no_other_event(layout):
    """Every byte of a trace is deleted, replaced and added to."""
    events = [op("a", 0, 1, dims=[[1, 2], []], k="v"), op("b", 1, 2), op("c", 3, 4, k=[{"x": 1}])]
    settings = {"compact": {"separators": (",", ":")}, "sorted": {"indent": 4, "sort_keys": True}}.get(layout)
    text = json.dumps({"a": "b", "traceEvents": events, "z": "y"}, **settings).encode() if settings else kineto(events)
    decoder, spans, at = json.JSONDecoder(), [], text.index(b"[")
    for _ in events:
        start = text.index(b"{", at)
        spans.append(range(start, at := decoder.raw_decode(text.decode(), start)[1]))
    for position in range(text.index(b"[") + 1, len(text)):
        safe = [expected(event) for event, span in zip(events, spans, strict=True) if position not in span]
        for junk in (b"", *(bytes([byte]) for byte in b'"\\{}[],:\n\0\xffx7'), b'}], "', b"\0" * 300):
            for resume in (position, position + 1):
                damaged = text[:position] + junk + text[resume:]
                result = scan(damaged)
                assert [event for event in result.events if event in safe] == safe, damaged
                assert len(result.events) >= len(events) or result.faults, damaged
                strict_json(result.rewritten)


def test_any_mutation_reads_the_same_at_any_chunk_size_and_rewrites_to_valid_json():
    chance = random.Random(2)
    clean = kineto(training(1), INFO=["a", "b"], info={"rank": 1})
    for _ in range(3000):
        text = bytearray(clean)
        for _ in range(chance.randint(1, 6)):
            at, source = chance.randrange(len(text)), chance.randrange(len(clean))
            patch = chance.choice(
                [b"", chance.randbytes(2), bytes([chance.choice(b'"\\{}[],:')]), clean[source : source + 60]]
            )
            text[at : at + chance.choice([0, 1, 1, 40])] = patch
        whole = scan(bytes(text))
        assert scan(bytes(text), chance.choice([1, 2, 7, 50])) == whole, bytes(text)
        if whole.has_list:
            again = scan(whole.rewritten)
            strict_json(whole.rewritten)
            assert again.events == whole.events, bytes(text)
            assert again.kinds <= {"not-an-event"}, bytes(text)


@pytest.mark.parametrize(
    ("template", "kinds"),
    [
        ("[A, B, {}]", set()),
        ("[A, B,]", {"punctuation"}),
        ("[, A,, B]", {"punctuation"}),
        ("[A B]", {"punctuation"}),
        ("[A][B]", {"punctuation"}),
        ("A\nB\n", {"punctuation", "truncated"}),
        ("[A, B,\n", {"truncated"}),
        ("[A, null, 7, B]", {"not-an-event"}),
        ("[A, some words, B]", {"unreadable-text"}),
        ('\ufeff{"traceEvents": [A, B],}', {"encoding", "punctuation"}),
        ('a log line\n{"traceEvents": [A, B]}', {"unreadable-text"}),
        ('{"traceEvents": [A, B]}\n{"traceEvents": [A]}', {"trailing-data"}),
        ('{"traceEvents": [A, {"ph": "X", "name": "cut B]}', {"unreadable-text"}),
    ],
)
def test_damage_between_events(template, kinds):
    events = [op("a", 0, 1), op("b", 1, 1)]
    text = template.replace("A", json.dumps(events[0])).replace("B", json.dumps(events[1])).encode()
    for chunk_size in (1, 1 << 20):
        result = scan(text, chunk_size)
        assert result.events == [expected(event) for event in events]
        assert result.kinds == kinds
