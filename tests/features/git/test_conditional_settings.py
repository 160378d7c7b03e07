"""Under the user's `includeIf`, a command commits as it would outside, from its first moment."""

import os
import random
import re
import shutil
import subprocess

import pytest
from staging import on_host
from support import git, make_repository, need, sh

import jail
from jail.features.git.storage.settings import text as settings_text
from jail.features.git.storage.wildcards import meets, rests_below

COMMIT = "touch a.txt a.mine; git add -A; git commit -qm m --allow-empty"
SHOW = "git show --format='%ae %s' --name-only"
AT_HOME, AT_WORK = "ada@example.com m", "work@example.com hooked"


@pytest.fixture(autouse=True)
def settings(ws, home, monkeypatch):
    (ws / "README.md").unlink()
    monkeypatch.delenv("EMAIL", raising=False)
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    (home / "work.inc").write_text(
        "[user]\nemail = work@example.com\n[core]\nhooksPath = ~/hooks\nexcludesFile = ~/junk\n"
    )
    (home / "junk").write_text("*.mine\n")
    (home / "hooks").mkdir()
    (home / "hooks/commit-msg").write_text('#!/bin/sh\necho hooked > "$1"\n')
    (home / "hooks/commit-msg").chmod(0o755)


def include_if(condition, file="work.inc"):
    git("config", "--global", f"includeIf.{condition}.path", file)


@pytest.mark.parametrize(
    ("condition", "script"),
    [
        ("gitdir:{top}/", "git init -q; COMMIT"),
        ("gitdir/i:{top}/WORK/", "for d in work own; do git init -q $d; (cd $d; COMMIT); done"),
        ("gitdir:work/", "for d in work own; do git init -q $d; (cd $d; COMMIT); done"),
        ("onbranch:work", "git init -qb work; COMMIT; git switch -qc own; COMMIT"),
        (
            "hasconfig:remote.*.url:https://example.com/work/**",
            "git init -q; COMMIT; git remote add origin https://example.com/work/a; COMMIT",
        ),
        (
            "hasconfig:remote.*.url:https://work@example.com/**",
            "git init -q; for each in home work; do git remote add $each "
            "https://$each@example.com/a; COMMIT; git remote rm $each; done",
        ),
    ],
)
def test_the_same_story_gives_the_same_commits(ws, home, condition, script):
    include_if(condition.format(top=ws))
    script = script.replace("COMMIT", f"{COMMIT}; {SHOW}")
    outside = subprocess.run(script, shell=True, capture_output=True, text=True, check=True).stdout
    subprocess.run("rm -rf .git ./*", shell=True, check=True)
    granted = [home / "hooks", home / "work.inc"]
    assert AT_WORK in outside and sh(script, read=granted).stdout == outside
    assert jail.stages() == []


def test_a_branchs_settings_end_with_it(ws):
    make_repository(ws)
    git("switch", "-qc", "work")
    include_if("onbranch:work")
    done = sh(f"{COMMIT}; git switch -q main; {COMMIT}", check=True)
    last = [git("log", "-1", "--format=%ae %s", each).strip() for each in ("work", "main")]
    assert last == [AT_WORK, AT_HOME] and done.warnings == []


def test_the_workspaces_settings_do_not_hold_in_a_granted_repository(ws, tmp_path):
    (other := tmp_path / "other").mkdir()
    for top in (ws, other):
        make_repository(top)
    include_if(f"gitdir:{ws}/")
    sh(f"{COMMIT}; cd {other}; {COMMIT}", write=[other], check=True)
    last = [git("log", "-1", "--format=%ae %s", cwd=top).strip() for top in (ws, other)]
    assert last == [AT_WORK, AT_HOME]


@pytest.mark.parametrize("pattern", ["{ws.parent}/", "{ws}/.git", "**/{ws.name}/"])
def test_they_follow_a_workspace_to_another_path(ws, tmp_path, pattern):
    (profile := tmp_path / "p.toml").write_text('extends = "dev"\n[workspace]\nmount_at = "/src"')
    include_if(f"gitdir:{pattern.format(ws=ws)}")
    assert sh(f"git init -q; {COMMIT}; {SHOW}", profile).stdout == f"{AT_WORK}\n\na.txt\n"


