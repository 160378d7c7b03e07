"""What one jail could write stays untrusted in every later run."""

import os

import pytest
from support import sh

import jail


def plant(path, mark):
    """Shell code that writes a program which leaves `mark` behind if it is ever run."""
    return (
        f"mkdir -p $(dirname {path}) && "
        f"printf '#!/bin/sh\\n: > {mark}\\nexit 1\\n' > {path} && chmod +x {path}"
    )


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def beside(tmp_path):
    (path := tmp_path / "beside").mkdir()
    return path


def first_on_path(monkeypatch, directory):
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")


@pytest.mark.parametrize("place", ["sub", "../beside"])
def test_a_planted_bubblewrap_never_runs(ws, beside, mark, monkeypatch, place):
    sh(f"mkdir sub && {plant('.venv/bin/bwrap', mark)}", check=True)
    first_on_path(monkeypatch, ws / ".venv/bin")
    assert jail.run(["true"], "dev", ws / place).exit_code == 0
    assert not mark.exists()


def test_a_planted_link_is_no_workspace(ws, secret):
    sh(f"ln -s {secret.parent} docs", check=True)
    with pytest.raises(jail.ProfileError, match="jailed code could have made"):
        sh("cat secret", workspace="docs")
    assert sh("cat secret", workspace=secret.parent).stdout == "canary-secret"
