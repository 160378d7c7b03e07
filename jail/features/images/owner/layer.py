"""The writable layer of an open jail, and making images of it for snapshots and forks."""

import contextlib
import dataclasses
import os
import pickle
import threading

from jail import interrupts
from jail.errors import JailError, ProfileError, host_failures
from jail.features.images import calling, messages
from jail.features.images.owner import plain
from jail.features.images.storage import changes, copying, rights, writable
from jail.features.images.storage.changes import Hold
from jail.features.images.storage.store import Image
from jail.linux.descriptors import poller
from jail.linux.opener import Opener
from jail.owner.launcher import Launcher
from jail.owner.part import Opening, Part
from jail.policy.options import Hooks, Request
from jail.protocol.message import Message
from jail.protocol.spec import Supplied

# What fits in overlayfs's option, for an image and for a scratch workspace alone.
MOST_LAYERS, _MOST_OF_A_WORKSPACE = 52, 12
_MERGED_AT_ONCE = 10


class OpenLayer(Part):
    """It keeps the image in the store until `close`."""

    def __init__(self, opening: Opening) -> None:
        plan, self._asked, self._log = opening.plan, opening.asked, opening.log
        self._state_dir, self._opener = plan.host.resolve(plan.host.state_dir).path, Opener()
        self._copying = threading.Lock()  # Held during a snapshot, for which new commands wait.
        self._last_copy: Hold | None = None  # Forks share it for as long as nothing changes.
        self._fingerprint: str | None = None  # Of `upper`, when that copy was made.
        image = plan.facts.get(Image)
        self._hold = Hold(self._state_dir, image) if image else None
        self._id_maps = plan.spec.id_maps
        self._is_root_alone = plan.spec.syscalls.root and not self._id_maps
        self._root: rights.Root | None = None  # The jail's own namespace serves.
        needs_plain = image and image.ids and not self._id_maps
        self._plain = plain.layer_of(self._state_dir, image) if image and needs_plain else None
        has_users = self._id_maps is not None
        self._directory, self._lock = writable.create(self._state_dir, opening.jail_id, has_users)
        if account := plan.spec.account:
            os.chown(f"{self._directory}/upper", *account[:2])

    def supply(self, supplied: Supplied) -> Supplied:
        return supplied._replace(layer_directory=self._directory, plain_layer=self._plain)

    def start(self, launcher: Launcher) -> None:
        self._launcher = launcher
        if self._id_maps:
            self._root = rights.Root(os.open(f"/proc/{launcher.init_pid}/ns/user", os.O_RDONLY))

    def hand_over(self, asked: Request) -> None:
        self._asked = asked

    def before_use(self, last: bool) -> None:
        if self._opener.is_this_process:
            with self._copying:  # Nothing new may begin while the jail is paused.
                pass

    def answer(self, request: Message) -> tuple[Message, list[int]] | None:
        if isinstance(request, messages.Snapshot):
            with self._image(request.name) as hold:
                self._log.write("snapshot", "low", "made", request.name, digest=hold.image.digest)
                return messages.SnapshotMade(tuple(hold.image)), []
        if isinstance(request, messages.Fork):
            if self._asked.user is not None:
                raise ProfileError(
                    "cannot fork a jail that runs as another user; run jail as that user"
                )
            with self._image(None) as hold:
                self._log.write("fork", "low", "made", hold.image.digest)
                return _fork_of(self._asked, hold.image.digest), [hold.share()]
        return None

    def _image(self, name: str | None) -> Hold:
        """A new hold on an image of the jail's files as they are now."""
        with self._copying, host_failures("copy the jail's files"):
            with changes.work_directory(self._state_dir) as work:
                image = self._bring_up_to_date(work)
            hold = changes.add_stored(self._state_dir, image, name)
        assert hold is not None, "the jail holds its layers"
        return hold

    def _bring_up_to_date(self, work: str) -> Image:
        parent = self._hold.image if self._hold else None
        below, copy = parent.layers if parent else (), f"{work}/copy"
        seen = (self._plain, *below) if self._plain else below
        request = messages.CopyLayer(f"{self._directory}/upper", seen, copy, self._fingerprint)
        copied = self._ask_for_copy(request)
        if copied.is_empty and parent:
            return parent
        if copied.is_empty:
            os.mkdir(copy, 0o755)
        elif not copied.is_new:
            assert self._last_copy is not None
            return self._last_copy.image
        most = MOST_LAYERS if self._asked.profile.image else _MOST_OF_A_WORKSPACE
        if parent and len(below) >= most:
            newest, kept = below[:_MERGED_AT_ONCE], below[_MERGED_AT_ONCE:]
            calling.call(copying.merge, [copy, *newest], kept, f"{work}/merged")
            copy, parent = f"{work}/merged", parent._replace(layers=kept)
        if parent and self._id_maps:
            parent = parent._replace(ids=self._id_maps.ranges)
        elif parent and self._is_root_alone:
            parent = parent._replace(lost_owners=True)  # apt may have given root others' files.
        older, self._last_copy = self._last_copy, changes.add(self._state_dir, copy, parent, None)
        self._fingerprint = copied.fingerprint
        if older:
            older.release()
        return self._last_copy.image

    def _ask_for_copy(self, request: messages.CopyLayer) -> messages.LayerCopied:
        with self._launcher.ask_helper("images.server.helper.LayerHelper", request) as helper:
            interrupts.wait(poller(helper), None)
            answer, _ = helper.receive()
        if not self._launcher.alive:
            raise self._launcher.ended_error()
        if isinstance(answer, messages.LayerCopied):
            return answer
        died = "the copying process died"
        reason = answer.reason if isinstance(answer, messages.LayerNotCopied) else died
        raise JailError(f"cannot copy the jail's files: {reason}")

    def close(self) -> None:
        with contextlib.suppress(OSError):  # The next sweep tries again.
            writable.delete(self._directory, self._lock, self._root)
            writable.sweep(self._state_dir)
        if self._root:
            os.close(self._root.fd)
        for hold in filter(None, [self._last_copy, self._hold]):
            hold.release()


def _fork_of(asked: Request, digest: str) -> messages.ForkPrepared:
    """The request that opens a fork on the image `digest`."""
    profile = asked.profile
    shared = [*profile.writable, *(mount for mount in profile.mounts if mount.endswith(":rw"))]
    if profile.has_lasting_home:
        shared.append(f"the home {profile.home}")
    warnings = [f"a fork writes to {what} together with its parent" for what in shared]
    # The parent has the host's ports, so the fork takes free ones.
    publish = tuple(f"0:{inside}" for _, inside in profile.published_ports)
    asked = asked._replace(
        profile=dataclasses.replace(profile, publish=publish, image=profile.image and digest),
        scratch_from=None if profile.image else digest,
        hooks=Hooks(agent_id=asked.hooks.agent_id, task_id=asked.hooks.task_id),
    )
    return messages.ForkPrepared(pickle.dumps(asked), warnings)
