"""Promise 10: a sleeping jail is not sampled, and its limits hold all the same when it wakes."""

import json
import os
import subprocess
import sys

import psutil
import pytest
from support import PYTHON, without_cgroups

from jail.features.limits.launcher_confined import sampling
from jail.features.limits.messages import WatchActivity
from jail.features.limits.server.activity import Activity
from jail.linux.descriptors import close_all
from jail.protocol.channel import Channel

# It waits until its launcher has not woken for half a second, and only then lets the command go on.
CALLER = """
import json, sys, time, jail, psutil
with jail.Jail("dev", **json.loads(sys.argv[1])) as opened:
    command = opened.spawn([sys.argv[2], "-Ic", "open('go').read()\\n" + sys.argv[3]])
    family = psutil.Process().children(recursive=True)
    launchers = [process for process in family if process.name() == "jail-launcher"]
    launcher = launchers[0]  # A command has its parent's name until it has started.
    for _ in range(20):
        before = launcher.num_ctx_switches()
        time.sleep(0.5)
        if launcher.num_ctx_switches() == before:
            break
    else:
        sys.exit("the launcher never rested")
    (server,) = [process for process in family if process.name() == "jail-server"]
    if sys.argv[4] == "stopped":
        server.suspend()
    try:
        open("go", "w").close()
        printed = command.stdout.read().decode()
    finally:
        server.resume()
    command.wait(30)
    print(json.dumps([command.result.status, printed]))
"""
HOLD = "data = b'x' * (160 << 20); time.sleep(5)"
SPIN = """
start, used = time.monotonic(), time.process_time()
while time.monotonic() < start + 1: pass
print((time.process_time() - used) / (time.monotonic() - start))
"""


# `slow` spares the runs as an ordinary user, who has no cgroup. Root and the guests run both.
@pytest.fixture(params=[pytest.param("host", marks=pytest.mark.slow), "no-cgroups"])
def after_a_rest(request, ws):
    def run(code, server="running", **limits):
        os.mkfifo(ws / "go")
        under = without_cgroups() if request.param == "no-cgroups" else []
        words = [json.dumps(limits), PYTHON, f"import os, threading, time\n{code}", server]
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


def test_a_stopped_fork_server_leaves_no_jail_unwatched(after_a_rest):
    assert after_a_rest(HOLD, server="stopped", memory="64M")[0] == "memory"


def test_processes_are_counted_after_a_rest(after_a_rest):
    code = "for _ in range(20): os.fork() or (time.sleep(3), os._exit(0))\n"
    assert after_a_rest(code + "time.sleep(3); print('survived')", processes=8)[1] == ""


def test_a_rest_saves_up_no_cpu(after_a_rest):
    assert float(after_a_rest(SPIN, cpus=0.1)[1]) < 0.25


def test_disk_is_measured_after_a_rest(after_a_rest):
    code = "print('woke', flush=True); open(os.path.expanduser('~/f'), 'wb').write(bytes(9 << 20))"
    code += "; time.sleep(5); print('survived')"
    assert after_a_rest(code, disk="4M", home="kept")[1] == "woke\n"


def test_the_end_of_a_watched_process_ends_the_watch():
    """Its pid in the jail may be a new process's by the time that the launcher looks."""
    script = "sleep 30 & echo; read line; kill $!; wait; echo; read line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    activity, (near, far) = Activity(), Channel.pair()
    with near, far, subprocess.Popen(["sh", "-c", script], **pipes) as parent:
        parent.stdout.readline()
        activity.watch(near, WatchActivity(7, parent.pid, [], 0.01))
        answer, fds = far.receive(wait=False)
        close_all(fds)
        assert answer.pids
        parent.stdin.write(b"\n")
        parent.stdout.readline()
        activity.look()
        answer, _ = far.receive(wait=False)
        assert (answer.serial, answer.pids, activity.due) == (7, [], None)


def test_a_jail_rests_though_proc_hides_its_launcher(public_directory):
    """As a unit's ProtectProc=invisible does."""
    if os.getuid() != 0:
        pytest.skip("only root can see what /proc hides")
    hide = 'mount -t proc -o hidepid=invisible proc /proc && exec "$@"'
    code = f"""import os, time, psutil
if os.fork() == 0:
    os.setgroups([]); os.setgid(65534); os.setuid(65534)
    os.makedirs("{public_directory}/ws"); os.chdir("{public_directory}/ws")
    os.execv({sys.executable!r}, [{sys.executable!r}, *"-m jail run -p dev sleep 30".split()])
for _ in range(20):
    launchers = [each for each in psutil.process_iter() if each.name() == "jail-launcher"]
    before = [each.num_ctx_switches() for each in launchers]
    time.sleep(1)
    if before and before == [each.num_ctx_switches() for each in launchers]:
        raise SystemExit(print("rested"))"""
    under = ["unshare", "--mount", "--pid", "--fork", "sh", "-c", hide, "sh"]
    env = os.environ | {"HOME": f"{public_directory}/home"}
    assert subprocess.check_output([*under, sys.executable, "-c", code], env=env) == b"rested\n"


def test_a_sample_outlives_the_jails_init(monkeypatch):
    def gone(pid):
        raise psutil.NoSuchProcess(pid)

    monkeypatch.setattr(psutil, "Process", gone)
    assert sampling.cpu_time({}) == pytest.approx(sum(os.times()[2:4]), abs=0.1)
