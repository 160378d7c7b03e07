import os
import shutil
import sys
from pathlib import Path

import pytest
from support import PROXIED_CURL, PYTHON, need
from terminal import COMMAND

import jail


@pytest.fixture(autouse=True)
def our_python(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(sys.executable).parent}")


def test_a_person_answers_on_the_outer_terminal(terminal, serve):
    yes, no = serve(), serve()
    fetch = f"{PROXIED_CURL} -sf {yes.url}/hello {no.url}/hello"
    script = f"echo y; echo y > /dev/tty; {fetch}; read x; echo got-$x"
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
    script = f"yes & {PROXIED_CURL} -sf -o page {server.url}/hello; kill $!"
    terminal.type(f"{COMMAND} run -p dev --ask --timeout 60s sh -c '{script}'\n")
    terminal.expect(f"connection to {server.host}\\? ")
    terminal.type("y\n")
    terminal.expect("outer> ")
    assert server.seen


def test_chromium_loads_an_allowed_page_and_nothing_else(serve, site, ws):
    need(shutil.which("chromium"), "chromium")
    allowed, other = serve(), serve()
    (site / "page.html").write_text(f'<title>Loaded</title><img src="{other.url}/pixel">')
    shutil.copy(Path(__file__).parents[3] / "examples/browse.py", ws)
    command = [sys.executable, "browse.py", f"{allowed.url}/page.html"]
    result = jail.run(command, "browser", allow_host=[allowed.host], text=True)
    assert result.stdout == "Loaded\n", result.stderr
    assert other.host in [denial.target for denial in result.denials] and other.seen == []
