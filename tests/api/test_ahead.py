"""A repeated `jail.run` gets a jail that was built ahead, and cannot tell."""

import json
import subprocess
import sys

import pytest
from support import eventually, holding, tree

import jail
from jail.api import ahead


def spare():
    """The jail that waits after two calls."""
    for _ in range(2):
        jail.run(["true"], check=True)
    (waiting,) = ahead._spares
    assert waiting._built.wait(30)
    return waiting._owners[0]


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
    ahead._spares[0]._identity = ("as before a change of user or niceness",)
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
    "options", [{"profile": "dev"}, {"stage": True}, {"home": "kept"}, {"ask": True}]
)
def test_none_is_built_if_it_would_leave_a_trace(options):
    for _ in range(2):
        jail.run(["true"], **options)
    assert not ahead._spares


def test_it_ends_with_its_caller():
    code = """import jail, os, jail.api.ahead as a
a.IDLE_SECONDS = 600
for _ in range(2): jail.run(["true"])
a._spares[0]._built.wait(); print(a._spares[0]._owners[0].id, flush=True); os._exit(0)"""
    built = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert eventually(lambda: not holding(built))
