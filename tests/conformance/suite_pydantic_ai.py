"""Pydantic AI's WorkspaceBackendSuite with every optional rule, and what it does not cover."""

import gc

import anyio
import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.test import TestModel as Model
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
)
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite
from support import marker, sleeping

import jail
from jail.agents.pydantic_ai import JailWorkspace, JailWorkspaceBackend

CANNOT_PASS = {}


@pytest.fixture(scope="module")
async def fresh_backend():
    made = []

    def make():
        made.append(JailWorkspaceBackend(idle="5m"))
        return made[-1]

    yield make
    for backend in made:
        await backend.stop()


class TestJailWorkspace(WorkspaceBackendSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, fresh_backend):
        return fresh_backend()

    @pytest.fixture(scope="class")
    @classmethod
    def fresh_backend(cls, fresh_backend):
        return fresh_backend

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: JailWorkspaceBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return lambda backend: JailWorkspaceBackend(ref=backend.ref).stop()


async def test_a_conversation_goes_on_in_its_jail():
    agent = Agent(Model(), capabilities=[JailWorkspace(idle="5m")])
    refs, outputs = [], []

    @agent.tool
    async def count(ctx: RunContext) -> str:
        done = await ctx.workspace.run("echo x >> log; wc -l < log", shell=True)
        refs.append(ctx.workspace.ref)
        outputs.append(done.stdout)
        return done.stdout

    try:
        await agent.run("Count.")
        await agent.run("Count.", workspace=refs[0])
        await agent.run("Count.")
    finally:
        for ref in refs:
            await JailWorkspaceBackend(ref=ref).stop()
    assert outputs == ["1\n", "2\n", "1\n"]


def test_a_ref_from_history_cannot_name_one_of_the_users_jails():
    def offered(name):
        return JailWorkspace().get_workspace(None, ref=WorkspaceRef(provider="jail", id=name))

    assert offered("work") is None and offered("pydantic-ai-" + "0" * 32)


async def test_a_cancelled_start_keeps_its_ref(fresh_backend):
    backend = fresh_backend()
    with anyio.move_on_after(0.02) as scope:
        await backend.run(["true"])
    assert scope.cancelled_caught and await JailWorkspaceBackend(ref=backend.ref).exists("/tmp")


async def test_a_server_outlives_the_backend_that_started_it(fresh_backend):
    mark, first = marker(), fresh_backend()
    await first.working_dir()
    await JailWorkspaceBackend(ref=first.ref).run(f"setsid sleep {mark} &", shell=True)
    gc.collect()
    await first.run(["sleep", "0.3"])
    assert sleeping(mark)
    await first.stop()
    assert not sleeping(mark)


async def test_the_profile_applies(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "key").write_text("canary")
    (tmp_path / "outside").write_text("canary")
    (project / "link").symlink_to(tmp_path / "outside")
    with jail.Jail("dev", project, hide=["key"], timeout=1, max_output="1K") as j:
        workspace = Workspace(JailWorkspaceBackend.of(j))
        assert [entry.name for entry in await workspace.list_dir(".")] == ["key", "link"]
        for name in ("key", "link"):
            with pytest.raises(PermissionError):
                await workspace.read_bytes(name)
        with pytest.raises(WorkspaceTimeoutError):
            await workspace.run(["sleep", "30"], timeout=60)
        with pytest.raises(WorkspaceOutputLimitError):
            await workspace.run(["seq", "10000"])
    with jail.Jail("dev", project, read=[tmp_path / "outside"]) as j:
        assert await Workspace(JailWorkspaceBackend.of(j)).read_bytes("link") == b"canary"
