"""Hooks, ignore files and attributes files hold as they do outside, or git stops and says why."""

import os
import re
import shlex

import pytest
from staging import on_host
from support import git, newest_git, sh

import jail

COMMIT = "echo more >> README.md; git commit -qam next"

pytestmark = pytest.mark.usefixtures("repository")


def write_hook(directory, name="commit-msg", script='echo hooked > "$1"'):
    directory.mkdir(exist_ok=True, parents=True)
    (directory / name).write_text(f"#!/bin/sh\n{script}\n")
    (directory / name).chmod(0o755)
    return directory / name


def subjects(top="."):
    return git("log", "--format=%s", cwd=top).split()


def hinted(script, **options):
    """The paths that git asks for, where it refuses `script`."""
    refused = sh(script, **options)
    assert refused.exit_code != 0
    return [shlex.split(each)[0] for each in re.findall("; add --read (.*)", refused.stderr)]


def distrust(directory):
    sh("true", workspace=directory, check=True)


@pytest.mark.parametrize("scope", ["--global", "--local"])
@pytest.mark.parametrize("named", ["{home}/hooks", "~/hooks", "~/link", "~/links"])
def test_hooks_outside_the_workspace_run(home, scope, named):
    hook = write_hook(home / "hooks")
    (home / "link").symlink_to("hooks")
    (home / "links").mkdir()
    (home / "links/commit-msg").symlink_to(hook)
    git("config", scope, "core.hooksPath", named.format(home=home))
    assert sh(COMMIT).stderr == "" and subjects() == ["hooked", "first"]
    assert "commit-msg hook is not in the jail" in sh(COMMIT, hide=[home / "hooks"]).stderr


def test_a_stage_has_the_hooks_that_lie_beside_its_workspace(tmp_path):
    git("config", "--global", "core.hooksPath", write_hook(tmp_path / "hooks").parent)
    assert sh(f"{COMMIT}; git log -1 --format=%s", stage=True).stdout == "hooked\n"


@pytest.mark.parametrize(("name", "seen"), [("my-husky", ""), (".husky", "canary")])
def test_only_huskys_hooks_bring_the_directory_above_them(home, name, seen):
    git("config", "core.hooksPath", write_hook(home / name / "_").parent)
    (home / name / "notes").write_text("canary")
    assert sh(f"cat {home}/{name}/notes").stdout == seen


@pytest.mark.parametrize("source", ["repository", "earlier jail", "link"])
def test_a_hooks_path_earns_no_grant_of_another_directory(ws, home, source):
    (papers := home / "papers").mkdir()
    (papers / "tax").write_text("canary")
    if source == "repository":
        git("config", "core.hooksPath", papers)
    elif source == "link":
        write_hook(papers)
        (ws / "hooks").symlink_to(papers)
        git("config", "--global", "core.hooksPath", "hooks")
    else:
        write_hook(papers)
        (home / "dotfiles").mkdir()
        sh(f"git config -f more core.hooksPath {papers}", workspace=home / "dotfiles", check=True)
        git("config", "--global", "include.path", home / "dotfiles/more")
    assert sh(f"cat {papers}/tax").stdout == ""
    assert sh(f"cat {papers}/tax", read=[papers]).stdout == "canary"


@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_nor_does_an_ignore_files_setting_of_another_file(home, scope):
    (home / "tax").write_text("canary")
    (home / "dotfiles").mkdir()
    (home / "dotfiles/more").write_text("[core]\nexcludesFile = ~/tax\n")
    distrust(home / "dotfiles")
    git("config", scope, "include.path", home / "dotfiles/more")
    search = "grep -rsh canary ~/tax /etc/gitignore /run/jail-git"
    assert sh(search).stdout == "" and "canary" in sh(search, read=[home / "tax"]).stdout


@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize(
    "case",
    ["linked hook", "linked directory", "untrusted", "untrusted global", "nested", "worktree"],
)
def test_git_refuses_to_commit_without_a_hook_until_it_is_granted(ws, home, case, stage):
    hook, top = write_hook(home / "my hooks"), ws
    if case == "linked hook":
        (ws / ".git/hooks/commit-msg").symlink_to(hook)
    elif case == "linked directory":
        (ws / ".git/hooks").rename(home / "samples")
        (ws / ".git/hooks").symlink_to(hook.parent)
    elif case == "nested":
        git("clone", "-q", ".", top := ws / "inner")
        git("config", "core.hooksPath", "~/my hooks", cwd=top)
    elif case == "worktree":
        git("worktree", "add", "-q", top := ws / "inner")
        git("config", "extensions.worktreeConfig", "true")
        git("config", "--worktree", "core.hooksPath", hook.parent, cwd=top)
    else:
        distrust(hook.parent)
        git("config", "--global" if "global" in case else "--local", "core.hooksPath", hook.parent)
    git("config", "commit.gpgsign", "false")
    script = f"cd {top}; {COMMIT} && git log -1 --format=%s"
    assert sh(script, read=hinted(script, stage=stage), stage=stage).stdout == "hooked\n"
    assert subjects(top) == ["hooked", "first"][stage:]


