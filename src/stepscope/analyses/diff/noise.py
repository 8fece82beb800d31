"""How far a difference of mean step times could be from the truth, at 95%."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

import numpy as np

LEAST_STEPS = 3

# Student's t at 97.5%, by degrees of freedom. It is nearly linear in their inverse.
_T = {math.inf: 1.960, 60: 2.000, 30: 2.042, 20: 2.086, 15: 2.131, 10: 2.228, 8: 2.306, 6: 2.447, 5: 2.571, 4: 2.776}
_T |= {3: 3.182, 2: 4.303, 1: 12.706}

Runs = Sequence[Sequence[float]]  # the step times of each


def critical_t(freedom: float) -> float:
    return float(np.interp(1 / freedom, [1 / each for each in _T], list(_T.values())))


def margin(before: Runs, after: Runs) -> float:
    """Half the 95% interval, from step-to-step or run-to-run noise, whichever is wider. Needs `LEAST_STEPS` a side."""
    return max(_between_steps(before, after), _between_runs(before, after))


def _between_steps(before: Runs, after: Runs) -> float:
    """Welch's interval, over every run's own steps."""
    terms = [
        (variance(steps) / _effective_count(steps) / len(side) ** 2, max(_effective_count(steps) - 1, 1))
        for side in (before, after)
        for steps in side
        if len(steps) > 1
    ]
    if not (total := sum(term for term, _ in terms)):
        return 0
    return critical_t(total**2 / sum(term**2 / freedom for term, freedom in terms)) * math.sqrt(total)


def _effective_count(steps: Sequence[float]) -> float:
    """The effective sample size: fewer than the steps if their times are clearly autocorrelated."""
    centred, count = np.array(steps) - fmean(steps), len(steps)
    power = float(centred @ centred)
    correlation = float(centred[1:] @ centred[:-1]) / power if power else 0
    return max(count * (1 - correlation) / (1 + correlation), 2) if correlation > 2 / math.sqrt(count) else count


def _between_runs(before: Runs, after: Runs) -> float:
    """Half the interval over runs' means. Their variance is pooled, so one run can be compared with several."""
    sides = [[fmean(steps) for steps in side] for side in (before, after)]
    if not (freedom := len(before) + len(after) - 2):
        return 0
    pooled = sum(variance(means) * (len(means) - 1) for means in sides if len(means) > 1) / freedom
    return critical_t(freedom) * math.sqrt(pooled * (1 / len(before) + 1 / len(after)))
