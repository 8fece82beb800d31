"""Advice is in the terms of the job's framework, and follows the settings that the trace shows."""

import re

import pytest
from support import annotation, frame, kernel, launch, load, marker, op

from stepscope.findings.advice import advice_for
from stepscope.findings.registry import rules
from stepscope.knowledge import serving_advice, training_advice

TRAINER = [frame("transformers/trainer.py(2092): training_step", 0, 9), frame("accelerate/accelerator.py(27): f", 1, 1)]
LIGHTNING = [frame("C:\\env\\lightning\\pytorch\\loops\\fit_loop.py(469): advance", 0, 9)]
ACCELERATE = [frame("/env/site-packages/accelerate/accelerator.py(2735): backward", 0, 9)]
VLLM = [annotation("execute_context_0(0)_generation_4(4)", 0, 9)]
SGLANG = [annotation("step[DECODE bs=4]", 0, 9), op("vllm::rotary_embedding", 1, 1)]
SERVER = [annotation("execute_32_context_0(0)_generation_32(32)", 0, 9)]
ADAMW = [annotation("Optimizer.step#AdamW.step", 10, 9)]
FUSED = [*ADAMW, op("aten::_fused_adamw_", 11, 1)]
DDP = [*ADAMW, annotation("DistributedDataParallel.forward", 20, 5)]
COMPILED = [op("Torch-Compiled Region: 0/0", 20, 5)]
GRAPHS = [launch(5, 30, name="cudaGraphLaunch"), kernel("k", 33, 1, 5)]


def loader(kind, start=40, duration=9):
    return [annotation(f"enumerate(DataLoader)#_{kind}DataLoaderIter.__next__", start, duration)]


def batch(start=40, duration=9, **settings):
    """As our recorder labels it."""
    [event] = loader("MultiProcessing" if settings["num_workers"] else "SingleProcess", start, duration)
    return [event, event | {"ph": "i", "cat": "stepscope_label", "args": settings}]


def upload(memory):
    name = "Memcpy M2D (MEMORY(Unknown) -> DEVICE)" if memory == "M2D" else f"Memcpy HtoD ({memory} -> Device)"
    copy = kernel(name, 63, 5, 6, category="gpu_memcpy")
    return [launch(6, 60, name="cudaMemcpyAsync"), copy]


def matmul(name):
    return [launch(7, 70), kernel(name, 73, 5, 7)]


def batches(count, workers):
    """The frames of a loader that sends `count` lists of indices to its workers in turn."""
    events = [frame("multiprocessing/queues.py(231): _feed", 0, 99, tid=10 + each) for each in range(workers)]
    for at in range(count):
        events.append(frame("torch/utils/data/dataloader.py(1531): _try_put_index", 40 + at, 1))
        events.append(frame("multiprocessing/connection.py(182): send_bytes", 41 + at, 1, tid=10 + at % workers))
    return events


SINGLE, SEVERAL = loader("SingleProcess"), loader("MultiProcessing")
RESTART = [frame("torch/utils/data/dataloader.py(4): _get_iterator", 30, 5), frame("context.py(2): _Popen", 31, 1)]


def adviser(events, **header):
    run = load([marker(1, 0, 100), op("aten::add", 90, 1), *events], **header)
    [subject] = run._traces.subjects()
    return lambda topic: advice_for(subject.trace, topic, default(topic))


def default(topic):
    return rules()[topic].advice if topic in rules() else "the default"


