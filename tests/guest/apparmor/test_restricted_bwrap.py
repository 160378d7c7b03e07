"""Under upstream's bwrap-userns-restrict, what bubblewrap starts has no capabilities."""

import json
import subprocess

import jail


def test_the_profile_is_enforced():
    command = ["bwrap", "--dev-bind", "/", "/", "cat", "/proc/self/attr/current"]
    assert subprocess.check_output(command, text=True) == "bwrap//&unpriv_bwrap (enforce)\n"


def test_a_jail_runs(ws):
    assert jail.run(["cat", "README.md"]).stdout == (ws / "README.md").read_bytes()


def test_changes_are_staged_and_doctor_knows_it(cli, ws):
    assert cli("run", "-p", "dev", "--stage", "touch", "new").returncode == 0
    assert "new" in cli("diff", "--stat").stdout and not (ws / "new").exists()
    checks = {check["id"]: check for check in json.loads(cli("doctor", "--json").stdout)["checks"]}
    assert checks["overlayfs"]["status"] == "ok"
    assert not any("apparmor" in fix.lower() for c in checks.values() for fix in c["fixes"])
