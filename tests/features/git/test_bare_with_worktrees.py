"""A project directory with a bare repository, and a worktree beside it for each branch."""

import os
import pwd
import shlex
import tempfile
from pathlib import Path

import pytest
from staging import on_host
from support import eventually, git, make_repository, sh

import jail

COMMIT = "echo more >> README.md; git commit -qam next"


@pytest.fixture(params=["with a .git", "without"])
def project(request, ws, home):
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    make_repository(ws)
    on_host("mkdir a b; touch a/f b/f; git add .; git commit -qm more")
    # Landlock grants all of the jail's /tmp, which would cover up a missing rule.
    with tempfile.TemporaryDirectory(dir=pwd.getpwuid(os.getuid()).pw_dir) as directory:
        git("clone", "-q", "--bare", ws, (top := Path(directory, "project")) / ".bare")
        git("worktree", "add", "-q", top / "main", cwd=top / ".bare")
        if request.param != "without":
            (top / ".git").write_text("gitdir: ./.bare\n")
        yield top


def last_subject(top):
    return git("log", "-1", "--format=%s", cwd=top).strip()


def test_a_command_adds_a_worktree(project):
    script = f"git -C main worktree add -q ../new; cd new; {COMMIT}"
    with jail.Jail("dev", workspace=project) as j:
        j.spawn(["sleep", "60"])  # So that jail checks the new worktree while the jail is busy.
        done = j.run(["sh", "-c", f"{script}; sleep 1; git status --short"], text=True, check=True)
    assert (done.stderr, done.warnings) == ("", []) and last_subject(project / "new") == "next"
    assert list(project.rglob("*held-by-jail")) == []


def test_the_user_makes_a_worktree_sparse_while_a_command_runs(project):
    with jail.Jail("dev", workspace=project / "main") as j:
        j.spawn(["sleep", "60"])
        git("sparse-checkout", "set", "a", cwd=project / "main")
        eventually(lambda: j.run(["git", "sparse-checkout", "list"]).stdout == b"a\n")
        done = j.run(["sh", "-c", COMMIT], check=True)
    assert done.warnings == [] and list(project.rglob("*held-by-jail")) == []
    assert last_subject(project / "main") == "next"


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_worktrees_own_settings_reach_no_later_jail(ws, project, is_linked):
    git("sparse-checkout", "set", "a", cwd=(top := project / "main" if is_linked else ws))
    sh("git config --worktree a.b planted", workspace=top, check=True)
    assert sh("git config a.b; git sparse-checkout list", workspace=top).stdout == "a\n"


def test_a_grant_of_the_bare_repository_alone_leaves_its_config_read_only(project):
    done = sh(f"cd {project}/.bare; git branch b; echo >> config", write=[project / ".bare"])
    assert "Read-only" in done.stderr and git("branch", "-l", "b", cwd=project / "main") == "  b\n"


def test_the_grant_that_jail_prints_for_a_jails_worktree_works(project):
    sh("git -C main worktree add -q ../new", workspace=project, check=True)
    refused = sh(COMMIT, workspace=project / "new")
    granted = shlex.split(refused.warnings[0].partition(" add --write ")[2])
    assert refused.exit_code != 0 and granted == [f"{project}/.bare"]
    sh(COMMIT, workspace=project / "new", write=granted, check=True)
    assert last_subject(project / "new") == "next"


@pytest.mark.parametrize("workspace", [".bare/inner", ".bare", "."])
def test_a_worktree_inside_its_repository_takes_commits_once_it_is_moved(project, workspace):
    git("worktree", "add", "-q", inner := project / ".bare/inner", cwd=project / "main")
    git("worktree", "remove", project / "main", cwd=inner)
    (project / ".git").unlink(missing_ok=True)
    script = f"cd {inner}; touch new; git status --short; touch ../hooks/new; {COMMIT}"
    refused = sh(script, workspace=project / workspace)
    assert refused.exit_code != 0 and refused.stdout == "?? new\n" and (inner / "new").exists()
    assert not (project / ".bare/hooks/new").exists()
    assert not any("index.lock on the host" in hint.advice for hint in refused.hints)
    on_host(refused.warnings[0].split("`")[1])
    moved = project / ".bare-inner"
    sh(f"cd {moved}; {COMMIT}", workspace=project if workspace == "." else moved, check=True)
    assert last_subject(moved) == "next"


@pytest.mark.parametrize("workspace", ["main", "."])
def test_the_worktrees_beside_such_a_one_take_commits(project, workspace):
    git("worktree", "add", "-q", project / ".bare/inner", cwd=project / "main")
    done = sh(f"cd {project}/main; {COMMIT}", workspace=project / workspace, check=True)
    assert last_subject(project / "main") == "next" and len(done.warnings) == (workspace == ".")


def test_a_linked_description_and_temporary_files_in_memory_hold_nothing_up(
    project, home, monkeypatch
):
    (project / ".bare/description").unlink()
    (project / ".bare/description").symlink_to(home / "description")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        monkeypatch.setattr(tempfile, "tempdir", directory)
        done = sh("touch new; git add -N new", workspace=project / "main")
    assert done.warnings == [] and git("status", "--short", cwd=project / "main") == " A new\n"


def test_undo_goes_through_git(cli, project):
    sh(f"cd main; {COMMIT}; git branch b", workspace=project, checkpoint=True, check=True)
    undone = cli("undo", "--yes", cwd=project)
    assert undone.returncode == 0 and ".bare" not in undone.stdout + undone.stderr
    assert last_subject(project / "main") == "more"
    assert git("status", "--short", cwd=project / "main") == ""
    assert cli("undo", "--yes", cwd=project).returncode == 0
    assert last_subject(project / "main") == "next"
