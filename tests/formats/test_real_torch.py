"""What the installed PyTorch really writes."""

import pytest
import torch
from support import DEMO, ROOT, cli, damage, rows
from torch.profiler import ProfilerActivity, profile, record_function

import stepscope
from stepscope.testing import assert_highlighted


@pytest.mark.parametrize("python_exporter", [False, True])
def test_names_and_metadata_that_break_the_export(tmp_path, python_exporter):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, with_stack=True) as profiler:
        profiler.add_metadata("note", 'a "b"')
        profiler.add_metadata_json("empty", "")
        with record_function('load "x.bin"'):
            eval(compile("(lambda: torch.ones(8).sum())()", '{"k": "v"}', "eval"))
    if python_exporter and torch.__version__ < "2.13":
        pytest.skip("this torch has no Python exporter")
    profiler.export_chrome_trace(
        str(path := tmp_path / "t.json"), **{"use_python_export": True} if python_exporter else {}
    )
    run = stepscope.load(path)
    assert rows(run, "select name from events where kind = 'annotation'") == [('load "x.bin"',)]
    assert rows(run, 'select 1 from events where name = \'{"k": "v"}(1): <lambda>\'')
    assert rows(run, "select value from metadata where key in ('note', 'empty') order by key") == [
        ("null",),
        (r'"a \"b\""',),
    ]
    assert rows(run, "select 1 from memory where size_bytes = 32")
    assert set(damage(run)) == ({"bad-value"} if python_exporter else {"bad-value", "unescaped-quote"})


@pytest.mark.parametrize("training", [False, True])
def test_a_loop_without_markers_gets_its_steps(tmp_path, training):
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 3)
    model = torch.nn.Sequential(torch.nn.Embedding(5, 8), model)
    optimizer = torch.optim.Adam(model.parameters())
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        tokens = torch.randint(5, (2, 4))
        for _ in range(6):
            loss = model(tokens).sum()
            if training:
                loss.backward()
                optimizer.step()
    profiler.export_chrome_trace(str(path := tmp_path / "t.json"))
    per_step = "select count(*) from events where name = 'aten::embedding' group by step"
    assert rows(stepscope.load(path), per_step) == [(1,)] * 6


def test_the_demo():
    outcome = cli("summary", DEMO, "--source-root", ROOT)
    title, _, place, *rest = outcome.out.splitlines()
    assert ("[input-pipeline]" in title, place.split(":")[0].strip()) == (True, "examples/train.py")
    assert_highlighted("\n".join(rest[:2]), "np.median(self.bursts[index], axis=0)")
    assert "over 5 steps" in outcome.out
