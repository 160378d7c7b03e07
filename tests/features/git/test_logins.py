"""No login in a repository's settings or reflogs shows in a jail, however the jail has it."""

import os
import shlex
import subprocess

import pytest
from hypothesis import given, strategies as st
from staging import on_host
from support import git, newest_git, sh

import jail
from jail.features.git.storage import settings
from jail.policy import git_logins

pytestmark = pytest.mark.usefixtures("repository")
URL, WITH_LOGIN = "https://example.com/a", "https://ada:canary@example.com/a"
READ_ONLY = '[workspace]\nmode = "read"'
SEARCH = ["grep", "-rh", "example.com/a"]


def pull_with_a_password(top="."):
    """A real `git pull` of a new commit, which a setting turns to the repository itself."""
    new = git("commit-tree", "-p", "HEAD", "-m", "pulled", "HEAD^{tree}", cwd=top).strip()
    git("update-ref", "refs/pulled/tip", new, cwd=top)
    local = f"url.{os.path.abspath(top)}.insteadOf={WITH_LOGIN}"
    offline = ["-c", local, "-c", "protocol.https.allow=never"]
    git(*offline, "pull", "-q", WITH_LOGIN, "refs/pulled/tip", cwd=top)
    assert "canary" in git("reflog", cwd=top)


def run(words, profile="review", **options):
    return jail.run(words, profile, text=True, **options)


@pytest.mark.parametrize("profile", ["review", "dev"])
def test_git_has_the_url_and_the_reflog_without_it(profile):
    git("remote", "add", "origin", WITH_LOGIN)
    git("config", "http.extraHeader", "Authorization: canary")
    pull_with_a_password()
    assert run(["git", "remote", "get-url", "origin"], profile).stdout == f"{URL}\n"
    assert run(["git", "reflog"], profile).stdout == git("reflog").replace(WITH_LOGIN, URL)
    assert run(["grep", "-r", "canary", ".git"], profile).stdout == ""


@pytest.mark.parametrize("file", ["config", "logs/HEAD", "logs/refs/heads/main"])
def test_a_file_that_is_named_keeps_it(file):
    git("remote", "add", "origin", WITH_LOGIN)
    pull_with_a_password()
    found = run(["grep", "-rl", "canary", ".git"], "reader", read=[f".git/{file}"])
    assert found.stdout == f".git/{file}\n"


@pytest.mark.parametrize(
    ("making", "options"),
    [
        ("git clone -q ../library app", {"read": ["app/.git"]}),
        ("git clone -q ../library app", {"read": ["app"]}),
        ("ln -s ../library app", {"read": ["../library"]}),
        ("git clone -q --shared ../library app", {}),
        ("git clone -q --shared ../library app", {"stage": True}),
    ],
    ids=["git directory", "work tree", "grant", "borrowing", "borrowing in a stage"],
)
def test_a_read_only_repository_shows_no_login(library, making, options):
    on_host(f"{making}; git -C app remote add up https://ada:canary@example.com/a")
    with jail.Jail("dev", **options) as box:
        for name in ("up", "later"):
            shown = box.run(["cat", "app/.git/config"], text=True).stdout
            assert "https://example.com/a" in shown and "canary" not in shown
            git("config", f"remote.{name}.pushurl", "https://canary@example.com/b", cwd="app")
    assert sh("cat app/.git/config", hide=["app/.git/config"], **options).stdout == ""


@pytest.mark.parametrize(
    ("profile", "options", "place"),
    [
        ("task", {"mount": [".:/src"]}, "/src"),
        ("task", {"read": ["."]}, "{ws}"),
        ("dev", {"read": ["../b.git"]}, "../b.git"),
        ("review", {"workspace": "../tree"}, "../b.git"),
        ("dev", {"mount": [".:/src"]}, "/src"),
        ("dev", {"mount": [".git:/src"]}, "/src"),
        ("dev", {}, "inner.git"),
        ("dev", {"stage": True}, "inner.git"),
        ("reader", {}, "inner.git"),
    ],
)
def test_nor_does_one_that_is_mounted_or_bare(ws, profile, options, place):
    bare = "inner.git" if place == "inner.git" else "../b.git"
    on_host(f"git clone -q --bare . {bare}; git -C {bare} remote remove origin")
    if "workspace" in options:
        git("worktree", "add", "-q", "../tree", cwd=bare)
    for top in (".", bare):
        git("remote", "add", "up", "https://ada:canary@example.com/a", cwd=top)
    search = ["grep", "-rh", "example.com/a", place.format(ws=ws)]
    for _ in range(2):
        found = jail.run(search, profile, text=True, **options).stdout
        assert URL in found and "canary" not in found


