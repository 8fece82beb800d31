"""Writes a synthetic trace of a server that marks its prefills and decodes as vLLM does, at any size.

python bench/generate_serving.py OUT.json GIGABYTES
"""

import sys
from pathlib import Path

from generate import LAYERS, MAIN_THREAD, Job, Operator, layer_operators
from generate_long import write_repeated

_REQUESTS, _PROMPT_TOKENS, _DECODES = 8, 512, 15
_SAMPLE = Operator(("aten::argmax",), "void at::native::reduce_kernel<512, 1, ArgMaxOps<float>>()", 30_000, ())


class ServingJob(Job):
    def iteration(self, name: str, speed: int) -> None:
        for _ in self.scope("user_annotation", name, MAIN_THREAD):
            for layer in range(LAYERS):
                for each in layer_operators(layer):
                    self.operator(Operator(each.path, each.kernel, each.device_ns // speed, each.dims), MAIN_THREAD)
            self.operator(_SAMPLE, MAIN_THREAD)
            self.synchronize()
        self.spend(300_000)


def write_serving_trace(path: Path, size_bytes: float) -> None:
    job = ServingJob(0)
    began = job.now
    job.iteration(f"execute_context_{_REQUESTS}({_REQUESTS * _PROMPT_TOKENS})_generation_0(0)", 1)
    for _ in range(_DECODES):
        job.iteration(f"execute_context_0(0)_generation_{_REQUESTS}({_REQUESTS})", 8)
    write_repeated(path, size_bytes, [job.host, job.device], began, job.now)


if __name__ == "__main__":
    write_serving_trace(Path(sys.argv[1]), float(sys.argv[2]) * 1e9)
