"""The names that jail gives to what a command may have made, so that no program obeys it.

Such a directory may be the user's, so `hide` treats the new name as it did the old one.
"""

from jail.policy import executed

SUFFIX = ".held-by-jail"  # A number or a time may follow it.


def former_name(name: str) -> str:
    return name.partition(SUFFIX)[0]


def can_affect(path: str) -> bool:
    """Whether jail may rename that path of a grant, or a directory above it."""
    *above, name = path.split("/")
    directories = {*executed.HELD, ".git", "hooks"}
    return name in executed.IN_GIT or not directories.isdisjoint((*above, name))
