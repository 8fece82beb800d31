"""Ordered expectations: on text beside torch's own, and on traces."""

import random
import re
from collections import Counter

import pytest
import torch
from support import CORPUS, annotation, kernel, kineto, launch, load, one, op, training, write

import stepscope
from stepscope.testing import FileCheck, assert_highlighted, listing


def failure(checks, subject, **options):
    with pytest.raises(AssertionError) as raised:
        checks.run(subject, **options)
    return str(raised.value)


def verdict(kind, chain, text, error):
    checks = kind()
    for verb, *arguments in chain:
        getattr(checks, verb)(*arguments)
    try:
        checks.run(text)
    except error:
        return False
    return True


def random_check(draw):
    verb = draw.choice(["check", "check_next", "check_same", "check_not", "check_count", "check_dag", "check_regex"])
    text = "".join(draw.choices("aaabbbcé\n", k=draw.choice([1, 1, 2])))
    if verb == "check_count":
        count = draw.randrange(4)
        return verb, text, count, count == 0 or draw.random() < 0.5
    return verb, text


def test_verdicts_on_text_are_torchs():
    draw, seen = random.Random(0), Counter()
    for _ in range(6000):
        text = "".join(draw.choices("aaabbbcé \n\n", k=draw.randrange(24)))
        chain = [random_check(draw) for _ in range(draw.randint(1, 4))]
        # These patterns are literal, and torch loses its place after one that is not first.
        literal = chain[:1] + [(verb.removesuffix("_regex"), *rest) for verb, *rest in chain[1:]]
        expected = verdict(torch.testing.FileCheck, literal, text, RuntimeError)
        assert verdict(FileCheck, chain, text, AssertionError) == expected, (chain, text)
        seen.update((verb, expected) for verb, *_ in chain)
    assert len(seen) == 14
    assert min(seen.values()) > 100


@pytest.mark.parametrize(
    ("chain", "text", "ours"),
    [
        ([("check_regex", "[0-9]+"), ("check", "x")], "1x and more", True),
        ([("check_regex", "a+"), ("check", "a")], "aaaa", False),
        ([("check", "xxxx"), ("check_regex", "b"), ("check", "x")], "xxxxb", False),
        ([("check_regex", "^b$")], "a\nb\nc", True),
    ],
)
def test_where_regular_expressions_differ_from_torchs(chain, text, ours):
    assert verdict(FileCheck, chain, text, AssertionError) is ours
    assert verdict(torch.testing.FileCheck, chain, text, RuntimeError) is not ours


def test_graphs_are_read_as_their_text():
    scripted = torch.jit.CompilationUnit("def f(x):\n  return x.cos().sin()\n").f
    for graph in (scripted.graph, torch.fx.symbolic_trace(lambda x: x.cos().sin()).graph):
        FileCheck().check("cos").check_next("sin").run(graph)
        assert "too early" in failure(FileCheck().check("return").check("= "), graph)


TEXT = "load x\n\tconv2d 中 y\nrelu y\nrelu z\nstore z\n"


@pytest.mark.parametrize(
    ("chain", "words", "underlined"),
    [
        (lambda c: c.check("load").check("conv3d"), "(check 2 of 2): it is not found after", ["load", "conv2d"]),
        (lambda c: c.check("STORE"), "is similar, on line 5", ["store"]),
        (lambda c: c.check("store").check("relu"), "too early, on line 4", ["store", "relu"]),
        (lambda c: c.check("load").check_next("relu"), "is later, on line 3", ["load", "relu"]),
        (lambda c: c.check("中").check_same("z"), "not on the same line", ["中", "z"]),
        (lambda c: c.check("store z\n").check_next("x"), "no next line", ["store z", "x"]),
        (lambda c: c.check("x").check_not("y").check("store"), "It is here, on line 2", ["x", "y"]),
        (lambda c: c.check_count("relu", 3), "only 2 of 3", ["relu"]),
        (lambda c: c.check_count("relu", 1, exactly=True), "there are 2", ["relu"]),
        (lambda c: c.check("y").check_dag("store").check_dag("load"), "check_dag('load') failed", ["y", "load"]),
        (lambda c: c.check("relu").check_regex(r"conv\dd"), "too early", ["relu", "conv2d"]),
        (lambda c: c.check("qqq"), "Nothing else resembles it", []),
    ],
)
def test_a_failure_shows_where_matching_stopped_and_the_nearest_candidate(chain, words, underlined):
    message = failure(chain(FileCheck()), TEXT)
    assert words in message
    for text in underlined:
        assert_highlighted(message, text)


def test_a_failure_stays_short_and_stays_text():
    message = failure(FileCheck().check("here").check("needle"), "x" * 10**6 + "\x1b[2Jhere" + "y" * 10**6 + "\n\x07")
    assert len(message) < 1000
    assert all(line.isprintable() for line in message.split("\n"))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: FileCheck().run("text"), "no checks"),
        (lambda: FileCheck().check(""), "takes some text"),
        (lambda: FileCheck().check_not(3), "takes some text"),
        (lambda: FileCheck().check_count("a", 0), "cannot fail"),
        (lambda: FileCheck().check_count("a", -1), "whole number"),
        (lambda: FileCheck().check_count("a", True), "whole number"),
        (lambda: FileCheck().check_regex("("), "not a regular expression"),
        (lambda: FileCheck().check("a").run("a", kind="op"), "read as text"),
        (lambda: FileCheck().check_not("aten::mm").run(__file__), "is also a path"),
        (lambda: FileCheck().check("a").run(load(training()), kind="ops"), "no kind 'ops'"),
        (lambda: FileCheck().check("a").run(load(training()), order="name"), "order is"),
    ],
)
def test_a_check_that_says_nothing_is_refused(mistake, words):
    with pytest.raises(stepscope.StepscopeError, match=words):
        mistake()


