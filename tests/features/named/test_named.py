"""Named jails: `jail start`, `exec` and `stop`, and their Python forms."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import (
    JAIL,
    PROXIED_CURL,
    PYTHON,
    eventually,
    have_ended,
    holding,
    marker,
    owner_of,
    sleeping,
)
from terminal import COMMAND

import jail
from jail import interrupts
from jail.features.named.client import connecting
from jail.features.named.owner import serving
from jail.features.named.storage import names

pytestmark = pytest.mark.usefixtures("named")
EXEC = [*JAIL, "exec", "work", "--"]
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}


def python(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def records(cli, action):
    found = map(json.loads, cli("audit", "show", "--json").stdout.splitlines())
    return [record for record in found if record["action"] == action]


def test_three_processes_share_a_server_and_stop_leaves_nothing(cli, ws):
    first = python(f"""
import jail
j = jail.Jail.start("work", "dev")
j.write_file("/tmp/page", "kept")
j.spawn(["{PYTHON}", "-m", "http.server", "-b", "127.0.0.1", "8000"], cwd="/tmp", detach=True)
""")
    assert first.returncode == 0, first.stderr
    fetch = ["curl", "-sf", "http://127.0.0.1:8000/page"]  # The jail's own loopback.
    assert eventually(lambda: cli("exec", "work", "--", *fetch).stdout == "kept")
    with jail.Jail.connect("work") as third:
        assert third.run(fetch).stdout == third.read_file("/tmp/page") == b"kept"
    family = [owner := owner_of("work"), *owner.children(recursive=True)]
    assert cli("stop", "work").returncode == 0
    assert have_ended(family) and not holding(str(ws)) and os.listdir(names.directory()) == []
    assert [record["outcome"] for record in records(cli, "jail")] == ["started", "stopped"]
    assert {record["jail"] for record in records(cli, "command")} == {third.id}
    assert len(records(cli, "command")) == len(records(cli, "result"))
    assert (cli("stop", "work").returncode, cli("exec", "work", "true").returncode) == (1, 125)


def test_the_proxy_credentials_and_stage_carry_on(named, cli, serve, profile, ws):
    api = serve(tls=True)
    holds = profile(f'[[network.credentials]]\nenv = "TOKEN"\nhosts = ["{api.host}"]')
    named("-p", holds, "--stage", env=os.environ | {"TOKEN": "canary-token-123"})
    script = f'curl -sf -H "Authorization: Bearer $TOKEN" {api.url}/hello >> log; cat log'
    assert [cli("exec", "work", "sh", "-c", script).stdout for _ in "12"] == ["hello", "hello" * 2]
    assert [seen[2]["Authorization"] for seen in api.seen] == ["Bearer canary-token-123"] * 2
    assert "staged as" in cli("stop", "work").stderr and not (ws / "log").exists()
    assert cli("apply", "--yes").returncode == 0 and (ws / "log").read_text() == "hellohello"


def test_many_clients_at_once_leave_the_owner_as_it_was(named):
    owner = named()

    def client(number):
        with jail.Jail.connect("work") as j:
            return j.run(["cat"], input=str(number), text=True).stdout

    client(0)
    descriptors, threads = owner.num_fds(), owner.num_threads()
    with ThreadPoolExecutor(80) as pool:
        assert list(pool.map(client, range(80))) == list(map(str, range(80)))
    assert eventually(lambda: owner.num_fds() <= descriptors and owner.num_threads() <= threads)


def test_exec_equals_run(named, cli):
    named()
    unshare = "import ctypes; ctypes.CDLL(None).unshare(0x10000000)"
    for words, status in [
        (["sh", "-c", r"cat; printf '\377' >&2; exit 3"], 3),
        (["sh", "-c", "kill -TERM $$"], 143),
        (["absent-program"], 127),
        (["--timeout", "0.1", "sleep", "30"], 124),
        (["--env", "A=b", "--cwd", "/usr", "sh", "-c", "echo $A $PWD; umask"], 0),
        (["--cwd", "absent", "true"], 125),
        ([PYTHON, "-Ic", unshare], 0),
    ]:
        given = {"input": b"\0\xffin", "text": False, "umask": 0o027}
        ran, execed = cli("run", "-p", "dev", *words, **given), cli("exec", "work", *words, **given)
        assert (execed.returncode, ran.returncode) == (status, status), execed.stderr
        assert (execed.stdout, execed.stderr) == (ran.stdout, ran.stderr)
    assert b"alert: refused unshare" in execed.stderr


def test_json_equals_that_of_run(named, cli):
    named()
    words = ["--json", "sh", "-c", "echo out; echo err >&2; exit 4"]
    ran, execed = (json.loads(cli(*how, *words).stdout) for how in (["run", "-pdev"], EXEC[3:5]))
    varying = dict.fromkeys(("id", "duration", "cpu_time", "peak_memory"))
    assert execed | varying == ran | varying and execed["stdout"] == "out\n"


def test_signals_reach_the_command_and_a_kill_ends_only_its_own(named):
    named()
    mine, other = marker(), marker()
    script = f"trap 'echo caught; exit 7' TERM; sleep {other} & wait"
    with subprocess.Popen([*EXEC, "sh", "-c", script], **QUIET) as bystander:
        with subprocess.Popen([*EXEC, "sh", "-c", f"sleep {mine}; :"], **QUIET) as victim:
            assert eventually(lambda: sleeping(mine) and sleeping(other))
            victim.kill()
        assert eventually(lambda: not holding(mine)) and sleeping(other)
        bystander.terminate()
        assert (bystander.stdout.read(), bystander.wait()) == (b"caught\n", 7)


def test_a_stop_under_running_clients_is_reported_and_recorded(named, cli):
    named()
    command = [*EXEC, "sleep", mark := marker()]
    clients = [subprocess.Popen(command, **QUIET, stderr=subprocess.PIPE) for _ in range(4)]
    assert eventually(lambda: len(sleeping(mark)) == 4)
    assert cli("stop", "work").returncode == 0
    for client in clients:
        assert b"owner died" not in client.communicate()[1] and client.returncode == 137
    assert [record["aborted"] for record in records(cli, "result")] == [True] * 4


def test_a_terminal_and_a_question(named, terminal, serve, cli):
    named("--ask")
    server = serve()
    fetch = f"{PROXIED_CURL} -sf {server.url}/hello"
    alone = cli("exec", "work", "sh", "-c", fetch, start_new_session=True)
    assert alone.returncode == 22 and server.seen == []  # With nobody there, nothing is decided.
    script = f"stty size; {fetch}; read x; echo got-$x; exec sleep 30"
    terminal.type(f"{COMMAND} exec work sh -c '{script}'; echo status-$?\n")
    assert "24 80" in terminal.expect(f"connection to {server.host}\\? ")
    terminal.type("y\n")
    terminal.expect("hello")
    terminal.type("keys\r")
    terminal.expect("got-keys")
    terminal.type("\x03")
    terminal.expect("status-130")


def test_cwd(named, cli, ws):
    (below := ws / "below").mkdir()
    named("--cwd", "below")
    assert cli("exec", "work", "pwd").stdout == f"{below}\n"
    assert cli("exec", "--cwd", ".", "work", "pwd").stdout == f"{ws}\n"
    assert cli("run", "-p", "dev", "--cwd", "below", "pwd").stdout == f"{below}\n"
    assert cli("shell", "--cwd", "below", input="pwd\n").stdout == f"{below}\n"
    with jail.Jail("dev", cwd="below") as j:
        assert j.run(["pwd"], text=True).stdout == f"{below}\n"


def test_a_detached_command_outlives_its_client_and_the_default_timeout(named, cli):
    named("--timeout", "0.2")
    assert cli("exec", "--detach", "work", "sleep", mark := marker()).returncode == 0
    assert cli("exec", "--detach", "work", "absent-program").returncode == 127
    assert cli("exec", "work", "sleep", "30").returncode == 124 and sleeping(mark)
    assert cli("stop", "work").returncode == 0 and not sleeping(mark)


def test_idle_waits_for_a_command_but_not_for_a_server(cli):
    with jail.Jail.start("work", "dev", idle=1.5) as j:
        owner = owner_of("work")
        j.spawn(["sleep", mark := marker()], detach=True)
        assert j.run(["sleep", "2"]).exit_code == 0 and not j.closed
        assert eventually(lambda: have_ended([owner])) and j.closed and not sleeping(mark)
    assert records(cli, "jail")[-1]["outcome"] == "idle"


def test_idle_needs_a_unit(cli):
    done = cli("start", "--name", "work", "--idle", "8")
    assert done.returncode == 125 and "unit" in done.stderr
    with pytest.raises(jail.ProfileError, match="unit"):
        jail.Jail.start("work", idle="8")


def test_one_of_several_racing_starts_wins(cli):
    with ThreadPoolExecutor(4) as pool:
        starts = list(pool.map(lambda _: cli("start", "-p", "dev", "--name", "work"), range(4)))
    assert sorted(done.returncode for done in starts) == [0, 125, 125, 125]
    assert sum("already running" in done.stderr for done in starts) == 3
    assert cli("exec", "work", "true").returncode == 0


def test_the_losers_of_a_race_can_connect():
    def session(_):
        try:
            opened = jail.Jail.start("work", "dev", idle="1m")
        except jail.SetupError as error:
            assert "already running" in str(error)
            opened = jail.Jail.connect("work")
        with opened:
            return opened.id

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(session, range(4)))) == 1


@pytest.fixture
def starting():
    """A process that has claimed the name `work`, and does not listen."""
    code = "from jail.features.named.storage.claim import Claim; Claim('work'); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], **pipes) as holder:
        holder.stdout.readline()
        yield holder
        holder.kill()


def test_a_client_waits_for_a_jail_that_is_starting(starting, named, monkeypatch):
    def finish_starting(*_):
        monkeypatch.setattr(interrupts, "wait", wait)
        starting.kill()
        starting.wait()
        named()

    wait = interrupts.wait
    monkeypatch.setattr(interrupts, "wait", finish_starting)
    with jail.Jail.connect("work") as j:
        assert j.name == "work"


def test_a_client_learns_that_a_start_is_stuck_or_has_failed(starting, monkeypatch):
    monkeypatch.setattr(interrupts, "wait", lambda *_: None)
    with pytest.raises(jail.SetupError, match=r"still starting.*jail stop work"):
        jail.Jail.connect("work")
    monkeypatch.setattr(interrupts, "wait", lambda *_: (starting.kill(), starting.wait()))
    with pytest.raises(jail.SetupError, match="no jail named work"):
        jail.Jail.connect("work")


def test_a_loser_gets_the_name_if_the_winner_fails(starting, monkeypatch):
    monkeypatch.setattr(interrupts, "wait", lambda *_: (starting.kill(), starting.wait()))
    serving._claim("work").release()


def test_a_stop_never_takes_another_stop_for_the_owner(named, cli):
    (owner := named()).kill()
    assert eventually(lambda: have_ended([owner]))
    pausing = """
