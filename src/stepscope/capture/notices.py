"""Messages to the user from inside a recorded program."""

import os
import sys
from contextlib import suppress


def tell(message: str) -> None:
    """Unbuffered: a log on a full disk must neither raise in the job nor fail its last flush."""
    with suppress(OSError, ValueError, AttributeError):
        os.write(sys.__stderr__.fileno(), os.fsencode(f"stepscope: {message}\n"))  # type: ignore[union-attr]
