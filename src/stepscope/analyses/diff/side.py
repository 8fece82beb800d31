"""One side of a comparison. Its recordings have equal weight, and so do the workers within one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from stepscope.analyses.diff.profile import Profile, StepView, mean_parts
from stepscope.analyses.diff.tally import Tally, Vocabulary, mean_of
from stepscope.model.arrays import Ids
from stepscope.model.texts import Texts


class DiffSide:
    def __init__(self, profiles: Sequence[Profile]) -> None:
        groups = defaultdict(list)
        for profile in profiles:
            groups[profile.identity.run, profile.identity.span].append(profile)
        self.recordings = [job for group in groups.values() for job in _jobs(_without_helpers(group))]
        self.profiles = [profile for group in self.recordings for profile in group]
        self._weights = [1 / len(self.recordings) / len(group) for group in self.recordings for _ in group]

    @property
    def name(self) -> str:
        names = list(dict.fromkeys(profile.identity.run for profile in self.profiles))
        if len({profile.identity.path for profile in self.profiles}) == 1:
            return f"{names[0]}/{self.profiles[0].identity.path.rpartition('/')[2]}"
        return ", ".join(names[:3]) + ", ..." * (len(names) > 3)

    @cached_property
    def step_times(self) -> list[list[float]]:
        """Per recording, each step's mean over the workers, which are synchronised and so not independent samples."""
        series = []
        for group in self.recordings:
            lengths = defaultdict(list)
            for profile in group:
                for number, length in profile.steps.items():
                    lengths[number].append(length)
            series.append([fmean(lengths[number]) for number in sorted(lengths)])
        return series

    @property
    def shared_steps(self) -> list[dict[int, float]]:
        """Per recording, the mean times of the steps that all its workers have, by number."""
        series = []
        for group in self.recordings:
            numbers = set.intersection(*(set(profile.steps) for profile in group))
            series.append({number: fmean(profile.steps[number] for profile in group) for number in numbers})
        return series

    @cached_property
    def mean_ns(self) -> float:
        means = (fmean(profile.steps.values()) for profile in self.profiles)
        return sum(mean * weight for mean, weight in zip(means, self._weights, strict=True))

    def unprofiled(self, kept: list[list[int]] | None = None) -> "DiffSide | None":
        """The side with the times of its unprofiled steps, or of those `kept` of each run. None if a trace has none."""
        if not all(profile.unprofiled for profile in self.profiles):
            return None
        return DiffSide(
            [
                replace(each, steps={n: each.unprofiled[n] for n in (kept[index] if kept else each.unprofiled)})
                for index, group in enumerate(self.recordings)
                for each in group
            ]
        )

    @property
    def queued_share(self) -> float:
        return sum(each.queued_share * weight for each, weight in zip(self.profiles, self._weights, strict=True))

    @property
    def stall_ns(self) -> float:
        """What stalls add to the mean step."""
        weighed = zip(self.profiles, self._weights, strict=True)
        return sum(profile.stall.cost_ns * weight for profile, weight in weighed if profile.stall)

    @property
    def has_devices(self) -> bool:
        return all(profile.device for profile in self.profiles)

    @property
    def has_steps(self) -> bool:
        return all(profile.method != "window" for profile in self.profiles)

    def view(self, text_ids: Sequence[Ids], *, on_device: bool) -> StepView:
        """`text_ids` are the side's own from `shared_texts`."""
        views = [
            ((on_device and profile.device) or profile.host).renamed(ids)
            for profile, ids in zip(self.profiles, text_ids, strict=True)
        ]
        means = (mean_of(each, self._weights) for each in zip(*(view.tallies for view in views), strict=True))
        return StepView(mean_parts([view.parts for view in views], self._weights), *means)

    def kernels(self, text_ids: Sequence[Ids]) -> Tally:
        kernels = [profile.kernels.renamed(ids) for profile, ids in zip(self.profiles, text_ids, strict=True)]
        return mean_of(kernels, self._weights)

    def fact(self, name: str) -> list[Any]:
        """The distinct values of one fact among its traces."""
        return sorted({each for profile in self.profiles for each in profile.facts[name]}, key=str)

    def peak(self, column: str, *, on_host: bool) -> int | None:
        rows = (row for profile in self.profiles for row in profile.peaks if (row["device_id"] is None) == on_host)
        return max((row[column] for row in rows if row[column] is not None), default=None)

    def records(self, option: str) -> bool:
        """Whether every trace was recorded with that profiler option."""
        return all(option in profile.facts["options"] for profile in self.profiles)


def shared_texts(before: DiffSide, after: DiffSide) -> tuple[Texts, tuple[list[Ids], list[Ids]]]:
    """One pool for both sides; and for each profile of each side, the ids that its texts have there."""
    vocabulary, pools = Vocabulary(), [each.texts for each in (*before.profiles, *after.profiles)]
    ids = np.split(vocabulary.add(Texts.joined(pools)), np.cumsum([*map(len, pools[:-1])]))
    return vocabulary.texts, (ids[: len(before.profiles)], ids[len(before.profiles) :])


def _without_helpers(group: list[Profile]) -> list[Profile]:
    """Drops a job's helper processes, such as a server's front end, which have no steps or no device."""
    group = [profile for profile in group if profile.method != "window"] or group
    group = [profile for profile in group if profile.is_complete] or group
    return [profile for profile in group if profile.device] or group


def _jobs(group: list[Profile]) -> list[list[Profile]]:
    """The group as one job; or, if its traces have no ranks and never communicate, as one job each."""
    views = (view for profile in group for view in (profile.host, profile.device) if view)
    communicates = any(view.parts["communication"] for view in views)
    is_job = communicates or any(each.identity.rank is not None for each in group)
    return [group] if is_job else [[profile] for profile in group]
