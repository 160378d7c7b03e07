"""Reading a task's compose file."""

import importlib.util
import re
from pathlib import Path

import pytest
from support import need

import jail


@pytest.fixture
def read(ws):
    need(importlib.util.find_spec("dotenv"), "python-dotenv")
    from jail.agents import compose
    from jail.agents.compose_variables import Variables

    def service(lines="", top="", given=(), kept=(), text=None):
        indented = "".join(f"    {line}\n" for line in f"image: base\n{lines}".splitlines())
        content = text or f"services:\n  main:\n{indented}{top}"
        (ws / "compose.yaml").write_bytes(content.encode(errors="surrogateescape"))
        source = compose.Source(ws, ws, Variables(dict(given), kept))
        return compose.read(source, "compose.yaml", "main", compose.Service())

    return service


def test_known_keys_are_honoured(read, ws):
    found = read(
        """\
build: {context: app, dockerfile: Other, args: [A=1], target: last}
entrypoint: /start --now
command: [sleep, 010]
user: 1000:1000
working_dir: /app
environment: {FLAG: no, PORTS: 22:22, VERSION: 1.10, x-own: kept, UNSET: }
network_mode: none
init: true
mem_limit: 1.5gb
deploy: {resources: {limits: {cpus: '0.5'}, reservations: {memory: 1g}}}
healthcheck: {test: test -e /ready, interval: 1m30s, retries: 2}
privileged: false
restart: no
x-local: true""",
        top="version: '3'\nx-anything: [1]",
    )
    assert found.build == (ws / "app", ws / "app/Other", (("A", "1"),), "last")
    assert (found.entrypoint, found.command) == (("/start", "--now"), ("sleep", "010"))
    assert (found.user, found.working_dir, found.has_network) == ("1000:1000", "/app", False)
    assert found.environment == {"FLAG": "no", "PORTS": "22:22", "VERSION": "1.10", "x-own": "kept"}
    assert (found.cpus, found.memory, found.init) == (0.5, 3 << 29, True)
    assert found.healthcheck == (("CMD-SHELL", "test -e /ready"), 90, 0, 0, 2)


def test_a_file_as_windows_saves_it_and_anchors_read_the_same(read):
    text = "\ufeff# A task.\r\nx-a: &a\r\n  image: base\r\nservices:\r\n  main:\r\n    <<: *a\r\n"
    assert read(text=text) == read()


@pytest.mark.parametrize(
    ("lines", "top", "said"),
    [
        ("", "  db: {image: other}", "has several: main, db"),
        ("privileged: true", "", "services.main.privileged: true"),
        ("volumes: ['/:/host']\ncap_add: [ALL]", "", "main.volumes, services.main.cap_add"),
        ("invented_later: 1", "", "cannot reproduce services.main.invented_later"),
        ("network_mode: host", "", "network_mode: host"),
        ("platform: linux/s390x", "", "platform"),
        ("deploy: {resources: {reservations: {devices: []}}}", "", "reservations.devices"),
        ("build: {ssh: [default]}", "", "build.ssh"),
        ("", "include: [other.yaml]", "cannot reproduce include"),
        ("build: ..", "", "outside the task's directory"),
        ("build: {dockerfile: /etc/passwd}", "", "outside the task's directory"),
        ("env_file: link", "", "outside the task's directory"),
        ("env_file: README.md", "", "line 1 is not NAME=VALUE"),
        ("mem_limit: lots", "", "should be like 512m"),
        ("command: {a: b}", "", "command is not a string"),
        ("command: !reset []", "", "!reset"),
        ("user: ${", "", "malformed"),
        ("user: ${ABSENT_HERE:?say who}", "", "needs the variable ABSENT_HERE: say who"),
        ("user: \udcff", "", "utf-8"),
        ("x-a: &a [1]\nx-b: [" + "*a, " * 40 + "]", "", "more than 32 aliases"),
        ("x-a: " + "[" * 600, "", "compose.yaml"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_the_rest_is_refused(read, secret, lines, top, said):
    Path("link").symlink_to(secret)
    with pytest.raises(jail.ProfileError, match=re.escape(said)):
        read(lines, top)


def test_a_service_of_another_name_would_be_a_second_container(read):
    with pytest.raises(jail.ProfileError, match="must be named main"):
        read(text="services: {other: {image: base}}")


def test_variables_expand_as_in_compose(read, ws):
    (ws / "app.env").write_text("\ufeff# Settings.\r\nB=\"$V_A!\"\r\nC='$V_A'\r\nD=file\r\n")
    (ws / "later.env").write_text("D=${B}later\n")
    found = read(
        """\
env_file: [app.env, later.env]
environment:
  - E=$$V_A ${V_A} $V_A. ${V_NO:-${V_A}x} ${V_EMPTY-d}${V_EMPTY:-e} ${V_A:+y}${V_NO+n} 5$
  - V_A""",
        given={"V_A": "a", "V_EMPTY": ""},
    )
    expected = {"B": "a!", "C": "$V_A", "D": "a!later", "E": "$V_A a a. ax e y 5$", "V_A": "a"}
    assert found.environment == expected
    (ws / ".env").write_text("V_WHO=dev\n")
    assert read("user: $V_WHO").user == "dev"


@pytest.mark.parametrize("lines", ["environment: [V_KEY]", "environment: {V_KEY: '${V_KEY:-x}'}"])
def test_a_task_reads_your_variable_only_if_the_profile_keeps_it(read, monkeypatch, lines):
    monkeypatch.setenv("V_KEY", "canary")
    with pytest.raises(jail.ProfileError, match=r"env\.keep") as refusal:
        read(lines)
    assert "canary" not in str(refusal.value)
    assert read(lines, kept=["V_KEY"]).environment == {"V_KEY": "canary"}
