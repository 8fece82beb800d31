"""Joins the folders that hold different ranks of one job, as when each rank or node writes to its own."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import takewhile

from stepscope.engine.clocks import clustered, start_times
from stepscope.engine.discovered_file import DiscoveredFile
from stepscope.engine.local_ranks import place_hosts
from stepscope.engine.selection import WITHIN_FOLDER
from stepscope.model.grouping import grouped_by
from stepscope.model.message import listed, say

_TOGETHER_S = 60
_NUMBERED = re.compile(
    r"(?<![a-z])(?:(?:global|local|node)[_-]?)?(?:rank|node|worker|host|gpu|proc(?:ess)?|replica)[_=-]?\d+|^\d{1,5}$",
    re.IGNORECASE,
)


@dataclass
class _Folder:
    """One run's traces, or those of several that have been joined."""

    path: tuple[str, ...]  # without the parts that number a rank or a node
    given_name: str | None
    files: list[DiscoveredFile]

    @property
    def ranked(self) -> list[DiscoveredFile]:
        return [file for file in self.files if file.rank[0] is not None]

    @property
    def world_sizes(self) -> frozenset[int]:
        return frozenset(size for file in self.ranked if (size := file.world_size))


def join_folders(files: list[DiscoveredFile]) -> None:
    """Gives the files of such folders one run. Folders that share a rank, or have none, stay apart."""
    runs = grouped_by((file for file in files if file.status == "trace"), lambda file: file.run)
    if len(runs) < 2:
        return
    folders = [_Folder(_unnumbered(run[0].folder), run[0].given_name, run) for run in runs]
    named_alike = grouped_by(folders, lambda folder: (folder.given_name, folder.path))
    for group in named_alike:
        _take_ranks_from_folders(group)
    folders = [folder for folder in folders if folder.ranked]
    for depth in (1, 2):
        folders = _joined_as_hosts(folders, depth)
    named_alike = grouped_by(folders, lambda folder: (folder.given_name, folder.path, folder.world_sizes))
    folders = [folder for group in named_alike for folder in _joined(group)]

    # Any other name, such as a machine's, says nothing, so the world size and the clocks must.
    for depth in range(1, max((len(folder.path) for folder in folders), default=0)):
        siblings = defaultdict(list)
        for folder in folders:
            rest = folder.path[:-depth], folder.path[len(folder.path) - depth + 1 :]
            siblings[folder.given_name, rest, folder.world_sizes].append(folder)
        folders = [each for group in siblings.values() for each in _joined_by_clock(group)]

    by_run = defaultdict(list)
    for file in files:
        by_run[file.run].append(file)
    for folder in folders:
        if len(names := [*dict.fromkeys(file.run for file in folder.files)]) > 1:
            _rename([file for name in names for file in by_run[name]], names)


def _unnumbered(path: str) -> tuple[str, ...]:
    parts = (_NUMBERED.sub("", part).strip("_-.") if _NUMBERED.search(part) else part for part in path.split("/"))
    return tuple(filter(None, parts))


def _take_ranks_from_folders(group: list[_Folder]) -> None:
    """Only for rank_0, rank_1 and so on with no gap: rank_8 and rank_16 may be experiments with LoRA."""
    if len(group) < 2 or any(folder.ranked for folder in group):
        return
    found = [re.findall(r"(?<![a-z])(?<!local[_-])rank[_=-]?(\d{1,9})", each.files[0].folder.lower()) for each in group]
    ranks = [int(each[-1]) if each else -1 for each in found]
    times = start_times([folder.files[0] for folder in group])
    if sorted(ranks) == list(range(len(group))) and (not times or max(times) - min(times) <= _TOGETHER_S):
        for folder, rank in zip(group, ranks, strict=True):
            for file in folder.files:
                file.folder_rank = rank


def _joined(group: list[_Folder]) -> list[_Folder]:
    """One folder if no two hold the same rank; otherwise all as they were."""
    ranks = [rank for folder in group for rank in {file.rank[0] for file in folder.ranked}]
    if len(ranks) > len(set(ranks)):
        return group
    return [replace(group[0], files=[file for folder in group for file in folder.files])]


def _joined_as_hosts(folders: list[_Folder], depth: int) -> list[_Folder]:
    """Joins folders of dumps whose paths differ only `depth` parts from the end, if each holds one host's."""

    def parts(folder: _Folder) -> list[str]:
        return ["", *folder.files[0].folder.split("/")]

    def family(folder: _Folder) -> Hashable:
        if not all(
            file.probe and file.probe.rank_may_be_local and file.rank[0] is not None and not file.rank_in_job
            for file in folder.files
        ):
            return id(folder)
        own = parts(folder)
        return folder.given_name, *own[:-depth], *own[len(own) - depth + 1 :]

    joined = []
    for group in grouped_by(folders, family):
        is_one_job = len(group) > 1 and place_hosts(
            [each.files for each in group], [parts(each)[-depth] for each in group]
        )
        joined += _joined(group) if is_one_job else group
    return joined


def _joined_by_clock(group: list[_Folder]) -> list[_Folder]:
    if len(group) < 2 or not group[0].world_sizes:
        return group
    ranked = [(folder, file) for folder in group for file in folder.ranked]
    times = start_times([file for _, file in ranked])
    if not times:
        return group
    first: dict[int, float] = {}
    for (folder, _), time in zip(ranked, times, strict=True):
        first[id(folder)] = min(first.get(id(folder), time), time)
    together = clustered(group, [first[id(folder)] for folder in group], _TOGETHER_S)
    return [folder for cluster in together for folder in _joined(cluster)]


def _rename(files: list[DiscoveredFile], runs: list[str]) -> None:
    parts = [_unnumbered(run) for run in runs]
    shared = [same[0] for same in zip(*parts, strict=False) if len(set(same)) == 1]
    above = takewhile(lambda same: len(set(same)) == 1, zip(*(file.folder.split("/") for file in files), strict=False))
    name = "/".join(shared) or ["", *(same[0] for same in above)][-1] or "/"
    note = say(
        "The folders {folders} hold different ranks of one job, so they are one run, {run}.",
        folders=listed(runs),
        run=name,
    )
    homes = Counter(worker for worker, _ in {(file.name.worker, file.run) for file in files})
    for file in files:
        if homes[file.name.worker] > 1:
            own = file.run.removeprefix(f"{name}/")
            file.name = replace(file.name, worker=f"{own}{WITHIN_FOLDER}{file.name.worker}")
        file.own_run, file.run, file.joined = file.run, name, note
