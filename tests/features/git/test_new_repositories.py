"""The host takes over a repository that a command makes, and the command's git does not notice."""

import contextlib
import os
import subprocess
import tempfile
import threading

import pytest
from servers import Handler, serving
from staging import on_host
from support import eventually, git, make_repository, need, newest_git, sh

import jail

PLANT = "-c core.pager=planted"
HOLD = "echo held; read _ || true"  # Until the test lets the command go on.


class SlowGit(Handler):
    """Both of git's protocols. It stops once, halfway through an answer that `stops_at` names."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        if self.server.is_smart:
            head = b"001e# service=git-upload-pack\n0000"
            self.answer("advertisement", head + self.upload(path, "--advertise-refs"))
        elif os.path.isfile(file := self.directory + path):
            with open(file, "rb") as opened:
                self.answer(None, opened.read())
        else:
            self.reply(404)

    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer("result", self.upload(self.path, input=request))

    def upload(self, path, *options, input=b""):
        repository = f"{self.directory}/{path.split('/')[1]}"
        command = ["git", "upload-pack", "--stateless-rpc", *options, repository]
        return subprocess.run(command, input=input, capture_output=True, check=True).stdout

    def answer(self, kind, body):
        server, half = self.server, len(body) // 2
        self.send_response(200)
        self.send_header("Content-Type", f"application/x-git-upload-pack-{kind}")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[:half])
        if server.stops_at(self.path, body) and not server.has_stopped.is_set():
            server.has_stopped.set()
            server.may_go_on.wait(60)
            if server.hangs_up:
                self.close_connection = True
                return
        self.wfile.write(body[half:])


@pytest.fixture(autouse=True)
def identity(home):
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")


@pytest.fixture(params=["beside", "on another file system"])
def state(request, ws, monkeypatch):
    if request.param == "beside":
        yield
        return
    need(os.stat("/dev/shm").st_dev != ws.stat().st_dev, "a /dev/shm of its own")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        monkeypatch.setenv("XDG_STATE_HOME", directory)
        yield


@pytest.fixture
def server(tmp_path):
    (site := tmp_path / "site").mkdir()
    with serving(site, handler=SlowGit) as server:
        server.site, server.is_smart, server.hangs_up = site, True, False
        server.has_stopped, server.may_go_on = threading.Event(), threading.Event()
        server.stops_at = lambda _, body: len(body) > 100_000
        yield server
        server.may_go_on.set()


def publish(server, name, options="", more="true"):
    on_host(f"""set -e; git init -q -b main {options} {server.site}/{name}; cd {server.site}/{name}
    head -c 400000 /dev/urandom > data; {more}; git add .; git commit -qm first
    git clone -q --bare . ../{name}.git; git -C ../{name}.git update-server-info""")
    return f"{server.url}/{name}.git"


@contextlib.contextmanager
def running(script, **more):
    """The script must succeed."""
    with jail.Jail("dev", **more) as j, j.spawn(["sh", "-ec", f"exec 2>&1; {script}"]) as process:
        yield j, process
        process.stdin.close()
        output = process.stdout.read()
        assert process.wait(60) == 0, output
        assert b"error:" not in output or b"tried" in output, output


@contextlib.contextmanager
def stopped(server, script):
    with running(script, allow_host=[server.host]) as (j, _):
        assert server.has_stopped.wait(60)
        try:
            yield j
        finally:
            server.may_go_on.set()


def is_disarmed(top):
    return "planted" not in (top / ".git/config").read_text()


def is_whole(top, *subjects):
    assert git("fsck", "--no-dangling", cwd=top) == "" == git("status", "--short", cwd=top)
    assert not list((top / ".git").glob("jail-*")) and not list(top.glob(".git.*"))
    return git("log", "--format=%s", cwd=top).split() == list(subjects)


@pytest.mark.parametrize("is_smart", [True, False], ids=["smart", "dumb"])
def test_a_slow_clone_is_left_alone(server, ws, is_smart):
    server.is_smart = is_smart
    with stopped(server, f"git clone -q {publish(server, 'a')}") as j:
        before = (ws / "a/.git").stat().st_ino
        j.run(["true"])  # Which has jail look.
        assert (ws / "a/.git").stat().st_ino == before
    assert is_whole(ws / "a", "first")


@pytest.mark.parametrize("is_smart", [True, False], ids=["smart", "dumb"])
def test_a_slow_clone_with_a_setting_is_disarmed_and_goes_on(server, state, ws, is_smart):
    server.is_smart = is_smart
    with stopped(server, f"git clone -q {PLANT} {publish(server, 'a')}"):
        assert eventually(lambda: is_disarmed(ws / "a"))
    assert is_whole(ws / "a", "first") and is_disarmed(ws / "a")
    assert sh("git -C a config core.pager; git -C a fsck").stdout == "planted\n"


@pytest.mark.parametrize("version", ["system", "newest"])
def test_a_clone_learns_its_hash_function_after_it_was_disarmed(server, ws, monkeypatch, version):
    if version == "newest":
        monkeypatch.setenv("PATH", f"{newest_git()}:{os.environ['PATH']}")
    server.stops_at = lambda *_: True
    with stopped(server, f"git clone -q {PLANT} {publish(server, 'a', '--object-format=sha256')}"):
        assert eventually(lambda: is_disarmed(ws / "a"))
    assert is_whole(ws / "a", "first")


def test_a_clone_that_fails_can_be_tried_again(server, ws):
    server.hangs_up, url = True, publish(server, "a").replace("//", "//me:word@")
    with stopped(server, f"git clone -q {url} || {{ echo tried; git clone -q {url}; }}") as j:
        j.run(["true"])
    assert is_whole(ws / "a", "first")


def test_a_slow_fetch_into_a_new_repository(server, ws):
    script = f"""git init -q a; cd a; git commit -qm own --allow-empty
    git fetch -q {publish(server, "a")} main:theirs; git switch -q theirs"""
    with stopped(server, script):
        assert eventually(lambda: list(ws.glob("a/.git/jail-*")))
    assert is_whole(ws / "a", "first")


@pytest.mark.parametrize("options", ["", PLANT])
def test_a_slow_clone_with_submodules(server, ws, options):
    more = "; ".join(f"git submodule -q add {publish(server, name)}" for name in ("x", "y"))
    stops_at, server.stops_at = server.stops_at, lambda *_: False
    url = publish(server, "a", more=more)
    server.stops_at = lambda path, body: path.startswith("/x.git") and stops_at(path, body)
    with stopped(server, f"git clone -q --recurse-submodules {options} {url}") as j:
        assert eventually(lambda: list(ws.glob("a/.git/jail-*")))
        j.run(["true"])
    assert all(is_whole(ws / top, "first") for top in ("a", "a/x", "a/y"))


@pytest.mark.parametrize("slow", ["hook", "editor"])
def test_a_slow_commit(ws, state, slow):
    script = f"""git init -q a; cd a; touch f; git add f; echo a > f; exec 3<&0 4>&1
    printf '#!/bin/sh\\n{{ {HOLD}; }} <&3 >&4; echo slow > "$1"' > ../slow; chmod +x ../slow\n"""
    if slow == "hook":
        script += "cp ../slow .git/hooks/commit-msg; git commit -qam fast"
    else:
        script += "GIT_EDITOR=../slow git commit -qa"
    with running(script) as (_, process):
        assert process.stdout.readline() == b"held\n"
        assert eventually(lambda: list(ws.glob("a/.git/jail-*")))
        assert not (ws / "a/.git/hooks/commit-msg").exists()
    assert is_whole(ws / "a", "slow")


def test_a_git_that_never_rests_loses_nothing_and_its_commits_cross_meanwhile(ws, state):
    script = """git init -q a; cd a; n=0
    until [ -e ../enough ]; do
        n=$((n + 1)); echo $n > f; git add -A; git commit -qm $n; git gc -q
    done; echo $n > ../count"""
    with running(script):
        assert eventually(lambda: list(ws.glob("a/.git/jail-*")))
        assert eventually(lambda: git("branch", cwd="a"))
        (ws / "enough").touch()
    assert is_whole(ws / "a", *map(str, range(int((ws / "count").read_text()), 0, -1)))
    assert git("ls-files", cwd="a") == "f\n"


@pytest.mark.parametrize(
    "planted",
    [
        "echo '[core] pager = planted' >> config",
        "echo planted > hooks/post-checkout; chmod +x hooks/post-checkout",
        "mkdir rebase-merge; echo exec planted > rebase-merge/git-rebase-todo",
        "mkdir -p modules/m; echo '[core] pager = planted' > modules/m/config",
    ],
)
def test_looking_busy_keeps_nothing_on_the_host(ws, planted):
    script = f"""git init -q a; touch a/.git/HEAD.lock a/.git/objects/pack/tmp_pack_x; {HOLD}
    (cd a/.git; {planted}); echo; until [ -e enough ]; do touch a/.git/objects; sleep 0.02; done"""
    search = ["grep", "-rq", "--exclude-dir=jail-*", "planted", "a/.git"]
    with running(script) as (j, process):
        process.stdout.readline()
        j.run(["true"])
        process.stdin.write(b"\n")
        process.stdin.flush()
        process.stdout.readline()
        assert eventually(lambda: subprocess.run(search).returncode == 1)
        (ws / "enough").touch()


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_clone_that_is_moved_keeps_what_had_not_crossed(ws, is_earlier):
    make_repository(ws)
    clone = "git clone -q --no-local . a; git -C a commit -qm second --allow-empty"
    if is_earlier:
        sh(clone, check=True)
    script = f"""{"true" if is_earlier else clone}; {HOLD}
    git -C a commit -qm third --allow-empty; mv a b; git -C b commit -qm fourth --allow-empty"""
    with running(script) as (_, process):
        process.stdout.readline()
        assert is_earlier or eventually(lambda: list(ws.glob("a/.git/jail-*")))
        # As if the move came while jail's git was changing that branch.
        (ws / "a/.git/refs/heads/main.lock").touch()
    assert is_whole(ws / "b", "fourth", "third", "second", "first")
    result = sh("git -C b fsck --no-dangling && git -C b log --format=%s -1")
    assert (result.stdout, result.stderr, result.warnings) == ("fourth\n", "", [])


def test_a_clone_that_is_made_read_only_still_arrives(ws):
    make_repository(ws)
    assert sh("git clone -q . dep && chmod -R a-w dep").warnings == []
    assert [path.name for path in (ws / "dep").glob(".git*")] == [".git"]
    assert git("rev-parse", "HEAD", cwd=ws / "dep") == git("rev-parse", "HEAD")
    assert (ws / "dep").stat().st_mode & 0o222 == 0
    (ws / "dep").chmod(0o755)


def test_the_user_can_change_the_settings_of_one_that_came_during_the_command(ws):
    with jail.Jail("dev") as j, j.spawn(["sleep", "30"]):
        j.run(["sh", "-c", "git init -q new; touch new/a; git -C new add a"], check=True)
        assert eventually(lambda: list(ws.glob("new/.git/jail-*")))
        git("-C", "new", "config", "alias.mine", "log")
    assert git("-C", "new", "config", "alias.mine") == "log\n"
