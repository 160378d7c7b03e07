"""Promise 16 for repositories: a stage's commits leave as a live jail's do, after their files."""

import json
import time

import pytest
from staging import on_host, staged
from support import git, make_repository, tree

import jail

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
@pytest.mark.parametrize("chore", ["true", "git gc -q"])
def test_when_both_commit_the_hosts_branch_stays_and_the_stages_arrives_beside_it(chore, when):
    done = staged(COMMIT, **{when: f"git commit -q --allow-empty -m host; {chore}"}).apply()
    assert done.left == [] and state() == (["host", "first"], "M  tracked\n")
    assert git("log", "--format=%s", done.warnings[0].split()[-1]).split() == ["jail", "first"]


@pytest.mark.parametrize("when", ["during", "after"])
def test_a_conflict_holds_back_the_commit_until_it_is_settled(cli, when):
    stage = staged(f"touch new; git add new; {COMMIT}", **{when: "echo host >> tracked"})
    left = {change.path: why for change, why in stage.apply().left}
    assert "--theirs" in left["tracked"] and "consistent" in left[".git/refs/heads/main"]
    assert state() == (["first"], " M tracked\n?? new\n")
    assert cli("apply", "--yes", "--theirs", "tracked").returncode == 0
    assert state() == (["jail", "first"], "") and jail.stages() == []
    assert cli("undo", "--yes").returncode == 0
    assert state() == (["first"], " M tracked\n?? new\n") and "+host" in git("diff")


def test_two_stages_each_bring_a_branch(cli):
    for name in "ab":
        staged(f"git switch -qc {name}; {COMMIT}; git switch -q main")
        staged(f"git branch only-{name}")
    listed = json.loads(cli("stages", "--json").stdout)
    assert "git branch only-b" in listed[0]["command"] and listed[0]["branch"] == "main"
    assert all(stage.apply().left == [] for stage in jail.stages())
    assert {"a", "b", "only-a", "only-b"} <= set(git("branch").split())


def test_diff_shows_what_a_commit_holds_and_the_work_tree_lacks(ws, cli):
    before = tree(ws)
    staged("""echo CANARY > .envrc; git add .envrc; git commit -qm 'tidy \033[2J'
    git update-index --skip-worktree .envrc; rm .envrc""")
    shown = cli("diff").stdout
    assert "+CANARY" in shown and ".envrc  (THE HOST WOULD EXECUTE THIS)" in shown
    assert "\033" not in shown and tree(ws) == before


def test_a_stage_commits_in_a_linked_worktree(tmp_path, monkeypatch):
    git("worktree", "add", "-q", linked := tmp_path / "linked")
    monkeypatch.chdir(linked)
    stage = staged(COMMIT)
    assert state() == (["first"], "") and stage.branch == "linked"
    assert stage.apply().left == [] and state() == (["jail", "first"], "")


def test_pruning_worktrees_in_a_stage_harms_none(tmp_path):
    git("worktree", "add", "-q", linked := tmp_path / "linked")
    staged("git worktree prune; rm -rf .git/worktrees; touch new").apply()
    assert state(linked) == (["first"], "")


def test_an_open_stage_sees_what_the_host_does_and_builds_on_it(ws):
    with jail.Jail("dev", stage=True) as j:
        j.run(["sh", "-c", "cat tracked README.md new; git status"])
        on_host("echo host > t; mv t tracked; rm README.md; touch new; git add -A; git commit -m h")
        seen = j.run(
            ["sh", "-ec", "ls; cat tracked; git status -s; echo jail >> tracked"], text=True
        )
    assert seen.stdout.split() == ["new", "tracked", "host"]
    assert jail.Stage(j.stage).apply().left == [] and (ws / "tracked").read_text() == "host\njail\n"


def test_it_sees_that_during_a_command_too(ws):
    wait = "cat tracked; until grep -q host tracked; do sleep 0.05; done"
    with jail.Jail("dev", stage=True) as j, j.spawn(["sh", "-c", wait]) as process:
        process.stdout.readline()
        on_host("echo host > t; mv t tracked")
        assert process.wait(30) == 0


def test_a_repository_and_a_submodule_that_a_stage_made_arrive_afresh(ws, cli):
    stage = staged("""git init -q lib; cd lib; touch a; git add a; git commit -qm in-lib; cd ..
    git -C lib config core.pager evil
    git -c protocol.file.allow=always submodule -q add $PWD/lib sub
    git worktree add -q wt; git commit -qm jail""")
    assert "in-lib" in cli("diff").stdout
    stage.apply()
    assert state("lib") == state("sub") == (["in-lib"], "") and state("wt") == (["first"], "")
    assert state()[0] == ["jail", "first"] and "evil" not in git("config", "--list", cwd="lib")


def test_a_status_in_the_jail_does_not_conflict_with_a_commit_on_the_host():
    script = "touch tracked; git status; echo jail >> tracked"
    stage = staged(script, during="echo host >> README.md; git commit -qam host")
    assert stage.apply().left == [] and state() == (["host", "first"], " M tracked\n")


@pytest.mark.parametrize("lock", ["index.lock", "refs/heads/main.lock"])
def test_a_lock_of_gits_is_respected(ws, lock):
    stage = staged(COMMIT, after=f"touch .git/{lock}")
    done = stage.apply()
    assert done.left and lock in str(done.warnings)
    assert [str(path.relative_to(ws)) for path in ws.rglob("*.lock")] == [f".git/{lock}"]
    (ws / ".git" / lock).unlink()
    assert state()[0] == ["first"]
    assert stage.apply().left == [] and state() == (["jail", "first"], "")


@pytest.mark.parametrize("paths", [[".git/refs"], [".git/index"], [".git"]])
def test_a_part_of_a_commit_cannot_be_selected(paths):
    assert staged(COMMIT).apply(paths).left and state() == (["first"], "")


def test_a_committed_file_that_the_host_would_execute_holds_the_commit_until_named():
    stage = staged(f"echo x > .envrc; git add .envrc; {COMMIT}")
    assert stage.apply().left and state()[0] == ["first"]
    assert stage.apply([".", ".envrc"]).left == [] and state() == (["jail", "first"], "")


def test_a_stash_arrives(ws):
    on_host("echo mine >> tracked")
    assert staged("git stash -q").apply().left == [] and "+mine" in git("stash", "show", "-p")


def test_a_gc_in_the_jail_applies():
    assert staged(f"{COMMIT}; git gc -q").apply().left == []
    assert state() == (["jail", "first"], "")


def test_objects_that_the_jail_pruned_stay_if_the_host_now_needs_them():
    lost = git("commit-tree", "-m", "lost", "HEAD^{tree}").strip()
    on_host("true")
    staged("git prune; touch new", after=f"git branch found {lost}").apply()
    assert state()[0] == ["first"] and git("log", "--format=%s", "found") == "lost\n"


def test_a_submodule_and_its_parent_arrive_together(tmp_path):
    (origin := tmp_path / "origin").mkdir()
    (origin / "tracked").write_text("old\n")
    make_repository(origin)
    on_host(f"git -c protocol.file.allow=always submodule -q add {origin} in; git commit -qm in")
    staged(f"(cd in; {COMMIT}); git commit -qam jail", during="cd in; git status").apply()
    assert state() == (["jail", "in", "first"], "") and state("in") == (["jail", "first"], "")


def test_the_disk_limit_counts_a_stages_private_repository():
    fill = ["sh", "-c", "for n in $(seq 40); do head -c 1M /dev/zero > .git/$n; done; sleep 5"]
    assert jail.run(fill, "dev", stage=True, disk="10M").exit_code == 137
