"""Two Gloo ranks that record each parallel scheme with `stepscope.profile`, and then one that records compiled code.

usage: hooked_job.py FOLDER. The processes are forks, since importing torch takes longer than all their work.
"""

import multiprocessing
import os
import sys
import time
from datetime import timedelta

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")

import torch
import torch._dynamo
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed import pipelining

import stepscope

LATE_S = 0.05
IS_OLD = torch.__version__ < "2.6"


def record(name, step):
    with stepscope.profile(f"{sys.argv[1]}/{name}", wait=1, warmup=1, active=2) as profile:
        for number in range(5):  # the last comes after the hooks are removed
            step(number)
            profile.step()


def groups(rank):
    first, second = dist.new_group(), dist.new_group()

    def step(_):
        time.sleep(LATE_S * rank)
        work = dist.all_reduce(torch.ones(10), group=first, async_op=True)
        time.sleep(0.005)
        work.wait()
        functional.all_reduce(torch.ones(20), "sum", second).sum()

    return step


def scatter(rank):
    def step(_):
        functional.reduce_scatter_tensor(torch.ones(8), "sum", 0, dist.group.WORLD).sum()
        dist.all_reduce(torch.ones(3))
        dist.all_to_all_single(torch.empty(2 + 4 * rank, 5), torch.ones(4, 5), [1 + 2 * rank] * 2, [1, 3])

    return step


def pipeline(rank):
    # An old torch's stages need an example, and 2.4's 1F1B deadlocks on Gloo.
    settings = {"group": dist.new_group()} | ({"input_args": torch.ones(2, 4)} if IS_OLD else {})
    stage = pipelining.PipelineStage(torch.nn.Linear(4, 4), rank, 2, torch.device("cpu"), **settings)
    schedule_type = pipelining.ScheduleGPipe if IS_OLD else pipelining.Schedule1F1B
    schedule, x = schedule_type(stage, 3, torch.nn.functional.mse_loss), torch.ones(6, 4)
    return lambda _: schedule.step(target=x) if rank else schedule.step(x)


def compiled_collectives(rank):
    def exchange(x):
        work = dist.all_reduce(x + 1, async_op=True)
        work.wait()
        return functional.all_reduce(x, "sum", dist.group.WORLD) + 1

    compiled, counters, counts = torch.compile(exchange, backend="eager"), torch._dynamo.utils.counters, set()

    def step(number):
        # One rank first compiles before the hooks are there, and the other while they are.
        (compiled if number >= 2 * rank else exchange)(torch.ones(4))
        if number >= 2 * rank:
            compilations = sum(torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER.values())
            # An old dynamo looks once at each function that a hook calls, and leaves it.
            counts.add((compilations if IS_OLD else counters["frames"]["total"], counters["graph_break"].total()))
            assert len(counts) == 1, counts

    return step


def as_rank(rank):
    store = f"file://{sys.argv[1]}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=100), 2, rank)
    methods = [dict(vars(each)) for each in (dist.ProcessGroup, dist.Work, pipelining.stage._PipelineStageBase)]
    for job in (groups, pipeline, compiled_collectives, scatter):
        record(job.__name__, job(rank))
    assert methods == [dict(vars(each)) for each in (dist.ProcessGroup, dist.Work, pipelining.stage._PipelineStageBase)]
    dist.barrier()


def positive(x):
    if x.sum() > 0:  # the break
        return x + 1
    return x


class Net(torch.nn.Module):
    def forward(self, x):
        return x + 1


def alone(_):
    model = torch.compile(Net(), backend="eager", dynamic=False)
    broken = torch.compile(lambda x: positive(x + 1), backend="eager")
    broken(torch.ones(1))
    record("break", lambda _: broken(torch.ones(1)))
    record("shapes", lambda number: model(torch.ones(min(max(number, 1), 3))))


if __name__ == "__main__":
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))  # the first compilation sets much up
    torch._dynamo.reset()
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=target, args=(rank,)) for target, rank in ((as_rank, 0), (as_rank, 1), (alone, 0))]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
