"""Turns the plain data of dumps, of any version and not to be trusted, into tables and facts."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from stepscope.formats.records import trace_of_records
from stepscope.model.arguments import as_count
from stepscope.model.arrays import UNKNOWN
from stepscope.model.flight_records import ENTRIES, THREADS
from stepscope.model.inputs import HANG_DUMP
from stepscope.model.texts import Texts
from stepscope.model.trace import Capture, Trace

_MOST_FRAMES = 200
_LONGEST_NAME = 1000
_FRAME_KEYS = ("filename", "line", "name")
_PRIVATE_COLUMNS = ("recorder", "group_id", "group_has_messages", "collectives_before")


def whole_number(value: object) -> int | None:
    """JSON dumps quote some numbers. Negative ones stand for unknown."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value):
        return int(value)
    return as_count(value)


def text(value: object) -> str:
    if isinstance(value, str):
        return value[:_LONGEST_NAME].encode(errors="replace").decode()
    return "" if whole_number(value) is None else str(value)


def items(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def mapping(value: object) -> Mapping[Any, Any]:
    return value if isinstance(value, dict) else {}


def members_text(value: object) -> str:
    """A group's ranks, in its own order, with commas between. It stays text, since every rank repeats it."""
    if isinstance(value, str):
        return "".join(value[1:-1].split()) if re.fullmatch(r"\[([0-9]{1,7}(, ?[0-9]{1,7})*+)?\]", value) else ""
    ranks = [whole_number(each) for each in items(value)]
    return ",".join(map(str, ranks)) if all(rank is not None and rank < 10**7 for rank in ranks) else ""


class DumpTables:
    """What one rank saved."""

    def __init__(self) -> None:
        self._ids = {"": 0}
        self._entries: list[dict[str, Any]] = []
        self._threads: list[dict[str, Any]] = []
        # By name: its description, and its members. And, for each recorder, the counters of its groups.
        self.groups: dict[str, list[str]] = {}
        self._counters: list[dict[str, Any]] = []
        self.versions: dict[str, str] = {}

    def add_recorder(self, dump: object) -> None:
        """The oldest dumps are a bare list of entries."""
        top = {"entries": dump} if isinstance(dump, list) else mapping(dump)
        for name, group in mapping(top.get("pg_config")).items():
            self.add_group(name, mapping(group).get("desc"), mapping(group).get("ranks"))
        library = text(top.get("comm_lib_version") or top.get("nccl_version"))
        versions = {"flight recorder": text(top.get("version")), "library": library}
        self.versions |= {key: value for key, value in versions.items() if value}
        status = {
            text(number): [
                whole_number(mapping(own).get(f"last_{what}_collective")) for what in ("enqueued", "completed")
            ]
            for number, own in mapping(top.get("pg_status")).items()
        }
        configured = [name for name in map(text, mapping(top.get("pg_config"))) if name]
        self._counters.append({"status": status, "configured": configured})
        stacks: dict[tuple[int, ...], int] = {}  # a pickle's entries share their frames, and a loop repeats its stacks
        for entry in items(top.get("entries")):
            if isinstance(entry, dict):
                frames = items(entry.get("frames"))[:_MOST_FRAMES]
                if (key := tuple(map(id, frames))) not in stacks:
                    stacks[key] = self._frames([mapping(each).get(part) for part in _FRAME_KEYS] for each in frames)
                self._add_entry(entry, stacks[key])

    def add_group(self, name: object, description: object, members: object) -> None:
        known = self.groups.setdefault(text(name), ["", ""])
        known[:] = known[0] or text(description), known[1] or members_text(members)

    def add_thread(self, name: object, frames: object, *, takes_steps: bool, holds_lock: bool) -> None:
        row = {"thread": self._id(text(name)), "takes_steps": takes_steps, "holds_lock": holds_lock}
        self._threads.append(row | {"frames": self._frames(map(items, items(frames)))})

    def trace(self, capture: Capture, **facts: Any) -> Trace:
        capture.versions = self.versions
        tables = {
            ENTRIES.name: _columns(self._entries, ENTRIES.columns, *_PRIVATE_COLUMNS),
            THREADS.name: _columns(self._threads, THREADS.columns),
        }
        facts |= {"groups": self.groups, "recorders": self._counters}
        return trace_of_records(capture, HANG_DUMP, tables, Texts.of(self._ids), facts)

    def _add_entry(self, entry: dict[Any, Any], stack: int) -> None:
        backend, _, operation = text(entry.get("profiling_name")).rpartition(":")
        name, description = [*items(entry.get("process_group")), None, None][:2]
        name = text(name) or text(entry.get("pg_id"))
        self.add_group(name, description, None)
        is_message = entry.get("is_p2p") is True or operation.startswith(("send", "recv"))
        sequence = entry.get("p2p_seq_id" if is_message else "collective_seq_id", entry.get("seq_id"))
        has_more_operations = (whole_number(entry.get("op_id")) or 0) > (whole_number(sequence) or 0)
        sizes = [[whole_number(length) for length in items(shape)] for shape in items(entry.get("input_sizes"))]
        self._entries.append(
            {
                "record": whole_number(entry.get("record_id")),
                "backend": self._id(backend),
                "group_name": self._id(name),
                "operation": self._id(operation),
                "sequence": whole_number(sequence),
                "is_message": is_message,
                "input_sizes": self._id(json.dumps(sizes)),
                "input_types": self._id(", ".join(dict.fromkeys(map(text, items(entry.get("input_dtypes")))))),
                "state": self._id(text(entry.get("state"))),
                "is_retired": entry.get("retired") is True,
                "created_ns": whole_number(entry.get("time_created_ns")),
                "frames": stack,
                "recorder": len(self._counters) - 1,
                "group_id": whole_number(entry.get("pg_id")),
                # Gloo counts them in `op_id`, and records nothing else of them.
                "group_has_messages": is_message or bool(whole_number(entry.get("p2p_seq_id"))) or has_more_operations,
                "collectives_before": whole_number(entry.get("collective_seq_id")),
            }
        )

    def _frames(self, frames: Iterable[list[Any]]) -> int:
        known = [[text(each[0]), whole_number(each[1]) or 0, text(each[2])] for each in frames if len(each) == 3]
        return self._id(json.dumps(known[:_MOST_FRAMES])) if known else 0

    def _id(self, name: str) -> int:
        return self._ids.setdefault(name, len(self._ids))


def _columns(rows: list[dict[str, Any]], public: Iterable[Any], *private: str) -> dict[str, Any]:
    types = {column.name: bool if column.unit == "flag" else np.int64 for column in public if column.name != "trace_id"}
    return {
        name: np.array([UNKNOWN if row[name] is None else row[name] for row in rows], kind)
        for name, kind in (types | dict.fromkeys(private, np.int64)).items()
    }
