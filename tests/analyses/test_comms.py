"""Collectives: their description, their matching across ranks, and the figures that follow."""

import gzip
import json
import os
import random
import subprocess
import sys

import pytest
from support import CORPUS, ROOT, annotation, cli, kernel, launch, load, marker, op, picked, rows, training, write

import stepscope
from stepscope.knowledge.collectives import operation_of
from stepscope.knowledge.dtypes import width_of
from stepscope.model.kinds import Operation

US = 1000
STEP = 10_000


class Job:
    """Ranks whose collectives end together, each on a clock of its own. Times are microseconds."""

    def __init__(self, size, steps=3, skew=0, groups=None):
        self.size, self.skew, self.groups, self.count = size, skew, groups, 0
        self.events = {r: [marker(s + 1, s * STEP + r * skew, STEP) for s in range(steps)] for r in range(size)}

    def meet(self, end, durations, name="allreduce", group="0", members=None, launched=True, elements=1000, **more):
        """`durations` has the ranks that recorded it. With no group, the kernel has no arguments."""
        members = members or list(range(self.size))
        args = {"Collective_name": name, "In_msg_nelems": elements, "Out_msg_nelems": elements, "dtype": "Float"}
        args |= {"Process_Group_Name": group, "Process_Group_Ranks": str(members), "Group_size": len(members)}
        for rank, duration in durations.items():
            self.count += 1
            start = end - duration + rank * self.skew
            own = args | more if group else {}
            self.events[rank] += [kernel(f"ncclDevKernel_{name}", start, duration, self.count, **own)]
            self.events[rank] += [launch(self.count, start - 5)] * launched

    def load(self, folder, ranks=None):
        for rank in ranks or range(self.size):
            info = {"rank": rank, "world_size": self.size}
            if self.groups:
                info["pg_config"] = [{"pg_name": n, "pg_size": len(r), "ranks": r} for n, r in self.groups.items()]
            write(folder / f"rank{rank}.json", self.events[rank], distributedInfo=info, baseTimeNanoseconds=17 * 10**17)
        return stepscope.load(folder, cache=False)


def pick(result, table, *names):
    return sorted(picked(result, table, *names))


def assert_adds_up(result):
    for row in result.rows("overlap"):
        assert row["duration_ns"] == row["compute_ns"] + row["exposed_ns"] + row["other_ns"]
        assert row["communication_total_ns"] == row["overlap_ns"] + row["exposed_ns"]
    for row in result.rows("workers") + result.rows("operations"):
        assert row["total_ns"] == (row["wait_ns"] or 0) + (row["transfer_ns"] or 0) + row["unmatched_ns"]
    for table in ("overlap", "workers", "operations", "collectives"):
        assert all((v or 0) >= 0 for row in result.rows(table) for k, v in row.items() if k.endswith("_ns"))


def test_widths():
    names = ("float", "c10::BFloat16", "long int", "Long", "signed char", "FP16", "paddle.int32", "c10::Float8_e4m3fn")
    assert [width_of(name) for name in names] == [4, 2, 8, 8, 1, 2, 4, 1]
    assert [width_of(name) for name in ("c10::complex<double>", "TensorList", "Scalar", "")] == [16, None, None, None]


def test_operations_from_names():
    expected = {
        "ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL": "reduce-scatter",
        "ncclKernel_Reduce_RING_LL_Sum_float": "reduce",
        "hcclAllGather": "all-gather",
        "hcclSend": "send",
        "gloo:recv": "receive",
        "void vllm::cross_device_reduce_1stage<half, 8>": "all-reduce",
        "void dpsk::ep::internode::dispatch<true>": "all-to-all",
        "c_allreduce_sum": "all-reduce",
        "ncclDevKernel_Generic": None,
    }
    assert {name: Operation(operation_of(name)).label for name in expected} == expected


def test_one_rank_has_overlap_but_no_wait():
    result = load(training()).comms()
    names = ("compute_ns", "exposed_ns", "other_ns", "overlap_ns", "overlap_share")
    assert pick(result, "overlap", *names) == [(30 * US, 10 * US, 60 * US, 10 * US, 0.5)] * 3
    names = ("operation", "calls", "total_ns", "exposed_ns", "wait_ns", "bus_gbps")
    assert pick(result, "operations", *names) == [("all-reduce", 3, 60 * US, 30 * US, None, None)]
    assert "unknown with one rank" in str(result)


