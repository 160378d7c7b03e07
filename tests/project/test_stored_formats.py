"""What a release has stored opens, whole, in every later one.

samples/0.2.0/ was made by commit 923fc56, with samples/make_samples.py. Never edit or remake it.
samples/unreleased/ has the formats that are newer.

Each sample was made in /tmp/sample, and is moved to the test's directory. What is keyed by a path
or an inode gets its new key from the release's formula, which is written out here: if jail's
formula changes, users lose what they stored, and these tests fail.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import stat
import subprocess
import tarfile
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from support import git, need, sh

import jail

SAMPLES = Path(__file__).parent.parent / "samples/0.2.0"
OLD_TOP, OLD_WS = "/tmp/sample", "/tmp/sample/ws"
BUSYBOX = "/bin/busybox"
BASE = "example.com/base:1"
NAMES = "edited deleted moved tool kind conflict kept/same gone/file replaced/old"
FILES = {name: f"old {name}\n" for name in NAMES.split()}
WORKSPACE = FILES | {"README.md": "TODO: write\n"}


@pytest.fixture
def state(home):
    return home / ".local/state/jail"


@pytest.fixture
def output(cli):
    def run(*arguments):
        done = cli(*arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    return run


def unpack(name, top):
    """Returns where each of the sample's inodes is now.

    tarfile makes no whiteout for an ordinary user, and sets no xattr.
    """
    with tarfile.open(next(SAMPLES.parent.glob(f"*/{name}.tar.gz"))) as archive:
        for member in archive:
            (path := top / member.name).parent.mkdir(parents=True, exist_ok=True)
            if member.isdir():
                path.mkdir(exist_ok=True)
            elif member.issym():
                path.symlink_to(member.linkname)
            elif member.ischr():
                os.mknod(path, stat.S_IFCHR, 0)
            else:
                path.write_bytes(archive.extractfile(member).read())
            for key, value in member.pax_headers.items():
                if key.startswith("SCHILY.xattr."):
                    os.setxattr(path, key.removeprefix("SCHILY.xattr."), os.fsencode(value))
        for member in reversed(members := archive.getmembers()):
            if not member.issym():
                (top / member.name).chmod(member.mode)
                os.utime(top / member.name, ns=(int(member.pax_headers["JAIL.mtime"]),) * 2)
    return {int(member.pax_headers["JAIL.inode"]): top / member.name for member in members}


def key(*parts):
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()


def birth(path):
    """INODE-SECONDS.NANOSECONDS, or the inode alone where the filesystem keeps no such time."""
    found = subprocess.check_output(["stat", "--printf", "%i-%.9W", path], text=True)
    return found.removesuffix("-0.000000000")


def old_birth(top):
    return (top / "birth-of-ws").read_text()


def identity(path):
    """FSID-INODE-GENERATION in hex, or None where the filesystem tells no generation."""
    fd = os.open(path, os.O_RDONLY)
    try:
        generation = fcntl.ioctl(fd, 0x80087601, bytes(8))  # FS_IOC_GETVERSION
    except OSError:
        return None
    finally:
        os.close(fd)
    found = f"{os.statvfs(path).f_fsid:x}-{os.stat(path).st_ino:x}-{generation.hex()}"
    return found if any(generation) else None


def update(file, **facts):
    """It keeps the time of modification, which some formats give a meaning."""
    stored, before = json.loads(file.read_text()), file.stat()
    assert facts.keys() <= stored.keys()
    file.write_text(json.dumps(stored | facts))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def contents(top):
    """The files and links below `top`."""
    return {
        str(path.relative_to(top)): f"-> {path.readlink()}"
        if path.is_symlink()
        else path.read_text()
        for path in top.rglob("*")
        if path.is_symlink() or not path.is_dir()
    }


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def test_no_sample_is_large_or_names_a_user_or_a_place_of_its_machine():
    samples = list(SAMPLES.parent.glob("*/*.tar.gz"))
    assert samples
    for sample in samples:
        assert sample.stat().st_size < 8192
        with tarfile.open(sample) as archive:
            for member in archive:
                data = archive.extractfile(member).read() if member.isfile() else b""
                assert (member.uid, member.uname, member.gname) == (0, "", "")
                assert not re.search(
                    rb"(?<!/tmp/sample)/(home|root|var|work)\b", data + member.linkname.encode()
                )


# Stages


@pytest.fixture
def stage_from(tmp_path, ws, state):
    def restore(name):
        """No archive can restore an inode or a ctime, so the sample's are moved to this copy."""
        now = {inode: path.lstat() for inode, path in unpack(name, tmp_path).items()}
        (folder,) = (state / "stages").iterdir()

        def directories(stored):
            return {path: [now[inode].st_ino, mode] for path, (inode, mode) in stored.items()}

        def mark(mode, ctime, links, inode, size, mtime):
            ctime = now[inode].st_ctime_ns if ctime > 0 else ctime
            return mode, ctime, links, now[inode].st_ino, size, mtime

        def version(stored):
            return stored and [stored[0], now[stored[1]].st_ino, *stored[2:]]

        facts = json.loads((file := folder / "stage.json").read_text())
        assert (facts["version"], facts["workspace"]) == (2, OLD_WS)
        update(file, workspace=str(ws), began_ns=time.time_ns())
        update(file, directories=directories(facts["directories"]))
        if "host" in facts:
            update(file, host={path: mark(*each) for path, each in facts["host"].items()})
        if (file := folder / "directories.json").exists():
            file.write_text(json.dumps(directories(json.loads(file.read_text()))))
        if (file := folder / "applying.json").exists():
            steps = json.loads(file.read_text())["steps"]
            update(file, steps=[[*s[:2], version(s[2]), version(s[3]), s[4]] for s in steps])
        time.sleep(0.02)  # File times move in ticks.
        return jail.Stage(folder.name)

    return restore


