"""Snapshots in MinIO at real sizes, and with a server that is frozen or dead."""

import os
import re
from random import Random

import obstore
import pytest
from obstore.store import S3Store

from meganode.store.replication.bucket import Bucket
from meganode.store.replication.storage import TimeLimitedFiles
from tests.store.failover.test_disasters import contents
from tests.store.test_formats import FORMATS, VERSIONS, check_shared_journal
from tests.support.kube.cluster import eventually
from tests.support.loops import on_uvloop
from tests.support.store import servers
from tests.support.store.engines import S3
from tests.support.store.group import StoreGroup
from tests.support.store.tenants import Tenants

pytestmark = pytest.mark.slow

MIB = 1 << 20


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def url(s3, monkeypatch):
    """Of an empty place, with this process's client pointed at our MinIO alone."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    return f"{s3.new_bucket()}/prefix"


def objects(url):
    return {each["path"]: each["size"] for each in obstore.list(S3Store.from_url(url)).collect()}


def write(bucket, name, content):
    output = bucket.open(name)
    for start in range(0, len(content), 700_001):
        output.write(content[start : start + 700_001])
    output.close()


def read(bucket, name):
    with bucket.read(name) as file:
        return b"".join(iter(lambda: file.read(500_003), b""))


def fill(server, megabytes):
    random = Random(megabytes)
    with server.client() as client:
        for number in range(megabytes):
            client.put(b"/registry/pods/default/%d" % number, random.randbytes(10**6))


def test_files_of_any_size_read_back_and_are_removed_whole(url):
    bucket = Bucket(url)
    for size in (17 * MIB, 16 * MIB, 8 * MIB + 1, 8 * MIB, 8 * MIB - 1, 1, 0):  # each over a longer one
        content = Random(size).randbytes(size)
        write(bucket, "file", content)
        assert read(bucket, "file") == content
        assert bucket.names() == ["file"]
    bucket.remove("file")
    assert objects(url) == {}


@pytest.mark.parametrize("size", [8 * MIB, 20 * MIB])
def test_a_file_that_is_one_multipart_object_reads_back(url, size):
    content = Random(size).randbytes(size)
    obstore.put(S3Store.from_url(url), "file", content, use_multipart=True)
    assert read(Bucket(url), "file") == content


def test_the_documented_layout_is_what_is_read_and_what_is_written(url):
    """Stored snapshots depend on these names and sizes, so they are spelled out."""
    content = Random(0).randbytes(16 * MIB + 5)
    layout = {"": content[: 8 * MIB], ".parts/1": content[8 * MIB : 16 * MIB], ".parts/2": content[-5:]}
    store = S3Store.from_url(url)
    for suffix, part in layout.items():
        obstore.put(store, f"old{suffix}", part)
    assert read(Bucket(url), "old") == content
    write(Bucket(url), "new", content)
    assert objects(url) == {
        name + suffix: len(part) for name in ("old", "new") for suffix, part in layout.items()
    }


@pytest.mark.parametrize("version", VERSIONS)
@on_uvloop
async def test_a_released_snapshot_opens_whole(url, version):
    for path in (FORMATS / version / "snapshots").iterdir():
        obstore.put(S3Store.from_url(url), path.name, path.read_bytes())
    await check_shared_journal(version, TimeLimitedFiles(Bucket(url), 60))


def test_an_upload_whose_writer_dies_leaves_nothing_hidden(s3, url):
    output = Bucket(url).open("file")
    for _ in range(30):
        output.write(bytes(MIB))
    del output
    assert s3.unfinished_uploads() == []
    successor = Bucket(url)
    for name in successor.names():
        successor.remove(name)
    assert objects(url) == {}


def test_members_load_an_import_and_a_snapshot_of_several_parts(etcd, s3, url, tmp_path):
    with servers.store(tmp_path / "alone") as alone:
        fill(alone, 20)
        imported = contents(alone)
    where = {"snapshots": url, "environment": s3.environment}
    group = StoreGroup(tmp_path, etcd, "--snapshot-bytes=19MB", members=2, election_timeout_s=2, **where)
    with group.unstarted():
        first, second = group.members
        first.command += ["--data-dir", alone.data_dir]
        first.start()
        assert contents(first) == imported
        fill(first, 21)
        eventually(lambda: group.check() or first.metric("meganode_store_snapshots_total"))
        before = contents(first)
        first.kill()
        second.start()
        assert contents(second) == before


def test_a_new_member_loads_each_tenant_from_a_snapshot(etcd, s3, url, tmp_path):
    tenants, where = Tenants(tmp_path, "a", "b", "idle"), {"snapshots": url, "environment": s3.environment}
    group = tenants.group(etcd, "--snapshot-bytes=10MB", members=2, election_timeout_s=2, **where)
    first, second = group.members
    with group.unstarted(), tenants.clients(first) as connect:
        first.start()
        clients = {name: connect(name) for name in ("a", "b", "idle")}
        clients["b"].put(b"/registry/pods/default/0", b"of b")
        for number in range(12):
            clients["a"].put(b"/registry/pods/default/%d" % number, Random(number).randbytes(10**6))
        eventually(lambda: group.check() or sum(objects(url).values()) > 9 * 10**6)
        eventually(lambda: re.search(r"\nmeganode_store_snapshots_total [1-9]", tenants.metrics(first)))
        before = {name: client.records() for name, client in clients.items()}
        assert [len(each) for each in before.values()] == [12, 1, 0]
        first.kill()
        second.start()
        assert {name: connect(name, second.address).records() for name in before} == before


def test_a_member_that_starts_while_s3_is_frozen_is_ready_only_once_it_thaws(etcd, s3, url, tmp_path):
    where = {"snapshots": url, "environment": s3.environment}
    group = StoreGroup(tmp_path, etcd, members=2, election_timeout_s=0.6, **where)
    with group.unstarted():
        leader, standby = group.members
        leader.start()
        with s3.frozen():
            standby.launch()
            eventually(lambda: "has not answered" in standby.readiness(), timeout_s=30)
            with standby.client() as client:
                assert client.put(b"key")
            assert leader.get("/readyz")
        eventually(lambda: standby.get("/readyz"))