def test_the_jails_name_for_the_workspace_meets_no_condition(home, tmp_path):
    (profile := tmp_path / "p.toml").write_text('extends = "dev"\n[workspace]\nmount_at = "/src"')
    include_if("gitdir:src/")
    script = "for d in . src; do git init -q $d; git -C $d config user.email; done"
    done = sh(script, profile, read=[home / "work.inc"])
    assert done.stdout.split() == ["ada@example.com", "work@example.com"]


def test_a_moved_pattern_matches_just_where_gits_own_does(tmp_path):
    chance = random.Random(25)
    parts = ["a", "b", "A", "a", "*", "**", "***", "?", "[^a]", "[[:lower:]]", r"\a", ".git"]
    paths = [(top, rest) for top in ("a", "a/b", "A/a") for rest in ("", "/a/.git", "/b/a/.git")]
    cases = []
    for _ in range(300):
        words = "/".join(chance.choices(parts, k=chance.randint(1, 4))) + chance.choice(["", "/"])
        cases.append((chance.choice(["", "/i"]), chance.choice(["", f"{tmp_path}/host/"]) + words))
    for number in range(len(cases)):
        (tmp_path / f"{number}.inc").write_text(f"[held]\nnumber = {number}\n")

    def holding(git_dir, conditions):
        git("init", "-q", "--bare", git_dir)
        includes = [(f"includeIf.{each}.path", f"{tmp_path}/{n}.inc") for n, each in conditions]
        (git_dir / "config").write_text(settings_text(includes))
        return set(re.findall(r"held.number=(\d+)", git("--git-dir", git_dir, "config", "-l")))

    for top, rest in paths:
        on_host = [(n, f"gitdir{kind}:{pattern}") for n, (kind, pattern) in enumerate(cases)]
        in_jail = [
            (n, f"gitdir{kind}:{tmp_path}/jail{each}")
            for n, (kind, pattern) in enumerate(cases)
            for each in rests_below(f"{tmp_path}/host/{top}", pattern, ignores_case=bool(kind))
        ]
        expected = holding(tmp_path / f"host/{top}{rest}", on_host)
        assert len(expected) > 10 and holding(tmp_path / f"jail{rest}", in_jail) == expected


def test_a_urls_pattern_matches_just_where_gits_own_does(home):
    chance = random.Random(25)
    starts = ["https://example.com/", "git@example.com:", "**/", "*://*/", "git@*:"]
    parts = ["a", "b", "a", "*", "**", "?", "[^a]", "a*"]
    patterns = [
        chance.choice(starts) + "/".join(chance.choices(parts, k=chance.randint(1, 3)))
        for _ in range(200)
    ]
    for number, pattern in enumerate(patterns):
        (home / f"{number}.inc").write_text(f"[held]\npattern = {pattern}\n")
    includes = (f"includeIf.hasconfig:remote.*.url:{each}.path" for each in patterns)
    (home / ".gitconfig").write_text(settings_text((k, f"{n}.inc") for n, k in enumerate(includes)))
    for url in (start + path for start in starts[:2] for path in ("a", "a/b", "b/a.git", "a/b/a")):
        held = git("-c", f"remote.r.url={url}", "config", "--get-all", "held.pattern").split()
        assert [each for each in patterns if meets(f"hasconfig:remote.*.url:{each}", url)] == held


WORKS_URL, BY_URL = "https://example.com/work/a", "hasconfig:remote.*.url:**/work/**"
SEARCH = "cat /etc/gitconfig* /etc/gitignore* $(find /tmp/ . -name config); git config -l"


