"""What a Harbor task's definition means for a jail: its container, hosts and mounts."""

import contextlib
import ipaddress
import logging
import socket
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from harbor.environments import definition
from harbor.models.task.config import NetworkMode, NetworkPolicy

from jail import Profile
from jail.agents import compose
from jail.agents.compose import Build, Service
from jail.agents.compose_variables import Variables
from jail.agents.container import require_no_network
from jail.errors import ProfileError
from jail.text import printable

IDLER = ("sh", "-c", "sleep infinity")


def service(directory: Path, base: Service, force_build: bool, profile: Profile) -> Service:
    """The container that Harbor's Docker environment would make of `base` and `environment/`."""
    definition.require_agent_environment_definition(directory, docker_image=base.image)
    directory = directory.absolute()
    variables = Variables({**base.environment, **_own_variables(directory, base)}, profile.env_keep)
    source = compose.Source(directory, directory.parent, variables)
    is_prebuilt = definition.should_use_prebuilt_docker_image(
        directory, docker_image=base.image, force_build=force_build
    )
    if not is_prebuilt and (directory / definition.DOCKERFILE_NAME).exists():
        try:
            build = Build(source.path("."), source.path(definition.DOCKERFILE_NAME))
        except ValueError as error:
            raise ProfileError(printable(f"{directory}: {error}")) from None
        base = replace(base, build=build)
    if (directory / definition.COMPOSE_FILE_NAME).exists():
        return compose.read(source, definition.COMPOSE_FILE_NAME, "main", base)
    return base


def _own_variables(directory: Path, base: Service) -> dict[str, str]:
    """Those that Harbor offers to a compose file."""
    offered = {
        "CONTEXT_DIR": directory,
        "MAIN_IMAGE_NAME": "main",
        "PREBUILT_IMAGE_NAME": base.image,
        "CPUS": base.cpus,
        "MEMORY": base.memory and f"{base.memory >> 20}M",
    }
    return {name: str(value) for name, value in offered.items() if value}


def hosts(
    policy: NetworkPolicy, container: Service, profile: Profile, logger: logging.Logger
) -> list[str]:
    """Entries for `allow_host`. Harbor's name no port, and mean any."""
    if policy.network_mode == NetworkMode.NO_NETWORK or not container.has_network:
        require_no_network(profile)
        return []
    if policy.network_mode == NetworkMode.PUBLIC:
        return ["*:*"]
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
