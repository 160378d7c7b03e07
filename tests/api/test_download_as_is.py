"""`download(as_is=True)`, with which a harness passes an agent's files on to a verifier."""

import os

import pytest

import jail


@pytest.mark.parametrize("as_is", [False, True])
def test_it_brings_git_and_ignores_the_umask(tmp_path, as_is):
    with jail.Jail("task") as opened:
        opened.write_file("repo/.git/HEAD", "")
        opened.write_file("repo/run", "", mode=0o777)
        before = os.umask(0o077)
        try:
            done = opened.download("repo", tmp_path / "out", as_is=as_is)
        finally:
            os.umask(before)
    assert (tmp_path / "out/.git/HEAD").exists() == as_is
    assert ("as_is=True copies it" in str(done.skipped)) != as_is
    assert (tmp_path / "out/run").stat().st_mode & 0o777 == (0o755 if as_is else 0o700)
