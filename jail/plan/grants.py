"""The workspace and the profile's own file rules, with the grants that are never accepted."""

import os
import shlex
import stat

from jail.errors import ProfileError
from jail.plan import secrets, untrusted
from jail.plan.draft import Draft
from jail.plan.host import Account, Host, Resolved
from jail.plan.rules import Access, Rank, Rule, within
from jail.policy.options import NO_DIRECTORY, Request
from jail.policy.profile import Profile
from jail.policy.values import Mount

_SOCKET_NAMES = ("docker.sock", "podman.sock", "containerd.sock", "crio.sock")
_CONTROL_SOCKETS = """
/run/docker.sock /var/run/docker.sock /run/podman/podman.sock /run/containerd/containerd.sock
/run/crio/crio.sock /var/lib/lxd/unix.socket /var/lib/incus/unix.socket
/var/snap/lxd/common/lxd/unix.socket /run/dbus/system_bus_socket /run/systemd/private
~/.docker/run/docker.sock ~/.docker/desktop/docker.sock
{runtime}/docker.sock {runtime}/podman/podman.sock {runtime}/bus {runtime}/systemd/private
"""


def find_workspace(host: Host, request: Request) -> Resolved:
    found = host.resolve(request.workspace)
    is_unneeded = request.profile.workspace_mode == "scratch" and found.path == NO_DIRECTORY
    if not (found.is_dir or is_unneeded):
        problem = "is not a directory" if found.mode else "does not exist"
        raise ProfileError(f"the workspace {os.path.normpath(request.workspace)} {problem}")
    return found


def add(draft: Draft, request: Request, account: Account) -> None:
    profile, is_staged = request.profile, request.profile.workspace_mode == "stage"
    mounts = {given: Mount.parse(given) for given in profile.mounts}
    written = [*profile.write, *_present(draft, profile.write_optional)]
    written += (mount.source for mount in mounts.values() if mount.writable)
    draft.tainted += (draft.host.resolve(draft.locate(path)).path for path in written)
    secrets.refuse_planted_state(draft)
    _refuse_planted_profiles(draft, profile)
    if profile.has_host_workspace:
        found = find_workspace(draft.host, request)
        refuse_planted(draft, found, "the workspace")
        access = _workspace_access(profile.workspace_mode)
        if problem := exposure(draft, found, account, access):
            hint = "run from a project directory, or name one with --workspace"
            raise ProfileError(f"refusing the workspace {found.path}: {problem}; {hint}")
        if is_staged and within(draft.host.resolve(draft.host.state_dir).path, found.path):
            raise ProfileError(
                "cannot stage a workspace that holds jail's state; set XDG_STATE_HOME"
            )
        draft.grant(found, access, f'workspace.mode = "{profile.workspace_mode}"', Rank.WORKSPACE)
    readable = (*profile.read, *_present(draft, profile.read_optional))
    writable = (*profile.write, *_present(draft, profile.write_optional))
    lists = (readable, Access.READ, Rank.READ), (writable, Access.WRITE, Rank.WRITE)
    for paths, access, rank in lists:
        for given in paths:
            found = _granted(draft, f"files.{access}", given, access, account)
            if is_staged and found.path in draft.create:
                draft.create.remove(found.path)  # The command can make it, in the stage.
                continue
            draft.grant(found, access, f"files.{access} has {given}", rank)
    for given, mount in mounts.items():
        draft.rules.append(_mounted(draft, given, mount, account))
    for given in profile.devices:
        draft.grant(_device(draft, given), Access.DEVICE, f"files.devices has {given}", Rank.WRITE)


def _present(draft: Draft, optional: tuple[str, ...]) -> list[str]:
    return [given for given in optional if draft.host.resolve(draft.locate(given)).mode]


def _workspace_access(mode: str) -> Access:
    if mode == "read":
        return Access.READ
    if mode in ("write", "stage"):
        return Access.WRITE
    raise ProfileError(f"workspace.mode: {mode!r} is not a mode")


