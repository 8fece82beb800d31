"""Writes a synthetic CPU-only trace with Python frames and memory events, which has more events to the gigabyte.

python bench/generate_dense.py OUT.json GIGABYTES
"""

import sys
from pathlib import Path

from generate import LAYERS, MAIN_THREAD, PID, Job, Operator, layer_operators, microseconds
from generate_long import write_repeated

_STEPS = 4
_ON_CPU = {"aten::_flash_attention_forward": "aten::_scaled_dot_product_flash_attention_for_cpu"}


class CpuJob(Job):
    def __init__(self) -> None:
        super().__init__(0)
        self.frames: list[str] = []
        self.allocated = 0

    def record(self, side: list[str], category: str, name: str, inside: object, args: str = "") -> None:
        self.external_id += 1
        start, slot, number = self.now, len(side), self.external_id
        side.append("")
        self.spend(1_500)
        if callable(inside):
            inside()
        self.spend(1_000)
        ids = f'"id": {number}' if side is self.frames else f'{args}"External id": {number}'
        side[slot] = (
            f'{{"ph": "X", "cat": "{category}", "name": "{name}", "pid": {PID}, "tid": {MAIN_THREAD}, '
            f'"ts": {microseconds(start)}, "dur": {microseconds(self.now - start)}, "args": {{{ids}}}}},\n'
        )

    def frame(self, name: str, inside: object = None) -> None:
        self.record(self.frames, "python_function", name, inside)

    def allocate(self, address: int, size: int) -> None:
        self.allocated += size
        self.host.append(
            f'{{"ph": "i", "cat": "cpu_instant_event", "s": "t", "name": "[memory]", "pid": {PID}, '
            f'"tid": {MAIN_THREAD}, "ts": {microseconds(self.now)}, "args": {{"Total Reserved": 0, '
            f'"Total Allocated": {self.allocated}, "Bytes": {size}, "Addr": {address}, "Device Id": -1, '
            '"Device Type": 0}},\n'
        )

    def call(self, path: tuple[str, ...], sequence: int, is_backward: bool) -> None:
        if not path:
            self.allocate(4096 * (sequence % 1000 + 1), -4096 if is_backward else 4096)
            return
        link = f'"Sequence number": {sequence}, "Fwd thread id": {int(is_backward)}, '
        name = _ON_CPU.get(path[0], path[0])
        self.record(self.host, "cpu_op", name, lambda: self.call(path[1:], sequence, is_backward), link)

    def module(self, name: str, operator: Operator, sequence: int) -> None:
        def forward() -> None:
            self.frame("torch/nn/modules/module.py(1927): __getattr__")
            self.frame(f"<built-in function {operator.path[0][6:]}>", lambda: self.call(operator.path, sequence, False))

        self.frame(f"nn.Module: {name}", lambda: self.frame("model.py(42): forward", forward))

    def train(self) -> None:
        operators = [operator for layer in range(LAYERS) for operator in layer_operators(layer)]
        first, self.sequence = self.sequence + 1, self.sequence + len(operators)
        for place, operator in enumerate(operators):
            self.module(f"Layer_{place}", operator, first + place)
        for place, operator in reversed(list(enumerate(operators))):
            self.call(("autograd::engine::evaluate_function: Backward0", operator.path[-1]), first + place, True)


def write_dense_trace(path: Path, size_bytes: float) -> None:
    job = CpuJob()
    began = job.now
    for number in range(_STEPS):
        job.record(job.host, "user_annotation", f"ProfilerStep#{number + 1}", job.train)
    head = '{"schemaVersion": 1, "deviceProperties": [], "with_stack": 1, "traceEvents": [\n'
    write_repeated(path, size_bytes, [job.host, job.frames], began, job.now, head)


if __name__ == "__main__":
    write_dense_trace(Path(sys.argv[1]), float(sys.argv[2]) * 1e9)
