"""A running server's routes, request fields, response fields and metrics."""

import json
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families

_SCHEMA = '<schema name="s"><module name="m">Oslo lies at the head of a fjord.</module></schema>'
_PARTS = [{"type": "text", "text": "A shared text.", "span": True}, {"type": "text", "text": "So?"}]
_CHAT = {"messages": [{"role": "user", "content": _PARTS}], "max_tokens": 2, "temperature": 0}
_COMPLETION = {"prompt": _PARTS, "max_tokens": 2, "temperature": 0}
_DETAILS = {"ignore_eos": True, "return_token_ids": True, "return_prompt_pieces": True}
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_TOOL = {"type": "function", "function": {"name": "clock"}}
# OpenAPI doesn't list these, which are accepted and change nothing.
_IGNORED = {
    **dict.fromkeys(["user", "request_id", "safety_identifier", "service_tier"], "x"),
    **dict.fromkeys(["prompt_cache_key", "prompt_cache_retention"], "x"),
    **{"metadata": {}, "prediction": {}, "prompt_cache_options": {}, "priority": 0, "store": True},
    **{"min_tokens": 0, "length_penalty": 1, "modalities": ["text"], "use_beam_search": False},
    **{"include_stop_str_in_output": False, "spaces_between_special_tokens": True, "echo": False},
}
_GENERATIONS = {
    "chat": _CHAT | _DETAILS | {"logprobs": True, "top_logprobs": 1},
    "chat with a tool": _CHAT | {"tools": [_TOOL], "tool_choice": _TOOL, "max_tokens": 200},
    "chat with ignored fields": _CHAT | _IGNORED | {"ignore_eos": True},
    "completion": _COMPLETION | _DETAILS | {"logprobs": 1},
    "completion with echo": _COMPLETION | {"prompt": "Echo", "echo": True, "logprobs": 1},
}
_REFUSALS = {
    "an unknown field": {"prompt": "x", "colour": 1},
    "an unknown model": {"prompt": "x", "model": "other"},
    "an unknown span": {"prompt": [{"type": "span", "id": "0"}]},
    "a long prompt": {"prompt": "x" * 2000},
}
_KEYED_BY_DATA = ("spans", "routing", "top_logprobs[]")
# Outputs that arrive together are merged, so a short stream may be finished in its first chunk.
_LEFT_TO_TIMING = {"choices[].finish_reason: null"}
_JSON_TYPES = {bool: "boolean", str: "string", type(None): "null"}
_HEADERS = ("x-request-id",)
_LOWEST = ("minimum", "exclusiveMinimum", "minItems", "minLength")
_HIGHEST = ("maximum", "exclusiveMaximum", "maxItems", "maxLength")


def take(http, released=None):
    """`http` is an admin's client of a server that has the pinned model and `--discover`.

    Given a release's surface, it leaves out the shapes with a `type` that the release didn't take:
    what those require is asked of none of its programs.
    """
    surface = describe_routes(http.get("/openapi.json").json(), released)
    surface |= {f"answer to {name}": describe_response(answer) for name, answer in _calls(http)}
    return surface | describe_metrics(http.get("/metrics").text)


def describe_routes(document, released=None):
    components = document["components"]["schemas"]
    surface = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            query = [p for p in operation.get("parameters", ()) if p["in"] == "query"]
            fields, route = defaultdict(dict), f"{method.upper()} {path}"
            known = (released or {}).get(route, {}).get("members", {})
            for parameter in query:
                _add_fields(fields, f"?{parameter['name']}", parameter["schema"], components, known)
            for media in operation.get("requestBody", {}).get("content", {}).values():
                definitions = components | media["schema"].get("$defs", {})
                _add_fields(fields, "body", media["schema"], definitions, known)
            surface[route] = {
                "required": [parameter["name"] for parameter in query if parameter["required"]],
                "members": dict(fields),
            }
    return surface


def describe_response(response):
    media = response.headers["content-type"].partition(";")[0]
    bodies = [response.json()] if media == "application/json" else []
    if media == "text/event-stream":
        bodies = [json.loads(line[6:]) for line in response.text.split("\n") if "data: {" in line]
    fields = {field for body in bodies for field in _shape("", body)}
    aspects = {
        "status": response.status_code,
        "media": media,
        "headers": [name for name in _HEADERS if name in response.headers],
        "fields": sorted(fields - _LEFT_TO_TIMING),
    }
    return aspects | ({"code": bodies[0]["error"]["code"]} if response.is_error else {})


