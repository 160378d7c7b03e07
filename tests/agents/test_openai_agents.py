"""The real OpenAI Agents SDK, driven by a scripted model."""

import asyncio
import importlib.util
import io
import json
import os
import tarfile
from pathlib import Path

import images
import psutil
import pytest
from support import eventually, marker, need, sleeping

import jail

POLICY = "refused by the jail's policy"


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    need(importlib.util.find_spec("agents"), "agent-jail[openai-agents]")


def client(opened, **options):
    from jail.agents.openai_agents import JailSandboxClient

    return JailSandboxClient(opened, **options)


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


def in_session(work, profile="dev", **options):
    async def main():
        async with jail.AsyncJail(profile, **options) as j, await client(j).create() as session:
            return await work(session)

    return asyncio.run(main())


def test_a_model_talks_to_a_terminal(monkeypatch):
    from agents.sandbox.session import pty_types
    from agents.testing import function_call

    def typed(chars):
        arguments = {"session_id": 1234, "chars": chars, "yield_time_ms": 30_000}
        return function_call("write_stdin", arguments, call_id="")

    monkeypatch.setattr(pty_types, "allocate_pty_process_id", lambda used: 1234)
    script = "test -t 0 && read n && echo got $((n * 7)); exit 3"
    with jail.Jail("dev") as j:
        started, answered, late, bad = act(
            j,
            shell(script, tty=True, yield_time_ms=0),
            typed("6\n"),
            typed("7\n"),
            shell("echo \0", tty=True),
        )
    assert "running with session ID 1234" in started
    assert "got 42" in answered and "code 3" in answered
    assert "write_stdin failed" in late and "NUL" in bad


def test_a_terminal_keeps_to_the_profiles_limits():
    async def work(session):
        return await session.pty_exec_start("yes", tty=True, yield_time_s=30, timeout=1000)

    update = in_session(work, timeout=1, max_output=1000)
    assert update.process_id is None and len(update.output) < 2000
    assert b"output was cut" in update.output and b"limit of 1s" in update.output


def test_terminals_end_with_their_session_and_leave_no_descriptor():
    mark = marker()

    async def main():
        async with jail.AsyncJail("dev") as j:
            await j.run(["true"])
            before = psutil.Process().num_fds()
            async with await client(j).create() as session:
                await session.pty_exec_start(f"sleep {mark}", tty=True, yield_time_s=0)
                assert eventually(lambda: sleeping(mark))
                left = await session.pty_exec_start("trap '' HUP; sleep 60 & echo hi", tty=True)
                assert (left.exit_code, left.output.strip()) == (0, b"hi")
            assert eventually(lambda: not sleeping(mark))
            await asyncio.sleep(0)
            assert eventually(lambda: psutil.Process().num_fds() <= before, 5)

    asyncio.run(main())


def test_file_operations_need_no_program(ws, profile):
    from agents.sandbox.errors import ExecNonZeroError

    async def main(j):
        session = await client(j).create()
        await session.mkdir("a/b", parents=True)
        await session.mv("README.md", "a/two\nlines")
        listed = [(entry.path, entry.kind.value) for entry in await session.ls("a")]
        assert listed == [(f"{ws}/a/b", "directory"), (f"{ws}/a/two\nlines", "file")]
        for failing in (session.mkdir("a"), session.rm("a"), session.mv("a", "c"), session.ls("c")):
            with pytest.raises(ExecNonZeroError):
                await failing
        with pytest.raises(ExecNonZeroError, match=POLICY):
            await session.rm("kept")
        await session.rm("a", recursive=True)
        await session.rm("a", recursive=True)

    (ws / "kept").touch()
    with jail.Jail(profile('exec.allow = ["true"]\nworkspace.protect = ["kept"]')) as j:
        assert j.run(["mkdir", "a"]).status == "denied"
        asyncio.run(main(j))
    assert os.listdir(ws) == ["kept"]


def test_a_free_port_is_exposed_by_the_hosts_number():
    async def main(j):
        return await (await client(j).create()).resolve_exposed_port(8000)

    with jail.Jail("dev", publish=["0:8000"]) as j:
        assert asyncio.run(main(j)).port == j.published[8000] != 8000


@pytest.fixture
def store(tmp_path):
    from agents.sandbox.snapshot import LocalSnapshotSpec

    return LocalSnapshotSpec(base_path=tmp_path / "snapshots")


