"""Capabilities and process attributes, through python-prctl: see capabilities(7)."""

import contextlib
import errno
import itertools
import os

import prctl

from jail.linux.libc import syscall

_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, _PR_CAP_AMBIENT_CLEAR_ALL = 47, 2, 4
_PR_CAPBSET_DROP, _PR_SET_PTRACER, _ANY_PROCESS = 24, 0x59616D61, -1


# What a container engine gives root, less what reaches devices, the network or the audit system.
_OF_ROOT = ("chown", "dac_override", "fowner", "fsetid", "kill", "setgid", "setuid", "setpcap")


def of_root(*, may_set_id: bool) -> list[int]:
    """The capabilities of root on an image. A file capability is a kind of set-id bit."""
    names = (*_OF_ROOT, "net_bind_service", "sys_chroot", *(["setfcap"] if may_set_id else []))
    return [getattr(prctl, f"CAP_{name.upper()}") for name in names]


def over_files() -> list[int]:
    """The capabilities with which to make a file of any owner, mode and attributes."""
    names = ("chown", "dac_override", "fowner", "fsetid", "setfcap")
    return [getattr(prctl, f"CAP_{name.upper()}") for name in names]


def drop_capabilities() -> None:
    """Empty all five sets. The bounding set goes first: dropping from it needs CAP_SETPCAP."""
    prctl.set_securebits(prctl.SECBIT_NOROOT | prctl.SECBIT_NOROOT_LOCKED)
    bound_capabilities([])
    keep_capabilities([])


def keep_capabilities(kept: list[int], *, to_inspect: bool = False) -> None:
    """`to_inspect` adds the one that opens the /proc files of other users' processes."""
    kept = [*kept, prctl.CAP_SYS_PTRACE] if to_inspect else kept
    syscall("prctl", _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)
    prctl.set_caps(([c for c in prctl.ALL_CAPS if c not in kept], prctl.ALL_FLAGS, False))


def bound_capabilities(kept: list[int]) -> None:
    """No program that is run from now on gets any other."""
    for capability in range(prctl.CAP_LAST_CAP + 1):
        try:
            if capability not in kept:
                prctl.capbset_drop(capability)
        except (OSError, ValueError):
            break
    # The kernel may know capabilities that python-prctl's headers did not. It alone says when
    # the set is exhausted, and any other failure above is met again here.
    for newer in itertools.count(capability):
        try:
            syscall("prctl", _PR_CAPBSET_DROP, newer, 0, 0, 0)
        except OSError as error:
            if error.errno == errno.EINVAL and newer > prctl.CAP_SETFCAP:
                return
            raise


def forbid_new_privileges() -> None:
    prctl.set_no_new_privs(1)


def hide_memory() -> None:
    """Shut /proc/PID/mem, environ and fd, and ptrace, to processes of the same user."""
    prctl.set_dumpable(False)


def adopt_orphans() -> None:
    prctl.set_child_subreaper(1)


def set_name(name: str) -> None:
    prctl.set_name(name)


def become(uid: int, gid: int, groups: tuple[int, ...]) -> None:
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def accept_tracers_below(pid: int) -> None:
    """Under Yama, only an ancestor could otherwise attach. Without Yama this fails, harmlessly."""
    with contextlib.suppress(OSError):
        syscall("prctl", _PR_SET_PTRACER, pid, 0, 0, 0)


def allow_tracing() -> None:
    """For verify's canary process: let any process of this user trace it, whatever Yama says."""
    prctl.set_dumpable(True)
    accept_tracers_below(_ANY_PROCESS)


def pass_on_a_capability() -> None:
    """For verify's control: fill the two sets that a new user namespace leaves empty."""
    prctl.cap_inheritable.chown = True
    syscall("prctl", _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, prctl.CAP_CHOWN, 0, 0)
