"""Whether a running jail has the grants that a caller of `exist_ok` asks for.

The owner sums up its own request as it starts, and the caller does the same with its own.
"""

import dataclasses
import os
from hashlib import sha256
from typing import Any, NamedTuple

from jail import places
from jail.features.images.storage import store
from jail.plan import system
from jail.plan.rules import within
from jail.policy.options import Request
from jail.policy.profile import Profile
from jail.policy.values import Mount

_OF_THE_TERMINAL = ("TERM", "TERM_PROGRAM", "COLORTERM", "NO_COLOR")  # They grant nothing.
_LABELS = ("name", "sources", "description")
_UNORDERED = ("allow_hosts", "deny_hosts", "ports", "publish", "allow_syscalls", "deny_syscalls")


class Summary(NamedTuple):
    """Each value is a digest, since it may be a secret."""

    asked: dict[str, str]  # What must be equal.
    taken: frozenset[tuple[str, str]]  # From the environment. The caller's may have more.


def differences(running: Summary, wanted: Summary) -> list[str]:
    names = {name for name, _ in running.asked.items() ^ wanted.asked.items()}
    return sorted(names | {name for name, _ in running.taken - wanted.taken})


def summary(request: Request) -> Summary:
    profile = request.profile
    # Every field counts unless it is named here, so a new kind of grant cannot be overlooked.
    asked = {field.name: getattr(profile, field.name) for field in dataclasses.fields(profile)}
    asked |= {name: sorted(map(str, set(asked[name]))) for name in _UNORDERED}
    asked |= _paths(profile, os.path.realpath(request.workspace))
    asked |= {"user": request.user, "explain": request.observe, "cwd": request.cwd}
    asked |= {"home": profile.home_key, "env_set": sorted(dict(profile.env_set).items())}
    asked["$HOME"] = places.home()
    if profile.image:  # The name may have been given to another image since.
        asked["image"] = store.find(places.state_dir(), profile.image).digest
    return Summary(
        {name: _digest(value) for name, value in asked.items() if name not in _LABELS},
        frozenset((name, _digest(value)) for name, value in _from_environment(profile)),
    )


def _paths(profile: Profile, workspace: str) -> dict[str, Any]:
    """One name can mean two files: in another workspace, or once a link has changed."""

    def located(path: str) -> str:
        return os.path.join(workspace, os.path.expanduser(path))

    def real(path: str) -> str:
        return os.path.realpath(located(path))

    found: dict[str, Any] = {
        name: sorted(set(map(real, getattr(profile, name))))
        for name in ("read", "write", "read_optional", "write_optional")
    }
    found["hide"] = list(map(located, profile.hide))
    found["protect"] = list(map(located, profile.protect))
    found["mounts"] = [m._replace(source=real(m.source)) for m in map(Mount.parse, profile.mounts)]
    found["credentials"] = [c._replace(file=c.file and real(c.file)) for c in profile.credentials]
    if profile.allow_exec is not None:
        found["allow_exec"] = [real(each) if "/" in each else each for each in profile.allow_exec]
    if profile.has_host_workspace or profile.home == "project":
        # A jail keeps the directory that it was given, even if another has taken its name.
        found["workspace"] = workspace, os.path.exists(workspace) and os.stat(workspace).st_ino
    return found


def _from_environment(profile: Profile) -> list[tuple[str, str]]:
    names = [*profile.env_keep, *(each.env for each in profile.credentials if not each.file)]
    names += ["SSH_AUTH_SOCK"] if profile.ssh_agent else []
    taken = [
        (f"${name}", os.environ[name])
        for name in names
        if name in os.environ and name not in _OF_THE_TERMINAL
    ]
    if not profile.image and (profile.toolchains or profile.tools or profile.allow_exec):
        entries = [entry for entry in os.environ.get("PATH", "").split(":") if entry[:1] == "/"]
        for entry in filter(os.path.isdir, map(os.path.realpath, entries)):
            if not any(within(entry, tree) for tree in system.DIRECTORIES):  # Every jail has those.
                taken.append(("$PATH", entry))
    return taken


def _digest(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()
