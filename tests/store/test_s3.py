"""A store on S3, through s3fs and against moto on loopback."""

import os
import subprocess
import sys
import uuid

import pytest

from jblend import JblendError, Prompt
from jblend.store import upkeep
from jblend.store.folder import Folder
from tests.store.test_folder import ROOT, held, sample
from tests.store.world import FEW, assert_same

pytestmark = pytest.mark.xdist_group("s3")

WRITE_AT_EXIT = """
import sys, threading, time
from jblend.store.folder import Folder
from jblend.store.workers import ThreadPool
folder = Folder.open(sys.argv[1])
exiting = threading.Event()
threading._register_atexit(exiting.set)
def write():
    exiting.wait()
    time.sleep(0.3)
    folder.put(bytes(32), b"data")
(pool := ThreadPool(1, 60)).submit(write)
"""


@pytest.fixture(scope="module")
def s3():
    """A client that stands for another process."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        # By name, so that each new connection needs the resolver's thread, as one to a real endpoint does.
        patch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "test")
        for name in ("no_proxy", "NO_PROXY"):
            patch.setenv(name, "localhost")
        client = boto3.client("s3")
        yield client
        client.close()
    server.stop()


@pytest.fixture
def bucket(s3):
    s3.create_bucket(Bucket=(name := uuid.uuid4().hex))
    return name


def test_a_mistyped_bucket_is_refused_and_not_created(s3):
    with pytest.raises(JblendError, match="there is no bucket 'mistyped'"):
        Folder.open("s3://mistyped/store")
    assert "mistyped" not in [each["Name"] for each in s3.list_buckets()["Buckets"]]


def test_what_another_process_writes_and_deletes_is_seen_at_once(s3, bucket):
    folder, (key, data) = Folder.open(f"s3://{bucket}/kv"), sample(1)
    folder.put(*sample(0))
    assert held(folder) == [0] and not folder.holds(key, None)
    name = f"kv/chunks/{key.hex()[:2]}/{key.hex()}.safetensors"
    s3.put_object(Bucket=bucket, Key=name, Body=data)
    assert folder.holds(key, None) and held(folder) == [0, 1]
    s3.delete_object(Bucket=bucket, Key=name)
    assert not folder.holds(key, None) and held(folder) == [0]


def test_a_write_that_is_pending_at_exit_arrives(s3, bucket):
    no_kept_names = "import aiohttp, functools; aiohttp.TCPConnector.__init__ = functools.partialmethod("
    no_kept_names += "aiohttp.TCPConnector.__init__, use_dns_cache=False)\n"
    command = [sys.executable, "-c", no_kept_names + WRITE_AT_EXIT, f"s3://{bucket}/kv"]
    subprocess.run(command, cwd=ROOT, env=os.environ, check=True, timeout=120)
    assert [key for key, _ in Folder.open(f"s3://{bucket}/kv").chunks()] == [bytes(32)]


def test_index_then_answer_by_id_then_remove_within_a_quota(new_engine, engine, bucket, tmp_path):
    url = f"s3://{bucket}/kv"
    (tmp_path / "ferry.txt").write_text("The ferry leaves at noon.")
    assert new_engine(store=url, store_bytes="1MB").index(tmp_path / "ferry.txt").encoded == 1
    other = new_engine(store=url)
    done = other.generate(Prompt(documents=[{"id": "ferry.txt"}], question="When?"), FEW)
    assert_same(done, engine.generate(Prompt(documents=["The ferry leaves at noon."], question="When?"), FEW))
    assert done.usage.encoded == 0 and not any(upkeep.verify(Folder.open(url)))
    finder = new_engine(store=url, detect_documents=True)
    assert len(finder.tokenize(Prompt(question="The ferry leaves at noon. When?")).chunks) == 1
    other.remove_documents(["ferry.txt"])
    assert upkeep.stats(Folder.open(url)).index_bytes == 0
    upkeep.collect_garbage(Folder.open(url), unlisted=True)
    assert upkeep.stats(Folder.open(url))[:3] == (0, 0, 0)
    with pytest.raises(JblendError, match="has no document"):
        other.generate(Prompt(documents=[{"id": "ferry.txt"}], question="When?"))
