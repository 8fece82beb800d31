"""`diff` on steps that share a pattern, and gates that cannot tell."""

import pytest
from gate_statistics import SCENARIOS, failure_rates, settled_share
from support import cli, load, marker, op, write

import stepscope

RAMP = [10_000 + 130 * step for step in range(20)]
EVERY_FOURTH = [18_000 if step % 4 == 3 else 10_000 + step * 7 % 5 * 20 for step in range(20)]
NOISY = [1000, 1180, 870, 1090, 930, 1140, 860, 1010]


def steps(lengths, scale=1, first=0):
    events, at = [], 0
    for number, length in enumerate(lengths, first):
        events += [marker(number, at, round(length * scale)), op("aten::mm", at + 10, round(length * scale) - 20)]
        at += round(length * scale)
    return events


@pytest.mark.parametrize(
    ("before", "after", "first"),
    [
        (RAMP[:11], RAMP[:11], 0),
        (RAMP[:11], RAMP, 0),
        (RAMP[:11], RAMP[2:13], 2),
        (RAMP[:11], RAMP[:11], 500),
        (EVERY_FOURTH[:11], EVERY_FOURTH[:16], 0),
        (EVERY_FOURTH[:14], EVERY_FOURTH[2:17], 300),
    ],
)
def test_a_shared_pattern_hides_no_slowdown_and_makes_none(before, after, first):
    old = load(steps(before))
    assert old.diff(load(steps(after, 1, first)), fail_above="5%", fail_if_unsure=True).passed
    result = old.diff(load(steps(after, 1.2, first)), fail_above="5%")
    [change] = result.rows("change")
    assert (result.passed, change["paired"], change["steps_before"]) == (False, True, change["steps_after"])
    assert change["change_share"] == pytest.approx(0.2, abs=0.005)
    assert sum(row["change_ns"] for row in result.rows("parts")) == change["change_ns"]
    assert result.rows("moved_ops")[0]["change_ns"] == pytest.approx(change["change_ns"], rel=0.01)
    assert "aten::mm" in repr(result)
    assert ("lack of a partner" in repr(result)) == (change["steps_after"] < len(after))


def test_a_stall_among_steps_without_a_partner_is_not_left_out():
    after = [*EVERY_FOURTH[:14], 60_000, *EVERY_FOURTH[15:]]
    result = load(steps(EVERY_FOURTH[:12])).diff(load(steps(after)), fail_above="5%", fail_if_unsure=True)
    assert (result.passed, result.rows("change")[0]["steps_after"]) == (False, 20)


@pytest.mark.parametrize("name", ["independent noise", "drifting machine", "ramp, numbers shifted by 12"])
def test_pairing_adds_no_false_alarms(name):
    unpaired, paired = failure_rates(SCENARIOS[name], 12, 0, 100)
    assert paired <= unpaired + 0.01


@pytest.mark.parametrize("name", ["shared ramp", "accumulation, shifted by 101", "accumulation, 3 runs"])
def test_pairing_catches_what_a_pattern_hid(name):
    unpaired, paired = failure_rates(SCENARIOS[name], 12, 0.1, 40)
    assert unpaired < 0.1 < 0.85 < paired
    assert failure_rates(SCENARIOS[name], 12, 0, 40) == (0, 0)


def test_the_steps_that_are_asked_for_usually_settle_the_gate():
    assert 0.6 < settled_share(SCENARIOS["independent noise"], 10, 120)[0] < 0.85


def test_an_unsure_gate_says_so_in_every_form_and_fails_on_request(tmp_path):
    paths = write(tmp_path / "a.json", steps(NOISY)), write(tmp_path / "b.json", steps(sorted(NOISY)[::2] * 2, 1.1))
    arguments = ("diff", *paths, "--fail-above", "5%")
    [change] = cli(*arguments, "--format", "json").json["tables"]["change"]
    assert (change["passed"], change["ruled_out"], change["more_runs"]) == (True, False, None)
    for flags, status in (([], 0), (["--fail-if-unsure"], 1)):
        for form in ("table", "markdown"):
            result = cli(*arguments, *flags, "--format", form, "-o", tmp_path / "d.html")
            assert result.status == status
            for text in (" ".join(result.out.split()), (tmp_path / "d.html").read_text()):
                assert f"more than 5% is not ruled out. About {change['more_steps']} steps more" in text
    assert cli("diff", *paths, "--fail-above", "50%", "--fail-if-unsure").status == 0
    assert cli("diff", *paths, "--fail-if-unsure").status == 2
    assert cli(*arguments, "--fail-if-unsure", "--allow-inconclusive").status == 2


def test_noise_between_runs_asks_for_runs(tmp_path):
    for side, lengths in (("a", (1000, 1100, 950)), ("b", (1120, 980, 1040))):
        for run, length in enumerate(lengths):
            write(tmp_path / f"{side}/{run}/t.json", steps([length] * 4))
    [change] = stepscope.load(tmp_path / "a").diff(stepscope.load(tmp_path / "b"), fail_above="5%").rows("change")
    assert change["more_steps"] is None
    assert change["more_runs"] > 3


@pytest.mark.parametrize("spoiled", ["a", "b", "ab"])
def test_an_unreadable_rank_makes_the_sides_not_comparable(tmp_path, spoiled):
    for side in "ab":
        for rank in range(2):
            path = tmp_path / side / f"rank{rank}.pt.trace.json"
            write(path, steps([1000] * 4), distributedInfo={"rank": rank, "world_size": 2})
        if side in spoiled:
            path.unlink()
            write(path.with_suffix(".json.gz"), b"\x1f\x8b\x08" + bytes(range(200)))
    arguments = ("diff", tmp_path / "a", tmp_path / "b", "--fail-above", "5%")
    assert not cli(*arguments, "--format", "json").json["tables"]["change"][0]["comparable"]
    assert "files that could not be read" in cli(*arguments).out
    assert cli(*arguments, "--fail-if-unsure").status == 1
