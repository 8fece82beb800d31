"""Sound jobs that give the analyses something to say. Each takes a seeded `Random`, and gives files by their paths."""

import gzip
import json
import tempfile
from functools import cache
from pathlib import Path

import generate_3d
import generate_timeline
import numpy as np
import synthetic_ascend
import synthetic_hangs
import synthetic_jobs
import synthetic_layers
import synthetic_logs
import synthetic_pipelines
import synthetic_waits
from support import ROOT, annotation, event, frame, kernel, kineto, launch, marker, op

_H100 = [{"id": 0, "name": "NVIDIA H100 80GB HBM3", "totalGlobalMem": 80 << 30, "numSms": 132}]


def saved(save):
    """The files that `save` writes in a folder."""
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder))
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@cache
def recorded(folder):
    paths = sorted((ROOT / "tests/fixtures" / folder).glob("*.json.gz"))
    return {path.stem: gzip.decompress(path.read_bytes()) for path in paths}


def pipeline(chance):
    schedule, size = chance.choice(["1f1b", "gpipe", "interleaved"]), chance.choice([2, 2, 3])
    job = synthetic_pipelines.Job(
        schedule,
        marks=chance.choice(["ours", "torch", "megatron", "deepspeed", "none"]),
        size=size,
        chunks=2 if schedule == "interleaved" else 1,
        microbatches=size * chance.choice([1, 2]),
        last_stage=chance.choice([1, 2]),
        replicas=chance.choice([1, 1, 2]),
        has_groups=chance.random() < 0.7,
    )
    return saved(lambda folder: synthetic_pipelines.save(job, folder))


def messages(chance):
    style = chance.choice(["gloo", "gloo-no-shapes", "nccl", "nccl-annotations", "nccl-batched", "nccl-bare"])
    job = synthetic_waits.Pipeline(style, chance.choice([2, 3]), chance.choice([1, 2]), buffered=chance.random() < 0.3)
    return saved(lambda folder: job.save(folder, steps=3, microbatches=2))


def collectives(chance):
    late_us, kind = chance.choice([0, 5000]), chance.choice(["all_reduce", "all_gather", "broadcast", "all_to_all"])
    return saved(lambda folder: synthetic_waits.gloo_job(folder, late_us, ranks=chance.choice([2, 3]), collective=kind))


def three_dimensions(chance):
    data, tensor, stages = chance.choice([(2, 2, 1), (1, 2, 2), (2, 1, 2), (2, 2, 2)])
    layout = generate_3d.Layout(data, tensor, stages, microbatches=2, layers=1, kernels=2, steps=3)
    return saved(lambda folder: generate_3d.write_job(folder, layout))


def straggler(chance):
    fault = chance.choice([{"slow_kernels": 2}, {"slow_rows": 2}, {"slow_load_us": 3000}, {"reduce_us": 2000}])
    program = synthetic_jobs.Program(1, ranks=chance.choice([2, 3]), steps=4, layers=4, slow_rank=1, **fault)
    return saved(lambda folder: synthetic_jobs.save(program, folder))


def gloo(chance):
    return recorded(f"parallel/{chance.choice(['a2a_skewed', 'a2a_skewed', 'hsdp', 'fsdp2_tp', '1f1b'])}")


def bytedance(chance):
    faults = chance.choice([{"slow": ((1, 0),)}, {"lengths": 0.5}, {"last_stage": 2}, {"collects": 0.3}])
    job = generate_timeline.Job(stages=2, chunks=chance.choice([1, 2]), microbatches=2, steps=3, **faults)
    return {"t.json": json.dumps(generate_timeline.Simulation(job).events()).encode()}


def ascend(chance):
    dialect, files = chance.choice(["old", "8", "new"]), {}
    for rank in range(2):
        recording = synthetic_ascend.training(late=200 * rank, dialect=dialect, device=rank)
        files |= synthetic_ascend.files(recording, rank, f"node_{4000 + rank}")
    return files


