"""`jail publish`."""

import json
import os
import socket
import urllib.request

import pytest
from support import PYTHON, eventually

import jail

SERVER = [PYTHON, "-m", "http.server", "8000"]


def answers(address):
    try:
        return urllib.request.urlopen(f"http://{address}/README.md").read() == b"TODO: write\n"
    except OSError:
        return False


def test_a_port_of_a_running_jail_opens_and_ends_with_it(named, cli):
    named("--ask")
    cli("exec", "--detach", "work", "--", *SERVER)
    address = cli("publish", "work", "0:8000").stdout.strip()
    assert eventually(lambda: answers(address))
    assert cli("publish", "work", "0:8000").stdout.strip() == address
    (listed,) = (
        j for j in json.loads(cli("ps", "--json").stdout) if j["name"] == "work" and j["published"]
    )
    assert listed["published"] == [{"host": int(address.split(":")[1]), "jail": 8000}]
    assert "opened" in cli("audit", "show").stdout
    cli("stop", "work")
    assert not answers(address)


def test_only_a_jail_that_may_ask_and_never_its_way_out(listener):
    with jail.Jail("dev") as closed, pytest.raises(jail.SetupError, match="may ask"):
        closed.publish("0:8000")
    with jail.Jail("dev", ask=True) as box:
        proxy = box.run(["printenv", "http_proxy"], text=True).stdout.strip().rpartition(":")[2]
        with pytest.raises(jail.SetupError, match="leads out"):
            box.publish(f"0:{proxy}")
        with pytest.raises(jail.SetupError, match="in use"):
            box.publish(f"{listener.getsockname()[1]}:8000")
        box.spawn(SERVER)
        port = box.publish("0:8000")
        assert box.published == {8000: port} and eventually(lambda: answers(f"127.0.0.1:{port}"))


def test_no_jail_can_publish_for_itself():
    with jail.Jail("dev", ask=True) as box:
        code = f"""import socket
s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); s.connect("\\0jail-publish-{box.id}")"""
        assert b"ConnectionRefusedError" in box.run([PYTHON, "-c", code]).stderr
        exec(code + "; s.close()")
        assert box.published == {}


def test_only_a_port_that_was_opened_is_recorded_and_by_both_numbers(home):
    with socket.create_server(("127.0.0.1", 0)) as busy, jail.Jail("dev", ask=True) as j:
        with pytest.raises(jail.SetupError, match="cannot publish"):
            j.publish(f"{busy.getsockname()[1]}:8000")
        outside = j.publish("0:8000")
    lines = (home / ".local/state/jail/audit/audit.jsonl").read_text().splitlines()
    opened = [r["target"] for r in map(json.loads, lines) if r["action"] == "publish"]
    assert opened == [f"127.0.0.1:{outside} to the jail's port 8000"]


def test_a_name_means_the_jail_of_this_state_directory(named, cli, tmp_path):
    elsewhere = os.environ | {"XDG_STATE_HOME": str(tmp_path / "elsewhere")}
    named("--ask")
    assert cli("start", "--name", "work", "--idle", "1m", env=elsewhere).returncode == 0
    try:
        assert cli("publish", "work", "0:8000").stdout.startswith("127.0.0.1:")
        assert "may ask" in cli("publish", "work", "0:8000", env=elsewhere).stderr
    finally:
        cli("stop", "work", env=elsewhere)
