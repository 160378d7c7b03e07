"""`Toolbox`: the tools that one open jail permits, and the way to call them."""

import asyncio
import contextlib
import copy
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal, Self

from jail import AsyncJail, Cancellation, Jail, Reason
from jail.agents import command_tool, file_tools, kernel, python_tool, reply
from jail.agents.interpreter import Interpreter
from jail.agents.reply import Reply
from jail.agents.tool import Arguments, BadCall, Call, Tool
from jail.errors import JailError, PolicyDeniedError, ProfileError, denied
from jail.text import printable
from jail.threads import in_thread, on_loop

Approver = Callable[[str, dict[str, Any]], bool | Awaitable[bool]]
OnOutput = Callable[[str], object] | None
Loop = asyncio.AbstractEventLoop | None

_WITHHELD = {
    "run_command": "the profile allows no programs",
    "write_file": "the profile grants nothing to write",
    "run_python": "the profile allows no Python that has ipykernel (agent-jail[python])",
}
_LONGEST_ERROR = 2000
_TIME_TO_CLOSE = 5.0


class Toolbox:
    """Tools for a model, served from an open jail. Safe to share between threads.

    `approve(name, arguments)` is asked before each call, and only True lets it run. A reply holds
    at most `max_chars` characters of output.
    """

    def __init__(
        self, jail: Jail | AsyncJail, *, approve: Approver | None = None, max_chars: int = 30_000
    ) -> None:
        if not isinstance(jail, Jail | AsyncJail):
            raise TypeError("a Toolbox needs an open Jail or AsyncJail")
        if type(max_chars) is not int or max_chars < 200:
            raise ProfileError("max_chars: must be a whole number, 200 or more")
        opened = jail.blocking if isinstance(jail, AsyncJail) else jail
        self._jail, self._approve = opened, approve
        self._calls: set[Cancellation] = set()
        self._changed = threading.Condition()
        tools = [*command_tool.offered(opened, max_chars), *file_tools.offered(opened, max_chars)]
        self._interpreter = None
        if python := kernel.find_python(opened):
            self._interpreter = Interpreter(opened, python=python, max_output=8 * max_chars)
            tools.append(python_tool.offered(opened, self._interpreter, max_chars))
        self._tools = {tool.name: tool for tool in tools}

    @property
    def names(self) -> tuple[str, ...]:
        """The tools that the profile permits."""
        return tuple(self._tools)

    def schemas(self, shape: Literal["anthropic", "openai", "openai-responses"]) -> list[Any]:
        """The `tools` argument of Anthropic's Messages, OpenAI's Chat Completions or Responses."""
        tools = [
            ({"name": tool.name, "description": tool.description}, tool.schema())
            for tool in self._tools.values()
        ]
        if shape == "anthropic":
            return [{**head, "input_schema": schema} for head, schema in tools]
        functions = [{**head, "parameters": schema, "strict": False} for head, schema in tools]
        if shape == "openai":
            return [{"type": "function", "function": function} for function in functions]
        if shape == "openai-responses":
            return [{"type": "function", **function} for function in functions]
        raise ValueError(f"{shape!r} is not anthropic, openai or openai-responses")

    def call(self, name: str, arguments: object = None) -> str:
        """Run a tool, given a dict or JSON. Bad input and refusals are text, not exceptions."""
        return _as_text(self.reply(name, arguments))

    def reply(self, name: str, arguments: object = None, *, on_output: OnOutput = None) -> Reply:
        """As `call`, with the figures and whether it failed.

        `on_output` gets what a command or cell prints, as it comes.
        """
        return self._reply(name, arguments, Call(Cancellation(), on_output), None)

    async def acall(self, name: str, arguments: object = None) -> str:
        """`call` for asyncio. Cancelling it kills the command, or interrupts the cell."""
        return _as_text(await self.areply(name, arguments))

    async def areply(
        self, name: str, arguments: object = None, *, on_output: OnOutput = None
    ) -> Reply:
        """`reply` for asyncio. `on_output` is called in another thread."""
        call, loop = Call(Cancellation(), on_output), asyncio.get_running_loop()
        try:
            return await in_thread(lambda: self._reply(name, arguments, call, loop))
        finally:
            call.cancel.cancel()

    def close(self) -> None:
        """Cancel the calls in progress and end the Python kernel. Closing the jail does too."""
        with self._changed:
            for cancel in self._calls:
                cancel.cancel()
            self._changed.wait_for(lambda: not self._calls, _TIME_TO_CLOSE)
        if self._interpreter:
            self._interpreter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _tracked(self, cancel: Cancellation) -> Iterator[None]:
        with self._changed:
            self._calls.add(cancel)
        try:
            yield
        finally:
            with self._changed:
                self._calls.remove(cancel)
                self._changed.notify_all()

    def _reply(self, name: object, given: object, call: Call, loop: Loop) -> Reply:
        try:
            with self._tracked(call.cancel):
                tool = self._find(name)
                arguments = tool.checked(given)
                if not self._approved(tool, arguments, call.cancel, loop):
                    return Reply(f"Refused: the operator did not approve this {tool.name}.", True)
                return tool.perform(arguments, call)
        except PolicyDeniedError as error:
            return Reply(reply.refusal(_worded(error)), True)
        except (BadCall, JailError, OSError, UnicodeError) as error:
            return Reply(f"Error: {_worded(error)}", True)

    def _find(self, name: object) -> Tool:
        if isinstance(name, str) and name in self._tools:
            return self._tools[name]
        if isinstance(name, str) and name in _WITHHELD:
            self._jail.record("tool", "refused", name, rule=_WITHHELD[name])
            raise denied(f"{name}: {_WITHHELD[name]}", Reason.NOT_GRANTED)
        raise BadCall(f"there is no tool {name!r}, only {', '.join(self._tools)}")

    def _approved(self, tool: Tool, arguments: Arguments, cancel: Cancellation, loop: Loop) -> bool:
        if self._approve is None:
            return True
        try:
            answer = _settled(self._approve(tool.name, copy.deepcopy(arguments)), cancel, loop)
        except (Exception, SystemExit) as error:
            failure = printable(repr(error))
            logging.getLogger("jail").warning("jail: the approve callback failed: %s", failure)
            answer = False
        outcome = "approved" if answer is True else "declined"
        outcome = "cancelled" if cancel.cancelled else outcome
        self._jail.record("approval", outcome, tool.summary(arguments))
        return outcome == "approved"


def _settled(answer: object, cancel: Cancellation, loop: Loop) -> object:
    """An async callback runs on the caller's loop, while this thread waits."""
    if not inspect.isawaitable(answer):
        return answer
    if loop is None:
        if inspect.iscoroutine(answer):
            answer.close()
        raise TypeError("an async callback needs acall or areply")
    return on_loop(lambda awaitable: awaitable, loop, cancel)(answer)


def _worded(error: Exception) -> str:
    return reply.shortened(printable(str(error)), _LONGEST_ERROR)


def _as_text(answer: Reply) -> str:
    if not answer.images:
        return answer.text
    return f"{answer.text}\n[{len(answer.images)} figure(s) cannot be shown in a text reply]"
