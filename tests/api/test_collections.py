"""Collections through HTTP: keeping them, warming them, and finding them in plain prompts."""

import json
from contextlib import ExitStack, closing

import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from affix.actors.registry import open_registry
from affix.cluster.commands.status import describe
from affix.kvstore.tiers.store import LocalStore
from support.http_calls import (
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
    user,
)
from support.local_server import local_server
from support.redis_server import RedisServer
from support.tiny_models import tiny_model
from support.tool_templates import tool_model
from support.waiting import wait_for

SAMPLE = "Boats leave at dawn."


def named(texts):
    return [{"name": f"d{number}", "text": words} for number, words in enumerate(texts)]


def put(server, texts, name=None, **settings):
    """Returns the collection's path, and the answer."""
    path = f"/v1/collections/{name or fresh(8)}"
    return path, ok(server.http.put(path, json={"documents": named(texts), **settings}))


def get(server, path, **params):
    return ok(server.http.get(path, params=params))


def patch(server, path, **body):
    return ok(server.http.patch(path, json=body))


def seen(answer):
    return "".join(piece["text"] for piece in answer["affix"]["prompt_pieces"])


def names(answer):
    return [used.get("name") for used in answer["affix"]["spans"]]


def test_a_collection_from_creation_to_deletion(server):
    one, two, three = fresh(40), fresh(50), fresh(60)
    path, made = put(server, [f" {one}\n", two], warm=True, match=True, ttl=3600)
    assert (made["documents"], made["tokens"], made["warming"]) == (2, 90, "done")
    assert made["kv_bytes"] == 90 * server.engine.info.kv_bytes_per_token
    assert made["resident"] == {"device": 2, "host": 0, "disk": 0, "any": 2}
    first = get(server, f"{path}/documents/d0")
    quick = get(server, f"{path}/documents", resident=False)["data"][0]
    assert (quick["id"], quick["resident"]) == (first["id"], None)
    assert (first["text"], first["resident"]) == (one, ["device"])

    odd = {"name": "a/b ?é.txt", "text": three}
    changed = patch(server, path, documents=[odd], remove=["d0", "unknown"], warm=False)
    assert (changed["documents"], changed["match"], changed["expires"]) == (
        2,
        True,
        made["expires"],
    )
    assert first["id"] not in server.replica()["spans"]
    assert get(server, f"{path}/documents/a/b%20%3Fé.txt")["resident"] == []

    _, replaced = put(server, [three], made["name"], warm=False)
    assert (replaced["documents"], replaced["match"], replaced["expires"]) == (1, False, None)
    assert made["name"] in [each["name"] for each in get(server, "/v1/collections")["data"]]
    ok(server.http.delete(path))
    for gone in (path, f"{path}/documents", f"{path}/documents/d0"):
        assert "no collection" in refusal(server.http.get(gone), 404)
    refusal(server.http.patch(path, json={}), 404)


def test_an_expired_collection_matches_nothing_and_leaves_nothing(server):
    words = fresh()
    path, made = put(server, [words], match=True, warm=True)
    id = get(server, f"{path}/documents/d0")["id"]
    patch(server, path, ttl=1e-6)
    assert sources(chat(server, words)) == []
    wait_for(lambda: id not in server.replica()["spans"])
    assert put(server, [], made["name"])[1]["documents"] == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"documents": named(["ok", " \n"])}, "'d1' is empty"),
        ({"documents": named(["a"]) * 2}, "2 documents are named 'd0'"),
        ({"documents": named(["a"]), "remove": ["d0"]}, "both given and removed"),
        ({"documents": named(["a"] * 10_001)}, "at most 10000"),
        ({"documents": named(["a"]), "lead_in": "x" * 3000}, "lead_in"),
        ({"documents": [{"name": "", "text": "a"}]}, "documents[0].name"),
        ({"documents": named(["b" * 4000 + str(n) for n in range(30)]), "pin": True}, "budget"),
    ],
)
def test_a_refused_change_is_named_and_changes_nothing(server, change, cause):
    path, _ = put(server, [fresh()], warm=False)
    before = get(server, path), get(server, f"{path}/documents")
    assert cause in refusal(server.http.patch(path, json=change))
    assert (get(server, path), get(server, f"{path}/documents")) == before


