"""Every kind of hint and denial is followed as a program would follow it."""

import json
import os
import shlex
import signal
import socket
import typing

import images
import pytest
from support import PYTHON, git, make_repository, py, sh

import jail
from jail.result import HintKind

CASES = {}
CALL = "import ctypes as c; l = c.CDLL(None, use_errno=True); "


def case(*kinds):
    def register(test):
        CASES.update(dict.fromkeys(kinds, test))
        return test

    return register


@pytest.fixture(params=["run", "exec"])
def follow(request, cli, named):
    """The command must fail with `kind`, and succeed with the options that `pick` takes from it."""

    def run(options, command):
        if request.param == "run":
            return json.loads(cli("run", "-p", "dev", "--json", *options, "--", *command).stdout)
        named(*options)
        done = cli("exec", "work", "--json", "--", *command)
        cli("stop", "work")
        return json.loads(done.stdout)

    def check(source, kind, *command, options=(), pick=lambda found: found["fix"]):
        first = run(options, command)
        assert first["exit_code"] != 0
        found = [each for each in first[source] if each["kind"] == kind]
        assert found, first
        second = run([*options, *pick(found[-1])], command)
        assert second["exit_code"] == 0 and not second["hints"], second

    return check


def despite_the_warning(hint):
    assert not hint["fix"] and "warning: " in hint["advice"]
    return shlex.split(hint["advice"].rpartition("grant it with ")[2])


def test_every_kind_has_a_case():
    denials = typing.get_args(typing.get_type_hints(jail.Denial)["kind"])
    assert CASES.keys() == {*typing.get_args(HintKind), *(f"denied {kind}" for kind in denials)}


@case("read", "write", "denied file")
def test_files(follow, secret, ws):
    (data := secret.parent / "my data").touch()
    follow("hints", "read", "cat", data)
    follow("hints", "write", "touch", secret.parent / "new")
    follow("hints", "write", "touch", "new", options=["-p", "reader", "--allow-exec", "touch"])
    follow("denials", "file", "test", "-r", data, options=["--explain"])
    (ws / "link").symlink_to(data)
    follow("hints", "read", "cat", "link")


def test_removing_a_granted_file_blames_the_directory(ws):
    (hint,) = jail.run(["rm", "README.md"], allow_exec=["rm"], write=["README.md"]).hints
    assert hint.target == f"{ws}/README.md" and "use -p dev" in hint.advice
    jail.run(["rm", "README.md"], "dev", check=True)


def test_a_file_in_the_home(follow, home):
    (home / "notes").touch()
    follow("hints", "read", "sh", "-c", "cat ~/notes")


@pytest.mark.parametrize("is_visible", [False, True])
def test_a_socket_of_the_host(follow, public_directory, is_visible):
    code = "import socket, sys; e = socket.socket(1).connect_ex(sys.argv[1]); import os; "
    code += "sys.exit(e and f'socket \"{sys.argv[1]}\" failed: {os.strerror(e)}')"
    options = ["--read", public_directory] if is_visible else []
    with socket.create_server(path := f"{public_directory}/db", family=socket.AF_UNIX):
        command = [PYTHON, "-Ic", code, path]
        if not is_visible or "unix_sockets" in sh("true").enforced:
            follow("hints", "write", *command, options=options, pick=despite_the_warning)


def test_exec_says_where_the_option_goes(named, cli, secret):
    named()
    assert "`jail stop work`" in cli("exec", "work", "cat", secret).stderr
    assert "jail stop" not in cli("exec", "work", "cat", "missing").stderr
    assert "jail stop" not in cli("exec", "work", "--timeout", "0.1s", "sleep", "9").stderr


@pytest.mark.skipif(os.getuid() == 0, reason="root may read everything")
def test_no_grant_is_offered_for_what_the_user_may_not_read(secret):
    secret.chmod(0)
    (hint,) = sh(f"cat {secret}").hints
    assert not hint.fix and "outside the jail either" in hint.advice


def test_words_alone_bring_no_hint():
    with socket.socket() as unused, jail.Jail("dev") as opened:
        unused.bind(("127.0.0.1", 0))
        for line in (
            "FileNotFoundError: [Errno 2] No such file or directory: 'missing'",
            "ModuleNotFoundError: No module named 'missing'",
            "npm error ERESOLVE unable to resolve dependency tree",
            'error: Could not resolve "./missing.js"',
            "app.py:12: connection refused",
            f"connect ECONNREFUSED 127.0.0.1:{unused.getsockname()[1]}",
            "FAILED test_handles SIGSYS",
            "FAILED: expected 'Permission denied (publickey)'",
        ):
            assert not opened.run(["sh", "-c", 'echo "$0" >&2; exit 1', line]).hints, line


