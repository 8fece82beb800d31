"""Finds the traces under some roots, and places each in its run, from first bytes and names alone."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from os.path import basename

from isal.isal_zlib import crc32

from stepscope.engine import file_names
from stepscope.engine.bystanders import place_in_run, set_captures_aside
from stepscope.engine.discovered_file import DiscoveredFile, Status
from stepscope.engine.folders import join_folders
from stepscope.engine.spans import assign_spans
from stepscope.engine.threads import in_parallel
from stepscope.model.errors import ArchiveError, FileError, LinkError, NotATraceError, UsageError
from stepscope.model.format import Probe, bare_name
from stepscope.model.grouping import grouped_by
from stepscope.model.inputs import TIMELINE, WATCH_LOG
from stepscope.model.message import say
from stepscope.sources.cache import Cache
from stepscope.sources.content import Content
from stepscope.sources.listing import confine, is_url, list_files
from stepscope.sources.source import Listing, Source

Path = str | os.PathLike[str]
Roots = Path | Iterable[Path] | Mapping[str, Path]

_PROBING_THREADS = 8
_TWINS_WITHIN_S = 60


@dataclass
class Discovery:
    files: list[DiscoveredFile]
    errors: list[FileError]  # of directories, and of files that could not even be listed

    def with_status(self, *statuses: Status) -> list[DiscoveredFile]:
        return [file for file in self.files if file.status in statuses]


def named_roots(*paths: Roots) -> list[tuple[str | None, str]]:
    roots: list[tuple[str | None, str]] = []
    for each in paths:
        if isinstance(each, Mapping):
            roots += ((str(name), os.fspath(path)) for name, path in each.items())
        else:
            roots += ((None, os.fspath(path)) for path in ([each] if isinstance(each, str | os.PathLike) else each))
    if not roots:
        raise UsageError(say("name at least one file or directory"))
    return roots


def discover(
    roots: list[tuple[str | None, str]],
    cache: Cache | None,
    earlier: Iterable[DiscoveredFile] = (),
    *,
    may_be_absent: bool = False,
    confined: bool = False,
) -> Discovery:
    """Lists and probes the files under `roots`. Those unchanged since an `earlier` discovery are not opened again.

    With `confined`, links are followed only as far as they stay under the roots.
    """
    listings, errors, opens_archives, earlier = [], list[FileError](), [], list(earlier)
    for name, path in roots:
        try:
            listings.append((name, listing := list_files(path, cache)))
            opens_archives.append(listing.is_one_file or (file_names.is_archive_name(path) and listing.base != path))
        except FileError as error:
            if not may_be_absent:
                raise
            errors.append(error)
    refused = confine([listing for _, listing in listings]) if confined else set()
    found = _examined(listings, cache, earlier, refused)
    # Only a probe tells a folder of logs from a format that is an archive, such as .hltv.
    if archives := {file.source.identity for file in found if file.is_archive and not file.source.container}:
        listings = [
            (name, _with_archives_open(listing, archives, cache) if opens else listing)
            for (name, listing), opens in zip(listings, opens_archives, strict=True)
        ]
        found = _examined(listings, cache, [*earlier, *found], refused)
    errors += (
        error
        for _, listing in listings
        for error in listing.errors
        if not isinstance(error, LinkError) or file_names.may_lead_to_traces(basename(error.path))
    )
    _skip_converted_files(found)
    for run in grouped_by(found, lambda file: file.run):
        _pair_twins([file for file in run if file.status == "trace"])
    set_captures_aside([file for file in found if file.status == "trace"])
    join_folders([file for file in found if not file.aside])
    runs = grouped_by(found, lambda file: file.run)
    for run in runs:
        place_in_run([file for file in run if file.status == "trace" and file.input is TIMELINE])
        _place_other_inputs([file for file in run if file.status == "trace" and file.input is not TIMELINE])
        _mark_earlier_attempts([file for file in run if file.status == "trace" and file.input is WATCH_LOG])
    return Discovery([file for run in runs for file in sorted(run, key=_sort_key)], errors)


def _mark_earlier_attempts(logs: list[DiscoveredFile]) -> None:
    latest = {file.rank[0]: file.span for file in sorted(logs, key=lambda file: file.span)}
    for file in logs:
        file.has_later_attempt = file.span < latest[file.rank[0]]


def _with_archives_open(listing: Listing, archives: set[str], cache: Cache | None) -> Listing:
    """The listing with the members of those archives in their place."""
    from stepscope.sources.archived import list_archive

    opened = replace(listing, sources=[], errors=[*listing.errors])
    for source in listing.sources:
        if source.identity not in archives:
            opened.sources.append(source)
            continue
        try:
            inner = list_archive(source, cache)
        except FileError as error:
            inner = Listing(listing.base, [], errors=[error])
        if listing.is_one_file:
            return inner
        opened.sources += inner.sources
        opened.errors += inner.errors
    return opened


def _examined(
    listings: list[tuple[str | None, Listing]],
    cache: Cache | None,
    earlier: Iterable[DiscoveredFile],
    refused: set[str],
) -> list[DiscoveredFile]:
    files: dict[str, tuple[DiscoveredFile, bool]] = {}
    for label, (given_name, listing) in zip(_labels(listings), listings, strict=True):
        for source in listing.sources:
            file_name = file_names.parse(_whole_path(source))
            file = DiscoveredFile(source, _run_name(label, listing, source, file_name.folders), file_name)
            file.folder, file.given_name = _whole_path(source).rsplit("/", file_name.folders + 1)[0], given_name
            files.setdefault(source.identity, (file, listing.is_one_file))

    known = {(each.source.identity, each.source.stamp): each for each in earlier if each.status != "error"}

    def examine(file: DiscoveredFile, is_named: bool) -> None:
        needed = file_names.sidecars(file.source) if refused else []
        if link := next((each.path for each in needed if each.path in refused), None):
            file.status, file.reason = (
                "error",
                say("it needs {file}, a link that leaves the given paths", file=basename(link)),
            )
        elif same := known.get((file.source.identity, file.source.stamp)):
            file.probe, file.is_archive = same.probe, same.is_archive
            file.status, file.reason = ("trace", None) if same.status == "twin" else (same.status, same.reason)
        else:
            _examine(file, is_named, cache)

    list(in_parallel(lambda pair: examine(*pair), [*files.values()], _PROBING_THREADS))
    return [file for file, _ in files.values()]


def _place_other_inputs(files: list[DiscoveredFile]) -> None:
    """Each format counts its own spans, so that one rank's log, dump and trace can be of one recording."""
    formats = defaultdict(list)
    for file in files:
        formats[file.probe and file.probe.format].append(file)
    for same in formats.values():
        assign_spans(same)


