"""A command's sparse checkout and other settings for one worktree reach the host by review."""

import re

import pytest
from staging import on_host
from support import git, sh

import jail

PATTERNS = ".git/info/sparse-checkout"
LIST = "git sparse-checkout list 2>/dev/null"


@pytest.fixture(autouse=True)
def directories(repository):
    on_host("mkdir a b; touch a/f b/f; git add .; git commit -qm more")


@pytest.fixture(params=["main", "linked", "of a bare repository", "submodule"])
def top(request, ws, tmp_path):
    if request.param == "linked":
        git("worktree", "add", "-q", tmp_path / "tree")
    elif request.param == "of a bare repository":
        git("clone", "-q", "--bare", ws, tmp_path / "bare.git")
        git("worktree", "add", "-q", tmp_path / "tree", cwd=tmp_path / "bare.git")
    elif request.param == "submodule":
        git("init", "-q", tmp_path / "outer")
        add = ["-c", "protocol.file.allow=always", "submodule", "add", "-q", ws, "lib"]
        git(*add, cwd=tmp_path / "outer")
    tops = {"main": ws, "submodule": tmp_path / "outer/lib"}
    return tops.get(request.param, tmp_path / "tree")


def on_hosts_list(top="."):
    return git("sparse-checkout", "list", cwd=top).split()


def test_it_lasts_in_later_jails_and_waits_for_review(cli, top):
    done = sh("git sparse-checkout set a", workspace=top, check=True)
    assert len(done.warnings) == 1 and "held for review" in done.warnings[0]
    assert "sparse" not in git("config", "--list", cwd=top)
    sh("git sparse-checkout add b", workspace=top, check=True)
    script = "echo 2 | tee a/f b/f >/dev/null; git commit -qam both; git show --format= --name-only"
    assert sh(script, workspace=top).stdout.split() == ["a/f", "b/f"]
    assert "+/b/" in cli("diff", cwd=top).stdout
    assert cli("apply", "--yes", PATTERNS, cwd=top).returncode == 0
    assert on_hosts_list(top) == ["a", "b"] and git("status", "--short", cwd=top) == ""
    after = sh(f"{LIST}; git status --short", workspace=top)
    assert (after.stdout, after.warnings, jail.stages(top)) == ("a\nb\n", [], [])


def test_the_host_has_a_full_checkout_again_after_a_review(cli):
    git("sparse-checkout", "set", "a")
    assert sh("git sparse-checkout disable", check=True).warnings and on_hosts_list() == ["a"]
    assert sh(LIST).stdout == ""
    cli("apply", "--yes", PATTERNS)
    assert git("config", "core.sparseCheckout") == "false\n"


def test_a_discard_or_the_users_own_choice_replaces_it(cli):
    git("sparse-checkout", "set", "a")
    sh("git sparse-checkout add b", check=True)
    cli("discard", "--yes")
    assert sh(LIST).stdout == "a\n"
    sh("git sparse-checkout add b", check=True)
    git("sparse-checkout", "set", "b")
    assert sh(LIST).stdout == "b\n" and jail.stages() == []


def test_a_grant_of_the_settings_skips_the_review():
    assert sh("git sparse-checkout set a", write=[".git/config"]).warnings == []
    assert on_hosts_list() == ["a"]


def test_that_grant_also_turns_settings_for_each_worktree_on(top):
    config = git("rev-parse", "--path-format=absolute", "--git-common-dir", cwd=top).strip()
    sh("git config extensions.worktreeConfig true", workspace=top, write=[f"{config}/config"])
    assert git("config", "extensions.worktreeConfig", cwd=top) == "true\n"
    assert git("status", "--short", cwd=top) == ""


def test_it_waits_in_a_stage_too(cli):
    git("sparse-checkout", "set", "a")
    stage = sh("git sparse-checkout add b", stage=True, check=True).stage
    assert sh(LIST, resume=stage).stdout == "a\nb\n" and on_hosts_list() == ["a"]
    assert cli("apply", "--yes", stage, ".", PATTERNS).returncode == 0
    assert on_hosts_list() == ["a", "b"] and git("status", "--short") == ""


@pytest.mark.parametrize(
    "making", ["worktree add -q new", "clone -q . new; git -C new sparse-checkout set a"]
)
def test_a_commands_own_checkout_needs_no_review(making):
    git("sparse-checkout", "set", "a")
    assert sh(f"git {making}", check=True).warnings == []
    assert on_hosts_list("new") == ["a"] and sh(f"cd new; {LIST}").stdout == "a\n"


@pytest.mark.parametrize(("mine", "again"), [("", "disable"), ("a\n", "set a")])
def test_the_user_takes_it_back_by_choosing_as_before(mine, again):
    on_host(f"git sparse-checkout {again}")
    sh("git sparse-checkout set b", check=True)
    on_host(f"git sparse-checkout {again}")
    assert sh(LIST).stdout == mine and jail.stages() == []


