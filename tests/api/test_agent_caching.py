"""In an agent's conversation, a turn computes its new tokens and at most two pages more."""

import pytest

from support.http_calls import fresh, ok, user
from support.scripted import scripted_server
from support.tool_templates import tool_model

TURN = (
    '<think>\nStep.\n</think>\n\n<tool_call>\n{"name": "read", "arguments": {"n": 1}}\n</tool_call>'
)
SCHEMA = {"type": "object"}


def chat_turns(post, system):
    messages = [{"role": "system", "content": system}, *user("Fix it.")]
    tools = [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}]
    while True:
        answer = post("/v1/chat/completions", messages=messages, tools=tools)
        usage, turn = answer["usage"], answer["choices"][0]["message"]
        yield usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
        id = turn["tool_calls"][0]["id"]
        messages += [turn, {"role": "tool", "tool_call_id": id, "content": fresh(100)}]


def responses_turns(post, system):
    fields = {"input": "Fix it."}
    tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
    while True:
        answer = post("/v1/responses", instructions=system, tools=tools, **fields)
        usage, id = answer["usage"], answer["output"][-1]["call_id"]
        yield usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]
        result = {"type": "function_call_output", "call_id": id, "output": fresh(100)}
        reminder = {"role": "developer", "content": "Go on."}
        fields = {"previous_response_id": answer["id"], "input": [result, reminder]}


def messages_turns(post, system):
    """As a coding agent sends them: a changing header, a moving marker, and system turns."""
    messages, tools = user("Fix it."), [{"name": "read", "input_schema": SCHEMA}]
    while True:
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={fresh(5)};"}
        marked = {
            "type": "text",
            "text": messages[-1]["content"],
            "cache_control": {"type": "ephemeral"},
        }
        answer = post(
            "/v1/messages",
            system=[header, {"type": "text", "text": system}],
            messages=[*messages[:-1], messages[-1] | {"content": [marked]}],
            tools=tools,
            max_tokens=32_000,
        )
        usage, id = answer["usage"], answer["content"][-1]["id"]
        cached = usage["cache_read_input_tokens"]
        yield usage["input_tokens"] + cached, cached
        result = {"type": "tool_result", "tool_use_id": id, "content": fresh(100)}
        messages += [{"role": "assistant", "content": answer["content"]}, *user([result])]
        messages.append({"role": "system", "content": f"Tokens left: {fresh(5)}"})


@pytest.mark.parametrize("dialect", [chat_turns, responses_turns, messages_turns])
def test_earlier_prompts_and_answers_come_from_the_cache(dialect, tmp_path):
    def post(route, **body):
        server.say(TURN)
        return ok(server.http.post(route, json=body))

    with scripted_server(tool_model(tmp_path, thinks="switch"), reasoning_parser="qwen3") as server:
        turns = dialect(post, fresh(300))
        known, _ = next(turns)
        for _ in range(4):
            prompt, cached = next(turns)
            assert cached >= known + len(TURN) - 2 * server.engine.info.page_size
            known = prompt
