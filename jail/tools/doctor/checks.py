"""What the facts about a host mean: for each gap, what is lost and the fix. Does no I/O."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from jail import diagnosis
from jail.linux import landlock
from jail.plan.bubblewrap import INSTALL
from jail.tools.doctor.facts import Facts

_NO_JAIL = "no jail can start"
_NO_LANDLOCK = (
    "files and programs have one wall, the mounts, instead of two; a FIFO in a read-only grant "
    "can be written; profiles that require Landlock are refused"
)
_LIMITS = ("memory", "cpus", "processes")
_LANDLOCK_GAPS = (
    ("landlock-signals", landlock.SCOPES_ABI, "6.12", "a command can kill its own open jail"),
    (
        "landlock-sockets",
        landlock.SOCKETS_ABI,
        "7.1",
        "a host program's Unix socket inside a granted directory can be connected to",
    ),
)


class Finding(NamedTuple):
    id: str
    status: Literal["ok", "gap", "failed", "untried"]
    found: str
    lost: str = ""
    fixes: tuple[str, ...] = ()


def findings(facts: Facts) -> list[Finding]:
    return [
        _kernel(facts),
        *_bubblewrap(facts),
        _user_namespaces(facts),
        _libseccomp(facts),
        _listener(facts),
        *_landlock(facts),
        _loader(facts),
        _cgroups(facts),
        _overlay(facts),
        _gateway(facts),
        _users(facts),
        _jail(facts),
    ]


def _untried(name: str) -> Finding:
    return Finding(name, "untried", "needs a jail that starts")


def _kernel(facts: Facts) -> Finding:
    version = tuple(map(int, re.findall(r"\d+", facts.kernel)[:2]))
    if facts.enforced or version >= (5, 14):
        return Finding("kernel", "ok", facts.kernel)
    return Finding("kernel", "failed", facts.kernel, _NO_JAIL, ("boot Linux 5.14 or later",))


def _bubblewrap(facts: Facts) -> Iterator[Finding]:
    if facts.bwrap is None:
        yield Finding("bubblewrap", "failed", "no bwrap on PATH", _NO_JAIL, (INSTALL,))
        return
    if facts.bwrap_version:
        yield Finding("bubblewrap", "ok", f"{facts.bwrap_version} at {facts.bwrap}")
    else:
        yield Finding("bubblewrap", "failed", f"{facts.bwrap} does not run", _NO_JAIL, (INSTALL,))
    if facts.bwrap_is_setuid:
        yield Finding(
            "bubblewrap-setuid",
            "gap" if facts.enforced else "failed",
            f"{facts.bwrap} is set-uid",
            "an ordinary user cannot start a jail: jail needs unprivileged user namespaces",
            (f"run `sudo chmod u-s {facts.bwrap}`",),
        )


def _suspects(facts: Facts) -> tuple[str, ...]:
    """The causes seen on this host, or else all that are known."""
    sysctl = diagnosis.SYSCTL.format("user.max_user_namespaces", 15000)
    known = (sysctl, diagnosis.CONTAINER, diagnosis.UNIT)
    seen = [cause for cause in facts.causes if cause != diagnosis.APPARMOR]
    # A new profile would change a bubblewrap that other programs are using.
    if diagnosis.APPARMOR in facts.causes and not facts.user_namespaces:
        seen.insert(0, facts.apparmor_fix)
    return tuple(seen) or tuple(f"perhaps {cause}" for cause in known)


def _user_namespaces(facts: Facts) -> Finding:
    if facts.user_namespaces is None:
        return Finding("user-namespaces", "untried", "needs bubblewrap")
    if facts.user_namespaces:
        return Finding("user-namespaces", "ok", "this user can make them")
    return Finding("user-namespaces", "failed", "refused", _NO_JAIL, _suspects(facts))


def _libseccomp(facts: Facts) -> Finding:
    if facts.libseccomp:
        return Finding("libseccomp", "ok", facts.libseccomp)
    fix = "run `sudo apt-get install libseccomp2` (2.5 or later) and `pip install pyseccomp`"
    return Finding("libseccomp", "failed", "cannot be loaded", _NO_JAIL, (fix,))


def _listener(facts: Facts) -> Finding:
    if facts.listener is None:
        return _untried("seccomp-listener")
    if facts.listener:
        return Finding("seccomp-listener", "ok", "free")
    lost = (
        "refused system calls still fail, but are not named in the result; a stage "
        "cannot rename the host's directories, and chmod g+s fails"
    )
    fix = "run jail on the host, or turn off the container's system call interception"
    return Finding("seccomp-listener", "gap", "held by a container manager", lost, (fix,))


def _gateway(facts: Facts) -> Finding:
    if facts.gateway is None:
        return _untried("gateway")
    if facts.gateway:
        return Finding("gateway", "ok", "nftables")
    lost = "only programs that use $HTTPS_PROXY reach allowed hosts; ssh, psql and Java do not"
    fix = "run `sudo modprobe -a nft_chain_nat nft_redir nft_queue nfnetlink_queue tcp_diag`"
    return Finding("gateway", "gap", "nftables cannot be had", lost, (fix,))


def _users(facts: Facts) -> Finding:
    if not facts.enforced:
        return _untried("users")
    if facts.no_users is None:
        return Finding("users", "ok", "subordinate ids")
    lost = "on an image root is the only user, and there are no builds; harnesses refuse that"
    return Finding("users", "gap", facts.no_users.cause, lost, (facts.no_users.fix,))


def _landlock(facts: Facts) -> Iterator[Finding]:
    abi = facts.landlock_abi
    if landlock.fit(abi).abi:
        yield Finding("landlock", "ok", f"ABI {abi}")
        yield from _landlock_rights(abi)
    elif abi:
        found = f"ABI {abi}, unused: it forbids moving files between directories"
        fix = "boot Linux 5.19 or later; on Ubuntu 22.04, install linux-generic-hwe-22.04"
        yield Finding("landlock", "gap", found, _NO_LANDLOCK, (fix,))
    else:
        fixes = (
            "add landlock to the list in /sys/kernel/security/lsm, and boot with that as lsm=",
            "in a container or a unit, allow the three landlock_* system calls",
        )
        yield Finding("landlock", "gap", "unavailable", _NO_LANDLOCK, fixes)
    for name, since, linux, lost in _LANDLOCK_GAPS:
        if abi < since:
            fix = f"boot Linux {linux} or later, with Landlock on"
            yield Finding(name, "gap", f"needs ABI {since}", lost, (fix,))


def _landlock_rights(abi: int) -> Iterator[Finding]:
    if abi >= landlock.IOCTL_ABI:
        return
    actions = "ioctl on a device"
    if abi < landlock.TRUNCATE_ABI:
        actions = f"truncating a file and {actions}"
    lost = f"one wall, the mounts, instead of two against {actions}"
    found = f"needs ABI {landlock.IOCTL_ABI}"
    yield Finding("landlock-rights", "gap", found, lost, ("boot Linux 6.10 or later",))


def _loader(facts: Facts) -> Finding:
    if not facts.enforced:
        return _untried("binfmt_misc")
    if "binfmt_misc" in facts.enforced["exec"]:
        return Finding("binfmt_misc", "ok", "bars the dynamic loader")
    lost = "the dynamic loader can start a program that is stored inside a library directory"
    fix = "boot Linux 6.7 or later, and run `sudo modprobe binfmt_misc`"
    return Finding("binfmt_misc", "gap", "not in user namespaces", lost, (fix,))


def _cgroups(facts: Facts) -> Finding:
    if not facts.enforced:
        return _untried("cgroups")
    found = ", ".join(f"{limit}: {facts.enforced[limit]}" for limit in _LIMITS)
    if all(facts.enforced[limit].startswith("cgroup") for limit in _LIMITS):
        return Finding("cgroups", "ok", found)
    lost = (
        "the watchdog samples, so a burst can overshoot and kernel memory is not counted; "
        "profiles that require cgroups are refused"
    )
    return Finding("cgroups", "gap", found, lost, (facts.cgroup_fix,))


def _overlay(facts: Facts) -> Finding:
    if facts.overlay is None:
        return Finding("overlayfs", "untried", "needs a jail that starts, and a writable /tmp")
    if facts.overlay:
        return Finding("overlayfs", "ok", "mounts in a user namespace")
    fix = "run `sudo modprobe overlay`, and name it in /etc/modules-load.d/overlay.conf"
    return Finding("overlayfs", "gap", "cannot be mounted", "changes cannot be staged", (fix,))


def _jail(facts: Facts) -> Finding:
    if facts.enforced:
        return Finding("jail", "ok", "ran a command")
    explained = not (facts.bwrap and facts.user_namespaces and facts.libseccomp)
    fixes = ("mend what failed above",) if explained else _suspects(facts)
    return Finding("jail", "failed", facts.failure, _NO_JAIL, fixes)
