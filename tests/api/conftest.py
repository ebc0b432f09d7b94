import pytest

from support.local_server import local_server
from support.tiny_models import tiny_model


@pytest.fixture(scope="module")
def server():
    """A tiny causal model. Tests that count hits use text or salts of their own."""
    with local_server(tiny_model("llama")) as running:
        yield running


@pytest.fixture(scope="module", params=["llada", "dream"])
def diffusion_server(request):
    with local_server(tiny_model(request.param)) as running:
        yield running
