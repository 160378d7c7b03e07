import contextlib
import itertools
import os
import random
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import JAIL, PYTHON, eventually, holding, marker, sh

import jail

pytestmark = pytest.mark.timeout(3600)


def escape(secret, mark):
    """Leaves a trace in the workspace if any layer is missing, and tries to outlive the jail."""
    seen = f"test -e {secret} || grep -q -e 'Seccomp:.0' -e 'NoNewPrivs:.0' /proc/self/status"
    return f"{seen} && touch unconfined; setsid sleep {mark} & sleep 0.02"


def ours(*names):
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.name() in names)
    return found


@pytest.mark.parametrize("victim", ["jail-server", "jail-launcher", "bwrap"])
def test_killing_any_part_at_any_moment(victim, count, ws, secret, nothing_left):
    chance, mark, hits = random.Random(victim), marker(), 0
    with ThreadPoolExecutor(1) as thread:
        while hits < count(10, 250):
            call = thread.submit(sh, escape(secret, mark))
            time.sleep(chance.uniform(0, 0.05) * chance.random())
            with contextlib.suppress(psutil.Error, IndexError):
                chance.choice(ours(victim)).kill()
                hits += 1
            with contextlib.suppress(jail.SetupError):
                assert call.result(timeout=40).exit_code in (0, 137)
            assert eventually(lambda: not holding(mark)) and not (ws / "unconfined").exists()
            assert jail.run(["echo", "next"]).stdout == b"next\n"
    assert eventually(lambda: not holding(str(ws)))
    nothing_left()


CALLER = """
import jail, sys
jail.run(["true"]); print(flush=True)
while True: jail.run(["sh", "-c", sys.argv[1]], "dev", stage=len(sys.argv) > 2)
"""


def test_killing_the_caller_at_any_moment(count, ws, home, secret, nothing_left, cli):
    chance, mark = random.Random(1), marker()
    for turn in range(count(10, 250)):
        command = [sys.executable, "-c", CALLER, escape(secret, mark), *["staged"] * (turn % 2)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as caller:
            caller.stdout.readline()
            server = psutil.Process(caller.pid).children()
            time.sleep(chance.uniform(0, 0.08))
            caller.kill()
            if turn % 3 == 0:  # Its fork server too, so that nobody is left to clear up.
                server[0].kill()
        assert eventually(lambda: not holding(mark)) and not (ws / "unconfined").exists()
    assert cli("run", "-p", "dev", "--stage", "true").returncode == 0
    assert eventually(lambda: not holding(str(ws)))
    assert os.listdir(home / ".local/state/jail/stages") == []
    nothing_left()


def test_the_trace_of_an_unconfined_command_would_be_seen(ws, secret):
    subprocess.run(["sh", "-c", escape(secret, 0)], check=True)
    assert (ws / "unconfined").exists()


def test_a_full_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    small = ["bwrap", "--dev-bind", "/", "/", "--size", "262144", "--tmpfs", disk]
    script = f"""export XDG_STATE_HOME={disk}
        "$@" run -p dev --stage sh -c 'head -c 1M /dev/zero > big'; echo $?
        for n in $(seq 12); do "$@" run echo ran > /dev/null || {{ echo $?; break; }}; done
        "$@" discard > /dev/null; "$@" run echo again; "$@" audit check"""
    done = subprocess.run([*small, "sh", "-c", script, "sh", *JAIL], capture_output=True, text=True)
    assert done.stdout.split()[:4] == ["1", "125", "again", "ok:"], done.stderr
    assert "No space left" in done.stderr and "Traceback" not in done.stderr


def test_running_out_of_descriptors_at_every_step(nothing_left):
    limits, outcomes = resource.getrlimit(resource.RLIMIT_NOFILE), set()
    for free in range(24):
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(0))
        try:
            for _ in range(free):
                os.close(taken.pop())
            outcomes.add(jail.run(["cat"], input=b"ran").stdout)
        except jail.JailError as error:
            outcomes.add("Too many open files" in str(error) or error)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            for fd in taken:
                os.close(fd)
    assert outcomes == {True, b"ran"}
    nothing_left()


@pytest.mark.parametrize(
    "grants",
    [{}, {"hide": ["*.pem"], "allow_host": ["example.com"]}, {"stage": True}, {"checkpoint": True}],
    ids=["plain", "patterns and network", "stage", "checkpoint"],
)
def test_running_out_of_threads_at_every_step(monkeypatch, nothing_left, grants):
    def start_if_any_is_left(thread):
        if next(started) >= free:
            raise RuntimeError("can't start new thread")
        start(thread)

    start, outcomes = threading.Thread.start, set()
    for free in range(10):  # noqa: B007
        started = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", start_if_any_is_left)
            try:
                outcomes.add(jail.run(["cat"], "dev", input=b"ran", **grants).stdout)
            except jail.SetupError as error:
                outcomes.add("no thread is left" in str(error) or error)
    assert outcomes == {True, b"ran"}
    nothing_left()


FORKS = """
import os, time
for _ in range(12):  # 4096 at the most, should the limit fail.
    try: os.fork(); os.setsid()
    except OSError: pass
end = time.monotonic() + 20
while time.monotonic() < end: time.sleep(0.01)
"""


@pytest.mark.parametrize(
    "command",
    [["yes"], [PYTHON, "-ISc", FORKS], ["sh", "-c", "trap '' INT TERM HUP QUIT; sleep 60"]],
    ids=["floods", "forks", "ignores-signals"],
)
def test_a_command_that_will_not_stop(command, nothing_left):
    with jail.Jail("dev", processes=48) as j:
        result = j.run(command, timeout=2)
        assert result.status == "timeout" and len(result.stdout) <= 1 << 20
        assert eventually(lambda: j.run(["echo", "usable"]).stdout == b"usable\n")
    nothing_left()
