"""Writes the reference pages from the source, so that the manual and the help say the same."""

from collections.abc import Iterable
from pathlib import Path

from stepscope.engine.registry import ANALYSES, OTHER_COMMANDS, output_of
from stepscope.knowledge.device_peaks import PEAKS
from stepscope.model.answer import Schema
from stepscope.sql.tables import TABLES

NOTICE = "<!-- Written by `make docs` from the descriptions in the source. -->"
UNITS = "Times are integer nanoseconds, sizes are bytes, and shares run from 0 to 1. Unknown is null, never 0."
JOINING = """\
`collectives`, `waits`, `phases` and `modules` hold what is derived from the events, and are worked out only for a query
that names them. Each joins to `events` by `trace_id` and `event_id`:

```sql
select phase, name, sum(self_ns) as total_ns
from events e join phases p on p.trace_id = e.trace_id and p.event_id = e.id
where kind = 'op' group by all order by total_ns desc
```"""


def described(schema: Schema, level: str) -> list[str]:
    rows = (f"| `{column.name}` | {column.description} |" for column in schema.columns)
    return [f"{level} `{schema.name}`", "", schema.description, "", "| Column | Meaning |", "|---|---|", *rows, ""]


def tables() -> Iterable[str]:
    yield from ("# SQL tables", "", NOTICE, "", f"These are the tables of `stepscope sql`. {UNITS}", "")
    yield from (JOINING, "")
    for schema in TABLES:
        yield from described(schema, "##")


def answers() -> Iterable[str]:
    yield from ("# The tables in each answer", "", NOTICE, "", UNITS, "")
    yield from ("A table that pools traces also has the columns `run` and `span`, and pools only within them.", "")
    home: dict[Schema, str] = dict.fromkeys(TABLES, "[SQL](tables.md)")
    for command in (*ANALYSES, *(name for name, output in OTHER_COMMANDS.items() if output.tables)):
        yield from (f"## {command}", "")
        schemas = output_of(command).schemas
        if shared := [f"`{schema.name}` as in {home[schema]}" for schema in schemas if schema in home]:
            yield from (f"It includes {', '.join(shared)}.", "")
        for schema in schemas:
            if schema not in home:
                home[schema] = command
                yield from described(schema, "###")


def peaks() -> Iterable[str]:
    yield from ("# Device peaks", "", NOTICE, "")
    yield "`ops` compares achieved rates with these makers' figures, which are dense, at boost clocks, and not"
    yield "measured here. A 32-bit product is held to the TF32 peak if its kernel shows tensor cores. For any other"
    yield from ("device, or to use your own figures, pass `--peak-tflops` and `--peak-gbps`.", "")
    yield from ("| Device | GB/s | FP32 TFLOP/s | TF32 | FP16, BF16 | FP8 |", "|---|---|---|---|---|---|")
    for model, _, *figures in PEAKS:
        yield f"| {model} | " + " | ".join(f"{figure:,}" if figure else "" for figure in figures) + " |"
    yield ""


def pages() -> dict[Path, str]:
    return {
        Path(__file__).parent / f"reference/{page.__name__}.md": "\n".join(page()) for page in (tables, answers, peaks)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
