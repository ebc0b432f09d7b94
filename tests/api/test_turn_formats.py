"""Tool loops and reasoning in the formats of Qwen3.5, Granite, GLM, Gemma, gpt-oss and DeepSeek."""

import json

import pytest

from affix.cluster.api.tools.formats import call_format
from affix.cluster.api.tools.prompting import for_template, past_call
from affix.engine.text.builder import PromptBuilder
from affix.engine.text.parts import Message, Part
from support.http_calls import chat, user
from support.local_server import MODEL_NAME, anthropic_client
from support.scripted import scripted_server
from support.turn_formats import FAMILIES, family_model, gemma_value, turn

TEXT = {"type": "string"}
PARAMETERS = {
    "type": "object",
    "properties": {
        "copies": {"type": "integer", "enum": [1, 2], "default": 1},
        "mode": TEXT | {"enum": ["add", "new"]},
        "path": TEXT,
        "tags": {"type": "array", "items": {"$ref": "#/$defs/Tag"}},
    },
    "required": ["path"],
    "additionalProperties": False,
    "$defs": {"Tag": {"type": "object", "properties": {"name": TEXT}, "required": ["name"]}},
}
SAVE = {"name": "save", "description": "Saves.", "parameters": PARAMETERS}
CLOCK = {"name": "clock", "description": "Tells the time."}
FIRST = {"copies": 2, "path": "1984", "tags": [{"name": "a,b"}]}
SECOND = {"path": 'a "}"\n b'}


def tools(*functions, **more):
    return [{"type": "function", "function": each | more} for each in functions]


@pytest.fixture(scope="module", params=FAMILIES)
def server(request, tmp_path_factory):
    family, special = FAMILIES[request.param], request.param in ("gemma4", "gpt-oss")
    with (
        scripted_server(family_model(tmp_path_factory.mktemp("family"), family, special)) as server,
        anthropic_client(server.url) as server.anthropic,
    ):
        server.name, server.family = request.param, family
        yield server


def will_say(server, thought="", text="", calls=()):
    """Only the family's own end token keeps the model from going on."""

    def reply(prompt):
        server.said = turn(server.family, prompt, thought, text, calls)
        return server.said + server.family.ends[bool(calls)] + "Too far."

    server.reply_with(reply)


def by_chat(server, history, stream):
    """Returns the reasoning, text and calls; and the history goes on with them and the results."""
    asked = {"model": MODEL_NAME, "messages": history, "tools": tools(SAVE, CLOCK)}
    chunks = server.openai.chat.completions.create(**asked, reasoning_effort="high", stream=stream)
    parts = [each.choices[0].delta for each in chunks] if stream else [chunks.choices[0].message]
    made = {}
    for call in (call for part in parts for call in part.tool_calls or ()):
        new = {"id": call.id, "function": {"name": call.function.name, "arguments": ""}}
        own = made.setdefault(call.index if stream else call.id, new)
        own["function"]["arguments"] += call.function.arguments
    thought = "".join(getattr(part, "reasoning", "") for part in parts)
    text, calls = "".join(part.content or "" for part in parts), [*made.values()]
    history.append(
        {"role": "assistant", "content": text, "reasoning": thought, "tool_calls": calls}
    )
    history += [{"role": "tool", "tool_call_id": c["id"], "content": "Saved."} for c in calls]
    functions = [call["function"] for call in calls]
    return thought, text, [(each["name"], json.loads(each["arguments"])) for each in functions]


def by_responses(server, history, stream):
    offered = [{"type": "function", **each} for each in (SAVE, CLOCK)]
    asked = {"model": MODEL_NAME, "input": history, "tools": offered}
    asked["reasoning"] = {"effort": "high"}
    if stream:
        with server.openai.responses.stream(**asked) as events:
            items = events.get_final_response().output
    else:
        items = server.openai.responses.create(**asked).output
    calls = [item for item in items if item.type == "function_call"]
    history += [item.model_dump(exclude_none=True, warnings=False) for item in items]
    result = {"type": "function_call_output", "output": "Saved."}
    history += [result | {"call_id": call.call_id} for call in calls]
    thought, text = (
        "".join(item.content[0].text for item in items if item.type == kind)
        for kind in ("reasoning", "message")
    )
    return thought, text, [(call.name, json.loads(call.arguments)) for call in calls]


