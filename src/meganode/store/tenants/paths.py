"""How a call names a tenant other than by its certificate: with a prefix before the method's path.

/tenants/a/etcdserverpb.KV/Put                                    an operator's call in tenant a
/clients/CN/tenants/a/meganode.Forwarded.etcdserverpb.KV/Put      a member forwards the call of client CN

The leader learns the client's name so that it can check the call against its own file too.
"""

import re
from urllib.parse import quote, unquote

from meganode.store.tenants.file import NAME, Caller

_PREFIXED = re.compile(rf"(?:/clients/([^/]+))?/tenants/({NAME.pattern})/[^/]+/[^/]+")


def operator_prefix(tenant: str) -> str:
    """For a `Channel`'s `path_prefix`."""
    return f"/tenants/{tenant}"


def forwarding_prefix(caller: Caller) -> str:
    return f"/clients/{quote(caller.common_name, safe='')}/tenants/{caller.tenant}"


def caller_of(path: str) -> Caller | None:
    """The common name is empty unless the call is forwarded."""
    match = _PREFIXED.fullmatch(path)
    return Caller(unquote(match[1] or ""), match[2]) if match else None
