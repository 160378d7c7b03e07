"""Runs as root in a guest: installs jail, then starts pytest in each mode that was asked for."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

TOP = Path("/opt/jail")
JAIL = Path("/usr/local/bin/jail")
ENVIRONMENT = {"CI": "true", "PYTHONUNBUFFERED": "1"}
CONFINED = ["tests/guest/confined", "tests/promises"]
QUICK = [
    "tests/guest/confined/test_verify.py::test_verify_passes_for_every_shipped_profile[dev]",
    "tests/guest/confined/test_verify.py::test_verify_passes_for_every_shipped_profile[reader]",
    "tests/guest/confined/test_cgroup2.py",
    "tests/promises/test_limits.py",
    "tests/promises/test_lifetime.py",
    "tests/promises/test_root.py::test_root_gains_nothing_on_the_host",
    "tests/promises/test_root.py::test_owners_and_modes_survive_a_fork_and_a_snapshot",
    "tests/promises/test_gateway.py::test_a_client_without_a_proxy_reaches_an_allowed_name_and_no_other",
    "tests/promises/test_requests.py::test_git_fetches_with_a_token_it_never_sees_and_pushes_after_a_yes",
]
# Outside the guests these meet the watchdog, which must give the same verdicts as cgroup v2.
QUICK += [
    f"tests/promises/test_memory.py::{test}"
    for test in (
        "test_what_is_shared_counts_once[host-forks]",
        "test_what_is_shared_counts_once[host-SharedMemory]",
        "test_what_is_held_counts_wherever_it_is[host-memfd]",
        "test_what_is_held_counts_wherever_it_is[host-detached segments]",
        "test_a_mapped_file_does_not_count[host]",
    )
]
APPARMOR = ["tests/guest/apparmor", "tests/guest/confined/test_verify.py", "tests/promises"]
# arm64 is slow to emulate: these promises rest on call numbers, structures and the loader.
PLAIN = [
    f"tests/promises/test_{name}.py" for name in ("syscalls", "programs", "isolation", "files")
]
BWRAP_PROFILE = "/usr/share/apparmor/extra-profiles/bwrap-userns-restrict"
NOTHING_SELECTED = 5

# These run without the unit's filters, which blur the comparison of a call's fate in the jail with
# its fate outside, refuse ptrace, and hide the launcher from a test that watches it.
UNFILTERED = [
    "tests/promises/test_syscalls.py",
    "tests/promises/test_resting.py",
    "tests/promises/test_neighbours.py::test_a_tracer_cannot_hold_up_the_launcher",
    "tests/promises/test_snapshots.py::test_nothing_is_written_during_the_copy",
]
FILTERS = ("SystemCall", "Restrict", "Lock", "ProtectClock", "ProtectKernel", "PrivateDevices")
FILTERS += ("ProtectProc",)


def install() -> None:
    packages = Path(site.getsitepackages()[0])
    packages.mkdir(parents=True, exist_ok=True)
    (packages / "jail.pth").write_text(f"{TOP}\n")
    JAIL.write_text("#!/usr/bin/python3\nfrom jail.__main__ import main\nmain()\n")
    JAIL.chmod(0o755)
    subprocess.run([sys.executable, "-m", "compileall", "-qj2", "jail", "pyseccomp.py"], check=True)
    subprocess.run("uname -rm; systemctl --version | head -1; bwrap --version", shell=True)


def hardening() -> list[str]:
    """The settings of a unit from `jail unit`, less its commands and what waits on them."""
    workspace = Path("/srv/tests")
    workspace.mkdir(exist_ok=True)
    shutil.chown(workspace, "jail-worker")
    # A unit for a profile without a network would also drop the packets to the gateway.
    options = ["-p", "dev", "-w", str(workspace), "--allow-host", "example.com"]
    command = [JAIL, "unit", *options, "--name", "tests", "true"]
    section = subprocess.check_output(command, text=True).split("[Service]")[1].split("[Install]")
    return [s for s in section[0].splitlines() if s and not s.startswith(("#", "Exec", "Restart"))]


def pytest(settings: list[str], mode: str, arguments: list[str]) -> int:
    print(f"-- {mode}: pytest {' '.join(arguments)}", flush=True)
    variables = ENVIRONMENT | {"TEST_GUEST": mode}
    if mode == "plain":  # An ordinary user, on a machine without systemd.
        command = ["setpriv", "--reuid=dev", "--regid=dev", "--init-groups", "--reset-env", "env"]
        command += [f"{name}={value}" for name, value in variables.items()]
    else:
        command = ["systemd-run", "--quiet", "--wait", "--pipe", "--collect", "--same-dir"]
        command += [f"--property={setting}" for setting in settings]
        command += [f"--setenv={name}={value}" for name, value in variables.items()]
    command += [sys.executable, "-m", "pytest", "-q", "--timeout=600", "--tb=short"]
    command += ["--numprocesses=2", "--no-summary"]  # conftest.py has shown each failure.
    return subprocess.run([*command, *arguments]).returncode


def run(mode: str, selection: list[str]) -> list[int]:
    named = [word for word in selection if os.path.exists(word.partition("::")[0])]
    rest = [word for word in selection if word not in named]
    mode, _, quick = mode.partition(":")
    special = {"units": ["tests/guest/units"], "plain": PLAIN, "apparmor": APPARMOR}
    own = special.get(mode, QUICK if quick else CONFINED)
    paths = [p for p in named if p.startswith(own[0]) or mode != "units"] if named else own
    paths = [p for p in paths if mode == "units" or not p.startswith("tests/guest/units")]
    if not paths:
        return []
    if mode == "apparmor":
        subprocess.run(["apparmor_parser", "--replace", BWRAP_PROFILE], check=True)
        ENVIRONMENT["TEST_OUTER_BWRAP"] = shutil.copy("/usr/bin/bwrap", "/opt/outer-bwrap")
    if mode != "service":
        settings = [] if mode == "units" else ["User=dev", "PAMName=login"]
        return [pytest(settings, mode, [*paths, *rest])]
    settings = hardening()
    apart = [p for p in paths if p.startswith(tuple(UNFILTERED))]
    statuses = []
    if together := [p for p in paths if p not in apart]:
        apart += [test for test in UNFILTERED if test.startswith(tuple(together))]
        left_out = [f"--deselect={test}" for test in UNFILTERED]
        statuses.append(pytest(settings, mode, [*together, *left_out, *rest]))
    if apart:
        lenient = [setting for setting in settings if not setting.startswith(FILTERS)]
        statuses.append(pytest(lenient, mode, [*apart, *rest]))
    return statuses


def main(modes: str, *selection: str) -> int:
    install()
    statuses = {status for mode in modes.split(",") for status in run(mode, list(selection))}
    return 0 if statuses - {NOTHING_SELECTED} == {0} else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
