"""Joining a command to this process's standard streams and signals.

The command gets only pipes and a terminal of its own. Given the caller's real file, pipe,
socket or terminal, it could do more with that descriptor than read or write it.
"""

from __future__ import annotations

import _thread
import os
import select
import stat

from jail import interrupts
from jail.capture import Capture
from jail.client import pipes
from jail.client.driver import Cancellation, Pump, drive
from jail.errors import host_failures
from jail.linux.descriptors import close_all, poller, write_all
from jail.protocol.client import DiscardOutput, Suspended
from jail.terminal import console, keyboard

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal

    from jail.client.link import Command, Link
    from jail.protocol.client import Report, Run
    from jail.protocol.message import Message
    from jail.result import Result
    from jail.terminal.pty import Terminal
    from jail.terminal.stdin import Feeder
else:
    import _signal as signal  # `signal` imports enum, which `jail exec` has no time for.

_FORWARDED = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


class _Output:
    """Copies one stream out, in a thread so that a slow reader holds up no signal or timeout."""

    def __init__(self, source: int, sink: int | None, cap: int | None, is_capped: bool) -> None:
        self.source, self._sink, self._is_capped = source, sink, is_capped
        self.capture = Capture(cap)
        self.terminal: Terminal | None = None
        self.error: OSError | None = None
        self.is_open = True  # At the end, that means that a descendant still writes to it.
        self._running = _thread.allocate_lock()
        os.set_blocking(source, False)

    def start(self, ended: Cancellation) -> None:
        self._running.acquire()
        _thread.start_new_thread(self._copy, (ended,))

    def join(self) -> None:
        self._running.acquire()

    def _copy(self, ended: Cancellation) -> None:
        poll = poller(self.source, ended)
        try:
            while self.is_open and poll.poll() and not ended.cancelled:
                self._pass_on_next()
            if self.is_open:
                for chunk in pipes.leftovers(self.source):
                    self._pass_on(chunk)
            if self._is_capped:
                self._write(self.capture.tail)
        except OSError as error:  # Closing our end passes it on to the command, as SIGPIPE.
            self.error = None if isinstance(error, BrokenPipeError) else error
            self._close()
        finally:
            self._running.release()

    def _pass_on_next(self) -> None:
        if self.terminal is None:
            self._pass_on(pipes.read(self.source))
        else:  # Whoever holds the screen knows that all output is shown or still in the pty.
            with keyboard.SCREEN:
                self._pass_on(pipes.read(self.source))

    def _pass_on(self, chunk: bytes | None) -> None:
        if chunk == b"":
            self._close()
        elif chunk:
            start = self.capture.add(chunk)
            self._write(start if self._is_capped else chunk)

    def _write(self, output: bytes) -> None:
        if self.terminal:
            self.terminal.show(output)
        elif self._sink is not None:
            write_all(self._sink, output)

    def _close(self) -> None:
        if self.is_open:
            self.is_open = False
            os.close(self.source)


class _Signals(Pump):
    """Ends the wait for the command at each signal, so that its handler runs at once."""

    def __init__(self) -> None:
        self.waiting = {interrupts.wakeup_descriptor(): select.POLLIN}

    def on_ready(self, fd: int) -> None:
        os.read(fd, 4096)


class Relayed:
    """How a command ended. `output` is None unless it was captured."""

    def __init__(self, report: Report, output: list[bytes] | None, truncated: bool) -> None:
        self.report, self._output, self._truncated = report, output, truncated

    def result(self) -> Result[bytes]:
        from jail.client.exchange import result_of

        stdout, stderr = self._output or (b"", b"")
        return result_of(self.report, stdout, stderr, self._truncated)

    def show(self) -> None:
        if self._output is not None:
            console.show_json(self.result().to_dict())
            return
        if self._truncated:
            console.say("the output passed --max-output, so its middle was left out")
        for note in self.report.notes:
            console.say(note)


