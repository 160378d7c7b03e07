"""What `make demo` and `make test` ask of the package manager. Every manager here is a fake."""

import shutil
import subprocess
from pathlib import Path

import pytest

TOP = Path(__file__).parents[2]
# A query's last argument is the package. Those named in $ABSENT are not installed.
IS_INSTALLED = 'for name; do :; done; case " $ABSENT " in *" $name "*) exit 1;; esac'
IS_OFFERED = 'case "$*" in *"$UNKNOWN"*) exit 1;; esac; echo "Package: x"'
RECORD = 'echo "${0##*/} $*" >>"$LOG"'
MANAGERS = {
    "apt": {
        "apt-get": RECORD,
        "apt-cache": IS_OFFERED,
        "dpkg-query": f"{IS_INSTALLED}; echo installed",
    },
    "dnf": {
        "dnf": f'if [ "$1" = -q ]; then {IS_OFFERED}; else {RECORD}; fi',
        "rpm": IS_INSTALLED,
    },
    "pacman": {"pacman": f"case $1 in -T) {IS_INSTALLED};; -Si) {IS_OFFERED};; *) {RECORD};; esac"},
}
APT = "env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends"


@pytest.fixture
def install(tmp_path):
    """Returns what was printed, and the commands that sudo or a manager got."""

    def run(purpose, programs, absent="", unknown="nothing"):
        (directory := tmp_path / "bin").mkdir()
        for name in ("grep", "sed", "sort", "dirname", "env"):
            (directory / name).symlink_to(shutil.which(name))
        for name, script in ({"sudo": RECORD, "id": "echo 1000"} | programs).items():
            (directory / name).write_text(f"#!/bin/sh\n{script}\n")
            (directory / name).chmod(0o755)
        (log := tmp_path / "log").touch()
        env = {"PATH": directory, "LOG": log, "ABSENT": absent, "UNKNOWN": unknown}
        command = [TOP / ".ci/install-packages", purpose]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        return done, log.read_text().splitlines()

    return run


@pytest.mark.parametrize(
    ("manager", "commands"),
    [
        ("apt", ["sudo apt-get update -qq", f"sudo {APT} bubblewrap libcap-dev"]),
        ("dnf", ["sudo dnf install -y bubblewrap libcap-devel"]),
        ("pacman", ["sudo pacman -S --needed --noconfirm bubblewrap libcap"]),
    ],
)
def test_only_what_the_core_lacks_is_printed_and_installed(install, manager, commands):
    absent = "bubblewrap libcap libcap-dev libcap-devel chromium"
    done, ran = install("core", MANAGERS[manager], absent)
    assert ran == commands == done.stdout.splitlines()


@pytest.mark.parametrize("manager", MANAGERS)
def test_nothing_happens_if_all_is_present(install, manager):
    done, ran = install("test", MANAGERS[manager])
    assert (done.stdout, done.stderr, ran) == ("", "", [])


@pytest.mark.parametrize("manager", MANAGERS)
def test_a_test_tool_that_the_system_does_not_offer_is_named(install, manager):
    done, ran = install("test", MANAGERS[manager], "chromium rsync", unknown="chromium")
    assert ran[-1].endswith(" rsync") and "chromium" not in ran[-1] and "chromium" in done.stderr


def test_root_needs_no_sudo(install):
    assert install("core", MANAGERS["dnf"] | {"id": "echo 0"}, "gcc")[1] == ["dnf install -y gcc"]


def test_a_manager_that_does_not_manage_this_system_is_passed_over(install):
    programs = MANAGERS["apt"] | {"dnf": RECORD, "rpm": "exit 1"}
    assert install("core", programs, "gcc")[1][-1] == f"sudo {APT} gcc"


def test_without_a_manager_the_packages_are_listed(install):
    done, ran = install("core", {})
    assert not ran and "bubblewrap" in done.stderr


def test_an_old_python_brings_a_newer_one(install):
    programs = MANAGERS["apt"] | {"python3": "exit 1"}
    ran = install("core", programs, "python3.11-dev python3.11-venv")[1]
    assert ran[-1] == f"sudo {APT} python3.11-dev python3.11-venv"


@pytest.mark.parametrize(("absent", "stopped"), [("openssh-server", True), ("rsync", False)])
def test_only_a_server_that_was_just_installed_is_switched_off(install, absent, stopped):
    ran = install("test", MANAGERS["apt"] | {"systemctl": "exit 0"}, absent)[1]
    assert ("sudo systemctl disable --now ssh.socket ssh.service" in ran) == stopped


def test_a_failed_installation_stops_make(install):
    with pytest.raises(subprocess.CalledProcessError):
        install("core", MANAGERS["pacman"] | {"sudo": "exit 1"}, "gcc")
