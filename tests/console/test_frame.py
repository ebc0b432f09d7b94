"""What holds on every screen: the key, the server's state, and a narrow window."""

import re
import threading

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from affix.cluster.api import console
from affix.cluster.launch.http_server import HttpServer
from support.console import (
    PHONE,
    click,
    enter_key,
    go_to,
    listed,
    marked,
    open_schema,
    put_collection,
    put_schema,
    rows,
    run,
    visit,
)

pytestmark = pytest.mark.slow

ALL_TEXT = """() => [
    document.body.textContent,
    ...[...document.querySelectorAll("input, textarea")].map((field) => field.value),
    JSON.stringify(sessionStorage),
].join()"""
OFF_SCREEN = """() => [...document.querySelectorAll("header *, main *, dialog *")]
    .filter((node) => node.getBoundingClientRect().right > innerWidth)
    .map((node) => node.outerHTML.slice(0, 80))"""

# Text under WCAG's 4.5:1. A canvas blends the backgrounds, whatever their notation.
FAINT = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    const paint = (colour) => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => linear(c / 255));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (node) => {
        if (node.parentElement) behind(node.parentElement);
        return paint(getComputedStyle(node).backgroundColor);
    };
    const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
    return [...document.querySelectorAll("body *:not(textarea)")]
        .filter((node) => node.checkVisibility() && hasText(node))
        .map((node) => [behind(node) / paint(getComputedStyle(node).color), node.outerHTML])
        .filter(([ratio]) => ratio < 4.5 && 1 / ratio < 4.5);
}"""


def test_a_key_is_asked_for_kept_and_decides_what_is_shown(browser, server):
    user = {"Authorization": "Bearer user-key"}
    server.http.post("/v1/spans", json={"text": "Our own.", "warm": True}, headers=user)
    with visit(browser, server) as page:
        expect(page.locator("#key-reason")).to_have_text("This server needs an API key.")
        click(page, "Cancel")
        expect(page.locator("#health")).to_have_text("Needs a key")
        expect(page.locator("#spans")).to_have_text("Unknown.")
        expect(page.locator("#cluster-notice")).to_have_text("This server needs an API key.")
        click(page, "API key")
        enter_key(page, "wrong-key")
        expect(page.locator("#key-reason")).to_have_text("The server refused that key.")
        enter_key(page, "user-key")
        page.reload()
        expect(page.locator("#cluster-limited")).to_be_visible()
        expect(page.locator("#replicas")).to_be_hidden()
        expect(rows(page, "#spans")).to_contain_text("device")
        click(page, "API key")
        enter_key(page, "admin-key")
        expect(rows(page, "#replicas")).to_have_count(1)
        expect(page.locator("#model")).to_have_text("test-model")


@pytest.mark.parametrize("key", ["user-key", ""])
def test_nothing_of_the_last_key_stays(page, server, key):
    put_schema(server, "secret-schema", "secret words", warm=True)
    put_collection(server, "secret-files", {"secret-name": "secret text"})
    expect(page.locator("#spans")).to_contain_text("secret-schema")
    go_to(page, "Collections")
    click(page, "Ask about it")
    page.get_by_label("secret-name").check()
    click(page, "Add 1 document")
    page.get_by_label("Question").fill("My own question")
    open_schema(page, "secret-schema").press("x")
    click(page, "Try it")
    page.get_by_label("Max tokens").fill("2")
    run(page, "With reuse")

    click(page, "API key")
    enter_key(page, key)
    expect(page.locator("#health")).to_have_text("Ready" if key else "Needs a key")
    left = page.evaluate(ALL_TEXT)
    assert "secret" not in left and "My own question" in left


def test_a_paused_server_is_not_ready_and_its_figures_are_stale(page, server):
    expect(rows(page, "#replicas")).to_have_count(1)
    resume = threading.Event()
    server.portal.start_task_soon(resume.wait)  # It blocks the server's event loop.
    try:
        expect(page.locator("#health")).to_have_text("Not answering")
        expect(page.locator("#cluster-notice")).to_contain_text("stale")
        expect(page.locator("#replicas.stale tbody tr")).to_have_count(1)
    finally:
        resume.set()
    expect(page.locator("#health")).to_have_text("Ready")
    expect(page.locator("#cluster-notice")).to_be_hidden()
    expect(page.locator(".stale")).to_have_count(0)


def test_nothing_is_claimed_of_a_server_that_is_starting_or_stopped(browser):
    front, files = HttpServer(drain_seconds=1), FastAPI()
    front.listen("127.0.0.1", 0)
    files.include_router(console.router)
    starting, front.app = front.app, files
    try:
        with visit(browser, front) as page:
            front.app = starting
            expect(page.locator("#cluster-notice")).to_have_text("The server is starting.")
            expect(page.locator("#health")).to_have_text("Not ready")
            expect(page.locator("#spans")).to_have_text("Unknown.")
            front.drain()
            expect(page.locator("#health")).to_have_text("Unreachable")
            for screen, pane in (("Collections", "collection"), ("Schemas", "schema")):
                go_to(page, screen)
                expect(page.locator(f"#{pane}s-notice")).to_have_text(
                    "The server can't be reached."
                )
                expect(page.locator(f"#{pane}-list")).to_have_text("Unknown.")
            go_to(page, "Playground")
            assert run(page, "The server can't be reached.") == []
    finally:
        front.drain()


def test_a_server_that_is_starting_shows_a_page_and_then_the_console(browser):
    front, files = HttpServer(drain_seconds=1), FastAPI()
    front.listen("127.0.0.1", 0)
    files.include_router(console.router)
    try:
        with visit(browser, front) as page:
            page.goto("/#schemas")
            expect(page.get_by_role("heading")).to_have_text("Affix is starting")
            front.app = files
            expect(page.locator("#schemas-view")).to_be_visible()
    finally:
        front.drain()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(page, server, scheme):
    page.emulate_media(color_scheme=scheme)
    put_collection(server, "island", {"ferry": "At seven."}, warm=True, pin=True)
    go_to(page, "Playground")
    page.get_by_label("Max tokens").fill("2")
    page.get_by_label("Anchor ratio").fill("0.2")
    for _ in range(2):
        run(page, re.compile("With reuse|encoded"))
        assert page.evaluate(FAINT) == []
    for screen, pane in (("Cluster", "#spans"), ("Collections", "#collection-documents")):
        go_to(page, screen)
        expect(page.locator(pane)).to_contain_text("disk")
        assert page.evaluate(FAINT) == []
    go_to(page, "Schemas")
    assert page.evaluate(FAINT) == []


def test_a_long_name_leaves_the_rest_of_its_row_alone(page, server):
    texts = {"short": "Text.", "a long name/" * 80: "Text."}
    put_collection(server, "island", texts, warm=True)
    go_to(page, "Collections")
    click(page, "Ask about it")
    for pane in ("#collection", "#picker"):
        expect(rows(page, pane).locator(".chip")).to_have_count(6)
        chips = rows(page, pane).first.locator(".chip").all()
        assert len({chip.bounding_box()["y"] for chip in chips}) == 1
    long, short = (
        box.bounding_box() for box in page.locator("#picker").get_by_role("checkbox").all()
    )
    assert long["width"] == short["width"]


def test_the_examples_work_and_every_screen_fits_a_phone(page, server):
    page.set_viewport_size(PHONE)
    put_collection(server, "c" * 128, {"folder/" * 40: "Some text."}, warm=True, ttl=600)
    go_to(page, "Schemas")
    click(page, "Save")
    expect(listed(page, "varrow")).to_contain_text("spans")
    assert page.evaluate(OFF_SCREEN) == []
    go_to(page, "Playground")
    page.get_by_text("PML", exact=True).click()
    reused, _ = run(page, "With reuse")
    assert "puffins nest" in marked(reused, "cached") and "June" in marked(reused, "computed")
    expect(page.locator("#verdict")).to_be_in_viewport()
    assert page.evaluate(OFF_SCREEN) == []
    for screen, pane in (("Cluster", "#spans"), ("Collections", "#collection-documents")):
        go_to(page, screen)
        expect(page.locator(pane)).to_contain_text("folder/")
        assert page.evaluate(OFF_SCREEN) == []
    click(page, "Ask about it")
    page.get_by_label("folder/").check()
    assert page.evaluate(OFF_SCREEN) == []
    click(page, "Add 1 document")
    assert page.evaluate(OFF_SCREEN) == []
