"""Images for tests, and a registry on loopback.

`tiny()`, `musl()`, `shell_less()` and `debian()` each import one into the test's own store, and
return its name.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from support import eventually, need

import jail

BUSYBOX = "/bin/busybox"
_HELLO = '#include <stdio.h>\nint main(void) { puts("hello"); return 0; }\n'


def program(name):
    need(found := shutil.which(name), name)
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
    command = [program("skopeo"), "--insecure-policy", "copy", "-q", "--dest-tls-verify=false"]
    subprocess.run([*command, f"tarball:{tarball}", f"docker://{reference}"], check=True)
