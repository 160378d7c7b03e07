"""The search for repositories. See also tests/promises/test_planted_repositories.py."""

import os

import pytest

from jail.plan.machine import Machine
from jail.plan.walk import Walk

pytestmark = pytest.mark.no_jail


class IgnoresCase(Machine):
    """As Windows' drives do, and directories of ext4 with `casefold`."""

    def lexists(self, path):
        directory, name = os.path.split(path)
        return name.casefold() in map(str.casefold, os.listdir(directory))


@pytest.mark.parametrize("machine", [Machine(), IgnoresCase()], ids=["exact", "ignores case"])
def test_it_finds_a_repository_under_any_name_that_git_would(tmp_path, machine):
    for path in ("top/a/.GIT", "top/b/head", "top/b/OBJECTS", "top/b/Refs"):
        (tmp_path / path).mkdir(parents=True)
    (walk := Walk([top := f"{tmp_path}/top"], machine)).refresh()
    expected = ([f"{top}/a"], [f"{top}/b"]) if isinstance(machine, IgnoresCase) else ([], [])
    assert (walk.work_trees, walk.bare) == expected


def test_a_command_cannot_hide_one_by_closing_a_directory_just_after_it_was_listed(tmp_path):
    class JustClosed(Machine):
        def lexists(self, path):
            return False

    (tmp_path / "top/a/.git").mkdir(parents=True)
    (walk := Walk([top := f"{tmp_path}/top"], JustClosed())).refresh()
    assert walk.work_trees == [f"{top}/a"]
