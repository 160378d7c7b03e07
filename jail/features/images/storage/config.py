"""An image's configuration, as OCI and Docker write it. All of it is hostile."""

import json
import os
from typing import Any, NamedTuple

from jail.errors import JailError
from jail.features.images.storage import platforms, store

MAX_JSON = 4 << 20
MAX_LAYERS = 1000
MAX_ENVIRONMENT = 128 << 10
HEALTHCHECK_TIMES = ("Interval", "Timeout", "StartPeriod")


class Config(NamedTuple):
    diff_ids: list[str]  # The digest of each layer's uncompressed tar, the lowest first.
    env: tuple[tuple[str, str], ...]
    working_dir: str | None
    user: str | None
    entrypoint: tuple[str, ...]
    command: tuple[str, ...]
    shell: tuple[str, ...]
    on_build: tuple[str, ...]
    healthcheck: store.Healthcheck | None
    history: tuple[str, ...]  # The instructions that made it.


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


def parse(facts: Any) -> Config:
    """Raises JailError if it is malformed, or for another kind of machine."""
    try:
        if not platforms.runs_here(facts):
            raise platforms.foreign(platforms.name(facts))
        diff_ids = [checked_digest(each) for each in facts["rootfs"].get("diff_ids") or []]
        settings = facts.get("config") or {}
        env, working_dir = _environment(settings.get("Env") or []), settings.get("WorkingDir")
        if working_dir:
            working_dir = os.path.normpath("/" + _text(working_dir, 4000).lstrip("/"))
        user = _text(settings.get("User") or "", 1000)
        entrypoint, command, shell, on_build = (
            _words(settings.get(key) or []) for key in ("Entrypoint", "Cmd", "Shell", "OnBuild")
        )
        check = _healthcheck(given) if (given := settings.get("Healthcheck")) else None
        history = tuple(str(step.get("created_by")) for step in facts.get("history") or [])
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise JailError("its configuration is malformed") from None
    if len(diff_ids) > MAX_LAYERS:
        raise JailError(f"it has {len(diff_ids)} layers, and the limit is {MAX_LAYERS}")
    return Config(
        diff_ids,
        env,
        working_dir or None,
        user or None,
        entrypoint,
        command,
        shell,
        on_build,
        check,
        history,
    )


def _healthcheck(given: Any) -> store.Healthcheck:
    numbers = [max(int(given.get(key) or 0), 0) for key in HEALTHCHECK_TIMES]
    interval, timeout, start_period = (nanoseconds / 1e9 for nanoseconds in numbers)
    retries = min(max(int(given.get("Retries") or 0), 0), 1 << 31)
    test = _words(given.get("Test") or [])
    return store.Healthcheck(test, interval, timeout, start_period, retries)


def _words(given: str | list[str]) -> tuple[str, ...]:
    words = [given] if isinstance(given, str) else given  # As Docker reads it.
    if not isinstance(words, list):
        raise TypeError(words)
    if sum(len(word) + 1 for word in words) >= MAX_ENVIRONMENT:
        raise JailError(f"one of its commands is larger than {MAX_ENVIRONMENT >> 10}K")
    return tuple(_text(word, MAX_ENVIRONMENT - 1) for word in words)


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
    if b"\0" in (data := value.encode()) or len(data) > longest:
        raise ValueError(value)
    return value
