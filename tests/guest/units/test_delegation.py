"""jail in hand-written units, and for root."""

import json
import os
import re
import subprocess

import pytest

JAIL = "/usr/local/bin/jail"
RUN = [JAIL, "run", "--json", "-p", "dev", "-w", "/srv", "true"]
WORKER = "User=jail-worker"


def service(settings, command):
    start = ["systemd-run", "--quiet", "--wait", "--pipe", "--collect"]
    # For the audit log. Tests cannot share one, since DynamicUser= moves it.
    state = f"StateDirectory=jail-test-{os.urandom(4).hex()}"
    start += [f"--property={setting}" for setting in (*settings, state)]
    return subprocess.run([*start, *command], capture_output=True, text=True)


def mechanisms(done):
    assert done.returncode == 0, done.stderr
    return [json.loads(line)["enforced"]["memory"] for line in done.stdout.splitlines()]


@pytest.mark.parametrize("user", [WORKER, "User=root"])
def test_each_command_of_a_unit_has_cgroups(user):
    steps = [f"{step}={' '.join(RUN)}" for step in ("ExecStartPre", "ExecStopPost")]
    assert mechanisms(service([user, "Delegate=yes", *steps], RUN)) == ["cgroup2"] * 3


def test_callers_that_race_to_divide_a_fresh_unit_all_win():
    script = f"{' '.join(RUN)} & " * 4 + "wait"
    done = service([WORKER, "Delegate=yes"], ["sh", "-c", script])
    assert mechanisms(done) == ["cgroup2"] * 4, done.stderr


def test_a_caller_in_a_subgroup_is_not_moved():
    script = f"""
own=/sys/fs/cgroup$(cut -c4- /proc/self/cgroup)
mkdir $own/main; echo 0 > $own/main/cgroup.procs
{" ".join(RUN)}; grep -q /main /proc/self/cgroup
"""
    done = service([WORKER, "Delegate=yes"], ["sh", "-ec", script])
    assert mechanisms(done) == ["cgroup2"]


def test_root_at_a_login_gets_a_scope():
    assert mechanisms(service(["User=root", "PAMName=login"], RUN)) == ["cgroup2"]


@pytest.mark.parametrize("user", [WORKER, "User=root"])
def test_a_service_without_delegation_is_left_whole_and_told_the_fix(user):
    done = service([user], ["sh", "-c", f"{JAIL} doctor; cat /proc/self/cgroup"])
    assert "memory: watchdog" in done.stdout and "Delegate=yes" in done.stdout
    assert done.stdout.endswith(".service\n")


def test_a_filter_that_stops_bubblewrap_is_a_clear_error():
    """An old bubblewrap hangs, and a new one dies."""
    done = service([WORKER, "SystemCallFilter=~@privileged"], RUN)
    assert done.returncode == 125
    (calls,) = re.findall(r"SystemCallFilter[= ]([^=:;]*capset sethostname)", done.stderr)
    as_hinted = service([WORKER, "SystemCallFilter=~@privileged", f"SystemCallFilter={calls}"], RUN)
    assert as_hinted.returncode == 0, as_hinted.stderr


@pytest.mark.parametrize("setting", ["ProcSubset=pid", "RestrictNamespaces=yes", "DynamicUser=yes"])
def test_doctor_names_a_directive_that_breaks_jails(setting):
    done = service([WORKER, setting], [JAIL, "doctor"])
    assert done.returncode == 1 and setting.partition("=")[0] in done.stdout, done.stdout
