"""A frozen dataclass that `dataclasses` builds only once somebody asks about its fields.

Importing `dataclasses` and `inspect`, and generating the methods, would be a seventh of `jail run`.
Until then `Frozen` stands in, with methods that do the same as the generated ones.
"""

import _thread
from typing import TYPE_CHECKING, Any, Self

_building = _thread.allocate_lock()


class Frozen:
    """Each field needs a default, and is given by keyword."""

    def __init__(self, **given: Any) -> None:
        cls = type(self)
        if unknown := given.keys() - cls.__annotations__.keys():
            raise TypeError(f"{cls.__name__}() got an unexpected keyword argument {min(unknown)!r}")
        vars(self).update({name: getattr(cls, name) for name in cls.__annotations__} | given)
        self.__post_init__()

    def __post_init__(self) -> None:
        """Check the fields."""

    def __setattr__(self, name: str, value: object) -> None:
        build(type(self))  # The real method raises FrozenInstanceError.
        setattr(self, name, value)

    def __delattr__(self, name: str) -> None:
        build(type(self))
        delattr(self, name)

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__qualname__}({fields})"

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)


class Fields:
    """Stands in for `__dataclass_fields__`, which each function of `dataclasses` reads first."""

    def __get__(self, instance: object, cls: type) -> object:
        build(cls)
        return getattr(cls, "__dataclass_fields__")  # noqa: B009


def build(cls: type) -> None:
    import dataclasses

    with _building:
        for each in cls.__mro__:
            if isinstance(vars(each).get("__dataclass_fields__"), Fields):
                dataclasses.dataclass(frozen=True, kw_only=True)(each)


if TYPE_CHECKING:
    from dataclasses import dataclass as dataclass
else:

    def dataclass(*, frozen, kw_only):
        """For a subclass of `Frozen`. Type checkers take it for the real decorator."""
        assert frozen and kw_only

        def defer(cls):
            cls.__dataclass_fields__ = Fields()
            return cls

        return defer
