"""An environment for Harbor: `harbor run --env jail.agents.harbor:JailEnvironment`."""

import asyncio
import contextlib
import posixpath
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from jail import Profile, Reason, Result, Transfer
from jail.agents import adapting
from jail.errors import DeniedError, ProfileError, SetupError
from jail.text import printable

with adapting.extra("harbor", "harbor"):
    from harbor.environments.base import BaseEnvironment, ExecResult
    from harbor.environments.capabilities import (
        EnvironmentCapabilities,
        EnvironmentResourceCapabilities,
    )
    from harbor.environments.options import EnvironmentOptions
    from harbor.models.trial.config import ResourceMode
    from harbor.models.trial.paths import EnvironmentPaths

    from jail.agents import harbor_task, task_images
    from jail.agents.compose import Service
    from jail.agents.container import Container

__all__ = ["JailEnvironment"]

_ROOT = 0  # `docker cp` acts as root, whoever runs the commands.
_UNSTARTED = 126  # As `docker exec` has it.
_MOST_ENTRIES = 2_000_000
# For each trial's directory, why an artifact is missing. Harbor would grade without it.
_too_large: dict[Path, str] = {}


class _Options(EnvironmentOptions):
    """What `--ek NAME=VALUE` sets."""

    profile: str = "task"
    fork: bool = False
    one_user: bool = False
    build_hosts: tuple[str, ...] = task_images.ANY_PUBLIC_HOST


