"""Giving a file the owner, mode and extended attributes that its entry in a layer names."""

import os
import re
import stat
import struct
import tarfile
from collections.abc import Callable

from jail.errors import JailError
from jail.features.images.storage import layers

_XATTR = "SCHILY.xattr."
# As `tar --acls` writes them. Container engines write the attribute itself.
_TEXT_ACLS = {f"SCHILY.acl.{kind}": f"system.posix_acl_{kind}" for kind in ("access", "default")}
_COPIED_ACLS = {copy: acl for acl, copy in layers.ACL_COPIES.items()}  # As a build leaves them.

# An ACL as an attribute is a version, then a tag, permissions and an id for each entry.
_VERSION, _ENTRY, _NO_ID = struct.pack("<I", 2), struct.Struct("<HHI"), 0xFFFFFFFF
_TAGS = {"user": 1, "group": 4, "mask": 16, "other": 32}
_NAMED_TAGS = {"user": 2, "group": 8}
_TEXT_ENTRY = re.compile(r"(user|group|mask|other):([^:]*):([r-])([w-])([x-])(?::(\d+))?")

FindId = Callable[[str, str], int]  # Takes "user" or "group", and a name.


def has_text_acl(member: tarfile.TarInfo) -> bool:
    return not member.issym() and any(key in member.pax_headers for key in _TEXT_ACLS)


class Attributes:
    """Each method takes a name in the current directory."""

    def __init__(self, highest_id: int) -> None:
        """With a `highest_id` of 0, root gets the files of every other user."""
        self._highest_id = highest_id
        self.met_other_users = False

    def give(self, name: str, member: tarfile.TarInfo) -> None:
        """In this order, since a change of owner clears set-id bits and capabilities."""
        uid, gid = self._stored_id(member.uid, member), self._stored_id(member.gid, member)
        os.chown(name, uid, gid, follow_symlinks=False)
        if member.issym():
            return
        # Those of a lower layer's directory, or an ACL that it inherited.
        for attribute in filter(layers.is_kept, os.listxattr(name, follow_symlinks=False)):
            os.removexattr(name, attribute, follow_symlinks=False)
        for key, value in member.pax_headers.items():
            if key.startswith(_XATTR) and layers.is_kept(attribute := key.removeprefix(_XATTR)):
                attribute = _COPIED_ACLS.get(attribute, attribute)
                self._set(name, member, attribute, value.encode(errors="surrogateescape"))
        mode = member.mode & 0o7777
        if uid != member.uid:
            mode &= ~stat.S_ISUID
        if gid != member.gid and not member.isdir():
            mode &= ~stat.S_ISGID
        os.chmod(name, mode)

    def give_text_acls(self, name: str, member: tarfile.TarInfo, find_id: FindId) -> None:
        for key, attribute in _TEXT_ACLS.items():
            text = member.pax_headers.get(key)
            if text and _XATTR + attribute not in member.pax_headers:
                acl = _from_text(text, find_id if self._highest_id else lambda *_: 1)
                self._set(name, member, attribute, acl)

    def _stored_id(self, number: int, member: tarfile.TarInfo) -> int:
        self.met_other_users |= number != 0
        if not self._highest_id:
            return 0
        if not 0 <= number <= self._highest_id:
            raise JailError(
                f"{member.name:.200} needs the user or group id {number}, and your subordinate "
                f"ids reach only {self._highest_id}; widen your ranges in /etc/subuid and "
                "/etc/subgid, or give the file a lower id"
            )
        return number

    def _set(self, name: str, member: tarfile.TarInfo, attribute: str, value: bytes) -> None:
        if attribute in layers.ACLS:
            value = self._stored_acl(value, member)
        elif not (member.isreg() or member.isdir()):
            return  # Linux has only ACLs on a FIFO.
        try:
            os.setxattr(name, attribute, value, follow_symlinks=False)
        except OSError as error:
            problem = f"cannot keep its attribute {attribute:.200}: {error.strerror}"
            raise JailError(f"{member.name:.200}: {problem}") from None

    def _stored_acl(self, acl: bytes, member: tarfile.TarInfo) -> bytes:
        """Without the entries for users who do not exist here."""
        if not acl.startswith(_VERSION) or len(acl) % _ENTRY.size != len(_VERSION):
            raise JailError(f"{member.name:.200} has a malformed ACL")
        self.met_other_users |= self._highest_id > 0

        def stays(tag: int, _: int, number: int) -> bool:
            if tag not in _NAMED_TAGS.values():
                return True
            return number != _NO_ID and self._stored_id(number, member) == number

        entries = _ENTRY.iter_unpack(acl[len(_VERSION) :])
        return _VERSION + b"".join(_ENTRY.pack(*entry) for entry in entries if stays(*entry))


def _from_text(text: str, find_id: FindId) -> bytes:
    entries = []
    for line in filter(None, map(str.strip, re.split("[,\n]", re.sub("#.*", "", text)))):
        if not (found := _TEXT_ENTRY.fullmatch(line)):
            raise JailError(f"{line!r:.80} is not an entry of an ACL")
        kind, who, read, write, execute, number = found.groups()
        permissions = 4 * (read == "r") + 2 * (write == "w") + (execute == "x")
        if who and kind in _NAMED_TAGS:
            number = int(number or who) if number or who.isdecimal() else find_id(kind, who)
            entries.append((_NAMED_TAGS[kind], min(number, _NO_ID - 1), permissions))
        else:
            entries.append((_TAGS[kind], _NO_ID, permissions))
    packed = (_ENTRY.pack(tag, permissions, number) for tag, number, permissions in sorted(entries))
    return _VERSION + b"".join(packed)
