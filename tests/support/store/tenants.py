"""A tenants file, with a CA and certificates for those that it names.

tenants = Tenants(tmp_path, "a", "b", quota="1GiB")
with tenants.store() as store, store.client(tenants.credentials("a")) as a:
    ...  # tenants.credentials(OPERATOR), tenants.flags_for("a"), tenants.metrics(store)

A tenant's one client has the tenant's name as its common name.
"""

import json
import ssl
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
from aetcd import rpc as pb

from meganode.sandbox.pki.certificates import Authority
from meganode.sandbox.supervisor import addresses
from tests.support.kube.cluster import eventually
from tests.support.store import servers
from tests.support.store.group import StoreGroup
from tests.support.store.independent_client import TIMEOUT_S, Client, Refusal, outcome

OPERATOR = "operator"
DENIED = Refusal(grpc.StatusCode.PERMISSION_DENIED, "etcdserver: permission denied")


def is_denied(reply):
    return isinstance(reply, Refusal) and reply.code == DENIED.code


def first_reply(client, path, message):
    return outcome(next, client.channel.stream_stream(path)(iter([message]), TIMEOUT_S))


class Tenants:
    def __init__(self, directory, *names, **limits):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.authority = Authority(self.directory / "keys")
        self.path = self.directory / "tenants.yaml"
        self._pairs = {}
        tls_flags, self.tls = servers.mutual_tls(self.authority)
        self.flags = [*tls_flags, "--tenants", self.path]
        self.write(*names, **limits)

    def write(self, *tenants, **limits):
        """Each tenant is a name, or its whole entry. `limits` are the defaults."""
        entries = [{"name": each, "clients": [each]} if isinstance(each, str) else each for each in tenants]
        defaults = {"quota": "1GiB", **limits}
        self.write_text(json.dumps({"operators": [OPERATOR], "defaults": defaults, "tenants": entries}))

    def write_text(self, text):
        new = self.path.with_suffix(".new")
        new.write_text(text)
        new.replace(self.path)

    def reload(self, server, *tenants, **limits):
        """Writes the file, and waits until the server has taken it up."""
        before = server.log().count(" reloaded ")
        self.write(*tenants, **limits)
        eventually(lambda: server.log().count(" reloaded ") > before, interval_s=0.05)

    def store(self, *flags, **options):
        return _with_metrics(servers.store(self.directory, *self.flags, *flags, tls=self.tls, **options))

    def group(self, engine, *flags, **options):
        credentials = self.credentials(OPERATOR)
        group = StoreGroup(
            self.directory, engine, *self.flags, *flags, credentials=credentials, tls=self.tls, **options
        )
        for member in group.members:
            _with_metrics(member)
        return group

    @contextmanager
    def clients(self, server):
        """Yields a function that makes a new connection as a common name."""
        with ExitStack() as stack:
            yield lambda name, address=server.address: stack.enter_context(
                Client(address, self.credentials(name))
            )

    @staticmethod
    def open_watch(client, key):
        """The replies that follow its creation."""
        replies = client.watches.Watch(iter([pb.WatchRequest(create_request={"key": key})]), TIMEOUT_S)
        assert next(replies).created
        return replies

    def pair(self, common_name):
        if common_name not in self._pairs:
            self._pairs[common_name] = self.authority.issue(common_name)
        return self._pairs[common_name]

    def credentials(self, common_name):
        pair = self.pair(common_name)
        files = self.authority.certificate, pair.key, pair.certificate
        return grpc.ssl_channel_credentials(*(file.read_bytes() for file in files))

    def context(self, common_name):
        """For an HTTP client."""
        context = ssl.create_default_context(cafile=self.authority.certificate)
        context.load_cert_chain(self.pair(common_name).certificate, self.pair(common_name).key)
        return context

    def flags_for(self, common_name):
        """etcdctl's."""
        pair = self.pair(common_name)
        return ["--cacert", self.authority.certificate, "--cert", pair.certificate, "--key", pair.key]

    @staticmethod
    def metrics(server):
        return addresses.http_get(server.metrics_url, "/metrics").decode()


def _with_metrics(server):
    server.metrics_url = f"http://{server.reserve_address()}"
    server.command += ["--listen-metrics-urls", server.metrics_url]
    return server
