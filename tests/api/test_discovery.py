"""`--discover` through HTTP: what a response says, opting out, routing and deletion."""

import pytest

from affix.cluster.commands.status import describe
from support.http_calls import GREEDY, cached, chat, fresh, generated, ok, user
from support.local_server import local_server
from support.tiny_models import tiny_model
from support.waiting import wait_for


@pytest.fixture(scope="module")
def discovering():
    with local_server(tiny_model("llama"), discover=True) as server:
        yield server


def long_text(length):
    return "".join(fresh(32) for _ in range(length // 32))


def conversation(folder, turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": words} for role, words in zip(roles, turns, strict=False)]
    return [{"role": "system", "content": f"You work in {folder}."}, *messages]


def discovered(answer):
    return [use for use in answer["affix"]["spans"] if use.get("discovered")]


def test_whole_turns_move_and_the_response_says_from_where(discovering):
    turns = [long_text(64) for _ in range(7)]
    body = {"messages": conversation("/a", turns), **GREEDY}
    ok(discovering.http.post("/v1/chat/completions", json=body, headers={"x-request-id": "one-1"}))
    messages = conversation("/home/b", turns)
    answer = chat(discovering, "", messages=messages, return_prompt_pieces=True)

    [use] = discovered(answer)
    assert (use["id"], use["source"]) == ("one-1", "device")
    [piece] = [each for each in answer["affix"]["prompt_pieces"] if each["span"]]
    assert (piece["kind"], piece["span"], piece["tokens"]) == ("cached", "one-1", use["tokens"])
    assert f"{turns[1]}<|im_end|>\n<|im_start|>user\n{turns[2]}" in piece["text"]
    pieces = answer["affix"]["prompt_pieces"]
    assert cached(answer) == sum(each["tokens"] for each in pieces if each["kind"] == "cached")
    assert answer["affix"]["recomputed_tokens"] == 0


@pytest.mark.parametrize("route", ["chat/completions", "messages", "responses"])
def test_a_request_can_opt_out_and_keep_its_exact_prefix(discovering, route):
    opening, rest = long_text(96), long_text(320)

    def ask(middle, **fields):
        words = {"input" if route == "responses" else "messages": user(opening + middle + rest)}
        body = words | {"max_tokens": 1, "max_output_tokens": 1} | fields
        return ok(discovering.http.post(f"/v1/{route}", json=body))

    ask("a")
    assert discovered(ask("bb"))
    exact = ask("ccc", discover=False)
    assert not discovered(exact) and ": 96" in str(exact["usage"])


def test_a_deleted_response_is_never_matched(discovering):
    words = long_text(320)
    create = discovering.openai.responses.create
    first = create(input=f"One {words}", max_output_tokens=1)
    discovering.openai.responses.delete(first.id)
    assert not discovered(chat(discovering, f"Then two {words}"))


def test_the_router_sends_a_request_to_the_replica_that_holds_its_runs():
    with local_server(tiny_model("llama"), more_engines=[{}, {}], discover=True) as server:
        texts = [long_text(1600) for _ in range(6)]
        firsts = [chat(server, f"{number} {words}") for number, words in enumerate(texts)]
        assert len({each["affix"]["replica"] for each in firsts}) > 1
        replicas = server.cluster.router.replicas.values()
        wait_for(lambda: sum(len(k) == 8 for each in replicas for k in each.keys) > 6 * 12)
        for first, words in zip(firsts[::-1], texts[::-1], strict=True):
            answer = chat(server, f"{fresh(20)} {words}")
            assert answer["affix"]["replica"] == first["affix"]["replica"]
            assert cached(answer) > 1400


def test_status_says_what_it_would_have_saved():
    words = long_text(640)
    with local_server(tiny_model("llama")) as server:
        first, second = (chat(server, f"{name} {words}") for name in ("One", "Then two"))
        assert not cached(second) and generated(first)
        cluster = server.http.get("/v1/cluster").json()
    [tenant] = cluster["tenants"]
    assert 560 <= tenant["discoverable_tokens"] <= 640
    assert f"{tenant['discoverable_tokens']} tokens" in describe(cluster)
