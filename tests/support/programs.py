"""Programs that tests run, which .ci/install-tools installs."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def find_program(name):
    """Its path, from PATH or .tools/bin."""
    if path := shutil.which(name) or shutil.which(name, path=ROOT / ".tools/bin"):
        return path
    lacking(f"{name} isn't installed: run .ci/install-tools")


def lacking(reason):
    """For want of a tool or data, a test is skipped, or in CI fails."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
