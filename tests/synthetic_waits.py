"""Synthetic jobs for each way of waiting, built twice to learn a change's true effect. Times are microseconds."""

import random
from dataclasses import dataclass, replace

from support import annotation, frame, kernel, launch, marker, op, write
from synthetic_jobs import HALF_GEMM

LOCK = "<built-in method acquire of _thread.lock object at 0x7f{:04x}>"
WAITS = (
    *("sync", "cudaMemcpy", "hipMemcpyWithStream", "poll", "sleepy-poll", "polling-thread", "thread", "thread-frames"),
    *("spin", "spin-in-operator", "spin-on-a-tensor", "mid-queue-spin"),
)


@dataclass(frozen=True)
class Loop:
    """Each step prepares for 2 ms, launches four matmuls of 4 ms, and then waits or works in the given way."""

    how: str
    seed: int = 1
    steps: int = 8
    jitter: float = 0.15
    factor: float = 1  # on the matmuls
    work_us: float = 16_000  # for the ways that work
    afterwards_us: int = 0  # unmarked work after the wait

    def but(self, **changes):
        return replace(self, **changes)

    def build(self):
        """Its events, its mean step, and its mean wait."""
        chance, events, host, device, waited = random.Random(self.seed), [], 0, 0, 0
        done = []  # the first step also fills the device's queue, so the true step time is that of the others
        for step in range(self.steps):
            began, ids, ends = host, 100 * step + 1, []
            events.append(annotation("prepare", host + 5, 2000))
            host += 2010
            for index in range(4):
                length = round(4000 * self.factor * chance.uniform(1 - self.jitter, 1 + self.jitter))
                start = max(host + 20, device + 1)
                events += [op("aten::mm", host, 20), launch(ids + index, host + 10, 5)]
                events.append(kernel(HALF_GEMM, start, length, ids + index))
                host, device = host + 25, start + length
                ends.append(device)
            resumed = self._wait(events, host, ends, ids + 50, step)
            waited, host = waited + resumed - host, resumed + self.afterwards_us
            events += [op("aten::view", host + 2, 5), marker(step + 1, began, host + 10 - began)]
            host += 12
            done.append(max(host, device))
        step_us = (done[-1] - done[0]) / (self.steps - 1) if self.steps > 1 else done[0]
        return events, 1000 * step_us, 1000 * waited / self.steps

    def _wait(self, events, at, ends, correlation, step):
        done, how = max(ends[-1], at), self.how
        if how == "sync":
            events.append(launch(correlation, at, done + 5 - at, "cudaStreamSynchronize"))
        elif "Memcpy" in how:
            events += [op("aten::item", at, done + 12 - at), launch(correlation, at + 1, done + 10 - at, how)]
            events.append(kernel("Memcpy DtoH (Device -> Pinned)", done + 2, 3, correlation, category="gpu_memcpy"))
        elif "poll" in how:
            pause, thread = 400 if how == "sleepy-poll" else 30, 2 if how == "polling-thread" else 1
            polls = range(at, done + pause, pause)
            events += [launch(10**6 + each, each, 2, "cudaEventQuery", tid=thread) for each in polls]
            done = polls[-1]
        elif how.startswith("thread"):
            events.append(launch(correlation, at + 40, done + 5 - at - 40, "cudaEventSynchronize", tid=2))
            events += [frame(LOCK.format(step), at + 3, done + 100 - at)] * (how == "thread-frames")
            done += 100
        elif how == "spin-in-operator":
            events.append(op("deep_ep::dispatch", at, done + 12 - at))
        elif how == "spin-on-a-tensor":
            events += [op("aten::is_nonzero", each, 10) for each in range(at, done, 25)]
        elif how == "mid-queue-spin":
            done = max(ends[-2], at)
        elif how.startswith("work"):
            events += [op("aten::sort", at, self.work_us)] * (how == "work-in-operator")
            events += [frame("<built-in function sleep>", at + 1, self.work_us)] * (how == "work-asleep")
            if how == "work-beside-a-waiting-thread":
                events.append(launch(correlation, at + 40, done + 5 - at - 40, "cudaEventSynchronize", tid=2))
            at += self.work_us + 5
            events.append(launch(correlation + 1, at, max(done - at, 0) + 5, "cudaStreamSynchronize"))
            done = max(done, at)
        return done + 15


