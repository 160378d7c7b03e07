"""Whether this user has subordinate ids with which to give a jail other users."""

import os
from typing import NamedTuple

from jail.linux import proc
from jail.linux.id_maps import IdMaps
from jail.plan import programs
from jail.plan.draft import Draft

_NEEDED = 65535  # Up to `nobody`, as images use them.


class Lack(NamedTuple):
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}"


def find(draft: Draft) -> IdMaps | Lack:
    name = draft.host.account(None).name
    uids, gids = (_range(draft, f"/etc/sub{kind}id", name) for kind in "ug")
    if not (uids and gids):
        free = _first_free(draft)
        span = f"{free}-{free + _NEEDED}"
        fix = f"run `sudo usermod --add-subuids {span} --add-subgids {span} {name}`"
        return Lack(f"{name} has no {_NEEDED} subordinate ids in /etc/subuid and /etc/subgid", fix)
    search = programs.trusted_path(draft)
    found = [next(programs.which(draft, f"new{kind}idmap", search), None) for kind in "ug"]
    if not (found[0] and found[1]):
        return Lack("newuidmap is not installed", "run `sudo apt-get install uidmap`")
    if draft.host.uid != 0 and b"\nNoNewPrivs:\t1" in proc.read("self", "status"):
        fix = "in a unit, leave out NoNewPrivileges=, as `jail unit --root` does"
        return Lack("this process may run no set-uid program, such as newuidmap", fix)
    if not _exists_here(*uids):
        fix = "run jail outside this container, or give that more ids"
        return Lack("this user namespace lacks your subordinate ids", fix)
    return IdMaps(found[0][1].path, found[1][1].path, uids[0], gids[0], min(uids[1], gids[1]))


def _ranges(draft: Draft, path: str) -> list[tuple[str, int, int]]:
    """`getsubids` would say, but Ubuntu 22.04 and RHEL 8 have none."""
    rows = (
        line.strip().split(":") for line in os.fsdecode(draft.host.read(path, 1 << 24)).split("\n")
    )
    usable = (row for row in rows if len(row) == 3 and row[1].isdecimal() and row[2].isdecimal())
    return [(owner, int(first), int(count)) for owner, first, count in usable]


def _range(draft: Draft, path: str, name: str) -> tuple[int, int] | None:
    owners = (name, str(draft.host.uid))
    listed = ((first, count) for owner, first, count in _ranges(draft, path) if owner in owners)
    return next((each for each in listed if each[1] >= _NEEDED), None)


def _first_free(draft: Draft) -> int:
    taken = (*_ranges(draft, "/etc/subuid"), *_ranges(draft, "/etc/subgid"))
    return max((first + count for _, first, count in taken), default=100_000)


def _exists_here(first: int, count: int) -> bool:
    rows = (map(int, row.split()) for row in proc.read("self", "uid_map").splitlines())
    return any(start <= first and first + count <= start + size for start, _, size in rows)
