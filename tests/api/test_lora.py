"""Adapters over HTTP: loading them, naming them, and finding the replica that holds one."""

from contextlib import closing

import pytest
import torch

from affix.actors.registry import open_registry
from affix.cluster.launch.settings import Settings
from affix.engine import inspect_adapter
from support.adapters import saved_adapter
from support.local_server import MODEL_NAME, anthropic_client, local_server
from support.tiny_models import tiny_model
from support.waiting import wait_for

PROMPT = [72, 105, 33]
ADMIN, USER = "admin-key-0123456789", "user-key-0123456789"


def made(**options):
    return saved_adapter(tiny_model("llama"), **options)


def load(server, name, folder, **fields):
    body = {"lora_name": name, "lora_path": str(folder), **fields}
    return server.http.post("/v1/load_lora_adapter", json=body)


def unload(server, name):
    return server.http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def assert_serves(server, name, model):
    answer = server.openai.completions.create(
        model=name, prompt=PROMPT, max_tokens=1, temperature=0, logprobs=0
    )
    expected = model(input_ids=torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max()
    assert answer.model == name
    assert answer.choices[0].logprobs.token_logprobs == [pytest.approx(float(expected), abs=1e-3)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text(f"{USER}: someone")
    with local_server(tiny_model("llama"), more_engines=[{}], api_key=ADMIN, keys_file=keys) as own:
        yield own


def test_an_adapter_is_loaded_replaced_and_unloaded(server):
    (first, one), (second, two) = made(), made(seed=1)
    assert load(server, "org/a", first).status_code == 200
    listed = {each.id: each.parent for each in server.openai.models.list()}
    assert (listed[MODEL_NAME], listed["org/a"]) == (None, MODEL_NAME)
    assert server.http.get("/v1/models/org/a").json()["id"] == "org/a"
    assert_serves(server, "org/a", one)
    assert "load_inplace" in load(server, "org/a", second).json()["error"]["message"]
    assert load(server, "org/a", made(use_dora=True)[0], load_inplace=True).status_code == 400
    assert_serves(server, "org/a", one)
    assert load(server, "org/a", second, load_inplace=True).status_code == 200
    assert_serves(server, "org/a", two)
    assert [unload(server, "org/a").status_code for _ in range(2)] == [200, 404]
    assert inspect_adapter(second).digest not in server.engine.adapters.held
    gone = server.http.post("/v1/completions", json={"model": "org/a", "prompt": "Hi"})
    assert (gone.status_code, gone.json()["error"]["code"]) == (404, "model_not_found")


def test_every_dialect_takes_the_adapter_that_its_model_names(server):
    load(server, "b", made()[0]).raise_for_status()
    messages, answers = [{"role": "user", "content": "Hello"}], {}
    for name in (MODEL_NAME, "b"):
        asked = {"model": name, "extra_body": {"temperature": 0}}
        chat = server.openai.chat.completions.create(messages=messages, max_tokens=16, **asked)
        response = server.openai.responses.create(input="Hello", max_output_tokens=16, **asked)
        with anthropic_client(server.url, USER) as client:
            message = client.messages.create(messages=messages, max_tokens=16, **asked)
        assert chat.model == response.model == message.model == name
        answers[name] = chat.choices[0].message.content
        assert answers[name] == response.output_text == message.content[0].text
    assert answers["b"] != answers[MODEL_NAME]


def test_what_cant_be_loaded_is_refused_with_the_reason(server, tmp_path):
    cases = {
        "served model's name": (MODEL_NAME, made()[0]),
        "is not a folder": ("c", tmp_path / "absent"),
        "xxx is not a folder": ("c", tmp_path / ("x" * 300)),
        "~nobody-here is not a folder": ("c", "~nobody-here"),
        "adapter_config.json: No such file": ("c", tmp_path),
        "made for another model": ("c", saved_adapter(tiny_model("qwen3"))[0]),
    }
    for reason, given in cases.items():
        refusal = load(server, *given)
        assert refusal.status_code == 400 and reason in refusal.json()["error"]["message"]
    assert server.http.get("/v1/models/c").status_code == 404
    for route in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        assert (
            server.http.post(route, headers={"Authorization": f"Bearer {USER}"}).status_code == 403
        )


def test_requests_go_to_the_replica_that_holds_their_adapter(server):
    folder = made(seed=2)[0]
    load(server, "d", folder).raise_for_status()
    adapter = inspect_adapter(folder)
    server.portal.call(server.loop.set_adapter, adapter, False)
    wait_for(lambda: adapter.digest not in server.cluster.router.replicas["local"].keys)
    for prompt in "abcdef":
        server.openai.completions.create(model="d", prompt=prompt, max_tokens=1)
    assert adapter.digest not in server.engine.adapters.held


def test_a_later_ingress_and_replica_serve_it_but_another_model_does_not(tmp_path):
    folder, model = made()
    with closing(open_registry(tmp_path)) as registry:
        with local_server(tiny_model("llama"), registry=registry) as first:
            load(first, "a", folder).raise_for_status()
            with local_server(tiny_model("llama"), registry=registry) as later:
                assert_serves(later, "a", model)
                load(later, "b", folder).raise_for_status()
                unload(later, "a").raise_for_status()
            assert [each.id for each in first.openai.models.list()] == [MODEL_NAME, "b"]
        with local_server(tiny_model("qwen2"), registry=registry) as other:
            assert [each.id for each in other.openai.models.list()] == [MODEL_NAME]


def test_the_setting_takes_names_and_paths(tmp_path):
    given = Settings.load({"lora_modules": [f"a={tmp_path}", "b=acme/tiny@main"]})
    assert given.lora_modules == {"a": str(tmp_path), "b": "acme/tiny@main"}
    for wrong in (["a"], ["a=x", "a=y"], ["=x"]):
        with pytest.raises(ValueError, match="--lora-modules: expected NAME=PATH"):
            Settings.load({"lora_modules": wrong})
