"""Starting a named jail's owner as a process that outlives its starter."""

import contextlib
import os
import pickle

from jail import interrupts
from jail.errors import ProfileError, SetupError, host_failures
from jail.features.named.client.remote import error_of, failed
from jail.linux.descriptors import poller
from jail.owner import forkserver
from jail.plan import new_python
from jail.policy.options import Request
from jail.protocol.channel import Channel
from jail.protocol.client import Failed
from jail.protocol.message import Message

# What an owner may import, beyond the fork server's libraries.
_LIBRARIES = ("h11", "pathspec", "cryptography", "_cffi_backend")


class StartNamed(Message):
    request: bytes  # Pickled.
    idle: float | None


class NamedReady(Message):
    id: str
    warnings: list[str]


def refuse_functions(asked: Request) -> None:
    if asked.hooks.ask or asked.hooks.confirm or asked.hooks.on_alert or asked.hooks.on_record:
        raise ProfileError(
            "a named jail outlives this process, so it cannot call its functions: leave out "
            "confirm, on_alert and on_record (`jail audit show --follow` shows its records), "
            "and give ask=True to have `jail exec` ask on its terminal"
        )


def start(asked: Request, idle: float | None) -> NamedReady:
    """Returns once clients can connect. Call `refuse_functions` first."""
    with interrupts.deferred(), host_failures("start the jail's owner"):
        near, far = Channel.pair()
        with near:
            with far:
                pid = _spawn(far.fileno())
            with contextlib.suppress(ChildProcessError):  # The caller ignores SIGCHLD.
                os.waitpid(pid, 0)  # It forks at once, so that the owner is nobody's child.
            with contextlib.suppress(ConnectionError):
                near.send(StartNamed(pickle.dumps(asked), idle))
            interrupts.wait(poller(near), None)
            answer, _ = near.receive()
    if isinstance(answer, Failed):
        raise error_of(answer)
    if not isinstance(answer, NamedReady):
        raise SetupError("the jail's owner died as it started; `jail start --foreground` shows why")
    return answer


def _spawn(fd: int) -> int:
    """The owner has the caller's environment, from which it makes the plan."""

    argv = new_python.command("jail.features.named.owner.starting", "be_owner(3)", _LIBRARIES)
    env = dict(os.environ)
    if "LD_LIBRARY_PATH" in env:
        env["LD_LIBRARY_PATH"] = new_python.library_path()
    return os.posix_spawn(argv[0], argv, env, file_actions=[(os.POSIX_SPAWN_DUP2, fd, 3)])


def be_owner(fd: int) -> None:
    """The first code of the new process. Never returns."""
    from jail.linux import forks, privileges, rlimits

    if os.fork():
        os._exit(0)
    forks.detach(fd)
    forkserver.start_by_fork()
    rlimits.raise_open_files()  # An owner holds a few descriptors for each client.
    from jail.features.named.owner import serving

    privileges.set_name("jail-owner")
    starter = Channel.adopt(3)
    try:
        request, _ = starter.receive()
        assert isinstance(request, StartNamed)

        def on_ready(jail_id: str, warnings: list[str]) -> None:
            with starter:  # If the starter was interrupted this raises, and the jail ends.
                starter.send(NamedReady(jail_id, warnings))

        serving.serve(pickle.loads(request.request), request.idle, on_ready)
    except Exception as error:
        starter.offer(failed(error))
    finally:
        os._exit(0)
