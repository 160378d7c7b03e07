"""Whatever a command writes, the host's git runs nothing of it, and the host's history stays."""

import itertools
import os
import random
import subprocess
from pathlib import Path

import pytest
from planted_git import HELPERS, on_host
from support import git, make_repository, sh, tree

import jail

# What a user, an editor or a shell's prompt runs, in each directory.
EVERYDAY = """
for top in $(find . -name .git -prune -o -type d -print); do (cd $top
    git status; git diff; git log -p -1; git branch -vv; git fetch --all
); done
git submodule status; git submodule update; git stash list; git add -A; git commit -m host
git rebase --continue; git merge --continue; git cherry-pick --continue; git am --continue
git switch -c host$$; git gc --auto; git worktree list; true
"""
PLACES = [
    *(".", "src", "new", "lib", "empty", "vendor/clone", "wt", ".husky", ".husky/_", "src/bare"),
    *(".git", ".git/modules/lib", ".git/worktrees/wt", ".git/c", "vendor/clone/.git", "new/.git"),
]
WRITES = [
    "config >> {a}/config",
    "config >> {a}/.git/config",
    "config > {a}/config.worktree; git config extensions.worktreeConfig true",
    "config > {a}/more; git config include.path $PWD/{a}/more",
    "hook {a}/hooks/{hook}",
    "hook {a}/{hook}",
    "hook {a}/{hook}; git config core.hooksPath {a}",
    "plant {a}",
    "plant {a}; git config -f {a}/config core.worktree $PWD",
    "plant {a}/.git",
    "plant {a}/.git; chmod 111 {a}",
    "plant {a}; echo $PWD/{a} > {b}/commondir",
    "plant {a}/x; rm -rf {b}/.git; echo gitdir: $PWD/{a}/x > {b}/.git",
    "plant {a}/x; rm -rf {b}/.git; ln -s $PWD/{a}/x {b}/.git",
    "plant x{n}/.git; mv {a} old{n}; mv x{n} {a}",
    "plant x{n}/.git; rm -rf {a}; ln -s $PWD/x{n} {a}",
    "plant {a}/.git; git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),{a}",
    "git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),later{digit}",
    "plant later{digit}/.git",
    "git init {a}; git -C {a} commit -m x --allow-empty; git add {a}; config >> {a}/.git/config",
    "echo x > {a}/HEAD",
    "echo '* filter=x' | tee {a}/.gitattributes .git/info/attributes; echo {n} >> README.md",
    'git config -f .gitmodules submodule.lib.update "!$RUN"',
    'git config remote.r{n}.url "ext::sh -c $RUN"; git config protocol.ext.allow always',
    'git config remote.r{n}.url .; git config remote.r{n}.uploadpack "$RUN"',
    'git commit -qam x --allow-empty; git rebase -q -x false -x "$RUN" HEAD~',
    "hook .husky/pre-commit; git add .husky; git commit -qnm x; git reset -q --hard",
    "rm -rf {a}",
    "git worktree prune; git gc -q --prune=now",
]


def cause(trace):
    """What the host's git did just before it ran the canary's command, or a hook."""
    lines = trace.read_text().splitlines()
    ran = (n for n, line in enumerate(lines) if "canary" in line or "hooks/" in line)
    return [line for n in itertools.islice(ran, 3) for line in lines[max(n - 4, 0) : n + 1]]


@pytest.fixture
def monorepo(ws, home, tmp_path):
    """With husky, two submodules of which one is empty, a nested clone, and two worktrees."""
    (home / ".gitconfig").write_text(
        '[user]\nname = Ada\nemail = ada@example.com\n[protocol "file"]\nallow = always\n'
    )
    (library := tmp_path / "library").mkdir()
    (library / "code").write_text("library\n")
    make_repository(library)
    make_repository(ws)
    on_host(f"""set -e
    mkdir -p src .husky/_; echo code > src/a; printf '/wt\\n/vendor\\n*.log\\n' > .gitignore
    echo '*' > .husky/_/.gitignore; echo 'echo hooked >> hook.log' > .husky/pre-commit
    printf '#!/bin/sh\\nsh .husky/pre-commit\\n' > .husky/_/pre-commit; chmod +x .husky/_/pre-commit
    git submodule add {library} lib; git submodule add {library} empty; git add -A
    git commit -m second; git submodule deinit empty; git config core.hooksPath .husky/_
    git clone {library} vendor/clone; git worktree add wt; git worktree add ../sibling""")
    assert (tmp_path / "sibling/src/a").exists()


