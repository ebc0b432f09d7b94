"""Tool loops in each dialect, through its own client, on published tokenizers and templates."""

import json
from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

from support.local_server import MODEL_NAME, anthropic_client
from support.scripted import scripted_server
from support.tiny_models import FIXTURES
from support.tool_templates import published_model

TEXT = {"type": "string"}
SAVE = {"name": "save", "description": "Saves.", "parameters": {"properties": {"path": TEXT}}}
RENAME = {"name": "rename", "parameters": {"properties": {"to": TEXT | {"pattern": r"^(?!_)\w\b"}}}}


class Said(NamedTuple):
    text: str
    calls: list
    reasoning: str = ""


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return {"unparsed": arguments}


class Chat:
    def __init__(self, server):
        self.server = server

    def text(self, role, text):
        return [{"role": role, "content": text}]

    def thought(self, text):
        return [{"role": "assistant", "reasoning_content": text}]

    def calls(self, *ids):
        made = [{"name": "save", "arguments": json.dumps({"path": id})} for id in ids]
        calls = [
            {"id": id, "type": "function", "function": f} for id, f in zip(ids, made, strict=True)
        ]
        return [{"role": "assistant", "tool_calls": calls}]

    def results(self, *ids):
        return [{"role": "tool", "tool_call_id": id, "content": f"Saved {id}."} for id in ids]

    def ask(self, history, tools=(SAVE,), forced=False, stop=()):
        offered = [{"type": "function", "function": tool} for tool in tools]
        chunks = self.server.openai.chat.completions.create(
            model=MODEL_NAME,
            messages=history,
            tools=offered,
            tool_choice="required" if forced else "auto",
            stop=stop,
            stream=True,
        )
        deltas, calls = [chunk.choices[0].delta for chunk in chunks], {}
        for call in (call for delta in deltas for call in delta.tool_calls or ()):
            calls.setdefault(call.index, [call.function.name, ""])[1] += call.function.arguments
        return Said(
            "".join(delta.content or "" for delta in deltas),
            [(name, parsed(arguments)) for name, arguments in calls.values()],
            "".join(getattr(delta, "reasoning", "") for delta in deltas),
        )


class Responses(Chat):
    def thought(self, text):
        content = [{"type": "reasoning_text", "text": text}]
        return [{"type": "reasoning", "id": "rs_1", "summary": [], "content": content}]

    def calls(self, *ids):
        call = {"type": "function_call", "name": "save"}
        return [call | {"call_id": id, "arguments": json.dumps({"path": id})} for id in ids]

    def results(self, *ids):
        return [
            {"type": "function_call_output", "call_id": i, "output": f"Saved {i}."} for i in ids
        ]

    def ask(self, history, tools=(SAVE,), forced=False):
        with self.server.openai.responses.stream(
            model=MODEL_NAME,
            input=history,
            tools=[{"type": "function", **tool} for tool in tools],
            tool_choice="required" if forced else "auto",
        ) as stream:
            items = stream.get_final_response().output
        return Said(
            "".join(item.content[0].text for item in items if item.type == "message"),
            [(each.name, parsed(each.arguments)) for each in items if each.type == "function_call"],
            "".join(item.content[0].text for item in items if item.type == "reasoning"),
        )


class Messages(Chat):
    def thought(self, text):
        return self.text("assistant", [{"type": "thinking", "thinking": text, "signature": ""}])

    def calls(self, *ids):
        call = {"type": "tool_use", "name": "save"}
        return self.text("assistant", [call | {"id": id, "input": {"path": id}} for id in ids])

    def results(self, *ids):
        blocks = [{"type": "tool_result", "tool_use_id": i, "content": f"Saved {i}."} for i in ids]
        return self.text("user", blocks)

    def ask(self, history, tools=(SAVE,), forced=False, stop=()):
        offered = [
            {"input_schema" if key == "parameters" else key: value for key, value in tool.items()}
            for tool in tools
        ]
        with self.server.anthropic.messages.stream(
            model=MODEL_NAME,
            max_tokens=300,
            messages=history,
            tools=offered,
            tool_choice={"type": "any" if forced else "auto"},
            stop_sequences=stop,
            thinking={"type": "adaptive"},
        ) as stream:
            blocks = stream.get_final_message().content
        return Said(
            "".join(block.text for block in blocks if block.type == "text"),
            [(block.name, block.input) for block in blocks if block.type == "tool_use"],
            "".join(block.thinking for block in blocks if block.type == "thinking"),
        )


