"""Promises 8 and 14 for clients that know no proxy."""

import errno
import json
import os
import random
import shutil
import socket
import struct
import subprocess
import threading
import time

import images
import pytest
from internet import NO_PROXY
from servers import serving
from support import PYTHON, need, py, sh
from wire import reset

import jail
from jail.features.network.owner import diversion, proxy

GET = NO_PROXY + "curl -sSf {}/hello"


def audited(home, action):
    lines = (home / ".local/state/jail/audit/audit.jsonl").read_text().splitlines()
    return [(r["target"], r["outcome"]) for r in map(json.loads, lines) if r["action"] == action]


def test_a_client_without_a_proxy_reaches_an_allowed_name_and_no_other(internet, home):
    allowed, other = internet.serve(tls=True), internet.serve("other.test")
    result = sh(f"{GET.format(allowed.url)}; {GET.format(other.url)}", allow_host=[allowed.host])
    assert (result.stdout, result.exit_code, other.seen) == ("hello", 6, [])
    (denial,) = result.denials
    assert denial.target == "other.test" and internet.looked_up == ["site.test"]
    assert audited(home, "network") == [(allowed.host, "allowed"), ("other.test", "refused")]
    assert result.enforced["gateway"] == "nftables"


@pytest.mark.parametrize("address", ["192.0.2.7", "[2001:db8::7]"])
def test_an_address_is_reached_only_if_it_is_listed(internet, address):
    need("[" not in address or os.path.exists("/proc/net/if_inet6"), "IPv6")
    server = internet.serve()
    listed, other = (f"{each}:{server.port}" for each in (address, address.replace("7", "8")))
    result = sh(f"{GET.format(listed)}; {GET.format(other)}", allow_host=[listed])
    assert (result.stdout, result.exit_code) == ("hello", 7)
    assert [denial.target for denial in result.denials] == [other] and len(internet.dialled) == 1


def test_connect_fails_for_a_refused_port_a_private_address_and_a_dead_server(internet):
    server, internet.addresses["private.test"] = internet.serve(), "10.0.0.7"
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        allowed = [("site.test", server.port), ("site.test", dead.getsockname()[1])]
        allowed.append(("private.test", server.port))
        tried = [*allowed, ("site.test", 9)]
        code = f"import socket\nfor a in {tried}: print(socket.socket().connect_ex(a))"
        result = py(code, allow_host=[f"{host}:{port}" for host, port in allowed])
    assert list(map(int, result.stdout.split())) == [0, *[errno.ECONNREFUSED] * 3]
    assert [d.target for d in result.denials] == [f"private.test:{server.port}", "site.test:9"]


def test_the_proxys_checks_apply(internet):
    plain, secure = internet.serve(), internet.serve(tls=True)
    other = f"--connect-to other.test:443:{secure.host} https://other.test"
    script = f"{NO_PROXY} curl -sf -H 'Host: other.test' {plain.url}/hello; curl -skf {other}/hello"
    result = sh(script, allow_host=[plain.host, secure.host])
    assert result.stdout == "" and plain.seen == secure.seen == []
    assert ["other.test" in denial.rule for denial in result.denials] == [True, True]


def test_a_credential_goes_in_and_is_masked_on_every_port(internet, profile, monkeypatch):
    own, other = internet.serve(tls=True), internet.serve(tls=True)
    monkeypatch.setenv("KEY", "canary-0123456789")
    (internet._site / "repeated").write_text("canary-0123456789")
    policy = profile(f'[[network.credentials]]\nenv = "KEY"\nhosts = ["{own.host}"]')
    script = f'{NO_PROXY} curl -s -H "X: $KEY" {own.url}/echo {other.url}/repeated'
    result = sh(script, policy, allow_host=[other.host])
    assert "canary" not in result.stdout and result.stdout.endswith("*" * 17)
    assert own.seen[0][2]["X"] == "canary-0123456789" != other.seen[0][2]["X"]


def test_tls_without_a_server_name_is_accepted(internet):
    server = internet.serve(tls=True)
    script = f"openssl s_client -brief -noservername -connect {server.host} </dev/null"
    assert sh(script, allow_host=[server.host], check=True).denials == []


def test_behind_a_company_proxy(internet, site, monkeypatch):
    server = internet.serve(tls=True)
    with serving(site) as upstream:
        monkeypatch.setenv("all_proxy", upstream.url)
        script = f"{GET.format(server.url)}; curl -s http://site.test/page"
        result = sh(script, allow_host=[server.host, "site.test"])
    assert result.stdout == "hellofrom the upstream proxy"
    assert [seen[:2] for seen in upstream.seen] == [
        ("CONNECT", server.host),
        ("GET", "http://site.test:80/page"),
    ]


def test_on_an_image(internet):
    server = internet.serve()
    script = f"{NO_PROXY} busybox wget -qO- {server.url}/hello"
    assert sh(script, "task", image=images.tiny(), allow_host=[server.host]).stdout == "hello"


