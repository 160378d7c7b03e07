"""What a Harbor task's definition means for a jail: its image, hosts and mounts."""

import contextlib
import ipaddress
import logging
import shlex
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harbor.environments import definition
from harbor.models.task.config import NetworkMode, NetworkPolicy

from jail import Image, Profile, images
from jail.errors import ProfileError
from jail.text import printable


def image(directory: Path, prebuilt: str | None, force_build: bool) -> Image:
    """The imported image for the task's `environment/`, or an error that says how to get it."""
    definition.require_agent_environment_definition(directory, docker_image=prebuilt)
    if (compose := directory / definition.COMPOSE_FILE_NAME).exists():
        raise ProfileError(f"{compose}: a jail is one container, so it cannot run a compose file")
    if force_build and (directory / definition.DOCKERFILE_NAME).exists():
        raise ProfileError("jail builds no images; leave out --force-build")
    # The name follows the directory's content, so an edited Dockerfile never gets the old image.
    name = prebuilt or f"harbor/{definition.environment_content_hash(directory)}"
    for found in images():
        if found.name == name:
            return found
    if prebuilt:
        problem = "the task's image has not been imported"
        steps = [["jail", "images", "import", f"docker://{prebuilt}", "--name", name]]
    else:
        problem = "the task has a Dockerfile and no docker_image, and jail builds no images"
        steps = [
            ["buildah", "build", "-t", "oci-archive:task.tar", str(directory)],
            ["jail", "images", "import", "task.tar", "--name", name],
        ]
    commands = printable(" && ".join(map(shlex.join, steps)))
    raise ProfileError(f"{problem}. Run: {commands}")


def hosts(policy: NetworkPolicy, profile: Profile, logger: logging.Logger) -> list[str]:
    """Entries for `allow_host`. Harbor's name no port, and mean any."""
    if policy.network_mode == NetworkMode.PUBLIC:
        return ["*:*"]
    if policy.network_mode == NetworkMode.NO_NETWORK:
        if profile.allow_hosts or profile.ports or profile.credentials or profile.ask:
            raise ProfileError(f"the task has no network, but profile {profile.name} grants some")
        return []
    allowed = []
    for host in policy.allowed_hosts:
        if _is_local(host):
            logger.warning("a task cannot open %s; grant it in a profile, with --ek profile=", host)
        elif ":" in host:
            allowed.append(f"[{host}]:*")
        else:
            allowed.append(f"{host}:*")
    return allowed


def _is_local(host: str) -> bool:
    """Listed in a jail's rules, these would lead to the caller's own machine or network."""
    host = host.lower().rstrip(".")
    if host.rpartition(".")[2] == "localhost":
        return True
    with contextlib.suppress(OSError):
        host = socket.inet_ntoa(socket.inet_aton(host))  # Spellings such as 127.1.
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return not (getattr(address, "ipv4_mapped", None) or address).is_global


def mount(volume: Mapping[str, Any]) -> str:
    """One of the caller's `--mounts`, as an entry for `mount`."""
    if volume["type"] != "bind":
        raise ProfileError(f"cannot mount {volume['target']}: a jail has only bind mounts")
    entry = f"{volume['source']}:{volume['target']}"
    return entry if volume.get("read_only") else f"{entry}:rw"
