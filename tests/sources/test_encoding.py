"""Bytes become text in one way, for traces, tables and budgets."""

import pytest

from stepscope.sources.encoding import LEGACY_ENCODING, decode, encoding_of


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ['{"a": "é 😀"}', "Name,µs\r\n", "#预算\nversion = 1", "#😀😀😀😀\nversion = 1"])
def test_unicode_with_and_without_a_byte_order_mark(text, encoding, mark):
    assert decode((mark + text).encode(encoding))[0] == text


def test_what_is_not_unicode_is_windows_text():
    assert decode("80 µs, café, 5 €".encode("cp1252")) == ("80 µs, café, 5 €", LEGACY_ENCODING)


def test_a_cut_character_does_not_change_the_encoding():
    assert decode("é 中".encode()[:-1]) == ("é ", "utf-8")


@pytest.mark.parametrize(
    "head",
    [b"", bytes(64), b"a" + bytes(63), b'\0{"traceEvents": [', b'{\0"traceEvents": [', b'\0\0\0{"traceEvents": ['],
)
def test_stray_zeros_do_not_make_text_wide(head):
    assert encoding_of(head) == "utf-8"
