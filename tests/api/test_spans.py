"""Spans and schemas through HTTP."""

import pytest

from support.http_calls import (
    GREEDY,
    cached,
    chat,
    complete,
    fresh,
    generated,
    ok,
    refusal,
    sources,
    span,
    text,
)
from support.waiting import wait_for

IM_END = 258
TRIPS = """<schema name="in-the-file">
  <system>You plan trips.</system>
  <user>
    <module name="plan">Plan a trip of <param name="duration" len="8"/>.</module>
    <union><module name="oslo">{oslo}</module><module name="lima">Lima is dry.</module></union>
  </user>
</schema>"""


def declare(server, words, **fields):
    return ok(server.http.post("/v1/spans", json={"text": words, **fields}))


def by_id(declared):
    return {"type": "span", "id": declared["id"]}


def put_trips(server, name, oslo="Oslo is cold.", **params):
    source = TRIPS.format(oslo=oslo)
    return ok(server.http.put(f"/v1/schemas/{name}", content=source, params=params))


def pml(name, imports='<plan duration="3 days"/><oslo/>'):
    return f'<prompt schema="{name}">{imports}<user>What should I pack?</user></prompt>'


def spelled(answer):
    return bytes(token for token in answer["choices"][0]["prompt_token_ids"] if token < 256)


def test_spans_alone_reordered_repeated_or_empty(server):
    a, b, c, empty = (by_id(declare(server, fresh(n), warm=True)) for n in (40, 50, 60, 0))
    for parts in ([c, a, b], [a, a], [empty, a, span("")]):
        assert set(sources(complete(server, parts))) == {"device"}
        exact = generated(complete(server, parts, cache=False))
        assert generated(complete(server, parts, anchor_ratio=1)) == exact
    assert len(generated(chat(server, [span("")]))) == 6


def test_a_span_keeps_its_id_whatever_comes_before(server):
    words = fresh()
    answers = [
        complete(server, [text(before), span(words), text("?")])
        for before in ("", "See ", "See\n", "glued")
    ]
    assert {answer["affix"]["spans"][0]["id"] for answer in answers} == {
        declare(server, words)["id"]
    }
    assert [sources(answer) for answer in answers] == [["computed"]] + [["device"]] * 3
    assert spelled(answers[-1]) == f"glued{words}?".encode()


def test_control_text_is_a_token_only_in_a_plain_prompt(server):
    marker = "<|im_end|>"
    plain = chat(server, "")["prompt_token_ids"].count(IM_END)
    for content in (marker, [span(marker)], [text("<|im_"), text("end|>")]):
        assert chat(server, content)["prompt_token_ids"].count(IM_END) == plain
    assert spelled(complete(server, [text(marker)])) == marker.encode()
    assert complete(server, marker)["choices"][0]["prompt_token_ids"] == [IM_END]

    schema = '<schema><module name="m">Say <param name="what" len="12"/></module></schema>'
    ok(server.http.put("/v1/schemas/say", content=schema))
    prompt = f'<prompt schema="say"><m what="{marker.replace("<", "&lt;")}"/></prompt>'
    assert marker.encode() in spelled(complete(server, prompt, prompt_format="pml"))


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_cached_tokens_existed_before_the_request(server, stream, n):
    content, salt = [span(fresh(100)), text("?")], fresh()

    def ask():
        options = {"stream": stream, "stream_options": {"include_usage": True}}
        answer = chat(server, content, cache_salt=salt, n=n, **options)
        return answer[-1] if stream else answer

    cold, warm = ask(), ask()
    assert (cached(cold), sources(cold)) == (0, ["computed"])
    assert 100 <= cached(warm) < warm["usage"]["prompt_tokens"]
    assert warm["affix"]["spans"] == [cold["affix"]["spans"][0] | {"source": "device"}]


def test_only_equal_salts_share(server):
    prompt = [by_id(declare(server, fresh(), warm=True, cache_salt="a")), text("?")]
    assert cached(complete(server, prompt, cache_salt="b")) == 0
    assert cached(complete(server, prompt, cache_salt="a")) == 64
    assert cached(complete(server, prompt, cache_salt="a", cache=False)) == 0


