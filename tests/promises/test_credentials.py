"""Promise 15: a credential reaches its own hosts, and never the jail."""

import base64

import pytest
from servers import Handler
from support import py, sh

import jail

VALUE = "canary-token-1234567890"
BEARER = '-H "Authorization: Bearer $TOKEN"'


@pytest.fixture
def holding(profile, monkeypatch):
    monkeypatch.setenv("TOKEN", VALUE)

    def write(server, more=""):
        return profile(f'[[network.credentials]]\nenv = "TOKEN"\nhosts = ["{server.host}"]\n{more}')

    return write


def authorizations(server):
    return [headers.get("Authorization") for _, _, headers in server.seen]


def test_the_server_gets_the_value_and_the_jail_never_does(serve, holding):
    api = serve(tls=True)
    script = f"""env; cat /proc/*/environ $SSL_CERT_FILE
        curl -si {BEARER} {api.url}/echo {api.url}/hello; curl -si -u me:$TOKEN {api.url}/echo
        curl -s --compressed {BEARER} {api.url}/gzip"""
    result = sh(script, holding(api), env={"TOKEN": VALUE})
    basic = base64.b64encode(f"me:{VALUE}".encode()).decode()
    assert authorizations(api)[:3] == [f"Bearer {VALUE}", f"Bearer {VALUE}", f"Basic {basic}"]
    assert f"X-Echo: Bearer {'*' * len(VALUE)}" in result.stdout and "hello" in result.stdout
    assert not any(text in repr(result) for text in (VALUE, basic, "PRIVATE KEY"))


def test_it_goes_to_no_other_host_even_after_a_redirect(internet, holding):
    api, other = internet.serve(tls=True), internet.serve("other.test", tls=True)
    plain = internet.serve()
    script = f"curl -sv --location-trusted {BEARER} {api.url}/redirect?{other.url}/hello"
    result = sh(script, holding(api), allow_host=[other.host])
    assert result.stdout == "hello" and VALUE not in str(other.seen) and VALUE in str(api.seen)
    issuers = {line for line in result.stderr.splitlines() if "issuer:" in line}
    assert len(issuers) == 2  # Only the credential's host was answered for by the jail's CA.
    sh(f"curl -s {BEARER} {plain.url}/hello; curl -sp {BEARER} {plain.url}/hello", holding(plain))
    assert len(plain.seen) == 2 and VALUE not in str(plain.seen)


def test_the_real_server_is_verified(serve, holding):
    impostor = serve(tls=True, trusted=False)
    result = sh(f"curl -sk {BEARER} {impostor.url}/hello", holding(impostor))
    assert impostor.seen == [] and "not trusted" in result.denials[0].rule


def test_a_credential_from_a_file_is_hidden(serve, holding, ws):
    api = serve(tls=True)
    (ws / "token").write_bytes(b"\xef\xbb\xbffrom-a-file\r\n")
    result = sh(f"cat token; curl -s {BEARER} {api.url}/hello", holding(api, 'file = "token"'))
    assert result.stdout == "hello" and authorizations(api) == ["Bearer from-a-file"]


def test_it_is_not_in_a_dry_run_and_must_exist(cli, serve, holding, monkeypatch):
    path = holding(serve(tls=True))
    shown = cli("run", "-p", path, "--env", "TOKEN", "--dry-run", "true").stdout
    assert "placeholder" in shown and VALUE not in shown
    monkeypatch.delenv("TOKEN")
    with pytest.raises(jail.ProfileError, match="TOKEN is empty or not set"):
        jail.run(["true"], path)


def test_requests_that_arrive_together_are_all_answered(serve, holding):
    api = serve(tls=True)
    code = f"""
import os, socket, ssl
s = socket.create_connection(("127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2])), 5)
s.send(b"CONNECT {api.host} HTTP/1.0\\r\\n\\r\\n"); s.recv(999)
s = ssl.create_default_context().wrap_socket(s, server_hostname="localhost")
s.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
for last in (b"", b"", b"Connection: close\\r\\n"):
    s.send(b"GET /hello HTTP/1.1\\r\\nHost: {api.host}\\r\\n" + last + b"\\r\\n")
print(s.makefile("rb").read().count(b"hello"))
"""
    assert py(code, holding(api)).stdout == "3\n"


