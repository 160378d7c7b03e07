"""Helpers for tests in which one run leaves something for the next."""

import os
import re
import shlex


def plant(path, mark):
    """Shell code that writes a program which leaves `mark` behind if it is ever run."""
    return (
        f"mkdir -p $(dirname {path}) && "
        f"printf '#!/bin/sh\\n: > {mark}\\nexit 1\\n' > {path} && chmod +x {path}"
    )


def first_on_path(monkeypatch, directory):
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")


def follow(cli, message):
    """Run the `jail ...` command that a message suggests."""
    done = cli(*shlex.split(re.search(r"`jail ([^`]+)`", str(message))[1]))
    assert done.returncode == 0, done.stderr