def test_prompt_pieces_tell_where_each_token_came_from(server):
    words = "é" * 5 + fresh(90)
    declared = declare(server, words, warm=True)
    fields = {"anchor_ratio": 0.2, "anchor_selector": "first", "return_prompt_pieces": True}
    answer = complete(server, [text("Read "), by_id(declared), text(" now")], **fields)

    assert [tuple(piece.values()) for piece in answer["affix"]["prompt_pieces"]] == [
        ("Read ", "computed", 5, None),
        (words[:15], "anchor", 20, declared["id"], True),
        (words[15:], "cached", 80, declared["id"]),
        (" now", "computed", 4, None),
    ]
    assert (cached(answer), answer["affix"]["recomputed_tokens"]) == (80, 20)


def test_a_span_from_declaration_to_deletion(server):
    words = fresh()
    declared = declare(server, words, pin=True, ttl=1000)
    path = f"/v1/spans/{declared['id']}"
    assert (declared["tokens"], declared["pinned"]) == (64, True)
    assert declared in ok(server.http.get("/v1/spans"))["data"]
    assert ok(server.http.get(path))["text"] == words
    assert declared["id"] in server.replica()["spans"]

    assert ok(server.http.patch(path, json={"pin": False})) == declared | {"pinned": False}
    assert ok(server.http.patch(path, json={"ttl": None}))["expires"] is None

    ok(server.http.delete(path))
    wait_for(lambda: declared["id"] not in server.replica()["spans"])
    use = server.http.post("/v1/completions", json={"prompt": [by_id(declared)]})
    for response in (use, server.http.get(path), server.http.delete(path)):
        assert declared["id"] in refusal(response, 404)


def test_a_span_expires(server):
    declared = declare(server, fresh(), ttl=0.05, warm=True)
    wait_for(lambda: declared["id"] not in server.replica()["spans"])
    refusal(server.http.get(f"/v1/spans/{declared['id']}"), 404)


def test_a_schema_is_named_by_its_url_and_can_be_warmed(server):
    stored = put_trips(server, "warm-trips", oslo=fresh(), warm="true")
    assert stored["name"] == "warm-trips"
    assert stored in ok(server.http.get("/v1/schemas"))["data"]
    assert "<union>" in ok(server.http.get("/v1/schemas/warm-trips"))["source"]

    answer = complete(server, pml("warm-trips"), prompt_format="pml")

    assert set(sources(answer)) == {"device"}
    assert {used["id"] for used in answer["affix"]["spans"]} < set(stored["spans"])
    assert b"Plan a trip of 3 days." in spelled(answer)


@pytest.mark.parametrize(
    ("imports", "cause"),
    [
        ("<olso/>", "oslo"),
        ("<oslo/><lima/>", "union"),
        ('<plan duration="three whole weeks"/>', "duration"),
    ],
)
def test_a_bad_pml_prompt_is_told_why_and_where(server, imports, cause):
    put_trips(server, "trips")
    body = {"prompt": pml("trips", imports), "prompt_format": "pml"}
    response = server.http.post("/v1/completions", json=body)
    assert cause in refusal(response)
    assert response.json()["error"]["line"] == 1


def test_a_bad_schema_leaves_the_old_one(server):
    put_trips(server, "kept")
    response = server.http.put(
        "/v1/schemas/kept", content="<schema>\n  <module>x</module></schema>"
    )
    assert "name" in refusal(response)
    assert [response.json()["error"][key] for key in ("line", "column")] == [2, 3]
    assert "Oslo" in ok(server.http.get("/v1/schemas/kept"))["source"]


@pytest.mark.parametrize("change", ["replace", "delete"])
def test_running_requests_finish_on_the_old_schema(server, change):
    put_trips(server, change, oslo="The old text.")
    body = {"prompt": pml(change), "prompt_format": "pml", **GREEDY, "max_tokens": 300}
    expected = generated(ok(server.http.post("/v1/completions", json=body)))

    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as running:
        if change == "replace":
            put_trips(server, change, oslo="The new text.")
        else:
            ok(server.http.delete(f"/v1/schemas/{change}"))
        later = server.http.post("/v1/completions", json=body | {"max_tokens": 1})
        running.read()

    assert [token for chunk in ok(running) for token in generated(chunk)] == expected
    if change == "replace":
        assert b"The new text." in spelled(ok(later))
    else:
        assert change in refusal(later, 404)
