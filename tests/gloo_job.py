"""One rank of a two-rank Gloo job, in which rank 1 is late for each all-reduce. Usage: RANK FOLDER."""

import datetime
import sys
import time

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, schedule

rank, folder = int(sys.argv[1]), sys.argv[2]
torch.set_num_threads(1)
dist.init_process_group(
    "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2, timeout=datetime.timedelta(seconds=60)
)
with profile(
    activities=[ProfilerActivity.CPU],
    record_shapes=True,
    schedule=schedule(wait=0, warmup=1 + rank, active=4 - rank, repeat=1),  # rank 0 records one step more
    on_trace_ready=lambda done: done.export_chrome_trace(f"{folder}/traces/rank{rank}.json"),
) as profiler:
    for _ in range(5):
        time.sleep(0.1 * rank)
        dist.all_reduce(torch.ones(1000))
        dist.broadcast(torch.ones(10, dtype=torch.int64), 0)
        dist.all_gather([torch.empty(50), torch.empty(50)], torch.ones(50))
        (dist.recv if rank else dist.send)(torch.ones(7), 1 - rank)
        dist.barrier()
        profiler.step()
dist.destroy_process_group()
