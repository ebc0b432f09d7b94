"""The Playground screen."""

import asyncio
import threading

import pytest
from playwright.sync_api import expect

from affix.cluster.routing.interface import UnavailableError
from support.console import MARKUP, click, control, go_to, marked, run, visit
from support.http_calls import fresh, ok
from support.local_server import local_server
from support.tiny_models import tiny_model
from support.tiny_vision import png, vision_model

END_OF_TURN = 258


def documents(page):
    return page.get_by_label("Document", exact=True)


PASTE = """(bytes) => {
  const clipboardData = new DataTransfer();
  clipboardData.items.add(new File([Uint8Array.from(bytes)], "shot.png", { type: "image/png" }));
  document.body.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
}"""


@pytest.mark.slow
def test_it_takes_images_by_file_and_by_paste(browser):
    files = [("a.png", "image/png", png(1)), ("b.gif", "image/gif", b"GIF89a")]
    with local_server(vision_model("idefics3")) as server, visit(browser, server) as page:
        go_to(page, "Playground")
        with page.expect_file_chooser() as chooser:
            click(page, "Add image")
        chooser.value.set_files([{"name": n, "mimeType": t, "buffer": b} for n, t, b in files])
        expect(page.get_by_text("b.gif isn't a PNG, JPEG or WebP image.")).to_be_visible()
        page.evaluate(PASTE, list(png(2)))
        expect(page.get_by_alt_text("The image")).to_have_count(2)
        page.get_by_label("Max tokens").fill("2")
        run(page, "encoded its spans")
        click(page, "Reorder")
        reused, _ = run(page, "With reuse, the first token came")
        assert marked(reused, "cached").count("<global-img><image>\u00d716") == 2


def test_it_colours_the_prompt_and_compares(page, script):
    texts = [f"First {MARKUP}", "Second document, née 文書."]
    script.opening = MARKUP
    go_to(page, "Playground")
    click(page, "Remove")
    for field, text in zip(documents(page).all(), texts, strict=True):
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

    page.get_by_label("Anchor ratio").fill("1")
    run(page, "The answers are the same. Every span token was an anchor")

    page.get_by_label("Anchor ratio").fill("0.25")
    page.get_by_label("Compare with no reuse").uncheck()
    (reused,) = run(page, "Done")
    anchors = -(-len("".join(texts).encode()) // 4)
    expect(reused.locator(".meter")).to_contain_text(f" {anchors} anchor")
    chosen = marked(reused, "anchor")
    assert chosen

    (reused,) = run(page, "Done")
    expect(reused.locator(".meter")).to_contain_text("reused anchor")
    assert marked(reused, "reused") + marked(reused, "anchor") == chosen


def test_only_an_answer_that_max_tokens_ended_is_marked(page, script):
    go_to(page, "Playground")
    page.get_by_label("Max tokens").fill("3")
    script.sampling = {"ignore_eos": True}
    for answer in run(page, "encoded its spans"):
        expect(answer.locator(".notice")).to_contain_text("Cut off at 3 tokens")
    script.sampling = {"logit_bias": {END_OF_TURN: 100}}
    for answer in run(page, "With reuse"):
        expect(answer.locator(".notice")).to_be_hidden()


def test_an_answer_can_be_stopped_or_fail_and_the_focus_stays(page, server, script):
    async def fail():
        raise UnavailableError("no replica came back")

    async def hang_up():
        await asyncio.to_thread(seen.wait, 60)
        raise asyncio.CancelledError

    seen = threading.Event()
    script.opening, script.then = "So far", lambda: asyncio.sleep(600)
    go_to(page, "Playground")
    control(page, "Run").press("Enter")
    expect(page.locator(".output").first).to_contain_text("So far")
    expect(control(page, "Run")).to_be_focused()
    expect(control(page, "Run")).to_be_disabled()
    control(page, "Stop").press("Enter")
    expect(page.locator("#verdict")).to_have_text("Stopped.")
    expect(control(page, "Run")).to_be_focused()
    server.wait_until_idle()
    script.then = fail
    run(page, "No replica came back.")
    script.then = hang_up
    click(page, "Run")
    expect(page.locator(".output").first).to_contain_text("So far")
    seen.set()
    expect(page.locator("#verdict")).to_contain_text("The connection to the server was lost")
    expect(page.locator(".output")).to_contain_text("So far")


def test_a_reload_keeps_what_was_typed(page):
    go_to(page, "Playground")
    click(page, "Add document")
    page.keyboard.insert_text(f"Pasted\n{MARKUP}")
    click(page, "Reorder")
    page.get_by_label("Question").fill("Mine?")
    page.get_by_label("Anchor ratio").fill("0.5")
    page.get_by_text("PML", exact=True).click()
    page.get_by_label("PML prompt").fill("<prompt>half done")
    page.reload()
    expect(page.get_by_label("PML prompt")).to_have_value("<prompt>half done")
    page.get_by_text("Documents", exact=True).click()
    expect(documents(page)).to_have_count(4)
    expect(documents(page).nth(2)).to_have_value(f"Pasted\n{MARKUP}")
    expect(page.get_by_label("Question")).to_have_value("Mine?")
    expect(page.get_by_label("Anchor ratio")).to_have_value("0.5")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llada", "modernbert"])
def test_a_diffusion_model_answers_with_its_default_anchors(browser, family):
    text = "The ferry leaves at seven."
    with local_server(tiny_model(family)) as server, visit(browser, server) as page:
        go_to(page, "Playground")
        click(page, "Remove")
        click(page, "Remove")
        documents(page).fill(text)
        page.get_by_label("Max tokens").fill("8")
        run(page, "encoded its spans")
        reused, plain = run(page, "With reuse")
        tokens = len(server.engine.prompts.tokenizer.encode(text))
        anchors = -(-tokens // 5)
        expect(reused.locator(".meter")).to_contain_text(
            f"{tokens - anchors} cached · {anchors} anchor"
        )
        assert text in marked(plain, "computed")
        go_to(page, "Cluster")
        expect(page.locator("#spans [data-heading=Tokens]")).to_have_text(str(tokens))


def test_it_says_where_reused_text_came_from(browser):
    notes, manual = ("".join(fresh(32) for _ in range(16)) for _ in range(2))
    with local_server(tiny_model("llama"), discover=True) as server, visit(browser, server) as page:
        body = {"documents": [{"name": "ferry.txt", "text": manual}], "match": True}
        ok(server.http.put("/v1/collections/island", json=body))
        earlier = {"prompt": notes, "max_tokens": 1}
        ok(server.http.post("/v1/completions", json=earlier, headers={"x-request-id": "first"}))
        go_to(page, "Playground")
        page.get_by_label("Max tokens").fill("1")
        page.get_by_label("Question").fill(f"{notes} | {manual[:300]} | {'why? ' * 30}")
        reused, _ = run(page, "encoded some of its spans")
        expect(reused.locator(".origin")).to_contain_text(
            ["300 tokens from island/ferry.txt, characters 0 to 300", "the earlier request first"]
        )
