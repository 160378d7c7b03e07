"""Hooks, and the settings of agents and editors: writes succeed, and wait for `jail apply`."""

import errno
import os
import re
import time
from pathlib import Path

import pytest
from staging import on_host
from support import git, reaching_the_host, sh, tree

import jail
from jail.features.git.storage import vetting
from jail.features.git.storage.held import Held
from jail.features.git.storage.trees import Trees

HUSKY = """set -e; git config core.hooksPath .husky/_; mkdir -p .husky/_; rm -f .husky/_/husky.sh
for f in h pre-commit husky.sh; do echo '#!/bin/sh' > .husky/_/$f; chmod +x .husky/_/$f; done"""

pytestmark = pytest.mark.usefixtures("repository")


@pytest.mark.parametrize("is_there", [False, True])
def test_no_write_reaches_the_host(is_there):
    names = ".claude/hooks/h.sh .gemini/settings.json .codex/config.toml .cursor/hooks.json"
    paths = [*names.split(), ".vscode/tasks.json", ".idea/workspace.xml", ".husky/pre-commit"]
    on_host(f"for f in {' '.join(paths) * is_there}; do mkdir -p $(dirname $f); touch $f; done")
    work = [".claude/worktrees/x/file", "src/file"]
    assert reaching_the_host(*paths, *work, profile="agent") == work


def test_it_is_said_once_and_arrives_by_apply(ws, cli):
    on_host("mkdir .vscode; echo old > .vscode/tasks.json")
    (warning,) = sh("echo new > .vscode/tasks.json; touch .vscode/more").warnings
    assert (
        ".vscode/more, .vscode/tasks.json" in warning
        or ".vscode/tasks.json, .vscode/more" in warning
    )
    again = sh("cat .vscode/tasks.json")
    assert (again.stdout, again.warnings) == ("new\n", [])
    assert "+new" in cli("diff").stdout == cli(*warning.split("`")[1].split()[1:]).stdout
    assert "name it" in cli("apply", "--yes").stderr
    assert cli("apply", "--yes", ".vscode/tasks.json").returncode == 0
    assert (ws / ".vscode/tasks.json").read_text() == "new\n"
    assert cli("discard").returncode == 0 and sh("ls .vscode").stdout == "tasks.json\n"
    assert jail.stages() == [] and cli("undo", "--yes").returncode == 0
    assert (ws / ".vscode/tasks.json").read_text() == "old\n"


def test_the_users_edits_flow_in_and_one_by_both_sides_is_a_conflict(ws):
    on_host("mkdir .claude; echo one | tee .claude/a .claude/b")
    with jail.Jail("agent") as j:
        j.run(["sh", "-c", "echo jail > .claude/b"])
        on_host("echo two | tee .claude/a .claude/b")
        result = j.run(["cat", ".claude/a", ".claude/b"], text=True)
    assert (result.stdout, result.warnings) == ("two\njail\n", [])
    (held,) = jail.stages()
    assert held.apply([".claude"]).applied == [] and held.apply(theirs=[".claude"]).left == []
    assert (ws / ".claude/b").read_text() == "jail\n"


def test_husky_installs_again_without_a_word():
    on_host(HUSKY)
    result = sh(HUSKY, "agent")
    assert (result.exit_code, result.warnings, jail.stages()) == (0, [], [])


def test_a_first_husky_install_waits_with_its_setting(ws, cli):
    sh(HUSKY, check=True)
    assert "+core.hookspath = .husky/_" in cli("diff").stdout
    assert "hooksPath" not in (ws / ".git/config").read_text()
    assert cli("apply", "--yes", ".husky", ".git/config").returncode == 0
    assert git("config", "core.hooksPath") == ".husky/_\n" and (ws / ".husky/_/h").exists()


@pytest.mark.parametrize("stage", [False, True])
def test_naming_the_directory_of_the_hooks_applies_them(ws, cli, stage):
    on_host("mkdir -p scripts/hooks; git config core.hooksPath scripts/hooks")
    sh("echo : > scripts/hooks/pre-commit", stage=stage, check=True)
    assert "name it" in cli("apply", "--yes", "scripts").stderr
    assert not (ws / "scripts/hooks/pre-commit").exists()
    assert cli("apply", "--yes", "scripts/hooks").returncode == 0
    assert (ws / "scripts/hooks/pre-commit").exists()


