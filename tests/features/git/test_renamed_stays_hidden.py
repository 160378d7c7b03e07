"""What is hidden stays so when jail renames it, or a directory above it, to NAME.held-by-jail."""

import errno
import os
import re
import tarfile

import pytest
from staging import on_host
from support import git, make_repository, sh

import jail
from jail.linux import content

SEARCH = ["grep", "-rls", "canary", "."]
as_a_user = pytest.mark.skipif(os.geteuid() == 0, reason="root can list any directory")


@pytest.fixture(autouse=True)
def repository(ws, home):
    make_repository(ws)


@pytest.mark.parametrize(
    ("name", "hide"),
    [
        ("keys/a.pem", [".zed/keys/a.pem"]),
        ("keys/a.pem", [".zed/keys"]),
        ("keys/a.pem", [".zed/*/*.pem"]),
        ("keys/a.pem", ["ke*/"]),
        ("keys/a.pem", [".z*/**", "!.zed/plain"]),
        ("keys/.pgpass", []),
    ],
)
@pytest.mark.parametrize("is_disk_full", [False, True])
def test_a_hidden_file_in_it_stays_hidden_under_the_new_name(
    ws, tmp_path, monkeypatch, name, hide, is_disk_full
):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    on_host(f"cd {tmp_path}; mkdir -p new/keys; echo canary | tee new/plain > new/{name}")
    with jail.Jail("dev", hide=hide) as j, j.spawn(["sleep", "30"]), monkeypatch.context() as patch:
        if is_disk_full:
            patch.setattr(content, "copy", no_room)
        (tmp_path / "new").rename(ws / ".zed")
        assert ".zed.held-by-jail" in " ".join(j.run(["true"]).warnings)
        assert j.run(SEARCH).stdout == b"./.zed.held-by-jail/plain\n"
    for profile in ("dev", "reader"):
        assert jail.run(SEARCH, profile, hide=hide).stdout == b"./.zed.held-by-jail/plain\n"
    assert (ws / ".zed.held-by-jail" / name).read_text() == "canary\n"


@pytest.mark.parametrize(
    ("hidden", "now_at"),
    [
        (".zed", ".zed.held-by-jail/a"),
        (".zed/a", ".zed.held-by-jail2/a"),
        (".zed/a", ".zed.held-by-jail-1700000000/a"),
        ("lib/.git/config", "lib/.git.held-by-jail/config"),
        ("mirror.git/config", "mirror.git/config.held-by-jail"),
    ],
)
def test_so_does_all_else_that_a_jail_has_renamed(ws, hidden, now_at):
    with jail.Jail("reader", hide=[hidden, "!*"]) as j:
        on_host(f"mkdir -p {os.path.dirname(now_at)}; echo canary > {now_at}")
        assert j.run(["cat", now_at]).stdout == b""
    assert jail.run(["cat", now_at], "reader", hide=[hidden]).stdout == b""
    assert jail.run(["cat", now_at], "reader", hide=[".zed/b"]).stdout == b"canary\n"


def test_a_hidden_one_gets_no_copy(ws, tmp_path, monkeypatch):
    on_host(f"mkdir {tmp_path}/new; echo canary > {tmp_path}/new/a")
    with jail.Jail("dev", hide=[".zed"]) as j, j.spawn(["sleep", "30"]):
        (tmp_path / "new").rename(ws / ".zed")
        assert j.run(["grep", "-rls", "canary", "."]).stdout == b""
    assert [path.read_text() for path in ws.glob(".zed*/a")] == ["canary\n"]


CREDENTIAL = """[[network.credentials]]
env = "TOKEN"
file = ".zed/a"
hosts = ["unused.invalid"]
optional = true
"""


