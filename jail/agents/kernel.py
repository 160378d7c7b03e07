"""The host's end of a Jupyter kernel in the jail. No wait here outlasts its deadline."""

import contextlib
import importlib.resources
import json
import math
import os
import select
import signal
import sys
import time
from collections.abc import Callable

from jail import Jail
from jail.agents.cell import Cell, Garbled
from jail.result import Denial, Result

# Without the current directory, where a file named json.py or zmq.py would be taken for ours.
_PLAIN_PATH = "import sys; sys.path[:] = filter(None, sys.path); "
_PROBE = _PLAIN_PATH + "import importlib.util as u; u.find_spec('ipykernel').name; import zmq"
_BOOT = _PLAIN_PATH + "import json; exec(json.loads(input()))  # The kernel of run_python"
_PROBE_PATIENCE = 20.0
_POLL_MS = 100
_CHUNK = 1 << 16
_INTERRUPTS = 2  # One that comes just before the cell starts is ignored.
_TIME_TO_STOP = 2.0


def find_python(jail: Jail) -> str | None:
    """The first Python that the jail may run and that can load ipykernel there."""
    patience = min(jail.profile.timeout or math.inf, _PROBE_PATIENCE)
    ours = [os.path.join(jail.workspace, name, "bin/python") for name in (".venv", "venv")]
    for python in dict.fromkeys(filter(None, [*ours, sys.executable, "python3"])):
        allowed = jail.why("exec", python).allowed
        if allowed and jail.run([python, "-c", _PROBE], timeout=patience).exit_code == 0:
            return python
    return None


class Kernel:
    def __init__(self, jail: Jail, python: str) -> None:
        source = importlib.resources.files(__package__).joinpath("kernel_inside.py").read_text()
        self._process = jail.spawn([python, "-c", _BOOT], timeout="none")  # Each cell has one.
        self._unsent = b""
        os.set_blocking(self._process.stdin.fileno(), False)
        self._queue(source)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def refusals(self) -> tuple[Denial, ...]:
        """The system calls that it has been refused. Each is reported once, so not by cell."""
        return tuple(self._process.refused)

    def submit(self, cell: Cell, code: str) -> None:
        self._queue({"cell": cell.number, "code": code})

    def _queue(self, message: object) -> None:
        self._unsent += json.dumps(message).encode() + b"\n"

    def follow(self, cell: Cell, seconds: float | None, is_cancelled: Callable[[], bool]) -> bool:
        """Collect output. False if time ran out first; raises EOFError or Garbled if it broke."""
        deadline = time.monotonic() + (seconds or math.inf)
        while not cell.done and not is_cancelled() and time.monotonic() < deadline:
            alive = self.alive  # Asked first, so that its last words are still read.
            if not self._exchange(cell) and not alive:
                raise EOFError
        return cell.done

    def _exchange(self, cell: Cell) -> bool:
        """Whether anything was read."""
        stdin, stdout = self._process.stdin.fileno(), self._process.stdout.fileno()
        poll = select.poll()
        poll.register(stdout, select.POLLIN)
        if self._unsent:
            poll.register(stdin, select.POLLOUT)
        ready = dict(poll.poll(_POLL_MS))
        if stdout in ready:
            if not (data := os.read(stdout, _CHUNK)):
                raise EOFError
            cell.feed(data)
        elif stdin in ready:
            try:
                self._unsent = self._unsent[os.write(stdin, self._unsent[:_CHUNK]) :]
            except BlockingIOError:
                pass
            except BrokenPipeError:
                raise EOFError from None
        return stdout in ready

    def interrupt(self, cell: Cell) -> bool:
        """As Ctrl-C. Whether the cell then ended."""
        for _ in range(_INTERRUPTS):
            self._process.send_signal(signal.SIGINT)
            with contextlib.suppress(EOFError, Garbled):
                if self.follow(cell, _TIME_TO_STOP, lambda: False):
                    return True
        return False

    def close(self, patience: float = 0) -> Result[bytes] | None:
        """End it with all that it started. With `patience`, it may first end in its own way."""
        with contextlib.suppress(TimeoutError):
            self._process.wait(patience)
        self._process.close()
        return self._process.result
