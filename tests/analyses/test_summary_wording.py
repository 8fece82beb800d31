"""What `summary` says of several recordings, of a server's steps and of a measured saving."""

import synthetic_jobs
from support import annotation, cli, kernel, launch, marker, op, write

import stepscope


def summary(path):
    return " ".join(cli("summary", path).out.split())


def test_several_recordings_show_each_finding_once_and_every_conclusion(tmp_path):
    healthy = synthetic_jobs.Program(seed=1, layers=10)
    for name, load_us in (("a", 20_000), ("b", 30_000), ("c", 100)):
        synthetic_jobs.save(healthy.but(load_us=load_us), tmp_path / name)
    text = summary(tmp_path)
    assert text.count("[input-pipeline]") == text.count("The loader is called") == 1
    assert "In a, span 0; b, span 0. The figures are those of b, span 0." in text
    assert "Fix: " in text
    assert "No findings" in text.partition("In c, span 0: ")[2]


def test_a_servers_steps_are_its_marked_iterations(tmp_path):
    names = ["step[EXTEND bs=1]", *["step[DECODE bs=1]"] * 4]
    events = [each for n, name in enumerate(names) for each in (annotation(name, n * 50, 50), op("mm", n * 50 + 1, 48))]
    text = summary(write(tmp_path / "t.json", events))
    assert "iterations that the server marked" in text
    assert "repetition" not in text


def test_the_page_calls_a_stalls_saving_measured(tmp_path):
    events, at = [], 0
    for step in range(1, 9):
        events += [marker(step, at, length := 510_000 if step == 4 else 10_000), op("aten::mm", at + 1, 4)]
        events += [launch(step, at + 2), kernel("gemm", at + 10, 9900, step)]
        events += [annotation("save_checkpoint", at + 10_000, 500_000)] * (step == 4)
        at += length
    stepscope.load(write(tmp_path / "t.json", events)).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "as measured and averaged over the steps" in page
    assert "as predicted by replay" not in page
