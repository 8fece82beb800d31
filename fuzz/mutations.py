"""Ways to spoil bytes, numbers, texts, and the structures that are made of them. Each takes a seeded `Random`."""

import contextlib
import copy
import dataclasses
import io
import json
import math
import pickle
import re
import sqlite3
import struct
import zipfile
from types import NoneType, UnionType
from typing import get_args

from synthetic_gaudi import archive
from synthetic_xla import varint

_EDGES = [0, 1, 2, 255, 2**15, 2**24, 2**31, 2**32, 2**53, 2**62, 2**63, 2**64]
_EDGES += [10**9, 10**12, 10**15, 39 * 10**14, 10**18 - 1, 39 * 10**17, 10**30, 10**400]
_FARTHEST_US = 39 * 10**14
_FRACTIONS = [0.0005, 0.5, 1e-320, 1e19, 1e308, math.inf, math.nan]
_TEXTS = ["", " ", "\0", "\n", '"', "\\", "{", "{0}", "%s", "[", "]", "[]", "[[]]", "(", ")", ",", ";", "#", "=", ":"]
_TEXTS += ["/", "..", "²", "٣", "İ", "数据", "😀", "\x1b[2J", "[/]", "<b>", "nan", "inf", "-", "0x", "1e999", "null"]
_TEXTS += ["9" * 5000, "a" * 40_000, "<" * 3000, "[" * 3000, "(" * 3000, "a/" * 3000]
_FRAME_KEYS = ("", "traceEvents", "args", "ph", "name", "cat", "pid", "tid", "ts", "dur")
# Stand-ins for values that Python can just parse, and that `as_json` writes out.
_DEEP_LIST, _DEEP_OBJECT, _DEPTH = "deep list", "deep object", 900


def number(chance, old=0):
    how = chance.random()
    if how < 0.3 and abs(old) < 2**64:
        return old + chance.choice([-1, 1]) * chance.choice([1, 10, 1000, 10**6, 10**9])
    if how < 0.45:
        return chance.choice([0, 0, 1, -1, -old, chance.randrange(100)])
    value = chance.choice(_FRACTIONS) if how < 0.55 else chance.choice(_EDGES) + chance.choice([-1, 0, 0, 1])
    return -value if chance.random() < 0.25 else value


def text(chance, old):
    numbers = list(re.finditer(r"[0-9]{1,30}(\.[0-9]+)?", old))
    if numbers and chance.random() < 0.5:
        found = chance.choice(numbers)
        new = "9" * 5000 if chance.random() < 0.1 else number(chance, int(found[0].partition(".")[0]))
        return f"{old[: found.start()]}{new}{old[found.end() :]}"
    at, other = chance.randint(0, len(old)), chance.choice(_TEXTS)
    if chance.random() < 0.3:  # a part repeated, and then a mismatch, is what makes a pattern backtrack
        repeated = old[at : at + chance.randint(1, 4)] * chance.choice([50, 900, 10_000])
        return old[:at] + repeated + chance.choice(["Z", "!", old[at:]])
    return chance.choice([other, old[:at], old[at:], old[:at] + other + old[at:], old[:at] + other, old + other])