@pytest.mark.parametrize(
    ("directory", "setting_up", "settings"),
    [
        (".zed", "true", CREDENTIAL),
        (".zed", "ln -s .zed/a .env.local", ""),
        ("ci/run", "git config core.hooksPath ci/run", '[files]\nhide = ["ci/run/a"]'),
    ],
    ids=["a credential", "a secret link's target", "among hooks"],
)
def test_so_does_what_is_hidden_for_another_reason(
    ws, tmp_path, profile, directory, setting_up, settings
):
    on_host(f"mkdir -p {directory}; echo KEY=canary | tee {directory}/a > {directory}/plain")
    on_host(setting_up)
    name = profile(settings)
    plain = f"./{directory}.held-by-jail/plain\n".encode()
    with jail.Jail(name) as j, j.spawn(["sleep", "30"]):
        on_host(f"cp -r {directory} {tmp_path}/new; mv {directory} {tmp_path}/old")
        (tmp_path / "new").rename(ws / directory)
        assert j.run(SEARCH).stdout == plain
    assert jail.run(SEARCH, name).stdout == plain
    assert jail.run(SEARCH, name, stage=True).stdout == plain


@as_a_user
def test_a_command_cannot_keep_the_new_name_from_being_found(ws, profile):
    on_host("mkdir -p lib/.git.held-by-jail; echo canary > lib/.git.held-by-jail/config")
    name = profile('[files]\nhide = ["lib/.git/config"]\nhide_dotenv = false')
    jail.run(["chmod", "111", "lib"], name, check=True)
    assert jail.run(["cat", "lib/.git.held-by-jail/config"], name).stdout == b""
    (ws / "lib").chmod(0o755)


def test_a_repository_granted_below_a_hidden_directory_has_its_hooks(ws):
    on_host("mkdir -p vendor/lib; cd vendor/lib; git init -q; touch .git/hooks/pre-commit")
    done = sh("ls vendor/lib/.git/hooks", hide=["vendor"], write=["vendor/lib"])
    assert "pre-commit" in done.stdout.split()


def test_undo_follows_no_planted_link_to_an_exception(ws, cli):
    on_host("mkdir keys; touch keys/plain")
    with jail.Jail("dev", hide=["*.pem", "!public/**"], checkpoint=True) as j:
        j.run(["ln", "-s", "keys", "public"], check=True)
        on_host("echo mine > keys/a.pem")
    assert cli("undo", "--yes").returncode == 0
    assert (ws / "keys/a.pem").exists() and not (ws / "public").exists()


@pytest.mark.parametrize("hide", [".zed/a.pem", ".zed/*.pem"])
@pytest.mark.parametrize("now_at", [".zed.held-by-jail", ".zed/.zed.held-by-jail"])
def test_undo_leaves_a_hidden_file_that_was_renamed(ws, cli, hide, now_at):
    with jail.Jail("dev", hide=[hide], checkpoint=True) as j:
        j.run(["true"])
        on_host(f"mkdir -p {now_at}; cd {now_at}; touch plain a.pem")
    assert cli("undo", "--yes").returncode == 0
    assert os.listdir(ws / now_at) == ["a.pem"]


def test_a_command_cannot_have_a_secret_renamed_into_the_open(ws):
    on_host("mkdir .kube; echo token: canary | tee .kube/config > .kube/plain")
    sh("cd .kube; mkdir objects refs; echo ref: refs/heads/main > HEAD", check=True)
    assert (ws / ".kube/config.held-by-jail").exists()
    assert jail.run(SEARCH, "dev").stdout == b"./.kube/plain\n"


@as_a_user
def test_a_workspace_that_cannot_be_listed_for_new_names_is_refused(ws):
    ws.chmod(0o311)
    try:
        with pytest.raises(jail.SetupError, match="cannot list"):
            sh("true", hide=[".zed/a"])
    finally:
        ws.chmod(0o755)
    assert sh("true", hide=[".zed/a"]).exit_code == 0


def test_a_directory_that_a_command_closes_for_a_while_is_not_lost_to_it():
    on_host("mkdir conf; touch conf/key; echo plain > conf/plain")
    with jail.Jail("dev", hide=["conf/key"]) as j:
        for mode in ("311", "755"):
            j.run(["chmod", mode, "conf"], check=True)
        assert j.run(["cat", "conf/plain"]).stdout == b"plain\n"


@pytest.mark.parametrize("target", ["x" * 300 + "/a", "a/" * 1200 + "a"], ids=["long", "deep"])
def test_a_secret_link_to_nowhere_stops_no_jail(ws, target):
    (ws / ".env.local").symlink_to(target)
    assert sh("echo runs").stdout == "runs\n"


