"""One seeded story of file, user and process operations, in a jail and under rootless podman."""

import difflib
import random
import subprocess
import tempfile
from pathlib import Path

import images
import pytest
from support import JAIL

import jail
from jail.features.images.storage import rights

pytestmark = pytest.mark.slow

SET_UP = """
groupadd team; useradd -m -G team al; useradd -m -G team bo; useradd -m cy
mkdir -m 1777 /srv/open; mkdir -m 2770 /srv/team; chgrp team /srv/team; cp /usr/bin/id /srv/id
"""
LISTING = """
find /srv /tmp /home /var/mail /var/cache/apt /etc/shadow /usr/bin/passwd /usr/bin/chage | sort |
    while read -r p; do stat -c '%N %F %a %u:%g' "$p"; getfacl -pcns "$p"; getcap "$p"; done
"""
USERS = ("root", "root", "al", "bo", "cy")
PLACES = (
    "/srv",
    "/srv/open",
    "/srv/team",
    "/tmp",
    "/home/al",
    "/srv/open/a",
    "/tmp/b",
    "/var/mail",
)
MODES = ("600", "644", "311", "555", "770", "777", "2770", "4755", "2755", "1777", "u+s", "g+s")
STEPS = (
    *("mkdir {p}", "mkdir {p}", "echo x >> {p}", "echo x >> {p}", "cksum {p}", "ls {p}", "rm {p}"),
    *("mv {p} {q}", "cp -a {p} {q}", "ln {p} {q}", "ln -s {p} {q}", "mkfifo {p}.pipe", "rmdir {p}"),
    *("chmod {m} {p}", "chmod {m} {p}", "chown {u} {p}", "chgrp team {p}", "chown -h {u}:{u} {p}"),
    *("setfacl -m u:{u}:rw {p}", "setfacl -d -m g:team:rwx {p}", "setfacl -b {p}"),
    *("install -m {m} /srv/id {p}", "test -f {p} && {p}", "chmod {m} /srv/id; /srv/id"),
    *("chown {u} /srv/id", "/usr/sbin/setcap cap_chown+p {p}", "/usr/sbin/chroot / id"),
    *(
        "su {u} -c id",
        "setpriv --reuid {u} --clear-groups id",
        "umask; id; cd; pwd",
        "passwd -S",
        "echo $USER$LANG$TMPDIR",
    ),
    "kill -0 $(cat /run/{u}.pid) 2>/dev/null",
    "cd /proc/$(cat /run/{u}.pid); ls fd",
    "perl -MSocket -e 'socket(S, 2, 1, 0); bind(S, sockaddr_in(80, INADDR_ANY)) or die'",
)


def story(seed):
    chance, lines = random.Random(seed), [SET_UP, "cd /; exec </dev/null"]

    def acting(user):
        return f"setpriv --reuid {user} --regid {user} --init-groups env HOME=/home/{user}"

    for user in dict.fromkeys(USERS):
        lines.append(f"{acting(user)} sleep 300 >/dev/null 2>&1 & echo $! > /run/{user}.pid")
    for number in range(500):
        p, q = (f"{chance.choice(PLACES)}/{chance.choice('abc')}" for _ in "pq")
        step = chance.choice(STEPS).format(p=p, q=q, m=chance.choice(MODES), u=chance.choice(USERS))
        lines.append(f"{acting(chance.choice(USERS))} sh 2>&1 <<'END'\n{step}\nEND")
        lines.append(f"echo {number} $?")
    return "\n".join([*lines, LISTING])


@pytest.fixture
def podman():
    top = Path(tempfile.mkdtemp())  # podman refuses a long path.
    command = [images.program("podman"), "--root", top / "root", "--runroot", top / "run"]
    command += ["--tmpdir", top / "tmp", "--cgroup-manager=cgroupfs", "--events-backend=none"]
    command += [
        "--runtime",
        images.program("runc"),
    ]  # crun refuses a host with both cgroup versions.

    def run(*words, script=None):
        done = subprocess.run([*command, *words], input=script, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    yield run
    run("system", "migrate")  # Which ends the process that holds its namespace.
    with rights.as_root() as root:
        root.run("rm", "-rf", str(top))


def in_container(podman, image, script):
    words = ["run", "--rm", "-i", "--network=none"]
    words += ["--sysctl=net.ipv4.ip_unprivileged_port_start=0", image]  # As Docker sets it.
    return podman(*words, "sh", "-c", "cat > /story; sh /story", script=script).splitlines()


def in_jail(opened, script):
    return opened.run(
        ["sh", "-c", "cat > /story; sh /story"], input=script, text=True
    ).stdout.splitlines()


@pytest.mark.parametrize("seed", [1, 2])
def test_a_story_ends_as_under_podman(podman, tmp_path, seed):
    podman("import", "-q", images.debian_tarball(), "localhost/debian")
    expected = in_container(podman, "localhost/debian", story(seed))
    with jail.Jail("task", image=images.debian(), root=True) as j:
        found = in_jail(j, story(seed))
        assert found == expected, "\n".join(difflib.unified_diff(expected, found, n=1))
        listed = in_jail(j, LISTING)
        assert any(line.startswith("user:100") for line in listed)
        with j.fork() as fork:
            assert in_jail(fork, LISTING) == listed
        j.snapshot("after")
    subprocess.run([*JAIL, "images", "export", "after", tmp_path / "after.tar"], check=True)
    jail.import_image(tmp_path / "after.tar", "again")
    with jail.Jail("task", image="again", root=True) as again:
        assert in_jail(again, LISTING) == listed
