"""`Interpreter`: cells in one Jupyter kernel in a jail, each recorded before it runs."""

import contextvars
import inspect
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from jail import Cancellation, Denial, Jail, Result
from jail.agents import tool
from jail.agents.cell import Cell, Event, Garbled, uncoloured
from jail.agents.execution import CellError, Execution, RichResult
from jail.agents.kernel import Kernel, find_python
from jail.errors import ProfileError, SetupError
from jail.result import Status

MAX_OUTPUT = 1 << 20
_TIME_TO_START = 60.0
_LOST = "Its variables are lost, and the next call starts a new one."
_NO_PYTHON = (
    "the jail may run no Python that has ipykernel: pip install 'agent-jail[python]', and grant "
    "that environment with read=[...], or with allow_exec=[...] under a program allowlist"
)
# The interpreters whose callbacks we are inside. Tasks that a callback starts inherit it.
_calling: contextvars.ContextVar[tuple["_Run", ...]] = contextvars.ContextVar("runs", default=())


class _Ending(NamedTuple):
    status: Status
    exit_code: int
    cause: str = ""  # The name of the error, if the cell did not run to its own end.
    note: str = ""
    denials: tuple[Denial, ...] = ()


class _Run:
    """One call of `run_code`: its callbacks, and the reasons to give it up."""

    def __init__(self, callbacks: Mapping[Event, Any], cancel: Cancellation | None) -> None:
        for event, callback in callbacks.items():
            if callback is not None and not callable(callback):
                raise TypeError(f"on_{event} must be a function")
            if inspect.iscoroutinefunction(callback):
                raise TypeError(f"on_{event} is an async function, which needs AsyncInterpreter")
        self._callbacks, self._cancel = callbacks, cancel
        self.deadline, self.is_closed = math.inf, False
        self.failure: Exception | None = None

    def is_cancelled(self) -> bool:
        cancelled = self._cancel is not None and self._cancel.cancelled
        return cancelled or self.is_closed or self.failure is not None

    def tell(self, event: Event, what: object) -> None:
        """A cell that is to be stopped must not wait for a backlog of slow callbacks."""
        callback = self._callbacks[event]
        if callback is None or self.is_cancelled() or time.monotonic() > self.deadline:
            return
        token = _calling.set((*_calling.get(), self))
        try:
            callback(what)
        except Exception as error:
            self.failure = error
        finally:
            _calling.reset(token)


