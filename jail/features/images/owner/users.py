"""The users of a jail that has root: who is who, and what they leave on the host."""

import os
import re

from jail.errors import JailError, ProfileError
from jail.features.images import accounts, reclaiming, subordinate
from jail.features.images.plan.settings import DPKG_HAS_RUN
from jail.features.images.storage import rights
from jail.features.images.storage.store import Image
from jail.linux import locks
from jail.owner.launcher import Launcher
from jail.owner.part import Finished, Login, Opening, Part
from jail.protocol.client import OpenFile
from jail.protocol.spec import Supplied

_LARGEST_FILE = 1 << 22
_NEEDED_A_USER = re.compile(
    rb"(chown|chgrp|owner|set[a-z]*[ug]id|set (user|group))[^\n]*(not permitted|Invalid arg)", re.I
)
_DENIED = re.compile(rb"Permission denied|dubious ownership")


class Users(Part):
    """It is the last part, so that the others find the user's own files when they close."""

    def __init__(self, opening: Opening) -> None:
        self._opening, plan = opening, opening.plan
        self._plan, self._image = plan, plan.facts[Image]
        self._state_dir = plan.host.resolve(plan.host.state_dir).path
        self._tools = rights.Tools(plan.spec.bwrap[0], plan.spec.id_maps)
        self._loan: locks.Lock | None = None
        self._warnings: list[str] = []
        self._shm: int | None = None  # The jail's /dev/shm, where root is its only user.
        self._has_apt_run = self._has_warned_of_apt = False

    def _lend(self, supplied: Supplied) -> None:
        trees = list(filter(None, [supplied.upper_directory, supplied.home_directory]))
        if trees and self._tools.id_maps:
            self._loan = reclaiming.lend(self._state_dir, self._opening.jail_id, trees, self._tools)

    def start(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._lend(launcher.supplied)
        if self._plan.facts.get(subordinate.Lack):
            self._shm = launcher.call(OpenFile(os.path.dirname(DPKG_HAS_RUN), "list"))[1][0]
        ids = self.login(None).ids  # An unknown user stops the launch.
        self._is_another_user = bool(ids and ids[0])
        if self._is_another_user and self._plan.profile.has_lasting_home:
            raise ProfileError(
                "of an image's users only root can have a home that lasts; "
                "use --root in place of --as, or add --home private"
            )

    def login(self, user: str | None) -> Login:
        """By the files as they are now, since a package may have added the user."""
        given = user or self._plan.profile.image_user
        if given == "image":
            given = self._image.user
        if not given:
            return Login(None, {})
        found = accounts.resolve(given, self._text("/etc/passwd"), self._text("/etc/group"))
        maps, profile = self._tools.id_maps, self._plan.profile
        if lack := self._plan.facts.get(subordinate.Lack):
            if found.uid or found.gid:
                raise ProfileError(f"cannot act as {given}: {lack}")
        elif maps and max(found.uid, *found.groups) > maps.ids:
            raise ProfileError(f"cannot act as {given}: the jail has no id above {maps.ids}")
        is_chosen = "HOME" in (*dict(self._image.env), *dict(profile.env_set), *profile.env_keep)
        stays = is_chosen or (profile.has_lasting_home and not found.uid)
        variables = {} if stays else {"HOME": found.home}
        return Login((found.uid, found.gid, found.groups) if maps else None, variables)

    def _text(self, path: str) -> str:
        try:
            fd = self._launcher.call(OpenFile(path, "read"))[1][0]
        except OSError:
            return ""
        with open(fd, "rb") as file:
            return os.fsdecode(file.read(_LARGEST_FILE))

    def _look_for_apts_mark(self) -> None:
        """By descriptor, since another part may close the jail before `review`."""
        if self._shm is not None:
            name = os.path.basename(DPKG_HAS_RUN)
            self._has_apt_run |= os.access(name, os.F_OK, dir_fd=self._shm, follow_symlinks=False)

    def review(self, finished: Finished, mark: int) -> None:
        lack = self._plan.facts.get(subordinate.Lack)
        if lack and finished.ending.exit_code and _NEEDED_A_USER.search(finished.output[1][-4096:]):
            finished.warnings.append(f"root is this jail's only user, as {lack}")
        self._look_for_apts_mark()
        if self._has_apt_run and not self._has_warned_of_apt:
            self._has_warned_of_apt = True
            finished.warnings.append(
                f"apt gave root any file that a package meant for another user, as {lack}"
            )
        is_denied = finished.ending.exit_code and _DENIED.search(finished.output[1][-4096:])
        if is_denied and self._is_another_user and self._plan.profile.has_host_workspace:
            finished.warnings.append(
                "to the image's other users your workspace is root's; "
                "leave out --as, or work on a copy in the image"
            )
        if self._loan and finished.close_jail:
            finished.close_jail()
            finished.warnings += self._warnings

    def close(self) -> None:
        self._look_for_apts_mark()
        if (shm := self._shm) is not None:
            self._shm = None
            os.close(shm)
        if self._loan:
            self._loan.release()
            try:
                reclaiming.sweep(self._state_dir, self._tools)
            except (JailError, OSError) as error:
                problem = f"files of the jail's other users are left in its stage or home: {error}"
                self._warnings.append(f"{problem}; `jail prune` tries again")
