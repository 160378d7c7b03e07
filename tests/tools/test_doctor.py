"""`jail doctor`, on this host with one thing at a time taken away."""

import json
import os
import shutil
import sys

import pytest
from support import LANDLOCK_CALLS, lacking, tree, without_cgroups

import jail


@pytest.fixture
def doctor(cli):
    def run(**more):
        done = cli("doctor", "--json", **more)
        report = json.loads(done.stdout)
        assert done.returncode == (0 if report["ok"] else 1)
        for check in report["checks"]:
            has_problem = check["status"] in ("gap", "failed")
            assert bool(check["lost"]) == bool(check["fixes"]) == has_problem
        return report | {check["id"]: check for check in report["checks"]}

    return run


def test_it_reports_what_a_real_jail_enforces(doctor, cli, ws):
    before, report = tree(ws), doctor()
    assert report["ok"] and report["enforced"].items() <= jail.run(["true"]).enforced.items()
    assert report["bubblewrap"]["found"][0].isdigit() and tree(ws) == before
    assert "Jails can run here" in cli("doctor").stdout


def test_without_bubblewrap(doctor, tmp_path):
    report = doctor(env=os.environ | {"PATH": str(tmp_path / "empty")})
    assert not report["ok"] and "apt-get install bubblewrap" in report["bubblewrap"]["fixes"][0]
    assert report["libseccomp"]["status"] == "ok"


def test_without_libseccomp(doctor):
    with os.popen("/sbin/ldconfig -p") as listing:
        library = next(line.split()[-1] for line in listing if "libseccomp.so.2" in line)
    hidden = ["bwrap", "--dev-bind", "/", "/", "--ro-bind", "/dev/null", os.path.realpath(library)]
    report = doctor(under=hidden)
    assert not report["ok"] and "libseccomp2" in report["libseccomp"]["fixes"][0]


def test_without_user_namespaces(doctor):
    report = doctor(under=["bwrap", "--dev-bind", "/", "/", "--unshare-user", "--disable-userns"])
    assert not report["ok"] and report["user-namespaces"]["status"] == "failed"


def test_without_landlock(doctor):
    report = doctor(under=lacking(*LANDLOCK_CALLS))
    assert report["ok"] and report["landlock"]["status"] == "gap"


def test_without_cgroups(doctor):
    report = doctor(under=without_cgroups())
    assert report["ok"] and report["cgroups"]["status"] == "gap"
    assert "memory: watchdog" in report["cgroups"]["found"]


def test_without_the_seccomp_listener(doctor):
    holder = """
import subprocess, sys
from jail.linux import privileges, seccomp
privileges.forbid_new_privileges()
seccomp.load(seccomp.ALLOW_ALL, seccomp.NEW_LISTENER)
sys.exit(subprocess.call(sys.argv[1:]))
"""
    report = doctor(under=[sys.executable, "-c", holder])
    assert report["ok"] and report["seccomp-listener"]["status"] == "gap"


def test_a_set_uid_bubblewrap_is_named(doctor, tmp_path):
    (tmp_path / "bin").mkdir(mode=0o700)
    os.chmod(shutil.copy(shutil.which("bwrap"), tmp_path / "bin"), 0o4700)
    report = doctor(env=os.environ | {"PATH": f"{tmp_path}/bin:/usr/bin"})
    assert f"chmod u-s {tmp_path}/bin/bwrap" in report["bubblewrap-setuid"]["fixes"][0]


def test_a_bubblewrap_in_the_current_directory_is_not_run(doctor, ws):
    (ws / "bwrap").write_text(f"#!/bin/sh\n: > {ws}/ran\n")
    (ws / "bwrap").chmod(0o755)
    assert doctor(env=os.environ | {"PATH": f"{ws}:{os.environ['PATH']}"})["ok"]
    assert not (ws / "ran").exists()
