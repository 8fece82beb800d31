"""Turns bytes into text. No other module decides what encoding a file is in."""

import codecs
import json

LEGACY_ENCODING = "cp1252"  # what Excel and older Windows editors save in


def encoding_of(head: bytes) -> str:
    """UTF-8, 16 or 32, by a byte-order mark or by the zeros of a first character that is ASCII."""
    encoding = json.detect_encoding(head)
    # Binary and damaged files can start with zeros too. They get UTF-8, which leaves their bytes as they are.
    is_doubtful = head.count(0) < 3 or not {"\0", "\ufffd"}.isdisjoint(head[:16].decode(encoding, "replace")[:4])
    return "utf-8" if encoding.endswith(("-le", "-be")) and is_doubtful else encoding


def decode(data: bytes) -> tuple[str, str]:
    """The text, without a byte-order mark or a last character that is cut, and the encoding that it was read in."""
    try:
        return codecs.getincrementaldecoder(encoding := encoding_of(data[:1024]))().decode(data), encoding
    except UnicodeDecodeError:
        return data.decode(LEGACY_ENCODING, "replace"), LEGACY_ENCODING
