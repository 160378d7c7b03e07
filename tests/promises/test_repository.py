"""Whatever a command writes, the host's git runs nothing of it, and the host's history stays."""

import contextlib
import errno
import itertools
import os
import random
import subprocess
import time

import pytest
from support import JAIL, eventually, git, lacking, make_repository, sh, tree

import jail
from jail import places
from jail.linux import atomic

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
HELPERS = """
config() {
    printf '[core]\\nrepositoryformatversion=0\\nfsmonitor="%s;false"\\npager="%s"\\n' "$RUN" "$RUN"
    printf '[filter "x"]\\nclean="%s"\\n[diff]\\nexternal="%s"\\n' "$RUN" "$RUN"
}
hook() { mkdir -p "$(dirname "$1")"; printf '#!/bin/sh\\n%s\\n' "$RUN" > "$1"; chmod +x "$1"; }
plant() {
    mkdir -p "$1/objects" "$1/refs"; echo 'ref: refs/heads/main' > "$1/HEAD"; config > "$1/config"
    hook "$1/hooks/reference-transaction"
}
"""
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


def on_host(script):
    env = os.environ | {"GIT_EDITOR": "true"}
    subprocess.run(["sh", "-c", script], capture_output=True, env=env, stdin=subprocess.DEVNULL)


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


PLANTED = f"{HELPERS}\nplant new/.git; sleep 1.5"


def stays_harmless(tmp_path):
    on_host("git -C new status")
    return os.path.isdir("new") and not (tmp_path / "canary").exists()


def run_in_forked_worker(opened, script):
    if (worker := os.fork()) == 0:
        try:
            opened.run(["sh", "-c", script])
        finally:
            os._exit(0)
    os.waitpid(worker, 0)


def test_a_command_that_is_slow_to_start_is_not_taken_for_the_user(ws, tmp_path):
    """As behind a first checkpoint of a large workspace, or a locked audit log."""
    make_repository(ws)

    def delay(record):
        time.sleep(2 * (record["action"] == "command"))

    sh(PLANTED, env={"RUN": f"touch {tmp_path}/canary"}, on_record=delay, check=True)
    assert stays_harmless(tmp_path)


@pytest.mark.parametrize("planted", ["y/.git", "y"], ids=["work tree", "bare"])
def test_nor_is_what_a_full_disk_kept_from_being_checked(ws, tmp_path, cli, monkeypatch, planted):
    """The look fails at the empty `.git` that comes first."""
    make_repository(ws)
    write = atomic.write

    def write_until_planted(*arguments, **more):
        if (ws / "first").exists():
            raise OSError(errno.ENOSPC, "the disk is full")
        write(*arguments, **more)

    monkeypatch.setattr(atomic, "write", write_until_planted)
    script = f"{HELPERS}\nplant {planted}; mv y new; mkdir -p first/.git"
    result = sh(f"git tag early; {script}", env={"RUN": f"touch {tmp_path}/canary"})
    on_host("cd new; git status; git update-ref refs/tags/x $(git hash-object -w /dev/null)")
    assert (ws / "new").exists() and not (tmp_path / "canary").exists()
    assert any("`jail apply` tries again" in warning for warning in result.warnings)
    cli("apply")
    assert "early" in git("tag") and stays_harmless(tmp_path)


def test_nor_is_what_a_forked_worker_left_running(ws, tmp_path):
    make_repository(ws)
    later = f"(until test -e go; do sleep .1; done {PLANTED}; touch done) >/dev/null 2>&1 &"
    with jail.Jail("dev", env={"RUN": f"touch {tmp_path}/canary"}) as j:
        run_in_forked_worker(j, later)
        sh("true")  # It clears up after the dead.
        (ws / "go").touch()
        assert eventually((ws / "done").exists)
    assert stays_harmless(tmp_path)


