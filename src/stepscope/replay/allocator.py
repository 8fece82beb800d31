"""Replays a memory snapshot's requests on a model of the caching allocator: as recorded, or with something changed."""

from typing import NamedTuple

import numpy as np

from stepscope.derive.snapshot_history import MIB, UNLIMITED, History, Script, Step, run_scripts
from stepscope.model.arrays import Ids, Mask, follow, is_any
from stepscope.model.snapshot import Action

# A history that starts with less than this share of its most reserved memory unused starts as good as afresh.
_UNUSED_AT_START = 0.02


class Setting(NamedTuple):
    text: str  # as PYTORCH_CUDA_ALLOC_CONF takes it
    expands: bool = False
    max_split: int = 0


EXPANDABLE = Setting("expandable_segments:True", expands=True)
MAX_SPLITS = tuple(Setting(f"max_split_size_mb:{size}", max_split=size * MIB) for size in (512, 128, 32))


class Request(NamedTuple):
    """An allocation that failed, and how much could be reserved in all."""

    event: int
    limit: int


class Simulated(NamedTuple):
    max_reserved: int
    allocations: int
    reproduced: int  # at the recorded address
    # At the failed request: whether it and all before it fit, and what is reserved once the cache is emptied.
    fits: bool | None
    reserved: int


def starts_afresh(history: History) -> bool:
    """If not, much of the layout was settled before the history, and what a change does to that part is unknown."""
    reserved = history.reserved
    return reserved is not None and bool(reserved[0] - history.allocated[0] <= _UNUSED_AT_START * reserved.max())


def simulate(
    history: History,
    request: Request | None = None,
    *,
    setting: Setting | None = None,
    without: Mask | None = None,
    repacked: bool = False,
) -> Simulated | None:
    """Up to `request`, or to the end. The model is told where the driver put new segments, and no block's address.

    With `repacked`, the blocks that were there at the start are allocated anew, and do not keep their places.
    """
    blocks, is_changed = history.blocks, setting is not None or without is not None
    end = request.event if request else history.count
    rows = np.flatnonzero((blocks.made < end) & (True if without is None else ~without))
    is_new = (blocks.made >= 0) | repacked
    is_after_segment = follow(history.action, (blocks.made - 1).clip(-1)) == Action.SEGMENT_ALLOC
    address = np.where(is_new, blocks.address * is_after_segment, blocks.address)
    step = np.where(is_new, Step.ALLOCATE, Step.PLACE_EXACTLY)
    making = Script.of(step, address, np.where(is_new, blocks.requested, blocks.size), blocks.pool)
    before = [history.bases(), *([] if repacked else [history.held_at(0)])]
    start, events, row_of = history.script(blocks, making, rows, sum(len(each.step) for each in before))
    _add_releases(history, events, is_changed, knows_limit=request is not None)
    scripts = [*before, start, Script(*(column[:end] for column in events))]
    if request:
        size = history.rounded(history.events["size_bytes"][[end, end]])
        steps = np.array([Step.RELEASE_CACHE, Step.ALLOCATE])
        scripts.append(Script.of(steps, size * 0, size, history.event_pool[[end, end]]))
    rules = setting or Setting("", history.expands, history.facts["max_split_bytes"])
    limit = request.limit if request and is_changed else UNLIMITED
    outcome = run_scripts(*scripts, limit=limit, max_split=rules.max_split, expands=rules.expands)
    if outcome is None or not len(outcome.reserved):
        return None
    made = rows[blocks.made[rows] >= 0]
    return Simulated(
        max_reserved=int(outcome.reserved[: -1 if request else None].max()),
        allocations=len(made),
        reproduced=int((outcome.address[row_of[made]] == blocks.address[made]).sum()),
        fits=None if request is None else bool(outcome.first_failure < 0 and outcome.reserved[-1] <= request.limit),
        reserved=int(outcome.reserved[-2 if request else -1]),
    )


def _add_releases(history: History, events: Script, is_changed: bool, knows_limit: bool) -> None:
    rows = np.flatnonzero(is_any(history.action, Action.SEGMENT_FREE, Action.SEGMENT_UNMAP))
    if is_changed and knows_limit:
        rows = rows[~_were_forced(history, rows)]  # the model meets the limit in its own time
    events.step[rows] = Step.RELEASE_CACHE
    if not is_changed:
        rows = rows[history.action[rows] == Action.SEGMENT_FREE]
        events.step[rows], events.address[rows] = Step.REMOVE_SEGMENT, history.events["address"][rows]


def _were_forced(history: History, releases: Ids) -> Mask:
    """A release that made room for a request has that request's stack. One by `empty_cache()` has its own."""
    requests = np.flatnonzero(is_any(history.action, Action.ALLOC, Action.OOM))
    following = np.append(requests, [-1])[np.searchsorted(requests, releases)]
    stack = history.events["stack_id"]
    forced: Mask = stack[releases] == follow(stack, following)
    return forced
