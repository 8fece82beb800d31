"""Which charts each analysis gets. One that is not named here gets its tables alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from heapq import nlargest
from statistics import fmean

import numpy as np

from stepscope.model import units
from stepscope.model.answer import Answer, Table
from stepscope.render.page import charts
from stepscope.render.page.charts import Bar, Chart
from stepscope.render.page.links import link_of
from stepscope.render.page.context import Row, Setting

Figures = Iterator[Chart | None]

_TOP = 10
_MOST_SIDES = 16
_MOST_CURVES = 8
_STEP_PARTS = {f"{part}_ns": part for part in ("compute", "communication", "copy", "unrecorded", "idle")}
_PHASE_PARTS = {
    f"{part.replace('-', '_')}_ns": part for part in ("data-loading", "forward", "backward", "optimizer", "other")
}


def figures(name: str, answer: Answer, setting: Setting) -> list[Chart]:
    drawn = [chart for chart in _FIGURES.get(name, lambda *_: iter(()))(answer, setting) if chart]
    narrow = [chart for chart in drawn if not chart.is_wide]
    if len(narrow) % 2:
        narrow[-1].is_wide = True
    return drawn


def _parts(row: Row, parts: dict[str, str]) -> dict[str, float]:
    return {part: row[column] for column, part in parts.items() if row[column] is not None}


def _by(rows: Iterable[Row], *keys: str) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row.get(key) for key in keys)].append(row)
    return list(groups.values())


def _largest(table: Table, values: Sequence[float | None]) -> list[Row]:
    top = nlargest(_TOP, range(len(table)), key=[value or 0 for value in values].__getitem__)
    return [{key: each[index] for key, each in table.columns.items()} for index in top]


def _ranking(
    title: str,
    table: Table,
    column: str,
    colour: str | Callable[[Row], str],
    setting: Setting,
    *,
    show: Callable[[float], str] = units.duration,
    rows: Sequence[Row] | None = None,
) -> Chart | None:
    """The named rows with the most of one column."""
    if rows is None:
        rows = [row for row in _largest(table, table.columns[column]) if row[column]]
    bars = [
        Bar(
            row.get("short_name") or row["name"] or "-",
            {colour if isinstance(colour, str) else colour(row): row[column]},
            link_of(table.schema.name, row, setting)[1],
            row["name"],
        )
        for row in rows[:_TOP]
    ]
    chart = charts.bars(title, bars, setting.label, show)
    return chart and (replace(chart, legend={}) if isinstance(colour, str) else chart)


def _totals(title: str, table: Table, key: str, column: str, setting: Setting) -> Chart | None:
    """A bar for each value of an enumerated column, in its own colour."""
    totals: dict[str, int] = defaultdict(int)
    for part, value in zip(table.columns[key], table.columns[column], strict=True):
        if part:
            totals[part] += value or 0
    whole = sum(totals.values())
    bars = [
        Bar(setting.label(part), {part: total}, remark=f"{units.duration(total)} · {units.percent(total / whole)}")
        for part, total in sorted(totals.items(), key=lambda pair: -pair[1])[:_TOP]
        if total > 0
    ]
    return charts.bars(title, bars, setting.label)


def _per_step(title: str, table: Table, parts: dict[str, str], setting: Setting) -> Chart | None:
    steps, place, counts = np.unique(np.array(table.columns["step"], int), return_inverse=True, return_counts=True)
    means = (np.bincount(place, [value or 0 for value in table.columns[column]]) / counts for column in parts)
    rows = zip(steps.tolist(), *(each.tolist() for each in means), strict=True)
    stacks = {step: dict(zip(parts.values(), times, strict=True)) for step, *times in rows}
    chart = charts.columns(title, stacks, setting.label, lambda step: setting.timeline(step=step))
    if chart:
        chart.x_title = setting.t("step")
        owners = (table.columns[key] for key in ("trace_id", "device_id") if key in table.columns)
        if (sides := len(set(zip(*owners, strict=True)))) > 1:
            chart.remark = setting.t("The mean of {count} workers or devices.", count=sides)
    return chart


def _per_side(title: str, bars: list[Bar], setting: Setting, first_by: str | None = None) -> Chart | None:
    """Past a screenful, those with the most of one part, or else the longest."""
    count = len(bars)
    if count > _MOST_SIDES:
        bars = sorted(bars, key=lambda bar: -bar.parts.get(first_by or "", sum(bar.parts.values())))[:_MOST_SIDES]
    chart = charts.bars(title, bars, setting.label)
    if chart and count > _MOST_SIDES:
        chart.remark = setting.t("The largest {shown} of {count}.", shown=_MOST_SIDES, count=count)
    return chart


def _summary(answer: Answer, setting: Setting) -> Figures:
    rows = answer["breakdown"].rows()
    is_lone = len(setting.workers) < 2
    on_devices = [row for row in rows if row["device_id"] is not None]
    on_hosts = [row for row in rows if row["device_id"] is None]
    titled = {
        setting.t("The mean step, on each device"): on_devices,
        setting.t("The mean step, on each host"): on_hosts,
    }
    for title, own in ({setting.t("Where the mean step goes"): rows} if is_lone else titled).items():
        bars = [
            Bar(setting.side(side[0]), {row["part"]: row["mean_ns"] for row in side})
            for side in _by(own, "trace_id", "device_id")
        ]
        if isinstance(chart := _per_side(title, bars, setting), charts.Bars):
            yield replace(chart, is_wide=is_lone, height=30 if len(bars) <= 4 else 18)
    yield _ranking(setting.t("Top kernels, in total"), answer["kernels"], "total_ns", _family, setting)
    ops = answer["ops"]
    if any(ops.columns["device_self_ns"]):
        yield _ranking(setting.t("Operators by device self time"), ops, "device_self_ns", "operators", setting)
    else:
        yield _ranking(setting.t("Operators by host self time"), ops, "host_self_ns", "operators", setting)


def _family(row: Row) -> str:
    return row["family"] or "compute"


def _steps(answer: Answer, setting: Setting) -> Figures:
    has_unrecorded = any(answer["steps"].columns["unrecorded_ns"])
    parts = {column: part for column, part in _STEP_PARTS.items() if part != "unrecorded" or has_unrecorded}
    yield _per_step(setting.t("Each step"), answer["steps"], parts, setting)


def _phases(answer: Answer, setting: Setting) -> Figures:
    yield _totals(setting.t("On the host, per step"), answer["phases"], "phase", "host_per_step_ns", setting)
    yield _totals(setting.t("On the device, per step"), answer["phases"], "phase", "device_per_step_ns", setting)
    yield _per_step(setting.t("Each step on the host"), answer["host_steps"], _PHASE_PARTS, setting)
    yield _per_step(setting.t("Each step on the device"), answer["device_steps"], _PHASE_PARTS, setting)


def _ops(answer: Answer, setting: Setting) -> Figures:
    ops = answer["ops"]
    yield _ranking(setting.t("Operators by device self time"), ops, "device_self_ns", "operators", setting)
    yield _ranking(setting.t("Operators by host self time"), ops, "host_self_ns", "operators", setting)


def _kernels(answer: Answer, setting: Setting) -> Figures:
    yield _ranking(setting.t("Top kernels, in total"), answer["kernels"], "total_ns", _family, setting)
    yield _totals(setting.t("Kernel time by family"), answer["kernels"], "family", "total_ns", setting)


def _modules(answer: Answer, setting: Setting) -> Figures:
    table = answer["modules"]
    for side, title in (
        ("device", setting.t("Modules by device self time")),
        ("host", setting.t("Modules by host self time")),
    ):
        parts = {f"{side}_self_ns": "forward", f"backward_{side}_self_ns": "backward"}
        rows = _largest(
            table, [sum(filter(None, times)) for times in zip(*map(table.columns.__getitem__, parts), strict=True)]
        )
        bars = [Bar(row["name"], _parts(row, parts), setting.timeline(find=row["name"]), row["path"]) for row in rows]
        yield charts.bars(title, bars, setting.label)


def _memory(answer: Answer, setting: Setting) -> Figures:
    peaks = sorted(answer["peaks"].rows(), key=lambda row: (row["device_id"] is None, -(row["allocated_bytes"] or 0)))
    for index, peak in enumerate(peaks[:_MOST_CURVES]):
        chart = _memory_curve(answer["curve"], peak, f"curve{index}", setting)
        if chart and len(peaks) > _MOST_CURVES:
            chart.remark = setting.t("The largest {shown} of {count}.", shown=_MOST_CURVES, count=len(peaks))
        yield chart
    for peak in peaks[:1]:
        alive = answer["at_peak"].where(trace_id=peak["trace_id"], device_id=peak["device_id"])
        for by, title in (
            ("operator", setting.t("Alive at the peak, by operator")),
            ("module", setting.t("Alive at the peak, by module")),
        ):
            rows = [row for row in alive if row["by"] == by]
            title = f"{title} ({setting.side(peak)})"
            if by == "operator" or len(rows) > 1:
                yield _ranking(title, answer["at_peak"], "size_bytes", "memory", setting, show=units.size, rows=rows)


def _memory_curve(table: Table, peak: Row, name: str, setting: Setting) -> Chart | None:
    owners = zip(table.columns["trace_id"], table.columns["device_id"], table.columns["time_ns"], strict=True)
    side = peak["trace_id"], peak["device_id"]
    rows = [index for index, owner in enumerate(owners) if owner[:2] == side and owner[2] is not None]
    if not rows:
        return None
    times, allocated, reserved, change = (
        [table.columns[column][row] for row in rows]
        for column in ("time_ns", "allocated_bytes", "reserved_bytes", "change_bytes")
    )
    series = {"other": (setting.t("reserved"), reserved), "memory": (setting.t("allocated"), allocated)}
    if not any(reserved):
        del series["other"]
    if not any(allocated):
        series["memory"] = (setting.t("change since the start"), change)
    asked = [setting.state(f"{name}.{edge}") or "" for edge in ("from", "to")]
    is_zoomed = all(edge.removeprefix("-").isdecimal() and len(edge) < 20 for edge in asked)
    first, last = (min(max(int(edge), times[0]), times[-1]) for edge in asked) if is_zoomed else (times[0], times[-1])
    chart = charts.curve(
        setting.t("Memory over time ({side})", side=setting.side(peak)),
        times,
        series,
        (first, last),
    )
    if chart:
        chart.x_title = setting.t("time from {start} after the first record", start=units.duration(first - times[0]))
        chart.x_title = chart.x_title if first > times[0] else setting.t("time from the first record")
        chart.zoom = (name, first, last - first, is_zoomed) if setting.address else None
    return chart


def _idle(answer: Answer, setting: Setting) -> Figures:
    rows = answer["idle"].rows()
    yield _totals(setting.t("Idle time by cause, in total"), answer["idle"], "cause", "idle_ns", setting)
    if len(sides := _by(rows, "trace_id", "device_id")) > 1:
        bars = [Bar(setting.side(side[0]), {row["cause"]: row["idle_ns"] for row in side}) for side in sides]
        yield _per_side(setting.t("Idle time of each device"), bars, setting)


def _comms(answer: Answer, setting: Setting) -> Figures:
    sides = _by(answer["overlap"].rows(), "trace_id", "device_id")
    has_several_devices = len(sides) > len({side[0]["trace_id"] for side in sides})

    def name(row: Row) -> str:
        if row["rank"] is None or has_several_devices:
            return setting.side(row, with_device=has_several_devices)
        return setting.t("rank {rank}", rank=row["rank"])

    heat = charts.heat_map(
        setting.t("Exposed communication, by rank and step"),
        [(name(side[0]), {row["step"]: row["exposed_ns"] for row in side}) for side in sides],
        "communication",
        lambda side, step: setting.timeline(trace=sides[side][0]["trace_id"], step=step),
    )
    remark = setting.t(
        "Stronger is longer. A rank that is faint while its peers are not is the one that they wait for."
    )
    yield heat and replace(heat, x_title=setting.t("step"), remark=remark)
    parts = {"compute_ns": "compute", "overlap_ns": "overlap", "exposed_ns": "communication", "other_ns": "idle"}
    words = {"compute": setting.t("compute alone"), "overlap": setting.t("both at once")}
    words |= {"communication": setting.t("communication alone"), "idle": setting.t("neither")}
    means = [{part: fmean(row[column] for row in side) for column, part in parts.items()} for side in sides]
    bars = [
        Bar(name(side[0]), mean | {"compute": mean["compute"] - mean["overlap"]})
        for side, mean in zip(sides, means, strict=True)
    ]
    yield _per_side(setting.t("Overlap in the mean step"), bars, _wording(setting, words), "communication")
    parts = {"transfer_ns": "communication", "wait_ns": "wait", "unmatched_ns": "other"}
    words = {"communication": setting.t("transfer"), "wait": setting.t("waiting"), "other": setting.t("not matched")}
    if any(answer["collectives"].columns["missing_ranks"]):
        words["communication"] = setting.t("transfer or waiting")
    bars = [Bar(name(row), _parts(row, parts)) for row in answer["workers"].rows()]
    yield _per_side(setting.t("Transfer against waiting, in total"), bars, _wording(setting, words), "wait")


def _wording(setting: Setting, words: dict[str, str]) -> Setting:
    return replace(setting, words=words)


def _stragglers(answer: Answer, setting: Setting) -> Figures:
    rows = answer["ranks"].rows()
    for column, title in (
        ("caused_ns", setting.t("How long each worker kept a peer waiting")),
        ("waited_ns", setting.t("How long each worker waited")),
    ):
        bars = [Bar(setting.side(row, with_device=False), {"wait": row[column] or 0}) for row in rows]
        chart = _per_side(title, bars, _wording(setting, {"wait": setting.t("waiting")}))
        yield chart and replace(chart, legend={})


def _engines(answer: Answer, setting: Setting) -> Figures:
    parts = {"exposed_ns": "compute", "overlapped_ns": "overlap"}
    words = {"compute": setting.t("alone"), "overlap": setting.t("beside another engine"), "other": setting.t("busy")}
    setting = _wording(setting, words)

    def split(row: Row) -> dict[str, float]:
        return _parts(row, parts) or {"other": row["busy_ns"] or 0}

    rows = answer["engines"].rows()
    has_sides = len(_by(rows, "trace_id", "device_id")) > 1
    bars = [Bar(f"{setting.side(row)} · " * has_sides + row["engine"], split(row)) for row in rows]
    yield _per_side(setting.t("Busy time of each engine"), bars, setting)
    nodes = _largest(answer["nodes"], answer["nodes"].columns["busy_ns"])
    bars = [Bar(row["name"] or "-", split(row), link_of("nodes", row, setting)[1]) for row in nodes]
    yield charts.bars(setting.t("The busiest nodes"), bars, setting.label)


def _path(answer: Answer, setting: Setting) -> Figures:
    yield _totals(setting.t("The path by cause"), answer["causes"], "cause", "time_ns", setting)
    yield _ranking(setting.t("The path by operator"), answer["operators"], "time_ns", "operators", setting)


def _overview(answer: Answer, setting: Setting) -> Figures:
    words = {"utilisation": setting.t("Utilisation"), "sm_efficiency": setting.t("Estimated SM efficiency")}
    words |= {"occupancy": setting.t("Estimated occupancy"), "tensor_core_share": setting.t("Time on matrix units")}
    for row in answer["utilisation"].rows(4):
        bars = [
            Bar(word, {"compute": row[key], "idle": max(1 - row[key], 0)}, remark=units.percent(row[key]))
            for key, word in words.items()
            if row[key] is not None
        ]
        labels = {"compute": setting.t("used"), "idle": setting.t("not used")}
        chart = charts.bars(setting.side(row), bars, labels.__getitem__, units.percent)
        yield chart and replace(chart, remark=row["name"] or "", legend={})


def _whatif(answer: Answer, setting: Setting) -> Figures:
    words = {"other": setting.t("measured"), "step": setting.t("replayed"), "compute": setting.t("predicted")}
    for row in answer["verdict"].rows(1):
        times = zip(words, (row["measured_ns"], row["replayed_ns"], row["predicted_ns"]), strict=True)
        bars = [Bar(words[colour], {colour: time}) for colour, time in times if time is not None]
        if row["trusted"]:
            low, high = units.duration(row["predicted_low_ns"]), units.duration(row["predicted_high_ns"])
            spread = setting.t("{time} ({low} to {high})", time=units.duration(row["predicted_ns"]), low=low, high=high)
            bars[-1] = replace(bars[-1], remark=spread)
        else:
            del bars[-1]
        chart = charts.bars(setting.t("The step, before and after"), bars, words.__getitem__)
        if chart and row["speedup"]:
            speedup, error = f"{row['speedup']:.2f}", units.percent(row["replay_error"])
            chart.remark = setting.t("{speedup} times as fast. Replay error: {error}.", speedup=speedup, error=error)
        elif chart and not row["trusted"]:
            chart.remark = setting.t("No prediction is drawn, since the replay is not trusted.")
        yield chart


_FIGURES: dict[str, Callable[[Answer, Setting], Figures]] = {
    "summary": _summary,
    "steps": _steps,
    "phases": _phases,
    "ops": _ops,
    "kernels": _kernels,
    "modules": _modules,
    "memory": _memory,
    "idle": _idle,
    "comms": _comms,
    "stragglers": _stragglers,
    "engines": _engines,
    "path": _path,
    "overview": _overview,
    "whatif": _whatif,
}
