"""A user has few inotify instances, and editors use them up."""

import json
import subprocess
import sys

import pytest

IDLE = """
import json, os, sys, time, jail
with open("/proc/sys/user/max_inotify_" + sys.argv[1], "w") as limit:
    limit.write(sys.argv[2])
with jail.Jail("reader") as j:
    warnings = j.run(["true"]).warnings
    time.sleep(0.5)
    open("draft", "w").write("TOKEN=new"); os.rename("draft", ".env")
    result = j.run(["cat", ".env"], text=True)
print(json.dumps([result.stdout, warnings + result.warnings]))
"""


@pytest.mark.parametrize(("limit", "value"), [("watches", 0), ("instances", 0), ("watches", 999)])
def test_covers_are_kept_and_the_limit_is_named(ws, limit, value):
    """The limits are lowered in a user namespace of the test's own."""
    (ws / ".env").write_text("TOKEN=old")
    command = ["unshare", "-Ur", sys.executable, "-c", IDLE, limit, str(value)]
    shown, warnings = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert "new" not in shown
    assert [f"fs.inotify.max_user_{limit}" in each for each in warnings if "inotify" in each] == [
        True
    ] * (value == 0)
