"""The SQLite export of an Nsight Systems report: one trace for each process that used a GPU."""

import re
import shlex
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from stepscope.formats.draft import Draft
from stepscope.formats.nsight import NSIGHT, signs
from stepscope.formats.pytorch import kineto
from stepscope.model.arrays import UNKNOWN
from stepscope.model.damage import Damage
from stepscope.model.errors import FileError, NotATraceError
from stepscope.model.format import Probe
from stepscope.model.kinds import Kind, Role
from stepscope.model.message import say
from stepscope.model.trace import Capture, Caveat, Links, Trace
from stepscope.sources.content import Content
from stepscope.sources.scratch import Scratch

if TYPE_CHECKING:
    from stepscope.formats.nsight.session import Process, Session
    from stepscope.formats.sqlite import Batch, Database

_FORMAT = "nsight"
_OWN_TABLES = r"CUPTI_ACTIVITY_KIND_\w+|NVTX_EVENTS|OSRT_API|TARGET_INFO_\w+|ANALYSIS_DETAILS|META_DATA_EXPORT"
_VERSIONS = {"EXPORT_PRODUCT_VERSION": "nsys", "EXPORT_SCHEMA_VERSION": "schema"}
# By table: category and role.
_OTHER_CALLS = {
    "CUBLAS_EVENTS": ("cublas", Role.NONE),
    "CUDNN_EVENTS": ("cudnn", Role.NONE),
    "OSRT_API": ("os_runtime", Role.NONE),
    "PROFILER_OVERHEAD": ("overhead", Role.PROFILER),
    "CUPTI_ACTIVITY_KIND_OVERHEAD": ("overhead", Role.PROFILER),
}
_EVENTS_LOST = Caveat(
    "events-lost",
    "note",  # it says so after most captures that end with the program; other checks measure the loss
    say("Nsight Systems reports that it may have lost CUDA or NVTX events."),
    say("Synchronise and call cudaProfilerStop before the program exits, or record for less time."),
)


def probe(content: Content) -> Probe | None:
    if signs.is_report(content.path, content.head):
        command = _export_command(content.path.rpartition("/")[2] if content.source.is_remote else content.path)
        raise NotATraceError(content.path, f"it is an Nsight Systems report; open the file that this writes: {command}")
    if not content.head.startswith(signs.SQLITE):
        return None
    from stepscope.formats.sqlite import local_path, opened

    found = Probe(_FORMAT, has_several_workers=True)
    # Any other file has to be copied whole before it can be opened, which its first bytes often spare.
    if not local_path(content):
        if re.search(rb"CREATE TABLE StringIds\b", content.head):
            return found
        if other := signs.name_of_other_database(content.head):
            raise NotATraceError(content.path, f"it is {other}")
    with opened(content, Scratch()) as database:
        _require_export(database)
        start = _session_start(database)
        lengths = [row["duration"] for row in database.rows("ANALYSIS_DETAILS", "duration", limit=1)]
    if start is None or not lengths or type(lengths[0]) is not int or lengths[0] < 0:
        return found
    return replace(found, began_s=start / 1e9, ended_s=(start + lengths[0]) / 1e9)


def _export_command(report: str) -> str:
    report = f"./{report}" if report.startswith("-") else report
    return shlex.join(["nsys", "export", "--type", "sqlite", "--output", signs.export_of(report), report])


def _require_export(database: "Database") -> None:
    if not any(re.fullmatch(_OWN_TABLES, table) for table in database.tables):
        other = signs.name_of_other_database(" ".join(database.tables + [t.lower() for t in database.tables]).encode())
        raise NotATraceError(database.path, f"it is {other or 'a SQLite database, but no export of Nsight Systems'}")


