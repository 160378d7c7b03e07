"""A kill, or a save by the host, at each instant of `apply`."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest
from staging import on_host, staged
from support import lacking, sh, tree

import jail

# Runs `action` just before the apply's nth call that changes a file, or else exits with 0.
INTERRUPTED = """
import os, sys, jail
from jail.linux import libc
stage, left, action = jail.Stage(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
def count():
    global left
    if (left := left - 1) == -1: exec(action)
changing = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.chmod", "os.symlink")
sys.addaudithook(lambda event, _: event in changing and count())
real = libc._syscall
def syscall(number, *words):
    if number == libc._NUMBERS.get("renameat2"): count()
    return real(number, *words)
libc._syscall = syscall
stage.apply()
sys.exit(left < 0 and 9)
"""


def contents(ws):
    return [path.read_bytes() for path in ws.rglob("*") if path.is_file()]


def interruptions(ws, tmp_path, script, action, under=()):
    """Yields a new stage, of the same workspace, after `action` at each point of its apply."""
    shutil.copytree(ws, tmp_path / "pristine", symlinks=True)
    for point in itertools.count():
        on_host(f"find . -mindepth 1 -delete; cp -a {tmp_path}/pristine/. .")
        stage = staged(script)
        command = [*under, sys.executable, "-c", INTERRUPTED, stage.id, str(point), action]
        status = subprocess.run(command).returncode
        if status == 0:
            assert point > 3
            return
        assert status == 9
        yield stage


@pytest.mark.parametrize(
    ("then", "script", "under"),
    [
        ("discard", "mv a t; mv b a; mv t b; mv c t; mkdir c; mv t c/c", ()),
        ("apply", "mv a t; mv b a; mv t c", ()),
        ("discard", "mv a t; mv b a; mv t b", lacking("renameat2", error="EINVAL")),
    ],
    ids=["discard", "apply", "without renameat2"],
)
def test_a_killed_apply_ends_as_all_or_nothing(ws, tmp_path, then, script, under):
    if under and os.uname().machine != "x86_64":
        pytest.skip("plain renames go through renameat2 there")
    on_host("for name in a b c; do echo $name > $name; done")
    shutil.copytree(ws, direct := tmp_path / "direct")
    sh(script, workspace=direct)
    allowed = [tree(direct)] if then == "apply" else [tree(direct), tree(ws)]
    for stage in interruptions(ws, tmp_path, script, "os._exit(9)", under):
        if jail.stages():
            getattr(stage, then)()
        assert tree(ws) in allowed and jail.stages() == []


@pytest.mark.parametrize(
    "save", ["open('a', 'a').write('host')", "open('t', 'w').write('host'); os.rename('t', 'a')"]
)
@pytest.mark.parametrize(
    "script", ["echo jail > a", pytest.param("mv a b", marks=pytest.mark.slow)]
)
def test_a_save_at_any_instant_of_apply_is_kept(ws, tmp_path, script, save):
    (ws / "a").write_text("old ")
    for _ in interruptions(ws, tmp_path, script, save):
        assert (ws / "a").read_text().endswith("host") and not list(ws.glob(".jail-apply-*"))


def test_what_the_host_edits_after_a_kill_is_kept_beside_the_old_file(cli, ws, tmp_path):
    on_host("echo one > a; echo two > b")
    for stage in interruptions(ws, tmp_path, "mv a t; mv b a; mv t b", "os._exit(9)"):
        edited = (ws / "a").read_bytes() + b"host"
        (ws / "a").write_bytes(edited)
        said = cli("discard", stage.id).stderr
        assert all(path.name in said for path in ws.glob("*.before-apply-*"))
        assert edited in contents(ws) and {b"one", b"two"} <= {c[:3] for c in contents(ws)}
        assert not list(ws.glob(".jail-apply-*"))
