import os

import pytest
import registries


@pytest.fixture
def registry(site, tmp_path, monkeypatch):
    with registries.mocks(site, tmp_path, monkeypatch) as start:
        yield start


@pytest.fixture
def save(home, monkeypatch):
    """Writes one of the user's files. pip's takes the place of the `/dev/null` of other tests."""

    def write(name, text):
        (path := home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        if name.endswith("pip.conf"):
            monkeypatch.setenv("PIP_CONFIG_FILE", os.fspath(path))
            monkeypatch.setenv("XDG_CONFIG_DIRS", f"{home}/none")
        return path

    return write
