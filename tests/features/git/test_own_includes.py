"""What a repository's own config includes holds in a jail as it does outside."""

import subprocess
import time

import pytest
from staging import on_host
from support import git, sh

import jail

pytestmark = pytest.mark.usefixtures("repository")
EMAIL = "git config user.email"


@pytest.fixture(autouse=True)
def identity(home):
    git("config", "--global", "user.email", "ada@example.com")
    git("config", "--global", "user.name", "Ada")
    set_email(home / "work.inc", "work")


def set_email(file, name):
    git("config", "--file", file, "user.email", f"{name}@example.com")


@pytest.mark.parametrize("written", ["~/own.inc", "own.inc", "~/link"])
@pytest.mark.parametrize("key", ["include.path", "includeIf.onbranch:main.path"])
def test_an_edit_reaches_an_open_jail_and_the_next(ws, home, key, written):
    file = ws / ".git/own.inc" if written == "own.inc" else home / "own.inc"
    (home / "link").symlink_to(file)
    git("config", key, written)
    with jail.Jail("dev") as box:
        for name in ("created", "edited"):
            time.sleep(0.1)  # Until then, jail distrusts the times of the files and reads them all.
            box.run(["true"])
            set_email(file, name)
            assert box.run(EMAIL.split(), text=True).stdout == f"{name}@example.com\n"
    time.sleep(0.1)
    sh("true")
    set_email(file, "later")
    assert sh(EMAIL).stdout == "later@example.com\n"
    file.unlink()
    assert sh(EMAIL).stdout == "ada@example.com\n"


@pytest.mark.parametrize("options", [{}, {"stage": True}])
@pytest.mark.parametrize(
    "config",
    [
        '[includeIf "onbranch:work"]\npath = ~/work.inc',
        '[includeIf "onbranch:main"]\npath = ~/work.inc',
        '[user]\nemail = own@example.com\n[includeIf "onbranch:work"]\npath = ~/work.inc',
        '[includeIf "onbranch:work"]\npath = ~/work.inc\n[user]\nemail = own@example.com',
        '[includeIf "gitdir:./worktrees/tree"]\npath = ~/work.inc',
        '[includeIf "gitdir/i:**/.GIT"]\npath = ~/work.inc',
        '[includeIf "gitdir:worktrees/"]\npath = ~/nested.inc',
        "[include]\npath = ~/nested.inc",
    ],
)
def test_a_condition_holds_from_a_commands_first_moment(ws, home, config, options):
    (home / "nested.inc").write_text('[includeIf "onbranch:work"]\npath = work.inc\n')
    with (ws / ".git/config").open("a") as file:
        file.write(f"{config}\n")
    story = (
        f"{EMAIL}; git switch -qc work; {EMAIL}; git switch -q main; "
        f"git worktree add -q tree work; cd tree; {EMAIL}; git switch -qc other; {EMAIL}; "
        "cd ..; git worktree remove tree; git branch -qD work other"
    )
    outside = subprocess.check_output(["sh", "-ec", story], text=True)
    for _ in range(2):
        assert sh(story, check=True, **options).stdout == outside
    assert "/run/" not in (ws / ".git/config").read_text()


@pytest.mark.parametrize("top", [".", "tree"])
def test_so_it_is_for_a_worktrees_own_settings(home, top):
    git("config", "extensions.worktreeConfig", "true")
    git("worktree", "add", "-q", "tree")
    git("config", "--worktree", "includeIf.onbranch:work.path", "~/work.inc", cwd=top)
    story = f"cd {top}; git switch -qC own; {EMAIL}; git switch -qC work; {EMAIL}"
    with jail.Jail("dev") as box:
        for name in ("work", "edited"):
            time.sleep(0.1)
            box.run(["true"])
            set_email(home / "work.inc", name)
            shown = box.run(["sh", "-c", story], text=True).stdout
            assert shown == f"ada@example.com\n{name}@example.com\n"
    assert sh(story).stdout == shown and jail.stages() == []


def test_no_command_changes_it_for_the_next_jail():
    git("config", "includeIf.onbranch:main.path", "~/work.inc")
    sh("echo > $(git config --local include.path); git config --unset include.path")
    assert sh(EMAIL).stdout == "work@example.com\n" and jail.stages() == []


def test_it_brings_no_login_and_nothing_hidden(home):
    git("config", "includeIf.onbranch:main.path", "~/work.inc")
    git("config", "--file", home / "work.inc", "http.extraHeader", "canary")
    shown = sh("git config -l").stdout
    assert "work@" in shown and "canary" not in shown
    for hidden in (home / "work.inc", ".git/config"):
        assert "work@" not in sh("grep -r @ /run/jail-git; git config -l", hide=[hidden]).stdout


