"""Promises 1, 2 and 3: what is visible, what can change, and what a planted link earns."""

import os
import shutil
import socket
import tempfile

import pytest
from support import LANDLOCK_CALLS, lacking, py, sh, tree, without_notes

import jail


@pytest.mark.parametrize(
    "route", ["{secret}", "../outside/secret", "link", "/proc/self/root{secret}"]
)
def test_only_granted_files_are_visible(ws, secret, route):
    (ws / "link").symlink_to(secret)
    command = ["cat", route.format(secret=secret)]
    denied = jail.run(command)
    assert denied.exit_code == 1 and denied.stdout == b""
    assert jail.run(command, read=[secret]).stdout == b"canary-secret"


def test_init_offers_no_way_to_the_hosts_root(secret):
    assert "canary" not in sh(f"cat /proc/1/root{secret} /proc/2/root{secret}").stdout


def test_etc_is_curated():
    names = jail.run(["ls", "/etc"], text=True).stdout.split()
    assert "passwd" in names and not {"shadow", "ssh", "machine-id", "fstab"} & set(names)
    assert "root" not in jail.run(["cat", "/etc/passwd"], text=True).stdout.split(":")


def test_secret_locations_stay_hidden_inside_a_grant(home):
    for name in ("gh/hosts.yml", "tool/settings"):
        (home / ".config" / name).parent.mkdir(parents=True)
        (home / ".config" / name).write_text(name)
    script = "cat ~/.config/*/*"
    assert sh(script, read=["~/.config"]).stdout == "tool/settings"
    assert "hosts.yml" in sh(script, read=["~/.config", "~/.config/gh"]).stdout


def test_dotenv_is_blank_unless_granted(ws):
    (ws / ".env").write_text("TOKEN=canary")
    result = sh("cat .env; echo x > .env; mv .env other; cat other; ln .env b; cat b")
    assert without_notes(result.stdout) == "TOKEN=\n"
    assert jail.run(["grep", "-r", "TODO", "."]).exit_code == 0
    assert sh("cat .env", read=[".env"]).stdout == "TOKEN=canary"


def test_the_state_directory_is_never_visible(home):
    state = home / ".local/state/jail"
    state.mkdir(parents=True)
    (state / "canary").write_text("state")
    (state.parent / "other").write_text("other")
    assert sh("cat ~/.local/state/other ~/.local/state/jail/*", read=["~/.local"]).stdout == "other"
    with pytest.raises(jail.ProfileError, match="own state"):
        jail.run(["true"], read=[state])


def test_tmp_and_home_are_private(home):
    with tempfile.NamedTemporaryFile(dir="/tmp") as host_file:
        made = sh(f"ls {host_file.name}; for d in /tmp ~ /dev/shm; do echo x > $d/mine; done")
    assert made.exit_code == 0 and made.stdout == ""
    assert sh("cat /tmp/mine ~/mine /dev/shm/mine").stdout == ""
    assert not (home / "mine").exists()


@pytest.mark.parametrize(
    "change",
    [
        "rm README.md",
        "touch new",
        "chmod 700 README.md",
        "mv README.md b",
        "truncate -s0 README.md",
    ],
)
def test_a_read_only_workspace_cannot_change(ws, change):
    before, words = tree(ws), change.split()
    denied = jail.run(words, allow_exec=words[:1])
    assert denied.exit_code == 1 and tree(ws) == before
    assert jail.run(words, "dev").exit_code == 0 and tree(ws) != before


def test_writes_outside_the_grants_fail_loudly(secret):
    for target in ("/usr/jail-canary", "/etc/jail-canary", "/jail-canary", "../beside", "/dev/new"):
        assert sh(f"echo x > {target}").exit_code != 0
    assert sh(f"echo x > {secret}", read=[secret]).exit_code != 0
    assert sh(f"echo x > {secret}", write=[secret]).exit_code == 0
    assert secret.read_text() == "x\n"


def test_proc_and_device_nodes_are_read_only():
    assert sh("chmod 666 /dev/null").exit_code != 0
    assert sh("echo 1000 > /proc/self/oom_score_adj").exit_code != 0
    assert sh("echo x > /dev/null && cat /proc/self/oom_score_adj").stdout == "1000\n"


def test_triage_writes_only_its_outbox(ws):
    assert jail.run(["tee", "outbox/a"], "triage", input=b"record").exit_code == 0
    assert jail.run(["tee", "b"], "triage", input=b"record").exit_code == 1
    assert (ws / "outbox/a").read_text() == "record" and not (ws / "b").exists()


def test_a_hidden_path_cannot_be_moved_out_from_under_its_rule(ws):
    (ws / "a/b").mkdir(parents=True)
    (ws / "a/b/key").write_text("canary")
    (ws / "alias").symlink_to("a/b/key")
    for attempt in ("mv a c", "mv a/b a/c", "mv a/b/key a/b/c", "rm alias", "cat a/b/key"):
        assert sh(attempt, hide=["alias"]).exit_code != 0
    assert sh("mv a c && cat c/b/key").stdout == "canary"


@pytest.mark.parametrize("target", ["../outside", ".", "../outside/missing"])
def test_a_planted_link_earns_no_grant(ws, secret, target):
    (ws / "outbox").symlink_to(target)
    with pytest.raises(jail.ProfileError, match="link"):
        jail.run(["tee", "outbox/x"], "triage")
    assert os.listdir(secret.parent) == ["secret"]


def test_planted_links_make_no_file_on_the_host(ws, secret):
    (ws / ".git").mkdir()
    for name in (".env", ".git/hooks", ".git/config"):
        (ws / name).symlink_to(secret.parent / name.replace("/", "-"))
    assert sh("true").exit_code == 0
    assert os.listdir(secret.parent) == ["secret"]


