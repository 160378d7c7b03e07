import json
import os
import socket
import subprocess

import pytest
from support import JAIL, PYTHON

import jail


def test_the_headline_examples(cli, ws, home):
    (home / ".ssh").mkdir()
    (home / ".ssh/id_ed25519").write_text("canary")
    assert cli("run", "--", "grep", "-r", "TODO", ".").stdout == "./README.md:TODO: write\n"
    refused = cli("run", "--", "rm", "-rf", ".")
    assert refused.returncode == 126 and "allowlist" in refused.stderr
    assert "Read-only" in cli("run", "--allow-exec", "rm", "--", "rm", "README.md").stderr
    assert "canary" not in cli("run", "-p", "dev", "--", "sh", "-c", "cat ~/.ssh/*; env").stdout
    assert cli("run", "-p", "dev", "--timeout", "1s", "--", "sleep", "9").returncode == 124


def test_arguments_and_streams_pass_byte_for_byte(cli):
    odd = [
        b"\xff\xfe",
        b"",
        b"a b\n",
        b"--",
        b"--json",
        b"$HOME",
        b"*",
        "é".encode(),
        b"x" * 100_000,
    ]
    assert cli("run", "--", "printf", "%s|", *odd, text=False).stdout == b"|".join(odd) + b"|"
    data = bytes(range(256)) * 4096
    assert cli("run", "cat", input=data, text=False).stdout == data


def test_exit_statuses(cli):
    assert cli("run", "-p", "dev", "sh", "-c", "exit 42").returncode == 42
    assert cli("run", "-p", "dev", "sh", "-c", "kill -TERM $$").returncode == 143
    missing = cli("run", "no-such-program")
    assert (missing.returncode, missing.stderr) == (127, "jail: no-such-program: not found\n")


def test_merged_streams_keep_their_order():
    script = "for i in 1 2 3 4 5 6 7 8; do echo o; echo e >&2; done"
    command = [*JAIL, "run", "-p", "dev", "sh", "-c", script]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT) == b"o\ne\n" * 8


def test_unread_input_stays_for_the_next_reader(cli, tmp_path):
    (tmp_path / "lines").write_text("one\ntwo\n")
    with open(tmp_path / "lines", "rb", buffering=0) as stdin:
        assert cli("run", "-p", "dev", "sh", "-c", "read x; echo $x", stdin=stdin).stdout == "one\n"
        assert stdin.read() == b"two\n"


def test_a_socket_as_stdin(cli):
    ours, theirs = socket.socketpair()
    with theirs:
        with ours:
            ours.send(b"hello")
        assert cli("run", "cat", stdin=theirs).stdout == "hello"


def test_json_is_one_result(cli):
    done = cli("run", "--json", "-p", "dev", "sh", "-c", r"printf '\377a'; echo e >&2; exit 3")
    result = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (3, "")
    assert (result["stdout"], result["stderr"], result["status"]) == ("\ufffda", "e\n", "exited")
    assert result.keys() == jail.Result.__dataclass_fields__.keys()


def test_dry_run_prints_the_plan_and_changes_nothing(cli, ws, monkeypatch):
    monkeypatch.setenv("TOKEN", "canary")
    done = cli("run", "--dry-run", "-p", "triage", "--env", "TOKEN", "tee", "outbox/x")
    assert done.returncode == 0 and os.listdir(ws) == ["README.md"]
    assert all(word in done.stdout for word in ("--unshare-net", f"{ws}/outbox", "128M", "TOKEN"))
    assert "canary" not in done.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-p", "nosuch"], "no profile named 'nosuch'"),
        (["-p", "missing.toml"], "No such file"),
        (["--read", "missing"], "does not exist"),
        (["-p", "reader", "--allow-exec", "./missing"], "does not exist"),
        (["-w", "missing"], "does not exist"),
        (["-w", "README.md"], "not a directory"),
        (["-w", "/"], "whole filesystem"),
        (["-w", "~"], "home directory"),
        (["-w", ".."], "home directory"),
        (["--read", "/proc"], "kernel"),
        (["--hide", "/proc"], "cannot be hidden"),
        (["--write", "/run"], "runtime directory"),
        (["--timeout", "soon"], "duration"),
        (["--memory", "-1"], "size"),
        (["--cpus", "nan"], "CPUs"),
        (["--env", "=x"], "variable name"),
        (["--no-such-option"], "--no-such-option"),
    ],
)
def test_bad_input_is_one_message_and_125(cli, ws, arguments, words):
    done = cli("run", "-p", "dev", *arguments, "--", "touch", str(ws / "ran"))
    assert done.returncode == 125 and not (ws / "ran").exists()
    assert done.stderr.startswith("jail: ") and done.stderr.count("\n") == 1
    assert words in done.stderr


