"""The files that jail writes for the user, at names that a jail has prepared."""

import os
import subprocess

import pytest
from support import sh

REPORT, JUNIT = ("audit", "report", "-o"), ("verify", "--junit")


@pytest.mark.parametrize("command", [REPORT, JUNIT])
@pytest.mark.parametrize(
    ("script", "name"),
    [("ln -s {file} out", "out"), ("ln -s {directory} out", "out/secret"), ("mkfifo out", "out")],
)
def test_a_prepared_name_is_refused(cli, ws, home, secret, command, script, name):
    sh(script.format(file=secret, directory=secret.parent), check=True)
    done = cli(*command, ws / name, *(["-w", ws] if command == JUNIT else []), cwd=home)
    assert done.returncode == 125 and "could have made" in done.stderr
    assert secret.read_text() == "canary-secret"


def test_a_hard_link_keeps_its_other_name_whole(cli, ws):
    sh("ln README.md report.html", check=True)
    assert cli(*REPORT, "report.html").returncode == 0
    assert (ws / "README.md").read_text() == "TODO: write\n"
    assert "jail audit report" in (ws / "report.html").read_text()


def test_the_audit_log_is_never_the_output(cli, home):
    sh("true")
    done = cli(*REPORT, home / ".local/state/jail/audit/audit.jsonl")
    assert done.returncode == 125 and "own state" in done.stderr
    assert cli("audit", "check").stdout == "ok: 2 records\n"


def test_a_longer_file_is_replaced_whole(cli, ws):
    (ws / "report.html").write_text("leftover" * 100_000)
    assert cli(*REPORT, "report.html").returncode == 0
    assert "leftover" not in (ws / "report.html").read_text()


def test_the_users_own_links_pipes_and_devices_work(cli, tmp_path, secret):
    sh("true")
    assert "jail audit report" in cli(*REPORT, "/dev/stdout").stdout
    assert cli(*REPORT, "/dev/null").returncode == 0
    (tmp_path / "latest").symlink_to(secret)
    assert cli(*REPORT, tmp_path / "latest").returncode == 0
    assert "jail audit report" in secret.read_text()
    os.mkfifo(tmp_path / "pipe")
    reading = ["timeout", "60", "grep", "-c", "jail audit report", tmp_path / "pipe"]
    with subprocess.Popen(reading, stdout=subprocess.DEVNULL) as reader:
        assert cli(*REPORT, tmp_path / "pipe").returncode == 0
    assert reader.returncode == 0
