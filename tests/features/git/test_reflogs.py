"""What git keeps only in reflogs serves in a jail as outside, and outlasts what a jail deletes."""

import pytest
from staging import on_host
from support import git, sh

import jail

pytestmark = pytest.mark.usefixtures("repository")
COMMIT = "git -c user.name=a -c user.email=a commit -q --allow-empty -m"


@pytest.mark.parametrize("is_open", [False, True])
def test_the_users_switches_reach_a_jails_reflog(is_open):
    on_host("git branch old; git branch new; git switch -q old; git switch -q main")
    recent = "git reflog -4 --format=%gs; git rev-parse --abbrev-ref @{-1} @{-2}"
    with jail.Jail("dev") as box:
        run = (lambda script: box.run(["sh", "-c", script], text=True)) if is_open else sh
        if not is_open:
            box.close()
        for step in ("git switch -q new; git switch -q main", "git switch -q old", "git gc -q"):
            on_host(f"{step}; {COMMIT} a; ({recent}) > ../outside")
            with open("../outside") as outside:
                assert run(recent).stdout == outside.read()


def test_a_commands_own_entries_stay_before_them():
    with jail.Jail("dev") as box:
        box.run(["sh", "-c", f"{COMMIT} dropped; git reset -q HEAD~"], check=True)
        on_host(f"{COMMIT} users")
        shown = box.run(["git", "reflog", "-3", "--format=%gs"], text=True).stdout
    assert shown.splitlines() == ["commit: users", "reset: moving to HEAD~", "commit: dropped"]


@pytest.mark.parametrize("command", ["git branch -m topic other", "git branch -D topic"])
def test_a_commit_that_only_a_branchs_reflog_had_outlasts_the_branch(command):
    precious = git("commit-tree", "-p", "HEAD", "-m", "precious", "HEAD^{tree}").strip()
    on_host(f"git branch topic {precious}; git branch -f topic main")
    sh(command, check=True)
    assert precious in git("rev-list", "--glob=refs/jail/deleted/*")


def test_an_entry_that_the_user_deletes_does_not_bring_the_rest_again():
    on_host(f"{COMMIT} first; {COMMIT} second")
    with jail.Jail("dev") as box:
        box.run(["true"])
        on_host(f"git reflog delete HEAD@{{1}}; GIT_COMMITTER_DATE=2099-01-01T00:00 {COMMIT} third")
        shown = box.run(["git", "reflog", "--format=%gs"], text=True).stdout.splitlines()
    assert shown[:3] == ["commit: third", "commit: second", "commit: first"] and len(shown) == 4