def _granted(draft: Draft, key: str, given: str, access: Access, account: Account) -> Resolved:
    found = draft.host.resolve(draft.locate(given))
    refuse_planted(draft, found, f"{key}: {given}")
    if not found.mode:
        may_create = key == "files.write" and os.path.dirname(found.path) == draft.workspace
        if not (may_create and given.endswith("/")):
            fix = "; create it first, or for a directory, end the path with /" if may_create else ""
            raise ProfileError(f"{key}: {found.path} does not exist{fix}")
        draft.create.append(found.path)
        found = found._replace(mode=stat.S_IFDIR)
    if problem := exposure(draft, found, account, access):
        raise ProfileError(f"refusing to grant {found.path}: {problem}")
    return found


def _mounted(draft: Draft, given: str, mount: Mount, account: Account) -> Rule:
    access, rank = (Access.WRITE, Rank.WRITE) if mount.writable else (Access.READ, Rank.READ)
    found = _granted(draft, "files.mounts", mount.source, access, account)
    why = f"files.mounts has {given}"
    return Rule(found.path, access, why, rank, found.is_dir, found.path, mount_at=mount.target)


def refuse_planted(draft: Draft, found: Resolved, what: str) -> None:
    if link := draft.planted_link(found):
        message = (
            f"{what} leads through the link {link}, which jailed code could have made; "
            f"if you mean {found.path}, name that"
        )
        if tree := draft.earlier_tree(found):
            message += f" ({untrusted.reason(tree)})"
        raise ProfileError(message)


def _refuse_planted_profiles(draft: Draft, profile: Profile) -> None:
    """A file that the user names is their choice. One that jail finds by name must be theirs."""
    host, record = draft.host, untrusted.Record(draft.host)
    for source in profile.sources:
        found = host.resolve(source)
        if os.path.dirname(source) not in host.machine.profile_dirs():
            refuse_planted(draft, found, f"the profile {source}")
        if found.path not in secrets.named_sources(host, profile):
            continue
        names = (found.path, *(link for link, _ in found.links))
        tree = next(filter(None, map(record.tree_of, names)), None)
        if tree and not untrusted.is_approved(host, found.path):
            raise ProfileError(
                f"refusing the profile {source}: an earlier jail could write {tree}; "
                f"read it, then run `jail untrusted clear {shlex.quote(found.path)}`"
            )


def _device(draft: Draft, given: str) -> Resolved:
    found = draft.host.resolve(given)
    if not found.mode:
        raise ProfileError(f"files.devices: {given} does not exist")
    if not found.path.startswith("/dev/") or within(found.path, "/dev/pts"):
        raise ProfileError(f"files.devices: {given} is not below /dev, or is a host terminal")
    return found


def exposure(draft: Draft, found: Resolved, account: Account, access: Access) -> str | None:
    """Why `found` can never be granted, if that is so."""
    host, path = draft.host, found.path
    if path == "/":
        return "it is the whole filesystem"
    if any(within(host.resolve(home).path, path) for home in (host.home, account.home)):
        return "it holds your whole home directory"
    if any(within(path, host.resolve(state).path) for state in host.state_dirs):
        return "it is jail's own state"
    if within(path, "/proc") or (within(path, "/sys") and access == Access.WRITE):
        return "it controls the host's kernel and processes"
    if within(path, "/dev") and not path.startswith("/dev/shm/"):
        return "devices are granted with files.devices"
    runtimes = {f"/run/user/{account.uid}", host.variable("XDG_RUNTIME_DIR") or "/run/user"}
    for runtime in filter(os.path.isabs, runtimes):
        if within(host.resolve(runtime).path, path):
            return f"it exposes the runtime directory {runtime}"
        if socket := _control_socket(draft, found, runtime):
            return f"it exposes {socket}, which can start processes on the host"
    return None


def _control_socket(draft: Draft, found: Resolved, runtime: str) -> str | None:
    known = [draft.locate(path.replace("{runtime}", runtime)) for path in _CONTROL_SOCKETS.split()]
    known += (f"{found.path}/{name}" for name in _SOCKET_NAMES)
    known.append((draft.host.variable("DOCKER_HOST") or "").removeprefix("unix://"))
    if found.path.endswith(_SOCKET_NAMES):
        known.append(found.path)
    sockets = (draft.host.resolve(path) for path in known if path.startswith("/"))
    exposed = (s.path for s in sockets if stat.S_ISSOCK(s.mode) and within(s.path, found.path))
    return next(exposed, None)