@pytest.fixture(scope="module", params=["smollm2", "granite", "smollm3"])
def server(request):
    """SmolLM2's own template has no tools."""
    name = request.param
    template = FIXTURES / "tool_cases/hermes.jinja" if name == "smollm2" else None
    folder = published_model(name, template)
    with (
        scripted_server(folder, reasoning_parser="qwen3") as running,
        anthropic_client(running.url) as running.anthropic,
    ):
        running.name, running.reference = name, AutoTokenizer.from_pretrained(folder)
        yield running


@pytest.fixture(params=[Chat, Responses, Messages])
def client(request, server):
    server.reply_with(lambda prompt: "Done.")
    return request.param(server)


def written(server, *calls):
    if server.name == "granite":
        return f"<|tool_call|>[{', '.join(calls)}]"
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def saving(path):
    return f'{{"name": "save", "arguments": {{"path": "{path}"}}}}'


def test_results_follow_their_calls_order_as_the_template_prints_them(server, client):
    loop = [*client.calls("a", "b", "c"), *client.results("c", "a", "b")]
    client.ask([*client.text("user", "Go."), *loop, *client.text("user", "Be short.")])
    calls = written(server, *map(saving, "abc"))
    turns = [
        ("user", "Go."),
        ("assistant", calls.replace(">\n<", "><") if server.name == "smollm2" else calls),
        *(("tool", f"Saved {id}.") for id in "abc"),
        ("user", "Be short."),
    ]
    assert server.prompt() == server.reference.apply_chat_template(
        [{"role": role, "content": text} for role, text in turns],
        tools=[{"type": "function", "function": SAVE}],
        add_generation_prompt=True,
        tokenize=False,
    )


def test_no_message_is_lost_and_the_prompt_keeps_its_start(server, client):
    history, last = [*client.text("system", "#1"), *client.text("user", "#2")], ""
    for more in (
        [*client.thought("Hmm."), *client.text("system", "#3"), *client.text("user", "#4")],
        [*client.calls("#5"), *client.results("#5"), *client.text("system", "#6")],
        [*client.text("assistant", "#7"), *client.text("user", "#8"), *client.text("system", "#9")],
    ):
        assert client.ask(history := history + more).text == "Done."
        assert server.prompt().startswith(last)
        last = server.prompt()
    assert [each[0] for each in last.split("#")[1:] if each[:1].isdigit()] == [*"1234556789"]


def test_a_slip_in_a_call_loses_nothing(server, client):
    quoting = saving('print("hi") and more')
    server.say(f"Ok.\n{written(server, saving('a')[:-1], quoting, saving('ø'))}\nAll sent.")
    assert client.ask(client.text("user", "Go.")) == Said(
        "Ok.\nAll sent.",
        [
            ("save", {"path": "a"}),
            ("save", {"unparsed": '{"path": "print("hi") and more"}'}),
            ("save", {"path": "ø"}),
        ],
    )


def test_a_loose_tool_may_have_any_pattern_and_no_description(server, client):
    call = written(server, '{"name": "rename", "arguments": {"to": "a"}}')
    server.say(call)
    said = client.ask(client.text("user", "Go."), [SAVE, RENAME], forced=True)
    assert said == Said("", [("rename", {"to": "a"})])


@pytest.mark.parametrize("dialect", [Chat, Messages])
def test_a_stop_string_counts_only_after_the_reasoning(server, dialect):
    client = dialect(server)
    server.say("<think>\nIt is salty.\n</think>\n\nYes, it is salty.")
    assert client.ask(client.text("user", "Go."), stop=[" is"]) == Said(
        "Yes, it", [], "It is salty."
    )


def test_a_call_in_the_reasoning_counts_only_if_the_turn_ends_with_it(server, client):
    thought = f"Not {written(server, saving('draft'))} but another."
    # SmolLM3 leaves out the line break before the closing tag, too.
    calls = written(server, saving("a"), saving("b")).replace("\n</", "</")
    said = f"{thought}\n{calls}", f"{calls}\n</think>No.", thought
    server.say(*(f"<think>\n{each}" for each in said))
    question, made = client.text("user", "Go."), [("save", {"path": path}) for path in "ab"]
    assert client.ask(question) == Said("", made, thought)
    assert client.ask(question) == Said("No.", [], calls)
    assert client.ask(question) == Said("", [], thought)
