"""Decides which files of a run were recorded together."""

from collections import defaultdict
from itertools import pairwise

from stepscope.engine.discovered_file import DiscoveredFile

# Ranks export within moments of each other. Workers with no rank whose files are further apart were separate launches.
_SEPARATE_AFTER_S = 300
_CLOCKS_AGREE_WITHIN_S = 2


def assign_spans(traces: list[DiscoveredFile]) -> None:
    """No span holds one worker, or one rank, twice."""
    traces = sorted(traces, key=lambda found: (found.name.seconds or 0, found.name.stamp.zfill(30), found.source.path))
    series = defaultdict(list)
    for found in traces:
        series[_owner(found)].append(found)

    stated = {(_owner(found), found.probe.span if found.probe else None) for found in traces}
    is_uneven = len({len(each) for each in series.values()}) > 1
    # Workers that share a folder's stamp were recorded together, whichever of their own recordings that was.
    stamps = [found.name.stamp for found in traces if found.name.folders]
    has_folders = len(set(stamps)) < len(stamps)
    groups = defaultdict(list)
    if len(stated) == len(traces) and all(span is not None for _, span in stated):
        source = "header"
        for found in traces:
            groups[found.probe.span if found.probe and found.probe.span else 0].append(found)
    elif (is_uneven or has_folders) and all(_time(found) is not None for found in traces):
        source, groups = "file name", defaultdict(list, enumerate(_by_time(traces)))
    else:
        source = "file name"
        for each in series.values():
            for number, found in enumerate(each):
                groups[number].append(found)

    launches = [launch for _, group in sorted(groups.items()) for launch in _launches(group)]
    if len(launches) > len(groups):
        source, groups = (
            "file name",
            defaultdict(list, enumerate(sorted(launches, key=lambda each: _time(each[0]) or 0))),
        )
    for number, group in groups.items():
        for found in group:
            for copy in (found, *found.twins):
                copy.span, copy.span_source = number, source


def _owner(found: DiscoveredFile) -> int | str:
    rank = found.rank[0]
    return found.name.worker if rank is None else rank


def _time(found: DiscoveredFile) -> float | None:
    stamp = found.name.stamp
    return found.name.seconds or (float(stamp) if stamp.isdecimal() else None)


def _by_time(traces: list[DiscoveredFile]) -> list[list[DiscoveredFile]]:
    """Between two files of one worker a span must end, and it ends at the longest pause."""
    times = [_time(found) or 0 for found in traces]
    edges, last_seen = [0], dict[int | str, int]()
    for index, found in enumerate(traces):
        if (earlier := last_seen.get(_owner(found), -1)) >= edges[-1]:
            edges.append(max(range(earlier + 1, index + 1), key=lambda at: times[at] - times[at - 1]))
        last_seen[_owner(found)] = index
    return [traces[first:end] for first, end in pairwise([*edges, len(traces)])]


def _launches(group: list[DiscoveredFile]) -> list[list[DiscoveredFile]]:
    periods = [(found.probe.began_s, found.probe.ended_s) if found.probe else (None, None) for found in group]
    known = sorted((began, ended, at) for at, (began, ended) in enumerate(periods) if began and ended)
    if len(known) == len(group):  # the workers of one job record at the same time
        launches, reach = list[list[DiscoveredFile]](), 0.0
        for began, ended, at in known:
            if not launches or began > reach + _CLOCKS_AGREE_WITHIN_S:
                launches.append([])
            launches[-1].append(group[at])
            reach = max(reach, ended)
        return launches
    if any(found.rank[0] is not None or found.name.seconds is None for found in group):
        return [group]
    group = sorted(group, key=lambda found: found.name.seconds or 0)
    times = [found.name.seconds or 0 for found in group]
    edges = [0, *(at for at in range(1, len(group)) if times[at] - times[at - 1] > _SEPARATE_AFTER_S), len(group)]
    return [group[first:end] for first, end in pairwise(edges)]
