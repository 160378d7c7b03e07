"""Images beside rootless podman and buildah, the cost of forks, and how far --disk overshoots."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from timing import Work, interleaved, plain, report, rest

import jail
from jail.features.images.storage import rights

ROUNDS, FORKS, IMAGES, MB = 15, 16, 10, 1 << 20
FILL = "for n in $(seq 100); do head -c 20M /dev/zero > f$n; done"
WRITERS = {
    "large files": FILL,
    "fallocate": "for n in $(seq 100); do fallocate -l 20M f$n; done",
    "empty files": "seq 100000 | xargs touch",
}


def make_root(root: Path, files: int) -> None:
    """A static busybox, and `files` others of 20 KB."""
    (root / "bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", root / "bin")
    for name in ("true", "sh", "dd"):
        (root / "bin" / name).symlink_to("busybox")
    for number in range(files):
        (directory := root / f"data/{number // 200}").mkdir(parents=True, exist_ok=True)
        (directory / str(number)).write_bytes(os.urandom(20_000))


def used(path: Path) -> int:
    return rights.size(str(path))


def launches(top: Path, podman: list[str] | None) -> None:
    for name, files in (("small", 0), ("large", 20_000)):
        make_root(root := top / name, files)
        size = jail.import_image(root, name).size
        works: dict[str, Work] = {}
        if podman:
            plain(["tar", "-C", str(root), "-cf", f"{root}.tar", "."])
            plain([*podman, "import", f"{root}.tar", name])
            run = ["run", "--rm", "--pull=never", "--network=none"]
            command = [*podman, *run, name, "/bin/true"]
            if (tried := subprocess.run(command, capture_output=True, text=True)).returncode:
                print(f"podman is left out, as it cannot run a container: {tried.stderr.strip()}")
            else:
                works["podman run --rm"] = partial(plain, command)
        run_true = partial(jail.run, ["/bin/true"], "task", image=name, check=True)
        works["jail.run"] = run_true
        if run_true(root=True).enforced["users"] == "real":
            works["jail.run, real users"] = partial(run_true, root=True)
        else:
            print("real users are left out, as this user has no subordinate ids")
        title = f"A fresh jail from an image of {size / MB:.0f} MB"
        target = 1 / 8 if "podman run --rm" in works else None
        report(title, interleaved(works, ROUNDS, rest), target)


def sharing(top: Path, podman: list[str] | None) -> None:
    """buildah makes the images, in a storage that holds nothing else, and jail imports them."""
    if not (podman and shutil.which("buildah")):
        print("\nShared layers are left out: they are compared with rootless buildah")
        return
    buildah = [*podman[: podman.index("podman")], "buildah", f"--root={top}/buildah"]
    buildah += [f"--runroot={top}/run/buildah", "--storage-driver=overlay"]

    def build(base: str, files: Path, name: str) -> None:
        plain([*buildah, "from", "--pull-never", "--name=work", base])
        plain([*buildah, "copy", "work", str(files), "/"])
        plain([*buildah, "commit", "--rm", "work", name])

    make_root(top / "base", 5_000)
    build("scratch", top / "base", "base")
    before, times = used(top / "state"), []
    for number in range(IMAGES):
        (files := top / f"task{number}").mkdir()
        (files / "task").write_bytes(os.urandom(2 * MB))
        build("base", files, files.name)
        plain([*buildah, "push", "--disable-compression", files.name, f"oci:{top}/layout:{number}"])
        began = time.perf_counter()
        jail.import_image(f"{top}/layout:{number}", files.name)
        times.append(time.perf_counter() - began)
    ours, theirs = used(top / "state") - before, used(top / "buildah")
    verdict = "met" if ours <= 1.2 * theirs else "MISSED"
    print(f"\n{IMAGES} images that each add 2 MB to one base")
    figures = f"{ours / MB:.0f} MB beside buildah's {theirs / MB:.0f} MB  {ours / theirs:.2f}x"
    print(f"  {figures}  target 1.2x: {verdict}")
    print(
        f"  importing the first {times[0]:.2f} s, each other {statistics.median(times[1:]):.2f} s"
    )


def forks(state: Path) -> None:
    with contextlib.ExitStack() as stack:
        parent = stack.enter_context(jail.Jail("task", image="small"))
        parent.run(["dd", "if=/dev/urandom", "of=/data", "bs=1M", "count=200"], check=True)
        began = time.perf_counter()
        parent.snapshot("full")
        copied, before = time.perf_counter() - began, used(state)
        began = time.perf_counter()
        for _ in range(FORKS):
            stack.enter_context(parent.fork()).run(["sh", "-c", "echo > /bin/mine"], check=True)
        each, added = (time.perf_counter() - began) / FORKS, (used(state) - before) / FORKS
    print(f"\n{FORKS} forks of a 200 MB snapshot, which took {copied * 1e3:.0f} ms")
    verdict = "met" if added < MB else "MISSED"
    print(f"  each {each * 1e3:.1f} ms and {added / 1024:.0f} KB  target 1 MB: {verdict}")


def overshoot() -> None:
    print("\nBeyond --disk 100M, the worst of 3")
    count = "find . -printf '%k\\n' | awk '{ total += $1 < 4 ? 4 : $1 } END { print total }'"
    for name, script in WRITERS.items():
        totals = []
        for _ in range(3):
            with jail.Jail("task", disk="100M") as opened:
                opened.run(["sh", "-c", script])
                totals.append(int(opened.run(["sh", "-c", count], check=True).stdout) * 1024)
        print(f"  {name:<26}{max(totals) / MB - 100:6.0f} MB", flush=True)


def rootless_podman(top: Path, stack: contextlib.ExitStack) -> list[str] | None:
    """With storage of its own. None, and a word of why, if it cannot be compared."""
    if os.getuid() == 0 or not shutil.which("podman"):
        print("podman is left out: it must be installed, and this run by an ordinary user")
        return None
    (top / "run").mkdir(0o700)
    podman = ["env", f"XDG_RUNTIME_DIR={top}/run", f"HOME={top}", "podman"]
    podman += [f"--root={top}/podman", "--storage-driver=overlay", "--events-backend=none"]
    if shutil.which("runc"):  # crun refuses a host that has both versions of cgroups.
        podman.append("--runtime=runc")
    tried = subprocess.run([*podman, "unshare", "true"], capture_output=True, text=True)
    if tried.returncode:
        print(f"podman is left out, as it cannot run rootless here: {tried.stderr.strip()}")
        return None
    stack.callback(plain, [*podman, "system", "migrate"])  # That ends its pause process.
    stack.callback(plain, [*podman, "rmi", "--all"])
    return podman


if __name__ == "__main__":
    if not os.path.exists("/bin/busybox"):
        sys.exit("this needs busybox-static")
    with contextlib.ExitStack() as parts:
        top = Path(tempfile.mkdtemp())
        parts.callback(rights.remove, str(top))
        os.environ["XDG_STATE_HOME"] = f"{top}/state"
        launches(top, podman := rootless_podman(top, parts))
        sharing(top, podman)
        forks(top / "state")
        overshoot()
