"""Detached commands: what the jail keeps of them, `attach`, `commands` and `jail logs`."""

import asyncio
import gc
import json
import os
import random
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import JAIL, PYTHON, eventually, have_ended, marker, owner_of, sleeping
from terminal import COMMAND

import jail
from jail.features.named.owner import keeper, output

pytestmark = pytest.mark.usefixtures("named")
UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"
UNSHARE = [PYTHON, "-Ic", "import ctypes; ctypes.CDLL(None).unshare(0x10000000)"]


@pytest.fixture(params=["named", "unnamed"])
def j(request):
    opened = jail.Jail.start("work", "dev") if request.param == "named" else jail.Jail("dev")
    yield opened
    opened.stop()


def detach(j, script, **more):
    return j.spawn(["sh", "-c", script], detach=True, **more)


def results():
    shown = subprocess.check_output([*JAIL, "audit", "show", "--json"], text=True)
    found = map(json.loads, shown.splitlines())
    return {record["id"]: record for record in found if record["action"] == "result"}


def test_output_and_status_are_kept_and_recorded(j, ws):
    script = f"readlink /proc/$$/fd/[12] | cut -c1-4; {UNTIL_GO}; echo $KEY >&2; exit 3"
    id = detach(j, script, env={"KEY": "canary-value-123"}).id  # Its Process is dropped.
    attached = j.attach(id)
    assert [attached.stdout.readline() for _ in "12"] == [b"pipe\n"] * 2
    assert attached.poll() is None
    (ws / "go").touch()
    assert attached.stderr.read() == b"canary-value-123\n" and attached.wait() == 3
    late = j.attach(id)
    assert (late.wait(), late.id, late.result.id, late.result.truncated) == (3, id, id, False)
    assert late.stdout.read() == late.result.stdout == b"pipe\npipe\n"
    running = detach(j, "echo cut short; exec sleep 600")
    running.stdout.readline()
    j.stop()
    assert running.wait() == 137 and running.result.aborted
    recorded = results()
    assert (recorded[id]["exit_code"], recorded[id]["stdout"]) == (3, "pipe\npipe\n")
    assert recorded[id]["stderr"] and "canary" not in recorded[id]["stderr"]
    assert recorded[running.id]["stdout"] == "cut short\n"


def test_a_flood_that_nobody_reads_neither_blocks_nor_is_all_kept(j):
    unread = detach(j, "echo first; head -c 20M /dev/zero; echo last; echo why >&2")
    assert unread.wait(60) == 0 and unread.result.truncated
    late = j.attach(unread.id)
    kept = late.stdout.read()
    assert len(kept) == 1 << 20 and kept.startswith(b"first\n") and kept.endswith(b"last\n")
    assert late.stderr.read() == b"why\n" and unread.stdout.read().endswith(b"last\n")


def test_ids_lists_signals_and_mistakes(j):
    missing = j.spawn(["absent-program"], detach=True)
    assert missing.returncode == j.attach(missing.id).wait() == 127
    with pytest.raises(jail.ProfileError, match="cwd"):
        j.spawn(["true"], cwd="absent", detach=True)
    refused = j.spawn(UNSHARE, detach=True)
    assert refused.wait() == 0 and [denial.target for denial in refused.refused] == ["unshare"]
    assert (slow := detach(j, "sleep 600", timeout=0.05)).wait() == 124
    own, server = j.spawn(["sleep", "600"]), j.spawn(["sleep", "600"], detach=True)
    assert j.spawn(["absent-program"]).id and j.run(["true"]).id
    assert [(c.id, c.detached, c.running, c.status, c.exit_code) for c in j.commands()] == [
        (missing.id, True, False, "not_found", 127),
        (refused.id, True, False, "exited", 0),
        (slow.id, True, False, "timeout", 124),
        (own.id, False, True, None, None),
        (server.id, True, True, None, None),
    ]
    assert j.commands()[-1].command == ["sleep", "600"]
    for id, why in [(own.id, "not detached"), ("\x1b", "no detached command"), (own, "not a")]:
        with pytest.raises(jail.ProfileError, match=why):
            j.attach(id)
    own.close()
    with j.attach(server.id) as visitor:
        pass
    with pytest.raises(ValueError, match="closed"):
        visitor.wait()
    j.attach(server.id).terminate()  # So closing has not killed it.
    assert server.wait() == 143
    with detach(j, "sleep 600") as spawned:
        pass
    assert spawned.returncode == 137


