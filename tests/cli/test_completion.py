"""A shell completes the names of what jail stores."""

import os

import images
import pytest
from support import sh

import jail


@pytest.fixture
def offered(cli):
    def complete(line):
        words = f"jail {line}"
        asking = {"COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        done = cli(env=os.environ | asking | {"_JAIL_COMPLETE": "bash_complete"})
        assert done.stderr == ""
        return [row.removeprefix("plain,") for row in done.stdout.split()]

    return complete


def test_running_jails(offered, named, cli):
    assert offered("stop ") == []
    named()
    for line in ("exec ", "exec --json w", "stop ", "snapshot ", "mcp --name ", "kill wor"):
        assert set(offered(line)) == {"work"}, line
    assert offered("exec work ") == []
    cli("stop", "work")
    assert offered("stop ") == []


def test_homes_and_images(offered):
    sh("true", home="notes")
    images.tiny()
    assert offered("run --home ") == ["project", "notes"] and offered("homes remove n") == ["notes"]
    for line in ("start --image ", "images remove ", "images export t"):
        assert offered(line) == ["tiny"], line


def test_stages_and_checkpoints(offered, cli):
    sh("touch a", checkpoint=True)
    assert (
        offered("undo --to ")
        == [row.split()[0] for row in cli("checkpoints").stdout.splitlines()[1:]]
        != []
    )
    sh("touch b", stage=True)
    (stage,) = jail.stages()
    assert offered("discard ") == offered("diff ") == offered("apply ") == [stage.id]
    assert offered("run --resume ") == ["last", stage.id]
    assert offered(f"apply {stage.id} b") == ["file,b"]
