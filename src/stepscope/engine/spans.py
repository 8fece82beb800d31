"""Decides which files of a run were recorded together."""

from collections import defaultdict
from itertools import pairwise, zip_longest
from statistics import median_high

from stepscope.engine.clocks import clustered, recorded_times, start_times, time_apart
from stepscope.engine.discovered_file import DiscoveredFile
from stepscope.model.message import listed, say

# Ranks export within moments of each other. Workers with no rank whose files are further apart were separate launches.
_NAMES_APART_S = 300
_ASSUMED_LENGTH_S = 60  # of a recording whose end is not known
# Ranks this far apart are not one job. Between machines, a wrong time zone must not part them.
_ONE_CLOCK_APART_S, _ANY_CLOCKS_APART_S = 600, 15 * 3600
_CLOCKS_AGREE_WITHIN_S = 2


def assign_spans(traces: list[DiscoveredFile]) -> None:
    """Sets `span` on each of one run's files. No span holds one worker, or one rank, twice."""
    traces = sorted(traces, key=lambda file: (file.name.seconds or 0, file.name.stamp.zfill(30), file.source.path))
    jobs = [_spans(job) for job in _jobs(traces)]
    spans = [(number, group, source) for groups, source in jobs for number, group in sorted(groups.items())]
    launches = [launch for _, group, _ in spans for launch in _launches(group)]
    if len(jobs) > 1 or len(launches) > len(spans):
        firsts = [launch[0] for launch in launches]
        named = [time for file in firsts if (time := _time(file)) is not None]
        is_named = len(named) == len(firsts)
        times = named if is_named else recorded_times(firsts) or [0] * len(firsts)
        order = sorted(range(len(launches)), key=times.__getitem__)
        spans = [(number, launches[at], "file name" if is_named else "header") for number, at in enumerate(order)]
    for number, group, source in spans:
        for file in group:
            file.set_span(number, source)


def _spans(traces: list[DiscoveredFile]) -> tuple[dict[int, list[DiscoveredFile]], str]:
    """One job's files by span, and where that came from."""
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
        groups = dict(enumerate(_by_time(traces, [_time(file) or 0 for file in traces])))
    elif is_uneven and (times := recorded_times(traces)):
        order = sorted(range(len(traces)), key=times.__getitem__)
        source, groups = "header", dict(enumerate(_by_time([traces[at] for at in order], sorted(times))))
    else:  # each worker's first files belong together, then their second, and so on
        groups = {number: [*filter(None, files)] for number, files in enumerate(zip_longest(*series.values()))}
    return groups, source


def _owner(file: DiscoveredFile) -> int | str:
    rank = file.rank[0]
    return file.name.worker if rank is None else rank


def _time(file: DiscoveredFile) -> float | None:
    stamp = file.name.stamp
    return file.name.seconds or (float(stamp) if stamp.isdecimal() else None)


def _by_time(traces: list[DiscoveredFile], times: list[float]) -> list[list[DiscoveredFile]]:
    """Splits files that are sorted by time into spans, at the longest pause between two files of one worker."""
    edges, last_seen = [0], dict[int | str, int]()
    for index, file in enumerate(traces):
        if (earlier := last_seen.get(_owner(file), -1)) >= edges[-1]:
            edges.append(max(range(earlier + 1, index + 1), key=lambda at: times[at] - times[at - 1]))
        last_seen[_owner(file)] = index
    return [traces[first:end] for first, end in pairwise([*edges, len(traces)])]


def _jobs(traces: list[DiscoveredFile]) -> list[list[DiscoveredFile]]:
    """Splits files that cannot be of one job, whichever of its recordings they are."""
    sizes = sorted({size for file in traces if (size := file.world_size)})
    devices = sorted({device for file in traces if (device := _device(file))})
    jobs = [traces]
    if len(sizes) > 1:
        jobs = [[file for file in traces if file.world_size == size] for size in (*sizes, None)]
        _explain(traces, say("their world sizes differ ({sizes})", sizes=listed(map(str, sizes))))
    elif len(devices) > 1 and all(file.rank[0] is None for file in traces):
        jobs = [[file for file in traces if _device(file) == device] for device in (*devices, None)]
        _explain(traces, say("they have no ranks, and their devices differ ({devices})", devices=listed(devices)))
    return [part for job in jobs if job for part in _days(job)]


