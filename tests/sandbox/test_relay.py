"""The relay, as kube-apiserver meets it."""

import asyncio
import json
import socket
from functools import partial

import pytest
import uvloop

from meganode.fleet.serving.identities import AGGREGATOR, KUBELET_CLIENT
from meganode.fleet.serving.server import Server
from meganode.kube.types import objects_pb2 as pb
from meganode.kube.types.kinds import NODES, PODS
from meganode.rpc.tls import client_context
from meganode.sandbox import relay
from meganode.sandbox.pki.certificates import Authority
from tests.support.kube.fake_cluster import FakeCluster
from tests.support.rpc.endings import count_to_the_end, fill, fill_and_reset

LOGS, METRICS = "/containerLogs/shop/p/app", "/apis/metrics.k8s.io/v1beta1"


@pytest.mark.parametrize(
    ("target", "is_real"),
    [
        ("[fd6d:6e10::100]:10250", True),
        ("[fd6d:6e20::2]:443", True),
        ("[fd6d:6e20::2]:65536", None),
        ("a/b:443", None),
        ("[::1]:443", False),
        ("[:::]:443", False),
        ("localhost:443", False),
        ("[fd6d:6e01::1]:10250", False),
        ("192.0.2.7:10250", False),
    ],
)
def test_only_real_nodes_and_their_pods_are_real(target, is_real):
    found = relay.destination(f"CONNECT {target} HTTP/1.1\r\n\r\n".encode())
    assert (found and found.is_real) is is_real


class Rig:
    def __init__(self, directory):
        self.directory, self.authority, self.cluster = directory, Authority(directory), FakeCluster()
        self.put_node({"fleet.meganode/owner": "node"})
        status = {"containerStatuses": [{"name": "app", "state": {"running": {}}}]}
        self.cluster.put(
            PODS, pb.Pod(metadata={"namespace": "shop", "name": "p"}, spec={"nodeName": "n"}, status=status)
        )
        self._writers = []

    def put_node(self, annotations):
        self.cluster.put(NODES, pb.Node(metadata={"name": "n", "annotations": annotations}))

    def run(self, scenario):
        async def connect():
            return self.cluster

        async def main():
            server = Server(connect)
            context_for = partial(relay.certified_context, self.directory, [self.authority.certificate])
            with socket.create_server(("127.0.0.1", 0)) as listener:
                self.address = listener.getsockname()
                serving = asyncio.create_task(relay.Relay(server, context_for).serve(listener))
                try:
                    return await scenario()
                finally:
                    for writer in self._writers:
                        writer.close()
                    serving.cancel()
                    await asyncio.wait([serving])
                    await server.close()

        return uvloop.run(main())

    async def connect(self, target):
        reader, writer = await asyncio.open_connection(*self.address)
        self._writers.append(writer)
        writer.write(f"CONNECT {target} HTTP/1.1\r\n\r\n".encode())
        assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 200 OK\r\n\r\n"
        return reader, writer

    async def request(self, path, user, host="192.0.2.7"):
        """The status, and a reader of the body. With no user it speaks no TLS."""
        reader, writer = await self.connect(f"{host}:10250")
        if user is not None:
            pair = self.authority.issue(user) if user else None
            files = (pair.certificate, pair.key) if pair else (None, None)
            tls = client_context(*files, self.authority.certificate, protocols=["http/1.1"])
            await writer.start_tls(tls, server_hostname=host.strip("[]"))
        writer.write(f"GET {path} HTTP/1.1\r\nHost: n\r\nConnection: close\r\n\r\n".encode())
        return int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader

    def get(self, *arguments):
        async def scenario():
            status, reader = await self.request(*arguments)
            return status, (await reader.read()).decode()

        return self.run(scenario)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.mark.parametrize(
    "host", ["192.0.2.7", "[fd6d:6e01::1]", "127.0.0.1", "[fd6d:6e10::100]", "n.invalid"]
)
def test_with_no_real_nodes_it_answers_for_any_address_with_a_certificate_for_that(rig, host):
    assert rig.get("/healthz", KUBELET_CLIENT, host) == (200, "ok")


@pytest.mark.parametrize(
    ("path", "user", "code"),
    [
        *((path, user, 503) for path in (LOGS, METRICS) for user in (None, "", "admin")),
        (LOGS, AGGREGATOR, 404),
        (METRICS, KUBELET_CLIENT, 404),
        ("/exec/shop/p/app", KUBELET_CLIENT, 400),
        (f"{METRICS}/pods?watch=true", AGGREGATOR, 405),
        ("/apis/custom.metrics.k8s.io/v1beta1", AGGREGATOR, 404),
    ],
)
def test_all_else_is_refused_with_a_status(rig, path, user, code):
    status, body = rig.get(path, user)
    assert status == json.loads(body)["code"] == code


def test_a_log_that_is_followed_ends_when_the_pod_is_removed(rig):
    async def scenario():
        status, reader = await rig.request(f"{LOGS}?follow=true", KUBELET_CLIENT)
        await reader.readuntil(b"Started container app")
        rig.cluster.remove(PODS, "shop/p")
        return status, await reader.read()

    status, rest = rig.run(scenario)
    assert status == 200 and rest.endswith(b"0\r\n\r\n")


@pytest.mark.parametrize(
    ("annotations", "why"),
    [
        ({}, "neither simulated"),
        ({"kwok.x-k8s.io/node": "fake", "fleet.meganode/failed": "true"}, "has failed"),
    ],
)
def test_only_a_live_simulated_node_has_logs(rig, annotations, why):
    rig.put_node(annotations)
    status, body = rig.get(LOGS, KUBELET_CLIENT)
    assert status == 400 and why in body


def test_localhost_is_reached(rig):
    async def shout(reader, writer):
        writer.write((await reader.readline()).upper())
        writer.close()

    async def scenario():
        async with await asyncio.start_server(shout, "127.0.0.1", 0) as server:
            reader, writer = await rig.connect(f"localhost:{server.sockets[0].getsockname()[1]}")
            writer.write(b"hello\n")
            return await reader.read()

    assert rig.run(scenario) == b"HELLO\n"


def relayed(rig, scenario):
    """Calls it with the blocking sockets of kube-apiserver and of a real server."""

    def connect():
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(rig.address, 60) as client,
        ):
            client.sendall(b"CONNECT localhost:%d HTTP/1.1\r\n\r\n" % listener.getsockname()[1])
            assert client.recv(4096) == b"HTTP/1.1 200 OK\r\n\r\n"
            with listener.accept()[0] as server:
                scenario(client, server)

    rig.run(partial(asyncio.to_thread, connect))


@pytest.mark.parametrize("chatter", [b"", b"ping"], ids=["quiet", "pinging"])
def test_all_that_left_a_real_server_before_a_reset_arrives(rig, chatter):
    def scenario(client, server):
        left = fill_and_reset(server)
        assert count_to_the_end(client, chatter) >= left

    relayed(rig, scenario)


def test_all_that_kube_apiserver_wrote_before_closing_arrives(rig):
    def scenario(client, server):
        sent = fill(client)
        client.close()
        assert count_to_the_end(server) == sent

    relayed(rig, scenario)
