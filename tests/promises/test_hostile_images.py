"""Importing an image touches nothing outside the store. Every target is a file of the test's."""

import contextlib
import gzip
import json
import os
import stat
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import images
import psutil
import pytest
import zstandard
from images import directory, entry, files, hard_link, layer, layout, stored, symlink
from support import JAIL, eventually, have_ended, sh, tree

import jail
from jail.features.images.api import confinement
from jail.features.images.storage import rights


def refusal(source, **more):
    with pytest.raises(jail.JailError) as caught:
        jail.import_image(source, "x", **more)
    assert stored() == []
    return str(caught.value)


def tarball(data):
    Path("rootfs").write_bytes(data)
    return "rootfs"


def test_an_image_touches_nothing_outside(secret, tmp_path):
    outside, inside = secret.parent, str(secret.parent).lstrip("/")
    climb = "../" * 30 + inside
    before = tree(outside), secret.stat()
    refused = {
        "`..`": [entry(f"{climb}/secret", b"changed")],
        "has `..`": [hard_link("a", f"{climb}/secret")],
        "not in the image": [hard_link("a", secret)],
        "a hard link to l/secret": [symlink("l", outside), hard_link("a", "l/secret")],
        "leads nowhere": [symlink("l", climb), entry("l/new", b"changed")],
        "names no file": [entry(".wh...")],
        "Too many levels": [symlink("l", "l"), entry("l/new")],
    }
    for number, (said, entries) in enumerate(refused.items()):
        assert said in refusal(layout(tmp_path / str(number), layer(*entries)))
    links = layer(
        entry(str(secret), b"absolute"),
        *(symlink(name, outside) for name in ("l", "replaced", "deleted")),
        symlink("up", climb),
        symlink("file", secret),
        hard_link("twin", "file"),
    )
    through_them = layer(
        entry("l/.wh.secret"),
        entry("up/.wh..wh..opq"),
        entry("l/a", b"1"),
        entry("up/b", b"2"),
        entry("file", b"3", mode=0o777),
        directory("replaced", 0o777),
        entry(".wh.deleted"),
    )
    found = files(jail.import_image(layout(tmp_path / "oci", links, through_them), "x"))
    assert (found[f"{inside}/a"], found[f"{inside}/b"], found["file"]) == (b"1", b"2", b"3")
    assert f"{inside}/secret" not in found and found["twin"] == str(secret)
    assert secret.stat().st_ctime_ns == before[1].st_ctime_ns and tree(outside) == before[0]


