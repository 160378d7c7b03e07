"""A compose file with one service, read by a list of known keys. The file may be hostile."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import yaml

from jail import Healthcheck
from jail.agents import compose_table
from jail.agents.compose_table import Table
from jail.agents.compose_variables import Variables
from jail.errors import ProfileError
from jail.text import printable

_LARGEST_FILE = 1 << 20
_PLATFORMS = {
    "x86_64": ("linux/amd64", "linux/x86_64"),
    "aarch64": ("linux/arm64", "linux/arm64/v8", "linux/aarch64"),
}
# Nothing that runs in the container can tell whether these are set.
_WITHOUT_EFFECT = (
    "container_name",
    "expose",
    "labels",
    "logging",
    "mem_reservation",
    "pull_policy",
    "stop_grace_period",
    "stop_signal",
)


class Build(NamedTuple):
    context: Path
    file: Path
    args: tuple[tuple[str, str], ...] = ()
    target: str | None = None


@dataclass(frozen=True)
class Service:
    """A task's one container. None leaves what the image or the profile says."""

    image: str | None = None
    build: Build | None = None
    entrypoint: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    user: str | None = None
    working_dir: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    healthcheck: Healthcheck | None = None
    has_network: bool = True
    init: bool = False
    tty: bool = False
    stdin_open: bool = False
    cpus: float | None = None
    memory: int | None = None
    processes: int | None = None
    shm_size: int | None = None


class Source(NamedTuple):
    """Where a compose file's paths and variables lead."""

    directory: Path
    top: Path  # It may name no file outside this.
    variables: Variables

    def path(self, given: str | Path) -> Path:
        found = Path(os.path.realpath(self.directory / given))
        if not found.is_relative_to(os.path.realpath(self.top)):
            raise ValueError(f"{given} lies outside the task's directory")
        return found

    def read(self, given: str | Path) -> str:
        if not (path := self.path(given)).is_file():
            raise ValueError(f"{given} is not a file")
        with open(path, encoding="utf-8-sig") as file:
            if len(text := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
                raise ValueError(f"{given} is larger than 1M")
        return text


def read(source: Source, file: str, name: str, base: Service, text: str | None = None) -> Service:
    """`base`, with the service `name` of `file` laid over it. `text` stands in for the file."""
    try:
        if text is None:
            text = source.read(file)
            if (source.directory / ".env").is_file():
                source.variables.load(source.read(".env"))
        return _only_service(
            Table(compose_table.parse(text), "", source.variables), source, name, base
        )
    except (ValueError, OverflowError, OSError, RecursionError, yaml.YAMLError) as error:
        raise ProfileError(printable(f"{source.directory / file}: {error}")) from None


def _only_service(top: Table, source: Source, name: str, base: Service) -> Service:
    with top.table("services") as services:
        if len(names := list(services.left)) > 1:
            listed = ", ".join(map(str, names))
            raise ValueError(f"a jail is one container, and this has several: {listed:.200}")
        with services.table(names[0] if names else name) as given:
            is_inspects_default = given.flag("x-default") and name == "default"
            if names and names != [name] and not is_inspects_default:
                raise ValueError(f"a jail is one container, so its service must be named {name}")
            service = _with_limits(given, _service(given, source, base))
    top.ignore("name", "version")
    top.refuse_the_rest()
    if not (service.image or service.build):
        raise ValueError("the service has neither an image nor a build")
    return service


def _service(given: Table, source: Source, base: Service) -> Service:
    given.ignore(*_WITHOUT_EFFECT)
    given.one_of("privileged", "false")
    given.one_of("read_only", "false")
    given.one_of("restart", "no")
    given.one_of("platform", *_PLATFORMS.get(platform.machine(), ()))
    environment: dict[str, str] = {}
    in_files = source.variables.copy()
    for file in given.texts("env_file") or ():
        environment |= in_files.load(source.read(file))
    command = given.words("command")
    return replace(
        base,
        image=given.text("image") or base.image,
        build=_build(given, source, base.build) if "build" in given.left else base.build,
        entrypoint=given.words("entrypoint"),
        command=base.command if command is None else command,
        user=given.text("user") or None,
        working_dir=given.text("working_dir") or None,
        environment=environment | given.pairs("environment") | dict(base.environment),
        healthcheck=_healthcheck(given) if "healthcheck" in given.left else None,
        has_network=given.one_of("network_mode", "none", "bridge", "default") != "none",
        init=given.flag("init"),
        tty=given.flag("tty"),
        stdin_open=given.flag("stdin_open"),
    )


def _build(given: Table, source: Source, base: Build | None) -> Build:
    if isinstance(given.left["build"], str):
        given.left["build"] = {"context": given.left["build"]}
    with given.table("build") as build:
        context = source.path(build.text("context") or (base.context if base else "."))
        file = source.path(context / (build.text("dockerfile") or "Dockerfile"))
        build.ignore("labels", "tags")
        build.one_of("no_cache", "false")
        build.one_of("pull", "false")
        return Build(context, file, tuple(build.pairs("args").items()), build.text("target"))


def is_health_test(test: tuple[str, ...]) -> bool:
    return test == ("NONE",) or (len(test) > 1 and test[0] in ("CMD", "CMD-SHELL"))


def _healthcheck(given: Table) -> Healthcheck:
    with given.table("healthcheck") as check:
        shorthand = ("CMD-SHELL",) if isinstance(check.left.get("test"), str) else ()
        test = (*shorthand, *(check.texts("test") or ()))
        interval, timeout, start_period = (
            check.duration(key) or 0 for key in ("interval", "timeout", "start_period")
        )
        retries = int(check.number("retries") or 0)
        check.ignore("start_interval")
        if check.flag("disable"):
            test = ("NONE",)
        if test and not is_health_test(test):
            raise ValueError(f"{check.name('test')} needs CMD or CMD-SHELL, and a command")
        return Healthcheck(test, interval, timeout, start_period, retries)


def _with_limits(given: Table, service: Service) -> Service:
    cpus, memory, pids = given.number("cpus"), given.size("mem_limit"), given.number("pids_limit")
    with given.table("deploy") as deploy, deploy.table("resources") as resources:
        with resources.table("limits") as limits:
            cpus, memory = limits.number("cpus") or cpus, limits.size("memory") or memory
            pids = limits.number("pids") or pids
        with resources.table("reservations") as reservations:
            reservations.ignore("cpus", "memory")
    return replace(
        service,
        cpus=cpus or service.cpus,
        memory=memory or service.memory,
        processes=int(pids) if pids and pids > 0 else None,
        shm_size=given.size("shm_size"),
    )
