"""Inspect's self_check, on the host's programs. suite_inspect_users.py runs it on an image."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

SECOND_USER = "needs a second user", SandboxUserUnsupportedError
CANNOT_PASS = {
    "test_exec_as_user": SECOND_USER,
    "test_read_file_as_user": SECOND_USER,
    "test_write_file_as_user": SECOND_USER,
}


@pytest.fixture(scope="module")
async def sandbox_env():
    kind = registry_find_sandboxenv("jail")
    environments = await kind.sample_init("self_check", None, {})
    yield environments["default"]
    await kind.sample_cleanup("self_check", None, environments, False)
