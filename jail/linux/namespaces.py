"""Joining namespaces: see setns(2) and ioctl_ns(2)."""

import fcntl

from jail.linux.libc import syscall

NEWTIME = 0x00000080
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


def owner_of(namespace: int) -> int:
    """A descriptor for the user namespace that owns `namespace`."""
    return fcntl.ioctl(namespace, _NS_GET_USERNS)
