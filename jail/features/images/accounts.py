"""USER[:GROUP] as a container engine reads it. The passwd and group files are hostile."""

from collections.abc import Iterator
from typing import NamedTuple

from jail.errors import ProfileError

_LARGEST_ID = 2**32 - 2


class User(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


def _number(text: str) -> int | None:
    is_number = text.isascii() and text.isdecimal() and len(text) <= 10
    return int(text) if is_number and int(text) <= _LARGEST_ID else None


def _entries(text: str, fields: int) -> Iterator[tuple[int, list[str]]]:
    for line in text.splitlines():
        parts = line.split(":")
        if len(parts) == fields and "\0" not in line and (number := _number(parts[2])) is not None:
            yield number, parts


def resolve(given: str, passwd: str, group: str) -> User:
    name, _, group_name = given.partition(":")
    user = _user(name, passwd)
    groups = list(_entries(group, 4))
    if not group_name:
        others = (gid for gid, parts in groups if user.name in parts[3].split(","))
        return user._replace(groups=tuple(dict.fromkeys([user.gid, *others])))
    gid = next((gid for gid, parts in groups if parts[0] == group_name), _number(group_name))
    if gid is None:
        raise ProfileError(f"user: the jail's /etc/group has no group {group_name!r}")
    return user._replace(gid=gid, groups=(gid,))


def _user(name: str, passwd: str) -> User:
    number = _number(name)
    for uid, parts in _entries(passwd, 7):
        if name == parts[0] or uid == number:
            return User(parts[0], uid, _number(parts[3]) or 0, (), parts[5] or "/")
    if number is None:
        raise ProfileError(f"user: the jail's /etc/passwd has no user {name!r}")
    return User(name, number, 0, (), "/")
