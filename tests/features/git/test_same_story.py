"""One random story of git commands, told twice: on the host alone, and split between it and jails.

After each step, both repositories must say the same, to the host and to a jail.
"""

import contextlib
import difflib
import os
import random
import shutil
import subprocess

import pytest
from support import JAIL, need, newest_git

import jail

STEPS = int(os.environ.get("TEST_STORY_STEPS", "30"))
SEEDS = range(int(os.environ.get("TEST_STORY_SEEDS", "1")))
SETTINGS = """[user]\nname = Ada\nemail = ada@example.com\n[init]\ndefaultBranch = main
[protocol "file"]\nallow = always\n[advice]\ndetachedHead = false\n[gc]\nautoDetach = false
[maintenance]\nautoDetach = false\n"""

# What git has recorded. The branch of a worktree that one side lacks would show in `branch`.
STATE = """
git for-each-ref --format='%(refname) %(objectname) %(symref) %(upstream)' | grep -v ^refs/jail/
git symbolic-ref -q HEAD; git rev-parse -q --verify HEAD
git ls-files --stage; git stash list --format='%H %gs'; git status --porcelain=v2
git status | grep -E 'rebas|merg|cherry|revert|bisect'
"""
EVERYWHERE = f"""{STATE}
for top in lib wt new; do if test -e $top/.git; then echo "in $top"; (cd $top; {STATE}); fi; done
true"""

EDIT = "echo {n} >> {file}"
COMMANDS = [
    *[f"{EDIT}; git add {{file}}; git commit -qm {{n}}"] * 5,
    *["git switch -q {branch} || git switch -qc {branch}"] * 3,
    EDIT,
    f"{EDIT}; git add {{file}}",
    "echo {n} > n{n}; git add -N n{n}",
    "git commit -qam {n}",
    "git commit -q --amend -m {n}",
    "git rm -qf {file}",
    "git mv {file} d/{n}",
    "chmod +x {file}; git add {file}",
    "ln -s {file} l{n}; git add l{n}",
    "git reset -q",
    "git reset -q --hard HEAD~",
    "git reset -q --soft HEAD~",
    "git switch -q --detach HEAD~",
    "git branch -D {branch}",
    "git branch -M {branch}",
    "git branch -f {branch} HEAD~",
    "git tag -f t{digit}",
    "git tag -fam {n} t{digit}",
    "git tag -d t{digit}",
    "git notes add -fm {n}",
    *[f"{EDIT}; git stash -qu"] * 2,
    "git stash pop -q",
    "git stash drop -q",
    *["git merge -q --no-edit {branch}", "git rebase -q {branch}"] * 2,
    "git cherry-pick {branch}",
    "git revert --no-edit HEAD~",
    "git fetch -q origin",
    "git branch -qu origin/main",
    "git gc -q --prune=now",
    "git pack-refs --all",
    "git update-index --split-index",
    "git worktree add -q wt -b w{n}",
    "cd wt && echo {n} >> a && git commit -qam {n}",
    "git init -q new && cd new && echo {n} >> a && git add a && git commit -qm {n}",
]
FINISHING = [
    "git add -u && git {what} --continue",
    "git add -u && git {what} --continue",
    "git {what} --abort",
]
OF_SUBMODULES = [
    *["git submodule -q add {origin} lib && git commit -qm {n}"] * 3,
    *["cd lib && test -e .git && echo {n} >> a && git commit -qam {n}"] * 3,
    "test -e lib/.git && git add lib && git commit -qm {n}",
    "git submodule -q update --init",
]
OF_LFS = ["seq {n}000 > {digit}.bin; git add {digit}.bin; git commit -qm {n}"] * 6
KINDS = {
    "plain": ("", []),
    "sha256": ("--object-format=sha256", []),
    "reftable": ("--ref-format=reftable", []),
    "submodules": ("", OF_SUBMODULES),
    "lfs": ("", OF_LFS),
}


def on_host(top, script):
    done = subprocess.run(["sh", "-c", script], cwd=top, capture_output=True, text=True)
    return done.returncode, done.stdout


def assert_same(found, expected, story):
    lines = difflib.unified_diff(expected.splitlines(), found.splitlines(), n=0, lineterm="")
    assert found == expected, "\n".join([story, *lines])


def dated(number):
    date = f"'{1700000000 + number} +0000'"
    return f"export GIT_AUTHOR_DATE={date} GIT_COMMITTER_DATE={date} GIT_EDITOR=true; "


