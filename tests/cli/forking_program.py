"""Runs the `stepscope` program once for each line of its input, in a fork of a process that has imported it."""

import contextlib
import io
import json
import os
import sys

from stepscope.cli import cached_answers, main  # noqa: F401


def run_program(arguments, environment, folder, streams, mark, prelude):
    """Writes to `mark` unless the answer was cached. `prelude` may define `meanwhile`, which the command calls."""
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    for descriptor, path in enumerate(streams):
        os.dup2(os.open(path, os.O_NOCTTY | (os.O_WRONLY if descriptor else os.O_RDONLY)), descriptor)
    sys.argv[1:] = arguments
    names = {"__name__": "stepscope.prelude", "os": os, "sys": sys, "meanwhile": lambda: None}
    exec(prelude, names)
    execute, marker = main._execute, os.open(mark, os.O_WRONLY)

    def marked(arguments, **settings):
        os.write(marker, b"executed")
        status = execute(arguments, **settings)
        names["meanwhile"]()
        return status

    main._execute = marked
    main.run()


with contextlib.redirect_stdout(io.StringIO()):
    for command in ("summary", "steps", "efficiency"):
        main.main([command, sys.argv[1], "--no-cache"])
for line in sys.stdin:
    if not (child := os.fork()):
        run_program(**json.loads(line))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
