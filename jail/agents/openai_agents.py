"""A sandbox client for the OpenAI Agents SDK."""

import uuid

from jail import AsyncJail, Jail
from jail.agents import adapting
from jail.errors import ProfileError

with adapting.extra("openai-agents", "agents"):
    from agents.sandbox import Manifest, snapshot
    from agents.sandbox.session import BaseSandboxClient, SandboxSession, SandboxSessionState

    from jail.agents.openai_session import Session, State, check

__all__ = ["JailSandboxClient"]

_Snapshot = snapshot.SnapshotSpec | snapshot.SnapshotBase | None
# The runner passes a local one unasked, so that cannot be an error.
_DISPENSABLE = snapshot.NoopSnapshot | snapshot.NoopSnapshotSpec | snapshot.LocalSnapshotSpec | None


class JailSandboxClient(BaseSandboxClient[None]):
    """Serves a SandboxAgent's sessions from an open jail, which stays the caller's to close."""

    backend_id = "jail"
    supports_default_options = True

    def __init__(self, jail: Jail | AsyncJail) -> None:
        self._jail, _ = adapting.both(jail)

    async def create(
        self, *, snapshot: _Snapshot = None, manifest: Manifest | None = None, options: None = None
    ) -> SandboxSession:
        if options is not None:
            raise ProfileError("JailSandboxClient takes no options; give them to the jail")
        if not isinstance(snapshot, _DISPENSABLE):
            raise ProfileError(
                "a jail's workspace is not snapshotted; to review it, use stage=True"
            )
        manifest = manifest or Manifest()
        if manifest.root == Manifest().root:
            manifest = manifest.model_copy(update={"root": self._jail.workspace})
        return self._open(State(manifest=manifest, snapshot=_no_snapshot()))

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """Saved state names no profile and no host path, so a forged one gains nothing."""
        if not isinstance(state, State):
            raise TypeError(f"cannot resume a session of type {state.type!r} in a jail")
        return self._open(state.model_copy(update={"snapshot": _no_snapshot()}))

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


def _no_snapshot() -> snapshot.NoopSnapshot:
    """To restore one, the SDK first empties the workspace, which here is someone's project."""
    return snapshot.NoopSnapshot(id=uuid.uuid4().hex)