def test_a_stage_lists_and_shows_every_change(stage_from, ws, output):
    stage = stage_from("stage-v2")
    assert (stage.workspace, stage.agent_id, stage.task_id) == (str(ws), "sample", "7")
    assert [each.id for each in jail.stages(ws)] == [stage.id] and stage.id in output("stages")
    changes = stage.changes()
    assert [(c.action, c.kind, c.path, c.mode) for c in changes] == [
        ("added", "file", ".envrc", 0o644),
        ("added", "file", "added", 0o644),
        ("changed", "file", "conflict", 0o644),
        ("deleted", "file", "deleted", 0o644),
        ("changed", "file", "edited", 0o644),
        ("deleted", "file", "gone/file", 0o644),
        ("deleted", "directory", "gone", 0o755),
        ("added", "file", "kept/arrived", 0o644),
        ("deleted", "file", "kind", 0o644),
        ("added", "directory", "kind", 0o755),
        ("added", "link", "link", 0o777),
        ("deleted", "file", "moved", 0o644),
        ("deleted", "file", "replaced/old", 0o644),
        ("added", "file", "replaced/new", 0o644),
        ("added", "file", "shut", 0),
        ("changed", "file", "tool", 0o755),
    ]
    assert [c.path for c in changes if c.conflict] == ["conflict"]
    assert [c.path for c in changes if c.executed] == [".envrc"]
    for shown in (stage.diff(), output("diff")):
        assert " old edited\n+new\n" in shown and all(c.path in shown for c in changes)


@pytest.mark.parametrize("way", ["Python", "command line", "after resuming"])
def test_a_stage_applies(stage_from, ws, cli, way):
    stage = stage_from("stage-v2")
    if way == "after resuming":
        seen = sh("cat link replaced/*; stat -c %a shut tool; ls -d gone moved", resume="last")
        assert (seen.stdout, seen.stage) == ("old edited\nnew\nnew\n0\n755\n", stage.id)
    if way == "command line":
        assert cli("apply", "--yes").returncode == 1  # For the conflict.
    else:
        stage.apply()
    assert [change.path for change in stage.changes()] == [".envrc", "conflict"]
    assert [stat.S_IMODE((ws / name).stat().st_mode) for name in ("shut", "tool")] == [0, 0o755]
    assert (ws / "kind").is_dir() and not (ws / "gone").exists()
    (ws / "shut").chmod(0o600)
    assert contents(ws) == {
        "README.md": "TODO: write\n",
        "added": "new\n",
        "conflict": "host\n",
        "edited": "old edited\nnew\n",
        "kept/arrived": "old moved\n",
        "kept/same": "old kept/same\n",
        "link": "-> edited",
        "replaced/new": "new\n",
        "shut": "shut\n",
        "tool": "old tool\n",
    }


