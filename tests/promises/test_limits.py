"""Promise 10: limits. Each is tried with whatever cgroups the host has, and with none."""

import json

import pytest
from support import PYTHON, without_cgroups

import jail

TOUCH = "import time; data = b'x' * (%d << 20); time.sleep(1); print('survived')"
FORK = """
import os, time
for count in range(40):
    try:
        if os.fork() == 0: time.sleep(30); os._exit(0)
    except BlockingIOError: raise SystemExit(f"stopped at {count}")
time.sleep(1); print("survived")
"""
SPIN = """
import time
start, used = time.monotonic(), time.process_time()
while time.monotonic() < start + 2: pass
print((time.process_time() - used) / (time.monotonic() - start))
"""


@pytest.fixture(params=["host", "no-cgroups"])
def run(cli, request):
    def run(*options, code):
        under = without_cgroups() if request.param == "no-cgroups" else ()
        done = cli("run", "--json", "-p", "dev", *options, PYTHON, "-Ic", code, under=under)
        result = json.loads(done.stdout)
        assert done.returncode == result["exit_code"]
        assert under == () or result["enforced"]["memory"] == "watchdog"
        return result

    return run


def limits(result):
    return [denial["target"] for denial in result["denials"] if denial["kind"] == "limit"]


def test_wall_time():
    result = jail.run(["sh", "-c", "trap '' TERM INT; sleep 60"], "dev", timeout=0.3)
    assert (result.status, result.exit_code) == ("timeout", 124)
    assert result.denials[0].target == "timeout"
    assert jail.run(["sleep", "0.4"], "dev", timeout="1m").status == "exited"


def test_memory(run):
    result = run("--memory", "64M", code=TOUCH % 160)
    assert (result["status"], result["exit_code"], limits(result)) == ("memory", 137, ["memory"])
    granted = run("--memory", "400M", code=TOUCH % 160)
    assert granted["stdout"] == "survived\n" and granted["peak_memory"] > 160 << 20


def test_memory_counts_the_whole_tree(run):
    code = "import os, time; os.fork(); os.fork(); data = b'x' * (40 << 20); time.sleep(20)"
    assert run("--memory", "100M", code=code)["status"] == "memory"


def test_processes(run):
    result = run("--processes", "10", code=FORK)
    assert "survived" not in result["stdout"]
    assert limits(result) == ["processes"]
    assert "stopped at 9" in result["stderr"] or result["enforced"]["processes"] == "watchdog"
    assert run("--processes", "64", code=FORK)["stdout"] == "survived\n"


def test_cpu(run):
    assert float(run("--cpus", "0.2", code=SPIN)["stdout"]) < 0.4


def test_a_tree_that_wakes_itself_gains_no_cpu(run):
    code = """
import ctypes, signal, struct
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
libc.timer_create(1, struct.pack("Pii48x", 0, signal.SIGCONT, 0), ctypes.byref(timer))
libc.timer_settime(timer, 0, struct.pack("4l", 0, 10**6, 0, 10**6), None)
"""
    result = run("--cpus", "0.1", code=code + SPIN.replace("+ 2", "+ 5"))
    assert limits(result) == ["cpus"] or float(result["stdout"]) < 0.4


@pytest.mark.parametrize("limit", [20, 300])
def test_open_files(profile, limit):
    code = "import os; print(len([os.dup(0) for _ in range(%d)]))"
    limited = profile(f"[limits]\nopen_files = {limit}")
    assert b"Too many open" in jail.run([PYTHON, "-c", code % limit], limited).stderr
    assert jail.run([PYTHON, "-c", code % (limit - 5)], limited).exit_code == 0


def test_file_size(ws, profile):
    command = ["dd", "if=/dev/zero", "of=big", "bs=1M", "count=2"]
    result = jail.run(command, profile('[limits]\nfile_size = "1M"'))
    assert result.denials[0].target == "file_size" and (ws / "big").stat().st_size == 1 << 20
    assert jail.run(command, "dev").exit_code == 0


def test_tmp_size_bounds_all_scratch_space_together(profile):
    command = ["sh", "-ec", "for d in /tmp ~ /dev/shm; do head -c 1M /dev/zero > $d/f; done"]
    result = jail.run(command, profile('[limits]\ntmp_size = "2500K"'))
    assert result.exit_code == 1 and result.denials[0].target == "tmp_size"
    assert jail.run(command, profile('[limits]\ntmp_size = "4M"')).exit_code == 0


def test_output_keeps_its_start_and_end(cli):
    result = jail.run(["seq", "100000"], "dev", max_output=100)
    assert result.truncated and result.exit_code == 0 and len(result.stdout) == 100
    assert result.stdout.startswith(b"1\n2\n") and result.stdout.endswith(b"\n100000\n")
    streamed = cli("run", "-p", "dev", "--max-output", "100", "seq", "100000", text=False)
    assert streamed.stdout == result.stdout and b"--max-output" in streamed.stderr
    assert not jail.run(["seq", "100000"], "dev").truncated
    assert len(cli("run", "head", "-c", "3M", "/dev/zero").stdout) == 3 << 20


def test_memory_is_seen_after_the_first_thread_exits(run):
    code = f"""
import ctypes, threading, time
threading.Thread(target=lambda: (time.sleep(0.2), exec({TOUCH % 160!r}))).start()
ctypes.CDLL(None).pthread_exit(0)
"""
    assert run("--memory", "64M", "--timeout", "30", code=code)["status"] == "memory"
