"""Images through the three dialects, their refusals, and collections of them."""

import base64
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from transformers.image_utils import load_image

from affix.cluster.api import limits
from affix.cluster.cli import main
from affix.utils.images import MAX_IMAGE_BYTES, data_url, decode_image
from support.http_calls import fresh, ok, sources, text
from support.local_server import anthropic_client, local_server
from support.tiny_models import tiny_model
from support.tiny_vision import image_part, picture, png, reference_answer, saved, vision_model
from support.tool_templates import tool_model

QUESTION = "Which of these shows the ferry?"
GREEDY = {"temperature": 0, "ignore_eos": True}


class ImageHost(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response({"/moved": 302, "/absent": 404}.get(self.path, 200))
        self.send_header("Location", "/ferry.png")
        self.end_headers()
        self.wfile.write(bytes(MAX_IMAGE_BYTES + 1) if self.path == "/huge" else png(1))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Two on loopback, of which the server lists the first."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), ImageHost) for _ in range(2)]
    for each in servers:
        each.paths, each.address = [], f"127.0.0.1:{each.server_port}"
        threading.Thread(target=each.serve_forever, args=(0.02,)).start()
    yield servers
    for each in servers:
        each.shutdown()
        each.server_close()


@pytest.fixture(scope="module")
def server(hosts):
    with local_server(vision_model("idefics3"), image_hosts=(hosts[0].address,)) as server:
        yield server


def post(server, *parts, **fields):
    body = {"messages": [{"role": "user", "content": [*parts, text(QUESTION)]}], "max_tokens": 8}
    return server.http.post(
        "/v1/chat/completions", json=body | GREEDY | {"return_token_ids": True} | fields
    )


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]


def linked(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}


def block(file):
    data = base64.b64encode(file).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def test_three_dialects_give_transformers_answer(server):
    prompt, answer, _ = reference_answer("idefics3", png(1), png(2), QUESTION)
    chat = ok(post(server, image_part(png(1)), image_part(png(2))))
    assert (chat["prompt_token_ids"], chat["choices"][0]["token_ids"]) == (prompt, answer)
    said = chat["choices"][0]["message"]["content"]

    images = [{"type": "input_image", "image_url": data_url(png(seed))} for seed in (1, 2)]
    content = [*images, {"type": "input_text", "text": QUESTION}]
    response = server.openai.responses.create(
        model="",
        input=[{"role": "user", "content": content}],
        max_output_tokens=8,
        extra_body=GREEDY,
    )
    assert (response.output_text, response.usage.input_tokens) == (said, len(prompt))
    later = server.openai.responses.create(
        model="", input="And?", previous_response_id=response.id, max_output_tokens=1
    )
    assert later.usage.input_tokens_details.cached_tokens > len(prompt) - 16

    with anthropic_client(server.url) as client:
        messages = [{"role": "user", "content": [block(png(1)), block(png(2)), text(QUESTION)]}]
        message = client.messages.create(
            model="", messages=messages, max_tokens=8, extra_body=GREEDY
        )
        assert message.content[0].text == said
        assert message.usage.cache_read_input_tokens > len(prompt) - 17
        assert client.messages.count_tokens(model="", messages=messages).input_tokens == len(prompt)


def test_a_tools_image_is_read_in_every_dialect(tmp_path):
    call = {"name": "shoot", "arguments": "{}"}
    image, opening = png(1), {"role": "user", "content": "Take a screenshot."}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(image)]}
    output = [{"type": "input_image", "image_url": data_url(image)}]
    use = {"type": "tool_use", "id": "a", "name": "shoot", "input": {}}
    bodies = {
        "chat/completions": [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
            {"role": "tool", "tool_call_id": "a", "content": [image_part(image)]},
        ],
        "messages": [
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
        ],
        "responses": [
            {"type": "function_call", "call_id": "a", **call},
            {"type": "function_call_output", "call_id": "a", "output": output},
        ],
    }
    layouts = []
    with local_server(tool_model(tmp_path, base=vision_model("idefics3"))) as server:
        requests = server.engine.inputs.requests
        server.engine.inputs.requests = lambda own: layouts.append(own[0].layout) or requests(own)
        for path, turns in bodies.items():
            name = "input" if path == "responses" else "messages"
            body = {name: [opening, *turns], "max_tokens": 1, "max_output_tokens": 1}
            ok(server.http.post(f"/v1/{path}", json=body))
    assert layouts[0] == layouts[1] == layouts[2]
    assert [each.image.data for each in layouts[0].inputs] == [image] * 5


