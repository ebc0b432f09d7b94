import os
import shutil
from pathlib import Path

import pytest

from support.programs import lacking

# Triton reads this when it is first imported.
os.environ.setdefault("TRITON_INTERPRET", "0" if shutil.which("nvidia-smi") else "1")


@pytest.fixture(scope="session")
def reference_dir():
    """Public data sets and KubeRay's resource definition, which the project doesn't ship."""
    folder = os.environ.get("AFFIX_REFERENCE_DIR")
    if not folder or not Path(folder).is_dir():
        lacking("AFFIX_REFERENCE_DIR isn't set to a folder")
    return Path(folder)
