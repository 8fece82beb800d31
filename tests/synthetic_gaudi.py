"""SYNTHETIC Gaudi files, built from descriptions of the formats. No real HPU trace, .hltv or workbook was at hand.

`python tests/synthetic_gaudi.py FOLDER` writes one of each.

Every format holds the same work. In each step, in microseconds from its start:

    MME   100-300 on two engines; one of them runs two slices that overlap      busy 200, exposed 150
    TPC   250-400 on three engines, and 500-520                                 busy 170, exposed 100
    DMA   380-450                                                               busy  70, exposed  50
    NIC   600-700                                                               busy 100, exposed 100
"""

import csv
import io
import json
import sys
import tarfile
import zipfile
from pathlib import Path
from typing import NamedTuple

T0 = 554_804_000
STEP = 1000
RECIPE = 61055


class Work(NamedTuple):
    family: str
    index: int
    node: str
    operation: str
    start: int
    end: int


WORK = (
    Work("MME", 0, "layer_norm/fc1", "GEMM", 100, 200),
    Work("MME", 0, "layer_norm/fc1", "GEMM", 150, 300),
    Work("MME", 1, "layer_norm/fc1", "GEMM", 110, 290),
    *(Work("TPC", index, "allreduce/add", "add_fwd_bf16", 250 + index, 400 - index) for index in range(3)),
    Work("TPC", 0, "head/softmax", "softmax_fwd_bf16", 500, 520),
    Work("DMA", 0, "spill", "DmaMemcpy", 380, 450),
    Work("NIC", 0, "send", "send", 600, 700),
)
_LANES = {
    "MME": (6050, "[D{}] MME", "MMEH_WB0_MON_TS_BIT1", "*MME (accel5)"),
    "TPC": (7021, "[D0] TPC {}", "TPC_SPU_START_TO_SPU_HALT", "*TPC (accel5)"),
    "DMA": (4052, "[D0] Internal DMA {}", "DBG_DMA_TRC_WR_DATA_LAST", "*EDMA (accel5)"),
    "NIC": (14000, "NIC {}", "STM_1_TX_QPC", "*NIC Internal (accel5)"),
}


def _slice(category, name, pid, tid, start, end, args=None):
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": T0 + start, "dur": end - start} | {
        "args": args
    }


def _halves(event, **more):
    begin = {key: value for key, value in event.items() if key != "dur"} | more
    return [begin | {"ph": "B"}, begin | {"ph": "E", "ts": event["ts"] + event["dur"], "args": {}}]


def _named(what, name, pid, tid=0):
    return {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def torch_trace(dialect, steps=3, *, hardware_names=True, thread_names=True, bridge_calls=False, device=True):
    """`dialect` is "merged" or "kineto". Synapse's threads share the device's process, as they may in real files."""
    kernel, other, copy = ("Kernel", "Runtime", "Memcpy") if dialect == "merged" else ("kernel", "hpu_op", "gpu_memcpy")
    host, engines = [_named("process", "/device:HPU:0", 0)], []
    host += [_named("thread", "Synapse/launcher", 0, 7900)] if thread_names else []
    for step in range(steps):
        at, recipe = step * STEP, {"recipeId": RECIPE, "recipeName": "graph_7"}
        host += [
            _slice("user_annotation", f"ProfilerStep#{step + 1}", 40, 40, at, at + STEP, {}),
            _slice("cpu_op", "aten::linear", 40, 40, at + 5, at + 20, {"External id": step + 1}),
            _slice("cpu_op", "aten::item", 40, 40, at + 30, at + 900, {}),
            _slice(other, "enqueueWithExternalEventsExt", 40, 40, at + 60, at + 70, recipe),
            _slice(other, "enqueueWithExternalEventsExt", 0, 7900, at + 80, at + 85, {"recipeId": 9}),
            _slice(copy, "memcpyAsync", 0, 7900, at + 86, at + 88, {}),
            _slice(other, "hcclAllReduce", 0, 7900, at + 90, at + 95, {}),
            _slice(other, "synchronizeEvent", 40, 40, at + 100, at + 890, {}),
        ]
        host += [_slice(other, "compileGraph", 40, 40, at + 35, at + 55, {})] if step == 0 else []
        for name, start, end in (("StepMarkerBind", 910, 950), ("StepMarker", 915, 945)) if bridge_calls else ():
            call = _slice(
                other if dialect == "merged" else "privateuse1_runtime", name, 20040, 40, at + start, at + end
            )
            host += _halves(call) if dialect == "merged" else [call]
        for each in WORK if device else ():
            tid, thread, hardware, _ = _LANES[each.family]
            args = {"recipeId": RECIPE, "recipeName": "", "EventName": each.node, "Device": "accel5"}
            args |= {"HW event name": hardware} if hardware_names else {}
            args |= {"hidden": 1} if dialect == "kineto" else {}
            category = kernel if each.family in ("MME", "TPC") else other
            engines.append(_slice(category, each.operation, 0, tid + each.index, at + each.start, at + each.end, args))
            if thread_names and step == 0:
                engines.append(_named("thread", thread.format(each.index), 0, tid + each.index))
    properties = [{"name": "GAUDI2 (synthetic)", "totalGlobalMem": 96 << 30}]
    return {"schemaVersion": 1, "deviceProperties": properties, "traceEvents": host + engines}


def timeline(steps=3):
    pids = {family: pid for pid, family in enumerate(_LANES, 1)}
    names = [_named("process", lane[3], pids[family]) for family, lane in _LANES.items()]
    names += [_named("process", "***Host (synthetic)", 0), _named("process", "*MME Bus (accel5)", 9)]
    names += [_named("thread", _LANES[w.family][1].format(w.index), pids[w.family], w.index) for w in WORK]
    events = []
    for at in range(0, steps * STEP, STEP):
        recipe = {"recipe id": str(RECIPE), "graph name": "graph_7"}
        events += [
            _slice("Host API", "enqueueWithExternalEventsExt", 0, 40, at + 60, at + 70, recipe),
            _slice("Host API", "synchronizeEvent", 0, 40, at + 100, at + 890, {}),
            {"ph": "V", "name": "Recipe Start", "pid": 0, "tid": 40, "ts": T0 + at + 61},
            _slice("Bus", "read", 9, 0, at + 10, at + 990, {}),
            *_halves(_slice("SP 1", "TPC write to mem", pids["TPC"], 0, at + 300, at + 800, {}), id=0),
        ]
        for each in WORK:
            place = (pids[each.family], each.index, at + each.start, at + each.end)
            begin, end = _halves(_slice("SP 1", each.node, *place, recipe | {"op": each.operation}), id=0)
            events += [begin, end | {"cat": "SP 2", "name": "halt"}]
    return {"traceEvents": names + sorted(events, key=lambda event: event["ts"])}


def as_json(trace):
    return json.dumps(trace, indent=1).encode()


def archive(container, files):
    """`container` is "zip", "stored" (a ZIP with no compression) or "tar"."""
    out = io.BytesIO()
    if container == "tar":
        with tarfile.open(fileobj=out, mode="w:gz") as packed:
            for name, data in files.items():
                entry = tarfile.TarInfo(f"./{name}")
                entry.size = len(data)
                packed.addfile(entry, io.BytesIO(data))
    else:
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED if container == "zip" else zipfile.ZIP_STORED) as packed:
            for name, data in files.items():
                packed.writestr(name, data)
    return out.getvalue()


