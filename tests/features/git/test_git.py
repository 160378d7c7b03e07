import os
import signal
import subprocess
import threading

import pytest
from support import JAIL, git, make_repository, reaching_the_host, sh, tree

import jail


@pytest.fixture(autouse=True)
def repository(ws, home):
    (home / ".gitconfig").write_text(
        '[user]\nname = "Ada \\"L\\" B"\n[include]\npath = more\n[credential]\nhelper = store\n'
    )
    (home / "more").write_text("[user]\nemail = ada@example.com\n")
    make_repository(ws)


def test_status_is_clean_inside_outside_and_after_a_kill(ws, home):
    (home / ".config/git").mkdir(parents=True)
    (home / ".config/git/ignore").write_text("*.swp\n")
    (ws / "ignored.swp").touch()
    before = set(tree(ws))
    script = "git add -A; git status --porcelain; echo ready; sleep 60"
    with subprocess.Popen(
        [*JAIL, "run", "-p", "dev", "sh", "-c", script], stdout=subprocess.PIPE
    ) as p:
        assert p.stdout.readline() == b"ready\n"
        assert git("status", "--porcelain") == ""
        p.send_signal(signal.SIGKILL)
    assert git("status", "--porcelain") == "" and set(tree(ws)) == before


WORK = """set -e; base=$(git branch --show-current)
git checkout -qb topic; echo a > a; git add a; git commit -qm a
echo b >> a; git stash -q; git stash pop -q; git commit -qam b
git checkout -q -; echo c > c; git add c; git commit -qm c
git rebase -q "$base" topic; git gc -q
"""


def test_commit_branch_stash_and_rebase_under_the_users_name():
    result = sh(WORK)
    assert (result.exit_code, result.stderr, result.warnings) == (0, "", [])
    assert git("log", "-3", "--format=%s %an %ae").splitlines() == [
        f'{subject} Ada "L" B ada@example.com' for subject in "bac"
    ]
    assert "credential" not in sh("git config --list").stdout


@pytest.mark.parametrize(
    "attempt",
    [
        "echo x > .git/hooks/pre-commit",
        "git config core.pager x",
        "mv .git g",
        "mv .git/hooks .git/h",
    ],
)
def test_the_hosts_hooks_and_config_stay_as_they_are(ws, attempt):
    before = tree(ws)
    sh(attempt)
    assert tree(ws) == before


@pytest.mark.parametrize("granted", [".git/hooks", ".git/config"])
def test_an_exact_grant_lets_that_alone_through(ws, granted):
    sh("echo x > .git/hooks/pre-commit; git config core.pager x", write=[granted], check=True)
    assert (ws / ".git/hooks/pre-commit").exists() == (granted == ".git/hooks")
    assert ("core.pager" in git("config", "--list")) == (granted == ".git/config")


def test_what_hooks_and_config_lead_to_is_protected_too(ws):
    for name in ("scripts/check", "husky/pre-commit", "shared.cfg", "other"):
        (ws / name).parent.mkdir(exist_ok=True)
        (ws / name).touch()
    (ws / ".git/hooks/pre-push").symlink_to("../../scripts/check")
    git("config", "core.hooksPath", "husky")
    git("config", "include.path", "../shared.cfg")
    assert reaching_the_host("scripts/check", "husky/pre-commit", "shared.cfg", "other") == [
        "other"
    ]


def test_a_linked_worktree_can_commit(ws, tmp_path):
    git("worktree", "add", "-q", linked := tmp_path / "linked")
    result = sh(WORK, workspace=linked)
    assert (result.exit_code, result.stderr) == (0, "")
    assert git("log", "-1", "--format=%s", "topic") == "b\n"
    paths = (linked / ".git", ws / ".git/config", ws / ".git/worktrees/linked/gitdir")
    assert reaching_the_host(*paths, workspace=linked) == []
    assert sh(f"cat {ws}/README.md", workspace=linked).stdout == ""
    assert jail.run(["git", "log"], "review", linked).exit_code == 0


