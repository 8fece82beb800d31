"""Finds the layers in a sequence of kernels, by their mixers: the attention or state-space kernels, one group a layer.

The stretch between two mixers is a gap. Most gaps lead to the next layer; the others end a pass through the model.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope.knowledge.layer_names import Cue
from stepscope.model.arrays import Array, Codes, Ids, Integers, Mask, Times, distinct, group_numbers, is_any

_LONGEST_PATTERN = 8  # layers, after which a model's mix of layer types has repeated
_MOST_NORMS = 12  # between mixers; more than that is a network with a little attention in it


class Places:
    """Where a sequence has something. Every method takes arrays of positions."""

    def __init__(self, mask: Mask) -> None:
        self.at = np.flatnonzero(mask)
        self._padded: Ids = np.concatenate([[-1], self.at, [len(mask)]])

    def after(self, position: Ids, nth: Integers | int = 1) -> Ids:
        """The nth at or after each position, or the sequence's length."""
        return self._padded.take(np.searchsorted(self.at, position) + nth, mode="clip")

    def before(self, position: Ids, nth: Integers | int = 1) -> Ids:
        """The nth before each position, or -1."""
        return self._padded.take(np.searchsorted(self.at, position) + 1 - nth, mode="clip")

    def count(self, begin: Ids, end: Ids) -> Integers:
        return np.searchsorted(self.at, end) - np.searchsorted(self.at, begin)


@dataclass(frozen=True)
class Kernels:
    """One device's work in order of time."""

    cue: Codes
    name: Ids  # -1 where a compiler numbered it
    duration: Times
    is_backward: Mask  # its name says so
    is_in_backward: Mask  # the backward pass launched it, as it does what is recomputed
    step: Ids  # -1 where it is unknown, or the steps may be layers
    graph: Ids  # its launch, which the kernels of a graph share; or -1

    def with_cue(self, *cues: Cue) -> Places:
        return Places(is_any(self.cue, *map(int, cues)))

    @cached_property
    def matmuls(self) -> Places:
        return self.with_cue(Cue.MATMUL)

    @cached_property
    def norms(self) -> Places:
        return self.with_cue(Cue.NORM, Cue.MEAN, Cue.REDUCTION, Cue.COMMUNICATION_NORM)

    @cached_property
    def feed_forward(self) -> Places:
        return self.with_cue(Cue.ACTIVATION, Cue.MOE)


@dataclass(frozen=True)
class Mixers:
    """In order of time. Each spans the positions from `first` to `last`."""

    first: Ids
    last: Ids
    is_linear: Mask
    is_backward: Mask
    is_recomputed: Mask
    is_bare: Mask  # no MLP follows it, but a second attention of the same layer
    opens: Mask  # it is the first of a pass
    is_whole: Mask  # all of its pass was recorded
    layer: Ids  # -1 in a pass that has another number of layers than the model
    depth: int
    other_depths: Integers  # the number of layers of each such pass


def may_hold_mixers(cue: Codes) -> bool:
    cores = (Cue.ATTENTION, Cue.LINEAR_ATTENTION, Cue.SHORT_CONVOLUTION, Cue.SOFTMAX, Cue.POSITION)
    return bool(is_any(cue, *map(int, cores)).any())


