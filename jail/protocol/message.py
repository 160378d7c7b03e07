"""The base of every message between jail's processes.

It does a dataclass's job, since importing dataclasses takes longer than all of `jail exec`.
A field holds only what marshal can send.
"""

from __future__ import annotations

import marshal

from jail.errors import SetupError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar, Self, dataclass_transform
else:

    def dataclass_transform():
        return lambda cls: cls


# Raise this when a message changes its meaning. New kinds and fields are noticed by `decode`.
VERSION = 2

_KINDS: dict[str, type[Message]] = {}


class VersionMismatch(SetupError):
    """The other process belongs to another release of jail."""


@dataclass_transform()
class Message:
    _fields: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        assert cls.__name__ not in _KINDS, "a message is known by its name"
        cls._fields = tuple(cls.__annotations__)
        _KINDS[cls.__name__] = cls

    if not TYPE_CHECKING:

        def __init__(self, *values, **named):
            self.__dict__.update(zip(self._fields, values, strict=False), **named)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.__dict__})"

    def replace(self, **changes: Any) -> Self:
        return type(self)(**self.__dict__ | changes)


def encode(message: Message) -> bytes:
    return marshal.dumps((type(message).__name__, message.__dict__))


def decode(data: bytes) -> Message:
    """marshal is not safe on hostile bytes, so no jailed process may ever reach this."""
    name, fields = marshal.loads(data)
    kind = _KINDS.get(name)
    if kind is None or not fields.keys() <= set(kind._fields):
        raise VersionMismatch(
            f"jail's processes are of different versions: the message {name} is not understood. "
            "If jail was upgraded, stop this jail and start it again"
        )
    return kind(**fields)
