"""Decides which files of a run were recorded together."""

from collections import defaultdict
from itertools import pairwise, zip_longest

from stepscope.engine.discovered_file import DiscoveredFile

# Ranks export within moments of each other. Workers with no rank whose files are further apart were separate launches.
_SEPARATE_AFTER_S = 300
_CLOCKS_AGREE_WITHIN_S = 2


def assign_spans(traces: list[DiscoveredFile]) -> None:
    """Sets `span` on each of one run's files. No span holds one worker, or one rank, twice."""
    traces = sorted(traces, key=lambda file: (file.name.seconds or 0, file.name.stamp.zfill(30), file.source.path))
    series = defaultdict(list)
    for file in traces:
        series[_owner(file)].append(file)

    stated = {(_owner(file), file.probe.span if file.probe else None) for file in traces}
    is_uneven = len({len(each) for each in series.values()}) > 1
    # Workers that share a folder's stamp were recorded together, whichever of their own recordings that was.
    stamps = [file.name.stamp for file in traces if file.name.folders]
    has_folders = len(set(stamps)) < len(stamps)
    source = "file name"
    groups: dict[int, list[DiscoveredFile]] = {}
    if len(stated) == len(traces) and all(span is not None for _, span in stated):
        source = "header"
        for file in traces:
            groups.setdefault(file.probe.span if file.probe and file.probe.span else 0, []).append(file)
    elif (is_uneven or has_folders) and all(_time(file) is not None for file in traces):
        groups = dict(enumerate(_by_time(traces)))
    else:  # each worker's first files belong together, then their second, and so on
        groups = {number: [*filter(None, files)] for number, files in enumerate(zip_longest(*series.values()))}

    launches = [launch for _, group in sorted(groups.items()) for launch in _launches(group)]
    if len(launches) > len(groups):
        source, groups = "file name", dict(enumerate(sorted(launches, key=lambda each: _time(each[0]) or 0)))
    for number, group in groups.items():
        for file in group:
            for copy in (file, *file.twins):
                copy.span, copy.span_source = number, source


def _owner(file: DiscoveredFile) -> int | str:
    rank = file.rank[0]
    return file.name.worker if rank is None else rank


def _time(file: DiscoveredFile) -> float | None:
    stamp = file.name.stamp
    return file.name.seconds or (float(stamp) if stamp.isdecimal() else None)


def _by_time(traces: list[DiscoveredFile]) -> list[list[DiscoveredFile]]:
    """Splits files that are sorted by time into spans, at the longest pause between two files of one worker."""
    times = [_time(file) or 0 for file in traces]
    edges, last_seen = [0], dict[int | str, int]()
    for index, file in enumerate(traces):
        if (earlier := last_seen.get(_owner(file), -1)) >= edges[-1]:
            edges.append(max(range(earlier + 1, index + 1), key=lambda at: times[at] - times[at - 1]))
        last_seen[_owner(file)] = index
    return [traces[first:end] for first, end in pairwise([*edges, len(traces)])]


def _launches(group: list[DiscoveredFile]) -> list[list[DiscoveredFile]]:
    """Splits a span whose files were recorded too far apart to be of one job."""
    periods = [(file.probe.began_s, file.probe.ended_s) if file.probe else (None, None) for file in group]
    known = sorted((began, ended, at) for at, (began, ended) in enumerate(periods) if began and ended)
    if len(known) == len(group):  # the workers of one job record at the same time
        launches, reach = list[list[DiscoveredFile]](), 0.0
        for began, ended, at in known:
            if not launches or began > reach + _CLOCKS_AGREE_WITHIN_S:
                launches.append([])
            launches[-1].append(group[at])
            reach = max(reach, ended)
        return launches
    if any(file.rank[0] is not None or file.name.seconds is None for file in group):
        return [group]
    group = sorted(group, key=lambda file: file.name.seconds or 0)
    times = [file.name.seconds or 0 for file in group]
    edges = [0, *(at for at in range(1, len(group)) if times[at] - times[at - 1] > _SEPARATE_AFTER_S), len(group)]
    return [group[first:end] for first, end in pairwise(edges)]
