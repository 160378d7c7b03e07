"""One named jail for many callers: `exist_ok`, `running`, the errors, and an image's users."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import images
import pytest
from support import need

import jail
from jail.features.named.owner import starting

pytestmark = pytest.mark.usefixtures("named")


def test_racing_callers_get_one_jail(cli):
    with pytest.raises(jail.NotRunningError):
        jail.Jail.connect("work")
    with ThreadPoolExecutor(3) as pool:
        got = list(pool.map(lambda _: jail.Jail.start("work", "dev", exist_ok=True), range(3)))
    assert len({j.id for j in got}) == 1
    with pytest.raises(jail.AlreadyRunningError):
        jail.Jail.start("work", "dev")
    assert cli("start", "-p", "dev", "--name", "work", "--exist-ok").returncode == 0
    assert "other grants" in cli("start", "--name", "work", "--exist-ok").stderr
    with jail.Jail("dev", task_id="7") as unnamed:
        listed = {each.id: (each.name, each.task_id, each.published) for each in jail.running()}
    assert (listed[got[0].id], listed[unnamed.id]) == (("work", None, {}), (None, "7", {}))
    got[0].stop()
    for ended in (got[1], unnamed):
        with pytest.raises(jail.NotRunningError):
            ended.spawn(["true"], detach=True)
    assert got[0].id not in {each.id for each in jail.running()}
    assert all(
        map(issubclass, (jail.NotRunningError, jail.AlreadyRunningError), [jail.SetupError] * 2)
    )


def test_a_jail_with_other_grants_is_never_handed_over(tmp_path, ws, profile, monkeypatch):
    for name in ("a", "b", "bin"):
        (tmp_path / name).mkdir()
    (link := tmp_path / "link").symlink_to("a")
    keeping = profile('[env]\nkeep = ["TOKEN"]')
    monkeypatch.setenv("TOKEN", "canary-of-ann")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{(path := os.environ['PATH'])}")
    same = {"profile": keeping, "read": [link], "hide": ["README.md"], "env": {"A": "canary"}}

    def start(**changes):
        return jail.Jail.start("work", exist_ok=True, **same | changes)

    def refused(what, **changes):
        with pytest.raises(jail.AlreadyRunningError, match=f"differs in .*{what}") as raised:
            start(**changes)
        assert "canary" not in str(raised.value)

    first = start()
    assert start(read=["../a", link], workspace=f"{ws}/.", idle="1h", task_id="7").id == first.id
    refused("read", read=[])
    refused("read", read=[link, tmp_path / "b"])
    refused("hide", hide=["README.md", "other"])
    refused("env_set", env={"A": "other"})
    refused("memory", memory="100M")
    refused("workspace", workspace=tmp_path / "b")
    refused("workspace_mode", stage=True)
    refused("resume", resume="0" * 12)
    with pytest.raises(jail.ProfileError, match="outlives this process"):
        start(on_alert=print)
    for name, value in (("TOKEN", "canary-of-bob"), ("PATH", path)):
        with monkeypatch.context() as changed:
            changed.setenv(name, value)
            refused(name)
    monkeypatch.setenv("PATH", f"{tmp_path}/b:{os.environ['PATH']}")
    assert start().id == first.id
    link.unlink()
    link.symlink_to("b")
    refused("read")
    assert first.run(["true"]).exit_code == 0


@pytest.mark.parametrize("exist_ok", [False, True])
def test_a_starter_never_gets_the_jail_that_replaced_its_own(named, cli, monkeypatch, exist_ok):
    def start_and_lose(*arguments):
        ready = start(*arguments)
        cli("stop", "work")
        named()
        return ready

    start = starting.start
    monkeypatch.setattr(starting, "start", start_and_lose)
    with pytest.raises(jail.AlreadyRunningError if exist_ok else jail.NotRunningError):
        jail.Jail.start("work", "reader", exist_ok=exist_ok)


def test_a_scratch_jail_is_the_same_from_anywhere_until_its_image_changes(tmp_path):
    first = jail.Jail.start("work", "task", image=images.tiny(), exist_ok=True)
    assert jail.Jail.start("work", "task", tmp_path, image="tiny", exist_ok=True).id == first.id
    first.write_file("/tmp/new", "")
    first.snapshot("tiny")
    with pytest.raises(jail.AlreadyRunningError, match="differs in image"):
        jail.Jail.start("work", "task", image="tiny", exist_ok=True)


def with_ann(root):
    images.tiny_tree(root)
    (root / "tmp").chmod(0o1777)
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nann:x:1000:1001::/tmp:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\nann:x:1001:\nstaff:x:50:\n")


def test_the_users_of_an_image(cli):
    j = jail.Jail.start("work", "task", image=images.imported(with_ann, "ann"), root=True)
    if j.enforced["users"] != "real":
        for how in ({}, {"detach": True}):
            with pytest.raises(jail.ProfileError):
                j.spawn(["true"], user="ann", **how)
        assert cli("exec", "--as", "ann", "work", "true").returncode == 125
        need(os.getuid() == 0, "subordinate ids")
        return
    ids = ["sh", "-c", "echo $(id -u):$(id -g) > /dev/stdout"]
    assert cli("exec", "--as", "ann:staff", "work", *ids).stdout == "1000:50\n"
    detached = cli("exec", "--detach", "--as", "ann", "work", *ids).stdout.strip()
    assert j.attach(detached).stdout.read() == b"1000:1001\n"
    assert j.run(ids).stdout == b"0:0\n" and j.run(ids, user="ann").stdout == b"1000:1001\n"
    for how in ({}, {"detach": True}):
        assert j.spawn(ids, user=1000, **how).stdout.read() == b"1000:1001\n"
        with pytest.raises(jail.ProfileError, match="bob"):
            j.spawn(ids, user="bob", **how)
    server = j.spawn(["sleep", "600"], user="ann", detach=True)
    assert [each.commands for each in jail.running() if each.id == j.id] == [[["sleep", "600"]]]
    server.terminate()
    assert server.wait() == 143

    j.write_file("/tmp/d/hers", "#!/bin/sh\necho ran", mode=0o750, user="ann")
    j.write_file("/tmp/roots", "secret", mode=0o600)
    hers, roots = j.stat("/tmp/d/hers"), j.stat("/tmp/roots", user="ann")
    assert (hers.uid, hers.gid, hers.mode, j.stat("/tmp/d").uid) == (1000, 1001, 0o750, 1000)
    assert (roots.uid, roots.gid, roots.mode) == (0, 0, 0o600)
    assert j.run(["/tmp/d/hers"], user="ann").stdout == b"ran\n"
    j.make_dir("/tmp/e", user="ann")
    j.rename("/tmp/d/hers", "/tmp/e/hers", user="ann")
    os.chmod("README.md", 0o640), os.utime("README.md", (1000, 1000))
    j.upload("README.md", "/tmp/e", user="ann")
    j.download("/tmp/e/README.md", "back", user="ann")
    assert j.list_dir("/tmp/e", user="ann") == ["README.md", "hers"] and os.path.exists("back")
    uploaded = j.stat("/tmp/e/README.md")
    assert (uploaded.uid, uploaded.mode, uploaded.modified) == (1000, 0o640, 1000)
    j.upload("README.md", "/tmp/e")  # Root, over her file.
    j.rename("/tmp/e/README.md", "/dev/shm/moved", user="ann")  # To another mount.
    assert j.stat("/dev/shm/moved").uid == 1000
    j.remove("/tmp/e", recursive=True, user="ann")
    assert not j.exists("/tmp/e", user="ann") and j.read_file("/tmp/roots") == b"secret"
    for method, *arguments in [
        (j.read_file, "/tmp/roots"),
        (j.write_file, "/tmp/roots", ""),
        (j.make_dir, "/etc/new"),
        (j.remove, "/tmp/roots"),
        (j.rename, "/tmp/roots", "/tmp/taken"),
        (j.download, "/tmp/roots", "taken"),
    ]:
        with pytest.raises((PermissionError, jail.DeniedError)):
            method(*arguments, user="ann")

    async def main():
        async with jail.AsyncJail.connect("work") as twin:
            await twin.write_file("/tmp/async", "", mode=0o600, user="ann")
            return (await twin.stat("/tmp/async")).uid, (await twin.run(ids, user="ann")).stdout

    assert asyncio.run(main()) == (1000, b"1000:1001\n")