def test_no_device_or_attribute_of_overlayfs_is_stored():
    forged = {
        f"SCHILY.xattr.{name}": "y"
        for name in ("user.overlay.opaque", "user.overlay.redirect", "trusted.overlay.opaque")
    }
    data = layer(
        entry("su", b"x", mode=0o4755),
        directory("locked", pax_headers=forged),
        entry("locked/file", pax_headers=forged),
        entry("null", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
        hard_link("null2", "null"),
        entry("whiteout", type=tarfile.CHRTYPE),
    )
    top = Path(jail.import_image(tarball(data), "x").layers[0])
    modes = {path.name: stat.filemode(path.lstat().st_mode) for path in top.rglob("*")}
    assert modes == {"su": "-rwsr-xr-x", "locked": "drwxr-xr-x", "file": "-rw-r--r--"}
    assert not any("overlay" in str(os.listxattr(path)) for path in top.rglob("*"))
    for private in top.parents[1:3]:  # So no other user of the host reaches the set-uid program.
        assert private.stat().st_mode & 0o077 == 0


_PROBE = """
import json, os, socket, sys
sys.path.append('/code')
from jail.features.images.unpacker_confined import unpacker
secret, port, program = json.loads(input())
def attempt(action):
    try:
        action()
    except OSError:
        return False
    return True
def attempts():
    return [name for name, action in {
        'read outside': lambda: open(secret).close(),
        'connect': lambda: socket.create_connection(('127.0.0.1', port)),
        'write the source': lambda: open('/source', 'a').close(),
        'write its code': lambda: open(unpacker.__file__, 'a').close(),
        'make a socket': socket.socket,
        'fork': lambda: os.fork() or os._exit(0),
        'make a whiteout': lambda: os.mknod('/work/root/w', 0o20000) or os.unlink('/work/root/w'),
        'read the source': lambda: open('/source').close(),
        'write its directory': lambda: open('/work/root/file', 'a').close(),
    }.items() if attempt(action)]
first = attempts()
unpacker._confine(bytes.fromhex(program))
held = [line.split()[1] for line in open('/proc/self/status') if line.startswith('CapPrm')]
print(json.dumps([first, attempts(), held]))
"""


def test_the_unpacker_is_confined(secret, listener, ws, tmp_path):
    (work := tmp_path / "work").mkdir()
    given = [str(secret), listener.getsockname()[1], confinement.system_call_filter().hex()]
    flags = confinement.flags(str(ws / "README.md"), str(work), str(work))
    with rights.holder(rights.tools(), flags) as holder:
        command = confinement.command(holder, _PROBE)
        said = subprocess.check_output(command, input=json.dumps(given), text=True)
    granted = ["read the source", "write its directory"]
    at_first = ["make a socket", "fork", "make a whiteout", *granted]
    assert json.loads(said) == [at_first, granted, ["000000008000001b"]]


def test_a_warning_from_the_unpackers_python_does_not_stall_an_import(monkeypatch):
    def unpack_with(code):
        warn = "import signal, sys; signal.alarm(20); print('a warning', file=sys.stderr)"
        monkeypatch.setattr(confinement, "command", lambda *given: real(*given, f"{warn}; {code}"))

    real, source = confinement.command, tarball(layer(entry("a", b"content")))
    unpack_with("raise KeyError('the cause')")
    assert "the cause" in refusal(source)
    unpack_with(confinement._START)
    assert Path(jail.import_image(source, "x").layers[0], "a").read_bytes() == b"content"


def test_a_planted_link_or_program_is_not_used(secret, ws, cli, monkeypatch):
    plant = f"mkdir bin real; printf '#!/bin/sh\\ntouch {secret}.ran' > bin/tar; chmod +x bin/tar"
    assert sh(f"{plant}; cp bin/tar bin/bwrap; ln -s {secret.parent} root").exit_code == 0
    monkeypatch.setenv("PATH", f"{ws}/bin:{os.environ['PATH']}")
    assert "through the link" in refusal("root")
    jail.import_image("real", "x")
    assert "through the link" in cli("images", "export", "x", "root/out").stderr
    assert os.listdir(secret.parent) == ["secret"]


def test_each_digest_is_verified(tmp_path):
    data = layer(entry("a", b"genuine"))
    source = layout(tmp_path / "oci", data, compress=bytes)
    for blob in (source / "blobs/sha256").iterdir():
        genuine = blob.read_bytes()
        blob.write_bytes(
            data.replace(b"genuine", b"altered") if genuine == data else genuine + b" "
        )
        assert "does not match its digest" in refusal(source)
        blob.write_bytes(genuine)
    # Else it would be stored as the genuine one, for whoever imports that later.
    rootfs = {"diff_ids": [images.digest(data)]}
    assert "does not match" in refusal(layout(tmp_path / "lie", layer(entry("b")), rootfs=rootfs))
    assert files(jail.import_image(source, "x")) == {"a": b"genuine"}


def test_a_damaged_tarball_gives_no_part_of_an_image():
    data = layer(entry("a", b"1" * 600), entry("b", b"2"))
    for damaged in (data[:700], data[:1536], data[:1600], data[:1536] + b"?" + data[1537:]):
        assert "cut short" in refusal(tarball(damaged))
    assert "damaged" in refusal(tarball(gzip.compress(data)[:-4]))


def header(name, **fields):
    return entry(name, **fields)[0].tobuf(tarfile.PAX_FORMAT)


def test_a_bomb_meets_a_stated_limit(tmp_path):
    assert "more than 1024M" in refusal(tarball(header("huge", size=1 << 40)))
    sparse = {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(1 << 40)}
    assert "more than 1024M" in refusal(tarball(layer(entry("holes", pax_headers=sparse))))
    assert "more than 128 deep" in refusal(tarball(layer(entry("d/" * 129))))
    by_links = layer(directory("d/" * 100), symlink("l", "d/" * 100), entry("l/" + "d/" * 100))
    assert "more than 128 deep" in refusal(tarball(by_links))
    assert "larger than 64K" in refusal(tarball(layer(entry("a" * 70_000))))
    assert "limit is 1000" in refusal(layout(tmp_path / "oci", *[b""] * 1001))
    assert "larger than 128K" in refusal(layout(tmp_path / "e", settings={"Env": ["A=" * 70_000]}))
    zeros = tarball(zstandard.compress(layer(*[entry("a", bytes(1 << 20))] * 8)))
    assert "more than 4M" in refusal(zeros, max_size="4M")
    assert files(jail.import_image(zeros, "x", max_size="20M")) == {"a": bytes(1 << 20)}


def test_a_file_that_is_copied_for_a_hard_link_counts_towards_the_limit(tmp_path):
    links = [layer(hard_link(str(n), "a")) for n in range(3)]
    source = layout(tmp_path / "oci", layer(entry("a", b"1" * (1 << 20))), *links)
    assert "more than 3M" in refusal(source, max_size="3M")
    assert len(files(jail.import_image(source, "x", max_size="5M"))) == 4


def test_a_bomb_of_entries_meets_its_limit():
    many = header("first") + header(".", type=tarfile.DIRTYPE) * 70_000
    assert "more than 65536 entries" in refusal(tarball(zstandard.compress(many)))


def test_another_architecture_is_refused_by_name(tmp_path):
    assert "for linux/s390x" in refusal(layout(tmp_path / "a", layer(), architecture="s390x"))
    assert "for windows/" in refusal(layout(tmp_path / "b", layer(), os="windows"))
    risc_v = entry("bin/sh", b"\x7fELF\2\1".ljust(18, b"\0") + b"\xf3\0", mode=0o755)
    assert "for linux/riscv64" in refusal(tarball(layer(risc_v)))


def test_a_malformed_configuration_is_refused(tmp_path):
    bad = [{"Env": ["A=\0"]}, {"Env": [1]}, {"WorkingDir": ["/"]}, {"Env": ["A=\ud800"]}, "text"]
    bad += [{"User": 1}, {"Cmd": [["a"]]}, {"Entrypoint": {"a": "b"}}]
    for number, settings in enumerate(bad):
        assert "malformed" in refusal(layout(tmp_path / str(number), settings=settings))
    climbing = layout(tmp_path / "oci", settings={"WorkingDir": "//../../app"})
    assert jail.import_image(climbing, "x").working_dir == "/app"


def test_a_killed_import_leaves_no_half_image():
    source = tarball(layer(*(entry(f"{n}", b"x") for n in range(3000))))
    command = [*JAIL, "images", "import", source, "--name", "x"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as importer:
        assert b"unpacking" in importer.stderr.readline()
        helpers = psutil.Process(importer.pid).children(recursive=True)
        with contextlib.suppress(psutil.NoSuchProcess):
            helpers[-1].suspend()
        importer.kill()
    assert eventually(lambda: have_ended(helpers))
    assert jail.images() == [] and [path.split("/")[0] for path in stored()] == ["work"]
    assert len(files(jail.import_image(source, "x"))) == 3000
    assert [path.split("/")[0] for path in stored()] == ["layers", "names", "records"]


def test_imports_at_once_store_one_copy():
    source = tarball(layer(*(entry(f"{n}", b"x") for n in range(300))))
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(lambda name: jail.import_image(source, name), "aabc"))
    assert len({image.digest for image in found}) == 1 and len(files(found[0])) == 300
    assert [path.split("/")[0] for path in stored()] == ["layers", *["names"] * 3, "records"]
