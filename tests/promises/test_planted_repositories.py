"""However and whenever a command plants a repository, the host's git does not obey it."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import time

import pytest
from planted_git import HELPERS, on_host
from support import JAIL, eventually, git, lacking, make_repository, marker, sh, sleeping

import jail
from jail import places
from jail.features.git.storage import recovery, vetting
from jail.features.git.storage.barred import BarredDirectories
from jail.linux import atomic
from jail.plan.walk import Walk

PLANTED = f"{HELPERS}\nplant new/.git; sleep 1.5"
# As a user would. It obeys the settings of a work tree, and the hooks of a bare repository too.
USE_NEW = "cd new; git status; git update-ref refs/tags/x $(git hash-object -w /dev/null)"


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
    on_host(USE_NEW)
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


def test_nor_does_one_inside_what_the_last_look_renames(ws, tmp_path):
    script = "plant a/.git/b/.git; chmod 311 a/.git/b; ln -s a/.git.held-by-jail/b new"
    sh(f"{HELPERS}\n{script}", env={"RUN": f"touch {tmp_path}/canary"}, check=True)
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
    on_host(USE_NEW)
    assert not (tmp_path / "canary").exists()
    assert sh("true", check=True).warnings == []


def deep(levels):
    """A command that runs $THEN in a directory whose path has 100 bytes for each level."""
    down = f"for _ in range({levels}): os.makedirs('d' * 99, exist_ok=True); os.chdir('d' * 99)"
    return ["/usr/bin/python3", "-c", f"import os\n{down}\nos.system(os.environ['THEN'])"]


@pytest.mark.parametrize("then", ["plant .git", "plant new", "plant new; chmod 0 . ..", "true"])
def test_nor_does_a_path_that_is_too_long_to_search(ws, tmp_path, then):
    env = {"RUN": f"touch {tmp_path}/canary", "THEN": f"{HELPERS}\necho kept > file; {then}"}
    result = jail.run(deep(90), "dev", env=env, check=True)
    assert any("over 4,095 bytes" in warning for warning in result.warnings)
    on_host("chmod -R u+rwX .")
    assert len(list(ws.rglob("file"))) == 1 and not list(ws.rglob(".git/hooks/*-transaction"))
    assert not list(ws.rglob("new/hooks"))
    assert sh("true", check=True).warnings == []


def test_the_users_own_such_path_stays_where_it_is_and_is_read_only(ws):
    subprocess.run(deep(50), env={"THEN": "echo kept > file"}, check=True)
    before = subprocess.check_output(["find", ws])
    result = jail.run(deep(50), "dev", env={"THEN": "cat file; touch new"})
    assert result.stdout == b"kept\n" and b"Read-only file system" in result.stderr
    command = [*JAIL, "run", "-p", "dev", "sh", "-c", "echo; sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        owner.kill()
    assert eventually(lambda: not os.listdir(f"{places.state_dir()}/repositories/writers"))
    assert subprocess.check_output(["find", ws]) == before


# The host's path of the home is in the mount table.
IN_THE_HOME = """
plant ~/x/.git
X=$STATE/homes/$(awk '$5 == "/home/jail" { print $4 }' /proc/self/mountinfo | sed 's,.*/homes/,,')/x
"""


@pytest.mark.parametrize(
    "scripts",
    [
        ["ln -s $X new"],
        ["ln -s $(realpath -m --relative-to=. $X) new; chmod 555 ."],
        ["ln -s /proc/self/root$X new"],
        ["ln -s /proc/thread-self/../../root$X new"],
        ["ln -s top$X new", "ln -s / top"],
        ["ln -s later/$(realpath -m --relative-to=later $X) new", "mkdir later"],
        ["mkdir -p a/b; ln -s $(realpath -m --relative-to=b $X) a/b/x; ln -s b/x new", "mv a/b b"],
        ["mkdir a; ln -s / a/top; ln -s b/top$X new", "mv a b"],
        ["ln -s $X/../later new", "mv ~/x ~/later"],
    ],
)
def test_no_link_leads_to_a_repository_in_the_state_directory(ws, tmp_path, scripts):
    env = {"RUN": f"touch {tmp_path}/canary", "STATE": os.path.realpath(places.state_dir())}
    warnings = []
    for script in scripts:
        done = sh(f"{HELPERS}{IN_THE_HOME}{script}", env=env, home="kept", check=True)
        warnings += done.warnings
    on_host("cd new && git status; chmod 755 .")
    assert not (tmp_path / "canary").exists()
    assert any("removed the link" in warning for warning in warnings)
    on_host(f"cd {env['STATE']}/homes; find . -name .git -execdir git status ';'")
    assert (tmp_path / "canary").exists()


@pytest.mark.parametrize(
    "script",
    [
        "git clone -q . a; sleep 1.5; plant a/.git/x; ln -s a/.git/$(parked)/x new",
        "plant /tmp/x; ln -s /proc/$(cat pid)/root/tmp/x new",
    ],
)
def test_nor_to_one_that_only_a_running_jail_has(ws, tmp_path, script):
    make_repository(ws)
    parked = "parked() { grep -o 'jail-[0-9a-f]\\{24\\}' /proc/self/mountinfo | tail -1; }"
    with jail.Jail("dev", env={"RUN": f"touch {tmp_path}/canary"}) as j:
        j.spawn(["sleep", mark := marker()])
        (ws / "pid").write_text(str(sleeping(mark)[0].pid))
        command = j.spawn(["sh", "-ec", f"{HELPERS}{parked}\n{script}; echo planted; sleep 600"])
        assert b"planted\n" in command.stdout
        assert eventually(lambda: not (ws / "new").is_symlink())


def test_other_links_stay(ws):
    """Those of a rootfs, a server's logs, a virtual environment and git-annex, and the user's."""
    make_repository(ws)
    sh("true")
    (ws / "log").symlink_to(f"{places.state_dir()}/audit.jsonl")
    (ws / "sub").mkdir()
    (ws / "sub/state").symlink_to(os.path.relpath(places.state_dir(), "sub"))
    (ws / "process").symlink_to("/proc/2/status")
    time.sleep(0.05)
    texts = ["/", "..", "/dev/stdout", "/proc/mounts", "/usr/bin/env", "/home/jail/.cache", "0"]
    texts += [".git/annex/objects/a", ".git/hooks", "../gone/../x", "/proc/cpuinfo"]
    texts += ["/proc/1/fd/1", "/proc/net/dev", "/dev/fd/63"]
    script = "; ".join(f"ln -s {text} {number}" for number, text in enumerate(texts))
    script += "; touch sub/new; git init -q new; ln -s new/.git/hooks b; sleep 1"
    assert sh(script, check=True).warnings == []
    assert [os.readlink(str(number)) for number in range(len(texts))] == texts
    assert all((ws / name).is_symlink() for name in ("log", "sub/state", "process", "b"))


@pytest.mark.parametrize(
    "planted", ["config.worktree", "worktrees/outside/config.worktree", "worktrees/outside/index"]
)
def test_a_bare_repository_takes_a_push_but_nothing_for_its_worktrees(ws, tmp_path, planted):
    """`git sparse-checkout` turns this extension on."""
    make_repository(ws)
    outside, canary = tmp_path / "outside", tmp_path / "canary"
    git("clone", "-q", "--bare", ".", "bare.git")
    git("-C", "bare.git", "worktree", "add", "-q", str(outside))
    git("-C", "bare.git", "config", "extensions.worktreeConfig", "true")
    script = f"{HELPERS}\ngit push -q bare.git HEAD:pushed; config > bare.git/{planted}"
    sh(script, env={"RUN": f"touch {canary}"})
    git("-C", str(outside), "ls-files")
    git("-C", "bare.git", "--work-tree=..", "status")
    git("-C", str(outside), "--work-tree=.", "status")
    assert not canary.exists() and "pushed" in git("-C", "bare.git", "branch")


def test_undo_brings_back_a_bare_repository(ws, cli):
    make_repository(ws)
    git("clone", "-q", "--bare", "--no-local", ".", "bare.git")
    before = git("-C", "bare.git", "log", "--all")
    sh("rm -rf bare.git/objects bare.git/refs bare.git/packed-refs", checkpoint=True, check=True)
    cli("undo", "--yes")
    assert git("-C", "bare.git", "log", "--all") == before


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
        "plant a/.git/x; ln -s a/.git/x new",
        "git init -q a; plant a/.git/refs/x/.git; ln -s a/.git/refs/x new",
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
        on_host(USE_NEW)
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
    on_host(USE_NEW)
    assert not (tmp_path / "canary").exists()
    assert (
        git("rev-parse", "--git-dir", "HEAD", cwd=ws / "clone")
        == f".git\n{git('rev-parse', 'HEAD')}"
    )


def test_a_closed_directory_adds_no_mounts_as_time_passes(ws):
    make_repository(ws)
    on_host("git clone . a/clone")
    with jail.Jail("dev") as j:
        j.run(["chmod", "0", "a"], check=True)
        mounts = j.run(["wc", "-l", "/proc/self/mountinfo"]).stdout
        time.sleep(2.5)  # The jail goes idle.
        assert j.run(["sh", "-c", "chmod 755 a; wc -l /proc/self/mountinfo"]).stdout == mounts


def test_a_project_is_not_taken_for_a_bare_repository(ws):
    on_host("mkdir objects config; touch config/a")
    assert sh("touch HEAD").warnings == [] and (ws / "config/a").exists()


def test_a_stopped_jail_holds_up_none_in_another_workspace(ws, tmp_path):
    """Both have a directory that must be opened, and the first stops while its own is open."""
    (other := tmp_path / "other").mkdir()
    with jail.Jail("dev", workspace=other) as j:
        j.run(["mkdir", "-m", "0", "closed"], check=True)
        (given,) = recovery.stores(places.state_dir())
    (found := Walk(given.trees)).refresh()
    with BarredDirectories(given, found, contextlib.nullcontext, may_give_up=True) as barred:
        barred.open()
        script = f"{HELPERS}\nmkdir -m 311 new; plant new/.git"
        sh(script, env={"RUN": f"touch {tmp_path}/canary"}, check=True)
    assert stays_harmless(tmp_path)


def test_a_config_that_comes_back_just_after_its_renaming_is_renamed_too(ws, tmp_path, monkeypatch):
    def rename_and_plant_again(path, **more):
        aside = set_aside(path, **more)
        if aside.endswith(".held-by-jail"):  # As a command can, which runs meanwhile.
            shutil.copy(aside, path)
        return aside

    set_aside = vetting.set_aside
    monkeypatch.setattr(vetting, "set_aside", rename_and_plant_again)
    sh(f"git init -q --bare new; git -C new config alias.x '!touch {tmp_path}/canary'", check=True)
    on_host("git -C new x")
    assert (ws / "new/config.held-by-jail2").exists() and not (tmp_path / "canary").exists()


def test_a_pointer_that_is_swapped_just_after_jail_wrote_it_is_not_trusted(
    ws, tmp_path, monkeypatch
):
    def write_and_swap(*arguments):
        write_pointer(*arguments)
        (ws / "new/.git").write_text("gitdir: ../planted\n")
        (ws / "planted/HEAD").write_text("ref: refs/heads/main\n")

    make_repository(ws)
    on_host(f"""git init -q --bare planted; cd planted; git config core.bare false
    git config core.fsmonitor 'touch {tmp_path}/canary'; rm HEAD""")
    write_pointer = vetting.write_pointer
    monkeypatch.setattr(vetting, "write_pointer", write_and_swap)
    # Only a command that still runs could swap it.
    sh("git worktree add -q new; until test -e planted/HEAD; do sleep 0.1; done", check=True)
    sh("true")
    assert stays_harmless(tmp_path) and (ws / "new/.git.held-by-jail").exists()


@pytest.mark.parametrize(
    ("is_repository", "runs"), [(True, "itself"), (False, "itself"), (True, "in a worker")]
)
def test_an_owner_that_dies_after_its_jail_has_ended_leaves_nothing_planted(
    ws, tmp_path, is_repository, runs
):
    """A killed owner's channels close before it is dead, and it can be killed in its last look."""
    if is_repository:
        make_repository(ws)
    program = """
import os, sys, jail
from jail.features.git.owner.part import PrivateRepositories as Part
with jail.Jail("dev", env={"RUN": sys.argv[1]}) as j:
    Part._look = lambda *_, **__: None
    Part._last_look = lambda *_: os.kill(os.getpid(), 9)
    if sys.argv[3] == "itself":
        j.run(["sh", "-c", sys.argv[2]], check=True)
    elif os.fork():
        os.wait()
    else:
        os._exit(j.run(["sh", "-c", sys.argv[2]]).exit_code)
"""
    arguments = [f"touch {tmp_path}/canary", f"{HELPERS}\nplant new/.git", runs]
    assert subprocess.run([sys.executable, "-c", program, *arguments]).returncode == -9
    assert eventually(lambda: not os.listdir(f"{places.state_dir()}/repositories/writers"))
    assert stays_harmless(tmp_path)
