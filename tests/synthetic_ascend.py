"""SYNTHETIC torch_npu recordings, laid out as real ones are. No Ascend hardware made these.

The `new` dialect follows msprof's published source, and has not been compared with a real file.
"""

import gzip
import json

T0_NS = 1_736_400_000 * 10**9
STEP_US = 10_000
HOST, MAIN, QUEUE = 4000, 4000, 4007
WORLD = "10.0.0.1%eth0_60000_0_1736400000"


class Recording:
    """Times are microseconds. `dialect` is "old" (CANN 7), "8" or "new"."""

    def __init__(self, dialect="8", level=1, device=0, task_queue=True):
        self.dialect, self.level, self.task_queue = dialect, level, task_queue
        self.host, self.cann, self.flows, self.count = [], [], [], 0

        def pid(layer, number=device):
            return layer * 100 + number if dialect == "old" else HOST << 10 | layer << 5 | number

        self.calls, self.tasks, self.hccl, self.overlap, self.memory = pid(7, 0), pid(8), pid(9), pid(10), pid(11)
        label = f"NPU {device}" if dialect == "new" else "NPU"
        self.cann += [
            *_process(HOST, "Python", "CPU"),
            *(_process(self.calls, "CANN", "CPU") if level else ()),
            *_process(self.tasks, "Ascend Hardware", label, {2: "Stream 2", 4: "Stream 4"}),
            *_process(
                self.hccl,
                "Communication" if dialect == "new" else "HCCL",
                label,
                {0: f"Group {WORLD if dialect == 'new' else 0} Communication", 1: "Plane 0"},
            ),
            *_process(self.overlap, "Overlap Analysis", label, {0: "Computing", 3: "Free"}),
            *_process(self.memory, "NPU MEM", label),
        ]

    def op(self, name, start, length, **args):
        self.host.append(_slice(name, HOST, MAIN, start, length, "cpu_op", {"Sequence number": -1} | args))

    def call(self, name, start, length, thread=MAIN, **args):
        if self.level:
            self.cann.append(_slice(f"AscendCL@{name}", self.calls, thread, start, length, None, args))

    def enqueue(self, name, start, taken=None, length=20):
        """Takes 10 us of the program's time. Returns what a task needs to be linked to it."""
        self.count += 1
        self.op(name, start, 10)
        thread, at = MAIN, start + 2
        if self.task_queue:
            thread, at, ticket = QUEUE, taken or start + 12, {"correlation_id": self.count}
            own = f"Enqueue@{name}" if self.dialect == "new" else "Enqueue"
            self.host.append(_slice(own, HOST, MAIN, start + 2, 4, "enqueue", ticket))
            self.host.append(_slice(f"Dequeue@{name}", HOST, QUEUE, at, length, "dequeue", ticket))
            self.host += _flow("async_task_queue", self.count, (HOST, MAIN, start + 2), (HOST, QUEUE, at))
        self.call(name, at + 1, length - 2 if self.task_queue else 4, thread, connection_id=self.count)
        return self.count, start, (self.calls, thread, at + 2)

    def task(self, name, task_type, start, length, origin=None, stream=2, **args):
        args = {"Task Type": task_type, "Physic Stream Id": stream, "connection_id": origin[0] if origin else -1} | args
        self._linked(_slice(name, self.tasks, stream, start, length, None, args), start, origin)

    def kernel(self, name, start, length, origin, core="AI_CORE"):
        types = {"old": {"AI_CPU": "AI_CPU"}.get(core, "Other"), "8": core.replace("VECTOR_", ""), "new": core}
        self.task(name, types[self.dialect], start, length, origin)
        self.cann.append(_slice("Computing", self.overlap, 0, start, length, None, {}))

    def collective(self, kind, number, start, length, origin, count=1000):
        name = f"hcom_{kind}__586_{number}_1"
        args = {"connection_id": origin[0], "data_type": "BFP16", "alg_type": "MESH-RING", "count": count}
        args |= {"rank_size": 2} if self.dialect == "new" else {}
        self._linked(_slice(name, self.hccl, 0, start, length, None, args), start, origin)
        unlinked = {"stream": 4, "connection_id": origin[0]}
        if self.dialect == "new":
            self.task(f"{kind}AicpuKernel", "AI_CPU", start, length, **unlinked)
        self.task("Notify Wait", "Notify Wait", start, length - 5, **unlinked)
        self.task("SDMA", "SDMA", start + length - 5, 5, **unlinked)
        if self.level:
            part = {"notify_id": "0", "task type": "Memcpy", "src rank": 0, "dst rank": 1, "transport type": "SDMA"}
            self.cann.append(_slice("Memcpy", self.hccl, 1, start + length - 5, 5, None, part))

    def _linked(self, event, start, origin):
        self.cann.append(event)
        if origin:
            end = event["pid"], event["tid"], start
            self.cann += _flow("HostToDevice", str(2**64 + len(self.cann)), origin[2], end)
            self.flows += _flow("async_npu", T0_NS + start * 1000, (HOST, MAIN, origin[1]), end)

    def sample(self, start, kibibytes):
        counter = {"name": "APP/HBM", "ts": _time(start), "pid": self.memory, "tid": 0, "ph": "C"}
        self.cann.append(counter | {"args": {"KB": kibibytes}})

    @property
    def events(self):
        return self.host + self.cann + self.flows


