"""Traces that are extreme in one way. Sizes are modest, so these count calls and bytes; bench/awkward.py has times."""

import importlib.util
import pickle
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
from awkward_inputs import INPUTS
from support import ROOT, TIMELINE_ANALYSES, annotation, cli, frame, kernel, launch, load, marker, op, write

import stepscope
from stepscope.analyses.engines import compute as engines
from stepscope.analyses.idle import compute as idle
from stepscope.analyses.inference import replicas
from stepscope.analyses.inference.worker import Worker
from stepscope.analyses.kernels import compute as kernels
from stepscope.analyses.merging import largest_first, totalled
from stepscope.formats.pytorch import kineto
from stepscope.knowledge import (
    fusions,
    generated_names,
    kernel_names,
    layer_names,
    operator_costs,
    pytorch_names,
    rule_search,
    tensor_cores,
)
from stepscope.model.answer import Schema, Table
from stepscope.model.arrays import distinct
from stepscope.model.columns import computed
from stepscope.model.intervals import Intervals
from stepscope.model.kinds import Family, Kind
from stepscope.model.texts import Texts
from stepscope.model.trace import Events
from stepscope.render import screen
from stepscope.replay import graph

_spec = importlib.util.spec_from_file_location("awkward_shapes", ROOT / "bench" / "awkward_shapes.py")
shapes = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(shapes)

MANY = 12_000
DEEP = 1_500  # past Python's stack
US = 1000


def loaded(folder, shape, size):
    return stepscope.load(shapes.write_shape(folder / f"{shape}-{size}.json", shape, size), cache=False)


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or real(*given))
    return calls


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_every_answer_fits_a_screen(tmp_path, shape):
    run = loaded(tmp_path, shape, DEEP if shape.startswith("deep-") else 120)
    for name in set(TIMELINE_ANALYSES) - {"whatif"}:
        lines = str(getattr(run, name)()).replace(str(tmp_path), "").splitlines()  # a path is never cut
        assert 0 < len(lines) <= (40 if name == "summary" else 70), name
        assert max(map(len, lines)) <= 120, name


def test_many_kernel_names_are_classified_by_their_words_and_shortened_only_if_shown(tmp_path, monkeypatch):
    classified, shortened = spy(monkeypatch, kernel_names, "family_of"), spy(monkeypatch, kernels, "short_name")
    asked = spy(monkeypatch, kernels, "uses_tensor_cores")
    events = [
        kernel(f"void ns::{('sgemm', 'softmax')[n % 2]}_{n}<float>(int)", n * n, n + 1, n + 1) for n in range(MANY)
    ]
    path = write(tmp_path / "trace.json", events)
    for command in ("summary", "kernels"):
        assert re.search(rf"softmax_{MANY - 1} +softmax +1 +12", cli(command, path, "--no-cache").out)
    assert stepscope.load(path, cache=False).summary().rows("step_time")
    assert 0 < len(classified) < MANY / 5
    assert 0 < len(shortened) + len(asked) < 100
    rows = cli("kernels", path, "--no-cache", "--format", "json").json["tables"]["kernels"]
    assert [(row["short_name"], row["family"], row["tensor_cores"], row["total_ns"]) for row in rows] == [
        (f"softmax_{n}", "softmax", None, (n + 1) * US) if n % 2 else (f"sgemm_{n}", "matmul", False, (n + 1) * US)
        for n in reversed(range(MANY))
    ]


def test_many_operator_names_keep_their_roles_and_totals(tmp_path, monkeypatch):
    asked = spy(monkeypatch, pytorch_names, "role_of_operator")
    monkeypatch.setitem(kineto._ROLE_OF_NAME, Kind.OP, pytorch_names.role_of_operator)
    run = loaded(tmp_path, "operator-names", MANY)
    assert 0 < len(asked) < MANY / 10
    totals = {row["name"]: row["host_total_ns"] for row in run.ops().rows() if row["name"] != "aten::mm"}
    assert totals == {f"lib::op_{n}": (7 + n % 3) * US for n in range(MANY)}


