"""The console in headless Chromium, against the real API over a tiny model."""

from contextlib import closing
from urllib.parse import quote

import pytest

from affix.kvstore.tiers.store import LocalStore
from support.browser import chromium
from support.console import Scripted, visit
from support.local_server import local_server
from support.tiny_models import tiny_model

KEYS = "admin-key: {tenant: ops, role: admin}\nuser-key: acme\n"


# No longer than a module: Playwright holds the thread's event loop, which other tests need.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def script():
    return Scripted()


@pytest.fixture(scope="module")
def server(tmp_path_factory, script):
    folder = tmp_path_factory.mktemp("console")
    (folder / "keys.yaml").write_text(KEYS)
    with (
        closing(LocalStore(1 << 24, 1 << 26, folder / "kv")) as store,
        local_server(
            tiny_model("llama"), store=store, wrap=script.around, keys_file=folder / "keys.yaml"
        ) as server,
    ):
        server.http.headers["Authorization"] = "Bearer admin-key"
        yield server


@pytest.fixture
def page(browser, server, script):
    with visit(browser, server, "admin-key") as page:
        yield page
    script.reset()
    for kind, key in (("schemas", "name"), ("collections", "name"), ("spans", "id")):
        for row in server.http.get(f"/v1/{kind}").json()["data"]:
            server.http.delete(f"/v1/{kind}/{quote(row[key])}").raise_for_status()
