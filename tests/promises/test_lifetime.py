"""Promise 11: nothing outlives the run."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import JAIL, LANDLOCK_CALLS, eventually, holding, lacking, marker, sh, sleeping

import jail
from jail.owner import plans
from jail.policy import options
from jail.server.bwrap import Bubblewrap

CALLERS = {
    "cli": [*JAIL, "run", "-p", "dev", "--", "sh", "-c"],
    "library": [
        sys.executable,
        "-c",
        "import jail, sys; jail.run(['sh', '-c', sys.argv[1]], 'dev')",
    ],
}


def test_a_daemon_ends_with_the_command():
    mark = marker()
    assert sh(f"setsid sleep {mark} & sleep 0.2; kill -0 $! && echo alive").stdout == "alive\n"
    assert not holding(mark)


def test_a_daemon_ends_at_the_timeout():
    mark = marker()
    assert sh(f"(setsid sleep {mark} &); sleep {mark}", timeout=0.5).status == "timeout"
    assert not holding(mark)


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("under", [(), lacking(*LANDLOCK_CALLS)], ids=["host", "no-landlock"])
def test_killing_the_caller_ends_even_a_jail_that_stopped_its_holder(caller, under):
    mark = marker()
    script = f"kill -STOP 2 2>/dev/null; setsid sleep {mark} & wait"
    with subprocess.Popen([*under, *CALLERS[caller], script], stdin=subprocess.DEVNULL) as process:
        assert eventually(lambda: sleeping(mark))
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert eventually(lambda: not holding(mark))
    assert eventually(lambda: not any(map(is_running, family)))


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("caller", CALLERS)
def test_killing_the_caller_at_any_moment_leaves_nothing(caller, ws):
    began, mark, chance = time.monotonic(), marker(), random.Random(2)
    subprocess.run([*CALLERS[caller], "true"], stdin=subprocess.DEVNULL, check=True)
    whole_run = time.monotonic() - began
    for _ in range(12):
        with subprocess.Popen([*CALLERS[caller], f"sleep {mark}"], stdin=subprocess.DEVNULL) as p:
            time.sleep(whole_run * chance.uniform(0.5, 1.1))
            p.kill()
    assert eventually(lambda: not holding(mark) and not holding(str(ws)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_command(number):
    script = "trap 'echo caught; exit 7' INT TERM; echo ready; while :; do sleep 0.1; done"
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen([*CALLERS["cli"], script], **streams) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert (process.stdout.read(), process.wait()) == (b"caught\n", 7)


# The real one, stuck once where it names its child, which is then still waiting for a go-ahead.
STUCK = """#!{python}
import os, sys
if "--info-fd" in sys.argv and not os.path.exists(once := sys.argv[0] + ".ran"):
    open(once, "w").close()
    reader, writer = os.pipe2(os.O_NONBLOCK)
    os.write(writer, bytes(1 << 21))
    os.set_blocking(os.dup2(writer, 3), True)
os.execv("{real}", ["bwrap", *sys.argv[1:]])
"""


def test_killing_the_fork_server_ends_a_half_built_jail(tmp_path, ws):
    (wrapper := tmp_path / "bin/bwrap").parent.mkdir()
    wrapper.write_text(STUCK.format(python=sys.executable, real=shutil.which("bwrap")))
    wrapper.chmod(0o755)
    env = os.environ | {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}
    with subprocess.Popen([*CALLERS["library"], "touch ran"], env=env):
        halves = eventually(lambda: len(found := holding(str(ws))) == 2 and found)
        try:
            next(p for p in halves if p.parent() not in halves).parent().kill()
            assert eventually(lambda: not any(map(is_running, halves)), 10)
        finally:
            for process in filter(is_running, halves):
                process.kill()
    assert (ws / "ran").exists()  # In a second jail, from a new server.


def test_bubblewrap_builds_nothing_until_a_launcher_could_clear_it_up():
    bubblewrap = Bubblewrap(plans.current(options.request("reader", None, {})).spec, {})
    try:
        time.sleep(0.3)
        assert psutil.Process(bubblewrap.pid).children() == []
        bubblewrap.proceed()
        assert eventually(psutil.Process(bubblewrap.pid).children)
    finally:
        bubblewrap.close()
        os.waitpid(bubblewrap.pid, 0)


def test_bubblewrap_gives_up_if_the_fork_server_dies_before_there_is_a_launcher():
    bubblewrap = Bubblewrap(plans.current(options.request("reader", None, {})).spec, {})
    said = os.dup(bubblewrap.descriptors()[0])
    bubblewrap.close()
    with open(said, "rb", buffering=0) as lifeline:
        assert b"bwrap" in lifeline.read(1000)  # A holder would have echoed the zero byte.
    assert os.waitpid(bubblewrap.pid, 0)[1] != 0


def test_a_launcher_that_fails_after_the_fork_servers_death_clears_up(tmp_path, monkeypatch):
    """This bubblewrap kills the server, and then names a child that has no namespaces."""
    mark = marker()
    (fake := tmp_path / "bin").mkdir()
    (fake / "bwrap").write_text(f"""#!/bin/sh
        test "$1" = --help && exit
        /bin/cat <&5 >/dev/null; /bin/sleep {mark} &
        kill -9 $PPID; while test -e /proc/$PPID/fd/0; do :; done; /bin/sleep 0.01
        echo '{{"child-pid":' $! '}}' >&3; printf '\\0'""")
    (fake / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{fake}:{os.environ['PATH']}")
    with pytest.raises(jail.SetupError):
        jail.run(["true"])
    assert eventually(lambda: not holding(mark), 10)


def test_an_error_that_is_kept_keeps_no_descriptor():
    jail.run(["true"], "dev")
    before = psutil.Process().num_fds()
    with pytest.raises(jail.SetupError, match="ended") as kept, jail.Jail("dev") as j:
        psutil.Process(j._link.launcher.init_pid).kill()
        eventually(lambda: not j._link.alive)
        j._link.launcher.why_ended()
        j.run(["true"])
    assert psutil.Process().num_fds() <= before and kept.value


def test_a_bubblewrap_that_dies_before_its_child_is_noticed(tmp_path, monkeypatch):
    """Its child keeps the sockets open, as the real one does while it waits for its go-ahead."""
    mark = marker()
    (fake := tmp_path / "bin").mkdir()
    script = f'#!/bin/sh\ntest "$1" = --help && exit\n/bin/sleep {mark} &\n'
    (fake / "bwrap").write_text(script)
    (fake / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{fake}:{os.environ['PATH']}")
    with pytest.raises(jail.SetupError, match="without a word"):
        jail.run(["true"])
    assert eventually(lambda: not holding(mark))