@pytest.mark.parametrize(
    ("codings", "status"), [(["gzip", "identity"], "502"), (["Identity"], "200")]
)
def test_every_content_encoding_header_counts(serve, holding, monkeypatch, codings, status):
    def answer(handler):
        lines = "".join(f"Content-Encoding: {coding}\r\n" for coding in codings)
        handler.wfile.write(f"HTTP/1.1 200 OK\r\n{lines}Content-Length: 0\r\n\r\n".encode())

    monkeypatch.setattr(Handler, "do_GET", answer)
    api = serve(tls=True)
    script = f"curl -s -o /dev/null -w '%{{http_code}}' {BEARER} {api.url}"
    assert sh(script, holding(api)).stdout == status


def frame(payload):
    """A WebSocket message from a server."""
    size = len(payload)
    width = 0 if size < 126 else 2 if size < 1 << 16 else 8
    length = bytes([126 + (width == 8)]) + size.to_bytes(width) if width else bytes([size])
    return b"\x81" + length + payload


@pytest.mark.parametrize(
    ("head", "wrap"),
    [
        ("200 OK\r\nContent-Type: text/event-stream", lambda text: b"data: %s\n\n" % text),
        ("101 OK\r\nConnection: upgrade\r\nUpgrade: WebSocket", frame),
    ],
    ids=["events", "websocket"],
)
def test_messages_arrive_at_once_and_starred(serve, holding, monkeypatch, ws, head, wrap):
    value = VALUE.encode()
    messages = b"".join(map(wrap, [b"", b"x" * 200 + value, value * 4000, value[:3]]))
    (ws / "expected").write_bytes(messages.replace(value, b"*" * len(value)))

    def answer(handler):
        handler.wfile.write(f"HTTP/1.1 {head}\r\n\r\n".encode() + messages)
        handler.rfile.read()

    monkeypatch.setattr(Handler, "do_GET", answer)
    api = serve(tls=True)
    code = f"""
import os, socket, ssl
s = socket.create_connection(("127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2])), 10)
s.send(b"CONNECT {api.host} HTTP/1.0\\r\\n\\r\\n"); s.recv(999)
s = ssl.create_default_context().wrap_socket(s, server_hostname="localhost")
s.send(b"GET / HTTP/1.{int(wrap is frame)}\\r\\n"
       b"Host: {api.host}\\r\\nUpgrade: websocket\\r\\n\\r\\n")
answer, expected = s.makefile("rb"), open("expected", "rb").read()
while answer.readline().strip(): pass
print(answer.read(len(expected)) == expected)
"""
    assert py(code, holding(api)).stdout == "True\n"


def test_no_variable_of_one_command_replaces_the_placeholder(cli, named, serve, holding):
    named("-p", holding(api := serve(tls=True)))
    script = f"echo $TOKEN $PLAIN; curl -s {BEARER} {api.url}/hello"
    done = cli("exec", "--env", "TOKEN", "--env", "PLAIN=plain", "work", "--", "sh", "-c", script)
    assert "plain\nhello" in done.stdout and VALUE not in done.stdout
    assert authorizations(api) == [f"Bearer {VALUE}"]
    with jail.Jail(holding(api)) as j:
        assert VALUE not in j.run(["env"], env={"TOKEN": VALUE}, text=True).stdout


def test_an_optional_credential_that_was_not_set_cannot_come_in_later(serve, holding, monkeypatch):
    path = holding(serve(tls=True), "optional = true")
    monkeypatch.delenv("TOKEN")
    with jail.Jail(path) as j, pytest.raises(jail.ProfileError, match="TOKEN is a credential"):
        j.run(["env"], env={"TOKEN": VALUE})


def test_nor_can_its_file_be_read_if_it_appears(ws, profile):
    path = profile("""[[network.credentials]]
env = "TOKEN"
file = "token"
hosts = ["unused.invalid"]
optional = true""")
    with jail.Jail(path) as j:
        for name in ("plain", "token"):
            (ws / name).write_text(VALUE)
        assert j.run(["grep", "-ls", VALUE, "plain", "token"]).stdout == b"plain\n"