def test_what_it_leaves_behind_can_go_on_writing(j, ws):
    starter = detach(j, f"({UNTIL_GO}; echo later) & echo started")
    assert starter.wait() == 0
    (ws / "go").touch()
    assert j.attach(starter.id).stdout.read() == b"started\nlater\n"


def test_a_process_outlives_its_connection_and_leaves_nothing_in_the_owner(ws):
    first = jail.Jail.start("work", "dev")
    owner = owner_of("work")
    first.run(["true"])
    descriptors, threads = owner.num_fds(), owner.num_threads()
    id = detach(first, f"seq 100000; {UNTIL_GO}; exit 4").id
    attached = [jail.Jail.connect("work").attach(id) for _ in range(8)]
    (ws / "go").touch()
    whole = "".join(f"{n + 1}\n" for n in range(100000)).encode()
    with ThreadPoolExecutor(4) as pool:  # The other four are dropped unread.
        assert set(pool.map(lambda p: (p.wait(), p.stdout.read()), attached[:4])) == {(4, whole)}
    attached.clear()
    assert eventually(lambda: owner.num_fds() <= descriptors and owner.num_threads() <= threads)
    orphan = detach(first, "sleep 600")
    owner.kill()
    assert (orphan.wait(), orphan.result.aborted, orphan.stdout.read()) == (137, True, b"")
    assert eventually(lambda: have_ended([owner]))


def test_a_dropped_jail_ends_with_its_detached_commands():
    process = jail.Jail("dev").spawn(["sleep", mark := marker()], detach=True)
    gc.collect()
    assert eventually(lambda: sleeping(mark)) and process.poll() is None
    del process
    assert eventually(lambda: (gc.collect(), not sleeping(mark))[1])


def test_an_alert_of_a_detached_command_can_close_its_jail():
    closed = threading.Event()
    j = jail.Jail("dev", on_alert=lambda _: (j.close(), closed.set()))
    j.spawn(["sh", "-c", '"$@"; sleep 600', "-", *UNSHARE], detach=True)
    assert closed.wait(30) and j.closed


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_has_its_own_and_holds_up_no_reader(ws):
    with jail.Jail("dev") as j:
        ours = detach(j, f"{UNTIL_GO}; echo parent")
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            try:
                is_right = j.attach(detach(j, "echo worker").id).stdout.read() == b"worker\n"
                os.read(reader, 1)
                os._exit(0 if is_right else 1)
            finally:
                os._exit(2)
        (ws / "go").touch()
        assert ours.stdout.read() == b"parent\n"
        os.write(writer, b"!")
        assert os.waitpid(pid, 0)[1] == 0
        os.close(reader), os.close(writer)


def test_a_jail_keeps_only_so_much_of_all_its_commands(monkeypatch):
    monkeypatch.setattr(keeper, "MOST_ENDED", 5)
    monkeypatch.setattr(output, "MOST_OF_A_JAIL", 1 << 20)
    with jail.Jail("dev") as j:
        server, ids = detach(j, "echo up; sleep 600"), []
        for script in ["true", "echo short", *["head -c 1M /dev/zero; echo last"] * 4]:
            (process := detach(j, script)).wait()
            ids.append(process.id)
        assert [each.id for each in j.commands()] == [server.id, *ids[1:]]
        short, *floods = (j.attach(id).stdout.read() for id in ids[1:])
        assert short == b"short\n" and j.attach(server.id).stdout.readline() == b"up\n"
        assert sum(map(len, floods)) <= 1 << 20 and all(f.endswith(b"last\n") for f in floods)


