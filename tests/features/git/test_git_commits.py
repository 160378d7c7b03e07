"""A commit made in the jail equals the host's, or git fails and says why."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import images
import pytest
from support import git, make_repository, need, newest_git, sh

import jail

COMMIT = "echo more >> README.md; git commit -qam next"


@pytest.fixture(autouse=True)
def plain_environment(repository, monkeypatch):
    for name in ("TZ", "EMAIL", "SSH_AUTH_SOCK", "GNUPGHOME"):
        monkeypatch.delenv(name, raising=False)


def configure(**settings):
    for key, value in settings.items():
        git("config", "--global", key.replace("_", "."), value)


def track(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    git("add", path)
    git("commit", "-qm", "track")


def changed():
    return git("show", "--format=", "--name-only").split()


@pytest.mark.parametrize("version", ["2", "4"])
def test_a_tracked_env_commits_stashes_and_rebases_as_outside(ws, version):
    track(ws / ".env", "PORT=1\n")
    git("update-index", "--index-version", version)
    result = sh(f"""set -e; git status --porcelain; echo x >> README.md; git stash -q
    {COMMIT}; git rebase -qf HEAD~""")
    assert (result.exit_code, result.stdout, result.warnings) == (0, "", [])
    assert changed() == ["README.md"] and git("status", "--porcelain") == ""


def test_a_secret_added_to_a_tracked_env_stays_out_of_the_jail_and_the_commit(ws):
    track(ws / ".env", "PORT=1\n")
    with jail.Jail("dev") as j:
        (ws / ".env").write_text("KEY=canary\n")
        assert j.run(["cat", ".env"]).stdout in (b"", b"PORT=1\n")
    assert "canary" not in sh("cat .env").stdout
    result = sh(COMMIT)
    assert (result.exit_code, result.stdout, changed()) == (0, "", ["README.md"])
    assert result.warnings == [] and git("status", "--short") == " M .env\n"
    assert sh(COMMIT, read=[".env"]).warnings == [] and changed() == [".env", "README.md"]


@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize("add", ["add -A", "add -f .env"])
def test_no_jail_makes_the_host_track_a_hidden_file(ws, stage, add):
    (ws / ".env").write_text("KEY=canary\n")
    if result := sh(f"git {add}; {COMMIT}", stage=stage, check=True).stage:
        jail.Stage(result).apply()
    git("reset", "-q")
    git("commit", "-qam", "mine", "--allow-empty")
    assert "canary" not in git("log", "--all", "-p") and git("ls-files", ".env") == ""


@pytest.mark.parametrize("hidden", ["private", "private/key"])
def test_git_passes_over_a_hidden_tracked_path(ws, hidden):
    track(ws / "private/key", "canary")
    result = sh(f"echo >> README.md; git stash -q && git add -A && {COMMIT}", hide=[hidden])
    assert (result.exit_code, result.warnings, changed()) == (0, [], ["README.md"])
    assert git("ls-files", "-t", "private") == "H private/key\n"


@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize("then", ["", "git switch -q main"])
@pytest.mark.parametrize("hidden", [".env", "private/key"])
def test_what_the_jail_sees_of_a_hidden_tracked_file_reaches_no_branch(ws, hidden, then, stage):
    track(ws / hidden, "PORT=1\n")
    (ws / ".env").write_text("KEY=canary\n")
    git("branch", "topic")
    script = f"git switch -q topic; git read-tree HEAD; {COMMIT}; {then}"
    done = sh(script, hide=["private"], stage=stage)
    warnings = jail.Stage(done.stage).apply().warnings if stage else done.warnings
    assert any(f"it records {hidden} as the jail sees it" in each for each in warnings)
    assert git("show", f"topic:{hidden}") == "PORT=1\n"
    assert "jail's copy" not in git("diff", "--cached")


@pytest.mark.parametrize("change", ["git rm -q private/old", ": > .env"])
def test_a_command_can_amend_the_users_own_change_to_a_hidden_file(ws, change):
    for name in ("private/old", "private/key", ".env"):
        track(ws / name, "PORT=1\n")
    subprocess.run(f"{change}; git commit -qam mine", shell=True, check=True)
    done = sh("git commit -q --amend -m reworded", hide=["private"])
    assert done.warnings == [] and git("log", "-1", "--format=%s") == "reworded\n"


def test_an_older_branch_is_no_excuse_to_drop_a_hidden_file(ws):
    git("branch", "older")
    track(ws / "private/key", "canary")
    done = sh(f"git checkout -qB older; git read-tree HEAD; {COMMIT}", hide=["private"])
    assert "it records private/key as the jail sees it" in done.warnings[0]


@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize("case", ["ignored", "tracked", "rewritten"])
def test_a_merge_of_the_kept_branch_leaves_the_users_secret_whole(ws, case, stage):
    track(ws / ".env", "PORT=1\n") if case == "tracked" else track(ws / ".gitignore", ".env\n")
    (ws / ".env").write_text("KEY=canary\n")
    script = f"git read-tree HEAD; git add -f .env; {COMMIT}; touch a; git add a; git commit -qm a"
    done = sh("echo A=1 > .env; " * (case == "rewritten") + script, stage=stage, check=True)
    warnings = jail.Stage(done.stage).apply().warnings if stage else done.warnings
    (kept,) = git("branch", "--list", "--format=%(refname:short)", "main-jail-*").split()
    assert any(f"kept as {kept}, without its change to .env" in each for each in warnings)
    git("merge", "-q", "--ff-only", kept)
    assert (ws / ".env").read_text() == "KEY=canary\n"
    assert git("log", "-2", "--format=%s", "--name-only").split() == ["a", "a", "next", "README.md"]


def kept(kind):
    return git("for-each-ref", "--format=%(refname:short)", f"refs/{kind}/*-jail-*").strip()


def test_nor_does_a_merge_commit_or_a_tag_bring_a_cover(ws):
    track(ws / ".gitignore", ".env\n")
    (ws / ".env").write_text("KEY=canary\n")
    script = f"""git switch -qc a; {COMMIT}; git switch -qc b main
    git merge -q --no-ff --no-commit a; git add -f .env; git commit -qm merge
    git tag -m notes v1; git symbolic-ref HEAD refs/heads/a"""
    sh(script, check=True)
    for name in (kept("heads") or "b", "v1"):  # A look may have seen `b` before the merge.
        assert git("ls-tree", "--name-only", name).split() == [".gitignore", "README.md"]
        assert git("rev-parse", f"{name}^2") == git("rev-parse", "a")
    assert git("tag", "-l", "--format=%(subject)") == "notes\n"


@pytest.mark.parametrize("stage", [False, True])
def test_a_linked_worktrees_secret_outlasts_such_a_merge_too(ws, tmp_path, stage):
    track(ws / ".gitignore", ".env\n")
    git("worktree", "add", "-q", tree := tmp_path / "tree")
    (tree / ".env").write_text("KEY=canary\n")
    if staged := sh(f"git add -f .env; {COMMIT}", workspace=tree, stage=stage, check=True).stage:
        jail.Stage(staged).apply()
    assert git("log", "-1", "--format=%s", "tree") == "track\n"
    git("merge", "-q", "--ff-only", kept("heads"), cwd=tree)
    assert (tree / ".env").read_text() == "KEY=canary\n"
    sh(f"git add -f .env; {COMMIT}", workspace=tree, read=[tree / ".env"], check=True)
    assert git("show", "tree:.env") == "KEY=canary\n"


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize(
    "move",
    [
        "reset -q --soft other",
        "symbolic-ref HEAD refs/heads/other",
        "reset -q --soft other; git switch -qC new",
    ],
)
def test_no_work_tree_is_put_on_a_commit_that_has_its_secret(ws, tmp_path, move, linked):
    git("switch", "-qc", "other")
    track(ws / ".env", "PORT=1\n")
    git("switch", "-q", "main")
    top = tmp_path / "tree" if linked else ws
    if linked:
        git("worktree", "add", "-q", top)
    (top / ".env").write_text("KEY=canary\n")
    sh(f"git {move}", workspace=top, check=True)
    git("reset", "-q", "--hard", cwd=top)
    assert (top / ".env").read_text() == "KEY=canary\n"
    (top / ".env").unlink()
    sh(f"git {move}", workspace=top, check=True)
    assert git("rev-parse", "HEAD", cwd=top) == git("rev-parse", "other")


@pytest.fixture(params=["main", "linked"])
def top(request, ws, tmp_path):
    """A work tree with a secret that git ignores."""
    track(ws / ".gitignore", ".env\n")
    top = ws if request.param == "main" else tmp_path / "tree"
    if top != ws:
        git("worktree", "add", "-q", top)
    (top / ".env").write_text("KEY=canary\n")
    return top


@pytest.mark.parametrize("is_rename", [False, True])
@pytest.mark.parametrize("edit", ["true", "echo A=1 > .env"])
def test_a_new_branch_arrives_without_the_hidden_file(top, is_rename, edit):
    # With plumbing, since jail must not see the branch before it has that commit.
    script = f"""{edit}; git add -f .env; c=$(git commit-tree -p @ -m m $(git write-tree))
    git branch new $c; old=$(git symbolic-ref HEAD); git symbolic-ref HEAD refs/heads/new"""
    done = sh(script + "; git update-ref -d $old" * is_rename, workspace=top, check=True)
    assert any("new is kept without its change to .env" in each for each in done.warnings)
    show = "git branch --show-current; git log -1 --format=%s; git ls-tree --name-only @"
    on_host = subprocess.check_output(show, shell=True, cwd=top, text=True)
    assert on_host.split() == ["new", "m", ".gitignore", "README.md"]
    assert sh(show, workspace=top).stdout == on_host


def test_a_stash_on_top_does_not_smuggle_a_branchs_cover(top):
    script = f"git switch -qc new; git add -f .env; {COMMIT}; echo 2 > README.md; git stash -q"
    jail.Stage(sh(script, workspace=top, stage=True, check=True).stage).apply()
    assert git("ls-tree", "--name-only", "new").split() == [".gitignore", "README.md"]


def test_head_waits_with_a_new_branch_that_has_a_flawed_object(top):
    tree = r"printf '100644 blob %s\t.git\n' $(git rev-parse @:README.md) | git mktree"
    script = f"git branch new $(git commit-tree -p @ -m m $({tree}))"
    sh(f"{script}; git symbolic-ref HEAD refs/heads/new", workspace=top, check=True)
    assert git("log", "--format=%s", cwd=top).split() == ["track", "first"]
    assert sh("git branch --show-current", workspace=top).stdout == "new\n"


def test_orig_head_names_the_same_work_without_the_cover(top):
    script = "git add -f .env; c=$(git commit-tree -p @ -m m $(git write-tree))"
    sh(f"{script}; git update-ref ORIG_HEAD $c", workspace=top, check=True)
    git("reset", "-q", "--hard", "ORIG_HEAD", cwd=top)
    assert git("log", "-1", "--format=%s", cwd=top) == "m\n"
    assert (top / ".env").read_text() == "KEY=canary\n"


def test_others_history_with_such_a_file_crosses_as_it_is(ws, tmp_path):
    git("clone", "-q", ws, theirs := tmp_path / "theirs")
    script = "echo A=1 > .env; git add .; git commit -qm in; git tag v1; git rm -q .env"
    subprocess.run(f"{script}; git commit -qm out", shell=True, cwd=theirs, check=True)
    (ws / ".env").write_text("KEY=canary\n")
    script = f"git pull -q --ff-only --tags {theirs} main; echo 2 > README.md; git stash -q"
    assert sh(script, read=[theirs], check=True).warnings == []
    assert git("rev-parse", "main", "v1", "stash^") == git(
        "rev-parse", "main", "v1", "main", cwd=theirs
    )


def test_a_switch_that_head_cannot_follow_says_how_to_switch_back(ws):
    track(ws / ".env", "PORT=1\n")
    git("branch", "old")
    git("rm", "-q", "--cached", ".env")
    track(ws / ".gitignore", ".env\n")
    track(ws / "binary", "\0")
    (ws / ".env").write_text("KEY=canary\n")
    (ws / "README.md").write_text("my edit\n")
    (said,) = (each for each in sh("git switch -q old").warnings if "HEAD" in each)
    subprocess.run(said.split("`")[1], shell=True, check=True)
    assert git("status", "--short", "--branch") == "## main\n M README.md\n"
    assert (ws / ".env").read_text() == "KEY=canary\n"


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_rebase_stays_in_the_jail_if_its_abort_would_overwrite_a_secret(ws, is_edited):
    track(ws / ".env", "PORT=1\n")
    (ws / ".env").write_text(mine := "KEY=canary\n" if is_edited else "PORT=1\n")
    done = sh("git -c sequence.editor='echo break >' rebase -qi HEAD", hide=[".env"], check=True)
    assert any("could overwrite your edits to .env" in w for w in done.warnings) == is_edited
    assert (subprocess.run(["git", "rebase", "--abort"]).returncode != 0) == is_edited
    if is_edited:
        sh("git rebase --continue", hide=[".env"], check=True)
    assert (git("branch", "--show-current"), (ws / ".env").read_text()) == ("main\n", mine)


@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize("stashing", ["git add -f .env; git stash -q", "git stash -qa"])
def test_a_pop_of_the_jails_stash_leaves_the_users_secret_whole(ws, stashing, stage):
    track(ws / ".gitignore", ".env\n")
    (ws / ".env").write_text("KEY=canary\n")
    script = f"echo one > README.md; {stashing}; git reset -q; git restore README.md"
    done = sh(f"{script}; echo two >> .gitignore; git stash -qm plain", stage=stage, check=True)
    warnings = jail.Stage(done.stage).apply().warnings if stage else done.warnings
    assert any("you get the jail's stash without it" in each for each in warnings)
    assert sh("git stash list").stdout == (listed := git("stash", "list"))
    assert [line.endswith("plain") for line in listed.splitlines()] == [True, False]
    git("stash", "pop", "stash@{1}")
    assert [(ws / name).read_text() for name in (".env", "README.md")] == ["KEY=canary\n", "one\n"]
    assert sh("git stash list").stdout == git("stash", "list")


def test_a_rebase_that_would_pick_a_cover_stays_in_the_jail(ws):
    track(ws / ".gitignore", ".env\n")
    (ws / ".env").write_text("KEY=canary\n")
    script = """git add -f .env; c=$(git commit-tree -p @ -m m $(git write-tree)); git reset -q
    git -c sequence.editor="printf 'break\\npick $c\\n' >" rebase -qi HEAD"""
    done = sh(script, check=True)
    assert any("would add jail's copy of .env" in each for each in done.warnings)
    assert not (ws / ".git/rebase-merge").exists()
    sh("git rebase --abort", check=True)
    assert git("branch", "--show-current") == "main\n"


def test_a_partial_clone_gets_the_kept_branch_too(ws, tmp_path):
    track(ws / "far/file", "x")
    git("config", "uploadpack.allowFilter", "true")
    git("clone", "-q", "--filter=blob:none", "--sparse", f"file://{ws}", top := tmp_path / "part")
    (top / ".env").write_text("KEY=canary\n")
    sh(f"git add -f .env; {COMMIT}", workspace=top, check=True)
    assert git("log", "-1", "--format=%s", "--branches=main-jail-*", cwd=top) == "next\n"


def test_a_command_can_still_untrack_a_hidden_file(ws):
    track(ws / ".env", "PORT=1\n")
    (ws / ".env").write_text("KEY=canary\n")
    assert sh(f"git rm -q --cached --sparse .env; {COMMIT}").warnings == []
    assert git("ls-files") == "README.md\n" and (ws / ".env").read_text() == "KEY=canary\n"


def test_a_hidden_file_that_the_user_intends_to_add_is_not_committed_empty(ws):
    (ws / ".env").write_text("KEY=canary\n")
    git("add", "-N", ".env")
    for _ in range(2):
        assert sh(f"git add -A; {COMMIT}").warnings == [] and changed() == ["README.md"]
        assert git("status", "--short") == " A .env\n"


def test_a_linked_worktree_has_its_own_settings(ws, tmp_path):
    for name in ("a/file", "b/file"):
        track(ws / name, "x")
    git("worktree", "add", "-q", tree := tmp_path / "tree")
    git("sparse-checkout", "set", "a", cwd=tree)
    git("config", "--worktree", "user.name", "Grace", cwd=tree)
    done = sh(f"{COMMIT}; git sparse-checkout list", workspace=tree)
    assert (done.stdout, done.warnings) == ("a\n", [])
    assert git("log", "-1", "--format=%an", cwd=tree) == "Grace\n"


def test_a_worktrees_own_settings_hold_once_the_user_turns_them_on(ws):
    git("config", "-f", ".git/config.worktree", "user.name", "Grace")
    assert sh("git config user.name").stdout == "Ada\n"
    git("config", "extensions.worktreeConfig", "true")
    assert sh("git config user.name").stdout == "Grace\n"


def test_a_tracked_env_that_git_checks_out_is_not_committed_empty(ws):
    git("switch", "-qc", "b")
    track(ws / ".env", "PORT=1\n")
    git("switch", "-q", "main")
    sh(f"git switch -q b; sleep 1; {COMMIT}", check=True)
    assert git("show", "b:.env") == "PORT=1\n" and changed() == ["README.md"]


def test_a_git_outside_usr_passes_over_a_hidden_file_and_runs_hooks_from_settings(ws, monkeypatch):
    monkeypatch.setenv("PATH", f"{newest_git()}:{os.environ['PATH']}")
    track(ws / ".env", "PORT=1\n")
    (ws / ".env").write_text("KEY=canary\n")
    assert sh(COMMIT).exit_code == 0 and changed() == ["README.md"]
    configure(hook_scan_event="pre-commit", hook_scan_command="false")
    assert sh(COMMIT).exit_code == 1


def test_no_upkeep_of_gits_is_left_behind(ws):
    git("config", "gc.auto", "1")
    sh("for n in $(seq 600); do echo $n > f$n; done; git add .; git commit -qm many", check=True)
    assert [*ws.rglob("*.lock"), *ws.rglob("gc.pid")] == [] and sh("git gc -q").exit_code == 0


def test_include_if_through_a_link_gives_the_same_author(ws, home, tmp_path, monkeypatch):
    (home / "work").symlink_to(tmp_path)
    (home / "work.inc").write_text("[user]\nemail = work@example.com\n")
    git("config", "--global", "includeIf.gitdir:~/work/.path", "work.inc")
    monkeypatch.setenv("PWD", str(home / "work/ws"))
    sh(COMMIT, check=True)
    assert git("log", "-1", "--format=%ae") == "work@example.com\n"


def test_aliases_and_safe_directory_come_in(ws):
    configure(alias_last="log -1 --format=%s")
    foreign = {"env": {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"}}
    assert sh("git last", **foreign).exit_code != 0
    configure(safe_directory=ws)
    assert sh("git last", **foreign).stdout == "first\n"


def test_lfs_stores_a_pointer(ws):
    need(shutil.which("git-lfs"), "git-lfs")
    git("lfs", "install")
    git("lfs", "track", "*.bin")
    assert sh("seq 9999 > a.bin; git add -A && git commit -qm a").exit_code == 0
    assert git("show", "HEAD:a.bin").startswith("version ")


@pytest.mark.parametrize("scope", ["--global", "--local"])
def test_a_filter_runs_or_git_fails(ws, tmp_path, scope):
    (program := tmp_path / "upper").write_text("#!/bin/sh\ntr a-z A-Z\n")
    program.chmod(0o755)
    git("config", scope, "filter.upper.clean", program)
    (ws / ".gitattributes").write_text("*.txt filter=upper\n")
    script = "echo a > a.txt; git add a.txt && rm a.txt && git checkout a.txt"
    assert sh(script).exit_code != 0
    assert sh(script, read=[program]).exit_code == 0 and git("show", ":a.txt") == "A\n"


def test_no_secret_is_passed_on():
    configure(
        http_extraHeader="Authorization: canary",
        credential_helper="!echo canary",
        filter_x_clean="openssl enc -k canary",
        filter_y_clean="upload https://me:canary@example.com",
    )
    git("config", "--global", "url.https://me:canary@example.com.insteadOf", "x")
    for scheme in ("ftps", "ssh", "HTTPS"):
        git("remote", "add", scheme, f"{scheme}://me:canary@example.com/a")
    listed = sh("git config --list").stdout
    assert "Ada" in listed and "ssh://me@example.com/a" in listed and "canary" not in listed


def test_a_commit_is_the_same_object_as_outside(ws, home, tmp_path, monkeypatch):
    (home / "attributes").write_text("*.txt text\n")
    (home / "template").write_text("subject\n; comment\n")
    (home / "work").write_text("[user]\nemail = work@example.com\n")
    configure(core_attributesFile="~/attributes", commit_template="~/template")
    configure(core_commentChar=";", i18n_commitEncoding="ISO-8859-1")
    git("config", "--global", f"includeIf.gitdir:{tmp_path}/.path", "work")
    git("config", "--global", "includeIf.gitdir:/elsewhere/.path", "other")
    (home / "other").write_text("[user]\nemail = other@example.com\n")
    monkeypatch.setenv("GIT_AUTHOR_NAME", "Grace")
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    shutil.copytree(ws, twin := tmp_path / "twin")
    script = """printf 'a\\r\\n' > a.txt; git add a.txt; GIT_EDITOR='sed -i 1s/$/!/' git commit -q
    git cat-file commit HEAD | sed -E 's/> [0-9]+ /> /'"""
    outside = subprocess.run(script, shell=True, cwd=twin, capture_output=True, text=True).stdout
    result = sh(script)
    assert "Grace <work@" in outside and (result.stdout, result.warnings) == (outside, [])


@pytest.fixture
def key(tmp_path):
    need(shutil.which("ssh-keygen"), "ssh-keygen")
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    configure(gpg_format="ssh", user_signingKey=tmp_path / "key")
    configure(commit_gpgSign="true", tag_gpgSign="true")
    return tmp_path / "key"


def test_git_fails_where_it_cannot_sign(key):
    for script in (COMMIT, "git tag -m one v1"):
        result = sh(script)
        assert result.exit_code != 0 and "--ssh-agent" in result.stderr
    assert git("log", "--format=%s") == "first\n" and sh("git switch -c topic").exit_code == 0


def test_a_granted_gpg_agent_signs(cli, monkeypatch):
    need(shutil.which("gpg-agent"), "gpg")
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("GNUPGHOME", directory)
        make = ["gpg", "-q", "--batch", "--passphrase=", "--quick-gen-key"]
        try:
            subprocess.run([*make, "Ada <ada@example.com>", "ed25519"], check=True)
            configure(commit_gpgSign="true")
            warning = sh(COMMIT).stderr
            assert "cannot reach your signing key" in warning
            if "gpg-agent" not in warning:
                pytest.skip("this host keeps gpg-agent's socket in /run/user")
            options = shlex.split(warning.partition(", add ")[2].partition(":")[0])
            result = cli("run", "-p", "dev", *options, "sh", "-c", COMMIT)
            assert result.returncode == 0, result.stderr
        finally:
            subprocess.run(["gpgconf", "--kill", "gpg-agent"])
    assert "gpgsig" in git("cat-file", "commit", "HEAD")


@pytest.mark.parametrize("stage", [False, True])
def test_git_passes_over_files_that_are_hidden_after_the_launch(ws, stage):
    make_repository(ws)
    with jail.Jail("dev", hide=["*.pem"], stage=stage) as j:
        for secret in ("a b.pem", ".env"):
            (ws / secret).write_text("KEY=canary\n")
            j.run(["sh", "-c", "date +%N > work; git add -A; git commit -qm work"], check=True)
        assert j.run(["git", "show", "--name-only", "--format="]).stdout == b"work\n"
        assert j.run(["sh", "-c", "echo >> $(git config core.excludesfile)"]).exit_code != 0
    if stage:
        jail.Stage(j.stage).apply()
    assert git("log", "--format=%s", "-2") == "work\nwork\n"
    assert "canary" not in git("log", "-p", "--all")


def test_so_it_does_during_a_command(ws):
    make_repository(ws)
    script = "echo key > a.pem; until git check-ignore -q a.pem; do sleep 0.1; done; git add -A"
    assert sh(script, hide=["*.pem"], timeout=30).exit_code == 0


IGNORE_FILES = "cat /run/jail-git/*.ignore"


@pytest.mark.parametrize("kind", ["image", "user"])
def test_the_ignore_file_also_grows_for_root_and_for_another_user(ws, request, kind):
    if kind == "image":
        images.subordinate_ids()
        options = {"image": images.imported(images.tiny_tree, "tiny"), "root": True}
    elif os.geteuid() == 0:
        ws, options = Path(request.getfixturevalue("public_directory")), {"user": "nobody"}
    else:
        pytest.skip("--user needs root")
    with jail.Jail("dev", ws, hide=["*.pem"], **options) as j:
        (ws / "a.pem").touch()
        assert "/a.pem" in j.run(["sh", "-c", IGNORE_FILES], text=True).stdout.split()


def test_it_stops_growing_at_its_limit_and_the_files_stay_hidden(ws):
    with jail.Jail("dev", hide=["*.pem"]) as j:
        for number in range(400):
            (ws / f"{number:0200}.pem").write_text("canary")
        assert 60_000 < len(j.run(["sh", "-c", IGNORE_FILES]).stdout) < 66_000
        assert j.run(["grep", "-rs", "canary", "."]).stdout == b""


ADDED = "git add -A && git diff --cached --name-only"


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("making", ["init -q", "worktree add -q -b other"])
def test_a_file_is_skipped_only_in_the_repository_that_hides_it(ws, making, is_late):
    inner = ws / 'a [b]*\\"é'
    git(*making.split(), inner)
    (ws / ".git/info/exclude").write_text("/a */\n")

    def make_files():
        for path in (ws / "outer", ws / "inner", inner / "outer", inner / "inner"):
            path.write_text("x")

    if not is_late:
        make_files()
    with jail.Jail("dev", hide=["./out*", "a */inn*"]) as j:
        if is_late:
            make_files()
        added = [j.run(["sh", "-c", ADDED], cwd=top, text=True).stdout for top in (ws, inner)]
    assert added == ["inner\n", "outer\n"]


@pytest.mark.parametrize("setting", ["", 'mode = "stage"', 'mount_at = "/src"'])
def test_so_it_is_in_a_repository_that_the_command_makes(ws, tmp_path, setting):
    (profile := tmp_path / "p.toml").write_text(f'extends = "dev"\n[workspace]\n{setting}')
    (ws / "app").mkdir()
    for name in (".env", "key", "work"):
        (ws / "app" / name).write_text("x")
    done = sh(f"cd app; git init -q; {ADDED}", profile, hide=["app/key"], check=True)
    assert done.stdout == "work\n"


@pytest.mark.parametrize(
    "making",
    [
        "git init -q a; cd a",
        "git init -q /tmp/a; cd /tmp/a",
        "git clone -q . ~/a; cd ~/a",
        "git worktree add -q /tmp/a; cd /tmp/a",
        "git init -q --separate-git-dir /tmp/git /tmp/a; cd /tmp/a",
    ],
)
def test_another_work_tree_skips_none_of_the_workspaces_hidden_files(ws, making):
    (ws / "key").write_text("x")
    assert sh(f"{making}; touch key; {ADDED}", hide=["./key"]).stdout == "key\n"


def test_another_granted_repository_has_hidden_files_of_its_own(ws, tmp_path):
    git("init", "-q", other := tmp_path / "other")
    for path in (ws / "a", other / "a", other / "b"):
        path.write_text("x")
    assert sh(f"cd {other}; {ADDED}", write=[other], hide=[ws / "a", other / "b"]).stdout == "a\n"


def test_git_skips_them_if_the_repository_is_above_the_workspace(ws):
    (ws / "app").mkdir()
    for name in (".env", "work"):
        (ws / "app" / name).write_text("x")
    assert sh(ADDED, workspace=ws / "app", write=[ws]).stdout == "app/work\n"


@pytest.mark.parametrize("git_dir", ["/tmp/shadow", "/tmp/shadow/.git", "$PWD/.git/shadow"])
def test_a_second_git_directory_sees_hidden_files_as_any_program_does(ws, git_dir):
    """Agents keep their checkpoints in one."""
    for name in (".env", "key"):
        (ws / name).write_text("KEY=canary\n")
    add = f"git init -q --bare {git_dir}; export GIT_DIR={git_dir} GIT_WORK_TREE=$PWD; git add -A"
    assert "Permission denied" in sh(add, hide=["key"]).stderr
    (ws / ".gitignore").write_text("key\n")
    assert sh(f"{add} && git show :.env", hide=["key"]).stdout.endswith("\nKEY=\n")


def test_git_skips_them_in_any_repository_once_jail_has_found_it(ws):
    for number in range(40):
        (ws / f"a{number}").mkdir()
        (ws / f"a{number}/.env").write_text("KEY=canary\n")
    with jail.Jail("dev") as j:
        j.run(["sh", "-c", "git init -q a9; touch a9/work"], check=True)
        assert j.run(["sh", "-c", ADDED], cwd="a9").stdout == b"work\n"


def test_a_worktree_that_takes_anothers_name_skips_none_of_its_files(ws):
    git("worktree", "add", "-q", "a/w")
    (ws / "a/w/key").write_text("x")
    with jail.Jail("dev", hide=["a/w/key"]) as j:
        assert j.run(["sh", "-c", ADDED], cwd="a/w", check=True).stdout == b""
        git("worktree", "remove", "--force", "a/w")
        j.run(["true"])
        git("worktree", "add", "-q", "b/w")
        assert j.run(["sh", "-c", f"touch key; {ADDED}"], cwd="b/w").stdout == b"key\n"


def test_the_ignore_files_do_not_tell_where_a_link_of_the_hosts_leads(ws, home):
    git("init", "-q", "--bare", home / "canary")
    (home / "link").symlink_to("canary")
    (ws / "a").mkdir()
    (ws / "a/.git").write_text(f"gitdir: {home}/link\n")
    (ws / "a/.env").write_text("KEY=value\n")
    written = sh("cat /run/jail-git/*config").stdout
    assert f"{ws}/.git" in written and "canary" not in written


def test_so_it_does_in_a_worktree_that_has_a_copy(ws):
    git("worktree", "add", "-q", "a")
    shutil.copytree(ws / "a", ws / "b")
    for name in ("a/.env", "b/.env.local", "a/work"):
        (ws / name).write_text("KEY=canary\n")
    assert sh(f"cd a; {ADDED}").stdout == "work\n"


def test_the_outermost_directories_are_ready_for_git_init_however_small_tmp_is(ws):
    for directory in ("backend", *(f"a/{number}" for number in range(40))):
        (ws / directory).mkdir(parents=True)
        (ws / directory / ".env").write_text("KEY=canary\n")
    done = sh(f"cd backend; git init -q; touch work; {ADDED}", tmp_size="256K", check=True)
    assert done.stdout == "work\n"


@pytest.mark.parametrize("granted", ["/etc", "/etc/hostname"])
def test_the_users_settings_hold_though_etc_is_granted(ws, home, granted):
    (home / "ignore").write_text("*.mine\n")
    git("config", "--global", "core.excludesFile", home / "ignore")
    for name in (".env", "a.mine", "work"):
        (ws / name).write_text("x")
    assert sh("git add -A; git commit -qm work", read=[granted], check=True).warnings == []
    assert changed() == ["work"] and git("log", "-1", "--format=%an") == "Ada\n"


def test_a_file_can_become_hidden_though_git_is_too(ws):
    with jail.Jail("dev", hide=["*.pem", ".git"]) as j:
        (ws / "a.pem").write_text("canary")
        assert j.run(["sh", "-c", "cat a.pem || echo denied"]).stdout == b"denied\n"


def test_git_learns_of_a_hidden_file_though_tmp_is_full(ws):
    with jail.Jail("dev", hide=["*.pem"], tmp_size="1M") as j:
        j.run(["sh", "-c", "head -c 2M /dev/zero > /tmp/full"])
        (ws / "a.pem").write_text("canary")
        assert j.run(["git", "check-ignore", "a.pem"]).stdout == b"a.pem\n"
