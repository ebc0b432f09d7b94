"""The Collections screen, and a collection's documents in the playground."""

import pytest
from playwright.sync_api import expect

from support.console import (
    MARKUP,
    click,
    control,
    go_to,
    listed,
    marked,
    put_collection,
    rows,
    run,
    visit,
)
from support.local_server import local_server
from support.tiny_models import tiny_model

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
    picker.get_by_label("Search names").fill("page 55")
    expect(rows(page, "#picker")).to_have_count(1)
    picker.get_by_label("page 55").check()
    click(page, "Add 3 documents")
    expect(page.get_by_label("Question")).to_be_focused()

    page.reload()
    expect(page.locator("#documents .stored summary")).to_have_text(["page 59", MARKUP, "page 55"])
    page.get_by_label("Max tokens").fill("2")
    reused, _ = run(page, "encoded some of its spans")
    assert marked(reused, "cached") == "Text 59.Marked up.Text 55."
    assert "Pasted." in marked(reused, "computed")


def pick(page, *names):
    for name in names:
        page.locator("#picker").get_by_label(name, exact=True).check()


def names(page, pane):
    return page.locator(f"{pane} [data-heading=Document]")


def test_a_question_has_the_salt_and_lead_in_that_its_documents_were_warmed_with(page, server):
    settings = {"warm": True, "cache_salt": MARKUP, "lead_in": "Notices to mariners."}
    put_collection(server, "salted", {"ferry": f"At seven. {MARKUP}"}, **settings)
    put_collection(server, "unsalted", {"lamp": "Lit in 1871."}, warm=True)
    go_to(page, "Collections")
    expect(page.locator("#collection-state")).to_contain_text(f"salt {MARKUP}")
    page.get_by_text("Lead-in", exact=True).click()
    expect(page.get_by_text("Notices to mariners.")).to_be_visible()
    click(page, "Ask about it")
    pick(page, "ferry")
    click(page, "Add 1 document")
    expect(page.get_by_label("Question")).to_have_value("")
    page.locator(".stored summary").click()
    expect(page.locator(".stored pre")).to_have_text(f"At seven. {MARKUP}")
    page.get_by_label("Question").fill("When?")
    page.get_by_label("Max tokens").fill("2")
    reused, _ = run(page, "With reuse")
    assert marked(reused, "cached") == f"At seven. {MARKUP}"

    click(page, "From a collection")
    page.get_by_label("Collection", exact=True).select_option("unsalted")
    pick(page, "lamp")
    click(page, "Add 1 document")
    expect(page.get_by_label("Question")).to_have_value("When?")
    run(page, "This one has that of salted, and unsalted is cached under another.")

    put_collection(server, "salted", {"ferry": "At eight."}, warm=True, cache_salt="new")
    reused, _ = run(page, "is cached under another")
    assert "At eight." in marked(reused, "cached")


def test_names_are_in_natural_order_and_found_by_any_part(page, server):
    ordered = ["a/Page 1", "a/page 2", "a/page 10", "B/Cafe\u0301", "b/STRASSE"]
    for name in ("set 10", "set 9"):
        put_collection(server, name, dict.fromkeys(ordered, "Text."), warm=False)
    go_to(page, "Collections")
    expect(page.locator("#collection-list .clip")).to_have_text(["set 9", "set 10"])
    click(page, "Ask about it")
    expect(names(page, "#picker")).to_have_text(ordered)
    pick(page, "a/page 2")
    search = page.locator("#picker").get_by_label("Search names")
    for part, found in [("PAGE 1", [0, 2]), ("caf\xe9", [3]), ("stra\xdfe", [4]), ("set", [])]:
        search.fill(part)
        search.press("Enter")
        expect(names(page, "#picker")).to_have_text([ordered[index] for index in found])
        expect(search).to_be_focused()
    expect(page.locator("#picker")).to_contain_text("No name holds that.")


def test_a_page_that_has_emptied_gives_way_to_the_last(page, server):
    put_collection(server, "island", {str(n): "Text." for n in range(1, 104)}, warm=False)
    go_to(page, "Collections")
    for first in ("1", "51"):
        expect(names(page, "#collection").first).to_have_text(first)
        click(page, "Next")
    expect(names(page, "#collection")).to_have_text(["101", "102", "103"])
    put_collection(server, "island", {"1": "Text.", "2": "Text."}, warm=False)
    expect(names(page, "#collection")).to_have_text(["1", "2"])
    expect(control(page, "Previous")).to_be_disabled()


def test_the_picker_follows_the_server(page, server):
    put_collection(server, "first", {"one": "Text."}, warm=False)
    go_to(page, "Playground")
    page.route("**/v1/collections**", lambda route: route.abort())
    click(page, "From a collection")
    expect(page.locator("#picker-notice")).to_have_text("The server can't be reached.")
    page.unroute("**/v1/collections**")
    pick(page, "one")
    put_collection(server, "first", {"one": "Text.", "more": "Text."}, warm=False)
    expect(names(page, "#picker")).to_have_text(["more", "one"])
    expect(page.get_by_label("one", exact=True)).to_be_checked()

    put_collection(server, "second", {"two": "Text."}, warm=False)
    server.http.delete("/v1/collections/first")
    expect(names(page, "#picker")).to_have_text(["two"])
    expect(page.locator("#picker-gone")).to_contain_text("first was deleted")
    expect(control(page, "Add")).to_be_disabled()


def test_no_collection_takes_the_place_of_one_that_was_deleted(page, server):
    for name in ("first", "second"):
        put_collection(server, name, {"one": "Text."}, warm=False)
    go_to(page, "Collections")
    expect(page.locator("#collection-name")).to_have_text("first")
    server.http.delete("/v1/collections/first")
    expect(listed(page, "first")).to_be_hidden()
    put_collection(server, "third", {})
    expect(listed(page, "third")).to_be_visible()
    expect(page.locator("#collection-gone")).to_contain_text("first was deleted")
    expect(page.locator("#collection")).to_be_hidden()
    listed(page, "second").click()
    expect(page.locator("#collection-name")).to_have_text("second")
    expect(page.locator("#collection-gone")).to_be_hidden()


def test_warm_says_why_documents_are_left_out(browser):
    with (
        local_server(tiny_model("llama"), engine={"device_cache": 1 << 20}) as server,
        visit(browser, server) as page,
    ):
        token_bytes = server.http.get("/v1/cluster").json()["model"]["kv_bytes_per_token"]
        texts = {str(n): f"{n:04}" * 50 for n in range((1 << 20) // token_bytes // 100)}
        put_collection(server, "large", texts, warm=True)
        go_to(page, "Collections")
        click(page, "Warm")
        expect(page.locator("#collection-error")).to_contain_text("uncached. It doesn't fit")