def test_enqueues_alone_ask_for_the_device():
    result = load([marker(1, 0, 100), annotation("nccl:all_reduce", 10, 5)]).comms()
    assert not result.rows("overlap")
    assert not result.rows("operations")
    assert "ProfilerActivity.CUDA" in " ".join(str(result).split())


@pytest.mark.parametrize("skew", [0, 7_777_777])
def test_groups_are_kept_apart_whatever_the_clocks(tmp_path, skew):
    job = Job(4, skew=skew)
    for at in range(0, 3 * STEP, STEP):
        job.meet(at + 1000, {0: 100, 1: 400}, group="1", members=[0, 1])
        job.meet(at + 1000, {2: 250, 3: 200}, group="2", members=[2, 3])
        job.meet(at + 5000, {0: 900, 1: 900, 2: 500, 3: 700}, elements=250_000)
        job.meet(at + 7000, {0: 80, 1: 80, 2: 80, 3: 80}, "_allgather_base", Out_msg_nelems=4000)
    run = job.load(tmp_path)
    result = run.comms()
    assert set(pick(result, "collectives", "group", "transfer_ns", "wait_ns", "last_rank")) == {
        ("1 [0,1]", 100 * US, 300 * US, 0),
        ("2 [2,3]", 200 * US, 50 * US, 3),
        ("0 [0-3]", 500 * US, 1000 * US, 2),
        ("0 [0-3]", 80 * US, 0, None),
    }
    assert pick(result, "workers", "rank", "wait_ns", "last_calls", "caused_wait_ns") == [
        (0, 1200 * US, 3, 900 * US),
        (1, 2100 * US, 0, 0),
        (2, 150 * US, 3, 3000 * US),
        (3, 600 * US, 3, 150 * US),
    ]
    rates = pick(result, "operations", "size_bytes", "algorithm_gbps", "bus_gbps")
    assert rates[2:] == [pytest.approx((16_000, 0.2, 0.15)), pytest.approx((1_000_000, 2, 3))]
    assert pick(run.comms(steps=2), "collectives", "step") == [(2,)] * 4
    assert_adds_up(result)
    assert max(map(len, cli("comms", tmp_path).out.splitlines())) <= 120


def test_missing_ranks_and_steps(tmp_path):
    job = Job(4)
    job.meet(1000, {0: 300})
    job.meet(STEP + 1000, {0: 300, 1: 100, 2: 200})
    job.meet(2 * STEP + 1000, {1: 300, 2: 200})
    result = job.load(tmp_path, [0, 1, 2]).comms()
    assert pick(result, "collectives", "step", "missing_ranks", "last_rank") == [(2, 1, 1), (3, 2, 2)]
    assert "1 of 6 calls are unmatched" in str(result)
    assert "lack ranks" in str(result)


@pytest.mark.parametrize(("key", "base"), [("Seq", 0), ("Comms_Id", 2**63 + 2**62)])
def test_sequence_numbers_win_over_order(tmp_path, key, base):
    job = Job(2, skew=123_456)
    for number, durations in enumerate([{0: 500}, {0: 300, 1: 200}, {1: 400}]):
        job.meet(1000 * (number + 1), durations, **{key: base + number})
    result = job.load(tmp_path).comms()
    assert pick(result, "collectives", "transfer_ns", "wait_ns", "matched_by") == [(200 * US, 100 * US, "sequence")]


def test_equal_counts_that_hide_losses_and_kernels_without_launch(tmp_path):
    job = Job(2, skew=50_000)
    for at in (0, STEP):
        for end in (1000, 3000):
            job.meet(at + end, {0: 300, 1: 200}, group=None)
    job.meet(2 * STEP + 1000, {0: 110}, group=None)
    job.meet(2 * STEP + 3000, {0: 150, 1: 120}, group=None)
    job.meet(2 * STEP + 5000, {1: 130}, group=None)
    job.meet(2 * STEP + 7000, {0: 70, 1: 60}, group=None, launched=False)
    assert pick(job.load(tmp_path).comms(), "collectives", "transfer_ns", "wait_ns", "matched_by") == [
        (60 * US, 10 * US, "time"),
        (120 * US, 30 * US, "time"),
        *[(200 * US, 100 * US, "order")] * 4,
    ]


