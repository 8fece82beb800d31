"""What torch_npu records in the small files beside a trace. Anything there may be missing or of another type."""

import re
from dataclasses import dataclass, field
from typing import Any

from stepscope.formats.ascend import sidecars_of
from stepscope.model.arguments import as_integer
from stepscope.sources.sidecars import read_object
from stepscope.sources.source import Source


@dataclass
class Sidecars:
    rank: int | None = None
    world_size: int | None = None
    level: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    groups: dict[str, list[int]] = field(default_factory=dict)  # the ranks of each communicator, by its name
    unreadable: list[str] = field(default_factory=list)


def read(source: Source) -> Sidecars:
    found = Sidecars()
    files = {each.path.rpartition("/")[2]: read_object(each) for each in sidecars_of(source)}
    found.unreadable = [name for name, content in files.items() if content is None]
    metadata = files.pop("profiler_metadata.json", None)
    # Where the files of several ranks were put together, nothing says which is this trace's.
    name, info = files.popitem() if len(files) == 1 else ("", None)

    in_name = re.search(r"_(\d{1,9})\.", name)
    ranks = (_at(info, "rank_id"), in_name and in_name[1], _at(metadata, "distributed_args", "rank"))
    found.rank = next((rank for rank in map(_count, ranks) if rank is not None), None)
    found.world_size = _count(_at(metadata, "distributed_args", "world_size")) or None
    groups = _at(metadata, "parallel_group_info")
    for label, group in groups.items() if isinstance(groups, dict) else ():
        members = _at(group, "global_ranks")
        if isinstance(members, list) and members and all(type(rank) is int and 0 <= rank < 10**9 for rank in members):
            found.groups[label] = members
            if _at(group, "group_name") == "default_group":
                found.world_size = found.world_size or len(members)
    for what in ("torch_npu", "cann"):
        if isinstance(version := _at(info, f"{what}_version"), str):
            found.versions[what] = version[:100]
    if isinstance(level := _at(info, "config", "experimental_config", "_profiler_level"), str):
        found.level = level[:100]
    return found


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _count(value: Any) -> int | None:
    number = as_integer(value)
    return number if number is not None and 0 <= number < 10**9 else None
