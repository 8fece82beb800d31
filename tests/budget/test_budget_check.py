"""Verdicts: right where a trace can measure a limit, and never a pass where it cannot."""

import json
from xml.etree import ElementTree

import pytest
from support import (
    CORPUS,
    DEMO,
    ROOT,
    T0,
    annotation,
    cli,
    kernel,
    kineto,
    launch,
    load,
    marker,
    op,
    strict_json,
    training,
    write,
)
from synthetic_jobs import Program, planted, save

import stepscope

EVERY_KIND = """
[step_time]
max = "1 s"
[idle]
max = "100%"
[exposed_communication]
max = "100%"
[peak_memory]
max = "1 GiB"
[calls]
operator = "aten::mm"
max = 9
[forbidden_findings]
codes = "low-precision"
[forbidden_events]
patterns = "aten::item"
[sql]
query = "select count(*) from events"
max = "1,000"
"""
A100 = {"deviceProperties": [{"id": 0, "name": "A100", "computeMajor": 8, "computeMinor": 0}]}
ON_CPU = [each for step in range(3) for each in (marker(step, step * 100, 100), op("aten::mm", step * 100 + 1, 90))]


@pytest.fixture
def budget(tmp_path):
    def saved(text):
        (path := tmp_path / "budget.toml").write_text(f"version = 1\n{text}", encoding="utf-8")
        return path

    return saved


@pytest.fixture
def verdict(budget):
    def only_row(run, text):
        result = run.check(budget(text))
        [row] = result.rows()
        assert result.passed is (row["status"] == "passed")
        return row

    return only_row


def allocation(time, size, total=None, on_device=True):
    args = {"Device Type": int(on_device), "Device Id": 0 if on_device else -1, "Addr": time, "Bytes": size}
    args |= {} if total is None else {"Total Allocated": total, "Total Reserved": 2 * total}
    return {"ph": "i", "name": "[memory]", "pid": 100, "tid": 1, "ts": T0 + time, "args": args}


def complete():
    return [allocation(3, 100, 1100), allocation(103, 50, 1150), *training(6)]


@pytest.mark.parametrize(
    ("text", "value", "at", "under"),
    [
        ("[step_time]", 100_000, '"100us"', '"99.999us"'),
        ("[idle]", 0.6, '"60%"', '"59.9%"'),
        ('[idle]\nstatistic = "max"', 60_000, '"60us"', '"59us"'),
        ("[exposed_communication]", 10_000, '"10us"', '"9us"'),
        ("[exposed_communication]", 0.1, '"10%"', '"9%"'),
        ("[peak_memory]", 1150, '"1.15 kB"', '"1 KiB"'),
        ('[peak_memory]\nof = "reserved"', 2300, '"2300 B"', '"2299 B"'),
        ('[peak_memory]\nof = "increase"', 150, '"150 B"', '"149 B"'),
        ('[calls]\noperator = "aten::mm"', 1, 1, 0),
        ('[calls]\nkernel = "*"', 2, 2, 1),
        ('[sql]\nquery = "select max(duration_ns) from steps"', 100_000, '"0.1ms"', 99_999),
    ],
)
def test_a_bound_is_inclusive_and_exact(budget, text, value, at, under):
    twice = "".join(f"[{text.replace(']', ']]', 1)}\nmax = {bound}\n" for bound in (at, under))
    rows = load(complete()).check(budget(twice)).rows()
    assert [(row["status"], row["value"]) for row in rows] == [("passed", value), ("breached", value)]


def test_statistics_and_each_step(budget):
    lengths = [100 + step for step in range(9)] + [200]
    events = [
        each
        for n, length in enumerate(lengths)
        for each in (marker(n, sum(lengths[:n]), length), op("a", sum(lengths[:n]) + 1, 5))
    ]
    run = load([*events, op("b", 10, 1), op("b", 20, 1)])
    text = "".join(f'[[step_time]]\nmax = "1s"\nstatistic = "{each}"\n' for each in ("median", "mean", "p90", "p99"))
    text += "".join(
        f'[[calls]]\noperator = "b"\n{more}\n' for more in ("max = 1", "min = 1", 'max = 1\nstatistic = "mean"')
    )
    rows = run.check(budget(text)).rows()
    assert [row["value"] for row in rows] == [104_500, 113_600, 108_000, None, 2, 0, 0.2]
    assert [row["status"] for row in rows[3:]] == ["unmeasured", "breached", "breached", "passed"]