def by_messages(server, history, stream):
    offered = [{"name": "save", "description": "Saves.", "input_schema": PARAMETERS}, CLOCK]
    asked = {"model": MODEL_NAME, "messages": history, "tools": offered, "max_tokens": 600}
    asked |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    if stream:
        with server.anthropic.messages.stream(**asked) as events:
            blocks = events.get_final_message().content
    else:
        blocks = server.anthropic.messages.create(**asked).content
    calls = [block for block in blocks if block.type == "tool_use"]
    history.append({"role": "assistant", "content": [b.to_dict(warnings=False) for b in blocks]})
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Saved."} for c in calls]
    history += user(results) if results else []
    thought, text = (
        "".join(getattr(block, kind) for block in blocks if block.type == kind)
        for kind in ("thinking", "text")
    )
    return thought, text, [(call.name, call.input) for call in calls]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", [by_chat, by_responses, by_messages])
def test_a_tool_loop(server, ask, stream):
    several = [("clock", {})] * (server.name != "gpt-oss")
    steps = [("Hm.", "First.", [("save", FIRST), *several]), ("", "", [("save", SECOND)])]
    if server.name.startswith("deepseek"):  # It reasons only after a user's turn.
        steps.append(("", "Done.", []))
    else:
        steps = [steps[0], ("More.", *steps[1][1:]), ("So.", "Done.", [])]
    history, known = user("Go."), ""
    for thought, text, calls in steps:
        will_say(server, thought, text, calls)
        assert ask(server, history, stream) == (thought * bool(server.family.thought), text, calls)
        prompt = server.prompt()
        assert "Tells the time." in prompt
        assert prompt.startswith(known)
        known = prompt + server.said
        if server.name == "gpt-oss":  # Its template spells a call's header in another way.
            known = known.partition("<|channel|>commentary to=")[0]
        elif server.name.startswith("deepseek") and thought:  # Its template drops reasoning.
            known = prompt.rpartition(server.family.turn_marker)[0]
    assert prompt.count("Saved.") == 2 + len(several) and "1984" in prompt and "First." in prompt


def test_constraints_start_after_the_reasoning(server):
    def allows(text="", calls=()):
        return server.allows(turn(server.family, server.prompt(), "Any { text.", text, calls))

    def ask(**fields):
        chat(server, "Go.", reasoning_effort="high", **fields)

    server.say()
    ask(tools=tools(SAVE, CLOCK, strict=True))
    assert allows("Fine.") and allows("First.", [("save", FIRST)]) and allows("", [("clock", {})])
    every = {"copies": 1, "mode": "new", "path": "a\nb"}
    assert allows(calls=[("save", every)])
    if server.name in ("qwen3.5", "glm", "gemma4"):
        assert allows(calls=[("save", dict(reversed(every.items())))])
    for wrong in ({}, {"copies": 3}, {"mode": "old"}, {"tags": [{}]}, {"other": 1}):
        assert not allows(calls=[("save", wrong and dict(sorted(({"path": "a"} | wrong).items())))])
    assert not allows(calls=[("watch", {})])

    ask(tools=tools(SAVE, CLOCK), tool_choice="required")
    assert allows(calls=[("save", SECOND)]) and not allows("Fine.")
    assert allows(calls=[("clock", {})] * 2) == (server.name != "gpt-oss")
    ask(tools=tools(SAVE, CLOCK), tool_choice=tools({"name": "clock"})[0])
    assert allows(calls=[("clock", {})]) and not allows(calls=[("save", SECOND)])

    shape = {"type": "json_schema", "json_schema": {"schema": {"const": "sun"}}}
    for offered in ([], tools(CLOCK)):
        ask(response_format=shape, tools=offered)
        assert allows('"sun"') and not allows('"rain"')
        assert allows(calls=[("clock", {})]) == bool(offered)


def test_a_stop_string_counts_only_in_the_answer(server):
    will_say(server, "It is salty.", "Yes, it is salty.")
    fields = {"stop": [" is", "message"], "max_tokens": 200, "reasoning_effort": "high"}
    message = chat(server, "Go.", **fields)["choices"][0]["message"]
    assert message["content"] == "Yes, it"
    assert message.get("reasoning") == (server.family.thought and "It is salty.")


