"""`read_file`, `list_dir` and `write_file`."""

from typing import NamedTuple

from jail import Jail
from jail.agents import outputs, png, tool
from jail.agents.reply import Reply
from jail.agents.tool import Arguments, Tool
from jail.text import printable


def offered(jail: Jail, room: int) -> list[Tool]:
    path = tool.string(f"Absolute, or relative to {jail.workspace}.")
    offset = {"type": "integer", "description": "Where to go on from, as a long reply says."}
    tools = [
        Tool(
            "read_file",
            "Read a text file, or look at a PNG image, in the sandbox.",
            {"path": path, "offset": offset},
            ("path",),
            lambda arguments, _: _read(jail, room, arguments),
            outputs.READ_FILE,
            read_only=True,
        ),
        Tool(
            "list_dir",
            "List a directory in the sandbox, by default the workspace. Directories end in /.",
            {"path": path, "offset": offset},
            (),
            lambda arguments, _: _list(jail, room, arguments),
            outputs.LIST_DIR,
            read_only=True,
        ),
    ]
    writable = [jail.workspace] if jail.why("write", ".").allowed else []
    if writable := [*writable, *jail.profile.writable]:
        tools.append(
            Tool(
                "write_file",
                "Create a text file, with its directories, or replace all of its content. "
                f"You may write in: {', '.join(writable)}, /tmp.",
                {"path": path, "content": tool.string("The whole new content.")},
                ("path", "content"),
                lambda arguments, _: _write(jail, arguments),
                outputs.WRITE_FILE,
            )
        )
    return tools


class _Page(NamedTuple):
    content: str
    next_offset: int | None
    text: str  # The content, and where to go on.


def _page(text: str, offset: int, room: int, if_empty: str) -> _Page:
    if offset >= len(text):
        return _Page("", None, f"[the end is at offset {len(text)}]" if offset else if_empty)
    if (end := offset + room) >= len(text):
        return _Page(text[offset:], None, text[offset:])
    end = text.rfind("\n", offset + room // 2, end) + 1 or end
    more = f"[{len(text) - end} more characters: call again with offset={end}]"
    return _Page(text[offset:end], end, f"{text[offset:end]}\n{more}")


def _read(jail: Jail, room: int, arguments: Arguments) -> Reply:
    data = jail.read_file(arguments["path"])
    if data.startswith(png.SIGNATURE):
        return _image(data)
    if b"\0" in data:
        what = f"this is a binary file of {len(data)} bytes, not text"
        return Reply(f"Error: {what}. To see an image, convert it to PNG.", True)
    text = data.decode(errors="replace")
    page = _page(text, arguments.get("offset", 0), room, "[the file is empty]")
    fields = {"content": page.content, "next_offset": page.next_offset, "notes": ""}
    if text.encode() == data:
        return Reply(page.text, data=fields)
    note = "[bytes that are not UTF-8 were replaced: do not write this back]"
    return Reply(f"{page.text}\n{note}", data=fields | {"notes": note})


def _image(data: bytes) -> Reply:
    try:
        image = png.cleaned(data)
    except ValueError as error:
        return Reply(f"Error: this PNG image cannot be shown: {error}", True)
    note = f"[a PNG image of {len(data)} bytes]"
    return Reply(note, images=(image,), data={"content": "", "next_offset": None, "notes": note})


def _list(jail: Jail, room: int, arguments: Arguments) -> Reply:
    names = jail.list_dir(arguments.get("path") or ".", mark_directories=True)
    text = "\n".join(map(printable, names))
    page = _page(text, arguments.get("offset", 0), room, "[the directory is empty]")
    data = {"entries": page.content.splitlines(), "next_offset": page.next_offset}
    return Reply(page.text, data=data)


def _write(jail: Jail, arguments: Arguments) -> Reply:
    path, data = arguments["path"], arguments["content"].encode()
    jail.write_file(path, data)
    return Reply(f"Wrote {len(data)} bytes to {path}", data={"path": path, "bytes": len(data)})
