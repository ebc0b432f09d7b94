"""The Schemas screen."""

import pytest
from playwright.sync_api import expect

from support.console import (
    MARKUP,
    click,
    control,
    go_to,
    listed,
    marked,
    open_schema,
    put_schema,
    run,
    visit,
)

SCHEMA = """<schema name="trips">
  <module name="plan">Plan <module name="days">for <param name="length" len="9"/></module>.</module>
  <union><module name="oslo">Oslo.</module><module name="lima">Lima.</module></union>
</schema>"""


def name_box(page):
    return page.get_by_label("Name", exact=True)


def editor_of(page):
    return page.get_by_label("Schema", exact=True)


def save(page, status):
    click(page, "Save")
    expect(page.locator("#schema-status")).to_contain_text(status)


def stored(server):
    names = [row["name"] for row in server.http.get("/v1/schemas").json()["data"]]
    return {name: server.http.get(f"/v1/schemas/{name}").json()["source"] for name in names}


def test_a_schema_is_corrected_saved_tried_and_deleted(page, server):
    go_to(page, "Schemas")
    editor = editor_of(page)
    name_box(page).fill("<b>?#")
    save(page, "'<b>?#' isn't a valid name")
    expect(name_box(page)).to_be_focused()
    expect(page.locator("#schema-editor .wrong")).to_have_count(0)
    name_box(page).fill("trips")
    broken = SCHEMA.replace('Oslo.</module><module name="lima">', "😀</module><module>")
    error = server.http.put("/v1/schemas/broken", content=broken).json()["error"]
    editor.fill(broken)
    click(page, "Save")
    wrong = page.locator("#schema-editor .line").nth(2)
    expect(wrong.locator(".problem")).to_have_text(error["message"])
    assert editor.evaluate("e => e.value.slice(e.selectionStart)").startswith("<module>Lima")

    editor.fill(SCHEMA.replace("Lima.", "x" * 5000))
    save(page, "module 'lima' is longer than the model's context")
    assert editor.evaluate("e => e.value.slice(e.selectionStart)").startswith('<module name="lima"')
    editor.fill(SCHEMA.replace("<param", "<parm"))
    save(page, "Saved")
    expect(page.locator("#schema-warnings")).to_contain_text("Line 2, column 52: <parm> isn't")

    editor.fill(SCHEMA)
    assert page.locator("#schema-editor .line").all_text_contents() == SCHEMA.split("\n")
    editor.press("Control+Enter")
    expect(page.locator("#schema-status")).to_contain_text("Saved:")
    expect(page.locator("#schema-warnings")).to_be_hidden()
    assert stored(server) == {"trips": SCHEMA}

    click(page, "Try it")
    page.get_by_label("Max tokens").fill("2")
    reused, _ = run(page, "With reuse")
    assert "Oslo." in marked(reused, "cached") and "length" in marked(reused, "computed")
    prompt = page.get_by_label("PML prompt")
    prompt.fill(prompt.input_value().replace("oslo", "olso"))
    run(page, "oslo")
    expect(page.locator("#pml-mode .wrong u")).to_have_text("<olso/>")

    go_to(page, "Schemas")
    click(page, "Delete")
    expect(page.locator("#schema-list")).to_have_text("None saved yet.")
    expect(editor).to_have_value(SCHEMA)
    assert stored(server) == {}


@pytest.mark.slow
def test_buttons_act_on_what_is_shown_while_another_schema_encodes(page, server, script):
    other = put_schema(server, "other", "Delete me.")
    script.ration_warming = True
    go_to(page, "Schemas")
    name_box(page).fill("large")
    editor_of(page).fill(SCHEMA)
    save(page, "Encoding…")
    editor = open_schema(page, "other")
    expect(listed(page, "large")).to_contain_text("Encoding…")
    script.ration_warming = False
    expect(page.locator("#schema-list").get_by_title("large")).to_contain_text("spans")
    expect(editor).to_have_value(other)
    expect(page.locator("#schema-status")).to_have_text("This is the saved version.")
    name_box(page).fill("large")
    expect(control(page, "Delete")).to_be_disabled()
    name_box(page).fill("other")
    click(page, "Delete")
    expect(page.locator("#schema-status")).to_contain_text("Deleted")
    assert stored(server) == {"large": SCHEMA}


@pytest.mark.slow
def test_two_tabs_are_told_of_each_others_edits(browser, page, server):
    source = put_schema(server, "shared", "First.", ttl=600)
    ours, theirs = source.replace("First.", "Ours."), source.replace("First.", MARKUP)
    open_schema(page, "shared").fill(ours)
    with visit(browser, server, "admin-key") as other:
        open_schema(other, "shared").fill(theirs)
        save(other, "Saved")
        save(page, "Not saved.")
        expect(page.locator("#schema-conflict")).to_contain_text("was changed elsewhere")
        expect(page.locator("#schema-rival")).to_have_text(theirs)
        expect(editor_of(page)).to_have_value(ours)
        assert stored(server) == {"shared": theirs}

        click(page, "Replace it with mine")
        expect(editor_of(other)).to_have_value(ours)
        assert server.http.get("/v1/schemas/shared").json()["expires"]

        # A pin is no conflict, and is kept.
        editor_of(other).fill(theirs)
        server.http.patch("/v1/schemas/shared", json={"pin": True})
        save(other, "Saved")
        assert server.http.get("/v1/schemas/shared").json()["pinned"]

    click(page, "New")
    name_box(page).fill("shared")
    save(page, "Not saved.")
    expect(page.locator("#schema-conflict")).to_contain_text("already exists")
    click(page, "Use the stored version")
    expect(editor_of(page)).to_have_value(theirs)


@pytest.mark.slow
def test_try_it_starts_clean_and_the_keyboard_keeps_its_place(page, server):
    source = put_schema(server, "trips", 'Go to <param name="city" len="8"/>.')
    go_to(page, "Playground")
    page.get_by_label("Max tokens").fill("2")
    run(page, "encoded its spans")
    go_to(page, "Schemas")
    listed(page, "trips").press("Enter")
    expect(listed(page, "trips")).to_have_attribute("aria-current", "true")
    expect(listed(page, "trips")).to_be_focused()
    editor_of(page).fill(source.replace("Go", "Fly"))
    control(page, "Try it").press("Enter")
    prompt = page.get_by_label("PML prompt")
    expect(prompt).to_be_focused()
    assert '<note city="city"/>' in prompt.input_value()
    expect(page.locator("#pml-note")).to_contain_text("unsaved edits aren't in it")
    expect(page.locator(".answer")).to_have_count(0)
    expect(page.locator("#verdict")).to_contain_text("Run a prompt")


@pytest.mark.slow
def test_a_reload_loses_no_draft_and_mislabels_none(page, server):
    source = put_schema(server, "varrow", "Not the example.")
    go_to(page, "Schemas")
    expect(name_box(page)).to_have_value("varrow-2")
    name_box(page).fill("new")
    editor_of(page).fill(SCHEMA)
    open_schema(page, "varrow").fill(source + "<!-- more -->")
    page.reload()
    expect(name_box(page)).to_have_value("varrow")
    expect(editor_of(page)).to_have_value(source + "<!-- more -->")
    expect(page.locator("#schema-status")).to_have_text("Edited, and not saved.")
    click(page, "Discard")
    expect(editor_of(page)).to_have_value(source)
    listed(page, "new").click()
    expect(editor_of(page)).to_have_value(SCHEMA)
