"""Real clients, unmodified, through streaming and a tool loop on a model trained for it."""

import asyncio
import json

import pytest

from support.http_calls import user
from support.local_server import MODEL_NAME, anthropic_client, local_server

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the weather in Oslo?"
WEATHER = {
    "name": "get_weather",
    "description": "Gets the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
REPORT = '{"temperature": 17, "sky": "cloudy"}'
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(autouse=True)
def nothing_leaves_the_machine(monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture(scope="module")
def granite():
    with local_server(GRANITE, engine={"device_cache": 512 << 20}) as server:
        yield server


def chat_loop(create):
    messages = user(QUESTION)
    first = create(messages=messages, tools=TOOLS, temperature=0, max_tokens=80)
    [call] = first.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Oslo"},
    )
    messages += [
        first.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": REPORT},
    ]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = list(create(messages=messages, tools=TOOLS, temperature=0, max_tokens=80, **options))
    assert "17" in "".join(
        chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices
    )
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 16


def test_openai_chat(granite):
    chat_loop(lambda **fields: granite.openai.chat.completions.create(model=MODEL_NAME, **fields))


@pytest.mark.parametrize(("provider", "path"), [("hosted_vllm", "/v1"), ("anthropic", "")])
def test_litellm(granite, provider, path):
    import litellm

    litellm.telemetry = False
    place = {"model": f"{provider}/{MODEL_NAME}", "api_base": granite.url + path, "api_key": "none"}
    chat_loop(lambda **fields: litellm.completion(**place, **fields))


def test_openai_responses(granite):
    asked = {"model": MODEL_NAME, "tools": [{"type": "function", **WEATHER}], "temperature": 0}
    first = granite.openai.responses.create(**asked, input=QUESTION, max_output_tokens=80)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": REPORT}
    later = {"input": [result], "previous_response_id": first.id, "max_output_tokens": 80}
    with granite.openai.responses.stream(**asked, **later) as stream:
        second = stream.get_final_response()
    assert "17" in second.output_text
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 16


def test_anthropic(granite):
    client, messages = anthropic_client(granite.url).messages, user(QUESTION)
    tool = {
        "name": WEATHER["name"],
        "description": WEATHER["description"],
        "input_schema": WEATHER["parameters"],
    }
    asked = {
        "model": MODEL_NAME,
        "tools": [tool],
        "max_tokens": 80,
        "extra_body": {"temperature": 0},
    }
    with client.stream(**asked, messages=messages) as stream:
        first = stream.get_final_message()
    assert (first.stop_reason, first.content[-1].input) == ("tool_use", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": REPORT}
    messages += [{"role": "assistant", "content": first.content}, *user([result])]
    assert "17" in client.create(**asked, messages=messages).content[0].text


def test_openai_agents(granite):
    import agents
    import openai

    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Gets the current weather in a city."""
        asked.append(city)
        return REPORT

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key="none") as client:
            agent = agents.Agent(
                name="forecaster",
                model=agents.OpenAIResponsesModel(MODEL_NAME, client),
                model_settings=agents.ModelSettings(temperature=0, max_tokens=80),
                tools=[get_weather],
            )
            streamed = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in streamed.stream_events():
                pass
            return streamed.final_output, (await agents.Runner.run(agent, QUESTION)).final_output

    assert all("17" in answer for answer in asyncio.run(run()))
    assert asked == ["Oslo", "Oslo"]
