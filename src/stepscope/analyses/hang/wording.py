"""The words for a hang: each culprit's evidence, title and advice."""

from collections.abc import Iterable

from stepscope.analyses.hang import blame as reasons
from stepscope.analyses.hang.blame import Blame
from stepscope.analyses.hang.job import Job
from stepscope.analyses.hang.rank_state import Call, Group, RankState
from stepscope.knowledge import hang_dump
from stepscope.model.message import capitalised, listed, say, sentences
from stepscope.model.units import duration, number_ranges

_SAME_ORDER = say(
    "Have every rank issue the same collectives in the same order. Look for a branch, a `continue` or a caught "
    "exception that depends on the rank or its data, and for loaders of unequal length."
)
HARDWARE = say(
    "Check the network and the devices of those ranks: `dmesg` for Xid errors, and the log with NCCL_DEBUG=WARN. "
    "Run again without the machines that show errors."
)
_ADVICE = {
    reasons.NEVER_ARRIVED: say(
        "Find what that rank is doing instead: a lock, I/O, a loader, or a loop that does not end. The other ranks "
        "are not at fault, and a longer timeout will not help unless it is merely slow."
    ),
    reasons.SKIPPED: _SAME_ORDER,
    reasons.MISMATCH: say(
        "Have every rank issue the same call, with tensors of the same size and type. Pad what depends on the data, "
        "or exchange the sizes first."
    ),
    reasons.DEVICE_STOPPED: say(
        "Look in that rank's log for a CUDA error or a device-side assert, and in `dmesg` on its machine for Xid "
        "errors. If the same device fails again, take it out of service."
    ),
    reasons.FAILED: say("Fix that error. The other ranks' errors and timeouts only follow from it."),
    reasons.NO_DUMP: say(
        "Check whether that process was killed, frozen or ended early: its log, the launcher's, and `dmesg` for the "
        "OOM killer. Gloo aborts a rank whose tensor is smaller than its peers'. If the dump is on another machine, "
        "copy it here."
    ),
    reasons.TERMINATED: say("Find what sent that signal: a scheduler, a launcher, a memory limit, or a person."),
    reasons.DEADLOCK: _SAME_ORDER,
    reasons.UNFINISHED: HARDWARE,
    reasons.STUCK: say(
        "Find what that line waits for: a lock, I/O, a loader, or a loop that does not end. If it is only slow, raise "
        "--hang-after."
    ),
}


def advice(blame: Blame) -> str:
    """Another operation than the peers' means another path through the program, not other data."""
    is_elsewhere = blame.own and blame.expected and blame.own.operation != blame.expected.operation
    return _SAME_ORDER if blame.reason == reasons.MISMATCH and is_elsewhere else _ADVICE[blame.reason]