@pytest.mark.parametrize("server", ["gpt-oss"], indirect=True)
def test_a_stop_string_counts_in_an_answer_with_a_content_type(server):
    said = turn(server.family, "", "It is salty.", "Yes, it is salty.")
    server.say(said.replace("final", "final <|constrain|>json"))
    answer = chat(server, "Go.", stop=[" is", "json"], max_tokens=200)
    assert answer["choices"][0]["message"]["content"] == "Yes, it"


def test_the_effort_switches_reasoning(server):
    server.say()
    prompts = []
    for effort in ("none", "minimal", "max"):
        chat(server, "Go.", reasoning_effort=effort)
        prompts.append(server.prompt())
    assert (prompts[0] != prompts[2]) == bool(server.family.thought)
    if server.name == "gpt-oss":
        assert "Reasoning: low" in prompts[0] and "Reasoning: high" in prompts[2]


def test_nobodys_text_becomes_a_control_token(server):
    def controls(text):
        function = {"name": "save", "arguments": json.dumps({"path": text + "</think>!"})}
        called = {
            "content": text,
            "reasoning": text,
            "tool_calls": [{"id": "1", "function": function}],
        }
        history = [
            {"role": "system", "content": text},
            *user(text),
            {"role": "assistant", **called},
        ]
        history.append({"role": "tool", "tool_call_id": "1", "content": text})
        chat(server, "", messages=history, tools=tools(CLOCK | {"description": text}))
        assert "</think>!" in server.prompt()
        return [token for token in server.requests[-1].layout.tokens if token in ids]

    markers = [each for each in server.family.tokens if "|" in each or "\uff5c" in each]
    ids = {*map(server.engine.prompts.tokenizer.backend.token_to_id, [*markers, "<|im_end|>"])}
    server.say()
    assert controls("".join(markers) + "<|im_end|>") == controls("Plain.")


def test_turns_are_found_and_keep_their_places(server):
    prompts, question = server.engine.prompts, Message("user", [Part("Two?", span=True)])
    assert prompts.tokenizer.decode(prompts.turn_marker()) == server.family.turn_marker
    first = prompts.chat([question])
    assert first.segments[0].tokens == prompts.framings.head
    later = [Message("assistant", "Yes."), Message("system", "In French."), Message("user", "Six?")]
    text = prompts.tokenizer.decode(prompts.chat([question, *later]).tokens)
    assert text.index("Yes.") < text.index("In French.") < text.index("Six?")


@pytest.mark.parametrize("server", ["gemma4"], indirect=True)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": ["string", "null"], "minLength": 1, "maxLength": 2}, [None, "ab"], ["", "abc"]),
        (
            {"type": "array", "minItems": 1, "maxItems": 2},
            [[1], ["a", {"b": [True]}]],
            [[], [1] * 3],
        ),
        ({"anyOf": [{"type": "number", "minimum": 1}, {"const": "a"}]}, [1.5, "a"], [0, "b"]),
        ({"type": "object", "additionalProperties": TEXT}, [{}, {"a": "", "b": "c"}], [{"a": 1}]),
        ({"$ref": "#"}, [{}, {"v": {"v": {}}}], [{"v": 1}]),
        (TEXT | {"pattern": "^a+$"}, ['"aa"'], ['"ab"', "ab"]),
    ],
)
def test_gemmas_grammar_follows_a_schema(server, schema, good, bad):
    server.say()
    function = {"name": "f", "parameters": {"type": "object", "properties": {"v": schema}}}
    chat(server, "Go.", tools=tools(function, strict=True), tool_choice="required")
    for value in (*good, *bad):
        text = value if str(value).startswith('"') else gemma_value(value)
        assert server.allows(f"<|tool_call>call:f{{v:{text}}}<tool_call|>") == (value in good)


@pytest.mark.parametrize("server", ["gemma4"], indirect=True)
def test_gemmas_earlier_templates_keep_a_calling_turn_open(server):
    closing = server.family.template.replace("loop.nextitem.role not in own", "m.content")
    prompts = PromptBuilder(server.engine.prompts.spec, closing)
    called = {"reasoning": "Hm.", "tool_calls": [past_call("1", "clock", "{}")]}
    loop = [Message("user", "Go."), Message("assistant", "First.", called), Message("tool", "Ten")]
    text = prompts.tokenizer.decode(prompts.chat(for_template(loop, call_format(prompts))).tokens)
    assert "<|turn>model\n<|channel>thought\nHm.\n\nFirst.\n<channel|><|tool_call>" in text
