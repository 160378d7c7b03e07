"""Promises 6 and 28: root on an image has real users, and gains nothing on the host."""

import contextlib
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile

import images
import pytest
from support import JAIL, OTHER_HOST, eventually, git, marker, sh, sleeping

import jail
from jail.features.images import foreign, subordinate
from jail.features.images.storage import rights
from jail.linux.id_maps import IdMaps

CAPABILITIES = "grep ^Cap /proc/self/status | cut -f2 | sort -u"
ONE_USER = ["setpriv", "--no-new-privs", *JAIL]


@pytest.fixture
def image():
    images.subordinate_ids()

    def fill(root):
        images.tiny_tree(root)
        with open(root / "etc/passwd", "a") as file:
            file.write("al:x:1000:1000::/home/al:/bin/sh\nbo:x:1001:1001::/:/bin/sh\n")
        (root / "etc/group").write_text("root:x:0:\nal:x:1000:\nbo:x:1001:\nteam:x:50:al,bo\n")
        (root / "tmp").chmod(0o1777)
        (root / "root").chmod(0o700)

    return images.imported(fill, "users")


def out(opened, script, **more):
    return opened.run(["sh", "-ec", script], text=True, check=True, **more).stdout


def owners(top):
    return {(each.lstat().st_uid, each.lstat().st_gid) for each in top.rglob("*")}


def test_root_gains_nothing_on_the_host(ws, image):
    with jail.Jail("dev", image=image, root=True) as j:
        assert j.enforced["users"] == "real"
        script = "cp /bin/busybox {0}; chown 7:7 {0}; chmod 6751 {0}; stat -c '%a %u' {0}"
        assert out(j, script.format("/tool")) == "6751 7\n"
        assert out(j, "touch tool; mkdir shared; chmod 2777 shared; stat -c %a shared") == "2777\n"
        out(j, "ln -s $PWD/tool /link; chown -h al /link; chown 0:0 tool")
        for refused in ("chmod u+s tool", "chown al tool", "chgrp al shared", "chown al /link"):
            assert "not permitted" in j.run(refused.split(), text=True).stderr
        assert not (ws / "tool").stat().st_mode & (stat.S_ISUID | stat.S_ISGID)
        made = "umask 27; mkdir -p {0}/a/b $PWD; chmod 2700 {0}/a; stat -c '%a %U' {0}/a {0}/a/b"
        assert out(j, made.format("/tmp"), user="al") == "2700 al\n750 al\n"
        assert "denied" in j.run(["sh", "-c", made.format("shared")], user="al", text=True).stderr
        with pytest.raises(jail.DeniedError):
            j.write_file("shared/a/f", "", user="al")
        j.write_file("/tmp/c/d/f", "", user="al")
        out(j, "umask 77; touch shared/f", user="al")
        assert j.run(["chmod", "u+s", "/tool"], user="al").exit_code != 0
        for refused in (
            "mknod /disk b 8 0",
            "mount -t tmpfs x /root",
            "hostname x",
            "unshare -U id",
        ):
            assert j.run(refused.split()).exit_code != 0
    assert (ws / "shared/f").stat().st_uid != os.getuid()
    shutil.rmtree(ws / "shared")
    assert owners(ws) == {(os.getuid(), os.getgid())}
    plain = sh(f"id -u; {CAPABILITIES}; chmod u+s tool", image=image)
    assert plain.stdout.split()[0] != "0" and plain.stdout.split()[1:] == ["0" * 16]
    assert plain.exit_code != 0


def test_users_are_real(image):
    with jail.Jail("task", image=image, root=True) as j:
        out(j, "echo s > /secret; chmod 600 /secret; mkdir -p /home/al; chown al /home/al")
        assert out(
            j, "id; echo $HOME$USER$LANG >/dev/stdout; " + CAPABILITIES + "|head -1", user="al"
        ) == ("uid=1000(al) gid=1000(al) groups=50(team),1000(al)\n/home/al\n0000000000000000\n")
        assert out(j, "id", user="7:team") == "uid=7 gid=50(team) groups=50(team)\n"
        assert "denied" in j.run(["su", "al", "-c", "cat /secret"], text=True).stderr
        j.write_file("/home/al/own", "mine", mode=0o600, user="al")
        info = j.stat("/home/al/own")
        assert (info.uid, info.gid, info.mode) == (1000, 1000, 0o600)
        assert j.read_file("/home/al/own", user="al") == j.read_file("/home/al/own") == b"mine"
        with pytest.raises(jail.DeniedError):
            j.read_file("/home/al/own", user="bo")
        out(j, "echo late:x:9:9::/:/bin/sh >> /etc/passwd; chroot / true")
        assert out(j, "id -u", user="late") == "9\n"
        with pytest.raises(jail.ProfileError, match="no user 'absent'"):
            j.run(["true"], user="absent")
    assert (
        sh("touch a; id -un", "task", image=image, image_user="bo", workspace="/").stdout == "bo\n"
    )
    with jail.Jail("task", image=image) as j, pytest.raises(jail.ProfileError, match="--root"):
        j.run(["true"], user="al")


