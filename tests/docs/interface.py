"""What the installed product offers, found by asking it."""

import argparse
import importlib
import inspect
import pkgutil
import re
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from affix.bench.cli import BENCHMARKS
from affix.cluster import cli
from affix.kvstore import LocalStore
from support.local_server import local_server
from support.tiny_models import tiny_model
from support.tool_templates import tool_model

_PACKAGES = ("engine", "kvstore", "pml", "policies", "policies.routing", "policies.simulator")
_END_TOKEN = 258

_SPAN = {"type": "text", "text": "The ferry leaves at 07:40.", "span": True}
_PARTS = [
    _SPAN,
    {"type": "span", "collection": "c", "name": "d"},
    {"type": "text", "text": "Lamp?"},
]
_CHAT = {"messages": [{"role": "user", "content": _PARTS}], "max_tokens": 2}
_DETAILS = {"return_prompt_pieces": True, "return_token_ids": True, "anchor_ratio": 0.5}
_GUESS = {"prediction": {"type": "content", "content": "At seven."}}
_PLAIN = {"messages": [{"role": "user", "content": "When?"}]}
_SCHEMA = """<schema name="c"><module name="a">For <param name="b" len="4"/>.</module>
<union><module name="c">Oslo</module><module name="d">Lima</module></union></schema>"""
_DOCUMENTS = [{"name": "d", "text": "The lamp was lit in 1871."}]
_TOUR = {
    "PUT /v1/schemas/{name}": _SCHEMA,
    "PUT /v1/collections/{name}": {"documents": _DOCUMENTS, "warm": True, "match": True},
    "POST /v1/spans": {"text": _SPAN["text"], "warm": True},
    "POST /v1/chat/completions": _CHAT | _DETAILS | _GUESS | {"logprobs": True, "top_logprobs": 1},
    "POST /v1/completions": _DETAILS | {"prompt": f"Read: {_DOCUMENTS[0]['text']} When?"},
    "POST /v1/responses": {"input": "When?"},
    "POST /v1/messages": _PLAIN | {"max_tokens": 2},
    "POST /v1/messages/count_tokens": _PLAIN,
    "POST /tokenize": _PLAIN,
    "POST /detokenize": {"tokens": [65]},
}


class _Brief:
    """Has a random model end each answer, string and object as soon as it may."""

    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def generate(self, requests):
        bias = {_END_TOKEN: 100, ord('"'): 75, ord("}"): 50, ord("]"): 50, ord(","): 25}
        brief = {"logit_bias": bias, "min_tokens": int(requests[0].sampling.max_tokens != 0)}
        requests = [replace(each, sampling=replace(each.sampling, **brief)) for each in requests]
        return self._backend.generate(requests)


def causal_model():
    return tiny_model("llama", max_position_embeddings=16384)


@contextmanager
def causal_server():
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(LocalStore(1 << 25, 1 << 25, Path(folder, "kv"))) as store,
        local_server(
            tool_model(Path(folder, "model"), base=causal_model()), store=store, wrap=_Brief
        ) as server,
    ):
        yield server


def forget_declarations(server):
    for kind, key in (("schemas", "name"), ("collections", "name"), ("spans", "id")):
        for row in server.http.get(f"/v1/{kind}").json()["data"]:
            server.http.delete(f"/v1/{kind}/{row[key]}").raise_for_status()


@cache
def parsers():
    """By the command's words, such as "affix bench speed"."""
    modules = {f"affix {name}": module for name, (module, _) in cli._COMMANDS.items()}
    modules |= {
        f"affix bench {n}": f"affix.bench.{module}" for n, (module, _) in BENCHMARKS.items()
    }
    found = {"affix": argparse.ArgumentParser()}
    found["affix"].add_argument("--version", action="store_true")
    for command, module in modules.items():
        parser = found[command] = argparse.ArgumentParser(command, allow_abbrev=False)
        importlib.import_module(module).add_arguments(parser)
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                found |= {f"{command} {name}": own for name, own in action.choices.items()}
    return found


def flags(command):
    return set(parsers()[command]._option_string_actions)


def exists(python_name):
    try:
        pkgutil.resolve_name(python_name)
    except (ImportError, AttributeError):
        return False
    return True


def offered(server):
    """Sets of names, each under the command, route or package that has them, and their kind."""
    found = {f"{command}: flags": flags(command) for command in parsers()}
    found |= {f"affix.{name}: names": _python_names(f"affix.{name}") for name in _PACKAGES}
    document = server.http.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            inputs = [operation.get("requestBody"), operation.get("parameters")]
            names = _request_names(inputs, document["components"]["schemas"], set())
            found[f"{method.upper()} {path}: request"] = set(names)
    readable = [key.partition(":")[0] for key in found if re.match("GET (?!.*{(id|model))", key)]
    for route in (*_TOUR, *readable, "GET /", "GET /metrics", "GET /openapi.json"):
        method, path = route.split()
        body = {"content" if isinstance(_TOUR.get(route), str) else "json": _TOUR.get(route)}
        answer = server.http.request(method, path.format(name="c", document="d"), **body)
        assert answer.is_success, f"{route}: {answer.text}"
        found.setdefault(f"{route}: request", set())
        if path.startswith("/v1/") or route in _TOUR:
            found[f"{route}: response"] = set(_keys(answer.json()))
    metrics = re.findall(r"(?m)^# TYPE affix[:_](\w+)", server.http.get("/metrics").text)
    found["GET /metrics: response"] = set(metrics)
    forget_declarations(server)
    return found


def _python_names(name):
    """A package's exports, their public members, and the parameters of both."""
    package, found = importlib.import_module(name), set()
    for export in package.__all__:
        value = getattr(package, export)
        members = [n for n in dir(value) if inspect.isclass(value) and not n.startswith("_")]
        found |= {export, *members}
        for each in (value, *(getattr(value, n, None) for n in (*members, "__init__"))):
            if inspect.isfunction(each):
                found |= set(inspect.signature(each).parameters)
    return found


def _request_names(schema, definitions, seen):
    """Fields, parameters, and the words that they may hold."""
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        words = [*schema.get("enum", ()), schema.get("const"), schema.get("name")]
        yield from (word for word in words if isinstance(word, str))
        if (name := schema.get("$ref")) and name not in seen:
            seen.add(name)
            yield from _request_names(definitions[name.rpartition("/")[2]], definitions, seen)
        fields = schema.get("properties", {}).values()
        schema = [*fields, *(value for key, value in schema.items() if key != "properties")]
    for item in schema if isinstance(schema, list) else ():
        yield from _request_names(item, definitions, seen)


def _keys(value):
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _keys(item)
