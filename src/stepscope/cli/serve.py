"""`serve`: its flags, and running until interrupted."""

import gc
import os
import sys
from argparse import ArgumentParser, Namespace

from stepscope.model.errors import UsageError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=int, default=6010, metavar="N", help="the port; 0 takes any free one (default: 6010)"
    )
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        metavar="ADDRESS",
        help="where to listen (default: 127.0.0.1); anywhere but loopback needs the token that is then printed",
    )
    parser.add_argument(
        "--prefix", default="", metavar="PREFIX", help="what a proxy puts before every address, such as /tools"
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="another name that browsers may call it by; may be repeated",
    )


def serve(options: Namespace, roots: list[tuple[str | None, str]], language: str) -> int:
    from concurrent.futures import ThreadPoolExecutor

    from stepscope.web.server import Server

    if options.source_root is not None and not os.path.isdir(options.source_root):
        raise UsageError(f"the source root {options.source_root} is not a directory")
    gc.enable()  # unlike other commands, this one lives long
    server = Server(
        roots,
        host=options.host,
        port=options.port,
        prefix=options.prefix,
        allowed_hosts=options.allow_host,
        token=os.environ.get("STEPSCOPE_TOKEN") or None,
        language=language,
        cache=not options.no_cache,
        source_root=options.source_root,
    )
    print(f"Serving at {server.url}", flush=True)
    if server.is_public:
        print("Anyone with this address can read the traces, and the connection is not encrypted.", file=sys.stderr)
    print("Press Ctrl-C to stop.", file=sys.stderr)
    # On the main thread, the server would take over Ctrl-C, and wait for the requests under way.
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(server.run).result()
        finally:
            server.stop()
    return 0
