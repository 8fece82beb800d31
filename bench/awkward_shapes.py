"""Synthetic traces that are extreme in one way. Each shape yields the texts of its events, for a size `n`."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

Events = Iterator[str]
T0 = 5_000_000_000  # microseconds
GEMM, ALL_REDUCE = "ampere_sgemm_64x64_nn", "ncclDevKernel_AllReduce_Sum_f32_RING_LL"
_STEPS = 4


def host(category: str, name: str, start: int, duration: int, args: str = "", tid: int = 1, pid: int = 10**6) -> str:
    return (
        f'{{"ph":"X","cat":"{category}","name":"{name}","pid":{pid},"tid":{tid},'
        f'"ts":{T0 + start},"dur":{duration},"args":{{{args}}}}}'
    )


def mark(phase: str, category: str, name: str, time: int, more: str = "", tid: int = 1, pid: int = 10**6) -> str:
    return f'{{"ph":"{phase}","cat":"{category}","name":"{name}","pid":{pid},"tid":{tid},"ts":{T0 + time}{more}}}'


def call(number: int, start: int, name: str = "cudaLaunchKernel", duration: int = 2, **where: int) -> str:
    return host("cuda_runtime", name, start, duration, f'"correlation":{number + 1}', **where)


def kernel(name: str, number: int, start: int, duration: int, stream: int = 7, device: int = 0, more: str = "") -> str:
    args = f'"device":{device},"stream":{stream},"correlation":{number + 1}{more}'
    return host("gpu_memcpy" if name.startswith("Memcpy") else "kernel", name, start, duration, args, stream, device)


def markers(length: int, count: int = _STEPS) -> Events:
    """`count` steps that share `length` microseconds."""
    each = -(-length // count)
    return (host("user_annotation", f"ProfilerStep#{step + 1}", step * each, each) for step in range(count))


def launching(number: int, at: int, name: str = GEMM, stream: int = 7, device: int = 0, **where: int) -> Events:
    """An operator, its launch and its kernel, within 10 microseconds."""
    yield host("cpu_op", "aten::mm", at + 1, 5, **where)
    yield call(number, at + 2, **where)
    yield kernel(name, number, at + 5, 3 + number % 2, stream, device)


def _names(category: str, pattern: str, n: int) -> Events:
    """One in a hundred launches a kernel."""
    yield from markers(10 * n)
    for each in range(n):
        yield host(category, pattern.format(each, _tag(each)), 10 * each, 7 + each % 3)
        if each % 100 == 0:
            yield from launching(each, 10 * each)


def _tag(number: int) -> str:
    """As a hash would be: more than a number tells it from the others."""
    return f"{number * 0x9E3779B97F4A7C15 % 2**48:012x}"


def _kernel_names(label: Callable[[int], str], n: int) -> Events:
    yield from markers(10 * n)
    for each in range(n):
        name = f"void ns::{('fused', 'relu', 'sgemm')[each % 3]}_{label(each)}_kernel<float, {each % 7}>(float*, int)"
        yield from (call(each, 10 * each), kernel(name, each, 10 * each + 5, 3 + each % 2))


def _call_names(n: int) -> Events:
    yield from markers(30 * n)
    for each in range(3 * n):
        yield from (call(each, 10 * each, f"runFunction node_{each % n}"), kernel(GEMM, each, 10 * each + 5, 1))


def _categories(n: int) -> Events:
    yield from markers(10 * n)
    for each in range(n):
        yield from (host("cpu_op", "aten::add", 10 * each, 7), host(f"category {each}", "work", 10 * each + 1, 5))


def _graphs(n: int) -> Events:
    """Each is launched twice, and has kernels of its own."""
    yield from markers(20 * n)
    for each in range(2 * n):
        yield call(each, 10 * each, "cudaGraphLaunch")
        yield from (kernel(f"relu_{each % n}_{part}", each, 10 * each + 4 + 2 * part, 1) for part in range(2))


def _open_requests(n: int) -> Events:
    """Asynchronous slices, all open at once."""
    yield from markers(2 * n + 10)
    for phase, first in (("b", 0), ("e", n)):
        yield from (mark(phase, "request", "serve", first + each, f',"id":{each}') for each in range(n))


def _shapes(n: int) -> Events:
    yield from markers(10 * n)
    for each in range(n):
        args = f'"Input type":["float","float"],"Input Dims":[[{each + 1},64],[64,64]]'
        yield host("cpu_op", "aten::mm", 10 * each, 7, args)
        if each % 10 == 0:
            yield call(each, 10 * each + 1)
            yield kernel(GEMM, each, 10 * each + 5, 30, more=f',"grid":[{each + 1},1,1],"block":[128,1,1]')


def _argument_keys(n: int) -> Events:
    yield from markers(10 * n)
    for each in range(n):
        yield host("cpu_op", "aten::add", 10 * each, 7, f'"key {each}":"value {each}"')


def _deep(category: str, pattern: str, n: int) -> Events:
    """In each step, `n` slices inside each other. Every tenth launches a kernel before it calls the next."""
    length = 12 * n + 20
    yield from markers(_STEPS * length)
    for step in range(_STEPS):
        for level in range(n):
            at = step * length + 10 * level + 1
            yield host(category, pattern.format(level), at, length - 11 * level - 2)
            if level % 10 == 9:
                yield from launching(step * n + level, at)


def _deep_pairs(n: int) -> Events:
    yield from markers(2 * n + 20, 1)
    yield from (mark("B", "cpu_op", f"lib::op_{level}", level + 1) for level in range(n))
    yield from launching(0, n + 1)
    yield from (mark("E", "cpu_op", f"lib::op_{n - 1 - level}", n + 12 + level) for level in range(n))


def _tracks(varied: tuple[str, ...], n: int) -> Events:
    """Each of `n` tracks has one launch or kernel in every step."""
    yield from markers(_STEPS * 10 * n)
    for each in range(_STEPS * n):
        yield from launching(each, 10 * each, **dict.fromkeys(varied, 10**6 * ("pid" in varied) + each % n + 1))


def _synchronised_streams(n: int) -> Events:
    yield from markers(_STEPS * 20 * n)
    for each in range(_STEPS * n):
        yield from launching(2 * each, 20 * each, stream=each % n + 1)
        yield call(2 * each + 1, 20 * each + 7, ("cudaDeviceSynchronize", "cudaStreamSynchronize")[each % 2], 4)


def _steps(are_marked: bool, n: int) -> Events:
    if are_marked:
        yield from markers(40 * n, n)
    for step in range(n):
        yield host("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 40 * step + 1, 8)
        yield from launching(step, 40 * step + 10)
        yield host("user_annotation", "Optimizer.step#SGD.step", 40 * step + 25, 10)


def _flows(n: int) -> Events:
    yield from markers(10 * n)
    for each in range(n):
        yield call(each, 10 * each)
        yield mark("s", "ac2g", "ac2g", 10 * each, f',"id":{each + 1}')
        yield kernel(GEMM, each, 10 * each + 5, 3)
        yield mark("f", "ac2g", "ac2g", 10 * each + 5, f',"id":{each + 1},"bp":"e"', 7, 0)


def _one_launch(name: str, n: int) -> Events:
    yield from markers(4 * n + 20, 1)
    yield call(0, 1, name)
    yield mark("s", "ac2g", "ac2g", 1, ',"id":1')
    for each in range(n):
        yield kernel(f"gemm_{each % 50}", 0, 4 * each + 5, 3)
        yield mark("f", "ac2g", "ac2g", 4 * each + 5, ',"id":1,"bp":"e"', 7, 0)
    yield call(1, 4, "cudaDeviceSynchronize", 4 * n + 2)


def _one_instant(n: int) -> Events:
    yield from markers(40)
    for each in range(n // 3):
        yield from (host("cpu_op", "aten::mm", 5, 0), call(each, 5, duration=0), kernel(GEMM, each, 5, 0))


def _overlapping(n: int) -> Events:
    """Every slice crosses all the others of its track."""
    yield from markers(4 * n)
    for each in range(n // 2):
        yield from (host("cpu_op", "aten::mm", each, n), kernel(GEMM, each, each + 5, n))


def _collectives(n: int) -> Events:
    yield from markers(20 * n)
    for each in range(n):
        about = (
            f'"Collective name":"allreduce","In msg nelems":{each + 1},"Out msg nelems":{each + 1},"dtype":"Float",'
            f'"Group size":8,"Process Group Name":"{each % 1000}"'
        )
        yield host("cpu_op", "record_param_comms", 20 * each + 1, 8, about)
        yield host("user_annotation", "nccl:all_reduce", 20 * each + 2, 6)
        yield call(each, 20 * each + 3)
        yield kernel(ALL_REDUCE, each, 20 * each + 6, 12, 20, more="," + about)


def _copies(n: int) -> Events:
    """Each of a size of its own, and waited for."""
    yield from markers(20 * n)
    for each in range(n):
        yield host("cpu_op", "aten::copy_", 20 * each + 1, 15)
        yield call(2 * each, 20 * each + 2, "cudaMemcpyAsync")
        yield kernel("Memcpy HtoD (Pageable -> Device)", 2 * each, 20 * each + 5, 8, more=f',"bytes":{each + 1}')
        yield call(2 * each + 1, 20 * each + 5, "cudaStreamSynchronize", 9)


def _allocations(n: int) -> Events:
    """Each of a size of its own. Every other one is freed."""
    yield from markers(10 * n)
    held = 0
    for each in range(n):
        if each % 100 == 0:
            yield host("cpu_op", "aten::empty", 10 * each, 999)
        for delay, size in ((1, each + 1), (5, -each - 1))[: 1 + each % 2]:
            held += size
            args = f'"Device Type":1,"Device Id":0,"Addr":{each << 24},"Bytes":{size},"Total Allocated":{held}'
            yield mark("i", "cpu_instant_event", "[memory]", 10 * each + delay, f',"s":"t","args":{{{args}}}')


def _counters(count: int, samples: int) -> Events:
    yield from markers(samples + 10)
    yield from launching(0, 0)
    for each in range(samples):
        yield mark("C", "counter", f"counter {each % count}", each, f',"args":{{"value":{each % 97}}}')


_LAYER = ("rms_norm_kernel", GEMM, "flash_fwd_kernel", GEMM, "rms_norm_kernel", GEMM, "act_and_mul_kernel", GEMM)


def _iterations(has_layers: bool, n: int) -> Events:
    """A server whose batch is never the same twice. With layers, each iteration is a graph of its own."""
    names = (*_LAYER * 3, "argmax_kernel") if has_layers else (GEMM,)
    count, length = -(-n // len(names)), 4 * len(names) + 20
    for each in range(count):
        kind = "DECODE" if each % 5 else "EXTEND"
        yield host("user_annotation", f"step[{kind} bs={each + 1} toks={each + 1} g_sk={9 * each}]", length * each, 9)
        yield call(each, length * each + 1, "cudaGraphLaunch")
        for place, name in enumerate(names):
            yield kernel(f"{name}_{each}" if has_layers else name, each, length * each + 4 * place + 5, 3)


def _requests(n: int) -> Events:
    for each in range(n):
        at = 50 * each
        yield host("user_annotation", f"generate[request bs=1 prompt={each + 1} new=2]", at, 40)
        for turn, mode in enumerate(("prefill", "decode")):
            yield host("user_annotation", f"generate[{mode} bs=1 toks=1 kv={each + 1}]", at + 20 * turn + 1, 18)
            yield from launching(2 * each + turn, at + 20 * turn + 2)
        yield host("user_annotation", "idle between requests", at + 41, 8)


def _layers(is_regular: bool, n: int) -> Events:
    """`n` kernels a step. Unless it is regular, no two layers are alike."""
    yield from markers(_STEPS * 10 * n)
    for each in range(_STEPS * n):
        name = _LAYER[each % n % 8 if is_regular else int(_tag(each % n), 16) // 2**20 % 8]
        yield from (call(each, 10 * each), kernel(name, each, 10 * each + 5, 3))


def _samples(is_deep: bool, n: int) -> Events:
    yield from markers(10 * n)
    for each in range(n):
        span = (each, 10 * n - 2 * each) if is_deep else (10 * each, 9)
        yield host("python_sample", f"train.py({each}): part_{each}", *span, '"Sampled thread":1', 10**9)
        if each % 100 == 0:
            yield from launching(each, 10 * each)


def _regions(n: int) -> Events:
    """Each is compiled again in every step."""
    yield from markers(_STEPS * 30 * n)
    for each in range(_STEPS * n):
        yield host("user_annotation", "_compile.compile_inner (dynamo_timed)", 30 * each + 1, 15)
        yield host("cpu_op", f"Torch-Compiled Region: {each % n}/{each // n}", 30 * each + 17, 10)
        yield from launching(each, 30 * each + 18)


def _polls(n: int) -> Events:
    """The host polls, and `n` other threads each wait once."""
    yield from markers(100 * n)
    for each in range(n):
        yield from (call(9 * each, 100 * each), kernel(GEMM, 9 * each, 100 * each + 5, 80))
        yield from (call(9 * each + turn, 100 * each + 20 * turn, "cudaEventQuery") for turn in range(1, 5))
        yield call(9 * each + 5, 100 * each + 9, "cudaEventSynchronize", 78, tid=each + 2)


def _labelled_collectives(n: int) -> Events:
    """On the host, and all outstanding until the step's end."""
    yield from markers(40 * n, 1)
    for each in range(n):
        work = f'"args":{{"Work id":{each},"Process Group Name":"{each % 50}","Seq":{each // 50}}}'
        yield host("cpu_op", "c10d::allreduce_", 10 * each + 1, 5)
        yield host("user_annotation", "gloo:all_reduce", 30 * each + 9, 25, tid=2)
        yield mark("i", "stepscope_label", "gloo:all_reduce", 10 * each + 2, "," + work)
        yield host("user_annotation", "Work.wait", 30 * n + 9 * each, 8)
        yield mark("i", "stepscope_label", "Work.wait", 30 * n + 9 * each + 1, "," + work)


