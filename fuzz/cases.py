"""Spoiled runs. Each target takes a seeded `Random`, and gives files by their paths."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import re
import sqlite3
import sys
import tarfile
import tempfile
import zipfile
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path

import jobs
import mutations
import numpy as np
import seeds
import synthetic_gaudi as gaudi
import synthetic_nsight as nsight
from options import VARIANTS
from renderers import HOSTILE
from support import write

import stepscope
from stepscope.knowledge import watch_log as log_format
from stepscope.model import export_fields
from stepscope.model.kinds import Family, Kind, Role
from stepscope.model.trace import Capture, Device, Track

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ASKED = ".asked"  # the file in which a case names an analysis and its options


def _spoiled_json(chance, data):
    document = json.loads(data)
    if chance.random() < 0.25:
        document = mutations.everywhere(chance, document)
    elif isinstance(document, list):
        document = mutations.events(chance, document)
    elif "traceEvents" in document and chance.random() < (0.4 if "stepscope" in document else 0.75):
        document["traceEvents"] = mutations.events(chance, document["traceEvents"])
    else:
        events = {key: document.pop(key) for key in ["traceEvents"] if key in document}
        own = {key: document[key] for key in ("stepscope", "distributedInfo") if key in document}
        header = mutations.value(chance, own if own and chance.random() < 0.6 else document)
        header = document | header if isinstance(header, dict) and chance.random() < 0.8 else header
        document = header | events if isinstance(header, dict) else events or header
    return mutations.as_json(document)


def _spoiled_run(chance, sound):
    """One or two files are spoiled, or all in the same way. A rank may be absent, or there twice."""
    files, how, seed = dict(sound), chance.random(), chance.random()
    names = [name for name in files if name.endswith(".json") and not re.search("msprof|communication", name)]
    for name in names if how < 0.3 else dict.fromkeys([chance.choice(names), chance.choice(names[:2])]):
        files[name] = _spoiled_json(random.Random(seed) if how < 0.3 else chance, files[name])
    if how > 0.9 and len(names) > 1:
        del files[chance.choice(names)]
    elif how > 0.85:
        files["again.json"] = sound[chance.choice(names)]
    return files


def json_trace(chance):
    return _spoiled_run(chance, chance.choice(list(seeds.json_runs().values())))


def _job(makers, chance):
    return _spoiled_run(chance, chance.choice(makers)(chance))


@cache
def _exported(name):
    with tempfile.TemporaryDirectory() as folder:
        files = sound_runs()[name] if isinstance(name, str) else name(random.Random(1))
        for path, data in files.items():
            write(Path(folder, "run", path), data)
        stepscope.load(Path(folder, "run"), cache=False).export(output := Path(folder, "t.json"))
        return output.read_bytes().replace(folder.encode(), b"")


def export(chance):
    """Our export states what other readers work out, so an edited one can hold what no reader would give."""
    dialects = [
        "json pytorch ranks",
        "json gaudi timeline",
        "json jax tpu",
        "json jax gpu",
        "json ascend new",
        "nsight",
    ]
    makers = [jobs.pipeline, jobs.serving, jobs.own_recording, jobs.collectives, jobs.bytedance]
    document, how = json.loads(_exported(chance.choice([*dialects, *makers]))), chance.random()
    for described in chance.choice([document[export_fields.TRACES], document[export_fields.TRACES][:1]]):
        if how < 0.25:
            for meaning in chance.choices(described["classes"], k=chance.choice([1, 2])):
                place = chance.choice([0, 1, 1, 1, 2])
                meaning[place] = chance.choice([*(Kind, Role, Family)[place]]).name
        elif how < 0.6:
            mutations.restate(chance, described["capture"], Capture)
            for key, kind in chance.sample([("tracks", Track), ("devices", Device)], chance.randrange(3)):
                for each in described[key]:
                    mutations.restate(chance, each, kind)
        elif how < 0.8:
            for key in chance.choices(["capture", "capture", "tracks", "devices", *described], k=3):
                described[key] = mutations.of_same_type(chance, described[key])
    if how > 0.75:
        document["traceEvents"] = mutations.events(chance, document["traceEvents"])
    return {"t.json": mutations.as_json(document)}


def options(chance):
    """A sound job, and an absurd question about it: one of the options, or a part of the model's config."""
    variant = chance.choice([*VARIANTS, *["efficiency config", "ops config"] * 12])
    name, given = variant.split()[0], dict(VARIANTS[variant])
    if "model_config" in given:
        given = {key: value for key, value in given.items() if chance.random() < 0.7}
        given["model_config"] = chance.choice(jobs.CONFIGS)
    for key in chance.choices([*given, *["model_config"] * 4 * ("model_config" in given)], k=chance.choice([1, 1, 3])):
        spoil = mutations.value if key == "model_config" and chance.random() < 0.3 else mutations.of_same_type
        given[key] = new if type(new := spoil(chance, given[key])) is type(given[key]) else given[key]
    makers = jobs.OF_MODELS if name in ("efficiency", "ops") else (*jobs.OF_SEVERAL_RANKS, jobs.own_recording)
    return chance.choice(makers)(chance) | {ASKED: json.dumps([name, given]).encode()}


