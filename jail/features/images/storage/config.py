"""An image's configuration, as OCI and Docker write it. All of it is hostile."""

import hashlib
import json
import os
from typing import Any, NamedTuple

from jail.errors import JailError
from jail.features.images.storage import store

MAX_JSON = 4 << 20
MAX_LAYERS = 1000
MAX_ENVIRONMENT = 128 << 10
_MACHINE = os.uname().machine
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(_MACHINE, _MACHINE)


class Config(NamedTuple):
    diff_ids: list[str]  # The digest of each layer's uncompressed tar, the lowest first.
    env: tuple[tuple[str, str], ...]
    working_dir: str | None

    @property
    def key(self) -> str:
        """Names the flattened layers in the store."""
        return hashlib.sha256(" ".join([f"v{store.VERSION}", *self.diff_ids]).encode()).hexdigest()


def loads(data: bytes, what: str) -> Any:
    if len(data) > MAX_JSON:
        raise JailError(f"{what} is larger than {MAX_JSON >> 20}M")
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise JailError(f"{what} is not JSON") from None


def checked_digest(digest: object) -> str:
    if not (isinstance(digest, str) and store.DIGEST.fullmatch(digest)):
        raise JailError(f"{digest!r:.80} is not a sha256 digest")
    return digest


def foreign(platform: str) -> JailError:
    return JailError(f"it is for {platform:.200}, and this machine is linux/{ARCHITECTURE}")


def parse(facts: Any) -> Config:
    """Raises JailError if it is malformed, or for another kind of machine."""
    try:
        platform = f"{facts.get('os') or 'linux'}/{facts.get('architecture') or ARCHITECTURE}"
        if platform != f"linux/{ARCHITECTURE}":
            raise foreign(platform)
        diff_ids = [checked_digest(each) for each in facts["rootfs"].get("diff_ids") or []]
        settings = facts.get("config") or {}
        env, working_dir = _environment(settings.get("Env") or []), settings.get("WorkingDir")
        if working_dir:
            working_dir = os.path.normpath("/" + _text(working_dir, 4000).lstrip("/"))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise JailError("its configuration is malformed") from None
    if len(diff_ids) > MAX_LAYERS:
        raise JailError(f"it has {len(diff_ids)} layers, and the limit is {MAX_LAYERS}")
    return Config(diff_ids, env, working_dir or None)


def _environment(entries: list[str]) -> tuple[tuple[str, str], ...]:
    if sum(map(len, entries)) >= MAX_ENVIRONMENT:
        raise JailError(f"its environment is larger than {MAX_ENVIRONMENT >> 10}K")
    env = {}
    for entry in entries:
        name, equals, value = _text(entry, MAX_ENVIRONMENT - 1).partition("=")
        if name and equals:
            env[name] = value
    return tuple(env.items())


def _text(value: str, longest: int) -> str:
    if "\0" in value or len(value.encode()) > longest:
        raise ValueError(value)
    return value
