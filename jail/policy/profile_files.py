"""Finding and reading profile files. Each holds changes to the one that it extends."""

import functools
import os
import stat
import tomllib
from typing import Any, NamedTuple

from jail import places
from jail.errors import ProfileError
from jail.policy import schema, values

MAX_BYTES = 1 << 20
MAX_DEPTH = 16


class ProfileFile(NamedTuple):
    path: str
    changes: tuple[tuple[str, Any], ...]  # Fields of a Profile, with checked values.


def available() -> dict[str, str]:
    """Each profile name with the file that it stands for."""
    found: dict[str, str] = {}
    for directory in places.profile_dirs():
        if os.access(directory, os.R_OK):
            for entry in sorted(os.listdir(directory)):
                if entry.endswith(".toml"):
                    found.setdefault(entry.removesuffix(".toml"), os.path.join(directory, entry))
    return found


def read(name_or_path: str | os.PathLike[str]) -> tuple[ProfileFile, ...]:
    """A profile's files, starting with the one that extends no other."""
    name = schema.checked(values.path, name_or_path, "profile")
    if isinstance(name_or_path, os.PathLike):
        name = os.path.abspath(name)
    return _read(_find(name, ()), ())


def read_limited(path: str) -> bytes:
    """Read a settings file of at most MAX_BYTES."""
    try:
        with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise ProfileError(f"{path}: not a regular file")
            data = file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES) + 1)
    except OSError as error:
        raise ProfileError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ProfileError(f"{path}: larger than the limit of 1 MiB")
    return data


def _find(name: str, chain: tuple[str, ...]) -> str:
    """A bare name never means a file in the current directory: jailed code can write there."""
    if "/" in name or name.endswith(".toml"):
        base = os.path.dirname(chain[-1]) if chain else ""
        return os.path.abspath(os.path.join(base, os.path.expanduser(name)))
    files = (os.path.join(directory, name + ".toml") for directory in places.profile_dirs())
    found = [file for file in files if os.path.lexists(file)]
    if chain and chain[-1] in found[:-1]:  # A profile may extend the one that it shadows.
        return found[found.index(chain[-1]) + 1]
    if found:
        return found[0]
    origin = f"{chain[-1]}: extends: " if chain else ""
    known = ", ".join(sorted(available()))
    raise ProfileError(f"{origin}no profile named {values.shown(name)}; there are: {known}")


def _read(path: str, chain: tuple[str, ...]) -> tuple[ProfileFile, ...]:
    if path in chain:
        raise ProfileError("extends makes a cycle: " + " -> ".join((*chain, path)))
    if len(chain) >= MAX_DEPTH:
        raise ProfileError(f"{chain[0]}: extends is nested deeper than {MAX_DEPTH} files")
    extends, changes = _parse(path, read_limited(path))
    chain = (*chain, path)
    below = _read(_find(extends, chain), chain) if extends else ()
    return (*below, ProfileFile(path, changes))


@functools.lru_cache(maxsize=64)
def _parse(path: str, data: bytes) -> tuple[str | None, tuple[tuple[str, Any], ...]]:
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ProfileError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise ProfileError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise ProfileError(f"{path}: values are nested too deeply") from None
    version = document.pop("version", schema.VERSION)
    if str(version) != str(schema.VERSION):
        wanted = f"this release reads version = {schema.VERSION}"
        raise ProfileError(f"{path}: version {values.shown(version)} is unknown; {wanted}")
    extends = document.pop("extends", None)
    if extends is not None:
        extends = schema.checked(values.path, extends, f"{path}: extends")
    changes = []
    for key, value in schema.flatten(document, path):
        if key == "exec.allow" and value == ["any"]:
            value = "any"
        field, check, *_ = schema.KEYS[key]
        changes.append((field, schema.checked(check, value, f"{path}: {key}")))
    return extends, tuple(changes)
