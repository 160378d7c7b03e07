"""A repeated `jail.run` gets a jail that was built ahead, and cannot tell."""

import json
import os
import subprocess
import sys

import pytest
from support import eventually, holding, tree

import jail
from jail.api import ahead
from jail.owner.owner import Owner


def spare():
    """The jail that waits after two calls."""
    for _ in range(2):
        jail.run(["true"], check=True)
    (waiting,) = ahead._waiting
    assert waiting._built.wait(30)
    return waiting._spare[0].owner


def records(home):
    return list(
        map(json.loads, (home / ".local/state/jail/audit/audit.jsonl").read_text().splitlines())
    )


def test_a_repeated_call_takes_it_with_its_own_labels(home):
    built = spare()
    assert jail.run(["cat", "README.md"], task_id="7").exit_code == 0
    assert [(r["jail"], r["task_id"]) for r in records(home)[-2:]] == [(built.id, "7")] * 2
    assert eventually(lambda: not built.alive)


@pytest.mark.parametrize("path", [".env", "sub/.env"])
def test_it_is_checked_against_the_host_at_the_call(ws, path):
    (ws / "sub").mkdir()
    spare()
    (ws / path).write_text("KEY=canary\n")
    (ws / "new").write_text("fresh")
    result = jail.run(["cat", "new", path], text=True)
    assert result.stdout.startswith("fresh") and "canary" not in result.stdout
    assert not [each for each in result.warnings if "gained" in each or "appeared" in each]


def test_other_grants_or_another_identity_get_a_new_jail(home, secret):
    built = spare()
    assert jail.run(["cat", secret], read=[secret]).stdout == b"canary-secret" and not built.alive
    built = spare()
    ahead._waiting[0]._spare[0]._identity = ("as before a change of user or niceness",)
    jail.run(["true"])
    assert records(home)[-1]["jail"] != built.id


def test_an_unused_one_ends_and_leaves_no_record(ws, home, monkeypatch):
    (ws / ".env").write_text("KEY=1\n")
    monkeypatch.setattr(ahead, "IDLE_SECONDS", 1.5)
    built = spare()
    before = tree(home / ".local/state/jail/audit")
    (ws / "saved").write_text("KEY=2\n")
    (ws / "saved").rename(ws / ".env")
    assert eventually(lambda: not built.alive)
    assert tree(home / ".local/state/jail/audit") == before


@pytest.mark.parametrize(
    "options",
    [{"profile": "dev"}, {"stage": True}, {"home": "kept"}, {"ask": True}, {"profile": "task"}],
)
def test_none_is_built_if_it_would_leave_a_trace(options):
    for _ in range(2):
        jail.run(["true"], **options)
    assert not ahead._waiting


MOUNTING = """import jail, json, subprocess, sys
from jail.api import ahead
def mount(path): subprocess.run(["mount", "-t", "tmpfs", "none", path], check=True)
jail.run(["true"], timeout=9)
with jail.Pool(size=1) as pool:
    (first,) = pool._supply.spares
    mount(sys.argv[1])
    with pool.take() as j: print(j.id == first.owner.id)
    while not pool.ready: pass
    for _ in range(2): jail.run(["true"])
    ahead._waiting[0]._built.wait()
    mount("a b/below")
    for run in (pool.run, jail.run): print(run(["ls", "a b/below"]).stdout)
"""


def test_a_mount_counts_only_if_it_is_in_a_grant(ws, tmp_path):
    if os.getuid():
        pytest.skip("only root can mount and stay itself")
    (ws / "a b/below/covered").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    command = ["unshare", "--mount", sys.executable, "-c", MOUNTING, tmp_path / "elsewhere"]
    assert subprocess.check_output(command, text=True).split() == ["True", "b''", "b''"]


def test_it_ends_with_its_caller():
    code = """import jail, os, jail.api.ahead as a
a.IDLE_SECONDS = 600
for _ in range(2): jail.run(["true"])
a._waiting[0]._built.wait(); print(a._waiting[0]._spare[0].owner.id, flush=True); os._exit(0)"""
    built = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert eventually(lambda: not holding(built))


def test_a_spare_that_cannot_be_finished_is_closed(monkeypatch):
    def fail(owner):
        built.append(owner)
        raise jail.SetupError("no descriptor is left")

    built = []
    monkeypatch.setattr(Owner, "warm_up", fail)
    with pytest.raises(jail.SetupError, match="no descriptor"):
        jail.Pool(size=1)
    assert [owner.alive for owner in built] == [False]
