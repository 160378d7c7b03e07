"""`read_file`, `list_dir` and `write_file`."""

from jail import Jail
from jail.agents import tool
from jail.agents.reply import Reply
from jail.agents.tool import Arguments, Tool
from jail.text import printable


def offered(jail: Jail, room: int) -> list[Tool]:
    path = tool.string(f"Absolute, or relative to {jail.workspace}.")
    offset = {"type": "integer", "description": "Where to go on from, as a long reply says."}
    tools = [
        Tool(
            "read_file",
            "Read a text file in the sandbox.",
            {"path": path, "offset": offset},
            ("path",),
            lambda arguments, _: _read(jail, room, arguments),
            read_only=True,
        ),
        Tool(
            "list_dir",
            "List a directory in the sandbox, by default the workspace. Directories end in /.",
            {"path": path, "offset": offset},
            (),
            lambda arguments, _: _list(jail, room, arguments),
            read_only=True,
        ),
    ]
    writable = [jail.workspace] if jail.why("write", ".").allowed else []
    if writable := [*writable, *jail.profile.write]:
        tools.append(
            Tool(
                "write_file",
                "Create a text file, with its directories, or replace all of its content. "
                f"You may write in: {', '.join(writable)}, /tmp.",
                {"path": path, "content": tool.string("The whole new content.")},
                ("path", "content"),
                lambda arguments, _: _write(jail, arguments),
            )
        )
    return tools


def _page(text: str, offset: int, room: int, if_empty: str) -> Reply:
    if offset >= len(text):
        return Reply(f"[the end is at offset {len(text)}]" if offset else if_empty)
    if (end := offset + room) >= len(text):
        return Reply(text[offset:])
    end = text.rfind("\n", offset + room // 2, end) + 1 or end
    more = f"[{len(text) - end} more characters: call again with offset={end}]"
    return Reply(f"{text[offset:end]}\n{more}")


def _read(jail: Jail, room: int, arguments: Arguments) -> Reply:
    data = jail.read_file(arguments["path"])
    if b"\0" in data:
        return Reply(f"Error: this is a binary file of {len(data)} bytes, not text", True)
    text = data.decode(errors="replace")
    page = _page(text, arguments.get("offset", 0), room, "[the file is empty]")
    if text.encode() == data:
        return page
    return Reply(f"{page.text}\n[bytes that are not UTF-8 were replaced: do not write this back]")


def _list(jail: Jail, room: int, arguments: Arguments) -> Reply:
    names = jail.list_dir(arguments.get("path") or ".", mark_directories=True)
    text = "\n".join(map(printable, names))
    return _page(text, arguments.get("offset", 0), room, "[the directory is empty]")


def _write(jail: Jail, arguments: Arguments) -> Reply:
    data = arguments["content"].encode()
    jail.write_file(arguments["path"], data)
    return Reply(f"Wrote {len(data)} bytes to {arguments['path']}")