# The marks of a prefill, a decode and a mixed iteration.
_ENGINES = [
    ("execute_context_2(600)_generation_0(0)", "execute_context_0(0)_generation_{}(3)", "execute_new_2_cached_4"),
    (
        "execute_10_context_1(sq10sk30sqsq100sqsk300)_generation_0(sq0sk0sqsq0sqsk0)",
        "execute_3_context_0(sq0sk0sqsq0sqsk0)_generation_{}(sq3sk90sqsq3sqsk90)",
        "execute_13_context_1(sq10sk30sqsq100sqsk300)_generation_3(sq3sk90sqsq3sqsk90)",
    ),
    ("execute_model: 1 reqs, 80 toks", "execute_model: {0} reqs, {0} toks", "execute_model: 3 reqs, 80 toks"),
    (
        "step[EXTEND bs=2 toks=12 c_sq=12 c_sqsq=80 c_sqsk=120 c_sk=20]",
        "step[DECODE bs={} g_sqsq=2 g_sqsk=30 g_sk=30]",
        "step[MIXED bs=2 c=1 g=1 c_sq=5 c_sk=8 c_sqsq=25 c_sqsk=40 g_sq=1 g_sk=12]",
    ),
    ("step[EXTEND bs=2 toks=600]", "step[DECODE bs={}]", "step[TARGET_VERIFY bs=2 g_sq=8 g_sk=40]"),
    ("executeStep: 2 ctx reqs, 64 ctx tokens, 0 gen reqs", "executeStep: 0 ctx reqs, {} gen reqs", "decode[bs=7/8]"),
    ("generate[prefill bs=2 toks=400 kv=200]", "generate[decode bs={} toks=2 kv=201]", "generate[whole]"),
    ("vllm/v1/worker/gpu_model_runner.py(9): execute_model",) * 3,
    ("sglang/srt/managers/tp_worker.py(9): forward_batch_generation",) * 3,
]
_MODELS = [["full mlp"] * 4, ["mla mlp", "mla moe", "mla moe", "mla moe"], ["delta mlp", "full mlp"] * 2]


def serving(chance):
    """A server's iterations, through a model of four layers."""
    (prefill, decode, mixed), ranks = chance.choice(_ENGINES), chance.choice([1, 1, 1, 2])
    names = [prefill, decode.format(2), decode.format(3), decode.format(3), mixed, decode.format(3), decode.format(1)]
    work, events = synthetic_layers.decode(chance.choice(_MODELS), parallel=ranks > 1), []
    length, has_graphs = 11 * len(work) + 20, chance.random() < 0.8
    for number, name in enumerate(names):
        at, ids = number * (length + 40), 1000 * number + 1
        is_graph = has_graphs and name != prefill
        events.append((frame if ".py" in name else annotation)(name, at, chance.choice([length, length - 9])))
        if name.startswith("sglang"):
            mode = "decode" if number % 4 else "extend"
            events.append(frame(f"sglang/srt/model_executor/model_runner.py(9): forward_{mode}", at + 1, length - 12))
        events += [launch(ids, at + 2, name="cudaGraphLaunch")] * is_graph
        for place, each in enumerate(work):
            events += [launch(ids + place, at + 2 + 11 * place)] * (not is_graph)
            events.append(kernel(each.name, at + 5 + 11 * place, 10, ids + place * (not is_graph)))
        events.append(launch(ids + 900, at + length, 9, "cudaStreamSynchronize"))
    if prefill.startswith("generate"):
        events.append(annotation("generate[request bs=2 prompt=200 new=4]", 0, 4 * length + 135))
        events.append(annotation("idle between requests", 4 * length + 136, 20))
    return {
        f"rank{rank}.json": kineto(events, deviceProperties=_H100, distributedInfo={"rank": rank, "world_size": ranks})
        for rank in range(ranks)
    }


def layered_training(chance):
    steps = [synthetic_layers.train(3, recomputes=chance.random() < 0.5)] * 3
    events = synthetic_layers.events_of(steps, graphs=chance.random() < 0.7, marks=chance.random() < 0.7)
    return {"t.json": kineto(events, deviceProperties=_H100)}