def describe_metrics(text):
    return {
        f"metric {family.name}": {
            "kind": family.type,
            "samples": sorted({sample.name for sample in family.samples}),
            "labels": sorted({label for sample in family.samples for label in sample.labels}),
        }
        for family in text_string_to_metric_families(text)
        if not family.name.endswith("_created")  # The client library adds these by itself.
    }


def _calls(http):
    for name, body in _GENERATIONS.items():
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        yield f"a {name}", http.post(route, json=body)
        yield f"a streamed {name}", http.post(route, json=body | _STREAM)
    for name, body in _REFUSALS.items():
        yield name, http.post("/v1/completions", json=body)
    yield "bad JSON", http.post("/v1/completions", content="{")
    yield "bad PML", http.put("/v1/schemas/s", content="<schema><module></schema>")

    yield "PUT /v1/schemas/{name}", http.put("/v1/schemas/s?ttl=600", content=_SCHEMA)
    span = http.post("/v1/spans", json={"text": "A declared text.", "ttl": 600, "warm": True})
    yield "POST /v1/spans", span
    for kind, name in (("schemas", "s"), ("spans", span.json()["id"])):
        yield f"GET /v1/{kind}", http.get(f"/v1/{kind}")
        yield f"GET one of /v1/{kind}", http.get(f"/v1/{kind}/{name}")
        yield f"PATCH one of /v1/{kind}", http.patch(f"/v1/{kind}/{name}", json={"pin": False})
        yield f"DELETE one of /v1/{kind}", http.delete(f"/v1/{kind}/{name}")

    recurring = " ".join(str(number**3) for number in range(90))
    for number in range(8):
        body = _COMPLETION | {"prompt": f"{number}{'!' * number} {recurring} {number}?"}
        discovered = http.post("/v1/completions", json=body)
    yield "a completion with a discovered span", discovered
    yield "GET /v1/spans with a discovered span", http.get("/v1/spans")

    for route in ("/", "/health", "/health/live", "/v1/cluster", "/v1/models", "/metrics"):
        yield f"GET {route}", http.get(route)
    yield "GET one of /v1/models", http.get(f"/v1/models/{discovered.json()['model']}")


def _add_fields(fields, name, schema, components, known):
    kind = schema.get("properties", {}).get("type", {}).get("const")
    if kind and kind not in known.get(f"{name}.type", {}).get("choices", [kind]):
        return
    if "$ref" in schema:
        _add_fields(fields, name, components[schema["$ref"].rpartition("/")[2]], components, known)
    for alternative in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        _add_fields(fields, name, alternative, components, known)
    aspects = fields[name]
    lists = {
        "types": [schema["type"]] if "type" in schema else [],
        "choices": [schema["const"]] if "const" in schema else schema.get("enum", []),
        "required": schema.get("required", []),
    }
    for aspect, items in lists.items():
        if items:
            aspects[aspect] = sorted({*aspects.get(aspect, ()), *items})
    if schema.get("default") is not None:
        aspects["default"] = schema["default"]
    for aspect, keywords, widest in (("lowest", _LOWEST, min), ("highest", _HIGHEST, max)):
        for bound in (schema[keyword] for keyword in keywords if keyword in schema):
            aspects[aspect] = widest(bound, aspects.get(aspect, bound))
    for field, inner in schema.get("properties", {}).items():
        _add_fields(fields, f"{name}.{field}", inner, components, known)
    if "items" in schema:
        _add_fields(fields, f"{name}[]", schema["items"], components, known)


def _shape(path, value):
    """Each field's path and JSON type."""
    if isinstance(value, dict):
        if path.endswith(_KEYED_BY_DATA) and "token" not in value:
            yield f"{path}: object"
        else:
            for key, item in value.items():
                yield from _shape(f"{path}.{key}".removeprefix("."), item)
    elif isinstance(value, list):
        yield f"{path}: array"
        for item in value:
            yield from _shape(f"{path}[]", item)
    else:
        yield f"{path}: {_JSON_TYPES.get(type(value), 'number')}"