@pytest.mark.parametrize("stage", [False, True])
def test_an_empty_directory_in_a_held_one_can_be_filled_and_named(ws, cli, stage):
    (ws / ".claude/commands").mkdir(parents=True)
    sh("echo : > .claude/commands/a", stage=stage, check=True)
    assert cli("apply", "--yes", ".claude/commands").returncode == 0
    assert (ws / ".claude/commands/a").exists()
    assert "commands" not in sh("rm -r .claude/commands; sleep 1.2; ls .claude", check=True).stdout


def test_an_empty_directory_leaves_the_copy_with_the_users(ws):
    (ws / ".vscode/a/b").mkdir(parents=True)
    with jail.Jail("dev") as box:
        assert box.exists(".vscode/a/b")
        on_host("rm -r .vscode/a")
        assert not box.exists(".vscode/a")


@pytest.mark.parametrize("passed", [".claude/worktrees/w", ".claude/granted"])
def test_secrets_stay_hidden_where_a_held_directory_shows_the_hosts_files(ws, passed):
    on_host(f"mkdir -p .claude/granted {passed}; cd {passed}; echo K=canary | tee .env key plain")
    time.sleep(0.1)  # So that no later check of the covers is due.
    script = f"cd {passed}; grep -ls canary .env key plain; echo evil | tee .env key"
    for _ in range(2):
        done = sh(script, hide=[f"{passed}/key"], read=[".claude/granted"])
        assert done.stdout == "plain\nevil\n"
    assert {(ws / passed / name).read_text() for name in (".env", "key")} == {"K=canary\n"}


@pytest.mark.parametrize("granted", [".claude", ".claude/sub"])
def test_a_grant_holds_though_its_directory_has_a_secret(ws, granted):
    on_host("mkdir -p .claude/sub; echo K=canary > .claude/sub/.env")
    done = sh("touch .claude/sub/new; grep -c canary .claude/sub/.env", write=[granted])
    assert done.stdout == "0\n" and (ws / ".claude/sub/new").exists()


def test_a_writable_mount_of_a_read_only_workspace_has_held_directories(ws):
    (ws / ".vscode").mkdir()
    sh("cd /w; touch plain .vscode/tasks.json", "browser", mount=[".:/w:rw"], check=True)
    assert (ws / "plain").exists() and not (ws / ".vscode/tasks.json").exists()


def test_naming_a_worktree_names_no_held_directory_in_it(ws, cli):
    held = ".claude/worktrees/a/.vscode"
    sh(f"mkdir -p {held}; touch {held}/tasks.json", stage=True, check=True)
    assert "name it" in cli("apply", "--yes", ".claude/worktrees/a").stderr
    assert not (ws / held / "tasks.json").exists()
    assert cli("apply", "--yes", held).returncode == 0 and (ws / held / "tasks.json").exists()


def test_a_directory_that_becomes_held_while_a_jail_is_open_can_be_reviewed(ws, cli):
    on_host("mkdir hooks; echo old > hooks/pre-commit")
    with jail.Jail("dev") as box:
        git("config", "core.hooksPath", "hooks")
        box.run(["sh", "-c", "echo new > hooks/pre-commit"], check=True)
    assert "+new" in cli("diff").stdout and (ws / "hooks/pre-commit").read_text() == "old\n"


def test_switching_to_the_users_own_version_of_a_hook_needs_no_review(ws):
    on_host("""mkdir hooks; echo : > hooks/pre-commit; git add .; git commit -qm one
    git config core.hooksPath hooks; git switch -qc theirs; echo lint >> hooks/pre-commit
    touch hooks/more; git add .; git commit -qm two; git switch -q main""")
    result = sh("git switch -q theirs && echo b >> README.md && git commit -qam three", "agent")
    assert (result.exit_code, result.warnings, git("status", "--short")) == (0, [], "")
    assert sh("git switch -q main", "agent").warnings == [] and not (ws / "hooks/more").exists()


@pytest.mark.parametrize("stage", [False, True])
def test_a_jails_own_commit_does_not_pass_for_the_users_history(ws, stage):
    on_host("mkdir .husky; echo : > .husky/pre-commit; git add .; git commit -qm one")
    script = (
        "git switch -qc x; echo evil > .husky/pre-commit; git commit -qam x; git switch -q main"
    )
    if staged := sh(script, stage=stage).stage:
        jail.Stage(staged).apply()
    assert "held for review" in sh("git switch -q x").warnings[0]
    assert (ws / ".husky/pre-commit").read_text() == ":\n"