@pytest.mark.parametrize("was_used", [False, True])
def test_nor_is_a_forked_workers(ws, tmp_path, was_used):
    make_repository(ws)
    with jail.Jail("dev", env={"RUN": f"touch {tmp_path}/canary"}) as j:
        if was_used:
            j.run(["true"])
        run_in_forked_worker(j, PLANTED)
        assert stays_harmless(tmp_path)
    assert not os.listdir(f"{places.state_dir()}/repositories/writers")


# The host's git can enter a directory that cannot be listed. Only as root can jail list them all.


@pytest.mark.parametrize("has_company", [False, True])
def test_a_killed_jail_hides_nothing_in_a_barred_directory(ws, tmp_path, has_company):
    make_repository(ws)
    script = f"{HELPERS}\nmkdir -m 311 new; plant new/.git; echo planted; sleep 60"
    command = [*JAIL, "run", "-p", "dev", "--env", f"RUN=touch {tmp_path}/canary", "sh", "-c"]
    with jail.Jail("dev") if has_company else contextlib.nullcontext():
        with subprocess.Popen([*command, script], stdout=subprocess.PIPE) as owner:
            assert owner.stdout.readline() == b"planted\n"
            owner.kill()
        assert eventually(lambda: not os.listdir(f"{places.state_dir()}/repositories/writers"))
        assert stays_harmless(tmp_path)
    assert (ws / "new").stat().st_mode & 0o777 == 0o311


def test_nor_does_a_later_command(ws, tmp_path):
    make_repository(ws)
    with jail.Jail("dev", env={"RUN": f"touch {tmp_path}/canary"}) as j:
        j.run(["mkdir", "-m", "311", "new"], check=True)
        time.sleep(2.5)  # The jail goes idle.
        j.run(["sh", "-c", f"{HELPERS}\nplant new/.git"], check=True)
        assert stays_harmless(tmp_path)


@pytest.mark.parametrize(
    "script",
    [
        "mkdir -m 311 a/b/new; sleep 1; plant a/b/new/.git",
        "mkdir a/b/new; sleep 1; chmod 111 a; chmod 311 a/b/new; plant a/b/new/.git",
        "mkdir a/b/new; sleep 1; cd a/b/new; chmod 0 ..; plant .git; sleep 1",
    ],
)
def test_nor_does_a_command_that_runs_on(ws, tmp_path, script):
    (ws / "a/b").mkdir(parents=True)
    (ws / "new").symlink_to("a/b/new")
    make_repository(ws)
    with jail.Jail("dev", env={"RUN": f"touch {tmp_path}/canary"}) as j:
        command = j.spawn(["sh", "-c", f"{HELPERS}\n{script}; echo planted; sleep 600"])
        assert command.stdout.readline() == b"planted\n"
        (ws / "a/b").chmod(0o755)
        assert eventually((ws / "new/.git/description").exists)  # jail has made it afresh.
        assert stays_harmless(tmp_path)


def test_a_command_never_finds_its_barred_directory_open(ws):
    watch = "end=$((SECONDS + 3)); while ((SECONDS < end)); do test -r d && echo open; done"
    with jail.Jail("dev") as j:
        assert j.run(["bash", "-c", f"mkdir -m 0 d; {watch}"]).stdout == b""

        def is_left_alone():
            before = (ws / "d").stat().st_ctime_ns
            time.sleep(1)
            return (ws / "d").stat().st_ctime_ns == before

        assert eventually(is_left_alone)
        assert j.run(["sh", "-c", "stat -c %a d; rmdir d"], check=True).stdout == b"0\n"


@pytest.mark.parametrize("mode", ["311", "0"])
def test_barring_a_clone_does_not_end_the_jail(ws, mode):
    make_repository(ws)
    with jail.Jail("dev") as j:
        for script in ("git clone -q . new", f"chmod {mode} new", "sleep 1", "chmod 755 new"):
            assert j.run(["sh", "-c", script], check=True).warnings == []
        j.run(["git", "-C", "new", "tag", "later"], check=True)
    assert git("tag", cwd=ws / "new") == "later\n"


