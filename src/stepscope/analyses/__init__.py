"""One folder per analysis: its spec in `__init__`, then `compute`, and optionally `page` and `terminal` to draw it."""
