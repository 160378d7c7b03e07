"""LangChain's SandboxIntegrationTests."""

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests
from support import PYTHON

import jail
from jail.agents.deepagents import JailBackend

RELATIVE = "expects relative matches, but deepagents 0.7 specifies absolute ones", AssertionError
CANNOT_PASS = {
    "test_write_existing_file_fails": ("deepagents 0.7 specifies overwriting", AssertionError),
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": ("deepagents 0.7 matches files alone", AssertionError),
}


class TestJailBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with jail.Jail("task", env={"PATH": "/usr/bin:/bin:/tmp"}) as opened:
            opened.run(["ln", "-s", PYTHON, "/tmp/python"], check=True)  # The suite's name for it.
            yield JailBackend(opened, relative_paths=False)
