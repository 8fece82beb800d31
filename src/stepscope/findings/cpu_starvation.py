"""A host thread that is ready to run, but has no core. That is no fault of the code which it was running."""

import numpy as np

from stepscope.derive.timed_steps import STARVED_SHARE, timed_steps, unprofiled_steps
from stepscope.findings.candidate import Candidate, Case
from stepscope.model.finding import FindingRule
from stepscope.model.message import say, sentences
from stepscope.model.subject import Subject
from stepscope.model.units import duration, percent
from stepscope.replay.predictions import Estimate


def propose(case: Case) -> Candidate | None:
    timed, unprofiled = timed_steps(case.trace), unprofiled_steps(case.trace, len(case.typical))
    steps = unprofiled.without_lone_stall if unprofiled else timed.profiled[case.typical]
    steps = steps[np.isfinite(steps.queued + steps.cpu)]
    if not steps.is_starved:
        return None
    queued, step = float(steps.queued.mean()), float(steps.length.mean())
    # A device that has work meanwhile hides the wait.
    if (at_stake := min(queued, (1 - case.rank.workload.busy_share) * step)) <= STARVED_SHARE * step:
        return None
    evidence = sentences(
        say(
            "The thread that takes the steps waits {time} a step ({share}) for a core. It runs for {running}, and "
            "sleeps or waits for other things for {blocked}.",
            time=duration(queued),
            share=percent(queued / step),
            running=duration(float(steps.cpu.mean())),
            blocked=duration(float(steps.blocked.mean())),
        ),
        say("Cores that it may use: {count}.", count=timed.cores) if timed.cores else "",
        say("The other savings leave that wait out."),
    )
    is_throttled = np.nansum(steps.throttled) > steps.queued.sum() / 2
    advice = _THROTTLED if is_throttled else ""
    error = 2 * float(steps.queued.std()) / np.sqrt(len(steps)) if len(steps) > 1 else queued
    saving = Estimate(round(queued), round(max(queued - error, 0)), round(min(queued + error, step)))
    saved = None if case.trace.devices else saving
    return Candidate(evidence, None, queued, [], None, advice=advice, at_stake_ns=at_stake, measured_saving=saved)


def _why_not_timed(subject: Subject) -> str | None:
    if np.isfinite(timed_steps(subject.trace).profiled.queued).any():
        return None
    return say("Only `stepscope record` and `stepscope.profile`, on Linux, record the wait for a core.")


_THROTTLED = say(
    "The container is throttled by its CPU quota. Raise the quota, or fit OMP_NUM_THREADS and the loader's "
    "num_workers to it: libraries count the machine's cores, not the quota."
)
RULE = FindingRule(
    code="cpu-starvation",
    title=say("The host waits for a CPU core"),
    advice=say(
        "Stop what else runs on these cores (see `top`), or give the job more. If the job crowds itself out, lower "
        "OMP_NUM_THREADS or its number of worker processes until the threads of all ranks fit the cores."
    ),
    propose=propose,
    preconditions=(_why_not_timed,),
    is_of_the_machine=True,
)
