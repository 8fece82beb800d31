"""Divides the kernels between mixers into blocks, at the norms that stand between them.

    mixer | its output projection | norm, MLP or MoE | norm, input projections, rope | next mixer

A backward pass has the same order, but there the MLP belongs to the mixer after it.
"""

import numpy as np

from stepscope.derive.layer_passes import Kernels, Mixers
from stepscope.knowledge.layer_names import Cue
from stepscope.model.arrays import Codes, Ids, Integers, Mask, ids, ranges
from stepscope.model.kinds import Block


def divide(kernels: Kernels, mixers: Mixers) -> tuple[Ids, Codes]:
    """For each kernel, the mixer whose layer it is in or -1, and its block."""
    size, backward = len(kernels.cue), mixers.is_backward
    closes = np.append(mixers.opens[1:], True)
    following = np.append(mixers.first[1:], [size])
    limit = np.where(
        closes, np.minimum(kernels.with_cue(Cue.SAMPLING, Cue.EDGE).after(mixers.last), following), following
    )
    turns = ~backward & np.append(backward[1:], False) & ~closes  # from recomputation to its gradients
    mixer_end = _mixer_end(kernels, mixers.last + 1, limit)
    feed_end = _feed_forward_end(kernels, mixer_end, limit, turns)
    # After a gradient's mixer comes the layer below, unless that is recomputed first or there is none.
    has_none = mixers.is_bare | backward & (closes | ~np.append(backward[1:], False))
    feed_end = np.where(has_none, mixer_end, feed_end)

    # A norm belongs to the layer whose projections read it. Where two follow each other, the first ends a layer.
    reader = np.minimum(kernels.matmuls.after(feed_end), limit)
    is_pair = kernels.norms.count(feed_end, reader) > 1
    end = np.where(is_pair & ~backward & ~turns, kernels.norms.after(feed_end) + 1, feed_end)
    end = np.where(backward, np.minimum(kernels.norms.after(mixer_end) + 1, kernels.matmuls.after(mixer_end)), end)
    end = np.clip(end, mixer_end, limit)
    begin, mixer_begin = np.append([0], end[:-1]), np.append([0], feed_end[:-1])
    floor = np.append([0], np.maximum(end, feed_end)[:-1])
    for column in (begin, mixer_begin):
        column[mixers.opens] = _first_begin(kernels, mixers, column, floor)[mixers.opens]
    mixer_begin = np.maximum(mixer_begin, begin)

    owner, block = ids(size), np.zeros(size, np.uint8)
    _fill(owner, begin, end, np.arange(len(begin)))
    routes = kernels.with_cue(Cue.MOE, Cue.TOP_K)
    for low, high in ((begin, mixer_begin), (mixer_end, np.where(backward, mixer_end, np.maximum(feed_end, end)))):
        _fill(block, low, high, np.where(routes.count(low, high) > 0, Block.MOE, Block.MLP))
    _fill(block, mixer_begin, mixer_end, np.where(mixers.is_linear, Block.LINEAR_ATTENTION, Block.ATTENTION))
    is_head = closes & ~backward & ~np.append((backward | mixers.is_recomputed)[1:], False)
    _mark_sampling(kernels, block, end[is_head], np.append(begin[1:], [size])[is_head])
    between = np.concatenate([mixer_end, feed_end, begin])
    between = between[between < size]
    block[between[kernels.cue[between] == int(Cue.REDUCTION)]] = Block.NORM
    return owner, block


def _fill(column: Ids | Codes, begin: Ids, end: Ids, values: Integers) -> None:
    sizes = np.maximum(end - begin, 0)
    column[ranges(begin, sizes)] = np.repeat(values, sizes)


def _mixer_end(kernels: Kernels, begin: Ids, limit: Ids) -> Ids:
    """At the first norm after the output projection. If the MLP comes before any, right after the projection."""
    projection = kernels.matmuls.after(begin)
    norm, feed = kernels.norms.after(projection), kernels.feed_forward.after(projection)
    # Where the projection's kernel is lost or unknown, the first product is already the MLP's.
    earlier = kernels.norms.before(projection)
    fallback = np.where((earlier >= begin) & (feed < limit), earlier, projection + 1)
    return np.minimum(np.where(norm < np.minimum(feed, limit), norm, fallback), limit)


def _feed_forward_end(kernels: Kernels, begin: Ids, limit: Ids, turns: Mask) -> Ids:
    """At the first norm after the down projection or the experts; at `begin` if the layer has neither."""
    matmuls, activations = kernels.matmuls, kernels.with_cue(Cue.ACTIVATION)
    expert = kernels.with_cue(Cue.MOE).before(limit)
    activation = np.where(turns, activations.before(limit), activations.after(begin))
    has_activation = (activation >= begin) & (matmuls.after(activation) < limit)
    down = np.where(has_activation, matmuls.after(activation), matmuls.after(begin, 2))
    down = np.where(turns, np.maximum(down, matmuls.before(kernels.norms.before(matmuls.before(limit)))), down)
    down = np.where(expert >= begin, expert, down)
    norm = kernels.norms.after(down)
    is_sure = (
        has_activation
        | (expert >= begin)
        | (matmuls.count(begin, limit) >= 3) & (kernels.norms.count(begin, limit) == 0)
    )
    return np.where(norm < limit, norm, np.where(is_sure, down + 1, begin))


def _first_begin(kernels: Kernels, mixers: Mixers, begin: Ids, floor: Ids) -> Ids:
    """Where a pass's first layer begins: as many products before its mixer as the next such layer, and at a norm."""
    matmuls, first = kernels.matmuls, mixers.first
    products, usual = matmuls.count(begin, first), np.ones(len(first), np.int64)
    kind = mixers.is_linear + 2 * mixers.is_backward
    for each in np.unique(kind[~mixers.opens]):
        inner = np.flatnonzero(~mixers.opens & (kind == each))
        nearest = inner[np.minimum(np.searchsorted(inner, np.flatnonzero(kind == each)), len(inner) - 1)]
        usual[kind == each] = np.maximum(products[nearest], 1)
    floor = np.maximum(floor, kernels.with_cue(Cue.SAMPLING, Cue.EDGE).before(first) + 1)
    product = np.maximum(matmuls.before(first, usual), floor)
    norm = kernels.norms.before(product)
    has_norm = (norm >= np.maximum(floor, matmuls.before(product))) & ~mixers.is_backward
    return np.minimum(np.where(has_norm, norm, product), first)


def _mark_sampling(kernels: Kernels, block: Codes, begin: Ids, end: Ids) -> None:
    """Between passes: from the projection to the vocabulary, up to the sampler's last kernel."""
    head = kernels.matmuls.after(begin)
    last = kernels.with_cue(Cue.SAMPLING).before(end)
    if len(kernels.with_cue(Cue.POSITION).at) and not kernels.is_backward.any():  # a decoder, so the head gives logits
        last = np.maximum(last, np.where(head < end, head, -1))
    first = np.minimum(head, kernels.with_cue(Cue.SAMPLING).after(begin))
    _fill(block, first, last + 1, np.full(len(first), Block.SAMPLING))
