"""What `jail doctor` tells a user who has no cgroup."""

import os

from jail.diagnosis import in_container
from jail.features.limits.server import delegation
from jail.linux import proc


def cgroup_fix(uid: int, root: str = "") -> str:
    """How this process can come by the memory, pids and cpu controllers."""
    if not os.path.isdir(f"{root}/run/systemd/system"):
        where = "in a container, " if in_container(root) else ""
        return (
            f"{where}start jail in a writable cgroup that its user owns and that has the memory, "
            "pids and cpu controllers, or run it on a host with systemd"
        )
    if not os.path.exists(f"{root}/sys/fs/cgroup/cgroup.controllers"):
        return "boot with systemd.unified_cgroup_hierarchy=1 on the kernel's command line"
    if "memory" not in proc.text(f"{root}/sys/fs/cgroup/cgroup.controllers").split():
        return "boot with cgroup_enable=memory on the kernel's command line"
    if delegation.in_system_service(proc.text(f"{root}/proc/self/cgroup")):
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
