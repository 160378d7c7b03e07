"""Promise 10: a sleeping jail is not sampled, and its limits hold all the same when it wakes."""

import json
import os
import subprocess
import sys

import pytest
from support import PYTHON, without_cgroups

# It waits until its launcher has not woken for half a second, and only then lets the command go on.
CALLER = """
import json, sys, time, jail, psutil
with jail.Jail("dev", **json.loads(sys.argv[1])) as opened:
    command = opened.spawn([sys.argv[2], "-Ic", "open('go').read()\\n" + sys.argv[3]])
    family = psutil.Process().children(recursive=True)
    (launcher,) = [process for process in family if process.name() == "jail-launcher"]
    for _ in range(20):
        before = launcher.num_ctx_switches()
        time.sleep(0.5)
        if launcher.num_ctx_switches() == before:
            break
    else:
        sys.exit("the launcher never rested")
    open("go", "w").close()
    printed = command.stdout.read().decode()
    command.wait(30)
    print(json.dumps([command.result.status, printed]))
"""
HOLD = "data = b'x' * (160 << 20); time.sleep(5)"
SPIN = """
start, used = time.monotonic(), time.process_time()
while time.monotonic() < start + 1: pass
print((time.process_time() - used) / (time.monotonic() - start))
"""


@pytest.fixture(params=["host", "no-cgroups"])
def after_a_rest(request, ws):
    def run(code, **limits):
        os.mkfifo(ws / "go")
        under = without_cgroups() if request.param == "no-cgroups" else []
        words = [json.dumps(limits), PYTHON, f"import os, threading, time\n{code}"]
        return json.loads(subprocess.check_output([*under, sys.executable, "-c", CALLER, *words]))

    return run


@pytest.mark.parametrize(
    "code",
    [
        HOLD,
        f"if os.fork() == 0: {HOLD}\ntime.sleep(5)",
        f"threading.Thread(target=exec, args=[{HOLD!r}, globals()]).start()",
    ],
    ids=["itself", "child", "thread"],
)
def test_memory_is_caught_after_a_rest(after_a_rest, code):
    assert after_a_rest(code, memory="64M")[0] == "memory"


def test_a_rest_saves_up_no_cpu(after_a_rest):
    assert float(after_a_rest(SPIN, cpus=0.1)[1]) < 0.25


def test_a_jail_with_a_disk_limit_rests_too(after_a_rest):
    assert after_a_rest("print('woke')", disk="64M", home="kept")[1] == "woke\n"