import os
from jail.features.named.client import stopping
unlink = os.unlink
def pause(path):
    os.unlink = unlink
    print(flush=True); input(); unlink(path)
os.unlink = pause
stopping.stop("work")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", pausing], **pipes) as first:
        first.stdout.readline()
        assert cli("stop", "work").returncode == 1
        first.communicate(b"\n")
    assert first.returncode == 0 and os.listdir(names.directory()) == []


def test_a_client_that_let_alerts_pile_up_still_gets_its_result(cli):
    talkative = """
import sys
from jail.features.named.owner.clients import Clients
alert = Clients.alert
Clients.alert = lambda self, text: [alert(self, text) for _ in range(2000)]
from jail.cli.main import main
main()
"""
    command = [sys.executable, "-c", talkative, "start", "-pdev", "--foreground", "--name", "work"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as owner:
        try:
            assert eventually(lambda: cli("exec", "work", "true").returncode == 0)
            with jail.Jail.connect("work") as j:
                unread = j.spawn(["sleep", mark := marker()])
                j.run([PYTHON, "-Ic", "import ctypes; ctypes.CDLL(None).unshare(0x10000000)"])
                sleeping(mark)[0].kill()
                time.sleep(0.3)
                assert unread.wait(10) == 137
        finally:
            owner.kill()


def test_python_forms(secret):
    mark = marker()
    with jail.Jail.start("work", "dev", memory="1G") as first:
        first.spawn(["sleep", mark])
    assert first.closed and not sleeping(mark)
    second = jail.Jail.connect("work")
    assert (second.name, second.id, second.profile.memory) == ("work", first.id, 1 << 30)
    with pytest.raises(jail.DeniedError):
        second.write_file("/usr/planted", "")
    with pytest.raises(FileNotFoundError):
        second.read_file("absent")
    running = second.spawn(["sleep", mark])
    jail.Jail.connect("work").stop()
    assert running.wait(10) == 137 and running.result.aborted and second.closed
    with pytest.raises(jail.SetupError, match="has ended"):
        second.run(["true"])
    with jail.Jail.start("work", "dev") as newer:
        second.stop()
        assert newer.run(["true"]).exit_code == 0
    with pytest.raises(jail.ProfileError, match="outlives this process"):
        jail.Jail.start("other", on_alert=print)
    with pytest.raises(jail.ProfileError, match="leave out confirm"):
        jail.Jail.start("other", confirm=print)


def test_asyncio_forms():
    async def main():
        async with jail.AsyncJail.start("work", "dev") as first:
            await first.write_file("/tmp/note", "kept")
        second = await jail.AsyncJail.connect("work")
        assert (await second.run(["cat", "/tmp/note"])).stdout == b"kept"
        await jail.AsyncJail.connect("work").stop()
        assert second.closed
        with pytest.raises(jail.SetupError, match="no jail named work"):
            await jail.AsyncJail.connect("work")

    asyncio.run(main())


def test_bad_names(cli):
    for name in ("", "../a", "a/b", ".a", "-a", "a b", "a\n", "é", "a" * 65, None):
        for use in (jail.Jail.start, jail.Jail.connect):
            with pytest.raises(jail.ProfileError, match="cannot name a jail"):
                use(name)
    for words in (["start", "--name", "../a"], ["exec", "../a", "true"], ["stop", "../a"]):
        done = cli(*words)
        assert done.returncode == 125 and "cannot name a jail" in done.stderr


def test_a_long_name_in_a_long_state_directory(named, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ("long" * 50)))
    named(name=(name := "n" * 64))
    assert cli("exec", name, "echo", "in").stdout == "in\n"


