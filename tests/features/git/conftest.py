import pytest
from support import make_repository


@pytest.fixture
def repository(ws, home):
    """The workspace has one commit, and the user an identity."""
    (home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.com\n")
    make_repository(ws)
