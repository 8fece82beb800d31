"""Writing traces out for other tools: which form, to where, and what was written."""

import os
from collections.abc import Iterable

from stepscope.api.result import Result
from stepscope.engine.discovery import discover
from stepscope.engine.trace_set import TraceSet
from stepscope.export.trace_part import TracePart
from stepscope.model.answer import Answer, Schema
from stepscope.model.errors import FileError, UsageError, file_errors
from stepscope.model.inputs import TIMELINE
from stepscope.model.kinds import Kind
from stepscope.model.message import say
from stepscope.sources.atomic import new_folder, replacing_output, replacing_together
from stepscope.sources.compression import writer_for

FILES = Schema.of(
    "files",
    "What was written.",
    path=("text", "The file."),
    form=("text", "`chrome`, `folded` or `parquet`; for a report, `html` or `xlsx`."),
    rows=("count", "Its slices, its stacks, or its table's rows."),
    size_bytes=("bytes", "Its size on disk."),
)

_ENDINGS = {"chrome": (".json",), "folded": (".folded", ".txt"), "parquet": (".parquet", "/", os.sep)}


def form_of(output: str, form: str | None, time: str | None) -> str:
    """The form to write, from the arguments alone, so that a mistake is found before any trace is read."""
    name = output.lower()
    if output in ("", "-") or "://" in output or "\0" in output:
        raise UsageError(say("export writes to a local file or directory, which {output!r} is not", output=output))
    if name.endswith((".zst", ".zstd", ".bz2", ".xz", ".zip", ".tar", ".tgz")):
        raise UsageError(say("{output}: export writes plain files, or gzip to a name that ends in .gz", output=output))
    if form is None:
        endings = (each for each, endings in _ENDINGS.items() if name.removesuffix(".gz").endswith(endings))
        form = next(endings, "parquet" if os.path.isdir(output) else None)
    if form is None:
        raise UsageError(
            say(
                "{output}: end the name in .json, .json.gz, .folded, .txt, .parquet or /, or choose with --as "
                "chrome, folded or parquet",
                output=output,
            )
        )
    if form not in _ENDINGS:
        raise UsageError(say("there is no form {form!r}; choose chrome, folded or parquet", form=form))
    if form == "parquet" and name.endswith(".gz"):
        raise UsageError(
            say("{output}: Parquet is a directory of files that are compressed already; leave out .gz", output=output)
        )
    if time not in (None, "host", "device"):
        raise UsageError(say("time is host or device, not {time!r}", time=time))
    if time and form != "folded":
        raise UsageError(say("--time is for folded stacks; cut the other forms with --kind"))
    return form


def kinds_of(kind: str | Iterable[str] | None) -> tuple[Kind, ...]:
    known = {each.label: each for each in Kind}
    labels = [label.strip() for each in ([kind] if isinstance(kind, str) else kind or ()) for label in each.split(",")]
    if unknown := [label for label in labels if label not in known]:
        raise UsageError(
            say(
                "there is no kind {unknown!r}; choose from {choices}",
                unknown=unknown[0],
                choices=", ".join(map(str, known)),
            )
        )
    return tuple(known[label] for label in labels)


def export(
    traces: TraceSet, output: str, form: str | None, kind: str | Iterable[str] | None, time: str | None
) -> Result:
    form, kinds = form_of(output, form, time), kinds_of(kind)
    traces = traces.needing("export", TIMELINE)
    parts = [TracePart(subject, kinds) for subject in traces.subjects()]
    recordings = {(part.subject.identity.run, part.subject.identity.span) for part in parts}
    # Parquet's rows say which trace they are from, so nothing is merged there.
    if len(recordings) > 1 and form != "parquet":
        raise UsageError(
            say(
                "there are {count} recordings here, which are never merged; choose one with --run and --span, as "
                "`stepscope ls` lists them",
                count=len(recordings),
            )
        )
    notes: list[str] = []
    with file_errors(output, writing=True), traces.within_memory():
        if form == "parquet":
            written = _write_tables(traces, parts, output)
        else:
            rows, notes = _write_text(traces, parts, output, form, time or "host")
            written = {output: rows}
        files = [
            {"path": path, "form": form, "rows": rows, "size_bytes": os.path.getsize(path)}
            for path, rows in written.items()
        ]
    if not any(part.events.any() for part in parts):
        notes.append(say("No event is of the chosen kinds and steps."))
    return Result(traces.with_file_notes(Answer([FILES.table(files)], notes)), "export")


def _check_targets(traces: TraceSet, paths: list[str]) -> None:
    existing = [path for path in paths if os.path.exists(path)]
    if not existing:
        return
    # Traces that the selection left out, or that could not be read, are inputs too.
    found = discover(traces.roots, traces.cache, may_be_absent=True).with_status("trace", "twin", "error", "skipped")
    inputs = {each.source.container or each.source.identity for each in found} | {
        os.path.realpath(path) for _, path in traces.roots
    }
    for path in existing:
        if not os.path.isfile(path):
            raise FileError(path, say("it exists, and is not a regular file"))
        if any(os.path.exists(each) and os.path.samefile(each, path) for each in inputs):
            raise UsageError(
                say("{path}: the output is an input, which stepscope never changes; name another file", path=path)
            )


def _write_text(traces: TraceSet, parts: list[TracePart], output: str, form: str, time: str) -> tuple[int, list[str]]:
    from stepscope.export import chrome, folded

    _check_targets(traces, [output])
    if output.endswith(("/", os.sep)):
        raise UsageError(say("{output}: only Parquet is written to a directory; name a file", output=output))
    with replacing_output(output) as file, writer_for(output, file) as write:
        return chrome.write(parts, write) if form == "chrome" else folded.write(parts, write, time)


def _write_tables(traces: TraceSet, parts: list[TracePart], folder: str) -> dict[str, int]:
    from stepscope.export import parquet
    from stepscope.sql.tables import TABLES

    is_new = not os.path.exists(folder)
    if not is_new and not os.path.isdir(folder):
        raise FileError(folder, say("it is a file, and Parquet needs a directory, for one file per table"))
    paths = {os.path.join(folder, f"{table.name}.parquet"): table for table in TABLES}
    _check_targets(traces, list(paths))
    # No file takes its name until all are written, so a failure never mixes the tables of two exports.
    names, targets = [*map(os.path.basename, paths)], [*map(os.path.realpath, paths)]
    with new_folder(os.path.realpath(folder), names) if is_new else replacing_together(targets) as files:
        return {path: parquet.write(parts, paths[path], file) for path, file in zip(paths, files, strict=True)}
