"""The public parts of the caller's ssh files. Nothing else in those files gets out of here."""

import base64
import re

from jail.plan.host import Host

_KEY = rb"(?:ssh|ecdsa|sk)-[\w@.-]+[ \t]+AAAA[\w+/]+=*"
_KNOWN_HOST = rb"(?m)^[ \t]*((?:@[a-z-]+[ \t]+)?[^\s#]+[ \t]+" + _KEY + rb")"
_PRIVATE_KEY = rb"-----BEGIN OPENSSH PRIVATE KEY-----([\w\s+/=]+)-----END"
_PRIVATE_MAGIC = b"openssh-key-v1\0"
_MAX_KEY_FILE = 1 << 15


def split_string(data: bytes) -> tuple[bytes, bytes]:
    """The first string of ssh's wire format (RFC 4251), and the rest. Raises ValueError."""
    end = 4 + int.from_bytes(data[:4])
    if len(data) < end:
        raise ValueError("an ssh string is cut short")
    return data[4:end], data[end:]


def public_key(host: Host, path: str) -> str | None:
    """The key in a public key file, without its comment."""
    found = re.match(rb"\s*(" + _KEY + rb")", host.read(path, _MAX_KEY_FILE))
    return " ".join(found[1].decode().split()) if found else None


def public_half(host: Host, path: str) -> str | None:
    """As ssh finds it: in the file itself, in the `.pub` beside it, or in a private key's head."""
    return public_key(host, path) or public_key(host, f"{path}.pub") or _in_private_key(host, path)


def _in_private_key(host: Host, path: str) -> str | None:
    """OpenSSH's own format keeps the public key in the clear, even under a passphrase."""
    found = re.search(_PRIVATE_KEY, host.read(path, _MAX_KEY_FILE))
    try:
        data = base64.b64decode(found[1]) if found else b""
        if not data.startswith(_PRIVATE_MAGIC):
            return None
        data = data.removeprefix(_PRIVATE_MAGIC)
        for _ in ("cipher", "key derivation", "its options"):
            _, data = split_string(data)
        blob, _ = split_string(data[4:])  # After the number of keys, which is always 1.
        line = split_string(blob)[0] + b" " + base64.b64encode(blob)
    except ValueError:  # Bad base64 is one too.
        return None
    return line.decode() if re.fullmatch(_KEY, line) else None


def known_hosts(content: bytes) -> str:
    """The entries of a known_hosts file, without comments."""
    entries = re.findall(_KNOWN_HOST, content)
    return b"".join(entry + b"\n" for entry in entries).decode(errors="replace")