def test_spans_are_reused_in_any_order_and_routed_to():
    with local_server(vision_model("qwen3_vl"), more_engines=[{}]) as server:
        parts = [image_part(png(seed), span=True) for seed in (1, 2, 3)]
        first = ok(post(server, *parts))
        for order in (parts[::-1], parts[1:], [parts[2], text("and"), parts[0]]):
            server.replica()  # Brings the router's view of the caches up to date.
            again = ok(post(server, *order))
            assert again["affix"]["replica"] == first["affix"]["replica"]
            assert set(sources(again)) == {"device"}
        assert sources(first) == ["computed"] * 3


def test_discovery_makes_spans_of_images_unless_a_request_opts_out():
    prompt, answer, _ = reference_answer("idefics3", png(2), png(1), QUESTION)
    with local_server(vision_model("idefics3"), discover=True) as server:
        parts = [image_part(png(seed)) for seed in (1, 2)]
        assert sources(ok(post(server, *parts))) == ["computed"] * 2
        assert sources(ok(post(server, *parts[::-1]))) == ["device"] * 2
        exact = ok(post(server, *parts[::-1], discover=False))
        assert (sources(exact), exact["choices"][0]["token_ids"]) == ([], answer)
        assert exact["prompt_token_ids"] == prompt


def _turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


FILES = {
    "rotated JPEG": lambda: saved(picture(1), "JPEG", exif=_turned()),
    "rotated WebP": lambda: saved(picture(1), "WEBP", exif=_turned()),
    "progressive CMYK": lambda: saved(picture(1, mode="CMYK"), "JPEG", progressive=True),
    "a phone's pair": lambda: saved(picture(1), "MPO", save_all=True, append_images=[picture(2)]),
    "transparent PNG": lambda: saved(picture(1, mode="RGBA")),
    "transparent WebP": lambda: saved(picture(1, mode="RGBA"), "WEBP"),
    "palette": lambda: saved(picture(1).convert("P"), transparency=3),
    "grey": lambda: saved(picture(1, mode="LA")),
    "animated": lambda: saved(picture(1), "WEBP", save_all=True, append_images=[picture(2)]),
}


@pytest.mark.parametrize("kind", FILES)
def test_files_give_what_transformers_loads(server, kind):
    file = FILES[kind]()
    ours, theirs = decode_image(file), load_image(data_url(file))
    assert (ours.size, ours.tobytes()) == (theirs.size, theirs.tobytes())
    expected = reference_answer("idefics3", file, QUESTION, tokens=2)[1]
    assert ok(post(server, image_part(file), max_tokens=2))["choices"][0]["token_ids"] == expected


