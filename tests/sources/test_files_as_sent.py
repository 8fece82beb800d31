"""Files reach people over http, behind links and in other formats, and outputs meet what is already there."""

import bz2
import contextlib
import errno
import gzip
import io
import lzma
import os
import re
import threading
import weakref
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import synthetic_gaudi
from bombs import bomb
from support import cli, kineto, op, training, write

import stepscope
from stepscope.cli.main import main
from stepscope.formats.chrome import scan
from stepscope.model.errors import FileError
from stepscope.sources import atomic, source
from stepscope.sources.listing import open_source

TRACE = kineto(training())


@pytest.fixture
def trace(tmp_path):
    return write(tmp_path / "logs" / "t.pt.trace.json", TRACE)


@pytest.mark.parametrize(("ending", "compress"), [("xz", lzma.compress), ("bz2", bz2.compress)])
def test_xz_and_bzip2_are_read_as_gzip_is(trace, ending, compress):
    expected = stepscope.load(trace).ops().rows()
    in_two = compress(TRACE[:1000]) + compress(TRACE[1000:])
    packed = write(trace.with_name(f"{trace.name}.{ending}"), in_two)
    assert stepscope.load(packed).ops().rows() == expected
    assert [row["status"] for row in stepscope.ls(trace.parent).rows()] == ["trace", "twin"]
    whole = compress(TRACE[:-1000]) + compress(TRACE[-1000:])
    for spoiled in (whole[:-100], whole[:-100] + b"\xaa" * 100):
        run = stepscope.load(write(packed, spoiled))
        assert run.ops().rows()
        assert run.health().rows("damage")


def without_column(rows, heading):
    at = list(rows[0]).index(heading)
    return synthetic_gaudi.as_csv([[*row[:at], *row[at + 1 :]] for row in rows])