@pytest.mark.parametrize(("skew", "first", "last"), [(0, 3, 17), (987_654, 3, 17), (987_654, 5, 20), (987_654, 0, 20)])
def test_recordings_without_steps_that_begin_apart(tmp_path, skew, first, last):
    job, chance, end = Job(2, steps=0, skew=skew), random.Random(1), 0
    for number in range(20):
        end += chance.randrange(900, 1100)
        job.meet(end, {0: 500 + number} if number < last else {})
        job.meet(end, {1: 400 + number} if number >= first else {})
    found = pick(job.load(tmp_path).comms(), "collectives", "transfer_ns", "wait_ns")
    assert found == [((400 + number) * US, 100 * US) for number in range(first, last)]


@pytest.mark.parametrize("seed", range(5))
def test_heavy_losses_cause_no_wrong_match(tmp_path, seed):
    job, chance, expected = Job(2, steps=8, skew=345_678), random.Random(seed), []
    for number in range(8 * 12):
        end = number // 12 * STEP + number % 12 * 700 + chance.randrange(700, 900)
        kept = {rank: 300 + number + 100 * rank for rank in (0, 1) if chance.random() > 0.3}
        job.meet(end, kept)
        expected += [((300 + number) * US, 100 * US)] * (len(kept) == 2)
    assert pick(job.load(tmp_path).comms(), "collectives", "transfer_ns", "wait_ns") == expected


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_hosts_calls_place_the_kernels_that_were_not_lost(tmp_path, seed, batched):
    """Kernels run back to back at an even pace, so that neither counts nor times could tell."""
    job, chance, expected = Job(2, steps=2, skew=345_678, groups={"0": [0, 1]}), random.Random(seed), []
    for number in range(24):
        at, kept = number // 12 * STEP + number % 12 * 700, [chance.random() > 0.4 for _ in (0, 1)]
        for rank, (name, key) in enumerate((("send", "Dst_Rank"), ("recv", "Src_Rank"))):
            own, correlation = at + rank * job.skew, number + 1
            about = {"Collective_name": name, key: 1 - rank} if batched else {"Collective_name": "allreduce"}
            job.events[rank] += [
                op("record_param_comms", own + 10, 5 if batched else 50, Process_Group_Name="0", **about),
                annotation("nccl:coalesced" if batched else "nccl:all_reduce", own + 20, 30),
                launch(correlation, own + 30),
            ]
            length, name = 300 + number + 100 * rank, "SendRecv" if batched else "AllReduce"
            job.events[rank] += [kernel(f"ncclDevKernel_{name}", own + 690 - length, length, correlation)] * kept[rank]
        expected += [((300 + number) * US, 100 * US, "order")] * all(kept)
    assert pick(job.load(tmp_path).comms(), "collectives", "transfer_ns", "wait_ns", "matched_by") == expected


def test_profilers_that_number_steps_differently(tmp_path):
    job, chance = Job(2, steps=6), random.Random(2)
    job.events[1] = [marker(step, step * STEP, STEP) for step in range(1, 6)]
    for step in range(6):
        job.meet(step * STEP + chance.randrange(2000, 2200), {0: 900 + step} | ({1: 800 + step} if step else {}))
    assert pick(job.load(tmp_path).comms(), "collectives", "wait_ns") == [(100 * US,)] * 5


