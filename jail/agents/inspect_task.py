"""What an Inspect task's sandbox configuration means for a jail."""

import asyncio
import json
import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import anyio
from inspect_ai.util import ComposeConfig, is_dockerfile
from pydantic import BaseModel

from jail import AsyncJail, Image, Profile
from jail.agents import compose, task_images
from jail.agents.compose import Build, Service
from jail.agents.compose_variables import Variables
from jail.agents.container import Container, require_no_network, require_real_users
from jail.errors import ProfileError

COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
_IDLER = ("tail", "-f", "/dev/null")
_METADATA = "SAMPLE_METADATA_"

_logger = logging.getLogger(__name__)
# Until the evaluation ends, as with Docker. Its own logs may lie in a context, and change it.
_images: dict[Build, Image] = {}
_building: defaultdict[Build, asyncio.Lock] = defaultdict(asyncio.Lock)


class JailConfig(BaseModel, frozen=True, extra="forbid"):
    """Each sample's jail. Grants and limits go in the profile, a name or a path."""

    profile: str = "task"
    image: str | None = None
    root: bool | None = None
    file: str | None = None  # A compose file or a Dockerfile, in place of `image` and `root`.
    one_user: bool = False
    build_hosts: tuple[str, ...] = task_images.ANY_PUBLIC_HOST


def _chosen(config: BaseModel | str | None) -> JailConfig:
    if config is None or isinstance(config, ComposeConfig):
        return JailConfig()
    if isinstance(config, str):
        is_for_docker = is_dockerfile(config) or config.endswith((".yaml", ".yml"))
        return JailConfig(file=config) if is_for_docker else JailConfig(profile=config)
    if not isinstance(config, JailConfig):
        raise ProfileError(
            "a jail takes a profile, a Dockerfile, a compose file or a JailConfig, "
            f"not a {type(config).__name__}"
        )
    if config.file and (config.image or config.root is not None):
        raise ProfileError("JailConfig: `file` says what the image and the user are; give it alone")
    return config


def _service(
    config: BaseModel | str | None, profile: Profile, metadata: Mapping[str, str]
) -> Service | None:
    """The container that Inspect's Docker sandbox would make, if the task defines one."""
    named = {_METADATA + key.replace(" ", "_").upper(): str(v) for key, v in metadata.items()}
    variables = Variables(named, profile.env_keep)
    anywhere = Path("/")  # A task is a Python program, which can read your files as it is.
    if isinstance(config, ComposeConfig):
        data = config.model_dump(mode="json", by_alias=True, exclude_none=True)
        source = compose.Source(Path.cwd(), anywhere, variables)
        text = json.dumps(data, ensure_ascii=False)
        return compose.read(source, "ComposeConfig", "default", Service(), text)
    if not (file := _chosen(config).file):
        return None
    path = Path(os.path.realpath(file))
    if is_dockerfile(file):
        return Service(build=Build(path.parent, path), command=_IDLER, has_network=False)
    source = compose.Source(path.parent, anywhere, variables)
    return compose.read(source, path.name, "default", Service())


async def _image(service: Service, chosen: JailConfig) -> Image:
    if (build := service.build) is None:
        return await task_images.image_of(service, chosen.build_hosts, _logger.info)
    async with _building[build]:
        if build not in _images:
            _images[build] = await task_images.image_of(service, chosen.build_hosts, _logger.info)
        return _images[build]


def forget_builds() -> None:
    _images.clear()
    _building.clear()


async def prepare(task_name: str, config: BaseModel | str | None) -> None:
    """Build, and refuse what must be refused, before the first sample."""
    file = _chosen(config).file
    if file and os.path.isfile(file) and _METADATA.encode() in Path(file).read_bytes():
        return  # Each sample has a container of its own kind.
    await (await open_sample(task_name, config, {}, starts=False)).close()


async def open_sample(
    task_name: str, config: BaseModel | str | None, metadata: Mapping[str, str], starts: bool = True
) -> Container:
    chosen = _chosen(config)
    profile = Profile.load(chosen.profile)
    if (service := _service(config, profile, metadata)) is None:
        return await _open_plain(task_name, chosen, profile)
    if not service.has_network:
        require_no_network(profile)
    image = await _image(service, chosen)
    container = await Container.create(
        service,
        image,
        profile,
        one_user=chosen.one_user,
        allow_host=task_images.ANY_PUBLIC_HOST if service.has_network else (),
        task_id=task_name[:200],
    )
    try:
        if starts:
            await container.start(service, image, _IDLER)
    except BaseException:
        with anyio.CancelScope(shield=True):
            await container.close()
        raise
    return container


async def _open_plain(task_name: str, chosen: JailConfig, profile: Profile) -> Container:
    # Always a scratch workspace: samples that shared a directory could read each other's work.
    opened = await AsyncJail(
        profile, scratch=True, image=chosen.image, root=chosen.root, task_id=task_name[:200]
    )
    try:
        if opened.profile.has_root:
            image = await asyncio.to_thread(task_images.imported, opened.profile.image or "")
            await require_real_users(opened, image, chosen.one_user)
    except BaseException:
        with anyio.CancelScope(shield=True):
            await opened.close()
        raise
    return Container(opened, opened.workspace, {})
