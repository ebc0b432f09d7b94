"""The console in headless Chromium, against the real API over a tiny model."""

import asyncio
from contextlib import aclosing, closing, contextmanager

import pytest
from playwright.sync_api import expect

from affix.cluster.backend import UnavailableError
from affix.kvstore.tiers.store import LocalStore
from support.browser import chromium
from support.local_server import local_server
from support.tiny_models import tiny_model

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp;'
KEYS = "admin-key: {tenant: ops, role: admin}\nuser-key: acme\n"
SCHEMA = """<schema name="trips">
  <module name="plan">Plan <module name="days">a week</module>.</module>
  <union><module name="oslo">Oslo.</module><module name="lima">Lima.</module></union>
</schema>"""

expect.set_options(timeout=60_000)


class Scripted:
    """The real backend. A test may add to its first output, and make it stall or fail after it."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.opening, self.then = "", None

    def around(self, backend):
        self._backend = backend
        return self

    def __getattr__(self, name):
        return getattr(self._backend, name)

    async def generate(self, requests):
        async with aclosing(self._backend.generate(requests)) as batches:
            outputs = await anext(batches)
            outputs[0].text = self.opening + outputs[0].text
            if self.then:
                outputs[0].finish_reason = None
            yield outputs
            if self.then:
                await self.then()
            async for outputs in batches:
                yield outputs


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


@contextmanager
def visit(browser, server):
    """Fails on a script error, a breach of the page's policy, or a request to anywhere else."""
    errors, urls = [], []
    with closing(browser.new_context(base_url=server.url)) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: urls.append(request.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto("/")
        yield page
        expect(page.locator("main img, main b")).to_have_count(0)
    assert errors == []
    assert all(url.startswith(f"{server.url}/") and "-key" not in url for url in urls)


def enter_key(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.get_by_role("button", name="Use key").click()


@pytest.fixture
def page(browser, server, script):
    with visit(browser, server) as page:
        enter_key(page, "admin-key")
        yield page
    script.reset()


def click(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).first.click()


def run(page, verdict):
    click(page, "Run")
    expect(page.locator("#verdict")).to_contain_text(verdict)
    return page.locator(".answer").all()


def marked(answer, kind):
    return "".join(answer.locator(f".prompt .{kind}").all_text_contents())


def test_a_key_is_asked_for_kept_and_decides_what_is_shown(browser, server):
    with visit(browser, server) as page:
        expect(page.locator("#key-reason")).to_have_text("This server needs an API key.")
        enter_key(page, "wrong-key")
        expect(page.locator("#key-reason")).to_have_text("The server refused that key.")
        enter_key(page, "user-key")
        page.reload()
        expect(page.locator("#cluster-notice")).to_contain_text("only with an admin key")
        expect(page.locator("#replicas")).to_be_hidden()
        click(page, "API key")
        enter_key(page, "admin-key")
        expect(page.locator("#replicas tbody tr")).to_have_count(1)
        expect(page.locator("#model")).to_have_text("test-model")


@pytest.mark.slow
def test_the_cluster_view_follows_the_server(page, server):
    declared = server.http.post("/v1/spans", json={"text": MARKUP, "pin": True}).json()
    prompt = [{"type": "span", "id": declared["id"]}, {"type": "text", "text": "Why?"}]
    server.http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1})
    page.get_by_label("Filter spans").fill("onerror")
    row = page.locator("#spans tbody tr")
    for text in (MARKUP, "pinned", "device · local", "host · local", "disk · local"):
        expect(row).to_contain_text(text)
    hit_rate = server.http.get("/v1/cluster").json()["cache"]["hit_rate"]
    expect(page.locator("#figures strong").first).to_have_text(f"{hit_rate:.1%}")
    expect(page.locator("#tiers tbody tr").first).to_contain_text("of 16 MiB")
    server.http.delete(f"/v1/spans/{declared['id']}")
    expect(page.locator("#spans")).to_have_text("No span matches.")

    page.context.set_offline(True)
    expect(page.locator("#health")).to_have_text("Unreachable")
    page.context.set_offline(False)
    expect(page.locator("#health")).to_have_text("Ready")