def test_a_send_meets_only_its_peers_receive(tmp_path):
    job = Job(3, steps=1)
    job.meet(1000, {0: 100}, "send", Dst_Rank=1, Seq=1)
    job.meet(1000, {1: 600}, "recv", Src_Rank=0, Seq=1)
    job.meet(3000, {1: 200}, "send", Dst_Rank=2, Seq=2)
    job.meet(3000, {2: 2500}, "recv", Src_Rank=1, Seq=1)
    job.meet(5000, {0: 10, 1: 20, 2: 30}, "SendRecv")
    result = job.load(tmp_path).comms()
    found = pick(result, "collectives", "last_rank", "wait_ns", "missing_ranks")
    assert found == [(0, 500 * US, 0), (1, 2300 * US, 0)]
    assert pick(result, "workers", "unmatched_calls") == [(1,)] * 3


def test_an_ambiguous_group_stays_unmatched(tmp_path):
    job = Job(4, groups={"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3]})
    job.meet(1000, {0: 100, 1: 200, 2: 300, 3: 400}, group=None)
    result = job.load(tmp_path).comms()
    assert not result.rows("collectives")
    assert "4 whose process group was not recorded" in str(result)


def test_gloo_beside_nccl(tmp_path):
    job = Job(2, steps=1)
    job.meet(1000, {0: 300, 1: 200})
    for rank, duration in enumerate((400, 900)):
        job.events[rank].append(annotation("gloo:all_reduce", 3000 - duration, duration, tid=2))
    result = job.load(tmp_path).comms()
    assert pick(result, "collectives", "transfer_ns", "last_rank") == [(200 * US, 1), (400 * US, 0)]
    assert pick(result, "overlap", "rank", "exposed_ns") == [(0, 700 * US), (1, 1100 * US)]


def test_shortened_rank_lists():
    text = str([*range(0, 58, 2), "...", 126]).replace("'", "")
    events = [kernel("ncclDevKernel_AllReduce", 0, 5, 1, Process_Group_Ranks=text, Group_size=64)]
    assert pick(load(events).comms(), "operations", "group", "group_size") == [("[0,2..126]", 64)]


@pytest.mark.parametrize("junk", [None, -5, 2**70, 1e300, "x", "[..., 3]", [[1, "a"]], {"a": 1}])
def test_senseless_arguments(tmp_path, junk):
    keys = "In_msg_nelems dtype Group_size Process_Group_Ranks Process_Group_Name Seq Dst_Rank Input_Dims Input_type"
    args = dict.fromkeys(keys.split(), junk)
    for rank in (0, 1):
        events = [op("c10d::send", 0, 9, **args), launch(1, 2), kernel("ncclDevKernel_Generic", 9, 5, 1, **args)]
        info = {"rank": rank, "world_size": junk, "pg_config": [junk, {"pg_size": junk, "ranks": junk}]}
        write(tmp_path / f"r{rank}.json", events, distributedInfo=info)
    workers = cli("comms", tmp_path, "--format", "json").json["tables"]["workers"]
    assert [row["total_ns"] for row in workers] == [5 * US] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_a_real_gloo_job(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "traces").mkdir()
    command, env = [sys.executable, ROOT / "tests" / "gloo_job.py"], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, str(rank), tmp_path], env=env) for rank in (0, 1)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    result = stepscope.load(tmp_path / "traces", cache=False).comms()
    sizes = {row["operation"]: row["size_bytes"] for row in result.rows("collectives")}
    assert sizes == {"all-reduce": 4000, "broadcast": 80, "all-gather": 400, "send": 28, "barrier": None}
    late = [row for row in result.rows("collectives") if row["operation"] == "all-reduce"]
    assert sorted((row["step"], row["last_rank"]) for row in late) == [(2, 1), (3, 1), (4, 1)]
    assert pick(result, "workers", "rank", "calls", "unmatched_calls") == [(0, 20, 5), (1, 15, 0)]
    assert_adds_up(result)
    [straggler] = stepscope.load(tmp_path / "traces", cache=False, steps="2-4").stragglers().rows("stragglers")
    assert (straggler["rank"], straggler["reason"]) == (1, "host-work")


