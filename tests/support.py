"""Small synthetic traces, and ways to read them as a user would."""

import contextlib
import io
import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import stepscope
from stepscope.cli.main import main
from stepscope.engine.registry import analyses_of
from stepscope.model.inputs import TIMELINE

ROOT = Path(__file__).resolve().parents[1]
DEMO = ROOT / "examples/demo.pt.trace.json.gz"
CORPUS = ROOT.parent / "shared" / "corpus"
TIMELINE_ANALYSES = analyses_of(TIMELINE)
T0 = 5_000_000_000  # microseconds, far from zero as real times are


def event(category, name, start, duration, tid=1, pid=100, **args):
    """Underscores in argument names stand for spaces."""
    args = {key.replace("_", " "): value for key, value in args.items()}
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": T0 + start,
        "dur": duration,
        "args": args,
    }


def op(name, start, duration, **more):
    return event("cpu_op", name, start, duration, **more)


def annotation(name, start, duration, **more):
    return event("user_annotation", name, start, duration, **more)


def marker(number, start, duration, **more):
    return annotation(f"ProfilerStep#{number}", start, duration, **more)


def frame(name, start, duration, **more):
    return event("python_function", name, start, duration, **more)


def launch(correlation, start, duration=2, name="cudaLaunchKernel", category="cuda_runtime", **more):
    return event(category, name, start, duration, correlation=correlation, **more)


def kernel(name, start, duration, correlation, stream=7, device=0, category="kernel", **more):
    return event(
        category, name, start, duration, stream, device, device=device, stream=stream, correlation=correlation, **more
    )


def training(steps=3):
    """Each 100 us step launches a 30 us matmul at +10 and a 20 us all-reduce that overlaps it by 10."""
    events = []
    for step in range(steps):
        at, ids = step * 100, step * 10
        events += [marker(step + 1, at, 100), op("aten::mm", at + 2, 6), launch(ids + 1, at + 4)]
        events += [
            op("c10d::allreduce_", at + 19, 8),
            annotation("nccl:all_reduce", at + 20, 6),
            launch(ids + 2, at + 22),
        ]
    host = [each for each in events if each["cat"] != "cuda_runtime"]
    device = []
    for call in (each for each in events if each["cat"] == "cuda_runtime"):
        number, at = call["args"]["correlation"], (call["ts"] - T0) // 100 * 100
        work = (
            ("ampere_sgemm_64x64_nn", at + 10, 30, number)
            if number % 10 == 1
            else ("ncclDevKernel_AllReduce", at + 30, 20, number, 20)
        )
        device += [kernel(*work), call]
    return host + device


def kineto(events, **header):
    """The bytes of a trace, spread over lines as Kineto's writer spreads it."""
    fields = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in header.items())
    body = ",\n".join(
        "  {\n    "
        + json.dumps(each)[1:-1].replace(', "ts"', ',\n    "ts"').replace(', "args"', ',\n    "args"')
        + "\n  }"
        for each in events
    )
    text = f'\n{{\n  "schemaVersion": 1,\n{fields}  "traceEvents": [\n{body}\n  ],\n  "traceName": "t[0].json"\n}}\n'
    return text.encode()


def write(path, content, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else kineto(content, **header))
    return path


def load(content, **header):
    """The folder lives as long as the run, which `health` reads again."""
    folder = tempfile.TemporaryDirectory()
    run = stepscope.load(write(Path(folder.name) / "trace.json", content, **header), cache=False)
    run.folder = folder
    return run


@cache
def _database():
    from stepscope.sql.result import connect

    return connect(threads="1")


def rows(run, query):
    """Through a connection to one shared database, since making a database takes far longer than a query."""
    with mock.patch("stepscope.sql.query.connect", return_value=_database().cursor()):
        return [tuple(row.values()) for row in run.sql(query).rows()]


def one(run, query):
    [row] = rows(run, query)
    return row[0] if len(row) == 1 else row


def picked(result, table, *columns):
    return [tuple(row[column] for column in columns) for row in result.rows(table)]


def finding_codes(run):
    return [finding["code"] for finding in run.summary().findings]


def damage(run):
    return {row["kind"]: row["count"] for row in run.summary().rows("damage")}


def checks(run):
    return {row["check"]: row for row in run.summary().rows("checks")}


def strict_json(text):
    def refuse(word):
        raise ValueError(f"{word} is not JSON")

    return json.loads(text.decode("utf-8") if isinstance(text, bytes) else text, parse_constant=refuse)


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return strict_json(self.out)


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue())