def hltv(container, text=None):
    """With `text` empty, a raw capture."""
    files = {"prof-data/bin/accel5.bin": bytes(range(256)) * 8, "prof-data/host/host_trace.json": b'{"traceEvents":[]}'}
    text = as_json(timeline()) if text is None else text
    return archive(container, files | ({"synthetic_profiling_40.json": text} if text else {}))


def event_rows(steps=3):
    header = ["Name", "Trace Source", "Engine", "Event type", "Timestamp[usec]", "Recipe ID", "Context ID", "Device"]
    rows = []
    for at in range(T0, T0 + steps * STEP, STEP):
        for each in WORK:
            lane = _LANES[each.family][1].format(each.index)
            for phase, time in (("BEGIN", each.start), ("END", each.end)):
                stamp = f"{at + time + 0.125:.6f}"
                rows.append([each.node, "HW", lane, phase, stamp, str(RECIPE), "0", "accel5", each.operation, ""])
        rows.append(["stalls", "HW", "[D0] TPC 0", "COUNTER", f"{at + 800:.6f}", "", "", "accel5", "", "2.5"])
    return [[*header, "Operation", "SPMU value"], *sorted(rows, key=lambda row: float(row[4]))]


def node_rows(*nodes):
    """Each node is (unit, name, start, end, active, exposed)."""
    nodes = nodes or (
        ("TPC", "pack", 10, 14, 1.25, 1.25),
        ("TPC", "pack iter 2", 15, 17, 2, 2),
        ("MME", "fc", 20, 38.5, 18.5, 18.5),
    )
    header = ["Unit", "Node Name", "Op Type", "Start time of node", "End time of node", "Duration (us)", "Active (us)"]
    rows = [[*header, "Variance single engine (us²)", "Exposed tpc (us)", "Exposed mme (us)"]]
    for unit, name, start, end, active, exposed in nodes:
        times = (f"{time:.6f}" for time in (T0 + start, T0 + end, end - start, active, 0.188))
        own = (f"{exposed:.6f}" if unit == family else "nan" for family in ("TPC", "MME"))
        rows.append([unit, name, "GEMM" if unit == "MME" else "cast_f32", *times, *own])
    return rows


def as_csv(rows, separator=",", encoding="utf-8", **dialect):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, **dialect).writerows(rows)
    return out.getvalue().encode(encoding)


def as_workbook(**sheets):
    import openpyxl

    def typed(text):
        """A float cannot hold a 64-bit counter."""
        return float(text) if text.replace(".", "", 1).isdigit() and len(text) < 18 else text or None

    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        page = book.create_sheet(title)
        for row in rows:
            page.append([typed(text) for text in row])
    book.save(out := io.BytesIO())
    return out.getvalue()


FILES = {
    "synthetic_merged.pt.trace.json": lambda: as_json(torch_trace("merged", bridge_calls=True)),
    "synthetic_kineto.pt.trace.json": lambda: as_json(torch_trace("kineto")),
    "synthetic_timeline.json": lambda: as_json(timeline()),
    "synthetic_zip.hltv": lambda: hltv("zip"),
    "synthetic_tar.hltv": lambda: hltv("tar"),
    "synthetic.csv": lambda: as_csv(event_rows()),
    "synthetic_analyzed_nodes.csv": lambda: as_csv(node_rows()),
    "synthetic_analyzed_nodes.xlsx": lambda: as_workbook(Operations=[["Op Type", "Total (us)"]], Nodes=node_rows()),
}

if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for file_name, build in FILES.items():
        (folder / file_name).write_bytes(build())
