"""Answers that last, and questions and refusals under a full-screen program."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PROXIED_CURL, PYTHON, sh
from terminal import COMMAND

import jail
from jail import places
from jail.features.network.storage import Answers
from jail.policy.hosts import Destination
from jail.terminal.screen import Screen
from jail.terminal.sequences import Filter

# Like Node, it redraws only when the size has changed.
FULL_SCREEN = r"""
import os, signal, subprocess, sys, time, tty
url, enter, leave = sys.argv[1], *(sys.argv[2].replace("E", "\x1b").split("/"))
tty.setraw(0)
os.write(1, f"{enter}\x1b[?25l\x1b[?1003h".encode())
fetch = subprocess.Popen(["curl", "--noproxy", "none", "-sf", url], stdout=subprocess.PIPE)
sizes, until = [os.get_terminal_size()], time.monotonic() + 30
while time.monotonic() < until:
    os.write(1, b"\x1b[Hframe")
    time.sleep(0.01)
    if os.get_terminal_size() != sizes[-1]:
        sizes.append(os.get_terminal_size())
    if fetch.poll() is not None and (len(sizes) == 3 or fetch.returncode):
        break
os.write(1, f"{leave}got {fetch.stdout.read()} widths {[s.columns for s in sizes]}.".encode())
"""


def fetch(server):
    return f"{PROXIED_CURL} -sf {server.url}/hello"


def stored(cli, *more):
    return [
        f"{row['host']}:{row['port']}" for row in json.loads(cli("grants", "--json", *more).stdout)
    ]


def test_always_serves_later_jails_of_that_workspace_that_ask(terminal, serve, cli, tmp_path):
    server, once = serve(), serve()
    for each, answer in ((server, "a"), (once, "y")):
        terminal.type(f"{COMMAND} run -p dev --ask {fetch(each)}\n")
        terminal.expect(r"a = always for this workspace.*\) \[y/N\] ")
        terminal.type(f"{answer}\n")
        terminal.expect("hello.*outer> ")
    assert stored(cli) == [server.host]
    assert sh(fetch(server), ask=True).stdout == "hello"
    assert sh(f"curl -sf {server.url}/hello", ask=True).stdout == "hello"  # By the gateway.
    assert sh(fetch(once), ask=True).denials
    assert sh(fetch(server), allow_host=[once.host]).denials
    (other := tmp_path / "other").mkdir()
    assert sh(fetch(server), ask=True, workspace=other).denials and not stored(cli, "-w", other)
    assert "always" in cli("why", "--ask", "connect", server.host).stdout
    assert cli("why", "connect", server.host).returncode == 1
    plan = json.loads(cli("run", "--ask", "--dry-run", "--json", "ls").stdout)
    assert plan["remembered_hosts"] == [server.host]
    assert cli("grants", "remove", "127.0.0.1").returncode == 0
    assert sh(fetch(server), ask=True).denials
    assert "no answer" in cli("grants", "remove", "127.0.0.1").stderr


def test_deny_and_the_address_check_beat_a_stored_answer(serve, profile, cli, monkeypatch):
    server = serve()
    assert sh(fetch(server), ask=lambda host, port: "always").stdout == "hello"
    denying = profile('[network]\nask = true\ndeny = ["127.0.0.1"]')
    assert "network.deny" in sh(fetch(server), denying).denials[0].rule
    assert cli("why", "-p", denying, "connect", server.host).returncode == 1
    monkeypatch.setattr(
        "jail.features.network.owner.connector.resolve", lambda destination: ["127.0.0.1"]
    )
    by_name = f"curl -sf http://app.example.com:{server.port}/hello"
    sh(by_name, ask=lambda host, port: "always")
    assert f"app.example.com:{server.port}" in stored(cli)
    assert "a loopback address" in sh(by_name, ask=True).denials[0].rule
    assert sh(by_name, ask=True, allow_host=[server.host]).stdout == "hello"


def test_a_named_jail_stores_and_takes_answers(terminal, serve, cli):
    asked, elsewhere = serve(), serve()
    assert cli("start", "-p", "dev", "--ask", "--name", "work").returncode == 0
    try:
        terminal.type(f"{COMMAND} exec work {fetch(asked)}\n")
        terminal.expect(r"\[y/N\] ")
        terminal.type("always\n")
        terminal.expect("hello.*outer> ")
        assert stored(cli) == [asked.host]
        command = ["exec", "work", *fetch(elsewhere).split()]
        assert cli(*command, start_new_session=True).returncode != 0
        sh(fetch(elsewhere), ask=lambda host, port: "always")
        assert cli(*command, start_new_session=True).stdout == "hello"
    finally:
        cli("stop", "work")


def test_a_named_jail_asks_only_if_its_profile_does(terminal, serve, cli):
    assert cli("start", "-p", "dev", "--allow-host", serve().host, "--name", "work").returncode == 0
    try:
        terminal.type(f"{COMMAND} exec work {fetch(serve())}\n")
        assert "y/N" not in terminal.expect("y/N|outer> ")
    finally:
        cli("stop", "work")


def test_writers_lose_nothing_and_a_damaged_file_is_named(ws, home):
    answers = Answers(places.state_dir(), str(ws))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(answers.add, (Destination("example.com", n) for n in range(1, 25))))
    assert len(answers.load()) == 24
    (file,) = (home / ".local/state/jail/grants").iterdir()
    assert sh(f"echo > {file}", write=[home / ".local"]).exit_code != 0
    for text in ('{"version": 2}', '{"version": 3, "allowed": {}, "downloads": {}}'):
        file.write_text(text)
        with pytest.raises(jail.SetupError, match=f"{file} is damaged, or not in a format"):
            sh("true", ask=True)


@pytest.mark.parametrize("switches", ["E[?1049h/E[?1049l", "/"])
def test_a_question_gets_a_blank_page_and_the_program_redraws(switches, terminal, serve, ws):
    (ws / "app.py").write_text(FULL_SCREEN)
    terminal.type(f"{COMMAND} run -p dev --ask {PYTHON} app.py {serve().url}/hello '{switches}'\n")
    before = terminal.expect(r"\[y/N\] ")
    page = before.rpartition("frame")[2]
    assert before.count("\x1b[?1049h") == 1
    assert all(each in page for each in ("\x1b[2J", "\x1b[?25h", "\x1b[?1003l"))
    terminal.type("y\n")
    back = terminal.expect("frame")
    assert back.startswith("y\r\n") and "\x1b[?25l" in back and "\x1b[?1003h" in back
    assert ("\x1b[?1049l" in back) == (switches == "/")
    terminal.expect(r"got b'hello' widths \[80, 79, 80\]")


@pytest.mark.parametrize("switches", ["E[?1049h/E[?1049l", "E[?1049h/", "/"])
def test_refusals_are_summed_up_after_a_success(switches, terminal, serve, ws):
    (ws / "app.py").write_text(FULL_SCREEN)
    allowed, refused = serve(), serve()
    run = f"{COMMAND} run -p dev --allow-host {allowed.host}"
    terminal.type(f"{run} {PYTHON} app.py {refused.url} '{switches}'; echo status $?\n")
    during = terminal.expect("widths")
    after = terminal.expect("status 0")
    assert "jail:" not in during and after.count(f"--allow-host {refused.host}") == 1
    summary_starts = (during + after).partition("jail:")[0]
    assert summary_starts.count("\x1b[?1049h") == summary_starts.count("\x1b[?1049l")


def test_a_held_alert_is_shown_when_the_screen_is_free(terminal, serve):
    allowed, refused = serve(), serve()
    script = f'printf "\\033[?1049h"; sleep 0.2; {fetch(refused)}; printf "\\033[?1049l"; read x'
    terminal.type(f"{COMMAND} run -p dev --allow-host {allowed.host} sh -c '{script}'\n")
    assert "\x1b[?1049l" in terminal.expect("jail: alert")
    terminal.type("\n")
    terminal.expect("outer> ")


def test_modes_are_followed_however_the_output_is_cut():
    output = b"a\x1b[?1049;1003h\x1b[2;20r\x1b[>1ub\x1b[?25l"
    whole, by_byte = Screen(), Screen()
    whole.follow(output)
    joining = Filter(lambda kind, sequence: True)
    for byte in output:
        by_byte.follow(joining.feed(bytes([byte])))
    assert by_byte.is_alternate and by_byte.back_from_page() == whole.back_from_page()
    assert "\x1b[<u\x1b[2;20r" in whole.back_from_page()
