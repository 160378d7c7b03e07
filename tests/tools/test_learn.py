import subprocess
import tomllib

import pytest
from support import JAIL, PYTHON


def learn(cli, *arguments):
    done = cli("learn", *arguments)
    assert done.returncode == 0, done.stderr
    return tomllib.loads(done.stdout), done


def test_repeating_it_arrives_at_a_profile_that_works(cli, ws, home, secret, serve, tmp_path):
    server = serve()
    (home / "data.txt").write_text("data")
    (ws / "out").mkdir()
    script = f"set -e; cat ~/data.txt {secret} > out/copy; id -u; curl -sf {server.url}/hello"
    name = "reader"
    for round_number in range(10):
        document, done = learn(cli, "-p", name, "sh", "-c", script)
        if "nothing to add" in done.stderr:
            break
        (name := tmp_path / f"{round_number}.toml").write_text(done.stdout)
    assert cli("run", "-p", name, "sh", "-c", script).stdout.endswith("hello")
    assert document.pop("extends") == "reader" and document.pop("version") == 1
    added = {f"{table}.{key}": keys[key] for table, keys in document.items() for key in keys}
    assert {"~/data.txt", str(secret)} <= set(added.pop("files.read"))
    assert added == {
        "exec.allow": ["sh" if "sh" in added["exec.allow"] else "dash", "id", "curl"],
        "exec.spawn": True,
        "files.write": ["out"],
        "network.allow": [server.host],
    }


def test_a_learned_profile_keeps_a_parent_that_lies_beside_it(cli, ws):
    (ws / "base.toml").write_text('extends = "dev"')
    (ws / "p.toml").write_text(learn(cli, "true")[1].stdout.replace("reader", "./base.toml"))
    assert learn(cli, "-p", "p.toml", "true")[0]["extends"] == str(ws / "base.toml")


def test_it_will_not_print_into_the_profile_that_it_reads(ws):
    (ws / "p.toml").write_text('extends = "dev"\n')
    with (ws / "p.toml").open("a") as output:
        done = subprocess.run(
            [*JAIL, "learn", "-p", "p.toml", "true"], stdout=output, stderr=subprocess.PIPE
        )
    assert done.returncode == 125 and b"new one" in done.stderr
    assert (ws / "p.toml").read_text() == 'extends = "dev"\n'


@pytest.mark.parametrize("route", ["", "--noproxy '*'"], ids=["proxy", "gateway"])
def test_hosts_are_suggested_with_their_ports(cli, route):
    """Nothing is allowed, so nothing leaves the jail."""
    urls = "https://a.test http://b.test:8080 http://192.0.2.7:81"
    document, _ = learn(cli, "-p", "dev", "sh", "-c", f"curl -s {route} {urls}")
    assert document["network"] == {"allow": ["192.0.2.7:81", "a.test:443", "b.test:8080"]}


def test_of_loopback_ports_only_the_hosts_servers_are_suggested(cli, serve):
    hosts, both = serve(), serve()
    code = f"""import socket
with socket.create_server(("127.0.0.1", {both.port})):
    print([socket.socket().connect_ex(("localhost", p)) for p in ({hosts.port}, {both.port}, 9)])"""
    document, done = learn(cli, "-p", "dev", PYTHON, "-Ic", code)
    assert document["network"] == {"allow": [hosts.host]} and "[111, 0, 111]" in done.stderr


def test_it_grants_nothing_and_flags_secrets(cli, ws, home, secret):
    (home / ".ssh").mkdir()
    for path in (home / ".ssh/id_rsa", ws / ".env", home / "# evil\n[exec]"):
        path.write_text("canary")
    script = f"cat ~/.ssh/id_rsa {home}/.ssh/id_rsa .env {secret} '{home}/# evil\n[exec]'"
    script += f"; echo > {home}/new"
    document, done = learn(
        cli, "-p", "dev", "sh", "-c", script + "; echo x > /tmp/own; cat /tmp/own"
    )
    assert "canary" not in done.stdout + done.stderr and not (home / "new").exists()
    assert document == {
        "version": 1,
        "extends": "dev",
        "files": {"read": ["~/# evil\n[exec]", str(secret)]},
    }
    assert all(words in done.stdout for words in (".ssh is a secret", "secret file", "whole home"))


def test_syscalls_and_options_are_carried_and_guards_still_hold(cli):
    code = (
        "import ctypes, os; ctypes.CDLL(None).vmsplice(-1, 0, 0, 0); os.chmod('README.md', 0o4755)"
    )
    document, done = learn(cli, "-p", "dev", "--memory", "1G", PYTHON, "-Ic", code)
    assert document["syscalls"] == {"allow": ["vmsplice"]} and document["limits"] == {
        "memory": "1G"
    }
    assert "PermissionError" in done.stderr


@pytest.mark.parametrize("command", ["ln README.md out/new", "mkfifo out/new", "touch -c out"])
def test_links_pipes_and_times_are_writes_too(cli, ws, command):
    (ws / "out").mkdir()
    document, _ = learn(cli, "--allow-exec", command.split()[0], *command.split())
    assert document["files"] == {"write": ["out"]}


def test_nothing_is_left_out_in_silence(cli, secret):
    (odd := secret.parent / "\udcff").touch()
    document, done = learn(cli, "--env", "CI", "--env", "TOKEN=canary", "cat", odd)
    assert document["env"] == {"keep": ["CI"]} and "canary" not in done.stdout
    assert "--env TOKEN" in done.stdout and "is not UTF-8" in done.stdout
