"""Promise 14: only named destinations, through the proxy."""

import contextlib
import functools
import itertools
import json
import select
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
from support import PROXIED_CURL, PYTHON, eventually, py, sh
from wire import Wire, head, rest

import jail
from jail.features.network.owner import client_connection, connector, proxy
from jail.tools.verify.egress import _hello

VIA = {
    "http": PROXIED_CURL,
    "connect": f"{PROXIED_CURL} -p",
    "socks": PROXIED_CURL + " -x socks5h://${http_proxy#http://}",
    "gateway": "curl --noproxy '*'",
}

RAW = """
import os, socket, time
def dial():
    return socket.create_connection(("127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2])))
"""


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """No test asks a real name server: every name is this machine."""
    asked, real = [], socket.getaddrinfo

    def resolve(host, *rest, **more):
        asked.append(host)
        return real("127.0.0.1", *rest, **more)

    monkeypatch.setattr(connector.socket, "getaddrinfo", resolve)
    return asked


@pytest.mark.parametrize("via", ["http", "connect", "socks"])
def test_only_named_destinations_are_reached(serve, via):
    allowed, other = serve(), serve()
    script = f"{VIA[via]} -sf {allowed.url}/hello; {VIA[via]} -sf {other.url}/hello"
    result = sh(script, allow_host=[allowed.host])
    assert result.stdout == "hello" and result.exit_code != 0 and other.seen == []
    (denial,) = result.denials
    assert (denial.kind, denial.target) == ("network", other.host)
    assert denial.hint.endswith(f"--allow-host {other.host}")


def test_a_refusal_is_a_403_and_a_line_on_stderr(cli, serve):
    allowed, other = serve(), serve()
    command = [*PROXIED_CURL.split(), "-si", other.url]
    done = cli("run", "-p", "dev", "--allow-host", allowed.host, *command)
    assert "403" in done.stdout.splitlines()[0] and "network.allow" in done.stdout
    assert done.stderr.startswith("jail: ") and f"--allow-host {other.host}" in done.stderr


def test_going_around_the_proxy_reaches_nothing_more(serve):
    allowed, other = serve(), serve()
    script = f"{VIA['gateway']} -s {allowed.url}/hello {other.url}/hello"
    result = sh(script, allow_host=[allowed.host])
    assert (result.stdout, result.exit_code, other.seen) == ("hello", 7, [])


def test_deny_wins_under_every_spelling(serve, profile):
    port = serve().port
    spellings = ["127.0.0.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]", "LOCALHOST."]
    code = (
        RAW
        + f"""
for host in {spellings}:
    (s := dial()).send(f"CONNECT {{host}}:{port} HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n".encode())
    print(s.recv(99).split()[1].decode())
"""
    )
    allow = f'[network]\nallow = ["127.0.0.1:{port}", "localhost:{port}"]\n'
    assert py(code, profile(allow)).stdout.split() == ["200"] * 5
    assert py(code, profile(allow + 'deny = ["127.0.0.1", "::1"]')).stdout.split() == ["403"] * 5


def test_only_allowed_names_are_resolved_and_only_once(serve, lookups):
    port = serve().port
    script = f"curl -s http://app.example.com:{port}/hello http://data.example.org:{port}/"
    hosts = [f"*.example.com:{port}"]
    assert "a loopback address" in sh(script, allow_host=hosts).denials[0].rule
    assert sh(script, allow_host=[*hosts, f"127.0.0.1:{port}"]).stdout.startswith("hello")
    assert [name for name in lookups if "example" in name] == ["app.example.com"] * 2


@pytest.mark.parametrize("via", VIA)
def test_another_name_in_the_host_header_is_refused(serve, via):
    server = serve()
    result = sh(
        f"{VIA[via]} -s -H 'Host: example.com' {server.url}/hello", allow_host=[server.host]
    )
    assert "Host header" in result.denials[0].rule and server.seen == []


@pytest.mark.parametrize("via", VIA)
def test_a_port_in_the_host_header_must_be_the_same(serve, via):
    server, other = serve(), serve()
    script = f"""for host in {other.host} 127.0.0.1; do
        {VIA[via]} -sf -H "Host: $host" {server.url}/hello; done"""
    result = sh(script, allow_host=[server.host])
    assert result.stdout == "hello" and result.denials[0].rule.endswith(f"is {other.host}")


@pytest.mark.parametrize("via", ["connect", "gateway"])
def test_another_tls_server_name_is_refused(serve, via):
    server = serve(tls=True)
    fronted = f"{VIA[via]} -sk --connect-to example.com:443:{server.host} https://example.com/hello"
    result = sh(f"{fronted}; {VIA[via]} -s {server.url}/hello", allow_host=[server.host])
    assert result.stdout == "hello" and "server name is example.com" in result.denials[0].rule


