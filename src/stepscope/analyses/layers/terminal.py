"""The layout of `layers`: the model, its blocks, what is out of line, and a grid of layers by blocks."""

from stepscope.analyses.layers.compute import time_column
from stepscope.model.answer import Answer, Row, Table, grouped
from stepscope.model.message import say, term
from stepscope.model.units import duration, percent
from stepscope.render.screen import Screen

_METHODS = {
    "modules": say("the model's modules"),
    "capture": say("the modules in the capture of its graphs"),
    "repetition": say("the repetition of kernels"),
}
_LONGEST_NUMBERS = 40


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    models, column = grouped(answer["model"].rows(), "run", "span"), time_column(answer["layers"])
    if not models:
        screen.line(say("No layers to show."))
    for index, (model, *_) in enumerate(models):
        place = {key: model[key] for key in ("run", "span") if key in model}
        if index:
            screen.line()
        if len(models) > 1:
            screen.recording_title(**place)
        screen.line(
            (say("{count} layers, from {method}", count=model["layers"], method=_METHODS[model["found_by"]]), "bold")
        )
        if (model["passes"] or 0) > 1:
            screen.line(
                (say("Times are sums over the recording: {count:,} whole passes.", count=model["passes"]), "dim")
            )
        types = [_type_cells(row, column) for row in answer["layer_types"].where(**place)]
        screen.grid(
            [[say("type of layer"), term("layers"), say("each takes"), say("which")], *types],
            [False, True, True, False],
        )
        screen.line()
        blocks = [
            [row["block"], duration(row[column]), percent(row["share"])] for row in answer["blocks"].where(**place)
        ]
        time = say("device time") if column == "device_ns" else say("host time")
        screen.grid([[term("block"), time, term("share")], *blocks], [False, True, True])
        screen.line()
        _draw_layers(screen, answer["layers"].where(**place), column, top)
    if models:
        screen.line()
        _draw_outliers(screen, answer["outliers"])
    screen.notes(answer.notes)


def _type_cells(row: Row, column: str) -> list[str]:
    numbers = row["numbers"]
    if len(numbers) > _LONGEST_NUMBERS:
        numbers = numbers[:_LONGEST_NUMBERS].rpartition(",")[0] + ", ..."
    return [row["blocks"] or "-", str(row["layers"]), duration((row[column] or 0) / row["layers"]), numbers]


def _draw_layers(screen: Screen, rows: list[Row], column: str, top: int | None) -> None:
    layers = grouped(rows, "layer")
    inside = [own for own in layers if own[0]["layer"] is not None]
    shown = [*inside[:top], *(own for own in layers if own[0]["layer"] is None)]
    blocks = list(dict.fromkeys(row["block"] for own in shown for row in own))
    grid: list[list[str]] = [[term("layer"), *blocks, term("total")]]
    for own in shown:
        times = {row["block"]: row[column] or 0 for row in own}
        cells = [duration(times[block]) if block in times else "-" for block in blocks]
        label = say("outside") if own[0]["layer"] is None else str(own[0]["layer"])
        grid.append([label, *cells, duration(sum(times.values()))])
    screen.grid(grid, [True] * len(grid[0]))
    if hidden := len(layers) - len(shown):
        screen.line((say("{count:,} more layers: use --top, or --format csv", count=hidden), "dim"))


def _draw_outliers(screen: Screen, outliers: Table) -> None:
    if not len(outliers):
        screen.line(say("No layer is out of line."))
        return
    screen.line((say("Layers out of line"), "bold yellow"))
    screen.table(outliers, None)