def test_explain_does_not_blame_settings_that_jail_brings_in(home, ws):
    make_repository(ws)
    (home / ".config/git").mkdir(parents=True)
    for name in (".gitconfig", ".config/git/config", ".config/git/ignore"):
        (home / name).touch()
    result = sh("git status; git switch missing", explain=True)
    assert result.exit_code != 0 and (result.denials, list(result.hints)) == ([], [])
    assert str(home / ".gitconfig") in sh("cat ~/.gitconfig", explain=True).hints[0].advice


def test_root_on_an_image(follow):
    script = '[ $(id -u) = 0 ] || { echo "you must be root" >&2; exit 1; }'
    follow("hints", "privilege", "sh", "-c", script, options=["--image", images.tiny()])


@case("hidden")
def test_what_is_dangerous_comes_only_with_a_warning(follow, home, ws):
    make_repository(ws)
    (home / ".aws").mkdir()
    (home / ".aws/config").touch()
    (home / ".bashrc").touch()
    warned = {"pick": despite_the_warning}
    follow("hints", "hidden", "cat", home / ".aws/config", **warned)
    follow("hints", "hidden", "touch", home / ".aws/new", **warned)
    follow("hints", "write", "touch", home / ".bashrc", **warned)
    git("config", "core.pager", "./README.md")
    follow("hints", "write", "touch", "README.md", **warned)
    (state,) = sh(f"ls {home}/.local/state/jail").hints
    assert "cannot be granted" in state.advice and not state.fix


@pytest.mark.parametrize("granted", [[], ["shut"]])
def test_a_directory_that_the_user_may_not_list(ws, granted):
    if os.getuid() == 0:
        pytest.skip("root may list every directory")
    (ws / "shut").mkdir(0)
    result = sh("mkdir shut/new", write=granted)
    assert "shut a directory that you may list" in result.hints[0].advice
    assert len(result.warnings) == len(set(result.warnings))
    (ws / "shut").chmod(0o700)
    assert sh("mkdir shut/new", write=granted).exit_code == 0


def test_a_worktree_beside_the_workspace(ws):
    make_repository(ws)
    (hint,) = sh("git worktree add --detach ../x").hints
    assert hint.advice.startswith(f"create {ws.parent}/x on the host")
    (ws.parent / "x").mkdir()
    assert sh("git worktree add --detach ../x", write=[ws.parent / "x"]).exit_code == 0


@case("exec", "denied exec")
def test_programs(follow, home, monkeypatch, tmp_path):
    (tool := home / "tools/lint/run").parent.mkdir(parents=True)
    tool.write_text("#!/bin/sh\n")
    tool.chmod(0o755)
    (home / "links").mkdir()
    (home / "links/lint").symlink_to(tool)
    monkeypatch.setenv("PATH", f"{home}/links:{os.environ['PATH']}")
    (bare := tmp_path / "bare.toml").write_text('extends = "dev"\nfiles.toolchains = false')
    follow("hints", "exec", "lint", options=["-p", str(bare)])
    follow("hints", "exec", "sh", "-c", "lint", options=["-p", str(bare)])
    follow("denials", "exec", "id", options=["-p", "reader"])


@case("port", "denied network")
def test_connections(follow, serve):
    url = serve().url + "/hello"
    follow("hints", "port", "curl", "-sSf", url)
    follow(
        "denials",
        "network",
        "curl",
        "-sSf",
        "--noproxy",
        "",
        url,
        options=["--allow-host", "a.test"],
    )


def test_a_port_with_rules_for_requests_is_not_to_be_forwarded(follow, serve, tmp_path):
    rules = 'extends = "dev"\n[[network.requests]]\nhosts = ["localhost"]\nallow = ["GET /**"]'
    (path := tmp_path / "rules.toml").write_text(rules)
    url = serve().url.replace("127.0.0.1", "localhost") + "/hello"
    follow("hints", "port", "curl", "-sSf", url, options=["-p", str(path)])