def hostile(chance):
    """Any input, with markup and control characters in a share of its texts."""
    makers = (*jobs.OF_SEVERAL_RANKS, *jobs.OF_MODELS, *jobs.OF_ONE_PROCESS)
    files = chance.choice(makers)(chance) if chance.random() < 0.4 else chance.choice(list(sound_runs().values()))
    share = chance.choice([0.1, 0.3, 0.6])

    @cache
    def change(text):
        at = chance.choice([0, len(text), len(text), chance.randint(0, len(text))])
        return text[:at] + "=" * (at == 0) + HOSTILE + text[at:] if chance.random() < share else text

    folder = chance.choice(["", "=" + HOSTILE.replace("/", "") + "/"])
    return {folder + name: mutations.renamed(name, data, change) for name, data in files.items()}


def mixed(chance):
    """Inputs of several kinds, in one folder."""
    targets = chance.sample([json_trace, pickled, hang, watch_log, protobuf], chance.choice([2, 3]))
    return {name: data for target in targets for name, data in target(chance).items()}


def names(chance):
    """Names are only labels to most code, so all of them can be spoiled at once."""
    document = json.loads(seeds.names())
    for event in document["traceEvents"][1:]:
        event["name"] = mutations.text(chance, event["name"])
    return {"t.json": json.dumps(document).encode()}


def protobuf(chance):
    name, data = chance.choice(list(seeds.protobufs().items()))
    return {name: (mutations.raw if chance.random() < 0.2 else mutations.protobuf)(chance, data)}


def _spoiled_rows(chance, rows):
    header = list(rows[0])
    body = mutations.records(chance, [dict(enumerate(row)) for row in rows[1:]], _spoiled_cell)
    if chance.random() < 0.25:
        at = chance.randrange(len(header))
        header[at] = chance.choice([chance.choice(header), mutations.text(chance, header[at])])
    is_ragged = chance.random() < 0.3
    return [header, *([row.get(at) or "" for at in (row if is_ragged else range(len(header)))] for row in body)]


def _spoiled_cell(chance, old):
    return mutations.text(chance, old or "")


def csv(chance):
    rows, how = chance.choice([gaudi.event_rows, gaudi.node_rows])(), chance.random()
    encoding = chance.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])
    data = gaudi.as_csv(_spoiled_rows(chance, rows) if how < 0.8 else rows, chance.choice(",,;\t"), encoding)
    return {"t.csv": mutations.raw(chance, data) if how > 0.7 else data}


def _zipped(chance, members):
    method = chance.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED] * 10 + [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
    with zipfile.ZipFile(out := io.BytesIO(), "w") as packed:
        for name, data in members.items():
            packed.writestr(zipfile.ZipInfo(name), data, method)
    return out.getvalue()


def _tarred(chance, members):
    form = chance.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=form) as packed:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.pax_headers = len(data), {"mtime": "1.5", "size": str(len(data))}
            entry.type = chance.choice([tarfile.REGTYPE] * 60 + list(tarfile.SUPPORTED_TYPES))
            packed.addfile(entry, io.BytesIO(data))
    data = bytearray(out.getvalue())
    if chance.random() < 0.4:
        # A spoiled header needs a true checksum, or nothing reads it.
        at = chance.choice([found.start() - 257 for found in re.finditer(b"ustar", data)])
        field, size = chance.choice([(0, 100), (100, 8), (124, 12), (124, 12), (156, 1), (345, 155), (512, 40)])
        new = chance.choice(
            [mutations.raw(chance, data[at + field :][:size]), b"\xff" * size, b"7" * size, b"\x80\x01"]
        )
        data[at + field : at + field + size] = new[:size].ljust(size, b"\0")
        data[at + 148 : at + 156] = b" " * 8
        data[at + 148 : at + 156] = b"%06o\0 " % sum(data[at : at + 512])
    return bytes(data)


