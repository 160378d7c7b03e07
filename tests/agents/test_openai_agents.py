"""The real OpenAI Agents SDK, driven by a scripted model."""

import asyncio
import importlib.util
import io
import json
import tarfile
from pathlib import Path

import pytest
from support import need

import jail

POLICY = "refused by the jail's policy"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    need(importlib.util.find_spec("agents"), "agent-jail[openai-agents]")


def client(opened):
    from jail.agents.openai_agents import JailSandboxClient

    return JailSandboxClient(opened)


def shell(cmd, **more):
    from agents.testing import function_call

    return function_call("exec_command", {"cmd": cmd, **more}, call_id="")


def patch(body):
    from openai.types.responses import ResponseCustomToolCall

    text = f"*** Begin Patch\n{body}\n*** End Patch\n"
    return ResponseCustomToolCall(
        type="custom_tool_call", name="apply_patch", input=text, call_id=""
    )


async def converse(sandbox, *calls, **options):
    """Has a model make these tool calls in turn, and returns what it was told."""
    from agents import RunConfig, Runner
    from agents.sandbox import SandboxAgent
    from agents.testing import ScriptedModel, assistant_message

    script = [[call.model_copy(update={"call_id": f"call{n}"})] for n, call in enumerate(calls)]
    model = ScriptedModel([*script, [assistant_message("Done.")]])
    config = RunConfig(sandbox=sandbox, tracing_disabled=True)
    result = await Runner.run(SandboxAgent("A", model=model, **options), "Go.", run_config=config)
    return [str(item.output) for item in result.new_items if item.type == "tool_call_output_item"]


def act(opened, *calls, **options):
    return asyncio.run(converse({"client": client(opened)}, *calls, **options))


def test_an_agent_edits_and_runs_what_the_manifest_made(ws, home):
    from agents.sandbox import Manifest
    from agents.sandbox.entries import Dir, File

    manifest = Manifest(
        entries={"src": Dir(children={"a.py": File(content=b"print(6 * 6)\n")})},
        environment={"value": {"WORD": "hello"}},
    )
    with jail.Jail("dev") as j:
        *_, ran, path = act(
            j,
            patch("*** Update File: src/a.py\n@@\n-print(6 * 6)\n+print(6 * 7)"),
            patch("*** Add File: new/b.txt\n+b\n*** Delete File: README.md"),
            shell("python3 a.py; echo $WORD >&2; exit 3", workdir="src"),
            shell("echo $PATH"),
            default_manifest=manifest,
        )
        assert path.endswith(j.run(["sh", "-c", "echo $PATH"], text=True).stdout)
    assert "code 3" in ran and "42\nhello" in ran
    assert (ws / "new/b.txt").read_text().strip() == "b" and not (ws / "README.md").exists()
    assert not list(home.rglob("*.tar"))


def test_a_secret_is_refused_unless_granted(ws, secret):
    (ws / "link").symlink_to(secret)
    calls = shell("cat link"), patch("*** Update File: link\n@@\n-canary-secret\n+changed")
    with jail.Jail("dev") as j:
        assert "canary-secret" not in "".join(act(j, *calls))
    assert secret.read_text() == "canary-secret"
    with jail.Jail("dev", write=[secret.parent]) as j:
        assert "canary-secret" in act(j, *calls)[0]
    assert secret.read_text().strip() == "changed"


def test_a_refusal_is_told_as_policy(ws, profile):
    edit = patch("*** Update File: README.md\n@@\n-TODO: write\n+done")
    with jail.Jail(profile('workspace.protect = ["README.md"]')) as j:
        assert f"{POLICY}: cannot write {ws}/README.md" in act(j, edit)[0]
    with jail.Jail("dev", hide=["README.md"]) as j:
        assert f"{POLICY}: cannot read {ws}/README.md" in act(j, edit)[0]
    with jail.Jail("dev") as j:
        assert POLICY not in act(j, edit)[0]
    assert (ws / "README.md").read_text() == "done\n"


def test_a_model_can_shorten_the_timeout_but_not_lengthen_it():
    with jail.Jail("dev", timeout=1.5) as j:
        calls = [shell("sleep 30", yield_time_ms=each) for each in (10**15, 200, 0)]
        longer, shorter, zero = act(j, *calls)
    assert "limit of 1.5s" in longer and "timed out after 0.2" in shorter and "timed out" in zero


