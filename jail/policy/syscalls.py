"""The shipped syscall list, and what a profile may change in it."""

import functools
import os
import tomllib

from jail import places


def list_path() -> str:
    return os.path.join(places.shipped_profiles(), "data", "syscalls.toml")


@functools.cache
def groups() -> dict[str, frozenset[str]]:
    """The names under each verdict of the list: allow, guard, refuse, quiet and absent."""
    with open(list_path(), "rb") as file:
        document = tomllib.load(file)
    return {
        verdict: frozenset(name for group in table.values() for name in group["calls"].split())
        for verdict, table in document.items()
        if verdict != "version"
    }


# The launcher makes these between loading the filter and handing its listener over.
_ESSENTIAL = frozenset({"sendmsg", "mmap", "munmap", "brk", "futex", "exit_group"})
# Their arguments live in memory, where the filter cannot check for namespaces and set-id bits.
_UNCHECKABLE = frozenset({"clone3", "openat2", "io_uring_setup"})
# Only Landlock keeps these away from bubblewrap's own, unfiltered processes in the jail.
TRACING = frozenset({"ptrace", "process_vm_readv", "process_vm_writev", "pidfd_getfd"})
# What a sandbox is built with.
NESTING = frozenset({"unshare", "setns", "mount", "pivot_root", "open_tree", "fsopen"})
# Allowing these gains nothing: the kernel wants a capability, or a user namespace, for them.
PRIVILEGED = NESTING | frozenset(
    """
    umount2 chroot move_mount mount_setattr fsconfig fsmount fspick sethostname setdomainname
    open_by_handle_at init_module finit_module delete_module kexec_load kexec_file_load reboot
    swapon swapoff acct settimeofday clock_settime iopl ioperm vhangup
    """.split()  # noqa: SIM905
)
KEYRING = frozenset({"add_key", "request_key", "keyctl"})


def _known(value: object) -> str:
    from jail.policy import values  # Here, since the fork server needs only the list.

    name, known = values.text(value), frozenset().union(*groups().values())
    if name not in known:
        near = values.nearest(name, known)
        raise ValueError(f"unknown system call {values.shown(name)}; did you mean {near!r}?")
    return name


def grantable(value: object) -> str:
    if (name := _known(value)) in _UNCHECKABLE:
        raise ValueError(f"{name} cannot be allowed: it would bypass the rest of the filter")
    return name


def deniable(value: object) -> str:
    if (name := _known(value)) in _ESSENTIAL:
        raise ValueError(f"{name} cannot be denied: the launcher needs it")
    return name
