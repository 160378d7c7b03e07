"""What a service or harness needs: leases, callbacks, terminals, usage and ports."""

import asyncio
import json
import os
import urllib.request

import images
import pytest
from support import PYTHON, eventually, holding, marker, sleeping

import jail
from jail import places


def commands():
    with open(f"{places.state_dir()}/audit/audit.jsonl") as log:
        return [record for record in map(json.loads, log) if record["action"] == "command"]


def test_a_lease_is_fresh_and_has_its_own_labels_and_limits():
    with jail.Pool("dev", size=2, agent_id="pool", task_id="none") as pool:
        with pool.take(task_id="7", timeout=0.3, max_output=10) as first:
            first.write_file("/tmp/left", "behind")
            assert first.run(["sleep", "9"]).status == "timeout"
            assert first.run(["seq", "100"], timeout=30).truncated
        with pool.take(file_size="1K") as second:
            assert not second.exists("/tmp/left") and second.id != first.id
            assert second.run(["sh", "-c", "seq 9999 > /tmp/x"]).denials[0].target == "file_size"
        with pool.take() as third:
            assert third.run(["sh", "-c", "seq 9999 > /tmp/x; sleep 0.4"]).exit_code == 0
        with pytest.raises(TypeError, match=r"Pool\.take.*where you open"):
            pool.take(write=["/"])
    labels = [(record["agent_id"], record["task_id"]) for record in commands()]
    assert labels == [("pool", "7")] * 2 + [("pool", "none")] * 2


def test_a_staged_lease_carries_its_label():
    with jail.Pool("dev", size=1, stage=True) as pool, pool.take(task_id="7") as j:
        j.write_file("new", "x")
    assert jail.Stage(j.stage).task_id == "7"


def test_closing_a_pool_ends_its_leases():
    mark = marker()
    with jail.Pool("dev", size=1) as pool:
        (lease := pool.take()).spawn(["sleep", mark])
        assert eventually(lambda: sleeping(mark))
    assert lease.closed and not holding(mark)
    with pytest.raises(jail.SetupError, match="closed"):
        pool.take()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_worker_gets_a_pool_of_its_own():
    with jail.Pool("dev", size=2) as pool:
        if (pid := os.fork()) == 0:
            try:
                with pool.take() as j:
                    assert j.run(["echo", "hi"]).stdout == b"hi\n"
                assert eventually(lambda: pool.ready == 2)
                pool.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
        assert pool.ready == 2 and pool.run(["true"]).exit_code == 0


def test_an_async_pool():
    async def attempt(pool, number):
        async with pool.take(task_id=str(number)) as j:
            await j.write_file("/tmp/n", str(number))
            return int((await j.run(["cat", "/tmp/n"])).stdout)

    async def main():
        async with jail.AsyncPool("dev", size=2) as pool:
            assert await asyncio.gather(*(attempt(pool, n) for n in range(6))) == list(range(6))
            assert (await pool.run(["echo", "x"], text=True)).stdout == "x\n"
        opened = await jail.AsyncJail().open()
        assert (await opened.stat("README.md")).kind == "file"
        await opened.close()

    asyncio.run(main())


WAITS_TO_BE_HEARD = (
    r"printf 'a\303'; echo e >&2; until test -e go; do sleep 0.02; done; printf '\251'"
)


def test_callbacks_get_all_output_as_it_comes(ws):
    out, err = [], []

    def on_stdout(text):
        out.append(text)
        (ws / "go").touch()

    command = ["sh", "-c", WAITS_TO_BE_HEARD]
    result = jail.run(command, "dev", text=True, on_stdout=on_stdout, on_stderr=err.append)
    assert (out, err, result.stdout) == (["a", "é"], ["e\n"], "aé")
    chunks = []
    assert jail.run(["seq", "99999"], "dev", max_output=10, on_stdout=chunks.append).truncated
    assert b"".join(chunks).split() == [b"%d" % n for n in range(1, 100000)]


def test_a_callback_that_raises_ends_the_command():
    mark = marker()
    with jail.Jail("dev") as j:
        with pytest.raises(ZeroDivisionError):
            j.run(["sh", "-c", f"echo; sleep {mark}"], on_stdout=lambda _: 1 / 0)
        assert eventually(lambda: not holding(mark)) and j.run(["true"]).exit_code == 0


def test_async_callbacks_run_on_the_loop(ws):
    async def main():
        seen, loop = [], asyncio.get_running_loop()

        async def on_stdout(chunk):
            seen.append(chunk)
            (ws / "go").touch()

        def on_stderr(_):
            assert asyncio.get_running_loop() is loop

        async with jail.AsyncJail("dev") as j:
            await j.run(["sh", "-c", WAITS_TO_BE_HEARD], on_stdout=on_stdout, on_stderr=on_stderr)
            assert b"".join(seen) == "aé".encode()
            with pytest.raises(jail.ProfileError, match="async"):
                j.blocking.run(["true"], on_stdout=on_stdout)

    asyncio.run(main())


SIZES = ["sh", "-c", "stty size; read line; stty size; echo $line >/dev/tty; test -t 2"]


