"""No signal is lost, and no handler's exception leaves anything behind."""

import ctypes
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from support import JAIL, eventually, have_ended, marker, sleeping

import jail
from jail import interrupts
from jail.errors import host_failures
from jail.owner.owner import Owner


def to_another_thread(process, number):
    """Python then only notes it, as it does when the signal comes just before the poll."""
    thread = max(each.id for each in process.threads() if each.id != process.pid)
    tgkill = {"x86_64": 234, "aarch64": 131}[os.uname().machine]
    assert ctypes.CDLL(None).syscall(tgkill, process.pid, thread, int(number)) == 0


@pytest.mark.parametrize("how", [["run", "-p", "dev"], ["exec", "work"]])
def test_a_signal_that_does_not_interrupt_the_wait_reaches_the_command(named, how):
    named()
    mark = marker()
    with subprocess.Popen([*JAIL, *how, "--", "sleep", mark], stdin=subprocess.DEVNULL) as caller:
        process = psutil.Process(caller.pid)
        assert eventually(lambda: sleeping(mark) and process.num_threads() > 1)
        assert eventually(lambda: process.status() == "sleeping")
        to_another_thread(process, signal.SIGTERM)
        assert caller.wait(30) == 128 + signal.SIGTERM


def test_such_a_signal_ends_a_named_jail(named):
    to_another_thread(owner := named(), signal.SIGTERM)
    assert eventually(lambda: have_ended([owner]))


SLOW_SETSID = """
import os, signal, time, jail
from jail.client.driver import drive
from jail.owner import forkserver
from jail.policy import calls
setsid = os.setsid
os.setsid = lambda: (time.sleep(0.3), setsid())
forkserver.start_by_fork()
with jail.Jail("dev") as j, j.spawn(["sleep", "60"]):
    with j._link.start(calls.checked(["sleep", "20"]), []) as command:
        command.send_signal(signal.SIGTERM)
        drive(command)
        print(command.finish(b"", b"").exit_code)
"""


def test_a_signal_waits_for_a_command_that_has_no_process_group_yet():
    done = subprocess.run([sys.executable, "-c", SLOW_SETSID], capture_output=True, check=True)
    assert done.stdout == b"143\n"


ALARMS = """
import jail, os, random, signal
class Late(Exception): pass
def ring(*_):
    if armed: raise Late
signal.signal(signal.SIGALRM, ring)
chance, rung = random.Random(1), 0
with jail.Jail("dev") as j:
    j.run(["true"]); before = len(os.listdir("/proc/self/fd"))
    for _ in range(1000):
        try:
            armed = True; signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 0.003))
            j.run(["true"]); armed = False
        except Late:
            armed, rung = False, rung + 1
            j.exists("/")  # Or abandoned requests pile up, and use up the descriptors in flight.
    assert rung > 50 and signal.getsignal(signal.SIGALRM) is ring
    assert len(os.listdir("/proc/self/fd")) == before and j.run(["true"]).exit_code == 0
"""


def test_an_alarm_may_raise_at_any_moment_of_a_run():
    subprocess.run([sys.executable, "-c", ALARMS], check=True, timeout=100)


@pytest.fixture
def heard():
    heard = []

    def fail(number, _):
        heard.append(number)
        raise TimeoutError

    before = {number: signal.signal(number, fail) for number in (signal.SIGUSR1, signal.SIGUSR2)}
    yield heard
    for number, handler in before.items():
        signal.signal(number, handler)


def test_every_deferred_signal_is_handled_though_the_first_raises(heard):
    with pytest.raises(TimeoutError), interrupts.deferred():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
        assert heard == []
    assert heard == [signal.SIGUSR1, signal.SIGUSR2]


def test_a_handler_can_end_a_callback(heard):
    def callback(_):
        signal.raise_signal(signal.SIGUSR1)
        heard.append("went on")

    with jail.Jail("dev") as j, pytest.raises(TimeoutError):
        j.run(["echo"], on_stdout=callback)
    assert heard == [signal.SIGUSR1]


def test_a_signal_that_another_thread_takes_ends_the_wait(heard):
    timer = threading.Timer(0.5, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGUSR1))
    mark = marker()
    with jail.Jail("dev") as j, pytest.raises(TimeoutError):
        timer.start()
        j.run(["sh", "-c", f"sleep 20; touch {mark}"])
    assert not os.path.exists(mark)


def test_a_handler_that_raises_as_a_pool_opens_leaves_no_jail(heard, monkeypatch):
    real, opened = Owner.__init__, []

    def interrupted(self, asked):
        real(self, asked)
        opened.append(self)
        if not heard and threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGUSR1)

    monkeypatch.setattr(Owner, "__init__", interrupted)
    with pytest.raises(TimeoutError):
        jail.Pool(size=1)
    assert opened and not any(owner.alive for owner in opened)


def test_a_handlers_own_error_is_not_taken_for_the_hosts():
    with pytest.raises(TimeoutError), host_failures("wait"):
        raise TimeoutError("alarm")
