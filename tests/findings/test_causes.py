"""Start-up, stalls, the allocator and the profiler's own cost each get their own finding, and noise erases none."""

import random
from types import SimpleNamespace

import pytest
from support import annotation, cli, finding_codes, frame, kernel, launch, load, marker, op, write
from synthetic_jobs import Program, save

import stepscope

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
OPEN_FRAMES = ("train.py(90): <module>", "transformers/trainer.py(1984): _run_epoch")


class Job:
    """A synthetic trace, written from left to right. Times are microseconds."""

    def __init__(self, on_device=False, first_step=2):
        self.events, self.now, self.on_device, self.step_number, self.launches = [], 10, on_device, first_step, 0

    def spend(self, length, *names, make=frame):
        """Time inside these events, the outermost first."""
        for depth, name in enumerate(names):
            self.events.append(make(name, self.now + depth, length - 2 * depth))
        self.now += length

    def call(self, name, length, operator=None):
        self.launches += 1
        self.events += [op(operator, self.now, length + 2)] if operator else []
        self.events.append(launch(self.launches, self.now + 1, length, name))
        self.now += length + 3

    def launch(self, kernel_name="gemm", call_us=5, kernel_us=20):
        self.call("cudaLaunchKernel", call_us, "aten::mm")
        self.events.append(kernel(kernel_name, self.now + 3, kernel_us, self.launches))

    def model(self, length=10_000, trains=True):
        for _ in range(20):
            if self.on_device:
                self.launch(kernel_us=length // 20)
                self.spend(length // 20 - 8, "aten::view", make=op)
            else:
                self.spend(length // 20, "aten::mm", make=op)
        if trains:
            self.spend(20, "Optimizer.step#SGD.step", make=annotation)

    def steps(self, count, body):
        for index in range(count):
            began = self.now
            body(index)
            self.events.append(marker(self.step_number, began, self.now - began))
            self.step_number += 1
        return self

    def summary(self, open_frames=(), **header):
        opened = [frame(name, depth, self.now + 10 - 2 * depth) for depth, name in enumerate(open_frames)]
        result = load(opened + self.events, **header).summary()
        found = [SimpleNamespace(**each) for each in result.findings]
        return SimpleNamespace(
            found=found, codes=[each.code for each in found], result=result, **result.rows("conclusion")[0]
        )


def job_with(extra, steps=6, **options):
    job = Job(**options)
    return job.steps(steps, lambda index: (job.model(), extra(job, index)))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("steps", "slow"), [(10, [6]), (3, [2]), (12, [3, 7, 11]), (400, [5])])
@pytest.mark.parametrize(
    ("function", "advice"), [("save_checkpoint", "ave less often"), ("wait_for_shard", "in those steps only")]
)
def test_a_stall_is_named_with_how_often_and_its_average_cost(on_device, steps, slow, function, advice):
    names = (f"train.py(9): {function}", "<built-in function sleep>")
    job = job_with(lambda job, index: index in slow and job.spend(2_000_000, *names), steps, on_device=on_device)
    summary = job.summary(OPEN_FRAMES[:1])
    [found] = summary.found
    assert (found.code, found.title.endswith(function), found.source["function"]) == (
        "occasional-stall",
        True,
        function,
    )
    assert advice in found.advice
    assert ("Once in" if len(slow) == 1 else f"{len(slow)} of {steps} steps") in found.evidence
    assert found.saving_ns == pytest.approx(2e9 * len(slow) / steps, rel=0.01)
    assert found.saving_low_ns < found.saving_ns <= found.saving_high_ns


def test_a_stall_fails_a_budget_that_forbids_any_finding(tmp_path):
    job = job_with(lambda job, index: index == 3 and job.spend(500_000))
    budget = write(tmp_path / "b.toml", b'version = 1\n[forbidden_findings]\ncodes = ["any"]\n')
    outcome = cli("check", write(tmp_path / "t.json", job.events), "--budget", budget)
    assert (outcome.status, "occasional-stall" in outcome.out) == (1, True)
    assert "--stacks" in job.summary().found[0].advice


def test_a_stall_does_not_swell_the_saving_of_work_in_every_step():
    def extra(job, index):
        job.spend(5000, "train.py(3): augment")
        job.spend(900_000 * (index == 4) + 4, "train.py(9): save_checkpoint")

    stall, work = job_with(extra).summary(OPEN_FRAMES[:1]).found
    assert (stall.code, work.code, work.title.endswith("augment")) == ("occasional-stall", "host-bound", True)
    assert work.saving_ns == pytest.approx(5e6, rel=0.05)


def test_one_slow_batch_is_a_stall_and_several_are_the_loader():
    def with_slow(batches):
        job = job_with(lambda job, index: job.spend(80_000 if index in batches else 50, LOADER, make=annotation), 12)
        return job.summary().codes

    assert (with_slow({5}), with_slow({3, 7, 11})) == (["occasional-stall"], ["input-pipeline"])


def test_a_step_that_updates_is_no_stall_among_steps_that_accumulate():
    job = Job()
    job.steps(12, lambda index: job.model(100_000, True) if index % 4 == 2 else job.model(10_000, False))
    assert job.summary().codes == []


@pytest.mark.parametrize("pause", [lambda index: 300_000, lambda index: 900_000 * (index == 3) + 10])
@pytest.mark.parametrize("name", ["selectors.py(451): select", "vllm/v1/engine/core.py(800): _process_input_queue"])
def test_a_server_that_waits_for_requests_is_not_at_fault(name, pause):
    job = Job()
    job.steps(6, lambda index: (job.model(trains=False), job.spend(pause(index), name)))
    summary = job.summary(OPEN_FRAMES[:1])
    assert (summary.codes, summary.outcome, "under load" in summary.message) == ([], "idle", True)


@pytest.mark.parametrize(("pause", "outcome"), [(60_000, "idle"), (4000, "findings")])
def test_without_stacks_a_long_empty_gap_between_iterations_is_idle_and_a_short_one_work(pause, outcome):
    job = Job()
    for _ in range(8):
        job.events.append(annotation("execute_context_0(0)_generation_4(4)", job.now, 10_000))
        job.model(trains=False)
        job.now += pause
    assert job.summary().outcome == outcome


@pytest.mark.parametrize("every", [2, 3, 5])
def test_named_work_in_some_steps_is_found_though_they_are_not_twice_as_long(every):
    job = Job()
    job.steps(15, lambda index: (job.model(50_000), index % every == 1 and job.spend(45_000, "train.py(7): bleu")))
    [found] = job.summary(OPEN_FRAMES[:1]).found
    assert (found.code, found.title.endswith("bleu")) == ("occasional-stall", True)


def test_each_cause_of_stalls_is_named_and_a_merely_noisy_step_is_left_out():
    work = {2: "train.py(1): save_checkpoint", 5: "train.py(9): log_images"}
    job = Job()
    job.steps(
        12,
        lambda index: (job.model(35_000 if index == 8 else 10_000), index in work and job.spend(300_000, work[index])),
    )
    [found] = job.summary(OPEN_FRAMES[:1]).found
    assert all(words in found.evidence for words in ("2 of 12 steps", "save_checkpoint", "log_images"))


@pytest.mark.parametrize(("names", "make"), [((LOADER,), annotation), ((), frame)])
def test_a_first_step_that_stalls_after_the_schedules_warm_up_is_judged(names, make):
    job = job_with(lambda job, index: job.spend(200_000 if index == 0 else 50, *names, make=make), 5)
    assert job.summary().codes == ["occasional-stall"]


def test_workers_that_restart_with_each_epoch_are_seen_without_stacks():
    fetch = LOADER.replace("SingleProcess", "MultiProcessing")
    job = job_with(
        lambda job, index: [
            job.spend(each, fetch, make=annotation) for each in ((900, 90_000) if index % 4 == 2 else (50,))
        ],
        12,
    )
    assert "persistent_workers=True" in job.summary().found[0].advice


@pytest.mark.parametrize(("name", "is_logging"), [("log_metrics", True), ("log_mel_spectrogram", False)])
def test_a_logarithm_is_not_logging(name, is_logging):
    [found] = job_with(lambda job, index: job.spend(6000, f"train.py(3): {name}")).summary(OPEN_FRAMES[:1]).found
    assert ("log metrics" in found.advice) == is_logging


def test_launches_under_another_thread_id_than_their_operators_still_count():
    job = job_with(lambda job, index: None, on_device=True)
    for each in job.events:
        if each["cat"] == "cpu_op" and each["name"] == "aten::mm":
            each["args"]["External id"] = external = each["ts"]
        elif each["cat"] == "cuda_runtime":
            each["args"]["External id"], each["tid"] = external, 2
    assert "host-bound" not in job.summary().codes


def test_a_rank_that_stalls_is_named_and_its_peers_alone_blame_another_rank(tmp_path):
    def rank(number):
        job = Job(on_device=True)

        def step(index):
            job.model()
            job.spend(300_000 * (index == 3 and number == 1) + 5)
            length = 300_000 * (index == 3 and number == 0) + 100
            job.launch("ncclDevKernel_AllReduce_Sum_f32_RING_LL", kernel_us=length)
            job.call("cudaStreamSynchronize", length + 5)

        header = {"backend": "nccl", "rank": number, "world_size": 2}
        return write(tmp_path / f"rank{number}.json", job.steps(8, step).events, distributedInfo=header)

    paths = [rank(0), rank(1)]
    first, alone = (stepscope.load(each).summary().findings[0] for each in (paths, paths[0]))
    assert (first["code"], first["rank"], first["title"].endswith("rank 1")) == ("occasional-stall", 1, True)
    assert "Another rank stalled" in alone["advice"]


@pytest.mark.parametrize("seed", range(5))
def test_noise_widens_a_saving_and_keeps_the_finding(seed):
    chance, job = random.Random(seed), Job()
    lengths = chance.sample([10_000, 12_000, 19_000], 3)
    job.steps(
        3, lambda index: (job.spend(chance.randint(5000, 9000), LOADER, make=annotation), job.model(lengths[index]))
    )
    [found] = job.summary().found
    assert found.code == "input-pipeline"
    assert found.saving_low_ns < found.saving_ns < found.saving_high_ns


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("open_frames", [(), OPEN_FRAMES])
def test_pauses_at_random_places_are_not_host_work(seed, open_frames):
    chance, job = random.Random(seed), Job()

    def step(index):
        pauses = chance.sample(range(30), 2)
        for place in range(30):
            job.spend(300, f"aten::op{place}", make=op)
            job.now += 3000 * (place in pauses)

    assert job.steps(5, step).summary(open_frames).codes == []


def test_a_frameworks_own_loop_is_never_blamed():
    job = Job()

    def step(index):
        began = job.now
        job.spend(4000)
        job.model()
        job.events.append(frame("transformers/trainer.py(2092): training_step", began + 1, job.now - began))
        job.spend(10)

    assert job.steps(5, step).summary(OPEN_FRAMES).codes == []


def test_a_library_call_under_a_framework_is_named_but_not_the_line_that_started_the_loop():
    job = job_with(lambda job, index: job.spend(6000, "wandb/sdk/run.py(7): log", "json/encoder.py(3): encode"))
    [found] = job.summary(OPEN_FRAMES).found
    assert (found.code, found.source, "_run_epoch" in found.evidence) == ("host-bound", None, False)
    assert "logging_steps" in found.advice


def test_the_users_function_is_named_by_inclusive_time_though_it_has_no_long_stretch():
    def loop_over_a_tensor(job, index):
        job.events.append(frame("train.py(10): norm_of_weights", job.now + 1, 300 * 30))
        for _ in range(300):
            job.spend(10)
            job.spend(20, "aten::item", make=op)
        job.spend(10)

    [found] = job_with(loop_over_a_tensor, 3).summary(OPEN_FRAMES[:1]).found
    assert (found.title.endswith(": norm_of_weights"), "tiny operators" in found.advice) == (True, True)


def test_few_steps_that_disagree_are_too_few_to_tell():
    summary = job_with(lambda job, index: job.spend(9000 if index == 1 else 50, LOADER, make=annotation), 3).summary()
    assert (summary.codes, summary.outcome, summary.undecided) == ([], "too-few-steps", "input-pipeline")
    assert "No findings" not in str(summary.result)
    assert "oo few steps to tell" in str(summary.result)


def test_no_findings_is_said_of_a_healthy_job_and_not_of_a_fragment():
    assert job_with(lambda job, index: None).summary().outcome == "none"
    job = Job(on_device=True)
    fragment = job.steps(1, lambda index: (job.launch(), job.spend(1_000_000))).summary()
    assert (fragment.codes, fragment.outcome) == ([], "too-few-steps")


STARTUPS = {
    "first launch": lambda job: job.launch("new_kernel", call_us=400_000),
    "context": lambda job: job.call("cudaDeviceGetStreamPriorityRange", 400_000, "aten::empty"),
    "pool": lambda job: job.call("cudaMalloc", 400_000, "aten::empty"),
    "library": lambda job: (job.call("cuModuleLoadData", 50), job.spend(400_000), job.call("cuModuleLoadData", 50)),
    "compilation": lambda job: job.spend(400_000, "_compile.compile_inner (dynamo_timed)", make=annotation),
    "import": lambda job: job.spend(400_000, "<frozen importlib._bootstrap>(1165): _find_and_load"),
    "autotuning": lambda job: job.spend(400_000, "aten::mm", make=op),
}


@pytest.mark.parametrize("steps", [2, 3, 12])
@pytest.mark.parametrize("kind", STARTUPS)
def test_start_up_leads_unless_enough_warm_steps_remain(kind, steps):
    job = Job(on_device=True, first_step=0)
    summary = job.steps(steps, lambda index: (index or STARTUPS[kind](job), job.model())).summary()
    assert summary.codes == ([] if steps > 3 else ["cold-start"])
    if summary.found:
        assert (summary.found[0].saving_ns, "400 ms" in summary.found[0].evidence) == (None, True)


def test_a_slow_launch_of_a_known_kernel_is_no_start_up():
    job = job_with(lambda job, index: index == 1 and job.launch(call_us=400_000), 2, on_device=True)
    assert "cold-start" not in job.summary().codes


def retry(job):
    began = job.now
    for name in ("cudaMalloc", "cudaFree", "cudaFree", "cudaMalloc"):
        job.call(name, 2000)
    job.events.append(op("aten::empty", began, job.now - began))


@pytest.mark.parametrize(
    ("churn", "words"),
    [
        (lambda job: (job.call("cudaFree", 4000), job.call("cudaMalloc", 4000, "aten::empty")), "empty_cache"),
        (lambda job: job.call("hipMalloc", 8000, "aten::empty"), "keeps growing"),
        (lambda job: job.call("cudaHostAlloc", 8000, "aten::empty"), "pinned"),
        (retry, "runs out"),
    ],
)
def test_the_allocator_gets_its_own_finding_and_cause(churn, words):
    job = Job(on_device=True)
    [found] = job.steps(6, lambda index: (churn(job), job.launch(), job.launch())).summary().found
    assert (found.code, words in found.evidence + found.advice) == ("allocator-churn", True)
    assert found.saving_ns == pytest.approx(8e6, rel=0.1)


def many_calls(job, function):
    """4,000 calls of half a microsecond, most of which is the profiler's."""
    job.events += [frame(function, job.now + 1, 2010)] if function else []
    job.events += [frame("<built-in function len>", job.now + 2 + call / 2, 0.25) for call in range(4000)]
    job.now += 2020


def test_the_cost_of_stacks_is_taken_out_of_a_saving():
    job = Job()
    job.steps(3, lambda index: (job.model(1000), many_calls(job, "train.py(4): count")))
    [found] = job.summary(OPEN_FRAMES[:1]).found
    assert (found.code, found.saving_ns) == ("host-bound", pytest.approx(420_000, rel=0.1))
    assert found.saving_high_ns > 1_000_000


def test_the_cost_of_stacks_leads_where_it_is_spread_over_the_model():
    job = Job()

    def step(index):
        job.events.append(frame("nn.Module: Net_0", job.now + 0.5, 3030))
        many_calls(job, None)
        job.model(1000)

    summary = job.steps(3, step).summary(OPEN_FRAMES[:1])
    assert summary.codes == ["profiler-overhead"]
    run = load(job.events)
    assert any("cost of recording" in note for note in run.whatif(scale="aten::mm=0.5").notes)
    assert run.whatif(without="profiler-overhead").rows("verdict")[0]["speedup"] > 1.8


def test_two_faults_that_hide_each_other_are_given_together(tmp_path):
    program = Program(1, gemm="ampere_sgemm_128x64_nn", kernel_us=100, dispatch_us=97, load_us=0)
    first, second = stepscope.load(save(program, tmp_path)).summary().findings
    assert (first["code"], second["code"]) == ("low-precision", "launch-bound")
    assert "With the fix for launch-bound" in first["evidence"]


@pytest.mark.parametrize(("size", "code"), [(8, "host-sync"), (1 << 20, "blocking-copy")])
def test_an_upload_of_a_few_bytes_is_a_sync(size, code):
    job = Job(on_device=True)

    def step(index):
        for _ in range(5):
            job.launch(kernel_us=1000)
            job.call("cudaMemcpy", 1010, "aten::to")
            copy = kernel(
                "Memcpy HtoD (Pageable -> Device)", job.now - 8, 2, job.launches, category="gpu_memcpy", bytes=size
            )
            job.events.append(copy)
            job.spend(400, "aten::view", make=op)

    assert code in job.steps(4, step).summary().codes


@pytest.mark.parametrize(("direction", "codes"), [("HtoD (Pinned -> Device)", ["blocking-copy"]), ("DtoD", [])])
def test_copies_that_hold_only_the_device_are_found(direction, codes):
    events = []
    for step in range(6):
        events += [
            marker(step, step * 100, 100),
            op("aten::to", step * 100 + 1, 40),
            op("aten::mm", step * 100 + 50, 40),
        ]
        events += [launch(2 * step + 1, step * 100 + 5, 4, "cudaMemcpyAsync"), launch(2 * step + 2, step * 100 + 55)]
        events.append(kernel(f"Memcpy {direction}", 15 + step * 10_002, 4000, 2 * step + 1, category="gpu_memcpy"))
        events.append(kernel("gemm", 4016 + step * 10_002, 6000, 2 * step + 2))
    assert finding_codes(load(events)) == codes


def test_a_runtimes_own_copies_do_not_pin_the_replay():
    job = Job(on_device=True)

    def step(index):
        for _ in range(20):
            job.spend(100, "aten::copy_", make=op)
            job.events.append(kernel("dma", job.now + 2, 2, None, category="gpu_memcpy"))
            job.launch()

    assert job.steps(4, step).summary().codes == ["launch-bound"]


@pytest.mark.parametrize("file", ["torch/profiler/profiler.py", "stepscope/capture/profiler.py"])
def test_the_profilers_own_step_is_not_host_work(file):
    job = job_with(lambda job, index: job.spend(5000, f"{file}(118): step", "<built-in function read>"))
    assert job.summary(OPEN_FRAMES[:1]).codes == []


def test_no_findings_is_not_said_of_a_job_that_is_mostly_outside_operators():
    job = Job()

    def step(index):
        for place in range(40):
            job.spend(50, f"aten::op{place}", make=op)
            job.now += 300

    summary = job.steps(5, step).summary()
    assert (summary.codes, summary.outcome) == ([], "unexplained")
