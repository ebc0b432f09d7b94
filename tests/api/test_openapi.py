"""Requests generated from the OpenAPI document, valid and not, never get a 5xx."""

import re
from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings, strategies

from support.local_server import local_server
from support.tiny_models import tiny_model
from support.tool_templates import tool_model

EXAMPLES = 10


def test_the_document_defines_all_that_it_refers_to(server):
    response = server.http.get("/openapi.json")
    components = response.json()["components"]
    referred = set(re.findall(r'"#/components/schemas/([^"]+)"', response.text))
    assert "StreamOptions" in referred and referred <= components["schemas"].keys()
    assert components["securitySchemes"]


def fuzz(server, operation, statuses):
    modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]
    has_body = operation.method.upper() == "POST"

    @settings(
        max_examples=EXAMPLES * (4 if has_body else 1),
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.one_of(modes))
    def no_server_error(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # A random one would end most requests at the first check.
            if "lora_path" in case.body:  # Or it would be looked up on the hub.
                case.body["lora_path"] = f"/nonexistent/{case.body['lora_path']}"
        response = case.call(base_url=server.url, proxies={"http": None})
        statuses[response.status_code] += 1
        assert response.status_code < 500, response.text
        assert '"server_error"' not in response.text

    no_server_error()


@pytest.mark.slow
def test_no_server_errors_on_the_conversation_routes_of_a_model_with_tools(tmp_path):
    statuses, model = Counter(), tool_model(tmp_path, "xml", thinks="switch")
    with local_server(model, engine={"max_model_len": 256}) as server:
        document = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
        for route in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize"):
            fuzz(server, document[route]["POST"], statuses)
    assert statuses.keys() >= {200, 400}


@pytest.mark.slow
def test_no_server_errors():
    statuses = Counter()
    # A short context keeps generated answers short.
    with local_server(tiny_model("llama"), engine={"max_model_len": 64}) as server:
        document = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
        for operation in document.get_all_operations():
            fuzz(server, operation.ok(), statuses)
        server.wait_until_idle()
    assert statuses.keys() >= {200, 400, 404}