@pytest.mark.parametrize("is_newest", [False, True])
@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("pre-commit", "commit --allow-empty -m next"),
        ("pre-merge-commit", "merge --no-ff -m next topic"),
        ("pre-rebase", "rebase topic"),
        ("post-checkout", "switch topic"),
        ("post-checkout", "worktree add /tmp/tree topic"),
        ("pre-push", "push . main:pushed"),
        ("prepare-commit-msg", "cherry-pick topic"),
        ("post-commit", "revert --no-edit HEAD"),
        ("post-rewrite", "commit --amend -m again"),
        ("applypatch-msg", "format-patch --stdout -1 topic | git am"),
    ],
)
def test_it_refuses_each_command_that_would_run_one(
    ws, home, monkeypatch, name, command, is_newest
):
    if is_newest:
        monkeypatch.setenv("PATH", f"{newest_git()}:{os.environ['PATH']}")
    on_host("git switch -qc topic; touch a; git add a; git commit -qm topic; git switch -q main")
    (ws / ".git/hooks" / name).symlink_to(write_hook(home / "hooks", name, "echo >&2 hooked"))
    assert sh("git status; git log; git diff; git add -A", check=True).stderr == ""
    assert "hooked" in sh(f"git {command}", read=hinted(f"git {command}"), check=True).stderr


@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_an_ignore_file_comes_in_though_the_setting_is_untrusted(ws, home, scope):
    (home / ".gitignore").write_text("*.mine\n")
    (home / "dotfiles").mkdir()
    (home / "dotfiles/more").write_text("[core]\nexcludesFile = ~/.gitignore\n")
    distrust(home / "dotfiles")
    git("config", scope, "include.path", home / "dotfiles/more")
    (ws / "a.mine").touch()
    assert sh("git add -A && git status --short", check=True).stdout == ""


@pytest.mark.parametrize("is_newest", [False, True])
@pytest.mark.parametrize("command", ["add -A", "clean -f", "stash -u", "status"])
@pytest.mark.parametrize("case", ["setting", "setting by a link", "untrusted global", "link"])
def test_git_adds_and_cleans_nothing_without_an_ignore_file(
    ws, home, monkeypatch, case, command, is_newest
):
    if is_newest:
        monkeypatch.setenv("PATH", f"{newest_git()}:{os.environ['PATH']}")
    (home / "dotfiles").mkdir()
    (file := home / "dotfiles/junk").write_text("*.mine\n")
    (home / "link").symlink_to(file)
    (ws / "a.mine").touch()
    if case == "link":
        (ws / ".git/info/exclude").unlink()
        (ws / ".git/info/exclude").symlink_to(file)
    elif case == "untrusted global":
        distrust(file.parent)
        git("config", "--global", "core.excludesFile", "~/link")
    else:
        git("config", "core.excludesFile", file if case == "setting" else "~/link")
    sh(f"git {command}", read=hinted(f"git {command}"), check=True)
    assert git("status", "--short", "--ignored") == "!! a.mine\n" and git("stash", "list") == ""


def test_one_refusal_names_all_that_is_missing(ws, home):
    (home / "kinds").write_text("*.txt text\n")
    git("config", "core.attributesFile", home / "kinds")
    (ws / ".git/hooks/commit-msg").symlink_to(write_hook(home / "hooks"))
    script = "printf 'a\\r\\n' > a.txt; git add a.txt && git commit -qm a"
    assert hinted(script) == [f"{home}/kinds"]
    sh(script, read=hinted(COMMIT), check=True)
    assert "i/lf" in git("ls-files", "--eol", "a.txt") and subjects() == ["hooked", "first"]


@pytest.mark.parametrize("named", ["{ws}/hooks", ".git/mine"])
def test_a_path_that_no_grant_can_mend_wants_a_relative_one(ws, tmp_path, named):
    (profile := tmp_path / "p.toml").write_text('extends = "dev"\n[workspace]\nmount_at = "/src"')
    for directory in ("hooks", ".git/mine"):
        write_hook(ws / directory)
    git("config", "core.hooksPath", named.format(ws=ws))
    assert "name it by a relative path" in sh(COMMIT, profile).stderr
    git("config", "core.hooksPath", "hooks")
    sh(COMMIT, profile, check=True)
    assert subjects() == ["hooked", "first"]


