"""A short seeded share of `make fuzz`."""

import numpy as np
import pytest
import sanitized
from cases import TARGETS
from exercise import exercise, try_case
from support import ROOT


@pytest.mark.parametrize(("harness", "count"), [("scanner", 1500), ("wire", 1500), ("opcodes", 300), ("loops", 3000)])
def test_native_code_keeps_its_promises_under_the_sanitizers(harness, count, tmp_path):
    outcome = sanitized.seeded_pass(harness, count, tmp_path)
    assert outcome.returncode == 0, f"on {tmp_path / 'last-input'}:\n{outcome.stderr}"
    assert outcome.stdout == f"{count} inputs\n"


@pytest.mark.parametrize("target", TARGETS)
def test_a_spoiled_file_is_answered_or_refused(target):
    loaded = [try_case(target, seed) for seed in range(4)]
    assert any(loaded), "the faults are too coarse to get past the reader's door"


@pytest.mark.parametrize(
    ("fault", "error"),
    [(lambda: [][0], IndexError), (lambda: np.int64(2**62) * 4, RuntimeWarning), (lambda: bytes(1 << 60), MemoryError)],
)
def test_a_fault_while_reading_is_a_find(fault, error, monkeypatch):
    monkeypatch.setattr("stepscope.derive.pipeline.nest", lambda *_: fault())
    with pytest.raises(error):
        exercise(ROOT / "examples/demo.pt.trace.json.gz")
