"""Loaded traces, and one method for each question."""

import os
from typing import Any

from stepscope.analyses.merging import concatenated
from stepscope.analyses.subject import Subject
from stepscope.api.loading import load_traces
from stepscope.api.registry import ANALYSES
from stepscope.api.result import Result
from stepscope.api.shaping import shaped
from stepscope.model.identity import Identity
from stepscope.sources.cache import Cache
from stepscope.sources.content import Content, Progress
from stepscope.sources.source import Source


class Run:
    """The traces under one path. Get one from `stepscope.load`."""

    def __init__(self, source: Source, cache: bool, progress: Progress | None = None) -> None:
        self._source = source
        name = os.path.basename(source.path)
        run = os.path.basename(os.path.dirname(os.path.abspath(source.path)))
        self._subjects = [
            Subject(
                trace,
                Identity(
                    number,
                    source.path,
                    run,
                    name,
                    0,
                    trace.capture.rank,
                    "file name",
                    "order",
                    trace.capture.rank_source,
                ),
                Content(source).chunks,
            )
            for number, trace in enumerate(load_traces(source, Cache() if cache else None, progress))
        ]

    def summary(self) -> Result:
        """What was profiled, whether to trust it, the step time and where it goes."""
        return self._analyse("summary")

    def health(self) -> Result:
        """Every repair with its place in the file, and the trust checks."""
        return self._analyse("health")

    def sql(self, query: str) -> Result:
        """A DuckDB query over the tables in docs/tables.md."""
        from stepscope.analyses import sql

        return Result(sql.query(self._subjects, query), "sql")

    def repair(self, output: str | os.PathLike[str]) -> Result:
        """As `stepscope.repair`, for a run of one file."""
        from stepscope.api.repair import repair_source

        return repair_source(self._source, os.fspath(output))

    def _analyse(
        self, name: str, sort: str | None = None, search: str | None = None, top: int | None = None, **options: Any
    ) -> Result:
        module = ANALYSES[name].module
        answers = [module.per_trace(subject, **options) for subject in self._subjects]
        answer = module.merge(answers, **options) if hasattr(module, "merge") else concatenated(answers)
        return Result(shaped(answer, ANALYSES[name].lists, sort, search, top), name)


def load(path: str | os.PathLike[str], *, cache: bool = True) -> Run:
    """Reads the trace at `path`. With `cache=False`, the cache is neither read nor written."""
    return Run(Source(os.fspath(path)), cache)
