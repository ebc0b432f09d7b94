"""OpenTelemetry traces of requests. Like the log, they hold no caller's text."""

import time
from collections.abc import Mapping
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from affix.cluster.api.middleware import RequestContext

_EXPORT_SECONDS = 3
# The log's facts that OpenTelemetry has names for.
_NAMES = {
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "error": "error.type",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class Tracing:
    def __init__(self, endpoint: str, model_name: str) -> None:
        """`endpoint` takes OTLP over HTTP. Without a path, it gets the standard one."""
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = endpoint.rstrip("/") + "/v1/traces"
        resource = Resource.create({"service.name": "affix"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        exporter = OTLPSpanExporter(endpoint, timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("affix")
        self._model = model_name

    def record(
        self, context: RequestContext, facts: Mapping[str, object], headers: Mapping[str, str]
    ) -> None:
        """Once the request has ended, so that tracing adds nothing to a token's way."""
        now = time.time()
        started = now - (time.perf_counter() - context.started)
        span = self._tracer.start_span(
            f"{facts['method']} {facts['route']}",
            TraceContextTextMapPropagator().extract(headers),
            trace.SpanKind.SERVER,
            {"gen_ai.request.model": self._model},
            start_time=_nanoseconds(started),
        )
        for name, value in facts.items():
            if name != "ms" and isinstance(value, str | int | float):
                span.set_attribute(_NAMES.get(name, f"affix.{name}"), value)
        if (context.status or 0) >= 500:
            span.set_status(trace.StatusCode.ERROR)
        for name, start, end in _stages(context, started, now):
            stage = self._tracer.start_span(
                name, trace.set_span_in_context(span), start_time=_nanoseconds(start)
            )
            stage.end(_nanoseconds(end))
        span.end(_nanoseconds(now))

    def close(self) -> None:
        self._provider.shutdown()


def _stages(
    context: RequestContext, started: float, ended: float
) -> list[tuple[str, float, float]]:
    """A replica's clock may differ, so its durations are counted back from its first output."""
    if context.first_output is None:
        return []
    heard, timing = context.first_output
    first = started + heard - context.started
    admitted = max(started, first - (timing.first_output - timing.admitted))
    arrived = max(started, first - (timing.first_output - timing.arrived))
    return [
        ("prepare", started, arrived),
        ("queue", arrived, admitted),
        ("prefill", admitted, first),
        ("decode", first, ended),
    ]


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
