"""The reference for Harbor: what its Docker environment does, in rootless podman's commands."""

import asyncio
import os
from collections import defaultdict

from harbor.environments.base import BaseEnvironment, ExecResult

PODMAN = ["podman", "--cgroup-manager=cgroupfs", "--events-backend=none", "--log-level=error"]
PODMAN += ["--storage-driver=overlay", "--runtime=runc"]  # crun refuses hybrid cgroups.
DOCKERS_CAPABILITIES = "AUDIT_WRITE,MKNOD,NET_RAW,SYS_CHROOT"  # Those that podman leaves out.
_building = defaultdict(asyncio.Lock)


async def podman(*words, check=True):
    process = await asyncio.create_subprocess_exec(
        *PODMAN,
        *map(str, words),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=os.environ | {"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}"},
    )
    output = (await process.communicate())[0].decode(errors="replace")
    if check and process.returncode:
        raise RuntimeError(f"podman {words}: {output}")
    return ExecResult(stdout=output, return_code=process.returncode)


async def _require(image, *making):
    async with _building[image]:
        if (await podman("image", "exists", image, check=False)).return_code:
            await podman(*making)


class PodmanEnvironment(BaseEnvironment):
    @staticmethod
    def type():
        return "reference"

    def _validate_definition(self):
        pass

    async def start(self, force_build):
        await _require("servers", "import", os.environ["TEST_SERVERS_TARBALL"], "servers")
        image = f"task-{self.environment_id}"
        build = ["build", "--pull=never", "--isolation=chroot", "--network=host", "--layers=false"]
        await _require(image, *build, f"--tag={image}", self.environment_dir)
        run = ["run", "--detach", "--network=none", "--pull=never"]
        run += [f"--cap-add={DOCKERS_CAPABILITIES}", f"--name={self.session_id}"]
        await podman(*run, image, "sh", "-c", "sleep infinity")
        await self.ensure_dirs(["/logs/agent", "/logs/verifier", "/logs/artifacts"])

    async def stop(self, delete):
        await podman("rm", "--force", "--time=0", self.session_id, check=False)

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        words = [f"--env={name}={value}" for name, value in (self._merge_env(env) or {}).items()]
        if cwd := cwd or self.task_env_config.workdir:
            words.append(f"--workdir={cwd}")
        if (user := self._resolve_user(user)) is not None:
            words.append(f"--user={user}")
        return await podman("exec", *words, self.session_id, "bash", "-c", command, check=False)

    async def upload_file(self, source_path, target_path):
        await podman("cp", "--archive=false", source_path, f"{self.session_id}:{target_path}")

    async def upload_dir(self, source_dir, target_dir):
        await self.upload_file(f"{source_dir}/.", target_dir)

    async def download_file(self, source_path, target_path):
        await podman("cp", f"{self.session_id}:{source_path}", target_path)

    async def download_dir(self, source_dir, target_dir):
        await self.download_file(f"{source_dir}/.", target_dir)
