"""A sandbox client for the OpenAI Agents SDK."""

import re
import uuid

from jail import AsyncJail, Jail
from jail.agents import adapting
from jail.errors import ProfileError

with adapting.extra("openai-agents", "agents"):
    from agents.sandbox import Manifest, snapshot
    from agents.sandbox.session import BaseSandboxClient, SandboxSession, SandboxSessionState

    from jail.agents.openai_session import Session, State, check, is_scratch

__all__ = ["JailSandboxClient"]

_Snapshot = snapshot.SnapshotSpec | snapshot.SnapshotBase | None
_Store = snapshot.SnapshotSpec
_NOT_SCRATCH = (
    "a host's workspace is not snapshotted, since restoring would empty it; "
    "to review it use stage=True, and for snapshots scratch=True"
)
# The runner passes a local one unasked, so that cannot be an error.
_DISPENSABLE = snapshot.LocalSnapshotSpec | None


class JailSandboxClient(BaseSandboxClient[None]):
    """Serves a SandboxAgent's sessions from an open jail, which stays the caller's to close."""

    backend_id = "jail"
    supports_default_options = True

    def __init__(self, jail: Jail | AsyncJail, *, snapshots: _Store | None = None) -> None:
        """With `snapshots`, a session stores its workspace there, and resumes from it."""
        self._jail, _ = adapting.both(jail)
        self._store = snapshots
        if not isinstance(snapshots, _Store | None):
            raise TypeError("snapshots must be a SnapshotSpec, such as a LocalSnapshotSpec")
        if snapshots is not None:
            _check_restorable(self._jail)

    async def create(
        self, *, snapshot: _Snapshot = None, manifest: Manifest | None = None, options: None = None
    ) -> SandboxSession:
        if options is not None:
            raise ProfileError("JailSandboxClient takes no options; give them to the jail")
        manifest = manifest or Manifest()
        if manifest.root == Manifest().root:
            manifest = manifest.model_copy(update={"root": self._jail.workspace})
        return self._open(State(manifest=manifest, snapshot=self._first_snapshot(snapshot)))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Saved state picks a snapshot by its id, but never the store, a profile or a host path."""
        if not isinstance(state, State):
            raise TypeError(f"cannot resume a session of type {state.type!r} in a jail")
        had_snapshot = not isinstance(state.snapshot, snapshot.NoopSnapshot)
        if had_snapshot and self._store is None and is_scratch(self._jail):
            raise ProfileError("the session has a snapshot; give JailSandboxClient its snapshots=")
        return self._open(state.model_copy(update={"snapshot": self._snapshot(state.snapshot.id)}))

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """Ends the session. The jail and its workspace are the caller's, and stay."""
        await session.shutdown()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, State)

    def _open(self, state: State) -> SandboxSession:
        check(state.manifest, self._jail)
        state.exposed_ports = tuple(self._jail.published)
        return self._wrap_session(Session(self._jail, state))

    def _first_snapshot(self, asked: _Snapshot) -> snapshot.SnapshotBase:
        if isinstance(asked, snapshot.NoopSnapshot | snapshot.NoopSnapshotSpec):
            return snapshot.NoopSnapshot(id=uuid.uuid4().hex)
        if isinstance(asked, _DISPENSABLE) or asked == self._store:
            return self._snapshot(uuid.uuid4().hex)
        if isinstance(asked, snapshot.SnapshotBase) and asked == self._snapshot(asked.id):
            return asked
        if is_scratch(self._jail):
            raise ProfileError("give that snapshot's store to JailSandboxClient, as snapshots=")
        raise ProfileError(_NOT_SCRATCH)

    def _snapshot(self, name: str) -> snapshot.SnapshotBase:
        if self._store is None:
            return snapshot.NoopSnapshot(id=uuid.uuid4().hex)
        if not re.fullmatch(r"\w[\w.-]{0,199}", name, re.ASCII):
            raise ProfileError(f"{name!r:.80} cannot be a snapshot's id")
        return self._store.build(name)


def _check_restorable(jail: Jail) -> None:
    """Restoring deletes all below the workspace and unpacks hostile data, so no host file may
    be within its reach."""
    if not is_scratch(jail):
        raise ProfileError(_NOT_SCRATCH)
    profile = jail.profile
    if (
        profile.writable
        or profile.has_lasting_home
        or any(m.endswith(":rw") for m in profile.mounts)
    ):
        raise ProfileError("snapshots need a jail with no writable grant and no lasting home")
    if jail.workspace == "/":
        raise ProfileError("snapshots need an image whose working directory is not /")
