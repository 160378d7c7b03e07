"""Importing, listing, removing and exporting images."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
from pathlib import Path

import images
import pytest
import zstandard
from images import directory, entry, files, hard_link, layer, layout, program, stored, symlink

import jail
from jail import places
from jail.features.images.storage import changes, store

LOWER = layer(directory("etc"), entry("etc/a", b"1"), entry("etc/b", b"2"), symlink("l", "/etc"))
UPPER = layer(entry("etc/.wh.a"), entry("l/c", b"3"), hard_link("d", "etc/b"))
MERGED = {"etc": None, "etc/b": b"2", "etc/c": b"3", "l": "/etc", "d": b"2"}
SETTINGS = {"Env": ["PATH=/opt/bin:/bin", "A=b=c"], "WorkingDir": "/app/"}


@pytest.fixture
def oci(tmp_path):
    return layout(tmp_path / "oci", LOWER, UPPER, settings=SETTINGS)


def is_the_sample(image):
    settings = ((("PATH", "/opt/bin:/bin"), ("A", "b=c")), "/app")
    return files(image) == MERGED and (image.env, image.working_dir) == settings


def test_a_directory_keeps_its_files_modes_and_times(tmp_path):
    root = images.tiny_tree(tmp_path / "root")
    (root / os.fsdecode(b"caf\xe9 \n")).write_text("odd")
    (root / "tmp").chmod(0o1777)
    with open(root / "sparse", "wb") as file:
        file.seek(8 << 20)
        file.write(b"end")
    for name in ("etc/passwd", "etc"):
        os.utime(root / name, (1000, 1000))
    image = jail.import_image(root, "library/tiny:1")
    top = Path(image.layers[0])
    assert files(image) == files(root)
    assert (top / "tmp").stat().st_mode & 0o7777 == 0o1777
    assert (top / "etc").stat().st_mtime == (top / "etc/passwd").stat().st_mtime == 1000
    assert (top / "sparse").stat().st_blocks < 100
    assert jail.images() == [image] and image.name == "library/tiny:1"
    assert jail.import_image(root, "again").digest == image.digest


@pytest.mark.parametrize(
    "compress", [bytes, gzip.compress, lzma.compress, bz2.compress, zstandard.compress]
)
def test_a_tarball_in_any_compression(ws, compress):
    (ws / "rootfs").write_bytes(compress(LOWER[:1000]) + compress(LOWER[1000:]))
    found = files(jail.import_image("rootfs", "x"))
    assert found == {"etc": None, "etc/a": b"1", "etc/b": b"2", "l": "/etc"}


def test_layouts_and_archives_give_one_image(oci, ws, cli):
    images.skopeo_copy(f"oci:{oci}", "oci-archive:oci.tar")
    images.skopeo_copy(f"oci:{oci}", "docker-archive:saved.tar:example.com/app:1")
    (ws / "saved.tgz").write_bytes(gzip.compress((ws / "saved.tar").read_bytes()))
    digests = set()
    for source in (oci, f"oci:{oci}:latest", "oci.tar", "saved.tar", "saved.tgz:app:1"):
        image = jail.import_image(source, "x")
        assert is_the_sample(image), source
        digests.add(image.digest)
        changes.remove_name(places.state_dir(), "x")
        changes.collect(places.state_dir())
    done = cli(
        "images", "import", "-", "--name", "x", input=(ws / "saved.tar").read_bytes(), text=False
    )
    assert digests == {jail.images()[0].digest}, done.stderr


def test_a_registry_is_asked_for_each_layer_once(oci, tmp_path, cli):
    with images.registry(tmp_path / "registry") as address:
        images.skopeo_copy(f"oci:{oci}", f"docker://{address}/app:1")
        done = cli("images", "import", f"docker://{address}/app:1", "--name", "first")
        assert done.returncode == 0 and "unpacking" in done.stderr, done.stderr
        assert is_the_sample(first := jail.images()[0])
        for blob in (tmp_path / "registry").glob("**/blobs/**/data"):
            if blob.read_bytes().startswith(b"\x1f\x8b"):
                blob.unlink()
        assert jail.import_image(f"{address}/app:1", "second").digest == first.digest
        with pytest.raises(jail.JailError, match="manifest unknown"):
            jail.import_image(f"{address}/app:2", "third")


def test_what_buildah_builds(ws, tmp_path):
    (ws / "Containerfile").write_text("FROM scratch\nCOPY README.md /app/\nENV A=b\nWORKDIR /app\n")
    own = ["--root", tmp_path / "storage", "--runroot", tmp_path / "run", "--storage-driver=vfs"]
    build = ["build", "-q", "--isolation=chroot", "-t", f"oci-archive:{tmp_path}/built.tar", "."]
    offline = ["unshare", "--map-root-user", "--net"]
    subprocess.run([*offline, program("buildah"), *own, *build], check=True)
    image = jail.import_image(tmp_path / "built.tar", "built")
    assert files(image)["app/README.md"] == b"TODO: write\n"
    assert ("A", "b") in image.env and image.working_dir == "/app"


def test_importing_twice_unpacks_once(oci):
    first, steps = [], []
    jail.import_image(oci, "a", on_progress=lambda *said: first.append(said))
    before = stored()
    jail.import_image(oci, "a", on_progress=lambda *said: steps.append(said))
    step, done, total = first[-1]
    assert (step, done) == ("unpacking", total) and steps == [] and stored() == before


def test_whiteouts_spare_their_own_layer(tmp_path):
    lower = layer(*(entry(name, b"old") for name in ("o/a", "o/d/a", "w/a", "f", "d/a", "same")))
    upper = layer(
        entry("o/d/b", b"new"),
        entry("o/.wh..wh..opq"),
        entry(".wh.w"),
        directory("f"),
        entry("d", b"new"),
        entry("same", b"new"),
        entry(".wh.same"),
        entry("absent/.wh.x"),
    )
    found = files(jail.import_image(layout(tmp_path / "oci", lower, upper), "x"))
    assert found == {
        "o": None,
        "o/d": None,
        "o/d/b": b"new",
        "f": None,
        "d": b"new",
        "same": b"new",
    }


def test_a_later_layer_leaves_a_files_other_names_alone(tmp_path):
    lower, upper = layer(entry("a", b"old"), hard_link("b", "a")), layer(entry("a", b"new"))
    unended = upper[: 512 + 3]  # As `umoci insert` writes it.
    image = jail.import_image(layout(tmp_path / "oci", lower, unended), "x")
    assert files(image) == {"a": b"new", "b": b"old"}


def test_a_hundred_layers_run_with_their_environment_and_directory(tmp_path):
    busybox = layer(entry("opt/bin/sh", Path(images.BUSYBOX).read_bytes(), mode=0o755))
    layers = [layer(entry(f"app/{n}", b"x"), entry("last", b"%d\n" % n)) for n in range(99)]
    image = jail.import_image(layout(tmp_path / "oci", busybox, *layers, settings=SETTINGS), "x")
    assert len(image.layers) == 40
    script = "read last < /last; set -- *; echo $# $last $A $PWD"
    result = jail.run(["sh", "-c", script], "task", image="x", text=True)
    assert result.stdout == "99 98 b=c /app\n", result.stderr


def test_several_images_without_tags_are_refused(oci):
    layout(oci, layer(entry("other")), tag="v2")
    index = json.loads((oci / "index.json").read_text())
    for manifest in index["manifests"]:
        del manifest["annotations"]
        manifest.pop("platform", None)
    (oci / "index.json").write_text(json.dumps(index))
    with pytest.raises(jail.JailError, match="none has a tag"):
        jail.import_image(oci, "one")


def test_one_of_several_images_is_chosen_by_tag(oci):
    layout(oci, layer(entry("other")), tag="v2")
    with pytest.raises(jail.JailError, match=r"several images \(latest, v2\).*PATH:TAG"):
        jail.import_image(oci, "x")
    with pytest.raises(jail.JailError, match="no tag v3; it has: latest, v2"):
        jail.import_image(f"{oci}:v3", "x")
    assert files(jail.import_image(f"{oci}:v2", "x")) == {"other": b""}


def test_an_index_of_platforms_gives_this_machines(oci):
    from jail.features.images.storage.platforms import ARCHITECTURE

    ours = json.loads((oci / "index.json").read_text())["manifests"][0]
    theirs = {"digest": images.digest(b""), "platform": {"os": "linux", "architecture": "s390x"}}
    index = [theirs, {"digest": ours["digest"], "platform": {"architecture": ARCHITECTURE}}]
    data = json.dumps({"manifests": index}).encode()
    (oci / "blobs" / images.digest(data).replace(":", "/")).write_bytes(data)
    (oci / "index.json").write_text(json.dumps({"manifests": [{"digest": images.digest(data)}]}))
    assert is_the_sample(jail.import_image(oci, "x"))


@pytest.mark.parametrize(
    ("source", "name", "said"),
    [
        ("rootfs.tar", "x", "does not exist"),
        ("README.md", "x", "not a tar archive"),
        ("README.md", "../x", "cannot name an image"),
        ("~", "x", "whole home directory"),
        ("fifo", "x", "neither a file nor a directory"),
    ],
)
def test_a_bad_source_or_name_is_explained(cli, source, name, said):
    os.mkfifo("fifo")
    done = cli("images", "import", source, "--name", name)
    assert done.returncode == 125 and said in done.stderr and stored() == []


def snapshot_of(parent, name):
    """As overlayfs leaves an upper directory: /d deleted, and /etc made anew."""
    with changes.work_directory(places.state_dir()) as work:
        (upper := Path(work, "upper")).joinpath("etc").mkdir(parents=True)
        os.mknod(upper / "d", 0o20000, 0)
        os.link(upper / "d", upper / "l")
        os.setxattr(upper / "etc", "user.overlay.opaque", b"y")
        (upper / "etc/new").write_text("4")
        os.link(upper / "etc/new", upper / "twin")
        return changes.add(places.state_dir(), str(upper), parent, name)


def test_removal_frees_only_what_is_unshared_and_unused(oci, cli):
    base = jail.import_image(oci, "base")
    with snapshot_of(base, "child"):
        rows = {row["name"]: row for row in json.loads(cli("images", "list", "--json").stdout)}
        assert rows["child"]["in_use"] and not rows["base"]["in_use"]
        assert rows["base"]["own_size"] == 0 < rows["child"]["own_size"] < rows["child"]["size"]
        assert "in use" in cli("images", "remove", "child").stderr
        assert cli("images", "remove", "base").returncode == 0
        assert files(base) == MERGED
    assert "child" in cli("images").stdout
    assert cli("images", "remove", "child").returncode == 0 and stored() == []
    assert "there is no image child" in cli("images", "remove", "child").stderr


def test_an_image_without_a_name_goes_with_its_last_hold(oci, tmp_path):
    base = jail.import_image(oci, "base")
    before = stored()
    with snapshot_of(base, None) as first:
        second = changes.Hold(places.state_dir(), first.image)
    assert os.path.isdir(second.image.layers[0])
    second.release()
    assert stored() == before
    with changes.Hold(places.state_dir(), base):
        jail.import_image(layout(tmp_path / "new", LOWER), "base")
        assert files(base) == MERGED
    assert not os.path.exists(base.layers[0])


def test_a_killed_holder_holds_nothing(oci):
    jail.import_image(oci, "x")
    code = "from jail import places as p; from jail.features.images.storage.store import *\n"
    code += "from jail.features.images.storage.changes import Hold\n"
    code += "s = p.state_dir(); held = Hold(s, find(s, 'x')); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(jail.JailError, match="in use"):
            changes.remove_name(places.state_dir(), "x")
        holder.kill()
    changes.remove_name(places.state_dir(), "x")
    changes.collect(places.state_dir())
    assert stored() == []


def test_a_later_format_is_refused_and_its_layers_are_kept(oci, tmp_path):
    image = jail.import_image(oci, "later")
    Path(store.record_path(places.state_dir(), image.digest)).write_text('{"version": 3}')
    with pytest.raises(jail.SetupError, match=r"not in a format.*jail images remove later"):
        jail.images()
    jail.import_image(layout(tmp_path / "other", LOWER), "other")
    assert files(image) == MERGED
    changes.remove_name(places.state_dir(), "later")
    changes.collect(places.state_dir())
    assert [image.name for image in jail.images()] == ["other"]


def test_umoci_accepts_an_export_with_its_deletions(oci, ws, cli):
    snapshot_of(jail.import_image(oci, "base"), "child").release()
    expected = {"etc": None, "etc/new": b"4", "twin": b"4"}
    for destination in ("out", "out.tar"):
        assert cli("images", "export", "child", destination).returncode == 0
        assert "exists" in cli("images", "export", "child", destination).stderr
    assert sorted(os.listdir()) == ["README.md", "out", "out.tar"]
    images.skopeo_copy("oci-archive:out.tar", "oci:copied:latest")
    for source in ("out", "copied"):
        command = [program("umoci"), "unpack", "--rootless", "--image", source, f"{source}.bundle"]
        subprocess.run(command, check=True)
        assert files(ws / f"{source}.bundle/rootfs") == expected
        process = json.loads((ws / f"{source}.bundle/config.json").read_text())["process"]
        assert process["cwd"] == "/app" and "A=b=c" in process["env"]
    assert files(jail.import_image("out.tar", "back")) == expected


def test_a_real_snapshot_is_exported_as_its_jail_saw_it(ws, cli):
    script = "rm /bin/ls; rm -r /var/d; mkdir /var/d; echo new > /var/d/new"

    def fill(root):
        (images.tiny_tree(root) / "var/d").mkdir()
        (root / "var/d/old").touch()

    with jail.Jail("task", image=images.imported(fill, "base")) as opened:
        opened.run(["sh", "-ec", script], check=True)
        opened.snapshot("changed")
    assert cli("images", "export", "changed", "out").returncode == 0
    subprocess.run([program("umoci"), "unpack", "--rootless", "--image", "out", "b"], check=True)
    found = files(ws / "b/rootfs")
    assert found["var/d/new"] == b"new\n" and "usr/bin/cat" in found
    assert "var/d/old" not in found and "usr/bin/ls" not in found


@pytest.mark.slow
def test_debian_comes_through_a_registry_as_tar_unpacks_it(tmp_path):
    tarball = images.debian_tarball()
    (tmp_path / "root").mkdir()
    subprocess.run(
        ["tar", "-xf", tarball, "--exclude=./dev/*", "-C", tmp_path / "root"], check=True
    )
    with images.registry(tmp_path / "registry") as address:
        images.push(tarball, f"{address}/debian:12")
        image = jail.import_image(f"docker://{address}/debian:12", "debian")
    found = {path: data for path, data in files(image).items() if not path.startswith("dev/")}
    assert found == files(tmp_path / "root")