def begin(tmp_path, options, has_lfs):
    origin = tmp_path / "origin"
    first = "mkdir d; seq 9 | tee a b d/c d/keep >/dev/null; git add .; git commit -qm first"
    lfs = "git lfs install --skip-repo; git lfs track '*.bin'; " if has_lfs else ""
    script = f"""set -e; {dated(0)} git init -q {options} origin; cd origin; {lfs} {first}; cd ..
    for top in alone split; do
        git init -q {options} $top; cd $top; git remote add origin {origin}
        git pull -q origin main; printf '/wt\\n/new\\n' > .git/info/exclude; cd ..
    done"""
    assert on_host(tmp_path, script)[0] == 0
    return origin


def unfinished(top):
    said = on_host(top, "git status")[1]
    signs = {
        "rebas": "rebase",
        "cherry-pick": "cherry-pick",
        "reverting": "revert",
        "merg": "merge",
    }
    is_under_way = "--abort" in said or "still merging" in said
    return next((signs[sign] for sign in signs if sign in said), None) if is_under_way else None


def killed_after(top, origin, script):
    """The owner dies as soon as the command has done its work, and `jail apply` finishes."""
    command = ["sh", "-c", f"({script}) >/dev/null 2>&1; echo $?; sleep 60"]
    run = [*JAIL, "run", "-p", "dev", "--read", origin, "--", *command]
    with subprocess.Popen(run, cwd=top, stdout=subprocess.PIPE) as process:
        status = int(process.stdout.readline())
        process.kill()
    subprocess.run([*JAIL, "apply", "--yes"], cwd=top, capture_output=True)
    return status


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("version", "kind"),
    [
        *(("debian", kind) for kind in KINDS if kind != "reftable"),
        ("newest", "reftable"),
        *(pytest.param("newest", kind, marks=pytest.mark.slow) for kind in ("plain", "submodules")),
    ],
)
def test_a_story_ends_the_same_with_jails(tmp_path, home, monkeypatch, version, kind, seed):
    if version == "newest":
        monkeypatch.setenv("PATH", f"{newest_git()}:{os.environ['PATH']}")
    need(kind != "lfs" or shutil.which("git-lfs"), "git-lfs")
    (home / ".gitconfig").write_text(SETTINGS)
    options, more = KINDS[kind]
    origin, chance = (
        begin(tmp_path, options, kind == "lfs"),
        random.Random(f"{version}{kind}{seed}"),
    )
    alone, split, told = tmp_path / "alone", tmp_path / "split", []
    with contextlib.ExitStack() as stack:
        jails = [stack.enter_context(jail.Jail("dev", split, read=[origin])) for _ in range(2)]
        for number in range(1, STEPS + 1):
            what = unfinished(alone)
            step = chance.choice(FINISHING if what else COMMANDS + more).format(
                n=number,
                file=chance.choice(["a", "a", "b", "d/c"]),
                branch=chance.choice(["main", "one", "two"]),
                digit=chance.randrange(2),
                origin=origin,
                what=what,
            )
            who = chance.choice(["host", "host", 0, 0, 0, 1, 1, "fresh", "killed"])
            told.append(f"{who}: {step}")
            script, said = dated(number) + step, []
            if who == "host":
                status = on_host(split, script)[0]
            elif who == "killed":
                status = killed_after(split, origin, script)
            else:
                run = jails[who].run if who != "fresh" else fresh_jail(split, origin)
                result = run(["sh", "-c", script], text=True)
                status, said = result.exit_code, [result.stderr, *result.warnings]
            story = "\n".join([*told, *said, ""])
            assert status == on_host(alone, script)[0], story
            expected = on_host(alone, EVERYWHERE)[1]
            assert_same(on_host(split, EVERYWHERE)[1], expected, f"{story}On the host:")
            if chance.random() < 0.5:  # Not always, since asking a jail takes another look.
                seen = chance.choice(jails).run(["sh", "-c", EVERYWHERE], text=True)
                assert_same(
                    seen.stdout, expected, f"{story}In a jail: {seen.stderr}{seen.warnings}"
                )
            assert on_host(split, "git fsck --no-dangling 2>&1") == on_host(
                alone, "git fsck --no-dangling 2>&1"
            ), story
    if kind == "lfs":
        assert on_host(split, "git lfs fsck --objects")[0] == 0


def fresh_jail(top, origin):
    return lambda command, **more: jail.run(command, "dev", top, read=[origin], **more)