@pytest.mark.parametrize(
    "classifier",
    [
        kernel_names.family_of,
        operator_costs.costed_family,
        pytorch_names.kind_on_host,
        pytorch_names.role_of_operator,
        pytorch_names.role_of_call,
        pytorch_names.role_of_frame,
    ],
)
def test_classifying_by_words_changes_no_class(classifier):
    words = ["c", "d::", "all", "to_fp", "miopensp", "s", "cudnn", "im", "col", "ProfilerStep#", "aten::conv", "d", "é"]
    words += ["aten::mm", "aten::conv2d"]
    words += ["MulBackward", "execute_context_", "cudaLaunchKernel", "nn.Module: ", "1", "2", "3", "4", "10", "0" * 17]
    choose = random.Random(0)
    names = ["".join(choose.choices(words, k=choose.randint(1, 5))) for _ in range(MANY)]
    texts, column = Texts.of(names), np.arange(MANY)
    expected = [classifier(name) for name in names]
    assert texts.classify_by_words(column, classifier).tolist() == expected
    assert len(set(expected)) > 1


def test_many_names_get_the_verdicts_that_each_would_alone(monkeypatch):
    rules = [*(rule for _, rule in kernel_names._FAMILY_RULES), *(rule for rule, _ in tensor_cores._RULES)]
    words = [*sorted(set(re.findall(r"[a-z0-9_]{2,}", " ".join(rules)))), *"<>()_sh7é" * 20, "flashinfer::"]
    choose = random.Random(0)
    names = ["".join(choose.choices(words, k=choose.randint(1, 3))) for _ in range(MANY // 2)] + [
        "flashinfer::émergestate"
    ]
    families = [*map(kernel_names.family_of, names)]
    verdicts = [{True: 1, False: 0, None: -1}[tensor_cores.uses_tensor_cores(name)] for name in names]
    alone = spy(monkeypatch, kernel_names, "family_of"), spy(monkeypatch, tensor_cores, "uses_tensor_cores")
    assert kernel_names.families_of(names) == families
    assert tensor_cores.tensor_core_verdicts(Texts.of(names), np.arange(len(names))).tolist() == verdicts
    assert (len(set(families)), len(set(verdicts)), alone) == (len(Family) - 1, 3, ([], []))


@pytest.mark.parametrize(
    ("classifier", "signs"), [(fusions.step_of, fusions.STEP_SIGNS), (tensor_cores.uses_tf32, tensor_cores.TF32_SIGNS)]
)
def test_screening_by_signs_loses_no_class(classifier, signs):
    rules = [*(rule for _, rule in (*fusions._LIBRARY_STEPS, *fusions._EAGER_STEPS)), tensor_cores._WITH]
    words = [
        *sorted(set(re.findall(r"[a-z0-9_]{2,}", " ".join(rules)))),
        *["AT::native", "TF32", "xf32", "_s_mx_", "é"] * 5,
    ]
    choose = random.Random(0)
    names = ["".join(choose.choices(words, k=choose.randint(1, 3))) for _ in range(MANY // 2)]
    found = rule_search.screened(classifier, signs, names)
    assert found == [*map(classifier, names)]
    assert 0 < found.count(0) < len(names)


def test_many_names_get_the_cues_that_each_would_alone():
    rules = " ".join(rule.pattern for _, rule in layer_names._RULES)
    words = [*sorted(set(re.findall(r"[a-z0-9_]{2,}", rules))), *"<>()_é\n" * 10, "gemm", "nccl", "triton_red_"]
    choose = random.Random(0)
    names = ["".join(choose.choices(words, k=choose.randint(1, 3))) for _ in range(MANY // 2)]
    cues = layer_names.cues_of(names)
    assert cues == [*map(layer_names.cue_of, names)]
    assert len(set(cues)) > 12


def test_no_rule_that_is_applied_by_words_spells_a_long_number():
    tables = (pytorch_names._OPERATOR_ROLES, pytorch_names._CALL_ROLES, pytorch_names._FRAME_ROLES)
    rules = [rule for table in tables for rule in table.values()]
    rules += [rule for _, rule in kernel_names._FAMILY_RULES] + [rule.pattern for rule in operator_costs.RULES]
    assert [rule for rule in rules if re.search(r"\d{3}", rule)] == []


def stable_names(names):
    pool, place = generated_names.stable_names(Texts.of(names), np.arange(len(names)))
    return pool.take(place)


def hashed_names(count):
    """Hashes, and what only looks like one, between every kind of neighbour."""
    choose = random.Random(0)
    words = [
        "_",
        "_",
        ".",
        "<",
        " ",
        "0x",
        "G",
        "g",
        "é",
        "k",
        "triton_poi",
        "fusion",
        "bf16bf16",
        "f32f32f32",
        "7",
        "0d1d2d3d",
    ]

    def word():
        digits = choose.choice(["0123456789abcdef"] * 4 + ["0123456789", "abcdef"])
        return choose.choice([choose.choice(words), "".join(choose.choices(digits, k=choose.choice([7, 8, 9, 32])))])

    return ["".join(word() for _ in range(choose.randint(0, 4))) for _ in range(count)]


def test_only_whole_hashes_are_blanked():
    names = hashed_names(3000)
    rule = r"(?<![0-9A-Za-z])(?!bf16|f16|f32|f64|f8)(?=[0-9a-f]*\d)(?=[0-9a-f]*[a-f])[0-9a-f]{8,}(?![0-9A-Za-z])"
    expected = [
        re.sub(rule, lambda found: ("0" if found[0] < "a" else "e0").ljust(len(found[0]), "e"), name) for name in names
    ]
    assert Texts.of(names).with_hashes_blanked().take(np.arange(len(names))) == expected != names


def test_many_hashed_names_are_made_stable_as_each_would_be():
    names = [*hashed_names(MANY), "x" * 5000 + "_0a1b2c3d"]
    assert stable_names(names) == [*map(generated_names.stable_name, names)]


@pytest.mark.parametrize("types", ["bf16bf16", "f32f32f32", "f16f16f32", "bf16bf16f32", "f64f64f64"])
def test_a_list_of_types_is_no_hash(types):
    assert generated_names.stable_name(f"gemm_{types}_tn_{types}0") == f"gemm_{types}_tn_*"


def test_names_that_differ_only_in_a_hash_are_classified_once():
    names, asked = [f"{('relu', 'gemm')[n % 2]}_{n:07x}a1_kernel" for n in range(MANY)], []
    found = Texts.of(names).classify_by_words(np.arange(MANY), lambda name: asked.append(name) or "gemm" in name, bool)
    assert (found.tolist(), len(asked)) == ([False, True] * (MANY // 2), 2)


def test_the_quick_search_lets_through_every_name_that_a_rule_would_change(monkeypatch):
    words = ["triton_", "cpp_", "fusion", "all", "copy", "fusedTPCNode", "nvfuser_", "CudaCodeGen::kernel", "hcom_a"]
    words += [
        "fused_kernel",
        "Torch-Compiled Region",
        "Call CompiledFxGraph ",
        "{lambda()#1}",
        " at 0x",
        "ab12",
        "0c3d",
        ".",
        "_",
        "1",
        "x",
        ".clone",
        "wrapped",
    ]
    choose = random.Random(0)
    names = ["".join(choose.choices(words, k=choose.randint(1, 4))) for _ in range(5000)]
    quick = [*map(generated_names.stable_name, names)]
    assert stable_names(names) == quick
    monkeypatch.setattr(generated_names, "_ANY_SIGN", re.compile(""))
    assert quick == [*map(generated_names.stable_name, names)] != names


@pytest.mark.parametrize("letter", ["a", "é"])
def test_many_texts_are_taken_whole(letter):
    names = [f"{letter}{n}" for n in range(MANY)]
    assert Texts.of(names).take(np.arange(MANY)[::-1]) == names[::-1]


def test_a_computed_column_reads_as_a_list_and_crosses_processes():
    column = pickle.loads(pickle.dumps(computed(str, range(MANY))))
    assert (len(column), column[-1], column[2:4], [*column][5]) == (MANY, str(MANY - 1), ["2", "3"], "5")


def test_a_computed_column_works_out_slices_together():
    column = computed(str, range(MANY), lambda numbers: [f"{n}!" for n in numbers])
    assert (column[1], column[1:3], [*column][-1]) == ("1", ["1!", "2!"], f"{MANY - 1}!")


def test_intervals_are_cut_as_sets_of_instants_are():
    choose = random.Random(0)

    def some():
        edges = np.array(sorted(choose.choices(range(-8, 8), k=2 * choose.randint(0, 4))), np.int64)
        return Intervals(edges[::2], edges[1::2])  # some are empty, and some touch

    def instants(intervals):
        return {time for start, end in zip(intervals.start, intervals.end, strict=True) for time in range(start, end)}

    for one, other in ((some(), some()) for _ in range(300)):
        for found, expected in (
            (one - other, instants(one) - instants(other)),
            (one & other, instants(one) & instants(other)),
        ):
            assert instants(found) == expected
            assert (found.start < found.end).all()
            assert (found.end[:-1] < found.start[1:]).all()


@pytest.mark.parametrize("top", [None, 3])
@pytest.mark.parametrize("description", ["", "Described."])
def test_a_table_for_a_file_is_drawn_by_pieces_as_a_grid_would_be(top, description, monkeypatch):
    monkeypatch.setattr(screen, "PIECE_ROWS", 2)
    units = {"name": "text", "time_ns": "ns", "ratio": "number", "last": "json"}
    schema = Schema.of("t", "", **{name: (unit, description) for name, unit in units.items()})
    names = ["a", "名字😀", None, "\x1b[0m\t", "e\u0301", "", "the longest of all"]
    table = schema.filled(
        {"name": names, "time_ns": [None, *range(5), 10**9], "ratio": [1 / 3] * 7, "last": names[::-1]}
    )
    by_pieces, as_grid = screen.Screen(), screen.Screen()
    by_pieces.whole_table(table, [*schema.columns], top)
    as_grid.fitted_table(table, [*schema.columns], top, cut=False)
    assert by_pieces.file.getvalue() == as_grid.file.getvalue()


def test_distinct_values():
    assert [distinct(np.array(each, int)).tolist() for each in ([], [4], [3, 1, 3])] == [[], [4], [1, 3]]


def test_rows_are_joined_by_their_keys_and_unknown_is_not_zero():
    schema = Schema.of("t", "", name=("text", ""), note=("text", ""), time=("ns", ""), low=("ns", ""))
    columns = {"name": [*"abacb"], "time": [None, None, 2, 2, None], "low": [5, 1, 3, None, 4]}
    table = totalled(schema.filled(columns), ["name", "note"], low=min)
    assert [tuple(row.values()) for row in largest_first(table, "time").rows()] == [
        ("a", None, 2, 3),
        ("c", None, 2, None),
        ("b", None, None, 1),
    ]
    assert totalled(schema.filled(columns), ["note"]).columns["low"] == [13]


def test_the_innermost_of_many_holders_is_named_without_a_pass_for_each(monkeypatch):
    events = []
    for step in range(4):
        at = step * 100_000
        events += [marker(step, at, 100_000), op("aten::mm", at + 1, 5)]
        events += [annotation(f"level {n}", at + 10 + n, 99_000 - 2 * n) for n in range(DEEP)]
    run, passes = load(events), spy(monkeypatch, Events, "covered")
    [finding] = run.summary().findings
    assert f"most of it in level {DEEP - 1}, under level {DEEP - 2}, under level {DEEP - 3}." in finding["evidence"]
    assert len(passes) < DEEP / 10


@pytest.fixture(scope="module")
def deep():
    events = [frame(f"f{n}", n, 4 * DEEP - 2 * n) for n in range(DEEP)]
    return load([*events, op("aten::mm", DEEP, 10), launch(1, DEEP + 1), kernel("gemm", DEEP + 5, 7, 1)])


def test_a_long_stack_keeps_its_innermost_frames(deep):
    [row] = deep.ops(by="stack").rows()
    assert row["stack"].split("; ")[:-1] == [f"f{n}" for n in range(DEEP - 1, DEEP - 129, -1)]


@pytest.mark.parametrize(("time", "leaf", "total_us"), [("host", "(deeper)", 4 * DEEP), ("device", "gemm", 7)])
def test_folded_stacks_stop_growing_and_lose_no_time(deep, tmp_path, time, leaf, total_us):
    deep.export(output := tmp_path / "stacks.folded", time=time)
    stacks, values = zip(*(line.rsplit(" ", 1) for line in output.read_text().splitlines()), strict=True)
    assert max(stacks, key=len).split(";") == [*(f"f{n}" for n in range(1000)), leaf]
    assert sum(map(int, values)) == total_us * US


def test_what_many_devices_share_is_worked_out_once(tmp_path, monkeypatch):
    count = 50
    run, split = loaded(tmp_path, "devices", count), spy(monkeypatch, engines, "_labels")
    unions, real = [], idle.partition_nested
    monkeypatch.setattr(idle, "partition_nested", lambda *given: unions.append(given[0]) or real(*given))
    busy = {device: 4 * (3 + (device - 1) % 2) * US for device in range(1, count + 1)}
    assert {row["device_id"]: row["busy_ns"] for row in run.engines().rows("nodes")} == busy
    answer = run.idle()
    assert (len(split), len(unions), len({id(each) for each in unions})) == (1, count, 1)
    for device, time in busy.items():
        assert sum(row["idle_ns"] for row in answer.rows() if row["device_id"] == device) == 4 * 10 * count * US - time


def test_each_of_many_kinds_of_call_gets_its_own_latency(monkeypatch):
    events, count = [marker(1, 0, 1_000_000)], 200
    for number in range(4 * count):
        turn, kind = divmod(number, count)
        events += [launch(number + 1, 1000 * number, name=f"runFunction {kind}")]
        events += [kernel("gemm", 1000 * number + 2 + kind % 50 + (0, 1, 3, 40)[turn], 5, number + 1)]
    run, medians, found = load(events), spy(monkeypatch, np, "median"), spy(monkeypatch, graph, "waits_between_queues")
    run.path()
    [(_, _, latencies)] = found
    assert latencies.launch.tolist() == [(kind % 50 + 2) * US for kind in range(count)] * 4
    assert len(medians) < count / 10


def test_looking_up_the_rows_of_each_of_many_ranks_reads_a_column_once():
    class Counted(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

        def __getitem__(self, index):
            self.passes += 1 / len(self)
            return super().__getitem__(index)

    ranks = Counted([*range(300), None] * 2)
    table = Schema.of("t", "", rank=("id", ""), turn=("id", "")).filled({"rank": ranks, "turn": range(602)})
    for place, rank in enumerate([*range(300), None]):
        assert table.where(rank=rank) == [{"rank": rank, "turn": turn} for turn in (place, place + 301)]
    assert ranks.passes < 3
    assert (table.where(rank=1, turn=302), table.where(rank=-1)) == ([{"rank": 1, "turn": 302}], [])


@pytest.mark.parametrize("shape", ["watch-attempts", "runs-of-dumps", "runs-of-snapshots"])
def test_a_layout_reads_each_of_many_recordings_only_a_few_times(shape, tmp_path, monkeypatch):
    def rows_read(count):
        INPUTS[shape][1](folder := tmp_path / str(count), count)
        run = stepscope.load(folder, cache=False)
        result = run.analyse(next(iter(run._traces.inputs)).command)
        with monkeypatch.context() as patch:
            calls = spy(patch, Table, "rows")
            repr(result)
        return sum(len(table) for table, *_ in calls)

    assert 0 < rows_read(6) <= 3.5 * rows_read(2)


def test_each_of_many_replicas_is_compared_only_with_its_own_ranks(monkeypatch):
    rows, asked = (
        [{"mode": "decode", "requests": 1, "tokens": 1, "set_aside": None}],
        spy(monkeypatch, replicas, "place"),
    )
    identities = (SimpleNamespace(trace_id=n, worker=f"dp{n // 2}_tp{n % 2}") for n in range(400))
    found = replicas.replicas_of([Worker(each, rows, []) for each in identities])
    assert [[worker.identity.trace_id for worker in each] for each in found] == [[n, n + 1] for n in range(0, 400, 2)]
    assert len(asked) < 5 * 400