def _compressed(chance, data):
    compress = chance.choice(
        [
            lambda part: gzip.compress(part, 1, mtime=0),
            zstd.compress,
            bz2.compress,
            lambda part: lzma.compress(part, preset=0),
        ]
    )
    cut = chance.randint(0, len(data))
    return compress(data) if chance.random() < 0.7 else compress(data[:cut]) + compress(data[cut:])


@cache
def _workbook_members():
    book = gaudi.as_workbook(Operations=[["Op Type", "Total (us)"]], Nodes=gaudi.node_rows())
    with zipfile.ZipFile(io.BytesIO(book)) as packed:
        members = {name: packed.read(name) for name in packed.namelist()}
    return {name: re.sub(rb"20\d\d-[-\dT:]+Z", b"2026-01-01T00:00:00Z", data) for name, data in members.items()}


def _spoiled_xml(chance, data):
    """An attribute's value, a cell's text, or a whole element."""
    pattern = chance.choice([r'(?<==")[^"]*', r"(?<=>)[^<]+", r"(?<=<v>)[^<]+", r"<(c|row|sheet)\b.*?(</\1>|/>)"])
    text = data.decode()
    if not (found := list(re.finditer(pattern, text))):
        return mutations.raw(chance, data)
    part = chance.choice(found)
    new = chance.choice(["", part[0] * 2]) if part[0][:1] == "<" else mutations.text(chance, part[0])
    return (text[: part.start()] + new + text[part.end() :]).encode()


def archive(chance):
    """Layer on layer, with faults in any of them."""

    def perhaps_spoiled(data):
        return mutations.raw(chance, data) if chance.random() < 0.4 else data

    if chance.random() < 0.35:
        members = dict(_workbook_members())
        name = chance.choice([*members, *["xl/worksheets/sheet2.xml"] * 12])
        members[name] = _spoiled_xml(chance, members[name])
        if chance.random() < 0.1:
            del members[chance.choice(list(members))]
        return {"t.xlsx": perhaps_spoiled(_zipped(chance, members))}
    data = seeds.json_runs()["gaudi timeline"]["t.json"]
    data = _spoiled_json(chance, data) if chance.random() < 0.2 else data
    if chance.random() < 0.15:
        data = chance.choice([data, seeds.protobufs()["tpu.xplane.pb"], gaudi.as_csv(gaudi.event_rows()), _database()])
        return {"t.gz": mutations.raw(chance, _compressed(chance, data))}
    name = mutations.text(chance, "t_40.json") if chance.random() < 0.15 else "t_40.json"
    members = {"prof-data/bin/a.bin": bytes(range(256)), "prof-data/host/h.json": b'{"traceEvents":[]}', name: data}
    data = perhaps_spoiled(chance.choice([_zipped, _tarred])(chance, members))
    return {"t.hltv": perhaps_spoiled(_compressed(chance, data)) if chance.random() < 0.4 else data}


def packed_folder(chance):
    """A log folder as someone sends it."""
    files = dict(chance.choice([*seeds.json_runs().values(), seeds.protobufs()]))
    top = chance.choice(["", "logs/", "./logs/run/", "/", "../", "logs\\"])
    members = {}
    for name, data in files.items():
        name = mutations.text(chance, top + name) if chance.random() < 0.1 else top + name
        name = name.encode(errors="replace").decode()[:5000] or "t.json"
        members[name] = _compressed(chance, data) if chance.random() < 0.2 else data
    pack = chance.choice([_zipped, _tarred])
    data = pack(chance, members)
    data = mutations.raw(chance, data) if chance.random() < 0.4 else data
    if pack is _tarred and chance.random() < 0.7:
        data = _compressed(chance, data)
        data = mutations.raw(chance, data) if chance.random() < 0.3 else data
    return {"logs.packed": data}


def _export():
    export = nsight.training(steps=3)
    export.add("MPI_RANKS", globalTid=nsight.global_id(100, 100), rank=0)
    block = {"globalPid": nsight.global_id(100), "deviceId": 0, "address": 4096, "bytes": 512, "memKind": 2}
    for freed in (0, 1):
        export.add(
            "CUDA_GPU_MEMORY_USAGE_EVENTS", start=(2 + freed) * nsight.STEP_NS, memoryOperationType=freed, **block
        )
    launch = export.call(100, "cudaGraphLaunch_v10000", 1900 * nsight.US)
    export.work("GRAPH_TRACE", 100, launch, 1910 * nsight.US, 20 * nsight.US, graphId=1, graphExecId=2)
    for rank, pid in enumerate((100, 101)):
        export.nccl(pid, "ncclCommInitRank", 10, 20, 7, 2, rank)
        export.nccl(pid, ("ncclSend", "ncclRecv")[rank], 1960 * nsight.US, 1965 * nsight.US, 7, 64, 1 - rank)
        export.kernel(pid, "ncclDevKernel_SendRecv", 1970 * nsight.US, 10 * nsight.US, stream=20)
    export.range(100, "ncclAllReduce", 1940 * nsight.US, 1950 * nsight.US, domainId=1, jsonText='{"Message size": 64}')
    return export


