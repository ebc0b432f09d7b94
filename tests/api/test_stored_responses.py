"""What the turns of a stored conversation keep, on SQLite and on Redis."""

import json
import time
from contextlib import ExitStack, closing

import pytest

from affix.actors.registry import open_registry
from affix.actors.registry.interface import StoredResponse
from support.http_calls import ok
from support.local_server import local_server
from support.redis_server import RedisServer
from support.tiny_models import tiny_model
from support.waiting import wait_for


class Talk:
    def __init__(self, server, registry, redis, dropped):
        self.http, self.registry, self.redis, self.dropped = server.http, registry, redis, dropped

    def ask(self, input, after=None):
        body = {"input": input, "previous_response_id": after and after["id"], "temperature": 0}
        return self.http.post(
            "/v1/responses", json=body | {"max_output_tokens": 2, "ignore_eos": True}
        )

    def chain(self, *texts):
        turns = [None]
        for text in texts:
            turns.append(ok(self.ask(text, turns[-1])))
        return turns[1:]

    def tokens(self, input, after=None):
        return ok(self.ask(input, after))["usage"]["input_tokens"]


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def talk(request, tmp_path_factory):
    def recording(backend):
        async def drop(ids, tenant):
            dropped.extend(ids)
            await real(ids, tenant)

        real, backend.drop = backend.drop, drop
        return backend

    folder, dropped = tmp_path_factory.mktemp("r"), []
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(folder)) if request.param == "redis" else None
        registry = stack.enter_context(closing(open_registry(folder, redis and redis.url)))
        server = local_server(tiny_model("llama"), registry=registry, wrap=recording)
        yield Talk(stack.enter_context(server), registry, redis, dropped)


def user(text):
    return {"role": "user", "content": text}


def test_each_turn_is_stored_once(talk):
    turns = talk.chain(*(f"<{number}>" for number in range(12)))
    stored = talk.registry.responses("", turns[-1]["id"], earlier=True)
    assert ["".join(map(str, stored)).count(f"<{number}>") for number in range(12)] == [1] * 12
    assert ok(talk.http.get(f"/v1/responses/{turns[3]['id']}")) == turns[3]


def test_a_conversation_goes_on_without_a_deleted_turn_whose_kv_goes(talk):
    first, second, third = talk.chain("One.", "A secret.", "Three.")
    talk.dropped.clear()
    ok(talk.http.delete(f"/v1/responses/{second['id']}"))
    assert set(talk.dropped) == {second["id"], third["id"]}
    assert "secret" not in str(talk.registry.responses("", third["id"], earlier=True))
    whole = [user("One."), *first["output"], user("Three."), *third["output"], user("Four.")]
    assert talk.tokens("Four.", third) == talk.tokens(whole)
    assert talk.ask("Again.", second).status_code == 404
    assert talk.http.delete(f"/v1/responses/{second['id']}").status_code == 404


def test_an_item_that_is_referred_to_has_no_copy_that_outlives_it(talk):
    [source] = talk.chain("One.")
    reference = {"type": "item_reference", "id": source["output"][0]["id"]}
    later = ok(talk.ask([user("One."), reference, user("Two.")]))
    rest = [user("Two."), *later["output"], user("Three.")]
    assert talk.tokens("Three.", later) == talk.tokens([user("One."), *source["output"], *rest])
    ok(talk.http.delete(f"/v1/responses/{source['id']}"))
    assert talk.tokens("Three.", later) == talk.tokens([user("One."), *rest])
    assert talk.ask([reference]).status_code == 404


def test_a_conversation_that_has_lost_a_turn_is_refused(talk):
    id, lost = f"resp_{'a' * 32}", f"resp_{'b' * 32}"
    orphan = StoredResponse(id, lost, '{"version":2}', "{}")
    talk.registry.keep_response("", orphan, {id: time.time() + 600}, 1 << 30)
    refused = talk.ask("Hi", {"id": id})
    assert refused.status_code == 404 and lost in refused.text


def test_a_response_of_version_1_is_read_and_goes_on(talk):
    [answer] = talk.chain("One.")
    id, items = f"resp_{'c' * 32}", [user("Zero."), *answer["output"], user("One.")]
    record = json.dumps({"items": items, "response": answer | {"id": id}})
    talk.registry.keep_response("", StoredResponse(id, "", record, ""), {id: 4e9}, 1 << 30)
    assert ok(talk.http.get(f"/v1/responses/{id}")) == answer | {"id": id}
    later = ok(talk.ask("Two.", {"id": id}))
    whole = [*items, *answer["output"], user("Two."), *later["output"], user("Three.")]
    assert talk.tokens("Three.", later) == talk.tokens(whole)


@pytest.mark.parametrize("talk", ["redis"], indirect=True)
def test_a_full_registry_is_shown_and_prompts_are_still_answered(talk):
    talk.redis.command("CONFIG", "SET", "maxmemory", 1000)
    try:
        wait_for(lambda: ok(talk.http.get("/health")).get("registry") == "full")
        assert ok(talk.http.get("/v1/cluster"))["registry"]["capacity_bytes"] == 800
        assert 'affix:registry_full{model_name="test-model"} 1.0' in talk.http.get("/metrics").text
        assert ok(talk.ask("Hi"))["store"] is False
    finally:
        talk.redis.command("CONFIG", "SET", "maxmemory", 0)
