"""What Codex, opencode and aider really sent."""

import json

import pytest

from support.scripted import scripted_server
from support.tool_templates import tools_in


@pytest.fixture(scope="module")
def server(reference_dir, agent_model):
    with scripted_server(agent_model, model_name="m", engine={"device_cache": 2**26}) as running:
        yield running


def functions(tools):
    """Hosted tools, such as a web search, are for a server to run, and have no name."""
    for tool in tools:
        if tool["type"] == "namespace":
            yield from functions(tool["tools"])
        elif "name" in (function := tool.get("function", tool)):
            yield function


def texts(body):
    for item in body.get("messages") or body["input"]:
        content = item.get("content") or item.get("output") or []
        yield from [content] if isinstance(content, str) else (part["text"] for part in content)


@pytest.mark.parametrize("agent", ["codex", "opencode", "aider"])
def test_each_request_is_served_with_all_its_tools_and_text(server, reference_dir, agent):
    lines = (reference_dir / f"data/agents/{agent}.jsonl").read_text().splitlines()
    server.reply_with(lambda prompt: "§")
    assert lines
    for path, body in ((each["path"], each["body"]) for each in map(json.loads, lines)):
        response = server.http.post(path, json=body)

        assert response.status_code == 200, response.text
        assert "§" in response.text or json.dumps("§") in response.text
        assert ("response.completed" if agent == "codex" else "[DONE]") in response.text
        prompt, given = server.prompt(), list(functions(body.get("tools", [])))
        listed = tools_in(prompt) if given else []
        for function, offered in zip(given, functions(listed), strict=True):
            assert offered["name"].endswith(function["name"])
            assert function["description"] in offered["description"]
            assert offered["parameters"] == function["parameters"]
        assert all(text in prompt for text in texts(body))
