"""CPython's own tests of the operating system give the same results in a jail as outside."""

import os
import re
import subprocess

import pytest
from support import PYTHON, need

import jail

# The suite skips much for root, and a jail's user never is.
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}


def passed(output):
    return set(re.findall(r"^\w+ \((test\.[\w.]+)\)(?:\n.*?)? \.\.\. ok$", output, re.MULTILINE))


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("module", ["shutil", "os", "subprocess", "pwd", "grp"])
def test_cpythons_own_tests_pass(module, public_directory):
    command = [PYTHON, "-m", "test", "-v", f"test_{module}"]
    installed = subprocess.run([PYTHON, "-c", f"import test.test_{module}"], capture_output=True)
    need(installed.returncode == 0, "libpython3.11-testsuite")
    outside = subprocess.run(
        command,
        cwd=public_directory,
        env={"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "HOME": public_directory},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        **NOBODY,
    )
    user = "nobody" if NOBODY else None
    # With more descriptors than this, test_no_leaking cannot use them up, and skips itself.
    inside = jail.run(
        command, "dev", text=True, user=user, workspace=public_directory, open_files=1024
    )
    assert passed(outside.stdout), outside.stderr
    assert passed(outside.stdout) <= passed(inside.stdout)  # No promise forbids any of them.
    assert inside.exit_code == 0 or outside.returncode != 0, inside.stdout[-4000:]
