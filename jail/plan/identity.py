"""Who the command appears to be: its account, shell, editor, locale and time zone."""

import os
import re
from collections.abc import Iterator

from jail.plan import editor, system, terminfo
from jail.plan.draft import Draft
from jail.plan.host import Account
from jail.plan.rules import within

_CATEGORIES = """
ALL CTYPE COLLATE MESSAGES MONETARY NUMERIC TIME PAPER NAME ADDRESS TELEPHONE MEASUREMENT
"""
_LOCALE_VARIABLES = ("LANG", "LANGUAGE", *(f"LC_{name}" for name in _CATEGORIES.split()))
VARIABLES = (*_LOCALE_VARIABLES, "TZ", "SHELL", *editor.VARIABLES)
# Only values of these shapes are passed in, so the variables cannot carry anything else.
_LOCALES = r"((C|POSIX|[a-z]{2,3}(_[A-Z]{2})?)(\.[\w-]{1,12})?(@[a-z]{1,12})?(:|\Z)){1,8}"
_ZONE_RULE = r"([A-Za-z]{3,6}|<[\w+-]{3,6}>)[+-]?\d[\d:]{0,8}([A-Za-z]{3,6}[\dJM,./:+-]{0,50})?"
_ZONES = "/usr/share/zoneinfo"
_NOBODY = 65534
_FIRST_LOCAL_ID = 100  # The distribution fixes the ids below it. Those above are this host's own.


def inside(account: Account) -> Account:
    """Never root."""
    if account.uid == 0:
        return Account("jail", 1000, 1000, (), system.HOME)
    return Account(account.name, account.uid, account.gid or account.uid, (), system.HOME)


def add(draft: Draft, who: Account, any_program: bool) -> None:
    """Under an allowlist the jail learns nothing but its user's name and kind of terminal."""
    shell, group_name = "/bin/sh", who.name
    users, groups = dict[int, str](), dict[int, str]()
    terminfo.add(draft)
    if any_program:
        draft.variables |= {name: value for name, value, _ in editor.chosen(draft.host)}
        shell = draft.variables["SHELL"] = _shell(draft, who) or shell
        _add_locale(draft)
        _add_time_zone(draft)
        for name, uid, (primary, _, home, login) in _entries(draft, "/etc/passwd", fields=7):
            if uid < _FIRST_LOCAL_ID and name != who.name:
                users.setdefault(uid, f"{name}:x:{uid}:{primary}::{home}:{login}\n")
        for name, gid, _ in _entries(draft, "/etc/group", fields=4):
            if gid == who.gid and draft.host.uid != 0:
                group_name = name
            elif gid < _FIRST_LOCAL_ID:
                groups.setdefault(gid, f"{name}:x:{gid}:\n")
    users[_NOBODY] = f"nobody:x:{_NOBODY}:{_NOBODY}::/nonexistent:/bin/false\n"
    groups[_NOBODY] = f"nogroup:x:{_NOBODY}:\n"
    users[who.uid] = f"{who.name}:x:{who.uid}:{who.gid}::{system.HOME}:{shell}\n"
    groups[who.gid] = f"{group_name}:x:{who.gid}:\n"
    draft.files |= {
        "/etc/passwd": "".join(users.values()),
        "/etc/group": "".join(groups.values()),
        "/etc/hosts": system.HOSTS,
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        "/etc/resolv.conf": system.RESOLVER,
    }


def _entries(draft: Draft, path: str, fields: int) -> Iterator[tuple[str, int, list[str]]]:
    """The name, the id and the later fields of each line of a passwd or group file."""
    for line in os.fsdecode(draft.host.read(path)).split("\n")[:-1]:
        parts = line.split(":")
        if len(parts) == fields and parts[2].isdecimal():
            yield parts[0], int(parts[2]), parts[3:]


def _shell(draft: Draft, who: Account) -> str | None:
    """The caller's shell, or else the account's, if it lies in a system directory."""
    listed = _entries(draft, "/etc/passwd", fields=7)
    logins = (rest[-1] for _, uid, rest in listed if uid in (who.uid, draft.host.uid))
    for shell in (draft.host.variable("SHELL") or "", *logins):
        if re.fullmatch(r"(/[\w.+-]+)+sh", shell):  # Not nologin or false.
            found = draft.host.resolve(shell)
            if found.is_program and _is_system(shell) and _is_system(found.path):
                return shell
    return None


def _is_system(path: str) -> bool:
    return any(within(path, directory) for directory in system.DIRECTORIES)


def _add_locale(draft: Draft) -> None:
    for name in _LOCALE_VARIABLES:
        value = draft.host.variable(name) or ""
        if re.fullmatch(_LOCALES, value):
            draft.variables[name] = value


def _add_time_zone(draft: Draft) -> None:
    """Without TZ, /etc/localtime gives the host's zone."""
    zone = draft.host.variable("TZ") or ""
    if not zone:
        return
    found = draft.host.resolve(os.path.join(_ZONES, zone.removeprefix(":")))
    if (found.is_file and _is_system(found.path)) or re.fullmatch(_ZONE_RULE, zone):
        draft.variables["TZ"] = zone