def visit(store, script, saved=None, **options):
    """Runs a script in a new jail's session. Returns its output, and the state as saved."""
    from agents.sandbox import Manifest
    from agents.sandbox.entries import File

    async def main(ours):
        if saved:
            session = await ours.resume(ours.deserialize_session_state(saved))
        else:
            session = await ours.create(manifest=Manifest(entries={"a": File(content=b"first")}))
        try:
            await session.start()
            output = (await session.exec(script)).stdout.decode()
        finally:
            await session.aclose()
        return output, json.loads(json.dumps(ours.serialize_session_state(session.state)))

    with jail.Jail("task", **options) as j:
        return asyncio.run(main(client(j, snapshots=store)))


@pytest.mark.parametrize("on_image", [False, True])
def test_a_session_resumes_from_its_snapshot_in_another_jail(store, on_image):
    options = {"image": images.tiny()} if on_image else {}
    _, saved = visit(store, "rm a; echo 'echo ran' >s; chmod +x s; ln -s s link", **options)
    assert visit(store, "ls; ./link; rm s", saved, **options)[0] == "link\ns\nran\n"
    assert visit(store, "ls", saved, **options)[0] == "link\n"
    with pytest.raises(jail.ProfileError, match="snapshots="):
        visit(None, "ls", saved, **options)


def test_without_snapshots_a_new_scratch_workspace_gets_the_manifest_again():
    _, saved = visit(None, "echo edited >a")
    assert visit(None, "cat a", saved)[0] == "first"


def test_the_runner_stores_a_snapshot_and_starts_from_one(store):
    with jail.Jail("task") as j:
        asyncio.run(converse({"client": client(j, snapshots=store)}, shell("echo kept >a")))
    [stored] = store.base_path.iterdir()
    with jail.Jail("task") as j:
        j.write_file("stale\nname", "")
        sandbox = {"client": client(j, snapshots=store), "snapshot": store.build(stored.stem)}
        assert asyncio.run(converse(sandbox, shell("ls; cat a")))[0].endswith("Output:\na\nkept\n")
    with jail.Jail("dev") as j, pytest.raises(jail.ProfileError, match="scratch=True"):
        client(j, snapshots=store)


def test_restoring_cannot_empty_a_host_directory(store, secret):
    with jail.Jail("task") as j:
        mount = f"{secret.parent}:{j.workspace}/data:rw"
    with pytest.raises(jail.ProfileError, match="no writable grant"):
        visit(store, "true", mount=[mount])


def test_saved_state_cannot_name_a_host_path(store, secret):
    private = secret.with_name("private.tar")
    private.write_bytes(content := images.layer(images.entry("a", b"canary-secret")))
    _, saved = visit(store, "true")
    saved["snapshot"] |= {"base_path": str(secret.parent), "id": "private"}
    assert visit(store, "cat a", saved)[0] == "first" and private.read_bytes() == content
    (store.base_path / "private.tar").write_bytes(content)
    assert visit(store, "cat a", saved)[0] == "canary-secret"
    saved["snapshot"]["id"] = "../outside/private"
    with pytest.raises(jail.ProfileError, match="snapshot's id"):
        visit(store, "cat a", saved)


def test_a_hostile_snapshot_stays_in_the_jail_and_a_failed_one_is_kept(store, secret):
    from agents.sandbox.errors import ExecNonZeroError

    _, saved = visit(store, "true")
    [stored] = store.base_path.iterdir()
    hostile = images.layer(
        images.symlink("out", secret.parent),
        images.entry("out/secret", b"changed"),
        images.entry(f"../../../..{secret}", b"changed"),
        images.hard_link("second", secret),
    )
    stored.write_bytes(hostile)
    with pytest.raises(ExecNonZeroError):
        visit(store, "true", saved)
    assert secret.read_text() == "canary-secret" and stored.read_bytes() == hostile


def test_an_endless_snapshot_is_refused(monkeypatch):
    monkeypatch.setattr("jail.agents.openai_session._MAX_ARCHIVE", 4 << 20)
    with open("/dev/zero", "rb") as endless, pytest.raises(jail.ProfileError, match="4 MiB"):
        in_session(lambda session: session.hydrate_workspace(endless))


def test_ls_names_the_owner_that_a_command_sees():
    async def main(j):
        session = await client(j).create()
        (entry,) = await session.ls("README.md")
        seen = j.run(["stat", "-c", "%u %g", "README.md"], text=True).stdout
        assert [entry.owner, entry.group] == seen.split()

    with jail.Jail("dev") as j:
        asyncio.run(main(j))
