"""setup.cfg names each package, and a checkout would not show that one is missing."""

import configparser
from pathlib import Path

import pytest

pytestmark = pytest.mark.no_jail

TOP = Path(__file__).parents[2]


def test_every_package_goes_into_the_wheel():
    settings = configparser.ConfigParser()
    settings.read(TOP / "setup.cfg")
    directories = {file.parent.relative_to(TOP) for file in (TOP / "jail").rglob("*.py")}
    packages = {".".join(directory.parts) for directory in directories}
    assert packages - set(settings["options"]["packages"].split()) == set()