@pytest.mark.parametrize(
    ("tls", "via"), [(False, "http"), *itertools.product([False, True], ["connect", "gateway"])]
)
def test_large_bodies_pass_both_ways(serve, ws, tls, via):
    server = serve(tls)
    (ws / "big").write_bytes(bytes(range(256)) * 20_000)
    script = f"{VIA[via]} -sf --data-binary @big {server.url}/ -o back && cmp big back"
    assert sh(script, allow_host=[server.host]).exit_code == 0


def test_an_upgrade_and_a_server_that_speaks_first(serve, listener):
    server, port = serve(), listener.getsockname()[1]
    code = (
        RAW
        + f"""
(s := dial()).send(b"GET {server.url}/upgrade HTTP/1.1\\r\\nHost: {server.host}\\r\\n"
                   b"Connection: upgrade\\r\\nUpgrade: shout\\r\\n\\r\\n")
s.recv(999); s.send(b"quiet\\n"); print(s.recv(99))
(s := dial()).send(b"CONNECT 127.0.0.1:{port} HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n")
print(s.makefile("rb").read().rpartition(b"\\n")[2])
"""
    )
    with jail.Jail("dev", allow_host=[server.host, f"127.0.0.1:{port}"]) as j:
        process = j.spawn([PYTHON, "-c", code])
        listener.settimeout(60)
        with listener.accept()[0] as connection:
            connection.send(b"banner")
        assert process.stdout.read() == b"b'QUIET\\n'\nb'banner'\n"


def test_allow_port_and_publish(serve, ws):
    granted, other = serve(), serve()
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
        with pytest.raises(jail.SetupError, match="cannot publish"):
            jail.Jail("dev", publish=[port])

    def fetch():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/README.md").read()
        except OSError:
            return None

    with jail.Jail("dev", allow_port=[granted.port], publish=[port]) as j:
        assert (
            j.run(["curl", "-s", f"{granted.url}/hello", f"{other.url}/hello"]).stdout == b"hello"
        )
        j.spawn([PYTHON, "-m", "http.server", "-b", "127.0.0.1", str(port)])
        assert eventually(fetch) == b"TODO: write\n"
    assert fetch() is None and other.seen == []


@pytest.mark.parametrize("curl", [PROXIED_CURL, "curl"])
def test_the_jails_own_servers_still_answer_it(serve, curl):
    script = f"""{PYTHON} -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &
        until {curl} -sf http://localhost:8000/README.md; do sleep 0.1; done"""
    for hosts in (["example.com"], [serve().host]):
        assert sh(script, allow_host=hosts, timeout=60).stdout == "TODO: write\n"


