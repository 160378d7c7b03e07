"""When a task's Dockerfile is built again. test_harbor.py runs real builds."""

import asyncio
import importlib.util
from pathlib import Path

import images
import pytest
from support import need

import jail


@pytest.fixture
def builds(ws, tmp_path, monkeypatch):
    """A function that asks for the image twice at once, and says how many builds that took."""
    need(importlib.util.find_spec("dotenv"), "python-dotenv")
    from jail.agents import task_images
    from jail.agents.compose import Build, Service

    (ws / "Dockerfile").write_text("FROM base\n")
    (ws / "link").symlink_to("README.md")
    (empty := tmp_path / "empty.tar").write_bytes(images.layer(images.entry("file")))

    def count(meanwhile=lambda: None, **more):
        names = []

        def build_image(context, name, **_):
            names.append(name)
            meanwhile()
            return jail.import_image(empty, name)

        async def twice():
            service = Service(build=Build(ws, ws / "Dockerfile", **more))
            await asyncio.gather(*(task_images.image_of(service, (), print) for _ in "12"))

        monkeypatch.setattr(jail, "build_image", build_image, raising=False)
        asyncio.run(twice())
        return len(names)

    return count


def test_whatever_a_build_reads_counts(builds):
    assert (builds(), builds()) == (1, 0)
    Path("README.md").chmod(0o755)
    assert builds() == 1
    Path("link").unlink()
    Path("link").symlink_to("Dockerfile")
    assert builds() == 1
    assert builds(args=(("A", "1"),)) == 1
    images.tiny("base:latest")
    assert (builds(), builds()) == (1, 0)


def test_what_dockerignore_names_outright_does_not(builds):
    Path(".dockerignore").write_text("\ufeff/logs/\r\n")
    assert builds() == 1
    Path("logs").mkdir()
    assert builds() == 0
    Path(".dockerignore").write_text("logs\n!logs/kept\n")
    assert builds() == 1
    Path("logs/kept").touch()
    assert builds() == 1


def test_an_image_whose_context_changed_meanwhile_is_not_used_again(builds):
    builds(meanwhile=Path("edit").touch)
    Path("edit").unlink()
    assert builds() == 1