def raw(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        # Headers and directories are at the two ends.
        near = chance.randint(0, min(len(data), 300))
        at, size = chance.choice([near, len(data) - near, chance.randint(0, len(data))]), chance.choice([1, 1, 2, 4, 8])
        source = chance.randint(0, len(data))
        edits = [
            (size, chance.randbytes(size)),
            (size, chance.choice([b"\0", b"\xff", b"\x7f"]) * size),
            (1, bytes(byte ^ 1 << chance.randrange(8) for byte in data[at : at + 1])),
            (1, bytes([chance.randrange(16)])),
            chance.choice([(size, b""), (len(data), b""), (0, data[source : source + 64]), (512, bytes(512))]),
        ]
        removed, added = chance.choice(edits)
        data[at : at + removed] = added
    return bytes(data)


def value(chance, old):
    """A JSON value: mostly of the same type, with one part absurd."""
    if chance.random() < 0.2:
        return chance.choice([None, True, [], {}, [old], {"a": old}, [[None]], str(old), number(chance), "x"])
    if isinstance(old, dict | list) and old:
        new = copy.copy(old)
        key = chance.choice(list(old) if isinstance(old, dict) else range(len(old)))
        new[key] = value(chance, old[key])
        if chance.random() < 0.15:
            del new[key]
        return new
    if isinstance(old, str):
        return text(chance, old)
    return number(chance, old if isinstance(old, int | float) else 0)


def everywhere(chance, document):
    """One fault under many keys at once, but not under those that make the document a trace."""
    share, struck, new = chance.choice([0.2, 0.5, 0.9]), {}, value(chance, chance.choice([0, "1"]))
    new = chance.choice([new, new, None, [], {}, "", _DEEP_LIST, _DEEP_OBJECT])
    digits = chance.choice(["0", "9" * 18, "9" * 25, "9" * 400, "9" * 5000])
    keeps_types = chance.random() < 0.4

    def walk(part, key):
        is_struck = key not in _FRAME_KEYS and struck.setdefault(key, chance.random() < share)
        if isinstance(part, dict | list) and (keeps_types or not is_struck):
            if isinstance(part, list):
                return [walk(each, key) for each in part]
            return {name: walk(each, name) for name, each in part.items()}
        if not is_struck or not keeps_types:
            return new if is_struck else part
        return re.sub(r"(?<![A-Za-z0-9])[0-9]+", digits, part) if isinstance(part, str) else int(digits[:400])

    return walk(document, "")


def as_json(document):
    text = json.dumps(document)
    text = text.replace(f'"{_DEEP_LIST}"', "[" * _DEPTH + "]" * _DEPTH)
    return text.replace(f'"{_DEEP_OBJECT}"', '{"a":' * _DEPTH + "1" + "}" * _DEPTH).encode()


def records(chance, given, spoil=value):
    """Spoils a list of dictionaries: events, or the rows of a table. A fault may strike all rows of a sort."""
    rows = [dict(row) for row in given]
    if chance.random() < 0.3:
        for row in filter(None, chance.sample(rows, len(rows) // chance.choice([1, 3, 10]))):
            key = "args" if "args" in row and chance.random() < 0.8 else chance.choice(list(row))
            row[key] = spoil(chance, row[key])
        return rows
    for _ in range(chance.choice([1, 2, 4, 8, 12])):
        if not (filled := [row for row in rows if row]):
            break
        # A sort is chosen first, so that rare ones are struck as often as common ones.
        sorts = {}
        for row in filled:
            sorts.setdefault((str(row.get("cat")), str(row.get("ph")), *row), []).append(row)
        alike = chance.choice(list(sorts.values()))
        one, other = chance.choice(alike), chance.choice(filled)
        struck = chance.choice([[one], [one], alike, alike, alike[::2], filled])
        key = "args" if one.get("args") and chance.random() < 0.35 else chance.choice(list(one))
        how = chance.random()
        if how < 0.08:
            gone = set(map(id, struck))
            rows = [row for row in rows if (id(row) in gone) == (how < 0.03)]
        elif how < 0.12:
            rows += [dict(row) for row in struck]
        elif how < 0.14:
            chance.shuffle(rows)
        elif how < 0.2:
            for row in struck:
                row.pop(key, None)
        else:
            new = other.get(key) if how < 0.35 else spoil(chance, one[key])
            is_shared = chance.random() < 0.5 or how < 0.35
            if is_shared and isinstance(new, dict) and isinstance(one[key], dict):
                changes = {name: part for name, part in new.items() if one[key].get(name) is not part}
                for row in struck:
                    row[key] = (row[key] if isinstance(row.get(key), dict) else {}) | changes
            else:
                for row in struck[: None if is_shared else 60]:
                    row[key] = new if is_shared else spoil(chance, row.get(key))
    return rows


def of_same_type(chance, old):
    """With one part absurd, and still of a form that a check of types accepts."""
    if isinstance(old, dict | list):
        new = copy.copy(old)
        for key in [chance.choice(list(old) if isinstance(old, dict) else range(len(old)))] if old else ():
            new[key] = of_same_type(chance, old[key])
        return new
    if isinstance(old, bool | None):
        return not old if isinstance(old, bool) else chance.choice([0, 1, 10**18, "a"])
    if isinstance(old, str):
        return text(chance, old)
    new = number(chance, old)
    return type(old)(new) if isinstance(new, int) and abs(new) < 2**70 else new if type(new) is type(old) else old


def restate(chance, stated, kind):
    """Gives some fields of a dataclass, as JSON, other values of their declared types."""
    samples = {bool: [True, False], int: [0, 1, 2, -1, 10**18], float: [0.0, -1.0, 1e-300, 1e308], NoneType: [None]}
    samples[str] = ["", "a", "graph", "id"]
    for field in dataclasses.fields(kind):
        options = get_args(field.type) if isinstance(field.type, UnionType) else [field.type]
        if chance.random() < 0.2:
            stated[field.name] = chance.choice(samples.get(option := chance.choice(options)) or [option()])


def events(chance, given):
    """Absurd values, or faults that leave each event plausible and so get past the readers' checks."""
    if chance.random() < 0.5:
        return records(chance, given)
    rows = [dict(row) for row in given]
    for _ in range(chance.choice([1, 2, 4])):
        if not (timed := [row for row in rows if {type(row.get("ts")), type(row.get("dur"))} <= {int, float}]):
            return records(chance, given)
        one, other = chance.choice(timed), chance.choice(timed)
        key, at = chance.choice(["name", "name", "name", "cat", "tid"]), other["ts"]
        alike, later = [row for row in timed if row.get(key) == one.get(key)], [row for row in timed if row["ts"] > at]
        earlier, few = [row for row in timed if row["ts"] <= at], chance.sample(timed, len(timed) // 10)
        struck = chance.choice([[one], alike, alike, alike[1:], alike[::2], later, earlier, few, timed])
        how, factor = chance.randrange(9), chance.choice([0, 0, 0.01, 0.5, 3, 100, 10**6])
        shift = chance.choice([-1, 1]) * chance.choice([1, one["dur"], 10**4, 10**9, 10**12])
        if how < 2:
            gone = set(map(id, struck))
            rows = [row for row in rows if id(row) not in gone]
        elif how == 2:
            rows += [row | {"ts": row["ts"] + shift * bool(factor)} for row in struck]
        elif how == 3:
            rows = far_apart(rows, struck, chance.choice([[], [other], earlier]))
        for row in struck if how > 3 else ():
            changes = [{"dur": row["dur"] * factor}, {"ts": row["ts"] + shift}, {"ts": at, "dur": other["dur"]}]
            row |= [*changes, {key: other.get(key)}, {"args": other.get("args") if factor else {}}][how - 4]
    return rows


def far_apart(rows, late, early):
    """Some events near the latest time that is accepted, and some near the earliest."""
    shifts = dict.fromkeys(map(id, early), -_FARTHEST_US) | dict.fromkeys(map(id, late), _FARTHEST_US)
    return [row | {"ts": int(row["ts"]) + shifts[id(row)]} if id(row) in shifts else row for row in rows]


def renamed(name, data, change):
    """A file of any format, with `change` applied to its texts."""

    def walk(part, key=""):
        if isinstance(part, dict):
            return {inner: walk(each, inner) for inner, each in part.items()}
        if isinstance(part, list | tuple):
            return type(part)(walk(each, key) for each in part)
        return change(part) if isinstance(part, str) and key not in ("ph", "ts", "kind", "path") else part

    if name.endswith(".pb"):
        tree = parse_protobuf(data)
        for _, field in (each for alike in _places(tree, (), {}).values() for each in alike):
            if field[0] & 7 == 2 and isinstance(field[1], bytes) and field[1].isascii():
                field[1] = change(field[1].decode()).encode()
        return _encoded(tree)
    if name.endswith((".sqlite", ".rpd")):
        return _renamed_database(data, change)
    if name.endswith(".hltv"):
        with zipfile.ZipFile(io.BytesIO(data)) as packed:
            return archive("zip", {each: renamed(each, packed.read(each), change) for each in packed.namelist()})
    if name.endswith(".pickle"):
        return pickle.dumps(walk(pickle.loads(data)))
    if name.endswith(".csv"):
        return re.sub(r"(?<=,)[A-Za-z][\w/]+", lambda cell: change(cell[0]), data.decode()).encode()
    with contextlib.suppress(ValueError):
        return json.dumps(walk(json.loads(data))).encode()
    return re.sub(rb'(?m)^\{".*\}$', lambda line: json.dumps(walk(json.loads(line[0]))).encode(), data)


def _renamed_database(data, change):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(data)
        database.create_function("change", 1, change)
        columns = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
        for table, column in database.execute(columns).fetchall():
            database.execute(f"UPDATE {table} SET [{column}] = change([{column}]) WHERE typeof([{column}]) = 'text'")
        database.commit()
        return database.serialize()


def _read_varint(data, at):
    found = re.compile(rb"[\x80-\xff]{0,9}[\0-\x7f]").match(data, at)
    if not found:
        raise ValueError
    return sum((byte & 127) << 7 * place for place, byte in enumerate(found[0])), found.end()


def parse_protobuf(data):
    """[tag, value] pairs, without a schema: bytes that parse, and are not plain text, are taken for a message."""
    fields, at = [], 0
    while at < len(data):
        tag, at = _read_varint(data, at)
        if tag < 8 or tag & 7 not in (0, 1, 2, 5):
            raise ValueError
        content, at = _read_varint(data, at) if tag & 7 in (0, 2) else ({1: 8, 5: 4}[tag & 7], at)
        if tag & 7:
            content, at = data[at : at + content], at + content
        if at > len(data):
            raise ValueError
        if tag & 7 == 2 and re.search(rb"[\0-\x1f]", content):
            with contextlib.suppress(ValueError):
                content = parse_protobuf(content)
        fields.append([tag, content])
    return fields


def _encoded(fields):
    parts = []
    for tag, content in fields:
        if isinstance(content, int):
            parts += varint(tag), varint(content)
        else:
            content = _encoded(content) if isinstance(content, list) else content
            parts += varint(tag), varint(len(content)) if tag & 7 == 2 else b"", content
    return b"".join(parts)


def _places(fields, path, found):
    for field in fields:
        found.setdefault((*path, field[0]), []).append((fields, field))
        if isinstance(field[1], list):
            _places(field[1], (*path[-3:], field[0]), found)
    return found


def protobuf(chance, data):
    """Spoils fields, and keeps the lengths around them true, so that the fault is met deep in the reader."""
    tree = parse_protobuf(data)
    sorts = list(_places(tree, (), {}).values())
    if chance.random() < 0.35:
        leaves = [field for alike in sorts for _, field in alike if not isinstance(field[1], list)]
        for field in chance.sample(leaves, min(len(leaves) // chance.choice([5, 20]), 300)):
            field[1] = _spoiled_field(chance, *field)
        return _encoded(tree)
    for _ in range(chance.choice([1, 2, 4, 8])):
        alike, how = chance.choice(sorts), chance.random()
        one, (_, other) = chance.choice(alike), chance.choice(alike)
        tag, old = one[1]
        if how < 0.1:
            new = chance.choice([(tag & ~7, 7), (tag & ~7 | 2, b"a"), (tag & ~7 | 1, bytes(8)), (tag + 8, old)])
        elif how < 0.2 and not isinstance(old, list):
            new = other[0], copy.deepcopy(other[1])
        else:
            new = tag, _spoiled_field(chance, tag, old)
        for siblings, field in chance.choice([[one], [one], alike, alike[::2]]):
            if how > 0.85:
                siblings[:] = [each for each in siblings if each is not field]
            elif how > 0.8:
                siblings.append(copy.deepcopy(field))
            else:
                field[:] = new
    return _encoded(tree)


def _spoiled_field(chance, tag, old):
    if isinstance(old, int):
        return new if isinstance(new := number(chance, old), int) else 0
    if isinstance(old, list):
        return chance.choice([b"", raw(chance, _encoded(old)[:2000])])
    if tag & 7 != 2:
        fraction = chance.choice([-1, 1]) * chance.choice([0, *_FRACTIONS])
        return struct.pack("<d", fraction) if tag & 7 == 1 else chance.randbytes(4)
    return raw(chance, old) if chance.random() < 0.2 else text(chance, old.decode(errors="replace")).encode()
