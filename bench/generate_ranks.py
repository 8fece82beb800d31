"""Writes a synthetic job of many ranks, in tensor-parallel and data-parallel groups, with one slow rank.

python bench/generate_ranks.py FOLDER RANKS
"""

import json
import sys
from pathlib import Path

import numpy as np
from generate import ALL_REDUCE, MAIN_THREAD, PID, closing, opening, ranks_text, slice_text

TENSOR_PARALLEL = 8
_GEMM = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64_cublas"
_KERNELS_PER_LAYER = 10
_CALL_NS = 12_000


def slow_rank(ranks: int) -> int:
    return ranks * 5 // 7


def write_job(folder: Path, ranks: int, steps: int = 6, layers: int = 12) -> None:
    """Each layer computes and then reduces within its node; each step ends by reducing across the nodes."""
    random, everyone = np.random.default_rng(0), np.arange(ranks)
    speed = np.where(everyone == slow_rank(ranks), 1.4, 1.0)
    groups = {"tensor": everyone // TENSOR_PARALLEL, "data": everyone % TENSOR_PARALLEL}
    host, device = np.zeros(ranks, np.int64), np.zeros(ranks, np.int64)
    calls, markers, sequence = [], [], dict.fromkeys(groups, 0)

    def run(kind: str | None, length: int) -> None:
        nonlocal host, device
        start = np.maximum(host + _CALL_NS, device + 1_000)
        if kind:
            last = np.zeros(ranks, np.int64)
            np.maximum.at(last, groups[kind], start)
            end, sequence[kind] = last[groups[kind]] + length, sequence[kind] + 1
        else:
            end = start + (length * speed * random.uniform(0.98, 1.02, ranks)).astype(np.int64)
        calls.append((kind, sequence.get(kind), host, start, end))
        host, device = host + _CALL_NS + 2_000, end

    for _ in range(steps):
        began = host
        for _ in range(layers):
            for _ in range(_KERNELS_PER_LAYER):
                run(None, 200_000)
            run("tensor", 60_000)
        if ranks > TENSOR_PARALLEL:
            run("data", 900_000)
        markers.append((began, host, host := device + 5_000))

    folder.mkdir(parents=True, exist_ok=True)
    for rank in range(ranks):
        zero = 4_203_669_603_000_000 + int(random.integers(0, 2_000_000))  # no two clocks agree
        described = {kind: _group(kind, group, rank) for kind, group in groups.items()}
        lines = [opening(rank, ranks)]

        def on_host(category: str, name: str, start: int, length: int, args: str = "", zero: int = zero) -> str:
            return slice_text(category, name, PID, MAIN_THREAD, zero + int(start), int(length), args)

        for number, (began, waits, ended) in enumerate(markers, 1):
            lines.append(on_host("user_annotation", f"ProfilerStep#{number}", began[rank], ended[rank] - began[rank]))
            lines.append(on_host("cuda_runtime", "cudaDeviceSynchronize", waits[rank], ended[rank] - waits[rank] - 999))
        for number, (kind, turn, called, start, end) in enumerate(calls, 1):
            ids = f'"External id": {number}, "correlation": {number}'
            lines.append(on_host("cpu_op", "record_param_comms" if kind else "aten::mm", called[rank], _CALL_NS, ids))
            lines.append(on_host("cuda_runtime", "cudaLaunchKernel", called[rank] + 5_000, 4_000, ids))
            args = f'{ids}, "device": 0, "stream": 7' + (f', {described[kind]}, "Seq": {turn}' if kind else "")
            first, length = zero + int(start[rank]), int(end[rank] - start[rank])
            lines.append(slice_text("kernel", ALL_REDUCE if kind else _GEMM, 0, 7, first, length, args))
        lines.append(closing(zero + int(host[rank])))
        (folder / f"rank{rank}.pt.trace.json").write_text("".join(lines))


def _group(kind: str, group: np.ndarray, rank: int) -> str:
    members = np.flatnonzero(group == group[rank]).tolist()
    fields = {"Collective name": "allreduce", "In msg nelems": 1 << 22, "Out msg nelems": 1 << 22, "dtype": "BFloat16"}
    fields |= {
        "Group size": len(members),
        "Process Group Name": f"{kind}{group[rank]}",
        "Process Group Ranks": ranks_text(members),
    }
    return json.dumps(fields)[1:-1]


if __name__ == "__main__":
    write_job(Path(sys.argv[1]), int(sys.argv[2]))