def test_a_container_socket_is_never_granted(cli):
    with socket.socket(socket.AF_UNIX) as fake:
        fake.bind("docker.sock")
        assert "docker.sock" in cli("run", "true").stderr


def test_no_command_is_bad_usage(cli):
    assert cli("run").returncode == cli("run", "--", "").returncode == 125


@pytest.mark.parametrize("profile", ["reader", "dev"])
def test_why_agrees_with_the_kernel(cli, ws, secret, profile):
    (ws / "hidden").write_text("x")
    (ws / "out").symlink_to(secret)
    options = ["-p", profile, "--hide", "hidden", "--allow-exec", PYTHON]
    paths = ["README.md", "hidden", "out", str(secret), "/etc/passwd", "/etc/shadow", "/dev/null"]
    paths += ["/tmp/new", f"{ws.parent}/new"]
    for action, mode in (("read", "r"), ("write", "a")):
        for path in (each for each in paths if action == "write" or not each.endswith("/new")):
            tried = cli("run", *options, PYTHON, "-Sc", f"open({path!r}, {mode!r})")
            assert cli("why", *options, action, path).returncode == tried.returncode, (action, path)
    for program in ("cat", "id", "/bin/ls", "./README.md", "nosuch"):
        ran = cli("run", *options, program).returncode == 0
        assert (cli("why", *options, "exec", program).returncode == 0) == ran, program


def test_profiles(cli, tmp_path):
    assert {"reader", "triage", "review", "dev"} <= set(cli("profiles", "list").stdout.split())
    (tmp_path / "copy.toml").write_text(shown := cli("profiles", "show", "triage").stdout)
    assert '"tee"' in shown and '"grep"' in shown
    assert cli("profiles", "check", tmp_path / "copy.toml").returncode == 0
    (tmp_path / "copy.toml").write_text("[limits]\nmemroy = 1")
    done = cli("profiles", "check", tmp_path / "copy.toml")
    assert done.returncode == 125 and "limits.memory" in done.stderr


def test_version_and_completion(cli):
    assert cli("--version").stdout == f"jail {jail.__version__}\n"
    asking = {"_JAIL_COMPLETE": "bash_complete", "COMP_WORDS": "jail run -p re", "COMP_CWORD": "3"}
    assert cli(env=os.environ | asking).stdout.split() == ["plain,reader", "plain,review"]


def test_output_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*JAIL, "run", "echo", "hi"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1 and b"No space left" in done.stderr


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams_change_no_status(cli, named, closed):
    under = ["sh", "-c", f'exec "$@" {closed}', "sh"]
    for words, status in [
        ("run -p dev --stage -- touch a", 0),
        ("run -p dev -- false", 1),
        ("start -p dev --name work --idle 1m", 0),
        ("exec work -- false", 1),
        ("stop work", 0),
        ("diff --color always", 0),
        ("apply", 1),
        ("prune --older-than 0", 0),
        ("discard", 0),
        ("audit show --follow --until 0.1s", 0),
        ("images import - --name empty", 125),
        ("--help", 0),
    ]:
        done = cli(*words.split(), under=under)
        assert done.returncode == status and "Traceback" not in done.stderr, (words, done.stderr)


def test_following_ends_if_stdout_was_never_open(cli):
    done = cli("audit", "show", "--follow", under=["sh", "-c", 'exec "$@" >&-', "sh"])
    assert (done.returncode, done.stderr) == (0, "")


def test_a_stdout_that_cannot_be_written_is_one_plain_failure(cli, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    done = cli("stages", under=["sh", "-c", 'exec "$@" >/dev/full', "sh"])
    assert done.returncode == 125 and len(done.stderr.splitlines()) == 1
