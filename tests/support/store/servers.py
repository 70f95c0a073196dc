"""Our store, or a real etcd, as a child process on loopback.

with servers.store(tmp_path, "--durability", "memory") as store:
    ...  # store.url, store.client(), store.get("/metrics"), store.kill(), store.start()
"""

import os
import ssl
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from meganode.sandbox.components import binaries
from meganode.sandbox.supervisor import addresses
from meganode.sandbox.supervisor.processes import MEGANODE, Supervisor
from tests.support.kube.cluster import eventually, is_gone
from tests.support.store.independent_client import Client

_NAME = "server"
_PATIENCE_S = 60


def store(directory, *flags, tls=None, program=MEGANODE):
    """`tls` is a client's ssl.SSLContext, for a server whose flags give it a certificate."""
    server = Server([*program, "store", *flags], Path(directory), "/readyz", tls)
    if "--journal" in flags:  # a member would take its directory for data to import
        position = server.command.index("--data-dir")
        del server.command[position : position + 2]
    return server


def etcd(directory, *flags, tls=None):
    server = Server([etcd_program("etcd"), "--unsafe-no-fsync", *flags], Path(directory), "/health", tls)
    peer_url = f"http://{server.reserve_address()}"
    server.command += ["--advertise-client-urls", server.url, "--listen-peer-urls", peer_url]
    return server


def etcd_program(name):
    """etcd or etcdctl: from the directory in MEGANODE_TEST_ETCD_DIR, or else conda-forge's 3.4."""
    directory = os.environ.get("MEGANODE_TEST_ETCD_DIR")
    return binaries.locate(name, Path(directory) if directory else None)


def mutual_tls(authority):
    """A server's flags, which are the same for the store and etcd, and the context to probe it with."""
    pair = authority.issue("server")
    flags = ["--cert-file", pair.certificate, "--key-file", pair.key]
    context = ssl.create_default_context(cafile=authority.certificate)
    context.load_cert_chain(pair.certificate, pair.key)
    return [*flags, "--trusted-ca-file", authority.certificate, "--client-cert-auth"], context


class Server:
    """Keeps its port and its data directory across restarts. `command` may be changed between them."""

    def __init__(self, command, directory, ready_path, tls):
        self._ports = ExitStack()
        self._processes = Supervisor(directory)
        self._ready_path = ready_path
        self._tls = tls
        self.child = None
        self.address = self.reserve_address()
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.data_dir = directory / "data"
        self.command = [*command, "--data-dir", self.data_dir, "--listen-client-urls", self.url]

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__(None)
            raise
        return self

    def __exit__(self, failure, *_):
        with self._ports:
            self.kill()
        if failure:
            print(self.log()[-4000:], file=sys.stderr)

    def reserve_address(self):
        return f"{addresses.LOOPBACK}:{self._ports.enter_context(addresses.reserved_port())}"

    def launch(self):
        """Starts the process without waiting for it."""
        self.child = self._processes.start(_NAME, list(map(str, self.command)), grace_s=_PATIENCE_S)

    def start(self):
        self.launch()
        self._processes.wait_until_ready(_NAME, lambda: self.get(self._ready_path) is not None, _PATIENCE_S)

    def stop(self):
        """Asks it to stop, and returns its exit status."""
        self._processes.stop(_NAME)
        return self.child.exit_status

    def kill(self):
        """Kills it and its children, since a watchdog or a PostgreSQL backend holds connections open."""
        if _NAME not in self._processes.children:
            return
        children = []
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self.child.pid).children() if self.child.running else []
        self._processes.stop(_NAME, kill=True)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        eventually(lambda: all(is_gone(child.pid) for child in children), interval_s=0.005)

    def crash_and_restart(self):
        self.kill()
        self.start()

    def client(self, credentials=None, options=()):
        return Client(self.address, credentials, options)

    def get(self, path):
        """The body of a 200 reply, or None."""
        return addresses.http_get(self.url, path, tls=self._tls)

    def log(self):
        return self.child.log.read_text(errors="replace")
