"""Confining the whole of buildah. It runs in a new interpreter, which then becomes buildah.

A Dockerfile can take buildah over, through its flaws with links and `RUN --mount`. So nothing here
relies on buildah or crun. They need root's right to mount, and have it only in an inner user
namespace. The outer one, a jail's, owns the network and every mount that is made here, so the
kernel lets them neither change the first nor lift the second.
"""

import contextlib
import json
import os
import re
import resource
import socket
import sys
from collections.abc import Iterator
from typing import NamedTuple

from jail.features.limits.server import delegation
from jail.launcher.setup import users
from jail.linux import bpf, mounts, namespaces as ns, rlimits, seccomp
from jail.linux.descriptors import closing
from jail.plan import system
from jail.policy import syscalls

FAILED = 125

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_TO_MAKE_CONTAINERS = """
unshare setns mount umount2 pivot_root chroot open_tree move_mount mount_setattr fsopen fsconfig
fsmount sethostname openat2
"""


class Orders(NamedTuple):
    jail: int  # An inherited pidfd of the jail's first process.
    launcher: int  # The pid of the jail's.
    ids: int  # How many subordinate ones it has.
    processes: int | None
    file_size: int | None
    context: str | None  # No path of the host's has a link in it.
    read_only: dict[str, str]  # The host's path for each one inside.
    writable: dict[str, str]
    files: dict[str, str]  # The text of each.
    argv: list[str]
    env: dict[str, str]


def main() -> None:
    try:
        orders = Orders(*json.load(sys.stdin))
        _join_jail(orders)
        inner = users.make_namespace(orders.ids, orders.processes, beside=1)
        # Only a child is in the jail's pid namespace, where it dies with the jail.
        if child := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            sys.exit(code if code >= 0 else 128 - code)
        _join_cgroups(orders.launcher)
        program = bpf.compile_overrides(_refused_sockets()) + bpf.compile_filter(_allowed_calls())
        _switch_root(orders)
        _confine(orders, inner, program)
        os.execve(orders.argv[0], orders.argv, orders.env)
    except OSError as error:
        print(f"jail: cannot confine the build: {error}", file=sys.stderr)
        sys.exit(FAILED)


def _join_jail(orders: Orders) -> None:
    with closing(orders.jail):
        ns.setns(orders.jail, ns.NEWUSER | ns.NEWPID | ns.NEWNET | ns.NEWIPC | ns.NEWUTS)
    os.setgroups([])
    os.umask(0o022)


def _join_cgroups(launcher: int) -> None:
    """The jail's, if it has any and the kernel lets us move. `limits` watches either way."""
    with contextlib.suppress(OSError):
        for directory in set(delegation.own_cgroups(launcher).values()):
            if re.search(rf"/jail-\d+-{launcher}$", directory):
                with open(f"{directory}/cgroup.procs", "w") as members:
                    members.write("0")


def _switch_root(orders: Orders) -> None:
    ns.unshare(ns.NEWNS)
    with closing(mounts.open_path("/")) as host:
        mounts.mount_setattr(host, 0)  # From now on no mount comes from the host, or goes to it.
    links = {path: os.readlink(path) for path in system.DIRECTORIES if os.path.islink(path)}
    trees = dict(_trees(orders, links))
    root = mounts.fsmount("tmpfs", mode="755")
    with closing(mounts.open_path("/proc")) as unneeded:
        mounts.move_mount(root, unneeded)
    os.fchdir(root)
    for path, tree in trees.items():
        _attach(f".{path}", tree)
    for path, text in orders.files.items():
        os.makedirs(os.path.dirname(f".{path}"), exist_ok=True)
        with open(f".{path}", "x") as file:
            file.write(text)
    for path, target in links.items():
        os.symlink(target, f".{path}")
    os.makedirs("sys/fs/cgroup")  # crun looks at it, even when it is to make no cgroup.
    mounts.mount_setattr(root, mounts.RDONLY, recursive=False)
    mounts.make_root_here()


def _trees(orders: Orders, links: dict[str, str]) -> Iterator[tuple[str, int]]:
    """Each path inside, and the detached mount for it."""
    shown = (*system.DIRECTORIES, "/etc/ld.so.cache", "/sys/devices/system/cpu")
    of_system = {p: os.path.realpath(p) for p in shown if p not in links and os.path.exists(p)}
    for inside, path in (of_system | orders.read_only).items():
        yield inside, _copy(path, mounts.RDONLY | mounts.NOSUID | mounts.NODEV)
    for inside, path in orders.writable.items():
        yield inside, _copy(path, mounts.NODEV)
    for name in _DEVICES:
        yield f"/dev/{name}", _copy(f"/dev/{name}", mounts.RDONLY | mounts.NOSUID)
    if orders.context:
        yield "/context", _view(orders.context)
    yield "/proc", mounts.fsmount("proc")


def _copy(path: str, attributes: int) -> int:
    with closing(mounts.open_path(path)) as fd:
        tree = mounts.open_tree(fd)
    mounts.mount_setattr(tree, attributes)
    return tree


def _view(context: str) -> int:
    """An overlay, since a read-only bind would let a step use the sockets and FIFOs in it."""
    with closing(mounts.open_path(context)) as fd, closing(mounts.fsmount("tmpfs")) as empty:
        with closing(mounts.open_path("/sys")) as unneeded:
            mounts.move_mount(empty, unneeded)  # An overlay wants two layers, both mounted.
        try:
            view = mounts.fsmount("overlay", userxattr=None, lowerdir=f"/proc/self/fd/{fd}:/sys")
        except OSError as error:
            problem = f"no overlay on {context} ({error.strerror}); is something mounted below it?"
            raise OSError(problem) from None
    mounts.mount_setattr(view, mounts.RDONLY)
    return view


def _attach(path: str, tree: int) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    (os.mkdir if os.path.isdir(tree) else os.mknod)(path)
    with closing(mounts.open_path(path)) as target, closing(tree):
        mounts.move_mount(tree, target)


def _confine(orders: Orders, inner: int, program: bytes) -> None:
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    rlimits.lower(resource.RLIMIT_CORE, 0)
    rlimits.lower(resource.RLIMIT_FSIZE, orders.file_size)
    ns.setns(inner, ns.NEWUSER)
    # A copy of the mounts that is made in the inner namespace has each of them locked.
    ns.unshare(ns.NEWNS | ns.NEWCGROUP)
    os.setsid()
    seccomp.load(program)


def _allowed_calls() -> Iterator[bpf.Rule]:
    """Those of any jail, and those that crun needs. crun adds a filter of its own for a step."""
    groups = syscalls.groups()
    allowed = {*groups["allow"], *groups["guard"], *_TO_MAKE_CONTAINERS.split()}
    for name in sorted(allowed - {"clone", "unshare"}):
        yield name, "allow", ()
    for name in ("clone", "unshare"):
        yield name, "allow", ((0, ns.NEWUSER, 0),)
        yield name, "eperm", ((0, ns.NEWUSER, ns.NEWUSER),)
    for name in sorted((groups["refuse"] | groups["quiet"]) - allowed - syscalls.KEYRING):
        yield name, "eperm", ()


def _refused_sockets() -> Iterator[bpf.Override]:
    families = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    yield bpf.Override("socket", "eperm", unequal=tuple((0, family) for family in families))
    yield bpf.Override("socketpair", "eperm", unequal=((0, socket.AF_UNIX),))
    # As on a kernel without audit, which useradd and PAM accept.
    netlink, route = ((0, socket.AF_NETLINK),), ((2, socket.NETLINK_ROUTE),)
    yield bpf.Override("socket", "no_protocol", equal=netlink, unequal=route)
