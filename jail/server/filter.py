"""A jail's syscall filter: the shipped list, the argument checks, and the profile's changes."""

import contextlib
import functools
import os
import signal
import socket
import stat
from collections.abc import Callable, Container, Iterator
from typing import TYPE_CHECKING

from jail.errors import SetupError
from jail.launcher.setup.confine import Filter, Filters
from jail.linux import forks, namespaces as ns, privileges, proc, seccomp
from jail.policy.syscalls import KEYRING, groups
from jail.protocol.spec import Syscalls
from jail.server import suspending, thread_names
from jail.server.root_calls import OWNER_CALLS

if TYPE_CHECKING:
    from jail.linux.bpf import Override

Test = tuple[int, int, int]  # Argument index, mask, value.
Case = tuple[bool, tuple[Test, ...]]  # Whether the call is allowed when all of the tests hold.

_NEW_NAMESPACE = (
    ns.NEWNS | ns.NEWCGROUP | ns.NEWUTS | ns.NEWIPC | ns.NEWUSER | ns.NEWPID | ns.NEWNET
)
_CLONE_THREAD = 0x10000
_SET_ID = stat.S_ISUID | stat.S_ISGID
_CREATES = os.O_CREAT | (os.O_TMPFILE & ~os.O_DIRECTORY)
_FAMILIES = (int(socket.AF_UNIX), int(socket.AF_INET), int(socket.AF_INET6))
_AF_NETLINK = int(socket.AF_NETLINK)
_NETLINK_ROUTE, _NETLINK_SOCK_DIAG, _NETLINK_AUDIT = 0, 4, 9
_TIOCSTI, _TIOCLINUX = 0x5412, 0x541C
_RESERVE_SPACE = (0x40305828, 0x4030582A, 0x40305839)  # The ioctls that do what fallocate does.
_F_SETLEASE, _F_SETDELEG = 1024, 1040
_HARMLESS_PERSONALITY = 0x8 | 0x20000 | 0x40000  # PER_LINUX32, UNAME26, ADDR_NO_RANDOMIZE.
_MODE_ARGUMENT = {"creat": 1, "chmod": 1, "fchmod": 1, "mknod": 1}
_MAKES_FILES = {
    "open",
    "openat",
    "creat",
    "chmod",
    "fchmod",
    "fchmodat",
    "fchmodat2",
    "mknod",
    "mknodat",
}
_INT = 0xFFFFFFFF  # The kernel ignores the upper half of an int argument, so the filter must too.
# The arguments of each call that are user ids, and those that are group ids.
_ID_ARGUMENTS = {
    "setuid": ((0,), ()),
    "setreuid": ((0, 1), ()),
    "setresuid": ((0, 1, 2), ()),
    "setgid": ((), (0,)),
    "setregid": ((), (0, 1)),
    "setresgid": ((), (0, 1, 2)),
    "chown": ((1,), (2,)),
    "lchown": ((1,), (2,)),
    "fchown": ((1,), (2,)),
    "fchownat": ((2,), (3,)),
}


def _bits(mask: int) -> list[int]:
    return [1 << bit for bit in range(32) if mask >> bit & 1]


def _none_of(index: int, mask: int) -> Iterator[Case]:
    yield True, ((index, mask, 0),)
    yield from ((False, ((index, bit, bit),)) for bit in _bits(mask))


def _open(flags: int) -> Iterator[Case]:
    yield True, ((flags + 1, _SET_ID, 0),)
    for mode_bit in _bits(_SET_ID):
        set_id = (flags + 1, mode_bit, mode_bit)
        yield True, (set_id, (flags, _CREATES, 0))
        yield from ((False, (set_id, (flags, bit, bit))) for bit in _bits(_CREATES))


def _clone(spawn: bool) -> Iterator[Case]:
    required = 0 if spawn else _CLONE_THREAD
    yield True, ((0, _NEW_NAMESPACE | required, required),)
    yield from ((False, ((0, bit, bit),)) for bit in _bits(_NEW_NAMESPACE))
    if not spawn:
        yield False, ((0, _CLONE_THREAD, 0),)


