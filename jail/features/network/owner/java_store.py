"""A trust store in JKS, the format that every version of Java opens without a password."""

import binascii
import contextlib
import hashlib
import re
import struct
from collections.abc import Iterable, Iterator

_MAGIC, _VERSION, _TRUSTED_CERTIFICATE = 0xFEEDFEED, 2, 2
# The store's checksum starts from Java's customary password and a phrase that the format fixes.
_CHECKSUM_PREFIX = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
_PEM = re.compile(r"-----BEGIN CERTIFICATE-----([^-]+)-")
# In DER: a sequence and its length, a sequence within, and X.509's version 3.
_CERTIFICATE_START = re.compile(rb"\x30\x82(..)\x30(?:\x82..|\x81.)\xa0\x03\x02\x01\x02", re.S)


def make(bundle: str, stores: Iterable[bytes]) -> bytes:
    """One store with the certificates of a PEM bundle and of Java's own stores."""
    certificates = dict.fromkeys(_in_bundle(bundle))
    for store in stores:
        certificates |= dict.fromkeys(_in_store(store))
    parts = [struct.pack(">III", _MAGIC, _VERSION, len(certificates))]
    for number, certificate in enumerate(certificates):
        parts += [struct.pack(">I", _TRUSTED_CERTIFICATE), _text(f"jail-{number}")]
        parts += [struct.pack(">Q", 0), _text("X.509")]  # The date of the entry, and its type.
        parts += [struct.pack(">I", len(certificate)), certificate]
    body = b"".join(parts)
    return body + hashlib.sha1(_CHECKSUM_PREFIX + body, usedforsecurity=False).digest()


def _text(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode()


def _in_bundle(bundle: str) -> Iterator[bytes]:
    """Leaves out a damaged certificate, for which Java would reject the whole store."""
    for encoded in _PEM.findall(bundle):
        with contextlib.suppress(binascii.Error):
            der = binascii.a2b_base64(encoded)
            if der.startswith(b"\x30\x82") and int.from_bytes(der[2:4]) == len(der) - 4:
                yield der


def _in_store(store: bytes) -> Iterator[bytes]:
    """A JDK's `cacerts` is JKS or unencrypted PKCS #12. Both hold each certificate as it is."""
    for found in _CERTIFICATE_START.finditer(store):
        end = found.start(1) + 2 + int.from_bytes(found[1])
        if end <= len(store):
            yield store[found.start() : end]
