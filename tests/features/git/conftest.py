import pytest
from support import make_repository


@pytest.fixture
def repository(ws, home):
    """The workspace has one commit, and the user an identity."""
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    make_repository(ws)


@pytest.fixture
def library(tmp_path):
    (path := tmp_path / "library").mkdir()
    (path / "code").write_text("code\n")
    make_repository(path)
    return path