def find_mixers(kernels: Kernels) -> Mixers | None:
    """None if the sequence is not that of a layered model."""
    first, last = _spans(kernels)
    if len(first) < 2 or np.median(kernels.norms.count(last[:-1], first[1:])) > _MOST_NORMS:
        return None
    is_core = is_any(kernels.cue, int(Cue.ATTENTION), int(Cue.LINEAR_ATTENTION), int(Cue.SOFTMAX))
    is_backward = Places(kernels.is_backward & is_core).count(first, last + 1) > 0
    is_linear = kernels.with_cue(Cue.LINEAR_ATTENTION, Cue.SHORT_CONVOLUTION).count(first, last + 1) > 0
    opens = _with_turns(_pass_starts(kernels, first, last), is_backward, kernels.is_in_backward[first])
    of_pass = np.cumsum(opens) - 1
    is_recomputed = ~is_backward & (np.bincount(of_pass, is_backward) > 0)[of_pass]
    is_bare = _bare(kernels, first, last, ~opens[1:] & ~is_linear[:-1] & ~is_linear[1:] & ~np.diff(is_recomputed))
    counts = ~is_bare & ~is_recomputed

    length = np.append([0], first[1:] - last[:-1]) * ~opens
    is_double = length > 1.6 * (np.bincount(of_pass, length) / np.maximum(np.bincount(of_pass) - 1, 1))[of_pass]
    sizes, mended = (np.bincount(of_pass, each).astype(np.int64) for each in (counts, counts + 1 * is_double))
    elapsed = np.cumsum(kernels.duration)
    times = np.bincount(of_pass, (elapsed[last] - elapsed[np.append([0], last[:-1])] + 1) * ~opens)
    depth = _depth(sizes, mended, times, is_training=bool(is_backward.any()))
    if depth < 2:
        return None
    # A gap of twice the usual length, in a pass that is one layer short, has lost its mixer's kernel.
    lost = np.flatnonzero(is_double & (mended == depth)[of_pass])
    middle = (last[lost - 1] + first[lost]) // 2
    first, last = np.insert(first, lost, middle), np.insert(last, lost, middle)
    is_backward = np.insert(is_backward, lost, is_backward[lost])
    is_linear, is_recomputed, is_bare, opens = (
        np.insert(each, lost, False) for each in (is_linear, is_recomputed, is_bare, opens)
    )
    layer, is_whole, others = _numbered(opens, ~is_bare & ~is_recomputed, is_backward, depth)
    lost += np.arange(len(lost))
    is_linear[lost] = (np.bincount(layer + 1, is_linear) > np.bincount(layer + 1) / 3)[layer[lost] + 1]
    return Mixers(first, last, is_linear, is_backward, is_recomputed, is_bare, opens, is_whole, layer, depth, others)


def _spans(kernels: Kernels) -> tuple[Ids, Ids]:
    """By attention kernels; else by the softmax of unfused attention; else by rope and KV writes."""
    matmuls, attention = kernels.matmuls, kernels.with_cue(Cue.ATTENTION).at
    linear = kernels.with_cue(Cue.LINEAR_ATTENTION).at
    cores = [attention, linear if len(linear) else kernels.with_cue(Cue.SHORT_CONVOLUTION).at]
    softmax = kernels.with_cue(Cue.SOFTMAX).at
    softmax = softmax[~np.isin(kernels.is_backward[softmax], kernels.is_backward[attention])]
    scores, values = matmuls.before(softmax), matmuls.after(softmax)
    choices = kernels.with_cue(Cue.TOP_K, Cue.SAMPLING, Cue.EDGE, Cue.MOE, Cue.NORM, Cue.MEAN)
    is_unfused = (scores >= 0) & (values < len(kernels.cue)) & (choices.count(scores, values) == 0)
    # A softmax that is differentiated at once is the loss's.
    is_unfused &= Places(kernels.is_backward).count(softmax, values) * ~kernels.is_backward[softmax] == 0
    is_unfused[1:] &= is_unfused[:-1] | (np.diff(scores) > 0)
    if not len(attention) and is_unfused.sum() < 2:
        cores.append(kernels.with_cue(Cue.POSITION).at)
    fused = np.concatenate(cores)
    # What comes before a pass's first product only plans its attention.
    fused = fused[matmuls.before(fused) > kernels.with_cue(Cue.SAMPLING, Cue.EDGE).before(fused)]
    first, last = (np.sort(np.append(fused, each[is_unfused])) for each in (scores, values))
    if not len(first):
        return first, last
    # One mixer can hold a product or two, as MLA does. Between layers there are more, or there is a norm as well.
    gap = last[:-1] + 1, first[1:]
    products, norms = matmuls.count(*gap), kernels.norms.count(*gap)
    parted = (products > 0) & (products + norms + kernels.feed_forward.count(*gap) >= 3)
    return first[np.append(True, parted)], last[np.append(parted, True)]


def _pass_starts(kernels: Kernels, first: Ids, last: Ids) -> Mask:
    """Which mixers follow an embedding, a sampler, a loss, a new step or graph, or much that no nearby layer runs."""
    count = len(first)
    opens = np.zeros(count + 1, bool)
    # A router can take an argmax in every layer, and context parallelism sends in every layer.
    for cues, most in (((Cue.SAMPLING, Cue.EDGE), 0.6), ((Cue.TRANSFER,), 0.34)):
        edges = kernels.with_cue(*cues).at
        gap = np.searchsorted(first, edges)
        pairs = group_numbers(kernels.name[edges], gap)[1]
        name, gap = kernels.name[edges[pairs]] + 1, gap[pairs]
        opens[gap[np.bincount(name, (gap > 0) & (gap < count))[name] <= most * count]] = True
    opens = opens[:count]
    opens[0] = True
    between = last[:-1], first[1:]
    opens[1:] |= (kernels.with_cue(Cue.SAMPLING).count(*between) > 0) & (kernels.with_cue(Cue.EDGE).count(*between) > 0)

    step, graph = kernels.step[first], kernels.graph[first]
    opens[1:] |= (np.diff(step) != 0) & (step[1:] >= 0) & (step[:-1] >= 0)
    same_graph = (np.diff(graph) == 0) & (graph[1:] >= 0)
    if not opens[1:].any():  # a pass can be several graphs, so this is a last resort
        opens[2:-1] |= ~same_graph[1:-1] & same_graph[:-2] & same_graph[2:]
    length = first[1:] - last[:-1]
    is_long = length > np.maximum(np.append(length[1:], [0]), np.append([0], length[:-1]))
    opens[1:] |= is_long & ~same_graph & (_strangers(kernels, first)[1:count] >= 3)
    return opens


