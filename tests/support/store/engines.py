"""Real servers for a replicated store to stand on, as child processes on loopback.

with EtcdCluster(tmp_path, members=3) as etcd:
    ...  # etcd.journal_url(), etcd.members[0].kill(), etcd.stop(), etcd.start()
with Postgres(tmp_path, password="secret") as postgres:
    ...  # postgres.new_database(), postgres.set(synchronous_commit="local"), postgres.frozen()
with Postgres(tmp_path / "standby", primary=postgres) as standby:
    ...  # it streams as `standby`
with S3(tmp_path) as s3:
    ...  # s3.new_bucket(), with s3.environment in the client's environment

Each keeps its port and its data across kill(), stop() and start(). Given an `authority`
(sandbox.certificates.Authority), an engine accepts only TLS, with a client certificate from it.
"""

import asyncio
import fcntl
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import psutil

from meganode.sandbox.components import binaries
from tests.support.kube.cluster import eventually
from tests.support.store.servers import Server, etcd_program, mutual_tls

_POSTGRES = "postgresql 18.*"
_MINIO = "minio-server 2025.01.20.*"
_serial = itertools.count()


def tls_flags(authority):
    """What a store needs to reach an engine that was given this authority."""
    pair = authority.issue("journal-client")
    files = {"ca": authority.certificate, "cert": pair.certificate, "key": pair.key}
    return [f"--journal-{name}-file={path}" for name, path in files.items()]


class EtcdCluster:
    """With a `password`, authentication is on, and `user` may do everything."""

    user = "meganode"

    def __init__(self, directory, *flags, members=1, authority=None, password=None):
        self._password = password
        self._stack = ExitStack()
        self._control_flags = []
        context = None
        if authority:
            secure, context = mutual_tls(authority)
            flags = [*flags, *secure]
            pair = authority.issue("etcdctl")
            self._control_flags += ["--cacert", authority.certificate]
            self._control_flags += ["--cert", pair.certificate, "--key", pair.key]
        command = [etcd_program("etcd"), "--bcrypt-cost=4", *flags]
        self.members = [
            Server(command, Path(directory, f"etcd-{n}"), "/health", context) for n in range(members)
        ]
        peers = {f"etcd-{n}": f"http://{member.reserve_address()}" for n, member in enumerate(self.members)}
        for member, (name, peer_url) in zip(self.members, peers.items(), strict=True):
            member.command += ["--name", name, "--advertise-client-urls", member.url]
            member.command += ["--listen-peer-urls", peer_url, "--initial-advertise-peer-urls", peer_url]
            member.command += ["--initial-cluster", ",".join(map("=".join, peers.items()))]
        self.addresses = [member.address for member in self.members]

    def __enter__(self):
        with ExitStack() as stack:
            for member in self.members:
                stack.push(member)
            self.start()
            if self._password:
                self._enable_authentication()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure):
        self._stack.__exit__(*failure)

    def journal_url(self, name=None):
        """A journal that nobody has used, unless it is named."""
        login = f"{self.user}:{quote(self._password, safe='')}@" if self._password else ""
        return f"etcd://{login}{','.join(self.addresses)}/{name or f'journal-{next(_serial)}'}"

    def start(self):
        """Starts the members that are down. None is healthy until most are up, so all go first."""
        for member in self.members:
            if not (member.child and member.child.running):
                member.launch()
        eventually(lambda: all(member.get("/health") for member in self.members))

    def stop(self):
        for member in self.members:
            member.stop()

    def kill(self):
        for member in self.members:
            member.kill()

    def etcdctl(self, *arguments):
        endpoints = ",".join(member.url for member in self.members)
        command = [etcd_program("etcdctl"), "--endpoints", endpoints, "--command-timeout=30s"]
        return subprocess.check_output([*command, *self._control_flags, *arguments], text=True)

    def _enable_authentication(self):
        self.etcdctl("role", "add", "root")
        for user in ("root", self.user):
            self.etcdctl("user", "add", user, "--new-user-password", self._password)
            self.etcdctl("user", "grant-role", user, "root")
        self.etcdctl("auth", "enable")
        self._control_flags += ["--user", "root", "--password", self._password]


