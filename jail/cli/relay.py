"""Joining a command to this process's standard streams and signals.

The command gets only pipes and a terminal of its own. Given the caller's real file, pipe,
socket or terminal, it could do more with that descriptor than read or write it.
"""

import contextlib
import dataclasses
import os
import signal
import threading

from jail.cli import stdin
from jail.cli.terminal import OVER, SCREEN, Terminal
from jail.client.capture import Capture
from jail.client.exchange import CHUNK, open_pipe
from jail.owner.audit import OUTPUT_KEPT
from jail.owner.command import Call, Command
from jail.owner.owner import Session, host_failures, readable
from jail.protocol import wire
from jail.result import Result

_FORWARDED = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
)


class _Output(threading.Thread):
    """Copies one stream out. A thread, so that a slow reader holds up no signal or timeout."""

    def __init__(self, source: int, sink: int | None, cap: int | None, streams_all: bool) -> None:
        super().__init__(daemon=True)
        self.source, self._sink, self._streams_all = source, sink, streams_all
        self.capture = Capture(cap)
        self.terminal: Terminal | None = None
        self.error: OSError | None = None

    def run(self) -> None:
        """Ends when the jail does, for then nothing holds the other end."""
        try:
            while self._pass_on():
                continue
            if self._sink is not None and not self._streams_all:
                stdin.write_all(self._sink, self.capture.tail)
        except OSError as error:  # Closing our end passes it on to the command, as SIGPIPE.
            self.error = None if isinstance(error, BrokenPipeError) else error
        os.close(self.source)

    def _pass_on(self) -> bool:
        """Whoever holds the screen knows that all output is either shown or still in the pty."""
        if self.terminal:
            readable(self.source, None)
        with SCREEN if self.terminal else contextlib.nullcontext():
            if chunk := self._read():
                start = self.capture.add(chunk)
                if self._sink is not None:
                    stdin.write_all(self._sink, chunk if self._streams_all else start)
        return bool(chunk)

    def _read(self) -> bytes:
        try:
            chunk = os.read(self.source, CHUNK)
        except OSError:  # A pty ends in EIO.
            return b""
        if self.terminal:
            self.terminal.notice(chunk)
        return chunk


class Relay:
    def __init__(self, session: Session, *, capture: bool, capped: bool) -> None:
        self._session, self._capture, self._capped = session, capture, capped or capture
        self._outputs: list[_Output] = []
        self._theirs: list[int] = []
        self._stack = contextlib.ExitStack()
        self.terminal: Terminal | None = None
        self._feeder: stdin.Feeder | None = None

    def run(self, call: Call) -> Result[bytes]:
        with self._stack:
            with host_failures("connect the command's streams"):
                command = self._start(call)
            self._stack.enter_context(command.channel)
            self._forward_signals(command)  # First: whoever sees output may answer with a signal.
            for output in self._outputs:
                output.start()
            while command.report is None:
                if readable(command.channel.fileno(), command.patience()):
                    command.hear()
            OVER.set()
            for number in _FORWARDED:
                signal.signal(number, signal.SIG_DFL)
            for output in self._outputs:
                output.join()
            if self._feeder:
                self._feeder.settle()
        captures = [output.capture for output in self._outputs]
        truncated = self._capped and any(capture.truncated for capture in captures)
        out, err = (capture.value() for capture in captures) if self._capture else (b"", b"")
        result = command.result(out, err, truncated, [capture.value() for capture in captures])
        for error in filter(None, (output.error for output in self._outputs)):
            lost = f"the command's output could not be written: {error.strerror}"
            code = result.exit_code or 1
            result = dataclasses.replace(result, exit_code=code, warnings=[*result.warnings, lost])
        return result

    def _start(self, call: Call) -> Command:
        shown = [] if self._capture else [fd for fd in (1, 2) if os.isatty(fd)]
        if shown:
            self.terminal = self._stack.enter_context(Terminal(self._session, shown[0]))
            self._theirs.append(self.terminal.slave)
            self._add_output(os.dup(self.terminal.master), shown[0])
            self._outputs[0].terminal = self.terminal
            kept = {name: os.environ[name] for name in ("TERM", "COLORTERM") if name in os.environ}
            call = call._replace(env=(*(kept | self._session.plan.env).items(), *call.env))
        stdio = [
            self._stdin(),
            self.terminal.slave if self.terminal and 1 in shown else self._pipe(1),
        ]
        if self.terminal and 2 in shown:
            stdio.append(self.terminal.slave)
        else:  # One pipe for `2>&1`, or the two would arrive out of order.
            merged = not self._capture and os.path.sameopenfile(1, 2)
            stdio.append(stdio[1] if merged else self._pipe(2))
        try:
            given = [fd for fd in stdio if fd is not None]
            command = Command(self._session, call, given, terminal=shown[0] if shown else None)
        finally:
            wire.close_all(self._theirs)
        return command

    def _add_output(self, source: int, sink: int) -> None:
        cap = self._session.plan.profile.max_output if self._capped else OUTPUT_KEPT
        self._outputs.append(
            _Output(source, None if self._capture else sink, cap, not self._capped)
        )

    def _pipe(self, sink: int) -> int:
        reader, writer = open_pipe(self._session)
        self._theirs.append(writer)
        self._add_output(reader, sink)
        return writer

    def _stdin(self) -> int | None:
        if (terminal := self.terminal) and terminal.interactive:
            keys = (terminal.read_keys, terminal.master)
            threading.Thread(target=stdin.copy, args=keys, daemon=True).start()
            return terminal.slave
        if stdin.is_null():
            return None
        reader, writer = open_pipe(self._session)
        self._feeder = stdin.Feeder(reader, writer)
        self._feeder.start()
        return reader

    def _forward_signals(self, command: Command) -> None:
        def suspend(*_: object) -> None:
            command.send_signal(signal.SIGSTOP)
            with self.terminal.released() if self.terminal else contextlib.nullcontext():
                signal.signal(signal.SIGTSTP, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTSTP)
                signal.signal(signal.SIGTSTP, suspend)
            command.send_signal(signal.SIGCONT)

        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                signal.signal(number, lambda number, _: command.send_signal(number))
        signal.signal(signal.SIGTSTP, suspend)