def _written(export, statement=None):
    with tempfile.TemporaryDirectory() as folder:
        path = export.write(Path(folder) / "t.sqlite")
        if statement:
            with closing(sqlite3.connect(path)) as database, suppress(sqlite3.OperationalError):
                database.executescript(f"PRAGMA synchronous=OFF; {statement}")
        return path.read_bytes()


@cache
def _database():
    return _written(_export())


def _spoiled_sql_value(chance, old):
    """SQLite keeps a value of any type in a column of any type."""
    new = chance.choice([b"", b"\xff\0"]) if chance.random() < 0.05 else mutations.value(chance, old)
    if isinstance(new, int) and not -(2**63) <= new < 2**63:
        return 2**63 - 1 if new > 0 else -(2**63)
    return str(new) if isinstance(new, list | dict) else new


def sqlite(chance):
    if chance.random() < 0.2:
        data = _database()
        at = chance.randrange(0, len(data), 4096)
        return {"t.sqlite": data[:at] + mutations.raw(chance, data[at : at + 4096]) + data[at + 4096 :]}
    export = _export()
    for table in chance.choices([*export.rows, *[nsight.KERNELS, nsight.CALLS, nsight.NVTX] * 3], k=2):
        rows = mutations.records(chance, export.rows[table], _spoiled_sql_value)
        is_keyed = "id" in nsight.TABLES[table].split()
        export.rows[table] = [row | {"id": number} for number, row in enumerate(rows)] if is_keyed else rows
    if chance.random() < 0.3:
        old = chance.choice(list(export.strings))
        export.strings[mutations.text(chance, old)] = export.strings.pop(old)
    table = chance.choice([*export.rows, "StringIds"])
    column = chance.choice(nsight.TABLES[table].split() or list(_export().rows[table][0]))
    statements = [
        f"DROP TABLE {table}",
        f'ALTER TABLE {table} DROP COLUMN "{column}"',
        f"ALTER TABLE {table} RENAME TO moved; CREATE VIEW {table} AS SELECT * FROM moved",
        f"ALTER TABLE {table} RENAME TO moved; CREATE TABLE {table} AS SELECT * FROM moved, (VALUES (1), (2))",
        f"""UPDATE {table} SET "{column}" = CAST(x'ff00' AS TEXT) WHERE '{column}' != 'id'""",
    ]
    return {"t.sqlite": _written(export, chance.choice(statements) if chance.random() < 0.3 else None)}


def rpd(chance):
    recording = seeds.rpd_recording(chance.choice([1, 2, 3]))
    if chance.random() < 0.2:
        return {"t.rpd": mutations.raw(chance, _written(recording))}
    for table in chance.choices([*recording.rows, "rocpd_api", "rocpd_op"], k=2):
        recording.rows[table] = mutations.records(chance, recording.rows[table], _spoiled_sql_value)
    dropping = f"DROP TABLE {chance.choice(list(recording.rows))}"
    return {"t.rpd": _written(recording, dropping if chance.random() < 0.15 else None)}


def pickled(chance):
    name, document = chance.choice(list(seeds.pickles().items()))
    how, document = chance.random(), dict(document)
    if how < 0.15:
        return {name: mutations.raw(chance, pickle.dumps(document, chance.choice([2, 4])))}
    key = chance.choice([key for key, value in document.items() if isinstance(value, list) and value])
    if how < 0.35:
        document = mutations.everywhere(chance, document) if how < 0.25 else mutations.value(chance, document)
    elif isinstance(document[key][0], list):
        document[key] = [mutations.records(chance, each) for each in document[key]]
    else:
        document[key] = mutations.records(chance, document[key])
    return {name: pickle.dumps(document, chance.choice([2, 4]))}


