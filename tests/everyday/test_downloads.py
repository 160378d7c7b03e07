import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import PYTHON, git, make_repository, need, sh
from terminal import COMMAND

import jail

NEW_NODE = os.environ.get("TEST_NODE") or shutil.which("node")
CLIENTS = {
    "curl": "curl -sf {url}/hello",
    "git": "git clone -q {url}/repo.git /tmp/clone",
    "pip": f"{sys.executable} -m pip install -q --retries 0 --disable-pip-version-check "
    "-t /tmp/site -i {url}/simple demo",
    "npm": "cd /tmp && npm install --no-audit --no-update-notifier --fetch-retries 0 "
    "--registry {url} demo",
    "urllib": f"{PYTHON} -c 'import urllib.request as u; u.urlopen(\"{{url}}/hello\")'",
    "httpx": f"{sys.executable} -c 'import httpx; httpx.get(\"{{url}}/hello\").raise_for_status()'",
    "node": "{node} -e 'fetch(\"{url}/hello\").then(r => process.exit(r.ok ? 0 : 1))'",
}


@pytest.fixture(autouse=True)
def our_python(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(sys.executable).parent}")


def publish(client, site, ws, url):
    if client == "git":
        make_repository(ws)
        git("clone", "-q", "--bare", ws, site / "repo.git")
        git("update-server-info", cwd=site / "repo.git")
    elif client == "pip":
        (site / "simple/demo").mkdir(parents=True)
        with zipfile.ZipFile(site / "simple/demo/demo-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(
                "demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1"
            )
            wheel.writestr("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr("demo-1.dist-info/RECORD", "")
    elif client == "npm":
        package = {"name": "demo", "version": "1.0.0"}
        (ws / "package").mkdir()
        (ws / "package/package.json").write_text(json.dumps(package))
        shutil.make_archive(site / "demo", "gztar", ws, "package")
        versions = {"1.0.0": package | {"dist": {"tarball": f"{url}/demo.tar.gz"}}}
        (site / "demo").write_text(
            json.dumps({"dist-tags": {"latest": "1.0.0"}, "versions": versions})
        )
    elif client == "node":
        version = NEW_NODE and subprocess.check_output([NEW_NODE, "-v"], text=True)
        need(version and int(re.search(r"\d+", version)[0]) >= 24, "Node 24, in TEST_NODE")


@pytest.mark.parametrize("tls", [False, True], ids=["http", "https"])
@pytest.mark.parametrize("client", CLIENTS)
def test_real_clients_work_unconfigured(serve, site, ws, client, tls):
    allowed, other = serve(tls), serve(tls)
    publish(client, site, ws, allowed.url)
    extra = [Path(NEW_NODE).parent.parent] if client == "node" else []
    for server in (allowed, other):
        script = CLIENTS[client].format(url=server.url, node=NEW_NODE)
        result = sh(script, allow_host=[allowed.host], read=extra)
        assert (result.exit_code == 0) == (server is allowed), result.stderr
        refused = [denial.target for denial in result.denials if denial.kind == "network"]
        assert refused == [other.host] * (server is other)
    assert allowed.seen and not other.seen


def test_a_person_answers_on_the_outer_terminal(terminal, serve):
    yes, no = serve(), serve()
    script = (
        f"echo y; echo y > /dev/tty; curl -sf {yes.url}/hello {no.url}/hello; read x; echo got-$x"
    )
    terminal.type(f"{COMMAND} run -p dev --ask sh -c '{script}'\n")
    terminal.expect(f"connection to {yes.host}\\? ")
    assert yes.seen == []
    terminal.type("y\n")
    assert "hello" in terminal.expect(f"connection to {no.host}\\? ")
    terminal.type("\n")
    terminal.expect("refused")
    terminal.type("later\r")
    terminal.expect("got-later")
    assert no.seen == []


def test_earlier_output_shows_before_a_question(terminal, serve, ws):
    (ws / "hasty.py").write_text("""
import http.client, os, sys
for host in sys.argv[1:]:
    proxy = http.client.HTTPConnection(os.environ["HTTP_PROXY"].removeprefix("http://"))
    proxy.connect()
    print("." * 50000, "last words", flush=True)
    proxy.request("CONNECT", host)
    proxy.getresponse()
""")
    hosts = [serve().host for _ in range(4)]
    terminal.type(f"{COMMAND} run -p dev --ask {PYTHON} hasty.py {' '.join(hosts)}\n")
    for host in hosts:
        assert "last words" in terminal.expect(f"connection to {host}\\? ", pause=0.02)
        terminal.type("n\n")
    terminal.expect("outer> ")


def test_endless_output_does_not_keep_a_question_away(terminal, serve):
    server = serve()
    script = f"yes & curl -sf -o page {server.url}/hello; kill $!"
    terminal.type(f"{COMMAND} run -p dev --ask --timeout 60s sh -c '{script}'\n")
    terminal.expect(f"connection to {server.host}\\? ")
    terminal.type("y\n")
    terminal.expect("outer> ")
    assert server.seen


def test_chromium_loads_an_allowed_page_and_nothing_else(serve, site, ws):
    need(shutil.which("chromium"), "chromium")
    allowed, other = serve(), serve()
    (site / "page.html").write_text(f'<title>Loaded</title><img src="{other.url}/pixel">')
    shutil.copy(Path(__file__).parents[2] / "examples/browse.py", ws)
    command = [sys.executable, "browse.py", f"{allowed.url}/page.html"]
    result = jail.run(command, "browser", allow_host=[allowed.host], text=True)
    assert result.stdout == "Loaded\n", result.stderr
    assert other.host in [denial.target for denial in result.denials] and other.seen == []