def _strangers(kernels: Kernels, first: Ids) -> Integers:
    """For the gap before each mixer, how many kinds of plain kernel it has that no gap near it has."""
    plain = np.flatnonzero(is_any(kernels.cue, int(Cue.NONE), int(Cue.UNKNOWN)) & (kernels.name >= 0))
    stride = len(first) + 1 + _LONGEST_PATTERN
    keys = distinct(kernels.name[plain].astype(np.int64) * stride + np.searchsorted(first, plain))
    is_far = np.diff(keys, prepend=-stride, append=keys[-1:] + stride) > _LONGEST_PATTERN if len(keys) else keys > 0
    return np.bincount(keys[is_far[:-1] & is_far[1:]] % stride, minlength=len(first) + 1)


def _with_turns(opens: Mask, is_backward: Mask, is_in_backward: Mask) -> Mask:
    """Also starts a pass where a forward pass meets a backward one with no loss between, as in a pipeline."""
    if not is_backward.any():
        return opens
    is_forward = ~is_backward & ~is_in_backward
    starts = np.flatnonzero(opens | np.append(True, np.diff(is_forward)))
    lengths = np.diff(starts, append=len(opens))
    is_pass = is_forward[starts] & (lengths > 1)  # a lone forward mixer is recomputed
    opens = np.append(opens, True)
    opens[starts[is_pass]] = opens[(starts + lengths)[is_pass]] = True
    return opens[:-1]


def _bare(kernels: Kernels, first: Ids, last: Ids, is_inner: Mask) -> Mask:
    """Where about every other gap has no MLP, layers attend twice: to themselves and across, or in time and space."""
    gap = last[:-1] + 1, first[1:]
    is_bare = is_inner & (kernels.feed_forward.count(*gap) == 0)
    if len(kernels.with_cue(Cue.MOE).at):  # the other gaps may hold an MLP whose activation has a generated name
        is_bare &= kernels.norms.count(*gap) == 1
    alternates = 0.4 < is_bare.sum() / max(is_inner.sum(), 1) < 0.7 and not (is_bare[1:] & is_bare[:-1]).any()
    return np.append(is_bare & alternates, False)


def _depth(sizes: Integers, mended: Integers, times: Array, is_training: bool) -> int:
    """The size of pass that takes most time. `mended` has the sizes if every double gap had lost a mixer."""
    usual, longer = (int(np.bincount(each, times).argmax()) for each in (sizes, mended))
    if is_training and len(sizes) > 2 and (common := int(np.gcd.reduce(sizes[1:-1]))) > 1:
        return common  # a pipeline's stage runs micro-batches with nothing between them
    if len(sizes) <= 3:
        return int(sizes.max()) if sizes.max() < 2 * usual else usual
    return longer if longer in sizes else usual


def _numbered(opens: Mask, counts: Mask, is_backward: Mask, depth: int) -> tuple[Ids, Mask, Integers]:
    """Each mixer's layer, whether its pass is whole, and the sizes of the passes that are not the model's."""
    starts, of_pass = np.flatnonzero(opens), np.cumsum(opens) - 1
    done: Integers = np.cumsum(counts) - counts
    index: Integers = done - done[starts][of_pass]
    sizes = np.add.reduceat(counts, starts, dtype=np.int64)
    fits = sizes % depth == 0 if is_backward.any() else sizes == depth
    # The recording can begin and end in mid-pass. A size that recurs is another model's, such as a draft's.
    is_cut = ~fits & (sizes < depth) & ~np.isin(sizes, sizes[1:-1])
    is_cut[1:-1] = False
    index[of_pass == 0] += (depth - sizes[0]) * is_cut[0]
    index %= depth
    layer = np.where(np.logical_or.reduceat(is_backward, starts)[of_pass], depth - 1 - index, index)
    return np.where((fits | is_cut)[of_pass], layer, -1), fits[of_pass], sizes[~fits & ~is_cut]
