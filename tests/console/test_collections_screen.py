"""The Collections screen, and a collection's documents in the playground."""

import pytest
from playwright.sync_api import expect

from support.console import MARKUP, click, control, go_to, listed, marked, put_collection, rows, run

pytestmark = pytest.mark.slow


def test_warming_is_followed_from_start_to_end(page, server, script):
    go_to(page, "Collections")
    expect(page.locator("#no-collections")).to_contain_text("affix collection sync")
    # Each is long enough to be warmed on its own.
    put_collection(server, "island", {name: name * 600 for name in "abc"}, warm=False, match=True)
    state, held = (
        page.locator("#collection-state"),
        page.locator("#collection [data-heading='Held in']"),
    )
    expect(state).to_contain_text("Warming is off0.0%")
    expect(held).to_have_text(["not cached"] * 3)

    script.ration_warming = True
    click(page, "Warm")
    script.warmings.release()
    expect(state).to_contain_text("Warming33.3%1 of 3 documents cached")
    expect(held).to_have_text(["devicehostdisk", "not cached", "not cached"])
    expect(listed(page, "island")).to_contain_text("warming, 1 cached")
    script.ration_warming = False
    for words in ("Warming has ended100.0%", "device 3host 3disk 3", "1,800 tokens"):
        expect(state).to_contain_text(words)
    expect(control(page, "Warm")).to_be_disabled()
    server.http.delete("/v1/collections/island")
    expect(page.locator("#collection")).to_be_hidden()


def test_documents_are_picked_from_any_page_and_reused(page, server):
    put_collection(server, "empty", {})
    texts = {f"page {number:02}": f"Text {number}." for number in range(60)}
    put_collection(server, "odd %23%3F é", texts | {MARKUP: "Marked up."}, warm=True)
    go_to(page, "Playground")
    page.get_by_label("Document", exact=True).first.fill("Pasted.")
    click(page, "From a collection")
    picker = page.locator("#picker")
    expect(picker).to_contain_text("It has no documents.")
    picker.get_by_label("Collection", exact=True).select_option("odd #? é")
    expect(rows(page, "#picker")).to_have_count(50)
    click(page, "Next")
    picker.get_by_label("page 59").check()
    expect(control(page, "Next")).to_be_disabled()
    click(page, "Previous")
    picker.get_by_label(MARKUP).check()
    picker.get_by_label("Name starts with").fill("page 55")
    expect(rows(page, "#picker")).to_have_count(1)
    picker.get_by_label("page 55").check()
    click(page, "Add 3 documents")
    expect(page.get_by_label("Question")).to_be_focused()

    page.reload()
    expect(page.locator("#documents .stored")).to_have_text(["page 59", MARKUP, "page 55"])
    page.get_by_label("Max tokens").fill("2")
    reused, _ = run(page, "encoded some of its spans")
    assert marked(reused, "cached") == "Text 59.Marked up.Text 55."
    assert "Pasted." in marked(reused, "computed")