@pytest.mark.parametrize("answer", [True, False])
def test_a_question_holds_the_connection_and_not_the_lookup(internet, answer):
    server, asked = internet.serve(), []

    def ask(*destination):
        asked.append((*destination, list(internet.looked_up)))
        time.sleep(1.2)  # TCP sends its first packet again meanwhile.
        return answer

    script = "export RES_OPTIONS='timeout:1 attempts:1'; getent hosts site.test >/dev/null && "
    result = sh(script + f"{{ {GET.format(server.url)}; }}", ask=ask)
    assert asked == [("site.test", server.port, [])]
    assert (result.stdout, result.exit_code) == (("hello", 0) if answer else ("", 7))


def test_with_nobody_to_ask_another_name_does_not_resolve(cli):
    done = cli("run", "-p", "agent", "getent", "hosts", "site.test", start_new_session=True)
    assert done.returncode == 2 and "--allow-host site.test" in done.stderr


OWN = """
import socket, sys, urllib.request, http.server, threading
server = http.server.HTTPServer(("", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for host in ("localhost", "app.localhost", "0.0.0.0", "127.0.0.1", socket.gethostname()):
    urllib.request.urlopen(f"http://{host}:{server.server_port}/README.md")
    socket.getaddrinfo(host, 1, socket.AF_INET, flags=socket.AI_ADDRCONFIG)
    assert socket.socket().connect_ex((host, 9)) == 111
"""


@pytest.mark.parametrize(
    "options", [{}, {"allow_host": ["unused.test"]}, {"ask": lambda *_: pytest.fail("asked")}]
)
def test_localhost_is_the_jail_itself_and_a_dead_port_is_refused(options):
    with jail.Jail("dev", **options) as box:
        result = box.run([PYTHON, "-c", OWN], check=True)
        assert box.run(["curl", "-s", "localhost:9"]).exit_code == 7 and result.denials == []


def test_a_client_that_proxies_a_dead_port_gets_no_answer():
    script = "curl -s --noproxy '' -x $http_proxy localhost:9"
    result = sh(script, allow_host=["unused.test"])
    assert (result.stdout, result.exit_code, result.denials) == ("", 56, [])


def test_a_named_port_is_the_hosts_until_the_jail_listens_there(serve):
    named, other = serve(), serve()
    script = f"""curl -sf {named.url}/hello; curl -s {other.url}; echo " $?"
        {PYTHON} -m http.server {named.port} >/dev/null 2>&1 &
        for _ in $(seq 100); do curl -sf {named.url}/README.md && break; sleep 0.1; done"""
    result = sh(script, allow_host=[named.host])
    assert result.stdout == "hello 7\nTODO: write\n" and other.seen == []


