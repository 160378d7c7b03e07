"""What crosses between a private repository and the host's, and when."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile

import psutil
import pytest
from staging import on_host
from support import JAIL, eventually, git, make_repository, need, py, reaching_the_host, sh

import jail

COMMIT = "echo {0} >> {0}; git add {0}; git commit -qm {0}"
URL = "https://example.com/a"


@pytest.fixture(autouse=True)
def repository(ws, home):
    (home / ".gitconfig").write_text(
        '[user]\nname = Ada\nemail = ada@example.com\n[protocol "file"]\nallow = always\n'
    )
    make_repository(ws)


def history(*where, cwd="."):
    return git("log", "--format=%s", *where, cwd=cwd).split()


def quietly(script, profile="agent", **more):
    result = sh(f"set -e; {script}", profile, **more)
    assert (result.exit_code, result.warnings) == (0, []), result.stderr
    return result.stdout


def test_commits_cross_both_ways_while_a_command_runs():
    script = f"{COMMIT.format('jail')}; until git log | grep -q host; do sleep 0.05; done"
    with jail.Jail("dev") as j, j.spawn(["sh", "-c", script]) as process:
        assert eventually(lambda: history() == ["jail", "first"])
        assert eventually(lambda: subprocess.run(COMMIT.format("host"), shell=True).returncode == 0)
        assert process.wait(30) == 0


def test_when_both_move_a_branch_the_jails_is_kept_under_another_name(ws):
    with jail.Jail("dev") as j:
        (ws / ".git/index.lock").touch()  # Nothing crosses meanwhile.
        assert "index.lock" in j.run(["sh", "-c", COMMIT.format("jail")]).warnings[0]
        git("update-ref", "HEAD", git("commit-tree", "-p", "HEAD", "-m", "host", "HEAD:").strip())
        (ws / ".git/index.lock").unlink()
        result = j.run(["git", "log", "--format=%s"], text=True)
    assert result.stdout.split() == history() == ["host", "first"]
    assert history(result.warnings[0].split()[-1]) == ["jail", "first"]


def test_a_deleted_or_rewound_branch_stays_recoverable():
    on_host(f"git switch -qc work; {COMMIT.format('a')}; git switch -q main; {COMMIT.format('b')}")
    quietly("git branch -qD work; git reset -q --hard HEAD~; git reflog expire --expire=all --all")
    git("gc", "-q", "--prune=now")
    assert history("main@{1}") == ["b", "first"] and git("branch") == "* main\n"
    assert history("--glob=refs/jail/deleted/*") == ["a", "first"]


@pytest.mark.parametrize("victims", ["owner", "owner and fork server"])
@pytest.mark.parametrize("finisher", [("apply", "--yes"), ("run", "-p", "dev", "true")])
def test_a_kill_loses_no_commit(cli, victims, finisher):
    command = [*JAIL, "run", "-p", "dev", "sh", "-c", f"{COMMIT.format('a')}; echo; sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGSTOP)
        for child in psutil.Process(process.pid).children() if "server" in victims else ():
            child.kill()
        process.kill()
    assert cli(*finisher).returncode == 0
    assert history() == ["a", "first"] and git("status", "--short") == ""


def test_a_rebase_that_would_run_a_program_is_finished_in_a_jail(ws):
    on_host(COMMIT.format("a"))
    result = sh("git rebase -q -x false -x 'touch ran' HEAD~")
    assert "finish or abort" in result.warnings[0] and not (ws / ".git/rebase-merge").exists()
    assert sh("git rebase --continue").exit_code == 0 and (ws / "ran").exists()
    assert git("branch", "--show-current") == "main\n"


def test_a_wrecked_private_repository_is_made_again(ws):
    with jail.Jail("dev") as j:
        result = j.run(["sh", "-c", "rm -rf .git/objects .git/refs"])
        assert "yours is whole" in result.warnings[0] and history() == ["first"]
        assert j.run(["git", "log", "--format=%s"], text=True).stdout == "first\n"


@pytest.mark.parametrize("script", ["chmod -R a-w .git .vscode", "chmod 0 .git .vscode"])
def test_a_command_cannot_close_the_jails_copies_for_later_jails(ws, script):
    (ws / ".vscode").mkdir()
    assert sh(f"{COMMIT.format('a')}; {script}").exit_code == 0
    on_host(f"{COMMIT.format('b')}; echo new > .vscode/tasks.json")
    result = sh("git log --format=%s; cat .vscode/tasks.json")
    assert (result.stdout.split(), result.warnings) == (["b", "a", "first", "new"], [])


def test_a_malformed_object_stays_in_the_jail():
    tree = "printf '100644 .git\\0%020d' 0 | git hash-object -wt tree --literally --stdin"
    result = sh(f"git branch bad $(git commit-tree -m bad $({tree})); git branch good")
    assert "stays in the jail" in result.warnings[0]
    assert git("branch").split() == ["good", "*", "main"] and git("fsck", "--no-dangling") == ""


def test_a_worktree_beside_the_workspace_is_safe_and_its_branch_stays(tmp_path):
    with jail.Jail("agent") as j:
        on_host("git worktree add -q ../second; cd ../second; echo a >> README.md; git add .")
        assert j.run(["git", "worktree", "prune"]).warnings == []
        assert j.run(["git", "switch", "second"]).exit_code != 0
        j.run(["sh", "-c", f"{COMMIT.format('a')}; git update-ref refs/heads/second main"])
    assert git("status", "--short", cwd=tmp_path / "second") == "M  README.md\n"
    assert history("second") == ["first"]


def test_a_later_jail_removes_a_worktree_or_a_clone_that_an_earlier_made(ws):
    quietly("git worktree add -q .worktrees/x; git clone -q . clone")
    assert history(cwd=".worktrees/x") == history(cwd="clone") == ["first"]
    quietly("git worktree remove .worktrees/x; rm -rf clone || true")
    assert git("worktree", "list").count("\n") == 1 and not (ws / "clone").exists()


def test_a_repository_that_the_user_makes_meanwhile_keeps_its_settings_and_is_protected(ws):
    with jail.Jail("dev") as j:
        j.run(["true"])
        on_host("git init -q new; git -C new config tool.key mine")
        result = j.run(["sh", "-c", "cd new; git config tool.key; echo > .git/hooks/x"], text=True)
    assert result.stdout == git("config", "tool.key", cwd="new") == "mine\n"
    assert not (ws / "new/.git/hooks/x").exists()


def test_a_repository_that_a_running_command_plants_is_made_afresh_at_once(ws):
    script = "git init -q in; : > in/.git/x.lock; git -C in config core.pager evil; echo; read x"
    with jail.Jail("dev") as j, j.spawn(["sh", "-c", script]) as process:
        process.stdout.readline()
        assert eventually(lambda: "evil" not in (ws / "in/.git/config").read_text())


@pytest.mark.parametrize("mode", ["0", "111", "600"])
def test_no_mode_hides_a_repository_from_the_next_jail(ws, mode):
    on_host("git init -q vendor/deep/lib")
    sh(f"chmod {mode} vendor", check=True)
    sh("chmod 755 vendor; git -C vendor/deep/lib config core.pager evil")
    (ws / "vendor").chmod(0o755)
    assert "evil" not in git("config", "--list", cwd="vendor/deep/lib")


def test_many_submodules_are_treated_alike_without_a_warning(library):
    on_host(f"for n in $(seq 12); do git submodule -q add {library} m/$n; done; git commit -qm m")
    quietly("true")
    assert reaching_the_host(*(f".git/modules/m/{n}/config" for n in range(1, 13))) == []


@pytest.mark.parametrize("state", ["never cloned", "deinitialised"])
def test_submodule_update_fills_an_empty_one(library, ws, state):
    on_host(f"git submodule -q add {library} lib; git commit -qm lib; git submodule -q deinit lib")
    on_host("rm -rf .git/modules" if state == "never cloned" else "true")
    quietly("git submodule -q update --init; test -e lib/code", read=[library])
    assert git("submodule", "status").startswith(" ") and git("status", "--short") == ""
    quietly(f"cd lib; {COMMIT.format('a')}")
    assert history(cwd="lib") == ["a", "first"]


def test_sparse_checkout_and_a_hook_manager_work_inside(ws):
    on_host("mkdir a b; touch a/f b/f; git add .; git commit -qm two")
    if os.getuid() == 0:  # Root has another uid in a jail, so git must look at each file again.
        sh("git status", check=True)
    result = sh(
        "set -e; echo 'echo hooked' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit\n"
        f"git sparse-checkout set a; {COMMIT.format('c')}; git sparse-checkout disable"
    )
    assert (result.exit_code, result.stderr) == (0, "hooked\n")
    assert git("status", "--short") == "" and git("ls-files", "-t", "b") == "H b/f\n"


def test_git_mv_works_beside_a_hidden_file(ws):
    on_host("mkdir api; touch api/a; git add api; git commit -qm api; echo KEY=1 > api/.env")
    assert quietly("git mv api/a a") == "" and "KEY=1" not in sh("cat api/.env").stdout
    assert sh("mv api other", "agent").exit_code == 1 and (ws / "a").exists()


def test_a_hidden_config_or_a_protected_ref_is_respected():
    git("config", "tool.private", "canary")
    assert "canary" in sh("git config --list").stdout
    assert "canary" not in sh("git config --list; cat .git/config", hide=[".git/config"]).stdout
    sh(COMMIT.format("a"), read=[".git/refs/heads/main"])
    assert history() == ["first"]


@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize("source", [".git", ".git/hooks", ".vscode", "nested", "ci"])
def test_a_read_only_mount_lifts_no_protection_under_the_other_name(ws, source, stage):
    on_host("mkdir .vscode ci; touch ci/pager; git config core.pager ci/pager; git init -q nested")
    paths = [".git/hooks/pre-commit", ".vscode/a", "nested/.git/hooks/pre-commit", "ci/pager"]
    writing = "".join(f"echo evil > {path}; " for path in (*paths, "plain", "/other/new"))
    script = f"{writing}ls /other || exit; {COMMIT.format('a')}"
    done = sh(script, mount=[f"{source}:/other"], stage=stage)
    if stage:
        jail.Stage(done.stage).apply()
    written = [p for p in (*paths, "plain") if (ws / p).exists() and (ws / p).read_text()]
    assert written == ["plain"] and not (ws / source / "new").exists()
    assert history() == ["a", "first"]


def test_a_read_only_mount_of_the_main_work_tree_has_its_index(ws):
    git("worktree", "add", "-q", tree := ws.with_name("tree"))
    assert quietly("git -C /main status -s", "dev", workspace=tree, mount=[f"{ws}:/main"]) == ""


@pytest.mark.parametrize("options", [{}, {"stage": True}])
@pytest.mark.parametrize("command", ["git remote remove origin", "git remote rename origin up"])
@pytest.mark.parametrize("is_applied", [False, True])
def test_what_a_branch_tracks_goes_only_with_its_remote(ws, cli, is_applied, command, options):
    def tracking(top):
        settings = git("config", "--local", "-l", cwd=top).split()
        names = git("for-each-ref", "refs/remotes/origin", cwd=top)
        return [each for each in settings if "origin" in each or "branch." in each], names

    on_host(f"git clone -q . ../clone; git -C ../clone remote set-url origin {URL}")
    on_host(f"cp -a ../clone ../outside; cd ../outside; {command}")
    before = tracking(clone := ws.with_name("clone"))
    sh(command, workspace=clone, check=True, **options)
    assert tracking(clone) == before
    verdict = ["apply", "--yes", ".", ".git/config"] if is_applied else ["discard"]
    assert cli(*verdict, "-w", clone).returncode == 0 and jail.stages(clone) == []
    assert tracking(clone) == (tracking("../outside") if is_applied else before)


def test_a_second_name_for_the_users_remote_is_the_jails_until_the_first_is_gone(cli):
    git("remote", "add", "upstream", URL)
    git("remote", "set-url", "--push", "upstream", "no-push")
    sh(f"git remote remove upstream; git remote add up {URL}; git config branch.main.remote up")
    assert "branch.main.remote" not in git("config", "-l")
    cli("apply", "--yes", ".git/config")
    assert git("remote") == "up\n" and "addedbyjail" not in git("config", "-l")


@pytest.mark.parametrize("more", ["", "git worktree add -q tree"])
def test_a_stages_remote_does_not_come_with_its_commits(cli, more):
    settings = f"git remote add up {URL}; git config pull.ff only"
    sh(f"{settings}; {COMMIT.format('a')}; {more}", stage=True, check=True)
    assert "left out .git/config" in cli("apply", "--yes").stderr
    assert history() == ["a", "first"] and git("remote") == "" and git("config", "pull.ff")
    assert cli("apply", "--yes", ".git/config").returncode == 0
    assert git("remote") == "up\n" and jail.stages() == []


@pytest.mark.parametrize("way", ["mv", "cp -a"])
def test_a_jails_remote_gets_no_branch_after_a_move_or_a_copy(ws, way):
    git("remote", "add", "origin", "https://example.com/a")
    sh("git remote add fork https://example.com/b", check=True)
    on_host(f"{way} {ws} {(moved := ws.with_name('moved'))}")
    sh("git config branch.main.remote fork; git config branch.b.remote origin", workspace=moved)
    assert git("config", "--get-regexp", "branch", cwd=moved) == "branch.b.remote origin\n"


@pytest.mark.parametrize("rule", ["hide", "read"])
@pytest.mark.parametrize("top", [".", "nested"])
def test_git_goes_on_when_the_user_saves_a_config_that_is_hidden_or_read_only(ws, rule, top):
    git("clone", "-q", ".", "nested")
    (ws / ".env").write_text("KEY=old\n")
    with jail.Jail("agent", **{rule: [f"{top}/.git/config"]}) as box:
        for name in "ab":
            git("config", "tool.private", "canary", cwd=top)
            on_host("echo KEY=canary > new; mv new .env")
            script = f"cat .env; cd {top}; git config pull.ff only; {COMMIT.format(name)}"
            done = box.run(["sh", "-ec", f"{script}; git config -l"], text=True, check=True)
            assert done.stdout.count("canary") == (rule == "read")
    assert history(cwd=top) == ["b", "a", "first"] and "pull.ff" not in git("config", "-l", cwd=top)


def test_without_git_on_the_host_a_repository_is_read_only(monkeypatch):
    monkeypatch.setattr("jail.features.git.plan.config_files.Reader.program", None)
    result = sh("touch .git/new || echo refused")
    assert result.stdout == "refused\n" and "read-only in the jail" in result.warnings[0]


def test_no_signal_interrupts_a_rename():
    code = """import os, signal