def test_a_jail_is_as_under_a_container_engine(image):
    script = "umask; stat -c %a /tmp /var/tmp /dev/shm /root; httpd -p 127.0.0.1:80 && echo bound"
    command = [*JAIL, "run", "-p", "task", "--image", image, "--as", "al", "sh", "-c", script]
    done = subprocess.run(command, umask=0o077, capture_output=True, text=True)
    assert done.stdout.split() == ["0022", "1777", "1777", "1777", "700", "bound"], done.stderr


LISTING = "stat -c '%n %a %u:%g' /d /d/f /d/l /d/p /home/al /ro"


def test_owners_and_modes_survive_a_fork_and_a_snapshot(image, home):
    with jail.Jail("task", image=image, root=True) as j:
        out(j, "mkdir -p /d /home/al /ro; echo in > /d/f; ln -s f /d/l; mkfifo /d/p; echo r > /d/r")
        out(
            j,
            "chown -h al:team /d /d/[flp] /home/al; chmod 2770 /d; chmod 4311 /d/f; chmod 555 /ro",
        )
        expected = out(j, LISTING)
        with j.fork() as fork:
            assert out(fork, LISTING) == expected
        j.snapshot("kept")
    with jail.Jail("task", image="kept", root=True, mount=[f"{home}/../ws:/d/below"]) as j:
        assert out(j, LISTING) == expected
    # Without root there is one user, who owns every file.
    script = "cat /d/r; touch /d/new /home/al/new; stat -c %u /d/f /d | uniq; id -u"
    first, owner, own = sh(script, "task", image="kept").stdout.split()
    assert (first, owner) == ("r", own)
    subprocess.run([*JAIL, "images", "remove", "kept", image], check=True)
    state = home / ".local/state/jail"
    assert eventually(lambda: not [*state.glob("layers/*"), *state.glob("images/layers/*")])


def test_limits_bind_every_user_together(image):
    with jail.Jail("task", image=image, root=True, processes=20, disk="2M", memory="100M") as j:
        for user in ("al", "bo"):
            j.run(["sh", "-c", "for i in $(seq 15); do sleep 60 >&- 2>&- & done"], user=user)
        assert 15 <= j.usage().processes <= 21
    with jail.Jail("task", image=image, image_user="al", disk="2M", memory="100M") as j:
        mark = marker()
        assert j.run(["sleep", mark], timeout=0.3).status == "timeout" and not sleeping(mark)
        hog = j.run(["sh", "-c", "x=$(head -c 300000000 /dev/zero | tr '\\0' x); sleep 20"])
        assert [denial.target for denial in hog.denials] == ["memory"]
        script = "umask 77; mkdir /tmp/d; head -c 4000000 /dev/zero > /tmp/d/f"
        assert [d.target for d in j.run(["sh", "-c", f"{script}; sleep 20"]).denials] == ["disk"]


