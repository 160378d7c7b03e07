"""What a plain `jail run` must not load or start. `make bench` has the times."""

import dataclasses
import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jail
from jail import feature_table
from jail.server import bwrap

# Each process notes what it has imported and started, as the fork server has no stderr.
NOTING = """
import os, sys
caller, notes = os.getpid(), sys.argv.pop(1)
def note(event, arguments):
    if event in ("import", "subprocess.Popen", "os.posix_spawn"):
        who = "caller" if os.getpid() == caller else "server"
        what = arguments[0] if event == "import" else os.path.basename(arguments[1][-1])
        try:
            with open(notes, "a") as file:
                print(who, what if event == "import" else f"runs:{what}", file=file)
        except OSError:  # The launcher has left the host's tree.
            pass
sys.addaudithook(note)
from jail.__main__ import main
main()
"""
NOWHERE = """
click shutil tempfile pathlib logging asyncio ssl ctypes.util jail.result jail.api jail.tools
runs:-p
"""
USED = {"reader": {"audit", "covers", "limits", "loopback", "secrets"}}
USED["dev"] = USED["reader"] | {"git", "toolchains", "packages", "network"}  # For ssh_config.
NOT_IN_THE_CALLER = "psutil pyseccomp prctl socket jail.server jail.launcher"
NOT_FOR_READER = "json subprocess base64 jail.features.toolchains"


def noted(tmp_path, *options):
    notes = tmp_path / "notes"
    code = f"import sys; sys.path += {sys.path!r} + [{str(Path(jail.__file__).parents[1])!r}]"
    command = [sys.executable, "-IS", "-c", code + NOTING, notes, "run", *options, "--", "true"]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
    found = {"caller": set(), "server": set()}
    for line in notes.read_text().splitlines():
        who, what = line.split(maxsplit=1)
        found[who].add(what)
    return found["caller"], found["server"]


@pytest.mark.parametrize("profile", ["reader", "dev"])
def test_a_plain_run_loads_nothing_heavy(ws, tmp_path, profile):
    subprocess.run(["git", "init", "-q", ws], check=True)
    jail.run(["true"])  # A new audit log takes a longer way.
    caller, server = noted(tmp_path, "-p", profile)
    assert "jail.plan.plan" in caller and {"psutil", "pyseccomp", "prctl", "runs:cat"} <= server
    assert not (caller | server) & set(NOWHERE.split())
    assert not caller & set(NOT_IN_THE_CALLER.split())
    assert "jail.plan.plan" not in server
    assert not server & {"typing", "re", "ctypes", "jail.protocol.spec"}  # Loaded before the fork.
    if profile == "reader":
        assert not caller & set(NOT_FOR_READER.split())
        of_git = {name for name in caller if name.startswith("jail.features.git.")}
        assert of_git == {"jail.features.git.storage", "jail.features.git.storage.login_covers"}


@pytest.mark.parametrize("profile", ["reader", "dev"])
def test_a_plain_run_loads_no_feature_that_it_does_not_use(ws, tmp_path, profile):
    jail.run(["true"])
    loaded = set().union(*noted(tmp_path, "-p", profile))
    features = {name.split(".")[2] for name in loaded if name.startswith("jail.features.")}
    assert features == USED[profile]


def test_every_row_of_the_feature_table_names_something():
    tables = ("PLANNERS", "PARTS", "LATER_PARTS", "HELPERS", "LAUNCH_STEPS")
    names = [row.name for table in tables for row in getattr(feature_table, table)]
    for name in (*names, feature_table.LOG, feature_table.WHY, feature_table.HINTS):
        assert callable(feature_table.load(name))


def test_the_public_profile_is_a_frozen_dataclass():
    assert dataclasses.is_dataclass(jail.Profile) and dataclasses.is_dataclass(jail.Result)
    assert "workspace_mode" in inspect.signature(jail.Profile).parameters
    with pytest.raises(dataclasses.FrozenInstanceError):
        jail.Profile().spawn = False


def test_newer_flags_are_used_only_if_the_help_lists_them(tmp_path):
    real, script = shutil.which("bwrap"), tmp_path / "bwrap"
    script.write_text(f'#!/bin/sh\nexec {real} "$@"\n')
    old = tmp_path / "old"
    old.write_text("#!/bin/sh\n# Without --disable-userns.\necho usage\n")
    for file in (script, old):
        os.chmod(file, 0o755)
    assert bwrap.optional_flags(real) == bwrap.optional_flags(str(script))
    assert bwrap.optional_flags(str(old)) == ()