def test_a_jail_that_only_reads_follows_during_its_command(ws, tmp_path):
    on_host("mkdir .zed; echo canary > .zed/a")
    script = f"""echo; cd {ws}; until test -e go; do sleep 0.1; done
    for _ in $(seq 99); do grep -qs canary .zed.held-by-jail/a || exit 0; sleep 0.1; done; exit 1"""
    reader = jail.Jail("dev", scratch=True, read=[ws], hide=[".zed/a"])
    with reader, reader.spawn(["sh", "-c", script]) as process:
        process.stdout.readline()
        on_host("""cp -r .zed new; mv .zed old; mv new .zed; mv .zed .zed.held-by-jail
        cd .zed.held-by-jail; echo canary > saved; mv saved a; touch ../go""")
        assert process.wait() == 0


def test_your_git_ignores_it_though_it_has_rules_of_its_own(ws, tmp_path):
    on_host(f"cd {tmp_path}; mkdir new; touch new/key.pem; printf workspace.xml > new/.gitignore")
    with jail.Jail("dev", hide=[".idea/key.pem"]) as j, j.spawn(["sleep", "30"]):
        (tmp_path / "new").rename(ws / ".idea")
    assert git("status", "--short") == ""
    assert (ws / ".idea.held-by-jail/.gitignore").read_text().startswith("workspace.xml\n")


def test_why_knows(cli):
    on_host("mkdir .zed.held-by-jail; cd .zed.held-by-jail; touch a b")
    why = ("why", "-p", "dev", "--hide", ".zed/a", "read")
    said = cli(*why, ".zed.held-by-jail/a").stdout
    assert "before jail renamed it" in said
    assert cli(*why[:-1], *said.split()[-2:], "read", ".zed.held-by-jail/a").returncode == 0
    assert cli(*why, ".zed.held-by-jail/b").returncode == 0
    on_host("rm .zed.held-by-jail/a")
    assert "renamed" not in cli(*why, ".zed.held-by-jail/a").stdout


def test_a_grant_of_the_new_path_lifts_it():
    on_host("mkdir .zed.held-by-jail; echo canary > .zed.held-by-jail/a")
    done = jail.run(SEARCH, "dev", hide=[".zed/a"], read=[".zed.held-by-jail/a"])
    assert done.stdout == b"./.zed.held-by-jail/a\n"


def test_the_warning_names_an_archive_and_the_way_back(ws, tmp_path):
    on_host("echo .claude/keys > .git/info/exclude")
    on_host(f"cd {tmp_path}; mkdir -p new/keys; echo canary | tee new/keys/a > new/plain")
    with jail.Jail("dev", hide=[".claude/keys"]) as j, j.spawn(["sleep", "30"]):
        (tmp_path / "new").rename(ws / ".claude")
        (told,) = (each for each in j.run(["true"]).warnings if "cp -aT" in each)
    assert told.endswith(
        "delete .claude.held-by-jail; then take jail's lines out of the .gitignore"
    )
    on_host(told.split("`")[1] + "; rm -r .claude.held-by-jail")
    on_host("sed -i '/jail added/,+1d' .claude/.gitignore")
    assert git("status", "--short", "-uall") == "?? .claude/.gitignore\n?? .claude/plain\n"
    assert jail.run(SEARCH, "dev", hide=[".claude/keys"]).stdout == b"./.claude/plain\n"
    assert (ws / ".claude/keys/a").exists()
    with tarfile.open(re.search(r"/\S+\.tar", told)[0]) as archive:
        assert [each.name for each in archive if each.isfile()] == [".claude/plain"]


@pytest.mark.parametrize("name", ["dev", "reader"])
def test_a_hidden_file_that_comes_to_the_new_name_later_is_hidden(name):
    on_host("mkdir .zed.held-by-jail")
    with jail.Jail(name, hide=[".zed/a"]) as j:
        j.run(["true"])
        on_host("cd .zed.held-by-jail; echo canary | tee a > plain")
        assert j.run(SEARCH).stdout == b"./.zed.held-by-jail/plain\n"


@as_a_user
def test_a_jail_that_only_reads_hides_a_directory_that_it_cannot_list(ws):
    on_host("mkdir conf; echo canary > conf/config")
    with jail.Jail("reader", hide=["conf/config"]) as j:
        j.run(["true"])
        on_host("chmod 311 conf; mv conf/config conf/config.held-by-jail")
        assert j.run(["cat", "conf/config.held-by-jail"]).stdout == b""
    (ws / "conf").chmod(0o755)


