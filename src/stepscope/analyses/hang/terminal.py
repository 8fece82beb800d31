"""`hang` in a terminal: the culprits, and then the other ranks by what they wait in."""

from collections import defaultdict

from stepscope.analyses.hang.wording import named
from stepscope.model.answer import Answer, grouped
from stepscope.model.message import listed, say, sentences
from stepscope.model.units import counted, number_ranges
from stepscope.render.findings_screen import draw_findings
from stepscope.render.screen import Screen


def gist(answer: Answer) -> str:
    ranks = answer["ranks"]
    culprits, suspects, victims = (
        [row["rank"] for row in ranks.where(role=role)] for role in ("culprit", "suspect", "victim")
    )
    if not len(ranks):
        return say("There is no dump of a hang to read.")
    if not culprits and not suspects:
        dumps = counted(len(ranks) - len(ranks.where(role="no dump")), "dump")
        return say("No rank is to blame in {dumps}.", dumps=dumps)
    return sentences(
        say("At fault: {ranks}.", ranks=named(culprits)) if culprits else "",
        say("Suspected: {ranks}.", ranks=named(suspects)) if suspects else "",
        say("Only waiting: {count:,} of {total:,} ranks.", count=len(victims), total=len(ranks)) if victims else "",
    )


def doubt(answer: Answer) -> str | None:
    roles = set(answer["ranks"].columns["role"])
    if answer.findings or roles == {"not waiting"}:
        return None
    return say("Some ranks have unfinished calls, or no dump.")


def draw(screen: Screen, answer: Answer, top: int | None) -> None:
    recordings = grouped(answer["ranks"].rows(), "run", "span")
    if not recordings:
        screen.line(gist(answer))
    findings = defaultdict(list)
    for finding in answer.findings:
        findings[finding.run, finding.span].append(finding)
    for rows in recordings:
        place = {key: rows[0][key] for key in ("run", "span") if key in rows[0]}
        own = Answer([answer["ranks"].schema.table(rows)])
        if place:
            screen.recording_title(**place)
        screen.paragraph("", (gist(own), "bold"))
        screen.line()
        draw_findings(screen, findings[place["run"], place["span"]] if place else answer.findings)
        _draw_waiting(screen, own, top)
        if rows is not recordings[-1]:
            screen.line()
    screen.notes(answer.notes)


def _draw_waiting(screen: Screen, answer: Answer, top: int | None) -> None:
    waiting = [row for row in answer["ranks"].rows() if row["role"] in ("victim", "waiting")]
    lines: list[list[str]] = [
        [
            listed(number_ranges(row["rank"] for row in rows), ",", 8),
            rows[0]["operation"],
            listed(dict.fromkeys(row["group"] or "" for row in rows), most=2),
            listed(number_ranges(row["waits_for"] for row in rows if row["waits_for"] is not None), ",", 8),
            "" if rows[0]["because_of"] is None else str(rows[0]["because_of"]),
            f"{rows[0]['file']}:{rows[0]['line']}" if rows[0]["file"] else "",
        ]
        for rows in grouped(waiting, "operation", "group", "because_of", "file", "line")
    ]
    if lines:
        headings: list[str] = [
            say("ranks"),
            say("wait in"),
            say("of group"),
            say("for rank"),
            say("because of"),
            say("at"),
        ]
        kept = [at for at in range(len(headings)) if any(line[at] for line in lines)]
        screen.grid([[line[at] for at in kept] for line in (headings, *lines[:top])], [False] * len(kept))
    if top and len(lines) > top:
        screen.line((say("{rows}: use --top, or --format csv", rows=counted(len(lines) - top, "more row")), "dim"))
