"""The audit log with awkward records and awkward timing."""

import fcntl

import pytest
from support import sh

import jail
from jail.audit import log


@pytest.fixture
def path(home):
    return home / ".local/state/jail/audit/audit.jsonl"


def test_no_field_gives_a_variable_away(path):
    with jail.Jail("dev", env={"USER_": "robot", "LOGIN": "robot:canary", "KEY": "canary-2"}) as j:
        j.run(["sh", "-c", "echo $LOGIN; mkdir $KEY"])
        j.run(["true"], cwd="canary-2")
        j.run(["sh", "-c", "echo $B"], env={"A": "some", "B": "some-canary"})
        with pytest.raises(jail.DeniedError):
            j.write_file("/usr/canary-2", b"")
    assert "canary" not in path.read_text()


def test_an_edited_version_is_named_as_an_edit(cli, path):
    sh("true")
    path.write_text(path.read_text().replace('"version":1', '"version":2', 1))
    done = cli("audit", "check")
    assert done.returncode == 1 and "record 1 was edited" in done.stdout


def test_an_interrupt_does_not_leave_the_log_locked(path, monkeypatch):
    def interrupted(fd, operation):
        flock(fd, operation)
        if operation == fcntl.LOCK_EX:
            raise KeyboardInterrupt

    flock, writer = fcntl.flock, log.Log(str(path.parent.parent))
    monkeypatch.setattr(fcntl, "flock", interrupted)
    with pytest.raises(KeyboardInterrupt):
        writer.append(log.fields(action="test"))
    with open(path.parent / "head") as head:
        flock(head, fcntl.LOCK_EX | fcntl.LOCK_NB)
