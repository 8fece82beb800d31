"""`--format markdown`, read back by a Markdown parser."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support import DEMO, ROOT, TIMELINE_ANALYSES, annotation, cli, frame, op, training, write
from synthetic_jobs import Program, save

import stepscope
from stepscope.model.message import capitalised, joined, say, term
from stepscope.model.units import counted
from stepscope.render.markdown import MarkdownScreen
from stepscope.render.markdown_text import inline

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
ODD = "@team #12 `x` <img src=x> [a](https:b) **c** www.example.org \\| &amp;"
_INERT = {"text", "code_inline", "strong_open", "strong_close"}


def read(markdown):
    """The text outside code, and the text inside it."""
    prose, code = [], []
    for block in PARSER.parse(markdown):
        assert block.type not in ("html_block", "code_block", "hr", "blockquote_open"), markdown
        code += [block.content] if block.type == "fence" else []
        for token in block.children or ():
            assert token.type in _INERT or token.type == "softbreak", (token, markdown)
            (code if token.type == "code_inline" else prose).append(token.content)
    return "\n".join(prose), "\n".join(code)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Two runs in which files, folders, operators, kernels, annotations and frames all have odd names."""
    folder = tmp_path_factory.mktemp("odd")
    for run, length in (("a", 3), ("b", 9)):
        events = [each | {"name": f"{ODD}\n# k"} if "sgemm" in each["name"] else each for each in training()]
        for at in (50, 150, 250):
            events += [annotation(ODD, at, 30), frame(f"{ODD}.py(3): {ODD}", at + 1, 20), op(ODD, at + 2, length)]
            events += [frame(f"nn.Module: {ODD}_0", at + 2, 15)]
        write(folder / f"{run} {ODD}" / f"{ODD}.json", events, deviceProperties=[{"id": 0, "name": ODD}])
    write(folder / f"b {ODD}" / f"bad {ODD}.pt.trace.json", b"not a trace")
    write(folder / "budget.toml", b'version = 1\n[forbidden_events]\npatterns = ["@team*"]\n')
    return folder


@pytest.mark.parametrize("language", ["en", "zh"])
def test_names_stay_in_code_in_every_answer(odd, language):
    both = stepscope.load(odd, cache=False)
    before, after = (both.select(run=f"{run} *") for run in "ab")
    results = {name: (before if language == "en" else both).analyse(name) for name in TIMELINE_ANALYSES}
    results |= {"ls": both.ls(), "find": both.find(contains="team"), "diff": before.diff(after)}
    results |= {"check": both.check(odd / "budget.toml"), "sql": before.sql('select name as "@team" from events')}
    for name, result in results.items():
        prose, code = read(result.translated(language).to_markdown())
        assert not re.search(r"team|#12|www\.|img|\*\*|`", prose), (name, prose)
        assert "@team" in code, name  # if only in the note on the unread file


_TEXTS = st.lists(st.sampled_from([*"`\\|*_[]()<>!#@&~$:-+=. \n\t\r\x1b1a", "www.", "://", "```", "1. "]), max_size=8)


@settings(max_examples=60)
@given(_TEXTS.map("".join), _TEXTS.map("".join))
def test_no_text_changes_the_structure(first, second):
    screen = MarkdownScreen()
    screen.line("x" + first, second)
    screen.paragraph(screen.padded(say("Step"), 7), (first, "bold"), say("{a}{b}", a=term(second), b=first))
    screen.excerpt(0, "", "`" * len(first), "")
    screen.grid([[first, second], [second, say("`{a}` {b!r}", a=first, b=second)]], [False, False])
    screen.notes([first + "a"])
    prose, _ = read(screen.text())
    assert not re.search(r"[@#`$\[\]~\\]|www\.|://", prose)
    kinds = [token.type for token in PARSER.parse(screen.text())]
    counts = [kinds.count(kind) for kind in ("heading_open", "list_item_open", "fence", "th_open", "td_open")]
    assert counts == [1, 2, 1, 2, 2]


def test_our_words_and_figures_stay_prose():
    message = capitalised(say("{steps} of {name} take {time}.", steps=counted(1, "step"), name="mm", time="1.50 ms"))
    assert inline([message]) == "1 step of `mm` take 1.50 ms."
    assert inline([capitalised(say("the {name} waits", name="mm"))]) == "The `mm` waits"
    assert inline([joined(" ", [say("Set num_workers=2."), say("See `stepscope {a}`.", a="ops")])]) == (
        "Set `num_workers=2`. See `stepscope ops`."
    )


def test_a_phrase_in_place_of_an_enumerated_value_is_a_name():
    assert inline([term("waiting for the device")]) == "waiting for the device"
    assert inline([term("now delete the logs")]) == "`now delete the logs`"


def test_findings_and_verdicts_come_first():
    summary = cli("summary", DEMO, "--source-root", ROOT, "--format", "markdown").out
    assert summary.startswith("1. **The step waits for its data**")
    assert "np.median(self.bursts[index], axis=0)" in read(summary)[1]
    check = cli("check", DEMO, "--budget", ROOT / "examples/budget.toml", "--format", "markdown")
    assert check.status == 1
    assert check.out.startswith("### The check failed")
    assert check.out.rindex("**breached") < check.out.index("**passed")


def test_long_tables_are_cut_with_a_note(tmp_path):
    path = write(tmp_path / "t.json", [op(f"op{n}", 10 * n, 5) for n in range(100)])
    for command, flags, shown in (
        (["ops", path], [], 15),
        (["ops", path], ["--table", "ops"], 40),
        (["ops", path], ["--top", 3], 3),
        (["sql", path, "select name from events"], ["--top", 3], 3),
    ):
        text = cli(*command, *flags, "--format", "markdown").out
        assert len(re.findall(r"^\| `op\d", text, re.MULTILINE)) == shown
        assert f"{100 - shown} more rows" in text


def test_a_cut_listing_shows_every_run(tmp_path):
    for run in "abc":
        save(Program(0, ranks=4, steps=1, layers=1), tmp_path / run)
    text = cli("ls", tmp_path, "--top", 3, "--format", "markdown").out
    assert re.findall(r"^\| `(\w)` ", text, re.MULTILINE) == ["a", "b", "c"]
    assert "9 more rows" in text


@pytest.mark.parametrize("most", [400, 700, 1500, 4000])
def test_a_cut_answer_keeps_its_notes_and_ends_its_blocks(most):
    screen = MarkdownScreen()
    for _ in range(20):
        screen.excerpt(0, "before ", "@span", " after")
        screen.grid([[say("name")], *[["@name"]] * 20], [False])
    screen.notes([say("Read with care.")])
    text = screen.text(most)
    prose, _ = read(text)
    assert most / 2 < len(text) <= most
    assert "@" not in prose
    assert "The rest is cut" in prose
    assert prose.endswith("Read with care.")


def test_a_cause_that_holds_names_is_translated_around_them(tmp_path):
    (tmp_path / "*a*.nsys-rep").write_text("abc")
    text = cli("ls", tmp_path, "--format", "markdown", "--lang", "zh").out
    assert "| 这是 Nsight Systems 报告" in text
    assert "*a*" not in re.sub("`[^`]*`", "", text)


@pytest.mark.parametrize("flags", [["--format", "markdown"], []])
def test_a_search_that_finds_nothing_says_so(tmp_path, flags):
    folder = save(Program(0, ranks=1, steps=1, layers=1), tmp_path)
    assert "No row contains" in cli("ops", folder, "--search", "no such name", *flags).out
    assert "No row contains" not in cli("ops", folder, "--search", "aten", *flags).out
