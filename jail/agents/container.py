"""A jail that stands in for a task's container: its users, its main process and its health."""

import asyncio
import dataclasses
import os
import posixpath
import signal
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from jail import AsyncJail, AsyncProcess, Healthcheck, Image, Profile, Result
from jail.agents.compose import Service, is_health_test
from jail.errors import ProfileError, SetupError
from jail.text import printable

_TRACING = ("ptrace", "process_vm_readv", "process_vm_writev")  # Docker allows these.
_PAUSE, _LONGEST_START = 0.5, 10.0
_KEPT_OUTPUT = 2000
_DOCKERS_HEALTHCHECK = Healthcheck(("NONE",), interval=30, timeout=30, retries=3)
_KILLS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)


def accepts_one_user(argument: bool) -> bool:
    return argument or os.environ.get("JAIL_ONE_USER") == "1"


async def require_real_users(opened: AsyncJail, image: Image, one_user: bool) -> None:
    """`opened` has root. With one user, a task's `su` or `chown` fails, and changes its score."""
    if opened.enforced["users"] == "real":
        if image.lost_owners:
            raise ProfileError(
                f"the image {image.name} was stored without its files' owners, which can change a "
                "score; import it again, or the base that it was built on"
            )
    elif not accepts_one_user(one_user):
        try:
            await opened.exists("/", user=1)
        except ProfileError as error:  # It names the cause and the fix.
            lack = str(error).partition(": ")[2]
        else:
            lack = "`jail doctor` prints the fix"
        raise SetupError(
            f"root would be the task's only user, which can change its score: {lack}. "
            "To accept that, set JAIL_ONE_USER=1, or pass one_user=true"
        )


def require_no_network(profile: Profile) -> None:
    if profile.reachable or profile.ports or profile.ask:
        raise ProfileError(f"the task has no network, but profile {profile.name} grants some")


async def _open_with_tracing(profile: Profile, options: Mapping[str, Any]) -> AsyncJail:
    tracing = [name for name in _TRACING if name not in profile.deny_syscalls]
    try:
        return await AsyncJail(profile, allow_syscall=tracing, **options)
    except SetupError as error:
        if "requires landlock" not in str(error):  # Only Landlock makes those calls safe.
            raise
    return await AsyncJail(profile, **options)


async def _make_dir(opened: AsyncJail, path: str) -> None:
    if not await opened.exists(path, user=0):  # It may be a read-only mount.
        await opened.make_dir(path, user=0)


def _healthcheck(service: Service, image: Image) -> Healthcheck:
    """Each setting comes from the service, or else from the image, or else from Docker."""
    given = filter(None, (service.healthcheck, image.healthcheck, _DOCKERS_HEALTHCHECK))
    chosen: list[Any] = [next(filter(None, values), 0) for values in zip(*given, strict=True)]
    check = Healthcheck(*chosen)
    if not is_health_test(check.test):  # A compose file's has been checked already.
        raise ProfileError(f"the HEALTHCHECK of {image.name} needs CMD or CMD-SHELL, and a command")
    return check


