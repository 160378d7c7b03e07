"""How to let bubblewrap make user namespaces where AppArmor restricts them, as Ubuntu does.

Exactly one profile may name a program: given two equal matches, the kernel attaches neither.
AppArmor's own profile for bubblewrap keeps the restriction for the programs that it starts.
Ubuntu loads that profile from 25.04 on, and has it in the package apparmor-profiles on 24.04.
"""

import os
import re
import shlex
from pathlib import Path

_SYSTEM_BWRAP = "/usr/bin/bwrap"
_PROFILES = "/etc/apparmor.d"
_UPSTREAM = "bwrap-userns-restrict"
# A profile's first line: an optional name, then a path such as /{,usr/}bin/bwrap.
_HEADER = re.compile(r'^[ \t]*(?:profile\s+(?:(\S+)\s+)?)?"?([/@]\S*/bwrap)"?\s[^,{]*?[({]', re.M)
_NOT_LOADED = re.compile(r"^\.|(~|\.dpkg-\w+|\.rpmnew|\.rpmsave|\.pacnew|\.pacsave|\.orig|\.rej)$")


def fix(bwrap: str, root: str = "") -> str:
    """What to do about a `bwrap` that was refused a user namespace, by the profiles on disk."""
    profiles = _profiles(root)
    off = [file for file in profiles if os.path.lexists(f"{root}{_PROFILES}/disable/{file}")]
    on = [file for file in profiles if file not in off]
    if len({profiles[file] for file in on}) > 1:
        lines = _keep_only_the_first(on)
    elif on:
        lines = ["AppArmor has a profile for bubblewrap. Add no other; load that one:"]
        lines.append(f"  sudo apparmor_parser -r {_path(on[0])}")
    elif off:
        lines = ["AppArmor's profile for bubblewrap is disabled. Enable it:"]
        lines.append(f"  sudo rm {_path(f'disable/{off[0]}')}")
        lines.append(f"  sudo apparmor_parser -r {_path(off[0])}")
    else:
        lines = _install_upstream(root)
    if bwrap != _SYSTEM_BWRAP:
        lines.append(
            f"The profile is for {_SYSTEM_BWRAP} alone: install the package bubblewrap, and put "
            f"/usr/bin before {os.path.dirname(bwrap)} on PATH."
        )
    return "\n".join(lines)


def _profiles(root: str) -> dict[str, str]:
    """The files with a profile for bubblewrap, upstream's first, and each profile's name."""
    found = {}
    files = Path(root + _PROFILES).glob("*")
    for file in sorted(files, key=lambda file: (file.name != _UPSTREAM, file.name)):
        try:
            header = _HEADER.search(file.read_text(errors="replace"))
        except OSError:  # A directory, or only for root to read.
            continue
        if header and not _NOT_LOADED.search(file.name):
            found[file.name] = header[1] or header[2]
    return found


def _path(file: str) -> str:
    return shlex.quote(f"{_PROFILES}/{file}")


def _keep_only_the_first(files: list[str]) -> list[str]:
    lines = ["several AppArmor profiles name bubblewrap, so none applies. Keep one:"]
    for file in files[1:]:
        lines.append(f"  sudo apparmor_parser -R {_path(file)}")
        lines.append(f"  sudo ln -s {_path(file)} {_PROFILES}/disable/")
    return [*lines, f"  sudo apparmor_parser -r {_path(files[0])}"]


def _install_upstream(root: str) -> list[str]:
    lines = [
        "AppArmor restricts user namespaces here. Load its own profile for bubblewrap:",
        "  sudo apt-get install apparmor-profiles",
        f"  sudo ln -s /usr/share/apparmor/extra-profiles/{_UPSTREAM} {_PROFILES}/",
        f"  sudo apparmor_parser -r {_path(_UPSTREAM)}",
    ]
    if os.path.exists(f"{root}/usr/bin/flatpak"):
        lines += [
            "It applies to Flatpak too, and Ubuntu 24.04's version has kept some Flatpak "
            "applications from saving files (Ubuntu bug 2072811). To undo it:",
            f"  sudo apparmor_parser -R {_path(_UPSTREAM)} && sudo rm {_path(_UPSTREAM)}",
        ]
    return lines