@pytest.mark.parametrize(
    ("condition", "meeting"),
    [
        (BY_URL, f"git remote add work {WORKS_URL}"),
        (BY_URL, f"git init -q clone; cd clone; git remote add origin {WORKS_URL}"),
        ("gitdir:work/", "git init -q work/a; cd work/a"),
        ("gitdir:work/", "git init -q a; sleep 1.5; test -d work || mv a work; cd work"),
        ("gitdir:{ws.parent}/*/work/", "git init -q work; cd work"),
        ("gitdir:**/work/", "git init -q /tmp/work/a; cd /tmp/work/a"),
    ],
)
def test_another_projects_settings_come_in_only_by_a_grant(ws, home, condition, meeting):
    make_repository(ws)
    (home / "work.inc").write_text("[include]\npath = identity\n[core]\nexcludesFile = ~/junk\n")
    (home / "identity").write_text("[user]\nemail = work@example.com\n")
    include_if(condition.format(ws=ws))
    assert sh(f"{COMMIT}; {SHOW}").stdout.startswith(AT_HOME)
    with jail.Jail("dev") as box:  # What a command did stays its own in later commands and runs.
        by_hand = "git config user.name Ada; git commit-tree -m m $(git write-tree)"
        script = f"{meeting}; {COMMIT}; {by_hand}; {SEARCH}"
        runs = [box.run(["sh", "-c", script], text=True) for _ in range(2)] + [sh(script)]
    for done in runs:
        assert not re.search(r"work@|\.mine$|^\w{40}$", done.stdout, re.MULTILINE)
        assert "ada@" in done.stdout and "your git settings for this repository" in done.stderr
    granted = re.findall(r"--read (\S+)", done.stderr)
    assert sh(f"{meeting}; {COMMIT}; {SHOW}", read=granted).stdout.startswith("work@example.com m")


def test_without_another_projects_identity_git_does_all_but_commit(ws, home):
    make_repository(ws)
    (home / "work.inc").write_text("[user]\nemail = work@example.com\n[core]\nsshCommand = ssh\n")
    include_if(BY_URL)
    script = f"git remote add work {WORKS_URL}; git switch -qc new; touch a; git add a"
    done = sh(f"{script}; git status -sb; git commit -m m; git tag -am m v1; git notes add -m m")
    assert done.stdout == "## new\nA  a\n" and git("for-each-ref", "refs/tags", "refs/notes") == ""
    assert done.stderr.count(f"add --read {home}/work.inc\n") == 2


@pytest.mark.parametrize("command", ["notes add -m m", "commit-tree -m m HEAD^{tree}"])
def test_a_command_that_reads_no_setting_of_its_own_names_the_fix_too(cli, ws, home, command):
    make_repository(ws)
    (home / "work.inc").write_text("[user]\nemail = work@example.com\n")
    include_if("gitdir:clients/", "other.inc")
    (home / "other.inc").write_text("[user]\nemail = other@example.com\n")
    include_if(BY_URL)
    assert "--read" not in str(sh(f"git remote add work {WORKS_URL}; git config -l").warnings)
    failed = cli("run", "-p", "dev", "--", "git", *command.split())
    assert failed.returncode and re.findall(r"--read (\S+)", failed.stderr) == [f"{home}/work.inc"]
    assert sh(f"git {command}", read=[home / "work.inc"], check=True).warnings == []


@pytest.mark.parametrize("condition", [BY_URL, "gitdir:work/"])
def test_a_repository_that_the_user_has_just_made_brings_its_settings_in(home, condition):
    (home / "work.inc").write_text("[user]\nemail = work@example.com\n")
    include_if(condition)
    for _ in range(2):
        assert "work@" not in sh(SEARCH).stdout
    git("init", "-q", "work/a")
    git("remote", "add", "origin", WORKS_URL, cwd="work/a")
    assert sh(f"cd work/a; {COMMIT}; {SHOW}").stdout.startswith("work@example.com m")