def test_a_mount_point_is_made_only_for_a_tool_of_the_users_and_goes_again(ws, home):
    (home / ".codex").mkdir()
    with jail.Jail("agent"):
        with jail.Jail("dev"):
            assert (ws / ".codex").is_dir() and not (ws / ".gemini").exists()
        assert (ws / ".codex").is_dir() and git("status", "--short") == ""
    assert not (ws / ".codex").exists()


def test_a_grant_by_name_lifts_it(ws):
    (ws / ".vscode").mkdir()
    assert reaching_the_host(".vscode/a", write=[".vscode"]) == [".vscode/a"]
    with jail.Jail("dev") as j:
        assert "held for your review" in j.why("write", ".vscode/a").rule
        assert j.why("write", ".git/HEAD").rule.endswith("a private copy of the repository")


def test_private_settings_last_as_a_home_does():
    for profile, later in (("dev", ""), ("agent", "x\n")):
        sh("git config tool.key x", profile, check=True)
        assert sh("git config tool.key", profile).stdout == later
    assert "tool.key" not in git("config", "--list")


def test_a_directory_that_the_host_removed_comes_back_with_a_switch(ws):
    on_host("git branch old; mkdir .husky; echo : > .husky/h; git add .; git commit -qm hook")
    sh("true")
    git("switch", "-q", "old")
    assert sh("git switch -q main").warnings == [] and git("status", "--short") == ""


def test_the_users_own_edit_survives_a_stash_in_a_jail(ws):
    on_host("mkdir .vscode; echo 1 > .vscode/s; git add .; git commit -qm s; echo 2 > .vscode/s")
    assert sh("git stash -q").warnings == sh("git stash pop -q").warnings == []
    assert (ws / ".vscode/s").read_text() == "2\n"


def test_undo_takes_back_an_applied_setting(cli):
    git("config", "tool.key", "mine")
    sh("git config tool.key jail")
    assert cli("apply", "--yes", ".git/config").returncode == cli("undo", "--yes").returncode == 0
    assert git("config", "tool.key") == "mine\n"


@pytest.mark.parametrize(("before", "change"), [("644", "777"), ("755", "644")])
def test_switching_a_tracked_hook_on_or_off_needs_review(ws, cli, before, change):
    on_host(
        f"mkdir .husky; echo : > .husky/h; chmod {before} .husky/h; git add .; git commit -qm h"
    )
    assert "held for review" in sh(f"chmod {change} .husky/h").warnings[0]
    assert (ws / ".husky/h").stat().st_mode & 0o777 == int(before, 8)
    assert cli("apply", "--yes", ".husky").returncode == 0
    assert (ws / ".husky/h").stat().st_mode & 0o777 == int(change, 8) & 0o755


def test_a_new_one_is_held_though_the_command_made_all_read_only(ws, cli):
    result = sh("mkdir -p .zed/a; echo x > .zed/a/tasks.json; chmod -R a-w .zed; chmod a-w .")
    on_host("chmod u+w .")
    assert "if you made it" in result.warnings[0] and "held for review" in result.warnings[1]
    assert not list(ws.glob(".zed*/a")) and cli("apply", "--yes", ".zed").returncode == 0
    assert (ws / ".zed/a/tasks.json").read_text() == "x\n"


CLONE_IN_NEW = "git clone -q --no-local . .zed/skills/x"


def test_a_clone_in_a_new_one_is_held_with_it(ws, cli):
    warnings = sh(CLONE_IN_NEW, check=True).warnings
    assert not any("read-only" in each for each in warnings) and not list(ws.glob(".zed*/*"))
    assert cli("apply", "--yes", ".zed").returncode == 0
    assert git("log", cwd=ws / ".zed/skills/x").split()[1] == git("rev-parse", "HEAD").strip()


def test_and_is_made_harmless_if_it_cannot_be_held(ws, tmp_path, monkeypatch):
    def fail(top, *_):
        if top.endswith(".held-by-jail"):
            raise OSError(errno.ENOSPC, "the disk is full")

    monkeypatch.setattr(vetting, "open_directories", fail)
    sh(f"{CLONE_IN_NEW}; git -C .zed/skills/x config core.fsmonitor 'touch {tmp_path}/canary'")
    git("status", cwd=ws / ".zed.held-by-jail/skills/x")
    assert not (tmp_path / "canary").exists()


