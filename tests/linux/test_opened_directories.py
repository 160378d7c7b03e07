"""Opening a closed directory for a moment, while the user works in it."""

import time

import pytest

from jail.linux.opened_directories import OpenedDirectories


@pytest.mark.parametrize("users_mode", [None, 0o700, 0o755])
def test_it_is_closed_again_unless_the_user_has_set_a_mode(tmp_path, users_mode):
    (directory := tmp_path / "closed").mkdir(0)
    with OpenedDirectories() as opened:
        opened.open(str(directory))
        (directory / "new").touch()
        time.sleep(0.02)  # A tick of the clock for file times.
        if users_mode:
            directory.chmod(users_mode)
    assert directory.stat().st_mode & 0o777 == (users_mode or 0)
