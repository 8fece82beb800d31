"""Uses a run as a user might. Anything but an answer or a StepscopeError is a find."""

import json
import os
import pickle
import random
import tempfile
import warnings
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import seeds
from cases import ASKED, TARGETS
from options import VARIANTS
from renderers import RENDERERS, inert_page
from support import ROOT, strict_json, training, write

import stepscope
from stepscope.engine.loading import load_traces
from stepscope.engine.registry import ANALYSES, analyses_of
from stepscope.flame.graph import FlameGraph
from stepscope.model.inputs import TIMELINE
from stepscope.sources.cache import Cache
from stepscope.sql.tables import ALL_TABLES
from stepscope.timeline import curves, details, index, layout, search, totals, viewport

_LANGUAGES = ("en", "zh")


def _timeline(run, _):
    for subject in run._traces.subjects():
        drawn = index.SliceIndex(subject.trace)
        lines = curves.Curves(drawn.trace, drawn.zero)
        rows, edges = np.arange(min(len(drawn.row_band), 20)), np.arange(0, 10**7, 10**5)
        viewport.viewport(drawn, lines, rows, list(range(len(lines.curves))), edges, search.search(drawn, "a").names)
        numbers = filter(drawn.is_drawn, range(0, len(drawn.trace.events), len(drawn.trace.events) // 8 + 1))
        answers = [layout.layout(drawn, lines, subject), layout.activity(drawn, edges)]
        answers += [totals.totals(drawn, drawn.bands, 0, 10**15, 10), *(details.details(drawn, n) for n in numbers)]
        json.dumps(answers, allow_nan=False)


def _flames(run, _):
    for side in ("host", "device"):
        json.dumps(FlameGraph(run._traces.subjects(), side, True).view(0, 1000, "a"), allow_nan=False)


def _export_and_reopen(run, folder):
    run.export(folder / "export.json")
    strict_json((folder / "export.json").read_bytes())
    return stepscope.load(folder / "export.json", cache=False).steps()


def _diff_with_sound(run, folder):
    is_snapshot = TIMELINE not in run._traces.inputs
    sound = write(folder / "sound", pickle.dumps(seeds.pickles()["snapshot0.pickle"]) if is_snapshot else training(4))
    return stepscope.load(sound, cache=False).diff(run, fail_above="5%", output=folder / "diff.xlsx")


def _through_cache(run, folder):
    with patch.dict(os.environ, STEPSCOPE_CACHE_DIR=str(folder / "cache")):
        for member in run._traces.members.values():
            load_traces(member.file.source, Cache(), keep="mapped")


def _analysis(name, **options):
    return lambda run, _: run.analyse(name, **options)


def _as_asked(run, _):
    """The analysis and options that the case itself holds."""
    if not (asked := Path(run._traces.roots[0][1], ASKED)).is_file():
        return None
    name, options = json.loads(asked.read_bytes())
    return run.analyse(name, **options)


def _with_page(write_page):
    def view(run, folder):
        result = write_page(run, folder / "page.html")
        inert_page((folder / "page.html").read_text())
        return result

    return view


def _sql_tables(run, _):
    return run.sql(" union all ".join(f"select count(t) from {table.name} t" for table in ALL_TABLES))


# A view's first word is its command.
VIEWS = {name: _analysis(name) for name in ANALYSES}
VIEWS |= {name: _analysis(name.split()[0], **options) for name, options in VARIANTS.items()}
VIEWS |= {
    "asked": _as_asked,
    "ls": lambda run, _: run.ls(),
    "find": lambda run, _: run.find(contains="a"),
    "sql": lambda run, _: run.sql("from events, traces limit 500"),
    "sql tables": _sql_tables,
    "check": lambda run, folder: run.check(ROOT / "tests/fixtures/budgets/v1.toml", junit=folder / "junit.xml"),
    "check rates": lambda run, _: run.check(ROOT / "fuzz/budget.toml"),
    "diff": _with_page(lambda run, path: run.diff(run, output=path)),
    "diff sound": _diff_with_sound,
    "report page": _with_page(lambda run, path: run.report(path)),
    "report workbook": lambda run, folder: run.report(folder / "report.xlsx", lang="zh"),
    "export chrome": _export_and_reopen,
    "export folded": lambda run, folder: run.export(folder / "stacks.folded"),
    "export parquet": lambda run, folder: run.export(folder / "tables.parquet"),
    "repair": lambda run, folder: run.repair(folder / "repaired.json"),
    "cache": _through_cache,
    "timeline": _timeline,
    "flames": _flames,
}
# Against 1 for the others. A report is mostly analyses and renderers, which are tried one by one.
_WEIGHTS = {"report": 0.05, "sql": 0.3, "check": 0.3, "diff": 0.4, "whatif": 0.4, "ls": 0.2, "find": 0.2, "asked": 0}
# What a target's seeds were made for. Each case gets two of these.
_FAVOURITES = {
    "ranks": ["comms", "parallelism", "parallelism", "stragglers", "path", *(n for n in VIEWS if "whatif " in n)],
    "models": ["inference", "layers", "efficiency", "efficiency config", "ops config"],
    "recording": ["functions", "steps", "health", "idle", "whatif without"],
    "pickle": ["memory", "memory", "memory without", "diff sound"],
    "export": list(ANALYSES),
    "hang": ["hang"],
    "watch": ["history", "history", "hang"],
}


@contextmanager
def _answer_or_refusal():
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        try:
            yield
        except stepscope.StepscopeError as refusal:
            if "not enough memory" in str(refusal):  # these files are tiny
                raise MemoryError(str(refusal)) from refusal.__context__


def _loaded(path):
    with _answer_or_refusal():
        return stepscope.load(path, cache=False)


def _show(run, views, choose_renderers):
    with tempfile.TemporaryDirectory() as folder:
        for name in views:
            with _answer_or_refusal():
                if result := VIEWS[name](run, Path(folder)):
                    for renderer, language in choose_renderers():
                        RENDERERS[renderer](result.translated(language), run)


def exercise(path, views=VIEWS):
    """Each view through every renderer. Returns whether the run could be loaded."""
    if run := _loaded(path):
        _show(run, views, lambda: product(RENDERERS, _LANGUAGES))
    return run is not None


def write_case(target, seed, folder):
    for name, data in TARGETS[target](random.Random(f"{target} {seed}")).items():
        write(folder / name, data)
    return folder


def _chosen_views(target, run, chance):
    if target == "options":
        return ["asked"]
    takers = {name for kind in run._traces.inputs for name in analyses_of(kind)}
    commands = {name: name.split()[0] for name in VIEWS}
    fitting = [name for name, command in commands.items() if command in takers or command not in ANALYSES]
    has_timelines = TIMELINE in run._traces.inputs
    weights = [_WEIGHTS.get(commands[name], 1) for name in fitting]
    views = chance.choices(fitting, weights, k=6 if has_timelines else 1)
    return dict.fromkeys(["summary", *chance.choices(_FAVOURITES.get(target, ["summary"]), k=2), *views])


def try_case(target, seed):
    """The summary and a few of the other views, each through two renderers."""
    with tempfile.TemporaryDirectory() as name:
        folder, chance = write_case(target, seed, Path(name) / "run"), random.Random(seed)
        first, *others = folder.iterdir()
        if run := _loaded(folder if others else first):
            views = _chosen_views(target, run, chance)
            _show(run, views, lambda: product(chance.sample(list(RENDERERS), 2), [chance.choice(_LANGUAGES)]))
        return run is not None