@pytest.mark.parametrize("way", ["mv", "cp -a"])
@pytest.mark.parametrize("condition", [BY_URL, "gitdir:work/"])
def test_what_a_jail_made_stays_its_own_in_a_copy_but_no_longer(ws, home, condition, way):
    (home / "work.inc").write_text("[user]\nemail = work@example.com\n")
    include_if(condition)
    making = f"git init -q work; git -C work remote add origin {WORKS_URL}"
    sh(making, check=True)
    on_host(f"{way} {ws} {(moved := ws.with_name('moved'))}")
    assert "work@" not in sh(SEARCH, workspace=moved).stdout
    on_host(f"cd {moved}; rm -rf work; {making}")
    done = sh(f"cd work; {COMMIT}; {SHOW}", workspace=moved)
    assert done.stdout.startswith("work@example.com m")


@pytest.mark.parametrize("write", [[], [".git/config"]])
def test_no_command_takes_a_mark_away_but_the_user_can(cli, ws, write):
    make_repository(ws)
    include_if(BY_URL)
    sh(f"git remote add up {WORKS_URL}", check=True)
    hiding = (
        "git config remote.up.addedByJail x; sleep 1.2; git config --unset remote.up.addedByJail"
    )
    sh(f"{hiding}; git remote rename up origin", write=write, check=True)
    cli("apply", "--yes", ".git/config")
    assert git("remote") == "origin\n" and not re.search("work@|(?i:byjail)", sh(SEARCH).stdout)
    git("config", "--unset", "remote.origin.addedByJail")
    assert sh(f"{COMMIT}; {SHOW}").stdout.startswith(AT_WORK)


@pytest.mark.parametrize("held", [".claude", "scripts/hooks"])
@pytest.mark.parametrize("condition", [BY_URL, "gitdir:work/"])
def test_a_clone_in_a_held_directory_stays_the_jails_once_applied(cli, ws, condition, held):
    make_repository(ws)
    (ws / held).mkdir(parents=True)
    git("config", "core.hooksPath", "scripts/hooks")
    include_if(condition)
    making = f"git clone -q --no-local {ws} work; git -C work remote set-url origin {WORKS_URL}"
    sh(f"cd {held}; {making}", check=True)
    cli("apply", "--yes", held)
    assert git("remote", cwd=f"{held}/work") == "origin\n"
    git("worktree", "add", "-q", ws / "tree", cwd=f"{held}/work")
    assert "work@" not in sh(SEARCH).stdout
    on_host(f"rm -rf tree; mv {held}/work .")
    assert "work@" not in sh(SEARCH).stdout and jail.stages() == []
    on_host(f"cd {held}; {making}")
    assert "work@" in sh(SEARCH).stdout


@pytest.mark.parametrize(
    ("tampering", "meanwhile", "is_applied"),
    [
        ("printf '[a]\\nb = \\\\' >> .git/config", "", True),
        ("printf '[' >> .git/config", "", False),
        ("mv .git/config c; ln -s ../c .git/config", "", False),
        ("", "git init -q .claude/own", True),
    ],
    ids=["continued line", "unparsable", "link", "over the user's"],
)
def test_its_config_arrives_with_marks_or_not_at_all(cli, ws, tampering, meanwhile, is_applied):
    include_if(BY_URL)
    (ws / ".claude").mkdir()
    making = "git init -q .claude/own; cd .claude/own; git commit -qm a --allow-empty"
    sh(f"{making}; git remote add up {WORKS_URL}; {tampering}", check=True)
    on_host(meanwhile)
    config = ".claude/own/.git/config"
    done = cli("apply", "--yes", "--theirs", config, ".claude")
    assert (done.returncode == 0) == is_applied == os.path.lexists(config), done.stderr
    assert git("remote", cwd=".claude/own") == "up\n" * is_applied
    on_host("mv .claude/own .")
    assert "work@" not in sh(SEARCH).stdout
    git("remote", "add", "origin", WORKS_URL, cwd="own")
    assert "work@" in sh(SEARCH).stdout


def test_a_jails_bare_repository_brings_no_settings_in_by_the_users_worktree(ws):
    make_repository(ws)
    include_if(BY_URL)
    bare = "git clone -q --bare --no-local . b.git"
    sh(f"{bare}; git -C b.git remote set-url origin {WORKS_URL}", check=True)
    git("worktree", "add", "-q", "../tree", cwd="b.git")
    assert "work@" not in sh(SEARCH).stdout
    assert "work@" in sh(SEARCH, write=["tree"]).stdout