def test_a_resumed_stage_keeps_its_age_and_what_it_carried(stage_from, ws, state):
    stage = stage_from("stage-v2-resumed")
    stored = json.loads((state / "stages" / stage.id / "stage.json").read_text())
    assert stage.created == datetime.fromtimestamp(stored["created_ns"] / 1e9, UTC)
    conflicts = {change.path: change.conflict for change in stage.changes()}
    assert conflicts == {"added": False, "clash": True, "conflict": True, "edited": False}
    (ws / "clash").unlink()  # Both sides had made it, so that settles it.
    assert [change.path for change, _ in stage.apply().left] == ["conflict"]
    changed = {"added": "two\n", "clash": "staged\n", "edited": "old edited\none\n"}
    assert contents(ws) == WORKSPACE | changed | {"conflict": "host\n"}


def test_a_staged_commit_arrives_though_the_host_has_refreshed_its_index(stage_from, ws):
    stage = stage_from("stage-v2-commit")
    index = (ws / ".git/index").read_bytes()
    git("status")
    assert (ws / ".git/index").read_bytes() != index  # Only the stored digest shows it harmless.
    assert stage.apply().left == [] and jail.stages() == []
    assert git("log", "--format=%s") == "second\nfirst\n" and git("status", "--short") == ""
    git("fsck", "--strict")


def test_the_stage_of_a_killed_jail_still_knows_its_directories(stage_from, ws):
    stage = stage_from("stage-v2-killed")
    # In a directory that the stage had not noted, this would pass for a swap.
    for directory in (*ws.glob("d*"), *ws.glob("d*/deep")):
        (directory / "other").write_text("host\n")
    assert stage.apply().left == []
    assert [file.read_text() for file in ws.glob("d*/deep/edited")] == ["old\nnew\n"] * 30


@pytest.mark.parametrize("command", [["apply", "--yes"], ["discard"]], ids=lambda words: words[0])
def test_an_apply_that_was_killed_is_finished_or_taken_back(stage_from, ws, output, command):
    stage = stage_from("stage-v2-half-applied")
    assert len(list(ws.glob(".jail-apply-*"))) == 2
    output(*command, stage.id)
    applied = without(WORKSPACE, "deleted") | {"added": "new\n", "edited": "old edited\nnew\n"}
    assert contents(ws) == (WORKSPACE if command == ["discard"] else applied)
    assert jail.stages() == []


# Images

IMPORTED = FILES | {"link": "old edited\n"}
SNAPSHOT = without(IMPORTED, "deleted", "gone/file", "replaced/old") | {
    "added": "new\n",
    "edited": "old edited\nnew\n",
    "link": "old edited\nnew\n",
    "replaced/new": "new\n",
}


def on_image(name):
    """The samples hold no program, so the host lends one."""
    need(os.path.exists(BUSYBOX), "a static busybox")
    return jail.Jail("task", image=name, mount=[f"{BUSYBOX}:/busybox"])


def busybox(opened, *arguments):
    return opened.run(["/busybox", *arguments], check=True, text=True).stdout


def files_on(name):
    with on_image(name) as opened:
        paths = busybox(opened, "find", "/app", "!", "-type", "d").split()
        return {path.removeprefix("/app/"): busybox(opened, "cat", path) for path in paths}


@pytest.fixture(params=["images-v1", "images-v2"])
def sample(request, tmp_path):
    unpack(request.param, tmp_path)
    return request.param


def test_images_are_listed_with_their_facts(sample, state, output):
    images = {image.name: image for image in jail.images()}
    assert sorted(images) == [BASE, "snapshot"]
    for name, image in images.items():
        assert image.digest == (state / "images/names" / name.replace("/", "%")).read_text()
        stored = json.loads((state / "images/records" / image.digest[7:]).read_text())
        assert (image.size, image.created) == (stored["size"], stored["created"])
        assert (dict(image.env), image.working_dir) == ({"WORD": "sample"}, "/app")
        first = (None, (), (), None, True)
        second = ("7:8", ("/app/tool",), ("an argument",), None, False)
        assert image[7:12] == (first if sample == "images-v1" else second)
    assert images["snapshot"].layers[1:] == images[BASE].layers
    listed = {row["name"]: row["digest"] for row in output("images", "list", "--json")}
    assert listed == {name: image.digest for name, image in images.items()}


@pytest.mark.parametrize(
    ("name", "files", "mode"), [(BASE, IMPORTED, 755), ("snapshot", SNAPSHOT, 600)]
)
def test_an_image_runs_with_its_files_and_settings(sample, output, name, files, mode):
    assert files_on(name) == files
    script = "echo $WORD $PWD; /busybox readlink link; /busybox stat -c %a tool"
    options = ["-p", "task", "--image", name, "--mount", f"{BUSYBOX}:/busybox"]
    said = output("run", *options, "--", "/busybox", "sh", "-c", script)
    assert said == f"sample /app\nedited\n{mode}\n"


