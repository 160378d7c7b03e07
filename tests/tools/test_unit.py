"""`jail unit`. tests/guest/units runs what it prints under real systemd."""

import dataclasses
import os
import pwd
import shlex
import shutil
import subprocess
from pathlib import Path

import click
import pytest
from support import need

import jail
from jail.cli.run import run
from jail.tools.unit import cli as command_line, text as units

TEMPLATE = Path(__file__).parents[2] / "systemd/jail-worker@.service"
WORKER = units.Service(
    name="jail-worker@",
    user="jail-worker",
    jail=("/usr/local/bin/jail",),
    options=(
        *("--profile", "worker", "--workspace", f"/srv/jail-workers/{units.INSTANCE}"),
        *("--timeout", "none"),
    ),
    command=("/usr/local/bin/worker",),
    profile=jail.Profile.load("worker"),
    readable=(),
    writable=(f"/srv/jail-workers/{units.INSTANCE}",),
)


@pytest.fixture
def unit(cli):
    def settings(*arguments, name="agent", command=("true",)):
        done = cli("unit", *arguments, "--name", name, "--", *command)
        assert done.returncode == 0, done.stderr
        found = {"text": done.stdout}
        for key, _, value in (line.partition("=") for line in done.stdout.splitlines()):
            found.setdefault(key, []).append(value)
        return found

    return settings


def analyze(tmp_path, text, *words):
    need(shutil.which("systemd-analyze"), "systemd-analyze")
    (path := tmp_path / "agent.service").write_text(text)
    return subprocess.run(["systemd-analyze", *words, path], capture_output=True, text=True)


def test_it_verifies_and_runs_with_the_same_options(unit, ws):
    made = unit(
        "-p", "review", "--hide", "a", "--hide", "b", "--memory", "1G", command=["ls", "-l"]
    )
    shared = f"--profile review --workspace {ws} --hide a --hide b --memory 1G"
    assert made["ExecStartPre"][0].endswith(f"jail verify {shared}")
    assert made["ExecStart"][0].endswith(f"jail run {shared} -- ls -l")
    assert (made["Delegate"], made["StateDirectory"]) == (["yes"], ["jail-agent"])


def test_every_option_of_run_survives_the_trip():
    shared = [p for p in run.params if p.name in {p.name for p in command_line.unit.params}]
    shared = [p for p in shared if isinstance(p, click.Option)] + [
        click.Option(["-x"], is_flag=True)
    ]
    given = [w for p in shared for w in ([p.opts[0]] if p.is_flag else [p.opts[0], "-1"] * 2)]

    def parse(words):
        return click.Command("run", params=shared).make_context("run", list(words)).params

    assert len(shared) > 10 and parse(command_line._words(shared, parse(given))) == parse(given)


def test_user_becomes_the_services_account(unit):
    made = unit("--user", "somebody")
    assert made["User"] == ["somebody"] and "--user" not in made["ExecStart"][0]
    assert unit()["User"] == [pwd.getpwuid(os.getuid()).pw_name if os.getuid() else "jail-worker"]


def test_a_profile_of_the_callers_own_is_named_by_its_path(unit, home):
    (own := home / ".config/jail/profiles/dev.toml").parent.mkdir(parents=True)
    own.write_text('extends = "dev"')
    assert str(own) in shlex.split(unit("-p", "dev")["ExecStart"][0])


def test_only_what_the_jail_may_write_is_writable(unit):
    assert "ReadWritePaths" not in unit("-w", "/srv/a")
    assert unit("-w", "/srv/a", "-p", "triage")["ReadWritePaths"] == ["/srv/a"]
    assert unit("-w", "/srv/a", "--write", "../b")["ReadWritePaths"] == ["/srv/b"]
    assert "/home/ann" in unit("-w", "/home/ann/project")["BindReadOnlyPaths"]
    assert "/var/tmp/a" in unit("-w", "/var/tmp/a")["BindReadOnlyPaths"]
    assert "/var/tmp/a" in unit("-w", "/var/tmp/a", "-p", "dev")["BindPaths"]