def test_bad_input_and_long_output_are_answers():
    with jail.Jail("dev", max_output=1000) as j:
        nul, absent, long = act(j, shell("echo \0"), shell("true", shell="nosh"), shell("seq 9999"))
    assert "NUL" in nul and "nosh: not found" in absent and "the output was cut" in long


def test_a_manifest_cannot_widen_the_profile(ws):
    from agents.sandbox import Manifest, SandboxPathGrant
    from agents.sandbox.entries import Dir, File, LocalDir, LocalFile

    with jail.Jail("dev", hide=["README.md"]) as j:
        for fields, message in [
            ({"entries": {"a": LocalFile(src=Path("README.md"))}}, "LocalFile reaches outside"),
            ({"entries": {"a": Dir(children={"b": LocalDir(src=Path())})}}, "LocalDir reaches"),
            ({"extra_path_grants": (SandboxPathGrant(path=str(ws.parent)),)}, "extra_path_grants"),
            ({"users": [{"name": "admin"}]}, "users"),
            ({"root": str(ws.parent)}, "workspace.mount_at"),
        ]:
            with pytest.raises(jail.ProfileError, match=message):
                act(j, default_manifest=Manifest(**fields))
        with pytest.raises(jail.ProfileError, match="users"):
            act(j, run_as="admin")
        assert not (ws / "a").exists()
        act(j, default_manifest=Manifest(entries={"a": File(content=b"a")}))
    assert (ws / "a").read_text() == "a"


def test_a_capability_cannot_add_a_host_file_to_a_live_session(ws):
    from agents.sandbox.capabilities import Capability
    from agents.sandbox.entries import File, LocalFile

    async def add(entry):
        class Adding(Capability):
            type: str = "adding"

            def process_manifest(self, manifest):
                return manifest.model_copy(update={"entries": {"a": entry}})

        async with jail.AsyncJail("dev") as j, await client(j).create() as session:
            await converse({"session": session}, capabilities=[Adding()])

    with pytest.raises(jail.ProfileError, match="LocalFile"):
        asyncio.run(add(LocalFile(src=Path("README.md"))))
    assert not (ws / "a").exists()
    asyncio.run(add(File(content=b"a")))
    assert (ws / "a").read_text() == "a"


def test_resuming_keeps_the_workspace_as_it_is(ws):
    from agents.sandbox import Manifest
    from agents.sandbox.entries import File

    async def main():
        with jail.Jail("dev") as j:
            manifest = Manifest(entries={"a": File(content=b"first")})
            async with await client(j).create(manifest=manifest) as session:
                assert await session.running()
            assert not await session.running()
            saved = json.dumps(client(j).serialize_session_state(session.state))
        (ws / "a").write_text("edited since")
        with jail.Jail("dev") as j:
            state = client(j).deserialize_session_state(json.loads(saved))
            state.exposed_ports = (22,)
            assert (await client(j).resume(state)).state.exposed_ports == ()
            return await converse(
                {"client": client(j), "session_state": state}, shell("cat a *.md")
            )

    assert "edited sinceTODO" in asyncio.run(main())[0]


def test_an_archive_holds_what_the_jail_sees(ws, tmp_path):
    (ws / "key").write_text("canary-secret")
    (other := tmp_path / "other").mkdir()

    async def main():
        with jail.Jail("dev", hide=["key"]) as j, jail.Jail("dev", other) as second:
            archive = (await (await client(j).create()).persist_workspace()).read()
            await (await client(second).create()).hydrate_workspace(io.BytesIO(archive))
            return archive

    archive = asyncio.run(main())
    assert tarfile.is_tarfile(io.BytesIO(archive)) and b"canary-secret" not in archive
    assert (other / "README.md").read_text() == "TODO: write\n"


def test_only_published_ports_are_exposed(listener):
    from agents.sandbox.errors import ExposedPortUnavailableError

    port = listener.getsockname()[1]
    listener.close()

    async def resolve(**options):
        with jail.Jail("dev", **options) as j:
            return await (await client(j).create()).resolve_exposed_port(port)

    assert asyncio.run(resolve(publish=[port])).url_for("http") == f"http://127.0.0.1:{port}/"
    with pytest.raises(ExposedPortUnavailableError):
        asyncio.run(resolve())


def test_a_snapshot_that_would_be_restored_is_refused(tmp_path):
    from agents.sandbox.snapshot import LocalSnapshot

    with jail.Jail("dev") as j, pytest.raises(jail.ProfileError, match="not snapshotted"):
        asyncio.run(client(j).create(snapshot=LocalSnapshot(id="a", base_path=tmp_path)))
