"""Finding an image. `changes` adds, holds and removes them.

STATE/images/                      Locked for a moment by whoever adds, lists or removes.
STATE/images/names/NAME            Holds a digest. It is replaced, never rewritten.
STATE/images/records/HEX           An image's facts, as JSON. Each `Hold` is a shared lock on it,
                                   and its time of modification is the image's last use.
STATE/images/layers/HEX/files/     A lower layer for overlayfs with `userxattr`. It never changes.
STATE/images/layers/HEX/size       Its bytes on disk.
STATE/images/layers/HEX/others     Exists if the source of an imported layer named users but root.
STATE/images/layers/plain-HEX/     For that record, a layer that gives all files to one user.
STATE/images/work/RANDOM/          Locked by whoever fills or deletes it. Unlocked, it is rubbish.
"""

import contextlib
import json
import os
import re
from typing import NamedTuple

from jail import places
from jail.errors import ProfileError, SetupError

VERSION = 2  # Format 1 lacks the fields of `Image` from `user` on.
NAME = re.compile(r"(?!sha256:)[A-Za-z0-9][A-Za-z0-9_.:@+/-]{0,199}")
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Healthcheck(NamedTuple):
    """As in a Dockerfile or compose file. Times are seconds, and 0 stands for Docker's default."""

    test: tuple[str, ...] = ()  # NONE; or CMD or CMD-SHELL, and a command.
    interval: float = 0
    timeout: float = 0
    start_period: float = 0
    retries: int = 0


class Image(NamedTuple):
    """A root filesystem in the store."""

    name: str | None  # None if it was made without one, or found by its digest.
    digest: str
    layers: tuple[str, ...]  # Directories, the topmost first. What they hold is hostile.
    env: tuple[tuple[str, str], ...]  # Hostile too: for the command alone.
    working_dir: str | None  # Absolute and normal. It need not exist.
    size: int  # Bytes on disk, with the layers that it shares.
    created: float  # When it entered the store.
    user: str | None = None  # Its USER.
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    ids: tuple[int, int, int] | None = None  # `IdMaps.ranges`, if files may have other owners.
    lost_owners: bool = False  # Files of other users may have become root's as it was stored.
    healthcheck: Healthcheck | None = None
    shell: tuple[str, ...] = ()
    on_build: tuple[str, ...] = ()


def check_ids(image: Image, ids: tuple[int, int, int] | None) -> None:
    """Raises SetupError unless its files' owners mean, under `ids`, what they meant when stored."""
    if image.ids and not (ids and ids[:2] == image.ids[:2] and ids[2] >= image.ids[2]):
        cause = "other subordinate ids than you have now" if ids else "subordinate ids"
        fix = "import it again" if ids else "see `jail doctor`, or import it again without them"
        raise SetupError(f"the image {display_name(image)} was stored with {cause}; {fix}")


def display_name(image: Image) -> str:
    """A fork or a harness asks for an image by its digest, but the user knows it by a name."""
    state_dir = places.state_dir()
    for name in [] if image.name else names(state_dir):
        with contextlib.suppress(FileNotFoundError):
            if digest_of(state_dir, name) == image.digest:
                return name
    return image.name or image.digest


def directory(state_dir: str) -> str:
    return f"{state_dir}/images"


def checked_name(name: object) -> str:
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise ProfileError(
            f"{name!r:.80} cannot name an image: use up to 200 letters, digits and _.:@+/-, "
            "starting with a letter or digit, and not with sha256:"
        )
    return name


def name_path(state_dir: str, name: str) -> str:
    return f"{directory(state_dir)}/names/{checked_name(name).replace('/', '%')}"


def record_path(state_dir: str, digest: str) -> str:
    return f"{directory(state_dir)}/records/{digest.removeprefix('sha256:')}"


def layer_path(state_dir: str, layer_id: str) -> str:
    return f"{directory(state_dir)}/layers/{layer_id}/files"


def plain_layer_id(digest: str) -> str:
    return digest.replace("sha256:", "plain-")


def layer_id(path: str) -> str:
    return os.path.basename(os.path.dirname(path))


def names(state_dir: str) -> list[str]:
    try:
        found = os.listdir(f"{directory(state_dir)}/names")
    except FileNotFoundError:
        return []
    return sorted(filter(NAME.fullmatch, (entry.replace("%", "/") for entry in found)))


def digest_of(state_dir: str, name: str) -> str:
    with open(name_path(state_dir, name), errors="replace") as file:
        return file.read()


def find(state_dir: str, name: str) -> Image:
    """The image with this name or digest. Raises ProfileError if there is none."""
    try:
        if DIGEST.fullmatch(name):
            return read(state_dir, name)
        return read(state_dir, digest_of(state_dir, name), name)
    except FileNotFoundError:
        raise missing(name) from None


def missing(name: str) -> ProfileError:
    return ProfileError(
        f"there is no image {name}; see `jail images list`, or add one with `jail images import`"
    )


def read(state_dir: str, digest: str, name: str | None = None) -> Image:
    path = record_path(state_dir, digest)
    with contextlib.suppress(ValueError, KeyError, TypeError), open(path, "rb") as file:
        facts = json.load(file)
        if facts["version"] in (1, VERSION):
            layers = tuple(layer_path(state_dir, each) for each in facts["layers"])
            env = tuple((key, value) for key, value in facts["env"])
            image = Image(
                name, digest, layers, env, facts["working_dir"], facts["size"], facts["created"]
            )
            if facts["version"] == 1:
                return image._replace(lost_owners=True)
            check = facts.get("healthcheck")
            return image._replace(
                user=facts["user"],
                entrypoint=tuple(facts["entrypoint"]),
                command=tuple(facts["command"]),
                ids=facts["ids"] and tuple(facts["ids"]),
                lost_owners=facts["lost_owners"],
                healthcheck=check and Healthcheck(tuple(check[0]), *check[1:]),
                shell=tuple(facts.get("shell", ())),
                on_build=tuple(facts.get("on_build", ())),
            )
    raise SetupError(
        f"{path} is damaged, or not in a format that this release reads; "
        f"`jail images remove {name or 'NAME'}` deletes that image"
    )