def test_a_jail_of_another_protocol_is_refused_and_can_be_stopped(named, monkeypatch):
    owner = named()
    monkeypatch.setattr(names, "BANNER", b"jail 999 9.9.9")
    with pytest.raises(jail.SetupError, match=r"protocol differs.*`jail stop work`"):
        jail.Jail.connect("work")
    newer = "from jail.protocol import message; message.VERSION = 999; import jail.__main__ as m"
    assert python(f"{newer}; m.main()", "stop", "work").returncode == 0 and have_ended([owner])


def test_a_suspended_owner_is_a_clear_error_and_can_be_stopped(named, cli, monkeypatch):
    (owner := named()).suspend()
    monkeypatch.setattr(connecting, "_PATIENCE", 0.2)
    with pytest.raises(jail.SetupError, match=r"did not answer.*`jail stop work`"):
        jail.Jail.connect("work")
    assert cli("stop", "work").returncode == 0 and have_ended([owner])


def test_ps_shows_names_labels_and_ports_and_kill_frees_the_name(named, cli):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    name = f"n{marker()}"
    owner = named("--agent-id", "ann", "--task-id", "7", "--publish", port, name=name)
    cli("exec", "--detach", name, PYTHON, "-m", "http.server", "-b", "127.0.0.1", port)

    def page():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/README.md").read()
        except OSError:
            return None

    assert eventually(page) == b"TODO: write\n"
    (row,) = (line for line in cli("ps").stdout.splitlines() if name in line)
    assert {name, f"{port}:{port}", "agent=ann", "task=7"} <= set(row.split())
    assert cli("kill", name).returncode == 0 and eventually(lambda: have_ended([owner]))
    assert records(cli, "jail")[-1]["outcome"] == "died" and os.listdir(names.directory()) == []