class JailEnvironment(BaseEnvironment):
    """Runs a trial in a jail, as Harbor's Docker environment would in a container."""

    options_model = _Options
    _opened: Container | None = None

    @staticmethod
    def type() -> str:
        return "jail"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """Harbor itself refuses a task that needs any other, such as GPUs."""
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    def _validate_definition(self) -> None:
        """Left to `start`, where a refusal fails one trial and not the whole job."""

    @property
    def _container(self) -> Container:
        if self._opened is None:
            raise SetupError("the environment is not running")
        return self._opened

    def _service(self, force_build: bool, profile: Profile) -> Service:
        base = Service(
            image=self.task_env_config.docker_image,
            command=harbor_task.IDLER,
            environment=self._startup_env(),
            cpus=self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            memory=_bytes(self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)),
        )
        return harbor_task.service(self.environment_dir, base, force_build, profile)

    async def start(self, force_build: bool) -> None:
        if problem := _too_large.pop(self.trial_paths.trial_dir, None):
            raise SetupError(f"the verifier would lack some of the agent's files: {problem}")
        profile = Profile.load(self.options.profile)
        service = self._service(force_build, profile)
        hosts = harbor_task.hosts(self.network_policy, service, profile, self.logger)
        mounts = [harbor_task.mount(each) for each in self._host_mounts]
        image = await task_images.image_of(service, self.options.build_hosts, self.logger.debug)
        self._commands: set[asyncio.Future[Result[str]]] = set()
        self._opened = container = await Container.create(
            service,
            image,
            profile,
            one_user=self.options.one_user,
            timeout="none",  # Harbor times each phase.
            disk=_bytes(self.task_env_config.storage_mb),
            allow_host=hosts,
            mount=mounts,
            task_id=self.session_id[:200],
        )
        self.logger.debug("jail %s enforces %s", container.jail.id, container.jail.enforced)
        await container.start(service, image, harbor_task.IDLER)
        await self._make_directories()
        await self._upload_environment_dir_after_start()

    async def _make_directories(self) -> None:
        """The working directory, and those for logs, which every user may write."""
        await self._container.make_dir(self._absolute(""))
        of_the_host = {each["target"] for each in self._host_mounts}
        logs = [path for path in self._mount_targets() if path not in of_the_host]
        if (made := await self.ensure_dirs(logs)) and made.return_code:
            raise SetupError(f"cannot make the directories for logs: {printable(made.stderr)}")

    async def stop(self, delete: bool) -> None:
        if self._opened is not None:
            await self._opened.close()

    @contextlib.contextmanager
    def with_default_user(self, user: str | int | None) -> Iterator[None]:
        """Harbor enters this during set-up, so a task for another user fails before its agent."""
        self._require_user(user)
        with super().with_default_user(user):
            yield

    def _require_user(self, user: str | int | None) -> None:
        """Raises ProfileError if the host's lack of real users is in the way."""
        opened = self._opened.jail if self._opened else None
        if user is not None and opened and not opened.closed and opened.enforced["users"] != "real":
            opened.blocking.exists("/", user=user)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        self._require_user(user := self._resolve_user(user))
        try:
            result = await self._run(command, cwd, env, timeout_sec, user)
        except ProfileError as error:  # Such as a user that the image lacks.
            return ExecResult(stdout="", stderr=f"jail: {error}", return_code=_UNSTARTED)
        if result.aborted:
            raise SetupError(f"the jail failed: {'; '.join(result.warnings)}")
        if result.status == "not_found":
            raise SetupError(f"Harbor needs bash in the image: {'; '.join(result.warnings)}")
        if remarks := adapting.remarks(result):  # Harbor drops the output of many commands.
            self.logger.debug("%s", remarks.lstrip())
        if result.truncated:
            remarks += "\njail: the output was cut"
        stderr = result.stderr + remarks
        return ExecResult(stdout=result.stdout, stderr=stderr, return_code=result.exit_code)

    async def _run(
        self,
        command: str,
        cwd: str | None,
        env: dict[str, str] | None,
        timeout_sec: int | None,
        user: str | int | None,
    ) -> Result[str]:
        """As under Docker, a timeout ends only the wait: the tests may need the agent's server."""
        callback, is_awaited = self._output_callback(), True

        def streaming(stream: str) -> Callable[[str], Awaitable[None] | None] | None:
            return (
                (lambda text: callback(text, stream) if is_awaited else None) if callback else None
            )

        running = asyncio.ensure_future(
            self._container.run(
                ["bash", "-c", command],
                cwd=self._absolute(cwd or "."),
                env=self._merge_env(env),
                user=user,
                on_stdout=streaming("stdout"),
                on_stderr=streaming("stderr"),
            )
        )
        self._commands.add(running)
        running.add_done_callback(self._forget)
        try:
            if not (await asyncio.wait([running], timeout=timeout_sec or None))[0]:
                raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        finally:
            is_awaited = False
        return running.result()

    def _forget(self, command: asyncio.Future[Result[str]]) -> None:
        self._commands.discard(command)
        if not command.cancelled():
            command.exception()  # Marks it as seen.

    def _absolute(self, path: str) -> str:
        start = self._container.path(self.task_env_config.workdir or "")
        return posixpath.join(start, path)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        target = self._absolute(target_path)
        self._warn(await self._container.jail.upload(source_path, target, user=_ROOT))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        # An environment is not told of phases, but Harbor's verifier begins by bringing the tests.
        if self.options.fork and target_dir == str(EnvironmentPaths.tests_dir):
            await self._go_on_in_a_fork()
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        opened = self._container.jail
        try:
            transfer = await opened.download(
                self._absolute(source_path),
                target_path,
                max_size=opened.profile.disk or "none",
                max_entries=_MOST_ENTRIES,
                as_is=True,
                user=_ROOT,
            )
        except DeniedError as error:
            if error.reason is Reason.TOO_LARGE:
                _too_large[self.trial_paths.trial_dir] = str(error)
            raise
        self._warn(transfer)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(f"{source_dir}/", target_dir)  # The slash merges.

    async def _go_on_in_a_fork(self) -> None:
        """Keep the agent's files, and end its processes before any test is there to be read."""
        parent = self._container
        if running := (await parent.jail.usage()).processes:
            self.logger.warning("grading in a fork, without %d running processes", running)
        self._opened = await parent.fork()
        await parent.close()
        # Harbor has removed these once, but a process of the agent's could write them again.
        for reward in (EnvironmentPaths.reward_text_path, EnvironmentPaths.reward_json_path):
            await self._opened.jail.remove(str(reward), recursive=True, missing_ok=True, user=_ROOT)

    def _warn(self, transfer: Transfer) -> None:
        if transfer.skipped:
            self.logger.warning("not copied: %.2000s", printable(str(transfer.skipped)))


def _bytes(megabytes: int | None) -> int | None:
    return None if megabytes is None else megabytes << 20
