"""`harbor run` scores tasks in jails as under rootless podman, from their Dockerfiles alone."""

import os
from pathlib import Path
from typing import NamedTuple

import harbor_runs
import images
import only_loopback
import pytest
from support import need

from jail.features.images.storage import rights

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


class Task(NamedTuple):
    dockerfile: str
    solution: str
    mistake: tuple[str, str]  # The wrong solution has the second in place of the first.
    check: str
    settings: str = ""
    files: tuple[tuple[str, str], ...] = ()


TASKS = {
    "nginx": Task(
        "RUN rm /var/www/html/*\nWORKDIR /var/www/html",
        "echo hello >index.html; chmod 644 index.html; nginx",
        ("644", "600"),  # Only root could read it, and the workers are www-data.
        'test "$(curl -fsS http://localhost/)" = hello',
    ),
    "git-over-ssh": Task(
        "RUN useradd -m -p '*' git && ssh-keygen -q -N '' -t ed25519 -f /root/.ssh/id_ed25519",
        """
        install -D -m 644 /root/.ssh/id_ed25519.pub /home/git/.ssh/authorized_keys
        git init -q --bare /srv/app.git; chown -R git /srv/app.git
        service ssh start
        """,
        ("chown -R git", "chown -R root"),
        """
        set -e; export GIT_SSH_COMMAND='ssh -o StrictHostKeyChecking=no -o BatchMode=yes'
        git clone git@localhost:/srv/app.git /tmp/app; cd /tmp/app
        git -c user.name=a -c user.email=a@example.com commit --allow-empty -m first
        git push origin HEAD
        """,
    ),
    "postgresql": Task(
        "RUN useradd clerk\nCOPY --chown=postgres --chmod=600 stock.sql /srv/",
        """
        service postgresql start
        su postgres -c 'psql -f /srv/stock.sql -c "grant select on stock to clerk"'
        """,
        ("grant select", "grant insert"),
        """test "$(su clerk -c 'psql -At postgres -c "select sum(n) from stock"')" = 42""",
        files=(
            (
                "environment/stock.sql",
                "create role clerk login; create table stock as select 6 n union select 36;",
            ),
        ),
    ),
    "acl": Task(
        "RUN useradd al && useradd bo && useradd cy && mkdir -m 700 /srv/team",
        "setfacl -m u:al:rwx,u:bo:rwx,d:u:al:rwx,d:u:bo:rwx /srv/team",
        ("-m u:al:rwx,u:bo:rwx,", "-m o::rwx,"),
        """
        su al -c 'echo a >/srv/team/note' && su bo -c 'echo b >>/srv/team/note' &&
            ! su cy -c 'ls /srv/team'
        """,
    ),
    "user": Task(
        "RUN useradd -m dev && install -d -o dev /srv/own\nUSER dev\nWORKDIR /srv/own",
        "echo 42 >answer",
        (">answer", ">/srv/answer"),  # Root could.
        'test "$(id -un) $HOME $(cat /srv/answer /srv/own/answer)" = "dev /home/dev 42"',
    ),
    "tmp": Task(
        "COPY numbers /tmp/fixtures/\nRUN echo 7 >/var/tmp/factor\nWORKDIR /tmp/fixtures",
        "echo $((($(paste -sd+ numbers)) * $(cat /var/tmp/factor))) >/tmp/answer",
        ("paste -sd+", "tail -n1"),
        'test "$(cat /tmp/answer) $(stat -c %a /tmp) $(umask)" = "42 1777 0022"',
        files=(("environment/numbers", "1\n2\n3\n"),),
    ),
    "entry-point": Task(
        'ENV ANSWER=42\nCOPY start /\nENTRYPOINT ["sh", "/start"]\nCMD ["false"]',
        "curl -fsS http://localhost/answer >/answer",
        ("/answer >", "/question >"),
        'test "$(cat /answer)" = 42',
        '[environment.healthcheck]\ncommand = "curl -s http://localhost/"\n'
        "interval_sec = 1\nretries = 20",
        (("environment/start", 'echo $ANSWER >/var/www/html/answer; nginx; exec "$@"'),),
    ),
    "sudo": Task(
        "RUN useradd -m agent && useradd judge"
        " && echo 'agent ALL=(root) NOPASSWD: /usr/bin/tee /etc/motd' >/etc/sudoers.d/agent",
        "echo welcome | sudo -n tee /etc/motd",
        ("sudo -n ", ""),
        'test "$(id -un) $(cat /etc/motd)" = "judge welcome"',
        '[agent]\nuser = "agent"\n[verifier]\nuser = "judge"',
    ),
    "strace": Task(
        "RUN printf '#!/bin/sh\\ntest -e /etc/hidden.conf\\n' >/bin/app && chmod +x /bin/app",
        """touch "$(strace -f -e trace=file app 2>&1 | grep -o '/etc/[a-z]*.conf')" """,
        ("trace=file", "trace=network"),
        "app",
    ),
}


@pytest.fixture
def servers(home, monkeypatch):
    only_loopback.prefix()
    images.program("podman")
    tarball = os.environ.get("TEST_SERVERS_TARBALL")
    need(tarball, "TEST_SERVERS_TARBALL, from `tests/debian-tarball.sh FILE --servers`")
    monkeypatch.setenv("PYTHONPATH", str(Path(harbor_runs.__file__).parent))
    done = harbor_runs.offline("jail", "images", "import", tarball, "--name", "servers")
    assert done.returncode == 0, done.stderr
    yield
    with rights.as_root() as root:
        root.run("rm", "-rf", str(home))


def test_right_and_wrong_solutions_score_as_under_podman(servers):
    expected = {}
    for name, task in TASKS.items():
        files = {"environment/Dockerfile": f"FROM servers\n{task.dockerfile}\n", **dict(task.files)}
        for reward, solution in enumerate([task.solution.replace(*task.mistake), task.solution]):
            harbor_runs.write_task(f"{name}-{reward}", solution, task.check, task.settings, files)
            expected[f"{name}-{reward}"] = reward
    assert harbor_runs.outcomes(environment="harbor_podman:PodmanEnvironment") == expected
    assert harbor_runs.outcomes() == expected
    assert harbor_runs.builds() == len(TASKS)