def _session_start(database: "Database") -> int | None:
    starts = [row["utcEpochNs"] for row in database.rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs", limit=1)]
    return starts[0] if starts and type(starts[0]) is int and 0 < starts[0] < 4 * 10**18 else None


def read(content: Content, scratch: Scratch) -> list[tuple[Trace, Links]]:
    from stepscope.formats.nsight import cuda
    from stepscope.formats.nsight.session import Session
    from stepscope.formats.sqlite import opened

    with opened(content, scratch) as database:
        _require_export(database)
        session = Session(database, scratch)
        cuda.read_work(session)
        cuda.read_calls(session)
        # A launcher that only counted the GPUs is no worker.
        working = {key: each for key, each in session.processes.items() if each.has_work or each.has_launches}
        session.processes = working or session.processes
        cuda.read_waits(session)
        if database.columns("NVTX_EVENTS"):
            from stepscope.formats.nsight.nvtx import read_ranges

            read_ranges(session)
        _read_other_calls(session)
        _read_notes(session)
        allocations, capture, start = cuda.read_allocations(session), _capture(database), _session_start(database)
    content.count_as_read(content.source.size)
    processes = sorted(session.processes.values(), key=lambda each: (each.rank is None, each.rank, each.key))
    if not processes:
        raise FileError(content.path, f"it holds no CUDA, NVTX or OS runtime events; {NSIGHT.options['device']}")
    return [_finish(session, each, capture, allocations.get(each.key), start) for each in processes]


def _read_other_calls(session: "Session") -> None:
    """They wrap or interrupt other events, so they get a lane beside their thread, where they take no one's time."""
    from stepscope.formats.sqlite import times

    for table, (category, role) in _OTHER_CALLS.items():
        may_add = not session.processes and role != Role.PROFILER
        for batch in session.database.batches(table, ("start", "end", "globalTid", "nameId")):
            for process, own in session.split(batch, "globalTid", may_add=may_add):
                process.builder.add_events(
                    arguments=None,
                    track=session.threads(process, own["globalTid"], category.replace("_", " ")),
                    name=session.names(process, own["nameId"]),
                    category=process.builder.name(category),
                    kind=int(Kind.OTHER),
                    role=int(role),
                    **times(own),
                )


def _read_notes(session: "Session") -> None:
    """Ranks from MPI, and the profiler's own doubts. Its words can quote the environment, so they are not passed on."""
    for row in session.database.rows("MPI_RANKS", "globalTid", "rank"):
        if (process := session.process_of(row["globalTid"])) and type(row["rank"]) is int and 0 <= row["rank"] < 2**30:
            if row["rank"] != process.rank:
                process.world_size = None
            process.rank, process.rank_source = row["rank"], "header"
    doubts = "text LIKE 'Not all CUDA events%' OR text LIKE 'Not all NVTX events%' OR text LIKE '%CUPTI%dropped%'"
    for row in session.database.rows("DIAGNOSTIC_EVENT", "text", "globalPid", where=doubts):
        if process := session.process_of(row["globalPid"]):
            process.caveats[_EVENTS_LOST.check] = _EVENTS_LOST


def _capture(database: "Database") -> Capture:
    """What all processes share. Settings lie beside the environment, so each is asked for by name."""

    def setting(table: str, name: str) -> str | None:
        rows = database.rows(table, "name", "value", where=f"name = '{name}'", limit=1)
        return str(rows[0]["value"])[:200] if rows and rows[0]["value"] else None

    versions = {
        label: setting("META_DATA_EXPORT", name) or setting("EXPORT_META_DATA", name)
        for name, label in _VERSIONS.items()
    }
    return Capture(
        _FORMAT,
        NSIGHT.name,
        host=setting("TARGET_INFO_SYSTEM_ENV", "Hostname"),
        versions={label: version for label, version in versions.items() if version},
        counts_earlier_host_memory=False,
        argument_keys=dict(kineto.ARGUMENT_KEYS),
    )


def _finish(
    session: "Session", process: "Process", shared: Capture, allocations: "Batch | None", start: int | None
) -> tuple[Trace, Links]:
    from stepscope.formats.nsight.cuda import memory_of
    from stepscope.formats.ranges import interpret

    draft = process.builder.draft()
    del process.builder  # its batches are as large as the draft
    events = draft.events
    correlation = draft.scratch.full(len(events), UNKNOWN, np.int64)
    rows = np.flatnonzero(events.kind >= int(Kind.RUNTIME))
    correlation[rows] = draft.arguments.integers(events, rows, "correlation")
    links = Links(correlation, step_numbers=interpret(draft))
    links.forward = kineto.forward_operators(draft, events.placed(events.of_kind(Kind.OP)))
    if allocations is not None:
        draft.memory = memory_of(draft, correlation, allocations)
    # A fault has no offset here, or `health` would quote the file. Rows of no process count against each.
    draft.faults = draft.faults.plus(Damage.UNPAIRED, np.full(process.unpaired, -1))
    draft.faults = draft.faults.plus(Damage.SKIPPED_ROW, np.full(session.skipped_rows, -1))
    capture = replace(
        shared,
        process=f"pid{process.pid}",
        rank=process.rank,
        rank_source=process.rank_source,
        world_size=process.world_size,
        has_shapes=bool((draft.arguments.member_key == draft.names.find("Input Dims")).any()),
        missing_device_time=_why_device_time_is_missing(draft, process),
        launch_evidence="id" if (events.kind == int(Kind.RUNTIME)).any() else None,
        caveats=list(process.caveats.values()),
    )
    devices = sorted({track.device for track in draft.tracks if track.device is not None})
    return draft.finish(capture, [session.device(process, number) for number in devices], start), links


def _why_device_time_is_missing(draft: Draft, process: "Process") -> str | None:
    events = draft.events
    if len(events.timed(events.of_kind(Kind.KERNEL))):
        return None
    if process.has_launches:
        return say("kernels were launched, but none was recorded")
    return (
        say("no device event has a possible time") if len(events.work) > 0 == len(events.timed(events.work)) else None
    )
