"""Capabilities and process attributes, through python-prctl: see capabilities(7)."""

import contextlib
import errno
import itertools
import os

import prctl

from jail.linux.libc import syscall

_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, _PR_CAP_AMBIENT_CLEAR_ALL = 47, 2, 4
_PR_CAPBSET_DROP, _PR_SET_PTRACER, _ANY_PROCESS = 24, 0x59616D61, -1


def drop_capabilities(*, keep_dac_override: bool = False) -> None:
    """Empty all five sets. The bounding set goes first: dropping from it needs CAP_SETPCAP.

    With NOROOT, uid 0 gains nothing at exec. So the capability that is kept is made ambient.
    """
    kept = [prctl.CAP_DAC_OVERRIDE] if keep_dac_override else []
    prctl.set_securebits(prctl.SECBIT_NOROOT | prctl.SECBIT_NOROOT_LOCKED)
    _empty_bounding_set(kept)
    syscall("prctl", _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)
    prctl.set_caps(([c for c in prctl.ALL_CAPS if c not in kept], prctl.ALL_FLAGS, False))
    for capability in kept:
        prctl.set_caps((capability, prctl.CAP_INHERITABLE, True))
        syscall("prctl", _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, capability, 0, 0)


def _empty_bounding_set(kept: list[int]) -> None:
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
