"""Finding a cgroup v2 directory that is ours to divide, by systemd's rules of delegation."""

import contextlib
import fcntl
import os
import time

from jail.linux import locks, proc

LEAF = "jail-callers"
_WANTED = ("memory", "pids", "cpu")
_UNITS = (".service", ".scope")
_PATIENCE = 10.0


def _put(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def own_cgroups(process: int | str = "self") -> dict[str, str]:
    """The process's directory for each v1 controller, and under "" its v2 directory."""
    with open(f"/proc/{process}/cgroup", errors="replace") as file:
        lines = [line.rstrip("\n").split(":", 2) for line in file]
    paths = {name: path for _, names, path in lines for name in names.split(",")}
    found: dict[str, str] = {}
    with open("/proc/self/mountinfo", errors="replace") as file:
        for fields in (line.split() for line in file if " - cgroup" in line):
            root, mount_point = fields[3].rstrip("/"), fields[4]
            for name in [""] if fields[-3] == "cgroup2" else fields[-1].split(","):
                if (paths.get(name, "?") + "/").startswith(root + "/"):
                    found.setdefault(name, (mount_point + paths[name][len(root) :]).rstrip("/"))
    return found


class Claim:
    """A share in a directory whose children have the controllers switched on.

    Any number of fork servers may hold one. They count each other with flock(2).
    """

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self._lock = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        deadline = time.monotonic() + 2  # Any local user could hold the lock for ever.
        while not locks.try_acquire(self._lock, fcntl.LOCK_SH) and time.monotonic() < deadline:
            time.sleep(0.002)

    def enabled(self) -> list[str]:
        return proc.text(f"{self.directory}/cgroup.subtree_control").split()

    def divide(self) -> bool:
        """Empty the directory into a leaf, as the kernel demands before it shares controllers."""
        offered = proc.text(f"{self.directory}/cgroup.controllers").split()
        if "memory" not in offered:  # Without it the write below would make the cgroup threaded.
            return False
        wanted = [name for name in _WANTED if name in offered]
        for _ in range(20):  # Processes may fork while they are being moved.
            if set(wanted) <= set(self.enabled()):
                return True
            if not _is_top(self.directory):
                self._vacate()
            with contextlib.suppress(OSError):
                self._switch("+", wanted)
        return False

    def _vacate(self) -> None:
        for pid in proc.text(f"{self.directory}/cgroup.procs").split():
            if pid == "0":  # One of another pid namespace. Written back, 0 would mean us.
                continue
            os.makedirs(f"{self.directory}/{LEAF}", exist_ok=True)
            with contextlib.suppress(ProcessLookupError):
                _put(f"{self.directory}/{LEAF}/cgroup.procs", pid)

    def _switch(self, sign: str, names: list[str]) -> None:
        _put(f"{self.directory}/cgroup.subtree_control", " ".join(sign + name for name in names))

    def release(self) -> None:
        """The last to leave switches the controllers off again.

        While they are on, the kernel lets no process into the directory itself, which is where
        systemd starts a unit's next command: ExecStart after ExecStartPre, for one.
        """
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            if locks.try_acquire(self._lock, fcntl.LOCK_EX):
                children = {entry.name for entry in os.scandir(self.directory) if entry.is_dir()}
                if children - {".control"} == {LEAF}:  # Any other may have limits to lose.
                    self._switch("-", [name for name in self.enabled() if name in _WANTED])
        os.close(self._lock)


def claim(own: str) -> Claim | None:
    """A claim for the process whose cgroup is `own`, if one can be had."""
    if not os.path.exists(f"{own}/cgroup.controllers"):
        return None
    with contextlib.suppress(OSError):
        if directory := delegated(own) or _new_scope(own):
            claimed = Claim(directory)
            with contextlib.suppress(OSError):
                if claimed.divide():
                    return claimed
            claimed.release()
    return None


def delegated(own: str) -> str | None:
    """The directory that a process in `own` may divide without asking systemd."""
    parent, name = os.path.split(own)
    if name == LEAF:
        return parent
    # systemd's `.control` and DelegateSubgroup= have emptied the unit's own directory for us.
    is_subgroup = parent.endswith(_UNITS) and not name.endswith((*_UNITS, ".slice"))
    if is_subgroup and _is_delegated(parent) and not _has_limits(own):
        return parent
    return own if _is_delegated(own) else None


def _is_top(directory: str) -> bool:
    return not os.path.exists(f"{directory}/cgroup.type")


def _has_limits(directory: str) -> bool:
    """If so, a jail beside it would escape them."""
    files = ("memory.max", "memory.high", "pids.max", "cpu.max")
    return any(proc.text(f"{directory}/{name}").split()[:1] not in ([], ["max"]) for name in files)


def _is_delegated(directory: str) -> bool:
    if not os.access(f"{directory}/cgroup.subtree_control", os.W_OK):
        return False
    for attribute in ("user.delegate", "trusted.delegate"):  # Set by systemd 251 and later.
        with contextlib.suppress(OSError):
            return os.getxattr(directory, attribute) == b"1"
    if os.getuid() == 0:  # Root can write anywhere, but only an unmanaged top is nobody's.
        return _is_top(directory) and not os.path.isdir("/run/systemd/system")
    # A user owns every cgroup of their own manager, so there ownership proves nothing.
    return "/user@" not in directory


def in_system_service(cgroup: str) -> bool:
    return ".service" in cgroup and "/user@" not in cgroup


def _new_scope(own: str) -> str | None:
    """Ask systemd to move this process, and no other, into a delegated scope.

    Never from a system service: a scope would take the jail out from under that unit's limits.
    Nor from a pid namespace that is not systemd's, where our pid would name a stranger.
    """
    uid = os.getuid()
    runtime = f"/run/user/{uid}"
    has_manager = os.path.exists(f"{runtime}/bus" if uid else "/run/systemd/system")
    foreign_pids = proc.text("/proc/1/comm") not in ("", "systemd")  # hidepid may hide it.
    if in_system_service(own) or foreign_pids or not has_manager:
        return None
    import subprocess

    unit = f"jail-{os.getpid()}-{os.urandom(3).hex()}.scope"
    call = (
        f"busctl {'--user' if uid else '--system'} call org.freedesktop.systemd1 "
        "/org/freedesktop/systemd1 org.freedesktop.systemd1.Manager StartTransientUnit "
        f"ssa(sv)a(sa(sv)) {unit} fail "
        f"3 PIDs au 1 {os.getpid()} Delegate b true CollectMode s inactive-or-failed 0"
    )
    env = {"XDG_RUNTIME_DIR": runtime, "PATH": "/usr/bin:/bin:/run/current-system/sw/bin"}
    try:
        subprocess.run(call.split(), env=env, timeout=_PATIENCE, check=True)
    except subprocess.SubprocessError:
        return None
    deadline = time.monotonic() + _PATIENCE  # systemd replies before it has moved us.
    while not (now := own_cgroups()[""]).endswith(unit) and time.monotonic() < deadline:
        time.sleep(0.002)
    return now if now.endswith(unit) else None