def test_a_killed_jail_leaves_no_file_of_another_user(image, ws, home):
    mark = marker()
    script = f"mkdir -m 777 d /d; su al -c 'touch d/f; mkdir -pm 700 /d/e/f'; sleep {mark}"
    options = ["-p", "dev", "--stage", "--image", image, "--root"]
    command = [*JAIL, "run", *options, "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as caller:
        assert eventually(lambda: sleeping(mark))
        caller.kill()
    state = home / ".local/state/jail"
    assert eventually(lambda: not [*state.glob("layers/*"), *state.glob("loans/*")])
    assert [path.stat().st_uid for path in state.glob("stages/**/d/f")] == [os.getuid()]


def test_a_loan_in_format_1_is_ended_by_prune(image, home, cli):
    (state := home / ".local/state/jail").joinpath("loans").mkdir()
    give_to_a_container(left := home / "lent/left", 0o700)
    (state / "loans/0123456789ab").write_text(f'{{"version": 1, "trees": ["{left.parent}"]}}')
    assert cli("prune", "--yes").returncode == 0
    assert left.stat().st_uid == os.getuid() and not os.listdir(state / "loans")


def test_what_a_container_makes_in_a_grant_keeps_its_owner(image, ws):
    with jail.Jail("dev", image=image, root=True) as j, rights.as_root() as container:
        script = "cd $0; mkdir -m 700 volume; touch volume/data log; chown -R 5:5 volume log"
        assert container.run("sh", "-ec", script, str(ws)).returncode == 0
        theirs = (ws / "log").stat().st_uid
        assert out(j, "stat -c %u volume/data") == "5\n"
    assert (ws / "log").stat().st_uid == (ws / "volume").stat().st_uid == theirs != os.getuid()
    rights.remove(str(ws / "volume"), rights.tools())


def test_a_shared_home_becomes_the_users_when_its_last_jail_ends(image, home):
    options = {"image": image, "root": True, "home": "shared"}
    with jail.Jail("task", **options) as first, jail.Jail("task", **options) as second:
        out(second, "chmod 777 ~; su al -c 'touch /home/jail/data'")
        first.close()
        assert out(second, "stat -c %u ~/data") == "1000\n"
    assert [path.stat().st_uid for path in home.rglob("homes/**/data")] == [os.getuid()]


def test_a_lasting_home_is_refused_where_it_would_keep_nothing(image):
    options = {"image": image, "home": "kept"}
    with pytest.raises(jail.ProfileError, match="--home private"):
        sh("true", "task", image_user="al", **options)
    as_hinted = sh("id -un", "task", image_user="al", **options | {"home": "private"})
    assert as_hinted.stdout == "al\n"
    sh("echo saved > ~/f", "task", image_user="root", **options)
    assert sh("cat ~/f", "task", root=True, **options).stdout == "saved\n"


def test_another_user_is_told_why_it_cannot_write_the_workspace(image):
    denied = sh("touch new", image=image, image_user="al")
    assert any("leave out --as" in warning for warning in denied.warnings)
    assert sh("touch new", image=image).exit_code == 0


def test_a_file_that_undo_could_not_bring_back_is_held_or_named(image, ws, cli, ordinary_user):
    options = {"image": image, "root": True}
    sh("mkdir -m 777 d; su al -c 'umask 77; echo only | tee d/gone d/changed'", **options)
    (ws / "own").touch(0)
    result = sh("rm -f d/gone own README.md; echo new > d/changed", stage=True, **options)
    done = jail.Stage(result.stage).apply()
    assert [change.path for change in done.applied] == ["README.md"]
    assert {change.path for change, why in done.left if "may not read" in why} == {
        *("d/gone", "d/changed", "own")
    }
    assert sh("cat d/gone d/changed own", **options).stdout == "only\nonly\n"
    for _ in range(2):
        said = " ".join(sh("true", checkpoint=True).warnings)
        assert "cannot bring back" in said and "d/gone" in said and "own" in said


def give_to_a_container(directory, mode):
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(mode)
    with rights.as_root() as container:
        assert container.run("chown", "5:5", str(directory)).returncode == 0


@pytest.fixture
def ordinary_user():
    if os.getuid() == 0:
        pytest.skip("root can read and delete every file")


@pytest.mark.parametrize("mode", [0o1777, 0o755])
def test_a_directory_of_another_user_cannot_be_granted(image, ws, tmp_path, ordinary_user, mode):
    (shared := tmp_path / "shared").mkdir()
    shared.chmod(0o1777)
    assert sh(f"su al -c 'touch {shared}/f'", image=image, root=True, write=[shared]).exit_code == 0
    (shared / "f").unlink()
    give_to_a_container(shared, mode)
    with pytest.raises(jail.ProfileError, match=r"not yours; .* or grant this one read-only"):
        sh("true", image=image, root=True, write=[shared])
    assert sh(f"ls {shared}", image=image, root=True, read=[shared]).exit_code == 0


@pytest.mark.parametrize("is_repository", [True, False])
def test_one_inside_a_dot_git_gets_no_file(image, ws, ordinary_user, is_repository):
    """The search leaves `.git` out, since no command writes to the host's."""
    if is_repository:
        git("init", "-q", "inner")
    give_to_a_container(theirs := ws / "inner/.git/theirs", 0o1777)
    script = "mkdir -m 1777 mine inner/.git/theirs; su al -c 'touch mine/f inner/.git/theirs/f'"
    sh(script, image=image, root=True)
    assert os.listdir(ws / "mine") == ["f"] and os.listdir(theirs) == []


@pytest.mark.parametrize("mode", [0o1777, 0o755])
@pytest.mark.parametrize("place", ["ws", "write", "mount"])
def test_one_inside_a_grant_is_read_only(image, ws, tmp_path, ordinary_user, mode, place):
    top = ws if place == "ws" else tmp_path / "granted"
    give_to_a_container(top / "a/node_modules/theirs", mode)
    grant = {"ws": {}, "write": {"write": [top]}, "mount": {"mount": [f"{top}:/data:rw"]}}[place]
    inside = "/data" if place == "mount" else "." if place == "ws" else top
    script = f"""cd {inside}/a/node_modules; mkdir -m 1777 mine
        su al -c 'touch mine/f theirs/f'; touch theirs/g; chmod 1777 theirs"""
    result = sh(script, image=image, root=True, **grant)
    assert result.stderr.count("Read-only file system") == 3
    assert sum("theirs is read-only in this jail" in w for w in result.warnings) == 1
    assert (top / "a/node_modules/mine/f").exists()
    shutil.rmtree(top / "a")


def test_so_is_one_that_the_host_makes_while_the_jail_is_open(image, ws, ordinary_user):
    with jail.Jail("dev", image=image, root=True) as j:
        (ws / "a/early").mkdir(parents=True)
        out(j, "touch a/early/f; rm a/early/f")
        give_to_a_container(ws / "a/early", 0o1777)
        assert "Read-only" in j.run(["touch", "a/early/f"], text=True).stderr
        waiting = j.spawn(["sh", "-c", "until grep -q a/b/late /proc/mounts; do sleep .1; done"])
        give_to_a_container(ws / "a/b/late", 0o1777)
        assert waiting.wait() == 0
    shutil.rmtree(ws / "a")


def test_an_earlier_jail_cannot_hide_one_behind_a_mode(image, ws, tmp_path, ordinary_user):
    give_to_a_container((top := tmp_path / "granted") / "a/theirs", 0o1777)
    options = {"image": image, "root": True, "write": [top]}
    with jail.Jail("dev", **options) as j:
        out(j, f"cd {top}; mkdir b; chmod 0 a b")
        out(j, f"cd {top}; chmod 700 b; touch b/f")
    script = f"cd {top}; chmod 755 a; su al -c 'touch a/theirs/f'"
    later = [*JAIL, "run", "-p", "dev", "--image", image, "--root", "--write", top]
    subprocess.run([*later, "sh", "-c", script], stdin=subprocess.DEVNULL, capture_output=True)
    (top / "a").chmod(0o755)
    assert os.listdir(top / "a/theirs") == []


def test_nor_below_a_path_that_is_too_long_to_search(image, ws, tmp_path, ordinary_user):
    give_to_a_container((top := tmp_path / "granted") / "a/theirs", 0o1777)
    name, depth = "d" * 100, (3900 - len(str(top))) // 101
    deep = "/".join([name] * depth)
    sh(f"cd {top}; mkdir -p {deep}; mv a {deep}", write=[top], check=True)
    script = f"cd {top}; touch beside; su al -c 'touch {deep}/a/theirs/f'"
    result = sh(script, image=image, root=True, write=[top])
    assert "Read-only" in result.stderr and (top / "beside").exists()
    assert os.listdir(top / deep / "a/theirs") == []


@pytest.mark.parametrize(
    ("mode", "acl", "is_unsafe"),
    [
        (0o755, None, False),
        (0o775, None, False),
        (0o777, None, False),
        (0o700, None, False),
        (0o1777, None, True),
        (0o711, None, True),
        (0o755, "u:200005:rwx", True),
    ],
)
def test_which_directories_of_the_hosts_other_users_are_unsafe(mode, acl, is_unsafe):
    if os.getuid():
        pytest.skip("only root can make another account's directory")
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, mode)
        if acl:
            subprocess.run([images.program("setfacl"), "-m", acl, directory], check=True)
        if (child := os.fork()) == 0:
            os.setgroups([])
            os.setgid(12345)
            os.setuid(12345)
            os._exit(foreign.is_unsafe(directory, IdMaps("", "", 200000, 200000, 65536)))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == is_unsafe


