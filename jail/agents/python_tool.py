"""`run_python`: cells in one kernel, each recorded before it runs."""

import threading
from typing import NamedTuple

from jail import Cancellation, Denial, Jail, Result
from jail.agents import reply, tool
from jail.agents.cell import Cell, Garbled
from jail.agents.kernel import Kernel
from jail.agents.reply import Reply
from jail.agents.tool import Arguments, BadCall, Tool
from jail.result import Status

MAX_CODE = 100_000
_TIME_TO_START = 60.0
_LOST = "Its variables are lost, and the next call starts a new one."
_DESCRIPTION = (
    "Run Python in a Jupyter kernel in the sandbox. Variables persist between calls. Returns what "
    "it prints, the value of its last expression, any error, and matplotlib figures as images."
)


class Ending(NamedTuple):
    status: Status
    exit_code: int
    note: str = ""
    denials: tuple[Denial, ...] = ()


class Interpreter:
    """The kernel starts with the first cell. Cells run one at a time."""

    def __init__(self, jail: Jail, python: str, room: int) -> None:
        self._jail, self._python, self._room = jail, python, room
        self._cap = min(jail.profile.max_output or 8 * room, 8 * room)
        self._kernel: Kernel | None = None
        self._lock, self._count = threading.Lock(), 0

    def tool(self) -> Tool:
        parameters = {
            "code": tool.string("The code of one cell."),
            "timeout": tool.timeout_parameter(self._jail.profile.timeout),
        }
        return Tool("run_python", _DESCRIPTION, parameters, ("code",), self._perform)

    def close(self) -> None:
        with self._lock:
            self._discard()

    def _discard(self, patience: float = 0) -> Result[bytes] | None:
        kernel, self._kernel = self._kernel, None
        return kernel.close(patience) if kernel else None

    def _perform(self, arguments: Arguments, cancel: Cancellation) -> Reply:
        if len(code := arguments["code"]) > MAX_CODE:
            raise BadCall(f"code is longer than {MAX_CODE} characters")
        with self._lock:
            if cancel.cancelled:
                return Reply("Cancelled.", True)
            try:
                return self._run(code, tool.timeout(arguments, self._jail.profile.timeout), cancel)
            except KeyboardInterrupt:
                self._discard()  # The cell would run on with nobody to time it.
                raise

    def _run(self, code: str, seconds: float | None, cancel: Cancellation) -> Reply:
        record = self._jail.record_cell(code)
        died = self._kernel is not None and not self._kernel.alive and self._discard()
        cell, ending = self._execute(code, seconds, cancel)
        error = cell.shown("error", self._room // 2)
        output = cell.shown("text", self._room - len(error))
        recorded = record.end(ending.status, ending.exit_code, output, error)
        denials = [*ending.denials, *recorded.denials]
        text = reply.lines(
            "The kernel had ended, so earlier variables are lost." if died else "",
            output,
            error,
            cell.figure_notes(),
            ending.note,
            reply.explanation(denials, ending.exit_code != 0, recorded.hints),
        )
        nothing = "[no text output]" if cell.images else "[no output]"
        return Reply(text or nothing, ending.exit_code != 0, tuple(cell.images))

    def _execute(
        self, code: str, seconds: float | None, cancel: Cancellation
    ) -> tuple[Cell, Ending]:
        cell = Cell(0, self._cap)
        try:
            if self._kernel is None:
                self._kernel = Kernel(self._jail, self._python)
                if not self._kernel.follow(cell, _TIME_TO_START, cancel):
                    self._discard()
                    return cell, Ending("timeout", 124, "The kernel did not start in time.")
            self._count += 1
            cell = Cell(self._count, self._cap)
            self._kernel.submit(cell, code)
            if self._kernel.follow(cell, seconds, cancel):
                barred = "Operation not permitted" in cell.shown("error", self._room)
                denials = self._kernel.refusals() if barred else ()
                return cell, Ending("exited", int(cell.failed), denials=denials)
            return cell, self._stop(self._kernel, cell, None if cancel.cancelled else seconds)
        except Garbled:
            self._discard()
            note = f"The kernel sent a malformed reply and was stopped. {_LOST}"
            return cell, Ending("signaled", 137, note)
        except EOFError:
            result = self._discard(patience=1)
            assert result is not None, "closing a process waits for it"
            note = f"The kernel ended with exit code {result.exit_code}. {_LOST}"
            denials = tuple(denial for denial in result.denials if denial.kind != "network")
            return cell, Ending(result.status, result.exit_code, note, denials)

    def _stop(self, kernel: Kernel, cell: Cell, seconds: float | None) -> Ending:
        if kernel.interrupt(cell):
            how = "The cell was interrupted, and variables are kept."
        else:
            self._discard()
            how = f"The cell ignored an interrupt, so the kernel was stopped. {_LOST}"
        if seconds is None:
            return Ending("signaled", 130, f"Cancelled. {how}")
        why = tool.timed_out(seconds, self._jail.profile.timeout)
        return Ending("timeout", 124, f"{why} {how}")
