"""Promise 34: a host with rules gets only the requests that those, or a person, allow."""

import base64
import gzip
import json
import os
import subprocess

import pytest
from internet import NO_PROXY
from servers import Handler
from support import git, make_repository, py, sh
from terminal import COMMAND

import jail

TOKEN = "canary-0123456789"
RULES = """
allow = ["GET /public/**", "POST /public/form"]
ask = ["PUT /public/*"]
deny = ["* /public/admin/**"]
"""


class Anything(Handler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(f"{self.command} {self.path}")  # Even if the body was cut short.
        self.reply(200, b"passed")

    do_POST = do_PUT = do_DELETE = do_GET


@pytest.fixture
def ruled(internet, profile):
    def start(rules=RULES, tls=True, more=""):
        server = internet.serve(tls=tls, handler=Anything)
        return server, profile(f'{more}\n[[network.requests]]\nhosts = ["{server.host}"]\n{rules}')

    return start


@pytest.mark.parametrize("route", ["", NO_PROXY])
@pytest.mark.parametrize("tls", [False, True])
def test_only_listed_requests_reach_the_host(ruled, route, tls):
    server, policy = ruled(tls=tls)
    tries = ["GET /public/a", "GET /private", "DELETE /public/a", "GET /public/admin/x"]
    script = "; ".join(f"curl -s -X {each.replace(' ', f' {server.url}')}" for each in tries)
    result = sh(route + script, policy)
    assert server.seen == tries[:1] and result.stdout.startswith("passedjail: ")
    assert [d.target for d in result.denials] == [f"{server.host} {each}" for each in tries[1:]]


TRICKS = [
    *("/public/../private", "/public/%2e%2e/private", "/public/%252e%252e/private"),
    *("/public/..%2fprivate", "/public/..;/private", "/public/..%5cprivate", "/public//admin/x"),
    *("/public/%61dmin/x", "/public/ADMIN/x", "/public/admin%2fx", "/public/./admin/x"),
    *("/public/admin./x", "/public/%c0%ae%c0%ae/private", "/public/%ef%bc%8e%ef%bc%8e/private"),
    "/public/a?_method=DELETE",
    "/public/a -H 'X-HTTP-Method-Override: DELETE'",
    "/public/a -H 'X-Original-URL: /private'",
    "/public/a -H 'Upgrade: websocket' -H 'Connection: upgrade'",
    "/public/form -d 'a=1&%5Fmethod=DELETE'",
    "/public/form -F _method=DELETE",
    "/public/form -d '[_method]=DELETE'",
    "/public/form -H 'Content-Encoding: gzip' --data-binary @packed",
    "/public/form -H 'Content-Encoding: br' --data-binary @packed",
    "/public/form -H 'Content-Type: application/json' --data-binary @wide",
    "/public/form -H 'Content-Type: application/json; charset=utf-7' -d +AF8-method",
    """/public/form -H 'Content-Type: application/json' -d '{"\\u005fmethod": "DELETE"}'""",
]


def test_no_spelling_gets_round_a_rule(ruled, ws):
    server, policy = ruled()
    (ws / "packed").write_bytes(gzip.compress(b"a=" + b"0" * 3_000_000 + b"&_method=DELETE"))
    (ws / "harmless").write_bytes(gzip.compress(b"a=1"))
    (ws / "wide").write_text('{"_method": "DELETE"}', "utf-16-le")
    with jail.Jail(policy) as box:

        def send(trick):
            path, _, options = trick.partition(" ")
            return box.run(["sh", "-c", f"curl -s --path-as-is '{server.url}{path}' {options}"])

        assert [trick for trick in TRICKS if not send(trick).denials] == [] == server.seen
        for plain in (
            "/public/@a%2fb%20c?x=../y",
            "/public/form -d payment_method=card -H 'Expect: 100-continue'",
            "/public/form -H 'Content-Encoding: gzip' --data-binary @harmless",
        ):
            assert send(plain).stdout == b"passed"


def test_each_request_of_one_connection_is_judged(ruled):
    server, policy = ruled()
    result = sh(f"curl -s {server.url}/public/a {server.url}/private", policy)
    assert server.seen == ["GET /public/a"] and len(result.denials) == 1


def test_a_protocol_that_the_proxy_cannot_read_is_refused(ruled):
    server, policy = ruled(tls=False)
    upgrade = "-H 'Upgrade: h2c' -H 'Connection: upgrade'"
    script = f"{NO_PROXY} curl -s --http2-prior-knowledge {server.url}/public/a; echo"
    result = sh(script, policy)
    assert "neither TLS nor HTTP/1" in result.denials[0].rule and server.seen == []
    assert sh(f"curl -s {upgrade} {server.url}/public/a", policy).stdout == "passed"


def test_the_servers_address_does_not_escape_the_rules_of_its_name(ruled, internet):
    internet.addresses["site.test"] = "10.0.0.7"
    server, policy = ruled()
    address = f"10.0.0.7:{server.port}"
    script = f"curl -sk https://{address}/private; curl -s {server.url}/public/a"
    result = sh(script, policy, allow_host=[address])
    assert server.seen == ["GET /public/a"] and "same server" in result.denials[0].rule
    with jail.Jail(policy, allow_host=[address]) as box:
        assert "same server" in box.why("request", f"GET https://{address}/private").rule


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[[network.requests]]\nhosts = ["a.test"]\ndeny = ["DELTE /**"]', "mean 'DELETE'"),
        ('[[network.requests]]\nhosts = ["a.test"]\ndeny = ["GET /{a,b}/**"]', "braces"),
        ('[network.requests]\nhosts = ["a.test"]', "double brackets"),
        (
            '[network]\nports = [80]\n[[network.requests]]\nhosts = ["localhost"]\nask = ["* /**"]',
            "could not hold",
        ),
    ],
)
def test_a_rule_that_would_hold_nothing_back_is_an_error(profile, cli, text, cause):
    assert cause in cli("profiles", "check", profile(text)).stderr