def _sort_key(file: DiscoveredFile) -> tuple[int, bool, bool, int, str, str]:
    rank = file.rank[0]
    natural = re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name.worker)
    return file.span, file.input is not TIMELINE, rank is None, rank or 0, natural, file.source.path


def _whole_path(source: Source) -> str:
    return source.path if source.is_remote else os.path.abspath(source.path)


def _labels(listings: list[tuple[str | None, Listing]]) -> list[tuple[str, bool]]:
    """Each root's name, and whether its runs start with it. Roots that end alike keep more of their path."""
    parts = [(each.base if is_url(each.base) else os.path.abspath(each.base)).split("/") for _, each in listings]
    distinct = {tuple(each) for each in parts}
    given = Counter(name for name, _ in listings)
    labels = []
    for (name, _), own in zip(listings, parts, strict=True):
        size = 1
        while size < len(own) and (
            sum(other[-size:] == tuple(own[-size:]) for other in distinct) > 1 or "/".join(own[-size:]) in given
        ):
            size += 1
        labels.append((name or "/".join(own[-size:]) or "/", bool(name) or len(distinct) > 1))
    return labels


def _run_name(label: tuple[str, bool], listing: Listing, source: Source, producers_folders: int) -> str:
    folder = source.path.rpartition("/")[0]
    if source.is_remote:
        inner = folder[len(listing.base) :].strip("/")
    else:
        inner = os.path.relpath(folder or ".", listing.base or ".")
    inner = "/".join(inner.split("/")[: -producers_folders or None])
    if listing.is_one_file or inner in ("", "."):
        return label[0]
    return f"{label[0]}/{inner}" if label[1] else inner


