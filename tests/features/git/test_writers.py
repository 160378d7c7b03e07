"""The markers by which a jail learns of others that may be writing its trees."""

import os

import pytest

from jail.features.git.storage import writers

pytestmark = pytest.mark.no_jail


def test_a_jail_that_is_just_beginning_never_looks_dead(tmp_path, monkeypatch):
    """Whoever took it for dead would hold its marker, and wait for a lock that it holds."""
    state, seen = str(tmp_path), []
    (tmp_path / "repositories").mkdir()

    def looking_after(move):
        def moved(*paths):
            move(*paths)
            seen.extend(writer.is_alive for writer in writers.near(state, ["/tree"]))

        return moved

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, looking_after(getattr(os, name)))
    writers.begin(state, "abc", "/store", ["/tree"]).release()
    assert seen == [True]
    assert [writer.is_alive for writer in writers.near(state, ["/tree"])] == [False]
