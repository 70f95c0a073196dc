"""TLS contexts for our clients and servers, with errors that name the file at fault."""

import logging
import ssl
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, cast

from meganode.errors import MeganodeError

File = str | Path

# HTTP/2 forbids the other TLS 1.2 suites (RFC 9113, section 9.2.2).
_TLS12_CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20"
# Python asks for level 2. Level 1 has Go's limits: RSA keys from 1,024 bits, and no SHA-1 or MD5 signatures.
_SECURITY_LEVEL = "@SECLEVEL=1"

_log = logging.getLogger("meganode.rpc")


class _Reloading(ssl.SSLContext):
    """Makes each new connection with its files as they then are, so that rotating them needs no restart.

    Changed files go into a new context, since OpenSSL cannot take a CA or a key out of one.
    """

    _load: Callable[[ssl.SSLContext], None]
    _files: Sequence[File]
    _versions: list[tuple[int, int, int] | None]
    _newest: ssl.SSLContext | None = None

    @classmethod
    def of(cls, protocol: int, load: Callable[[ssl.SSLContext], None], *files: File | None) -> Self:
        context = cls(protocol)
        context._load, context._files = load, [file for file in files if file is not None]
        context._versions = list(map(_version, context._files))
        load(context)
        return context

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        if (versions := list(map(_version, self._files))) != self._versions:
            self._versions, fresh = versions, ssl.SSLContext(self.protocol)
            try:
                self._load(fresh)
            except (MeganodeError, OSError) as error:
                _log.warning("the certificates that were loaded before stay in use: %s", error)
            else:
                fresh.check_hostname = self.check_hostname
                self._newest = fresh
        return ssl.SSLContext.wrap_bio(self._newest or self, *arguments, **options)


def server_context(
    cert_file: File,
    key_file: File,
    trusted_ca_file: File | None = None,
    require_client_cert: bool = False,
    *,
    restrict: Callable[[ssl.SSLContext], None] | None = None,
) -> ssl.SSLContext:
    """As in etcd, naming a trusted CA is enough to make client certificates compulsory.

    A reload makes a new context, so any further setting must be made by `restrict`.
    """
    if trusted_ca_file is not None:
        return _server_context(cert_file, key_file, [trusted_ca_file], ssl.CERT_REQUIRED, restrict)
    if require_client_cert:
        raise MeganodeError("client certificates cannot be checked without a trusted CA file")
    return _server_context(cert_file, key_file, [], ssl.CERT_NONE, restrict)


def open_server_context(
    cert_file: File, key_file: File, trusted_ca_files: Sequence[File], *, reloads: bool = True
) -> ssl.SSLContext:
    """A client need show no certificate. One that it does show must be valid; see `verified_chain`."""
    return _server_context(cert_file, key_file, trusted_ca_files, ssl.CERT_OPTIONAL, reloads=reloads)


def _server_context(
    cert_file: File,
    key_file: File,
    ca_files: Sequence[File],
    verify_mode: ssl.VerifyMode,
    restrict: Callable[[ssl.SSLContext], None] | None = None,
    *,
    reloads: bool = True,
) -> ssl.SSLContext:
    def load(context: ssl.SSLContext) -> None:
        _configure(context, ["h2", "http/1.1"])
        # Connections last, tickets are much of a handshake's cost, and a resumed session has no chain.
        context.options |= ssl.OP_NO_TICKET
        context.num_tickets = 0
        _load_identity(context, cert_file, key_file)
        for ca_file in ca_files:
            _load_authority(context, ca_file)
        context.verify_mode = verify_mode
        if restrict:
            restrict(context)

    followed = (cert_file, key_file, *ca_files) if reloads else ()
    return _Reloading.of(ssl.PROTOCOL_TLS_SERVER, load, *followed)


def peer_names(connection: ssl.SSLObject) -> list[str]:
    """The common names in the peer's verified certificate."""
    subject: Any = (connection.getpeercert() or {}).get("subject", ())
    return [value for part in subject for attribute, value in part if attribute == "commonName"]


def common_names(cert_file: File) -> list[str]:
    """Those of the first certificate in a file."""
    from cryptography import x509  # It is slow to import, and seldom needed.

    _check_readable(cert_file, "certificate")
    try:
        subject = x509.load_pem_x509_certificate(Path(cert_file).read_bytes()).subject
    except ValueError:
        raise MeganodeError(f"{cert_file} holds no PEM certificate, or a damaged one") from None
    return [str(name.value) for name in subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]


def verified_chain(connection: ssl.SSLObject) -> list[bytes]:
    """In DER, the peer's certificate and then those that vouch for it. Empty if it showed none."""
    if sys.version_info >= (3, 13):
        return connection.get_verified_chain()
    # The same call, before it was made public.
    chain = cast(Any, connection)._sslobj.get_verified_chain() or []
    return [ssl.PEM_cert_to_DER_cert(certificate.public_bytes()) for certificate in chain]


def client_context(
    cert_file: File | None = None,
    key_file: File | None = None,
    trusted_ca_file: File | None = None,
    *,
    verify: bool = True,
    protocols: Sequence[str] = ("h2",),
    reloads: bool = False,
) -> ssl.SSLContext:
    """Trusts the system's authorities unless a CA file is named.

    With `reloads`, new connections follow changes to the files, as a server's always do.
    """
    if (cert_file is None) != (key_file is None):
        raise MeganodeError("a client certificate and its key must be given together")

    def load(context: ssl.SSLContext) -> None:
        _configure(context, protocols)
        if cert_file is not None and key_file is not None:
            _load_identity(context, cert_file, key_file)
        if not verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif trusted_ca_file is not None:
            _load_authority(context, trusted_ca_file)
        else:
            context.load_default_certs()

    watched = (cert_file, key_file, trusted_ca_file) if reloads else ()
    return _Reloading.of(ssl.PROTOCOL_TLS_CLIENT, load, *watched)


def _version(file: File) -> tuple[int, int, int] | None:
    try:
        status = Path(file).stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _configure(context: ssl.SSLContext, application_protocols: Sequence[str]) -> None:
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    # As in Go, each certificate in a CA file is trusted, even one that is not a root. Its issuer is not.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_ciphers(f"{_TLS12_CIPHERS}:{_SECURITY_LEVEL}")
    context.set_alpn_protocols(application_protocols)


def _load_identity(context: ssl.SSLContext, cert_file: File, key_file: File) -> None:
    def refuse_passphrase() -> bytes:
        raise MeganodeError(f"the key in {key_file} is encrypted; give one that needs no passphrase")

    _check_readable(cert_file, "certificate")
    _check_readable(key_file, "key")
    try:
        context.load_cert_chain(cert_file, key_file, refuse_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise MeganodeError(
                f"the key in {key_file} does not match the certificate in {cert_file}"
            ) from None
        if error.reason in ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL"):
            raise MeganodeError(f"{cert_file} has a key that is too short: RSA needs 1,024 bits") from None
        cause = f" ({error.reason})" if error.reason else ""
        raise MeganodeError(
            f"{cert_file} and {key_file} are not a usable PEM certificate and key{cause}"
        ) from None


def _load_authority(context: ssl.SSLContext, ca_file: File) -> None:
    _check_readable(ca_file, "CA")
    try:
        context.load_verify_locations(ca_file)
    except ssl.SSLError:
        raise MeganodeError(f"the CA file {ca_file} holds no PEM certificate, or a damaged one") from None


def _check_readable(file: File, role: str) -> None:
    try:
        Path(file).open("rb").close()
    except OSError as error:
        raise MeganodeError(f"cannot read the {role} file {file}: {error.strerror}") from None