def test_a_submodule_is_protected_and_works_as_a_workspace(ws, tmp_path):
    (library := tmp_path / "library").mkdir()
    make_repository(library)
    git("-c", "protocol.file.allow=always", "submodule", "add", "-q", library, "libs/one")
    assert reaching_the_host(".git/modules/libs/one/config", "libs/one/.git") == []
    assert sh("git commit -q --allow-empty -m x", workspace="libs/one").exit_code == 0


@pytest.mark.parametrize("named", [".git", ".git/worktrees/linked", "."])
def test_a_git_file_that_is_not_pointed_back_at_grants_nothing(ws, tmp_path, named):
    git("worktree", "add", "-q", tmp_path / "linked")
    (forged := tmp_path / "forged").mkdir()
    (forged / ".git").write_text(f"gitdir: {ws / named}\n")
    result = sh(f"ls {ws}/.git", workspace=forged)
    assert result.stdout == "" and "does not point back" in result.warnings[0]


def test_a_subdirectory_explains_what_to_grant(cli, ws):
    (ws / "sub").mkdir()
    assert f"--workspace {ws}" in cli("run", "-p", "dev", "-w", "sub", "git", "status").stderr


def test_hooks_behind_a_link_or_a_dangling_one(ws):
    (ws / ".git/hooks").rename(ws / "hooks")
    (ws / ".git/hooks").symlink_to("../hooks")
    assert sh("touch hooks/a || touch .git/hooks/a || echo held; rm .git/hooks").stdout == "held\n"
    assert os.readlink(ws / ".git/hooks") == "../hooks" and not (ws / "hooks/a").exists()
    (ws / "hooks").rename(ws / "elsewhere")
    result = sh("mkdir hooks && touch hooks/pre-commit")
    assert result.exit_code == 0 and "hooks" in result.warnings[0]


def test_review_runs_git_with_its_helpers_and_nothing_else():
    assert b"first" in jail.run(["git", "log"], "review").stdout
    assert (
        jail.run(
            ["git", "clone", "-q", "--bare", ".", "/tmp/copy"], "review", allow_exec=["sh"]
        ).exit_code
        == 0
    )
    aliased = ["git", "-c", "alias.x=!id", "x"]
    assert b"uid=" not in jail.run(aliased, "review").stdout
    assert b"uid=" in jail.run(aliased, "review", allow_exec=["id"]).stdout


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("mkdir .vscode; echo {} > .vscode/tasks.json", ".vscode/tasks.json"),
        ("touch .envrc", ".envrc"),
        ("git init -q --bare bare; git -C bare config core.pager x", "bare/config"),
    ],
)
def test_a_warning_follows_what_the_host_would_execute(cli, script, named):
    assert named in cli("run", "-p", "dev", "sh", "-c", script).stderr
    assert sh("touch ordinary; mkdir -p .idea").warnings == []


def test_an_open_jail_warns_once():
    with jail.Jail("dev") as j:
        assert ".envrc" in j.run(["touch", ".envrc"]).warnings[0]
        assert j.run(["true"]).warnings == []


def test_launching_while_the_workspace_changes(ws):
    stop = threading.Event()

    def churn():
        while not stop.wait(0.03):
            for name in (".env", ".git/config"):
                (ws / "next").write_text("# canary\n")
                (ws / "next").rename(ws / name)
            (ws / ".git/hooks/post-merge").touch()
            os.unlink(ws / ".git/hooks/post-merge")

    (thread := threading.Thread(target=churn)).start()
    try:
        assert {jail.run(["true"], "dev").exit_code for _ in range(40)} == {0}
    finally:
        stop.set()
        thread.join()


def test_nested_includes_are_protected(ws):
    git("config", "include.path", "../one.cfg")
    (ws / "one.cfg").write_text("[include]\npath = two.cfg\n[core]\nhooksPath = hk\n")
    (ws / "two.cfg").touch()
    (ws / "hk").mkdir()
    assert reaching_the_host("two.cfg", "hk/pre-commit") == []


def test_decoys_cannot_crowd_a_submodule_out_of_protection(ws):
    for name in (*(f"worktrees/{n}/HEAD" for n in range(70)), "modules/m/config"):
        (ws / ".git" / name).parent.mkdir(parents=True)
        (ws / ".git" / name).touch()
    assert reaching_the_host(".git/modules/m/config") == []