def _netlink(policy: Syscalls) -> tuple[int, ...]:
    """The first lists the jail's interfaces. With the second, `ss` lists its sockets."""
    return (_NETLINK_ROUTE, _NETLINK_SOCK_DIAG) if policy.root else (_NETLINK_ROUTE,)


def _guard(name: str, policy: Syscalls) -> Iterator[Case]:
    if name == "clone":
        yield from _clone(policy.spawn)
    elif name in ("fork", "vfork"):
        yield policy.spawn, ()
    elif name in ("open", "openat"):
        yield from _open(1 if name == "open" else 2)
    elif name == "socketpair":
        yield True, ((0, _INT, int(socket.AF_UNIX)),)
    elif name == "socket":
        yield from ((True, ((0, _INT, family),)) for family in _FAMILIES)
        yield from ((True, ((0, _INT, _AF_NETLINK), (2, _INT, each))) for each in _netlink(policy))
    elif name in ("ioctl", "fcntl"):
        yield True, ()  # But for `_exceptions`.
    elif name == "personality":
        yield True, ((0, _INT & ~_HARMLESS_PERSONALITY, 0),)
        yield True, ((0, _INT, _INT),)  # Only asks.
    elif name == "seccomp":
        yield from _none_of(1, seccomp.NEW_LISTENER)
    elif name == "fchmodat2":
        # With a set-id bit it is absent. libc then falls back to a call that the gate can help.
        yield True, ((2, _SET_ID, 0),)
    elif name == "memfd_create":
        if policy.any_program or name in policy.allow:
            yield True, ()
    else:
        yield from _none_of(_MODE_ARGUMENT.get(name, 2), _SET_ID)


def _exceptions(policy: Syscalls, refusal: str) -> Iterator["Override"]:
    """Refusals that come before the rules.

    libseccomp has no `else`. As rules these would take 140, and a third of the time to compile.
    """
    from jail.linux.bpf import Override

    for request in (_TIOCSTI, _TIOCLINUX, *(_RESERVE_SPACE if policy.disk else ())):
        yield Override("ioctl", refusal, equal=((1, request),))
    for request in (_F_SETLEASE, _F_SETDELEG):
        yield Override("fcntl", refusal, equal=((1, request),))
    known = tuple((0, family) for family in (*_FAMILIES, _AF_NETLINK))
    yield Override("socket", refusal, unequal=known)
    protocols = tuple((2, each) for each in _netlink(policy))
    yield Override("socket", refusal, equal=((0, _AF_NETLINK),), unequal=protocols)


def _for_root(name: str, policy: Syscalls, allowed: str, refusal: str) -> str | None:
    """Where root on an image needs another action than the list's."""
    if not policy.root:
        return None
    if name == "chroot" or (policy.set_id and name in _MAKES_FILES):
        return allowed
    if (name == "setgroups" and policy.ids) or (policy.guards_owners and name in OWNER_CALLS):
        return refusal  # The gate has a trap for it.
    is_tried_by_pam = name in KEYRING and name not in policy.allow
    return "eperm" if is_tried_by_pam else None


def rules(policy: Syscalls, refusal: str) -> Iterator[tuple[str, str, tuple[Test, ...]]]:
    traced: Container[str] = ()
    if policy.observe:
        from jail.protocol.trace import CALLS as traced
    renames = policy.trapped_renames if refusal == "notify" else set()
    for verdict, names in groups().items():
        for name in sorted(names):
            yes, no = "trace" if name in traced else "allow", refusal
            if name in renames:  # A call has one action, so the tracer does not see these.
                yes = "notify"
            if name == "fallocate" and policy.disk and refusal == "notify":
                yes = "notify"
            if name in policy.deny:
                yield name, no, ()
            elif action := _for_root(name, policy, yes, refusal):
                yield name, action, ()
            elif verdict == "guard":
                yield from ((name, yes if ok else no, tests) for ok, tests in _guard(name, policy))
            elif verdict == "allow" or name in policy.allow:
                yield name, yes, ()
            elif verdict != "absent":
                yield name, no if verdict == "refuse" else "eperm", ()