def test_a_terminal_for_spawn():
    with jail.Jail("dev") as j, j.spawn(SIZES, terminal=True) as process:
        assert process.stdout.readline() == b"24 80\r\n"
        process.resize(50, 132)
        process.stdin.write(b"hi\n")
        assert process.stdout.read() == b"hi\r\n50 132\r\nhi\r\n"
        assert (process.wait(), process.stderr.read()) == (0, b"")
        with j.spawn(["sleep", "60"], terminal=True) as sleeper:
            sleeper.stdin.write(b"\x03")
            assert sleeper.wait(20) == 130
        with j.spawn(["true"]) as plain, pytest.raises(ValueError, match="terminal=True"):
            plain.resize(1, 1)


def test_a_terminal_for_async_spawn():
    async def main():
        async with jail.AsyncJail("dev") as j:
            process = await j.spawn(SIZES, terminal=True)
            assert await process.stdout.readline() == b"24 80\r\n"
            process.resize(50, 132)
            process.stdin.write(b"hi\n")
            assert await process.stdout.read() == b"hi\r\n50 132\r\nhi\r\n"
            assert await process.wait() == 0

    asyncio.run(main())


def test_usage():
    hog = "import time\nb = b'x' * (50 << 20)\nwhile time.process_time() < 0.3: pass\n"
    hog += "print(flush=True); input()"
    with jail.Jail("dev") as j:
        assert j.usage().processes == 0
        with j.spawn([PYTHON, "-c", hog]) as process:
            process.stdout.readline()
            during = j.usage()
        assert during.processes == 1 and 50 << 20 < during.memory < 100 << 20
        after = j.usage()
        assert after.processes == 0 and after.memory < 20 << 20
        assert 0.25 < during.cpu_time <= after.cpu_time + 0.02


def test_two_jails_publish_one_port_on_free_host_ports(cli):
    with jail.Jail("dev", publish=["0:8000"]) as a, jail.Jail("dev", publish=["0:8000"]) as b:
        for j in (a, b):
            j.write_file("/tmp/id", j.id)
            server = j.spawn([PYTHON, "-um", "http.server", "-b", "127.0.0.1", "-d", "/tmp"])
            server.stdout.readline()
        for j in (a, b):
            with urllib.request.urlopen(f"http://127.0.0.1:{j.published[8000]}/id") as answer:
                assert answer.read().decode() == j.id
        listed = {each["id"]: each["published"] for each in json.loads(cli("ps", "--json").stdout)}
        assert listed[a.id] == [{"host": a.published[8000], "jail": 8000}]
    for bad in ("8000:0", "x:1", "1:2:3", 0):
        with pytest.raises(jail.ProfileError, match="publish"):
            jail.Jail(publish=[bad])


def test_every_limit_is_a_keyword():
    given = {"open_files": 300, "file_size": 4096, "tmp_size": 1 << 20}
    with jail.Jail("dev", **given) as j:
        assert {name: getattr(j.profile, name) for name in given} == given
        assert j.run(["sh", "-c", "ulimit -n"]).stdout == b"300\n"


def test_cancelling_a_task_spares_others_that_share_its_cancellation():
    async def main():
        shared, mark = jail.Cancellation(), marker()
        async with jail.AsyncJail("dev") as j:
            first, second = (
                asyncio.create_task(j.run(["sleep", mark], cancel=shared)) for _ in range(2)
            )
            assert await asyncio.to_thread(eventually, lambda: len(sleeping(mark)) == 2)
            first.cancel()
            await asyncio.wait([first])
            assert not shared.cancelled and len(sleeping(mark)) == 1
            shared.cancel()
            assert (await second).status == "signaled"

    asyncio.run(main())


@pytest.mark.parametrize("kind", [jail.AsyncJail, jail.AsyncPool])
def test_tasks_that_open_it_at_once_share_one(kind):
    async def opened(shared):
        return (await shared.open()).blocking

    async def main():
        shared = kind("dev")
        first, second = await asyncio.gather(opened(shared), opened(shared))
        await shared.close()
        assert first is second

    asyncio.run(main())


def test_a_pool_follows_an_image_that_was_replaced():
    with jail.Pool("task", image=images.tiny("base"), size=1) as pool:
        images.shell_less("base")
        assert pool.run(["/hello"]).stdout == b"hello\n"


@pytest.mark.parametrize("kind", ["scratch", "image", "named", "user"])
def test_files_go_in_and_out_of_each_kind_of_jail(kind, tmp_path, named):
    (source := tmp_path / "case/sub").mkdir(parents=True)
    (source / "f").write_text("in\n")
    if kind == "named":
        named("--scratch")
        j = jail.Jail.connect("work")
    elif kind == "image":
        j = jail.Jail("task", image=images.tiny(), root=True)
    else:  # Only root can name another user.
        j = jail.Jail("task", user="nobody" if kind == "user" and os.getuid() == 0 else None)
    with j:
        j.upload(source.parent, "case")
        j.run(["sh", "-ec", "echo out >> case/sub/f; touch case/sub/g"], check=True)
        j.rename("case", "/tmp/case")
        assert j.download("/tmp/case/", tmp_path / "back").files == 2
        assert j.read_file("/tmp/case/sub/f", max_size="1K") == b"in\nout\n"
    assert (tmp_path / "back/sub/f").read_text() == "in\nout\n"