def waiting(chance):
    ways = ["sync", "cudaMemcpyAsync", "sleepy-poll", "thread", "thread-frames", "spin-in-operator", "mid-queue-spin"]
    loop = synthetic_waits.Loop(chance.choice([*ways, "work-asleep", "work-beside-a-waiting-thread"]), steps=4)
    return {"t.json": kineto(loop.build()[0])}


def planted(chance):
    code = chance.choice(
        ["input-pipeline", "host-bound", "host-sync", "launch-bound", "blocking-copy", "low-precision"]
    )
    program = synthetic_jobs.planted(code, 1).but(ranks=1, steps=4, layers=12)
    return saved(lambda folder: synthetic_jobs.save(program, folder))


def own_recording(chance):
    """With all that docs/formats/recordings.md lists for one process."""
    events, at, loader = [], 0, "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
    settings = {"num_workers": 2, "prefetch_factor": 2, "batch_size": 8, "persistent_workers": False}
    for step in range(5):
        load, compiling = chance.choice([900, 9000]), chance.choice([0, 0, 20_000])
        length, forward = load + compiling + 9000, at + load + 10
        events += [marker(step + 1, at, length), annotation(loader, at + 1, load)]
        events.append(event("stepscope_label", loader, at + 2, 0) | {"ph": "i", "args": settings})
        events += [annotation("_compile.compile_inner (dynamo_timed)", forward, compiling)] * bool(compiling)
        for region in range(3):
            begin = forward + compiling + 1000 * region
            events += [op(f"Torch-Compiled Region: {region}/{step}", begin + 1, 500), op("aten::mm", begin + 2, 400)]
        events += [
            frame("Python GC", at + length - 5000, 2000),
            annotation("Optimizer.step#SGD.step", at + length - 99, 9),
        ]
        sampled = {"tid": 10**9, "Sampled_thread": 1}
        events.append(event("python_sample", "train.py(9): <module>", at, length, **sampled))
        events.append(event("python_sample", "train.py(3): log", at + length - 5500, 5000, **sampled))
        events.append(event("python_sample", "json/a.py(7): dump", at + length - 5400, 900, Installed=True, **sampled))
        events.append(event("python_sample", "data.py(5): __getitem__", at, load, 10**9 + 1, 101, Loader_worker=0))
        at += length
    place = {"file": "train.py", "line": 3}
    exception = {"type": "ValueError", "message": "no data", "step": 4, "time_ns": 5 * 10**12}
    timed = {"step": [*range(1, 21)], "profiler": ["on"] * 5 + ["saving"] + ["off"] * 14}
    timed |= {key: [9000 + 100 * step for step in range(20)] for key in ("wall_us", "device_us")}
    timed |= {key: [3000] * 20 for key in ("cpu_us", "queued_us", "throttled_us")}
    fields = {"version": 1, "loop": "trainer", "timed_steps": timed, "first_job_step": 3, "cores": 2}
    fields["compiled_functions"] = [
        place | {"frame": 0, "name": "f", "qualified_name": "A.f", "failed_guard": "n == 1"}
    ]
    fields["graph_breaks"] = [{"reason": "Unsupported: print", "stack": [["train.py", 3, "f"]]}]
    fields["sampling"] = {
        "samples": 99,
        "duration_ns": 1000 * at,
        "start_ns": 5 * 10**12,
        "times_us": [*range(0, at, 999)],
    }
    if chance.random() < 0.4:
        fields["cut_short_by"] = chance.choice(["exception", "exception", "interruption", "exit"])
        fields["exception"] = exception | {"frames": [place | {"function": "f", "bytes": [0, 9]}]}
    return {"t.json": kineto(events, stepscope=fields, baseTimeNanoseconds=0)}