def _time(microseconds):
    return f"{T0_NS // 1000 + microseconds}.000"


def _slice(name, pid, tid, start, length, category, args):
    event = {"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": _time(start), "dur": length}
    return event | ({"cat": category} if category else {}) | {"args": args}


def _flow(category, number, *ends):
    return [
        {"ph": phase, "name": category, "id": number, "pid": pid, "tid": tid, "ts": _time(at), "cat": category}
        for phase, (pid, tid, at) in zip("sf", ends, strict=True)
    ]


def _process(pid, name, label, threads=None):
    named = [("process_name", 0, {"name": name}), ("process_labels", 0, {"labels": label})]
    named += [("thread_name", tid, {"name": text}) for tid, text in (threads or {}).items()]
    return [{"ph": "M", "name": what, "pid": pid, "tid": tid, "args": args} for what, tid, args in named]


def training(steps=3, late=0, **options):
    """Each step: a 100 us upload, 2,100 us of kernels, an all-reduce that ends at 9,000, and a wait for that.

    The all-reduce starts at 3,000, or `late` after that.
    """
    made = Recording(**options)
    for step in range(steps):
        at = step * STEP_US
        made.op(f"ProfilerStep#{step + 1}", at, STEP_US)
        made.op("aten::copy_", at + 10, 30)
        copy = made.enqueue("acl_memcpy_host_to_device", at + 20)
        made.task("MEMCPY_ASYNC", "PCIE_DMA_SQE", at + 60, 100, copy)
        shapes = {"Input Dims": "64,128;\r\n128,32", "Input type": "float;\r\nfloat"}
        made.op("aten::mm", at + 200, 50, **shapes, **{"Call stack": "net.py(7): forward;\r\ntrain.py(20): main"})
        product = made.enqueue("aclnnMm", at + 220)
        made.kernel("aclnnMm_CastAiCore_Cast", at + 260, 100, product, "AI_VECTOR_CORE")
        made.kernel("aclnnMm_MatMulCommon_MatMulV2", at + 360, 2000, product)
        made.op("c10d::allreduce_", at + 2950 + late, 40)
        made.collective(
            "allReduce", step, at + 3000 + late, 6000 - late, made.enqueue("HcclAllreduce", at + 2960 + late)
        )
        made.task(
            "EVENT_WAIT", "EVENT_WAIT_SQE", at + 3040 + late, 5960 - late, made.enqueue("wait_event", at + 3000 + late)
        )
        made.op("aten::_local_scalar_dense", at + 3100 + late, 5950 - late)
        made.call("aclrtSynchronizeStream", at + 3105 + late, 5905 - late)
        made.cann.append(_slice("Free", made.overlap, 3, at + 9000, 1000, None, {}))
        made.sample(at + 100, 1024.0 * (step + 1))
    return made


def files(recording, rank=0, worker="node_4000", stamp="20250109120000123", packed=False):
    """A recording's folder, by relative path."""
    folder, text = f"{worker}_{stamp}_ascend_pt", json.dumps(recording.events).encode()
    output = f"{folder}/ASCEND_PROFILER_OUTPUT"
    info = {"config": {"experimental_config": {"_profiler_level": f"Level{recording.level}"}}, "rank_id": rank}
    found = {
        f"{output}/trace_view.json{'.gz' * packed}": gzip.compress(text) if packed else text,
        f"{output}/kernel_details.csv": b"Step Id,Name,Duration(us)\n1,Cast,100\n",
        f"{output}/communication.json": b'{"step1": {"p2p": {}, "collective": {}}}',
        f"{output}/analysis.db": b"SQLite format 3\0" + bytes(100),
        f"{folder}/PROF_000001_20250109/mindstudio_profiler_output/msprof_1.json": json.dumps(recording.cann).encode(),
    }
    if recording.dialect == "new":
        info |= {"torch_npu_version": "2.7.1", "cann_version": "8.3.RC1"}
        groups = {WORLD: {"group_name": "default_group", "group_rank": rank, "global_ranks": [0, 1]}}
        found[f"{folder}/profiler_metadata.json"] = json.dumps({"parallel_group_info": groups}).encode()
    return found | {f"{folder}/profiler_info_{rank}.json": json.dumps(info).encode()}
