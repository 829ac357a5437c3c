"""Shards on HTTP servers and in object storage."""

import pickle
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import fsspec
import pytest
import torch
from moto.server import ThreadedMotoServer

import supcon_mpl
from faceshards.filesystem import remote, retry
from faceshards.shardset import ShardSet
from supcon_mpl.common.errors import UserError
from supcon_mpl.data.loading.loader import read_faces
from supcon_mpl.tracking.datasets import DatasetUsage
from supcon_mpl.training.trainer import train
from support.runs import assert_same_weights, load_run_weights
from support.servers import FlakyHandler, RangeHandler, WholeFileHandler, serve
from support.streams import get_all_samples


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0.01)


def assert_same_faces(actual, expected):
    assert torch.equal(read_faces(get_all_samples(actual)[::3], 32), read_faces(get_all_samples(expected)[::3], 32))


def count_tar_requests(server):
    return sum(path.endswith(".tar") for path in server.requests)


@pytest.mark.parametrize("handler", [WholeFileHandler, RangeHandler])
def test_http_shards_give_the_local_faces_and_no_byte_is_sent_twice(toy_shards, handler):
    with serve(handler, toy_shards.location) as server:
        assert_same_faces(pickle.loads(pickle.dumps(ShardSet(server.url))), toy_shards)
    expected = toy_shards.samples[::3] if handler is RangeHandler else toy_shards.manifest.tars
    assert count_tar_requests(server) == len(expected)


def test_training_through_a_server_that_fails_one_request_in_25_gives_the_same_weights(
    toy_config, toy_shards, toy_run, tmp_path
):
    with serve(FlakyHandler, toy_shards.location) as server:
        train(toy_config(f"data.labeled={server.url}"), tmp_path / "run")
    assert set(server.faults) == set(FlakyHandler.faults)
    assert_same_weights(load_run_weights(tmp_path / "run"), load_run_weights(toy_run))


class SilentHandler(RangeHandler):
    def do_GET(self):
        return self.server.closing.wait() if self.path.endswith(".tar") else super().do_GET()


class StallingHandler(WholeFileHandler):
    def copyfile(self, source, output):
        output.write(source.read(1000 if self.path.endswith(".tar") else None))
        if self.path.endswith(".tar"):
            self.server.closing.wait()


@pytest.mark.parametrize("handler", [SilentHandler, StallingHandler])
def test_a_stalled_server_is_an_error_with_the_shard_and_the_cause(toy_shards, monkeypatch, handler):
    monkeypatch.setattr(remote, "SOCKET_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(retry, "RETRY_TIMEOUT_SECONDS", 1)
    with serve(handler, toy_shards.location) as server, pytest.raises(UserError, match=r"\.tar cannot be.*Timeout"):
        read_faces(get_all_samples(ShardSet(server.url)), 32)
    assert count_tar_requests(server) <= 4  # queued reads do not each repeat the retries


@pytest.mark.parametrize("status", [403, 404])
def test_a_permanent_error_is_not_retried(status):
    class RefusingHandler(WholeFileHandler):
        def do_GET(self):
            self.server.faults.append(status)
            self.send_error(status)

    with serve(RefusingHandler) as server, pytest.raises(UserError, match=str(status)):
        ShardSet(server.url)
    assert server.faults == [status]


def test_a_password_in_the_url_is_refused_and_not_echoed():
    with pytest.raises(UserError, match="netrc") as raised:
        ShardSet("http://user:hunter2@127.0.0.1:1/shards")
    assert "hunter2" not in str(raised.value)


def test_a_url_as_output_is_refused(toy_videos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="is a URL"):
        supcon_mpl.shard(toy_videos, "s3://bucket/faces")
    assert not list(tmp_path.iterdir())


def test_s3_shards_give_the_local_faces(toy_shards, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    try:
        filesystem = fsspec.filesystem("s3", skip_instance_cache=True)
        filesystem.mkdir("bucket")
        for path in filter(Path.is_file, Path(toy_shards.location).iterdir()):
            filesystem.pipe_file(f"bucket/toy/{path.name}", path.read_bytes())
        shards = ShardSet("s3://bucket/toy/")
        assert_same_faces(shards, toy_shards)
        assert DatasetUsage.from_shards(shards, "labeled").to_mlflow_input().dataset.source_type == "s3"
        with pytest.raises(UserError, match=re.escape("s3://bucket/absent/manifest.json cannot be read (404")):
            ShardSet("s3://bucket/absent")
    finally:
        server.stop()


def test_gs_shards_give_the_local_faces(toy_shards, monkeypatch):
    class GcsDownloadHandler(RangeHandler):
        def translate_path(self, path):
            return str(Path(self.directory, unquote(urlsplit(path).path).rpartition("/")[2]))

    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # it would query the bucket's type over gRPC
    with serve(GcsDownloadHandler, toy_shards.location) as server:
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon", "endpoint_url": server.url})
        assert_same_faces(ShardSet("gs://bucket/toy"), toy_shards)
