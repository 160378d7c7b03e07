"""Real cgroup v2 limits, in a hardened service and for a logged-in user."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import JAIL, eventually, marker, py, sh, sleeping

import jail

LIMITS = ("memory", "cpus", "processes")
IN_SERVICE = os.environ["TEST_GUEST"] == "service"


def by_cgroup2(enforced):
    return [enforced[limit] for limit in LIMITS] == ["cgroup2"] * 3


def cgroup(pid="self"):
    return Path("/sys/fs/cgroup" + Path(f"/proc/{pid}/cgroup").read_text().strip()[3:])


def test_memory_is_held_to_the_byte_and_the_jail_lives_on():
    with jail.Jail("dev", memory="64M") as box:
        result = box.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"])
        assert by_cgroup2(result.enforced) and (result.status, result.exit_code) == ("memory", 137)
        assert 32 << 20 < result.peak_memory <= 65 << 20
        assert box.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=20M", "count=1"]).exit_code == 0


@pytest.mark.parametrize("cause", ["memory", "signaled"])
def test_a_launchers_death_is_put_down_to_its_cause(cause):
    """The launcher shares the jail's cgroup, so the OOM killer can take it too."""
    mark = marker()
    with jail.Jail("dev") as box, box.spawn(["sleep", mark]) as process:
        (sleeper,) = eventually(lambda: sleeping(mark))
        # A service's ProtectProc hides the launcher's own entry in /proc.
        launcher, directory = sleeper.ppid(), cgroup(sleeper.pid)
        assert directory.name.endswith(f"-{launcher}")
        if cause == "memory":
            os.kill(launcher, signal.SIGSTOP)  # Or it might still report the command's death.
            (directory / "memory.max").write_text("0")
        else:
            os.kill(launcher, signal.SIGKILL)
        assert process.wait() == 137
    assert process.result.status == cause
    assert [denial.target for denial in process.result.denials] == ["memory"] * (cause == "memory")


def test_the_cgroup_refuses_the_fork_too_many():
    result = sh("for n in 1 2 3 4 5 6 7 8; do sleep 60 & echo $n; done", processes=5)
    assert by_cgroup2(result.enforced) and result.stdout.split() == list("1234")
    assert [denial.target for denial in result.denials] == ["processes"]


def test_the_cgroup_throttles():
    mark = marker()
    with jail.Jail("dev", cpus=0.2) as box:
        box.spawn(["sh", "-c", f"sleep {mark} & while :; do :; done"])
        (sleeper,) = eventually(lambda: sleeping(mark))
        directory = cgroup(sleeper.pid)
        assert by_cgroup2(box.enforced) and (directory / "cpu.max").read_text() == "20000 100000\n"
        assert eventually(lambda: "nr_throttled 0" not in (directory / "cpu.stat").read_text())
    assert not directory.exists()


def test_a_command_cannot_see_its_cgroup():
    assert py("import os; print(os.path.exists('/sys/fs/cgroup'))").stdout == "False\n"


def test_where_the_caller_and_the_jail_end_up():
    mark = marker()
    with jail.Jail("dev") as box:
        box.spawn(["sleep", mark])
        (sleeper,) = eventually(lambda: sleeping(mark))
        theirs, ours = cgroup(sleeper.pid), cgroup()
    if IN_SERVICE:
        assert ours.name == "jail-callers" and ours.parent.suffix == ".service"
        assert theirs.parent == ours.parent
    else:
        assert ours.name.startswith("session-")
        assert theirs.parent.match("jail-*.scope") and "user@1000.service" in theirs.parts


def test_several_callers_at_once():
    code = "import jail, json; print(json.dumps(jail.run(['true'], 'dev').to_dict()))"
    callers = [[*JAIL, "run", "--json", "-p", "dev", "true"], [sys.executable, "-c", code]] * 3
    started = [subprocess.Popen(caller, stdout=subprocess.PIPE) for caller in callers]
    for process in started:
        assert by_cgroup2(json.loads(process.communicate()[0])["enforced"])


def test_a_killed_caller_leaves_no_cgroup():
    mark = marker()
    with subprocess.Popen([*JAIL, "run", "-p", "dev", "sleep", mark]) as caller:
        (sleeper,) = eventually(lambda: sleeping(mark))
        directory = cgroup(sleeper.pid)
        caller.kill()
    assert eventually(lambda: not (directory if IN_SERVICE else directory.parent).exists())


def test_doctor_sees_cgroup2_and_the_gaps_of_this_kernel(cli):
    done = cli("doctor", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 0 and by_cgroup2(report["enforced"])
    gaps = {check["id"] for check in report["checks"] if check["status"] != "ok"}
    older = set()
    if os.uname().release.startswith("6.1."):
        older = {"landlock-rights", "landlock-signals", "binfmt_misc"}
    assert gaps == {"landlock-sockets", *older, *["users"] * IN_SERVICE}
