"""Drives the console in a browser, over a real backend that a test can hold up."""

import asyncio
import threading
from contextlib import aclosing, closing, contextmanager
from dataclasses import replace

from playwright.sync_api import expect

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp;'
PHONE = {"width": 390, "height": 800}

expect.set_options(timeout=60_000)


class Scripted:
    """The real backend. A test may steer its answers, stall them, or make warming wait."""

    def __init__(self):
        self.warmings = threading.Semaphore(0)
        self.reset()

    def reset(self):
        self.opening, self.then, self.ration_warming, self.sampling = "", None, False, {}

    def around(self, backend):
        self._backend = backend
        return self

    def __getattr__(self, name):
        return getattr(self._backend, name)

    async def warm(self, *arguments):
        while self.ration_warming and not self.warmings.acquire(blocking=False):
            await asyncio.sleep(0.01)
        await self._backend.warm(*arguments)

    async def generate(self, requests):
        requests = [replace(r, sampling=replace(r.sampling, **self.sampling)) for r in requests]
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


@contextmanager
def visit(browser, server, key=None):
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
        if key:
            enter_key(page, key)
        yield page
        expect(page.locator("main img[onerror], main b, dialog img, dialog b")).to_have_count(0)
    assert errors == []
    assert all(url.startswith(f"{server.url}/") and "-key" not in url for url in urls)


def enter_key(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    click(page, "Use key")


def control(page, name, role="button"):
    return page.get_by_role(role, name=name, exact=True).first


def click(page, name):
    control(page, name).click()


def go_to(page, screen):
    control(page, screen, "link").click()
    expect(page.locator(f"#{screen.lower()}-view")).to_be_visible()


def run(page, verdict):
    click(page, "Run")
    expect(page.locator("#verdict")).to_contain_text(verdict)
    return page.locator(".answer").all()


def marked(answer, kind):
    return "".join(answer.locator(f".prompt .{kind}").all_text_contents())


def rows(page, pane):
    return page.locator(f"{pane} tbody tr")


def listed(page, name):
    return page.locator(".list").get_by_title(name, exact=True)


def open_schema(page, name):
    go_to(page, "Schemas")
    page.locator("#schema-list").get_by_title(name, exact=True).click()
    expect(page.get_by_label("Name", exact=True)).to_have_value(name)
    return page.get_by_label("Schema", exact=True)


def put_schema(server, name, words, **params):
    source = f'<schema>\n  <module name="note">{words}</module>\n</schema>'
    server.http.put(f"/v1/schemas/{name}", content=source, params=params).raise_for_status()
    return source


def put_collection(server, name, texts, **fields):
    body = {"documents": [{"name": own, "text": text} for own, text in texts.items()], **fields}
    server.http.put(f"/v1/collections/{name}", json=body).raise_for_status()
