"""The homes on disk.

STATE/homes/              Locked for a moment by whoever opens, lists or removes a home.
STATE/homes/NAME/         Each jail that has the home holds a shared lock on it.
STATE/homes/NAME/home.json   Its facts. The time of modification is the home's last use.
STATE/homes/NAME/settings/   What the feature `agent_settings` has brought in.
STATE/homes/NAME/files/   What those jails see as /home/jail. Hostile, down to its own mode.
"""

import contextlib
import hashlib
import json
import os
import re
import time
from typing import Any, NamedTuple

from jail.errors import JailError, SetupError
from jail.linux import atomic, coreutils, inodes, locks
from jail.policy import values

VERSION = 1
REMOVED = ".removed-"  # No home's name starts with a dot.


class Listed(NamedTuple):
    name: str
    workspace: str | None  # Of a project's home.
    profile: str | None  # Of a project's home, once a profile has asked for it.
    size: int  # Bytes on disk. What a jail made unreadable is not counted.
    last_used: float
    in_use: bool


def directory(state_dir: str) -> str:
    return f"{state_dir}/homes"


def project_name(workspace: str, other_uid: int | None, profile: str | None) -> str:
    """It stands for this directory at this path, so another one there gets another home."""
    key = os.fsencode(f"{workspace}\0{inodes.birth(workspace)}\0{other_uid}")
    if profile is not None:
        key += os.fsencode(f"\0{profile}")
    label = re.sub(r"[^A-Za-z0-9_.-]", "_", os.path.basename(workspace))[:30]
    return f"project-{label}-{hashlib.sha256(key).hexdigest()[:16]}"


def find(state_dir: str, workspace: str, other_uid: int | None, profile: str) -> str | None:
    """The home that this profile has for this directory.

    Release 0.2.0 kept one for all profiles. It stays under its name, for the first that asks.
    """
    for named_for in (profile, None):
        name = project_name(workspace, other_uid, named_for)
        facts = Stored(state_dir, name).facts()
        if facts and facts.get("profile", profile) == profile:
            return name
    return None


def of_project(state_dir: str, workspace: str) -> dict[str, str | None]:
    """The caller's homes for this directory, each with its profile."""
    profiles = {name: Stored(state_dir, name).fact("profile") for name in names(state_dir)}
    return {
        name: profile
        for name, profile in profiles.items()
        if name in (project_name(workspace, None, profile), project_name(workspace, None, None))
    }


def names(state_dir: str) -> list[str]:
    try:
        return sorted(filter(values.HOME_NAME.fullmatch, os.listdir(directory(state_dir))))
    except FileNotFoundError:
        return []


class Stored:
    def __init__(self, state_dir: str, name: str) -> None:
        self.name = name
        self.directory = f"{directory(state_dir)}/{name}"
        self.files = f"{self.directory}/files"
        self._facts = f"{self.directory}/home.json"

    def facts(self) -> dict[str, Any] | None:
        """None if the home has not been made, or only in part."""
        try:
            with open(self._facts, "rb") as file:
                facts = json.load(file)
        except FileNotFoundError:
            return None
        except ValueError:
            facts = None
        if not isinstance(facts, dict) or facts.get("version") != VERSION:
            raise SetupError(
                f"{self._facts} is damaged, or not in format {VERSION}, which this release reads; "
                f"`jail homes remove {self.name}` deletes that home"
            )
        return facts

    def fact(self, key: str) -> str | None:
        with contextlib.suppress(SetupError):
            return (self.facts() or {}).get(key)
        return None

    def save(self, facts: dict[str, Any]) -> None:
        """Call with the store locked."""
        atomic.write(self._facts, json.dumps({**facts, "version": VERSION}).encode(), durable=True)

    def touch(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._facts)

    def last_used(self) -> float:
        return os.stat(self._facts if os.path.exists(self._facts) else self.directory).st_mtime

    def is_in_use(self) -> bool:
        """Call with the store locked, so that the answer holds."""
        with locks.Lock(self.directory) as lock:
            return not lock.take()


def listing(state_dir: str) -> list[Listed]:
    """Every home. It walks each of them, so it is not for a launch."""
    if not names(state_dir):
        return []
    with locks.directory(directory(state_dir)):
        homes = [Stored(state_dir, name) for name in names(state_dir)]
        busy = [home for home in homes if home.is_in_use()]
        used = {home: time.time() if home in busy else home.last_used() for home in homes}
    return [
        Listed(
            home.name,
            home.fact("workspace"),
            home.fact("profile"),
            coreutils.size(home.files),
            used[home],
            home in busy,
        )
        for home in homes
    ]


def remove(state_dir: str, name: str) -> None:
    """Raises JailError if there is no such home, a jail has it, or something is left."""
    store, home = directory(state_dir), Stored(state_dir, name)
    missing = JailError(f"there is no home {name}; see `jail homes`")
    if name not in names(state_dir):
        raise missing
    with locks.directory(store):
        if not os.path.isdir(home.directory):
            raise missing
        if home.is_in_use():
            raise JailError(f"the home {name} is in use; end its jails first (see `jail ps`)")
        # Renamed first, so that no jail is ever given half a home.
        os.rename(home.directory, doomed := f"{store}/{REMOVED}{os.urandom(8).hex()}")
    # With whatever an interrupted removal left.
    trees = [f"{store}/{each}" for each in os.listdir(store) if each.startswith(REMOVED)]
    problem = coreutils.remove(*trees)
    if os.path.lexists(doomed) and problem:
        raise JailError(f"could not delete all of {doomed}: {problem[-200:].strip()}")
