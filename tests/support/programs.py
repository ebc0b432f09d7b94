"""Programs that tests run, which .ci/install-tools installs."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def find_program(name):
    """Its path, from PATH or .tools/bin. Without it the test is skipped, or in CI fails."""
    if path := shutil.which(name) or shutil.which(name, path=ROOT / ".tools/bin"):
        return path
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    give_up(f"{name} isn't installed: run .ci/install-tools")
