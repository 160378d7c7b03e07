"""What `jail unit` prints, under real systemd."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import eventually

JAIL = "/usr/local/bin/jail"
UNITS = Path("/etc/systemd/system")
HOSTILE = [
    *("%n", "%%", "%", "$HOME", "${HOME}", "$$", "$", "a b", "", ";", "\\;", "\\", "\\n", "#"),
    *('"', "'", "\" 'x", "one\nExecStartPost=/bin/false", "tail\\\n", "\t\r\x1b", "é\u202e"),
    os.fsdecode(b"\xff"),
]


def systemctl(*words):
    done = subprocess.run(["systemctl", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + journal(words[-1])
    return done.stdout.strip()


def journal(unit):
    command = ["journalctl", "--output=cat", "--lines=150", "--unit", unit]
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout


def workspace(path):
    path = Path(path)
    path.mkdir(parents=True)
    shutil.chown(path, "jail-worker")
    return path


def score(unit):
    report = subprocess.check_output(["systemd-analyze", "security", unit], text=True)
    print(verdict := report.splitlines()[-1])
    return float(verdict.split(": ")[1].split()[0])


@pytest.mark.parametrize("parent", ["/srv", "/var/tmp", "/home/shared"])
def test_hostile_arguments_and_paths_stay_text(parent):
    ws = workspace(f"{parent}/a b%n$HOME\"'\\:é")
    name = "hostile" + parent.replace("/", "-")
    script = 'printf "%s\\0" "$NOTE" "$API_TOKEN" "$@" > words; mv words done'
    options = ["-p", "dev", "-w", ws, "--env", "NOTE=%h\n$USER", "--env", "API_TOKEN"]
    command = [JAIL, "unit", *options, "--name", name, "--", "sh", "-c", script, "sh", *HOSTILE]
    text = subprocess.check_output(command, text=True)
    if parent != "/srv":  # Once is enough for verify, which is slow here.
        text = text.replace("ExecStartPre=", "#")
    (UNITS / f"{name}.service").write_text(text)
    Path("/etc/jail").mkdir(exist_ok=True)
    Path(f"/etc/jail/{name}.env").write_text("API_TOKEN=from-the-file\n")
    systemctl("start", name)
    assert eventually((ws / "done").exists), journal(name)
    words = os.fsdecode((ws / "done").read_bytes()).split("\0")[:-1]
    assert words == ["%h\n$USER", "from-the-file", *HOSTILE]
    assert score(f"{name}.service") <= 3.0


def test_a_read_only_unit_passes_verify_and_runs():
    ws = workspace("/srv/documents")
    (ws / "page").write_text("canary-page\n")
    command = [JAIL, "unit", "-w", ws, "--name", "reads", "cat", "page"]
    (UNITS / "reads.service").write_bytes(subprocess.check_output(command))
    systemctl("start", "reads")
    assert eventually(lambda: "canary-page" in journal("reads")), journal("reads")


def test_the_command_does_not_start_if_verify_fails():
    ws = workspace("/srv/refused")
    command = [JAIL, "unit", "-p", "dev", "-w", ws, "--name", "refused", "touch", "ran"]
    text = subprocess.check_output(command, text=True).replace("=on-failure", "=no")
    (UNITS / "refused.service").write_text(text.replace("=user mnt", "=mnt"))
    assert subprocess.run(["systemctl", "start", "refused"]).returncode != 0
    assert "jail: " in journal("refused") and not (ws / "ran").exists()


WORKER = """#!/bin/sh
trap 'echo > stopped; exit' TERM
dd if=/dev/zero of=/dev/null bs=300M count=1
echo $? >> starts
sleep 1000 & wait
"""


def test_the_template_runs_workers_through_a_crash_and_a_stop():
    text = Path("/opt/jail/systemd/jail-worker@.service").read_text()
    (UNITS / "jail-worker@.service").write_text(
        text.replace("--timeout", "--memory 200M --timeout")
    )
    Path("/usr/local/bin/worker").write_text(WORKER)
    Path("/usr/local/bin/worker").chmod(0o755)
    spaces = {f"jail-worker@{n}.service": workspace(f"/srv/jail-workers/{n}") for n in "ab"}

    def has_run(unit, times):
        """It passed its memory limit each time, in a cgroup, and the service lived on."""
        log = spaces[unit] / "starts"
        ran = eventually(lambda: log.exists() and log.read_text() == "137\n" * times, 60)
        top = Path("/sys/fs/cgroup" + systemctl("show", "--value", "-pControlGroup", unit))
        limits = [file.read_text() for file in top.glob("jail-*-*/memory.max")]
        return ran and limits == [f"{200 << 20}\n"]

    for unit in spaces:
        systemctl("start", unit)
        assert has_run(unit, 1), journal(unit)
    first = next(iter(spaces))
    assert score(first) <= 3.0
    assert os.stat("/var/lib/jail-worker/a").st_mode & 0o777 == 0o700
    systemctl("kill", "--signal=KILL", first)
    assert has_run(first, 2), journal(first)
    for unit, ws in spaces.items():
        systemctl("stop", unit)
        assert (ws / "stopped").exists()
        assert systemctl("show", "--value", "-pResult", unit) == "success"
