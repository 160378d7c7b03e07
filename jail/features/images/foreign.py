"""Directories of the host's in which an image's users could leave what the user cannot delete.

A jail cannot make one, since every new directory in a grant is the user's and stays so. But the
host may have some: a container's volume, or another account's sticky directory.
"""

import os
import stat

from jail.features.images.storage.layers import ACLS
from jail.linux.id_maps import IdMaps


def is_unsafe(directory: str, maps: IdMaps) -> bool:
    found = os.lstat(directory)
    if os.getuid() in (0, found.st_uid) or not stat.S_ISDIR(found.st_mode):
        return False
    if found.st_uid - maps.first_uid in range(maps.ids):
        return True  # A user of the image owns it, and can give it any mode.
    allowed = found.st_mode & stat.S_IRWXO
    has_acl = not ACLS.isdisjoint(os.listxattr(directory, follow_symlinks=False))
    if has_acl or found.st_gid - maps.first_gid in range(maps.ids):
        allowed |= (found.st_mode & stat.S_IRWXG) >> 3
    if allowed & os.X_OK and not os.access(directory, os.R_OK | os.X_OK):
        return True  # They can pass through it, to directories that jail cannot find.
    may_delete = os.access(directory, os.W_OK) and not found.st_mode & stat.S_ISVTX
    return bool(allowed & os.W_OK) and not may_delete
