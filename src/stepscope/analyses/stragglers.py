"""Which rank the others wait for, how often, at what cost, and why."""

from collections.abc import Sequence

import numpy as np

from stepscope.analyses.activity import UNSIZED_GROUP
from stepscope.analyses.replay_report import REPLAY, replay_table, warnings
from stepscope.analyses.subject import Subject
from stepscope.model.answer import TRACE_ID, Answer, Schema
from stepscope.model.message import say
from stepscope.model.units import share_of
from stepscope.replay.ranks import Rank, Ranks, rank_of, sampled
from stepscope.replay.stragglers import REASONS, find_stragglers, lateness

STRAGGLERS = Schema.of(
    "stragglers",
    "Ranks that are late in three steps of four, at a cost of 5% of the step or more. A healthy job has none.",
    trace_id=TRACE_ID,
    rank=("id", "The rank."),
    worker=("text", "Its process."),
    last_share=("share", "The part of its collectives that it entered last."),
    cost_ns=("ns", "What the mean step would save if nobody waited for it, by replay."),
    reason=("text", "Where it spends more than its peers: " + ", ".join(f"`{each}`" for each in REASONS) + "."),
    excess_ns=("ns", "How much more, per step, than their median."),
)
RANKS = Schema.of(
    "ranks",
    "Every rank's waiting, per step.",
    trace_id=TRACE_ID,
    rank=("id", "The rank."),
    collectives=("count", "Its collectives that met a peer."),
    last_share=("share", "The part of them that it entered last."),
    caused_ns=("ns", "A peer's waits in those, added up. They may overlap each other, or compute."),
    waited_ns=("ns", "How long it waited for others."),
)
TABLES = (STRAGGLERS, RANKS, REPLAY)


_REPLAYED_EVENTS = 100_000


def per_trace(subject: Subject) -> tuple[Rank, int] | None:
    """The rank, and how many steps were left out. Steps that were asked for are all replayed."""
    if not len(typical := subject.typical_steps):
        return None
    kept = typical if subject.step_ranges else sampled(subject.trace, typical, _REPLAYED_EVENTS)
    is_whole = not subject.step_ranges and len(kept) == len(typical)
    steps = None if is_whole else np.arange(kept[0], kept[-1] + 1)
    return rank_of(subject.trace, subject.identity, kept, steps)[0], len(typical) - len(kept)


def merge(given: Sequence[tuple[Rank, int] | None]) -> Answer:
    members = [each[0] for each in given if each]
    if len(members) < 2 or not len((ranks := Ranks(members)).job.meeting):
        unknown = say(
            "Stragglers are unknown: that takes the traces of at least two ranks, with collectives in common."
        )
        return Answer([schema.table([]) for schema in TABLES], [unknown])
    late = lateness(ranks)
    rows = [
        {
            "trace_id": rank.identity.trace_id,
            "rank": rank.identity.rank,
            "worker": rank.identity.worker,
            "collectives": int(late.meetings[index]),
            "last_share": share_of(int(late.times_last[index]), int(late.meetings[index])),
            "caused_ns": int(late.caused_ns[index]),
            "waited_ns": int(late.waited_ns[index]),
        }
        for index, rank in enumerate(members)
    ]
    found, replay = find_stragglers(ranks, late), replay_table(ranks)
    notes = [
        say("{rank} is a straggler. {why}", rank=members[each.index].identity.label, why=each.explanation)
        for each in found
    ]
    notes = notes or [say("There is none: no rank keeps the others waiting, beyond noise.")]
    groups = [group for rank in members for group in rank.graph.collectives.groups]
    if (largest := max(group.size or 0 for group in groups)) > len(members):
        notes.append(
            say(
                "A group has {size:,} ranks, and only {given:,} were given: the others may be later.",
                size=largest,
                given=len(members),
            )
        )
    elif any(group.is_of_unknown_size for group in groups):
        notes.append(UNSIZED_GROUP)
    if shortened := next((each[0] for each in given if each and each[1]), None):
        first, last = shortened.numbers[[0, -1]].tolist()
        notes.append(
            say(
                "This rests on steps {first} to {last}. Choose steps to replay others, or more.", first=first, last=last
            )
        )
    if min(len(rank.typical) for rank in members) < 3:
        notes.append(say("With under three steps, chance cannot be ruled out."))
    table = STRAGGLERS.table(rows[each.index] | vars(each) for each in found)
    worst_first = RANKS.table(rows[index] for index in np.argsort(-late.caused_ns, kind="stable"))
    return Answer([table, worst_first, replay], [*notes, *warnings(replay)])