def hang(chance):
    """One or two of a job's dumps are spoiled, so that they disagree with the rest."""
    if chance.random() < 0.5:
        return jobs.hung(chance)
    files = dict(chance.choice(list(seeds.hangs().values())))
    for name in dict.fromkeys(chance.choices(list(files), k=2)):
        lines = files[name].split(b"\n")
        at = chance.choice([at for at, line in enumerate(lines) if line.startswith(b"{")])
        document, how = json.loads(lines[at]), chance.random()
        recorder = document.get("flight_recorder", document)
        if how < 0.5 and recorder.get("entries"):
            recorder["entries"] = mutations.records(chance, recorder["entries"])
        else:
            document = mutations.everywhere(chance, document) if how < 0.7 else mutations.value(chance, document)
        lines[at] = mutations.as_json(document)
        data = pickle.dumps(document, 2) if len(lines) == 1 and chance.random() < 0.5 else b"\n".join(lines)
        files[name] = mutations.raw(chance, data) if chance.random() < 0.15 else data
    return files


def watch_log(chance):
    files = dict(seeds.watch_logs()) if chance.random() < 0.3 else jobs.watched(chance)
    steps = [name for name in files if name.endswith(".steps")]
    for name in dict.fromkeys([chance.choice(sorted(files)), chance.choice(steps)][: chance.choice([0, 2, 2, 2])]):
        if name.endswith(".notes") and chance.random() < 0.7:
            notes = mutations.records(chance, [json.loads(line) for line in files[name].splitlines()])
            files[name] = b"\n".join(map(mutations.as_json, notes))
        elif name.endswith(".steps") and chance.random() < 0.7:
            files[name] = _spoiled_steps(chance, files[name])
        elif name.endswith(".json") and chance.random() < 0.7:
            files[name] = _spoiled_json(chance, files[name])
        else:
            files[name] = mutations.raw(chance, files[name])
    return files


def _spoiled_steps(chance, data):
    """The header, or stretches of some columns."""
    header, body = data[: log_format.HEADER_BYTES], data[log_format.HEADER_BYTES :]
    if chance.random() < 0.2:
        return log_format.header_bytes(_spoiled_header(chance, header)) + body
    rows = np.frombuffer(body, "<i8").reshape(-1, len(log_format.STEP_FIELDS)).copy()
    for _ in range(chance.choice([1, 2, 4])):
        first = chance.choice([0, chance.randrange(len(rows))])
        struck = rows[first : chance.choice([None, first + 1, first + 30]) : chance.choice([1, 1, 2, 10])]
        column = struck[:, chance.randrange(rows.shape[1])]
        edge = chance.choice([0, 1, -1, 2, 8, 63, 10**9, 2**50, 2**63 - 1])
        column[:] = chance.choice([edge, edge, column * 3, column // 1000, column[::-1], column.cumsum()])
    return header + rows[: chance.choice([None, None, None, 0, 1, 2, 9])].tobytes()


def _spoiled_header(chance, header):
    fields = json.loads(header.removeprefix(log_format.MAGIC))
    key = chance.choice([*fields, "device", "host", "cwd"])
    return fields | {key: mutations.value(chance, fields.get(key, "a"))}


@cache
def sound_runs():
    """One or more for each reader, by a name."""
    runs = {f"json {name}": files for name, files in seeds.json_runs().items()}
    runs |= {f"hang {name}": files for name, files in seeds.hangs().items()}
    runs |= {name: {name: data} for name, data in seeds.protobufs().items()}
    runs |= {name: {name: pickle.dumps(document)} for name, document in seeds.pickles().items()}
    runs |= {f"{rows.__name__}.csv": {"t.csv": gaudi.as_csv(rows())} for rows in (gaudi.event_rows, gaudi.node_rows)}
    runs |= {"hltv": {"t.hltv": gaudi.hltv("zip")}, "nsight": {"t.sqlite": _database()}, "watch": seeds.watch_logs()}
    return runs | {"rpd": {"t.rpd": _written(seeds.rpd_recording(2))}}


TARGETS = {
    "json": json_trace,
    "ranks": partial(_job, jobs.OF_SEVERAL_RANKS),
    "models": partial(_job, jobs.OF_MODELS),
    "recording": partial(_job, jobs.OF_ONE_PROCESS),
    "export": export,
    "options": options,
    "names": names,
    "hostile": hostile,
    "protobuf": protobuf,
    "archive": archive,
    "folder": packed_folder,
    "csv": csv,
    "sqlite": sqlite,
    "rpd": rpd,
    "hang": hang,
    "pickle": pickled,
    "watch": watch_log,
    "mixed": mixed,
}