@functools.lru_cache(maxsize=32)
def compiled(policy: Syscalls, notify: bool) -> Filter:
    """With `notify`, a refused call waits for the gate. Without, it fails at once, unnamed."""
    from jail.linux import bpf

    overrides: list[bpf.Override] = []
    for name, positions in _ID_ARGUMENTS.items():
        if policy.ids and name not in policy.deny:
            # The kernel says EINVAL to an id that the jail lacks. Programs expect the EPERM that
            # any ordinary user gets, and carry on after that. -1 leaves an id as it is.
            for own, indexes in zip(policy.ids, positions, strict=True):
                overrides += (
                    bpf.Override(name, "eperm", unequal=((i, own), (i, _INT))) for i in indexes
                )
    if policy.root:  # useradd and PAM give up on EPERM, but not on a kernel without audit.
        audit = ((0, _AF_NETLINK), (2, _NETLINK_AUDIT))
        overrides.append(bpf.Override("socket", "no_protocol", equal=audit))
    if notify:
        for name, index in suspending.trapped_calls(policy).items():
            overrides.append(bpf.Override(name, "notify", equal=((index, signal.SIGTSTP),)))
        for flags, creates in thread_names.trapped_opens(policy).items():
            tests = ((2, flags), (3, thread_names.FOPEN_MODE)) if creates else ((2, flags),)
            overrides.append(bpf.Override("openat", "notify", equal=tests))
    overrides += _exceptions(policy, "notify" if notify else "eperm")
    ids = policy.ids if policy.root else None  # So that more jails share their rules.
    program, names = _compiled_rules(policy._replace(has_devices=False, ids=ids), notify)
    overridden = {bpf.number(each.name): each.name for each in overrides if each.action == "notify"}
    return Filter(bpf.compile_overrides(overrides) + program, names | overridden)


@functools.lru_cache(maxsize=32)
def _compiled_rules(policy: Syscalls, notify: bool) -> Filter:
    from jail.linux import bpf

    listed = list(rules(policy, "notify" if notify else "eperm"))
    names = {bpf.number(name): name for name, action, _ in listed if action in ("notify", "trace")}
    return Filter(bpf.compile_filter(listed), names)


@functools.cache
def can_listen() -> bool:
    """A chain of filters has one listener at most, and some container managers hold it."""
    if b"\nSeccomp:\t0" in proc.read("self", "status"):
        return True

    def listen() -> None:
        privileges.forbid_new_privileges()
        seccomp.load(seccomp.ALLOW_ALL, seccomp.NEW_LISTENER)

    return os.waitpid(forks.start("jail-probe", listen, []), 0)[1] == 0


def choose(policy: Syscalls) -> Filters:
    """The launcher must fork even where commands may not, so without a gate it needs its own."""
    if can_listen():
        return Filters(compiled(policy, True), True, None)
    if policy.guards_owners:
        raise SetupError(
            "a container manager holds the seccomp listener, so an image's users cannot be kept "
            "from the host's directories; grant none for writing, or run jail outside the container"
        )
    bearable = policy._replace(spawn=True, deny=())
    stacked = None if bearable == policy else compiled(policy, False).program
    return Filters(compiled(bearable, False), False, stacked)


def warm_up(has_request: Callable[[float], bool]) -> None:
    """Compile the shipped profiles' filters while the caller is still planning.

    That hides most of the cost without a cache on disk, which would be part of the boundary.
    `has_request` waits for as many seconds as it is given.
    """
    # A request for `reader` comes after the first, and should not wait for a filter of `dev`'s.
    for pause, roomy in ((0.0, False), (0.01, True)):
        if has_request(pause):
            return
        with contextlib.suppress(Exception):  # The request will meet it again, and report it.
            choose(Syscalls((), (), spawn=roomy, any_program=roomy))