def test_the_users_submodule_keeps_its_settings_in_later_runs(ws, home):
    (home / "work.inc").write_text("[user]\nemail = work@example.com\n")
    make_repository(ws)
    include_if(BY_URL)
    git("-c", "protocol.file.allow=always", "submodule", "-q", "add", "./", "lib")
    git("remote", "set-url", "origin", WORKS_URL, cwd="lib")
    for top in (ws, ws, ws / "lib"):
        assert sh(f"cd {ws}/lib; {COMMIT}; {SHOW}", workspace=top).stdout.startswith("work@")


def test_the_workspaces_identity_ends_with_its_remote(ws):
    make_repository(ws)
    git("remote", "add", "origin", WORKS_URL)
    include_if(BY_URL)
    done = sh("git config user.email; git remote rm origin; git config user.email")
    assert done.stdout.split() == ["work@example.com", "ada@example.com"]


def test_a_remote_that_a_jail_renames_is_still_the_users(ws, home):
    make_repository(ws)
    git("remote", "add", "origin", WORKS_URL)
    include_if(BY_URL)
    sh("git remote rename origin upstream", write=[".git/config"], check=True)
    assert git("remote") == "upstream\n" and sh(f"{COMMIT}; {SHOW}").stdout.startswith(AT_WORK)


@pytest.mark.parametrize("login", ["ada@", "ada:canary@"])
def test_a_url_does_not_come_to_match_by_losing_its_login(ws, home, login):
    make_repository(ws)
    include_if("hasconfig:remote.*.url:https://example.com/work/**")
    git("remote", "add", "origin", url := WORKS_URL.replace("//", f"//{login}"))
    assert not re.search("work@|canary", sh(SEARCH).stdout)
    script = f"git config user.email; git remote add up {WORKS_URL}; git config user.email"
    done = sh(script, read=[home / "work.inc"])
    assert done.stdout.split() == ["ada@example.com", "work@example.com"]
    assert git("remote", "get-url", "origin") == f"{url}\n" and jail.stages() == []


@pytest.mark.parametrize("with_login", [["."], ["a"], [".", "a"]])
@pytest.mark.parametrize("pattern", ["**/*@example.com/**", "https://ada*/**", "https://ada@*/**"])
def test_a_condition_on_a_login_holds_in_the_same_clones(home, pattern, with_login):
    (home / "work.inc").write_text("[user]\nemail = work@example.com\n")
    include_if(f"hasconfig:remote.*.url:{pattern}")
    for top in (".", "a", "b"):
        git("init", "-q", top)
        login = "//ada@" if top in with_login else "//"
        git("remote", "add", "origin", WORKS_URL.replace("//", login), cwd=top)
    on_host("git commit -qm m --allow-empty; git worktree add -q tree")
    script = "for top in . a b tree; do git -C $top config user.email; done"
    outside = subprocess.check_output(script, shell=True, text=True)
    assert "work@" in outside and sh(script).stdout == outside
    mounted = sh(f"cd /w; {script}", mount=[".:/w:rw"])
    assert mounted.stdout == outside


def test_the_login_that_stands_in_for_it_stays_in_the_jail(ws):
    make_repository(ws)
    git("remote", "add", "origin", WORKS_URL.replace("//", "//ada@"))
    sh("true")
    include_if("hasconfig:remote.*.url:https://example.com/work/**")
    (ws / ".gitmodules").write_text('[submodule "s"]\npath = s\nurl = ../s\n')
    git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},s")
    assert sh(f"git submodule init && {COMMIT}", check=True).warnings == []
    assert git("config", "submodule.s.url") == "https://example.com/work/s\n"


