"""`jail prune`."""

import os
import subprocess
import time
from unittest import mock

import images
import pytest
from support import JAIL, eventually, have_ended, sh

import jail
from jail import places
from jail.features.homes.storage import store as homes
from jail.features.images import cli as images_cli
from jail.features.images.storage import changes, store
from jail.features.network.storage import Answers
from jail.policy.hosts import Destination
from jail.tools.prune import finding
from jail.tools.prune.cli import prune


def remaining():
    return len(jail.stages()), homes.names(places.state_dir()), [i.name for i in jail.images()]


def test_it_shows_first_and_spares_what_is_new_or_in_use(cli):
    stage = sh("touch a", stage=True, home="old").stage
    images.tiny("old")
    assert "nothing to prune" in cli("prune", "--yes").stdout
    with (
        jail.Jail("dev", stage=True, home="used") as staged,
        jail.Jail("task", image=images.shell_less("used")) as task,
    ):
        staged.write_file("b", "kept")
        task.write_file("b", "kept")
        everything = remaining()
        shown = cli("prune", "--older-than", "0")
        rows = [line.split()[:2] for line in shown.stdout.splitlines()[1:]]
        assert rows == [["stage", stage], ["home", "old"], ["image", "old"]]
        assert "--yes" in shown.stderr and remaining() == everything
        cli("prune", "--older-than", "0", input="n\n")
        assert remaining() == everything
        with task.fork() as fork:
            assert cli("prune", "--older-than", "0", input="y\n").returncode == 0
            assert fork.read_file("b") == task.read_file("b") == b"kept"
        assert remaining() == (1, ["used"], ["used"])


def test_age_counts_from_the_last_use(cli):
    for name in ("idle", "busy"):
        sh("true", home=name)
        long_ago = time.time() - 8 * 86400
        os.utime(f"{places.state_dir()}/homes/{name}/home.json", (long_ago, long_ago))
    sh("true", home="busy")
    cli("prune", "--yes")
    assert remaining() == (0, ["busy"], [])
    assert cli("prune", "--older-than", "soon").returncode == 125


def test_leftovers_and_the_answers_of_deleted_workspaces(cli, home, ws, tmp_path, secret):
    state = home / ".local/state/jail"
    left = [state / name for name in ("layers/dead", "images/work/dead", "homes/.removed-1")]
    for path in left:
        (path / "shut").mkdir(parents=True)
        (path / "shut/link").symlink_to(secret.parent)
        (path / "shut").chmod(0)
    (gone := tmp_path / "gone").mkdir()
    for workspace in (ws, gone):
        Answers(str(state), str(workspace)).add(Destination("example.com", 443))
    gone.rmdir()
    done = cli("prune", "--older-than", "0", "--yes")
    assert done.returncode == 0 and str(gone) in done.stdout
    assert not any(path.exists() for path in left) and secret.exists()
    assert len(list(state.glob("grants/*"))) == 1 and Answers(str(state), str(ws)).load()


def test_what_a_killed_named_jail_left(cli, named, home):
    named("--scratch", name="alive")
    (owner := named("--scratch", name="dead")).kill()
    eventually(lambda: have_ended([owner]))
    assert "named/dead" in cli("prune", "--yes").stdout
    assert {path.stem for path in home.glob(".local/state/jail/named/*")} == {"alive"}
    assert cli("exec", "alive", "--", "touch", "a").returncode == 0


@pytest.mark.parametrize("age", ["7", "0.001", "0.001 ", "1M"])
def test_an_age_needs_a_clear_unit(cli, age):
    sh("touch a", stage=True)
    done = cli("prune", "--older-than", age, "--yes")
    assert done.returncode == 125 and "unit" in done.stderr and jail.stages()


PRUNE = [*JAIL, "prune", "--older-than", "0"]


def test_two_prunes_at_once_both_succeed(monkeypatch):
    def look_then_start_another(*arguments):
        found = unwanted(*arguments)
        others.append(subprocess.Popen([*PRUNE, "--yes"], stderr=subprocess.PIPE))
        others[0].stderr.readline()  # It says that it waits, or it has ended.
        return found

    sh("touch a", stage=True, home="old")
    images.tiny("old")
    unwanted, others = finding.unwanted, []
    monkeypatch.setattr(finding, "unwanted", look_then_start_another)
    status = prune.callback("0", yes=True)
    assert others[0].communicate()[1] == b""
    assert (status, others[0].returncode, remaining()) == (0, 0, (0, [], []))


def test_an_open_question_holds_up_no_other_prune(cli):
    sh("touch a", stage=True)
    with subprocess.Popen(PRUNE, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as asking:
        assert b"would be lost" in asking.stderr.readline()
        assert "removed: 1" in cli("prune", "--older-than", "0", "--yes").stdout
        asking.communicate(b"y\n")
    assert asking.returncode == 0


@pytest.mark.parametrize(
    "remove",
    [lambda _: prune.callback("0", yes=True), images_cli.remove.callback],
    ids=["prune", "images remove"],
)
def test_each_image_is_read_a_few_times(remove, monkeypatch):
    state, names = places.state_dir(), [f"image{number}" for number in range(40)]
    for name in names:
        with changes.work_directory(state) as work:
            os.mkdir(f"{work}/upper")
            changes.add(state, f"{work}/upper", None, name).release()
    for reader in ("read", "digest_of"):
        monkeypatch.setattr(store, reader, mock.Mock(wraps=getattr(store, reader)))
    remove(names)
    assert store.read.call_count + store.digest_of.call_count < 10 * len(names)
    assert images.stored() == []
