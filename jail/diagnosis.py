"""Why a host cannot build a jail, and the fix. Used by errors and by `jail doctor`."""

import os

from jail.features.limits.server import delegation

HANG = (
    "bubblewrap did not finish its set-up in {:.0f} s. In a systemd unit, "
    "SystemCallFilter=~@privileged does that: add SystemCallFilter=pivot_root capset sethostname"
)
APPARMOR = "AppArmor restricts user namespaces here, as on Ubuntu; `jail doctor` prints the fix"
CONTAINER = (
    "this looks like a container, whose defaults forbid nested namespaces. Start it with "
    "--security-opt seccomp=unconfined --security-opt apparmor=unconfined "
    "--security-opt systempaths=unconfined (Podman: unmask=ALL), or run jail on the host"
)
UNIT = (
    "in a systemd unit, drop DynamicUser, RestrictSUIDSGID, ProtectKernelTunables, "
    "ProtectKernelLogs, ProtectHostname and ProcSubset; let RestrictNamespaces allow user mnt pid "
    "net ipc uts cgroup, RestrictAddressFamilies AF_NETLINK, and SystemCallFilter @mount seccomp "
    "capset sethostname; or start from what `jail unit` prints"
)
SYSCTL = "user namespaces are off: run `sudo sysctl -w {}={}`"
_SWITCHES = {"user/max_user_namespaces": 15000, "kernel/unprivileged_userns_clone": 1}


def read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""


def causes(root: str = "") -> list[str]:
    """What on this host is known to stop bubblewrap, each with its fix."""
    found = [
        SYSCTL.format(name.replace("/", "."), value)
        for name, value in _SWITCHES.items()
        if read(f"{root}/proc/sys/{name}") == "0"
    ]
    if read(f"{root}/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1":
        found.append(APPARMOR)
    if _in_container(root):
        found.append(CONTAINER)
    if ".service" in read(f"{root}/proc/self/cgroup").rpartition("user@")[2].partition("/")[2]:
        found.append(UNIT)
    return found


def _in_container(root: str) -> bool:
    return any(os.path.exists(root + marker) for marker in ("/.dockerenv", "/run/.containerenv"))


def cgroup_fix(uid: int, root: str = "") -> str:
    """How this process can come by the memory, pids and cpu controllers."""
    if not os.path.isdir(f"{root}/run/systemd/system"):
        where = "in a container, " if _in_container(root) else ""
        return (
            f"{where}start jail in a writable cgroup that its user owns and that has the memory, "
            "pids and cpu controllers, or run it on a host with systemd"
        )
    if not os.path.exists(f"{root}/sys/fs/cgroup/cgroup.controllers"):
        return "boot with systemd.unified_cgroup_hierarchy=1 on the kernel's command line"
    if "memory" not in read(f"{root}/sys/fs/cgroup/cgroup.controllers").split():
        return "boot with cgroup_enable=memory on the kernel's command line"
    if delegation.in_system_service(read(f"{root}/proc/self/cgroup")):
        return "give this service Delegate=yes and drop ProtectControlGroups, as `jail unit` does"
    if uid == 0:
        return "start jail with `systemd-run --scope -p Delegate=yes`"
    if not os.path.exists(f"{root}/run/user/{uid}/bus"):
        return (
            "this user has no systemd session: run `sudo apt-get install dbus-user-session` and "
            f"`sudo loginctl enable-linger {uid}`, then log in again"
        )
    return (
        "run `sudo systemctl edit user@.service`, add `Delegate=cpu memory pids` under [Service], "
        "then log out and in again"
    )


def explain(said: str) -> str:
    general = (
        "jail needs unprivileged user namespaces, which a sysctl (user.max_user_namespaces), "
        "AppArmor or a container's defaults can forbid; `jail doctor` prints the fixes"
    )
    fixes = "\n".join([general, *causes()])
    return f"bubblewrap could not build the jail: {said or 'it ended without a word'}\n{fixes}"