@dataclass(frozen=True)
class Pipeline:
    """Microbatches go down the stages, and then one message comes back up. Chains of stages run side by side."""

    style: str  # how messages are recorded: gloo, gloo-no-shapes, nccl, nccl-annotations, nccl-batched or nccl-bare
    stages: int = 3
    chains: int = 1
    first_us: int = 12_000
    buffered: bool = False
    preempted_us: int = 0  # inside Gloo's call to send, once the data has left
    skew_us: int = 0  # between the clocks of neighbouring ranks

    def but(self, **changes):
        return replace(self, **changes)

    def save(self, folder, steps=4, microbatches=3):
        """Returns the mean step."""
        world = self.stages * self.chains
        for chain in range(self.chains):
            members = list(range(chain, world, self.chains))
            events, clocks = [[] for _ in members], [0] * self.stages
            for step in range(steps):
                began = list(clocks)
                for _ in range(microbatches):
                    for stage in range(self.stages):
                        length = 3000 if stage else self.first_us
                        events[stage].append(op("later" if stage else "first", clocks[stage] + 5, length))
                        clocks[stage] += length + 10
                        if stage + 1 < self.stages:
                            self._message(events, clocks, members, stage, stage + 1)
                for stage in reversed(range(1, self.stages)):
                    self._message(events, clocks, members, stage, stage - 1)
                for stage in range(self.stages):
                    events[stage].append(marker(step + 1, began[stage], clocks[stage] - began[stage]))
            for rank, own in zip(members, events, strict=True):
                groups = [list(range(world)), *[members] * (self.chains > 1)]
                config = [{"pg_name": str(n), "pg_size": len(each), "ranks": each} for n, each in enumerate(groups)]
                info = {"rank": rank, "world_size": world, "pg_config": config}
                shifted = [each | {"ts": each["ts"] + rank * self.skew_us} for each in own]
                write(folder / f"rank{rank}.json", shifted, distributedInfo=info, baseTimeNanoseconds=17 * 10**17)
        return 1000 * clocks[0] / steps

    def _message(self, events, clocks, members, sender, receiver):
        posted = {stage: clocks[stage] + 30 for stage in (sender, receiver)}
        ends = dict.fromkeys(posted, max(posted.values()) + 100)
        if self.buffered:
            ends[sender] = posted[sender] + 100
        for own, peer, word in ((sender, receiver, "send"), (receiver, sender, "recv")):
            at, length, call = clocks[own], ends[own] - posted[own], "c10d::send" if word == "send" else "c10d::recv_"
            clocks[own] = ends[own] + 10
            if self.style.startswith("gloo"):
                inputs = {"Concrete_Inputs": ["", "", str(peer), "0"]} if self.style == "gloo" else {}
                late = self.preempted_us * (word == "send")
                events[own] += [
                    op(call, at + 2, 35 + late, **inputs),
                    annotation(f"gloo:{word}", posted[own] + late, max(length - late, 10)),
                ]
                clocks[own] = max(clocks[own], posted[own] + late + 20)
                continue
            number = len(events[own]) + 1
            args = {"Collective_name": word, "Process_Group_Ranks": str(members), "Group_size": len(members)}
            args |= {"Dst_Rank" if word == "send" else "Src_Rank": members[peer]}
            arrow = f"nccl:{word} {own}{'->' if word == 'send' else '<-'}{peer}"
            events[own] += {
                "nccl": [op("record_param_comms", at + 2, 26, **args)],
                "nccl-annotations": [op(call, at + 2, 26), annotation(arrow, at + 10, 16)],
                "nccl-batched": [
                    op("record_param_comms", at + 2, 5, **args),
                    annotation("nccl:coalesced", at + 10, 16),
                ],
                "nccl-bare": [annotation("nccl:coalesced", at + 10, 16)],
            }[self.style]
            events[own] += [launch(number, at + 20, 4), kernel("ncclDevKernel_SendRecv", posted[own], length, number)]
            events[own].append(launch(number + 1, at + 32, ends[own] + 5 - at - 32, "cudaDeviceSynchronize"))


def gloo_job(folder, late_us, *, stamped_late_us=0, resumes_late_us=0, ranks=2, given=None, collective="all_reduce"):
    """Each step computes for 10 ms and then blocks in a collective, to which rank 1 comes late. Returns the step."""
    length = 10_000 + late_us + 1500 + resumes_late_us + 2000
    for rank in given or range(ranks):
        events = []
        for step in range(5):
            at, own = step * length, late_us * (rank == 1)
            done = at + 10_000 + late_us + 1500
            events += [marker(step + 1, at, length - 2), op("aten::mm", at + 2, 9900)]
            events += [annotation("augment", at + 9910, own)] * bool(own)
            events.append(op(f"c10d::{collective.replace('_', '')}_", at + 9950 + own, 50))
            start = at + 10_020 + own
            events.append(annotation(f"gloo:{collective}", start, done + stamped_late_us * (rank == 0) - start, tid=2))
            events.append(op("aten::add_", done + resumes_late_us + 20, 1970))
        write(folder / f"rank{rank}.json", events, distributedInfo={"rank": rank, "world_size": ranks})
    return 1000 * length
