"""Uses an installed stepscope from an empty folder, as a user would. Everything that it talks to is on loopback."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

STORES = {"s3": "s3://logs-s3/job", "gcs": "gs://logs-gcs/job", "azure": "abfs://logs-azure/job"}
_PATIENCE_S = 600
_OPERATOR = "aten::convolution_backward"  # the slowest in the demo trace
_COUNT = ["sql", "logs", "select count(*) as n from events", "--format", "csv"]
_SLEEPER = "import time\ndef nap():\n    print(flush=True)\n    time.sleep(600)\nnap()"
_CLUSTER = """
import distributed, sys
settings = {"n_workers": 1, "processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
with distributed.LocalCluster(**settings) as cluster:
    print(cluster.scheduler_address, flush=True)
    sys.stdin.read()
"""
_AGENT = """
import anyio, mcp, os
async def ask():
    server = mcp.StdioServerParameters(command="stepscope", args=["mcp", "logs"], env=dict(os.environ))
    async with mcp.Client(server) as client:
        print((await client.call_tool("summary", {})).content[0].text)
anyio.run(ask)
"""


def require(is_true, problem):
    if not is_true:
        raise SystemExit(problem)


class EmptyStore(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("Content-Length", "0")
        self.send_header("x-ms-error-code", "ContainerNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def log_request(self, *_):
        self.server.asked.append(self.path)


class User:
    def __init__(self, python, folder, store):
        self.folder, self.store = folder, store
        endpoint = f"http://127.0.0.1:{store.server_port}"
        azure = f"AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint={endpoint}/dummy"
        # Nothing is inherited: no real key, and no program from outside the installation.
        variables = {
            "PATH": str(python.parent),
            "HOME": str(folder),
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
            "FSSPEC_S3": json.dumps({"endpoint_url": endpoint}),
            "FSSPEC_GS": json.dumps({"endpoint_url": endpoint, "token": "anon"}),
            "FSSPEC_GCS": json.dumps({"endpoint_url": endpoint, "token": "anon"}),
            "STORAGE_EMULATOR_HOST": endpoint,
            "AZURE_STORAGE_CONNECTION_STRING": azure,
        }
        self._settings = {"cwd": folder, "env": variables, "encoding": "utf-8", "stdin": subprocess.PIPE}

    def runs(self, *command, status=0, says=""):
        print("+", *(word.partition("\n")[0] or "..." for word in command), flush=True)
        done = subprocess.run(command, capture_output=True, timeout=_PATIENCE_S, **self._settings)
        said = done.stderr if status else done.stdout
        is_clear = (
            says in said
            and not re.search("Traceback|Warning", done.stderr)
            and (not status or said.startswith("stepscope: "))
        )
        problem = f"expected status {status} and {says!r}, but got {done.returncode}:\n{done.stdout}{done.stderr}"
        require(done.returncode == status and is_clear, problem)
        return said

    @contextmanager
    def starts(self, *command):
        """Gives the process, once it has printed a line, and that line's last word."""
        with subprocess.Popen(command, stdout=subprocess.PIPE, **self._settings) as process:
            try:
                yield process, process.stdout.readline().strip().rpartition(" ")[2]
            finally:
                process.kill()


@contextmanager
def user_of(python, trace):
    with tempfile.TemporaryDirectory() as folder, ThreadingHTTPServer(("127.0.0.1", 0), EmptyStore) as store:
        os.mkdir(logs := Path(folder, "logs"))
        shutil.copy(trace, logs)
        store.asked = []
        threading.Thread(target=store.serve_forever).start()
        try:
            yield User(python, Path(folder), store)
        finally:
            store.shutdown()


def do_main_job(user):
    user.runs("stepscope", "summary", "logs", says=_OPERATOR)
    require(int(user.runs("stepscope", *_COUNT).split()[1]) > 0, "sql finds no events")
    user.runs("stepscope", "report", "logs", "-o", "report.html")
    require(_OPERATOR in (user.folder / "report.html").read_text(encoding="utf-8"), "the report has no operators")
    with user.starts("stepscope", "serve", "logs", "--port", "0") as (_, url):
        require(url.startswith("http://127.0.0.1:"), f"serve printed {url!r}")
        connection = HTTPConnection(urlsplit(url).netloc, timeout=_PATIENCE_S)
        connection.request("GET", "/")
        require(b"stepscope" in connection.getresponse().read(), "serve has no first page")


def use_without_extras(python, trace):
    with user_of(python, trace) as user, user.starts("python", "-c", _SLEEPER) as (sleeper, _):
        do_main_job(user)
        commands = {extra: ["summary", url] for extra, url in STORES.items()} | {
            "attach": ["attach", str(sleeper.pid)],
            "dask": ["summary", "logs", "--scheduler", f"tcp://127.0.0.1:{user.store.server_port}"],
            "mcp": ["mcp", "logs"],
        }
        for extra, command in commands.items():
            user.runs("stepscope", *command, status=2, says=f"pip install 'stepscope[{extra}]'")


def use_with_extras(python, trace):
    with user_of(python, trace) as user:
        do_main_job(user)
        for extra, url in STORES.items():
            user.runs("stepscope", "summary", url, status=2, says="no such file")
            require(any(f"logs-{extra}" in path for path in user.store.asked), f"{url} did not reach the store")
        with user.starts("python", "-c", _CLUSTER) as (_, address):
            user.runs("stepscope", "summary", "logs", "--no-cache", "--scheduler", address, says=_OPERATOR)
        user.runs("python", "-c", _AGENT, says=_OPERATOR)
        with user.starts("python", "-c", _SLEEPER) as (sleeper, _):
            user.runs("stepscope", "attach", str(sleeper.pid), "--seconds", "1", says="nap")
