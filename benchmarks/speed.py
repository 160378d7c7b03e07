"""`make bench`: what a jail costs, as ratios in one run."""

import os
import subprocess
import tempfile
import time

import tunnel
from timing import interleaved, report

import jail

BARE = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"]


def plain(command: list[str]) -> None:
    subprocess.run(command, capture_output=True, check=True)


def fresh_jail() -> None:
    works = {"bare bwrap": lambda: plain(BARE), "jail.run": lambda: jail.run(["true"], check=True)}
    report("`true` in a fresh jail", interleaved(works, 200, lambda: time.sleep(0.02)), 2.5)


def open_jail() -> None:
    with jail.Jail() as reader, jail.Jail("dev") as dev:
        works = {
            "subprocess.run": lambda: plain(["true"]),
            "jail.Jail, reader": lambda: reader.run(["true"], check=True),
            "jail.Jail, dev": lambda: dev.run(["true"], check=True),
        }
        report("`true` in an open jail", interleaved(works, 1000), 1.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace:
        os.chdir(workspace)
        os.environ["PATH"] = "/usr/local/bin:/usr/bin:/bin"
        fresh_jail()
        open_jail()
        tunnel.measure()