@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize(("is_sparse", "verb"), [(False, "set"), (True, "set"), (True, "add")])
def test_discard_tells_how_to_get_the_files_back(cli, ws, is_sparse, verb, stage):
    # Root's files have another owner in a jail, so git must look at them before it removes one.
    script = f"git status -s; git sparse-checkout {verb} b"
    if is_sparse:
        git("sparse-checkout", "set", "a")
    if stage:  # With nothing applied, no file is gone.
        sh(script, stage=True, check=True)
        assert cli("discard", "--yes").stderr == ""
    sh(script, stage=stage, check=True)
    cli("apply", "--yes")
    on_host(cli("discard", "--yes").stderr.split("`")[1])
    assert (ws / "a/f").exists() and (ws / "b/f").exists() != is_sparse


@pytest.mark.parametrize("stage", [False, True])
def test_undo_brings_the_users_patterns_back(cli, stage):
    git("sparse-checkout", "set", "a")
    sh("git sparse-checkout set b", stage=stage, check=True)
    cli("apply", "--yes", ".", PATTERNS)
    assert on_hosts_list() == ["b"]
    assert cli("undo", "--yes").returncode == 0 and on_hosts_list() == ["a"]


def test_patterns_under_a_global_switch_flow_in(ws):
    git("config", "--global", "core.sparseCheckout", "true")
    for patterns in ("/a/\n", "/a/\n/b/\n"):
        (ws / PATTERNS).write_text(patterns)
        assert sh(f"cat {PATTERNS}").stdout == patterns


def test_patterns_that_a_command_writes_by_hand_wait_too(cli):
    sh(f"git config core.sparseCheckout true; echo /a/ > {PATTERNS}; git read-tree -mu HEAD")
    assert cli("apply", "--yes", ".git/config", PATTERNS).returncode == 0
    assert on_hosts_list() == ["/a/"]


def test_a_setting_that_would_break_the_worktree_does_not_last():
    sh("git sparse-checkout set a; git config --worktree core.bare true", check=True)
    assert sh(f"git status --short; {LIST}", check=True).stdout == "a\n"


@pytest.mark.parametrize("stage", [False, True])
def test_a_worktrees_other_settings_wait_too(cli, top, stage):
    git("sparse-checkout", "set", "a", cwd=top)
    git("config", "--worktree", "alias.old", "status", cwd=top)
    script = "git config --worktree alias.new '!true'; git config --worktree --unset alias.old"
    done = sh(script, workspace=top, stage=stage, check=True)
    assert stage or "held for review" in done.warnings[0]
    git("config", "--worktree", "alias.mine", "log", cwd=top)
    assert aliases(top) == ["old", "mine"]
    assert sh("git config alias.new", workspace=top).stdout == ""
    shown = cli("diff", cwd=top).stdout
    assert "+alias.new = !true" in shown and "-alias.old" in shown and "mine" not in shown
    assert cli("apply", "--yes", ".git/config.worktree", cwd=top).returncode == 0
    assert aliases(top) == ["mine", "new"] and on_hosts_list(top) == ["a"]
    after = sh("git config alias.new", workspace=top, check=True)
    assert (after.warnings, jail.stages(top)) == ([], [])


def aliases(top="."):
    return re.findall(r"alias\.(\w+)", git("config", "--worktree", "--list", cwd=top))


def test_they_outlast_the_users_edit_in_an_open_jail_and_go_with_a_discard(cli):
    git("sparse-checkout", "set", "a")
    with jail.Jail("dev") as box:
        box.run(["git", "config", "--worktree", "alias.new", "status"], check=True)
        git("config", "--worktree", "alias.mine", "log")
        box.run(["sh", "-c", "git config alias.new && git config alias.mine"], check=True)
    cli("discard", "--yes")
    assert (aliases(), jail.stages(), sh("git config alias.new").stdout) == (["mine"], [], "")


def test_a_grant_of_the_settings_covers_them():
    git("sparse-checkout", "set", "a")
    done = sh("git config --worktree alias.new status", write=[".git/config"], check=True)
    assert (done.warnings, aliases()) == ([], ["new"])


def test_without_a_terminal_apply_says_that_it_needs_the_paths_too(cli):
    sh("git sparse-checkout set a", check=True)
    asked = cli("apply", input="")
    assert "pass --yes and those paths" in asked.stderr
    paths = re.findall(r"(?m)^changed +(\S+)", asked.stdout)
    assert cli("apply", "--yes", *paths).returncode == 0 and jail.stages() == []


def test_a_new_worktree_gets_the_users_own_identity_without_review():
    git("config", "extensions.worktreeConfig", "true")
    git("config", "--worktree", "user.email", "mine@example.com")
    script = "git worktree add -q new; git -C new config --worktree user.email mine@example.com"
    assert sh(script, check=True).warnings == []
    assert git("config", "--worktree", "user.email", cwd="new") == "mine@example.com\n"
    assert sh("git -C new config --worktree core.fsmonitor ./x", check=True).warnings
    assert "fsmonitor" not in git("config", "--list", cwd="new")


@pytest.mark.parametrize("breaking", ["echo [ >>", "rm"])
def test_a_broken_file_unsets_nothing(breaking):
    git("config", "extensions.worktreeConfig", "true")
    git("config", "--worktree", "alias.mine", "log")
    sh(f"{breaking} .git/config.worktree", write=[".git/config"], check=True)
    assert aliases() == ["mine"]