class Container:
    def __init__(self, opened: AsyncJail, directory: str, environment: Mapping[str, str]) -> None:
        self.jail, self.directory, self._environment = opened, directory, environment
        self._main: _MainProcess | None = None

    @classmethod
    async def create(
        cls, service: Service, image: Image, profile: Profile, *, one_user: bool, **options: Any
    ) -> Self:
        """As `docker create`: nothing runs yet. `options` are those of `Jail`."""
        options |= {
            "image": image.digest,
            "root": True,
            "image_user": service.user or image.user or "0",
            "cpus": service.cpus,
            "memory": service.memory,
            "processes": service.processes,
        }
        if service.shm_size and profile.tmp_size:
            options["tmp_size"] = max(service.shm_size, profile.tmp_size)
        # The task's files are its image's, whatever workspace the profile has.
        profile = dataclasses.replace(profile, workspace_mode="none", mount_at=None)
        opened = await _open_with_tracing(profile, options)
        directory = posixpath.join("/", service.working_dir or image.working_dir or "")
        try:
            await require_real_users(opened, image, one_user)
            await _make_dir(opened, directory)
        except BaseException:
            await asyncio.shield(opened.close())
            raise
        return cls(opened, directory, service.environment)

    async def start(self, service: Service, image: Image, idler: Sequence[str]) -> None:
        """As `docker compose up --wait`. `idler` is the harness's command for staying alive."""
        entrypoint, command = image.entrypoint, image.command
        if service.entrypoint is not None:
            entrypoint, command = service.entrypoint, ()
        argv = (*entrypoint, *(command if service.command is None else service.command))
        if not argv:
            raise ProfileError("the task's container has no command, so it would not start")
        if argv != tuple(idler):  # A jail stays open without that.
            process = await self.jail.spawn(
                argv,
                cwd=self.directory,
                env=self._environment,
                timeout="none",
                terminal=service.tty,
            )
            self._main = _MainProcess(process, service)
            await self._settle()
        if (check := _healthcheck(service, image)).test[0] != "NONE":
            await self._wait_until_healthy(check, image.shell or ("/bin/sh", "-c"))
        self.require_running()

    async def _settle(self) -> None:
        """Docker takes a moment to start, and tasks count on their entry point having used it."""
        deadline, used = time.monotonic() + _LONGEST_START, -1.0
        while time.monotonic() < deadline:
            before, used = used, (await self.jail.usage()).cpu_time
            if used - before < _PAUSE / 50:
                return
            await asyncio.sleep(_PAUSE)

    async def _wait_until_healthy(self, check: Healthcheck, shell: Sequence[str]) -> None:
        """For as long as Docker takes to call a container unhealthy."""
        command = (*shell, *check.test[1:]) if check.test[0] == "CMD-SHELL" else check.test[1:]
        deadline = time.monotonic() + check.start_period + check.interval * check.retries
        while (result := await self.run(command, timeout=check.timeout)).exit_code:
            if time.monotonic() > deadline:
                said = printable((result.stdout + result.stderr)[-_KEPT_OUTPUT:])
                failure = f"`{printable(command[-1])}` ended with status {result.exit_code}"
                raise SetupError(f"the task's container did not become healthy: {said or failure}")
            await asyncio.sleep(_PAUSE)

    def require_running(self) -> None:
        if self._main:
            self._main.require_running()

    async def make_dir(self, path: str) -> None:
        await _make_dir(self.jail, path)

    def path(self, given: str) -> str:
        return posixpath.join(self.directory, given)

    async def run(
        self,
        command: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        **more: Any,
    ) -> Result[str]:
        """As `docker exec`. `more` are the keywords of `Jail.run`."""
        self.require_running()
        variables = {**self._environment, **(env or {})}
        directory = self.path(cwd) if cwd else self.directory
        return await self.jail.run(command, text=True, cwd=directory, env=variables, **more)

    async def fork(self) -> Self:
        """Its files, and none of its processes."""
        return type(self)(await self.jail.fork(), self.directory, self._environment)

    async def close(self) -> None:
        await self.jail.close()
        if main := self._main:
            self._main = None
            await main.close()


class _MainProcess:
    """A container ends with it."""

    def __init__(self, process: AsyncProcess, service: Service) -> None:
        self._process, self._has_init, self._output = process, service.init, b""
        if not (service.tty or service.stdin_open):
            process.stdin.close()
        self._reading = asyncio.gather(*map(self._read, (process.stdout, process.stderr)))

    async def _read(self, stream: asyncio.StreamReader) -> None:
        while data := await stream.read(1 << 16):
            self._output = (self._output + data)[-_KEPT_OUTPUT:]

    def require_running(self) -> None:
        result = self._process.result
        # Without an init it is a container's pid 1, which an agent's `pkill` would not end.
        was_killed = result and result.status == "signaled" and result.exit_code - 128 in _KILLS
        if result and (self._has_init or not was_killed):
            said = " ".join([self._output.decode(errors="replace").strip(), *result.warnings])
            raise SetupError(
                f"the task's container has stopped, as its main process ended with status "
                f"{result.exit_code}: {printable(said)}"
            )

    async def close(self) -> None:
        await self._process.close()
        await self._reading
