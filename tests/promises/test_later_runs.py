"""What one jail could write stays untrusted in every later run."""

import os
import re
import shlex
import subprocess

import pytest
from planting import first_on_path, follow, plant
from support import sh

import jail


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "ran"


@pytest.fixture
def beside(tmp_path):
    (path := tmp_path / "beside").mkdir()
    return path


@pytest.mark.parametrize("place", ["sub", "../beside"])
def test_a_planted_bubblewrap_never_runs(ws, beside, mark, monkeypatch, place):
    sh(f"mkdir sub && {plant('.venv/bin/bwrap', mark)}", check=True)
    first_on_path(monkeypatch, ws / ".venv/bin")
    assert jail.run(["true"], "dev", ws / place).exit_code == 0
    assert not mark.exists()


def test_a_planted_link_is_no_workspace(ws, secret):
    sh(f"ln -s {secret.parent} docs", check=True)
    with pytest.raises(jail.ProfileError, match="jailed code could have made"):
        sh("cat secret", workspace="docs")
    assert sh("cat secret", workspace=secret.parent).stdout == "canary-secret"


@pytest.mark.parametrize("how", ["staged", "granted"])
def test_every_kind_of_writable_tree_is_remembered(ws, beside, mark, monkeypatch, how):
    if how == "staged":
        jail.Stage(sh(plant("bwrap", mark), workspace=beside, stage=True).stage).apply()
    else:
        sh(plant(beside / "bwrap", mark), write=[beside], check=True)
    assert (beside / "bwrap").exists()
    first_on_path(monkeypatch, beside)
    (warning,) = jail.run(["true"], check=True).warnings
    assert f"{beside}/bwrap is not used" in warning and not mark.exists()


def test_a_tree_that_was_only_read_stays_trusted(beside, secret):
    (beside / "docs").symlink_to(secret.parent)
    jail.run(["true"], workspace=beside, check=True)
    assert sh(f"cat {secret}", read=[beside / "docs"]).stdout == "canary-secret"


def test_a_kept_plan_learns_of_a_tree_that_became_writable(beside, secret):
    (beside / "docs").symlink_to(secret.parent)
    sh("true", read=[beside / "docs"], check=True)
    sh("true", workspace=beside, check=True)
    with pytest.raises(jail.ProfileError, match="jailed code could have made"):
        sh("true", read=[beside / "docs"])


def test_a_jail_that_cannot_be_put_on_record_does_not_start(ws, home):
    jail.run(["true"], check=True)
    (home / ".local/state/jail/untrusted-v1").touch()
    with pytest.raises(jail.SetupError, match="cannot record"):
        sh("touch made")
    assert not (ws / "made").exists()


def test_a_hidden_file_with_a_second_name_is_reported(ws):
    (ws / ".env").write_text("KEY=1")
    os.link(ws / ".env", ws / "covered-too")
    assert sh("true").warnings == []
    (ws / "covered-too").unlink()
    (ws / ".git").mkdir()  # jail's search does not go in there.
    os.link(ws / ".env", ws / ".git/other.txt")
    (warning,) = sh("true").warnings
    assert f"{ws}/.env is hidden" in warning
    command = shlex.split(re.search("`(.*)`", warning)[1])
    for name in set(subprocess.check_output(command, text=True).split()) - {f"{ws}/.env"}:
        os.unlink(name)
    assert sh("true").warnings == []


def test_the_advice_on_a_second_name_in_a_protected_tree_loses_no_file(ws):
    (ws / "kept").mkdir()
    (ws / "kept/a").write_text("a")
    os.link(ws / "kept/a", ws / "b")
    (warning,) = sh("true", read=["kept"]).warnings
    assert warning.endswith("replace that link with a copy")
    subprocess.run("cp b new; mv new b", shell=True, check=True)
    assert sh("true", read=["kept"]).warnings == []


def test_a_second_name_for_gits_config_or_a_hook_leads_nowhere(ws):
    subprocess.run(
        "git init -q; : > h; ln .git/config c; ln h .git/hooks/x", shell=True, check=True
    )
    sh("echo '# Changed.' | tee -a c h", check=True)
    assert not any("Changed" in (ws / ".git" / name).read_text() for name in ("config", "hooks/x"))


def test_a_read_only_file_with_a_writable_name_is_reported(ws):
    sh("mkdir outbox && ln README.md outbox/note", check=True)
    (warning,) = jail.run(["true"], write=["outbox"]).warnings
    assert f"{ws}/README.md is read-only" in warning and f"{ws}/outbox/note" in warning
    (warning,) = sh("true", workspace="outbox").warnings
    assert f"{ws}/README.md is outside the jail" in warning
    (ws / "outbox/note").unlink()
    assert jail.run(["true"], write=["outbox"]).warnings == []


def test_a_file_in_a_hidden_directory_with_a_visible_name_is_reported(ws):
    sh("mkdir -p keys/old && echo 1 > keys/old/id && ln keys/old/id notes", check=True)
    (warning,) = jail.run(["true"], hide=["keys"]).warnings
    assert f"{ws}/keys/old/id is hidden" in warning and f"{ws}/notes" in warning


def test_a_planted_profile_is_not_found_by_name(cli, ws, beside, secret, monkeypatch):
    text = f'extends = "dev"\n[files]\nread = ["{secret}"]'
    sh(f"mkdir -p c/jail/profiles && echo '{text}' > c/jail/profiles/dev.toml", check=True)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(ws / "c"))
    with pytest.raises(jail.ProfileError, match="refusing the profile") as refusal:
        sh(f"cat {secret}", workspace=beside)
    follow(cli, refusal.value)
    assert sh(f"cat {secret}", workspace=beside).stdout == "canary-secret"
    (ws / "c/jail/profiles/dev.toml").write_text(text + "\n#")
    with pytest.raises(jail.ProfileError, match="refusing the profile"):
        sh("true", workspace=beside)


def test_a_refused_link_works_once_its_tree_is_cleared(cli, beside, secret):
    sh(f"ln -s {secret.parent} docs", workspace=beside, check=True)
    with pytest.raises(jail.ProfileError) as refusal:
        sh("true", read=[beside / "docs"])
    follow(cli, refusal.value)
    assert sh(f"cat {secret}", read=[beside / "docs"]).stdout == "canary-secret"
