"""Promise 15: a credential reaches its own hosts, and never the jail."""

import base64

import pytest
from support import sh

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


def test_it_goes_to_no_other_host_even_after_a_redirect(serve, holding):
    api, other, plain = serve(tls=True), serve(tls=True), serve()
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
