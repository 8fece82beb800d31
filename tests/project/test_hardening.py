"""No reader, command or option is left out of the fuzzer or the awkward-shapes benchmark, and none trusts a name."""

import random
import re
from importlib import import_module

import awkward
import jobs
import mutations
import pytest
from awkward_inputs import INPUTS
from cases import sound_runs
from exercise import VIEWS
from options import VARIANTS
from renderers import HOSTILE, RENDERERS
from support import write

import stepscope
from stepscope.engine.formats import all_formats
from stepscope.engine.registry import ANALYSES, OTHER_COMMANDS
from stepscope.model.analysis import SOURCE_ROOT
from stepscope.model.inputs import TIMELINE

READERS = {
    module
    for format in all_formats()
    for module in (*format.json_readers, *format.file_readers, *format.record_readers.values())
}


def loaded(folder, files):
    for name, data in files.items():
        write(folder / name, data)
    return stepscope.load(folder, cache=False)


@pytest.fixture
def readers_used(monkeypatch):
    used = set()
    for name in READERS:
        read = import_module(name).read
        monkeypatch.setattr(f"{name}.read", lambda *given, name=name, read=read: used.add(name) or read(*given))
    return used


def test_every_reader_has_an_awkward_input(readers_used, tmp_path):
    for name, (_, write_input) in INPUTS.items():
        (folder := tmp_path / name).mkdir()
        write_input(folder, 2)
        assert not stepscope.load(folder, cache=False).errors, name
    # A .hltv holds a Gaudi timeline, so one input serves both.
    assert READERS - readers_used <= {"stepscope.formats.gaudi.timeline"}


def test_every_command_and_option_is_tried():
    commands = {*ANALYSES, *OTHER_COMMANDS}
    assert commands - {name.split()[0] for name in VIEWS} == set()
    assert commands - {name.split("-")[0] for name in awkward.COMMANDS} == set()
    options = {
        (name, option.name) for name, each in ANALYSES.items() for option in each.options if option != SOURCE_ROOT
    }
    assert options == {(name.split()[0], option) for name, given in VARIANTS.items() for option in given}


def test_every_reader_has_a_seed_whose_hostile_names_stay_text(readers_used, tmp_path):
    for name, files in sound_runs().items():
        before = set(readers_used)
        run = loaded(tmp_path / name, hostile(files))
        if readers_used != before:
            views = [kind.command for kind in run._traces.inputs] + ["engines"] * (TIMELINE in run._traces.inputs)
            assert "xss" in "".join(shown(run, view, ["terminal", "page"]) for view in views), name
    assert readers_used == READERS


# For each analysis, an input of which it has something to say. Others get the first.
_SEEDS = {
    "json pytorch ranks": (),
    "json gaudi timeline": ("engines",),
    "hang skip": ("hang",),
    "watch": ("history",),
    "snapshot2.pickle": ("memory",),
    jobs.serving: ("inference", "layers", "efficiency"),
    jobs.own_recording: ("functions", "steps", "health"),
    jobs.pipeline: ("parallelism",),
}
_WITHOUT_NAMES = ("steps", "stragglers")


@pytest.mark.parametrize("seed", _SEEDS)
def test_hostile_names_stay_text_in_every_analysis(seed, tmp_path):
    files = seed(random.Random(0)) if callable(seed) else sound_runs()[seed]
    run = loaded(tmp_path, hostile(files))
    for name in _SEEDS[seed] or sorted(set(ANALYSES).difference(*_SEEDS.values())):
        text = shown(run, "whatif scale" if name == "whatif" else name, RENDERERS)
        assert "xss" in text or name in _WITHOUT_NAMES, name


@pytest.mark.parametrize(
    ("renderer", "guard"),
    [
        ("terminal", "model.display._escape"),
        ("markdown", "render.markdown_text.code"),
        ("csv", "render.data._csv_cell"),
    ],
)
def test_a_renderer_that_lets_a_name_through_is_a_find(renderer, guard, monkeypatch, tmp_path):
    run = loaded(tmp_path, hostile(sound_runs()["json pytorch"]))
    monkeypatch.setattr(f"stepscope.{guard}", lambda text: text)
    with pytest.raises(AssertionError):
        shown(run, "kernels", [renderer])


def hostile(files):
    """The folder, and the names of kernels, code, groups and devices. Those that tell what an event is are left."""

    def change(text):
        words = r"(?=\.py)|(?:(?i:gemm|matmul|linear|norm)|fusion|mesh|NVIDIA|pack|aclnn)"
        return re.sub(words, lambda word: word[0] + HOSTILE, text, count=1)

    folder = HOSTILE.replace("/", "")
    return {f"{folder}/{name}": mutations.renamed(name, data, change) for name, data in files.items()}


def shown(run, view, renderers):
    result = VIEWS[view](run, None)
    return "".join(RENDERERS[name](result, run) for name in renderers)
