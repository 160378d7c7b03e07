"""Promise 17: no command without a record, and no silent change to the record."""

import json
import resource
import socket
import subprocess
import sys

import pytest
from support import PROXIED_CURL, PYTHON, py, sh

import jail
from jail.features.audit.storage import alerts, log


@pytest.fixture
def folder(home):
    return home / ".local/state/jail/audit"


@pytest.fixture
def records(folder):
    return lambda: [json.loads(line) for line in (folder / "audit.jsonl").read_text().splitlines()]


def test_a_command_that_cannot_be_recorded_does_not_run(cli, ws, folder):
    def full_disk():
        resource.setrlimit(
            resource.RLIMIT_FSIZE, ((folder / "audit.jsonl").stat().st_size + 9,) * 2
        )

    assert cli("run", "-p", "dev", "touch", "first").returncode == 0
    with jail.Jail() as j:  # The limit binds every file, so it must leave room for the plan.
        while (folder / "audit.jsonl").stat().st_size < 1 << 18:
            j.run(["true"], check=True)
    done = cli("run", "-p", "dev", "touch", "second", preexec_fn=full_disk)
    assert done.returncode == 125 and "audit log" in done.stderr and not (ws / "second").exists()
    assert cli("audit", "check").returncode == 0


def test_a_command_is_recorded_before_it_starts(records, folder):
    with jail.Jail("dev", agent_id="a", task_id="t") as j, j.spawn(["sleep", "60"]):
        (record,) = records()
    expected = {
        "version": 1,
        "action": "command",
        "target": "sleep 60",
        "agent_id": "a",
        "task_id": "t",
    }
    assert record.items() >= expected.items() and record["time"] and record["profile_digest"]
    assert records()[-1]["id"] == record["id"] and records()[-1]["outcome"] == "signaled"
    assert folder.parent.stat().st_mode & 0o777 == 0o700


def test_every_kind_of_event_is_recorded(records, serve, profile):
    allowed, approved, refused = serve(), serve(), serve()
    ask = {"allow_host": [allowed.host], "ask": lambda host, port: port == approved.port}
    urls = [f"{allowed.url}/hello?token=canary", approved.url, refused.url]
    with jail.Jail("dev", stage=True, **ask) as j:
        j.run([*PROXIED_CURL.split(), "-s", *urls])
        j.write_file("note", b"hi")
        with pytest.raises(jail.DeniedError):
            j.read_file("/etc/shadow")
    jail.Stage(j.stage).apply()
    jail.run(["id"])
    sh("rm note; touch new", profile("audit.files = true"))
    assert {(record["action"], record["outcome"]) for record in records()} >= {
        *[("network", "allowed"), ("network", "refused"), ("request", "sent"), ("exec", "refused")],
        *[("approval", "approved"), ("approval", "declined"), ("file.write", "started")],
        *[("file.read", "refused"), ("stage", "added"), ("apply", "added")],
        *[("change", "deleted"), ("change", "added")],
    }
    assert not any("canary" in r["target"] for r in records() if r["action"] == "request")


def test_output_is_capped_optional_and_free_of_variables(records, folder, profile, cli):
    sh("env; seq 100000", env={"TOKEN": "canary-value"})
    kept = records()[-1]["stdout"]
    assert "TOKEN=[$TOKEN]" in kept and kept.endswith("100000\n") and len(kept) < 5000
    cli("run", "--env", "TOKEN=canary-value", "echo", "streamed", "canary-value")
    assert records()[-1]["stdout"] == "streamed [$TOKEN]\n"
    sh("echo hi", profile("audit.output = false"))
    assert "stdout" not in records()[-1] and "canary" not in (folder / "audit.jsonl").read_text()


WRITER = """
import sys
from jail.features.audit.storage import log
log.SEGMENT_BYTES, log.SEGMENTS = 20_000, int(sys.argv[2])
for n in range(300):
    log.shared(sys.argv[1]).append(log.fields(action="test", target=n))
"""


@pytest.mark.parametrize("segments", [100, 3])
def test_many_writers_and_rotation(cli, folder, segments):
    command = [sys.executable, "-c", WRITER, folder.parent, str(segments)]
    assert [p.wait() for p in [subprocess.Popen(command) for _ in range(4)]] == [0] * 4
    said = cli("audit", "check").stdout
    assert said == "ok: 1200 records\n" if segments == 100 else said.startswith("ok")
    assert 2 < len(list(folder.glob("*.jsonl"))) <= segments
    min(folder.glob("audit-*")).unlink()
    assert "removed" in cli("audit", "check").stdout


