"""Traces, as a collector receives them."""

import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from affix.cluster.api.tracing import Tracing
from affix.cluster.launch.settings import Settings
from support.local_server import MODEL_NAME, local_server
from support.tiny_models import tiny_model

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@contextmanager
def collector():
    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


def test_a_request_is_a_span_of_its_callers_trace_with_stages_and_no_text(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    body = {"prompt": "A secret recipe", "max_tokens": 3, "ignore_eos": True}
    with (
        collector() as (url, received),
        closing(Tracing(url, MODEL_NAME)) as tracing,
        local_server(tiny_model("llama"), tracer=tracing.record) as server,
    ):
        for sampled in ("01", "00"):
            headers = {"traceparent": f"00-{TRACE}-{PARENT}-{sampled}"}
            usage = server.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        server.http.get("/health")
        server.http.get("/v1/schemas/secret", headers={"traceparent": "nonsense"})

    assert {path for path, _ in received} == {"/v1/traces"}
    assert not any(b"secret" in data for _, data in received)
    batches = (ExportTraceServiceRequest.FromString(data).resource_spans for _, data in received)
    spans = [span for batch in batches for each in batch for span in each.scope_spans[0].spans]
    *stages, request, lookup = spans
    assert [span.name for span in stages] == ["prepare", "queue", "prefill", "decode"]
    assert (request.name, lookup.name) == ("POST /v1/completions", "GET /v1/schemas/{name}")
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, PARENT)
    assert {span.parent_span_id for span in stages} == {request.span_id}
    edges = [request.start_time_unix_nano, *(span.end_time_unix_nano for span in stages)]
    assert edges == sorted(edges)
    assert edges == [*(span.start_time_unix_nano for span in stages), request.end_time_unix_nano]
    numbers = {each.key: each.value.int_value for each in request.attributes}
    assert numbers["gen_ai.usage.input_tokens"] == usage["prompt_tokens"]
    assert (numbers["gen_ai.usage.output_tokens"], numbers["http.response.status_code"]) == (3, 200)


@pytest.mark.parametrize("endpoint", ["localhost:4318", "grpc://host:4317", "http://host:port"])
def test_an_endpoint_must_be_a_web_address(endpoint):
    with pytest.raises(ValueError, match="--otlp-endpoint"):
        Settings.load({"otlp_endpoint": endpoint})
