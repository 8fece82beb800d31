"""SYNTHETIC rpd databases and their Chrome traces, laid out as rocmProfileData's schemas are. No tracer recorded them.

`python tests/synthetic_rpd.py OUT.rpd STEPS` writes one to try things on.
"""

import json
import sqlite3
import sys
from collections import defaultdict
from contextlib import closing

US = 1000
BOOT_NS = 8 * 10**15
STEP_NS = 1000 * US
GEMM = "Cijk_Ailk_Bljk_SB_MT128x64x16_MI32x32x2x1"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
_LAUNCH = dict(gridX=8, gridY=2, gridZ=1, workgroupX=256, workgroupY=1, workgroupZ=1, groupSegmentSize=64)  # noqa: C408


class Recording:
    def __init__(self, schema=2):
        self.schema, self.rows, self.texts = schema, defaultdict(list), {}
        self._sessions, self._ids = {}, {}
        if schema > 1:
            self.add("metadata", 0, tag="schema_version", value=str(schema))

    def add(self, table, pid, /, **row):
        """Each process numbers its rows from a multiple of 2**32."""
        session = self._sessions.setdefault(pid, len(self._sessions)) if pid else 0
        rows = self.rows[f"rocpd_{table}"]
        rows.append({"id": (session << 32) + len(rows) + 1, **row})
        return rows[-1]["id"]

    def string(self, text, pid, table="string"):
        if (table, pid, text) not in self._ids:
            self._ids[table, pid, text] = self.add(table, pid, string=text)
            self.texts[table, self._ids[table, pid, text]] = text
        return self._ids[table, pid, text]

    def call(self, pid, name, start, duration, args="", tid=None, category=""):
        row = {"pid": pid, "tid": tid or pid, "start": BOOT_NS + start, "end": BOOT_NS + start + duration}
        row |= {"apiName_id": self.string(name, pid), "args_id": self.string(args, pid, self._arguments)}
        if self.schema > 2:
            row["category_id"] = self.string(category, pid)
        return self.add("api", pid, **row)

    def range(self, pid, label, start, duration):
        return self.call(pid, "UserMarker", start, duration, label)

    def work(self, pid, call, kind, name, start, duration, gpu=2, queue=0):
        row = {"gpuId": gpu, "queueId": queue, "start": BOOT_NS + start, "end": BOOT_NS + start + duration}
        op = self.add("op", pid, **row, description_id=self.string(name, pid), opType_id=self.string(kind, pid))
        if call:
            self.add("api_ops", pid, api_id=call, op_id=op)
        suffix, owner = ("op", op) if self.schema == 1 else ("api", call)
        if owner and kind == "KernelExecution":
            details = {f"{suffix}_ptr_id": owner, "kernelName_id": self.string(name, pid)}
            self.add(f"kernel{suffix}", pid, **details, **_LAUNCH)
        elif owner and "copy" in kind.lower():
            self.add(f"copy{suffix}", pid, **{f"{suffix}_ptr_id": owner}, size=4096)

    @property
    def _arguments(self):
        return "ustring" if self.schema > 2 else "string"

    def write(self, path):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("PRAGMA synchronous=OFF")
            for table, rows in self.rows.items():
                names = list(dict.fromkeys(name for row in rows for name in row)) or ["id"]
                columns = ", ".join(f'"{name}"' for name in names)
                database.execute(f'CREATE TABLE "{table}" ({columns})')
                values = ([row.get(name) for name in names] for row in rows)
                database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})", values)
        return path

    def as_chrome(self):
        """As the converter writes it: quoted whole microseconds, and arrows that start 2 us before their call ends."""

        def place(row):
            keys = ("pid", "tid") if "pid" in row else ("gpuId", "queueId")
            return {"pid": str(row[keys[0]]), "tid": str(row[keys[1]])}

        def drawn(row, name, desc):
            times = {"ts": str(row["start"] // US), "dur": str((row["end"] - row["start"]) // US)}
            return place(row) | times | {"name": name, "ph": "X", "args": {"desc": desc}}

        calls, work = ({row["id"]: row for row in self.rows[f"rocpd_{table}"]} for table in ("api", "op"))
        events = [{}]
        for gpu in sorted({row["gpuId"] for row in work.values()}):
            events.append({"name": "process_name", "ph": "M", "pid": str(gpu), "args": {"name": f"GPU{gpu}"}})
        for row in {(row["pid"], row["tid"]): row for row in calls.values()}.values():
            events.append({"name": "thread_name", "ph": "M", **place(row), "args": {"name": f"Hip {row['tid']}"}})
        for row in work.values():
            kind = self.texts["string", row["opType_id"]]
            events.append(drawn(row, self.texts["string", row["description_id"]] or kind, kind))
        for row in calls.values():
            name, args = self.texts["string", row["apiName_id"]], self.texts[self._arguments, row["args_id"]]
            is_mark = name == "UserMarker" and row["start"] == row["end"]
            events.append(drawn(row, args if name == "UserMarker" else name, args) | {"ph": "i" if is_mark else "X"})
        for link in self.rows["rocpd_api_ops"]:
            call, op = calls[link["api_id"]], work[link["op_id"]]
            arrow = {"cat": "api_op", "name": "api_op", "id": str(link["id"])}
            events.append(place(call) | arrow | {"ph": "s", "ts": str(min(call["end"] // US - 2, op["start"] // US))})
            events.append(place(op) | arrow | {"ph": "f", "ts": str(op["start"] // US), "bp": "e"})
        events += [drawn(row, "forward", "UserMarker frame: 1 ops") for row in list(work.values())[:1]]
        return json.dumps(events).encode()


def training(schema=2, processes=1, steps=4):
    """Each 1 ms step uploads, multiplies, fills, reduces and waits. Later processes reach the all-reduce later."""
    made = Recording(schema)
    made.call(99, "hipGetDeviceCount", 0, US)  # the launcher
    for rank in range(processes):
        pid, gpu = 100 + rank, 2 + rank
        for step in range(steps):

            def at(microseconds, step=step):
                return (step + 1) * STEP_NS + microseconds * US

            made.range(pid, f"step {step}", at(0), STEP_NS)
            made.range(pid, "loaded", at(2), 0)
            upload = made.call(pid, "hipMemcpyWithStream", at(5), 40 * US)
            made.work(
                pid,
                upload,
                "MEMORY_COPY_HOST_TO_DEVICE" if schema > 2 else "CopyHostToDevice",
                "",
                at(12),
                30 * US,
                gpu,
            )
            if schema > 2:
                made.call(pid, "aten::mm", at(50), 20 * US, json.dumps({"seq": step}), category="function")
            else:
                made.range(pid, f"aten::mm, seq = {step}, op_id = {step}, sizes = [[8, 4], [4, 2]]", at(50), 20 * US)
            launch = made.call(pid, "hipExtModuleLaunchKernel", at(55), 5 * US)
            made.work(pid, launch, "KernelExecution", GEMM, at(66), (400 + 100 * rank) * US, gpu)
            made.range(pid, f"MmBackward0, seq = {step}", at(75), 10 * US)
            fill = made.call(pid, "hipMemsetAsync", at(80), US)  # its arrow starts before it
            made.work(pid, fill, "FillBuffer", "", at(467 + 100 * rank), 5 * US, gpu)
            reduce = made.call(pid, "hipExtLaunchKernel", at(90), 5 * US)
            made.work(pid, reduce, "KernelExecution", ALL_REDUCE, at(473 + 100 * rank), (500 - 100 * rank) * US, gpu)
            made.call(pid, "hipDeviceSynchronize", at(100), 878 * US)
        made.call(pid, "OpTable::writeRows", (steps + 1) * STEP_NS, 9 * US, "count=16 | remaining=0")
    return made


if __name__ == "__main__":
    training(processes=2, steps=int(sys.argv[2])).write(sys.argv[1])
