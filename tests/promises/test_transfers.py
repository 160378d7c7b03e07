"""The file methods do what a command could, and `download` trusts nothing that it brings."""

import os
import stat
import subprocess
import tracemalloc

import pytest
from support import sh, tree

import jail


@pytest.fixture
def j():
    with jail.Jail("dev") as opened:
        yield opened


def script(j, text):
    j.run(["sh", "-ec", text], check=True)


def test_a_download_stays_inside_its_target(j, tmp_path, secret):
    target = tmp_path / "results"
    target.mkdir()
    (target / "was-link").symlink_to(secret)
    (target / "was-dir-link").symlink_to(secret.parent)
    os.link(secret, target / "was-hard")
    script(
        j,
        f"""mkdir -p /tmp/o/d/e /tmp/o/.git /tmp/o/was-dir-link; cd /tmp/o
        for f in was-link was-hard was-dir-link/secret .git/config d/e/ok; do echo new > $f; done
        ln -s {secret} absolute; ln -s ../outside/secret up; ln -s ../.. d/e/top
        ln -s d/e/top/../outside/secret chain; ln -s e/ok d/fine; mkfifo fifo; chmod 777 d/e/ok""",
    )
    before = tree(secret.parent)
    done = j.download("/tmp/o/", target)
    assert tree(secret.parent) == before
    skipped = {os.path.basename(path) for path, _ in done.skipped}
    assert skipped == {"absolute", "up", "chain", "fifo", ".git", "was-dir-link"}
    for name in ("was-link", "was-hard", "d/fine", "d/e/top/d/e/ok"):
        assert (target / name).read_text() == "new\n"
    assert stat.S_IMODE((target / "d/e/ok").stat().st_mode) & ~0o755 == 0
    assert (done.files, done.size) == (3, 12)


@pytest.mark.parametrize("source", ["/tmp/o", "/tmp/o/bare"])
def test_a_download_makes_no_repository_unless_it_is_asked_to(j, tmp_path, source):
    """Git needs no `.git`: it obeys the config of a directory that is laid out like one."""
    script(
        j,
        f"""mkdir -p /tmp/o/bare/objects /tmp/o/bare/refs; cd /tmp/o/bare
        echo 'ref: refs/heads/main' > HEAD; echo '[alias]planted=!touch {tmp_path}/ran' > config""",
    )
    for name, as_is, is_whole in (("a", False, False), ("b", True, True)):
        done = j.download(source, tmp_path / name, as_is=as_is)
        (config,) = (tmp_path / name).rglob("config")
        subprocess.run(["git", "planted"], cwd=config.parent, capture_output=True)
        assert (tmp_path / "ran").exists() == is_whole == (not done.skipped)
    assert not j.download("/tmp/o/bare", tmp_path / "named.git").skipped


def test_a_download_is_bounded(j, tmp_path):
    script(j, "mkdir /tmp/o; cd /tmp/o; truncate -s 30M a b; mkdir -p ../deep/$(seq -s/ 110)")
    for source, bound in (("o", {"max_size": "40M"}), ("o", {"max_entries": 2}), ("deep", {})):
        with pytest.raises(jail.DeniedError) as caught:
            j.download(f"/tmp/{source}/", tmp_path / "results", **bound)
        assert caught.value.reason == jail.Reason.TOO_LARGE
    tracemalloc.start()
    assert j.download("/tmp/o/", tmp_path / "results").size == 60 << 20
    j.upload(tmp_path / "results", "/tmp/o")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_what_was_downloaded_stays_untrusted(j, tmp_path, home, cli):
    script(j, "mkdir -p /tmp/o/bin; echo x > /tmp/o/bin/bwrap; echo x > /tmp/o/.bashrc")
    j.download("/tmp/o", tmp_path / "results")
    assert str(tmp_path / "results") in cli("untrusted").stdout
    with pytest.raises(jail.JailError, match="your own settings"):
        j.download("/tmp/o", home)
    assert not (home / ".bashrc").exists()
    assert j.download("/tmp/o/bin/bwrap", home).files == 1 and (home / "bwrap").exists()