def test_a_way_through_an_untrusted_link_wants_that_trusted_again(cli, ws, home):
    (home / "dotfiles").mkdir()
    (home / "dotfiles/hook").symlink_to(write_hook(home / "hooks"))
    (ws / ".git/hooks/commit-msg").symlink_to(home / "dotfiles/hook")
    distrust(home / "dotfiles")
    assert cli(*shlex.split(re.search("`jail (.*)`", sh(COMMIT).stderr)[1])).returncode == 0
    sh(COMMIT, read=hinted(COMMIT), check=True)
    assert subjects() == ["hooked", "first"]


def test_a_repositorys_settings_and_refusals_hold_in_no_other(ws, home):
    write_hook(ws / "hooks")
    (home / "junk").write_text("*.mine\n")
    git("config", "core.hooksPath", ws / "hooks")
    git("config", "core.excludesFile", home / "junk")
    script = (
        "touch a.mine; git add -A; git commit -qm plain; git log -1 --format=%s; git ls-files a.*"
    )
    for read in ([], [home / "junk"]):
        assert sh(f"git init -q /tmp/a; cd /tmp/a; {script}", read=read).stdout == "plain\na.mine\n"
    assert sh(script, read=[home / "junk"]).stdout == "hooked\n"


def test_an_open_jail_follows_the_users_changes(ws, home):
    link = ws / ".git/hooks/commit-msg"
    with jail.Jail("dev") as j:
        link.symlink_to(write_hook(home / "hooks"))
        assert b"add --read" in j.run(["sh", "-c", COMMIT]).stderr
        link.unlink()
        j.run(["sh", "-c", COMMIT], check=True)
    assert subjects() == ["next", "first"]


def test_a_planted_link_tells_nothing_of_the_hosts_files(home):
    git("config", "core.excludesFile", "junk")
    (home / "there").touch()
    for name in ("there", "absent"):
        sh(f"ln -sf {home}/{name} junk", check=True)
        assert hinted("git add -A") == [f"{home}/{name}"]


def test_nor_does_one_in_a_bare_repository(tmp_path, home):
    git("clone", "-q", "--bare", ".", bare := tmp_path / "bare.git")
    git("worktree", "add", "-q", tree := tmp_path / "tree", cwd=bare)
    (home / "there").touch()
    for name in ("there", "absent"):
        sh(f"ln -sf {home}/{name} {bare}/info/attributes", write=[bare], check=True)
        assert hinted("git add -A", workspace=tree) == [f"{home}/{name}"]


def test_a_link_that_dangles_in_the_work_tree_stops_nothing(ws):
    git("config", "core.excludesFile", "junk")
    (ws / "junk").symlink_to("nothing")
    assert sh("git add -A; git ls-files", check=True).stdout == "README.md\njunk\n"


@pytest.mark.parametrize("is_newest", [False, True])
@pytest.mark.parametrize("command", ["branch b", "reset --hard", "status"])
@pytest.mark.parametrize("name", ["hooks/reference-transaction", "info/attributes"])
def test_every_command_needs_these(ws, home, monkeypatch, name, command, is_newest):
    if is_newest:
        monkeypatch.setenv("PATH", f"{newest_git()}:{os.environ['PATH']}")
    (ws / ".git" / name).symlink_to(write_hook(home / "mine", "file", ""))
    sh(f"git {command}", read=hinted(f"git {command}"), check=True)


@pytest.mark.parametrize("is_untrusted", [False, True])
def test_huskys_hooks_in_another_worktree_bring_their_scripts(ws, tmp_path, is_untrusted):
    shim = 's=$(dirname "$0")/../commit-msg; [ -f "$s" ] || exit 0; sh "$s" "$@"'
    write_hook(ws / ".husky/_", script=shim)
    write_hook(ws / ".husky")
    git("worktree", "add", "-q", tree := tmp_path / "tree")
    git("config", "core.hooksPath", ws / ".husky/_")
    if is_untrusted:
        distrust(ws)
    sh(COMMIT, workspace=tree, read=hinted(COMMIT, workspace=tree) if is_untrusted else [])
    assert subjects(tree) == ["hooked", "first"]


def test_a_hooks_path_below_a_missing_directory_is_held_once_it_is_made(ws):
    git("config", "core.hooksPath", "tools/hooks")
    assert sh("true").warnings == []
    assert "held for review" in sh("mkdir -p tools/hooks; touch tools/hooks/a").warnings[-1]
    assert not (ws / "tools/hooks/a").exists()