def named(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    if len(ranks) == 1:
        return say("rank {rank}", rank=ranks[0])
    return say("ranks {ranks}", ranks=listed(number_ranges(ranks), most=8))


def title(reason: str, ranks: list[int], is_certain: bool) -> str:
    who = named(ranks)
    titles = {
        reasons.NEVER_ARRIVED: say("{ranks} never arrived at a call that others wait in", ranks=who),
        reasons.SKIPPED: say("{ranks} skipped a collective", ranks=who),
        reasons.MISMATCH: say("{ranks} issued a collective that does not match", ranks=who),
        reasons.DEVICE_STOPPED: say("The device of {ranks} stopped", ranks=who),
        reasons.FAILED: say("{ranks} ended with an error, and left the others waiting", ranks=who),
        reasons.NO_DUMP: say("{ranks} left no dump", ranks=who),
        reasons.DEADLOCK: say("{ranks} waited for ranks that were waiting in turn", ranks=who),
        reasons.UNFINISHED: say("{ranks} started a call that never finished", ranks=who),
        reasons.TERMINATED: say("{ranks} was ended by SIGTERM, and left the others waiting", ranks=who),
        reasons.STUCK: say("{ranks} stopped taking steps", ranks=who),
    }
    text = capitalised(titles[reason])
    return text if is_certain else say("Suspect: {title}", title=text)


def group_label(job: Job, group: Group) -> str:
    description = job.descriptions.get(group.name, "")
    return group.name if description in ("", "undefined") else f"{description} ({group.name})"


def described(job: Job, call: Call, *, with_data: bool = False) -> str:
    if call.is_message:
        if call.peer is None:
            return say("a call that was not recorded") if call.operation == "wait" else call.operation
        if call.operation == "send":
            return say("a send to rank {rank}", rank=call.peer)
        return say("a receive from rank {rank}", rank=call.peer)
    operation = call.operation
    if with_data and call.elements is not None:
        operation = f"{operation}({call.types} {call.shapes[1:-1].replace('[]', 'scalar')})"
    elif with_data and call.types:
        operation = f"{operation}({call.types})"
    return say(
        "{operation} #{number} of group {group}",
        operation=operation,
        number=call.sequence,
        group=group_label(job, call.group),
    )


def evidence(job: Job, rank: int, blame: Blame) -> str:
    state = job.states.get(rank)
    is_compared = blame.reason in (reasons.MISMATCH, reasons.SKIPPED)
    own, expected = (
        described(job, call, with_data=is_compared) if call else "" for call in (blame.own, blame.expected)
    )
    values: dict[str, object] = {"rank": rank, "own": own, "expected": expected, "peers": named(blame.peers)}
    return sentences(_what_differs(blame, state, values), *_what_the_watcher_saw(state))


def _what_differs(blame: Blame, state: RankState | None, values: dict[str, object]) -> str:
    match blame.reason:
        case reasons.FAILED if not blame.expected:
            return say("Rank {rank} failed, and the launcher ended the others.", **values)
        case reasons.TERMINATED:
            return say("Rank {rank} is the only one that saved its state on SIGTERM.", **values)
        case reasons.NEVER_ARRIVED | reasons.FAILED if state and state.unfinished:
            return say(
                "Rank {rank} has not joined {peers} in {expected}, and its own unfinished calls do not explain that.",
                **values,
            )
        case reasons.NEVER_ARRIVED | reasons.FAILED:
            return sentences(
                say("Rank {rank} has not joined {peers} in {expected}, and waits in no recorded call.", **values),
                "" if blame.is_certain or (state and state.was_moving) else _why_unsure(blame, state),
            )
        case reasons.SKIPPED:
            return say(
                "Rank {rank} left out a call that it made on earlier passes, and went on to {own}, leaving {peers} "
                "in {expected}.",
                **values,
            )
        case reasons.MISMATCH if not blame.peers:
            return say("Rank {rank} issued {own}, which is larger than its usual {expected}; its peers died.", **values)
        case reasons.MISMATCH:
            return say("Rank {rank} issued {own}, where {peers} issued {expected}.", **values)
        case reasons.DEVICE_STOPPED:
            return say("The device of rank {rank} never reported the end of {own}, which {peers} finished.", **values)
        case reasons.NO_DUMP if blame.expected:
            return say("There is no dump of rank {rank}, which {expected} needs; {peers} got there.", **values)
        case reasons.NO_DUMP:
            return say("There is no dump of rank {rank}. A process that is killed or frozen writes none.", **values)
        case reasons.DEADLOCK:
            return say("Rank {rank} waits in {own}, and {peers} in {expected}. Neither call can finish.", **values)
        case reasons.UNFINISHED:
            return say("Rank {rank} and {peers} have all started {own}, and none has finished it.", **values)
    return say("Rank {rank} waits in no collective.", **values)


def _why_unsure(blame: Blame, state: RankState | None) -> str:
    if state and state.lacks_calls:
        return say("It may itself be waiting: its dump leaves out calls.")
    if blame.expected and blame.expected.may_have_failed:
        return say(
            "That call is marked as over, as Gloo marks one that timed out. A healthy job whose dumps were taken at "
            "different moments would look the same."
        )
    return say("It may itself be waiting: Gloo records neither sends and receives nor the members of a group.")


def _what_the_watcher_saw(state: RankState | None) -> Iterable[str]:
    if state and state.error:
        yield say("It ended with {error}.", error=state.error.rstrip("."))
    elif state and state.step is not None and state.waited_ns:
        yield say("It had been in step {step} for {time}.", step=state.step, time=duration(state.waited_ns))
    # A host that waits for its device spins, so it is busy too.
    if state and (state.was_busy or state.was_moving) and not state.unfinished:
        yield say("It was still computing, evaluating or saving, so it may only be slow.")
    if state and state.trigger == hang_dump.LOCK_HELD:
        holder = next((thread.name for thread in state.threads if thread.holds_lock), None)
        if holder:
            yield say("Its thread {name} holds the interpreter lock.", name=holder)
        else:
            yield say("One of its threads holds the interpreter lock: the table `stacks` has them all.")
