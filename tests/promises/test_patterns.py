"""Patterns in `hide` and `protect`, judged by what real jails can read and write."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from support import sh

import jail


def make(*names):
    for name in names:
        path = Path(name).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("data")


def readable(names, profile="dev", run=None, **more):
    script = 'for f; do [ "$(cat "$f" 2>/dev/null)" = data ] && printf "%s\\0" "$f"; done; true'
    command = ["sh", "-c", script, "sh", *names]
    result = run(command) if run else jail.run(command, profile, **more)
    assert result.exit_code == 0, result.stderr
    return [os.fsdecode(name) for name in result.stdout.split(b"\0")[:-1]]


@pytest.mark.parametrize(
    ("patterns", "hidden", "shown"),
    [
        (["*.pem"], ["k.pem", "a/b/.pem", "new\nline/\udcff.pem"], ["k.pem2", "k.pem\n"]),
        (["**/.env*", "!**/.env.example"], [".env.local", "a/.env"], ["a/.env.example"]),
        (["*.pem", "!a.pem", "*.pem"], ["a.pem"], ["a"]),
        (["./*.pem", "key", "c/[^a]?"], ["k.pem", "key", "c/bb"], ["a/k.pem", "a/key", "c/ab"]),
        (["cache*/"], ["a/cache1/x"], ["cache2"]),
        (["s/**", "!s/README"], ["s/a", "s/d/a"], ["s/README"]),
        (["*key*", ".git/*.txt"], ["key", ".git/a.txt"], [".git/refs/key"]),
        (["p/[id].tsx", "a[1"], ["p/[id].tsx", "a[1"], ["p/x.tsx"]),
        (["*.pem", "**/.env"], ["*.pem", "k.pem", "**/.env", "a/.env"], ["a/b"]),
    ],
)
def test_a_pattern_hides_its_matches_and_nothing_else(patterns, hidden, shown):
    make(*hidden, *shown)
    assert readable(hidden + shown, hide=patterns) == shown


def test_a_pattern_reaches_other_grants_and_the_system(home, tmp_path):
    names = [f"{home}/d/e/a.key", f"{tmp_path}/o/a.crt", f"{home}/d/a.crt.txt"]
    make(*names)
    more = {"read": ["~/d", tmp_path / "o"], "hide": ["~/**/*.key", "/**/*.crt"]}
    assert readable(names, **more) == names[2:]
    assert (
        sh("cat /usr/bin/tac").exit_code
        == 0
        != sh("cat /usr/bin/tac", hide=["/usr/bin/ta?"]).exit_code
    )


def test_a_pattern_protects(profile, ws):
    make("a/x.lock", "a/free", "tests/t")
    script = "for f in a/x.lock a/free tests/t tests/new; do echo x >> $f && echo $f; done"
    assert sh(script, profile('workspace.protect = ["*.lock", "tests/**"]')).stdout == "a/free\n"
    assert (ws / "a/x.lock").read_text() == "data"


def test_a_match_cannot_be_moved_out_of_its_pattern():
    make("a/b/k.pem", "c/other")
    script = "mv a/b/k.pem a/b/k; ln a/b/k.pem l; mv a/b a/z; mv a z; mv c d"
    sh(script, hide=["a/*/*.pem"])
    assert sh("grep -rl data .", hide=["a/*/*.pem"]).stdout == "./d/other\n"


def test_a_planted_link_hides_nothing_else_and_says_so(secret):
    make("src/main", "real")
    sh(f"ln -s src a.pem; ln -s real '*.pem'; ln -s /usr/bin/cat c.pem; ln -s {secret} d.pem")
    names = ["src/main", "real", "a.pem/main", "*.pem"]
    assert readable(names, hide=["*.pem"]) == names[:2]
    result = sh("cat d.pem", hide=["*.pem"])
    assert not result.stdout and len([w for w in result.warnings if "not its target" in w]) == 2


def test_a_planted_link_does_not_move_a_pattern_or_its_exception():
    make("vault/k.pem")
    sh("ln -s vault public")
    assert readable(["vault/k.pem"], hide=["*.pem", "!public/*.pem"]) == []
    with pytest.raises(jail.ProfileError, match="leads through the link"):
        sh("true", hide=["public/*.pem"])


def test_why_names_the_pattern_and_its_hint_works(cli):
    make("a/k.pem", "a/l.pem")
    told = cli("why", "--hide", "*.pem", "read", "a/k.pem").stdout
    assert "files.hide has *.pem" in told
    assert "files.hide has *.pem" in cli("run", "--hide", "*.pem", "--dry-run", "true").stdout
    path = shlex.split(told.partition("--read")[2])
    assert readable(["a/k.pem", "a/l.pem"], hide=["*.pem"], read=path) == ["a/k.pem"]


@pytest.mark.parametrize(
    ("pattern", "words"),
    [("*.key", "matches nothing"), ("/*.pem", "write ./*.pem"), ("!k.pem", "does nothing")],
)
def test_a_pattern_without_effect_warns(pattern, words):
    make("k.pem")
    assert any(words in warning for warning in sh("true", hide=[pattern]).warnings)
    assert not any("*.pem" in warning for warning in sh("true", hide=["*.pem"]).warnings)


def test_kept_plans_and_spares_notice_a_new_match():
    make("a/b/other")
    with jail.Pool("dev", hide=["*.pem"], size=1) as pool:
        make("a/b/k.pem")
        assert readable(["a/b/k.pem", "a/b/other"], run=pool.run) == ["a/b/other"]
    make("a/b/l.pem")
    assert readable(["a/b/l.pem"], hide=["*.pem"]) == []


@pytest.mark.parametrize(
    "pattern", ["[a", "*\\", "[z-a]", "[[:alpha:]]", "*a*a*a*a*b", "*.{a,b}", "*/../a", "!", "*.a "]
)
def test_a_malformed_pattern_is_refused(pattern):
    with pytest.raises(jail.ProfileError, match="not a valid pattern"):
        sh("true", hide=[pattern])


def hints_work(hide):
    make("k.pem", "other")
    with pytest.raises(jail.SetupError, match="in full") as caught:
        sh("true", hide=hide)
    for fix in re.search(r"--hide (.*), or leave .* adding (.*) to", str(caught.value)).groups():
        assert readable(["k.pem", "other"], hide=hide + shlex.split(fix)) == ["other"]


def test_too_deep_a_tree_stops_the_jail():
    make("a/" * 110 + "k.pem")
    hints_work(["**/a/**/a/**/a/**/a/**/b", "*.pem"])


@pytest.mark.parametrize("bound", ["MAX_ENTRIES", "MAX_MATCHES"])
def test_too_large_a_tree_stops_the_jail(monkeypatch, bound):
    monkeypatch.setattr(f"jail.features.covers.plan.search.{bound}", 20)
    make(*(f"big [1]/d/{number}.pem" for number in range(30)))
    hints_work(["*.pem"])


@pytest.mark.parametrize("mode", [0o000, 0o100, 0o400])
def test_a_directory_that_cannot_be_searched_stops_the_jail(ws, mode):
    if os.getuid() == 0:
        pytest.skip("root can read any directory")
    make("locked/k.pem")
    (ws / "locked").chmod(mode)
    try:
        hints_work(["*.pem"])
    finally:
        (ws / "locked").chmod(0o700)


ODD_DIRECTORIES = {
    "unreadable": "mkdir -m 0 odd",
    "deep": "mkdir -p odd/" + "a/" * 110,
    "long": "mkdir -p odd/" + ("a" * 200 + "/") * 25,
    "full": "mkdir /tmp/odd; cd /tmp/odd; touch $(seq -f %g.pem 2100); cd -; cp -r /tmp/odd .",
}


@pytest.mark.parametrize("kind", ODD_DIRECTORIES)
def test_a_directory_that_a_command_makes_unsearchable_is_hidden_and_the_jail_goes_on(ws, kind):
    if kind == "unreadable" and os.getuid() == 0:
        pytest.skip("root can read any directory")
    try:
        with jail.Jail("dev", hide=["*.pem"]) as j:
            warnings = j.run(["sh", "-c", ODD_DIRECTORIES[kind]]).warnings
            make("later.pem", "plain")
            result = j.run(["cat", "later.pem", "plain"])
            assert result.stdout == b"data"
            assert "now cover all of it" in " ".join(warnings + result.warnings)
            if kind in ("unreadable", "full"):
                (ws / "odd").chmod(0o700)
                make("odd/key.pem")
                assert j.run(["ls", "odd"]).stdout == b""
    finally:
        subprocess.run(["sh", "-c", "chmod u+rwx odd; rm -rf odd"], check=True)