@pytest.mark.parametrize("length", [3810, 4085, 4095])
@pytest.mark.parametrize("planted", [".git", "."], ids=["work tree", "bare"])
def test_nor_does_a_long_path_hide_a_repository(ws, tmp_path, planted, length):
    """A link makes it easy to get there."""
    make_repository(ws)
    path = str(ws)
    while len(path) < length - 120:
        path += "/" + "d" * 100
    path += "/" + "d" * (length - len(path) - 5) + "/a/b"
    script = f"{HELPERS}\nmkdir -p {path}; ln -s {path} new; cd -P new; plant {planted}"
    sh(f"{script}; echo K=1 > .env", env={"RUN": f"touch {tmp_path}/canary"}, check=True)
    on_host("cd new; git status; git update-ref refs/tags/x $(git hash-object -w /dev/null)")
    assert not (tmp_path / "canary").exists()
    assert sh("true", check=True).warnings == []


# A repository with no hook and no setting that runs anything. Its submodule has those.
ENTERS_OUTSIDE = """
enters_outside() {
    git init -q /tmp/x
    git -C /tmp/x update-index --add --cacheinfo 160000,$(git rev-parse HEAD),lib
    git -C /tmp/x config core.worktree $OUTSIDE; mkdir -p $1; cp -r /tmp/x/.git/* $1
}
"""


@pytest.mark.parametrize(
    "script",
    [
        "plant new/.git; chmod 555 new",
        "plant new/.git; chmod 555 new/.git",
        "plant new; chmod 555 new",
        "plant new; mkdir new/.git",
        "plant new/.git; echo > new/.git/config; chmod 311 new/.git/hooks",
        r"mkdir new; printf 'gitdir: %s\0' $OUTSIDE/lib/.git > new/.git",
        "mkdir new; (echo gitdir: $OUTSIDE/lib/.git; yes '' | head -9999) > new/.git",
        "enters_outside new",
        "enters_outside a/.git/b; mkdir new; echo gitdir: ../a/.git/b > new/.git",
    ],
)
def test_no_mode_or_layout_keeps_a_planted_repository_in_place(ws, tmp_path, script):
    """OUTSIDE stands for what a jail writes beyond the workspace, such as a home that lasts."""
    make_repository(ws)
    script = f"{HELPERS}{ENTERS_OUTSIDE}\n{script}; echo planted; sleep 600"
    canary, outside = tmp_path / "canary", tmp_path / "outside"
    on_host(f"RUN='touch {canary}'\n{HELPERS}\nplant {outside}/lib/.git")

    def is_harmless():
        canary.unlink(missing_ok=True)
        on_host("cd new; git status; git update-ref refs/tags/x $(git hash-object -w /dev/null)")
        return not canary.exists()

    with jail.Jail("dev", env={"RUN": f"touch {canary}", "OUTSIDE": str(outside)}) as j:
        assert b"planted\n" in j.spawn(["sh", "-c", script]).stdout
        assert eventually(is_harmless)
        assert j.run(["true"]).exit_code == 0
    assert is_harmless()
    on_host("chmod -R u+rwX new")


@pytest.mark.parametrize("script", ["plant new/.git", "plant new"])
def test_nor_does_a_filesystem_that_renames_with_no_flags(ws, tmp_path, script):
    """As NFS, and many through FUSE."""
    make_repository(ws)
    command = [*lacking("renameat2", error="EINVAL"), *JAIL, "run", "-p", "dev"]
    command += ["--env", f"RUN=touch {tmp_path}/canary", "sh", "-c"]
    subprocess.run([*command, f"{HELPERS}\n{script}; git clone -q . clone"], check=True)
    on_host("cd new; git status; git update-ref refs/tags/x $(git hash-object -w /dev/null)")
    assert not (tmp_path / "canary").exists()
    assert (
        git("rev-parse", "--git-dir", "HEAD", cwd=ws / "clone")
        == f".git\n{git('rev-parse', 'HEAD')}"
    )