def test_the_gateway_takes_no_port_at_which_the_host_could_serve(serve):
    """It would pass for the jail's own server there."""
    server = serve()
    result = sh(f"curl -sf {server.url}/hello >&2; cat /proc/net/tcp*", allow_host=[server.host])
    assert result.stderr == "hello" and "gateway" in result.enforced
    rows = [line.split() for line in result.stdout.splitlines()]
    listening = {int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A"}
    assert listening and not listening & set(range(1024, 61000))


def test_a_jail_without_a_network_records_a_lookup_and_its_hint_works(internet, home):
    server = internet.serve()
    code = f"import http.client as c; c.HTTPConnection('site.test', {server.port}).connect()"
    result = py(code)
    assert result.denials == [] and audited(home, "lookup") == [("site.test", "refused")]
    assert result.hints[0].fix == ("--allow-host", "site.test")
    (denial,) = py(code, allow_host=["site.test"]).denials
    assert py(code, allow_host=[denial.fix[1]]).exit_code == 0


def test_without_nftables_the_proxy_serves_alone_and_doctor_says_so(internet, serve, monkeypatch):
    def missing(*_):
        raise FileNotFoundError

    from jail.tools.doctor import checks, facts

    monkeypatch.setattr(diversion.netfilter, "install", missing)
    server, local = internet.serve(), serve()
    script = f"curl -sf {server.url}/hello {local.url}/hello; {GET.format(server.url)}"
    result = sh(script, allow_host=[server.host, local.host])
    assert result.stdout == "hellohello" and "gateway" not in result.enforced
    assert "$HTTPS_PROXY" in result.warnings[0]
    assert [f.status for f in checks.findings(facts.examine()) if f.id == "gateway"] == ["gap"]


def test_nothing_is_set_up_before_the_first_use(internet):
    server = internet.serve()
    with jail.Jail("dev", allow_host=[server.host]) as box:
        assert "gateway" not in box.run(["true"]).enforced
        assert "gateway" in box.run(["sh", "-c", GET.format(server.url)], check=True).enforced


def test_connections_past_the_cap_wait(internet, monkeypatch):
    monkeypatch.setattr(proxy, "MAX_CONNECTIONS", 2)
    server = internet.serve()
    code = f"""import socket, select
def dial():
    s = socket.socket(); s.setblocking(False); s.connect_ex(("site.test", {server.port})); return s
def is_open(s, seconds): return bool(select.select([], [s], [], seconds)[1])
held = [dial(), dial()]; print(*(is_open(s, 20) for s in held))
third = dial(); print(is_open(third, 0.5))
held[0].close(); print(is_open(third, 20))"""
    result = py(code, allow_host=[server.host])
    assert result.stdout.split() == ["True", "True", "False", "True"]
    assert {denial.target for denial in result.denials} == {"connections"}


def answer_as_postgresql(listener):
    def message(kind, body):
        return kind + struct.pack(">I", len(body) + 4) + body

    with listener.accept()[0] as client:
        while len(client.recv(4096)) == 8:  # It asks for encryption.
            client.sendall(b"N")
        client.sendall(message(b"R", bytes(4)) + message(b"Z", b"I"))
        client.recv(4096)
        client.sendall(message(b"C", b"hello\0") + message(b"Z", b"I"))
        client.recv(4096)


def test_psql(internet, listener):
    need(shutil.which("psql"), "postgresql-client")
    listener.settimeout(60)
    threading.Thread(target=answer_as_postgresql, args=[listener], daemon=True).start()
    port = listener.getsockname()[1]
    script = NO_PROXY + f"for h in db other; do psql -X -h $h.test -p {port} -c x; done"
    result = sh(script, allow_host=[f"db.test:{port}"])
    assert result.stdout == "hello\n" and [d.target for d in result.denials] == ["other.test"]


def test_ssh(internet, sshd, home):
    (home / ".ssh/known_hosts").write_text(sshd.known_host.replace("localhost", "box.test"))
    script = NO_PROXY + f"for h in box other; do ssh -p {sshd.port} $h.test echo hello; done"
    result = sh(script, allow_host=[f"box.test:{sshd.port}"], ssh_agent=True)
    assert result.stdout == "hello\n" and [d.target for d in result.denials] == ["other.test"]


FETCHES = {
    "node": "node -e 'fetch(process.argv[1]).then(r => r.text()).then(console.log)'",
    "java": "java -XX:TieredStopAtLevel=1 Get.java",
}


@pytest.mark.parametrize("program", FETCHES)
def test_node_and_java(internet, ws, program):
    need(shutil.which(program), program)
    (
        ws / "Get.java"
    ).write_text("""class Get { public static void main(String[] a) throws Exception {
        var stream = java.net.URI.create(a[0]).toURL().openStream();
        System.out.println(new String(stream.readAllBytes())); }}""")
    allowed, other = internet.serve(tls=True), internet.serve("other.test")
    script = NO_PROXY + "; ".join(f"{FETCHES[program]} {s.url}/hello" for s in (allowed, other))
    result = sh(script, allow_host=[allowed.host])
    assert result.stdout == "hello\n" and [d.target for d in result.denials] == ["other.test"]


# Each step of a story: who acts, what, and how many bytes.
CLIENT = """
import json, socket, sys, zlib
for steps in json.loads(sys.argv[3]):
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as s:
        s.settimeout(20)
        stream = s.makefile("rb")
        for who, what, size in steps:
            try:
                if (who, what) == ("client", "send"): s.sendall(b"\\0" * size)
                elif (who, what) == ("client", "end"): s.shutdown(socket.SHUT_WR)
                elif who == "server": print(what, zlib.crc32(stream.read(size or 1)))
            except ConnectionResetError: print("reset")
"""


def story(chance):
    sides = ["client", "server"]
    steps = [(chance.choice(sides), "send", chance.choice([1, 999, 3 << 20])) for _ in range(4)]
    last = [("client", "end", 0), ("server", "send", 5)] if chance.random() < 0.5 else []
    return [*steps, *last, ("server", chance.choice(["end", "reset"]), 0)]


def play_server(listener, stories):
    for steps in stories:
        with listener.accept()[0] as client, client.makefile("rb") as stream:
            for who, what, size in steps:
                if who == "client":
                    assert len(stream.read(size or 1)) == size
                elif what == "send":
                    client.sendall(random.Random(size).randbytes(size))
                elif what == "reset":
                    time.sleep(0.05)  # Or the reset would overtake the data, directly too.
                    stream.close()
                    reset(client)


def test_a_story_ends_as_over_a_direct_connection(internet, listener):
    chance, port = random.Random(1), listener.getsockname()[1]
    stories = [story(chance) for _ in range(12)]
    listener.settimeout(60)
    threading.Thread(target=play_server, args=[listener, stories * 2], daemon=True).start()
    client, rest = [PYTHON, "-c", CLIENT], [str(port), json.dumps(stories)]
    direct = subprocess.check_output([*client, "127.0.0.1", *rest], text=True)
    result = jail.run([*client, "site.test", *rest], "dev", allow_host=[f"site.test:{port}"])
    assert result.stdout.decode() == direct and "reset\n" in direct
