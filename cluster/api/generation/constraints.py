"""The one grammar that an answer follows: its reasoning, then its format or its calls."""

import json
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from pydantic_core import from_json

from affix.cluster.api import limits
from affix.cluster.api.errors import ApiError
from affix.cluster.api.generation.options import GenerationOptions, StructuredOutputs
from affix.cluster.api.generation.output_parser import CHANNELS, Thinking
from affix.cluster.api.tools import harmony
from affix.cluster.api.tools.formats import CallFormat
from affix.cluster.api.tools.grammar import ANY_TEXT, Markup, call_rules, without
from affix.cluster.api.tools.prompting import CallableTools
from affix.engine.decoding.grammar import json_grammar
from affix.engine.text.tokenizer import Tokenizer
from affix.utils.sizes import format_size


def asked_format(body: GenerationOptions) -> tuple[str, str, Any] | None:
    """The field that constrains the answer, its kind and its value."""
    shape, outputs = body.response_format, body.structured_outputs or StructuredOutputs.of({})
    schema = None
    if shape and shape.type != "text":
        schema = (
            {"type": "object"}
            if shape.type == "json_object"
            else (shape.json_schema or {}).get("schema")
        )
        if not isinstance(schema, dict):
            message = (
                "`response_format` of type json_schema needs an object in `json_schema.schema`"
            )
            raise ApiError(message, param="response_format")
    kinds = ("choice", "regex", "grammar")
    candidates = [
        ("response_format", "json", schema),
        ("structured_outputs", "json", outputs.json_schema),
        ("structured_outputs", "json", {"type": "object"} if outputs.json_object else None),
        *(("structured_outputs", kind, getattr(outputs, kind)) for kind in kinds),
        *((f"guided_{kind}", kind, getattr(body, f"guided_{kind}")) for kind in ("json", *kinds)),
    ]
    given = [each for each in candidates if each[2] is not None]
    if len(given) > 1:
        message = f"give one output format, not both `{given[0][0]}` and `{given[1][0]}`"
        raise ApiError(message, param=given[1][0])
    return given[0] if given else None


def answer_grammar(field: str, kind: str, value: Any) -> str:
    """It can take long, even if short."""
    source = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    _check_size(source, field)
    try:
        if kind != "json":
            grammar = json.dumps({"grammars": [{"lark_grammar": _as_lark(kind, value)}]})
        elif not isinstance(value := from_json(source), dict):
            raise ValueError("a schema is an object")
    except Exception as error:  # The reader of GBNF raises bare Exception.
        raise ApiError(f"`{field}` can't be read: {str(error)[:300]}", param=field) from None
    return json_grammar(value) if kind == "json" else _validated(grammar, f"`{field}`", field)


def _as_lark(kind: str, value: Any) -> str:
    if kind == "choice":
        return "start: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in value)
    return f"start: /{regex_to_lark(value, 'd')}/" if kind == "regex" else any_to_lark(value)


def needs_grammar(tools: CallableTools) -> bool:
    strict = any(function.strict for function in tools.functions)
    return bool(tools.functions) and (tools.forced or tools.restricted or strict)


def turn_grammar(
    answer: str | None,
    tools: CallableTools,
    form: CallFormat | None,
    thinking: Thinking | None,
    tokenizer: Tokenizer,
) -> str | None:
    """`answer` is the grammar of a turn without calls, if that isn't free text."""
    markup, calls = Markup(tokenizer), form is not None and bool(tools.functions)
    if not (calls or thinking):
        return answer
    rules: list[str] = []
    if form and calls:
        schemas = [function.parameters for function in tools.functions]
        _check_size(json.dumps(schemas, ensure_ascii=False), "tools")
        rules += call_rules(tools, form, markup)
        _check_size("\n".join(rules), "tools")
    if thinking and thinking.tags == CHANNELS:
        rules += _channel_rules(bool(answer), tools, form, markup)
    else:
        rules += _turn_rules(bool(answer), tools, form, thinking, markup)
    named = (
        [json.loads(answer)["grammars"][0] | {"name": "answer"}]
        if answer and not tools.forced
        else []
    )
    grammar = json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *named]})
    return _validated(
        grammar, "a tool's parameters" if calls else "the format", "tools" if calls else None
    )


