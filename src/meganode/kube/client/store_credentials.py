"""The certificate that a direct client shows a store, named in the environment as for etcdctl."""

import os
import ssl
from typing import NamedTuple, Self

from meganode.rpc.tls import client_context

_VARIABLES = ("ETCDCTL_CERT", "ETCDCTL_KEY", "ETCDCTL_CACERT")


class StoreCredentials(NamedTuple):
    """Paths of PEM files. One that is empty is not given."""

    certificate: str = ""
    key: str = ""
    authority: str = ""

    @classmethod
    def from_environment(cls) -> Self:
        return cls(*(os.environ.get(name, "") for name in _VARIABLES))

    @property
    def environment(self) -> dict[str, str]:
        """What gives them to another program."""
        return dict(zip(_VARIABLES, self, strict=True)) if any(self) else {}

    @property
    def etcd_flags(self) -> list[str]:
        """As kube-apiserver and the gateway take them."""
        flags = zip(("--etcd-certfile", "--etcd-keyfile", "--etcd-cafile"), self, strict=True)
        return [f"{flag}={path}" for flag, path in flags if path]

    def tls(self) -> ssl.SSLContext | None:
        if not any(self):
            return None
        return client_context(
            self.certificate or None, self.key or None, self.authority or None, reloads=True
        )
