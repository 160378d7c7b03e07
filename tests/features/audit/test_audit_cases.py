"""The audit log with awkward records and awkward timing."""

import fcntl

import pytest
from support import sh

import jail
from jail.features.audit.storage import log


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
        if operation & fcntl.LOCK_EX:
            raise KeyboardInterrupt

    flock, writer = fcntl.flock, log.Log(str(path.parent.parent))
    monkeypatch.setattr(fcntl, "flock", interrupted)
    with pytest.raises(KeyboardInterrupt):
        writer.append(log.fields(action="test"))
    with open(path.parent / "head") as head:
        flock(head, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("text", ["2026", "0800", "1M", "none", "202612250800", "20261399"])
def test_an_ambiguous_time_is_refused(cli, text):
    done = cli("audit", "show", "--since", text)
    assert done.returncode == 125 and "such as" in done.stderr


def test_a_date_is_read_as_a_date(cli):
    sh("true")
    for option, text, lines in [
        ("--since", "29991225", 0),
        ("--until", "29991225T0800", 2),
        ("--since", "0800-01-01", 2),
        ("--since", "30m", 2),
    ]:
        done = cli("audit", "show", option, text)
        assert (done.returncode, len(done.stdout.splitlines())) == (0, lines), text