def test_foreground_tells_systemd_and_ends_on_sigterm(cli):
    address = f"jail-test-{marker()}"
    command = [*JAIL, "start", "--foreground", "-p", "dev", "--name", "work"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{address}")
        systemd.settimeout(30)
        env = os.environ | {"NOTIFY_SOCKET": f"@{address}"}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE) as owner:
            try:
                assert systemd.recv(64) == b"READY=1"
                unshare = "import ctypes; ctypes.CDLL(None).unshare(0x10000000)"
                assert cli("exec", "work", PYTHON, "-Ic", unshare).returncode == 0
            finally:
                owner.send_signal(signal.SIGTERM)
            assert b"alert: refused unshare" in owner.stderr.read() and owner.wait() == 0


@pytest.mark.parametrize("how", ["--", "--detach"])
def test_exec_imports_nothing_heavy(named, how):
    named()
    code = f"import sys; sys.path.append({str(Path(jail.__file__).parents[1])!r})\n"
    code += "from jail.__main__ import main; main()"
    command = [sys.executable, "-IS", "-X", "importtime", "-c", code, "exec", "work", how, "true"]
    done = subprocess.run(command, input="", capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    heavy = "typing enum re contextlib dataclasses click socket threading pickle json psutil"
    assert "jail.features.named.cli.exec" in imported and imported.isdisjoint(
        [*heavy.split(), "jail.owner"]
    )


def test_an_agent_on_the_host_has_its_shell_in_the_jail(named, ws, secret, tmp_path):
    named()
    (below := ws / "a b").mkdir()
    wrapper = tmp_path / "jail-bash"
    wrapper.write_text(f"#!{sys.executable}\nfrom jail.jail_bash import main; main()")
    wrapper.chmod(0o755)

    def shell(script, cwd=below, name="work", **more):
        env = os.environ | {"JAIL_NAME": name}
        how = {"shell": True, "executable": wrapper, "capture_output": True, "text": True}
        return subprocess.run(script, cwd=cwd, env=env, input="typed", **how, **more)

    done = shell("cat > /tmp/note; pwd; touch made; exit 9")
    assert (done.returncode, done.stdout) == (9, f"{below}\n") and (below / "made").exists()
    assert shell("cat /tmp/note").stdout == "typed"
    assert shell(f"cat {secret}").returncode == 1
    assert shell("touch ran", cwd=secret.parent).returncode == 125
    assert shell("touch ran", name="").returncode == 125
    assert shell("touch ran", name="absent").returncode == 125 and not (below / "ran").exists()
