"""A server's iterations by mode, by load and by batch size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median, median_low

from stepscope.analyses.inference.replicas import place, replicas_of
from stepscope.analyses.inference.tables import BETWEEN_TOKENS, ITERATIONS, LOAD, MODES, SERVING, TABLES
from stepscope.analyses.inference.worker import Worker, worker_of
from stepscope.analyses.step_statistics import tails
from stepscope.knowledge import serving_marks
from stepscope.model.answer import Answer, Row, grouped
from stepscope.model.message import say, term
from stepscope.model.subject import Subject
from stepscope.model.units import counted, percent, share_of

_STAGES = ("ramp-up", "steady", "ramp-down")
_MOST_BATCH_SIZES = 10
_NOTABLE_EMPTY = 0.05


def per_trace(subject: Subject) -> Worker:
    return worker_of(subject)


def merge(parts: Sequence[Worker]) -> Answer:
    if not (workers := [part for part in parts if part.rows]):
        return Answer.empty(
            TABLES,
            say(
                "No iterations of a language model were found. They come from the marks of vLLM, SGLang or "
                "TensorRT-LLM, or from `generate()`."
            ),
        )
    replicas = replicas_of(workers)
    leaders = [_without_token_times(each[0]) if _is_pipeline(each) else each[0] for each in replicas]
    rows = [row for leader in leaders for row in leader.rows]
    whole = sum(row["duration_ns"] for row in rows)
    modes = [(mode, _having(leaders, "mode", mode)) for mode in (*serving_marks.MODES, None)]
    stages = [(stage, _having(leaders, "stage", stage)) for stage in _STAGES]
    tables = [
        MODES.table(_mode(mode, having, whole) for mode, having in modes if having),
        SERVING.table([_serving(leaders, rows, whole)], replicas=len(replicas), workers=len(workers)),
        LOAD.table(_stage(stage, having) for stage, having in stages if having),
        BETWEEN_TOKENS.table(_between_tokens(rows)),
        ITERATIONS.table(rows),
    ]
    notes = [*(note for leader in leaders for note in leader.notes), *_notes(replicas, rows)]
    return Answer(tables, [*dict.fromkeys(notes)], needs_all_workers=True)


def _is_pipeline(replica: list[Worker]) -> bool:
    return any(place(worker, "pp") for worker in replica)


def _without_token_times(worker: Worker) -> Worker:
    unknown = dict.fromkeys(("between_tokens_ns", "stall_ns", "is_stalled"))
    return replace(worker, rows=[row | unknown for row in worker.rows])


def _having(leaders: list[Worker], key: str, value: str | None) -> list[Worker]:
    """Each with only those iterations. A rank may run empty ones to keep in step with its peers."""

    def is_wanted(row: Row) -> bool:
        return row.get(key) == value and (key != "mode" or row["requests"] != 0)

    return [replace(each, rows=rows) for each in leaders if (rows := [*filter(is_wanted, each.rows)])]


def _timed(rows: Sequence[Row]) -> list[Row]:
    whole = [row for row in rows if row["set_aside"] != "partial"]
    return [row for row in whole if not row["set_aside"]] or whole


def _known(rows: Iterable[Row], column: str) -> list[int]:
    return [value for row in rows if (value := row.get(column)) is not None]


def _total(rows: Sequence[Row], column: str) -> int | None:
    return serving_marks.known_sum(*(row[column] for row in rows))


def _rate(leaders: list[Worker], column: str) -> float | None:
    rate = 0.0
    for leader in leaders:
        rows = _timed(leader.rows)
        # A recording that starts among decodes lacks the end of the one before its first.
        if len(rows) > 2 and rows[0]["iteration"] == 0 and rows[0]["mode"] == "decode":
            rows = rows[1:]
        tokens, time = _total(rows, column), sum(row["duration_ns"] for row in rows)
        if tokens is None or not time:
            return None
        if leader.side_by_side_ns:
            time = min(time, leader.side_by_side_ns)
        rate += tokens * 1e9 / time
    return rate


def _throughput(leaders: list[Worker]) -> Row:
    rows = [row for leader in leaders for row in leader.rows]
    return {
        "iterations": len(rows),
        "tokens": _total(rows, "tokens"),
        "tokens_per_second": _rate(leaders, "tokens"),
        "decode_tokens_per_second": _rate(leaders, "decode_tokens"),
    }


def _median(values: list[int]) -> int | None:
    return round(median(values)) if values else None


def _spread(values: list[int]) -> Row:
    ordered = sorted(values)
    return tails(ordered) | {"median_ns": _median(ordered), "max_ns": max(ordered, default=None)}


def _mode(mode: str | None, leaders: list[Worker], whole: int) -> Row:
    rows = [row for leader in leaders for row in leader.rows]
    requests, replayed = _known(rows, "requests"), [row for row in rows if "graph_share" in row]
    return _throughput(leaders) | {
        "mode": mode,
        "median_ns": _median(_known(_timed(rows), "duration_ns")),
        "min_requests": min(requests, default=None),
        "max_requests": max(requests, default=None),
        "kv_length": _median(_known(rows, "kv_length")),
        "time_share": share_of(_total(rows, "duration_ns"), whole),
        "graph_share": share_of(
            round(sum(row["graph_share"] * row["kernel_ns"] for row in replayed)), _total(replayed, "kernel_ns")
        ),
    }


def _serving(leaders: list[Worker], rows: list[Row], whole: int) -> Row:
    waits, gaps = _spread(_known(_token_rows(rows), "between_tokens_ns")), _known(rows, "gap_ns")
    stalled, missed = [row for row in rows if row.get("is_stalled")], _known(rows, "missed_graph")
    may_stall = bool(_known(rows, "is_stalled"))
    return _throughput(leaders) | {
        "between_tokens_ns": waits["median_ns"],
        "p99_between_tokens_ns": waits["p99_ns"],
        "max_between_tokens_ns": waits["max_ns"],
        "gap_ns": _median(gaps),
        "gap_share": share_of(min(sum(gaps), whole), whole) if gaps else None,
        "stalled_iterations": len(stalled) if may_stall else None,
        "stall_ns": serving_marks.known_sum(*(row.get("stall_ns") for row in stalled)) if may_stall else None,
        "missed_graphs": sum(missed) if missed else None,
        "waiting_ns": _total(rows, "waiting_ns"),
    }


def _stage(stage: str, leaders: list[Worker]) -> Row:
    sizes = [row["decode_requests"] for leader in leaders for row in leader.rows if row["decode_requests"]]
    return _throughput(leaders) | {
        "stage": stage,
        "duration_ns": max(sum(row["duration_ns"] for row in leader.rows) for leader in leaders),
        "requests": median_low(sizes) if sizes else None,
    }


def _token_rows(rows: list[Row]) -> list[Row]:
    return _timed([row for row in rows if row.get("between_tokens_ns") is not None])


def _between_tokens(rows: list[Row]) -> Iterator[Row]:
    """A row for each batch size or, where there are many, for those up to each power of two."""
    rows = _token_rows(rows)
    is_binned = len(set(_known(rows, "decode_requests"))) > _MOST_BATCH_SIZES
    sized = [(row["decode_requests"] or 0, row) for row in rows]
    binned = [row | {"bin": (size - 1).bit_length() if size and is_binned else size or -1} for size, row in sized]
    for same in grouped(sorted(binned, key=lambda row: row["bin"]), "bin"):
        sizes = _known(same, "decode_requests")
        yield _spread(_known(same, "between_tokens_ns")) | {
            "min_requests": min(sizes, default=None),
            "max_requests": max(sizes, default=None),
            "iterations": len(same),
        }


def _is_still_filling(rows: list[Row]) -> bool:
    sizes = [size for size in _known(rows, "decode_requests") if size]
    return len(set(sizes)) > 3 and sizes == sorted(sizes) and sizes.count(sizes[-1]) <= len(sizes) / len(set(sizes)) + 1


def _why_graphs_were_missed(rows: list[Row]) -> Iterator[str]:
    for same in grouped((row for row in rows if "missed_graph" in row), "mode"):
        unit = "token" if all(row["tokens"] for row in same) else "request"
        missed, kept = ([row[f"{unit}s"] or 0 for row in same if row["missed_graph"] == flag] for flag in (True, False))
        if missed and kept and min(missed) > max(kept) > 0:
            yield say(
                "Each {mode} iteration that missed its graph had {least} or more; none that replayed one had over "
                "{most:,}. Capture larger graphs: vLLM's `max_cudagraph_capture_size`, or SGLang's "
                "--cuda-graph-max-bs.",
                mode=term(same[0]["mode"]),
                least=counted(min(missed), "token") if unit == "token" else counted(min(missed), "request"),
                most=max(kept),
            )


def _notes(replicas: list[list[Worker]], rows: list[Row]) -> Iterator[str]:
    if any(len(replica) > 1 for replica in replicas):
        yield say("Workers that ran the same batches are taken as one replica, and their tokens count once.")
    if len(replicas) > 1:
        yield say("Tokens and rates are the sum over {replicas}.", replicas=counted(len(replicas), "replica"))
    empty = share_of(sum(row["duration_ns"] for row in rows if row["requests"] == 0), _total(rows, "duration_ns"))
    if empty and empty >= _NOTABLE_EMPTY:
        yield say(
            "Iterations with no requests take {share} of the time, and are in no mode. A data-parallel rank runs "
            "them to keep in step with its peers: check how requests are spread.",
            share=percent(empty),
        )
    yield from _why_graphs_were_missed(rows)
    if any(map(_is_pipeline, replicas)):
        yield say("A pipeline has several batches in flight, so the time between a request's tokens is unknown.")
    if any(_is_still_filling(replica[0].rows) for replica in replicas):
        yield say("No decoding batch lasted: it was still growing when the recording ended. Record later, under load.")
    if aside := sum(bool(row["set_aside"]) for row in rows):
        yield say("Set aside as slow at an edge of the recording, or partial: {n}.", n=counted(aside, "iteration"))
    yield say(
        "A trace does not show the time that requests spend queued or on the network, so it cannot give the time to "
        "first token. Rates are those under the profiler."
    )
