import pytest

from docs import interface


@pytest.fixture(scope="package")
def server():
    with interface.causal_server() as server:
        yield server


@pytest.fixture(scope="package")
def offered(server):
    return interface.offered(server)