class Relay:
    def __init__(self, link: Link, *, capture: bool, capped: bool) -> None:
        self._link, self._capture, self._capped = link, capture, capped or capture
        self._outputs: list[_Output] = []
        self._theirs: list[int] = []
        self._terminal: Terminal | None = None
        self._feeder: Feeder | None = None

    def run(self, run: Run) -> Relayed:
        try:
            with host_failures("connect the command's streams"):
                command = self._start(run)
            self._wait(command)
        finally:
            if self._terminal:
                self._terminal.close()
        if held := [output.source for output in self._outputs if output.is_open]:
            self._link.request(DiscardOutput(), held)
        streams = [output.capture.value() for output in self._outputs]
        stdout, stderr = [*streams, b""][:2]
        with command:
            report = command.finish(pipes.for_audit(stdout), pipes.for_audit(stderr))
        for output in self._outputs:
            if output.error:
                lost = f"the command's output could not be written: {output.error.strerror}"
                report.exit_code = report.exit_code or 1
                report.warnings.append(lost)
                report.notes.append(f"warning: {lost}")
        truncated = self._capped and any(output.capture.truncated for output in self._outputs)
        return Relayed(report, streams if self._capture else None, truncated)

    def _wait(self, command: Command) -> None:
        signals = _Signals()
        self._forward_signals(command)  # First: whoever sees output may answer with a signal.
        ended = Cancellation()
        for output in self._outputs:
            output.start(ended)
        drive(command, signals)
        keyboard.command_has_ended = True
        ended.cancel()
        for number in _FORWARDED:
            signal.signal(number, signal.SIG_DFL)
        for output in self._outputs:
            output.join()
        if self._feeder:
            self._feeder.settle()

    def _start(self, run: Run) -> Command:
        shown = [] if self._capture else [fd for fd in (1, 2) if os.isatty(fd)]
        streams = {}
        if shown:
            streams = dict.fromkeys(shown, self._open_terminal(shown[0]))
            kept = [
                (name, os.environ[name]) for name in ("TERM", "COLORTERM") if name in os.environ
            ]
            run = run.replace(terminal=shown[0], terminal_env=tuple(kept))
            run.job_control = self._terminal is not None and self._terminal.interactive
        if 1 not in streams:
            streams[1] = self._pipe(1)
        if 2 not in streams:  # One pipe for `2>&1`, or the two would arrive out of order.
            merged = not self._capture and os.path.sameopenfile(1, 2)
            streams[2] = streams[1] if merged else self._pipe(2)
        try:
            return self._link.start(run, [*self._stdin(), streams[1], streams[2]])
        finally:
            close_all(self._theirs)

    def _open_terminal(self, outer: int) -> int:
        from jail.terminal.pty import Terminal

        self._terminal = terminal = Terminal(self._link, outer)
        self._theirs.append(terminal.slave)
        self._add_output(os.dup(terminal.master), outer).terminal = terminal
        return terminal.slave

    def _add_output(self, source: int, sink: int) -> _Output:
        cap = self._link.max_output if self._capped else pipes.AUDITED
        self._outputs.append(_Output(source, None if self._capture else sink, cap, self._capped))
        return self._outputs[-1]

    def _pipe(self, sink: int) -> int:
        reader, writer = os.pipe()
        self._theirs.append(writer)
        self._add_output(reader, sink)
        return writer

    def _stdin(self) -> list[int]:
        """Empty for /dev/null, since the jail has its own."""
        if self._terminal and self._terminal.interactive:
            _thread.start_new_thread(self._terminal.pass_keys, ())
            return [self._terminal.slave]
        found = os.fstat(0)
        if stat.S_ISCHR(found.st_mode) and found.st_rdev == os.makedev(1, 3):
            return []
        from jail.terminal.stdin import Feeder

        self._feeder = Feeder()
        return [self._feeder.reader]

    def _forward_signals(self, command: Command) -> None:
        def stop_self() -> None:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)
            # A script or `make` that runs us must stop too, but never at a command's word alone.
            with_group = self._terminal and self._terminal.took_ctrl_z()
            os.kill(0 if with_group else os.getpid(), signal.SIGTSTP)
            signal.signal(signal.SIGTSTP, suspend)

        def suspend(*_: object) -> None:
            command.send_signal(signal.SIGSTOP)
            if self._terminal:
                with self._terminal.released():
                    stop_self()
            else:
                stop_self()
            command.send_signal(signal.SIGCONT)

        def on_event(event: Message) -> None:
            if isinstance(event, Suspended) and self._terminal:
                self._terminal.suspend()

        command.on_event = on_event
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                signal.signal(number, lambda number, _: command.send_signal(number))
        signal.signal(signal.SIGTSTP, suspend)