signal.signal(signal.SIGALRM, lambda *_: None); signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
open("a", "w").close()
for _ in range(3000): os.rename("a", "b"); os.rename("b", "a")
signal.setitimer(signal.ITIMER_REAL, 0)"""
    assert py(code).exit_code == 0


@pytest.mark.skipif(os.getuid() != 0, reason="--user needs root")
def test_another_user_commits_and_owns_what_arrives(public_directory, cli):
    top, as_nobody = (
        f"{public_directory}/w",
        {"user": "nobody", "workspace": f"{public_directory}/w"},
    )
    git("clone", "-q", "--no-hardlinks", ".", top)
    subprocess.run(["chown", "-R", "nobody:", top], check=True)
    quietly(COMMIT.format("a") + "; git init -q new", "dev", checkpoint=True, **as_nobody)
    assert git("--git-dir", f"{top}/.git", "log", "--format=%s").split() == ["a", "first"]
    assert cli("undo", "--yes", "-w", top).returncode == 0 and not os.path.exists(f"{top}/a")
    assert subprocess.check_output(["find", top, "!", "-user", "nobody"]) == b""


CONFLICT = """git switch -qc f; echo f | tee README.md f; git add .; git commit -qm f
git switch -q main; echo m > README.md; git commit -qam m"""


@pytest.mark.parametrize("what", ["merge", "rebase", "cherry-pick"])
def test_what_a_jail_began_and_the_host_called_off_is_over_in_the_next_jail(what):
    on_host(CONFLICT)
    assert sh(f"git {what} f").exit_code == 1
    git(what, "--abort")
    assert quietly("git status", "dev") == git("status")


def test_the_hosts_plumbing_finds_a_clean_tree_after_a_jails_commit():
    quietly(COMMIT.format("a"))
    assert git("diff-index", "HEAD") == ""


@pytest.mark.parametrize("stage", [False, True])
def test_a_linked_worktree_outside_tmp_commits(stage):
    """Below /tmp, Landlock allows every write anyway."""
    account_home = pwd.getpwuid(os.getuid()).pw_dir
    need(os.access(account_home, os.W_OK), "a writable home directory")
    with tempfile.TemporaryDirectory(prefix="jail-test.", dir=account_home) as top:
        git("clone", "-q", ".", f"{top}/main")
        git("worktree", "add", "-q", "../linked", cwd=f"{top}/main")
        quietly(COMMIT.format("a"), "dev", workspace=f"{top}/linked", stage=stage)
        assert history(cwd=f"{top}/linked") == ["a", "first"][stage:]


def test_a_bare_clone_that_a_jail_made_has_its_objects():
    quietly("git clone -q --bare . backup.git")
    assert git("fsck", cwd="backup.git") == "" and history(cwd="backup.git") == ["first"]


def test_a_bare_repository_that_a_jail_shares_with_the_group_keeps_its_settings():
    quietly("git init -q --bare --shared team.git")
    assert git("config", "core.sharedRepository", cwd="team.git").strip() == "1"


def test_a_jail_pushes_the_hosts_large_files(tmp_path):
    need(shutil.which("git-lfs"), "git-lfs")
    on_host(f"""git lfs install; git lfs track '*.bin'; seq 99 > a.bin; git add .; git commit -qm a
    git init -q --bare {tmp_path}/remote; git remote add origin file://{tmp_path}/remote""")
    quietly("git push -q origin main", write=[tmp_path / "remote"])
    assert any(path.is_file() for path in (tmp_path / "remote/lfs/objects").rglob("*"))


def test_a_worktree_in_a_jails_tmp_goes_with_that_jail():
    quietly("git worktree add -q /tmp/t -b t")
    quietly("git switch -q t")
