"""`jail diff`: paths, colour, folding, and a patch that real git takes."""

import cProfile
import os
import random
import shutil
import subprocess

import pytest
from staging import on_host, staged
from support import JAIL, git, make_repository, tree

import jail


def test_paths_choose_the_changes(ws, cli):
    stage = staged("mkdir d; echo 1 > d/a; echo 2 > b")
    assert cli("diff", "--stat", "d").stdout == "added   d/\nadded   d/a\n"
    assert cli("diff", stage.id, "b").stdout == stage.diff(paths=["b"])
    assert "d/a" not in cli("diff", "--json", "b").stdout + stage.diff(["b"])
    assert "no change at c" in cli("diff", "c").stderr


@pytest.mark.parametrize(
    ("flags", "no_color", "coloured"),
    [
        ([], "", True),
        ([], "1", False),
        (["--color=never"], "", False),
        (["--color=always"], "1", True),
    ],
)
def test_colour_on_a_terminal(ws, cli, flags, no_color, coloured):
    staged(r"printf '\033[2J\n' > a")
    near, far = os.openpty()
    env = os.environ | {"NO_COLOR": no_color, "TERM": "xterm"}
    subprocess.run([*JAIL, "diff", *flags], stdout=far, env=env, check=True)
    shown = os.read(near, 4096)
    os.close(near), os.close(far)
    assert (b"\x1b[32m" in shown) == coloured and b"\x1b[2J" not in shown


def test_folding_hides_only_what_the_host_ignores_and_would_not_execute(ws, cli):
    on_host("printf 'build/\\n*.log\\n.envrc\\n' > .gitignore; touch kept.log")
    make_repository(ws)
    git("add", "-f", "kept.log")
    stage = staged(
        """mkdir -p build/deep build/.vscode; echo x | tee build/deep/o a.log :b.log kept.log
        touch .envrc build/.vscode/tasks.json forced.log one two .git/hooks/pre-push
        echo one >> .gitignore; echo two >> .git/info/exclude
        git add -f forced.log; git commit -m staged"""
    )
    *listed, ignored = cli("diff", "--stat").stdout.splitlines()
    assert {line.split()[1] for line in listed} == {
        *(".envrc", "build/.vscode/tasks.json", ".git/hooks/pre-push", ".git/index"),
        *("kept.log", "forced.log", "one", "two", ".gitignore", ".git/info/exclude"),
        ".git/refs/heads/main",
    }
    assert ignored.startswith("folded  ignored by git: build/ (4), :b.log (1), a.log (1);")
    assert cli("diff", "--all").stdout == stage.diff() and "build/deep/o" in stage.diff()
    assert "+++ b/build/deep/o" in cli("diff", "build/deep").stdout


def test_a_pattern_for_a_directorys_content_does_not_fold_what_it_excepts(ws, cli):
    on_host("printf 'd/*\\n!d/keep\\n' > .gitignore")
    make_repository(ws)
    staged("mkdir d; touch d/keep d/junk")
    listed = cli("diff", "--stat").stdout
    assert "added   d/keep" in listed and "added   d/junk" not in listed


NAMES = ["a", "b c", 'q"\\', "t\tn\n", "é", "\udcff", "\x1b[2J", "-x ", "d/a", "d/e/f", "b c/g"]
CONTENTS = [b"", b"\n", b"a\nb\n", b"a\nb", b"a\r\nb\r\n", b"\0\1", b"\xff\n", b"\x1b[2J\n"]
CONTENTS += ["é\u202e\n".encode(), "é\n".encode(), b"-- a/x\n\\ y\n \n", b"x\n" * 40 + b"y"]


def fill(top, chance):
    top.mkdir(exist_ok=True)
    names = chance.sample([*NAMES, "d", "d/e"], 9)
    for name in names:
        if any(other.startswith(f"{name}/") for other in names) and chance.random() < 0.5:
            continue
        path = top / name
        if os.path.lexists(path) or any(p.is_symlink() or p.is_file() for p in path.parents):
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        if chance.random() < 0.2:
            path.symlink_to(chance.choice(["nowhere", "no\nwhere"]))
        else:
            path.write_bytes(chance.choice([*CONTENTS, chance.randbytes(300)]))
            path.chmod(chance.choice([0o644, 0o755]))


@pytest.mark.parametrize("seed", range(4))
def test_git_apply_gives_the_tree_that_apply_gives(ws, tmp_path, cli, seed):
    chance, wanted, copy = random.Random(seed), tmp_path / "wanted", tmp_path / "copy"
    wanted.mkdir()
    for number in range(12):
        fill(ws / str(number), chance)
        fill(wanted / str(number), chance)
    if seed % 2:
        git("init", "-q", f"--object-format={'sha1' if seed == 1 else 'sha256'}")
    shutil.copytree(ws, copy, symlinks=True)
    script = f"rm -r [0-9]*; cp -r {wanted}/. .; echo evil > .envrc"
    stage = jail.Stage(jail.run(["sh", "-ec", script], "dev", stage=True, read=[wanted]).stage)
    printed = cli("diff", "--patch")
    assert printed.stdout.replace("\n", "").replace("\t", "").isprintable()
    assert "left out .envrc" in printed.stderr
    subprocess.run(["git", "apply"], cwd=copy, input=printed.stdout.encode(), check=True)
    stage.apply()
    assert tree(copy) == tree(ws)


def test_the_patch_says_what_it_cannot_carry(ws, cli):
    make_repository(ws)
    staged("mkdir empty; echo 1 > a; chmod 600 a; git add a; git commit -m a")
    printed = cli("diff", "--patch")
    for words in ("empty directory empty", "mode 600 of a", "git's own files"):
        assert words in printed.stderr
    assert printed.stdout.count("diff --git") == 1


@pytest.mark.parametrize(
    "review",
    [
        lambda stage, paths: stage.diff(paths, contents=False, fold=True),
        lambda stage, paths: stage.apply(paths or None, confirm=lambda _: False),
    ],
    ids=["diff", "apply"],
)
def test_naming_every_path_costs_little_more_than_naming_none(review):
    def calls(paths):
        with cProfile.Profile() as profile:
            review(stage, paths)
        return sum(entry.callcount for entry in profile.getstats())

    stage = staged("touch $(seq 500)")
    review(stage, [])  # Imports do not count.
    assert calls([str(number + 1) for number in range(500)]) < 3 * calls([])