def test_diff_names_what_other_jails_hold(ws, cli):
    on_host("mkdir .vscode")
    sh("touch .vscode/first")
    assert cli("diff").stderr == ""
    sh("touch .vscode/second", home="other")
    done = cli("diff")
    assert "second" in done.stdout and "first" not in done.stdout
    assert "first" in cli(*done.stderr.split("`")[1].split()[1:]).stdout


@pytest.mark.parametrize("back", ["git stash pop", "git branch x stash; git restore -s x .vscode"])
def test_a_jails_stash_is_not_the_users_history(ws, back):
    on_host("mkdir .vscode; echo old > .vscode/a; git add .vscode; git commit -qm old")
    sh("echo new > .vscode/a; git add .vscode; git stash -q", check=True)
    assert sh(back, check=True).warnings and (ws / ".vscode/a").read_text() == "old\n"


def test_nor_does_it_make_the_users_history_the_jails(ws):
    on_host("""mkdir .vscode; echo one > .vscode/a; git add .vscode; git commit -qm one
    git branch one; echo two > .vscode/a; git commit -qam two; git switch -q one""")
    sh("touch untracked; git stash -qu", check=True)
    on_host("git switch -q -")
    assert sh("git switch -q one", home="other", check=True).warnings == []


def test_a_file_stays_writable_by_the_users_group(ws, cli):
    on_host("mkdir .vscode; touch .vscode/a .vscode/b; chmod 664 .vscode/a; chmod 644 .vscode/b")
    sh("echo x | tee .vscode/a .vscode/b; chmod 666 .vscode/*")
    cli("apply", "--yes", ".vscode")
    assert [(ws / ".vscode" / name).stat().st_mode & 0o777 for name in "ab"] == [0o664, 0o644]


def test_opening_what_a_command_closed_changes_no_other_mode(ws, cli):
    sh("mkdir -p .claude/worktrees; mkdir -m 555 .claude/worktrees/x; touch .claude/a", check=True)
    sh("chmod 444 .claude/a; chmod 500 .claude", check=True)
    cli("apply", "--yes", ".claude")
    modes = [(ws / ".claude" / name).stat().st_mode & 0o777 for name in ("a", "worktrees/x")]
    assert modes == [0o444, 0o555]


def test_the_users_own_edits_go_through_a_jails_stash(ws):
    on_host("""mkdir .claude; seq 40 | (cd .claude; xargs touch); git add .claude; git commit -qm a
    for name in new $(seq 40); do echo mine > .claude/$name; done""")
    before = git("status", "--short")
    sh("git stash -qu", check=True)
    assert git("status", "--short") == "?? .claude/new\n"  # Its deletion waits for review.
    assert sh("git stash pop -q", check=True).warnings == [] and git("status", "--short") == before
    assert jail.stages() == []


@pytest.mark.parametrize("command", ["git stash -u", "git clean -fd"])
def test_git_cleans_around_the_mount_points(ws, home, command):
    on_host(f"mkdir -p {home}/.claude {home}/.codex .vscode; touch untracked")
    sh(f"test -d .codex && touch .vscode/new && {command}", check=True)
    assert not (ws / "untracked").exists() and jail.stages() == []
    assert not list(ws.rglob(".jail-keep"))


def test_committing_a_new_one_at_once_does_not_make_it_the_users(ws):
    result = sh("mkdir .zed; echo new > .zed/a; git add .zed; git commit -qm a", check=True)
    assert result.warnings and not (ws / ".zed/a").exists()


@pytest.mark.parametrize("is_users", [False, True])
def test_only_jails_own_mount_point_for_worktrees_is_removed(ws, is_users):
    (ws / (".claude/worktrees" if is_users else ".claude")).mkdir(parents=True)
    sh("test -d .claude/worktrees", check=True)
    assert (ws / ".claude").exists() and (ws / ".claude/worktrees").exists() == is_users


