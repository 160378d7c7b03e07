"""Which server a login is for: the one that signed the session, by its name in known_hosts."""

import base64
import fnmatch
import hmac
import re
from collections.abc import Iterator
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa, utils

from jail.features.network.plan.ssh_keys import split_string
from jail.policy.hosts import Destination, normalise

_RSA_HASHES = {b"rsa-sha2-256": hashes.SHA256(), b"rsa-sha2-512": hashes.SHA512()}
_CURVE_HASHES = {256: hashes.SHA256(), 384: hashes.SHA384(), 521: hashes.SHA512()}


class HostKey(NamedTuple):
    """Keys are in base64, as known_hosts has them."""

    key: str
    authority: str | None = None  # The key that has certified it,
    principals: tuple[str, ...] = ()  # for these host names.


def proven_host_key(binding: bytes, session: bytes, now: float) -> HostKey | None:
    """The key that has signed `session`, from the fields of a session-bind@openssh.com request.

    The command sends that request, and not every agent checks its signature. So we do.
    """
    try:
        blob, rest = split_string(binding)
        signature, _ = split_string(split_string(rest)[1])
        line = split_string(blob)[0] + b" " + base64.b64encode(blob)
        if b"-cert-" not in line.partition(b" ")[0]:
            _verify(key := serialization.load_ssh_public_key(line), signature, session)
            return HostKey(_encoded(key))
        identity = serialization.load_ssh_public_identity(line)
        assert isinstance(identity, serialization.SSHCertificate)
        _verify(identity.public_key(), signature, session)
        identity.verify_cert_signature()
        is_for_a_host = identity.type == serialization.SSHCertificateType.HOST
        if not (is_for_a_host and identity.valid_after <= now < identity.valid_before):
            return HostKey(_encoded(identity.public_key()))
        names = tuple(name.decode() for name in identity.valid_principals)
        return HostKey(_encoded(identity.public_key()), _encoded(identity.signature_key()), names)
    except (ValueError, InvalidSignature, UnsupportedAlgorithm, NotImplementedError):
        return None


def _encoded(key: "serialization.SSHPublicKeyTypes") -> str:
    line = key.public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    return line.split()[1].decode()


def _verify(key: object, signature: bytes, data: bytes) -> None:
    algorithm, rest = split_string(signature)
    value, _ = split_string(rest)
    if isinstance(key, ed25519.Ed25519PublicKey):
        key.verify(value, data)
    elif isinstance(key, rsa.RSAPublicKey) and algorithm in _RSA_HASHES:
        key.verify(value, data, padding.PKCS1v15(), _RSA_HASHES[algorithm])
    elif isinstance(key, ec.EllipticCurvePublicKey):
        r, rest = split_string(value)
        pair = utils.encode_dss_signature(int.from_bytes(r), int.from_bytes(split_string(rest)[0]))
        key.verify(pair, data, ec.ECDSA(_CURVE_HASHES[key.key_size]))
    else:
        raise InvalidSignature


class KnownAs:
    """What the user's known_hosts files say of one host key (sshd(8) has the format)."""

    def __init__(self, known_hosts: str, host_key: HostKey) -> None:
        self._principals = host_key.principals
        self._own: list[str] = []  # The hosts field of each entry for the key itself,
        self._certified: list[str] = []  # and for its authority.
        for line in filter(None, known_hosts.split("\n")):
            *marker, hosts, _, key = re.split(r"[ \t]+", line)
            if marker == ["@revoked"] and key in (host_key.key, host_key.authority):
                self._own, self._certified = [], []
                break
            if marker == ["@cert-authority"] and key == host_key.authority:
                self._certified.append(hosts)
            elif not marker and key == host_key.key:
                self._own.append(hosts)

    def is_key_of(self, server: Destination) -> bool:
        entries = self._own + (self._certified if server.host in self._principals else [])
        name = server.host if server.port == 22 else f"[{server.host}]:{server.port}"
        return any(_lists(hosts, name) for hosts in entries)

    def servers(self) -> Iterator[Destination]:
        """Those that are spelled out. A hashed name or a pattern can only be compared."""
        for name in (name for hosts in self._own for name in hosts.split(",")):
            host, _, port = name.removeprefix("[").partition("]:")
            try:
                server = Destination(normalise(host), int(port or 22))
            except ValueError:
                continue
            if self.is_key_of(server):
                yield server


def _lists(hosts: str, name: str) -> bool:
    if hosts.startswith("|1|"):
        try:
            salt, digest = map(base64.b64decode, hosts.split("|")[2:])
        except ValueError:
            return False
        return hmac.digest(salt, name.encode(), "sha1") == digest
    matching = [
        pattern
        for pattern in hosts.lower().split(",")
        if fnmatch.fnmatchcase(name, pattern.removeprefix("!").replace("[", "[[]"))
    ]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)