def test_a_command_can_edit_a_bare_repositorys_config_if_it_is_granted():
    on_host("git init -q --bare b.git; git -C b.git remote add up https://ada:canary@example.com")
    for write, expected in (([], ""), (["b.git/config"], "1\n")):
        script = "echo '#' >> b.git/config && grep -c canary b.git/config"
        assert sh(script, write=write).stdout == expected


def test_a_protected_submodule_with_a_login_keeps_its_settings(library):
    git("-c", "protocol.file.allow=always", "submodule", "-q", "add", library, "lib")
    git("remote", "set-url", "origin", "https://ada:canary@example.com/a", cwd="lib")
    assert sh("git -C lib remote get-url origin", read=[".git/modules"]).stdout == f"{URL}\n"


@pytest.mark.parametrize(
    ("profile", "options", "making"),
    [
        ("reader", {}, "git clone -q ../library app"),
        ("reader", {}, "git worktree add -q app"),
        ("reader", {}, "git -c protocol.file.allow=always submodule -q add ../library app"),
        ("dev", {"read": ["app"]}, "git clone -q ../library app"),
        ("dev", {}, "git clone -q --shared ../library app"),
        ("dev", {"mount": [".:/src"]}, "git clone -q ../library app"),
    ],
)
def test_nor_do_its_reflogs(library, profile, options, making):
    on_host(making)
    pull_with_a_password("app")
    for _ in range(2):
        found = run([*SEARCH, ".", "/src"], profile, **options).stdout
        assert f"pull -q {URL}" in found and "canary" not in found


@pytest.mark.parametrize(
    "text",
    [
        "[http] extraHeader = canary\n",
        "[http]\nproxy = ada:canary@example.com\n",
        "[core]\nsshCommand = sshpass -p canary ssh\n",
        "[alias]\nup = !curl -H 'Bearer canary'\n",
        "[core]\n# extraHeader = canary\n",
        '[remote "up"]\nurl = https://ada:can\\\nary@example.com/a\n',
        f'[url "{WITH_LOGIN}"]\ninsteadOf = a:\n',
    ],
)
@pytest.mark.parametrize("file", ["config", "config.worktree", "more/included"])
def test_a_read_only_repository_shows_no_more_settings_than_a_private_one(ws, file, text):
    git("config", "extensions.worktreeConfig", "true")
    git("config", "include.path", "more/included")
    (ws / ".git/more").mkdir()
    with (ws / ".git" / file).open("a") as stream:
        stream.write(f"[alias]\npass = log\n{text}")
    shown = run(["cat", f".git/{file}"]).stdout + run(["git", "config", "-l"]).stdout
    assert "alias.pass=log" in shown and "ary" not in shown


@pytest.mark.parametrize("name", ["config.bak", "config~", ".config.swp"])
def test_nor_does_a_backup_of_its_config(ws, name):
    start = "b0VIM\0" * name.endswith("swp")
    (ws / ".git" / name).write_text(f'{start}[remote "up"]\nurl = {WITH_LOGIN}\n')
    (ws / ".git/toolconfig").write_text("<tool/>")
    shown = run(["cat", f".git/{name}", ".git/toolconfig"])
    assert "canary" not in shown.stdout and "<tool/>" in shown.stdout and shown.warnings == []
    assert "canary" in run(["cat", f".git/{name}"], read=[f".git/{name}"]).stdout


def test_a_long_config_and_a_long_reflog_are_covered_too(ws):
    pull_with_a_password()
    (reflog := ws / ".git/logs/HEAD").write_text(reflog.read_text() * 10_000)
    with (ws / ".git/config").open("a") as config:
        config.write("# a comment\n" * 100_000)
    git("remote", "add", "up", WITH_LOGIN)
    assert run(["grep", "-r", "canary", ".git"]).stdout == ""
    assert run(["git", "remote", "get-url", "up"]).stdout == f"{URL}\n"
    latest = git("reflog", "-100").replace(WITH_LOGIN, URL)
    assert run(["git", "reflog", "-100"]).stdout == latest


@pytest.mark.parametrize("top", [".", "new"])
@pytest.mark.parametrize("has_overlay", [False, True])
def test_one_that_the_user_adds_to_an_open_jail_is_covered(ws, library, top, has_overlay):
    if has_overlay:
        (ws / ".env").write_text("KEY=1\n")
    with jail.Jail("review") as box:
        box.run(["true"], check=True)
        git("clone", "-q", library, "new")
        git("remote", "add", "up", WITH_LOGIN, cwd=top)
        pull_with_a_password(top)
        found = box.run([*SEARCH, "."], text=True).stdout
        assert found.count(URL) >= 3 and "canary" not in found