@pytest.mark.parametrize(
    ("events", "topic", "said", "unsaid"),
    [
        (TRAINER + SINGLE, "input-pipeline", "dataloader_num_workers", "already|pin"),
        (TRAINER + ADAMW, "host-sync", "logging_nan_inf_filter", "accelerator"),
        (TRAINER, "checkpoint", "save_steps", "accelerator"),
        (TRAINER + ADAMW, "optimizer", "adamw_torch_fused", "already"),
        ([*TRAINER, annotation("Optimizer.step#SGD.step", 10, 9)], "optimizer", "fused=True", "adamw"),
        (LIGHTNING, "evaluation", "val_check_interval", "eval_steps"),
        ([annotation("[pl][profile]run_training_batch", 0, 9)], "logging", "log_every_n_steps", "logging_steps"),
        (LIGHTNING + DDP, "exposed-communication", "accumulate_grad_batches", "no_sync|FSDP"),
        (ACCELERATE, "low-precision", "mixed_precision='bf16'", "autocast"),
        ([frame("my_accelerate/accelerator.py(1): f", 0, 9)], "low-precision", "autocast", "Accelerator"),
        (ACCELERATE + upload("Pageable"), "blocking-copy", "DataLoaderConfiguration", "already"),
        (VLLM, "launch-bound", "--enforce-eager", "already"),
        (VLLM + GRAPHS, "launch-bound", "already launches", "--enforce-eager"),
        (SGLANG, "launch-bound", "--disable-cuda-graph", "--enforce-eager"),
        ([frame("/a/sglang/srt/s.py(1): event_loop_overlap", 0, 9)], "scheduling", "already", "--disable-overlap"),
        ([*VLLM, frame("vllm/v1/core/sched/async_scheduler.py(1): f", 0, 5)], "scheduling", "already", "--async"),
        (VLLM + TRAINER + ADAMW, "checkpoint", "save_steps", "request"),
        (SERVER, "scheduling", "more requests", "--"),
        (SEVERAL, "input-pipeline", "already has workers", "give it|pin"),
        (SEVERAL + batches(7, 3), "input-pipeline", "already has 3 workers", "give it"),
        (SEVERAL + batches(3, 8), "input-pipeline", "already has workers", r"\d"),
        (SEVERAL + RESTART, "input-pipeline", "persistent_workers", "keep up"),
        (batch(num_workers=6, prefetch_factor=2), "input-pipeline", "6 workers", "give it"),
        (batch(num_workers=6, prefetch_factor=2), "input-pipeline", "prefetch_factor is 2", "persistent"),
        (batch(num_workers=6) + batch(50, 20, num_workers=2), "input-pipeline", "has 2 workers", "6"),
        (batch(num_workers=2, persistent_workers=False, first_batch=True), "input-pipeline", "persistent", "keep up"),
        (batch(num_workers=2, persistent_workers=True, first_batch=True), "input-pipeline", "keep up", "persistent"),
        (batch(num_workers="many", prefetch_factor=[]), "input-pipeline", "already has workers", "many|prefetch"),
        (batch(num_workers=2, pin_memory=True) + upload("Pageable"), "blocking-copy", "already", "pin_memory=True"),
        (batch(num_workers=0, batch_size=48), "launch-bound", "now 48", "already"),
        (SINGLE + upload("M2D"), "input-pipeline", "pin_memory", "already"),
        (SINGLE + loader("MultiProcessing", 50, 1), "input-pipeline", "main process", "already"),
        (SINGLE + upload("Pageable"), "input-pipeline", "pin_memory", "already"),
        (SINGLE + upload("Pinned"), "input-pipeline", "num_workers", "pin"),
        (SINGLE + upload("Pinned"), "blocking-copy", "already pinned", "pin_memory"),
        ([*SINGLE, op("aten::pin_memory", 41, 1), *upload("Pageable")], "blocking-copy", "pageable", "pin_memory=True"),
        (ADAMW, "launch-bound", "fused=True", "already"),
        (FUSED, "launch-bound", "torch.compile", "optimizer"),
        ([], "launch-bound", "torch.compile", "optimizer"),
        (FUSED, "optimizer", "already fused", "fused=True"),
        (COMPILED, "launch-bound", "already uses torch.compile", r"compile\("),
        (COMPILED + GRAPHS, "launch-bound", "already launches CUDA graphs", "reduce-overhead"),
        ([op("CompiledFunction", 20, 5)], "launch-bound", "torch.compile(", "already"),  # functorch has these too
        (matmul("sm90_xmma_gemm_bf16bf16_bf16f32"), "low-precision", "already runs in 16 bits", "Use 16"),
        (matmul("sm80_xmma_gemm_tf32f32_tf32f32"), "low-precision", "autocast", "TF32"),
        ([], "exposed-communication", "fewer devices", "gradient"),
        ([*ADAMW, annotation("FSDP::all_gather", 20, 5)], "exposed-communication", "FSDP", "bucket"),
        ([launch(1, 5, name="cuMemMap")], "allocator-churn", "on already", "ALLOC_CONF"),
    ],
)
def test_advice_fits_the_framework_and_its_settings(events, topic, said, unsaid):
    advice = adviser(events)(topic)
    assert said in advice
    assert not re.search(unsaid, advice)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"version": 1, "loop": "trainer"}, "TrainingArguments"),
        ({"version": 1, "loop": "lightning"}, "Trainer(precision"),
        ({"version": 1, "loop": ["trainer"]}, "autocast"),
        ({"version": 2, "loop": "trainer"}, "autocast"),
        ("trainer", "autocast"),
    ],
)
def test_a_recording_names_its_framework_without_stacks(fields, said):
    assert said in adviser([], stepscope=fields)("low-precision")


def test_a_device_without_bfloat16_is_not_told_to_use_it():
    volta = [{"id": 0, "name": "V100", "computeMajor": 7, "computeMinor": 0}]
    advice = adviser(matmul("volta_sgemm_64x64_nn"), deviceProperties=volta)("low-precision")
    assert "torch.float16" in advice
    assert not re.search("bfloat16|TF32", advice)


@pytest.mark.parametrize("server", [VLLM, SGLANG, SERVER])
def test_a_server_hears_nothing_of_training(server):
    advise = adviser(server)
    for topic in {*rules(), *training_advice.BY_TOPIC, *serving_advice.BY_TOPIC}:
        assert not re.search(r"(?i)loader|optimizer|gradient|\bloss|epoch|\btrain|DDP", advise(topic)), topic


def test_the_summary_gives_the_frameworks_advice():
    events = []
    for step in range(4):
        at = step * 10_000
        events += [marker(step, at, 10_000), frame("transformers/trainer.py(1984): _run_epoch", at, 9_999)]
        events += [*loader("MultiProcessing", at + 1, 5_000), op("aten::mm", at + 5_010, 4_900)]
    [finding] = load(events).summary().findings
    assert "already has workers" in finding["advice"]
    assert "dataloader_num_workers" in finding["advice"]