def test_a_snapshot_outlives_its_image_takes_another_and_exports(sample, tmp_path, output):
    output("images", "remove", BASE)
    with on_image("snapshot") as opened:
        opened.write_file("/app/later", "later\n")
        opened.snapshot("later")
    assert files_on("later") == SNAPSHOT | {"later": "later\n"}
    output("images", "export", "snapshot", tmp_path / "out.tar")
    jail.import_image(tmp_path / "out.tar", "copy")
    assert files_on("copy") == SNAPSHOT


# Homes


@pytest.fixture
def project_home(tmp_path, ws, state):
    """Restores both homes, and returns the name of the project's."""

    def name(workspace, born):
        other_uid = None  # Only with --user.
        return f"project-{os.path.basename(workspace)}-{key(workspace, born, other_uid)[:16]}"

    unpack("homes-v1", tmp_path)
    homes = state / "homes"
    project = (homes / name(OLD_WS, old_birth(tmp_path))).rename(homes / name(ws, birth(ws)))
    update(project / "home.json", uid=os.getuid(), workspace=str(ws), birth=birth(ws))
    update(homes / "work/home.json", uid=os.getuid())
    return project.name


@pytest.mark.parametrize(("name", "login"), [("work", "named"), ("project", "project")])
def test_a_jail_sees_what_a_home_held(project_home, ws, output, name, login):
    # ~/granted is jail's link to an earlier grant. It is on record as such, so it goes.
    script = "cd; cat link; stat -c %a .config/tool/login; ls"
    result = sh(script, home=name, check=True)
    assert result.stdout == f"{login}\n600\nlink\n" and "home" not in str(result.warnings)
    assert output("run", "-p", "dev", "--home", name, "--", "sh", "-c", script) == result.stdout
    listed = {row["name"]: row["workspace"] for row in output("homes", "--json")}
    assert listed == {"work": None, project_home: str(ws)}


def test_a_moved_workspace_is_told_of_its_old_home(project_home, ws, tmp_path):
    result = sh("true", home="project", workspace=ws.rename(tmp_path / "moved"))
    assert f"--home {project_home}" in str(result.warnings)


# Stored answers


def test_stored_answers_are_listed_count_and_can_be_removed(tmp_path, ws, state, cli, output):
    def is_allowed(destination):
        return cli("why", "-p", "dev", "--ask", "connect", destination).returncode == 0

    unpack("grants-v1", tmp_path)
    file = state / f"grants/{key(OLD_WS, old_birth(tmp_path))}.json"
    update(file := file.rename(file.with_stem(key(ws, birth(ws)))), workspace=str(ws))
    rows, times = output("grants", "--json"), json.loads(file.read_text())["allowed"]
    assert [(row["host"], row["port"]) for row in rows] == [
        ("127.0.0.1", 48080),
        ("localhost", 48080),
    ]
    for row in rows:
        since = datetime.fromisoformat(row["since"]).timestamp()
        assert since == pytest.approx(times[f"{row['host']}:48080"], abs=1)
    output("prune", "--older-than", "0", "--yes")  # It takes those whose workspace is gone.
    assert is_allowed("127.0.0.1:48080") and not is_allowed("127.0.0.1:48081")
    output("grants", "remove", "127.0.0.1")
    assert [row["host"] for row in output("grants", "--json")] == ["localhost"]


# Untrusted trees


@pytest.fixture
def untrusted(tmp_path, ws, state):
    """A jail wrote ws/mine.toml, which is the user's profile `mine`, and the user approved it."""
    unpack("untrusted-v1", tmp_path)
    folder, profile = state / "untrusted-v1", (ws / "mine.toml").read_text()
    by_path = (folder / f"path-{key(OLD_WS)}").rename(folder / f"path-{key(ws)}")
    assert by_path.read_text() == OLD_WS
    by_path.write_text(str(ws))
    (by_identity,) = folder.glob("inode-*")
    assert re.fullmatch("inode-[0-9a-f]+-[0-9a-f]+-[0-9a-f]{16}", by_identity.name)
    by_identity.rename(folder / f"inode-{identity(ws)}")
    approval = folder / f"approved-{key(f'{OLD_WS}/mine.toml', profile)}"
    approval.rename(folder / f"approved-{key(ws / 'mine.toml', profile)}")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    os.chdir(elsewhere)
    return folder


