"""How Paddle's JSON is recognised from its first bytes."""

import re

SPAN = rb'"span_inde?x"\s*:\s*"?(\d{1,9})'


def is_json(head: bytes) -> bool:
    return bool(re.search(SPAN, head[:4096]) or re.search(rb'"tid"\s*:\s*"\d+\((Python|C\+\+)\)"', head))


def is_as_written(head: bytes) -> bool:
    """Whether it still has Paddle's own layout. A file that another program saved again has proper escapes."""
    return bool(re.search(rb'\n *\r?\n  \{\r?\n    "name": ', head))