def test_a_planted_link_redirects_no_transfer(ws, secret):
    sh(f"ln -s {secret.parent} out; mkdir case; ln -s {secret} case/input; echo x > case/real")
    with jail.Jail("dev") as j:
        for transfer in (lambda: j.download("README.md", "out/"), lambda: j.upload("out", "/tmp")):
            with pytest.raises(jail.JailError, match="link"):
                transfer()
        assert j.upload("case", "/tmp/case").files == 1
        assert j.stat("/tmp/case/input", follow_links=False).link == str(secret)
        assert not j.exists("/tmp/case/input") and j.read_file("/tmp/case/real") == b"x\n"
    assert os.listdir(secret.parent) == ["secret"]


def test_a_tree_goes_in_and_comes_out_the_same(j, tmp_path):
    source = tmp_path / "source"
    (source / "a/empty").mkdir(parents=True)
    (source / "a/run").write_text("#!/bin/sh\n")
    within_umask = source.stat().st_mode
    (source / "a/run").chmod(0o755 & within_umask)
    (source / os.fsdecode(b"odd \xff\n")).write_bytes(bytes(range(256)))
    (source / os.fsdecode(b"odd \xff\n")).chmod(0o644 & within_umask)
    (source / "link").symlink_to("a/run")
    j.upload(source, "/tmp/in")
    assert j.download("/tmp/in", tmp_path / "back/again").skipped == []
    assert tree(tmp_path / "back/again") == tree(source)
    j.upload(source / "a/run", "/tmp")
    assert j.run(["/tmp/run"]).exit_code == 0


def test_a_hidden_file_is_not_downloaded_as_empty(ws, tmp_path):
    (ws / ".env").write_text("KEY=1")
    with jail.Jail() as j:
        assert [path for path, _ in j.download(".", tmp_path / "copy").skipped] == ["./.env"]
    assert os.listdir(tmp_path / "copy") == ["README.md"]