def test_what_the_profile_allows_the_unit_allows(unit, profile):
    made = unit("-p", profile('[syscalls]\nallow = ["ptrace"]\n[files]\ndevices = ["/dev/fuse"]'))
    assert "ptrace" in made["SystemCallFilter"] and made["DeviceAllow"] == ["/dev/fuse rw"]


def test_the_callers_values_stay_out(unit, cli, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "canary-token")
    made = unit("--env", "API_TOKEN", "--env", "TOKENIZERS_PARALLELISM=0")
    assert "canary" not in made["text"] and "--env API_TOKEN --env TOKENIZERS" in made["text"]
    refused = cli("unit", "--env", "API_TOKEN=canary-token", "--name", "a", "true")
    assert (refused.returncode, refused.stdout) == (125, "") and "canary" not in refused.stderr


def test_hostile_arguments_add_no_line_and_systemd_accepts_them(unit, tmp_path):
    made = unit(command=["echo", "%n", "$HOME", "", ";", 'a"\\', "x\nUser=root", "\u202e"])
    assert made["ExecStart"][0].endswith(
        r'-- echo "%%n" "$$HOME" "" ";" "a\"\\" "x\x0aUser=root" "\xe2\x80\xae"'
    )
    assert len(made["text"].splitlines()) == len(unit()["text"].splitlines())
    checked = analyze(tmp_path, made["text"], "verify")
    assert checked.returncode == 0 and "agent.service" not in checked.stderr


@pytest.mark.parametrize(
    "bad",
    [
        *(("--name", name) for name in ("", "a b", "a\nUser=root", "../a", "%n", "a@b")),
        *(("--user", user) for user in ("root", "0", "a\nb", "%u")),
        ("-p", "dev", "-w", "/srv/a\nUser=root"),
        ("--memory", "lots"),
        ("--env", b"A=\xff"),
    ],
)
def test_what_a_unit_cannot_say_is_refused(cli, bad):
    done = cli("unit", "--name", "agent", *bad, "--", "true")
    assert (done.returncode, done.stdout) == (125, "") and done.stderr.startswith("jail: ")


@pytest.mark.parametrize("network", [False, True])
@pytest.mark.parametrize("path", ["/srv/a", "/home/ann/a", "/var/tmp/a"])
def test_the_score_is_three_or_better(tmp_path, network, path):
    profile = dataclasses.replace(WORKER.profile, ports=(5432,) * network)
    text = units.text(WORKER._replace(name="agent", options=(), profile=profile, writable=(path,)))
    assert ("PrivateNetwork" in text) == ("IPAddressDeny" in text) == (not network)
    done = analyze(tmp_path, text, "security", "--offline=true", "--threshold=30")
    assert done.returncode == 0, done.stdout


def test_the_shipped_template_is_what_the_generator_prints(unit):
    assert TEMPLATE.read_text() == units.text(WORKER)
    made = unit("-p", "worker", "-w", "/srv/jail-workers", "--timeout", "none", name="jail-worker@")
    assert units.command_line(("run", *WORKER.options)) in made["ExecStart"][0]


@pytest.mark.parametrize(("name", "code"), [("PGPASSWORD", 125), ("AUTHTOKEN", 125), ("BYPASS", 0)])
def test_a_secrets_name_needs_no_underscore(cli, name, code):
    assert cli("unit", "--env", f"{name}=x", "--name", "agent", "true").returncode == code


def test_the_named_template_is_valid_and_as_hard_as_the_workers(tmp_path):
    text = TEMPLATE.with_name("jail-named@.service").read_text()
    hardening = TEMPLATE.read_text().partition("ProtectSystem=")[2]
    assert text.endswith(hardening.replace("jail-workers", "jail-named"))
    checked = analyze(tmp_path, text.replace("/usr/local/bin/jail", "/bin/true"), "verify")
    assert checked.returncode == 0 and "agent.service" not in checked.stderr
    assert analyze(tmp_path, text, "security", "--offline=true", "--threshold=30").returncode == 0
