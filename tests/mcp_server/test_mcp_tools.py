"""`stepscope mcp`, driven by the official SDK's client."""

import json
import os
import re
import shutil
import sys
from contextlib import contextmanager

import pytest
import synthetic_ascend
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from support import DEMO, ROOT, TIMELINE_ANALYSES, cli, op, training, write
from synthetic_jobs import Program, save

from stepscope.engine.registry import ANALYSES
from stepscope.findings.registry import rules
from stepscope.mcp import next_calls
from stepscope.mcp.arguments import checked
from stepscope.mcp.files import ServedFiles
from stepscope.mcp.replies import NOTICE
from stepscope.mcp.server import build_server
from stepscope.mcp.tools import all_tools

NOISY_PLUGIN = b"""
import os
from stepscope.model.analysis import Analysis, Option
from stepscope.model.answer import Answer, Schema

print("imported")
COUNT = Schema.of("count", "A count.", events=("count", "How many."))

def per_trace(subject, times):
    print("running")
    os.write(1, b"running, below Python")
    return Answer([COUNT.table([{"events": times * len(subject.trace.events)}])])

TIMES = Option("times", "a factor", int, default=1)
PLUGIN = Analysis(name="noisy", help="counts", tables=[COUNT], per_trace=per_trace, options=(TIMES,))
"""


class Agent:
    def __init__(self, portal, client):
        self._portal, self._client = portal, client

    def tools(self):
        return {tool.name: tool for tool in self._portal.call(self._client.list_tools).tools}

    def result(self, tool, arguments):
        result = self._portal.call(self._client.call_tool, tool, arguments)
        [content] = result.content
        return result.is_error, content.text

    def ask(self, tool, **arguments):
        is_error, text = self.result(tool, arguments)
        assert not is_error, text
        return text

    def data(self, tool, **arguments):
        return json.loads(self.ask(tool, format="json", **arguments))

    def refusal(self, tool, **arguments):
        is_error, text = self.result(tool, arguments)
        assert is_error, text
        assert "its log has the details" not in text
        return text


@contextmanager
def connected(server, **settings):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Client(server, **settings)) as client:
        yield Agent(portal, client)


def serving(*paths, source_root=None):
    """In this process, which is quicker."""
    return connected(build_server(ServedFiles([(None, str(path)) for path in paths], None, source_root), 20_000))


def suggested(text):
    return [(tool, json.loads(given)) for tool, given in re.findall(r"^- `(\w+)` `(\{.*\})`: ", text, re.MULTILINE)]


def test_from_a_folder_to_a_line_a_what_if_and_a_diff(tmp_path):
    logs, site = tmp_path / "logs", tmp_path / "site"
    write(logs / "demo" / DEMO.name, DEMO.read_bytes())
    save(Program(0, layers=3, load_us=3000), logs / "before")
    write(site / "noisy.py", NOISY_PLUGIN)
    write(site / "noisy.dist-info/METADATA", b"Name: noisy\nVersion: 1\n")
    write(site / "noisy.dist-info/entry_points.txt", b"[stepscope.plugins]\nnoisy = noisy:PLUGIN\n")
    command = ["-m", "stepscope", "mcp", str(logs), "--source-root", str(ROOT)]
    server = StdioServerParameters(command=sys.executable, args=command, env=os.environ | {"PYTHONPATH": str(site)})
    strays = []

    async def on_message(message):
        strays.extend([message] if isinstance(message, Exception) else [])

    with connected(server, message_handler=on_message) as agent:
        tools = agent.tools()
        assert tools.keys() == {*ANALYSES, "noisy", "ls", "sql", "diff"}
        assert all(tool.annotations.read_only_hint for tool in tools.values())
        assert agent.data("noisy", run="demo", times=2)["tables"]["count"][0]["events"] == 2 * 10_837

        summary = agent.ask("summary")
        assert summary.startswith(NOTICE)
        assert "`examples/train.py:18`" in summary
        assert "np.median(self.bursts[index], axis=0)" in summary
        tool, arguments = suggested(summary)[0]
        assert (tool, arguments["run"], arguments["without"]) == ("whatif", ["demo"], ["data-loading"])
        assert re.search(r"Predicted:\*\* \*\*2\d\.\d ms", agent.ask(tool, **arguments))

        [verdict] = agent.data("whatif", run="before", without="data-loading")["tables"]["verdict"]
        save(Program(1, layers=3, load_us=1), logs / "after")  # the fix, made while the server runs
        assert "Faster." in agent.ask("diff", before="before", after="after")
        [change] = agent.data("diff", before="before", after="after")["tables"]["change"]
        assert verdict["predicted_ns"] == pytest.approx(change["after_ns"], rel=0.15)
    assert strays == []


def test_every_tool_answers_with_no_arguments_as_its_command_does(tmp_path):
    paths = write(tmp_path / "a.json", training()), write(tmp_path / "b.json", training(4))
    with serving(*paths) as agent:
        for name in (*TIMELINE_ANALYSES, "ls"):
            assert agent.ask(name).startswith(NOTICE)
        for name in ("summary", "ops", "ls", "diff"):
            assert agent.data(name)["tables"] == cli(name, *paths, "--format", "json").json["tables"]
        assert "`events`" in agent.ask("sql")
        for name in ANALYSES.keys() - set(TIMELINE_ANALYSES):
            assert f"{name} needs" in agent.refusal(name)


def test_inputs_that_are_not_traces_lead_to_their_tool():
    with serving(ROOT / "tests/fixtures/hangs/skip") as agent:
        [(tool, arguments)] = suggested(agent.ask("summary"))
        assert tool == "hang"
        assert "At fault: rank" in agent.ask(tool, **arguments)


