"""`time_kernel`, on simulated clocks and a simulated asynchronous device."""

import contextlib
import math
import random
import sys
import types
import weakref

import pytest
import torch

import stepscope
from stepscope.capture import stopwatches, timing


class Machine:
    """The host runs ahead, and the device starts each thing when it has been launched and the last has ended."""

    def __init__(self):
        self.host = self.device = 0
        self.is_cached = False
        self.captured = None

    def submit(self, device_ns, host_ns=20_000):
        if self.captured is not None:
            self.captured.append(device_ns)
            return
        self.host += host_ns
        self.device = max(self.device, self.host) + device_ns

    def kernel(self):
        self.submit(1000 if self.is_cached else 3000)
        self.is_cached = True

    def flush(self):
        self.is_cached = False

    def module(self, *features):
        machine = self

        class Event:
            def __init__(self, enable_timing):
                assert enable_timing

            def record(self):
                machine.submit(0, 0)
                self.time = machine.device

            def elapsed_time(self, end):
                assert machine.host >= end.time, "read before the device had got there"
                return (end.time - self.time) / 1e6

        class Graph:
            def replay(self):
                machine.submit(sum(self.work), 1000)

        @contextlib.contextmanager
        def capture(graph):
            graph.work = machine.captured = []
            yield
            machine.captured = None

        def synchronize():
            self.host = max(self.host, self.device)

        extras = {"_sleep": lambda cycles: self.submit(cycles // 2), "XPUGraph": Graph, "graph": capture}
        return types.SimpleNamespace(
            Event=Event, synchronize=synchronize, is_available=lambda: True, **{name: extras[name] for name in features}
        )


@pytest.fixture
def machine(monkeypatch):
    simulated = Machine()
    clock = types.SimpleNamespace(perf_counter_ns=lambda: simulated.host, perf_counter=lambda: simulated.host / 1e9)
    for module in (stopwatches, timing):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(stopwatches, "cache_flusher", lambda kind: simulated.flush)
    return simulated


@pytest.mark.parametrize(
    ("kind", "features", "options", "ns", "method"),
    [
        ("cuda", ["_sleep"], {}, 3000, "behind a sleep, cold cache"),
        ("cuda", ["_sleep"], {"flush_cache": False}, 1000, "warm cache"),
        ("xpu", [], {}, 23_000, "includes launch time"),
        ("xpu", ["XPUGraph", "graph"], {"graph": True}, 1000, "graph replay"),
    ],
)
def test_a_short_kernel_is_timed_and_not_its_launch(machine, monkeypatch, kind, features, options, ns, method):
    monkeypatch.setattr(torch, kind, machine.module(*features))
    result = stepscope.time_kernel(machine.kernel, **options)
    assert (result.device, result.median_ns) == (kind, pytest.approx(ns, rel=0.02))
    assert method in result.method


@pytest.mark.parametrize(
    ("output", "holding", "given", "warns"),
    [
        (lambda tensor: tensor, {0, 1}, None, False),
        (lambda tensor: {"loss": (3, tensor)}, {0, 1}, "cuda", False),
        (lambda _: None, {1}, None, False),
        (lambda _: None, {0, 1}, "cuda:1", False),
        (lambda _: None, {1, 2}, None, True),
    ],
)
def test_work_is_timed_on_its_own_device(machine, monkeypatch, recwarn, output, holding, given, warns):
    modules, current = [Machine().module("_sleep"), machine.module("_sleep")], [0]

    class Cuda:
        def __getattr__(self, name):
            return lambda *arguments, **keywords: getattr(modules[current[-1]], name)(*arguments, **keywords)

        @contextlib.contextmanager
        def device(self, index):
            current.append(index)
            yield
            current.pop()

    cuda = Cuda()
    vars(cuda).update(device_count=lambda: 3, current_device=lambda: current[-1], memory_allocated=holding.__contains__)
    monkeypatch.setattr(torch, "cuda", cuda)
    tensor = types.SimpleNamespace(device=torch.device("cuda:1"))
    result = stepscope.time_kernel(lambda: machine.kernel() or output(tensor), device=given)
    assert (result.device, result.median_ns, current) == ("cuda", pytest.approx(3000, rel=0.02), [0])
    assert ("on cuda:1" in result.method, bool(recwarn)) == (True, warns)
    with pytest.raises(stepscope.StepscopeError, match="no cuda:3"):
        stepscope.time_kernel(machine.kernel, device="cuda:3")


def test_lazy_mode_runs_only_work_whose_output_is_held(machine, monkeypatch):
    pending = weakref.WeakSet()

    def work():
        pending.add(output := Machine())
        return output

    core = types.SimpleNamespace(mark_step=lambda: machine.submit(50_000 * len(pending), 1))
    monkeypatch.setitem(sys.modules, "habana_frameworks.torch.core", core)
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    monkeypatch.setattr(torch, "hpu", machine.module(), raising=False)
    assert stepscope.time_kernel(work).median_ns == pytest.approx(50_000, abs=2)


def test_comparison_by_turns_cancels_drift_and_leaves_out_the_first_call(machine):
    chance = random.Random(0)

    def costing(ns):
        def work():
            drift = 1 + machine.host / 2e9
            machine.host += int(ns * drift * chance.uniform(0.97, 1.03)) + (10**8 if not machine.host else 0)

        return work

    results = stepscope.time_kernel({"slow": costing(2_000_000), "fast": costing(1_000_000)}, device="cpu")
    low, high = results["fast"].ratio_interval
    assert 0.48 < low < 0.5 < high < 0.52
    assert results["slow"].q1_ns < results["slow"].median_ns < results["slow"].q3_ns < 5_000_000


def test_the_interval_covers_the_true_median():
    for count in range(10, 400):
        low, high = timing.median_interval(list(range(count)))
        assert 0.95 <= sum(math.comb(count, below) for below in range(low + 1, high + 1)) / 2**count <= 0.995


def test_a_real_product_on_the_cpu():
    matrix = torch.ones(8, 8)
    result = stepscope.time_kernel(lambda: matrix @ matrix, max_seconds=0.02)
    assert (result.device, result.samples >= 10, result.median_ns > 0) == ("cpu", True, True)
    assert "host clock" in str(result)


@pytest.mark.parametrize(
    ("work", "options"),
    [(3, {}), (int, {"device": "tpu"}), (int, {"device": "hpu"}), (lambda: torch.ones(1, device="meta"), {})],
)
def test_what_cannot_be_timed_is_refused(work, options):
    with pytest.raises(stepscope.StepscopeError):
        stepscope.time_kernel(work, **options)
