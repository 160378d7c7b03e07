"""Snapshots and forks."""

import asyncio
import os

import images
import pytest
from support import eventually

import jail
from jail.features.images.storage import changes


@pytest.fixture
def state(home):
    return home / ".local/state/jail"


@pytest.fixture(params=["image", "scratch"])
def parent(request):
    options = {"image": images.tiny()} if request.param == "image" else {}
    with jail.Jail("task", **options) as opened:
        yield opened


def out(opened, script):
    return opened.run(["sh", "-ec", script], text=True, check=True).stdout


def layers(state):
    return sorted(state.glob("images/layers/*/files"))


def test_forks_have_the_files_and_none_of_each_others_changes(parent):
    out(parent, "mkdir d; echo one > d/a; echo gone > /dev/shm/t")
    parent.spawn(["sleep", "60"])
    with parent.fork() as first, parent.fork(task_id="7") as second:
        out(first, "echo two > d/a; mv d e")
        out(parent, "echo three > d/a")
        parent.close()
        assert out(second, "cat d/a; ls -A /dev/shm; ! grep -qs '^sleep' /proc/*/comm") == "one\n"
        assert out(first, "cat e/a; ls") == "two\ne\n"


def test_forks_of_an_unchanged_jail_share_one_copy_which_goes_with_the_last(parent, state):
    before = layers(state)
    out(parent, "echo one > a")
    with parent.fork() as first, parent.fork(), first.fork() as third:
        assert len(layers(state)) == len(before) + 1
        out(parent, "echo two > a")
        with parent.fork() as changed:
            assert (out(changed, "cat a"), out(third, "cat a")) == ("two\n", "one\n")
        parent.close()
    assert layers(state) == before


def test_a_hostile_tree_is_copied_as_data(parent, secret, state):
    out(
        parent,
        f"ln -s {secret} link; ln -s {secret.parent} up; mkfifo pipe; echo x > one; ln one two;"
        "truncate -s 8G holes; echo end >> holes; mkdir shut; echo in > shut/f;"
        "touch -t 200101010000 one; chmod 0 shut/f shut",
    )
    with parent.fork() as fork:
        script = "readlink link; test -p pipe; test one -ef two; tail -c4 holes; stat -c %a shut"
        script += "; chmod 700 shut; chmod 600 shut/f; cat shut/f"
        assert out(fork, f"{script}; date -r one +%Y") == f"{secret}\nend\n0\nin\n2001\n"
        assert sum(row.own_size for row in changes.listing(str(state)) if not row.name) < 1 << 20
    assert out(parent, "stat -c %a shut") == "0\n"


def test_forged_marks_stay_behind(state):
    with jail.Jail("task") as parent:
        out(parent, "mkdir d; touch d/f")
        [upper] = state.glob("layers/*/upper")
        os.setxattr(upper / "d", "user.overlay.redirect", b"/etc")
        os.setxattr(upper / "d", "user.mine", b"kept")
        with parent.fork():
            [copy] = layers(state)
            assert os.listxattr(copy / "d") == ["user.mine"]


def test_a_tree_that_is_too_deep_is_refused_and_the_jail_goes_on(parent):
    out(parent, "mkdir -p " + "d/" * 200)
    with pytest.raises(jail.JailError, match="deep"):
        parent.fork()
    out(parent, "rm -r d")
    parent.fork().close()


RESISTS = """
import ctypes, itertools, os, signal, struct
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
assert not libc.timer_create(1, struct.pack("Qii48x", 0, signal.SIGCONT, 0), ctypes.byref(timer))
assert not libc.timer_settime(timer, 0, struct.pack("4q", 0, 200_000, 0, 200_000), None)
files = [os.open(f"f{n:03}", os.O_CREAT | os.O_WRONLY) for n in range(300)]
for turn in itertools.count():
    for fd in files:
        os.pwrite(fd, b"%09d\\n" % turn, 0)
"""


@pytest.mark.parametrize("explain", [False, True])
def test_nothing_is_written_during_the_copy(explain):
    """Under --explain the jail has a tracer already, and is paused with SIGSTOP."""
    code = RESISTS.replace("200_000", "0") if explain else RESISTS
    with jail.Jail("task", explain=explain) as parent:
        parent.spawn(["python3", "-c", code])
        eventually(lambda: parent.run(["test", "-s", "f299"]).exit_code == 0)
        with parent.fork() as fork:
            turns = [int(turn) for turn in out(fork, "cat f*").split()]
        assert turns == sorted(turns, reverse=True) and turns[0] - turns[-1] <= 1
        eventually(lambda: int(parent.read_file("f000")) > turns[0] + 1)


