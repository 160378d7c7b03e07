"""Whatever happens to a call, the caller stays healthy and is told the true cause."""

import asyncio
import contextlib
import gc
import itertools
import json
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import uvloop
from support import PYTHON, eventually, holding, marker, sh, sleeping

import jail
from jail import places


def records():
    with open(f"{places.state_dir()}/audit/audit.jsonl") as log:
        return [json.loads(line) for line in log]


def launcher_of(mark):
    return eventually(lambda: sleeping(mark))[0].parent()


@contextlib.contextmanager
def interrupt_at_line(wanted):
    """Sends SIGINT when the main thread reaches its `wanted`-th line of jail's code."""
    lines, package = itertools.count(), os.path.dirname(jail.__file__)
    sent = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(package):
            return None
        if event == "line" and next(lines) == wanted:
            sent.append(True)
            signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        yield sent
    finally:
        sys.settrace(None)


@pytest.mark.parametrize("use, stride", [("open", 3), ("spawn", 5), ("file", 3), ("fresh", 41)])
def test_an_interrupt_at_any_line_leaves_the_library_usable(use, stride):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with jail.Jail("dev") as j:
        work = {
            "open": lambda: j.run(["cat"], input="x"),
            "spawn": lambda: j.spawn(["true"]).close(),
            "file": lambda: j.write_file("/tmp/x", "x"),
            "fresh": lambda: jail.run(["true"]),
        }[use]
        work()
        gc.collect()
        before = psutil.Process().num_fds()
        for line in itertools.count(0, stride):
            raised = False
            try:
                with interrupt_at_line(line) as sent:
                    work()
            except KeyboardInterrupt:
                raised = True
            assert raised == bool(sent), line
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if not sent:
                break
        assert line > 20 and j.run(["echo", "ok"]).stdout == b"ok\n"
        work()
        gc.collect()
        # The open jail's watcher has a file open now and then.
        assert eventually(lambda: psutil.Process().num_fds() <= before)
    signal.signal(signal.SIGINT, handler)
    actions = [record["action"] for record in records()]
    assert use == "spawn" or actions.count("command") == actions.count("result")


@pytest.mark.parametrize(
    "victim, number, cause",
    [
        ("launcher", signal.SIGSEGV, "its launcher died of signal 11"),
        ("launcher", signal.SIGKILL, "its launcher died of signal 9"),
        ("server", signal.SIGKILL, "fork server died"),
    ],
)
def test_a_crash_is_named(victim, number, cause):
    mark = marker()
    with jail.Jail("dev", memory="200M") as j, ThreadPoolExecutor(1) as thread:
        hog = j.run([PYTHON, "-c", "import time; b = b'x' * (400 << 20); time.sleep(9)"])
        assert (hog.status, hog.aborted) == ("memory", False)
        call = thread.submit(j.run, ["sleep", mark])
        launcher = launcher_of(mark)
        (launcher if victim == "launcher" else launcher.parent()).send_signal(number)
        result = call.result(20)
        assert (result.status, result.exit_code, result.aborted) == ("signaled", 137, True)
        assert result.denials == []
        # The fork server's death also takes bubblewrap along, and either may be noticed first.
        assert cause in result.warnings[0] or victim == "server"
        with pytest.raises(jail.SetupError, match="the jail has ended: "):
            j.run(["true"])


def test_jail_kill_is_told_from_a_command_that_is_killed(cli):
    mark = marker()
    with jail.Jail("dev") as j, ThreadPoolExecutor(1) as thread:
        own = j.run(["sh", "-c", "kill -9 $$"])
        assert (own.exit_code, own.aborted, own.warnings) == (137, False, [])
        call = thread.submit(j.run, ["sleep", mark])
        assert eventually(lambda: sleeping(mark)) and cli("kill", j.id).returncode == 0
        result = call.result(20)
    assert (result.exit_code, result.aborted) == (137, True) and "jail kill" in result.warnings[0]
    assert [r for r in records() if r["action"] == "result"][-1]["aborted"] is True


