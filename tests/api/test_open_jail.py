import asyncio
import dataclasses
import json
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PYTHON, eventually, holding, make_repository, marker, sleeping, without_notes

import jail
from jail.owner import watching

TOUCH = "import time; data = b'x' * (300 << 20); time.sleep(5)"


@pytest.fixture
def j():
    with jail.Jail("dev") as opened:
        yield opened


def sh(j, script, **more):
    return j.run(["sh", "-c", script], text=True, **more)


def test_files_and_background_servers_persist(j):
    sh(j, "echo kept > /tmp/a; (while echo chatter; do echo >> ~/ticks; sleep 0.05; done) &")
    assert sh(j, "cat /tmp/a").stdout == "kept\n"
    assert eventually(lambda: sh(j, "cat ~/ticks").stdout.count("\n") > 5)


def test_overrides_are_for_one_command(j, ws):
    (ws / "sub").mkdir()
    script = "pwd; echo $A; cat"
    assert sh(j, script, cwd="sub", env={"A": "1"}, input="in").stdout == f"{ws}/sub\n1\nin"
    assert sh(j, script).stdout == f"{ws}\n\n"


def test_a_timeout_ends_that_tree_and_no_other(j):
    kept, doomed = marker(), marker()
    sh(j, f"setsid sleep {kept} >/dev/null 2>&1 &")
    script = (
        f"(setsid sleep {doomed} &); env -i bash -c 'ulimit -x 5; setsid sleep {doomed}' & wait"
    )
    assert sh(j, script, timeout=0.5).status == "timeout"
    assert not holding(doomed) and sleeping(kept)
    j.close()
    assert not holding(kept)


def test_the_memory_limit_ends_that_tree_and_no_other():
    kept, doomed = marker(), marker()
    with jail.Jail("dev", memory="128M") as j:
        other = j.spawn(["sleep", kept])
        result = sh(j, f'sleep {doomed} & {PYTHON} -c "{TOUCH}"; sleep 20')
        assert result.status == "memory" and not holding(doomed)
        assert other.poll() is None and sh(j, "echo usable").stdout == "usable\n"


def test_a_command_that_forks_to_the_limit_leaves_the_jail_usable():
    code = """
import os, time
for _ in range(8):
    try: os.fork(); os.setsid()
    except OSError: pass
time.sleep(30)
"""
    with jail.Jail("dev", processes=30) as j:
        assert j.run([PYTHON, "-c", code], timeout=1.5).status == "timeout"
        assert eventually(lambda: sh(j, "echo /proc/[0-9]*").stdout.count("/proc") == 3)


def test_spawn_streams(j):
    with j.spawn(["cat"]) as process:
        for line in (b"one\n", b"two\n"):
            process.stdin.write(line)
            assert process.stdout.readline() == line
        with pytest.raises(TimeoutError):
            process.wait(0.05)
        process.stdin.close()
        assert process.wait() == 0 and process.result.status == "exited"


def test_spawn_can_be_signalled_killed_and_refused(j):
    mark = marker()
    with j.spawn(["sh", "-c", f"setsid sleep {mark} & wait"]) as process:
        assert eventually(lambda: sleeping(mark))
        process.kill()
        assert process.wait() == 137 and not holding(mark)
    with j.spawn(["sleep", "60"]) as process:
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    with j.spawn(["no-such-program"]) as process:
        assert process.poll() == 127


def test_concurrent_commands_keep_their_own_output(j):
    with ThreadPoolExecutor(16) as threads:
        found = list(threads.map(lambda n: sh(j, f"sleep 0.1; echo {n}").stdout, range(32)))
    assert found == [f"{n}\n" for n in range(32)]


def test_closing_ends_running_commands_and_later_calls(j):
    mark = marker()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(j.run, ["sleep", mark])
        assert eventually(lambda: sleeping(mark))
        j.close()
        assert running.result().exit_code == 137
    assert j.closed
    for call in (lambda: j.run(["true"]), lambda: j.read_file("README.md")):
        with pytest.raises(jail.SetupError, match="ended"):
            call()


def test_opened_in_a_thread_that_ends_and_used_from_a_forked_worker(ws):
    opened = []
    thread = threading.Thread(target=lambda: opened.append(jail.Jail("dev")))
    thread.start()
    thread.join()

    def work():
        with opened[0] as inherited:
            sh(inherited, "echo worker > /tmp/note")
        jail.run(["touch", "own"], "dev", check=True)

    with opened[0] as j:
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        assert j.read_file("/tmp/note") == b"worker\n" and (ws / "own").exists()


