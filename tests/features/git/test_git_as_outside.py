"""Settings that reach the host, and the calls that jail helps with: renames and set-gid bits."""

import os
import shlex
import stat
import subprocess

import pytest
from support import JAIL, git, make_repository, py, sh

import jail

TRACKING = """set -e
git checkout -qb x origin/main; git checkout -qb topic; git push -qu origin topic
git branch -m topic renamed; git branch -qu origin/main; git branch -qd x
git config user.name 'Zoë B'; git config pull.rebase true
git remote add fork https://example.com/a/b.git; git remote set-url fork git@example.com:a/b.git
git remote add gone ssh://example.com/c; git remote remove gone
"""


@pytest.fixture(autouse=True)
def repository(ws):
    (ws / "src/deep").mkdir(parents=True)
    (ws / "src/deep/a").write_text("a\n")
    (ws / "src/link").symlink_to("deep/a")
    make_repository(ws)
    git("config", "user.name", "Ada")
    git("config", "user.email", "ada@example.com")


@pytest.fixture
def origin(tmp_path):
    git("init", "-q", "--bare", path := tmp_path / "origin.git")
    git("remote", "add", "origin", path)
    git("push", "-qu", "origin", "main")
    return path


def run(*arguments, cwd=None):
    return subprocess.run([*JAIL, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)


def assert_tracking_was_saved():
    settings = git("config", "--local", "--list").splitlines()
    assert [line for line in settings if line.startswith("branch.") and ".main." not in line] == [
        "branch.renamed.remote=origin",
        "branch.renamed.merge=refs/heads/main",
    ]
    assert {"user.name=Zoë B", "remote.fork.url=git@example.com:a/b.git"} <= set(settings)
    assert git("remote").split() == ["fork", "origin"] and not os.path.exists(".git/config.lock")


@pytest.mark.parametrize("in_worktree", [False, True])
def test_tracking_and_harmless_settings_are_saved(origin, tmp_path, ws, in_worktree):
    if in_worktree:
        git("worktree", "add", "-q", ws := tmp_path / "linked")
    result = sh(TRACKING, write=[origin], workspace=ws)
    assert (result.exit_code, result.stderr) == (0, "")
    assert all("added the remote" in warning for warning in result.warnings)
    assert_tracking_was_saved()
    logs = (path.read_text() for path in tmp_path.rglob("*.jsonl"))
    assert "branch.renamed.merge" in "".join(logs)


def test_a_named_jail_saves_them_too(origin):
    assert run("start", "--name", "tracking", "-p", "dev", "--write", origin).returncode == 0
    try:
        result = run("exec", "tracking", "--", "sh", "-c", TRACKING)
    finally:
        run("stop", "tracking")
    assert result.returncode == 0 and "error" not in result.stderr, result.stderr
    assert_tracking_was_saved()


def test_in_a_stage_they_wait_for_apply(origin, ws):
    before = (ws / ".git/config").read_bytes()
    result = sh(TRACKING, write=[origin], stage=True)
    assert (result.exit_code, result.stderr) == (0, "")
    assert (ws / ".git/config").read_bytes() == before
    applied = run("apply", "--yes", ".", ".git/config")
    assert applied.returncode == 0, applied.stderr
    assert_tracking_was_saved()


def test_apply_takes_tracking_unasked_but_no_other_setting(origin):
    assert sh("git checkout -qb x origin/main", stage=True).exit_code == 0
    assert run("apply", "--yes").returncode == 0 and git("config", "branch.x.remote") == "origin\n"
    for edit in ("config core.pager x", "remote add fork https://example.com/x"):
        assert sh(f"git {edit}", stage=True).exit_code == 0
        assert "left out .git/config" in run("apply", "--yes").stderr
        run("discard", "--yes")


def test_a_first_remote_can_be_tracked_and_a_later_jail_cannot_change_it():
    track = "git config branch.main.remote"
    assert sh(f"git remote add origin https://example.com/a && {track} origin").exit_code == 0
    assert sh("git config branch.next.remote origin").exit_code == 0
    sh(f"git remote add fork https://example.com/b && {track} fork", check=True)
    sh("git remote set-url origin https://example.com/b", check=True)
    assert git("config", "branch.main.remote") == git("config", "branch.next.remote") == "origin\n"
    assert git("config", "remote.origin.url") == "https://example.com/a\n"


REFUSED = {
    "config core.fsmonitor ./x": "core.fsmonitor",
    "config alias.st '!x'": "alias.st",
    "config include.path x": "include.path",
    "config branch.main.mergeOptions -sx": "branch.main.mergeoptions",
    "config remote.pushDefault fork": "remote.pushdefault",
    "config branch.main.remote fork": "branch.main.remote",
    "config branch.main.remote https://example.com/x": "branch.main.remote",
    "config --add remote.origin.fetch +refs/heads/*:refs/heads/*": "remote.origin.fetch",
    "config --unset transfer.fsckObjects": "transfer.fsckobjects",
    "remote set-url origin https://example.com/x": "remote.origin.url",
    "config --remove-section remote.origin": "remote.origin.url",
    "remote add a ext::x": "remote.a.url",
    "remote add b ./x": "remote.b.url",
    "remote add c ssh://-oProxyCommand/x": "remote.c.url",
    "config user.name '[core]x=y'": "user.name",
}


def test_other_settings_work_in_the_jail_and_wait_for_review(origin, ws):
    git("config", "transfer.fsckObjects", "true")
    assert sh("git remote add fork https://example.com/x").exit_code == 0  # In an earlier jail.
    before = git("config", "--local", "--list")
    with jail.Jail("dev") as box:
        for arguments, key in REFUSED.items():
            result = box.run(["git", *shlex.split(arguments)])
            assert result.exit_code == 0 and git("config", "--local", "--list") == before, arguments
            (held,) = jail.stages()
            assert key in held.diff()
            held.discard()


def test_a_config_that_is_no_plain_file_harms_nothing(ws):
    before = (ws / ".git/config").read_bytes()
    for make in ("mkfifo $C", "ln -s /dev/zero $C", "echo '[x' > $C", "truncate -s 200M $C"):
        sh(f"C=.git/config; rm $C; {make}", check=True)
        assert sh("git config user.name").stdout == "Ada\n", make
        assert (ws / ".git/config").read_bytes() == before


def test_a_config_that_the_user_protects_takes_no_edit():
    sh("git config user.name B", read=[".git/config"])
    assert git("config", "--local", "user.name") == "Ada\n"
    sh("git config user.name B")
    assert git("config", "--local", "user.name") == "B\n"


def test_edits_on_both_sides_lose_nothing():
    save = "for i in $(seq 10); do until git config branch.{}$i.remote .; do sleep .01; done; done"
    with subprocess.Popen(["sh", "-c", save.format("host")]), jail.Jail("dev") as box:
        assert box.run(["sh", "-c", save.format("jail")], timeout=60).exit_code == 0
    assert len(git("config", "--get-regexp", "^branch").splitlines()) == 20


@pytest.mark.parametrize(
    "move",
    ["git mv src lib", "mv src lib", "python3 -c \"import os; os.rename('src', 'lib')\""],
)
def test_a_stage_renames_a_directory_of_the_host(ws, move):
    (ws / "src/deep").chmod(0o750)
    result = sh(f"{move} && stat -c %a lib/deep && ls -A", stage=True)
    assert (result.stdout.split(), result.stderr) == (["750", ".git", "README.md", "lib"], "")
    assert (ws / "src/deep/a").exists() and "lib/deep/a" in run("diff").stdout
    assert run("apply", "--yes").returncode == 0
    assert (ws / "lib/link").read_text() == "a\n" and not (ws / "src").exists()


def test_a_stage_renames_read_only_directories_and_back_again(ws):
    (ws / "src/deep").chmod(0o555)
    script = "git mv src lib && git mv lib src && stat -c %a src/deep && git status --porcelain"
    assert sh(script, stage=True).stdout == "555\n" and "src" not in run("diff").stdout


def test_a_rename_that_fails_leaves_the_stage_unchanged(ws):
    result = py("import os; os.makedirs('full/x'); os.rename('src', 'full')", stage=True)
    assert "not empty" in result.stderr and "src" not in run("diff").stdout


def test_a_directory_with_a_hidden_file_stays_where_it_is(ws):
    script = "! git mv src lib && ls -A src src/deep"
    result = sh(script, stage=True, hide=["src/deep/a"])
    assert result.stdout.split() == ["src:", "deep", "link", "src/deep:", "a"]


def test_a_shared_repository_works(ws):
    ws.chmod(0o2775)
    git("init", "-q", "--shared=group")
    result = sh("set -e; mkdir d; chmod 750 d; cp -a d e; echo new > f; git add f; chmod g+s src")
    assert (result.exit_code, result.stderr, result.denials) == (0, "", [])
    assert [stat.S_IMODE((ws / name).stat().st_mode) for name in "de"] == [0o2750] * 2


SET_GID = """import os
def works(*arguments, **more):
    try: os.chmod(*arguments, **more)
    except OSError: return False
    return True
for path in ("src", "src/deep/a", "src/link", "/usr/share"):
    fd, top = os.open(path, os.O_RDONLY), os.open(".", os.O_PATH)
    names = (path, os.path.abspath(path), fd, f"/proc/self/fd/{fd}")
    print({works(name, 0o2755) for name in names} | {works(path, 0o2755, dir_fd=top)})
print(works("src", 0o6755))
"""


def test_only_a_writable_directory_gets_the_set_gid_bit(ws):
    assert py(SET_GID).stdout.split() == ["{True}", "{False}", "{False}", "{False}", "False"]
    assert not (ws / "src/deep/a").stat().st_mode & stat.S_ISGID


def test_the_hint_for_a_subdirectory_works(ws):
    command = ["--", "git", "rev-parse", "--show-prefix"]
    failed = run("run", "-p", "dev", *command, cwd=ws / "src/deep")
    options = shlex.split(failed.stderr.partition("the workspace: ")[2].splitlines()[0])
    assert run("run", "-p", "dev", *options, *command, cwd=ws / "src/deep").stdout == "src/deep/\n"