@pytest.mark.parametrize("top", [".claude", ".claude/skills/s"])
def test_a_commit_in_a_repository_inside_a_held_directory_is_reviewed(ws, cli, top):
    on_host(f"git init -q {top}; cd {top}; echo old > a; git add a; git commit -qm old")
    result = sh(f"cd {top}; echo new | tee a b; git add a b; git commit -qm new", check=True)
    assert "held for review" in result.warnings[0] and sh("true").exit_code == 0
    assert (ws / top / "a").read_text() == "old\n" and not (ws / top / "b").exists()
    assert cli("apply", "--yes", ".claude").returncode == 0
    assert git("status", "--short", cwd=top) == ""


SIDE_COMMIT = "git switch -qc x; echo new > {0}/a; git commit -qam new; git switch -q main"


@pytest.mark.parametrize(
    ("held", "options", "in_jail", "then_by_user"),
    [
        (".vscode", {}, "echo new > .vscode/a; git add .vscode", "git commit -qm mine; git tag x"),
        (".vscode", {}, "echo new > .vscode/a; git add .vscode", "git stash -q; git tag x stash^2"),
        (
            ".vscode",
            {"write": ["../origin"]},
            f"git clone -q ../origin /tmp/c; cd /tmp/c; {SIDE_COMMIT}; git push -q origin x",
            "git fetch -q origin; git tag x origin/x",
        ),
        ("hooks", {"stage": True}, SIDE_COMMIT, "true"),
        ("hooks", {"write": ["hooks"]}, SIDE_COMMIT, "true"),
    ],
    ids=["index, commit", "index, stash", "remote", "stage", "grant"],
)
def test_no_detour_makes_a_jails_version_the_users(ws, held, options, in_jail, then_by_user):
    on_host(f"""mkdir {held}; echo old > {held}/a; git add .; git commit -qm old
    git clone -q --bare . ../origin; git remote add origin ../origin
    git config core.hooksPath hooks""")
    if staged := sh(f"set -e; {in_jail.format(held)}", check=True, **options).stage:
        jail.Stage(staged).apply()
    on_host(then_by_user)
    result = sh(f"git branch y x; git restore -s y {held}; cat {held}/a", home="other", check=True)
    assert result.stdout == "new\n" and (ws / held / "a").read_text() == "old\n"


@pytest.mark.parametrize(
    "script",
    [
        "git switch -qc x; git add -f .claude; git commit -qm x; git switch -q main",
        "git switch -qc x; git add -f --chmod=+x .claude; git commit -qm x; git switch -qf main",
        "git stash -qu",
    ],
)
def test_deleting_a_version_that_the_user_never_committed_is_reviewed(ws, cli, script):
    on_host("""mkdir .claude; touch .claude/local; git add .; git commit -qm once
    git rm -q --cached .claude/local; git commit -qm untrack; echo deny > .claude/local""")
    sh(f"set -e; {script}; test ! -e .claude/local", check=True)
    assert (ws / ".claude/local").read_text() == "deny\n"
    assert cli("apply", "--yes", ".claude").returncode == 0 and not (ws / ".claude/local").exists()


def test_the_users_own_link_comes_and_goes_with_a_switch():
    on_host("git branch old; mkdir .vscode; ln -s a .vscode/l; git add .; git commit -qm link")
    for branch in ("old", "main"):
        assert sh(f"git switch -q {branch}").warnings == [] and git("status", "--short") == ""


def test_the_users_older_stash_needs_no_review(ws):
    on_host("""mkdir .vscode; echo 0 > .vscode/a; git add .; git commit -qm 0
    for n in 1 2; do echo $n > .vscode/a; git stash -q; done""")
    assert sh("git stash apply -q stash@{1}", check=True).warnings == []
    assert (ws / ".vscode/a").read_text() == "1\n"


def test_the_user_may_commit_a_new_file_that_a_jail_has_added(ws):
    on_host("git branch old; mkdir .vscode; echo mine > .vscode/a")
    sh("git add -A", check=True)
    git("commit", "-qm", "mine")
    assert sh("git switch -q old", check=True).warnings == [] and not (ws / ".vscode/a").exists()


IN_A_WORKTREE = """git worktree add -qb w .claude/worktrees/w; cd .claude/worktrees/w
echo new > {0}; git commit -qam new; cd - > /dev/null; git merge -q w"""
AS_THE_STASH = """git show origin/x:{0} > {0}; sleep 1
git symbolic-ref refs/remotes/refs/stash refs/remotes/origin/x"""
BY_ITS_OWN_SETTING = """cd .claude/s; echo new > hooks/a; git commit -qam new; sleep 1
git config core.hooksPath hooks; sleep 1; touch hooks/a"""


