"""Joining namespaces: see setns(2) and ioctl_ns(2)."""

import fcntl
import os

from jail.linux.descriptors import closing
from jail.linux.libc import syscall

NEWNS = 0x00020000
NEWCGROUP = 0x02000000
NEWUTS = 0x04000000
NEWIPC = 0x08000000
NEWUSER = 0x10000000
NEWPID = 0x20000000
NEWNET = 0x40000000

_NS_GET_USERNS = 0xB701


def setns(fd: int, kinds: int) -> None:
    syscall("setns", fd, kinds)


def unshare(kinds: int) -> None:
    syscall("unshare", kinds)


def join_owning_userns(pid: int) -> None:
    """Take every capability over the mounts, files and processes of the jail that `pid` is in."""
    with open(f"/proc/{pid}/ns/mnt", "rb", buffering=0) as mount_namespace:
        owner = fcntl.ioctl(mount_namespace, _NS_GET_USERNS)
    with closing(owner):
        setns(owner, NEWUSER)


def take_rights_over(pid: int) -> None:
    """Become able to read the files and processes of a jail, whatever modes it gives them."""
    if os.getuid() != 0:
        join_owning_userns(pid)
