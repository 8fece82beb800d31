"""Assertions on underlines, against TorchScript's real errors and our own renderer."""

import importlib.util
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from stepscope.model.highlight import underlined
from stepscope.testing import assert_highlighted, raises_with_highlight


def passing(message, *texts):
    def passes(text):
        try:
            assert_highlighted(message, text)
        except AssertionError:
            return False
        return True

    return list(filter(passes, texts))


def compile_error(source):
    with pytest.raises(RuntimeError) as raised:
        torch.jit.CompilationUnit(source)
    return str(raised.value)


def module_at(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def script(recwarn):
    """With its deprecation warning caught."""
    return torch.jit.script


def test_a_real_error_under_a_long_path_full_of_the_letter(tmp_path, script):
    module = module_at(tmp_path / ("a" * 130) / "aaa.py", "def fn(x):\n    a = x\n    del a\n    return a\n")
    with raises_with_highlight(RuntimeError, "undefined value a", "a") as raised:
        script(module.fn)
    message = str(raised.value)
    assert "a" * 130 in message
    assert passing(message, "a", "x", "aa", "return a", "") == ["a"]
    with pytest.raises(AssertionError, match="expected 'x' to be underlined, but the message underlines 'a'"):
        assert_highlighted(message, "x")
    # Torch's own check looks past the end of a line, so an "a" at the wrong column of the path would satisfy it.
    with pytest.raises(RuntimeError):
        torch.testing.FileCheck().check_source_highlighted("a").run(message.replace(str(tmp_path), "/" + "x" * 80))


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        ("." * 5 + "a\n.a\n ~\n", True),
        ("." * 4 + "a\n.a\n ~\n", True),
        (" " * 3 + "a\nb\n ~\n", False),
        ("bab\n~~~ <--- HERE\na\n~ <--- HERE", True),  # after an occurrence inside a wider highlight
        ("bab\n~~~ <--- HERE", False),
        ("a\n~~~ <--- HERE", False),
        ("a\n~\nHeading\n\nb\n~ <--- HERE", False),
        ("a\n~a", False),
        ("~ <--- HERE\na", False),
        ("a\r\n~ <--- HERE\r\n", True),
    ],
)
def test_minimal_texts(message, verdict):
    assert bool(passing(message, "a")) is verdict


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("indent", ["    ", "\t"])
def test_torchscript_ranges_of_several_lines_and_several_highlights(indent, newline):
    source = "def f(a):\n>if bool(a):\n>>b = 1\n>else:\n>>b = 'x'\n>return b\n"
    message = compile_error(source.replace(">", indent).replace("\n", newline))
    right = ["if bool(a):\n  b = 1\nelse:\n  b = 'x'", "if bool(a):", "b = 'x'", "b"]
    assert passing(message, *right, "if bool(a):\nb = 1", "bool(a)", "return b", "def f(a):", "") == right


def test_a_blank_line_inside_a_range():
    message = compile_error("def f(a):\n  if bool(a):\n    b = 1\n\n  else:\n    b = 'x'\n  return b\n")
    assert_highlighted(message, "if bool(a):\n  b = 1\n\nelse:\n  b = 'x'")


def test_torchscript_counts_bytes(tmp_path, script):
    module = module_at(tmp_path / "wide.py", "def fn(x):\n    return '中文', no, ok, x\n")
    with pytest.raises(RuntimeError) as raised:
        script(module.fn)
    assert passing(raised.value, "no", ", ", " o", "ok") == ["no"]


def test_each_frame_of_an_interpreter_error(tmp_path, script):
    source = "def g(x):\n    return x.view(7, 7)\n\ndef f(x):\n    return g(x) + 1\n"
    with raises_with_highlight(RuntimeError, r"shape '\[7, 7\]'", "x.view") as raised:
        script(module_at(tmp_path / "frames.py", source).f)(torch.ones(2))
    assert passing(raised.value, "g", "f", "x.view", "x") == ["g", "x.view"]


PIECES = st.sampled_from(["a", "b", " ", "~b", "中", "😀", "é", "e\u0301", "…"])
TEXTS = st.lists(PIECES, max_size=80).map("".join)


@given(TEXTS, TEXTS, TEXTS, st.integers(30, 120), st.integers(0, 8), st.booleans())
def test_whatever_we_underline_is_read_back(before, middle, after, width, indent, coloured):
    span = f"<{middle}>"
    console = Console(file=io.StringIO(), force_terminal=coloured, color_system="256" if coloured else None, width=200)
    for line, style in zip(underlined(before, span, after, width), ("bold", "red"), strict=True):
        console.print(" " * indent + line, style=style, markup=False)
    message = console.file.getvalue()
    assert ("\x1b[" in message) == coloured
    assert passing(message, span, span[1:], span[:-1], f"a{span}", f"{span}a") == [span]


def test_only_a_real_cut_stands_for_more():
    assert passing("f(a…b)\n~~~~~~ <--- HERE", "f(a…b)", "f(a and b)") == ["f(a…b)"]


def test_a_point_past_the_end_of_the_line():
    assert passing("\n".join(underlined("select 1 +", "", "", 80)), "", "+", " ") == [""]


def test_a_failure_says_what_is_there_and_keeps_it_text():
    with pytest.raises(AssertionError, match="nothing is underlined") as raised:
        assert_highlighted("x" * 10**6 + "bell\x07", "a")
    assert str(raised.value).endswith(r"bell\x07")
    assert len(str(raised.value)) < 3000
    with pytest.raises(TypeError):
        assert_highlighted(b"a\n~", "a")


@pytest.mark.parametrize(
    ("error", "outcome", "words"),
    [
        (None, AssertionError, "expected ValueError or OSError with 'a' underlined, but nothing was raised"),
        (ValueError("other\na\n~ <--- HERE"), AssertionError, "'bad' is not found"),
        (OSError("bad\na b\n  ~ <--- HERE"), AssertionError, "underlines 'b'"),
        (TypeError("bad\na\n~ <--- HERE"), TypeError, "bad"),
    ],
)
def test_each_way_for_raises_with_highlight_to_fail(error, outcome, words):
    def body():
        if error:
            raise error

    with pytest.raises(outcome, match=words), raises_with_highlight((ValueError, OSError), "bad", "a"):
        body()
