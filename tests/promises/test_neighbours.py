"""Promises 10 and 11 hold whatever one command does to another."""

import json
import subprocess
import sys

import pytest
from support import PYTHON, eventually, holding, marker, py, sleeping, without_cgroups

import jail

# Stops each new process before it can execute, until it has caught one. Then it runs `argv[1]`.
STOP_THE_NEXT = """
import os, signal, sys, time
print("ready", flush=True)
pid, until = os.getpid() + 1, time.monotonic() + 60
while time.monotonic() < until:
    try:
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.05)
        if open(f"/proc/{pid}/comm").read() == "jail-launcher\\n":
            break
        os.kill(pid, signal.SIGKILL)
    except ProcessLookupError:
        continue
    except OSError:
        pass
    pid += 1
print("caught", flush=True)
exec(sys.argv[1])
"""
# Starts commands until one of them is caught.
CALLER = f"""
import json, select, sys, threading, jail
j = jail.Jail("dev", memory="100M", timeout="none")
hostile = j.spawn([{PYTHON!r}, "-Ic", {STOP_THE_NEXT!r}, sys.argv[1]])
assert hostile.stdout.readline() == b"ready\\n"
def start_commands():
    while True:
        j.run(["true"], env={{"PATH": "/none:" * 2000 + "/usr/bin"}})
threading.Thread(target=start_commands, daemon=True).start()
assert hostile.stdout.readline() == b"caught\\n"
print("caught", flush=True)
hostile.wait()
print(json.dumps([hostile.result.status, hostile.stdout.read().decode()]))
"""


def test_memory_is_held_while_a_new_command_is_stopped():
    afterwards = "data = b'x' * (200 << 20); time.sleep(3); print('survived')"
    command = [*without_cgroups(), sys.executable, "-c", CALLER, afterwards]
    said = subprocess.run(command, capture_output=True, text=True, timeout=100).stdout
    assert json.loads(said.splitlines()[-1]) == ["memory", ""]


def test_the_jail_ends_with_its_caller_while_a_new_command_is_stopped():
    mark = marker()
    command = [sys.executable, "-c", CALLER, f"os.execvp('sleep', ['sleep', '{mark}'])"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"caught\n" and eventually(lambda: sleeping(mark))
        caller.kill()
    assert eventually(lambda: not holding(mark))


def test_a_start_beside_another_command_fails_as_it_does_alone():
    with jail.Jail("dev") as j:
        j.write_file("/tmp/plain", "not a program")
        alone = [j.run([name]) for name in ("missing", "/tmp/plain", "true")]
        with j.spawn(["sleep", "60"]):
            beside = [j.run([name]) for name in ("missing", "/tmp/plain", "true")]
    assert [r.exit_code for r in beside] == [r.exit_code for r in alone] == [127, 126, 0]


def test_a_process_that_keeps_changing_its_pid_does_not_outlive_the_timeout():
    hopping = """
import os, time
until = time.monotonic() + 60
if os.fork():
    time.sleep(60)
while time.monotonic() < until:
    if os.fork():
        os._exit(0)
    os.setsid()
"""
    with jail.Jail("dev") as j, j.spawn([PYTHON, "-Ic", hopping], timeout=2) as process:
        assert process.wait() == 124
        assert eventually(lambda: process.stdout.peek(1) == b"")  # Nothing holds the pipe.


def test_a_tracer_cannot_hold_up_the_launcher(profile):
    seize = """
import ctypes, sys, time
print(ctypes.CDLL(None).ptrace(0x4206, int(sys.argv[1]), 0, 0), flush=True)
time.sleep(60)
"""
    traced = "import ctypes, os; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1));"
    traced += "print(os.getpid(), flush=True); input()"
    with jail.Jail(profile('[syscalls]\nallow = ["ptrace"]')) as j:
        victim = j.spawn([PYTHON, "-Ic", traced])
        tracer = j.spawn([PYTHON, "-Ic", seize, victim.stdout.readline().strip()])
        assert tracer.stdout.readline() == b"0\n"
        victim.stdin.write(b"\n")
        assert victim.stdout.read() == b""
        assert j.run(["sleep", "60"], timeout=0.2).status == "timeout" and not j.closed
        tracer.kill()
        assert victim.wait() == 0


@pytest.mark.parametrize(("request_", "works"), [("F_SETLEASE", False), ("F_SETFL", True)])
def test_no_command_can_make_others_wait_on_a_lease(request_, works):
    code = f"import fcntl; fcntl.fcntl(open('README.md'), fcntl.{request_}, fcntl.F_RDLCK)"
    assert subprocess.run([PYTHON, "-Ic", code]).returncode == 0
    assert (py(code).exit_code == 0) == works