def _examine(file: DiscoveredFile, is_named: bool, cache: Cache | None) -> None:
    """Sets the file's status, probe and reason. `is_named` says that the user gave this very file."""
    name = basename(file.source.path)
    if not is_named and (file_names.is_never_trace(name) or file_names.is_companion(_whole_path(file.source))):
        return
    expected = is_named or file_names.promises_trace(name)
    try:
        file.probe, file.status = _probe(file.source, cache, is_expected=expected), "trace"
    except FileError as error:
        file.reason, file.is_archive = error.cause, isinstance(error, ArchiveError)
        unsupported = file_names.unsupported_format(name)
        if isinstance(error, NotATraceError) and unsupported:
            file.reason = say("stepscope does not read its format: {unsupported}", unsupported=unsupported)
        plausible = file_names.might_be_mistaken_for_trace(name)
        if expected or (plausible and not isinstance(error, NotATraceError) and file.source.size):
            file.status = "error"
        elif plausible or unsupported or file_names.is_archive_name(name):
            file.status = "skipped"


def _skip_converted_files(files: list[DiscoveredFile]) -> None:
    exports = {bare_name(file.source.path): file for file in files if file.status == "trace"}
    for file in files:
        if file.status != "trace" and (export := exports.get(file_names.converted_path(file.source.path) or "")):
            file.status, file.reason = (
                "skipped",
                say("its export, {file}, is read instead", file=basename(export.source.path)),
            )


def _probe(source: Source, cache: Cache | None, *, is_expected: bool) -> Probe:
    cache = cache if source.is_remote and source.is_lasting else None
    stamp = source.stamp + file_names.sidecar_stamps(source) if cache else ""
    if cache and (remembered := cache.get_probe(source.identity, stamp)):
        return Probe(**remembered)

    from stepscope.engine import reading

    content = Content(source)
    try:
        probe = reading.probe(content, is_expected=is_expected)
    except MemoryError:
        raise FileError(source.path, say("there is not enough memory to read it")) from None
    if probe.twin_key is None:
        # The same text, compressed or not, or still under its temporary name.
        name = basename(source.path)
        probe = replace(probe, twin_key=f"{bare_name(name)} {crc32(content.head)}", fidelity=-len(name))
    if cache:
        cache.put_probe(source.identity, stamp, asdict(probe))
    return probe


def _pair_twins(traces: list[DiscoveredFile]) -> None:
    """Where files hold the same recording, marks all but the most faithful as its twins."""
    by_key: dict[str | None, DiscoveredFile] = {}
    by_span: dict[tuple[str, int | None], list[tuple[DiscoveredFile, int]]] = defaultdict(list)
    probed = ((file, file.probe) for file in traces if file.probe)
    for file, probe in sorted(probed, key=lambda pair: -pair[1].fidelity):
        # Two handlers called one after the other put different times in the names of one recording.
        close = (
            other
            for other, fidelity in by_span[file.name.worker, probe.span]
            if probe.span is not None and fidelity > probe.fidelity and not other.twins and file.name.seconds
            if abs(file.name.seconds - (other.name.seconds or 0)) < _TWINS_WITHIN_S
        )
        if first := by_key.get(probe.twin_key) or next(close, None):
            first.twins.append(file)
            file.status, file.reason = "twin", say("the same recording as {file}", file=basename(first.source.path))
        else:
            by_key[probe.twin_key] = file
            by_span[file.name.worker, probe.span].append((file, probe.fidelity))