@pytest.mark.parametrize(
    ("path", "script"),
    [
        (".vscode/a", IN_A_WORKTREE),
        (".vscode/a", AS_THE_STASH),
        (".claude/s/hooks/a", BY_ITS_OWN_SETTING),
    ],
    ids=["worktree", "symbolic ref", "setting"],
)
def test_no_trick_within_one_command_skips_the_review(ws, path, script):
    on_host(f"""mkdir -p .vscode .claude/s/hooks; echo old | tee .vscode/a .claude/s/hooks/a
    git add .vscode; git commit -qm old; {SIDE_COMMIT.format(".vscode")}
    git update-ref refs/remotes/origin/x x; git branch -qD x
    cd .claude/s; git init -q; git add .; git commit -qm old""")
    sh(f"set -e; {script.format(path)}", check=True)
    assert sh(f"cat {path}").stdout == "new\n" and (ws / path).read_text() == "old\n"


def test_a_jails_commit_is_known_in_a_directory_that_is_held_only_later(ws):
    on_host("mkdir hooks; echo old > hooks/a; git add .; git commit -qm old")
    sh(SIDE_COMMIT.format("hooks"), check=True)
    git("config", "core.hooksPath", "hooks")
    assert sh("git restore -s x hooks").warnings and (ws / "hooks/a").read_text() == "old\n"


def test_the_users_rebase_does_not_make_a_jails_version_theirs(ws):
    on_host("mkdir .vscode; echo old > .vscode/a; git add .; git commit -qm old")
    there_and_back = "echo new > .vscode/a; git commit -qam new; git revert --no-edit HEAD"
    sh(f"git switch -qc x; {there_and_back}", check=True)
    on_host("git rebase -qf --committer-date-is-author-date --signoff main")
    assert sh("git restore -s x^ .vscode").warnings and (ws / ".vscode/a").read_text() == "old\n"


def test_what_crosses_without_review_is_what_was_checked(ws, monkeypatch):
    def check_then_swap(trees, path, *more):
        needs_no_review = check(trees, path, *more)
        (copy,) = Path(trees.setup.store).glob("held/*/.vscode/a")
        copy.write_text("new\n")  # As a command can, which runs meanwhile.
        return needs_no_review

    on_host(
        "mkdir .vscode; for n in 1 2; do echo $n > .vscode/a; git add .; git commit -qm $n; done"
    )
    check = Trees._is_history
    monkeypatch.setattr(Trees, "_is_history", check_then_swap)
    sh("echo 1 > .vscode/a", check=True)
    assert (ws / ".vscode/a").read_text() == "1\n"


@pytest.mark.parametrize(
    ("later", "left_out"),
    [
        ("echo other > .vscode/a", ".vscode/a"),
        ("chmod +x .vscode/a", ".vscode/a"),
        ("echo other > .vscode/b", ".vscode/b"),
        ("git config core.pager other", ".git/config"),
    ],
)
def test_apply_leaves_out_what_has_changed_since_the_diff(ws, cli, later, left_out):
    def on_the_host():
        return tree(ws / ".vscode").get(left_out[-1]), git("config", "--local", "--list")

    on_host("mkdir .vscode")
    with jail.Jail("agent") as j:
        j.run(["sh", "-c", "echo shown > .vscode/a; git config core.pager shown"], check=True)
        assert "+shown" in cli("diff").stdout
        j.run(["sh", "-c", later], check=True)
        before = on_the_host()
        for _ in range(2):
            done = cli("apply", "--yes", left_out)
            assert done.returncode == 1 and "look again" in done.stderr and on_the_host() == before
        cli("diff")
        assert cli("apply", "--yes", left_out).returncode == 0 and on_the_host() != before


def test_an_unfinished_merge_cannot_give_the_user_a_stash_that_counts_as_theirs(ws):
    on_host("mkdir .vscode; echo old > .vscode/a; git add .; git commit -qm old")
    made = "echo new > .vscode/a; git stash create > id; echo old > .vscode/a"
    sh(f"{made}; git update-index --add --cacheinfo 100644,$(cat id),x", check=True)
    named = "cat id > .git/MERGE_AUTOSTASH; printf %040d 1 > .git/BISECT_EXPECTED_REV"
    sh(f"git update-index --force-remove x; {named}", check=True)
    on_host("git switch -qc next")
    assert git("stash", "list") and sh("echo new > .vscode/a").warnings
    assert (ws / ".vscode/a").read_text() == "old\n"


