"""What the proxy does with a registry's login, and whose files can supply one."""

import pytest
from support import sh

from jail.features.network.owner import logins
from jail.features.network.plan.logins import Login
from jail.plan import untrusted
from jail.plan.host import Host

SECRET = "canary-0123456789"


def logins_seen(server):
    return [headers.get("Authorization") for _, _, headers in server.seen]


def fetch(server, options="", path="/hello", **more):
    more.setdefault("allow_host", [server.host])
    return sh(f"curl -sS {options} {server.url}{path}", **more)


@pytest.fixture
def server(registry, save):
    started = registry(tls=True)
    save(".npmrc", f"registry={started.url}/\n//{started.host}/:_authToken={SECRET}\n")
    return started


def test_settings_allow_no_host(server, registry):
    result = fetch(server, allow_host=[registry(tls=True).host])
    assert not server.seen and server.host in [denial.target for denial in result.denials]
    assert fetch(server).stdout == "hello" and logins_seen(server) == [f"Bearer {SECRET}"]


def test_a_yes_brings_the_login_too(server):
    assert fetch(server, allow_host=[], ask=lambda host, port: True).stdout == "hello"
    assert logins_seen(server) == [f"Bearer {SECRET}"]


def test_it_is_masked_and_goes_to_no_other_server(server, registry):
    assert "Bearer ****" in fetch(server, path="/echo").stdout
    other = registry(tls=True)
    placeholder = "-H 'Authorization: Bearer jail-placeholder-registry-0-value'"
    fetch(other, placeholder, allow_host=[server.host, other.host])
    assert logins_seen(other) == ["Bearer jail-placeholder-registry-0-value"]


def test_it_cannot_publish(server):
    placeholder = "-H 'Authorization: Bearer jail-placeholder-registry-0-value'"
    assert "only downloads" in fetch(server, f"{placeholder} -X PUT -d x").stdout
    assert fetch(server, placeholder).stdout == "hello"
    assert logins_seen(server) == [f"Bearer {SECRET}"]


def test_a_profiles_credential_takes_its_place(server, save, profile, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    save(".npmrc", f"//{server.host}/:_authToken=${{TOKEN}}")
    policy = profile(f'[[network.credentials]]\nenv = "TOKEN"\nhosts = ["{server.host}"]')
    assert "jail-placeholder-TOKEN-value" in sh("cat $npm_config_globalconfig", policy).stdout


def test_a_profiles_credential_can_be_a_basic_login(server, save, profile, monkeypatch):
    monkeypatch.setenv("TOKEN", "bWU6bWluZQ==")
    save(".npmrc", f"//{server.host}/:_auth=${{TOKEN}}")
    fetch(server, profile=profile(f'[[network.credentials]]\nenv="TOKEN"\nhosts=["{server.host}"]'))
    assert logins_seen(server) == ["Basic bWU6bWluZQ=="]


def test_it_is_never_sent_in_the_clear(registry, save):
    plain = registry(tls=False)
    save(".npmrc", f"registry={plain.url}/\n//{plain.host}/:_authToken={SECRET}\n")
    result = sh(f"curl -s {plain.url}/hello; false npm", allow_host=[plain.host])
    assert logins_seen(plain) == [None]
    assert any("only over HTTPS" in warning for warning in result.warnings)


def test_the_authority_in_the_settings_is_trusted(server, home, tmp_path, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    assert "not trusted" in str(fetch(server).denials)
    with open(home / ".npmrc", "a") as file:
        file.write(f"cafile={tmp_path}/host-ca.pem\n")
    assert fetch(server).stdout == "hello"


def test_a_workspaces_login_lasts_only_for_the_hosts_that_no_jail_chose(registry, ws):
    first, later = registry(tls=True), registry(tls=True)
    (ws / ".npmrc").write_text(f"//{first.host}/:_authToken={SECRET}\n")
    fetch(first), fetch(first)
    assert logins_seen(first) == [f"Bearer {SECRET}"] * 2
    (ws / ".npmrc").write_text(f"//{later.host}/:_authToken={SECRET}\n")
    fetch(later)
    untrusted.clear(Host(), str(ws))
    fetch(later)
    assert logins_seen(later) == [None, f"Bearer {SECRET}"]


def test_a_workspaces_login_wins_at_the_users_registry(server, ws):
    untrusted.add([str(ws)])
    (ws / ".npmrc").write_text(f"//{server.host}/:_authToken=of-the-project\n")
    fetch(server)
    assert logins_seen(server) == ["Bearer of-the-project"]


def test_a_workspace_gets_none_of_the_callers_variables(registry, ws, monkeypatch):
    server = registry(tls=True)
    monkeypatch.setenv("OTHER_KEY", SECRET)
    (ws / ".npmrc").write_text(f"//{server.host}/:_authToken=${{OTHER_KEY}}\n")
    fetch(server)
    assert logins_seen(server) == [None]


@pytest.mark.parametrize(
    ("method", "target", "given", "sent"),
    [
        ("GET", "/a/demo", None, "a"),
        ("GET", "/ab/demo", None, "root"),
        ("HEAD", "/a/b/demo", None, "a/b"),
        ("GET", "/a/demo", "Bearer <a/b>", "a/b"),
        ("GET", "/a/demo", "Bearer own", "Bearer own"),
        ("GET", "/x.git/info/refs?service=git-upload-pack", None, None),
        ("POST", "/a/-/npm/v1/security/advisories/bulk", None, "a"),
        ("POST", "/a/publish?/-/npm/v1/security/audits", None, None),
        ("PUT", "/a/demo", None, None),
        ("DELETE", "/a/demo", None, None),
    ],
)
def test_which_login_a_request_gets(method, target, given, sent):
    known = [
        Login("example.com", 443, path, "Authorization", name, (), f"<{name}>")
        for path, name in (("/a/b/", "a/b"), ("/a", "a"), ("/", "root"))
    ]
    headers = [(b"authorization", given.encode())] if given else []
    added = logins.add(method.encode(), target.encode(), headers, known)
    assert [value.decode() for _, value in added] == ([sent] if sent else [])
