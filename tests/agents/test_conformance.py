"""The SDKs' own suites. Those packages may call home, so each runs with nothing but loopback."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import only_loopback
import pytest
from support import need

SUITES = Path(__file__).parents[1] / "conformance"
EXCEPTIONS = {"deepagents": 7, "inspect": 3}  # docs/contributing.md describes them.
ONLY_LOOPBACK = ["bwrap", "--unshare-net", "--die-with-parent", "--dev-bind", "/", "/"]
OFFLINE = {
    "ANTHROPIC_API_KEY": "fake",
    "OPENAI_API_KEY": "fake",
    "LANGSMITH_TRACING": "false",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("suite", "package", "at_least"),
    [
        ("deepagents", "langchain_tests", 86),
        ("inspect", "inspect_ai", 50),
        pytest.param("inspect_eval", "inspect_ai", 10, marks=pytest.mark.slow),
        pytest.param("inspect_users", "inspect_ai", 55, marks=pytest.mark.slow),
        ("pydantic_ai", "pydantic_ai", 50),
    ],
)
def test_the_suite_passes_but_for_the_documented_tests(suite, package, at_least, tmp_path):
    need(importlib.util.find_spec(package), package)
    report = tmp_path / "report.xml"
    options = ["-q", "--tb=short", f"--junitxml={report}", f"--basetemp={tmp_path}/inner"]
    under, kept = ONLY_LOOPBACK, ("HOME", "PATH", "CI", "TEST_DEBIAN_TARBALL")
    if suite == "inspect_users":
        under = only_loopback.prefix()
    done = subprocess.run(
        [*under, sys.executable, "-m", "pytest", *options, SUITES / f"suite_{suite}.py"],
        env={name: os.environ[name] for name in kept if name in os.environ} | OFFLINE,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    cases = ElementTree.parse(report).findall(".//testcase")
    assert len(cases) >= at_least

    def named(kind):
        found = [case for case in cases if case.find(f"skipped[@type='{kind}']") is not None]
        return {case.get("name").partition("[")[0] for case in found}

    assert not named("pytest.skip")
    assert len(named("pytest.xfail")) == EXCEPTIONS.get(suite, 0)
