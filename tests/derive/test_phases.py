"""Closures, evaluation and checkpoints as phases, with names and without."""

import pytest
from support import annotation, frame, load, marker, op, rows

MODEL = ("aten::linear", "aten::relu", "aten::linear", "aten::mse_loss")
PARAMETERS = 4


class Job:
    """Writes a training job call by call. Each operator takes 100 us."""

    def __init__(self):
        self.events, self.at, self.sequence = [], 0, 0

    def run(self, *names, **fields):
        for name in names:
            self.events.append(op(name, self.at, 100, **fields))
            self.at += 100

    def within(self, make, name, body):
        start, self.at = self.at, self.at + 1
        body()
        self.at += 1
        self.events.append(make(name, start, self.at - start))

    def fetch(self):
        self.within(annotation, "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", self.pause)

    def pause(self, length=98):
        self.at += length

    def passes(self, backward_thread=1):
        for index, name in enumerate(MODEL):
            self.run(name, Sequence_number=self.sequence + index)
        for index in reversed(range(len(MODEL))):
            fields = {"Sequence_number": self.sequence + index, "Fwd_thread_id": 1, "tid": backward_thread}
            self.events.append(op("MmBackward0", self.at + 1, 50, **fields))
            self.events.append(op("torch::autograd::AccumulateGrad", self.at + 60, 9, tid=backward_thread))
            self.run("autograd::engine::evaluate_function: MmBackward0", **fields)
        self.sequence += len(MODEL)

    def update(self, closure=lambda: None):
        self.within(annotation, "Optimizer.step#SGD.step", lambda: (closure(), self.run("aten::add_", "aten::mul_")))

    def train(self):
        self.fetch(), self.passes(), self.update()

    def evaluate(self, batches=3, fetches=True):
        for _ in range(batches):
            self.fetch() if fetches else None
            self.run(*MODEL)

    def save(self):
        self.run(*["aten::detach"] * PARAMETERS)
        self.pause(5000)

    def steps(self, body, count=4):
        for step in range(count):
            start = self.at
            body(step)
            self.events.append(marker(step + 1, start, self.at - start))
        return load(self.events)


def host_us(run):
    return {row["phase"]: row["host_ns"] / 1000 for row in run.phases().rows("phases") if row["host_ns"]}


@pytest.mark.parametrize("thread", [1, 2])
@pytest.mark.parametrize("evaluations", [1, 2])
def test_a_closure_is_not_the_optimizer(thread, evaluations):
    job = Job()

    def closures():
        job.passes(thread)
        if evaluations > 1:  # as in L-BFGS
            job.run("aten::dot"), job.passes(thread)

    found = host_us(job.steps(lambda _: job.update(closures)))
    expected = {"forward": 1600 * evaluations, "backward": 1600 * evaluations, "optimizer": 404 + 400 * evaluations}
    assert found == expected | {"other": 4}


@pytest.mark.parametrize("make", [frame, annotation, None])
def test_evaluation_and_checkpoints_are_phases(make):
    job = Job()

    def step(number):
        job.train()
        for name, body in (("evaluate", job.evaluate), ("save_checkpoint", job.save)) if number == 1 else ():
            job.within(make, f"train.py(3): {name}" if make is frame else name, body) if make else body()

    run = job.steps(step)
    found = host_us(run)
    assert (found["data-loading"], found["forward"]) == (400, 1600)
    assert (found["evaluation"], found["checkpoint"]) == pytest.approx((1500, 5400), abs=2)
    query = "SELECT count(*) FROM events JOIN phases ON id = event_id WHERE kind = 'op' AND phase = "
    assert rows(run, query + "'evaluation'") == [(12,)]


def test_an_occasional_pass_with_no_loader_is_evaluation():
    job = Job()
    run = job.steps(lambda number: (job.train(), job.evaluate(2 if number == 2 else 0, fetches=False)))
    assert host_us(run)["evaluation"] == 800


def test_a_teacher_and_an_average_of_weights_are_neither():
    job = Job()
    run = job.steps(lambda _: (job.fetch(), job.run(*MODEL), job.passes(), job.update(), job.save()))
    assert {row["phase"] for row in run.phases().rows("phases")}.isdisjoint({"evaluation", "checkpoint"})


def test_a_pass_whose_backward_was_not_recorded_is_not_evaluation():
    job = Job()
    assert "evaluation" not in host_us(job.steps(lambda number: job.train() if number < 3 else job.evaluate(1)))


def test_names_that_their_content_contradicts_have_no_role():
    job = Job()

    def step(_):
        job.within(annotation, "checkpoint", job.passes)
        job.within(frame, "train.py(1): test", job.update)
        job.within(frame, "train.py(5): validate", job.pause)

    assert rows(job.steps(step), "SELECT name FROM events WHERE role IN ('checkpoint', 'evaluation')") == []


def test_a_job_that_only_evaluates_has_a_forward_pass():
    job = Job()
    found = host_us(job.steps(lambda _: job.within(frame, "train.py(3): evaluate", job.evaluate)))
    assert found["forward"] == 4800
    assert "evaluation" not in found
