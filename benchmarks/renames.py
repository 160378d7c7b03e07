"""What it costs that a jail with a protected git config, or a stage, stops at each rename."""

import contextlib
import os
import subprocess
import tempfile
from functools import partial

from timing import interleaved, report

import jail

ROUNDS = 7
LOOP = "import os\nopen('a', 'w')\nfor _ in range(2000): {}"
WORKS = {
    "4,000 renames": ["python3", "-c", LOOP.format("os.rename('a', 'b'); os.rename('b', 'a')")],
    "2,000 chmods": ["python3", "-c", LOOP.format("os.chmod('a', 0o644)")],
    "20 commits": [
        "sh",
        "-c",
        "for i in $(seq 20); do echo $i >f; git add f; git commit -qm f; done",
    ],
}


def measure(workspace: str) -> None:
    for arguments in ("init -q", "config user.name A", "config user.email a@example.com"):
        subprocess.run(["git", *arguments.split()], cwd=workspace, check=True)
    with contextlib.ExitStack() as stack:
        jails = {
            "writable config": stack.enter_context(
                jail.Jail("dev", workspace, write=[f"{workspace}/.git/config"])
            ),
            "protected config": stack.enter_context(jail.Jail("dev", workspace)),
        }
        for title, command in WORKS.items():
            works = {
                name: partial(opened.run, command, check=True) for name, opened in jails.items()
            }
            report(title, interleaved(dict(works), ROUNDS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        os.environ["XDG_STATE_HOME"] = f"{top}/state"
        os.mkdir(f"{top}/workspace")
        measure(f"{top}/workspace")
