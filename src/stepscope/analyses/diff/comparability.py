"""Whether two sides differ in anything but their code."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from stepscope.analyses.diff.profile import StepView
from stepscope.analyses.diff.side import DiffSide
from stepscope.analyses.diff.tally import Tally
from stepscope.model.answer import Row
from stepscope.model.message import as_term, joined, say, term
from stepscope.model.texts import Texts
from stepscope.model.units import counted

_SAME_SHAPES_SHARE = 0.9
_LIKE_BATCHES = 1.1  # the most that one side's mean batch may be of the other's
_MOST_CHARACTERS = 200
_MOST_FILES = 3
# A new version may be the very change under test.
MUST_AGREE = ("device", "workers", "format", "options", "steps", "shapes", "batch", "unread")
_OF_OUR_WORDS = ("options", "steps")
MIX = "mix"  # of a server's modes, which are then compared one by one


def aspects(
    before: DiffSide, after: DiffSide, hosts: tuple[StepView, StepView], texts: Texts, unread: Sequence[Sequence[str]]
) -> list[Row]:
    """`unread` has the paths of each side's files that could not be read."""

    def row(aspect: str, old: Iterable[Any], new: Iterable[Any], *, is_known: bool = True) -> Row:
        word = term if aspect in _OF_OUR_WORDS else str
        lists = (joined(", ", (word(str(each)) for each in values if each is not None)) for values in (old, new))
        was, now = (as_term(text) or None for text in lists)
        return {"aspect": aspect, "same": was == now if is_known else None, "before": was, "after": now}

    sides = before, after
    devices = [side.fact("devices") or ["CPU"] for side in sides]
    steps = row("steps", *(sorted({each.method for each in side.profiles}) for side in sides))
    return [
        # A trace does not name its CPU.
        row("device", *devices, is_known=devices != [["CPU"]] * 2 and not any(None in names for names in devices)),
        row("workers", *(sorted({len(group) for group in side.recordings}) for side in sides)),
        row("format", *(side.fact("format") for side in sides)),
        row("options", *(side.fact("options") for side in sides)),
        steps | {"same": before.has_steps == after.has_steps},
        _shapes(*hosts, texts) if before.records("shapes") and after.records("shapes") else {"aspect": "shapes"},
        *_batch(before, after),
        row("versions", *(side.fact("versions") for side in sides), is_known=all(s.fact("versions") for s in sides)),
        row("warnings", *(side.fact("warnings") for side in sides)),
        # Even if both sides lost the same rank, it may be the one that changed.
        row("unread", *map(_some_files, unread)) | {"same": not any(unread)},
    ]


def _batch(before: DiffSide, after: DiffSide) -> list[Row]:
    """The `batch` row, for a server. A graph records no shapes, so only its marks show that the load changed."""
    sides = [[batch for each in side.profiles for batch in each.batches] for side in (before, after)]
    means: dict[tuple[str, str], list[float]] = {}
    for mode in sorted({batch[0] for batch in sides[0]} & {batch[0] for batch in sides[1]}):
        # Speculation changes a decode's tokens, and may be the change under test.
        for unit in ("request", "token") if mode == "decode" else ("token", "request"):
            sizes = [
                [size for batch in side if batch[0] == mode and (size := batch[1] if unit == "request" else batch[2])]
                for side in sides
            ]
            if all(sizes):
                means[mode, unit] = [*map(fmean, sizes)]
                break
    if not means:
        return []
    unlike = {key: pair for key, pair in means.items() if max(pair) > _LIKE_BATCHES * min(pair)}
    texts = [
        joined(", ", (_mean_batch(*key, pair[side]) for key, pair in (unlike or means).items())) for side in (0, 1)
    ]
    return [{"aspect": "batch", "same": not unlike, "before": texts[0], "after": texts[1]}]


def _mean_batch(mode: str, unit: str, mean: float) -> str:
    size = counted(round(mean), "token") if unit == "token" else counted(round(mean), "request")
    return say("a mean {mode} of {size}", mode=term(mode), size=size)


def _some_files(paths: Sequence[str]) -> list[str]:
    return [path.rpartition("/")[2] for path in paths[:_MOST_FILES]] + ["..."] * (len(paths) > _MOST_FILES)


def _shapes(before: StepView, after: StepView, texts: Texts) -> Row:
    """The `shapes` row. The sides differ if each spends much time on input shapes that the other never has."""
    shares, examples = [], []
    for work, other in ((before.work, after.work), (after.work, before.work)):
        shared = work.take((work.keys[2] != 0) & np.isin(work.keys[1], other.keys[1]))
        ours, theirs = (each.keys[1] << 32 | each.keys[2] for each in (shared, other))
        own = shared.take(~np.isin(ours, theirs))
        shares.append(1 - own.time.sum() / (shared.time.sum() or 1))
        examples.append(own)
    if max(shares) >= _SAME_SHAPES_SHARE:
        return {"aspect": "shapes", "same": True}
    old, new = examples
    if (is_alike := new.keys[1] == old.keys[1][old.time.argmax()]).any():
        new = new.take(is_alike)

    def example(own: Tally) -> str:
        operator, shapes = (texts[key[own.time.argmax()]] for key in own.keys[1:3])
        return say("such as {operator} {shapes}", operator=operator or None, shapes=shapes[:_MOST_CHARACTERS])

    return {"aspect": "shapes", "same": False, "before": example(old), "after": example(new)}
