"""For the SDKs' own suites, which are run unchanged."""

import psutil
import pytest


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if any(stats.isup and name != "lo" for name, stats in psutil.net_if_stats().items()):
        pytest.exit("these packages may call home: run tests/agents/test_conformance.py", 1)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


def pytest_collection_modifyitems(items):
    """A suite's `CANNOT_PASS` maps a test's name to the reason, and to how it must fail."""
    for item in items:
        table = getattr(getattr(item, "module", None), "CANNOT_PASS", {})
        if listed := table.get(getattr(item, "originalname", None)):
            reason, raises = listed
            item.add_marker(pytest.mark.xfail(reason=reason, raises=raises, strict=True))
