"""Simulated steps through a 5% gate, with and without pairing: false alarms, power, and the steps that settle it."""

from collections import Counter
from collections.abc import Callable
from statistics import fmean

import numpy as np

from stepscope.analyses.diff import noise
from stepscope.analyses.diff.pairing import pair_steps

THRESHOLD = 0.05


def ramp(numbers):
    return 1 + 0.013 * numbers


def ramp_by_place(numbers):
    return ramp(numbers - numbers[0])


def accumulation(numbers):
    return 1 + 0.8 * (numbers % 4 == 3)


def same_batches(numbers):
    return np.random.default_rng(0).lognormal(0, 0.25, 1000)[numbers]


def white(chance, count, size=0.01):
    return chance.normal(0, size, count)


def loud(chance, count):
    return white(chance, count, 0.08)


def drift(chance, count):
    """A machine whose speed wanders by 3%, over about ten steps."""
    levels = [chance.normal(0, 0.03)]
    for change in chance.normal(0, 0.03 * (1 - 0.9**2) ** 0.5, count - 1):
        levels.append(0.9 * levels[-1] + change)
    return np.array(levels) + white(chance, count, 0.005)


def stalls(chance, count):
    return white(chance, count) + (chance.random(count) < 0.08) * chance.exponential(0.4, count)


def sides(pattern=np.ones_like, jitter=white, *, more=0, shift=0, runs=1) -> Callable:
    """Makes the runs of both sides. After has `more` steps than before, and its numbers start at `shift`."""

    def make(chance, count, slowdown):
        def run(numbers, scale):
            times = 1e7 * scale * pattern(numbers) * np.exp(jitter(chance, len(numbers)))
            return dict(zip(numbers.tolist(), times.tolist(), strict=True))

        old, new = np.arange(count), np.arange(count + more) + shift
        return [run(old, 1) for _ in range(runs)], [run(new, 1 + slowdown) for _ in range(runs)]

    return make


SCENARIOS = {
    "independent noise": sides(jitter=loud),
    "random stalls": sides(jitter=stalls),
    "drifting machine": sides(jitter=drift),
    "shared ramp": sides(ramp),
    "accumulation": sides(accumulation),
    "the same uneven batches": sides(same_batches),
    "ramp, unequal counts": sides(ramp, more=7),
    "accumulation, unequal counts": sides(accumulation, more=3),
    "ramp, numbers shifted by 3": sides(ramp, shift=3),
    "ramp, numbers shifted by 12": sides(ramp, shift=12),
    "ramp by place, shifted by 3": sides(ramp_by_place, shift=3),
    "ramp by place, shifted by 100": sides(ramp_by_place, shift=100),
    "accumulation, shifted by 101": sides(accumulation, shift=101),
    "accumulation, 3 runs": sides(accumulation, runs=3),
    "accumulation, loud noise": sides(accumulation, loud),
    "accumulation, drifting machine": sides(accumulation, drift),
    "ramp, drifting machine": sides(ramp, drift),
}


def interval(before, after, *, pairs=True):
    """The change and its margin, as shares of the step."""
    pairing = pair_steps(before, after) if pairs else None
    steps = pairing.steps if pairing else (before, after)
    old, new = (
        [[run[n] for n in numbers] for run, numbers in zip(side, kept, strict=True)]
        for side, kept in zip((before, after), steps, strict=True)
    )
    whole = fmean(map(fmean, old))
    return fmean(map(fmean, new)) / whole - 1, noise.margin(old, new, pairing.margin if pairing else None) / whole


def fails(change, margin):
    return change > max(margin, THRESHOLD)


def failure_rates(make, count, slowdown, trials):
    """How often the gate fails, without pairing and with it."""
    chance, failed = np.random.default_rng(1), Counter()
    for _ in range(trials):
        runs = make(chance, count, slowdown)
        failed.update(pairs for pairs in (False, True) if fails(*interval(*runs, pairs=pairs)))
    return failed[False] / trials, failed[True] / trials


def settled_share(make, count, trials, portion=1.0):
    """How often an unsure gate is settled by that portion of the steps that it asks for; and their median."""
    chance, settled, asked = np.random.default_rng(2), [], []
    for _ in range(trials):
        slowdown = chance.uniform(-THRESHOLD, 3 * THRESHOLD)
        [before], [after] = make(chance, count, slowdown)
        change, margin = interval([before], [after])
        if fails(change, margin) or change + margin <= THRESHOLD:
            continue
        asked.append(noise.more_to_settle(change, margin, THRESHOLD, (count, count)))
        rest = make(chance, count + round(portion * asked[-1]), slowdown)
        change, margin = interval([rest[0][0] | before], [rest[1][0] | after])
        settled.append(fails(change, margin) or change + margin <= THRESHOLD)
    return fmean(settled), float(np.median(asked))


if __name__ == "__main__":
    print("Gates that fail, unpaired -> paired: on identical sides, and on a slowdown of 10%")
    for name, make in SCENARIOS.items():
        cells = (
            "{:6.1%} ->{:6.1%}".format(*failure_rates(make, count, slowdown, trials))
            for slowdown, trials in ((0, 400), (0.1, 100))
            for count in (6, 12, 30)
        )
        print(f"{name:32}", *cells, sep=" | ")
    print("Unsure gates of 10 steps that are settled by the steps they ask for, and by a quarter of those")
    for name in ("independent noise", "random stalls", "accumulation, loud noise"):
        (share, asked), (fewer, _) = (settled_share(SCENARIOS[name], 10, 400, each) for each in (1, 0.25))
        print(f"{name:32} {share:.0%} with a median of {asked:g} more; {fewer:.0%}")
