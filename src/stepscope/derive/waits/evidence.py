"""Whether stretches of host time waited for some work, or only happened to end after it.

A wait ends a steady lag after the work, however long that took. Host work keeps its own length instead. So whichever
of the two varies less, among the stretches of one place in the program, tells which it is.
"""

from dataclasses import dataclass

import numpy as np

from stepscope.derive.waits.table import Certainty
from stepscope.model.arrays import Array, Floats, Ids, Integers, Mask, Times, max_by, median_by

USUAL_SHARE = 0.7  # of a site's time must be in stretches that end after the same work
_RESOLUTION_NS = 500
_ODDS_TO_FOLLOW = 30
_ODDS_TO_REFUTE = 10
_TRIMMED_FROM = 5
# Lags, as shares of the time within which the end of any host work might have fallen.
_CLOSE, _VERY_CLOSE = 0.1, 0.025
_VERY_CLOSE_NS = 300_000
_SHORTEST_DOUBTFUL_NS = 300_000  # in all the stretches of a site


@dataclass(frozen=True)
class Tracking:
    """For each stretch, what all those of its site show."""

    count: Array
    ratio: Floats  # how many times more their lengths vary than their lags
    length: Times  # the median
    lag: Times  # the median

    @property
    def _log_odds(self) -> Floats:
        """The log odds of waiting against working, if deviations are Laplace distributed."""
        odds: Floats = (self.count - 1) * np.log(self.ratio)
        return odds

    def favours_waiting(self, odds: float, ratio: float) -> Mask:
        favours: Mask = (self._log_odds >= np.log(odds)) & (self.ratio >= ratio) & (self.count >= 3)
        return favours

    @property
    def follows(self) -> Mask:
        return self.favours_waiting(_ODDS_TO_FOLLOW, 2)

    @property
    def refutes(self) -> Mask:
        refuted: Mask = self._log_odds <= -np.log(_ODDS_TO_REFUTE)
        return refuted


def tracking(site: Ids, length: Times, lag: Times) -> Tracking:
    """`site` numbers groups from 0, and `lag` runs from the end of the work to the end of the stretch."""
    count = np.bincount(site)
    usual_length, usual_lag = (median_by(site, each, len(count))[site] for each in (length, lag))
    length_deviation, lag_deviation = np.abs(length - usual_length), np.abs(lag - usual_lag)
    # A thread that loses its core once adds to both. The stretch in which they both are largest is left out.
    shared = np.minimum(length_deviation, lag_deviation)
    is_kept = (count[site] < _TRIMMED_FROM) | (shared < max_by(site, shared, len(count))[site]) | (shared == 0)
    kept = np.bincount(site, is_kept, len(count))
    spreads = [
        np.bincount(site, each * is_kept, len(count)) / kept.clip(1) + _RESOLUTION_NS
        for each in (length_deviation, lag_deviation)
    ]
    return Tracking(kept[site], (spreads[0] / spreads[1])[site], usual_length, usual_lag)


def certainty_of(fit: Tracking, window: Times, unseen_work: Floats) -> Integers:
    """`window` is the time within which host work, ending at random, would also have seemed to wait for that work.

    `unseen_work` is the share of a stretch that may be work after a wait, with nothing to show where that began.
    """
    is_close, is_long = fit.lag <= _CLOSE * window, fit.length * fit.count >= _SHORTEST_DOUBTFUL_NS
    is_very_close = fit.lag <= np.minimum(_VERY_CLOSE * window, np.maximum(_VERY_CLOSE_NS, window // 200))
    # A long lag is host work after the wait, or host work that grows with the batch as the kernels do.
    is_certain = fit.follows & (is_close | (fit.favours_waiting(_ODDS_TO_FOLLOW, 8) & (fit.count >= 4)))
    is_likely = fit.favours_waiting(10, 1.5) | (is_close & fit.favours_waiting(2, 1.5)) | (is_very_close & ~fit.refutes)
    is_mostly_covered = fit.lag < unseen_work * fit.length
    is_possible = fit.favours_waiting(3, 1.2) | ((is_close | is_mostly_covered) & ~fit.refutes)
    return np.select(
        [is_certain, is_likely & is_long, is_possible & is_long],
        [Certainty.CERTAIN, Certainty.LIKELY, Certainty.POSSIBLE],
        Certainty.NO,
    )