def _claiming(width, height):
    """A PNG whose header promises pixels that it lacks."""
    header = b"IHDR" + struct.pack(">II", width, height) + png(1)[24:29]
    return png(1)[:12] + header + struct.pack(">I", zlib.crc32(header)) + png(1)[33:]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(png(1)[:900]), "is a damaged PNG image"),
        (data_url(png(1)[:20]), "is a damaged PNG image"),
        (data_url(saved(picture(1), "JPEG")[:700]), "is a damaged JPEG image"),
        (data_url(saved(picture(1), "WEBP")[:200]), "is a damaged WEBP image"),
        (data_url(saved(picture(1), "GIF")), "isn't a PNG, JPEG or WebP image"),
        (data_url(_claiming(9000, 9000)), "limit of 67,108,864 pixels"),
        (data_url(_claiming(90000, 90000)), "limit of 67,108,864 pixels"),
        ("data:image/png;base64,", "is empty"),
        ("data:image/png;base64,é!", "isn't valid base64"),
        ("data:image/png,abc", "isn't a data URL"),
        ("ferry.png", "needs a data URL"),
        ("file:///ferry.png", "needs a data URL"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_image_is_refused_by_its_place(server, url, cause):
    error = refusal(post(server, image_part(png(1)), linked(url)))
    assert error["param"] == "messages[0].content[1]"
    assert error["message"].startswith("messages[0].content[1]: the image ")
    assert cause in error["message"]


def test_the_other_dialects_name_the_place_too(server):
    messages = [{"role": "user", "content": [text("Look"), block(png(1)[:900])]}]
    response = server.http.post("/v1/messages", json={"messages": messages, "max_tokens": 1})
    assert "messages[0].content[1]: the image is a damaged" in refusal(response)["message"]
    content = [{"type": "input_image", "image_url": "data:,"}]
    response = server.http.post(
        "/v1/responses", json={"input": [{"role": "user", "content": content}]}
    )
    assert refusal(response)["param"] == "input[0].content[0]"


def test_too_many_are_refused_before_any_is_decoded(server, monkeypatch):
    damaged = [image_part(png(1)[:900])] * (limits.MAX_IMAGES + 1)
    assert "content[100]: the image is over the limit" in refusal(post(server, *damaged))["message"]
    long = post(server, *[image_part(png(1))] * 60, damaged[0])
    assert refusal(long)["code"] == "context_length_exceeded"
    monkeypatch.setattr(limits, "MAX_ALL_IMAGES_BYTES", len(png(1)))
    assert (
        "request's images over" in refusal(post(server, image_part(png(1)), damaged[0]))["message"]
    )


def test_only_listed_hosts_are_fetched_from(server, hosts):
    listed, other = hosts
    fetched = ok(post(server, linked(f"http://{listed.address}/ferry.png")))
    assert fetched["choices"][0]["token_ids"] == reference_answer("idefics3", png(1), QUESTION)[1]
    for path, cause in (
        ("moved", "answered 302"),
        ("absent", "answered 404"),
        ("huge", "larger than"),
    ):
        assert cause in refusal(post(server, linked(f"http://{listed.address}/{path}")))["message"]
    assert listed.paths == ["/ferry.png", "/moved", "/absent", "/huge"]
    for host in other.address, f"{listed.address}@{other.address}":
        assert "--image-hosts" in refusal(post(server, linked(f"http://{host}/a.png")))["message"]
    assert other.paths == []


def test_a_model_for_text_refuses_an_image_by_its_place(hosts):
    with local_server(tiny_model("llama")) as server:
        error = refusal(post(server, image_part(png(1))))
        assert error["message"].endswith("[0]: the image can't be used: this model reads only text")
        documents = [{"name": "a", "image": data_url(png(1))}]
        error = refusal(server.http.put("/v1/collections/c", json={"documents": documents}))
        assert "reads only text" in error["documents"]["a"]


def test_sync_loads_a_folders_images_and_deleting_one_drops_its_kv(server, tmp_path, capsys):
    files = {"a.png": png(11), "b.jpg": FILES["rotated JPEG"](), "cut.png": png(12)[:900]}
    for name, data in {**files, "note.txt": data_url(png(13)).encode()[:200]}.items():
        (tmp_path / name).write_bytes(data)
    name = fresh().split()[0]
    command = ["collection", "sync", name, str(tmp_path), "--url", server.url, "--match", "--warm"]
    assert main(command) == 1
    printed = capsys.readouterr()
    assert "3 sent" in printed.out and "3 of 3 documents are warm" in printed.out
    assert "Skipped cut.png: it is a damaged PNG image" in printed.err
    main(command)
    assert "0 sent, 0 removed, 3 unchanged" in capsys.readouterr().out
    documents = f"/v1/collections/{name}/documents"
    assert ok(server.http.get(f"{documents}/a.png"))["image"] == data_url(png(11))
    assert ok(server.http.get(f"{documents}/note.txt"))["text"].startswith("data:")

    same_pixels = image_part(saved(picture(11), "WEBP", lossless=True))
    answer = ok(post(server, {"type": "span", "collection": name, "name": "b.jpg"}, same_pixels))
    spans = answer["affix"]["spans"]
    assert [(s["name"], s["source"]) for s in spans] == [("b.jpg", "device"), ("a.png", "device")]

    ok(server.http.patch(f"/v1/collections/{name}", json={"remove": ["a.png"]}))
    assert sources(ok(post(server, same_pixels))) == []
    assert sources(ok(post(server, same_pixels | {"span": True}))) == ["computed"]