@pytest.mark.parametrize("top", [".", "new"])
def test_and_so_it_is_while_a_command_runs(ws, library, profile, top):
    reading = profile(READ_ONLY)
    reflog = f"{top}/.git/logs/HEAD"
    with jail.Jail(reading) as box:
        script = f"until grep -qs 'q {URL}' {reflog}; do sleep .1; done"
        waiting = box.spawn(["sh", "-c", script], timeout=30)
        git("clone", "-q", library, "new")
        pull_with_a_password(top)
        assert waiting.wait() == 0


@pytest.mark.parametrize("has_overlay", [False, True])
@pytest.mark.parametrize("is_there_first", [False, True])
def test_the_copies_follow_the_users_work(ws, has_overlay, is_there_first):
    if has_overlay:
        (ws / ".env").write_text("KEY=1\n")
    steps = [
        lambda: (git("remote", "add", "up", WITH_LOGIN), pull_with_a_password()),
        *[lambda: git("commit", "--allow-empty", "-qm", "more")] * 3,
        lambda: on_host("git switch -qc topic; git remote add own https://example.com/own"),
        lambda: on_host("git branch -m main old; git branch main; git remote remove up"),
        lambda: on_host("git reflog expire --expire=now --all; git switch -q main"),
    ]
    if is_there_first:
        steps.pop(0)()
    with jail.Jail("review") as box:
        for step in steps:
            step()
            for words in (["reflog"], ["reflog", "main"], ["remote", "-v"]):
                shown = box.run(["git", *words], text=True).stdout
                assert shown == git(*words).replace(WITH_LOGIN, URL)
            assert box.run(["grep", "-c", "logs/HEAD", "/proc/self/mountinfo"]).stdout < b"3"


def test_a_files_only_cover_is_never_taken_off_to_be_renewed(library):
    """A command that was reading the file just then would get the real one."""
    pull_with_a_password(library)
    with jail.Jail("dev", read=[library]) as box:

        def covers_after(step):
            on_host(f"cd {library}; {step}")
            mounts = box.run(["grep", "logs/refs/heads/", "/proc/self/mountinfo"]).stdout
            return [line.split()[:3] for line in mounts.splitlines()]

        covers_after("git switch -q --detach; git branch -m main other")
        first = covers_after("git branch -m other main")[0]
        assert covers_after("git branch -f main HEAD~")[0] == first


@pytest.mark.parametrize("removing", ["rm -rf app", "mv app old"])
def test_a_clone_that_takes_anothers_place_is_covered(library, removing):
    git("clone", "-q", library, "app")
    with jail.Jail("review") as box:
        for step in ("sleep .3", removing, "git clone -q ../library app", "sleep .3"):
            on_host(step)
            box.run(["true"])
        git("remote", "set-url", "origin", WITH_LOGIN, cwd="app")
        found = box.run([*SEARCH, "."], text=True).stdout
        assert URL in found and "canary" not in found


@pytest.mark.parametrize(
    "linking", ["mv .git/config .git/real; ln -s real .git/config", "cp -al .git ../backup"]
)
def test_a_linked_config_has_its_copy(linking):
    git("remote", "add", "up", WITH_LOGIN)
    on_host(linking)
    assert run(["git", "remote", "get-url", "up"]).stdout == f"{URL}\n"


@pytest.mark.parametrize("profile", ["review", "dev"])
@pytest.mark.parametrize("key", ["remote.origin.proxy", "tool.pass"])
def test_a_setting_that_is_for_a_login_stays_out(profile, key):
    git("config", key, "ada:canary@example.com:8080")
    git("config", "tool.colour", "green")
    shown = run(["git", "config", "-l"], profile).stdout
    assert "green" in shown and "canary" not in shown


def test_a_command_can_push_to_a_branch_whose_reflog_has_one():
    on_host("git clone -q --bare . ../b.git; git -C ../b.git worktree add -q ../tree main")
    pull_with_a_password("../tree")
    on_host("git -C ../b.git worktree remove ../tree; git pull -q ../b.git main")
    pushing = (
        "git -c user.name=a -c user.email=a commit -qm a --allow-empty; git push ../b.git main"
    )
    for _ in range(2):
        done = sh(f"{pushing}; grep -r canary ../b.git", write=["../b.git"])
        assert done.stdout == "" and git("rev-parse", "main", cwd="../b.git") == git(
            "rev-parse", "@"
        )


def test_a_held_file_that_only_has_the_name_of_a_config_is_copied(ws):
    on_host("mkdir .claude; touch .claude/HEAD; echo 'a: 1' > .claude/config")
    assert sh("cat .claude/config").stdout == "a: 1\n"


