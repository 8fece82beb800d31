"""The kinds of chart, laid out as shares of their box so that they fit any width without a script."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar

import numpy as np

from stepscope.model import units

Parts = Mapping[str, float]  # by label, which also picks the colour
Tick = tuple[float, str]
StepLink = Callable[[int], str | None]

_MOST_COLUMNS = 120
_MOST_HEAT_ROWS = 48
_CURVE_BUCKETS = 600
_X_TICKS = 12


@dataclass
class Box:
    x: float
    y: float
    width: float
    height: float
    colour: str
    tip: str
    link: str | None = None
    strength: float = 1
    label: str = ""  # written on it, in a plot


@dataclass(frozen=True)
class Bar:
    label: str
    parts: Parts
    link: str | None = None
    full_label: str | None = None
    remark: str | None = None  # in place of the total


@dataclass
class Chart:
    kind: ClassVar[str]
    title: str
    remark: str = ""
    legend: dict[str, str] = field(default_factory=dict)  # words by colour
    is_wide: bool = False


@dataclass
class Bars(Chart):
    kind = "bars"
    names_paths: bool = False  # labels that are too long lose their start
    rows: list[tuple[Bar, list[Box], str]] = field(default_factory=list)
    height: int = 14


@dataclass
class Plot(Chart):
    kind = "plot"
    boxes: list[Box] = field(default_factory=list)
    lines: dict[str, str] = field(default_factory=dict)  # points in a 1000 by 1000 box, by colour
    marks: list[tuple[float, float, float, str, str]] = field(default_factory=list)  # x, y, radius, colour and tip
    x_ticks: list[Tick] = field(default_factory=list)
    y_ticks: list[Tick] = field(default_factory=list)
    x_title: str = ""
    height: int = 190
    has_rules: bool = True
    zoom: tuple[str, int, int, bool] | None = None  # its name, its first time, its length, and whether it is zoomed


def bars(
    title: str, rows: Sequence[Bar], words: Callable[[str], str], show: Callable[[float], str] = units.duration
) -> Bars | None:
    rows = [bar for bar in rows if None not in bar.parts.values()]  # no length could stand for unknown
    longest = max((sum(bar.parts.values()) for bar in rows), default=0)
    if longest <= 0:
        return None
    chart = Bars(title)
    for bar in rows:
        boxes, x, total = [], 0.0, sum(bar.parts.values())
        for part, value in bar.parts.items():
            if value > 0:
                share = f" ({units.percent(value / total)})" if len(bar.parts) > 1 else ""
                tip = f"{(bar.full_label or bar.label)[:400]}\n{words(part)}: {show(value)}{share}"
                boxes.append(Box(x, 0, value / longest, 1, part, tip))
                x += value / longest
                chart.legend[part] = words(part)
        chart.rows.append((bar, boxes, bar.remark or show(total)))
    if all(len(bar.parts) == 1 and words(*bar.parts) == bar.label for bar in rows):
        chart.legend = {}
    return chart


def diverging(chart: Bars | None, leftward: str) -> Bars | None:
    """Turns the bars of one colour to the left of a shared zero. Each bar must be one box."""
    if chart:
        boxes = [box for _, own, _ in chart.rows for box in own]
        left, right = (max((b.width for b in boxes if (b.colour == leftward) == side), default=0) for side in (1, 0))
        for box in boxes:
            box.x = (left - box.width * (box.colour == leftward)) / (left + right)
            box.width /= left + right
        chart.legend = {}
    return chart


def columns(title: str, steps: Mapping[int, Parts], words: Callable[[str], str], link: StepLink) -> Plot | None:
    """A stack per step, or the mean of neighbouring steps where there are too many."""
    groups = _grouped(sorted(steps), _MOST_COLUMNS)
    labels = list(dict.fromkeys(part for parts in steps.values() for part in parts))
    stacks = [{part: fmean(steps[step].get(part, 0) for step in group) for part in labels} for group in groups]
    highest = max((sum(stack.values()) for stack in stacks), default=0)
    if highest <= 0:
        return None
    top, y_ticks = _axis(highest, units.duration)
    chart = Plot(title, x_ticks=_step_ticks(groups), y_ticks=y_ticks, is_wide=True)
    slot = 1 / len(groups)
    width = min(slot * 0.76, 0.08)
    for index, (group, stack) in enumerate(zip(groups, stacks, strict=True)):
        drawn = {part: value for part, value in stack.items() if value > 0}
        lines = (f"{words(part)}: {units.duration(value)}" for part, value in drawn.items())
        numbers = group[0] if len(group) == 1 else f"{group[0]}-{group[-1]}"
        tip = "\n".join([f"#{numbers}: {units.duration(sum(stack.values()))}", *lines])
        y = 1.0
        for part, value in drawn.items():
            y -= value / top
            chart.boxes.append(Box((index + 0.5) * slot - width / 2, y, width, value / top, part, tip, link(group[0])))
            chart.legend[part] = words(part)
    return chart


def heat_map(
    title: str, rows: Sequence[tuple[str, Mapping[int, int]]], colour: str, link: Callable[[int, int], str | None]
) -> Plot | None:
    """Workers by steps. Where neighbours share a cell it shows their largest value, so no outlier is lost."""
    groups = _grouped(sorted({step for _, values in rows for step in values}), _MOST_COLUMNS)
    highest = max((value for _, values in rows for value in values.values()), default=None)
    if highest is None:
        return None
    bands = _grouped(range(len(rows)), _MOST_HEAT_ROWS)
    height = len(bands) * (26 if len(bands) <= 12 else 14)
    chart = Plot(title, x_ticks=_step_ticks(groups), height=height, has_rules=False, is_wide=True)
    chart.legend[colour] = f"0 - {units.duration(highest)}"
    width, depth = 1 / len(groups), 1 / len(bands)
    for y, band in enumerate(bands):
        chart.y_ticks.append(((y + 0.5) * depth, _tail(rows[band[0]][0], 9) + "+" * (len(band) > 1)))
        for x, group in enumerate(groups):
            if known := [(rows[row][1][step], row, step) for row in band for step in group if step in rows[row][1]]:
                value, row, step = max(known)
                tip = f"{rows[row][0]}, #{step}\n{units.duration(value)}"
                strength = 0.06 + 0.94 * value / (highest or 1)
                gap = min(0.002, width / 10)
                chart.boxes.append(
                    Box(x * width, y * depth, width - gap, depth - 1 / height, colour, tip, link(row, step), strength)
                )
    return chart


def curve(
    title: str,
    times: Sequence[int],
    series: Mapping[str, tuple[str, Sequence[int | None]]],
    window: tuple[int, int],
    marked: tuple[int, int, str] | None = None,
) -> Plot | None:
    """A step chart of each series within `window`. Each bucket keeps its extremes, so no peak is lost.

    `marked` is the time, level and tooltip of a point to stand out.
    """
    first, length = window[0], max(window[1] - window[0], 1)
    x_all = (np.asarray(times, np.int64) - first) / length
    edges = np.linspace(0, 1, _CURVE_BUCKETS + 1)
    drawn = {}
    for colour, (word, values) in series.items():
        y = np.array(values, float)
        x, y = x_all[~np.isnan(y)], y[~np.isnan(y)]
        inside = slice(max(int(np.searchsorted(x, 0)) - 1, 0), int(np.searchsorted(x, 1, "right")))
        if len(x := x[inside].clip(0)):
            drawn[colour] = (word, x, y[inside])
    if not drawn:
        return None
    lowest = min(0, *(y.min() for _, _, y in drawn.values()))
    height, y_ticks = _axis(max(1, *(y.max() for _, _, y in drawn.values())), units.size, 1024, lowest)
    zero = next(at for at, text in y_ticks if text == units.size(0))
    chart = Plot(title, y_ticks=y_ticks, is_wide=True, height=220)
    chart.x_ticks = time_ticks(length, first)
    for colour, (word, x, y) in drawn.items():
        firsts = np.flatnonzero(np.diff(np.searchsorted(edges, x, "right"), prepend=-1))
        before, after = y[np.maximum(firsts - 1, 0)], y[np.append(firsts[1:], [len(y)]) - 1]
        levels = np.stack([before, np.minimum.reduceat(y, firsts), np.maximum.reduceat(y, firsts), after], 1)
        points = [*zip(np.repeat(x[firsts], 4), levels.ravel(), strict=True), (1, y[-1])]
        texts = [f"{1000 * at:.1f},{1000 * (zero - level / height):.1f}" for at, level in points]
        chart.lines[colour] = " ".join(text for text, last in zip(texts, ["", *texts], strict=False) if text != last)
        chart.legend[colour] = word
    for left, right in zip(edges[:-1:5].tolist(), edges[5::5].tolist(), strict=True):
        peaks = (
            f"{word}: ≤ {units.size(held.max())}"
            for word, x, y in drawn.values()
            if len(held := y[max(np.searchsorted(x, left) - 1, 0) : np.searchsorted(x, right, "right")])
        )
        tip = "\n".join([instant(first + left * length, length / 100), *peaks])
        chart.boxes.append(Box(left, 0, right - left, 1, "other", tip, strength=0))
    if marked and 0 <= (at := (marked[0] - first) / length) <= 1:
        chart.marks.append((at, zero - marked[1] / height, 5, "critical", marked[2]))
    return chart


def over_steps(
    title: str,
    series: Mapping[str, tuple[str, Sequence[tuple[float, float]]]],
    window: tuple[int, int],
    show: Callable[[float], str],
    base: int = 1000,
    ceiling: float | None = None,
) -> Plot | None:
    """A line through each series' steps and values, by colour. A value past `ceiling` is drawn at the top."""
    highest = max((value for _, points in series.values() for _, value in points), default=0)
    if highest <= 0:
        return None
    top, y_ticks = _axis(min(highest, ceiling or highest), show, base)
    first, length = window[0], window[1] - window[0]
    every = next(size for power in range(20) for factor in (1, 2, 5) if (size := factor * 10**power) * 7 >= length)
    steps = range(-(-first // every) * every, window[1] + 1, every)
    chart = Plot(title, x_ticks=[((step - first) / length, f"{step:,}") for step in steps], y_ticks=y_ticks)
    for colour, (word, points) in series.items():
        places = ((1000 * (step - first) / length, 1000 * max(1 - value / top, 0)) for step, value in points)
        chart.lines[colour], chart.legend[colour] = " ".join(f"{x:.1f},{y:.1f}" for x, y in places), word
    return chart


def time_ticks(length: int, first: int = 0) -> list[Tick]:
    """Round times from `first` on."""
    whole, ticks = _axis(length, units.duration)
    step = round(whole / (len(ticks) - 1))
    times = range(-(-first // step) * step, first + length + 1, step)
    return [((time - first) / length, instant(time, step)) for time in times]


def instant(time: float, step: float) -> str:
    """A time with enough digits to tell it from one a `step` away."""
    if abs(time) < 100 * step:
        return units.duration(time)
    scale, unit = (1e9, "s") if abs(time) >= 1e9 else (1e6, "ms") if abs(time) >= 1e6 else (1e3, "us")
    return f"{time / scale:,.{max(math.ceil(math.log10(scale / step)), 0)}f} {unit}"


def _axis(
    highest: float, show: Callable[[float], str], base: int = 1000, lowest: float = 0
) -> tuple[float, list[Tick]]:
    """Rounds the range outwards to whole ticks. Returns its length, and each tick's place from the top."""
    length = highest - lowest
    unit = base ** max(math.floor(math.log(length, base)), 0)
    power = unit * 10.0 ** math.floor(math.log10(length / unit / 5))
    step = max(next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 5 >= length), 1)
    first, last = math.floor(lowest / step), math.ceil(highest / step)
    ticks = [((last - index) / (last - first), show(index * step)) for index in range(first, last + 1)]
    return step * (last - first), ticks


def _grouped(items: Sequence[int], most: int) -> list[Sequence[int]]:
    size = max(-(-len(items) // most), 1)
    return [items[first : first + size] for first in range(0, len(items), size)]


def _step_ticks(groups: list[Sequence[int]]) -> list[Tick]:
    every = -(-len(groups) // _X_TICKS)
    return [((index + 0.5) / len(groups), str(groups[index][0])) for index in range(0, len(groups), every)]


def _tail(text: str, most: int) -> str:
    return text if len(text) <= most else "…" + text[1 - most :]
