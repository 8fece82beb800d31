"""Lines for the user that are not part of an answer."""

import sys

from stepscope.model.display import printable


def tell(message: str) -> None:
    print(f"stepscope: {printable(message)}", file=sys.stderr)
