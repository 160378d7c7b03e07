"""The guests: building each one's image, and booting it for one job."""

import hashlib
import importlib.util
import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

TOP = Path(__file__).resolve().parents[2]
RECIPE = Path(__file__).resolve().parent / "image"


class Image(NamedTuple):
    suite: str
    architecture: str
    kernel_package: str


class Guest(NamedTuple):
    image: Image
    modes: tuple[str, ...]  # See inside.py.


_DEBIAN13 = Image("trixie", "amd64", "linux-image-6.12-cloud-amd64")
_SYSTEMD = ("units", "service", "login")
GUESTS = {
    "debian12": Guest(Image("bookworm", "amd64", "linux-image-cloud-amd64"), _SYSTEMD),
    "debian13": Guest(_DEBIAN13, _SYSTEMD),
    "apparmor": Guest(_DEBIAN13, ("apparmor",)),
    "arm64": Guest(Image("bookworm", "arm64", "linux-image-cloud-arm64"), ("plain",)),
}
# Each emulator, and the kind of serial port that its machine takes.
_EMULATORS = {
    "amd64": ("qemu-system-x86_64 -M q35", "isa-serial"),
    "arm64": ("qemu-system-aarch64 -M virt -cpu cortex-a72", "pci-serial"),
}
PATIENCE = 6 * 60 * 60  # Emulated, one mode's promises take well over an hour.
# With random addresses, the emulator translates every library again for each new process.
_KERNEL_OPTIONS = "rw rootwait console=ttyS0 quiet panic=-1 mitigations=off norandmaps"
# A processor that is stuck in the kernel for two minutes ends the guest, with a backtrace.
_KERNEL_OPTIONS += " softlockup_panic=1 watchdog_thresh=60"


def image(guest: str) -> Path:
    """The directory of the guest's kernel and disk, built anew if the recipe has changed."""
    source = GUESTS[guest].image
    directory = TOP / ".guest" / f"{source.suite}-{source.architecture}"
    recipe = b"".join(file.read_bytes() for file in sorted(RECIPE.iterdir()))
    wanted = hashlib.sha256(recipe + repr(source).encode()).hexdigest()
    stamp = directory / "recipe"
    if not stamp.exists() or stamp.read_text() != wanted:
        if os.getuid() != 0:
            sys.exit(f"building the image of {guest} needs root")
        print(f"== {guest}: building the image", flush=True)
        stamp.unlink(missing_ok=True)
        subprocess.run([RECIPE / "build.sh", *source, directory], check=True)
        stamp.write_text(wanted)
    return directory


def _for_everyone(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    # jail's bytecode spares a guest with the same Python from compiling it under emulation.
    return None if "__pycache__" in entry.name and not entry.name.startswith("jail/") else entry


def _pack(path: Path, script: str) -> None:
    """Append the working tree to a disk. Debian has no pyseccomp, so ours goes along.

    It gets no disk of its own, because the kernel numbers two in either order.
    """
    pyseccomp = importlib.util.find_spec("pyseccomp")
    assert pyseccomp and pyseccomp.origin, "run `make dev` first"
    with path.open("ab") as disk, tarfile.open(fileobj=disk, mode="w|") as archive:
        for name in ("jail", "profiles", "systemd", "tests", "pyproject.toml"):
            archive.add(TOP / name, name, filter=_for_everyone)
        archive.add(pyseccomp.origin, "pyseccomp.py", filter=_for_everyone)
        job = tarfile.TarInfo("job.sh")
        job.size = len(script.encode())
        archive.addfile(job, io.BytesIO(script.encode()))
    os.truncate(path, (path.stat().st_size // 2**20 + 1) * 2**20)


def boot(guest: str, script: str) -> int:
    """Run a shell script as root in /opt/jail. The guest has no network and keeps no change."""
    directory = image(guest)
    emulator, port = _EMULATORS[GUESTS[guest].image.architecture]
    with tempfile.TemporaryDirectory(prefix="jail-guest.") as scratch:
        console, status, disk = (Path(scratch, name) for name in ("console", "status", "disk"))
        subprocess.run(["cp", "--sparse=always", directory / "root.img", disk], check=True)
        _pack(disk, script)
        command = [
            *(*emulator.split(), "-accel", "tcg", "-smp", "2", "-m", "2048"),
            *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
            *("-chardev", f"file,id=console,path={console}", "-device", f"{port},chardev=console"),
            *("-chardev", "stdio,id=output", "-device", f"{port},chardev=output"),
            *("-chardev", f"file,id=status,path={status}", "-device", f"{port},chardev=status"),
            *("-kernel", f"{directory}/vmlinuz"),
            *("-append", f"root=/dev/nvme0n1 {_KERNEL_OPTIONS}"),
            *("-drive", f"file={disk},format=raw,if=none,id=root,cache=unsafe"),
            *("-device", "nvme,drive=root,serial=root"),
        ]
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, timeout=PATIENCE, check=True)
        except subprocess.TimeoutExpired:
            print(f"{guest} was still running after {PATIENCE} s")
        if said := status.read_text().strip():
            return int(said)
        print(console.read_text(errors="replace")[-8000:])
        return 1