class Interpreter:
    """Python whose variables last from cell to cell. Safe to share between threads.

    The kernel starts with the first cell, on `python` or else the first Python in the jail that
    has ipykernel. Cells run one at a time. Each text keeps at most `max_output` bytes.
    """

    def __init__(
        self, jail: Jail, *, python: str | None = None, max_output: int = MAX_OUTPUT
    ) -> None:
        if not isinstance(jail, Jail):
            raise TypeError("an Interpreter needs an open Jail; for asyncio, use AsyncInterpreter")
        if type(max_output) is not int or max_output < 1:
            raise ProfileError("max_output: must be a whole number above 0")
        self._jail, self._python = jail, python
        self._cap = min(jail.profile.max_output or max_output, max_output)
        self._kernel: Kernel | None = None
        self._runs: set[_Run] = set()  # The one that is running, and those that wait their turn.
        self._turn, self._count = threading.Lock(), 0

    def run_code(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_stdout: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        on_result: Callable[[RichResult], object] | None = None,
        cancel: Cancellation | None = None,
    ) -> Execution:
        """Run one cell. What goes wrong in it is in `Execution.error`, and is not raised.

        `timeout` is in seconds: by default the profile's, and math.inf for none. If a callback
        raises, the cell is interrupted and the exception is raised here.
        """
        if not isinstance(code, str):
            raise TypeError("code must be a string")
        if timeout is not None and not (type(timeout) in (int, float) and timeout > 0):
            raise ProfileError("timeout: must be a number of seconds above 0")
        self._refuse_inside_callback()
        run = _Run({"stdout": on_stdout, "stderr": on_stderr, "result": on_result}, cancel)
        self._runs.add(run)
        try:
            with self._turn:
                execution = self._run(code, timeout or self._jail.profile.timeout, run)
        finally:
            self._runs.discard(run)
        if run.failure:
            raise run.failure
        return execution

    def close(self) -> None:
        """Cancel the cells in progress and end the kernel. A later cell starts a new one."""
        self._refuse_inside_callback()
        for run in self._runs.copy():
            run.is_closed = True
        with self._turn:
            self._discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _refuse_inside_callback(self) -> None:
        if self._runs.intersection(_calling.get()):
            raise RuntimeError("a callback cannot use its own interpreter, which is waiting for it")

    def _discard(self, patience: float = 0) -> Result[bytes] | None:
        kernel, self._kernel = self._kernel, None
        return kernel.close(patience) if kernel else None

    def _run(self, code: str, seconds: float | None, run: _Run) -> Execution:
        self._python = self._python or find_python(self._jail)
        if self._python is None:
            raise SetupError(_NO_PYTHON)
        record = self._jail.record_cell(code)
        try:
            if self._kernel is not None and not self._kernel.alive:
                self._discard()
            is_restarted = self._kernel is None and self._count > 0
            cell, ending = self._execute(self._python, code, seconds, run)
        except BaseException:
            self._discard()  # The cell would run on with nobody to time it.
            record.end("signaled", 137, "", "")
            raise
        error, output = cell.error(), cell.text("output")
        traceback = error.traceback if error else ""
        recorded = record.end(ending.status, ending.exit_code, uncoloured(output), traceback)
        return Execution(
            value=cell.value,
            stdout=cell.text("stdout"),
            stderr=cell.text("stderr"),
            output=output,
            error=CellError(ending.cause, ending.note, traceback) if ending.cause else error,
            results=tuple(cell.results),
            truncated=cell.truncated(),
            left_out=cell.figure_notes(),
            status=ending.status,
            exit_code=ending.exit_code,
            duration=recorded.duration,
            note=ending.note,
            restarted=is_restarted,
            denials=[*ending.denials, *recorded.denials],
            hints=recorded.hints,
            warnings=recorded.warnings,
            id=recorded.id,
        )

    def _execute(
        self, python: str, code: str, seconds: float | None, run: _Run
    ) -> tuple[Cell, _Ending]:
        cell, cancelled = Cell(0, self._cap), _Ending("signaled", 130, "Cancelled", "Cancelled.")
        if run.is_cancelled():
            return cell, cancelled
        try:
            if self._kernel is None:
                self._kernel = Kernel(self._jail, python)
                if not self._kernel.follow(cell, _TIME_TO_START, run.is_cancelled):
                    self._discard()
                    late = _Ending("timeout", 124, "Timeout", "The kernel did not start in time.")
                    return cell, cancelled if run.is_cancelled() else late
            self._count += 1
            cell = Cell(self._count, self._cap, run.tell)
            run.deadline = time.monotonic() + (seconds or math.inf)
            self._kernel.submit(cell, code)
            if not self._kernel.follow(cell, seconds, run.is_cancelled):
                return cell, self._stop(self._kernel, cell, None if run.is_cancelled() else seconds)
            barred = "Operation not permitted" in cell.text("traceback")
            denials = self._kernel.refusals() if barred else ()
            return cell, _Ending("exited", int(cell.failed), denials=denials)
        except Garbled:
            self._discard()
            note = f"The kernel sent a malformed reply and was stopped. {_LOST}"
            return cell, _Ending("signaled", 137, "KernelEnded", note)
        except EOFError:
            result = self._discard(patience=1)
            assert result is not None, "closing a process waits for it"
            note = f"The kernel ended with exit code {result.exit_code}. {_LOST}"
            denials = tuple(denial for denial in result.denials if denial.kind != "network")
            return cell, _Ending(result.status, result.exit_code, "KernelEnded", note, denials)

    def _stop(self, kernel: Kernel, cell: Cell, seconds: float | None) -> _Ending:
        if kernel.interrupt(cell):
            how = "The cell was interrupted, and variables are kept."
        else:
            self._discard()
            how = f"The cell ignored an interrupt, so the kernel was stopped. {_LOST}"
        if seconds is None:
            return _Ending("signaled", 130, "Cancelled", f"Cancelled. {how}")
        why = tool.timed_out(seconds, self._jail.profile.timeout)
        return _Ending("timeout", 124, "Timeout", f"{why} {how}")
