"""Every answer about some traces, in one file to share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

from stepscope.api.exporting import FILES
from stepscope.api.result import Result
from stepscope.engine.holdings import holdings
from stepscope.engine.registry import ANALYSES
from stepscope.engine.trace_set import TraceSet
from stepscope.model.answer import Answer
from stepscope.model.errors import FileError, PluginError, UsageError, file_errors
from stepscope.model.message import say
from stepscope.render import messages
from stepscope.sources import plugins
from stepscope.sources.atomic import replacing_output

_FORMS = {".html": "html", ".htm": "html", ".xlsx": "xlsx"}
_MOST_RECORDINGS = 32


def report_form(output: str) -> str:
    """Returns "html" or "xlsx", and checks the path, so that a mistake is found before any trace is read."""
    if "://" in output or "\0" in output or not (form := _FORMS.get(os.path.splitext(output)[1].lower())):
        raise UsageError(
            say("a report is a local file whose name ends in .html or .xlsx, which {output!r} is not", output=output)
        )
    if not os.path.isdir(folder := os.path.dirname(os.path.expanduser(output)) or "."):
        raise FileError(output, say("there is no directory {folder}", folder=folder))
    return form


def report(traces: TraceSet, output: str, language: str, source_root: str | None, **given: Any) -> Result:
    """`given` holds options for whichever analyses take them."""
    form, output = report_form(output), os.path.expanduser(output)
    with _writing(output, traces) as file:
        write_report(file, traces, form, language, source_root, **given)
    written = FILES.table([{"path": output, "form": form, "size_bytes": os.path.getsize(output)}])
    return Result(traces.with_file_notes(Answer([written])), "report")


def report_diff(answer: Answer, output: str, language: str, before: TraceSet, after: TraceSet) -> None:
    form = report_form(output)
    with _writing(os.path.expanduser(output), before, after) as file:
        write_diff(file, with_sides(answer, before, after), form, language)


def with_sides(answer: Answer, before: TraceSet, after: TraceSet) -> Answer:
    """A comparison whose first notes say what each side holds."""
    sides = [say("Before: {held}.", held=held) for held in holdings(before)]
    sides += [say("After: {held}.", held=held) for held in holdings(after)]
    return replace(answer, notes=[*sides, *answer.notes])


def write_diff(file: BinaryIO, answer: Answer, form: str, language: str) -> None:
    answer = messages.localised(answer, language)
    if form == "xlsx":
        from stepscope.render.workbook import write_workbook

        write_workbook(file, {"diff": answer}, language)
        return
    from stepscope.analyses.diff.page import draw_comparison
    from stepscope.render.page.context import PageContext
    from stepscope.render.page.report import Chapter, draw_report

    context = PageContext(language)
    section = ("diff", context.t("Compare"), draw_comparison(answer, context))
    file.write(draw_report([Chapter("stepscope diff", "", [section])], [], language).encode())


@contextmanager
def _writing(output: str, *inputs: TraceSet) -> Iterator[BinaryIO]:
    if os.path.realpath(output) in (member.file.source.identity for each in inputs for member in each.members.values()):
        raise UsageError(
            say("{output}: the output is an input, which stepscope never changes; name another file", output=output)
        )
    with file_errors(output, writing=True), replacing_output(output) as file:
        yield file


def write_report(
    file: BinaryIO, traces: TraceSet, form: str, language: str, source_root: str | None, **given: Any
) -> None:
    held = [messages.translate(say("Holds {held}.", held=each), language) for each in holdings(traces)]
    if form == "xlsx":
        from stepscope.render.workbook import write_workbook

        write_workbook(file, _answers(traces, language, source_root, **given), language, held)
        return

    from stepscope.render.page.context import PageContext
    from stepscope.render.page.report import Chapter, draw_report
    from stepscope.render.page.section import draw_section

    recordings = traces.recordings()
    if len(recordings) > _MOST_RECORDINGS:
        raise UsageError(
            say(
                "there are {count} recordings here, and a page holds {most}; choose with --run and --span, or "
                "write .xlsx",
                count=len(recordings),
                most=_MOST_RECORDINGS,
            )
        )
    chapters = []
    for ((run, span), own), about in zip(recordings.items(), held, strict=True):
        answers = _answers(replace(own, errors=[]), language, source_root, **given)
        sections = []
        for name, answer in answers.items():
            analysis = ANALYSES[name]
            context = PageContext(language, own.only(*analysis.reads).worker_names())
            try:
                sections.append((name, context.t(analysis.page_title), draw_section(analysis, answer, context)))
            except PluginError as error:
                plugins.warn(str(error))
        has_spans = sum(other == run for other, _ in recordings) > 1
        title = PageContext(language).t("{run}, span {span}", run=run, span=span) if has_spans else run
        chapters.append(Chapter(title, about, sections))
    unread = messages.localised(traces.with_file_notes(Answer([])), language).notes
    file.write(draw_report(chapters, unread, language).encode())


def _answers(traces: TraceSet, language: str, source_root: str | None, **given: Any) -> dict[str, Answer]:
    answers: dict[str, Answer] = {}
    for name, analysis in ANALYSES.items():
        count = sum(analysis.takes(member.file.input) for member in traces.members.values())
        if analysis.reported_from is None or count < max(analysis.reported_from, 1):
            continue
        options = {key: given.get(key, usual) for key, usual in analysis.page_options(source_root).items()}
        try:
            answers[name] = messages.localised(traces.analyse(analysis, options), language)
        except PluginError as error:
            plugins.warn(str(error))
        except UsageError:
            # The first needs nothing of a trace, so the fault is in the request.
            if not answers or any(given.get(key) is not None for key in options):
                raise
    return answers