@case("host")
def test_names(follow):
    """The jail's own name server answers, and nothing connects."""
    look_up = [PYTHON, "-c", "import socket; socket.getaddrinfo('a.test', 443)"]
    follow("hints", "host", *look_up)
    follow("denials", "network", *look_up, options=["--allow-host", "b.test"])


@case("direct")
def test_without_a_gateway_a_client_is_sent_to_the_proxy(internet, monkeypatch):
    def missing(*_):
        raise FileNotFoundError

    monkeypatch.setattr("jail.linux.netfilter.install", missing)
    server = internet.serve()
    (hint,) = sh(f"curl -sS --noproxy '*' {server.url}/hello", allow_host=[server.host]).hints
    assert (hint.kind, hint.fix) == ("direct", ()) and "$HTTPS_PROXY" in hint.advice
    assert sh(f"curl -sS {server.url}/hello", allow_host=[server.host]).stdout == "hello"


@case("denied syscall", "denied limit")
def test_system_calls_and_limits(follow):
    follow(
        "denials",
        "syscall",
        PYTHON,
        "-Ic",
        CALL + "l.vmsplice(-1, 0, 0, 0); exit(c.get_errno() == 1)",
    )
    follow("denials", "limit", "sleep", "1.1", options=["--timeout", "1s"])


@case("ssh")
def test_ssh_without_keys_or_known_hosts(follow, sshd):
    command = ["ssh", "-oBatchMode=yes", "-p", str(sshd.port), "localhost", "true"]
    follow("hints", "ssh", *command, options=["--allow-host", sshd.address])


def test_ssh_without_the_users_alias(follow, sshd, home):
    (home / ".ssh/config").write_text(f"Host box\nHostName localhost\nPort {sshd.port}\n")
    command = ["ssh", "-oBatchMode=yes", "box", "true"]
    follow("hints", "ssh", *command, options=["--allow-host", sshd.address])


@case("privilege", "sandbox", "abi")
def test_what_cannot_be_granted_says_so():
    scripts = {
        "privilege": "sudo -n true",
        "sandbox": "bwrap --ro-bind / / true; exit 0",
        "abi": f"kill -{signal.SIGSYS:d} $$",
    }
    for kind, script in scripts.items():
        (hint,) = sh(script).hints
        assert (hint.kind, hint.fix) == (kind, ()) and "cannot be granted" in hint.advice
    assert [d.hint for d in sh("unshare -U true").denials] == ["it cannot be granted"]


def test_a_negative_call_number_is_enosys_as_outside():
    assert py(CALL + "print(l.syscall(-2), c.get_errno())").stdout == "-1 38\n"


def test_hints_are_few_and_only_for_the_jails_doing(secret):
    for name in "abcde":
        (secret.parent / name).touch()
    assert len(sh(f"cd /; for n in a b c d e; do cat {secret.parent}/$n; done").hints) == 3
    assert not sh(f"cat {secret}; true").hints
    assert not sh(f"cat missing {secret.parent}/missing").hints


def test_tracing_interrupts_no_call_and_tells_commands_apart(secret):
    code = (
        "import os, signal as s; s.signal(s.SIGALRM, lambda *_: 0); s.setitimer(0, .005, .005)\n"
        "for _ in range(300): os.stat('.')\n"
        "s.setitimer(0, 0)"
    )
    with jail.Jail("dev", explain=True) as opened:
        for _ in range(2):
            assert str(secret) in [d.target for d in opened.run(["cat", secret]).denials]
        ticking = opened.run([PYTHON, "-Ic", code])
        assert ticking.exit_code == 0 and str(secret) not in [d.target for d in ticking.denials]


@pytest.mark.skipif(os.getuid() == 0, reason="root may read and write everything")
@pytest.mark.parametrize("asked", ["read /etc/shadow", "--read /etc write /etc/passwd"])
def test_no_grant_is_offered_for_a_secret_or_read_only_file_beyond_the_user(cli, asked):
    assert "outside the jail either" in cli("why", "-p", "dev", *asked.split()).stdout


def test_a_missing_action_lists_the_choices_in_one_line(cli):
    assert "read, write, exec" in cli("why").stderr


def test_the_owner_of_a_read_only_file_is_told_how_to_grant_it(ws, cli):
    (ws / "README.md").chmod(0o444)
    said = cli("why", "-p", "dev", "--read", "README.md", "write", "README.md").stdout
    assert "grant it with --write" in said
    assert sh("chmod u+w README.md", write=["README.md"]).exit_code == 0