@pytest.mark.parametrize("subject", [None, b"a", ["a"]])
def test_other_subjects_are_refused(subject):
    with pytest.raises(TypeError, match="runs on text"):
        FileCheck().check_not("x").run(subject)


def assert_lines(run, lines, **options):
    FileCheck().check_regex(rf"\A{re.escape(''.join(line + chr(10) for line in lines))}\Z").run(run, **options)


# The second operator begins before the first one's kernel has run.
QUEUED = [
    kernel("gemm", 40, 5, 1),
    op("aten::relu", 20, 9, tid=2),
    launch(1, 2),
    op("aten::mm", 0, 10, Input_Dims=[[2, 3], [3, 4]]),
    annotation("forward", 0, 10),
]
FORWARD, MM, LAUNCH, RELU, GEMM = (
    "annotation forward on thread 1",
    "op aten::mm [[2, 3], [3, 4]] on thread 1",
    "runtime cudaLaunchKernel on thread 1",
    "op aten::relu on thread 2",
    "kernel gemm on device 0 stream 7",
)


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ({}, [FORWARD, MM, LAUNCH, RELU, GEMM]),
        ({"order": "launch"}, [FORWARD, MM, LAUNCH, GEMM, RELU]),
        ({"order": "launch", "kind": ["op", "kernel"]}, [MM, GEMM, RELU]),
        ({"kind": "op"}, [MM, RELU]),
        ({"track": "device 0 *"}, [GEMM]),
        ({"track": "thread 1"}, [FORWARD, MM, LAUNCH]),
        ({"outermost": True}, [FORWARD, RELU, GEMM]),
        ({"outermost": True, "kind": "op,runtime"}, [MM, RELU]),
    ],
)
def test_the_lines_of_a_trace(options, lines):
    assert_lines(load(QUEUED), lines, **options)


def test_chosen_steps_and_paths(tmp_path):
    path = write(tmp_path / "t.json", training(3))
    FileCheck().check_count("sgemm", 3, exactly=True).run(path)
    checks = FileCheck().check("ProfilerStep#2").check_count("sgemm", 1, exactly=True)
    checks.run(stepscope.load(path).select(steps=2))
    assert "there are 2" in failure(checks, path)


def test_every_trace_must_pass_alone(tmp_path):
    write(tmp_path / "a.json", [op("first", 0, 1), op("second", 2, 1)], distributedInfo={"rank": 0})
    write(tmp_path / "b.json", [op("first", 0, 1)], distributedInfo={"rank": 1})
    checks = FileCheck().check("first").check("second")
    assert "b.json (rank 1)" in failure(checks, tmp_path)
    checks.run(stepscope.load(tmp_path, rank=0))


def test_a_name_cannot_pose_as_two_events():
    assert_lines(load([op("a\nop b\x1b", 0, 1)]), [r"op a\nop b\x1b on thread 1"])


def test_what_the_trace_cannot_show_does_not_pass(tmp_path):
    absent = FileCheck().check_not("gemm")
    assert "Its kinds are op; its tracks are thread 1" in failure(absent, load([op("a", 0, 1)]), kind="kernel")
    assert "no event" in failure(absent, load(QUEUED), track="thread 9")

    cut = load(kineto([op("a", 0, 1), op("b", 2, 1), op("gemm", 4, 1)]).partition(b"gemm")[0])
    FileCheck().check("op a").check("op b").run(cut)
    assert "events were lost" in failure(absent, cut)

    untimed = load([op("a", 0, 1), {**op("gemm", 0, 1), "ts": None}])
    FileCheck().check("op a").run(untimed)
    assert "has no time" in failure(absent, untimed)

    write(tmp_path / "good.pt.trace.json", [op("a", 0, 1)])
    write(tmp_path / "bad.pt.trace.json.gz", b"\x1f\x8b\x08 not gzip")
    assert "bad.pt.trace.json.gz" in failure(absent, tmp_path)


def test_too_much_text_is_refused_before_it_is_made(monkeypatch):
    monkeypatch.setattr(listing, "MAX_CHARACTERS", 60)
    with pytest.raises(stepscope.StepscopeError, match="the limit is 60"):
        FileCheck().check("aten::mm").run(load(QUEUED))
    FileCheck().check("gemm").run(load(QUEUED), kind="kernel")


@pytest.mark.corpus
def test_counts_in_a_real_gpu_trace_are_those_of_sql():
    run = stepscope.load(CORPUS / "kineto-tb-2021-06/resnet50_num_workers_4")
    for kind in ("op", "kernel"):
        count = one(run, f"select count(*) from events where kind = '{kind}'")
        FileCheck().check_count("\n", count, exactly=True).run(run, kind=kind)
    convolution = FileCheck().check("op aten::cudnn_convolution ").check("cudaLaunchKernel").check_next("kernel ")
    convolution.check_same("on device 0 stream 7").run(run, order="launch")