@pytest.mark.parametrize("is_granted", [False, True])
def test_a_remote_keeps_its_login_when_a_command_renames_it(cli, ws, is_granted):
    make_repository(ws)
    git("remote", "add", "origin", url := WORKS_URL.replace("//", "//ada:canary@"))
    sh("git remote rename origin up", write=[".git/config"] * is_granted, check=True)
    if not is_granted:
        assert "canary" not in cli("diff").stdout + cli("apply", "--yes", ".git/config").stderr
    assert git("remote") == "up\n" and git("remote", "get-url", "up") == f"{url}\n"
    assert "canary" not in sh(SEARCH).stdout


@pytest.mark.parametrize("hidden", ["clone", "clone/.git/config"])
def test_a_hidden_clone_brings_no_settings_in(hidden):
    include_if(BY_URL)
    git("init", "-q", "clone")
    git("remote", "add", "origin", WORKS_URL, cwd="clone")
    git("commit", "-qm", "m", "--allow-empty", cwd="clone")
    git("worktree", "add", "-q", "../tree", cwd="clone")
    assert (
        "work@" not in sh("cat /etc/gitconfig*", hide=[hidden]).stdout
        and "work@" in sh(SEARCH).stdout
    )


def test_a_submodule_has_its_identity_under_any_name(ws, library):
    make_repository(ws)
    include_if(BY_URL)
    git("-c", "protocol.file.allow=always", "submodule", "-q", "add", library, "tools/hooks")
    git("remote", "set-url", "origin", WORKS_URL, cwd="tools/hooks")
    assert sh("git -C tools/hooks config user.email").stdout == "work@example.com\n"


def test_the_workspace_keeps_its_identity_though_its_config_is_hidden(ws):
    make_repository(ws)
    git("remote", "add", "origin", WORKS_URL)
    include_if(BY_URL)
    done = sh(f"git remote; {COMMIT}; {SHOW}", hide=[".git/config"])
    assert done.stdout.startswith(AT_WORK)


@pytest.mark.parametrize("top", [".", "nested"])
@pytest.mark.parametrize("is_hidden", [False, True], ids=["by its login", "hidden"])
def test_an_identity_follows_a_remote_that_the_jail_cannot_see(ws, home, top, is_hidden):
    (home / "work.inc").write_text("[user]\nemail = work@example.com\n")
    url = WORKS_URL if is_hidden else WORKS_URL.replace("//", "//ada@")
    include_if(f"hasconfig:remote.*.url:{url}")
    git("init", "-q", top)
    git("remote", "add", "origin", url, cwd=top)
    hidden = [f"{top}/.git/config"] * is_hidden
    with jail.Jail("dev", hide=hidden, read=[home / "work.inc"]) as box:
        for each, email in ((url, "work"), ("https://example.com/own", "ada"), (url, "work")):
            git("remote", "set-url", "origin", each, cwd=top)
            box.run(["sh", "-c", f"cd {top}; {COMMIT}"], check=True)
            assert git("log", "-1", "--format=%ae", cwd=top) == f"{email}@example.com\n"


def test_a_hidden_remote_that_the_user_adds_meanwhile_stops_git(ws, home):
    make_repository(ws)
    include_if(BY_URL)
    with jail.Jail("dev", hide=[".git/config"]) as box:
        box.run(["sh", "-c", COMMIT], check=True)
        git("remote", "add", "origin", WORKS_URL)
        assert f"add --read {home}/work.inc" in box.run(["sh", "-c", COMMIT], text=True).stderr
    assert sh(f"{COMMIT}; {SHOW}", hide=[".git/config"]).stdout.startswith(AT_WORK)


def test_a_repository_that_is_granted_to_read_has_its_settings(home, tmp_path):
    git("init", "-q", library := tmp_path / "library")
    git("remote", "add", "origin", WORKS_URL, cwd=library)
    include_if(BY_URL)
    done = sh(f"cd {library}; git stash list && git config user.email", read=[library])
    assert done.stdout == "work@example.com\n"


