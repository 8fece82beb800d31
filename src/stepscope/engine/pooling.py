"""Joins the answers of single traces, pooling only what was recorded together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from stepscope.analyses.merging import concatenated
from stepscope.model.answer import Answer, Column, Table
from stepscope.model.identity import Identity
from stepscope.model.message import joined, listed, say

_MOST_NAMED = 8
_GROUP_COLUMNS = (Column("run", "text", "The run whose traces this row pools."), Column("span", "id", "Their span."))


def pooled(answers: Sequence[tuple[Identity, Answer]], merge: Callable[[list[Answer]], Answer]) -> Answer:
    groups = defaultdict(list)
    for identity, answer in answers:
        groups[identity.run, identity.span].append(answer)
    merged = {key: merge(group) for key, group in groups.items()}
    whole = concatenated([_labelled(answer, *key) for key, answer in merged.items()])
    is_pooled = len(answers) > 1 and not any(answer.needs_all_workers for answer in merged.values())
    notes = _notes(whole, [identity for identity, _ in answers], len(groups), is_pooled)
    return replace(whole, notes=[*_attributed(whole.notes, answers), *notes])


def _attributed(notes: list[str], parts: Sequence[tuple[Identity, object]]) -> Iterator[str]:
    """A note that only some of the traces gave says which."""
    holders = defaultdict(list)
    for identity, part in parts:
        for note in dict.fromkeys(_notes_in(part)):
            holders[note].append(identity)
    everyone = [identity for identity, _ in parts]
    for note in notes:
        if 0 < len(holders[note]) < len(everyone):
            yield say("For {workers}: {note}", workers=_names(holders[note], everyone), note=note)
        else:
            yield note


def _notes_in(part: object) -> list[str]:
    """An analysis's result for one trace is an answer, or a tuple or a dataclass that may hold one."""
    if isinstance(part, Answer):
        return part.notes
    members = part if isinstance(part, tuple) else getattr(part, "__dict__", {}).values()
    return [note for each in members if isinstance(each, Answer) for note in each.notes]


def _names(some: list[Identity], everyone: list[Identity]) -> str:
    sizes, held = (Counter((each.run, each.span) for each in group) for group in (everyone, some))
    if len(sizes) == 1:
        return listed(each.label for each in some)
    names = (
        say("{run}, span {span}", run=each.run, span=each.span)
        if held[each.run, each.span] == sizes[each.run, each.span] > 1
        else say("{worker} of {run}, span {span}", worker=each.label, run=each.run, span=each.span)
        for each in some
    )
    return listed(dict.fromkeys(names), "; ")


def _notes(whole: Answer, traces: list[Identity], recordings: int, is_pooled: bool) -> Iterator[str]:
    tables = (table for table in whole.tables if len(table) and not table.schema.is_about_job)
    names = [table.schema.name for table in tables if "trace_id" not in table.columns]
    if recordings > 1:
        yield say(
            "There are {count} recordings here, which are never pooled. Choose one with --run and --span; "
            "`stepscope ls` lists them.",
            count=recordings,
        )
        if not any("worker" in table.columns for table in whole.tables):
            yield _legend(traces)
    elif is_pooled and names:
        yield say(
            "These tables pool all {count} workers: {tables}. Choose some with --worker or --rank.",
            count=len(traces),
            tables=joined(", ", names),
        )


def _legend(traces: list[Identity]) -> str:
    """A note that gives each trace id's run, worker and span, for tables that show only the id."""
    named = []
    for each in traces[:_MOST_NAMED]:
        place = {"run": each.run, "worker": each.worker, "span": each.span}
        named.append(say("{trace_id} is {run}, {worker}, span {span}", trace_id=each.trace_id, **place))
    if len(traces) > _MOST_NAMED:
        named.append(say("the SQL table `traces` has the rest"))
    return say("Trace {legend}.", legend=joined("; ", named))


def _labelled(answer: Answer, run: str, span: int) -> Answer:
    def label(table: Table) -> Table:
        if "trace_id" in table.columns:
            return table
        schema = replace(table.schema, columns=(*table.schema.columns, *_GROUP_COLUMNS))
        return Table(schema, {**table.columns, "run": [run] * len(table), "span": [span] * len(table)})

    return replace(answer, tables=[label(table) for table in answer.tables])
