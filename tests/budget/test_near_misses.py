"""Forbidden patterns that nearly fit a real name."""

import pytest
from support import cli, training, write

from stepscope.budget.near_misses import near_miss

COPY, NCCL = "Memcpy DtoD (Device -> Device)", "ncclDevKernel_AllReduce"
NAMES = ["aten::item", "aten::copy_", "aten::bmm", "aten::conv2d", "cudaStreamSynchronize", COPY, NCCL]


@pytest.mark.parametrize(
    ("meant", "patterns"),
    [
        ("aten::item", ["aten::itme", "aten::iten", "aten:item", "aten::itemm", "item", "^aten::item$"]),
        ("aten::copy_", ["aten::copy"]),
        ("cudaStreamSynchronize", ["*Synchronise", "cudaStreamSyncronize", "cuda.*Synchronize", "%Synchronize"]),
        (COPY, ["Memcpy DtoD", "Memcopy DtoD*"]),
        (NCCL, ["*NCCL*", "nccl", "*AllRedcue*"]),
        (None, ["aten::mm", "aten::conv3d", "Memcpy DtoH*", "cudaDeviceSynchronize", "aten::nonzero", "*", "[", "::"]),
    ],
)
def test_slips_are_told_from_other_names(meant, patterns):
    assert {each: near_miss(each, NAMES) for each in patterns} == dict.fromkeys(patterns, meant)


def test_a_near_miss_passes_with_a_warning(tmp_path):
    trace = write(tmp_path / "t.json", training())
    budget = write(tmp_path / "b.toml", b'version = 1\n[forbidden_events]\npatterns = ["*AllRedcue*", "aten::item"]')
    arguments = ("check", trace, "--budget", budget)
    misspelt, absent = cli(*arguments, "--format", "json").json["tables"]["limits"]
    assert (misspelt["status"], absent["warning"]) == ("passed", None)
    assert NCCL in misspelt["warning"]
    assert "Warning: `*AllRedcue*`" in cli(*arguments, "--junit", tmp_path / "r.xml").out
    assert "<system-err>`*AllRedcue*`" in (tmp_path / "r.xml").read_text()