class Postgres(Server):
    user = "meganode"

    def __init__(self, directory, *, authority=None, password=None, primary=None):
        super().__init__([], Path(directory, "postgres"), None, None)
        self._primary = primary
        self._authority = authority
        self._password = password
        self._programs = _installed(_POSTGRES)
        self.addresses = [self.address]
        self._port = self.address.rpartition(":")[2]
        # Outside `directory`, which the unprivileged user that runs the server may not be able to enter.
        self._home = Path(self._ports.enter_context(tempfile.TemporaryDirectory(prefix="meganode-postgres-")))
        self.data_dir = self._home / "data"
        self._owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None

    def __enter__(self):
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self._port,
            "unix_socket_directories": self._home,
            "shared_buffers": "32MB",
        }
        self._hand_over(self._home)
        initialize = ["-D", self.data_dir, "-U", self.user, "--auth=trust", "--no-sync", "--no-locale"]
        if self._password:
            initialize += ["--pwfile", self._private_file("password", self._password)]
        command = self._as_owner("initdb", *initialize)
        if self._primary:
            settings["cluster_name"] = "standby"
            source = ["-h", self._primary._home, "-p", self._primary._port, "-U", self.user]
            options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
            command = self._as_owner("pg_basebackup", "-D", self.data_dir, *source, *options)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

        rule = f"all all 127.0.0.1/32 {'scram-sha-256' if self._password else 'trust'}"
        rule = f"hostssl {rule} clientcert=verify-ca" if self._authority else f"host {rule}"
        rules = f"local all all trust\nlocal replication all trust\n{rule}\n"
        settings["hba_file"] = self._private_file("hba.conf", rules)
        if self._authority:
            pair = self._authority.issue("postgres")
            files = {"ca": self._authority.certificate, "cert": pair.certificate, "key": pair.key}
            settings["ssl"] = "on"
            for name, path in files.items():
                settings[f"ssl_{name}_file"] = self._private_file(name, path.read_text())
        flags = [f"--{name}={value}" for name, value in settings.items()]
        self.command = self._as_owner("postgres", "-D", self.data_dir, *flags)
        return super().__enter__()

    def new_database(self):
        """The URL of an empty database."""
        name = f"journal_{next(_serial)}"
        self.sql(f"CREATE DATABASE {name}")
        secret = f":{quote(self._password, safe='')}" if self._password else ""
        return f"postgresql://{self.user}{secret}@{self.address}/{name}"

    journal_url = new_database

    def sql(self, statement, database="postgres"):
        command = self._client("psql", "-XAt", "-d", database, "-c", statement)
        return subprocess.check_output(command, text=True).strip()

    def set(self, **settings):
        for name, value in settings.items():
            self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
            self.sql("SELECT pg_reload_conf()")
            eventually(lambda name=name, value=value: self.sql(f"SHOW {name}") == value)
        # Commits wait for a standby only once the checkpointer has read the settings too.
        self.sql("CHECKPOINT")

    def frozen(self):
        return _frozen(self.child.pid)

    def start(self):
        self.launch()
        eventually(
            lambda: self._processes.check() or not subprocess.call(self._client("pg_isready", "--quiet"))
        )

    def stop(self):
        os.kill(self.child.pid, signal.SIGINT)  # SIGTERM would wait for clients to leave
        return super().stop()

    def _client(self, program, *arguments):
        return [self._programs / program, "-h", self._home, "-p", self._port, "-U", self.user, *arguments]

    def _as_owner(self, program, *arguments):
        """PostgreSQL refuses to run as root."""
        command = [self._programs / program, *arguments]
        if self._owner:
            ids = [f"--reuid={self._owner.pw_uid}", f"--regid={self._owner.pw_gid}", "--clear-groups"]
            command = ["setpriv", *ids, "--pdeathsig=keep", *command]
        return ["env", "--chdir", self._home, *command]

    def _private_file(self, name, text):
        path = self._home / name
        path.touch(0o600)
        path.write_text(text)
        self._hand_over(path)
        return path

    def _hand_over(self, path):
        if self._owner:
            os.chown(path, self._owner.pw_uid, self._owner.pw_gid)


class S3(Server):
    """MinIO. `environment` holds its endpoint and static keys, so that a client looks nowhere else."""

    def __init__(self, directory):
        super().__init__([], Path(directory, "s3"), "/minio/health/cluster", None)
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "meganode-tests",
            "AWS_SECRET_ACCESS_KEY": "a-secret-of-the-tests",
        }
        self.command = [
            "env",
            f"MINIO_ROOT_USER={self.environment['AWS_ACCESS_KEY_ID']}",
            f"MINIO_ROOT_PASSWORD={self.environment['AWS_SECRET_ACCESS_KEY']}",
            "MINIO_UPDATE=off",
            "MINIO_BROWSER=off",
            "MINIO_CI_CD=on",  # spares a pool of buffers that takes gigabytes
            _installed(_MINIO) / "minio",
            *("server", "--quiet", "--address", self.address),
            *("--certs-dir", self.data_dir.with_name("certificates"), self.data_dir),
        ]

    def new_bucket(self):
        """The s3:// URL of an empty bucket."""
        name = f"bucket-{next(_serial)}"
        (self.data_dir / name).mkdir()
        return f"s3://{name}"

    def frozen(self):
        return _frozen(self.child.pid)

    def unfinished_uploads(self):
        """MinIO's own record of the multipart uploads that were neither completed nor aborted."""
        return list((self.data_dir / ".minio.sys" / "multipart").glob("*/*/xl.meta"))


@contextmanager
def _frozen(pid):
    """The kernel still accepts its connections, but nothing answers on them."""
    server = psutil.Process(pid)
    server.suspend()
    family = [server, *server.children()]
    try:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def _installed(package):
    """The programs of a conda-forge package, which is installed with its dependencies on first use."""
    # Root's cache is closed to the user that PostgreSQL runs as.
    home = Path(tempfile.gettempdir(), "meganode-tests") if os.geteuid() == 0 else binaries.cache_directory()
    home.mkdir(0o755, parents=True, exist_ok=True)
    assert home.lstat().st_uid == os.geteuid(), f"{home} belongs to another user"
    prefix = home / package.removesuffix(".*").replace(" ", "-")
    with Path(f"{prefix}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            asyncio.run(_install(package, prefix))
            (prefix / "complete").touch()
    return prefix / "bin"


async def _install(package, prefix):
    import rattler

    records = await rattler.solve(
        ["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)