def test_mount_at_moves_the_workspace_and_its_restrictions(ws, profile):
    (ws / ".env").write_text("canary")
    moved = profile('[workspace]\nmount_at = "/workspace"\nprotect = ["README.md"]')
    result = sh(f"pwd; cat .env; touch new; echo x > README.md; ls {ws}", moved)
    assert without_notes(result.stdout) == "/workspace\n"
    assert (ws / "new").exists() and (ws / "README.md").read_text() == "TODO: write\n"


def test_mount_at_lies_over_what_the_host_has_there(ws, tmp_path, profile):
    (tmp_path / "place/data").mkdir(parents=True)
    for name in ("hidden", "data/hidden", "data/open"):
        (tmp_path / "place" / name).write_text(name)
    place = tmp_path / "place"
    moved = profile(f'[workspace]\nmount_at = "{place}"')
    hide = [place / "hidden", place / "data/hidden"]
    assert sh("ls", moved, hide=hide).stdout == "README.md\n"
    for granted in (place, place / "data"):
        with pytest.raises(jail.ProfileError, match=f"mount_at: {place} collides with {granted} "):
            sh("true", moved, read=[granted])
    (ws / "data").mkdir()
    assert sh("cat data/*", moved, read=[place / "data"], hide=hide).stdout == "data/open"


def test_mount_at_may_be_above_the_workspace(ws, profile):
    (ws / ".env").write_text("canary")
    result = sh("cat .env README.md", profile(f'[workspace]\nmount_at = "{ws.parent}"'))
    assert without_notes(result.stdout) == "TODO: write\n"


def test_mount_at_names_a_program_that_it_lies_over(tmp_path, profile, monkeypatch):
    (tmp_path / "place/bin").mkdir(parents=True)
    (tool := tmp_path / "place/bin/tool").write_text("#!/bin/sh\necho ran")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tool.parent}:{os.environ['PATH']}")
    assert sh("tool").stdout == "ran\n"
    result = sh("tool", profile(f'[workspace]\nmount_at = "{tmp_path}/place"'))
    assert result.exit_code == 127 and "puts the workspace there" in " ".join(result.warnings)


def test_without_a_workspace_nothing_of_it_is_there(ws, profile):
    result = sh(f"pwd; cat {ws}/README.md", profile('[workspace]\nmode = "none"'))
    assert result.stdout == "/home/jail\n"


def test_the_profile_in_use_is_protected(ws):
    (ws / "own.toml").write_text('extends = "dev"')
    assert sh("echo >> own.toml", "own.toml").exit_code != 0
    assert sh("echo >> own.toml").exit_code == 0


def test_host_sockets_are_unreachable_exactly_where_that_is_reported(ws):
    code = "import socket; socket.socket(socket.AF_UNIX).connect('host.sock')"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("host.sock")
        server.listen()
        result = py(code)
        assert (result.exit_code != 0) == ("unix_sockets" in result.enforced)
        assert py(code, write=["host.sock"]).exit_code == 0


def test_mounts_hold_without_landlock(cli, ws, secret):
    shutil.copy("/usr/bin/id", ws / "copy")
    under = lacking(*LANDLOCK_CALLS)
    assert cli("run", "cat", secret, under=under).returncode == 1
    assert cli("run", "--allow-exec", "rm", "rm", "README.md", under=under).returncode == 1
    assert cli("run", "./copy", under=under).returncode == 126
    report = cli("run", "--json", "true", under=under)
    assert report.returncode == 0 and "landlock" not in report.stdout


def test_chmod_does_not_lift_a_restriction_for_the_next_run(ws):
    for name in ("sub/key", ".git/config"):
        (ws / name).parent.mkdir()
        (ws / name).write_text("canary")
    assert sh("chmod 0 .git; chmod 0 sub", hide=["sub/key"]).exit_code == 0
    result = sh("chmod 700 sub .git; cat sub/key; echo x > .git/config", hide=["sub/key"])
    for name in ("sub", ".git"):
        (ws / name).chmod(0o700)
    assert result.stdout == "" and (ws / ".git/config").read_text() == "canary"


def test_a_command_cannot_have_its_covers_remade(ws):
    (ws / ".git/hooks").mkdir(parents=True)
    with jail.Jail("dev") as j:
        before = j.run(["cat", "/proc/self/mountinfo"]).stdout
        j.run(["sh", "-c", "chmod 750 .git; touch new"], check=True)
        assert j.run(["cat", "/proc/self/mountinfo"]).stdout == before


def test_a_planted_link_cannot_replace_the_workspace(tmp_path, secret):
    (data := tmp_path / "data").mkdir()
    (data / "ws").symlink_to(secret.parent)
    with pytest.raises(jail.ProfileError, match="link"):
        jail.run(["ls"], workspace=data / "ws", write=[data])


@pytest.mark.parametrize("target", ["/usr/bin/true", "README.md/..", ".env"])
def test_a_planted_dotenv_link_breaks_nothing(ws, target):
    (ws / ".env").symlink_to(target)
    assert jail.run(["/usr/bin/true"], "dev").exit_code == 0


def test_a_maze_of_links_is_refused_rather_than_walked(ws):
    (hooks := ws / ".git/hooks").mkdir(parents=True)
    for number in range(60):
        (hooks / str(number)).symlink_to("../hooks/" * 400 + str(number + 1))
    with pytest.raises(jail.ProfileError, match="too many links"):
        jail.run(["true"], "dev")


def test_a_state_directory_that_is_new_is_hidden_too(ws, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(ws / "state"))
    assert sh("ls state/jail; rm -r state").stdout == ""
    assert (ws / "state/jail/audit/audit.jsonl").exists()
