"""What a git directory names or links to. A jail may have planted it, so it earns no grant."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from support import git, need, sh, tree as snapshot

import jail
from jail.features.git.storage import planted

COMMIT = "echo a >> a; git add a; git commit -qm next"
SEARCH = "grep -Rhs canary /run/jail-git"

pytestmark = pytest.mark.usefixtures("repository")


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


def hinted(result, access="read"):
    """The path in the warning's `add --read PATH`."""
    return shlex.split(result.warnings[0].partition(f"; if you set that up, add --{access} ")[2])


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


@pytest.mark.parametrize("target", ["{papers}/tax", "{bare}/hooks/update", "{bare}/config"])
def test_nor_through_one_that_is_planted_after_the_check(bare, papers, monkeypatch, target):
    (bare / "hooks/update").write_text("#!/bin/sh\n")
    target = Path(target.format(papers=papers, bare=bare))
    (log := bare / "logs/refs/heads/main").parent.mkdir(parents=True)
    log.symlink_to(target)
    before = target.read_text()
    monkeypatch.setattr(planted, "refuse_links", lambda place: None)
    assert "Read-only file system" in sh(COMMIT, workspace=bare.parent / "tree").warnings[0]
    assert target.read_text() == before


def test_nor_when_it_undoes_a_run(cli, bare, papers):
    tree, log = bare.parent / "tree", bare / "logs/refs/heads/main"
    sh(COMMIT, workspace=tree, checkpoint=True, check=True)
    sh(f"ln -sf '{papers}/tax' {log}", write=[bare], check=True)
    assert cli("undo", "--yes", cwd=tree).returncode != 0
    assert (papers / "tax").read_text() == "canary\n"
    log.unlink()
    assert cli("undo", "--yes", "--to", first_checkpoint(cli, tree), cwd=tree).returncode == 0
    assert history(tree) == ["first"]


def first_checkpoint(cli, tree):
    return min(each["id"] for each in json.loads(cli("checkpoints", "--json", cwd=tree).stdout))


def test_a_bare_repositorys_linked_objects_need_a_grant_to_write(bare, papers):
    tree, objects = bare.parent / "tree", (bare / "objects").rename(bare.parent / "objects")
    (bare / "objects").symlink_to(objects)
    write = hinted(sh(COMMIT, workspace=tree, read=[objects]), "write")
    assert sh(COMMIT, workspace=tree, write=write).warnings == []
    assert history(tree) == ["next", "first"]
    sh(f"cd {objects}; rm -r pack; ln -s '{papers}' pack", write=write, check=True)
    sh(COMMIT, workspace=tree, write=write)
    assert [path.name for path in papers.iterdir()] == ["tax"]


def test_objects_that_are_linked_within_the_repository_get_a_warning(bare):
    (bare / "objects").symlink_to((bare / "objects").rename(bare / "other"))
    assert (
        f"its objects are at {bare}/other" in sh(COMMIT, workspace=bare.parent / "tree").warnings[0]
    )


def test_a_linked_modules_directory_leads_jails_git_to_no_other_repository(ws, bare, tmp_path):
    git("clone", "-q", "--bare", ws, other := tmp_path / "others/one")
    sh(f"ln -s {other.parent} {bare}/modules", write=[bare], check=True)
    before = snapshot(other)
    script = f"git -C {bare}/modules/one branch planted; {COMMIT}"
    sh(script, workspace=(tree := bare.parent / "tree"), read=[other])
    assert snapshot(other) == before and history(tree) == ["next", "first"]


@pytest.mark.parametrize("name", ["info/exclude", "lfs/objects"])
def test_a_link_that_jails_git_does_not_write_through_stops_nothing(bare, papers, name):
    tree, target = bare.parent / "tree", papers / "tax" if name == "info/exclude" else papers
    (link := bare / name).parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)
    assert sh(COMMIT, workspace=tree, read=[target]).warnings == []
    assert history(tree) == ["next", "first"]


def test_a_clone_can_begin_and_cease_to_borrow(ws, tmp_path):
    git("clone", "-q", "--no-local", ws, clone := tmp_path / "clone")
    alternates, granted = clone / ".git/objects/info/alternates", [ws / ".git/objects"]
    sh(COMMIT, workspace=clone, read=granted, check=True)
    alternates.write_text(f"{ws}/.git/objects\n")
    git("repack", "-adlq", cwd=clone)
    assert hinted(sh("git log", workspace=clone)) == [f"{ws}/.git/objects"]
    sh(f"git fsck && {COMMIT}", workspace=clone, read=granted, check=True)
    git("repack", "-adq", cwd=clone)
    alternates.unlink()
    done = sh(COMMIT, workspace=clone)
    assert (done.stderr, done.warnings, len(history(clone))) == ("", [], 4)


@pytest.mark.parametrize("option", ["--shared", "--reference ."])
def test_a_commands_clone_that_shares_the_workspaces_objects_reaches_the_host_whole(ws, option):
    done = sh(f"{COMMIT}; git clone -q {option} . inner; cd inner; {COMMIT}", check=True)
    assert done.warnings == [] and history("inner") == ["next", "next", "first"]
    assert git("fsck", "--no-dangling", cwd="inner") == ""
    assert sh("git -C inner log --format=%s").stdout.split() == history("inner")


def test_a_separate_git_directory_works_with_the_grant_that_jail_prints(ws, tmp_path):
    git("clone", "-q", "--separate-git-dir", tmp_path / "apart.git", ws, top := tmp_path / "top")
    refused = sh(COMMIT, workspace=top)
    granted = shlex.split(refused.warnings[0].partition(" add --write ")[2])
    assert refused.exit_code != 0 and history(top) == ["first"]
    sh(COMMIT, workspace=top, write=granted, check=True)
    assert history(top) == ["next", "first"]


def test_a_local_clones_linked_objects_earn_no_warning_as_no_command_can_write_them(bare, tmp_path):
    git("clone", "-q", bare, top := tmp_path / "clone")
    sh("true", write=[bare])  # Jail looks for links only where a command could have made them.
    before = snapshot(bare / "objects")
    script = "git fetch; find .git/objects -type f -links +1 -exec chmod +w {} + -exec tee {} +"
    assert sh(script, workspace=top, read=[bare]).warnings == []
    assert snapshot(bare / "objects") == before