@pytest.mark.parametrize("top", [".", "nested", "../granted"])
def test_a_remote_of_the_users_brings_its_settings_in(ws, home, top):
    (home / "work.inc").write_text("[user]\nemail = work@example.com\n")
    include_if(BY_URL)
    include_if("gitdir:clients/")
    (ws.parent / "granted").mkdir()
    git("init", "-q", top)
    assert "work@" not in sh(SEARCH, write=[ws.parent / "granted"]).stdout
    git("remote", "add", "origin", WORKS_URL, cwd=top)
    script = f"cd {top}; {COMMIT}; git init -q /tmp/clients/a; cd /tmp/clients/a; {COMMIT}; {SHOW}"
    assert sh(script, write=[ws.parent / "granted"]).stdout.startswith("work@example.com m")
    assert git("log", "--format=%ae", cwd=top) == "work@example.com\n"


@pytest.mark.parametrize("hidden", ["work/inc", "work", "work/*c", ".gitconfig"])
@pytest.mark.parametrize("condition", ["gitdir:{ws}/", "hasconfig:remote.*.url:https://client/**"])
def test_a_hidden_files_settings_stay_out_with_their_condition(ws, home, condition, hidden):
    make_repository(ws)
    git("remote", "add", "origin", "https://client/a")
    (home / "work").mkdir()
    (home / "work/inc").write_text("[include]\npath = ../work.inc\n")
    include_if(condition.format(ws=ws), "work/inc")
    search = f"cat /etc/gitconfig* {home}/hooks/*; git config user.email"
    assert not re.search("work@|hooked|client", sh(search, hide=[home / hidden]).stdout)
    assert sh(search).stdout.endswith("work@example.com\n")


@pytest.mark.parametrize("scope", ["--local", "--worktree"])
@pytest.mark.parametrize("top", [".", "nested"])
def test_so_do_those_of_one_that_a_repository_includes(home, top, scope):
    git("init", "-q", top)
    git("config", "extensions.worktreeConfig", "true", cwd=top)
    git("config", scope, "include.path", home / "work.inc", cwd=top)
    script = f"git -C {top} config user.email"
    assert sh(script, hide=[home / "work.inc"]).stdout == "ada@example.com\n"
    assert sh(script).stdout == "work@example.com\n"


def test_a_token_in_a_condition_stays_out(home):
    url = f"https://{'canary' * 5}@example.com/a"
    include_if(f"hasconfig:remote.*.url:{url}")
    assert "canary" not in sh("cat /etc/gitconfig*").stdout
    script = f"git init -q; git remote add origin {url}; git config user.email"
    assert sh(script, read=[home / "work.inc"]).stdout == "work@example.com\n"


def test_git_skips_hidden_files_with_each_ignore_file(ws):
    (ws / ".env").write_text("KEY=canary\n")
    include_if(f"gitdir:{ws}/")
    assert sh(f"git init -q; {COMMIT}; {SHOW}").stdout == f"{AT_WORK}\n\na.txt\n"


def test_another_branchs_hooks_need_a_grant_and_stop_git_only_there(ws, home):
    make_repository(ws)
    include_if("onbranch:work")
    done = sh(f"cat {home}/hooks/*; {COMMIT}; git switch -qc work; {COMMIT}")
    assert done.stdout == "" and f"not in the jail; add --read {home}/hooks" in done.stderr
    assert git("log", "--format=%s", "work").split() == ["m", "first"]
    assert sh(f"{COMMIT}; {SHOW}").stdout.startswith(AT_WORK)


def test_a_nested_repository_gets_what_only_the_hosts_git_can_judge(ws, home, tmp_path):
    (home / "work.inc").write_text("[user]\nemail = work@example.com\n")
    (profile := tmp_path / "p.toml").write_text('extends = "dev"\n[workspace]\nmount_at = "/src"')
    for name in ("login", "path"):
        git("init", "-q", name)
    git("-C", "login", "remote", "add", "origin", "https://ada@example.com/work/a")
    include_if("hasconfig:remote.*.url:https://*@example.com/work/**")
    include_if("hasconfig:remote.*.url:git@example.com:work/**")
    include_if(f"gitdir:{ws.name}/path/")
    done = sh("git -C login config user.email; git -C path config user.email", profile)
    assert done.stdout.split() == ["work@example.com"] * 2


