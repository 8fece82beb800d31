"""Predictions against the step that was measured once the change was really made."""

import json
from pathlib import Path

import pytest

import stepscope

PAIRS = sorted((Path(__file__).parents[1] / "fixtures" / "pairs").glob("*.json"))


def test_the_pairs_are_there_and_doing_nothing_would_fail_most():
    facts = [json.loads(path.read_text()) for path in PAIRS]
    assert sum(abs(each["before_ns"] / each["after_ns"] - 1) > 0.2 for each in facts) >= 9


@pytest.mark.parametrize("pair", PAIRS, ids=lambda path: path.stem)
def test_a_prediction_is_close_to_the_rerun_and_its_range_holds_it(pair):
    facts = json.loads(pair.read_text())
    result = stepscope.load(pair.with_suffix("")).whatif(**facts["whatif"])
    (verdict,) = result.rows("verdict")
    assert verdict["predicted_low_ns"] <= facts["after_ns"] <= verdict["predicted_high_ns"]
    assert verdict["predicted_ns"] == pytest.approx(facts["after_ns"], rel=0.1)
    assert verdict["trusted"]
