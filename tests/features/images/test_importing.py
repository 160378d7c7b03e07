"""What an import keeps of a source's owners, modes and settings, and what images share."""

import json
import os
import struct
import subprocess
import tarfile
from pathlib import Path

import images
import pytest
from images import directory, entry, files, hard_link, layer, layout, program, stored, symlink

import jail
from jail import places
from jail.features.images.api import exporting, fetching, importing
from jail.features.images.storage import chain, changes, platforms, rights

ONE_USER = ["setpriv", "--no-new-privs"]
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
CAPABILITY = {"security.capability": struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)}


def acl(user):
    entries = [(1, 7, -1), (2, 5, user), (4, 5, -1), (16, 7, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)


def xattrs(values):
    return {f"SCHILY.xattr.{k}": v.decode(errors="surrogateescape") for k, v in values.items()}


OWNED = layer(
    entry("script", mode=0o311, pax_headers=xattrs({"user.note": b"\xff\0"})),
    directory("ro", 0o555),
    entry("ro/su", b"x", mode=0o4755),
    directory("team", 0o2770, gid=50, pax_headers=xattrs({ACCESS: acl(200), DEFAULT: acl(200)})),
    entry("team/plain", mode=0o600),
    entry("tool", mode=0o6711, uid=7, gid=8, pax_headers=xattrs(CAPABILITY)),
    hard_link("twin", "tool"),
    entry("fifo", type=tarfile.FIFOTYPE, mode=0o620, uid=65534),
    entry("link", type=tarfile.SYMTYPE, linkname="tool", uid=9),
)  # fmt: skip
TOOL = ["-rws--s--x", 7, 8, {name: value.hex() for name, value in CAPABILITY.items()}]
FACTS = {
    "script": ["--wx--x--x", 0, 0, {"user.note": "ff00"}],
    "ro": ["dr-xr-xr-x", 0, 0, {}],
    "ro/su": ["-rwsr-xr-x", 0, 0, {}],
    "team": ["drwxrws---", 0, 50, {ACCESS: acl(200).hex(), DEFAULT: acl(200).hex()}],
    "team/plain": ["-rw-------", 0, 0, {}],
    "tool": TOOL,
    "twin": TOOL,
    "fifo": ["prw--w----", 65534, 0, {}],
    "link": ["lrwxrwxrwx", 9, 0, {}],
}
SETTINGS = {"User": "nobody:50", "Entrypoint": ["/start", "a b"], "Cmd": ["serve"]}
_DESCRIBE = """
import json, os, pathlib, stat, sys
def facts(path):
    found, names = path.lstat(), os.listxattr(path, follow_symlinks=False)
    kept = {n: os.getxattr(path, n).hex() for n in names if "overlay" not in n and "selinux" not in n}
    return [stat.filemode(found.st_mode), found.st_uid, found.st_gid, kept]
top = pathlib.Path(sys.argv[1])
print(json.dumps({str(path.relative_to(top)): facts(path) for path in top.rglob("*")}))
"""  # noqa: E501


def as_root(*command):
    with rights.as_root() as root:
        done = root.run(*map(str, command))
    assert done.returncode == 0, done.stderr
    return done.stdout


def facts(top):
    return json.loads(as_root("python3", "-Ic", _DESCRIBE, top))


@pytest.fixture
def ids():
    return images.subordinate_ids()


@pytest.fixture
def owned(tmp_path):
    return layout(tmp_path / "owned", OWNED, settings=SETTINGS)


def test_owners_modes_and_settings_survive_import_and_export(ids, owned, cli):
    said = cli("images", "import", owned, "--name", "x").stderr
    assert "USER is nobody:50; `--as image`" in said and "/start 'a b'" in said
    assert cli("images", "export", "x", "out.tar").returncode == 0
    jail.import_image("out.tar", "y")
    for image in jail.images():
        assert facts(image.layers[0]) == FACTS
        assert image[7:12] == ("nobody:50", ("/start", "a b"), ("serve",), ids.ranges, False)
    assert cli("images", "remove", "x", "y").returncode == 0 and stored() == []


@pytest.mark.skipif(os.getuid() == 0, reason="root keeps its ids under no_new_privs")
def test_without_subordinate_ids_root_gets_every_file(ids, owned, cli, tmp_path):
    only_root = layout(tmp_path / "root", layer(entry("su", mode=0o4711)))
    for name, source in (("owned", owned), ("root", only_root)):
        assert cli("images", "import", source, "--name", name, under=ONE_USER).returncode == 0
    lossy, whole = jail.images()
    assert (lossy.ids, lossy.lost_owners, whole.lost_owners) == (None, True, False)
    found = facts(lossy.layers[0])
    assert {(uid, gid) for _, uid, gid, _ in found.values()} == {(0, 0)}
    modes = {name: each[0] for name, each in FACTS.items()}
    modes |= dict.fromkeys(["tool", "twin"], "-rwx--x--x")
    assert {name: each[0] for name, each in found.items()} == modes
    assert facts(jail.import_image(owned, "owned").layers[0]) == FACTS  # Not the layer without.
    assert "subordinate ids" in cli("images", "export", "owned", "out", under=ONE_USER).stderr
    assert jail.import_image(only_root, "root").ids is None


def test_an_id_beyond_the_subordinate_ones_is_explained(ids, tmp_path):
    beyond = ids.ids + 1
    for n, fields in enumerate([{"gid": beyond}, {"pax_headers": xattrs({ACCESS: acl(beyond)})}]):
        with pytest.raises(jail.JailError, match=f"big needs the user or group id {beyond}"):
            jail.import_image(layout(tmp_path / str(n), layer(entry("big", **fields))), "x")
    assert stored() == []


def test_an_acl_as_tar_writes_it_names_the_images_users(ids, tmp_path):
    def source(user):
        text = f"user::rwx\nuser:{user}:r-x\ngroup::r-x\nmask::rwx\nother::---\n"
        shared = directory("a", 0o770, pax_headers={"SCHILY.acl.default": text})
        return layout(tmp_path / user, layer(shared, entry("etc/passwd", b"al:x:200:1::/:/sh\n")))

    assert facts(jail.import_image(source("al"), "x").layers[0])["a"][3] == {
        DEFAULT: acl(200).hex()
    }
    with pytest.raises(jail.JailError, match="an ACL names the user bo"):
        jail.import_image(source("bo"), "x")


def test_a_directory_keeps_modes_and_subordinate_owners(ids, owned, tmp_path):
    if os.getuid() == 0:
        pytest.skip("root's directories hold the image's own ids")
    as_root("cp", "-a", jail.import_image(owned, "x").layers[0], copy := tmp_path / "copy")
    try:
        image = jail.import_image(copy, "y")
        assert jail.import_image(copy, "z").digest == image.digest
    finally:
        rights.remove(str(copy))
    nobodys = {"fifo": ["prw--w----", 0, 0, {}]}  # It looks like a file of the host's other users.
    assert facts(image.layers[0]) == FACTS | nobodys


@pytest.mark.slow
def test_podman_reads_an_export(ids, owned, cli, tmp_path):
    jail.import_image(
        layout(owned, OWNED, layer(entry(".wh.fifo")), tag="2", settings=SETTINGS).as_posix()
        + ":2",
        "x",
    )
    assert cli("images", "export", "x", "out.tar").returncode == 0
    (run := tmp_path / "run").mkdir(0o700)
    podman = ["env", f"XDG_RUNTIME_DIR={run}", program("podman"), f"--root={tmp_path}/podman"]
    podman += ["--storage-driver=overlay", "--events-backend=none"]

    def ask(*words):
        return subprocess.check_output([*podman, *words], text=True).strip()

    try:
        image = ask("pull", "-q", "oci-archive:out.tar")
        settings = json.loads(ask("image", "inspect", image))[0]["Config"]
        script = 'image=$1 code=$2; shift 2; python3 -Ic "$code" "$("$@" image mount $image)"'
        found = json.loads(ask("unshare", "sh", "-c", script, "sh", image, _DESCRIBE, *podman))
    finally:
        ask("system", "migrate")  # That ends its pause process.
        rights.remove(f"{tmp_path}/podman")
    assert {key: settings[key] for key in SETTINGS} == SETTINGS
    inherited = {"team/plain": found["team/plain"]}  # podman adds its directory's default ACL.
    assert found == {name: FACTS[name] for name in FACTS if name != "fifo"} | inherited


# Shared layers

BASE = layer(
    directory("etc", mtime=1000), entry("etc/a", b"1"), entry("etc/b", b"2"), symlink("l", "etc")
)
MIDDLE = layer(entry("etc/.wh.a"), entry("l/c", b"3"))
SHARED = {"etc": None, "etc/b": b"2", "etc/c": b"3", "l": "etc"}


def test_images_share_their_base_and_do_not_read_it_again(tmp_path):
    first = jail.import_image(layout(tmp_path / "1", BASE, MIDDLE, layer(entry("one"))), "one")
    source = layout(tmp_path / "2", BASE, MIDDLE, layer(hard_link("two", "l/b")), compress=bytes)
    for data in (BASE, MIDDLE):
        (source / "blobs" / images.digest(data).replace(":", "/")).unlink()
    second = jail.import_image(source, "two")
    assert second.layers[1:] == first.layers[1:] and len(second.layers) == 3
    assert {os.stat(f"{each}/etc").st_mtime for each in second.layers} == {1000}
    changes.remove_name(places.state_dir(), "one")
    changes.collect(places.state_dir())
    assert files(second) == SHARED | {"two": b"2"} and not os.path.exists(first.layers[0])
    elsewhere = jail.import_image(layout(tmp_path / "3", layer(directory("l")), MIDDLE), "three")
    assert files(elsewhere) == {"l": None, "l/c": b"3"}
    changes.remove_name(places.state_dir(), "two")
    changes.collect(places.state_dir())
    with pytest.raises(jail.JailError, match="it lacks layer 1"):
        jail.import_image(source, "two")


def test_a_base_that_is_removed_during_an_import_stays_for_it(tmp_path):
    def remove(*_):
        if "base" in [image.name for image in jail.images()]:
            changes.remove_name(places.state_dir(), "base")
            changes.collect(places.state_dir())

    jail.import_image(layout(tmp_path / "1", BASE), "base")
    assert (
        files(jail.import_image(layout(tmp_path / "2", BASE, MIDDLE), "x", on_progress=remove))
        == SHARED
    )


def test_a_registry_is_not_asked_for_a_stored_base(tmp_path):
    again = layer(entry("again"))
    jail.import_image(layout(tmp_path / "1", BASE, again), "base")
    source = layout(tmp_path / "2", BASE, again, MIDDLE, again)
    manifest = json.loads((source / "index.json").read_text())["manifests"][0]["digest"]
    base = json.loads((source / "blobs/sha256" / manifest[7:]).read_text())["layers"][0]["digest"]
    with images.registry(tmp_path / "registry") as address:
        images.skopeo_copy(f"oci:{source}", f"docker://{address}/app:1")
        next((tmp_path / "registry").glob(f"**/blobs/**/{base[7:]}/data")).unlink()
        image = jail.import_image(f"docker://{address}/app:other@{manifest}", "x")
    assert files(image) == SHARED | {"again": b""}


def test_an_image_that_changes_in_the_registry_meanwhile_is_refused(tmp_path, monkeypatch):
    download = fetching.download

    def push_then_download(reference, *more):
        images.skopeo_copy(f"oci:{layout(tmp_path / '2', BASE, MIDDLE)}", reference)
        return download(reference, *more)

    with images.registry(tmp_path / "registry") as address:
        images.skopeo_copy(f"oci:{layout(tmp_path / '1', BASE)}", f"docker://{address}/app:1")
        with monkeypatch.context() as patch:
            patch.setattr(fetching, "download", push_then_download)
            with pytest.raises(jail.JailError, match="changed in the registry"):
                jail.import_image(f"docker://{address}/app:1", "x")
        assert jail.images() == []
        assert files(jail.import_image(f"docker://{address}/app:1", "x")) == SHARED


def test_a_layout_is_imported_on_top_of_the_image_that_it_was_exported_from(ids, owned, tmp_path):
    base = jail.import_image(owned, "base")
    for name in ("out", "same"):
        exporting.write_layout(base, str(tmp_path / name))
    assert files(tmp_path / "out") == files(tmp_path / "same")
    assert facts(jail.import_image(tmp_path / "out", "copy").layers[0]) == FACTS
    built = layout(tmp_path / "built", b"not read", layer(entry(".wh.tool")), settings={"Cmd": "a"})
    image = importing.import_built(str(built), "built", lambda _: (base, 1))
    assert image.layers[1:] == base.layers and facts(image.layers[0])["tool"][0][0] == "c"
    assert (image.user, image.command, image.ids) == (None, ("a",), ids.ranges)
    assert importing.import_built(str(built), "again", lambda _: (base, 1)).digest == image.digest
    assert importing.import_built(str(built), "bare", lambda _: (base, 2)).layers == base.layers


def test_builds_on_builds_stay_within_what_a_jail_can_mount(tmp_path, monkeypatch):
    monkeypatch.setattr(chain, "MOST_APART", 1)
    monkeypatch.setattr(importing, "_DEEPEST_BASE", 3)
    image = jail.import_image(layout(tmp_path / "0", BASE), "0")
    for name, data in enumerate([MIDDLE, layer(entry("x")), layer(entry("y"))], 1):
        source = str(layout(tmp_path / str(name), data, layer()))
        image = importing.import_built(source, str(name), lambda _, base=image: (base, 0))
    assert len(image.layers) == 3 and files(image) == SHARED | {"x": b"", "y": b""}


# As the OCI specification says


def test_other_files_in_an_archive_do_not_decide_what_it_is(tmp_path):
    source = layout(tmp_path / "oci", BASE, MIDDLE)
    (source / "README").write_text("notes")
    (source / "manifest.json").write_text('{"name": "a web application"}')
    subprocess.run(["tar", "-C", source, "--sort=name", "-czf", "oci.tgz", "."], check=True)
    assert files(jail.import_image("oci.tgz", "x")) == SHARED
    Path("rootfs").write_bytes(layer(entry("manifest.json", b"{}"), entry("app")))
    assert files(jail.import_image("rootfs", "x")) == {"manifest.json": b"{}", "app": b""}


def test_an_index_gives_its_first_image_that_this_machine_can_run(tmp_path):
    source = layout(layout(tmp_path / "oci", layer(entry("wrong"))), layer(entry("right")))
    wrong, right = json.loads((source / "index.json").read_text())["manifests"]
    lowest = {"amd64": "v1", "arm64": "v8"}[platforms.ARCHITECTURE]

    def imported(*manifests):
        (source / "index.json").write_text(json.dumps({"manifests": manifests}))
        return files(jail.import_image(source, "x"))

    def variant(manifest, name):
        return manifest | {"platform": {"architecture": platforms.ARCHITECTURE, "variant": name}}

    others = [wrong | {"mediaType": "application/xml"}, wrong | {"artifactType": "text/plain"}]
    variants = [variant(wrong, "v99"), variant(right, lowest), variant(wrong, "")]
    assert imported(*others, *variants) == {"right": b""}
    with pytest.raises(jail.JailError, match=r"it is for linux/\w+/v99, and this machine is"):
        imported(variants[0])
    with pytest.raises(jail.JailError, match="holds no image"):
        imported(*others)


def test_a_variant_needs_its_instructions(monkeypatch):
    second = {"amd64": "v2", "arm64": "v8.1"}[platforms.ARCHITECTURE]
    flags = set(platforms._VARIANTS[second].split())
    monkeypatch.setattr(platforms, "_cpu_flags", lambda: flags)
    assert platforms.runs_here({"variant": second})
    flags.pop()
    assert not platforms.runs_here({"variant": second}) and platforms.runs_here({})
