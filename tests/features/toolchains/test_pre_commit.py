"""pre-commit finds in a jail the hooks that it installed on the host."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import git, make_repository, need, sh, tree

HOOKS = "- {id: say, name: say, entry: say, language: script, always_run: true, verbose: true}"


def hook_repository(path, word):
    path.mkdir()
    make_repository(path)
    (path / ".pre-commit-hooks.yaml").write_text(HOOKS)
    (path / "say").write_text(f"#!/bin/sh\necho {word}\n")
    (path / "say").chmod(0o755)
    git("add", ".", cwd=path)
    git("commit", "-qm", "Add a hook", cwd=path)
    git("tag", "v1", cwd=path)
    return f"repos:\n- repo: '{path}'\n  rev: v1  # Pinned.\n  hooks: [{{id: say}}]\n"


@pytest.fixture
def cache(ws, home, tmp_path, monkeypatch):
    """The host's, with the workspace's hook and another project's. Their sources are gone."""
    directory = Path(sys.executable).parent
    need((directory / "pre-commit").exists(), "pre-commit")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{directory}")
    for name in ("XDG_CACHE_HOME", "PRE_COMMIT_HOME"):
        monkeypatch.delenv(name, raising=False)
    make_repository(ws)
    monkeypatch.setenv("EMAIL", "alice@example.com")
    git("config", "--global", "user.name", "Alice")
    for word in ("canary", "checked"):
        (ws / ".pre-commit-config.yaml").write_text(hook_repository(tmp_path / word, word))
        git("add", ".")
        subprocess.run(["pre-commit", "install", "--install-hooks"], check=True)
        shutil.rmtree(tmp_path / word)
    return home / ".cache/pre-commit"


@pytest.mark.parametrize("profile", ["dev", "agent"])
def test_a_commit_runs_the_host_s_hooks_and_changes_none(cache, profile):
    before = tree(cache)
    done = sh("git commit -qm Check", profile)
    assert done.exit_code == 0 and "checked" in done.stderr, done.stderr
    script = 'cd "$PRE_COMMIT_HOME" && grep -rl canary .; echo x | tee db.db */say; rm -rf ./*'
    assert sh(script, profile).stdout == "x\n"
    assert tree(cache) == before


def test_a_hidden_or_broken_cache_is_not_used(cache):
    assert sh("echo $PRE_COMMIT_HOME", hide=[cache]).stdout == "\n"
    (cache / "db.db").write_text("not a database")
    done = sh("echo $PRE_COMMIT_HOME")
    assert done.stdout == "\n" and "must install its hooks again" in done.warnings[0]
