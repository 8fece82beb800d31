"""Finds steps that are slow again and again, with a period or without."""

import math

import numpy as np

from stepscope.analyses.history.change import Change, some_of
from stepscope.analyses.history.log import Log, quantiles
from stepscope.model.arrays import Mask

_FEWEST_TIMES = 5
_LEAST_COST = 0.02  # of the usual step
_STRETCHES, _LONGEST_SEARCHED = 16, 1 << 17
_RELIABLY, _RARELY, _MOST_PHASES = 0.7, 0.35, 0.6
_SURE_RISE = 8  # a logarithm of a ratio of likelihoods


def periodic_change(log: Log, slower_by: float) -> tuple[Change, Mask] | None:
    """Among steps that are slower by this part of the usual one. Also returns a mask of those whose turn it is."""
    is_slow = _slow_steps(log, slower_by)
    if not (period := _period(log, is_slow)) or not (found := _turns(log, is_slow, period)):
        return None
    # Now that the usual steps are known, the others can be compared with their own neighbours.
    usual = log.only(~found[1])
    excess = log.net - np.interp(log.step, usual.step, usual.level)
    is_slow = excess > np.median(excess[found[0] & found[1]]) / 2
    is_near, is_turn = _turns(log, is_slow, period) or found
    change = _change("periodic", log, is_near & is_turn & is_slow, is_near & ~is_turn, period)
    return (change, is_near & is_turn) if change else None


def _turns(log: Log, is_slow: Mask, period: int) -> tuple[Mask, Mask] | None:
    """The stretch in which slow steps keep this period, and the steps anywhere that are in phase with them."""
    phase = log.step % period
    own = np.flatnonzero(phase == np.bincount(phase, is_slow).argmax())
    score = np.append([0], np.cumsum(is_slow[own] - 0.5))
    last = int((score - np.minimum.accumulate(score)).argmax())
    first = last - int(score[last::-1].argmin())
    if last - first < _FEWEST_TIMES:
        return None
    inside = slice(own[first], own[last - 1] + 1)
    times, hits = (np.bincount(phase[inside], weights, period) for weights in (None, is_slow[inside]))
    phases = (hits >= _RELIABLY * times) & (times > 0)
    by_chance = (hits[~phases].sum() + 1) / (times[~phases].sum() + 2)
    # Of all periods and phases, some line up by chance.
    is_sure = hits.max() * -math.log(by_chance) > 2 * math.log(len(log))
    if not phases.any() or phases.mean() > _MOST_PHASES or by_chance > _RARELY or not is_sure:
        return None
    return (log.step > log.step[own[first]] - period) & (log.step < log.step[own[last - 1]] + period), phases[phase]


def irregular_change(log: Log) -> Change | None:
    """Stalls since the step from which they are more frequent, or else since the first."""
    rows = np.flatnonzero(log.is_stall)
    if len(rows) < _FEWEST_TIMES:
        return None
    earlier, count = np.arange(len(rows)), len(rows)
    rate_before, rate_after = (earlier + 1e-9) / (rows + 1), (count - earlier) / (len(log) - rows)
    gain = earlier * np.log(rate_before) + (count - earlier) * np.log(rate_after) - count * np.log(count / len(log))
    gain[(rate_after <= rate_before) | (count - earlier < _FEWEST_TIMES)] = 0
    is_since = np.arange(len(log)) >= rows[gain.argmax() if gain.max() > _SURE_RISE else 0]
    return _change("irregular", log, is_since & log.is_stall, is_since & ~log.is_stall, None)


def _change(kind: str, log: Log, slow: Mask, usual: Mask, period: int | None) -> Change | None:
    steps, others = log.step[slow], log.step[usual]
    if not len(others) or not len(steps):
        return None
    share = len(steps) / (len(steps) + len(others))
    if share * (log.net[slow].mean() / np.median(log.net[usual]) - 1) < _LEAST_COST:
        return None
    gap = period or int(np.diff(steps).max())
    return Change(
        kind,
        int(steps[0]),
        int(steps[-1]),
        True,
        some_of(others),
        some_of(steps),
        slow_share=share,
        period=period,
        affected_steps=int(steps[-1] - steps[0]) + 1,
        lasts=bool(log.step[-1] - steps[-1] <= 3 * gap),
        is_new_high=bool(steps[0] - log.step[0] > 3 * gap),
    )


def _slow_steps(log: Log, slower_by: float) -> Mask:
    """Compared with the quick steps of a long stretch, since up to half of the steps may be slow."""
    edges = np.linspace(0, len(log), min(_STRETCHES, len(log) // 30) + 1).astype(np.int64)
    low, quick = (quantiles(log.net, edges, each) for each in (0.1, 0.35))
    spread = float(np.median(quick / low - 1))
    return log.net > np.repeat(quick * (1 + max(slower_by, 4 * spread)), np.diff(edges))


def _period(log: Log, is_slow: Mask) -> int | None:
    """The lag at which slow steps follow one another most, beside how they do at half that lag."""
    is_late = log.step > log.step[-1] - _LONGEST_SEARCHED
    place, slow = log.step[is_late] - log.step[is_late][0], is_slow[is_late]
    if np.count_nonzero(slow) < _FEWEST_TIMES or (longest := int(place[-1]) // (_FEWEST_TIMES - 1)) < 3:
        return None
    series = np.zeros(2 ** math.ceil(math.log2(2 * place[-1] + 2)))
    series[place] = slow - slow.mean()
    alike = np.fft.irfft(np.abs(np.fft.rfft(series)) ** 2)
    lags = np.arange(2, longest)
    score = np.append([0, 0], alike[lags] - alike[lags // 2])
    best = int(score.argmax())
    if not best:
        return None
    # A multiple of the period fits as well as the period itself.
    divisors = lags[best % lags == 0].tolist()
    sums = ((np.bincount(place % each, series[place]), np.bincount(place % each)) for each in divisors)
    explained = [float((total**2 / np.maximum(count, 1)).sum()) for total, count in sums]
    chance = np.array(divisors) * float(slow.var())
    return int(divisors[int(np.argmax(explained - chance >= 0.85 * (explained - chance)[-1]))])
