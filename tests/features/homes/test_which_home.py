"""Which jails share a `project` home."""

import json
import shutil
import time

import pytest
from support import git, make_repository, sh

from jail.features.homes.storage import store

LOG_IN, LOOK = "echo token > ~/login", "cat ~/login"


def test_a_login_under_one_profile_is_not_readable_under_another():
    sh(LOG_IN, "claude", check=True)
    for other in ("agent", "codex", "gemini"):
        result = sh(LOOK, other)
        assert (result.stdout, result.warnings) == ("", [])
    assert sh(LOOK, "claude").stdout == "token\n"


def test_only_the_profile_that_the_name_finds_has_that_names_home(home, tmp_path):
    sh(LOG_IN, "claude", check=True)
    (mine := home / ".config/jail/profiles").mkdir(parents=True)
    for path in (mine / "claude.toml", mine / "risky.toml", tmp_path / "claude.toml"):
        path.write_text('extends = "claude"\n')
    assert sh(LOOK, "claude").stdout == "token\n"
    assert sh(LOOK, "risky").stdout == sh(LOOK, str(tmp_path / "claude.toml")).stdout == ""


def test_private_repositories_follow_the_home(ws):
    make_repository(ws)
    sh("git config alias.mine status", "claude", check=True)
    assert sh("git config alias.mine", "codex").stdout == ""
    assert sh("git config alias.mine", "claude").stdout == "status\n"


def test_a_home_without_a_profile_goes_whole_to_the_first_that_asks(home, ws, cli):
    sh(LOG_IN, "agent", check=True)
    (made,) = (home / ".local/state/jail/homes").iterdir()
    old = made.rename(made.with_name(store.project_name(str(ws), None, None)))
    facts = json.loads((old / "home.json").read_text())
    del facts["profile"]
    (old / "home.json").write_text(json.dumps(facts))
    assert cli("run", "-p", "gemini", "--dry-run", "true").returncode == 0
    assert sh(LOOK, "gemini", home=old.name).stdout == "token\n"  # Neither of these asks for it.
    seen = [sh(LOOK, name).stdout for name in ("codex", "claude", "codex")]
    assert seen == ["token\n", "", "token\n"]
    listed = {row["profile"]: row["name"] for row in json.loads(cli("homes", "--json").stdout)}
    assert listed.keys() == {"codex", "claude"} and listed["codex"] == old.name


def test_removal_does_not_guess_among_profiles(cli):
    sh(LOG_IN, "claude"), sh(LOG_IN, "codex")
    refused = cli("homes", "remove", "project")
    assert refused.returncode and "(claude)" in refused.stderr and "(codex)" in refused.stderr
    assert cli("homes", "remove", refused.stderr.split()[-2]).returncode == 0
    assert cli("homes", "remove", "project").returncode == 0
    assert cli("homes").stdout == ""


@pytest.fixture
def worktree(ws, tmp_path):
    make_repository(ws)
    sh(LOG_IN, "agent", check=True)
    git("worktree", "add", "-q", tmp_path / "side")
    return tmp_path / "side"


def test_worktrees_share_their_repositorys_home(worktree):
    for _ in range(2):  # By the second time, jails have had both ends.
        result = sh(f"{LOOK}; echo side > ~/note", "agent", workspace=worktree)
        assert (result.stdout, result.warnings) == ("token\n", [])
    assert sh("cat ~/note", "agent").stdout == "side\n"
    assert sh(LOOK, "codex", workspace=worktree).stdout == ""


def test_a_git_file_alone_earns_no_home(worktree, tmp_path):
    (other := tmp_path / "other").mkdir()
    shutil.copy(worktree / ".git", other)
    assert sh(LOOK, "agent", workspace=other).stdout == ""


def test_a_directory_in_the_place_of_a_deleted_worktree_earns_no_home(worktree):
    assert sh(LOOK, "agent", workspace=worktree).stdout == "token\n"
    pointer = (worktree / ".git").read_text()
    shutil.rmtree(worktree)
    time.sleep(0.02)  # Past a tick of the clock for file times.
    worktree.mkdir()
    (worktree / ".git").write_text(pointer)
    assert sh(LOOK, "agent", workspace=worktree).stdout == ""


def test_two_ends_that_jails_could_write_earn_no_home(ws, tmp_path):
    make_repository(ws)
    (side := tmp_path / "side").mkdir()
    sh(LOG_IN, "agent"), sh("true", workspace=side)
    git("worktree", "add", "-q", side)
    assert sh(LOOK, "agent", workspace=side).stdout == ""