# By name: the full size, and the generator.
SHAPES: dict[str, tuple[int, Callable[[int], Events]]] = {
    "operator-names": (1_000_000, partial(_names, "cpu_op", "lib::op_{}")),
    "annotation-names": (1_000_000, partial(_names, "user_annotation", "request {1}")),
    "frame-names": (1_000_000, partial(_names, "python_function", "model/layers.py({0}): block_{0}")),
    "module-names": (100_000, partial(_names, "python_function", "nn.Module: Linear_{}")),
    "kernel-names": (1_000_000, partial(_kernel_names, str)),
    "hashed-kernel-names": (1_000_000, partial(_kernel_names, _tag)),
    "call-names": (100_000, _call_names),
    "categories": (100_000, _categories),
    "graphs": (100_000, _graphs),
    "shapes": (1_000_000, _shapes),
    "argument-keys": (1_000_000, _argument_keys),
    "deep-operators": (10_000, partial(_deep, "cpu_op", "lib::op_{}")),
    "deep-recursion": (10_000, partial(_deep, "cpu_op", "aten::linear")),
    "deep-annotations": (10_000, partial(_deep, "user_annotation", "level {}")),
    "deep-frames": (10_000, partial(_deep, "python_function", "model/tree.py({0}): visit_{0}")),
    "deep-modules": (10_000, partial(_deep, "python_function", "nn.Module: Block_{}")),
    "deep-pairs": (10_000, _deep_pairs),
    "threads": (10_000, partial(_tracks, ("tid",))),
    "processes": (10_000, partial(_tracks, ("pid",))),
    "streams": (10_000, partial(_tracks, ("stream",))),
    "synchronised-streams": (10_000, _synchronised_streams),
    "devices": (10_000, partial(_tracks, ("device",))),
    "marked-steps": (100_000, partial(_steps, True)),
    "inferred-steps": (100_000, partial(_steps, False)),
    "flow-each": (1_000_000, _flows),
    "one-graph": (1_000_000, partial(_one_launch, "cudaGraphLaunch")),
    "one-flow": (1_000_000, partial(_one_launch, "cudaLaunchKernel")),
    "one-instant": (1_000_000, _one_instant),
    "overlapping": (1_000_000, _overlapping),
    "open-requests": (100_000, _open_requests),
    "collectives": (100_000, _collectives),
    "copies": (100_000, _copies),
    "allocations": (1_000_000, _allocations),
    "counter-samples": (1_000_000, partial(_counters, 1)),
    "counters": (10_000, lambda n: _counters(n, 4 * n)),
    "iterations": (100_000, partial(_iterations, False)),
    "iteration-graphs": (1_000_000, partial(_iterations, True)),
    "requests": (100_000, _requests),
    "layers": (100_000, partial(_layers, True)),
    "irregular-layers": (100_000, partial(_layers, False)),
    "sampled-lines": (1_000_000, partial(_samples, False)),
    "deep-samples": (10_000, partial(_samples, True)),
    "compiled-regions": (100_000, _regions),
    "polls": (10_000, _polls),
    "labelled-collectives": (100_000, _labelled_collectives),
}


def write_shape(path: Path, shape: str, n: int) -> Path:
    events = SHAPES[shape][1](n)
    with path.open("w", encoding="ascii") as file:
        file.write(f'{{"schemaVersion": 1, "traceEvents": [\n{next(events)}')
        file.writelines(",\n" + each for each in events)
        file.write("\n]}\n")
    return path