@pytest.mark.corpus
def test_dlrm_against_its_json():
    """Nothing was lost here, so the nth kernel of each rank is the same collective."""
    durations = []
    for path in sorted((CORPUS / "param/dlrm_kineto").glob("*.json")):
        kernels = [e for e in json.loads(path.read_text())["traceEvents"] if e["name"].startswith("ncclKernel")]
        durations.append([each["dur"] * US for each in sorted(kernels, key=lambda each: each["ts"])])
    expected = sorted((min(d), sum(d) - 8 * min(d), d.index(min(d))) for d in zip(*durations, strict=True))
    result = stepscope.load(CORPUS / "param/dlrm_kineto").comms()
    assert pick(result, "collectives", "transfer_ns", "wait_ns", "last_rank") == expected


@pytest.mark.corpus
def test_dlrm_without_a_third_of_its_kernels(tmp_path):
    chance, kept = random.Random(0), {}
    for path in sorted((CORPUS / "param/dlrm_kineto").glob("*.json")):
        trace = json.loads(path.read_text())
        kernels = [each for each in trace["traceEvents"] if each["name"].startswith("ncclKernel")]
        for number, each in enumerate(sorted(kernels, key=lambda each: each["ts"])):
            if chance.random() < 1 / 3:
                trace["traceEvents"].remove(each)
            else:
                kept.setdefault(number, []).append(each["dur"] * US)
        (tmp_path / path.name).write_text(json.dumps(trace))
    expected = sorted((min(own), sum(own) - len(own) * min(own)) for own in kept.values() if len(own) > 1)
    assert pick(stepscope.load(tmp_path).comms(), "collectives", "transfer_ns", "wait_ns") == expected


@pytest.mark.corpus
def test_a_tpu_hosts_devices_end_their_collectives_together():
    query = "select max(start_ns + duration_ns) - min(start_ns + duration_ns) from collectives group by match_id"
    gaps = rows(stepscope.load(CORPUS / "jax-tpu-vllm"), query)
    assert len(gaps) == 131
    assert max(gaps) < (US,)


@pytest.mark.corpus
def test_sampled_ranks_match_only_what_ended_together():
    """Each rank kept five collectives a step, but not the same five."""
    run = stepscope.load(CORPUS / "hta/trace_filter")
    kernels = "(select rank, origin_ns + k.start_ns + k.duration_ns e, k.duration_ns d from events k join traces"
    kernels += " using (trace_id) where family = 'communication')"
    together = f"select least(a.d, b.d), abs(a.d - b.d) from {kernels} a, {kernels} b"
    together += " where a.rank < b.rank and abs(a.e - b.e) < 2e6"
    assert pick(run.comms(), "collectives", "transfer_ns", "wait_ns") == sorted(rows(run, together))


@pytest.mark.corpus
def test_paddle_against_visualdl_and_its_kernels():
    """VisualDL adds the host's calls to communication, so that is counted here from the kernels."""
    answers = json.loads(gzip.decompress((CORPUS / "paddle-answers/synthetic_gpu2/from_pb.json.gz").read_bytes()))
    run = stepscope.load(CORPUS / "paddle/synthetic_gpu2")
    found = run.comms().rows("overlap")
    assert len(found) == 6
    for row in found:
        theirs = answers["distributed"]["0"][f"histogram?step={row['step']}"]["data"]
        computation = theirs["data"][theirs["order"].index("Computation")][row["rank"]]
        busy = {True: set(), False: set()}
        query = "select name like 'nccl%', start_ns // 1000, duration_ns // 1000 from events where kind = 'kernel'"
        for is_nccl, start, duration in rows(run, f"{query} and trace_id = {row['trace_id']} and step = {row['step']}"):
            busy[is_nccl].update(range(start, start + duration))
        query = f"select sum(duration_ns) from events where kind = 'memset' and trace_id = {row['trace_id']}"
        [(memsets,)] = rows(run, f"{query} and step = {row['step']}")
        assert row["compute_ns"] - (memsets or 0) == computation * US
        assert row["communication_total_ns"] == len(busy[True]) * US
        assert row["overlap_ns"] == len(busy[True] & busy[False]) * US


@pytest.mark.corpus
@pytest.mark.parametrize("folder", ["hta", "paddle", "gaudi", "tracelens/b200", "tracelens/mi300", "other-formats"])
def test_corpus_adds_up(folder):
    assert_adds_up(stepscope.load(CORPUS / folder).comms())