PACKET = b"\x0a\x06\x40\xe8\x07\x50\x81\x01"  # a time and a sequence
PROTON = b'[\n {"children": [], "frame": {"name": "ROOT", "type": "function"}, "metrics": {"count": 0}}, {"CUDA": {}}]'


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.gz", gzip.compress(bz2.compress(gzip.compress(gzip.compress(TRACE)))), "more than 3 layers"),
        ("events.csv", without_column(synthetic_gaudi.event_rows(), "Engine"), "lacks the column 'Engine'"),
        ("nodes.csv", without_column(synthetic_gaudi.node_rows(), "Unit"), "lacks the column 'Unit'"),
        ("people.csv", b"Name,Age\nAda,36\n", "text in no format"),
        ("t.pftrace", b"\x0a\x00", "traceconv json"),
        ("trace", PACKET * 3, "traceconv json"),
        ("t.pb.gz", gzip.compress(PACKET * 99), "traceconv json"),
        ("proton.hatchet", PROTON, "proton-viewer"),
        ("proton.json", PROTON, "proton-viewer"),
        ("proton.hatchet_msgpack", b"\x92\x83\xa5frame", "proton-viewer"),
        ("logs.7z", b"7z\xbc\xaf\x27\x1c\0\4", "7z or RAR"),
        ("t.json.lz4", b"\x04\x22\x4d\x18\x64\x40", "lz4 -d"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_read_gets_its_true_cause(tmp_path, name, content, cause):
    with pytest.raises(FileError, match=cause):
        stepscope.load(write(tmp_path / name, content))


def test_broken_links_are_reported_unless_they_could_not_be_traces(trace):
    for name in ("rank1.pt.trace.json", "node2", "debug-core.log"):
        trace.with_name(name).symlink_to("/absent/target")
    trace.with_name("loop.json").symlink_to("loop.json")
    errors = {os.path.basename(path): cause for path, cause in stepscope.load(trace.parent).errors.items()}
    assert errors.keys() == {"rank1.pt.trace.json", "node2", "loop.json"}
    assert errors["node2"] == "it is a broken link to /absent/target: no such file or directory"
    assert "broken link" in cli("summary", trace.with_name("debug-core.log")).err
    assert len(stepscope.load(trace.parent / "*.json").errors) == 2


@pytest.mark.parametrize("has_unnamed_files", [True, False])
@pytest.mark.parametrize("words", ["export out.json", "repair out.json", "report out.html"])
def test_overwriting_keeps_permissions(trace, tmp_path, monkeypatch, words, has_unnamed_files):
    if not has_unnamed_files:
        monkeypatch.setattr(atomic, "_open_unnamed", lambda *_: None)
    command, name = words.split()
    for mode in (0o600, 0o664)[: 1 + (command != "report")]:
        (output := write(tmp_path / name, b"old")).chmod(mode)
        assert cli(command, trace, "-o", output).status == 0
        assert (output.stat().st_mode & 0o777, output.read_bytes() != b"old") == (mode, True)


@pytest.mark.parametrize("words", ["export -o a.json", "repair -o a.json", "report -o a.html", "check --junit a.xml"])
def test_an_output_follows_a_link_and_replaces_no_pipe(trace, tmp_path, words):
    command, flag, name = words.split()
    budget = ["--budget", write(tmp_path / "b.toml", b'version = 1\n[step_time]\nmax = "9 s"')] * (command == "check")
    (link := tmp_path / name).symlink_to(target := write(tmp_path / "elsewhere" / name, b"old"))
    assert cli(command, trace, flag, link, *budget).status == 0
    assert (link.is_symlink(), target.read_bytes() != b"old") == (True, True)
    os.mkfifo(pipe := tmp_path / f"pipe-{name}")
    assert "not a regular file" in cli(command, trace, flag, pipe, *budget).err
    assert pipe.is_fifo()


def test_one_long_value_pads_no_other_row(trace):
    lines = cli("sql", trace, "select repeat('x', if(id = 0, 50000, 1)), id from events").out.splitlines()
    assert [len(line) > 2000 for line in lines].count(True) == 1 < len(lines) - 5


def test_a_full_temporary_folder_is_named_and_the_output_is_not(trace, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("tempfile.tempdir", str(folder := trace.parent))
    monkeypatch.setattr("stepscope.render.workbook._write_report", full)
    told = cli("report", trace, "-o", tmp_path / "out.xlsx").err
    assert told.startswith(f"stepscope: {folder}: cannot write to this temporary folder: no space left")
    assert "TMPDIR" in told
    assert "out.xlsx" not in told

    monkeypatch.setattr(source, "require_free_space", full)
    archive = write(tmp_path / "logs.zip", b"")
    with zipfile.ZipFile(archive, "w") as packed:
        packed.write(trace, "t.json")
    assert f"cannot copy it to the temporary folder {folder}: no space left" in cli("summary", archive).err


@pytest.mark.parametrize("form", ["csv", "markdown"])
@pytest.mark.parametrize("encoding", ["ascii", "gbk", "cp1252"])
def test_data_is_utf8_in_any_locale(tmp_path, form, encoding):
    path = write(tmp_path / "t.json", [op("前向é", 0, 5)])
    with contextlib.redirect_stdout(out := io.TextIOWrapper(io.BytesIO(), encoding, "backslashreplace")):
        assert main(["ops", str(path), "--format", form]) == 0
    assert "前向é" in out.buffer.getvalue().decode()


class Handler(BaseHTTPRequestHandler):
    """The first part of a path says how the server behaves."""

    def do_GET(self):
        _, manner, name = self.path.partition("?")[0].split("/", 2)
        self.server.asked.append((name, self.headers))
        data, headers, status = self.server.files.get(name), {"ETag": self.server.version}, 200
        if data is None or manner == "forbidden":
            self.send_error(404 if data is None else 403)
            return
        if manner == "ranges" and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            headers["Content-Range"], status = f"bytes {asked[1]}-{asked[2]}/{len(data)}", 206 if data else 416
            data = data[int(asked[1]) : int(asked[2]) + 1]
        self.send_response(status)
        for header in ({} if manner == "bare" else headers | {"Content-Length": len(data)}).items():
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(data[:-100] if manner == "broken" else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.url, own.asked, own.version = f"http://127.0.0.1:{own.server_port}", [], '"1"'
        own.files = {"t.pt.trace.json.gz": gzip.compress(TRACE), "empty.json": b""}
        threading.Thread(target=own.serve_forever, args=(0.01,)).start()
        yield own
        own.shutdown()


@pytest.mark.parametrize("manner", ["ranges", "whole", "bare"])
def test_a_url_is_read_with_or_without_ranges(server, trace, manner):
    url = f"{server.url}/{manner}/t.pt.trace.json.gz"
    expected = [row["name"] for row in stepscope.load(trace).ops().rows()]
    assert [row["name"] for row in stepscope.load(url).ops().rows()] == expected
    [row] = stepscope.ls(url.replace("//", "//me:secret@") + "?signature=secret").rows()
    assert (row["path"], row["worker"]) == (url, "t")
    assert server.asked[-1][1]["Authorization"] == "Basic bWU6c2VjcmV0"
    with pytest.raises(FileError, match="it is empty"):
        stepscope.load(f"{server.url}/{manner}/empty.json")

    server.files["t.pt.trace.json.gz"], server.version = kineto([op("other", 0, 5)]), '"2"'
    assert [row["name"] for row in stepscope.load(url).ops().rows()] == ["other"]


def test_a_url_without_ranges_is_downloaded_once_and_then_cached(server):
    for downloads in (1, 0):
        server.asked.clear()
        stepscope.load(f"{server.url}/whole/t.pt.trace.json.gz")
        assert sum("Range" not in headers for _, headers in server.asked) == downloads


def test_files_beside_a_url_are_found_on_the_index_page(server):
    server.files |= {"": b'<a href="empty.json">a</a><a href="t.pt.trace.json.gz">b</a><a href="//x/empty.json">'}
    found = open_source(f"{server.url}/whole/t.pt.trace.json.gz").neighbours(r".*\.json")
    assert [each.path for each in found] == [f"{server.url}/whole/empty.json"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("whole/absent.json", "no such file"),
        ("forbidden/empty.json", "403"),
        ("broken/t.pt.trace.json.gz", "broke off"),
    ],
)
def test_a_failed_download_says_why(server, path, cause):
    with pytest.raises(FileError, match=cause):
        stepscope.load(f"{server.url}/{path}")


@pytest.mark.parametrize("cause", ["past a limit", "expands more than"])
def test_a_refused_file_does_not_keep_what_was_read_of_it(trace, monkeypatch, cause):
    alive, read = weakref.WeakSet(), scan._scan
    monkeypatch.setattr(scan, "_scan", lambda content, *more: alive.add(content) or read(content, *more))
    content = b'{"traceEvents": [{"args": ' + b"[" * 2000 if cause == "past a limit" else bomb("tiny-events.json.zst")
    write(trace.with_name("refused.pt.trace.json"), content)
    [error] = stepscope.load(trace.parent)._traces.errors
    assert (cause in str(error), len(alive)) == (True, 0)


def test_a_typed_model_config_that_is_not_json_gets_the_line(trace):
    config = write(trace.with_name("config.json"), b'{\n"hidden_size": 8,\n// heads\n}')
    assert "not JSON at line 3" in cli("efficiency", trace, "--model-config", config).err
