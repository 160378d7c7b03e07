"""What a git directory names or links to. A jail may have planted it, so it earns no grant."""

import shlex
import shutil

import pytest
from support import git, make_repository, need, sh

import jail

COMMIT = "echo a >> a; git add a; git commit -qm next"
SEARCH = "grep -Rhs canary /run/jail-git"


@pytest.fixture(autouse=True)
def repository(ws, home):
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    make_repository(ws)


@pytest.fixture
def bare(ws, tmp_path):
    """With a worktree beside it, at `tree`."""
    git("clone", "-q", "--bare", ws, path := tmp_path / "bare.git")
    git("worktree", "add", "-q", tmp_path / "tree", "main", cwd=path)
    return path


@pytest.fixture
def papers(home):
    (path := home / "my papers").mkdir()
    (path / "tax").write_text("canary\n")
    return path


def history(top):
    return git("log", "--format=%s", cwd=top).split()


def hinted(result):
    """The path in the warning's `add --read PATH`."""
    return shlex.split(result.warnings[0].partition("; if you set that up, add --read ")[2])


PLANTS = [
    "echo {} > objects/info/alternates",
    "mkdir lfs; ln -s {} lfs/objects",
    "mv objects old; ln -s {} objects",
]


@pytest.mark.parametrize("plant", PLANTS)
def test_an_earlier_jail_cannot_have_a_directory_lent_to_a_later_one(bare, papers, plant):
    sh(f"cd {bare}; {plant.format(shlex.quote(str(papers)))}", write=[bare], check=True)
    assert sh(SEARCH, workspace=bare.parent / "tree").stdout == ""


def test_what_is_hidden_in_a_lent_directory_stays_hidden(bare):
    (tree := bare.parent / "tree").joinpath(".env").write_text("KEY=canary\n")
    sh(f"echo {tree} > {bare}/objects/info/alternates", write=[bare], check=True)
    done = sh("cat /run/jail-git/*/0/README.md /run/jail-git/*/0/.env", workspace=tree, check=True)
    assert "KEY=\n" in done.stdout and "canary" not in done.stdout


@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize("way", ["alternates", "link"])
def test_a_clone_that_borrows_objects_works_once_they_are_granted(ws, tmp_path, way, stage):
    git("clone", "-q", "--shared", ws, clone := tmp_path / "clone")
    if way == "link":
        shutil.rmtree(clone / ".git/objects")
        (clone / ".git/objects").symlink_to(ws / ".git/objects")
    refused = sh("git log", workspace=clone, stage=stage)
    assert refused.exit_code != 0 and hinted(refused) == [f"{ws}/.git/objects"]
    done = sh(COMMIT, workspace=clone, read=hinted(refused), stage=stage)
    assert (done.exit_code, done.stderr, done.warnings) == (0, "", [])
    if stage:
        jail.Stage(done.stage).apply()
    assert history(clone) == ["next", "first"]
    assert hinted(again := sh("git log", workspace=clone)) and again.exit_code != 0


@pytest.mark.parametrize("setting", ["", 'mount_at = "/src"'])
@pytest.mark.parametrize("lender", [".", "cache.git"])
def test_it_needs_no_grant_to_borrow_within_the_workspace(ws, tmp_path, setting, lender):
    (profile := tmp_path / "p.toml").write_text(f'extends = "dev"\n[workspace]\n{setting}')
    git("clone", "-q", "--bare", ".", "cache.git")
    git("clone", "-q", "--shared", lender, "inner")
    done = sh(f"cd inner; {COMMIT}", profile)
    assert (done.exit_code, done.warnings) == (0, [])
    assert history(ws / "inner") == ["next", "first"]


def test_large_files_behind_a_link_need_a_grant(ws, tmp_path):
    need(shutil.which("git-lfs"), "git-lfs")
    git("lfs", "install")
    git("lfs", "track", "*.bin")
    (ws / "a.bin").write_text("large")
    git("add", "-A")
    git("commit", "-qm", "large")
    (ws / ".git/lfs/objects").rename(disk := tmp_path / "disk")
    (ws / ".git/lfs/objects").symlink_to(disk)
    script = "rm -f a.bin; git checkout -q a.bin; cat a.bin"
    assert sh(script).stdout != "large"
    assert sh(script, read=[disk]).stdout == "large"


@pytest.mark.parametrize("is_known", [False, True])
def test_jails_git_writes_through_no_link_that_a_jail_planted(bare, papers, is_known):
    tree, log = bare.parent / "tree", bare / "logs/refs/heads/main"
    if is_known:
        sh("true", workspace=tree)
    sh(f"mkdir -p {log.parent}; ln -sf '{papers}/tax' {log}", write=[bare], check=True)
    assert f"the link {log}" in sh(COMMIT, workspace=tree).warnings[0]
    assert (papers / "tax").read_text() == "canary\n"
    log.unlink()
    assert sh(COMMIT, workspace=tree).warnings == [] and history(tree)[0] == "next"


def test_nor_when_it_applies_a_stage(bare, papers):
    tree, log = bare.parent / "tree", bare / "logs/refs/heads/main"
    stage = jail.Stage(sh(COMMIT, workspace=tree, stage=True, check=True).stage)
    sh(f"mkdir -p {log.parent}; ln -sf '{papers}/tax' {log}", write=[bare], check=True)
    assert f"the link {log}" in stage.apply().warnings[0]
    assert (papers / "tax").read_text() == "canary\n"
    log.unlink()
    stage.apply()
    assert history(tree) == ["next", "first"]