def test_the_playground_colours_the_prompt_and_compares(page, script):
    texts = [f"First {MARKUP}", "Second document, née 文書."]
    script.opening = MARKUP
    click(page, "Playground", "link")
    click(page, "Remove")
    for field, text in zip(page.get_by_label("Document", exact=True).all(), texts, strict=True):
        field.fill(text)
    page.get_by_label("Max tokens").fill("4")
    reused, _ = run(page, "encoded its spans")
    assert marked(reused, "cached") == ""

    click(page, "Reorder")
    reused, plain = run(page, "With reuse, the first token came")
    assert marked(reused, "cached") == texts[1] + texts[0]
    assert marked(plain, "cached") == marked(plain, "anchor") == ""
    assert marked(plain, "computed") == reused.locator(".prompt").text_content()
    assert reused.locator(".output").text_content().startswith(MARKUP)

    page.get_by_label("Anchor ratio").fill("0.25")
    page.get_by_label("Compare with no reuse").uncheck()
    (reused,) = run(page, "Done")
    anchors = -(-len("".join(texts).encode()) // 4)
    expect(reused.locator(".meter")).to_contain_text(f" {anchors} anchor")
    assert marked(reused, "anchor")


def test_an_answer_streams_and_can_be_stopped_or_fail(page, server, script):
    async def fail():
        raise UnavailableError("no replica came back")

    script.opening, script.then = "So far", lambda: asyncio.sleep(600)
    click(page, "Playground", "link")
    click(page, "Run")
    expect(page.locator(".output").first).to_contain_text("So far")
    click(page, "Stop")
    expect(page.locator("#verdict")).to_have_text("Stopped.")
    server.wait_until_idle()
    script.then = fail
    run(page, "no replica came back")


def test_a_schema_is_corrected_saved_tried_and_deleted(page, server):
    click(page, "Schemas", "link")
    editor = page.get_by_label("Schema", exact=True)
    page.get_by_label("Name", exact=True).fill("<b>?#")
    click(page, "Save")
    expect(page.locator("#schema-status")).to_contain_text("'<b>?#' isn't a valid name")
    page.get_by_label("Name", exact=True).fill("trips")
    broken = SCHEMA.replace('Oslo.</module><module name="lima">', "😀</module><module>")
    error = server.http.put("/v1/schemas/broken", content=broken).json()["error"]
    editor.fill(broken)
    click(page, "Save")
    wrong = page.locator("#schema-editor .line").nth(2)
    expect(wrong.locator(".problem")).to_have_text(error["message"])
    assert editor.evaluate("e => e.value.slice(e.selectionStart)").startswith("<module>Lima")

    editor.fill(SCHEMA)
    assert page.locator("#schema-editor .line").all_text_contents() == SCHEMA.split("\n")
    editor.press("Control+Enter")
    expect(page.locator("#schema-status")).to_contain_text("Saved")
    page.reload()
    page.locator("#schema-list button").click()
    expect(editor).to_have_value(SCHEMA)

    click(page, "Try it")
    page.get_by_label("Max tokens").fill("2")
    reused, _ = run(page, "With reuse")
    assert "a week" in marked(reused, "cached") and "Oslo." in marked(reused, "cached")
    prompt = page.get_by_label("PML prompt")
    prompt.fill(prompt.input_value().replace("oslo", "olso"))
    run(page, "oslo")
    expect(page.locator("#pml-mode .wrong u")).to_have_text("<olso/>")

    click(page, "Schemas", "link")
    click(page, "Delete")
    expect(page.locator("#schema-list")).to_have_text("None yet.")
    assert server.http.get("/v1/schemas").json()["data"] == []


def test_the_examples_work_as_they_are_on_a_phone(page, server):
    page.set_viewport_size({"width": 390, "height": 800})
    click(page, "Schemas", "link")
    click(page, "Save")
    expect(page.locator("#schema-status")).to_contain_text("Saved")
    click(page, "Playground", "link")
    page.get_by_text("PML", exact=True).click()
    reused, _ = run(page, "With reuse")
    assert "puffins nest" in marked(reused, "cached") and "June" in marked(reused, "computed")
    for view in ("Cluster", "Playground", "Schemas"):
        click(page, view, "link")
        expect(page.locator(f"#{view.lower()}-view")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    server.http.delete("/v1/schemas/varrow")