def _turn_rules(
    shaped: bool,
    tools: CallableTools,
    form: CallFormat | None,
    thinking: Thinking | None,
    markup: Markup,
) -> list[str]:
    rules, bodies = [], ["@answer"] if shaped and not tools.forced else []
    free = not (shaped or tools.forced)
    if form and tools.functions:
        rules += _free_text_rules(form, thinking, markup) if free else []
        bodies.append("text_and_calls" if free else f"{markup(form.opener)} calls")
    rules.append(f"body: {' | '.join(bodies)}")
    if not thinking:
        return [*rules, "start: body"]
    # Free text may open with space by itself.
    reasoning = "thought" if free else r"thought /\n{1,2}/?"
    if not thinking.opened:
        reasoning = f"({markup(thinking.tags.opener)} {reasoning})?"
    return [*rules, *markup.text_until("thought", thinking.tags.closer), f"start: {reasoning} body"]


def _channel_rules(
    shaped: bool, tools: CallableTools, form: CallFormat | None, markup: Markup
) -> list[str]:
    """Harmony's: an analysis, and then a final answer, or one call and perhaps a preamble."""
    rules, bodies = [*markup.text_until("said", harmony.END)], []
    message = f"said {markup(harmony.NEXT.removeprefix(harmony.END))}"
    if not tools.forced:
        typed = harmony.FINAL.replace("final", "final <|constrain|>json")
        answer = "@answer" if shaped else "SAID?"
        bodies.append(f"({markup(harmony.FINAL)} | {markup(typed)}) {answer}")
    if form and tools.functions:
        # The template writes past calls with the recipient first, and the model may follow it.
        headers = (f" to=functions.{f.name}<|channel|>commentary json" for f in tools.functions)
        others = (f"{markup(h + '<|message|>')} arguments_{n}" for n, h in enumerate(headers))
        preamble = "" if shaped or tools.forced else f"({markup(harmony.COMMENTARY)} {message})?"
        bodies.append(f"{preamble} ({markup(form.opener)} calls | {' | '.join(others)})")
    return [*rules, f"start: ({markup(harmony.ANALYSIS)} {message})? ({' | '.join(bodies)})"]


def _free_text_rules(form: CallFormat, thinking: Thinking | None, markup: Markup) -> list[str]:
    """Any text, and then perhaps calls."""
    text = "/(?s:.+)/"
    if thinking and not thinking.opened:
        text += rf" & ~(/\s*/ {json.dumps(thinking.tags.opener)} {ANY_TEXT})"
    if not form.opener:
        return [r"text_and_calls: /\s{1,2}/? calls | TEXT", rf"TEXT: {text} & /\s*[^{{\s](?s:.*)/"]
    openers = [*filter(None, (form.opener, form.other_opener))]
    rules = [f"TEXT: {' & '.join([text, *map(without, openers)])}"]
    for index, opener in enumerate(openers):
        rules.append(f"lead_{index}{'[lazy]' * markup.is_plain(opener)}: TEXT? {markup(opener)}")
    leads = " | ".join(f"lead_{index}" for index in range(len(openers)))
    return [*rules, f"text_and_calls: ({leads}) calls | TEXT"]


def _validated(grammar: str, what: str, param: str | None) -> str:
    if problem := LLMatcher.validate_grammar(grammar):
        raise ApiError(f"{what} can't be enforced: {problem.splitlines()[0][:300]}", param=param)
    return grammar


def _check_size(text: str, param: str) -> None:
    if len(text) > limits.MAX_JSON_SCHEMA_BYTES:
        limit = format_size(limits.MAX_JSON_SCHEMA_BYTES)
        raise ApiError(f"the JSON schemas in `{param}` pass the limit of {limit}", param=param)