def test_lists_are_paged_on_request(server):
    path, _ = put(server, [fresh() for _ in range(6)], warm=False)
    for number in range(3):
        put(server, [])
        ok(server.http.post("/v1/spans", json={"text": fresh()}))
        ok(server.http.put(f"/v1/schemas/s{number}", content="<schema>a</schema>"))
    for listed in (f"{path}/documents", "/v1/spans", "/v1/schemas", "/v1/collections"):
        whole, pages = get(server, listed), [get(server, listed, limit=2)]
        while pages[-1]["has_more"]:
            pages.append(get(server, listed, limit=2, after=pages[-1]["next"]))
        key = "id" if listed == "/v1/spans" else "name"
        assert [each[key] for page in pages for each in page["data"]] == [
            each[key] for each in whole["data"]
        ]
        assert "has_more" not in whole and len(pages) == -(-len(whole["data"]) // 2) > 1
    assert "limit" in refusal(server.http.get("/v1/collections?limit=0"))


def test_plain_text_is_read_from_the_collection_as_if_it_were_marked(server):
    one, two = fresh(40), fresh(70)
    _, made = put(server, [f"\n{one}  ", two], match=True, warm=True, lead_in=SAMPLE)
    marked = [text("See:\t"), span(two), text("\n\n"), span(one), text("?")]
    plain = "".join(part["text"] for part in marked)
    for ask in (chat, complete):
        first = ask(server, plain, return_prompt_pieces=True)
        assert (sources(first), names(first)) == (["device"] * 2, ["d1", "d0"])
        assert cached(first) >= 110 and plain in seen(first)
        assert first["affix"]["spans"][0].items() >= {
            ("matched", True),
            ("collection", made["name"]),
        }
        assert generated(first) == generated(ask(server, marked, lead_in=SAMPLE))
        exact = ask(server, plain, cache=False)
        assert sources(exact) == sources(ask(server, plain, anchor_ratio=1)) == []
    assert sources(complete(server, plain, echo=True, logprobs=0)) == []
    assert sources(chat(server, plain, cache_salt="other")) == ["computed"] * 2


def test_nothing_is_matched_unless_it_was_asked_for(server):
    words = fresh()
    path, _ = put(server, [words], warm=True)
    assert sources(chat(server, words)) == []
    patch(server, path, match=True)
    assert sources(chat(server, words)) == ["device"]
    patch(server, path, remove=["d0"])
    assert sources(chat(server, words)) == []


def test_a_single_span_can_be_matched(server):
    words = fresh()
    made = ok(
        server.http.post("/v1/spans", json={"text": f"{words}\n", "match": True, "warm": True})
    )
    assert (made["match"], made["resident"]) == (True, ["device"])
    assert get(server, f"/v1/spans/{made['id']}", cache_salt="other")["resident"] == []
    assert chat(server, f"({words})")["affix"]["spans"] == [
        {"id": made["id"], "tokens": 64, "source": "device", "matched": True}
    ]
    ok(server.http.post("/v1/spans", json={"text": f"{words}\n", "match": False}))
    assert sources(chat(server, words)) == []
    assert "32 char" in refusal(server.http.post("/v1/spans", json={"text": "a", "match": True}))


def test_anchors_come_from_the_collection_and_earlier_turns_stay_cached(server):
    words = fresh(200)
    put(server, [words], match=True, warm=True, anchor_ratio=0.25)
    assert chat(server, words + "!", anchor_ratio=0)["affix"]["recomputed_tokens"] == 0
    messages = user(f"{words} Why?")
    first = chat(server, "", messages=messages)
    assert first["affix"]["recomputed_tokens"] == 50
    messages += [{"role": "assistant", "content": "So."}, *user("And?")]
    assert cached(chat(server, "", messages=messages)) > first["usage"]["prompt_tokens"] - 16


def test_a_diffusion_model_matches_before_and_after_its_answer(diffusion_server):
    one, two = (f"{word} " * 12 + "end" for word in ("north", "south"))
    put(diffusion_server, [one, two], match=True, warm=True)
    answer = complete(diffusion_server, f"{one} so", suffix=f". {two}")
    assert (names(answer), sources(answer)) == (["d0", "d1"], ["device"] * 2)


def test_a_part_names_a_document_or_a_schemas_span(server):
    one, two = fresh(40), fresh(40)
    path, made = put(server, [one], warm=True, lead_in=SAMPLE)
    part = {"type": "span", "collection": made["name"], "name": "d0"}
    by_name = chat(server, [part, text("?")])
    assert (names(by_name), sources(by_name)) == (["d0"], ["device"])
    id = get(server, f"{path}/documents/d0")["id"]
    assert generated(chat(server, [{"type": "span", "id": id}, text("?")])) == generated(by_name)
    body = {"prompt": [part | {"name": "d9"}]}
    assert "d9" in refusal(server.http.post("/v1/completions", json=body), 404)

    source = f"""<schema lead_in="A."><module name="a">{two}<param name="p" len="4"/>!</module>
        <module name="b"><user>Q</user><assistant>A</assistant></module></schema>"""
    module, turns = ok(server.http.put("/v1/schemas/parts?warm=true", content=source))["spans"]
    answer = chat(server, [{"type": "span", "id": module}, text("?")], return_prompt_pieces=True)
    assert sources(answer) == ["device"] and f"\n{two}!?" in seen(answer)
    assert get(server, "/v1/schemas/parts")["resident_spans"][module] == ["device"]
    body = {"prompt": [{"type": "span", "id": turns}]}
    assert "several turns" in refusal(server.http.post("/v1/completions", json=body))


def test_a_template_places_documents_and_tool_results_are_matched(tmp_path):
    listing = "{% for d in documents or [] %}[{{ d.title }}: {{ d.text }}]{% endfor %}"
    folder = tool_model(tmp_path)
    template = folder / "chat_template.jinja"
    template.write_text(listing + template.read_text())
    one, two, three = fresh(), fresh(), fresh()
    documents = [{"title": "T", "text": f"{one}\n"}, {"title": "U", "text": two, "span": True}]
    messages = [*user("Why?"), {"role": "tool", "content": f"Found: {three}", "tool_call_id": "1"}]
    with local_server(folder) as server:
        put(server, [one, three], match=True, warm=True, lead_in=SAMPLE)
        answer = chat(server, "", messages=messages, documents=documents, return_prompt_pieces=True)
    assert sources(answer) == ["device", "computed", "device"]
    assert seen(answer) == AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, documents=documents, add_generation_prompt=True, tokenize=False
    )


