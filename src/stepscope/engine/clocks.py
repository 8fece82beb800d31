"""When files were recorded, as far as that is known before they are read."""

from collections.abc import Sequence
from typing import TypeVar

from stepscope.engine.discovered_file import DiscoveredFile
from stepscope.model.units import counted, duration

_Item = TypeVar("_Item")


def recorded_times(files: Sequence[DiscoveredFile]) -> list[float]:
    """When each began by its content, in seconds on one scale; empty unless that is known for all."""
    probes = [file.probe for file in files if file.probe and file.probe.began_s is not None]
    if len(probes) < len(files):
        return []
    period = max((probe.clock_period_s or 0 for probe in probes), default=0)
    return [(probe.began_s or 0) % period if period else probe.began_s or 0 for probe in probes]


def start_times(files: Sequence[DiscoveredFile]) -> list[float]:
    """As `recorded_times`, or else the dates in their names."""
    named = [file.name.seconds for file in files if file.name.seconds]
    return recorded_times(files) or (named if len(named) == len(files) else [])


def clustered(items: Sequence[_Item], times: Sequence[float], gap: float) -> list[list[_Item]]:
    """Groups in order of time, parted by pauses longer than `gap`. Within a group, items keep their order."""
    groups: list[list[int]] = []
    for index in sorted(range(len(items)), key=times.__getitem__):
        if not groups or times[index] - times[groups[-1][-1]] > gap:
            groups.append([])
        groups[-1].append(index)
    return [[items[index] for index in sorted(group)] for group in groups]


def time_apart(seconds: float) -> str:
    if seconds >= 2 * 86400:
        return counted(round(seconds / 86400), "day")
    if seconds >= 2 * 3600:
        return counted(round(seconds / 3600), "hour")
    return counted(round(seconds / 60), "minute") if seconds >= 120 else duration(seconds * 1e9)