CHANGES = {
    "make_dir": lambda j: j.make_dir("a/b"),
    "remove": lambda j: j.remove("README.md"),
    "rename": lambda j: j.rename("README.md", "other"),
    "move out": lambda j: j.rename("README.md", "/tmp/other"),
    "upload": lambda j: j.upload("README.md", "copy"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_each_method_obeys_the_grants(change, ws):
    before = tree(ws)
    with jail.Jail("reader") as j, pytest.raises(PermissionError) as caught:
        change(j)
    assert caught.value.reason == jail.Reason.READ_ONLY and tree(ws) == before
    with jail.Jail("dev") as j:
        change(j)
    assert tree(ws) != before


def test_the_methods_behave_as_the_calls_do(j, ws, secret):
    j.write_file("d/e/f", "abc")
    script(j, "ln -s d link")
    info = j.stat("link/e/f")
    assert (info.kind, info.size, info.modified) == ("file", 3, (ws / "d/e/f").stat().st_mtime)
    assert j.exists("d") and not j.exists("absent") and not j.exists(secret)
    for error, call in (
        (FileNotFoundError, lambda: j.stat("absent")),
        (FileNotFoundError, lambda: j.remove("absent")),
        (FileNotFoundError, lambda: j.make_dir("x/y", parents=False)),
        (FileExistsError, lambda: j.make_dir("d", exist_ok=False)),
        (FileExistsError, lambda: j.make_dir("d/e/f")),
        (OSError, lambda: j.remove("d")),
        (OSError, lambda: j.remove(".", recursive=True)),
        (jail.DeniedError, lambda: j.stat(secret)),
    ):
        with pytest.raises(error):
            call()
    j.remove("link/", recursive=True)
    j.remove("link", missing_ok=True)
    j.rename("d", "/tmp/moved")
    assert j.read_file("/tmp/moved/e/f") == b"abc" and j.list_dir() == ["README.md"]
    j.remove("/tmp/moved", recursive=True)
    assert not j.exists("/tmp/moved")


def test_the_jail_cannot_pass_a_directory_off_as_the_file_that_was_asked_for(j, tmp_path):
    (mine := tmp_path / "mine").mkdir()
    (mine / "grade.py").write_text("mine")
    script(j, "mkdir /tmp/report.txt; echo theirs > /tmp/report.txt/grade.py")
    with pytest.raises(IsADirectoryError, match=r"/tmp/report\.txt/"):
        j.download("/tmp/report.txt", mine)
    assert (mine / "grade.py").read_text() == "mine"
    with pytest.raises(NotADirectoryError):
        j.download("/tmp/report.txt/grade.py/", mine)
    assert j.download("/tmp/report.txt/", mine).files == 1


def test_a_file_of_any_date_is_downloaded(j, tmp_path):
    script(j, f"echo x > /tmp/late; touch -d @{2**63 - 1} /tmp/late")
    assert j.download("/tmp/late", tmp_path / "late").files == 1


def test_an_upload_onto_itself_loses_nothing(j, ws):
    before = tree(ws)
    with pytest.raises(jail.DeniedError, match="same file"):
        j.upload("README.md")
    assert [path for path, _ in j.upload(".").skipped] == [str(ws / "README.md")]
    assert tree(ws) == before


@pytest.mark.parametrize("method", ["upload", "download"])
def test_a_copy_into_its_own_source_leaves_out_the_target(method, j, ws):
    script(j, "mkdir -p d/e; echo x > d/e/f")
    for _ in range(2):  # The second time, the target has content.
        done = getattr(j, method)("d/", "d/e/copy")
        assert done.files == 1 and [os.path.basename(path) for path, _ in done.skipped] == ["copy"]
        assert os.listdir(ws / "d/e/copy/e") == ["f"]


def test_an_upload_that_a_link_leads_into_its_source_ends(j, ws):
    script(j, f"mkdir -p d/e/in /tmp/t; echo x > d/e/f; ln -s {ws}/d/e/in /tmp/t/e")
    assert [path for path, _ in j.upload("d", "/tmp/t").skipped] == [str(ws / "d/e/in")]
    assert os.listdir(ws / "d/e/in") == ["f"]


def test_an_upload_replaces_links_and_read_only_files(j, tmp_path):
    (source := tmp_path / "tests").mkdir()
    for name in "abcd":
        (source / name).write_text(name)
    script(j, "mkdir /tmp/t; cd /tmp/t; touch a d; ln -s a b; ln a c; chmod 444 d")
    assert j.upload(source, "/tmp/t").files == 4
    assert [j.read_file(f"/tmp/t/{name}") for name in "abcd"] == [b"a", b"b", b"c", b"d"]


def test_a_rename_between_mounts_is_like_any_other(j, ws):
    script(j, "mkdir d /tmp/full; echo new > d/f; echo old > /tmp/full/f; ln -s full/f /tmp/link")
    with pytest.raises(OSError, match="not empty"):
        j.rename("d", "/tmp/full")
    j.rename("d/f", "/tmp/link")
    assert (j.read_file("/tmp/link"), j.read_file("/tmp/full/f")) == (b"new\n", b"old\n")
    assert not [name for name in j.list_dir("/tmp") if name.startswith(".jail")]


def test_a_rename_between_two_mounts_of_one_directory_loses_nothing(ws):
    before = tree(ws)
    with jail.Jail("dev", mount=[f"{ws}:/again:rw"]) as j:
        j.rename("README.md", "/again/README.md")
    assert tree(ws) == before


@pytest.mark.parametrize("target", ["/again/d/new", "/again/d/e/new"])
def test_a_rename_into_itself_through_another_mount_loses_nothing(target, ws):
    (ws / "d/e").mkdir(parents=True)
    (ws / "d/f").write_text("x")
    before = tree(ws)
    with jail.Jail("dev", mount=[f"{ws}:/again:rw"]) as j:
        with pytest.raises(jail.DeniedError, match="into itself"):
            j.rename("d", target)
        assert tree(ws) == before
        j.rename("d", "/again/beside")
    assert (ws / "beside/f").read_text() == "x"


def test_an_upload_leaves_out_jails_own_state(home):
    sh("echo login > ~/token", home="other")
    (home / ".local/notes").write_text("mine")
    with jail.Jail("dev", scratch=True) as j:
        done = j.upload(home / ".local", "copy")
        assert done.skipped == [(f"{home}/.local/state/jail", "jail's own state")]
        assert j.run(["find", "copy", "-type", "f"]).stdout == b"copy/notes\n"