def test_a_default_acl_of_the_hosts_reaches_no_image(home):
    images.subordinate_ids()
    subprocess.run([images.program("setfacl"), "-dm", "u:12345:rwx", home], check=True)
    with jail.Jail("task", image=images.tiny(), root=True) as j:
        assert out(j, "umask 77; touch /new; stat -c %a /new") == "600\n"
        layers = j.snapshot("kept").layers
    assert not [name for top in layers for name in os.listxattr(top) if "acl" in name]


def test_changed_subordinate_ids_are_refused(image, monkeypatch):
    with jail.Jail("task", image=image, root=True) as j:
        out(j, "chown al /root")
        digest = j.snapshot("owned").digest
    assert sh("stat -c %U /root", "task", image="owned", root=True).stdout == "al\n"
    moved = (maps := images.subordinate_ids())._replace(first_uid=maps.first_uid + 1)
    monkeypatch.setattr(subordinate, "find", lambda _: moved)
    with pytest.raises(jail.SetupError, match="image owned was stored with other subordinate ids"):
        sh("true", "task", image=digest, image_user="al")


# As a container manager does it: with root's right to load a filter, and so without no_new_privs.
HOLD_THE_LISTENER = """
import subprocess, sys
from jail.linux import seccomp
seccomp.load(seccomp.ALLOW_ALL, seccomp.NEW_LISTENER)
sys.exit(subprocess.call(sys.argv[1:]))
"""