def test_chaining_through_the_hosts_own_proxy(serve, monkeypatch):
    upstream, plain, secure, other = serve(), serve(), serve(tls=True), serve(tls=True)
    for name in ("http_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, f"http://user:canary@{upstream.host}")
    urls = " ".join(f"{server.url}/hello" for server in (plain, secure, other))
    script = f"{PROXIED_CURL} -s {urls}; env | grep -c canary"
    assert (
        sh(script, allow_host=[plain.host, secure.host]).stdout == "from the upstream proxyhello0\n"
    )
    assert [path for _, path, _ in upstream.seen] == [f"{plain.url}/hello", secure.host]
    assert all("Proxy-Authorization" in headers for _, _, headers in upstream.seen)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert sh(f"{PROXIED_CURL} -s {plain.url}/hello", allow_host=[plain.host]).stdout == "hello"
    assert len(upstream.seen) == 2


def test_a_callback_approves_each_host_once(serve, profile):
    yes, no, denied, asked = serve(), serve(), serve(), []

    def ask(host, port):
        asked.append(port)
        return port == yes.port

    urls = " ".join(f"{server.url}/hello" for server in (yes, no, denied) * 2)
    result = sh(f"{PROXIED_CURL} -sf {urls}", profile(f'network.deny = ["{denied.host}"]'), ask=ask)
    assert result.stdout == "hellohello" and asked == [yes.port, no.port]


def test_with_nobody_there_asking_denies_at_once(cli, serve):
    command = ["run", "-p", "dev", "--ask", "--json", *PROXIED_CURL.split(), "-sf", serve().url]
    done = cli(*command, input="y\n", start_new_session=True)
    assert json.loads(done.stdout)["denials"][0]["kind"] == "network"


@pytest.mark.parametrize("curl", [PROXIED_CURL, "curl"])
def test_why_agrees_with_what_is_reached(cli, serve, curl):
    allowed, other = serve(), serve()
    options = ["-p", "dev", "--allow-host", allowed.host, "--allow-host", f"*:{other.port}"]
    for url in (allowed.url, other.url, f"http://localhost:{allowed.port}"):
        reached = cli("run", *options, *curl.split(), "-sf", url).returncode == 0
        assert (
            (cli("why", *options, "connect", url).returncode == 0) == reached == (url != other.url)
        )


def test_a_client_cannot_exhaust_the_proxy(serve, monkeypatch):
    monkeypatch.setattr(proxy, "MAX_CONNECTIONS", 4)
    monkeypatch.setattr(proxy, "IDLE_SECONDS", 3)
    monkeypatch.setattr(client_connection, "HANDSHAKE_SECONDS", 2)
    server = serve()
    code = (
        RAW
        + f"""
with dial() as s:
    s.sendall(b"GET {server.url}/ HTTP/1.1\\r\\nA: " + b"a" * 70000 + b"\\r\\n\\r\\n")
    print(s.recv(12))
silent, idle = dial(), [dial() for _ in range(4)]
for s in idle:
    s.send(b"CONNECT {server.host} HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n")
print([s.recv(99)[:12] for s in idle][-1])
silent.setblocking(False)
print(silent.recv(1), idle[0].recv(1))
"""
    )
    result = py(code, allow_host=[server.host])
    assert result.stdout.splitlines() == ["b'HTTP/1.1 431'", "b'HTTP/1.1 200'", "b'' b''"]


def test_no_proxy_starts_without_network():
    code = "import jail, sys; print(jail.run(['env'], 'dev').stdout, 'asyncio' in sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert said.endswith("False\n") and "proxy" not in said.lower()


@pytest.fixture
def wire(listener):
    with contextlib.ExitStack() as stack:
        yield functools.partial(Wire, stack, listener)


@pytest.mark.parametrize(
    ("start", "pause"),
    [(b"PROPFIND /", 0.05), (b"PROPFIND /" + b"a" * 99, 0.8), (b"GET\t/", 0), (b"A.B /", 0)],
)
def test_the_host_header_is_checked_however_the_request_begins(wire, start, pause):
    client, server = (w := wire()).tunnel()
    client.sendall(start)
    time.sleep(pause)
    client.sendall(b" HTTP/1.1\r\nHost: example.com\r\n\r\n")
    client.shutdown(socket.SHUT_WR)
    assert b"example.com" not in rest(server)
    assert w.denials or b" 400 " in head(client)


def test_the_server_name_is_checked_under_any_record_version(wire):
    client, server = (w := wire()).tunnel()
    client.sendall(b"\x16\x01\x00" + _hello("example.com")[3:])
    client.shutdown(socket.SHUT_WR)
    assert rest(server) == b"" and "server name" in w.denials[0].rule


@pytest.mark.parametrize("said", [b"", b"\n", b"P", b"get key\r\n", b"PRI * HTTP/2.0\r\n"])
def test_other_protocols_pass_through_a_tunnel_and_may_half_close(wire, said):
    client, server = wire().tunnel()
    client.sendall(said)
    assert not said or server.recv(99) == said
    client.shutdown(socket.SHUT_WR)
    assert rest(server) == b""
    server.sendall(b"answer")
    assert client.recv(99) == b"answer"


def test_socks_port_zero_is_not_asked_about(wire):
    """In a rule it stands for every port, so a yes would have opened them all."""
    asked = []
    client = wire(ask=lambda *where: asked.append(where)).dial()
    client.sendall(b"\x05\x01\x00\x05\x01\x00\x03\x0bexample.com\0\0")
    rest(client)
    assert asked == []


def test_the_server_learns_that_a_client_gave_up(wire):
    client, server = wire().request()
    head(server)
    client.close()
    assert server.recv(1) == b""


def test_a_client_is_told_that_an_old_server_will_close(wire):
    client, server = (w := wire()).tunnel()
    client.sendall(b"GET / HTTP/1.1\r\nHost: %s\r\n\r\n" % w.host)
    head(server)
    server.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n")
    assert b"connection: close" in head(client).lower()


def test_an_old_client_gets_no_interim_answer(wire):
    client, server = wire().request(b"GET http://%s/ HTTP/1.0")
    server.sendall(b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    assert b" 200 " in head(client)


def test_an_early_answer_reaches_a_client_that_is_still_sending(wire):
    client, server = wire().request(b"PUT http://%s/ HTTP/1.1", b"Content-Length: 8000000\r\n")
    server.sendall(b"HTTP/1.1 413 No\r\nContent-Length: 0\r\n\r\n")
    select.select([client], [], [], 5)
    client.sendall(bytes(8_000_000))
    assert b" 413 " in (answer := head(client)) and b"connection: close" in answer.lower()


def test_what_a_server_sends_past_an_answer_is_not_the_next_answer(wire):
    client, server = (w := wire()).request(b"HEAD http://%s/ HTTP/1.1")
    server.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello")
    head(client)
    client.sendall(b"GET http://%s/ HTTP/1.1\r\nHost: %s\r\n\r\n" % (w.host, w.host))
    assert head(w.accept()).startswith(b"GET / ")


def test_the_login_of_the_hosts_proxy_is_starred_out(wire, listener, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://user:canary@127.0.0.1:{listener.getsockname()[1]}")
    client, upstream = wire().request(b"TRACE http://%s/ HTTP/1.1", b"Connection: close\r\n")
    upstream.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + head(upstream))
    upstream.close()
    assert b"Proxy-Authorization: Basic ****" in rest(client)
