"""Values that the core carries for features without knowing what they are."""

from typing import Any, TypeVar

T = TypeVar("T")


class Facts:
    """One value of each type. A feature defines the type, so only its importers can ask for it."""

    def __init__(self) -> None:
        self._by_type: dict[type, Any] = {}

    def add(self, fact: object) -> None:
        self._by_type[type(fact)] = fact

    def get(self, kind: type[T]) -> T | None:
        return self._by_type.get(kind)

    def __getitem__(self, kind: type[T]) -> T:
        fact: T = self._by_type[kind]
        return fact