@pytest.mark.parametrize("workspace", ["/workspace", "/tmp/work"])
def test_a_write_through_a_mapping_reaches_the_next_fork(workspace, profile):
    code = (
        "import mmap, sys\nf = open('db', 'w+b'); f.truncate(1); m = mmap.mmap(f.fileno(), 1)\n"
        "for line in sys.stdin: m[0] = ord(line[0]); print(flush=True)"
    )
    with jail.Jail(profile(f'[workspace]\nmount_at = "{workspace}"', "task")) as parent:
        writer = parent.spawn(["python3", "-c", code])
        for letter in (b"a", b"b"):
            writer.stdin.write(letter + b"\n")
            writer.stdin.flush()
            writer.stdout.readline()
            with parent.fork() as fork:
                assert fork.read_file("db") == letter


def test_an_odd_name_of_a_mapped_file_stops_no_fork():
    code = (
        "import mmap\nf = open('a\\rb', 'w+b'); f.truncate(1)\n"
        "m = mmap.mmap(f.fileno(), 1, mmap.MAP_PRIVATE); input('\\n')"
    )
    with jail.Jail("task") as parent:
        parent.spawn(["python3", "-uc", code]).stdout.readline()
        with parent.fork() as fork:
            assert fork.list_dir(".") == ["a\rb"]


def chain(length):
    image = images.tiny()
    for n in range(length):
        with jail.Jail("task", image=image) as opened:
            script = f"echo {n} > {n}; rm -f ./{n - 2}; rm -rf /root; mkdir /root /root/{n}"
            if n == 3:
                script += "; rm /etc/os-release"
            out(opened, script)
            image = opened.snapshot(f"step{n}").name
    with jail.Jail("task", image=image) as last:
        assert set(out(last, "ls").split()) == {str(length - 2), str(length - 1)}
        assert out(last, "ls /root; test ! -e /etc/os-release") == f"{length - 1}\n"


def test_a_chain_longer_than_a_mount_can_take():
    chain(15)


@pytest.mark.slow
def test_a_chain_of_a_hundred():
    chain(100)


def test_a_named_jail_and_an_image_in_use(named, cli, state):
    named("-p", "task", "--image", images.tiny())
    cli("exec", "work", "--", "sh", "-c", "echo kept > /usr/a")
    assert cli("snapshot", "work", "saved").returncode == 0
    with jail.Jail.connect("work") as client, client.fork() as fork:
        client.stop()
        assert fork.name is None and fork.read_file("/usr/a") == b"kept\n"
    with jail.Jail("task", image="saved") as opened:
        assert opened.read_file("/usr/a") == b"kept\n"
        with pytest.raises(jail.JailError, match="in use"):
            changes.remove_name(str(state), "saved")
    changes.remove_name(str(state), "saved")
    changes.collect(str(state))


def test_asyncio():
    async def work(image):
        async with jail.AsyncJail("task", image=image) as parent:
            await parent.write_file("a", "one")
            assert (await parent.snapshot("saved")).name == "saved"
            async with parent.fork() as fork:
                return await fork.read_file("a")

    assert asyncio.run(work(images.tiny())) == b"one"


@pytest.mark.parametrize(
    ("profile", "options", "message"),
    [("dev", {}, "both jails"), ("dev", {"stage": True}, "stage"), ("reader", {}, "no files")],
)
def test_what_cannot_be_forked(profile, options, message):
    with jail.Jail(profile, **options) as opened:
        with pytest.raises(jail.ProfileError, match=message):
            opened.fork()
        with pytest.raises(jail.ProfileError, match="--image"):
            opened.snapshot("saved")


def test_a_shared_writable_grant_is_named(secret, caplog):
    with jail.Jail("task", mount=[f"{secret.parent}:/logs:rw"]) as parent, parent.fork():
        assert "/logs:rw together with its parent" in caplog.text


def test_a_parents_link_does_not_redirect_a_forks_mount(secret):
    with jail.Jail("task", mount=[f"{secret.parent}:/workspace/a/b"], publish=["0:8000"]) as parent:
        with parent.fork() as fork:
            assert fork.list_dir("a/b") == ["secret"] and fork.published != parent.published
        out(parent, "mv a old; ln -s /tmp a")
        with pytest.raises(jail.SetupError, match="made it a link"):
            parent.fork()