def test_where_a_container_manager_has_the_listener_other_users_get_no_grant(image, cli):
    if os.getuid():
        pytest.skip("only root can load a filter and still run newuidmap")
    under, words = [sys.executable, "-c", HOLD_THE_LISTENER], ("--image", image, "--as", "al", "id")
    assert "uid=1000" in cli("run", "-p", "task", *words, under=under).stdout
    refused = cli("run", "-p", "dev", *words, under=under)
    assert refused.returncode == 125 and "holds the seccomp listener" in refused.stderr


def test_doctors_fix_gives_real_users(cli, tmp_path):
    if os.getuid():
        pytest.skip("the fix needs root")
    subprocess.run(["cp", "-a", "/etc", tmp_path / "etc"], check=True)
    for name in ("subuid", "subgid"):
        (tmp_path / "etc" / name).write_text("another:100000:65536\n")
    under = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        f'mount --bind {tmp_path}/etc /etc && exec "$@"',
        "-",
    ]
    fix = re.search(r"`sudo (usermod .*)`", cli("doctor", under=under).stdout)[1]
    subprocess.run([*under, *fix.split()], check=True, env={"PATH": "/usr/sbin:/usr/bin:/bin"})
    assert "subordinate ids" in (after := cli("doctor", under=under).stdout)
    assert re.search(r"ok +users", after)


def test_a_stage_and_a_home_get_no_file_of_another_user(image, ws, home):
    script = "chmod 755 ~; mkdir -pm 777 d/e ~/d; su al -c 'umask 77; touch d/e/f /home/jail/d/f'"
    result = sh(script, image=image, root=True, stage=True, home="kept")
    assert result.exit_code == 0
    assert {uid for uid, _ in owners(home / ".local/state/jail")} == {os.getuid()}
    subprocess.run([*JAIL, "apply", "--yes", result.stage], check=True)
    assert (ws / "d/e/f").exists()