def test_a_jail_that_was_built_ahead_is_checked_for_one():
    for _ in range(3):
        run(["true"], "reader")
    pull_with_a_password()
    for _ in range(2):
        found = run([*SEARCH, ".git/logs/HEAD"], "reader").stdout
        assert URL in found and "canary" not in found


@pytest.mark.parametrize("hash_name", ["sha1", "sha256"])
def test_a_reftable_has_stars_in_its_place(profile, monkeypatch, hash_name):
    monkeypatch.setenv("PATH", f"{newest_git()}:{os.environ['PATH']}")
    on_host(f"rm -rf .git; git init -qb main --ref-format=reftable --object-format={hash_name}")
    read_only, reading = profile(READ_ONLY), ["git", "log", "-g", "--all", "HEAD", "main@{70}"]

    def commit_several_blocks():
        for number in range(80):
            git("commit", "--allow-empty", "-qm", f"{number} " + os.urandom(100).hex())

    commit_several_blocks()
    with jail.Jail(read_only) as box:
        assert box.run(reading, text=True).stdout == git(*reading[1:])
        pull_with_a_password()
        assert f"https://{'*' * 10}@example" in box.run(reading, text=True).stdout
    commit_several_blocks()
    git("pack-refs", "--all")
    done = run(reading, read_only)
    assert done.stdout == git(*reading[1:]).replace("ada:canary", "*" * 10) and not done.warnings
    assert run(reading, read_only, read=[".git/reftable"]).stdout == git(*reading[1:])


def test_a_file_of_which_no_copy_can_be_made_is_empty_until_it_is_granted(ws):
    (ws / ".git/config").write_text(config := f"[remote\nurl = {WITH_LOGIN}\n")
    done = run(["cat", ".git/config"], check=True)
    option, path = shlex.split(done.warnings[0].partition("add ")[2])
    assert done.stdout == "" and option == "--read"
    assert run(["cat", ".git/config"], read=[path]).stdout == config


@pytest.mark.parametrize("bare", ["", "--bare"])
def test_a_clone_in_a_held_directory_shows_none(library, bare):
    on_host(f"git clone -q {bare} ../library .claude/a; git clone -q ../library pulled")
    git("remote", "set-url", "origin", WITH_LOGIN, cwd=".claude/a")
    pull_with_a_password("pulled")
    on_host(f"cp -r pulled/.git/logs .claude/a/{'' if bare else '.git'}; rm -rf pulled")
    for _ in range(2):
        done = sh("grep -r canary .claude; git -C .claude/a remote get-url origin")
        assert done.stdout == f"{URL}\n" and jail.stages() == []


@pytest.mark.parametrize(
    "planting",
    [
        "ln -s ../.env x/config",
        "ln -s .. x/logs",
        "ln .env x/config",
        "mkdir x/logs; ln .env x/logs/a",
        "mkdir x/logs; cp .env x/logs",
        "mkdir x/logs; mv .env x/logs/a; ln -s x/logs/a .env",
    ],
)
@pytest.mark.parametrize("is_later", [False, True])
def test_a_planted_repository_shows_no_secret_file_in_its_copy(ws, planting, is_later):
    (ws / ".env").write_text("[a]\nkey=canary\nurl=https://ada:password@example.com\n")
    on_host(f"mkdir -p x/objects x/refs; {planting}" + "; cp .git/HEAD x" * (not is_later))
    with jail.Jail("reader") as box:
        on_host("cp .git/HEAD x")
        files = ["README.md", ".env", "x/config", "x/logs/.env", "x/logs/a"]
        shown = box.run(["cat", *files], text=True).stdout
    assert "TODO" in shown and "canary" not in shown


LINES = [
    *("[core]", '[remote "a"]', "[http]", '[url "https://a@b"]', "[user]", "", "# a", "\tbare = a"),
    *("url = https://b/c", "url = https://a@b/c", "url = ssh://a@b", "url = ssh://a:b@c", "name"),
    *("url = https://a\\", 'url = "https://a"@b', "@b", "token = a", "sshCommand = a", "name=a;b"),
]


@given(st.lists(st.sampled_from(LINES), max_size=4))
def test_git_finds_nothing_to_leave_out_of_a_plain_config(lines):
    config = "".join(f"{line}\n" for line in ["[core]", *lines])
    assert git_logins.has_login(config.encode()) == (git_logins.without_login(config) != config)
    if git_logins.is_plain_config(config):
        listing = ["git", "config", "--file", "-", "-lz"]
        listed = subprocess.check_output(listing, input=config, text=True).split("\0")[:-1]
        parsed = [*map(settings.split_setting, listed)]
        assert settings.in_place_of(parsed) == parsed
