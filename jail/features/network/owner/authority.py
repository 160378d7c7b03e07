"""A certificate authority for one jail. Its key exists only in the caller's memory."""

import datetime
import functools
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from jail.linux.calls import memfd_create
from jail.policy.hosts import address_of

_PEM = Encoding.PEM


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


class Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"jail {os.urandom(6).hex()}")
        signs_certificates = x509.KeyUsage(
            False, False, False, False, False, True, True, False, False
        )
        self.certificate = self._issue(
            self._name, self._key, [x509.BasicConstraints(True, 0), signs_certificates], []
        ).decode()
        self.context_for = functools.lru_cache(maxsize=64)(self._context_for)

    def _issue(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        critical: list[x509.ExtensionType],
        others: list[x509.ExtensionType],
    ) -> bytes:
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number()
        )
        builder = builder.not_valid_before(now - day).not_valid_after(now + 365 * day)
        identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ]
        for extension in (*critical, *others, *identifiers):
            builder = builder.add_extension(extension, critical=extension in critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)

    def _context_for(self, host: str) -> ssl.SSLContext:
        """For answering as `host`."""
        key, address = ec.generate_private_key(ec.SECP256R1()), address_of(host)
        names = x509.SubjectAlternativeName(
            [x509.IPAddress(address) if address else x509.DNSName(host)]
        )
        serves = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        certificate = self._issue(
            _name("jail"), key, [x509.BasicConstraints(False, None)], [names, serves]
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        private = key.private_bytes(_PEM, PrivateFormat.PKCS8, NoEncryption())
        with open(memfd_create("jail-certificate"), "wb", buffering=0) as file:  # Never on disk.
            file.write(certificate + private)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