@pytest.mark.no_jail
def test_a_stream_always_holds_its_true_start_and_end(monkeypatch):
    monkeypatch.setattr(output, "MOST_OF_A_STREAM", 64)
    monkeypatch.setattr(output, "_HEAD", 16)
    for seed in range(200):
        chance, stream, whole = random.Random(seed), output.Stream(), b""
        for _ in range(12):
            stream.add(chunk := chance.randbytes(chance.choice([1, 3, 10, 100])))
            whole += chunk
            stream.cut_to(size := chance.choice([2, 9, 40, 64, 64, 64]))
            offset, pieces = 0, []
            while offset < len(whole):
                start, piece = stream.read(offset, len(whole))
                offset = start + len(piece)
                assert piece == whole[start:offset]
                pieces.append(piece)
            assert b"".join(pieces) == stream.value() and len(stream) <= size
            assert stream.value()[:1] + stream.value()[-1:] == whole[:1] + whole[-1:]


def test_asyncio_forms(ws):
    async def main():
        async with jail.AsyncJail.start("work", "dev", exist_ok=True) as first:
            script = f"echo early; {UNTIL_GO}; echo late; exit 5"
            id = (await first.spawn(["sh", "-c", script], detach=True)).id
        async with jail.AsyncJail.start("work", "dev", exist_ok=True) as second:
            visitor = await second.attach(id)
            assert await visitor.stdout.readline() == b"early\n"
            await visitor.close()
            assert [(each.id, each.running) for each in await second.commands()] == [(id, True)]
            attached = await second.attach(id)
            (ws / "go").touch()
            assert (await attached.stdout.read(), await attached.wait()) == (b"early\nlate\n", 5)
            await attached.close()

    asyncio.run(main())


def test_logs(named, cli, ws):
    named()
    script = "echo 1; sleep 0.1; echo 2 >&2; sleep 0.1; printf '3\\377'; exit 3"
    failing = cli("exec", "--detach", "work", "sh", "-c", script).stdout.strip()
    followed = cli("logs", "--follow", "work", failing, text=False)
    assert (followed.returncode, followed.stdout) == (0, b"1\n3\xff")
    assert followed.stderr == f"2\njail: {failing} ended with status 3\n".encode()
    merged = subprocess.check_output([*JAIL, "logs", "work", failing], stderr=subprocess.STDOUT)
    assert merged.startswith(b"1\n2\n3\xff\njail: ")
    missing = cli("exec", "--detach", "--json", "work", "absent-program")
    with jail.Jail.connect("work") as j:
        detach(j, "head -c 2M /dev/zero >&2").wait()
        (server := detach(j, "echo up; exec sleep 600")).stdout.readline()
    every = cli("logs", "work", text=False)
    said = every.stderr.decode()
    assert every.stdout == b"1\n3\xffup\n" and f"{server.id} (running): sh -c" in said
    assert f"{json.loads(missing.stdout)['id']} ended with status 127" in said
    assert "absent-program: not found" in said and said.count("some is left out") == 1
    unknown = cli("logs", "work", "0123")
    assert unknown.returncode == 125 and "no detached command" in unknown.stderr
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*JAIL, "logs", "-f", "work", server.id], **pipes) as follower:
        assert follower.stdout.readline() == b"up\n"
        cli("stop", "work")
        assert b"status 137" in follower.stderr.read() and follower.wait() == 0
    assert cli("logs", "work").returncode == 125


def test_logs_on_a_terminal_are_filtered(named, terminal):
    named()
    hostile = r"\033]52;c;eA==\007\033[6n\033[?1000h\033]777;x\007\033[31mred\033[?1049h"
    with jail.Jail.connect("work") as j:
        process = detach(j, f"printf '{hostile}'; printf '{hostile}' >&2")
        assert process.wait() == 0 and b"]52;" in process.result.stdout
    for redirect, count in (("", 2), ("2>/dev/null", 1), (">/dev/null", 1)):
        terminal.type(f"{COMMAND} logs work {process.id} {redirect}; echo status-$?\n")
        shown = terminal.expect("status-0")
        assert shown.count("\x1b[31mred") == count and "\x1b[?1049l" in shown
        assert not any(part in shown for part in ("]52", "[6n", "1000h", "]777"))