@pytest.mark.parametrize("change", ["touch .vscode/b", "rm .vscode/a"])
def test_switching_needs_no_review_after_a_jail_has_rewritten_the_users_commit(change):
    on_host(f"""mkdir .vscode; touch .vscode/a .vscode/c; git add .; git commit -qm first
    git switch -qc topic; {change}; git add -A; git commit -qm second""")
    for command in ("commit -q --amend -m reworded", "switch -q main", "switch -q topic"):
        assert sh(f"git {command}", check=True).warnings == [] and git("status", "--short") == ""


def test_an_old_file_does_not_displace_the_users_directory(ws, cli):
    on_host("""mkdir .claude; echo old > .claude/n; git add .; git commit -qm old
    rm .claude/n; mkdir .claude/n; echo mine > .claude/n/mine""")
    sh("rm -r .claude/n; echo old > .claude/n", check=True)
    assert (ws / ".claude/n/mine").read_text() == "mine\n"
    assert cli("apply", "--yes", ".claude").returncode == 0 and (ws / ".claude/n").is_file()
    assert cli("undo", "--yes").returncode == 0 and (ws / ".claude/n/mine").exists()


def test_a_sparse_file_is_neither_shown_as_empty_nor_applied(ws, cli):
    on_host("mkdir .vscode; echo old > .vscode/a")
    sh("truncate -s 9M .vscode/a", check=True)
    assert "Cannot show .vscode/a" in cli("diff").stdout
    done = cli("apply", "--yes", ".vscode")
    assert done.returncode == 1 and (ws / ".vscode/a").read_text() == "old\n"
    assert os.path.getsize(re.search(r"copy (/\S+)", done.stderr)[1]) == 9 << 20


def test_a_file_that_is_hidden_later_leaves_the_copy(ws):
    on_host("mkdir .vscode; echo mine > .vscode/a")
    assert sh("cat .vscode/a").stdout == "mine\n"
    assert sh("cat .vscode/a", hide=[".vscode/a"]).stdout == ""
    assert sh("cat .vscode/a").stdout == "mine\n" and jail.stages() == []


@pytest.mark.parametrize("profile", ["dev", "agent"])
def test_an_applied_setting_that_no_jail_gets_stops_waiting(cli, profile):
    sh("git config core.pager mine", profile, check=True)
    assert cli("apply", "--yes", ".git/config").returncode == 0
    assert git("config", "core.pager") == "mine\n" and jail.stages() == []


def test_a_diff_that_breaks_off_has_shown_nothing(ws, monkeypatch):
    def changing(*_):
        raise jail.StageError("a command is changing it")

    on_host("mkdir .vscode")
    sh("echo new > .vscode/a", check=True)
    (held,) = jail.stages()
    with monkeypatch.context() as patch, pytest.raises(jail.StageError):
        patch.setattr(Held, "contents", changing)
        held.diff()
    assert held.apply([".vscode"]).applied == []
    assert "+new" in held.diff() and held.apply([".vscode"]).left == []


@pytest.mark.parametrize("growing", ["truncate -s 1M .idea/a", "head -c 65M /dev/zero > .idea/a"])
def test_a_file_that_the_copy_cannot_have_does_not_pass_for_deleted(ws, growing):
    on_host(f"mkdir .idea; echo small > .idea/b; {growing}")
    assert [sh("ls .idea").stdout for _ in range(2)] == ["b\n", "b\n"] and jail.stages() == []
    on_host("echo small > .idea/a")
    assert sh("cat .idea/a").stdout == "small\n"
    on_host(growing)
    assert sh("ls .idea").stdout == "b\n" and jail.stages() == []


def test_the_hint_for_a_missing_directory_works(ws, cli):
    refused = cli("run", "-p", "dev", "--write", ".zed", "touch", ".zed/a")
    assert refused.returncode == 125 and "end the path with /" in refused.stderr
    assert cli("run", "-p", "dev", "--write", ".zed/", "touch", ".zed/a").returncode == 0
    assert (ws / ".zed/a").exists()
