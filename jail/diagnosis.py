"""Why a host cannot build a jail, and the fix. Used by errors and by `jail doctor`."""

import os

from jail.linux import proc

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


def causes(root: str = "") -> list[str]:
    """What on this host is known to stop bubblewrap, each with its fix."""
    found = [
        SYSCTL.format(name.replace("/", "."), value)
        for name, value in _SWITCHES.items()
        if proc.text(f"{root}/proc/sys/{name}") == "0"
    ]
    if proc.text(f"{root}/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1":
        found.append(APPARMOR)
    if in_container(root):
        found.append(CONTAINER)
    cgroup = proc.text(f"{root}/proc/self/cgroup")
    if ".service" in cgroup.rpartition("user@")[2].partition("/")[2]:
        found.append(UNIT)
    return found


def in_container(root: str) -> bool:
    return any(os.path.exists(root + marker) for marker in ("/.dockerenv", "/run/.containerenv"))


def explain(said: str) -> str:
    general = (
        "jail needs unprivileged user namespaces, which a sysctl (user.max_user_namespaces), "
        "AppArmor or a container's defaults can forbid; `jail doctor` prints the fixes"
    )
    fixes = "\n".join([general, *causes()])
    return f"bubblewrap could not build the jail: {said or 'it ended without a word'}\n{fixes}"
