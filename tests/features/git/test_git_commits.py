"""A commit made in the jail equals the host's, or the user is told why not."""

import shlex
import shutil
import subprocess
import tempfile

import pytest
from support import git, make_repository, need, sh

import jail

COMMIT = "echo more >> README.md; git commit -qam next"


@pytest.fixture(autouse=True)
def repository(ws, home, monkeypatch):
    for name in ("TZ", "EMAIL", "SSH_AUTH_SOCK", "GNUPGHOME"):
        monkeypatch.delenv(name, raising=False)
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    make_repository(ws)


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
    result = sh(f"cat .env; {COMMIT}")
    assert (result.exit_code, result.stdout, changed()) == (0, "", ["README.md"])
    assert "--read" in result.warnings[0] and sh("git status").warnings == []
    assert sh(COMMIT, read=[".env"]).warnings == [] and changed() == [".env", "README.md"]


@pytest.mark.parametrize("stage", [False, True])
def test_adding_an_untracked_env_as_empty_is_reported(ws, stage):
    (ws / ".env").write_text("KEY=canary\n")
    assert sh(COMMIT, stage=stage).warnings == []
    assert "as empty" in sh("git add -A", stage=stage).warnings[0]


@pytest.mark.parametrize("hidden", ["private", "private/key"])
def test_a_hidden_tracked_path_stops_a_commit_until_the_advice_is_followed(ws, hidden):
    track(ws / "private/key", "canary")
    result = sh(COMMIT, hide=[hidden])
    assert result.exit_code != 0 and git("show", "HEAD:private/key") == "canary"
    subprocess.run(result.warnings[0].partition("run: ")[2], shell=True, check=True)
    result = sh(f"git stash -q && {COMMIT}", hide=[hidden])
    assert (result.exit_code, result.warnings, changed()) == (0, [], ["README.md"])


def test_recording_a_hidden_file_as_deleted_is_reported(ws):
    track(ws / "private/a", "a")
    track(ws / "private/b", "b")
    assert "as deleted" in sh("git add private/b", hide=["private"]).warnings[0]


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
    listed = sh("git config --list").stdout
    assert "Ada" in listed and "canary" not in listed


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


def test_global_hooks_that_did_not_run_are_reported(cli, home):
    (home / "hooks").mkdir()
    (home / "hooks/commit-msg").write_text('#!/bin/sh\necho hooked > "$1"\n')
    (home / "hooks/commit-msg").chmod(0o755)
    configure(core_hooksPath="~/hooks")
    hint = sh(COMMIT).warnings[0].partition("; add ")[2]
    assert cli("run", "-p", "dev", *shlex.split(hint), "sh", "-c", COMMIT).stderr == ""
    assert git("log", "-1", "--format=%s") == "hooked\n"


@pytest.fixture
def key(tmp_path):
    need(shutil.which("ssh-keygen"), "ssh-keygen")
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "key"], check=True)
    configure(gpg_format="ssh", user_signingKey=tmp_path / "key")
    configure(commit_gpgSign="true", tag_gpgSign="true")
    return tmp_path / "key"


@pytest.mark.parametrize("stage", [False, True])
def test_only_a_run_that_commits_or_tags_is_told_that_it_did_not_sign(key, stage):
    with jail.Jail("dev", stage=stage) as j:
        assert j.run(["git", "checkout", "-qb", "topic"]).warnings == []
        result = j.run(["sh", "-c", COMMIT])
        assert result.exit_code == 0 and "not signed" in result.warnings[0]
        assert j.run(["git", "status"]).warnings == []
        assert "not signed" in j.run(["git", "tag", "-m", "one", "v1"]).warnings[0]
    assert "not signed" in sh(COMMIT, stage=stage).warnings[0]


def test_a_granted_gpg_agent_signs(cli, monkeypatch):
    need(shutil.which("gpg-agent"), "gpg")
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("GNUPGHOME", directory)
        make = ["gpg", "-q", "--batch", "--passphrase=", "--quick-gen-key"]
        try:
            subprocess.run([*make, "Ada <ada@example.com>", "ed25519"], check=True)
            configure(commit_gpgSign="true")
            warning = sh(COMMIT).warnings[0]
            assert "not signed" in warning
            if "gpg-agent" not in warning:
                pytest.skip("this host keeps gpg-agent's socket in /run/user")
            options = shlex.split(warning.partition(", add ")[2])
            result = cli("run", "-p", "dev", *options, "sh", "-c", COMMIT)
            assert result.returncode == 0, result.stderr
        finally:
            subprocess.run(["gpgconf", "--kill", "gpg-agent"])
    assert "gpgsig" in git("cat-file", "commit", "HEAD")
