"""An environment for Harbor: `harbor run --env jail.agents.harbor:JailEnvironment`."""

import contextlib
import posixpath
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from jail import AsyncJail, Profile, Transfer
from jail.agents import adapting
from jail.errors import ProfileError, SetupError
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

    from jail.agents import harbor_task

__all__ = ["JailEnvironment"]

_OUTSIDE_THE_LAYER = ("/tmp", "/var/tmp", "/dev/shm")


class _Options(EnvironmentOptions):
    """What `--ek NAME=VALUE` sets."""

    profile: str = "task"
    fork: bool = True
    ignore_users: bool = False


class JailEnvironment(BaseEnvironment):
    """Runs a trial in a jail on the task's image, and grades it in a fork."""

    options_model = _Options
    _opened: AsyncJail | None = None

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
    def _jail(self) -> AsyncJail:
        if self._opened is None:
            raise SetupError("the environment is not running")
        return self._opened

    async def start(self, force_build: bool) -> None:
        task, profile = self.task_env_config, Profile.load(self.options.profile)
        image = harbor_task.image(self.environment_dir, task.docker_image, force_build)
        self._workdir: str = task.workdir or image.working_dir or "/"
        self._opened = await AsyncJail(
            profile,
            image=image.name,
            root=True,
            scratch=True,
            timeout="none",  # Harbor times each phase.
            cpus=self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            memory=_bytes(self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)),
            disk=_bytes(task.storage_mb),
            allow_host=harbor_task.hosts(self.network_policy, profile, self.logger),
            mount=[harbor_task.mount(each) for each in self._host_mounts],
            task_id=self.session_id[:200],
        )
        self.logger.debug("jail %s enforces %s", self._jail.id, self._jail.enforced)
        for path in (self._workdir, *self._mount_targets(writable_only=True)):
            if not await self._jail.exists(path):
                await self._jail.make_dir(path)
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if self._opened is not None:
            await self._opened.close()

    @contextlib.contextmanager
    def with_default_user(self, user: str | int | None) -> Iterator[None]:
        """Harbor enters this during set-up, so a task for another user fails before its agent."""
        self._check_user(user)
        with super().with_default_user(user):
            yield

    def _check_user(self, user: str | int | None) -> None:
        if user not in (None, "root", 0, "0") and not self.options.ignore_users:
            raise ProfileError(
                f"cannot run as {user!r}: a jail has one user, root. If the task does not depend "
                "on keeping users apart, pass --ek ignore_users=true"
            )

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        self._check_user(self._resolve_user(user))
        result = await self._jail.run(
            ["bash", "-c", command],
            text=True,
            cwd=self._absolute(cwd or "."),
            env=self._merge_env(env),
            timeout=timeout_sec or None,
            on_stdout=self._streaming("stdout"),
            on_stderr=self._streaming("stderr"),
        )
        if result.aborted:
            raise SetupError(f"the jail failed: {'; '.join(result.warnings)}")
        if result.status == "not_found":
            raise SetupError(f"Harbor needs bash in the image: {'; '.join(result.warnings)}")
        if result.status == "timeout":  # As Harbor's Docker environment reports it.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        if remarks := adapting.remarks(result):  # Harbor drops the output of many commands.
            self.logger.debug("%s", remarks.lstrip())
        if result.truncated:
            remarks += "\njail: the output was cut"
        stderr = result.stderr + remarks
        return ExecResult(stdout=result.stdout, stderr=stderr, return_code=result.exit_code)

    def _streaming(self, stream: str) -> Callable[[str], Awaitable[None]] | None:
        if (callback := self._output_callback()) is None:
            return None
        return lambda text: callback(text, stream)

    def _absolute(self, path: str) -> str:
        return posixpath.join(self._workdir, path)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        self._warn(await self._jail.upload(source_path, self._absolute(target_path)))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        # An environment is not told of phases, but Harbor's verifier begins by bringing the tests.
        if self.options.fork and target_dir == str(EnvironmentPaths.tests_dir):
            await self._go_on_in_a_fork()
        await self.upload_file(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        self._warn(await self._jail.download(self._absolute(source_path), target_path))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.download_file(source_dir, target_dir)

    async def _go_on_in_a_fork(self) -> None:
        """Keep the agent's files, and end its processes before any test is there to be read."""
        parent = self._jail
        if running := (await parent.usage()).processes:
            self.logger.warning(
                "grading without the %d processes that the agent left running; "
                "if the tests need them, pass --ek fork=false",
                running,
            )
        self._opened = await parent.fork()
        try:
            for path in _OUTSIDE_THE_LAYER:
                await self._carry_over(parent, path)
        finally:
            await parent.close()
        # Harbor has removed these once, but a process of the agent's could write them again.
        for reward in (EnvironmentPaths.reward_text_path, EnvironmentPaths.reward_json_path):
            await self._jail.remove(str(reward), recursive=True, missing_ok=True)

    async def _carry_over(self, parent: AsyncJail, path: str) -> None:
        if not await parent.list_dir(path):
            return
        with tempfile.TemporaryDirectory(prefix="jail-harbor-") as between:
            copy, most = f"{between}/copy", parent.profile.tmp_size or "16G"
            self._warn(await parent.download(path, copy, max_size=most))
            self._warn(await self._jail.upload(copy, path))

    def _warn(self, transfer: Transfer) -> None:
        if transfer.skipped:
            self.logger.warning("not copied: %.2000s", printable(str(transfer.skipped)))


def _bytes(megabytes: int | None) -> int | None:
    return None if megabytes is None else megabytes << 20
