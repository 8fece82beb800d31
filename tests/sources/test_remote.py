"""Object stores, against an S3 server that these tests start on loopback."""

import gzip
import sys

import boto3
import fsspec
import pytest
from generate_paddle import as_protobuf, steps
from moto.server import ThreadedMotoServer
from support import cli, kineto, rows, training

import stepscope
from stepscope.sources import remote


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def store(endpoint, monkeypatch):
    settings = {"AWS_ENDPOINT_URL": endpoint, "BOS_HOST": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "BOS_AK", "BOS_SK"), "dummy")
    for name, value in (settings | {"AWS_DEFAULT_REGION": "us-east-1", "NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    client = boto3.client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="logs")
    objects = {
        "job/a/w.1.pt.trace.json.gz": gzip.compress(kineto(training(), distributedInfo={"rank": 3})),
        "job/b/p_time_1.paddle_trace.pb": as_protobuf(steps(2, 2)),
        "job/b/": b"",
        "job/notes.json": b"{}",
    }
    for key, body in objects.items():
        client.put_object(Bucket="logs", Key=key, Body=body)
    return client


@pytest.mark.parametrize("scheme", ["s3", "bos"])
def test_a_remote_directory_file_and_glob(store, scheme):
    query = "select run, rank, path from traces"
    first = ("a", 3, f"{scheme}://logs/job/a/w.1.pt.trace.json.gz")
    for path in ("job", "job/"):
        assert rows(stepscope.load(f"{scheme}://logs/{path}"), query) == [
            first,
            ("b", None, f"{scheme}://logs/job/b/p_time_1.paddle_trace.pb"),
        ]
    for path in (first[2], f"{scheme}://logs/job/*/*.gz"):
        assert rows(stepscope.load(path), query) == [first]


def test_an_object_is_fetched_again_only_when_it_changes(store, monkeypatch):
    def steps_found():
        return stepscope.load("s3://logs/job/a").summary().rows("step_time")[0]["steps"]

    assert steps_found() == 3
    with monkeypatch.context() as patch:
        patch.setattr(remote.RemoteSource, "open", None)
        assert steps_found() == 3
    store.put_object(Bucket="logs", Key="job/a/w.1.pt.trace.json.gz", Body=kineto(training(5)))
    assert steps_found() == 5


@pytest.mark.parametrize(
    ("url", "message"), [("s3://logs/none", "no such"), ("s3://no-bucket/x", "no such"), ("nonsense://x", "not known")]
)
def test_what_is_not_there(store, url, message):
    outcome = cli("summary", url)
    assert outcome.status == 2
    assert outcome.err.startswith(f"stepscope: {url}: ")
    assert message in outcome.err


@pytest.mark.parametrize(("scheme", "package", "extra"), [("gs", "gcsfs", "gcs"), ("abfs", "adlfs", "azure")])
def test_a_missing_extra_names_its_install_command(monkeypatch, scheme, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install 'stepscope[{extra}]'" in cli("ls", f"{scheme}://bucket/logs").err


def test_baidu_settings(monkeypatch):
    monkeypatch.delenv("BOS_HOST", raising=False)
    assert "set BOS_HOST" in cli("ls", "bos://bucket/logs").err
    for name, value in {"BOS_HOST": "bj.bcebos.com", "BOS_AK": "a", "BOS_SK": "s", "BOS_STS": "t"}.items():
        monkeypatch.setenv(name, value)
    options = remote._bos_options("bos://bucket")
    assert (options["endpoint_url"], options["token"]) == ("https://s3.bj.bcebos.com", "t")
