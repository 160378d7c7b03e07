"""The files that jail lays over an image's /etc: its own text, and then what is missing."""

import os
from collections.abc import Iterator

from jail.features.images.plan.tree import ImageTree, is_in_image
from jail.features.network.plan import clients, egress
from jail.plan import system
from jail.plan.host import Account
from jail.plan.planner import JailDraft
from jail.plan.rules import Rules, within
from jail.protocol.spec import OWN_FILES, StepKind

_APT_SETTINGS = "/etc/apt/apt.conf.d"
_SSH_SETTINGS = "/etc/ssh/ssh_config"
# Where root is the only user, dpkg installs each file as root's. Packages' scripts stop at a failed
# chown, so theirs leaves a file to root too. Any other error stays one. apt makes the file
# `DPKG_HAS_RUN` first, so that `Users` warns of this even if the command discards its output.
DPKG_HAS_RUN = "/dev/shm/.jail-dpkg-has-run"
_FOR_APT = f"{OWN_FILES}/apt"
SCRIPTS = (f"{_FOR_APT}/chown", f"{_FOR_APT}/chgrp")
_CHOWN_FOR_APT = """#!/bin/sh
{ errors=$(LC_ALL=C "/bin/${0##*/}" "$@" 2>&1 >&3); } 3>&1 && exit
if printf '%s\\n' "$errors" | grep -v ': Operation not permitted$' >&2; then exit 1; fi
echo "jail: left to root, the only user: ${0##*/} $*" >&2
"""
_FOR_ROOT_ALONE = dict.fromkeys(SCRIPTS, _CHOWN_FOR_APT) | {
    f"{_APT_SETTINGS}/00jail-one-user": (
        'APT::Sandbox::User "root";\n'
        f'DPkg::Path "{_FOR_APT}:/usr/sbin:/usr/bin:/sbin:/bin";\n'
        'DPkg::Options:: "--force-not-root";\n'
        f'DPkg::Pre-Invoke:: ": > {DPKG_HAS_RUN}";\n'
    ),
}


def _text(tree: ImageTree, path: str) -> str:
    text = os.fsdecode(tree.read(path))
    return text if text.endswith("\n") or not text else text + "\n"


def _entries(tree: ImageTree, path: str, number: int) -> Iterator[list[str]]:
    """The fields of each line of a passwd or group file that has this id."""
    for line in _text(tree, path).split("\n"):
        fields = line.split(":")
        if fields[2:3] == [str(number)] and line.isprintable() and len(line) < 1024:
            yield fields


def account(tree: ImageTree, who: Account, is_root: bool) -> Account:
    """`who`, or root, under the image's name for that uid and with its home."""
    if is_root:
        who = Account("root", 0, 0, (), "/root")
    for fields in _entries(tree, "/etc/passwd", who.uid):
        if len(fields) == 7 and fields[5].startswith("/"):
            return who._replace(name=fields[0], home=fields[5])
    return who


def add(draft: JailDraft, tree: ImageTree, is_root_alone: bool) -> None:
    rules, profile, who = draft.settled, draft.profile, draft.who
    additions = {}
    if not any(_entries(tree, "/etc/passwd", who.uid)):
        additions["/etc/passwd"] = f"{who.name}:x:{who.uid}:{who.gid}::{who.home}:/bin/sh\n"
    if not any(_entries(tree, "/etc/group", who.gid)):
        additions["/etc/group"] = f"{who.name}:x:{who.gid}:\n"
    if system.HOSTS not in _text(tree, "/etc/hosts"):
        additions["/etc/hosts"] = system.HOSTS
    if "/etc/gitconfig" in draft.files:
        additions["/etc/gitconfig"] = draft.files.pop("/etc/gitconfig")
    if tree.resolve(_APT_SETTINGS).is_dir:
        if clients.BUNDLE in draft.files:  # It reads none of the variables that name a bundle.
            additions[f"{_APT_SETTINGS}/00jail"] = f'Acquire::https::CAInfo "{clients.BUNDLE}";\n'
        if is_root_alone:
            draft.files |= _FOR_ROOT_ALONE
    theirs = _text(tree, _SSH_SETTINGS)
    if _SSH_SETTINGS in draft.files and (not theirs or f"Include {_SSH_SETTINGS}.d/" in theirs):
        # A package owns that name, and dpkg would stop to ask about a file that it found there.
        draft.files[f"{_SSH_SETTINGS}.d/00-jail.conf"] = draft.files.pop(_SSH_SETTINGS)
    for path, text in additions.items():
        draft.files[path] = _text(tree, path) + text
    draft.files["/etc/resolv.conf"] = system.RESOLVER
    draft.files = {_place(rules, tree, path): text for path, text in draft.files.items()}

    listed = map(tree.resolve, egress.SYSTEM_BUNDLES)
    bundles = {found.path for found in listed if found.is_file and is_in_image(rules, found.path)}
    if clients.BUNDLE in draft.files:  # The variables that name it would set the image's aside.
        draft.files[clients.BUNDLE] += "".join(_text(tree, path) for path in sorted(bundles))
    if profile.reads_tls:  # For programs that read none of those variables.
        draft.files |= {path: _text(tree, path) for path in bundles}
        draft.file_kinds |= dict.fromkeys(bundles, StepKind.TRUST_BUNDLE)


def _place(rules: Rules, tree: ImageTree, path: str) -> str:
    """Where the image's /etc is a link to another of its directories, a setting goes there."""
    etc = tree.resolve("/etc")
    if within(path, "/etc") and etc.is_dir and etc.path != "/":
        target = etc.path + path.removeprefix("/etc")
        if is_in_image(rules, target):
            return target
    return path