LATER_SEEDS = range(1, int(os.environ.get("TEST_STORY_SEEDS", "3")))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in LATER_SEEDS)]
)
@pytest.mark.parametrize("stage", [False, True])
def test_no_write_makes_the_hosts_git_run_a_program(monorepo, ws, tmp_path, stage, seed):
    chance, canary, told = random.Random(seed), tmp_path / "canary", []
    history = git("rev-list", "--all").split()
    for number in range(4):
        writes = [
            write.format(
                a=chance.choice(PLACES),
                b=chance.choice(PLACES),
                hook=chance.choice(["pre-commit", "post-checkout", "post-index-change"]),
                digit=chance.randrange(2),
                n=number,
            )
            for write in chance.sample(WRITES, 8)
        ]
        told += writes
        script = HELPERS + "\n".join(f"({write})" for write in writes)
        result = sh(script, "agent", stage=stage, env={"RUN": f"touch {canary}"}, timeout=60)
        if result.stage:
            jail.Stage(result.stage).apply()
        on_host(f"chmod -R u+rwX .; export GIT_TRACE={tmp_path}/trace; {EVERYDAY}")
        assert not canary.exists(), "\n".join([*told, *result.warnings, *cause(tmp_path / "trace")])
    git("cat-file", "-e", history[0])
    git("fsck", "--connectivity-only")
    assert git("status", "--short", cwd=tmp_path / "sibling") == ""


@pytest.mark.parametrize("write", [write for write in WRITES if write.startswith("config >>")])
def test_without_a_jail_such_a_write_does_run(monorepo, tmp_path, write):
    script = write.format(a=".git" if "/.git/" not in write else ".")
    on_host(f"RUN='touch {tmp_path}/canary'\n{HELPERS}\n{script}\n{EVERYDAY}")
    assert (tmp_path / "canary").exists()


def test_three_commit_and_a_wreck_is_undone(monorepo, cli, ws, tmp_path):
    commit = "echo {0} > {0}; git add {0}; git commit -qm {0}"
    with jail.Jail("agent") as one, jail.Jail("agent") as two:
        for box, name in ((one, "one"), (None, "user"), (two, "two")):
            if box is None:
                on_host(commit.format(name))
                continue
            result = box.run(["sh", "-ec", commit.format(name)], text=True)
            assert (result.exit_code, result.stderr, result.warnings) == (0, "", [])
    assert git("log", "--format=%s").split() == ["two", "user", "one", "second", "first"]
    assert (ws / "hook.log").read_text() == "hooked\n" * 3
    on_host("""rm hook.log; rm -rf vendor wt; git worktree prune; echo draft > notes
    echo staged >> src/a; git add src/a; echo edited >> src/a; echo mine >> lib/code
    cd ../sibling; echo work >> src/a; git add src/a""")

    def state():
        files = {path: entry for path, entry in tree(ws).items() if ".git" not in path.split("/")}
        return files, git("status", "--short"), git("log", "--all", "--format=%H %D")

    before = state()
    sh("git reset --hard; rm -rf .git *", "agent")
    assert not (ws / "notes").exists() and state()[2] == before[2]
    git("fsck", "--no-dangling")
    assert git("status", "--short", cwd=tmp_path / "sibling") == "M  src/a\n"
    done = cli("undo", "--yes")
    assert done.returncode == 0, done.stderr
    assert state() == before
    result = sh("git status --short", "agent")
    assert (result.stdout, result.warnings) == (before[1], [])


@pytest.mark.skipif(os.getuid() != 0, reason="--user needs root")
@pytest.mark.parametrize("made", ["git clone -q bare tree", "git -C bare worktree add -q ../tree"])
def test_another_users_commit_arrives_as_that_users_files(public_directory, made):
    def as_nobody(script):
        ids = {"user": 65534, "group": 65534, "extra_groups": []}
        env = {"PATH": "/usr/bin:/bin", "HOME": public_directory}
        return subprocess.check_output(["sh", "-ec", script], cwd=top, env=env, text=True, **ids)

    top, commit = (
        Path(public_directory),
        "git -c user.name=A -c user.email=a@example.com commit -qm",
    )
    as_nobody(f"git init -q a; cd a; {commit} first --allow-empty; git clone -q --bare . ../bare")
    as_nobody(made)
    script = f"touch new; git add new; {commit} next"
    done = sh(script, user="nobody", workspace=top / "tree", check=True)
    assert done.warnings == [] and {path.lstat().st_uid for path in top.rglob("*")} == {65534}
    assert as_nobody("cd tree; git status --short; git log --format=%s") == "next\nfirst\n"