def test_a_rule_can_name_an_encoded_slash(ruled):
    server, policy = ruled('allow = ["GET /p/a%2Fb/*"]')
    sh(f"curl -s {server.url}/p/a%2Fb/x {server.url}/p/a/b/x {server.url}/p/a%2Fb/", policy)
    assert server.seen == ["GET /p/a%2Fb/x"]


@pytest.mark.parametrize(
    ("answer", "questions", "passed"), [(True, 2, 2), ("always", 1, 2), (False, 2, 0)]
)
def test_a_request_can_wait_for_a_person(ruled, home, answer, questions, passed):
    (server, policy), asked = ruled(), []
    script = f"curl -s -X PUT -d x {server.url}/public/a?b; " * 2
    sh(script, policy, confirm=lambda question: asked.append(question) or answer)
    assert asked == [f"allow PUT /public/a?b to {server.host}?"] * questions
    assert server.seen == ["PUT /public/a?b"] * passed
    log = (home / ".local/state/jail/audit/audit.jsonl").read_text()
    assert log.count('"approved"' if passed else '"declined"') == 2
    assert "nobody said yes" in sh(script, policy).denials[0].rule


def test_why_and_the_dry_run_know_the_rules(ruled, cli):
    server, policy = ruled()
    with jail.Jail(policy) as box:
        for method, path, is_allowed in [
            ("GET", "/public/a", True),
            ("GET", "/a", False),
            ("PUT", "/public/a", False),
        ]:
            assert box.why("request", f"{method} {server.url}{path}").allowed == is_allowed
        assert "only for some requests" in box.why("connect", server.host).hint
    plan = json.loads(cli("run", "-p", policy, "--dry-run", "--json", "true").stdout)
    assert "; ask PUT /public/*; allow GET" in plan["requests"][server.host]


