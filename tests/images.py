"""Images for tests, and a registry on loopback.

`tiny()`, `musl()`, `shell_less()` and `debian()` each import one into the test's own store, and
return its name.
"""

import contextlib
import fcntl
import gzip
import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from support import eventually, need

import jail

BUSYBOX = "/bin/busybox"
_HELLO = '#include <stdio.h>\nint main(void) { puts("hello"); return 0; }\n'


def program(name):
    need(found := shutil.which(name), name)
    return found


def subordinate_ids():
    from jail.features.images.storage import rights

    if os.environ.get("TEST_GUEST") == "service":
        pytest.skip("a unit without --root has no subordinate ids")
    need(found := rights.tools().id_maps, "subordinate ids")
    return found


def tiny_tree(root):
    """Fills `root` with a static busybox, and a link for each of its programs."""
    need(os.path.exists(BUSYBOX), "busybox-static")
    for name in ("usr/bin", "etc", "root", "tmp", "var"):
        (root / name).mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    shutil.copy(BUSYBOX, root / "usr/bin/busybox")
    for name in set(subprocess.check_output([BUSYBOX, "--list"], text=True).split()) - {"busybox"}:
        (root / "usr/bin" / name).symlink_to("busybox")
    (root / "etc/os-release").write_text("ID=tiny\n")
    (root / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    return root


def _compile_hello(path, *flags):
    command = [program("musl-gcc"), *flags, "-xc", "-", "-o", path]
    subprocess.run(command, input=_HELLO, text=True, check=True)


def musl_tree(root):
    """As `tiny_tree`, with /usr/bin/hello, which needs musl's loader. There is no glibc."""
    _compile_hello(tiny_tree(root) / "usr/bin/hello")
    (root / "lib").mkdir()
    shutil.copy(next(Path("/lib").glob("ld-musl-*.so.1")), root / "lib")
    return root


def shell_less_tree(root):
    """Nothing but a static /hello."""
    root.mkdir(exist_ok=True)
    _compile_hello(root / "hello", "-static")
    return root


def imported(fill, name):
    """Imports what `fill(directory)` makes."""
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch, "root")).mkdir()
        fill(root)
        return jail.import_image(root, name).name


def tiny(name="tiny"):
    return imported(tiny_tree, name)


def musl(name="musl"):
    return imported(musl_tree, name)


def shell_less(name="shell-less"):
    return imported(shell_less_tree, name)


def debian(name="debian"):
    return jail.import_image(debian_tarball(), name).name


def debian_tarball():
    """Debian with apt. Root builds it once; `.ci/run` passes its path to the ordinary user."""
    if given := os.environ.get("TEST_DEBIAN_TARBALL"):
        return Path(given)
    cache = Path("/var/cache/jail-tests")
    path = cache / "debian.tar"
    if not path.exists():
        need(os.getuid() == 0, "TEST_DEBIAN_TARBALL, or one run as root to build it")
        cache.mkdir(exist_ok=True)
        with open(cache / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                script = Path(__file__).with_name("debian-tarball.sh")
                subprocess.run([script, cache / "new.tar"], check=True)
                (cache / "new.tar").rename(path)
    return path


@contextlib.contextmanager
def registry(directory):
    """Runs docker-registry without TLS, and yields its `127.0.0.1:PORT`."""
    import psutil

    directory.mkdir(exist_ok=True)
    (directory / "config.yml").write_text(
        "version: 0.1\nlog: {level: error}\nhttp: {addr: '127.0.0.1:0'}\n"
        f"storage: {{filesystem: {{rootdirectory: '{directory}/data'}}}}\n"
    )
    command = [program("docker-registry"), "serve", directory / "config.yml"]
    with (
        open(directory / "log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            listening = eventually(psutil.Process(server.pid).net_connections)
            yield f"127.0.0.1:{listening[0].laddr.port}"
        finally:
            server.kill()


def push(tarball, reference):
    """Puts a root filesystem tarball in a `registry`, as `127.0.0.1:PORT/NAME:TAG`."""
    skopeo_copy(f"tarball:{tarball}", f"docker://{reference}")


# Images written by hand


def entry(name, data=b"", **fields):
    """For `layer`. The fields are a TarInfo's."""
    member = tarfile.TarInfo(name)
    member.size = len(data)
    for field, value in fields.items():
        setattr(member, field, value)
    return member, data


def directory(name, mode=0o755, **fields):
    return entry(name, type=tarfile.DIRTYPE, mode=mode, **fields)


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=str(target))


def layer(*entries):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for member, data in entries:
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def layout(path, *layers, tag="latest", compress=gzip.compress, settings=None, **facts):
    """Adds an image to the OCI layout at `path`. `facts` replace those of its configuration."""
    from jail.features.images.storage.platforms import ARCHITECTURE

    (path / "blobs/sha256").mkdir(parents=True, exist_ok=True)

    def blob(kind, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        (path / "blobs" / digest(data).replace(":", "/")).write_bytes(data)
        kind = f"application/vnd.oci.image.{kind}"
        return {"mediaType": kind, "digest": digest(data), "size": len(data)}

    rootfs = {"type": "layers", "diff_ids": list(map(digest, layers))}
    usual = {"os": "linux", "architecture": ARCHITECTURE, "config": settings, "rootfs": rootfs}
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", usual | facts),
        "layers": [blob("layer.v1.tar+gzip", compress(each)) for each in layers],
    }
    index = path / "index.json"
    listed = json.loads(index.read_text())["manifests"] if index.exists() else []
    named = {"annotations": {"org.opencontainers.image.ref.name": tag}}
    listed.append(blob("manifest.v1+json", manifest) | named)
    index.write_text(json.dumps({"schemaVersion": 2, "manifests": listed}))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return path


def skopeo_copy(source, destination):
    command = [program("skopeo"), "--insecure-policy", "copy", "-q", "--dest-tls-verify=false"]
    subprocess.run([*command, source, destination], check=True)


def files(top):
    """Of an imported image or a directory: each file's bytes, link's text, or None."""
    from jail.features.images.storage.layers import is_opaque

    found = {}

    def drop_below(name):
        for below in [each for each in found if each.startswith(f"{name}/")]:
            del found[below]

    for layer in map(Path, reversed(top.layers) if isinstance(top, jail.Image) else [top]):
        for path in sorted(layer.rglob("*")):
            name = str(path.relative_to(layer))
            is_directory = path.is_dir() and not path.is_symlink()
            if name in found and (not is_directory or is_opaque(str(path))):
                drop_below(name)
            if path.is_symlink():
                found[name] = os.readlink(path)
            elif path.is_char_device():  # A whiteout.
                found.pop(name, None)
            else:
                found[name] = path.read_bytes() if path.is_file() else None
    return found


def stored():
    """Everything in the store, but for what is inside a layer."""
    from jail import places

    top = Path(places.state_dir(), "images")
    return sorted(str(path.relative_to(top)) for path in top.glob("*/*"))