@pytest.mark.parametrize(
    "condition",
    ["gitdir:/elsewhere/", "gitdir:/*/elsewhere/", "hasconfig:remote.*.url:https://a:b@*"],
)
def test_settings_that_cannot_hold_stay_out(ws, home, condition):
    search = f"cat /etc/gitconfig* {home}/hooks/*"
    include_if(condition)
    assert not re.search("work@|hooked|a:b@", sh(search).stdout)
    include_if(f"gitdir:{ws}/")
    assert re.search("(?s)work@.*hooked", sh(search).stdout)


def test_a_conditions_key_signs_though_the_global_one_is_out_of_reach(ws, home):
    need(shutil.which("ssh-keygen"), "ssh-keygen")
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", home / "key"], check=True)
    (home / "key.pub").unlink()
    (home / "signing").write_text("[gpg]\nformat = ssh\n[user]\nsigningKey = ~/key\n")
    git("config", "--global", "commit.gpgSign", "true")
    include_if("onbranch:work", "signing")
    done = sh(f"git init -qb own; {COMMIT}; git switch -qc work; {COMMIT}", read=[home / "key"])
    assert "cannot reach your signing key" in done.stderr and git("branch") == "* work\n"
    assert "BEGIN SSH SIGNATURE" in git("cat-file", "commit", "work")


def test_several_conditions_choose_the_key_together(ws, home):
    need(shutil.which("ssh-keygen"), "ssh-keygen")
    for name in ("own", "work"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", home / name], check=True)
    work_key = (home / "work.pub").read_text()
    (home / "allowed").write_text(f"ada@example.com {work_key}")
    git("config", "--global", "user.signingKey", "~/own")
    parts = {
        f"gitdir:{ws.parent}/": "[gpg]\nformat = ssh\n",
        f"gitdir:{ws}/": "[user]\nsigningKey = ~/work\n",
        "onbranch:work": "[commit]\ngpgSign = true\n",
    }
    for number, (condition, text) in enumerate(parts.items()):
        (home / f"part{number}").write_text(text)
        include_if(condition, f"part{number}")
    sh(f"git init -qb work; {COMMIT}", read=[home / "own", home / "work"], check=True)
    shown = git("-c", f"gpg.ssh.allowedSignersFile={home}/allowed", "show", "-s", "--format=%G?")
    assert shown == "G\n"


def test_another_projects_signing_and_filter_hold_nothing_up(ws, home):
    need(shutil.which("ssh-keygen"), "ssh-keygen")
    make_repository(ws)
    text = '[gpg]\nformat = ssh\n[user]\nsigningKey = ~/key\n[filter "f"]\nsmudge = rev\n'
    (home / "other").write_text(text)
    include_if("onbranch:other", "other")
    git("config", "--global", "filter.f.clean", "cat")
    (ws / ".gitattributes").write_text("a filter=f\n")
    signed = "git -c gpg.format=ssh -c user.signingKey=/tmp/k commit -qS -m m || exit"
    script = f"""ssh-keygen -qt ed25519 -N '' -f /tmp/k; echo ab > a; git add a; {signed}
    for each in main other; do git switch -qC $each; rm a; git checkout -q a; cat a; done"""
    done = sh(f"{script}; git commit -S --allow-empty -m m")
    assert done.stdout == "ab\nba\n" and "cannot reach your signing key" in done.stderr


def test_what_a_template_adds_to_a_new_repository_flows_in_and_is_not_held(home):
    (home / "template").mkdir()
    (home / "template/config").write_text("[pull]\ntwohead = ort\n")
    git("config", "--global", "init.templateDir", home / "template")
    assert sh("git init -q", check=True).warnings == []
    assert sh("git config pull.twohead").stdout == "ort\n"


def test_files_that_include_each_other_hold_no_launch_up(home):
    (home / "loop").write_text("[include]\n" + "path = loop\n" * 50)
    git("config", "--global", "include.path", "loop")
    assert sh("git config user.name").stdout == "Ada\n"