def test_git_stops_if_the_jail_lacks_a_hook_that_it_names(home):
    (hooks := home / "hooks").mkdir()
    (hooks / "pre-commit").write_text("#!/bin/sh\necho hooked\n")
    (hooks / "pre-commit").chmod(0o755)
    git("config", "--file", home / "work.inc", "core.hooksPath", hooks)
    git("init", "-q", "nested")
    git("config", "includeIf.onbranch:work.path", "~/work.inc", cwd="nested")
    committing = "cd nested; git switch -qC work; git commit -qm a --allow-empty"
    assert f"--read {hooks}" in sh(committing).stderr
    assert "hooked" in sh(committing, read=[hooks], check=True).stderr


@pytest.mark.parametrize("first", ["", "[user]\nname = Own", "[user]\nemail = own@example.com"])
def test_what_a_command_sets_wins_or_loses_as_it_does_outside(ws, first):
    with (config := ws / ".git/config").open("a") as file:
        file.write(f'{first}\n[includeIf "onbranch:main"]\npath = ~/work.inc\n')
    before, story = config.read_text(), f"{EMAIL} new@example.com; {EMAIL}"
    outside = subprocess.check_output(["sh", "-ec", story], text=True)
    config.write_text(before)
    assert sh(story).stdout == sh(EMAIL).stdout == outside
    assert subprocess.check_output(EMAIL.split(), text=True) == outside


def test_a_key_keeps_all_its_values_in_their_order(home):
    git("config", "--file", home / "work.inc", "my.list", "first")
    git("config", "includeIf.onbranch:main.path", "~/work.inc")
    git("config", "my.list", "second")
    assert sh("git config --get-all my.list").stdout == "first\nsecond\n"


@pytest.mark.parametrize("key", ["includeIf.onbranch:main.path", "include.path"])
def test_no_command_redirects_a_remote_that_it_has(ws, home, key):
    git("config", "--file", home / "work.inc", "remote.up.url", "https://example.com/own")
    git("config", key, "~/work.inc")
    adding = (
        "git config remote.up.url https://example.com/a; git remote add b https://example.com/b"
    )
    sh(adding, hide=[home / "work.inc"] * (key == "include.path"), check=True)
    assert git("config", "--get-all", "remote.up.url") == "https://example.com/own\n"
    assert git("config", "remote.b.url") == "https://example.com/b\n"


def test_only_conditions_count_towards_the_limit(ws, home):
    with (ws / ".git/config").open("a") as file:
        file.write("[include]\n" + "path = ~/none\n" * 300)
    git("config", "includeIf.onbranch:main.path", "~/work.inc")
    sh("git commit -qm a --allow-empty", check=True)
    assert git("log", "-1", "--format=%ae") == "work@example.com\n"


@pytest.mark.parametrize("key", ["include.path", "includeIf.onbranch:main.path"])
@pytest.mark.parametrize(
    "planting",
    [
        "git config -f conf/own include.path {secret}",
        "git config -f conf/own includeIf.onbranch:main.path {secret}",
        "git config -f conf/own include.path ../.pypirc",
        "ln -s {secret} conf/own",
        "rmdir conf; ln -s {secret.parent} conf",
    ],
)
def test_a_planted_one_brings_no_other_file_in(ws, home, key, planting):
    for secret in (ws / ".pypirc", home / "own"):
        secret.write_text("[client]\nuser = canary\n[alias]\na = canary\n")
    (ws / "conf").mkdir()
    git("config", key, "../conf/own")
    sh(planting.format(secret=secret), check=True)
    assert "canary" in git("config", "-l") and "canary" not in sh("git config -l").stdout


@pytest.mark.parametrize("top", [".", "../tree"])
@pytest.mark.parametrize("scope", ["--local", "--worktree"])
def test_git_stops_until_what_one_in_the_work_tree_leads_to_is_granted(ws, home, scope, top):
    team = "[my]\nfirst = a\n[include]\npath = more.cfg\npath = ~/work.inc\n"
    (ws / "team.cfg").write_text(team, encoding="utf-8-sig")
    (ws / "more.cfg").write_text("[my]\nsecond = b\n")
    sh("true")
    git("worktree", "add", "-q", "../tree")
    git("config", "extensions.worktreeConfig", "true")
    git("config", scope, "include.path", ws / "team.cfg", cwd=top)
    story = "git config my.first; git config my.second; git commit -qm a --allow-empty"
    for _ in range(2):
        time.sleep(0.1)
        refused = sh(story, workspace=top)
        assert refused.exit_code and f"add --read {home}/work.inc" in refused.stderr
        assert sh(story, workspace=top, read=[home / "work.inc"], check=True).stdout == "a\nb\n"
    assert git("log", "--format=%ae", cwd=top).split()[:-1] == ["work@example.com"] * 2


def test_a_global_remote_keeps_its_url_and_bars_no_other(ws):
    git("config", "--global", "remote.backup.url", "https://example.com/own")
    sh("for name in backup origin; do git config remote.$name.url https://example.com/a; done")
    assert git("config", "--local", "--get-regexp", "remote.*url").split()[::2] == [
        "remote.origin.url"
    ]