def test_too_many_commands_meet_open_files_and_the_jail_lives(profile):
    def most(open_files):
        with jail.Jail(profile(f"[limits]\nopen_files = {open_files}"), processes=500) as j:
            started = [j.spawn(["sleep", "60"]) for _ in range(135)]
            refused = [each.result for each in started if each.result]
            started[0].close()
            assert j.run(["echo", "ok"]).stdout == b"ok\n"
            return refused

    refused = most(256)
    assert {(r.exit_code, r.denials[0].target) for r in refused} == {(126, "open_files")}
    assert most(1024) == []


def test_closing_a_pool_ends_every_run():
    mark = marker()

    def run(pool):
        with contextlib.suppress(jail.SetupError):
            return pool.run(["sleep", mark]).aborted
        return True

    for delay in (0, 0.01, 0.03, 0.1):
        with ThreadPoolExecutor(6) as threads:
            pool = jail.Pool("dev", size=1)
            calls = [threads.submit(run, pool) for _ in range(6)]
            time.sleep(delay)
            pool.close()
            assert not sleeping(mark)
            assert all(call.result(9) for call in calls)


def test_closing_a_jail_ends_a_run_without_a_stall():
    for _ in range(5):
        mark = marker()
        with ThreadPoolExecutor(5) as threads, jail.Jail("dev") as j:
            calls = [threads.submit(j.run, ["sleep", mark]) for _ in range(4)]
            assert eventually(lambda mark=mark: len(sleeping(mark)) == 4)
            threads.submit(j.close).result(9)  # A stall would last 10 s.
            for call in calls:
                assert call.result(9).aborted and "it was closed" in call.result().warnings[0]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_a_cancelled_spawn_leaves_no_survivor(run):
    mark = marker()

    async def main():
        async with jail.AsyncJail("dev") as j:
            for turns in range(12):
                task = asyncio.ensure_future(j.spawn(["sleep", mark]))
                await asyncio.sleep(0)
                eventually(lambda: sleeping(mark))
                time.sleep(0.03)
                for _ in range(turns):
                    await asyncio.sleep(0)
                task.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    (await task).kill()
                await asyncio.sleep(0.01)
                assert eventually(lambda: not sleeping(mark), 5), turns

    run(main())


def test_a_cancellation_ends_one_run_from_another_thread():
    mark, cancel = marker(), jail.Cancellation()
    with jail.Jail("dev") as j, ThreadPoolExecutor(1) as thread:
        call = thread.submit(j.run, ["sh", "-c", f"echo so far; sleep {mark}"], cancel=cancel)
        assert eventually(lambda: sleeping(mark))
        cancel.cancel()
        assert (call.result(20).stdout, call.result().exit_code) == (b"so far\n", 137)
        assert not holding(mark) and j.run(["true"], cancel=jail.Cancellation()).exit_code == 0


STOPPED_CALLER = """
import jail, os, signal
stop = lambda alert: os.kill(os.getpid(), signal.SIGSTOP)
with jail.Jail("dev", on_alert=stop) as j:
    print(j.run(["unshare", "-U"], timeout=1).aborted, j.run(["true"]).exit_code)
"""


def test_a_caller_that_is_stopped_past_the_timeout_reads_the_answer():
    with subprocess.Popen([sys.executable, "-c", STOPPED_CALLER], stdout=subprocess.PIPE) as caller:
        assert eventually(lambda: psutil.Process(caller.pid).status() == psutil.STATUS_STOPPED)
        time.sleep(13.2)  # Past the timeout and its grace.
        caller.send_signal(signal.SIGCONT)
        assert caller.communicate(timeout=30)[0] == b"False 0\n"


HOLDER = """
import fcntl, sys
with open(sys.argv[1], "r+b") as lock:
    fcntl.flock(lock, fcntl.LOCK_EX); print(flush=True); sys.stdin.read()
"""


def test_the_event_loop_runs_while_the_audit_log_is_locked():
    async def main():
        async with jail.AsyncJail("dev") as j:
            process = await j.spawn(["true"])
            await process.wait()
            command = [sys.executable, "-c", HOLDER, f"{places.state_dir()}/audit/head"]
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
                holder.stdout.readline()
                rescue = threading.Timer(4, holder.stdin.close)
                rescue.start()
                call = asyncio.ensure_future(j.run(["true"]))
                await asyncio.sleep(0.3)
                assert not call.done() and not holder.stdin.closed
                rescue.cancel()
            assert (await call).exit_code == 0

    asyncio.run(main())


