"""Every Landlock ABI: as a table, and on this kernel with the ABI capped by the test's process."""

import json
import subprocess
import sys

import pytest
from support import need

from jail.linux import landlock
from jail.linux.landlock_rights import Right

# The fork server is forked from the process that holds the cap. jail itself has no such switch.
CAPPED = """
import sys
from jail.linux import landlock
cap = int(sys.argv.pop(1))
landlock.abi = lambda: cap
from jail.owner import forkserver
forkserver.start_by_fork()
import json, jail
try:
    done = jail.run(sys.argv[2:], sys.argv[1], text=True)
    print(json.dumps([done.exit_code, done.stdout + done.stderr, dict(done.enforced)]))
except jail.SetupError as error:
    print(json.dumps([None, str(error), {}]))
"""
MOVES = """
import os
for top in (".", "/tmp", os.environ["HOME"]):
    os.makedirs(f"{top}/a/directory"), os.mkdir(f"{top}/b"), open(f"{top}/a/file", "w").close()
    os.link(f"{top}/a/file", f"{top}/b/link")
    for name in ("file", "directory"):
        os.rename(f"{top}/a/{name}", f"{top}/b/{name}")
    os.truncate(f"{top}/b/file", 1)
"""


def capped(abi, profile, *command):
    need(abi <= max(landlock.abi(), 1), f"Landlock ABI {abi}")
    output = subprocess.check_output([sys.executable, "-c", CAPPED, str(abi), profile, *command])
    return json.loads(output)


@pytest.mark.parametrize(
    ("kernel", "used", "handled", "scopes", "write", "device", "connect"),
    [
        (0, 0, 0, 0, 0, 0, 0),
        (1, 0, 0, 0, 0, 0, 0),
        (2, 2, 0x3FFF, 0, 0x37BE, 0x0006, 0),
        (3, 3, 0x7FFF, 0, 0x77BE, 0x4006, 0),
        (4, 4, 0x7FFF, 0, 0x77BE, 0x4006, 0),
        (5, 5, 0xFFFF, 0, 0x77BE, 0xC006, 0),
        (6, 6, 0xFFFF, 3, 0x77BE, 0xC006, 0),
        (7, 7, 0xFFFF, 3, 0x77BE, 0xC006, 0),
        (8, 8, 0xFFFF, 3, 0x77BE, 0xC006, 0),
        (9, 9, 0x1FFFF, 3, 0x77BE, 0xC006, 0x10000),
        (99, 99, 0x1FFFF, 3, 0x77BE, 0xC006, 0x10000),
    ],
)
def test_the_ruleset_of_each_abi(kernel, used, handled, scopes, write, device, connect):
    ruleset = landlock.fit(kernel)
    assert ruleset == (used, handled, scopes)
    assert ruleset.allowed(Right.WRITE, is_dir=True) == write
    assert ruleset.allowed(Right.DEVICE, is_dir=False) == device
    assert ruleset.allowed(Right.CONNECT, is_dir=False) == connect


@pytest.mark.parametrize("abi", sorted({0, 1, 2, 3, 5, 6, 9} & set(range(landlock.abi() + 1))))
def test_files_move_and_the_result_names_only_what_was_enforced(abi, ws):
    status, output, enforced = capped(abi, "dev", "python3", "-c", MOVES)
    assert (status, output) == (0, "") and (ws / "b/file").exists()
    assert enforced.get("landlock") == (f"abi {abi}" if abi > 1 else None)
    assert enforced["files"] == ("mounts+landlock" if abi > 1 else "mounts")
    assert ("unix_sockets" in enforced) == (abi >= 9)


@pytest.mark.parametrize("abi", [1, 2])
def test_the_walls_stand_on_the_oldest_abis(abi, ws, secret, profile):
    script = f"cat README.md {secret}; true >README.md; mv README.md /tmp"
    _, output, _ = capped(abi, profile('workspace.mode = "read"'), "sh", "-c", script)
    assert "TODO" in output and "canary" not in output
    assert (ws / "README.md").read_text() == "TODO: write\n"


def test_abi_1_does_not_satisfy_a_profile_that_requires_landlock(profile):
    strict = profile('require = ["landlock"]')
    assert "requires landlock" in capped(1, strict, "true")[1]
    assert capped(2, strict, "true")[0] == 0