def watched(chance):
    """Something in each rank's steps jumps, creeps, recurs or stalls."""
    step, ranks = np.arange(chance.choice([31, 40, 120, 400])), chance.choice([1, 2, 3])
    at, size, every = chance.randrange(len(step)), chance.choice([3, 30, 3000]), chance.choice([2, 3, 7])
    shapes = [step >= at, step < at, step / len(step), step % every == 0, (step * step % 23 == 1) & (step > at)]
    header = {"world_size": ranks} | ({"device": "cuda:0"} if chance.random() < 0.3 else {})
    units = dict.fromkeys(("gc_ns", "evaluation_ns", "checkpoint_ns", "host_bytes", "device_bytes"), 10**6)
    units |= dict.fromkeys(("extra", "load", "backward", "wait", "queued"), 1)

    def save(folder):
        for rank in range(ranks):
            faults = {key: chance.choice(shapes) * size * units[key] for key in chance.sample(list(units), 2)}
            synthetic_logs.write_log(
                folder, rank, steps=len(step), header=header, parts=chance.choice([1, 2]), **faults
            )

    return saved(save)


def hung(chance):
    """Dumps whose calls and groups agree only by chance."""
    ranks, backend = range(chance.choice([2, 3, 4])), chance.choice(["nccl", "gloo"])
    groups = {"0": ranks, "1": ranks[:2], "2": chance.choice([ranks[1:], ()])}
    operations = ["all_reduce", "all_reduce", "broadcast", "all_to_all", "coalesced", "send 0->1", "recv 1<-0", "send"]
    program = [(chance.choice(operations), chance.choice(list(groups))) for _ in range(chance.choice([1, 3]))] * 4
    files = {}
    for rank in ranks[chance.random() < 0.2 :]:
        calls = [call for call in program[: len(program) - chance.choice([0, 0, 1, 3])] if chance.random() < 0.93]
        entries, done = [], len(calls) - chance.choice([0, 1, 1, 2, 9])
        for at, (operation, group) in enumerate(calls):
            number = sum(each[1] == group for each in calls[: at + 1])
            state = "completed" if at < done else chance.choice(["scheduled", "started"])
            more = {"size": chance.choice([8] * 20 + [9]), "line": len(operation), "pg_id": int(group)}
            entry = synthetic_hangs.entry(number, operation, group, state=state, **more)
            entries.append(entry | {"profiling_name": f"{backend}:{operation}"})
            if backend == "gloo":
                entries[-1] |= {"state": "scheduled"}
        dump = synthetic_hangs.dump(entries[chance.choice([0, 0, max(done, 0)]) :], groups)
        counters = ("last_enqueued_collective", "last_completed_collective")
        if chance.random() < 0.5:
            dump["pg_status"] = {name: {key: chance.randrange(-1, 6) for key in counters} for name in groups}
        files[f"dump_{rank}"] = json.dumps(dump).encode()
    return files


OF_SEVERAL_RANKS = (pipeline, pipeline, messages, collectives, three_dimensions, straggler, gloo, bytedance, ascend)
OF_MODELS = (serving, serving, serving, layered_training)
OF_ONE_PROCESS = (waiting, planted, own_recording, own_recording)

_DENSE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 8}
_DENSE |= {
    "num_key_value_heads": 2,
    "vocab_size": 8192,
    "hidden_act": "silu",
    "model_type": "llama",
    "dtype": "float16",
}
_EXPERTS = {"n_routed_experts": 16, "n_shared_experts": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_LATENT = {"q_lora_rank": 256, "kv_lora_rank": 64, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
_LINEAR = {f"linear_{key}": 16 for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
_SCHEME = {"weights": {"num_bits": 4, "group_size": 128, "type": "int"}, "input_activations": {"type": "int"}}
CONFIGS = (
    _DENSE,
    _DENSE | _EXPERTS | _LATENT | {"first_k_dense_replace": 1, "moe_layer_freq": 1, "decoder_sparse_step": 1},
    {"text_config": _DENSE | _LINEAR | {"layer_types": ["linear_attention", "full_attention"] * 2, "head_dim": 64}},
    _DENSE | {"sliding_window": 16, "sliding_window_pattern": 2, "max_window_layers": 1},
    _DENSE | _EXPERTS | {"mlp_only_layers": [0], "quantization_config": {"quant_method": "awq", "bits": 4}},
    _DENSE | {"quantization_config": {"config_groups": {"a": _SCHEME}, "ignore": ["model.layers.0.self_attn"]}},
    {"n_embd": 768, "n_layer": 4, "n_head": 12, "n_inner": None, "vocab_size": 50257},
)