def test_discovery_takes_declared_text_first():
    one, two = fresh(200), fresh(200)
    with local_server(tiny_model("llama"), discover=True) as server:
        put(server, [one], warm=True)
        ok(server.http.post("/v1/spans", json={"text": two, "warm": True}))
        for number in range(3):
            answer = chat(server, f"{number} {one} {two}?")
            assert sources(answer) == ["device"] * 2
            assert answer["affix"]["recomputed_tokens"] == 0
        assert not any(each["discovered"] for each in get(server, "/v1/spans")["data"])
        assert sources(chat(server, one, span_encoding="head")) == []


def test_a_model_whose_spans_cant_move_refuses_match():
    with local_server(tiny_model("gpt2")) as server:
        body = {"documents": [], "match": True}
        assert "can move" in refusal(server.http.put("/v1/collections/c", json=body))


def test_tenants_see_their_own_documents_residency_and_savings(tmp_path):
    (keys := tmp_path / "keys.json").write_text(json.dumps({"acme-key-0123456789": "acme"}))
    words, admin = fresh(160), "admin-key-0123456789"
    with local_server(tiny_model("llama"), api_key=admin, keys_file=keys) as server:
        path, made = put(server, [words], match=True, warm=True)
        answers = [chat(server, f"{'.' * 40}{words}?") for _ in range(2)]
        server.http.headers["Authorization"] = "Bearer acme-key-0123456789"
        refusal(server.http.get(path), 404)
        other = chat(server, words)
        assert sources(other) == []
        put(server, [words], made["name"], warm=False)
        assert get(server, path)["resident"]["any"] == 0

        server.http.headers["Authorization"] = f"Bearer {admin}"
        cluster, metrics = get(server, "/v1/cluster"), server.http.get("/metrics").text
    default, acme = cluster["tenants"]
    assert (default["span_hit_tokens"], default["prefix_hit_tokens"]) == (320, 48)
    assert sum(map(cached, answers)) == 368 and default["prefill_seconds_saved"] > 0
    assert (acme["prompt_tokens"], acme["span_hit_tokens"]) == (other["usage"]["prompt_tokens"], 0)
    samples = {
        (sample.name, sample.labels.get("tenant")): sample.value
        for family in text_string_to_metric_families(metrics)
        for sample in family.samples
    }
    assert samples["affix:span_hit_tokens_total", ""] == 320
    assert samples["affix:exact_prefix_hit_tokens_total", ""] == 48
    assert describe(cluster).splitlines()[-2].split()[2:4] == ["320", "48"]