@pytest.mark.parametrize("hide", [".zed/keys/a", ".zed/keys", ".zed/*/a", ".z*/keys/"])
@pytest.mark.parametrize("is_running", [False, True])
def test_it_stays_hidden_when_you_move_it_into_the_mount_point(ws, tmp_path, hide, is_running):
    on_host(f"cd {tmp_path}; mkdir -p new/keys; echo canary | tee new/plain > new/keys/a")
    with jail.Jail("dev", hide=[hide]) as j:
        with j.spawn(["sleep", "30"]):
            (tmp_path / "new").rename(ws / ".zed")
            j.run(["true"])
            if is_running:
                on_host("mv .zed.held-by-jail .zed")
        if not is_running:
            on_host("mv .zed.held-by-jail .zed")
        seen = [j.run(SEARCH), jail.run(SEARCH, "reader", hide=[hide])]
    seen += (jail.run(SEARCH, "dev", hide=[hide], stage=is_staged) for is_staged in (False, True))
    (plain,) = ws.glob(".zed*/.zed.held-by-jail/plain")
    assert [each.stdout for each in seen] == [f"./{plain.relative_to(ws)}\n".encode()] * 4
    assert (plain.parent / "keys/a").read_text() == "canary\n"


@pytest.mark.parametrize("hide", [".zed/a", ".zed/[a]"])
def test_so_it_does_if_a_jail_then_renames_the_mount_point(ws, tmp_path, hide):
    moved = ".zed.held-by-jail2/.zed.held-by-jail"
    on_host(f"cd {tmp_path}; mkdir -p new/.zed.held-by-jail; cd new/.zed*; echo canary | tee a > b")
    with jail.Jail("dev", hide=[hide]) as j, j.spawn(["sleep", "30"]):
        on_host("mkdir .zed.held-by-jail")
        (tmp_path / "new").rename(ws / ".zed")
        assert j.run(SEARCH).stdout == f"./{moved}/b\n".encode()
    assert jail.run(SEARCH, "dev", hide=[hide]).stdout == f"./{moved}/b\n".encode()


def test_an_exception_does_not_follow_what_may_not_have_been_moved():
    on_host("mkdir -p ci/ci.held-by-jail; echo canary | tee ci/a.pem > ci/ci.held-by-jail/a.pem")
    assert jail.run(SEARCH, "dev", hide=["*.pem", "!ci/a.pem"]).stdout == b"./ci/a.pem\n"


@pytest.mark.parametrize(
    ("making", "name"),
    [
        ("ln -s docs .zed", ".zed"),
        ("echo mine > .zed", ".zed"),
        ("git init -q --bare b; git -C b config core.pager mine", "b/config"),
        ("git init -q --bare b; install /bin/true b/hooks/update", "b/hooks"),
    ],
)
def test_the_warnings_way_to_accept_it_lasts(ws, making, name):
    (told,) = (each for each in sh(making, check=True).warnings if f"{name}.held-by-jail" in each)
    assert ".gitignore" not in told
    on_host(told.split("`")[1] + f"; rm -r {name}.held-by-jail")
    assert "held-by-jail" not in " ".join(sh("true", check=True).warnings)
    assert os.path.lexists(ws / name) and not list(ws.rglob("*.held-by-jail*"))


def test_accepting_it_while_a_jail_is_open_shows_and_loses_nothing(ws):
    on_host("mkdir .zed.held-by-jail; cd .zed.held-by-jail; echo canary | tee key > plain")
    with jail.Jail("dev", hide=[".zed/key"]) as j:
        j.run(["true"])
        on_host("cp -aT .zed.held-by-jail .zed; rm -r .zed.held-by-jail")
        assert j.run(SEARCH).stdout == b"./.zed/plain\n"
    assert (ws / ".zed/key").read_text() == "canary\n"


def test_the_manuals_way_also_works_for_a_dot_git(ws):
    sh("mkdir sub; echo gitdir: ../.git > sub/.git", check=True)
    on_host("cd sub; cp -aT .git.held-by-jail .git; rm .git.held-by-jail")
    sh("true", check=True)
    assert os.listdir(ws / "sub") == [".git"]