def refuses_a_link_in(tree, cli):
    """`why` opens no jail, so it adds nothing to the record."""
    if not (link := tree / "link").is_symlink():
        link.symlink_to("/usr/share")
    return "earlier jail" in cli("why", "-p", "dev", "--read", link, "read", "/usr/share").stderr


def test_an_untrusted_tree_is_listed_and_stays_so_until_it_is_cleared(untrusted, ws, cli, output):
    assert [(r["path"], r["exists"]) for r in output("untrusted", "--json")] == [(str(ws), True)]
    assert refuses_a_link_in(ws, cli)
    assert output("untrusted", "clear", ws) == f"cleared: {ws}\n"
    assert output("untrusted", "--json") == [] and not refuses_a_link_in(ws, cli)


def test_an_untrusted_tree_is_known_by_its_path_alone(untrusted, ws, tmp_path, cli):
    ws.rename(tmp_path / "moved")
    ws.mkdir()
    assert refuses_a_link_in(ws, cli)


def test_an_untrusted_tree_is_known_after_a_rename(untrusted, ws, tmp_path, cli):
    if identity(ws) is None:
        pytest.skip("this filesystem tells no generation numbers")
    assert refuses_a_link_in(ws.rename(tmp_path / "moved"), cli)


def test_an_approved_profile_is_used_until_it_changes(untrusted, ws):
    assert sh("echo ran", "mine").stdout == "ran\n"
    with open(ws / "mine.toml", "a") as file:
        file.write("# Changed.\n")
    with pytest.raises(jail.ProfileError, match="an earlier jail could write"):
        sh("true", "mine")


# Notes on repositories. Each test also runs without them, to show that the note decides.


@pytest.fixture(params=[True, False], ids=["with the notes", "without"])
def has_notes(request, tmp_path, state):
    def notes(top):
        return [
            f"pointer-{key(f'{top}/tree/.git', f'{top}/ws/.git/worktrees/tree')}",
            f"remote-{key(f'{top}/ws/.git/config', 'remote.fork.url', 'https://example.com/b')}",
            f"repositories-{key(f'{top}/ws')}",
        ]

    def relocate(file):
        file.write_text(file.read_text().replace(OLD_TOP, str(tmp_path)))

    unpack("git-v1", tmp_path)
    relocate(tmp_path / "tree/.git")
    relocate(tmp_path / "ws/.git/worktrees/tree/gitdir")
    folder = state / "git-v1"
    assert sorted(os.listdir(folder)) == notes(OLD_TOP)
    for old, new in zip(notes(OLD_TOP), notes(tmp_path), strict=True):
        relocate((folder / old).rename(folder / new))
    if not request.param:
        shutil.rmtree(folder)
    return request.param


def test_a_worktree_that_the_user_made_keeps_its_repository(has_notes, tmp_path, ws, state):
    (state / "untrusted-v1").mkdir()
    for tree in (ws, tmp_path / "tree"):  # Jails have had both ends since.
        (state / f"untrusted-v1/path-{key(tree)}").write_text(str(tree))
    result = sh("git log --format=%s", workspace=tmp_path / "tree")
    assert result.stdout == ("first\n" if has_notes else "")
    assert ("both ends" in str(result.warnings)) != has_notes


def test_a_remote_that_a_jail_added_does_not_pass_for_the_users(has_notes):
    result = sh("git config branch.main.remote fork")
    assert ("held for review" in str(result.warnings)) == has_notes
    assert ("branch.main.remote=fork" in git("config", "--list")) != has_notes


def test_a_repository_that_a_jail_left_stays_protected(has_notes, ws):
    sh("echo '# Changed.' >> deep/er/nested/.git/config", check=True)
    assert "Changed" not in (ws / "deep/er/nested/.git/config").read_text()


# The audit log


def test_an_audit_log_is_read_and_goes_on(tmp_path, state, output):
    def shown():
        return output("audit", "show", "--agent-id", "sample")

    unpack("audit-v1", tmp_path)
    stored = (state / "audit/audit.jsonl").read_text()
    output("audit", "check")
    assert len((before := shown()).splitlines()) == len(stored.splitlines()) == 4
    sh("true")
    output("audit", "check")
    assert shown() == before and (state / "audit/audit.jsonl").read_text().startswith(stored)
