"""What `jail unit` prints, under real systemd."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import images
import pytest
from support import eventually

from jail.features.loopback import addresses

JAIL = "/usr/local/bin/jail"
UNITS = Path("/etc/systemd/system")
HOSTILE = [
    *("%n", "%%", "%", "$HOME", "${HOME}", "$$", "$", "a b", "", ";", "\\;", "\\", "\\n", "#"),
    *('"', "'", "\" 'x", "one\nExecStartPost=/bin/false", "tail\\\n", "\t\r\x1b", "é\u202e"),
]


pytestmark = pytest.mark.timeout(1500)


def override(unit, setting):
    """`unit` may also be "service", for all of them."""
    (directory := UNITS / f"{unit}.d").mkdir(exist_ok=True)
    (directory / "test.conf").write_text(f"[Service]\n{setting}\n")
    systemctl("daemon-reload")


@pytest.fixture(scope="module", autouse=True)
def time_for_verify():
    """Under emulation it takes minutes. So the tests also leave it out where it would repeat."""
    override("service", "TimeoutStartSec=20min")


def systemctl(*words):
    done = subprocess.run(["systemctl", *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + journal(words[-1])
    return done.stdout.strip()


def journal(unit):
    """Without the checks that verify passed."""
    command = ["journalctl", "--output=cat", "--unit", unit]
    lines = subprocess.check_output(command, text=True, errors="replace").splitlines()
    return "\n".join(line for line in lines if not line.startswith(("held ", "granted ")))


def workspace(path):
    path = Path(path)
    path.mkdir(parents=True)
    shutil.chown(path, "jail-worker")
    return path


def score(unit):
    report = subprocess.check_output(["systemd-analyze", "security", unit], text=True)
    print(verdict := report.splitlines()[-1])
    return float(verdict.split(": ")[1].split()[0])


@pytest.mark.parametrize("parent", ["/srv", "/var/tmp", "/var/tmp/plain", "/home/shared"])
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


def test_a_unit_with_network_reaches_the_named_port():
    ws = workspace("/srv/online")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
        client = ["bash", "-c", f"echo hello > /dev/tcp/127.0.0.1/{port}; sleep 5"]
        command = [JAIL, "unit", "-p", "dev", "-w", ws, "--allow-port", port, "--name", "online"]
        (UNITS / "online.service").write_bytes(subprocess.check_output([*command, *client]))
        systemctl("start", "online")
        server.settimeout(60)
        with server.accept()[0] as connection:
            assert connection.recv(16) == b"hello\n"
    assert score("online.service") <= 3.0


def test_in_a_unit_without_network_a_command_reaches_the_jails_own_address():
    """As programs do that ask which addresses the machine has."""
    ws = workspace("/srv/offline")
    code = f"""import socket; server = socket.create_server(("", 8000))