def test_downloads_only(internet, cli):
    server, asked = internet.serve(tls=True, handler=Anything), []
    script = f"curl -s {server.url}/a; curl -s -d x {server.url}/b"
    assert sh(script, ask=lambda *_: "always downloads").denials and server.seen == ["GET /a"]
    assert "downloads only" in cli("grants").stdout
    sh(script, ask=True, confirm=lambda question: asked.append(question) or True)
    assert server.seen == ["GET /a", "GET /a", "POST /b"] and len(asked) == 1


class Forge(Handler):
    """Git's own server, behind a token."""

    def do_GET(self):
        body = self.body()
        if TOKEN.encode() not in base64.b64decode(self.headers.get("Authorization", "")[6:]):
            return self.reply(401, WWW_Authenticate="Basic")
        path, _, query = self.path.partition("?")
        env = {
            "GIT_PROJECT_ROOT": str(self.directory),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "me",
        }
        env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
        env |= {"CONTENT_TYPE": self.headers.get("Content-Type", ""), "PATH": os.environ["PATH"]}
        output = subprocess.run(
            ["git", "http-backend"], input=body, env=env, capture_output=True
        ).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        kind = head.decode().partition("Content-Type: ")[2].partition("\r")[0]
        return self.reply(200, content, Content_Type=kind)

    do_POST = do_GET

    def body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)


@pytest.fixture
def forge(internet, ws, site, profile, monkeypatch):
    def start(name="git.test"):
        server = internet.serve(name, tls=True, handler=Forge)
        make_repository(ws)
        git("clone", "-q", "--bare", ".", str(site / "app.git"))
        (ws / "large").write_bytes(os.urandom(2 << 20))  # Git then sends a probe first.
        git("add", "large")
        git("commit", "-qm", "second")
        git("remote", "add", "origin", f"{server.url}/app.git")
        monkeypatch.setenv("TOKEN", TOKEN)
        return server, profile(
            f'[[network.credentials]]\nenv = "TOKEN"\nhosts = ["{server.host}"]', "agent"
        )

    return start


def test_git_fetches_with_a_token_it_never_sees_and_pushes_after_a_yes(forge, site):
    (server, policy), asked, answers = forge(), [], [False, False, True]

    def confirm(question):
        asked.append(question)
        return answers.pop(0)

    with jail.Jail(policy, confirm=confirm) as box:

        def run(script):
            return box.run(["sh", "-c", NO_PROXY + script], text=True)

        fetched = run("GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git fetch 2>&1 && env && git config -l")
        assert fetched.exit_code == 0 and TOKEN not in fetched.stdout and asked == []
        assert run(f"curl -sf -d x {server.url}/api/commits").exit_code == 22
        assert run("git push -q origin main").exit_code != 0
        assert git("log", "-1", "--format=%s", cwd=site / "app.git") == "first\n"
        assert run("git push -q origin main").exit_code == 0
    assert git("log", "-1", "--format=%s", cwd=site / "app.git") == "second\n"
    assert asked[1:] == [f"allow a git push to {server.host}/app.git?"] * 2


def test_the_question_comes_on_the_terminal(forge, terminal, tmp_path):
    _, policy = forge("localhost")
    variables = f"TOKEN={TOKEN} SSL_CERT_FILE={tmp_path}/host-ca.pem"
    terminal.type(f"{variables} {COMMAND} run -p {policy} git push origin main\n")
    terminal.expect(r"allow a git push to localhost:\d+/app.git\? .*\[y/N\] ")
    terminal.type("y\n")
    terminal.expect("main -> main")


def test_another_credentials_host_is_not_asked_about(internet, profile, monkeypatch):
    server = internet.serve(tls=True, handler=Anything)
    monkeypatch.setenv("KEY", TOKEN)
    policy = profile(f'[[network.credentials]]\nenv = "KEY"\nhosts = ["{server.host}"]', "agent")
    code = f"""import urllib.request as u
for path in ("/v1/messages", "/a.git/git-receive-pack"):
    u.urlopen("{server.url}" + path, b'{{"_method": 1}}')"""
    assert py(code, policy).denials and server.seen == ["POST /v1/messages"]
