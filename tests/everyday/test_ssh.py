"""ssh and what builds on it work in a jail as they do outside, or the user is told why not."""

from support import git, make_repository, sh


def granted(sshd, script, **more):
    return sh(script, allow_host=[sshd.address], ssh_agent=True, **more)


def test_git_pushes_and_clones(sshd, ws, tmp_path):
    make_repository(ws)
    git("init", "-q", "--bare", "-b", "main", bare := tmp_path / "bare")
    result = granted(sshd, f"git push -q {sshd.url(bare)} main && git clone -q {sshd.url(bare)} c")
    assert (result.exit_code, result.stderr, result.denials) == (0, "", [])
    assert git("rev-parse", "main", cwd=bare) == git("rev-parse", "HEAD", cwd=ws / "c")