def _days(job: list[DiscoveredFile]) -> list[list[DiscoveredFile]]:
    if not (times := start_times(job)):
        return [job]
    hosts = {file.probe.host if file.probe else None for file in job}
    is_one_clock = len(hosts) == 1 and None not in hosts
    return _parted(clustered(job, times, _ONE_CLOCK_APART_S if is_one_clock else _ANY_CLOCKS_APART_S))


def _launches(group: list[DiscoveredFile]) -> list[list[DiscoveredFile]]:
    """Splits a span whose files were not recorded at the same time."""
    if len(group) < 2:
        return [group]
    if any(file.rank[0] is not None and not file.is_session for file in group):
        return _parted(_without_leftovers(group))
    if not (times := recorded_times(group)):
        times = start_times(group)
        is_ranked = any(file.rank[0] is not None for file in group)
        return _parted(clustered(group, times, _NAMES_APART_S)) if times and not is_ranked else [group]
    return _parted(_overlapping(group, times))


def _without_leftovers(ranks: list[DiscoveredFile]) -> list[list[DiscoveredFile]]:
    """Ranks on one host share a clock, so there those that do not overlap are of different recordings."""
    if not (times := recorded_times(ranks)):
        return [ranks]
    began, usual = dict(zip(map(id, ranks), times, strict=True)), median_high(times)
    hosts, leftovers = defaultdict(list), list[DiscoveredFile]()
    for file in ranks:
        if file.probe and file.probe.host and file.rank[0] is not None:
            hosts[file.probe.host].append(file)
    for files in hosts.values():
        parts = _overlapping(files, [began[id(file)] for file in files], by_process=False)
        kept = min(parts, key=lambda part: abs(began[id(part[0])] - usual))
        leftovers += [file for part in parts if part is not kept for file in part]
    others = _overlapping(leftovers, [began[id(file)] for file in leftovers], by_process=False)
    left = set(map(id, leftovers))
    return [[file for file in ranks if id(file) not in left], *others]


def _overlapping(
    group: list[DiscoveredFile], times: list[float], *, by_process: bool = True
) -> list[list[DiscoveredFile]]:
    """Groups of files that were recording at once, in order of time."""
    launches, reach, processes = list[list[DiscoveredFile]](), 0.0, dict[tuple[str | None, int], float]()
    for began, at in sorted((time, at) for at, time in enumerate(times)):
        process = _process(group[at]) if by_process else None
        is_again = process is not None and processes.get(process, began) < began  # as before and after, in one script
        if not launches or is_again or began > reach + _CLOCKS_AGREE_WITHIN_S:
            launches.append([])
            processes, reach = {}, 0.0
        if process:
            processes[process] = began
        launches[-1].append(group[at])
        reach = max(reach, began + _length(group[at]))
    return launches


def _length(file: DiscoveredFile) -> float:
    """How long it recorded, at most. The date in a name is that of the export, which follows the end."""
    probe = file.probe
    if not probe or probe.began_s is None:
        return _ASSUMED_LENGTH_S
    if probe.ended_s is not None:
        return probe.ended_s - probe.began_s
    until_export = (file.name.seconds or 0) - probe.began_s
    if file.name.seconds and probe.clock_period_s:
        until_export %= probe.clock_period_s
    return until_export if 0 <= until_export <= _NAMES_APART_S else _ASSUMED_LENGTH_S


def _parted(groups: list[list[DiscoveredFile]]) -> list[list[DiscoveredFile]]:
    """Notes why groups were parted, unless they are simply the same workers' later recordings."""
    if len({frozenset(map(_owner, group)) for group in groups}) > 1:
        times = start_times([group[0] for group in groups])
        why = say("they were recorded up to {time} apart", time=time_apart(max(times) - min(times)))
        _explain([file for group in groups for file in group], why)
    return groups


def _explain(files: list[DiscoveredFile], why: str) -> None:
    for file in files:
        file.apart = file.apart or why


def _process(file: DiscoveredFile) -> tuple[str | None, int] | None:
    return (file.probe.host, file.probe.process) if file.probe and file.probe.process else None


def _device(file: DiscoveredFile) -> str | None:
    return file.probe.device if file.probe else None