def rehashed(line):
    line = line.replace(b"true", b"TRUE")
    return line[:-67] + log.digest_of(line) + line[-3:]


@pytest.mark.parametrize(
    ("tamper", "named"),
    [
        (lambda ls: [*ls[:2], ls[2].replace(b"true", b"TRUE"), *ls[3:]], "record 3 was edited"),
        (lambda ls: [*ls[:2], rehashed(ls[2]), *ls[3:]], "record 3 was edited"),
        (lambda ls: [*ls[:5], rehashed(ls[5])], "record 6 was edited"),
        (lambda ls: ls[:2] + ls[3:], "record 3 was removed"),
        (lambda ls: ls[1:], "record 1 was removed"),
        (lambda ls: ls[:4], "records 5 to 6 were removed"),
        (lambda ls: [*ls[:2], b"junk\n", *ls[3:]], "record 3 was removed or destroyed"),
    ],
)
def test_tampering_is_named_even_after_more_is_written(cli, folder, tamper, named):
    with jail.Jail() as j:
        for _ in range(3):
            j.run(["true"])
        path = folder / "audit.jsonl"
        path.write_bytes(b"".join(tamper(path.read_bytes().splitlines(keepends=True))))
        for _ in range(2):
            done = cli("audit", "check")
            assert done.returncode == 1 and named in done.stdout.splitlines()[0]
            j.run(["true"])


def test_a_torn_line_spoils_nothing(cli, folder):
    jail.run(["true"])
    with open(folder / "audit.jsonl", "ab") as file:
        file.write(b'{"version":1,"seq":3,"ti')
    assert cli("audit", "check").returncode == 0
    jail.run(["true"])
    assert cli("audit", "check").stdout == "ok: 4 records, 1 unreadable lines skipped\n"
    assert len(cli("audit", "show", "--json").stdout.splitlines()) == 4


UNSHARE = "import ctypes, time; ctypes.CDLL(None).unshare(-1); time.sleep(%s)"


def test_a_high_risk_event_alerts_while_the_command_runs(cli, monkeypatch):
    def stop(alert):
        seen.append(alert)
        raise KeyboardInterrupt

    seen = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind("journal")
        monkeypatch.setattr(alerts, "JOURNAL", "journal")
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setenv("JOURNAL_STREAM", "1:1")
            py(UNSHARE % 600, agent_id="a\nPRIORITY=0", on_alert=stop)
        assert (seen[0]["action"], seen[0]["target"]) == ("syscall", "unshare")
        assert [row for row in journal.recv(4096).split(b"\n") if row.startswith(b"PRI")] == [
            b"PRIORITY=4"
        ]
    assert (
        "jail: alert: refused unshare" in cli("run", "-p", "dev", PYTHON, "-c", UNSHARE % 0).stderr
    )


def test_a_burst_of_refusals_from_one_agent_alerts():
    seen = []
    for number in range(18):
        jail.run(["id"], agent_id=f"agent-{number % 2}", on_alert=seen.append)
    assert seen == []
    jail.run(["id"], agent_id="agent-0", on_alert=seen.append)
    assert [(alert["action"], alert["agent_id"]) for alert in seen] == [("rate", "agent-0")]


def test_a_burst_of_requests_alerts(serve):
    server, seen = serve(), []
    sh(f"curl -s '{server.url}/hello?[1-300]'", allow_host=[server.host], on_alert=seen.append)
    assert [alert["target"] for alert in seen] == ["of requests"]


def test_a_burst_is_counted_apart_from_any_number_of_other_agents(tmp_path):
    shared = log.Log(str(tmp_path))
    assert [shared.count("busy") for _ in range(3)] == [1, 2, 3]
    assert {shared.count(f"agent-{number}") for number in range(600)} == {1}
    assert shared.count("busy") == 4


def test_a_signal_handler_that_interrupts_a_record_gets_an_error_and_no_hang(monkeypatch, cli):
    refused, read = [], log.Head.read

    def interrupted(fd):
        with pytest.raises(jail.SetupError, match="audit log") as error:
            j.run(["true"])
        refused.append(error)
        return read(fd)

    with jail.Jail() as j:
        monkeypatch.setattr(log.Head, "read", interrupted)
        assert j.run(["true"]).exit_code == 0
    assert len(refused) == 2 and cli("audit", "check").returncode == 0