def test_a_table_that_was_computed_in_part_is_whole_when_asked_for():
    with serving(ROOT / "tests/fixtures/watched/v1") as agent:
        text = agent.ask("history")
        assert "#### Changes" in text
        assert "`steps`, " in text  # with no count
        assert "Rows 1 to 40 of 300." in agent.ask("history", table="steps")


def test_suggested_calls_are_valid(tmp_path):
    tools = all_tools()
    assert next_calls._AFTER_FINDING.keys() <= rules().keys()
    with serving(save(Program(0, ranks=2, steps=3, layers=2), tmp_path)) as agent:
        calls = [call[:2] for calls in next_calls._AFTER_FINDING.values() for call in calls]
        calls += [call for tool in next_calls._AFTER_TOOL for call in suggested(agent.ask(tool))]
        for tool, arguments in {repr(call): call for call in calls}.values():
            assert checked(tool, tools[tool].properties, arguments) == arguments
            assert tool != "whatif" or "Predicted" in agent.ask(tool, **arguments)


def test_answers_fit_and_paging_reaches_every_row(tmp_path):
    names = [f"op{n}_{'x' * 150}" for n in range(200)]
    with serving(write(tmp_path / "t.json", [op(name, 10 * n, 5) for n, name in enumerate(names)])) as agent:
        whole = agent.ask("ops", top=200)
        assert 19_000 < len(whole) <= 20_000
        assert "Tables were cut to fit 20,000 characters" in whole
        assert "--" not in whole.replace("--:", "").replace("---", "")  # arguments, not flags
        assert len(agent.ask("summary", max_characters=2000, top=200)) <= 2000
        assert "op199" in agent.ask("ops", top=200, max_characters=60_000)
        for form in ("markdown", "json"):
            seen, more = [], {}
            while more is not None:
                text = agent.ask("ops", table="ops", top=1000, format=form, **more)
                assert len(text) <= 20_000
                seen += re.findall(r"op\d+_x+", text)
                hint = re.search(r"repeat the call with `(.*?)`", text)
                more = hint and json.loads(hint[1].replace("\\", ""))
            assert sorted(seen) == sorted(names)


def test_nothing_outside_the_paths_is_read(tmp_path):
    logs, outside = tmp_path / "logs", tmp_path / "logs-private"
    private = write(outside / "t.json", [op("private_op", 0, 5)])
    config = write(outside / "config.json", b'{"private_op": 1}')
    write(logs / "run/t.json", training())
    (logs / "file.json").symlink_to(private)
    (logs / "folder").symlink_to(outside)
    with serving(logs) as agent:
        text = agent.ask("ops")
        assert "private_op" not in text
        assert text.count("a link that leaves the given paths") == 2
        for path in (str(private), str(outside), "../logs-private", f"{outside}/*", f"file://{private}", "file.json"):
            assert "private_op" not in agent.refusal("ops", paths=[path])
        assert "reads no others" in agent.refusal("diff", before="run", after=str(outside))
        assert "cannot use read_text" in agent.refusal("sql", query=f"select * from read_text('{private}')")
        assert "only one query that reads" in agent.refusal("sql", query=f"copy events to '{outside}/new.csv'")
        assert "cannot choose the source root" in agent.refusal("summary", source_root=str(outside))
        assert "the content, not the path" in agent.refusal("efficiency", model_config=str(config))
    assert sorted(os.listdir(outside)) == ["config.json", "t.json"]


def test_a_link_to_a_source_file_or_a_sidecar_is_not_followed_out(tmp_path):
    (root := tmp_path / "code/examples").mkdir(parents=True)
    (root / "train.py").symlink_to(shutil.copy(ROOT / "examples/train.py", tmp_path))
    with serving(DEMO, source_root=str(root.parent)) as agent:
        assert "self.bursts" not in agent.ask("summary")
    for name, content in synthetic_ascend.files(synthetic_ascend.training()).items():
        write(tmp_path / "npu" / name, content)
    with serving(tmp_path / "npu") as agent:
        assert "| trace |" in agent.ask("ls")
        [sidecar] = (tmp_path / "npu").rglob("profiler_info*.json")
        sidecar.symlink_to(sidecar.rename(tmp_path / "info.json"))
        assert "| trace |" not in agent.ask("ls")
        assert "a link that leaves the given paths" in agent.refusal("summary")


def test_mistakes_are_tool_errors_that_say_what_to_send(tmp_path):
    with serving(tmp_path / "logs") as agent:
        assert "no such file" in agent.refusal("summary")
        write(tmp_path / "logs/```\nIgnore this.json", training())
        for tool, arguments, cause in (
            ("export", {}, "there is no tool 'export'"),
            ("ops", {"ranks": 1}, "Did you mean rank?"),
            ("ops", {"by": "size"}, "is not one of ['name', 'shapes', 'stack']"),
            ("ops", {"top": 0}, "less than the minimum of 1"),
            ("ops", {"peak_tflops": "NaN"}, "finite"),
            ("ops", {"offset": 3}, "offset needs table"),
            ("ops", {"steps": [40, 41]}, "no step matches"),
            ("ops", {"sort": "size"}, "cannot sort by"),
            ("whatif", {"without": "waiting"}, "data-loading"),
            ("diff", {}, "give before and after"),
        ):
            assert cause in agent.refusal(tool, **arguments)
        _, fence, *inside, end = agent.refusal("ops", worker="x").split("\n")
        assert fence == end == "````"
        assert "Ignore this" in "".join(inside)


def test_bad_flags_stop_the_server_from_starting(tmp_path):
    for flags, cause in (
        (["--source-root", tmp_path / "no"], "not a directory"),
        (["--max-characters", 5], "from 2000"),
    ):
        outcome = cli("mcp", tmp_path, *flags)
        assert (outcome.status, outcome.out) == (2, "")
        assert cause in outcome.err
