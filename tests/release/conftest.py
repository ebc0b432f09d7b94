import pytest

from release import snapshots
from release.model import write_model


@pytest.fixture(scope="package", params=snapshots.releases(), ids=lambda path: path.name)
def release(request):
    """A release's folder. Tests work on copies of what is in it."""
    return request.param


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("release") / "model")