def test_a_cover_is_restored_when_the_host_replaces_the_file(ws):
    (ws / ".env").write_text("old")
    with jail.Jail("dev", read=["README.md"]) as j:
        for name in (".env", "README.md") * 2:  # The second save may reuse the first inode.
            (ws / "new").write_text("# canary\n")
            (ws / "new").rename(ws / name)
        result = sh(j, "cat .env README.md; echo x >> README.md")
        assert without_notes(result.stdout) == "# canary\n" and result.exit_code != 0


def test_file_methods(j, ws):
    j.write_file("a/b/notes.txt", b"longer than the next")
    j.write_file("a/b/notes.txt", "hé")
    assert j.read_file(ws / "a/b/notes.txt") == "hé".encode() == (ws / "a/b/notes.txt").read_bytes()
    assert j.list_dir() == ["README.md", "a"]
    with pytest.raises(FileNotFoundError):
        j.read_file("missing")
    with pytest.raises(IsADirectoryError):
        j.read_file("a")
    with pytest.raises(jail.DeniedError, match="max_size"):
        j.read_file("README.md", max_size=3)


@pytest.mark.parametrize("route", ["{secret}", "../outside/secret", "link", "/proc/1/root{secret}"])
def test_file_methods_cannot_reach_outside(j, ws, secret, route):
    (ws / "link").symlink_to(secret)
    path = route.format(secret=secret)
    for call in (lambda: j.read_file(path), lambda: j.write_file(path, b"x")):
        with pytest.raises(jail.DeniedError):
            call()
    with pytest.raises(jail.DeniedError):
        j.list_dir(secret.parent)
    with jail.Jail(read=[secret]) as granted:
        assert granted.read_file("link") == b"canary-secret"


def test_file_methods_respect_the_profile(ws):
    (ws / ".env").write_text("canary")
    with jail.Jail("reader") as j:
        with pytest.raises(jail.DeniedError, match=r"read-only.*--write"):
            j.write_file("README.md", b"x")
        with pytest.raises(jail.DeniedError, match="hidden"):
            j.read_file(".env")
        assert j.run(["true"]).warnings == []


def test_a_fifo_or_device_cannot_hang_a_file_method(j, ws):
    os.mkfifo(ws / "fifo")
    for path in ("fifo", "/dev/zero"):
        for call in (j.read_file, lambda path: j.write_file(path, b"x")):
            with pytest.raises(jail.DeniedError, match="regular"):
                call(path)


def test_a_link_swapped_during_the_call_reaches_nothing(j, secret):
    code = f"""
import os
while True:
    for target in ({str(secret)!r}, "README.md"):
        os.symlink(target, "next"); os.rename("next", "swap")
"""
    seen = set()
    with j.spawn([PYTHON, "-c", code], timeout=60):
        assert eventually(lambda: os.path.islink("swap"))
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline or len(seen) < 2:
            try:
                seen.add(j.read_file("swap"))
            except (jail.DeniedError, OSError):
                seen.add(None)
    assert seen == {None, b"TODO: write\n"}


def test_async_jail():
    async def scenario():
        async with jail.AsyncJail("dev") as j:
            runs = [j.run(["cat"], input=b"%d" % n * 50_000) for n in range(10)]
            assert [r.stdout for r in await asyncio.gather(*runs)] == [
                b"%d" % n * 50_000 for n in range(10)
            ]
            await j.write_file("/tmp/a", b"hi")
            assert (await j.read_file("/tmp/a"), "a" in await j.list_dir("/tmp")) == (b"hi", True)
            process = await j.spawn(["cat"])
            process.stdin.write(b"line\n")
            assert await process.stdout.readline() == b"line\n"
            process.stdin.close()
            assert await asyncio.gather(process.wait(), process.wait()) == [0, 0]
            assert (await j.run(["sleep", "9"], timeout=0.1)).status == "timeout"

    asyncio.run(scenario())


def test_a_cancelled_task_ends_its_tree():
    mark = marker()

    async def scenario():
        async with jail.AsyncJail("dev") as j:
            task = asyncio.create_task(j.run(["sh", "-c", f"setsid sleep {mark} & wait"]))
            assert await asyncio.to_thread(eventually, lambda: sleeping(mark))
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() and not holding(mark)
            assert (await j.run(["echo", "usable"], text=True)).stdout == "usable\n"

    asyncio.run(scenario())


