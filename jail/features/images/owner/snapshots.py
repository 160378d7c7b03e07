"""Making images of an open jail's files, for snapshots and forks."""

import dataclasses
import os
import select
from typing import TYPE_CHECKING

from jail import interrupts
from jail.errors import JailError, ProfileError, host_failures
from jail.features.images.storage import changes, copying, store
from jail.features.images.storage.store import Hold, Image
from jail.policy.options import Hooks, Request
from jail.protocol.launcher import CopyLayer, LayerCopied, LayerNotCopied

if TYPE_CHECKING:
    from jail.features.images.owner.layer import OpenLayer
    from jail.owner.owner import Owner

MOST_LAYERS = 12  # What fits in overlayfs's option. Each also costs every look-up a little.


def snapshot(owner: "Owner", name: str) -> Image:
    store.checked_name(name)
    if owner.plan.image is None:
        raise ProfileError(
            "only a jail that runs on an image has a root to snapshot; open it with --image"
        )
    with _image_of(owner, name) as hold:
        owner.audit.write("snapshot", "low", "made", name, digest=hold.image.digest)
        return hold.image


def fork(owner: "Owner") -> tuple[Request, list[str], int]:
    """The request that opens a fork, warnings, and a descriptor that keeps its image meanwhile."""
    _refuse_fork(owner)
    asked, profile = owner.asked, owner.asked.profile
    hold = _image_of(owner, None)
    try:
        owner.audit.write("fork", "low", "made", hold.image.digest)
    except BaseException:
        hold.release()
        raise
    if owner.plan.image:
        asked = asked._replace(profile=dataclasses.replace(profile, image=hold.image.digest))
    else:
        asked = asked._replace(scratch_from=hold.image.digest)
    shared = [*profile.write, *(mount for mount in profile.mounts if mount.endswith(":rw"))]
    if profile.has_lasting_home:
        shared.append(f"the home {profile.home}")
    warnings = [f"a fork writes to {what} together with its parent" for what in shared]
    if profile.publish:  # The parent has the host's ports, so the fork takes free ones.
        publish = tuple(f"0:{inside}" for _, inside in profile.published_ports)
        asked = asked._replace(profile=dataclasses.replace(asked.profile, publish=publish))
    labels = Hooks(agent_id=asked.hooks.agent_id, task_id=asked.hooks.task_id)
    return asked._replace(hooks=labels), warnings, hold.fd


def _refuse_fork(owner: "Owner") -> None:
    advice = "use scratch=True, and upload the files or grant them with mount="
    mode = owner.plan.profile.workspace_mode
    if mode == "write":
        raise ProfileError(
            f"cannot fork: both jails would write to the host's {owner.plan.workspace}; {advice}"
        )
    if mode == "stage":
        raise ProfileError(f"cannot fork: a stage belongs to one jail; {advice}")
    if owner.layer is None:
        raise ProfileError(f"cannot fork: the jail has no files of its own; {advice}")
    if owner.asked.user is not None:
        raise ProfileError("cannot fork a jail that runs as another user; run jail as that user")


def _image_of(owner: "Owner", name: str | None) -> Hold:
    """A new hold on an image of the jail's files as they are now."""
    layer = owner.layer
    assert layer is not None
    owner.prepare()
    with layer.copying, host_failures("copy the jail's files"):
        with changes.work_directory(layer.state_dir) as work:
            image = _bring_up_to_date(owner, layer, work)
        hold = changes.add_stored(layer.state_dir, image, name)
    assert hold is not None, "the layer holds its layers"
    return hold


def _bring_up_to_date(owner: "Owner", layer: "OpenLayer", work: str) -> Image:
    parent = layer.hold.image if layer.hold else None
    below, copy = parent.layers if parent else (), f"{work}/copy"
    request = CopyLayer(owner.launcher.init_pid, layer.upper, below, copy, layer.fingerprint)
    copied = _ask_for_copy(owner, request)
    if copied.is_empty and parent:
        return parent
    if copied.is_empty:
        os.mkdir(copy, 0o755)
    elif not copied.is_new:
        assert layer.last_copy is not None
        return layer.last_copy.image
    if parent and len(below) >= MOST_LAYERS:  # All but the bottom one, usually the largest by far.
        copying.merge([copy, *below[:-1]], below[-1:], f"{work}/merged")
        copy, parent = f"{work}/merged", parent._replace(layers=below[-1:])
    hold = changes.add(layer.state_dir, copy, parent, None)
    layer.keep_copy(hold, copied.fingerprint)
    return hold.image


def _ask_for_copy(owner: "Owner", request: CopyLayer) -> LayerCopied:
    with owner.launcher.ask_server(request) as helper:
        poll = select.poll()
        poll.register(helper, select.POLLIN)
        interrupts.wait(poll, None)
        answer, _ = helper.receive()
    if not owner.alive:
        raise owner.launcher.ended_error()
    if isinstance(answer, LayerCopied):
        return answer
    reason = answer.reason if isinstance(answer, LayerNotCopied) else "the copying process died"
    raise JailError(f"cannot copy the jail's files: {reason}")