@pytest.mark.parametrize("options", [{}, {"stage": True}, {"mount_at": "/project"}])
@pytest.mark.parametrize("key", ["include.path", "includeIf.onbranch:team.path"])
def test_one_that_a_switch_brings_holds_at_once(ws, profile, key, options):
    git("switch", "-qc", "team")
    set_email(ws / "team.cfg", "team")
    git("config", "--file", "team.cfg", "filter.up.clean", "tr a-z A-Z")
    on_host("echo 'a filter=up' > .gitattributes; git add -A")
    git("commit", "-qm", "team")
    git("switch", "-q", "main")
    git("config", key, "../team.cfg")
    if "mount_at" in options:
        options = {"profile": profile('[workspace]\nmount_at = "/project"')}
    story = "git switch -q team; echo abc > a; git add a; git commit -qm a; git log -1 --format=%ae"
    assert sh(f"{story}; git show :a", **options).stdout == "team@example.com\nABC\n"


@pytest.mark.parametrize("file", ["team.cfg", "../home/own.inc", ".git/own.inc"])
def test_its_keys_are_not_the_configs_own(ws, file):
    set_email(ws / file, "included")
    git("config", "--file", file, "remote.up.url", "https://example.com/a")
    git("config", "user.email", "own@example.com")
    git("config", "include.path", ws / file)
    story = f"{EMAIL} new@example.com && {EMAIL}; git remote rename up b || git remote"
    assert sh(story).stdout == "included@example.com\nup\n" and jail.stages() == []
    assert git("config", "--local", "user.email") == "new@example.com\n"


def test_a_hidden_one_in_the_work_tree_is_as_if_it_was_missing(ws):
    set_email(ws / "team.cfg", "team")
    git("config", "include.path", "../team.cfg")
    for hidden in ("team.cfg", "*.cfg"):
        assert sh(EMAIL, hide=[hidden]).stdout == "ada@example.com\n"


def test_git_stops_for_as_long_as_a_jail_could_have_written_one(home, cli):
    (dotfiles := home / "dotfiles").mkdir()
    git("config", "--file", dotfiles / "own", "include.path", "~/work.inc")
    git("config", "include.path", dotfiles / "own")
    time.sleep(0.1)
    sh(noting := "git notes add -fm a", check=True)
    sh("true", workspace=dotfiles)
    assert "add --read" in sh(noting).stderr
    cli("untrusted", "clear", dotfiles)
    sh(noting, check=True)


@pytest.mark.parametrize("key", ["submodule.s.url", "branch.main.remote"])
def test_no_command_overrides_where_it_sends_a_push_or_a_submodule(home, key):
    git("config", "--file", home / "work.inc", key, own := "https://example.com/own")
    git("config", "include.path", "~/work.inc")
    value = "x" if key.startswith("branch") else "https://example.com/other"
    sh(f"git remote add x https://example.com/x; git config {key} {value}", check=True)
    assert git("config", "--get-all", key) == f"{own}\n" and git("remote") == "x\n"


@pytest.mark.parametrize(
    ("key", "nested", "options", "name"),
    [
        ("includeIf.gitdir:{ws}/.path", "own", {"mount_at": "/project"}, "own"),
        ("include.path", ".git/own", {"read": [".git/own"]}, "own"),
        ("include.path", "own", {"hide": ["own"]}, "ada"),
    ],
)
def test_one_in_the_work_tree_that_leads_on_is_followed(ws, profile, key, nested, options, name):
    set_email(ws / nested, "own")
    git("config", "--file", "team.cfg", key.format(ws=ws), nested)
    git("config", "include.path", "../team.cfg")
    if "mount_at" in options:
        options = {"profile": profile('[workspace]\nmount_at = "/project"')}
    assert sh(EMAIL, **options).stdout == f"{name}@example.com\n"


@pytest.mark.parametrize("is_overridden", [False, True])
def test_a_jail_needs_only_the_ignore_file_that_wins(ws, home, is_overridden):
    (home / "list").touch()
    git("config", "--file", home / "work.inc", "core.excludesFile", home / "list")
    own, include = "[core]\nexcludesFile = .gitignore\n", "[include]\npath = ~/work.inc\n"
    with (ws / ".git/config").open("a") as config:
        config.write(include + own if is_overridden else own + include)
    assert ("add --read" in sh("git status").stderr) != is_overridden


@pytest.mark.parametrize("file", ["team.cfg", "../home/own.inc"])
def test_a_setting_that_the_user_moves_below_one_wins(ws, file):
    set_email(ws / file, "included")
    git("config", "user.email", "own@example.com")
    git("config", "include.path", ws / file)
    assert sh(EMAIL).stdout == "included@example.com\n"
    on_host("git config --remove-section user; git config user.email own@example.com")
    assert sh(EMAIL).stdout == "own@example.com\n"
