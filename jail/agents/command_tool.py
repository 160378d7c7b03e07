"""`run_command`."""

import functools

from jail import Jail, Profile, Result
from jail.agents import adapting, outputs, reply, tool
from jail.agents.reply import Reply
from jail.agents.tool import Arguments, Call, Tool
from jail.text import printable

_TRUNCATED = "[the output passed the sandbox's limit, so its middle was left out]"


def offered(jail: Jail, room: int) -> list[Tool]:
    profile = jail.profile
    if profile.allow_exec == ():
        return []
    command = 'The program and its arguments, such as ["ls", "-l"].'
    parameters = {
        "command": {"type": "array", "items": {"type": "string"}, "description": command},
        "cwd": tool.string(f"The directory to run in. The default is {jail.workspace}."),
        "input": tool.string("Its standard input. The default is empty."),
        "timeout": tool.timeout_parameter(profile.timeout),
    }
    perform = functools.partial(_perform, jail, room)
    about = _description(profile)
    return [Tool("run_command", about, parameters, ("command",), perform, outputs.RUN_COMMAND)]


def _description(profile: Profile) -> str:
    if profile.allow_exec is None:
        programs = 'For pipes or globs, run ["sh", "-c", SCRIPT].'
    else:
        programs = f"Only these programs are allowed: {', '.join(profile.allow_exec)}."
    hosts = [*profile.reachable, *(f"localhost:{port}" for port in profile.ports)]
    if profile.ask:
        hosts.append("hosts that a person approves")
    network = f"It can reach only: {', '.join(hosts)}." if hosts else "There is no network."
    return (
        "Run a program in a sandbox, with no implicit shell, and return its exit code and output. "
        f"{programs} {network} By policy, files outside the sandbox look missing."
    )


def _perform(jail: Jail, room: int, arguments: Arguments, call: Call) -> Reply:
    limit = jail.profile.timeout
    seconds = adapting.shorter(jail, arguments.get("timeout")) or limit
    result = jail.run(
        arguments["command"],
        cwd=arguments.get("cwd") or None,
        input=arguments.get("input"),
        timeout=seconds,
        text=True,
        cancel=call.cancel,
        on_stdout=call.on_output,
        on_stderr=call.on_output,
    )
    failed = result.exit_code != 0
    # Neither stream may crowd out the other, but each gets the room that the other leaves.
    out_room = max(room // 2, room - len(result.stderr))
    stdout = reply.shortened(result.stdout, out_room)
    stderr = reply.shortened(result.stderr, room - len(stdout))
    denials = (d for d in result.denials if (d.kind, d.target) != ("limit", "timeout"))
    timed_out = tool.timed_out(seconds, limit) if seconds and result.status == "timeout" else ""
    notes = reply.lines(
        _TRUNCATED if result.truncated else "",
        reply.explanation(denials, failed, result.hints),
        _warnings(result),
    )
    text = reply.lines(
        f"Exit code {result.exit_code}",
        timed_out,
        f"stdout:\n{stdout}" if stdout else "",
        f"stderr:\n{stderr}" if stderr else "",
        notes,
    )
    data = {
        "status": result.status,
        "exit_code": result.exit_code,
        "stdout": stdout,
        "stderr": stderr,
        "truncated": result.truncated or (stdout, stderr) != (result.stdout, result.stderr),
        "duration": result.duration,
        "notes": reply.lines(timed_out, notes),
    }
    return Reply(text, failed, data=data)


def _warnings(result: Result[str]) -> str:
    notes = (f"Note for the operator: {printable(warning)}" for warning in result.warnings)
    return reply.shortened("\n".join(notes), 1000)
