"""One `affix serve` with two replicas, on real Ray. The tests share it, and run in order."""

import ipaddress
import json
import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from affix.cluster.cli import main
from support.http_calls import sources
from support.server import Server, text_of, with_spans
from support.tiny_models import reference_model, tiny_model
from support.waiting import wait_for

DOCUMENT = "The ferry leaves at noon, unless the wind is strong. " * 10


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return tmp_path_factory.mktemp("trace") / "trace.jsonl"


@pytest.fixture(scope="module")
def server(trace):
    options = {
        "replicas": 2,
        "served_model_name": "tiny",
        "api_key": "key",
        "record_trace": trace,
        "host_cache": "4MiB",
    }
    with Server(tiny_model("llama"), **options) as server:
        yield server


def test_the_openai_client_gets_transformers_answer(server):
    messages = [{"role": "user", "content": "When does the ferry leave?"}]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("llama"))
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    model = reference_model(tiny_model("llama"))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=16, do_sample=False)

    options = {"model": "tiny", "messages": messages, "max_tokens": 16, "temperature": 0}
    whole = server.openai.chat.completions.create(**options, extra_body={"return_token_ids": True})
    assert whole.choices[0].token_ids == expected[0, len(prompt) :].tolist()
    chunks = server.openai.chat.completions.create(**options, stream=True)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert streamed == whole.choices[0].message.content


def test_every_socket_is_on_loopback(server):
    sockets = [socket for process in server.processes() for socket in process.net_connections()]
    assert sum(socket.status == psutil.CONN_LISTEN for socket in sockets) > 8
    for socket in sockets:
        for end in filter(None, (socket.laddr, socket.raddr)):
            assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, socket


def test_declared_spans_are_found_in_any_order_and_leave_when_deleted(server):
    texts = [f"{name}: {DOCUMENT}" for name in "AB"]
    first = server.complete(with_spans(*texts))
    ids = [server.http.post("/v1/spans", json={"text": text}).json()["id"] for text in texts]
    again = server.complete([{"type": "span", "id": id} for id in reversed(ids)])
    assert (sources(first), sources(again)) == (["computed"] * 2, ["device"] * 2)

    def holders(id):
        cluster = server.cluster()
        return sum(id in place["spans"] for place in cluster["replicas"] + cluster["tiers"])

    wait_for(lambda: holders(ids[0]) >= 2)
    server.http.delete(f"/v1/spans/{ids[0]}").raise_for_status()
    assert holders(ids[0]) == 0 < holders(ids[1])


def test_a_pin_beyond_the_host_tier_is_refused(server):
    def pin(number):
        return server.http.post("/v1/spans", json={"text": f"{number}" + "x" * 1500, "pin": True})

    pinned = []
    while (response := pin(len(pinned))).is_success:
        pinned.append(response.json()["id"])
    assert response.status_code == 400 and "pin" in response.json()["error"]["message"]
    for id in pinned:
        server.http.delete(f"/v1/spans/{id}").raise_for_status()
    assert pinned and not any(tier["pinned_bytes"] for tier in server.cluster()["tiers"])


@pytest.mark.parametrize("endpoint", ["chat", "completions", "stream"])
def test_load_on_one_hot_span_spreads_and_leaves_nothing_behind(server, endpoint):
    def ask(number):
        parts = with_spans(endpoint + DOCUMENT, question=f"{number}?")
        fields = {"max_tokens": 48, "ignore_eos": True}
        if endpoint == "completions":
            return server.complete(parts, **fields)
        if endpoint == "stream":
            with server.stream(parts, **fields) as chunks:
                return [*chunks][-1]
        body = {"messages": [{"role": "user", "content": parts}], **fields}
        return server.http.post("/v1/chat/completions", json=body).raise_for_status().json()

    ask(-1)
    with ThreadPoolExecutor(64) as pool:
        served = Counter(answer["affix"]["replica"] for answer in pool.map(ask, range(64)))
    assert len(served) == 2 and min(served.values()) >= 8, served
    server.wait_until_idle()
    assert not any(replica["queued_tokens"] for replica in server.replicas().values())


def test_the_load_generator_reports_hits_by_tier(server, capsys):
    load = "--documents 4 --words 20 --per-request 2 --requests 12 --warmup 0 --concurrency 1"
    assert (
        main(["bench", "serve", f"--url={server.url}", "--api-key=key", "--json", *load.split()])
        == 0
    )
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["requests"], row["failed"]) == (12, 0)
    assert 0 < row["span_share"]["computed"] < row["span_share"]["device"]
    assert sum(row["span_share"].values()) == pytest.approx(1)


def test_a_stream_outlives_its_replica(server):
    prompt = with_spans("Killed. " + DOCUMENT)
    fields = {"max_tokens": 600, "ignore_eos": True, "temperature": 1, "seed": 7}
    undisturbed = server.complete(prompt, **fields)
    victim = server.replicas()[undisturbed["affix"]["replica"]]
    with server.stream(prompt, **fields) as stream:
        chunks = [next(stream)]
        os.kill(victim["pid"], signal.SIGKILL)
        chunks += stream
    assert chunks[-1]["affix"]["replica"] != victim["id"]
    assert text_of(chunks) == text_of([undisturbed])


def test_ctrl_c_lets_a_stream_finish_and_leaves_only_the_trace(server, trace):
    with server.stream("On and on", max_tokens=600, ignore_eos=True) as stream:
        next(stream)
        server.processes()
        os.killpg(server.process.pid, signal.SIGINT)  # As a terminal does.
        assert [*stream][-1]["choices"][0]["finish_reason"] == "length"
    assert server.process.wait(60) == 0
    assert not server.processes()
    assert "Traceback" not in server.log and "ferry" not in server.log + trace.read_text()
    assert len(trace.read_text().splitlines()) > 200