def test_a_pool_uses_each_jail_once():
    mark = marker()
    with jail.Pool("dev", size=2) as pool:
        for _ in range(5):
            assert sh(pool, f"cat /tmp/a; echo x > /tmp/a; setsid sleep {mark} &").stdout == ""
            assert not holding(mark)
        assert eventually(lambda: pool.ready == 2)
    with pytest.raises(jail.SetupError):
        pool.run(["true"])


def test_a_stale_spare_is_not_used(ws):
    with jail.Pool("dev", ws, size=2) as pool:
        make_repository(ws)
        (ws / ".env").write_text("canary")
        result = sh(pool, "cat .env; touch .git/hooks/pre-commit")
        assert "canary" not in result.stdout and not (ws / ".git/hooks/pre-commit").exists()
        assert eventually(lambda: pool.ready == 2)
        ws.rename(ws.with_name("old"))
        ws.mkdir()
        (ws / "new").touch()
        assert sh(pool, "ls").stdout == "new\n"


def test_ps_counts_what_forks_share_once(j, cli):
    code = "import os, time; b = b'x' * (60 << 20); os.fork(); os.fork(); print(); time.sleep(60)"
    with j.spawn(["python3", "-uc", code]) as process:
        assert process.stdout.read(4) == b"\n" * 4
        (listed,) = [row for row in json.loads(cli("ps", "--json").stdout) if row["id"] == j.id]
        assert 60 << 20 < listed["memory"] < 100 << 20


def test_ps_and_kill(j, cli, ws):
    process = j.spawn(["sh", "-c", "sleep 60", "\x1b[2Jname"])
    (listed,) = [row for row in json.loads(cli("ps", "--json").stdout) if row["id"] == j.id]
    assert (listed["profile"], listed["workspace"]) == ("dev", str(ws))
    assert listed["commands"][0][2] == "sleep 60" and listed["memory"] > 0
    table = cli("ps").stdout
    assert j.id in table and "\\x1b[2Jname" in table
    assert cli("kill", "no-such-id").returncode == 1 and not j.closed
    assert cli("kill", j.id[:8]).returncode == 0
    assert process.wait() == 137 and j.closed


def test_a_look_that_outlasts_the_jail_leaves_no_inotify_instance(ws, monkeypatch):
    """A user has only 128 of them."""

    def cover_late(watch, *paths):
        is_looking.set()
        eventually(lambda: service._instance is None)
        return cover(watch, *paths)

    make_repository(ws)
    is_looking, cover, service = threading.Event(), watching.Watch.cover, watching._Service()
    monkeypatch.setattr(watching, "_services", {os.getpid(): service})  # No other test's jails.
    monkeypatch.setattr(watching.Watch, "cover", cover_late)
    with jail.Jail(dataclasses.replace(jail.Profile.load("dev"), hide_dotenv=False)):
        assert is_looking.wait(30) and service._instance is not None
    assert service._instance is None


@pytest.mark.parametrize(("stage", "comes_later"), [(False, False), (True, False), (False, True)])
def test_the_file_methods_refuse_a_secret_file_unless_it_is_granted(ws, stage, comes_later):
    (ws / "api").mkdir()
    (ws / "link").symlink_to(secret := ws / "api/.env")
    secret.write_text("" if comes_later else "KEY=secret\n")
    with jail.Jail("dev", stage=stage) as j:
        secret.write_text("KEY=secret\n")
        for path in ("api/.env", "link"):
            with pytest.raises(jail.DeniedError, match="--write"):
                j.write_file(path, "A=1")
            with pytest.raises(jail.DeniedError, match="--read"):
                j.read_file(path)
    with jail.Jail("dev", write=["api/.env"]) as j:
        j.write_file("api/.env", "A=1")
    assert secret.read_text() == "A=1"


def test_an_async_jail_has_every_method():
    assert {name for name in dir(jail.Jail) if name[0] != "_"} <= set(dir(jail.AsyncJail))


def test_an_upload_goes_on_past_a_hidden_file_and_names_it(j, ws, tmp_path):
    (source := tmp_path / "source").mkdir()
    for content in ("KEY=first", "KEY=second"):
        for name in (".env", "b"):
            (source / name).write_text(content)
        done = j.upload(source, "app")
    assert [path for path, _ in done.skipped] == [f"{source}/.env"]
    assert [(ws / "app" / name).read_text() for name in (".env", "b")] == [
        "KEY=first",
        "KEY=second",
    ]
