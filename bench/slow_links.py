"""Checks `whatif --bandwidth` for one dimension against reruns over a link that really is faster or slower.

Four ranks train with tensor and data parallelism on Gloo. Each dimension has an address of its own, whose traffic the
kernel limits to a rate. That needs Linux, `ip` and `tc`. It runs in a network namespace of its own.

    python bench/slow_links.py /tmp/links
"""

import argparse
import datetime
import os
import subprocess
import sys
from pathlib import Path

import parallel_jobs
import torch
import torch.distributed as dist
from torch import nn

import stepscope

GROUPS = {"tp": [[0, 2], [1, 3]], "dp": [[0, 1], [2, 3]]}
MEGABITS = 12
CHANGES = [("tp", 1), ("tp", 2), ("tp", 0.5), ("dp", 2), ("dp", 0.5)]  # the first changes nothing
SCHEMES = ("blocking", "overlapped")  # whether gradients are reduced after the backward pass, or during it
WIDTH, BLOCKS, SECONDS = 256, 3, 0.25


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _make_links() -> None:
    _run("ip link set lo up mtu 9000")
    _run("ip link add tp type veth peer name dp")
    _run("tc qdisc add dev lo root handle 1: htb")  # traffic between local addresses goes through loopback
    for number, name in enumerate(GROUPS, 1):
        _run(f"ip address add 10.0.{number}.1/24 dev {name}")
        _run(f"ip link set {name} up")
        _run(f"tc filter add dev lo parent 1: protocol ip u32 match ip dst 10.0.{number}.1 flowid 1:{number}")


def _set_rates(dimension: str, factor: float) -> None:
    for number, name in enumerate(GROUPS, 1):
        rate = MEGABITS * (factor if name == dimension else 1)
        limit = f"htb rate {rate}mbit burst 20k cburst 20k quantum 9000"
        _run(f"tc class replace dev lo parent 1: classid 1:{number} {limit}")


class _Summed(torch.autograd.Function):
    """Stands for both all-reduces of a tensor-parallel block."""

    @staticmethod
    def forward(context, values, group):
        context.group, values = group, values.clone()
        dist.all_reduce(values, group=group)
        return values

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(gradient := gradient.contiguous().clone(), group=context.group)
        return gradient, None


class _Block(nn.Linear):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(WIDTH, WIDTH, bias=False)
        self.group = group

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return _Summed.apply(parallel_jobs.compute(super().forward(values), SECONDS), self.group)


def _run_rank(rank: int, store: str, scheme: str, out: Path) -> None:
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 4, rank)
    groups = {}
    for name, members in GROUPS.items():
        os.environ["GLOO_SOCKET_IFNAME"] = name
        groups[name], _ = dist.new_subgroups_by_enumeration(members)
    network: nn.Module = nn.Sequential(*(_Block(groups["tp"]) for _ in range(BLOCKS)))
    if scheme == "overlapped":
        network = nn.parallel.DistributedDataParallel(network, process_group=groups["dp"], bucket_cap_mb=0.1)
    optimizer, batch = torch.optim.SGD(network.parameters(), lr=1e-9), torch.randn(WIDTH // 2, WIDTH)
    for dimension, factor in CHANGES:
        if rank == 0:
            _set_rates(dimension, factor)
        folder = out / f"{scheme}-{dimension}-{factor}"
        with stepscope.profile(folder, wait=0, warmup=2, active=3, repeat=1, worker_name=f"rank{rank}") as profiler:
            dist.barrier()
            for _ in range(5):
                network(batch).sum().backward()
                for parameter in network.parameters() if scheme == "blocking" else ():
                    dist.all_reduce(parameter.grad, group=groups["dp"])
                optimizer.step()
                optimizer.zero_grad()
                profiler.step()
        dist.barrier()
    os._exit(0)  # Gloo's teardown may wait for ranks that have gone


def record(scheme: str, out: Path) -> None:
    if not parallel_jobs.fork_ranks(4, _run_rank, scheme, out):
        sys.exit(f"{scheme} failed")


def score(out: Path) -> None:
    print("scheme\tchange\tbefore_ms\trerun_ms\tpredicted_ms\tlow_ms\thigh_ms\terror\terror_of_no_change")
    for scheme in SCHEMES:
        before, *reruns = (stepscope.load(out / f"{scheme}-{dimension}-{factor}") for dimension, factor in CHANGES)
        for (dimension, factor), rerun in zip(CHANGES[1:], reruns, strict=True):
            [said] = before.whatif(bandwidth={dimension: factor}).rows("verdict")
            real = rerun.whatif(bandwidth=1).rows("verdict")[0]["measured_ns"]
            times = said["measured_ns"], real, *(said[f"predicted{each}_ns"] for each in ("", "_low", "_high"))
            errors = (f"{said[each] / real - 1:+.1%}" for each in ("predicted_ns", "measured_ns"))
            print(scheme, f"{dimension}={factor}", *(round(each / 1e6) for each in times), *errors, sep="\t")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--score-only", action="store_true", help="use the recordings that are there")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        import torch._dynamo
        import torch._inductor.config  # noqa: F401  the profiler imports these in every rank otherwise

        _make_links()
        for scheme in SCHEMES:
            record(scheme, options.out)
        return
    if not options.score_only:
        subprocess.run(["unshare", "-rn", sys.executable, __file__, options.out, "--inside"], check=True)
    score(options.out)


if __name__ == "__main__":
    main()
