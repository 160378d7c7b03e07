"""A caller that is interrupted, or stopped and continued, at random moments."""

import random
import signal
import subprocess
import sys
import time

import pytest
from support import eventually, holding, marker

pytestmark = pytest.mark.timeout(3600)

CALLER = """
import gc, os, select, signal, sys, jail, psutil

def on_interrupt(*_):
    global armed
    if armed:
        armed = False
        raise KeyboardInterrupt

def one_round():
    script = ["sh", "-c", f"sleep {sys.argv[1]} & echo ok"]
    for result in (jail.run(script, "dev", timeout=20), kept.run(["echo", "ok"]), pool.run(script)):
        assert (result.stdout, result.exit_code, result.aborted) == (b"ok\\n", 0, False), result

def descriptors():
    gc.collect()
    return psutil.Process().num_fds()

armed, interrupts = False, 0
signal.signal(signal.SIGINT, on_interrupt)
jail.run(["true"])
before = descriptors()
with jail.Jail("dev", timeout=20) as kept, jail.Pool("dev", size=1, timeout=20) as pool:
    one_round()
    print(flush=True)
    while not select.select([0], [], [], 0)[0]:
        try:
            armed = True
            one_round()
            armed = False
        except KeyboardInterrupt:
            interrupts += 1
    one_round()
print(descriptors() - before, interrupts, flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("disturbance", ["interrupt", "stop"])
def test_a_disturbed_caller_goes_on_working(disturbance, count, cli):
    chance, mark = random.Random(disturbance), marker()
    command = [sys.executable, "-c", CALLER, mark]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        for _ in range(count(40, 2000)):
            time.sleep(chance.uniform(0, 0.08))
            if disturbance == "interrupt":
                caller.send_signal(signal.SIGINT)
            else:
                caller.send_signal(signal.SIGSTOP)
                time.sleep(chance.uniform(0, 0.03))
                caller.send_signal(signal.SIGCONT)
        leaked, interrupts = map(int, caller.communicate(timeout=60)[0].split())
    assert leaked <= 0 and (interrupts > 0) == (disturbance == "interrupt")
    assert eventually(lambda: not holding(mark))
    assert cli("audit", "check").returncode == 0