def test_the_umask_is_the_callers_at_each_call(ws):
    before = os.umask(0o022)
    try:
        with jail.Jail("dev") as j:
            j.run(["touch", "early"])
            os.umask(0o077)
            j.run(["touch", "open"])
            j.write_file("written", "")
            sh("touch fresh")
    finally:
        os.umask(before)
    modes = {name: stat.S_IMODE((ws / name).stat().st_mode) for name in os.listdir(ws)}
    assert [modes[name] for name in ("early", "open", "written", "fresh")] == [0o644] + [0o600] * 3


def test_niceness_is_the_callers_at_each_jail():
    code = "import jail, os; n = lambda: int(jail.run(['nice'], 'dev').stdout)\n"
    code += "first = n(); os.nice(1); print(n() - first)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"1\n"


def test_a_bad_cwd_has_a_result_record():
    with pytest.raises(jail.ProfileError, match="cwd"):
        jail.run(["true"], cwd="absent")
    started, result = records()[-2:]
    assert (result["action"], result["id"]) == ("result", started["id"])
    assert result["outcome"] == "not_started"


def test_a_wrong_keyword_names_the_method():
    with jail.Jail() as j, jail.Pool(size=1) as pool:
        for name, call in {
            "Jail.run": lambda: j.run(["true"], timeot=1),
            "Jail.spawn": lambda: j.spawn(["true"], timeot=1),
            "Pool.run": lambda: pool.run(["true"], timeot=1),
            "run": lambda: jail.run(["true"], timeot=1),
            "Jail": lambda: jail.Jail(timeot=1),
            "Pool": lambda: jail.Pool(timeot=1),
            "AsyncJail": lambda: jail.AsyncJail(timeot=1),
        }.items():
            with pytest.raises(TypeError, match=rf"^{name}\(\) .*'timeot'.*'timeout'"):
                call()


def test_file_errors_have_their_usual_types_and_a_reason(ws, secret):
    os.mkfifo(ws / "fifo")
    (ws / ".env").write_text("KEY=1")
    with jail.Jail() as j:
        with pytest.raises(IsADirectoryError):
            j.read_file("/etc")
        for call, reason in (
            (lambda: j.read_file(secret), jail.Reason.NOT_GRANTED),
            (lambda: j.read_file(".env"), jail.Reason.HIDDEN),
            (lambda: j.write_file("README.md", ""), jail.Reason.READ_ONLY),
            (lambda: j.read_file("fifo"), jail.Reason.NOT_REGULAR),
            (lambda: j.read_file("README.md", max_size=1), jail.Reason.TOO_LARGE),
        ):
            with pytest.raises(jail.DeniedError) as caught:
                call()
            assert caught.value.reason == reason
            assert isinstance(caught.value, PermissionError) == reason.is_policy
        assert j.why("write", "README.md").reason == jail.Reason.READ_ONLY
        assert j.why("read", "README.md").allowed


def test_a_command_that_meets_a_dying_jail_is_not_blamed_on_memory():
    """A fork fails with ENOMEM once the jail's init is exiting."""
    mark = marker()
    with jail.Jail("dev") as j:
        sleeper = j.spawn(["sleep", mark])
        launcher = launcher_of(mark)
        sleeper.kill()
        sleeper.wait()
        time.sleep(0.3)  # Until the watchdog has taken its last look.
        init = psutil.Process(j._link.launcher.init_pid)

        def kill_the_jail_and_resume():
            try:
                init.kill()
                eventually(lambda: not init.is_running() or init.status() == psutil.STATUS_ZOMBIE)
            finally:
                launcher.resume()

        launcher.suspend()  # So that it finds the request ahead of the news of init's death.
        assert eventually(lambda: launcher.status() == psutil.STATUS_STOPPED)
        (timer := threading.Timer(0.5, kill_the_jail_and_resume)).start()
        result = j.run(["true"])
        timer.join()
    assert (result.exit_code, result.aborted, result.denials) == (137, True, [])
