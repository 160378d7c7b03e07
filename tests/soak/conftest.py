"""`make soak` sets SOAK=1 for the full counts. Otherwise these run a hundredth or so of them."""

import contextlib
import os
import tempfile
from pathlib import Path

import psutil
import pytest
from support import eventually

import jail
from jail.features.limits.server import delegation


@pytest.fixture
def count():
    return lambda short, full: full if os.environ.get("SOAK") else short


def other_workers_processes():
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return set()
    me = psutil.Process()
    return set(me.parent().children(recursive=True)) - set(me.children(recursive=True))


def cgroups():
    """Without those of other users and of pytest's other workers, who share our parent cgroup."""
    # A cgroup's name ends with the pid of its jail's launcher.
    their_endings = tuple(f"-{process.pid}" for process in other_workers_processes())
    for place in set(delegation.own_cgroups().values()):
        for path in Path(place).glob("jail-*"):
            with contextlib.suppress(FileNotFoundError):
                if path.stat().st_uid == os.getuid() and not path.name.endswith(their_endings):
                    yield path.name


def descriptors(process):
    """Without the one inotify instance that a fork server opens when first needed, and keeps."""
    with contextlib.suppress(OSError):
        if "anon_inode:inotify" in map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir()):
            return process.num_fds() - 1
    return process.num_fds()


def holdings():
    """Everything of ours that a jail could leave behind."""
    me = psutil.Process()
    family = me.children(recursive=True)
    with open("/proc/self/mountinfo") as mounts:
        return {
            "processes": sorted(process.name() for process in family),
            "descriptors": [me.num_fds(), *map(descriptors, family)],
            "cgroups": set(cgroups()),
            "mounts": len(mounts.readlines()),
            "temporary files": os.listdir(tempfile.gettempdir()),
        }


@pytest.fixture
def nothing_left(tmp_path, monkeypatch):
    """Call it to assert that we hold what we held at the start, and no more."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with jail.Jail("dev") as first:
        first.run(["true"])
    before = holdings()

    def grown():
        with contextlib.suppress(psutil.Error):
            now = holdings()
            more = {key: now[key] for key in now if now[key] != before[key]}
            if len(now["descriptors"]) == len(before["descriptors"]):
                pairs = zip(now["descriptors"], before["descriptors"], strict=True)
                if all(n <= b for n, b in pairs):
                    more.pop("descriptors", None)
            if now["cgroups"] <= before["cgroups"]:
                more.pop("cgroups", None)
            return more
        return {"processes": "one is still dying"}

    def check():
        """Do not look again once it is clean: by then another worker may be starting a jail."""
        is_clean = eventually(lambda: not grown())
        assert is_clean, (grown(), before, [os.path.realpath(p) for p in Path("/dev/fd").iterdir()])

    return check
