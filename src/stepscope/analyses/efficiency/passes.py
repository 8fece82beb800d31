"""The model's passes in a trace and their batches: from a server's marks, or as the user gave them for each step."""

from typing import NamedTuple

import numpy as np

from stepscope.derive.iterations import batches_of, iterations_of
from stepscope.knowledge.model_config import ModelConfig
from stepscope.knowledge.model_costs import Batches
from stepscope.knowledge.serving_marks import Batch, padded_batch
from stepscope.model.analysis import check_range
from stepscope.model.arrays import Ids, Mask, Times
from stepscope.model.errors import UsageError
from stepscope.model.kinds import Role
from stepscope.model.message import say
from stepscope.model.subject import Subject


class Sizes(NamedTuple):
    """The options that say what a trace may not."""

    model_config: ModelConfig | None = None
    tensor_parallel: int | None = None
    batch_size: int | None = None
    sequence_length: int | None = None
    kv_length: int | None = None

    def checked(self) -> "Sizes":
        check_range(**self._replace(model_config=None)._asdict())
        if not self.model_config and any(self):
            raise UsageError(
                say("--tensor-parallel, --batch-size, --sequence-length and --kv-length need --model-config")
            )
        if self.sequence_length and not self.batch_size:
            raise UsageError(say("--sequence-length needs --batch-size"))
        if self.batch_size and bool(self.sequence_length) == bool(self.kv_length):
            raise UsageError(say("--batch-size needs one of --sequence-length, and --kv-length for decoding"))
        return self


class Passes(NamedTuple):
    batches: Batches  # NaN for unknown
    time: Times
    is_typical: Mask
    mode: list[str | None]
    has_backward: Mask
    of_kernel: Ids

    def of_mode(self, mode: str) -> Mask:
        """Among the typical ones."""
        return np.where(self.is_typical, np.array([each == mode for each in self.mode], bool), False)


def passes_of(subject: Subject, kernels: Ids, is_typical: Mask, sizes: Sizes) -> Passes:
    trace, events = subject.trace, subject.trace.events
    if rows := sizes.batch_size:
        step, time, of_kernel = np.arange(len(trace.steps)), trace.steps.end - trace.steps.start, events.step[kernels]
        mode, length = ("prefill", sizes.sequence_length) if sizes.sequence_length else ("decode", 1)
        batches = [padded_batch(mode, rows, rows * length, sizes.kv_length or length)] * len(step)
        for row, marked in batches_of(trace).items():
            if marked.mode not in (None, mode):
                batches[row] = marked
    else:
        found = iterations_of(trace)
        step, time, batches = found.step, found.end - found.start, found.batches
        of_kernel = found.of_work(trace, kernels) if trace.devices else found.at(events.start[kernels])
    counts = np.array([_counts(batch, sizes) for batch in batches], float).reshape(-1, len(Batches._fields))
    return Passes(
        Batches(*counts.T),
        time,
        np.isin(step, np.flatnonzero(is_typical)),
        [batch.mode for batch in batches],
        np.isin(step, events.step[events.with_role(Role.BACKWARD)]) & bool(sizes.sequence_length),
        of_kernel,
    )


def _counts(batch: Batch, sizes: Sizes) -> list[float]:
    """As `Batches` has them."""
    requests, tokens = np.array([batch.requests, batch.tokens], float)
    prompts, _, keys, squares, pairs = np.array(batch.context, float)
    decoding, generated, cached, _, attended = np.array(batch.generation, float)
    if np.isnan(cached) and sizes.kv_length:
        cached, attended = decoding * sizes.kv_length, generated * sizes.kv_length
    # A server computes logits only for the tokens that it samples from.
    outputs = tokens if sizes.batch_size else np.fmin(prompts + generated, tokens)
    return [requests, tokens, keys + cached, pairs - squares / 2 + attended, outputs]
