"""The registry of formats, and the facts that a trace carries about its producer."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import synthetic_ascend
import synthetic_gaudi
from support import event, kineto, one, training, write

import stepscope
from stepscope.engine import formats, reading
from stepscope.formats.chrome import generic
from stepscope.model.errors import NotATraceError
from stepscope.model.format import Format, Layout, Probe, Producer
from stepscope.model.message import Message
from stepscope.sources.content import Content
from stepscope.sources.listing import open_source
from stepscope.sources.scratch import Scratch

FIXTURES = Path(__file__).parent.parent / "fixtures"
PRODUCER_FACTS = ("framework", "options", "advice", "classifies_events", "annotates_compilation")


def read(path):
    [(trace, _)] = reading.read(Content(open_source(str(path))), Scratch())
    return trace


def fixture(pattern):
    return next(FIXTURES.glob(pattern)).read_bytes()


def ascend_trace():
    files = synthetic_ascend.files(synthetic_ascend.training())
    return next(content for name, content in files.items() if name.endswith("trace_view.json"))


def gaudi_trace(**options):
    return synthetic_gaudi.as_json(synthetic_gaudi.torch_trace("merged", **options))


def test_the_registry_imports_no_reader():
    program = "import sys; from stepscope.engine.formats import all_formats; all_formats(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    readers = {name for format in formats.all_formats() for name in format.file_readers + format.json_readers}
    assert not (readers | {"numpy"}) & set(modules)


def test_every_folder_is_registered_with_whole_readers_and_distinct_producers():
    folders = Path(generic.__file__).parent.parent.glob("*/__init__.py")
    registered = formats.all_formats()
    assert all(import_module(f"stepscope.formats.{each.parent.name}").FORMAT in registered for each in folders)
    for format in registered:
        assert all({"probe", "read"} <= set(dir(import_module(name))) for name in format.file_readers)
        assert all({"probe", "claims", "read"} <= set(dir(import_module(name))) for name in format.json_readers)
    names = [producer.name for format in registered for producer in format.producers]
    assert len(names) == len(set(names))


def register(monkeypatch, format, **functions):
    monkeypatch.setitem(sys.modules, "acme_reader", SimpleNamespace(**functions))
    monkeypatch.setitem(sys.modules, "stepscope.formats.acme", SimpleNamespace(FORMAT=format))
    monkeypatch.setattr(formats, "_BUILT_IN", (*formats._BUILT_IN, "acme"))


def test_a_format_added_last_names_its_files_and_reads_them_before_the_generic_reader(tmp_path, monkeypatch):
    def read_acme(draft):
        [(trace, links)] = generic.read(draft)
        trace.capture.format, trace.capture.producer = "acme", "Acme"
        return [(trace, links)]

    layout = Layout(worker_names=(r"acme-(?P<worker>\w+)\.json",), companions=(r"acme-index\.json",))
    producer = Producer("Acme", "acme", advice={"low-precision": "Use acme.half()."})
    register(
        monkeypatch,
        Format("acme", json_readers=("acme_reader",), producers=(producer,), layout=layout),
        probe=lambda content: Probe("acme") if b"acme_version" in content.head else None,
        claims=lambda draft: draft.field("acme_version", int) is not None,
        read=read_acme,
    )
    text = json.dumps({"acme_version": 1, "traceEvents": [event("work", "f", 1, 2)]}).encode()
    path = write(tmp_path / "acme-node7.json", text)
    write(tmp_path / "acme-index.json", text)
    assert [(row["worker"], row["format"]) for row in stepscope.ls(tmp_path).rows("files")] == [("node7", "acme")]
    assert one(stepscope.load(tmp_path, cache=False), "select format from traces") == "acme"
    assert read(path).capture.advice["low-precision"] == "Use acme.half()."


def test_a_refusal_does_not_hide_a_file_from_later_readers(tmp_path, monkeypatch):
    content = Content(open_source(str(write(tmp_path / "run.nsys-rep", b"ACME\0"))))
    with pytest.raises(NotATraceError, match="Nsight Systems report"):
        reading.probe(content)
    register(monkeypatch, Format("acme", file_readers=("acme_reader",)), probe=lambda content: Probe("acme"))
    assert reading.probe(content).format == "acme"


@pytest.mark.parametrize(
    ("content", "framework", "words"),
    [
        (lambda: fixture("paddle/*.pb.gz"), "paddle", "paddle.amp"),
        (lambda: fixture("jax/**/*.xplane.pb"), "jax", "jax.default"),
        (lambda: fixture("tensorflow/**/*.xplane.pb.gz"), "tensorflow", "keras"),
        (gaudi_trace, "pytorch", "'hpu'"),
        (lambda: gaudi_trace(device=False), "pytorch", "'hpu'"),
        (ascend_trace, "pytorch", "'npu'"),
        (lambda: kineto(training()), "pytorch", None),
        (lambda: json.dumps([event("work", "f", 1, 2)]).encode(), None, None),
    ],
    ids=["paddle", "jax", "tensorflow", "gaudi", "gaudi-host-only", "ascend", "pytorch", "generic"],
)
def test_an_export_keeps_its_producers_advice_and_options(tmp_path, content, framework, words):
    original, exported, released = (tmp_path / name for name in ("original", "exported.json", "released.json"))
    stepscope.load(write(original, content()), cache=False).export(exported)
    # The first release wrote the producer's name and options, and none of the other facts.
    data = json.loads(exported.read_text())
    for fact in set(PRODUCER_FACTS) - {"options"}:
        del data["stepscope_traces"][0]["capture"][fact]
    released.write_text(json.dumps(data))

    expected = read(original).capture
    for trace in map(read, (original, exported, released)):
        assert trace.capture.framework == framework
        assert words in trace.capture.advice["low-precision"] if words else not trace.capture.advice
        assert all(getattr(trace.capture, fact) == getattr(expected, fact) for fact in PRODUCER_FACTS)
        assert all(isinstance(text, Message) for text in trace.capture.options.values()), "they must be translatable"
