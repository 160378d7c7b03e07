"""Records as they are written: `on_record` and `jail audit show --follow`."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import JAIL

import jail
from jail import places
from jail.features.audit.storage import log
from jail.features.audit.storage.following import Follower
from jail.features.audit.storage.reading import Filter


def test_on_record_gets_what_the_log_gets(cli, serve):
    server, seen = serve(), []
    with jail.Jail(
        "dev", stage=True, allow_host=[server.host], env={"KEY": "canary"}, on_record=seen.append
    ) as j:
        j.run(["sh", "-c", f"curl -s {server.url}/hello; echo $KEY; touch a b"])
    logged = [json.loads(line) for line in cli("audit", "show", "--json").stdout.splitlines()]
    assert sorted(seen, key=lambda record: record["seq"]) == logged
    assert {"command", "network", "result", "stage"} <= {record["action"] for record in seen}
    assert "canary" not in str(seen)


def test_a_result_record_has_cpu_time_and_peak_memory(cli):
    seen = []
    code = "held = b'x' * (64 << 20); sum(range(10**6))"
    result = jail.run(["python3", "-c", code], "dev", on_record=seen.append)
    assert seen[-1]["cpu_time"] == pytest.approx(result.cpu_time, abs=1e-5) and result.cpu_time > 0
    assert seen[-1]["peak_memory"] == result.peak_memory > 64 << 20
    assert seen[-1]["version"] == 1 and cli("audit", "check").returncode == 0


@pytest.mark.parametrize("limits", [{}, {"tmp_size": "8M"}], ids=["a spare", "built on the spot"])
def test_a_leases_on_record_gets_that_lease_alone(serve, limits):
    server, of_pool, of_lease = serve(), [], []
    grants = {"stage": True, "allow_host": [server.host], "on_record": of_pool.append}
    with jail.Pool("dev", size=1, **grants) as pool:
        with pool.take(task_id="7", on_record=of_lease.append, **limits) as j:
            j.run(["sh", "-c", f"curl -s {server.url}/hello >new"])
        with pool.take(task_id="8") as j:
            j.run(["true"])
        with pytest.raises(jail.ProfileError, match="on_record"):
            pool.take(on_record="print")
    assert {"command", "network", "result", "stage"} <= {record["action"] for record in of_lease}
    assert {record["task_id"] for record in of_lease} == {"7"}
    assert {record["task_id"] for record in of_pool} == {"8"}


def test_an_async_lease_and_its_fork_have_on_record():
    seen = []

    async def main():
        async with (
            jail.AsyncPool("dev", scratch=True, size=1) as pool,
            pool.take(task_id="lease", on_record=seen.append) as j,
        ):
            await j.run(["true"])
            with j.blocking.fork(task_id="fork") as forked:
                forked.run(["true"])

    asyncio.run(main())
    assert [r["task_id"] for r in seen if r["action"] == "result"] == ["lease", "fork"]


def test_a_raising_on_record_is_logged(caplog):
    assert jail.run(["echo", "ran"], "dev", on_record=lambda _: 1 / 0).stdout == b"ran\n"
    assert "the on_record callback failed: ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("action", ["command", "network", "request", "cover"])
def test_a_slow_on_record_holds_up_no_other_jail(serve, ws, action):
    server, entered, released = serve(), threading.Event(), threading.Event()
    fetch, others = ["curl", "-s", f"{server.url}/hello"], []

    def stall(record):
        if record["action"] == action:
            entered.set()
            released.wait(60)

    def save_env():
        (ws / "new").write_text("canary")
        (ws / "new").rename(ws / ".env")

    save_env()
    with (
        ThreadPoolExecutor() as threads,
        jail.Jail("dev", allow_host=[server.host], on_record=stall) as slow,
        jail.Jail("dev", allow_host=[server.host], on_record=others.append) as other,
    ):
        try:
            save_env()
            held = threads.submit(slow.run, fetch)
            assert entered.wait(20)
            save_env()
            both = ["sh", "-c", f"grep -v ^# .env; {' '.join(fetch)}"]
            assert threads.submit(other.run, both).result(20).stdout == b"hello"
        finally:
            released.set()
        assert held.result().stdout == b"hello"
    assert action in {record["action"] for record in others}


def test_on_record_is_refused_where_it_could_not_be_called():
    async def awaited(_):
        pass

    with pytest.raises(jail.ProfileError, match="on_record"):
        jail.Jail.start("never", on_record=print)
    with pytest.raises(jail.ProfileError, match="on_record"):
        jail.Jail(on_record=awaited)


def append(count=1, **fields):
    for _ in range(count):
        log.Log(places.state_dir()).append(log.fields(**{"action": "test", **fields}))


def test_a_follower_sees_each_record_once_across_rotations(monkeypatch):
    monkeypatch.setattr(log, "SEGMENT_BYTES", 1000)
    total, folder = 0, log.directory(places.state_dir())
    with contextlib.closing(Follower(places.state_dir(), Filter())) as follower:

        def new():
            return [record["seq"] for record in follower.new_records()]

        for count in (0, 1, 0, 3, 1, 1, 30, 0, 2, 50, 4):
            append(count)
            assert new() == list(range(total + 1, total + count + 1))
            total += count
        append()
        assert new() == [total + 1]
        for piece, expected in ((b'{"seq":', []), (b"777}\n", [777])):
            with open(f"{folder}/{log.CURRENT}", "ab") as file:
                file.write(piece)
            assert new() == expected
        shutil.rmtree(folder)
        assert new() == []
        append(2)
        assert new() == [1, 2]


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_follow_filters_escapes_and_ends_with_its_reader(form):
    append(agent_id="a", target="old")
    command = [*JAIL, "audit", "show", "--follow", "--agent-id", "a", *form]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as shown:
        try:
            assert b"old" in shown.stdout.readline()
            append(agent_id="b", target="another's")
            append(agent_id="a", target="new\x1b[2J\nforged")
            line = shown.stdout.readline()
            assert b"new" in line and b"forged" in line and b"\x1b" not in line
            shown.stdout.close()
            assert shown.wait(20) == 0 and shown.stderr.read() == b""
        finally:
            shown.kill()


def test_follow_names_a_gap_and_ends_at_until(cli):
    append(3)
    path = os.path.join(log.directory(places.state_dir()), log.CURRENT)
    with open(path, "r+") as file:
        first, _, third = file.readlines()
        file.seek(0)
        file.truncate(file.write(first + third))
    done = cli("audit", "show", "-f", "--until", "0.001s")
    assert done.returncode == 0 and len(done.stdout.splitlines()) == 2
    assert "jumps from record 1 to record 3" in done.stderr


def test_telemetry_is_not_imported_until_it_is_asked_for():
    code = "import jail, sys; jail.run(['true'], 'dev'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jail.api" in loaded and not {"opentelemetry", "jail.otel"} & set(loaded)
