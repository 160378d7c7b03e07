"""Promise 16 for repositories: index, refs, HEAD and work tree arrive together or not at all."""

import time

import pytest
from staging import on_host, staged
from support import git, make_repository, tree

COMMIT = "echo jail >> tracked; git commit -qam jail"


def state(path="."):
    git("fsck", "--full", cwd=path)
    return git("log", "--format=%s", cwd=path).split(), git("status", "--short", cwd=path)


@pytest.fixture(autouse=True)
def repository(ws):
    (ws / "tracked").write_text("old\n")
    make_repository(ws)
    time.sleep(0.02)


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize("chore", ["touch README.md; git status", "git gc -q"])
def test_housekeeping_on_the_host_is_no_conflict(ws, chore, when):
    assert staged(COMMIT, **{when: chore}).apply().left == []
    assert state() == (["jail", "first"], "") and not list(ws.rglob("*.lock"))


@pytest.mark.parametrize(
    "setup", ["git init -q --object-format=sha256", "git init -q; git config index.version 4"]
)
def test_a_nested_repository_with_another_kind_of_index(setup):
    on_host(f"mkdir in; cd in; {setup}; touch a tracked track; git add .; git commit -qm first")
    stage = staged(f"cd in; {COMMIT}", during="cd in; touch a; git status")
    assert stage.apply().left == [] and state("in") == (["jail", "first"], "")


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize(
    "work",
    [
        "git commit -q --allow-empty -m host",
        "git commit -q --allow-empty -m host; git gc -q",
        "echo host >> README.md; git add README.md",
        "git checkout -qb other",
        "echo host >> tracked",
    ],
)
def test_a_real_conflict_holds_back_the_commit_and_its_files(ws, work, when):
    script = f"touch new; git add new; {COMMIT}; touch untracked"
    stage = staged(script, **{when: work})
    history, status = state()
    done = stage.apply()
    assert state() == (history, f"{status}?? untracked\n")
    assert "repository consistent" in {c.path: why for c, why in done.left}["new"]
    assert stage.apply(["new"]).left == [] and (ws / "new").exists()


def test_a_commit_that_the_host_packed_is_not_hidden_without_reflogs():
    on_host("git config core.logAllRefUpdates false; rm -r .git/logs")
    staged(COMMIT, during="git commit -q --allow-empty -m host; git gc -q").apply()
    assert state() == (["host", "first"], "")


def test_a_status_in_the_jail_does_not_conflict_with_a_commit_on_the_host():
    script = "touch tracked; git status; echo jail >> tracked"
    stage = staged(script, during="echo host >> README.md; git commit -qam host")
    assert stage.apply().left == [] and state() == (["host", "first"], " M tracked\n")


@pytest.mark.parametrize("lock", ["index.lock", "refs/heads/main.lock"])
def test_a_lock_of_gits_is_respected(ws, lock):
    stage = staged(COMMIT, after=f"touch .git/{lock}")
    assert any(lock in why for _, why in stage.apply().left)
    assert [str(path.relative_to(ws)) for path in ws.rglob("*.lock")] == [f".git/{lock}"]
    (ws / ".git" / lock).unlink()
    assert state() == (["first"], "")
    assert stage.apply().left == [] and state() == (["jail", "first"], "")


@pytest.mark.parametrize("paths", [[".git/refs"], [".git/index"], [".git"]])
def test_a_part_of_a_commit_cannot_be_selected(paths):
    assert staged(COMMIT).apply(paths).left and state() == (["first"], "")


def test_a_committed_file_that_the_host_would_execute_holds_the_commit_until_named():
    stage = staged(f"echo x > .envrc; git add .envrc; {COMMIT}")
    assert stage.apply().left and state() == (["first"], "")
    assert stage.apply([".", ".envrc"]).left == [] and state() == (["jail", "first"], "")


def test_edits_that_the_jail_stashed_stay_until_the_stash_arrives(ws):
    on_host("echo mine >> tracked")
    stage = staged("git stash -q")
    assert stage.apply(["tracked"]).left and (ws / "tracked").read_text() == "old\nmine\n"
    assert stage.apply().left == [] and "+mine" in git("stash", "show", "-p")


def test_a_gc_in_the_jail_applies():
    assert staged(f"{COMMIT}; git gc -q").apply().left == []
    assert state() == (["jail", "first"], "")


def test_objects_that_the_jail_pruned_stay_if_the_host_now_needs_them():
    lost = git("commit-tree", "-m", "lost", "HEAD^{tree}").strip()
    on_host("true")
    staged("git prune", after=f"git branch found {lost}").apply()
    assert state() == (["first"], "") and git("log", "--format=%s", "found") == "lost\n"


def test_a_repository_is_sound_at_every_instant_of_apply(ws, monkeypatch):
    from jail.linux import files

    def checked(*arguments):
        rename(*arguments)
        git("rev-list", "--objects", "--all", "--indexed-objects", "--reflog")
        if git("log", "-1", "--format=%s") == "jail\n" and not seen:
            seen.append(tree(ws))
            raise KeyboardInterrupt

    stage, rename, seen = staged(COMMIT), files.renameat2, []
    monkeypatch.setattr(files, "renameat2", checked)
    with pytest.raises(KeyboardInterrupt):
        stage.apply()
    assert ".git/index.lock" in seen[0] and state() == (["first"], "")
    assert stage.apply().left == [] and state() == (["jail", "first"], "")


@pytest.mark.parametrize("conflict", [False, True])
def test_a_submodule_and_its_parent_arrive_together(tmp_path, conflict):
    (origin := tmp_path / "origin").mkdir()
    (origin / "tracked").write_text("old\n")
    make_repository(origin)
    on_host(f"git -c protocol.file.allow=always submodule -q add {origin} in; git commit -qm in")
    work = "git commit -q --allow-empty -m host" if conflict else "git status"
    staged(f"(cd in; {COMMIT}); git commit -qam jail", during=f"cd in; {work}").apply()
    if conflict:
        assert state()[0] == ["in", "first"] and state("in") == (["host", "first"], "")
    else:
        assert state() == (["jail", "in", "first"], "") and state("in") == (["jail", "first"], "")