@pytest.mark.parametrize("is_named", [False, True])
def test_a_repository_with_another_users_files_runs_nothing_on_the_host(image, ws, is_named):
    script = """mkdir -pm 777 r/.git r/.git/objects r/.git/refs r/.git/hooks; cd r/.git
        echo 'ref: refs/heads/main' > HEAD; su al -c 'umask 77
        printf "[core]\\nfsmonitor=touch ran\\n" > config
        echo touch ran > hooks/pre-commit; chmod +x hooks/pre-commit'"""
    options = {"image": image, "root": True}
    opened = jail.Jail.start("n", "dev", **options) if is_named else jail.Jail("dev", **options)
    with contextlib.suppress(jail.SetupError):
        opened.run(["sh", "-ec", script])
        opened.run(["sleep", "1.5"])
    opened.stop()
    assert (ws / "r").exists()
    for words in (
        ["status"],
        ["-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "--allow-empty", "-mx"],
    ):
        subprocess.run(["git", "-C", "r", *words], capture_output=True)
    assert not list(ws.rglob("ran"))
    assert sh("echo later", image=image, root=True).stdout == sh("echo later").stdout == "later\n"


def test_without_subordinate_ids_nothing_pretends(tmp_path):
    if os.getuid() == 0:  # Root needs no set-uid program, so take the programs away.
        hidden = [*OTHER_HOST, "--ro-bind", "/dev/null", "/usr/bin/newuidmap"]
    command = [*hidden, *JAIL] if os.getuid() == 0 else ONE_USER

    def run(*words):
        return subprocess.run([*command, *words], capture_output=True, text=True)

    root = images.tiny_tree(tmp_path / "root")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nal:x:9:9::/:/bin/sh\n")
    assert run("images", "import", root, "--name", "one").returncode == 0
    on_it = ("run", "-p", "task", "--image", "one")
    script = "su root -c 'id -u'; su al -c id; chown 0 /absent || chown al /etc/passwd"
    done = run(*on_it, "--root", "sh", "-c", script)
    assert (done.stdout, done.returncode) == ("0\n", 1) and "only user" in done.stderr
    assert "cannot act as al" in run(*on_it, "--as", "al", "id").stderr
    assert "gap      users" in run("doctor").stdout


def test_covers_that_come_back_hold_against_it(ws):
    (ws / "config").mkdir()
    (ws / "config/key").write_text("canary")
    with jail.Jail("dev", image=images.tiny(), root=True, hide=["config/key"]) as j:
        (ws / "config").rename(ws / "old")
        (ws / "config").mkdir()
        (ws / "config/key").write_text("canary")
        assert eventually(lambda: "denied" in j.run(["cat", "config/key"], text=True).stderr)
        assert b".pins/stack" in j.run(["cat", "/proc/self/mounts"]).stdout
        script = "find /dev/.pins -mindepth 2; touch /dev/.pins/stack/x || mv config c"
        result = j.run(["sh", "-c", script], text=True)
        assert result.stdout == "" and "Read-only" in result.stderr and result.exit_code != 0


def test_it_can_set_no_file_capability_if_it_can_write_the_hosts_files(ws):
    source = """#include <sys/xattr.h>
        int main(int n, char **v) { int cap[5] = {0x2000001, 2};
        return setxattr(v[1], v[2], cap, sizeof cap, 0); }"""
    compiler = [images.program("musl-gcc"), "-static", "-xc", "-", "-o", ws / "mark"]
    subprocess.run(compiler, input=source, text=True, check=True)
    with jail.Jail("dev", image=images.tiny(), root=True) as j:
        for path in ("README.md", "/etc/os-release"):
            assert j.run(["./mark", path, "security.capability"]).exit_code == 255
            assert j.run(["./mark", path, "user.harmless"]).exit_code == 0
    with jail.Jail("task", image="tiny", root=True) as j:
        j.upload(ws / "mark", "/mark")
        assert j.run(["/mark", "/etc/os-release", "security.capability"]).exit_code == 0
    assert os.listxattr(ws / "README.md") == ["user.harmless"]


def test_root_needs_an_image():
    with pytest.raises(jail.ProfileError, match="only with an image"):
        sh("true", root=True)


def test_verify_covers_an_image_and_its_root():
    images.subordinate_ids()
    report = jail.verify("task", image=images.shell_less(), root=True)
    # On a busy machine, the control for the CPU limit may get too little.
    doubtful = [c for c in report.checks if c.verdict not in ("held", "granted")]
    assert [check for check in doubtful if check.id != "limit.cpus"] == []
    verdicts = {check.id: (check.verdict, check.control) for check in report.checks}
    for name in (
        *("image.change", "image.load", "import.link", "fork.link", "fork.shared"),
        *(
            "root.cover",
            "root.set-id",
            "root.capability",
            "root.chown",
            "root.mkdir",
        ),
    ):
        assert verdicts[name] == ("held", "it worked")
    assert verdicts["privilege.effective"][0] == "held"
    assert verdicts["privilege.root"][0] == "granted"


def test_a_profile_can_require_real_users(image, profile):
    policy = profile('require = ["users"]', "task")
    assert sh("true", policy, image=image, root=True).enforced["users"] == "real"
    with pytest.raises(jail.SetupError, match="requires users"):
        sh("true", policy, image=image)
