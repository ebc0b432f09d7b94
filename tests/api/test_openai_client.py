"""The official client against the API, with transformers as the reference."""

import asyncio

import openai
import pytest
import torch
from transformers import AutoTokenizer

from support.http_calls import chat, complete, generated, ok, user
from support.local_server import MODEL_NAME
from support.tiny_models import reference_model, tiny_model

# The client marks the completions route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

LONG = {"temperature": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}


@pytest.fixture(scope="module")
def reference():
    return reference_model(tiny_model("llama"))


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(tiny_model("llama"))


def greedy(reference, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(reference(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[-count:]


def logprobs_of(reference, tokens):
    return reference(torch.tensor([tokens])).logits[0].log_softmax(-1)


def test_chat_equals_transformers(server, reference, tokenizer):
    messages = [{"role": "system", "content": "Be brief."}, *user("Why is the sky blue?")]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = greedy(reference, prompt, 12)

    messages[0]["role"] = "developer"
    answer = server.openai.chat.completions.create(
        model=MODEL_NAME, messages=messages, max_completion_tokens=12, **LONG
    )

    [choice] = answer.choices
    assert (answer.prompt_token_ids, choice.token_ids) == (prompt, expected)
    assert choice.message.content == tokenizer.decode(expected, skip_special_tokens=True)
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    assert (answer.object, answer.model) == ("chat.completion", MODEL_NAME)
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), 12)
    assert usage.total_tokens == len(prompt) + 12


def test_a_stream_says_what_the_whole_answer_does(server):
    fields = {"model": MODEL_NAME, "messages": user("Go on."), "max_tokens": 40, **LONG}
    whole = server.openai.chat.completions.create(**fields)
    *chunks, last = server.openai.chat.completions.create(
        **fields, stream=True, stream_options={"include_usage": True}
    )

    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(c.delta.content or "" for c in choices) == whole.choices[0].message.content
    assert [c.finish_reason for c in choices] == [None] * (len(choices) - 1) + ["length"]
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.affix == {"replica": "local", "recomputed_tokens": 0, "spans": []}


def test_a_stream_without_usage_ends_with_the_reuse_report(server):
    chunks = complete(server, "Once", stream=True)
    assert ["affix" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert all(len(chunk["choices"]) == 1 and "usage" not in chunk for chunk in chunks)


def test_the_async_client_gets_what_each_request_would_alone(server):
    questions = [f"Question {number}? " * number for number in range(1, 7)]

    async def ask(client, question):
        stream = await client.chat.completions.create(
            model=MODEL_NAME, messages=user(question), max_tokens=6, stream=True, **LONG
        )
        return [token async for chunk in stream for token in chunk.choices[0].token_ids]

    async def ask_all():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        base_url = f"{server.url}/v1"
        async with openai.AsyncOpenAI(base_url=base_url, api_key="x", http_client=direct) as client:
            return await asyncio.gather(*(ask(client, question) for question in questions))

    assert asyncio.run(ask_all()) == [generated(chat(server, question)) for question in questions]


@pytest.mark.parametrize("spell", [str, lambda words: list(words.encode())], ids=["text", "ids"])
def test_a_batch_has_n_choices_for_each_prompt(server, reference, spell):
    prompts = ["one", "and another"]
    answer = server.openai.completions.create(
        model=MODEL_NAME, prompt=[spell(prompt) for prompt in prompts], n=2, max_tokens=4, **LONG
    )
    first, second = (greedy(reference, prompt.encode(), 4) for prompt in prompts)
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert [choice.token_ids for choice in answer.choices] == [first, first, second, second]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (14, 16)


def test_a_seed_repeats_its_choices_and_they_differ(server):
    def sample(seed, **fields):
        return complete(server, "Roll", temperature=1.5, n=3, seed=seed, max_tokens=10, **fields)

    choices = [choice["token_ids"] for choice in sample(-7)["choices"]]
    streamed = [[], [], []]
    for chunk in sample(-7, stream=True):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["token_ids"]

    assert streamed == choices
    assert len(set(map(tuple, choices))) == 3
    assert generated(sample(8)) != choices[0]


def test_completions_default_to_sixteen_tokens(server):
    answer = server.openai.completions.create(model=MODEL_NAME, prompt="Hi", **LONG)
    assert answer.usage.completion_tokens == 16


def test_stop_strings_and_the_end_token_stop(server):
    stopped = complete(server, "Say", logit_bias={ord("a"): 100}, stop="aaa")["choices"][0]
    assert (stopped["text"], stopped["finish_reason"]) == ("", "stop")
    ended = complete(server, "Say", logit_bias={258: 100}, ignore_eos=False)["choices"][0]
    assert (ended["text"], ended["finish_reason"], ended["token_ids"]) == ("", "stop", [258])


def test_chat_logprobs_equal_transformers(server, reference):
    answer = server.openai.chat.completions.create(
        model=MODEL_NAME,
        messages=user("Odds?"),
        max_tokens=4,
        logprobs=True,
        top_logprobs=3,
        **LONG,
    )
    tokens = answer.choices[0].token_ids
    rows = logprobs_of(reference, answer.prompt_token_ids + tokens)[-5:-1]
    for entry, token, row in zip(answer.choices[0].logprobs.content, tokens, rows, strict=True):
        assert entry.logprob == pytest.approx(float(row[token]), abs=1e-3)
        best = [top.logprob for top in entry.top_logprobs]
        assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
        assert token > 255 or entry.bytes == [token]


def test_lm_evaluation_harness_can_score(server, reference):
    """Its payload, and its reading: the sum over a continuation, and whether that is greedy."""
    context = list(b"A context long enough to fill a page of the prefix cache:")
    prompts = [context + greedy(reference, context, 3), context + list("café".encode())]
    body = {"prompt": prompts, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234}
    complete(server, prompts[0])

    answer = ok(server.http.post("/v1/completions", json=body | {"echo": True}))

    verdicts = []
    for choice, prompt in zip(answer["choices"], prompts, strict=True):
        scores = choice["logprobs"]["token_logprobs"]
        assert scores[0] is None and len(scores) == len(prompt) + 1
        rows = logprobs_of(reference, prompt)
        expected = [float(rows[index, token]) for index, token in enumerate(prompt[1:])]
        assert scores[1:-1] == pytest.approx(expected, abs=1e-3)
        tops = choice["logprobs"]["top_logprobs"][len(context) : -1]
        verdicts.append(scores[len(context) : -1] == [max(top.values()) for top in tops])
    assert verdicts == [True, False]


def test_echo_without_generation_has_offsets_into_the_text(server):
    choice = complete(server, "né <|im_end|>!", echo=True, max_tokens=0, logprobs=0)["choices"][0]
    assert (choice["text"], choice["token_ids"]) == ("né <|im_end|>!", [])
    tokens = ["n", "bytes:\\xc3", "bytes:\\xa9", " ", "<|im_end|>", "!"]
    assert choice["logprobs"]["tokens"] == tokens
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 2, 3, 13]


def test_a_streamed_echo_equals_the_whole_one(server):
    fields = {"echo": True, "logprobs": 2, "cache": False}
    whole = complete(server, "Echo this", **fields)["choices"][0]
    parts = [chunk["choices"][0] for chunk in complete(server, "Echo this", stream=True, **fields)]
    assert "".join(part["text"] for part in parts) == whole["text"]
    for column in ("tokens", "text_offset"):
        assert [v for part in parts for v in part["logprobs"][column]] == whole["logprobs"][column]


def test_the_final_message_can_be_continued(server):
    messages = [*user("Count."), {"role": "assistant", "content": "One, two"}]
    answer = chat(server, "", messages=messages, continue_final_message=True)
    assert bytes(answer["prompt_token_ids"][-8:]) == b"One, two"


def test_models(server):
    [model] = server.openai.models.list()
    assert (model.id, model.max_model_len) == (MODEL_NAME, 4096)
    assert server.openai.models.retrieve(MODEL_NAME) == model
    with pytest.raises(openai.NotFoundError, match=MODEL_NAME):
        server.openai.chat.completions.create(model="gpt-4o", messages=user("Hi"))