socket.create_connection(("{addresses.OWN[0]}", 8000), 10); open("reached", "w")"""
    command = [JAIL, "unit", "-p", "dev", "-w", ws, "--name", "offline", "python3", "-c", code]
    text = subprocess.check_output(command, text=True).replace("ExecStartPre=", "#")
    (UNITS / "offline.service").write_text(text)
    systemctl("start", "offline")
    assert eventually((ws / "reached").exists, 60), journal("offline")


def test_the_command_does_not_start_if_verify_fails():
    ws = workspace("/srv/refused")
    command = [JAIL, "unit", "-p", "dev", "-w", ws, "--name", "refused", "touch", "ran"]
    text = subprocess.check_output(command, text=True).replace("=on-failure", "=no")
    (UNITS / "refused.service").write_text(text.replace("=user mnt", "=mnt"))
    assert subprocess.run(["systemctl", "start", "refused"]).returncode != 0
    assert "jail: " in journal("refused") and not (ws / "ran").exists()


WORKER = """#!/bin/sh
trap 'echo > stopped; exit' TERM
if rm greedy; then dd if=/dev/zero of=/dev/null bs=300M count=1; exit; fi
echo $$ >> starts
sleep 1000 & wait
"""


def show(unit, name):
    return systemctl("show", "--value", "--property", name, unit)


def test_the_template_runs_workers_through_a_limit_a_crash_and_a_stop():
    text = Path("/opt/jail/systemd/jail-worker@.service").read_text()
    # Verify still runs under `worker`. The command writes directly, so that we can follow it.
    direct = text.replace("run --profile worker", "run --profile dev")
    limited = direct.replace("--timeout", "--memory 200M --timeout")
    (UNITS / "jail-worker@.service").write_text(limited)
    Path("/usr/local/bin/worker").write_text(WORKER)
    Path("/usr/local/bin/worker").chmod(0o755)
    spaces = {f"jail-worker@{n}.service": workspace(f"/srv/jail-workers/{n}") for n in "ab"}
    greedy, killed = spaces

    def is_working(unit, starts):
        log = spaces[unit] / "starts"
        eventually(lambda: log.exists() and len(log.read_text().split()) == starts, 240)
        top = Path("/sys/fs/cgroup" + show(unit, "ControlGroup"))
        return [f.read_text() for f in top.glob("jail-*-*/memory.max")] == [f"{200 << 20}\n"]

    (spaces[greedy] / "greedy").touch()
    override(greedy, "ExecStartPre=")
    systemctl("start", *spaces)
    assert is_working(killed, 1), journal(killed)
    override(killed, "ExecStartPre=")
    systemctl("kill", "--signal=KILL", killed)
    assert is_working(killed, 2), journal(killed)
    assert is_working(greedy, 1) and "jail: memory: the limit" in journal(greedy), journal(greedy)
    assert score(greedy) <= 3.0
    assert os.stat("/var/lib/jail-worker/a").st_mode & 0o777 == 0o700
    for unit, ws in spaces.items():
        assert show(unit, "NRestarts") == "1" and "left-over" not in journal(unit), journal(unit)
        systemctl("stop", unit)
        assert (ws / "stopped").exists() and show(unit, "Result") == "success"


def as_client(state, *words):
    command = [
        "/sbin/runuser",
        "-u",
        "jail-worker",
        "--",
        "env",
        f"STATE_DIRECTORY=/var/lib/{state}",
    ]
    streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run([*command, JAIL, *words], cwd="/", **streams)


def test_the_named_template_serves_clients_through_a_crash_and_a_stop():
    shutil.copy("/opt/jail/systemd/jail-named@.service", UNITS)
    workspace("/srv/jail-named/work")
    systemctl("start", unit := "jail-named@work.service")  # It returns once clients can connect.

    def inside(*command):
        return as_client("jail-named", "exec", "work", "--", *command).returncode

    assert inside("touch", "/tmp/kept") == inside("test", "-e", "/tmp/kept") == 0, journal(unit)
    assert score(unit) <= 3.0
    override(unit, "ExecStartPre=")
    os.kill(int(show(unit, "MainPID")), 9)
    assert eventually(lambda: inside("test", "-e", "/tmp/kept") == 1, 300), journal(unit)
    assert show(unit, "NRestarts") == "1"  # Now, since systemd forgets a unit that has stopped.
    assert as_client("jail-named", "stop", "work").returncode == 0
    assert eventually(lambda: show(unit, "ActiveState") == "inactive"), journal(unit)
    assert show(unit, "Result") == "success"


@pytest.mark.parametrize("delegates", [False, True])
def test_jails_that_a_service_started_outlive_its_restart(delegates):
    ws, unit = workspace(f"/srv/starter-{delegates}"), f"starter-{delegates}"
    settings = ["Type=exec", "User=jail-worker", f"StateDirectory={unit}", "KillMode=process"]
    if delegates and int(systemctl("--version").split()[1]) >= 254:
        settings += ["Delegate=yes", "DelegateSubgroup=main"]
    start = f"{JAIL} start -p dev -w {ws} --idle 10m --name work; exec sleep 1000"
    lines = ["[Service]", *settings, f"ExecStart=/bin/sh -c '{start}'", ""]
    (UNITS / f"{unit}.service").write_text("\n".join(lines))
    systemctl("start", unit)
    touch = ("exec", "work", "touch", "/tmp/kept")
    assert eventually(lambda: as_client(unit, *touch).returncode == 0, 120), journal(unit)
    systemctl("restart", unit)
    assert eventually(lambda: "already running" in journal(unit), 120), journal(unit)
    assert as_client(unit, "exec", "work", "test", "-e", "/tmp/kept").returncode == 0
    assert as_client(unit, "stop", "work").returncode == 0
    systemctl("stop", unit)


def test_a_unit_on_an_image_starts_and_has_real_users():
    ws, span = workspace("/srv/on-image"), "500000-565535"
    subprocess.run(["/usr/sbin/usermod", "-v", span, "-w", span, "jail-worker"], check=True)
    Path("/var/lib/jail-images").mkdir()
    archive = "/var/lib/jail-images/tiny.tar"
    subprocess.run([JAIL, "images", "export", images.tiny(), archive], check=True)
    os.chmod(archive, 0o644)
    options = ["-p", "task", "-w", ws, "--image", "tiny", "--root", "--name", "imaged"]
    script = "touch f; chown 7 f; stat -c owner-%u f"
    text = subprocess.check_output([JAIL, "unit", *options, "sh", "-c", script])
    (UNITS / "imaged.service").write_bytes(text)
    systemctl("start", "imaged")
    assert eventually(lambda: "owner-7" in journal("imaged")), journal("imaged")