WITHOUT_KERNELS = [each for each in training() if each["cat"] != "kernel"]
HOST_SIDE_ONLY = [each for each in WITHOUT_KERNELS if each["cat"] != "cuda_runtime"]
ONE_KERNEL_LOST = [
    *training(),
    *(each for n in range(9) for each in (launch(50 + n, 160 + 3 * n), kernel("k", 170 + n, 1, 50 + n))),
][:-1]
ALL_PARTIAL = [*training(), *(launch(100 + step, step * 100 + 60) for step in range(3))]
OVERLONG = [*training(), launch(90, 1), kernel("stuck", 5, 900_000, 90)]


@pytest.mark.parametrize(
    ("events", "text", "says"),
    [
        ([op("a", 0, 5)], '[step_time]\nmax = "1s"', "profiler.step()"),
        ([op("a", 0, 5)], '[calls]\noperator = "a"\nmax = 9', "profiler.step()"),
        ([], '[forbidden_events]\npatterns = "a"', "no event"),
        (ALL_PARTIAL, '[step_time]\nmax = "1s"', "only in part"),
        (ALL_PARTIAL, '[forbidden_findings]\ncodes = "host-bound"', "partial"),
        (OVERLONG, '[idle]\nmax = "99%"', "impossible"),
        (ON_CPU, '[step_time]\nmax = "1s"\nmode = "decode"', "serving"),
        (ON_CPU, '[idle]\nmax = "99%"', "ProfilerActivity.CUDA"),
        (ON_CPU, '[exposed_communication]\nmax = "1s"', "No collective"),
        (HOST_SIDE_ONLY, '[exposed_communication]\nmax = "1s"', "ProfilerActivity.CUDA"),
        (HOST_SIDE_ONLY, '[forbidden_findings]\ncodes = "exposed-communication"', "ProfilerActivity.CUDA"),
        (WITHOUT_KERNELS, '[step_time]\nmax = "1s"', "Device time is unknown"),
        (WITHOUT_KERNELS, '[forbidden_events]\npatterns = "mine"', "`kinds`"),
        (WITHOUT_KERNELS, '[forbidden_findings]\ncodes = "any"', "trusted"),
        (ON_CPU, '[peak_memory]\nmax = "1GB"', "profile_memory=True"),
        ([*training(), allocation(3, 8)], '[peak_memory]\nmax = "1GB"', "increase"),
        ([*ON_CPU, allocation(3, 8, 8, False)], '[peak_memory]\nmax = "1GB"', 'on = "host"'),
        ([*ON_CPU, allocation(3, 8, 8, False)], '[peak_memory]\nmax = "1GB"\non = "host"', "increase"),
        (ON_CPU, '[calls]\noperator = "aten::mn"\nmax = 0', "nearest name is `aten::mm`"),
        (ON_CPU, '[calls]\nkernel = "*"\nmax = 9', "ProfilerActivity.CUDA"),
        ([*ON_CPU, op("unknown", 95, 1)], '[calls]\noperator = "aten::mm"\nmax = 1', "trace_handler"),
        ([*ON_CPU, op("unknown", 95, 1)], '[forbidden_events]\npatterns = "a"', "trace_handler"),
        (ONE_KERNEL_LOST, '[calls]\nkernel = "k"\nmax = 8', "1 launch"),
        (ONE_KERNEL_LOST, '[forbidden_events]\npatterns = "*gemv*"', "1 launch"),
        (ON_CPU, '[forbidden_events]\npatterns = "cudaDeviceSynchronize"', "ProfilerActivity.CUDA"),
        (ON_CPU, '[forbidden_events]\npatterns = "Memcpy DtoH*"', "ProfilerActivity.CUDA"),
        (ON_CPU, '[forbidden_events]\npatterns = "a"\nkinds = ["python"]', "with_stack=True"),
        (ON_CPU, '[forbidden_events]\npatterns = "ATen::mm"', "`aten::mm`"),
        (training(), '[forbidden_events]\npatterns = "aten::mm"\nkinds = "kernel"', "kind `op`"),
        (ON_CPU, '[forbidden_findings]\ncodes = "host-sync"', "ProfilerActivity.CUDA"),
        (ON_CPU, '[forbidden_findings]\ncodes = "memory-growth"', "profile_memory=True"),
        (ON_CPU, '[forbidden_findings]\ncodes = "straggler"', "all ranks"),
        (ON_CPU, '[forbidden_findings]\ncodes = "input-pipeline"', "host-bound"),
        (ON_CPU, '[forbidden_findings]\ncodes = "cpu-fallback"', "fallbacks"),
        (ON_CPU, '[sql]\nmax = 1\nquery = "select max(id) from events where false"', "NULL"),
        (ON_CPU, '[sql]\nmax = 1\nquery = "select 1 where false"', "no row"),
        (ON_CPU, '[sql]\nmax = 1\nquery = "select 0 from events"', "several rows"),
        (ON_CPU, "[sql]\nmax = 1\nquery = \"select '0'\"", "cannot be compared"),
        (ON_CPU, '[sql]\nmax = 1\nquery = "select count(*) from memory"', "profile_memory=True"),
        (ON_CPU, "[sql]\nmax = 1\nquery = \"select count(*) from events where name like 'nccl%'\"", "needs = []"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_measured_fails_and_says_why(verdict, events, text, says):
    row = verdict(load(events), text)
    assert (row["status"], row["value"]) == ("unmeasured", None)
    assert says in row["detail"]


@pytest.mark.parametrize(
    ("events", "text", "status"),
    [
        (ONE_KERNEL_LOST, '[calls]\nkernel = "k"\nmax = 9', "passed"),
        (ONE_KERNEL_LOST, '[calls]\nkernel = "k"\nmax = 7', "breached"),
        (WITHOUT_KERNELS, '[forbidden_events]\npatterns = "aten::item"', "passed"),
        (ON_CPU, '[idle]\nmax = "10%"\non = "host"', "passed"),
        ([*ON_CPU, allocation(3, 8, 8, False)], '[peak_memory]\nmax = "7 B"\non = "host"', "breached"),
        (
            [*ON_CPU, {**allocation(3, 8), "name": "[OutOfMemory]"}],
            '[forbidden_events]\npatterns = "[OutOfMemory]"',
            "breached",
        ),
        (ON_CPU, '[sql]\nequals = 0\nneeds = []\nquery = "select count(*) from memory"', "passed"),
        (ON_CPU, '[sql]\nequals = "aten::mm"\nquery = "select min(name) from events"', "breached"),
        (ON_CPU, '[sql]\nequals = true\nquery = "select count(*) = 6 from events"', "passed"),
    ],
)
def test_what_is_missing_matters_only_if_it_could(verdict, events, text, status):
    assert verdict(load(events), text)["status"] == status


@pytest.mark.parametrize("harm", ["cut", "garbage", "unread", "empty"])
def test_nothing_passes_once_data_is_lost(tmp_path, budget, harm):
    folder, text = (
        tmp_path / "run",
        kineto(
            [each for each in complete() if "sgemm" not in each["name"]]
            + [kernel("k", 100 * n + 10, 30, 10 * n + 1) for n in range(6)],
            **A100,
        ),
    )
    write(folder / "rank0.pt.trace.json", text)
    path = budget(EVERY_KIND.replace("[sql]", "[[sql]]") if harm == "cut" else EVERY_KIND.partition("[sql]")[0])
    assert stepscope.load(folder).check(path).passed
    middle = text.index(b"  {", len(text) // 2)
    harmed = {
        "cut": text[:-400],
        "garbage": text[:middle] + b"[1, 2],\n" + text[middle:],
        "unread": b"\x1f\x8b\x08 no",
        "empty": b"",
    }
    write(folder / "rank1.pt.trace.json", harmed[harm])
    outcome = cli("check", folder, "--budget", path, "--format", "json")
    assert outcome.status == 1
    assert {row["status"] for row in strict_json(outcome.out)["tables"]["limits"]} == {"unmeasured"}


def test_a_breach_in_what_is_left_of_a_cut_file_stands(verdict):
    assert verdict(load(kineto(training())[:-400]), '[forbidden_events]\npatterns = "aten::*"')["status"] == "breached"


def test_the_worst_worker_decides_and_recordings_are_apart(tmp_path, budget, verdict):
    for run, extra in (("good", 0), ("bad", 2)):
        for rank in range(3):
            events = [*ON_CPU, *(op("aten::item", 192 + 2 * n, 1) for n in range(extra * (rank == 1) + (rank == 0)))]
            write(tmp_path / "logs" / run / f"r{rank}.json", events, distributedInfo={"rank": rank, "world_size": 3})
    runs, text = stepscope.load(tmp_path / "logs"), '[calls]\noperator = "aten::item"\nmax = 1'
    found = {row["run"]: (row["status"], row["worker"], row["value"]) for row in runs.check(budget(text)).rows()}
    assert found == {"good": ("passed", "rank 0", 1), "bad": ("breached", "rank 1", 2)}
    assert runs.check(budget(text), steps=0).passed
    chosen = runs.check(budget(text), run="bad", rank=[0, 2])
    assert (chosen.passed, chosen.notes) == (True, ["Only 2 of the 3 ranks of bad were checked."])
    assert (
        verdict(runs.select(run="bad"), '[sql]\nquery = "select count(*) from traces"\nper = "recording"\nequals = 3')[
            "value"
        ]
        == 3
    )


@pytest.mark.parametrize("code", ["input-pipeline", "host-sync", "straggler"])
def test_a_planted_fault_breaches(tmp_path, verdict, code):
    text = f'[forbidden_findings]\ncodes = ["{code}"]'
    assert verdict(stepscope.load(save(planted(code, 1), tmp_path / "bad")), text)["status"] == "breached"
    assert verdict(stepscope.load(save(Program(1, ranks=2), tmp_path / "good")), text)["status"] == "passed"


@pytest.mark.parametrize(
    "query",
    ["copy (select 1) to '{0}/out.csv'", "from '{0}/secret.csv'", "select size from read_text('{0}/secret.csv')"],
)
def test_a_query_reaches_no_file(tmp_path, budget, query):
    (tmp_path / "secret.csv").write_text("a\n1\n")
    with pytest.raises(stepscope.StepscopeError, match=r"line 4: the query failed"):
        load(ON_CPU).check(budget(f"[sql]\nmax = 9\nquery = {json.dumps(query.format(tmp_path))}"))
    assert not (tmp_path / "out.csv").exists()


def test_junit_is_valid_whatever_the_names_and_never_stale(tmp_path, budget):
    trace = write(tmp_path / "a&<b" / "t.json", [*ON_CPU, annotation("]]><x \x1b[2J\uffff", 5, 1)])
    text = (
        '[[step_time]]\nmax = "1s"\nname = "\\u0000\\"<"\n' * 2
        + '[idle]\nmax = "1%"\n[forbidden_events]\npatterns = "*<x*"'
    )
    report = tmp_path / "new" / "junit.xml"
    outcome = cli("check", trace, "--budget", budget(text), "--junit", report, "--top", "1")
    assert (outcome.status, "\x1b" in outcome.out, "\0" in outcome.out) == (1, False, False)
    root = ElementTree.parse(report).getroot()
    assert (root.get("tests"), root.get("failures"), root[0].get("name")) == ("4", "2", "a&<b span 0")
    assert len({case.get("name") for case in root.iter("testcase")}) == 4
    assert [each.get("type") for each in root.iter("failure")] == ["unmeasured", "breached"]
    assert cli("check", tmp_path / "absent", "--budget", budget(text), "--junit", report).status == 2
    assert ElementTree.parse(report).getroot().get("errors") == "1"
    assert cli("check", trace, "--budget", budget(text), "--junit", trace).status == 2
    assert strict_json(trace.read_bytes())["traceEvents"]


def test_formats_languages_and_statuses(tmp_path, budget):
    command = (
        "check",
        write(tmp_path / "t.json", ON_CPU),
        "--budget",
        budget('[step_time]\nmax = "1s"\n[idle]\nmax = "1%"'),
    )
    assert "The check failed: 1 passed, 1 unmeasured." in cli(*command).out
    assert "无法测量" in cli(*command, "--lang", "zh").out
    cut = cli(*command, "--format", "csv", "--lang", "zh", "--top", "1")
    assert (cut.status, cut.out.splitlines()[1].startswith("step_time,passed,100 us,至多 1.00 s")) == (1, True)
    budget('[step_time]\nmax = "1s"')
    assert cli(*command).status == 0


def test_the_example_breaches_for_its_loader():
    rows = stepscope.load(DEMO).check(ROOT / "examples/budget.toml").rows()
    assert [row["limit"] for row in rows if row["status"] != "passed"] == [
        "step_time",
        "forbidden_findings input-pipeline",
    ]


@pytest.mark.corpus
def test_figures_are_those_of_the_other_commands(budget):
    run = stepscope.load(CORPUS / "kineto-tb-2021-06/resnet50_num_workers_4")
    text = '[step_time]\nmax = "1s"\n[idle]\nmax = "1%"\n[calls]\noperator = "aten::add_"\nstatistic = "mean"\nmax = 1'
    step, idle, calls = (row["value"] for row in run.check(budget(text)).rows())
    summary = run.summary()
    assert step == summary.rows("step_time")[0]["median_ns"]
    assert [idle] == [row["share"] for row in summary.rows("breakdown") if row["part"] == "idle"]
    assert [round(calls * 6)] == [row["calls"] for row in summary.rows("ops") if row["name"] == "aten::add_"]
