"""`GET https://...`, with which a client leaves TLS to the proxy, and the caller's `no_proxy`."""

import pytest
from support import py

from jail.features.network.owner.upstream import Upstreams
from jail.policy.hosts import Destination

GET = """
import http.client, os
proxy = http.client.HTTPConnection(os.environ["HTTP_PROXY"].removeprefix("http://"))
for url in {urls!r}:
    proxy.request("GET", url, headers={{"X-Token": os.environ.get("TOKEN", "")}} | {headers!r})
    answer = proxy.getresponse()
    print(answer.status, answer.read())
"""


def get(urls, *arguments, headers=None, **options):
    result = py(GET.format(urls=urls, headers=headers or {}), *arguments, **options)
    return [int(line[:3]) for line in result.stdout.splitlines()], result


@pytest.fixture
def with_credential(profile, monkeypatch):
    monkeypatch.setenv("TOKEN", "canary-token")
    return lambda host: profile(f'[[network.credentials]]\nenv = "TOKEN"\nhosts = ["{host}"]')


def test_only_an_allowed_and_verified_server_is_reached(serve):
    good, forged, unlisted = serve(tls=True), serve(tls=True, trusted=False), serve(tls=True)
    urls = [f"{server.url}/hello" for server in (good, good, forged, unlisted)]
    statuses, result = get(urls, allow_host=[good.host, forged.host])
    assert statuses == [200, 200, 403, 403]
    assert "not trusted" in result.denials[0].rule
    assert len(good.seen) == 2 and forged.seen == unlisted.seen == []


def test_the_host_header_is_checked(serve):
    server = serve(tls=True)
    urls, headers = [f"{server.url}/hello"], {"Host": "other.test"}
    assert get(urls, headers=headers, allow_host=[server.host])[0] == [403]
    assert server.seen == []


def test_a_credential_goes_only_to_its_host_and_is_starred(serve, with_credential):
    own, other = serve(tls=True), serve(tls=True)
    urls = [f"{own.url}/echo", f"{other.url}/echo"]
    statuses, result = get(urls, with_credential(own.host), allow_host=[other.host])
    assert statuses == [200, 200] and "canary" not in result.stdout
    assert own.seen[0][2]["X-Token"] == "canary-token"
    assert "canary" not in str(other.seen)


def test_a_plain_connection_is_not_reused_for_https(serve, with_credential):
    plain = serve()
    urls = [f"http://{plain.host}/hello", f"https://{plain.host}/hello"]
    assert get(urls, with_credential(plain.host))[0] == [200, 502]
    assert len(plain.seen) == 1 and "canary" not in str(plain.seen)


def test_the_hosts_own_proxy_gets_a_tunnel(serve, with_credential, monkeypatch):
    upstream, server = serve(), serve(tls=True)
    monkeypatch.setenv("all_proxy", upstream.url)
    assert get([f"{server.url}/hello"], with_credential(server.host))[0] == [200]
    assert [request[:2] for request in upstream.seen] == [("CONNECT", server.host)]


@pytest.mark.parametrize(
    ("entry", "exempt", "proxied"),
    [
        ("10.0.0.0/8", "10.1.2.3:80", "11.1.2.3:80"),
        ("10.1.2.3/24", "10.1.2.9:80", "example.com:80"),
        ("fd00::/8", "[fd00::1]:80", "10.1.2.3:80"),
        ("[fd00:0::1]", "[fd00::1]:80", "[fd00::2]:80"),
        ("[fd00::1]:80", "[fd00::1]:80", "[fd00::1:80]:80"),
        ("10.1.2.3:81", "10.1.2.3:81", "10.1.2.3:80"),
        ("10.0.0.0/99, .example.com", "a.example.com:80", "10.0.0.0:80"),
    ],
)
def test_no_proxy(entry, exempt, proxied, monkeypatch):
    """Only a choice is made here. Nothing connects."""
    monkeypatch.setenv("http_proxy", "proxy.test:3128")
    monkeypatch.setenv("no_proxy", entry)
    assert Upstreams().choose(Destination.parse(exempt), tunnel=False) is None
    assert Upstreams().choose(Destination.parse(proxied), tunnel=False)