def test_warming_waits_for_idle_time_and_uses_every_replica():
    with local_server(tiny_model("llama"), more_engines=[{}]) as server:
        replicas = list(server.cluster.router.replicas.values())
        for turn in range(2):
            busy = [ExitStack() for _ in replicas]
            for stack, replica in zip(busy, replicas, strict=True):
                stack.enter_context(replica.queue.holding("", 1))
            path, made = put(server, [fresh(600) for _ in range(3)])
            assert (made["warming"], get(server, path)["resident"]["any"]) == ("running", 0)
            busy[turn].close()
            wait_for(lambda path=path: get(server, path)["warming"] == "done")
            busy[1 - turn].close()
            assert get(server, path)["resident"]["any"] == 3
        assert [len(each["spans"]) for each in get(server, "/v1/cluster")["replicas"]] == [3, 3]


def test_more_than_fits_is_said_before_and_after(tmp_path):
    token_bytes = 2 * 2 * 2 * 16 * 4
    engine = {"device_cache": 512 * token_bytes}
    with (
        closing(LocalStore(1000 * token_bytes)) as store,
        local_server(tiny_model("llama"), engine=engine, store=store) as server,
    ):
        texts = [fresh(600), *(fresh(100) for _ in range(9))]
        path, made = put(server, texts, warm=False, lead_in="")
        assert made["capacity_bytes"] == 1000 * token_bytes and "tiers hold" in made["warnings"][0]
        warmed = patch(server, path, warm=True)
    assert warmed["resident"]["host"] == warmed["resident"]["any"] == 4
    too_large, _, missing = warmed["warnings"]
    assert "/d0' wasn't warmed" in too_large and "6 of 10 documents" in missing


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_a_restarted_server_matches_warms_and_pins_again(kind, tmp_path):
    words = fresh()
    with ExitStack() as stack:
        url = stack.enter_context(RedisServer(tmp_path)).url if kind == "redis" else None

        def started():
            registry = stack.enter_context(closing(open_registry(tmp_path, url)))
            store = stack.enter_context(closing(LocalStore(1 << 20)))
            return local_server(tiny_model("llama"), registry=registry, store=store)

        with started() as server:
            settings = {"match": True, "pin": True, "anchor_ratio": 0.5, "lead_in": SAMPLE}
            path, _ = put(server, [words, fresh()], **settings, warm=True)
            before = chat(server, f"{words}?")
        with started() as server:
            after = chat(server, f"{words}?")
            assert (generated(after), names(after)) == (generated(before), ["d0"])
            assert after["affix"]["recomputed_tokens"] == 32
            pinned = 128 * server.engine.info.kv_bytes_per_token
            wait_for(lambda: get(server, "/v1/cluster")["tiers"][0]["pinned_bytes"] == pinned)
            ok(server.http.delete(path))
            assert get(server, "/v1/cluster")["tiers"][0]["used_bytes"] == 0
        with closing(open_registry(tmp_path, url)) as registry:
            assert registry.versions()[1] == {}
