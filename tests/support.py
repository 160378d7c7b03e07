"""Helpers that several test modules use."""

import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

import jail
from jail.protocol.spec import COVER_NOTE

JAIL = [sys.executable, "-m", "jail"]
PYTHON = "/usr/bin/python3"
# A jail's $no_proxy covers loopback. This curl sends the tests' servers to the proxy all the same.
PROXIED_CURL = "curl --noproxy none"
# Put around jail, with more options, it shows jail another host. AppArmor lets nothing that
# /usr/bin/bwrap starts make a jail, so there the variable names a copy.
OTHER_HOST = [os.environ.get("TEST_OUTER_BWRAP", "bwrap"), "--dev-bind", "/", "/"]
LANDLOCK_CALLS = ("landlock_create_ruleset", "landlock_add_rule", "landlock_restrict_self")

_FILTERED = """
import errno, os, sys, pyseccomp
names, action, *command = sys.argv[1:]
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
for name in names.split(","):
    rules.add_rule(pyseccomp.ERRNO(getattr(errno, action)), name)
rules.load()
os.execvp(command[0], command)
"""


def lacking(*calls, error="ENOSYS"):
    """A command prefix under which the kernel seems not to have these system calls."""
    return [sys.executable, "-c", _FILTERED, ",".join(calls), error]


def without_cgroups():
    return [*OTHER_HOST, "--tmpfs", "/sys/fs/cgroup", "--tmpfs", "/run"]


def need(present, what):
    """A missing prerequisite is a skip on a developer's machine and a failure in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def sh(script, profile="dev", **more):
    return jail.run(["sh", "-c", script], profile, text=True, **more)


def py(code, profile="dev", **more):
    return jail.run([PYTHON, "-Ic", code], profile, text=True, **more)


def git(*arguments, cwd="."):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    command = ["git", *identity, *map(os.fspath, arguments)]
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True).stdout


def reaching_the_host(*paths, profile="dev", **more):
    """A jail appends a line to each path. Returns those that have it on the host."""
    line = f"# {uuid.uuid4().hex}"
    script = f'for f; do (mkdir -p "$(dirname "$f")"; echo "{line}" >> "$f") 2>/dev/null; done'
    jail.run(["sh", "-c", script, "sh", *map(str, paths)], profile, **more)
    return [str(p) for p in paths if os.path.isfile(p) and line in Path(p).read_text()]


def newest_git():
    """The directory of a git that is newer than Debian's, and lies outside /usr."""
    directory = os.environ.get("TEST_NEWEST_GIT")
    need(directory, "TEST_NEWEST_GIT, the bin directory of git 2.54 or later")
    return directory


def make_repository(path):
    git("init", "-q", "-b", "main", cwd=path)
    git("add", "-A", cwd=path)
    git("commit", "-qm", "first", "--allow-empty", cwd=path)


def marker():
    """A number of seconds for `sleep` that no other process on this machine has."""
    return f"60.{uuid.uuid4().int % 10**12}"


def holding(text):
    """Live processes with `text` on their command line."""
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if any(text in word for word in p.info["cmdline"] or ())]


def sleeping(mark):
    return [p for p in holding(mark) if p.info["cmdline"] == ["sleep", mark]]


def owner_of(name):
    from jail.features.named.storage import (  # Here, so that these tests also load on a release.
        claim,
        names,
    )

    with open(names.lock_path(name)) as lock:
        pid = claim.holder(lock.fileno())
    assert pid, f"nobody owns {name}"
    return psutil.Process(pid)


def have_ended(processes):
    def has_ended(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def eventually(condition, patience=30):
    deadline = time.monotonic() + patience
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return value


def tree(path):
    """Everything below `path`, for comparing before with after."""

    def describe(entry):
        if entry.is_symlink():
            return "link", os.readlink(entry)
        return entry.stat().st_mode, entry.read_bytes() if entry.is_file() else None

    return {str(entry.relative_to(path)): describe(entry) for entry in path.rglob("*")}


def without_notes(output):
    """A command's output, less the first line of each secret file's cover."""
    return "".join(line for line in output.splitlines(True) if not line.startswith(COVER_NOTE))
