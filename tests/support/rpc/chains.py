"""Certificate chains as companies have them: a root, intermediates, and leaves that send their issuers."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID


class Issued:
    """`certificate` holds this certificate alone, and `chain` adds every issuer's, the root's too."""

    def __init__(self, directory, name, issuer=None, *, is_ca=True, group=None, key=None, host="localhost"):
        self._directory, self._key = directory, key or ec.generate_private_key(ec.SECP256R1())
        groups = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group)] if group else []
        self._name = x509.Name([*groups, x509.NameAttribute(NameOID.COMMON_NAME, name)])
        signer, now = issuer or self, datetime.now(UTC)
        hosts = [x509.DNSName(host), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        signed = (
            x509.CertificateBuilder()
            .subject_name(self._name)
            .issuer_name(signer._name)
            .public_key(self._key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(hours=1))
            .not_valid_after(now + timedelta(days=1))
            .add_extension(x509.BasicConstraints(is_ca, None), critical=True)
            .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
            .sign(signer._key, hashes.SHA256())
        )
        pem = serialization.Encoding.PEM
        self.certificate, self.chain, self.key = (
            directory / f"{name}.{end}" for end in ("crt", "pem", "key")
        )
        self.certificate.write_bytes(signed.public_bytes(pem))
        self.chain.write_bytes(signed.public_bytes(pem) + (issuer.chain.read_bytes() if issuer else b""))
        self.key.write_bytes(
            self._key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )

    def intermediate(self, name):
        return Issued(self._directory, name, self)

    def leaf(self, name, group=None):
        return Issued(self._directory, name, self, is_ca=False, group=group)
