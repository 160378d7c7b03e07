"""Finding a cgroup v2 directory that is ours to divide, by systemd's rules of delegation."""

import contextlib
import os
import time

LEAF = "jail-callers"
_WANTED = ("memory", "pids", "cpu")


def words(path: str) -> list[str]:
    try:
        with open(path, errors="replace") as file:
            return file.read().split()
    except OSError:
        return []


def _put(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)


def own_cgroups() -> dict[str, str]:
    """This process's directory for each v1 controller, and under "" its v2 directory."""
    with open("/proc/self/cgroup", errors="replace") as file:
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


def claim(own: str) -> str | None:
    """A directory with the controllers switched on for its children, if one can be had."""
    if not os.path.exists(f"{own}/cgroup.controllers"):
        return None
    with contextlib.suppress(OSError):
        if os.path.basename(own) == LEAF:
            return _divide(os.path.dirname(own))
        if _is_delegated(own):
            return _divide(own)
        if scope := _new_scope(own):
            return _divide(scope)
    return None


def _is_delegated(directory: str) -> bool:
    if not os.access(f"{directory}/cgroup.subtree_control", os.W_OK):
        return False
    for attribute in ("user.delegate", "trusted.delegate"):  # Set by systemd 251 and later.
        with contextlib.suppress(OSError):
            return os.getxattr(directory, attribute) == b"1"
    if os.getuid() == 0:  # Root can write anywhere, but only an unmanaged top is nobody's.
        is_top = not os.path.exists(f"{directory}/cgroup.type")
        return is_top and not os.path.isdir("/run/systemd/system")
    # A user owns every cgroup of their own manager, so there ownership proves nothing.
    return "/user@" not in directory


def _divide(directory: str) -> str | None:
    """Empty `directory` into a leaf, as the kernel demands before it shares out controllers."""
    available = [name for name in _WANTED if name in words(f"{directory}/cgroup.controllers")]
    if "memory" not in available:  # Without it the write below would make the cgroup threaded.
        return None
    is_top = not os.path.exists(f"{directory}/cgroup.type")
    for _ in range(20):  # Processes may fork while they are being moved.
        if set(available) <= set(words(f"{directory}/cgroup.subtree_control")):
            return directory
        if not is_top:
            os.makedirs(f"{directory}/{LEAF}", exist_ok=True)
            for pid in words(f"{directory}/cgroup.procs"):
                with contextlib.suppress(ProcessLookupError):
                    _put(f"{directory}/{LEAF}/cgroup.procs", pid)
        with contextlib.suppress(OSError):
            _put(f"{directory}/cgroup.subtree_control", " ".join("+" + n for n in available))
    return None


def _new_scope(own: str) -> str | None:
    """Ask systemd to move this process, and no other, into a delegated scope.

    Never from a system service: a scope would take the jail out from under that unit's limits.
    """
    uid = os.getuid()
    runtime = f"/run/user/{uid}"
    in_service = ".service" in own and "/user@" not in own
    as_user = os.path.exists(f"{runtime}/bus")
    if in_service or not (as_user or (uid == 0 and os.path.isdir("/run/systemd/system"))):
        return None
    import subprocess

    unit = f"jail-{os.getpid()}-{os.urandom(3).hex()}.scope"
    manager = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
    call = [*manager, "org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"]
    properties = f"3 PIDs au 1 {os.getpid()} Delegate b true CollectMode s inactive-or-failed 0"
    try:
        subprocess.run(
            [
                "busctl",
                "--user" if uid else "--system",
                "call",
                *call,
                unit,
                "fail",
                *properties.split(),
            ],
            env={"XDG_RUNTIME_DIR": runtime, "PATH": "/usr/bin:/bin:/run/current-system/sw/bin"},
            timeout=10,
            check=True,
        )
    except subprocess.SubprocessError:
        return None
    deadline = time.monotonic() + 5  # systemd replies before it has moved us.
    while not (now := own_cgroups()[""]).endswith(unit) and time.monotonic() < deadline:
        time.sleep(0.002)
    return now if now.endswith(unit) else None
