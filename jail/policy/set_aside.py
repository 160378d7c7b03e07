"""The names that jail gives to what a command may have made, so that no program obeys it.

Such a directory may be the user's, so `hide` treats the new name as it did the old one.
"""

SUFFIX = ".held-by-jail"  # A number or a time may follow it.


def former_name(name: str) -> str:
    return name.partition(SUFFIX)[0]
